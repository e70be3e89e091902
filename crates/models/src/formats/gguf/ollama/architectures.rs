//! Gives Ollama's architectures the names that llama.cpp has for their text models.

use crate::formats::gguf::header::Header;

pub(super) fn rename(header: &mut Header) {
    let old = header.values["general.architecture"].as_str().unwrap_or_default().to_owned();
    let Some(new) = text_architecture(&old, header) else { return };
    let Some(values) = header.values.as_object_mut() else { return };
    let renamed = |key: String| match key.split_once('.') {
        Some((prefix, rest)) if prefix == old => format!("{new}.{rest}"),
        _ => key,
    };
    *values = std::mem::take(values).into_iter().map(|(key, value)| (renamed(key), value)).collect();
    header.arrays = header.arrays.drain().map(|(key, array)| (renamed(key), array)).collect();
    values.insert("general.architecture".into(), new.into());

    match old.as_str() {
        // These hold the sizes after absorption. llama.cpp's hold those before it, which the plain keys have here.
        "glm4moelite" => {
            values.remove("deepseek2.attention.key_length_mla");
            values.remove("deepseek2.attention.value_length_mla");
        }
        // YaRN goes without saying, and a fused `ffn_gate_up_exps` keeps the order of OpenAI's release.
        "gptoss" => {
            values.entry("gpt-oss.rope.scaling.type").or_insert("yarn".into());
            values.insert("gpt-oss.expert_gate_up_interleaved".into(), true.into());
        }
        _ => {}
    }
}

fn text_architecture(architecture: &str, header: &Header) -> Option<&'static str> {
    Some(match architecture {
        "gptoss" => "gpt-oss",
        "glm4moelite" => "deepseek2",
        "nemotron_h_omni" if header.values["nemotron_h_omni.expert_count"].as_u64() > Some(0) => "nemotron_h_moe",
        "nemotron_h_omni" => "nemotron_h",
        // Without images, all sections of M-RoPE have the same position, which makes it plain RoPE.
        "qwen25vl" => "qwen2",
        "qwen3vlmoe" => "qwen3moe",
        // The converter calls Qwen3-Next by its successor's name, but keeps its layout.
        "qwen35moe" if header.has_tensor("blk.0.ssm_ba.weight") => "qwen3next",
        _ => return None,
    })
}
