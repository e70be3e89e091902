//! The text model of Qwen3-VL: Qwen3 with M-RoPE, whose first layers get more features of an image (DeepStack).

use tokenmill_core::Result;

use super::{
    Definition, Family,
    qwen3::{self, QWEN3},
};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::decoder_config::DecoderConfig,
};

pub(super) const QWEN3_VL: Family = Family {
    names: &["qwen3_vl", "qwen3_vl_text", "qwen3vl"],
    defaults: r#"{"head_dim": 128, "rope_theta": 5e5}"#,
    definition: Definition::Decoder(read_config),
    ..QWEN3
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let decoder = qwen3::read_config(checkpoint)?.with_mrope(config, [24, 20, 20])?;
    let listed = config.get(&name("vision_config.deepstack_visual_indexes", "vision.deepstack_visual_indexes"));
    let deepstack_layers = match listed.and_then(|listed| listed.as_array()) {
        Some(layers) => layers.len(),
        None => config.optional_count(&name("", "n_deepstack_layers"))?.unwrap_or(0),
    };
    Ok(DecoderConfig { deepstack_layers: deepstack_layers.min(decoder.layers.len()), ..decoder })
}
