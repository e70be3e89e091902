//! Phi-3, which includes Phi-3.5 and Phi-4: Llama's layers with fused matrices, and perhaps a window.

use tokenmill_core::Result;

use super::{Family, Kind};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{decoder::Decoder, rope::Turns},
};

pub(super) const PHI3: Family = Family {
    names: &["phi3"],
    defaults: r#"{"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}"#,
    kind: Kind::Decoder(describe),
    stop_tokens: &["<|end|>", "<|endoftext|>", "<|im_end|>"],
};

fn describe(checkpoint: &Checkpoint) -> Result<Decoder> {
    checkpoint.config.allow_only(&name("hidden_act", ""), &["silu".into(), "swish".into()])?;
    Decoder { fused: true, ..Decoder::read_any(checkpoint, Turns::Part)? }.with_window(&checkpoint.config, usize::MAX)
}
