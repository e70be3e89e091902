//! Gives the tensors of a vision tower in one of Ollama's model files the names that they have in an `mmproj` file.

use crate::checkpoint::{
    config::{Config, name},
    tensors::Tensors,
};

/// Parts of Ollama's names, each with llama.cpp's. They are replaced in this order.
const RENAMES: [(&str, &str); 19] = [
    // Gemma 3.
    ("v.patch_embedding.", "v.patch_embd."),
    ("v.position_embedding.", "v.position_embd."),
    ("v.post_layernorm.", "v.post_ln."),
    (".layer_norm", ".ln"),
    (".attn_output.", ".attn_out."),
    (".mlp.fc1.", ".ffn_up."),
    (".mlp.fc2.", ".ffn_down."),
    ("mm.mm_", "mm."),
    // Qwen.
    ("v.patch_embed.", "v.patch_embd."),
    ("v.pos_embed.", "v.position_embd."),
    ("v.merger.norm.", "v.post_ln."),
    ("v.merger.linear_fc1.", "mm.0."),
    ("v.merger.linear_fc2.", "mm.2."),
    (".mlp.linear_fc1.", ".ffn_up."),
    (".mlp.linear_fc2.", ".ffn_down."),
    (".linear_fc1.", ".fc1."),
    (".linear_fc2.", ".fc2."),
    (".norm1.", ".ln1."),
    (".norm2.", ".ln2."),
];

/// Whether a model's own file has a tower.
pub(crate) fn has_tower(tensors: &Tensors) -> bool {
    tensors.keys().any(|tensor| tensor.starts_with("v.patch_emb"))
}

/// The tensors under their new names. Those of the text model may get wrong ones, and must not be used.
pub(crate) fn translate_tower(config: &Config, tensors: &Tensors) -> Tensors {
    let deepstack_layers = config.get(&name("", "vision.deepstack_visual_indexes"));
    let rename = |old: &str| {
        let new = RENAMES.iter().fold(old.to_owned(), |name, (ollama, llama_cpp)| name.replace(ollama, llama_cpp));
        // Ollama numbers DeepStack's mergers from 0, and llama.cpp by the layer that each reads.
        let by_layer = || {
            let (index, rest) = new.strip_prefix("v.deepstack_merger.")?.split_once('.')?;
            Some(format!("v.deepstack.{}.{rest}", deepstack_layers?.get(index.parse::<usize>().ok()?)?))
        };
        by_layer().unwrap_or(new)
    };
    tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}
