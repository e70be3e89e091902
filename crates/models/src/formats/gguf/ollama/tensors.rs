//! Gives Ollama's tensors llama.cpp's names, and leaves out those that are not the text model's.

use crate::checkpoint::{Checkpoint, config::name, tensors::Tensors};

/// What the tensors of the vision tower, the audio tower and their projectors start with.
const OTHER_MEDIA: [&str; 4] = ["v.", "a.", "mm.", "model.vision_tower."];

/// Ollama's name for a layer's tensor, and llama.cpp's.
fn renames(architecture: &str) -> &'static [(&'static str, &'static str)] {
    match architecture {
        "qwen35" | "qwen35moe" | "qwen3next" => &[("ssm_dt", "ssm_dt.bias")],
        "gpt-oss" => &[
            ("attn_out.weight", "attn_output.weight"),
            ("attn_out.bias", "attn_output.bias"),
            ("attn_sinks", "attn_sinks.weight"),
        ],
        "gemma4" => &[("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")],
        "nemotron_h_moe" => {
            &[("ffn_latent_in.weight", "ffn_latent_down.weight"), ("ffn_latent_out.weight", "ffn_latent_up.weight")]
        }
        _ => &[],
    }
}

pub(super) fn rename(architecture: &str, tensors: &mut Tensors) {
    let new_name = |old: &String| {
        let (layer, part) = old.strip_prefix("blk.")?.split_once('.')?;
        let (_, part) = renames(architecture).iter().find(|(ollama, _)| *ollama == part)?;
        Some((old.clone(), format!("blk.{layer}.{part}")))
    };
    for (old, new) in Vec::from_iter(tensors.keys().filter_map(new_name)) {
        if !tensors.contains_key(&new)
            && let Some(tensor) = tensors.remove(&old)
        {
            tensors.insert(new, tensor);
        }
    }
}

/// Leaves out the other towers, which llama.cpp keeps in an `mmproj` file, and an MTP head in Ollama's layout.
pub(in crate::formats::gguf) fn skip_other_parts(checkpoint: &mut Checkpoint) {
    if checkpoint.tensors().keys().any(|tensor| OTHER_MEDIA.iter().any(|prefix| tensor.starts_with(prefix))) {
        checkpoint.skip_other_media();
    }
    for prefix in OTHER_MEDIA.into_iter().chain(["mtp."]) {
        checkpoint.skip(&name("", prefix));
    }
}
