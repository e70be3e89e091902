//! SmolLM3: Llama's layers, some of which have no RoPE (NoPE).

use tokenmill_core::{Result, error};

use super::{Definition, Family};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::decoder_config::DecoderConfig,
};

pub(super) const SMOLLM3: Family = Family {
    names: &["smollm3"],
    defaults: r#"{"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": true}"#,
    renames: &[],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<|im_end|>", "<|end_of_text|>"],
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let mut decoder = DecoderConfig::read(checkpoint)?;
    config.allow_only(&name("use_sliding_window", ""), &[false.into()])?;
    // In spite of its name, this list has a 1 for each layer that does have RoPE. Older GGUF files lack it.
    let no_rope_layers = name("no_rope_layers", "attention.rope_pattern");
    let interval = config.count(&name("no_rope_layer_interval", ""), Some(4))?;
    let malformed =
        || error!(Model, "{} must have a 0 or 1 for each layer; repair it", config.describe(&no_rope_layers));
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        let use_rope = match config.get(&no_rope_layers).map(|list| &list[index]) {
            Some(flag) => flag.as_bool().or(flag.as_u64().map(|flag| flag != 0)).ok_or_else(malformed)?,
            None => (index + 1) % interval != 0,
        };
        if !use_rope {
            layer.rope = None;
        }
    }
    Ok(DecoderConfig { gguf_permutes_qk: true, ..decoder })
}
