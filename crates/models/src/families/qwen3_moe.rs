//! Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP, in some layers or in all.

use tokenmill_core::Result;

use super::{
    Definition, Family,
    qwen3::{self, QWEN3},
};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{decoder_config::DecoderConfig, loader::in_layer, moe_config::MoeConfig},
};

pub(super) const QWEN3_MOE: Family = Family {
    names: &["qwen3_moe", "qwen3moe"],
    defaults: r#"{"norm_topk_prob": false}"#,
    definition: Definition::Decoder(read_config),
    ..QWEN3
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    with_experts(qwen3::read_config(checkpoint)?, checkpoint)
}

/// Adds the experts to the layers that have them.
pub(super) fn with_experts(decoder: DecoderConfig, checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let decoder_sparse_step = config.count(&name("decoder_sparse_step", ""), Some(1))?;
    let mlp_only_layers = config.get(&name("mlp_only_layers", "")).and_then(|list| list.as_array());
    let is_moe = |index: usize| {
        // GGUF has neither setting, so there a dense layer is known by its tensors.
        let is_dense = mlp_only_layers.is_some_and(|list| list.contains(&index.into()))
            || checkpoint.has(&in_layer(index, "", "ffn_up.weight"));
        (index + 1).is_multiple_of(decoder_sparse_step) && !is_dense
    };
    let norm_topk_prob = config.flag(&name("norm_topk_prob", "expert_weights_norm"), true)?;
    Ok(decoder.with_moe(MoeConfig::read(config, norm_topk_prob)?, is_moe))
}
