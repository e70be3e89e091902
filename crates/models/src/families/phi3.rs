//! Phi-3, which includes Phi-3.5 and Phi-4: Llama's layers with fused projections, and perhaps a sliding window.

use tokenmill_core::Result;

use super::{Definition, Family};
use crate::{
    checkpoint::Checkpoint,
    layers::{
        decoder_config::{DecoderConfig, EVERY_LAYER, require_silu},
        rope::Rotary,
    },
};

pub(super) const PHI3: Family = Family {
    names: &["phi3"],
    defaults: r#"{"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}"#,
    renames: &[],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<|end|>", "<|endoftext|>", "<|im_end|>"],
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    require_silu(&checkpoint.config, "hidden_act")?;
    let decoder = DecoderConfig { fused_projections: true, ..DecoderConfig::read_common(checkpoint, Rotary::Partial)? };
    decoder.with_sliding_window(&checkpoint.config, EVERY_LAYER)
}
