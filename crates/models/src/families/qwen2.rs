//! Qwen2, which includes Qwen2.5: Llama's layers with a bias on the query, key and value projections.

use tokenmill_core::Result;

use super::{Definition, Family};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::decoder_config::DecoderConfig,
};

pub(super) const QWEN2: Family = Family {
    names: &["qwen2"],
    defaults: "{}",
    renames: &[],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<|im_end|>", "<|endoftext|>"],
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    Ok(DecoderConfig { qkv_bias: true, o_proj_bias: false, ..read_common_config(checkpoint)? })
}

/// The part of the config that Qwen3 shares.
pub(super) fn read_common_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    // Qwen configs give a `sliding_window` that means nothing without this switch.
    checkpoint.config.allow_only(&name("use_sliding_window", ""), &[false.into()])?;
    DecoderConfig::read(checkpoint)
}
