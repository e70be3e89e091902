//! Qwen3-Next: Qwen3.5-MoE's forerunner, whose Gated DeltaNet layers fuse their projections in another way.

use tokenmill_core::Result;

use super::{
    Definition, Family,
    qwen3_5::{self, QWEN3_5},
    qwen3_moe,
};
use crate::{
    checkpoint::Checkpoint,
    layers::{decoder_config::DecoderConfig, delta_net::DeltaNetConfig},
};

pub(super) const QWEN3_NEXT: Family =
    Family { names: &["qwen3_next", "qwen3next"], definition: Definition::Decoder(read_config), ..QWEN3_5 };

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let decoder = qwen3_5::read_hybrid_config(checkpoint, |config| {
        Ok(DeltaNetConfig { is_grouped_by_key_head: true, ..DeltaNetConfig::read(config)? })
    })?;
    let decoder = qwen3_moe::with_experts(decoder, checkpoint)?;
    let moe = decoder.moe.map(|moe| qwen3_5::with_shared_expert(moe, &checkpoint.config)).transpose()?;
    Ok(DecoderConfig { moe, ..decoder })
}
