//! Llama, and the models that share its layout, such as SmolLM2.

use tokenmill_core::Result;

use super::{Family, Kind, releases};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Format, name},
    },
    layers::decoder::Decoder,
};

pub(super) const LLAMA: Family = Family {
    names: &["llama"],
    defaults: "{}",
    kind: Kind::Decoder(describe),
    stop_tokens: &["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
};

fn describe(checkpoint: &Checkpoint) -> Result<Decoder> {
    let config = &checkpoint.config;
    let mut decoder = Decoder { interleaved_heads: true, ..Decoder::read(checkpoint)? };
    if config.format == Format::Folder {
        return Ok(decoder);
    }
    // In GGUF this family includes Mistral, whose sliding window llama.cpp's converter drops.
    if config.get(&name("", "attention.sliding_window")).is_some() {
        return decoder.with_window(config, usize::MAX);
    }
    let window = releases::find(config, true).and_then(|release| release.window);
    for layer in &mut decoder.layers {
        layer.window = window;
    }
    Ok(decoder)
}
