//! SmolLM3: Llama's layers, some of which have no RoPE.

use serde_json::Value;
use tokenmill_core::{Result, ensure};

use super::{Family, Kind};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::decoder::Decoder,
};

pub(super) const SMOLLM3: Family = Family {
    names: &["smollm3"],
    defaults: r#"{"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": true}"#,
    kind: Kind::Decoder(describe),
    stop_tokens: &["<|im_end|>", "<|end_of_text|>"],
};

fn describe(checkpoint: &Checkpoint) -> Result<Decoder> {
    let (config, mut decoder) = (&checkpoint.config, Decoder::read(checkpoint)?);
    config.allow_only(&name("use_sliding_window", ""), &[false.into()])?;
    // In spite of its name, this list has a 1 for each layer that does have RoPE. Older GGUF files lack it.
    let setting = name("no_rope_layers", "attention.rope_pattern");
    let period = config.count(&name("no_rope_layer_interval", ""), Some(4))?;
    let read_flag = |flag: &Value| flag.as_bool().or(flag.as_u64().map(|flag| flag != 0));
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        let flag = config.get(&setting).map_or(Some((index + 1) % period != 0), |list| read_flag(&list[index]));
        ensure!(flag.is_some(), Model, "{} must have a 0 or 1 for each layer; repair it", config.describe(&setting));
        layer.rope_config.take_if(|_| flag == Some(false));
    }
    Ok(Decoder { interleaved_heads: true, ..decoder })
}
