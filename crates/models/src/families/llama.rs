//! Llama, and the models that share its architecture, such as SmolLM2.

use tokenmill_core::Result;

use super::{Definition, Family, mixtral, releases};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Format, name},
    },
    layers::decoder_config::{DecoderConfig, EVERY_LAYER},
};

pub(super) const LLAMA: Family = Family {
    names: &["llama"],
    defaults: "{}",
    renames: &[],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let mut decoder = DecoderConfig { gguf_permutes_qk: true, ..DecoderConfig::read(checkpoint)? };
    if config.format == Format::HuggingFace {
        return Ok(decoder);
    }
    // In GGUF this family includes Mixtral and Mistral, so the file may have experts or a sliding window.
    if config.optional_count(&name("", "expert_count"))?.is_some() {
        decoder = mixtral::with_experts(decoder, config)?;
    }
    if config.get(&name("", "attention.sliding_window")).is_some() {
        return decoder.with_sliding_window(config, EVERY_LAYER);
    }
    // llama.cpp's converter drops that setting, so it is restored for the releases that are known to have it.
    let sliding_window = releases::find(config, true).and_then(|release| release.sliding_window);
    for layer in &mut decoder.layers {
        layer.sliding_window = sliding_window;
    }
    Ok(decoder)
}
