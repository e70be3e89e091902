//! Qwen2 (which includes Qwen2.5), Qwen3 and Qwen3-MoE.

use tokenmill_core::Result;

use super::{Family, Kind};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{decoder::Decoder, decoder_layer::part, experts::Experts},
};

pub(super) const QWEN2: Family = Family {
    names: &["qwen2"],
    defaults: "{}",
    kind: Kind::Decoder(|checkpoint| Ok(Decoder { qkv_bias: true, output_bias: false, ..shared(checkpoint)? })),
    stop_tokens: &["<|im_end|>", "<|endoftext|>"],
};

pub(super) const QWEN3: Family = Family { names: &["qwen3"], kind: Kind::Decoder(qwen3), ..QWEN2 };

pub(super) const QWEN3_MOE: Family = Family {
    names: &["qwen3_moe", "qwen3moe"],
    defaults: r#"{"norm_topk_prob": false}"#,
    kind: Kind::Decoder(qwen3_moe),
    ..QWEN2
};

fn shared(checkpoint: &Checkpoint) -> Result<Decoder> {
    // Qwen configs give a `sliding_window` that means nothing without this switch.
    checkpoint.config.allow_only(&name("use_sliding_window", ""), &[false.into()])?;
    Decoder::read(checkpoint)
}

pub(super) fn qwen3(checkpoint: &Checkpoint) -> Result<Decoder> {
    Ok(Decoder { head_norms: true, ..shared(checkpoint)? })
}

fn qwen3_moe(checkpoint: &Checkpoint) -> Result<Decoder> {
    let (config, mut decoder) = (&checkpoint.config, qwen3(checkpoint)?);
    let step = config.count(&name("decoder_sparse_step", ""), Some(1))?;
    let dense = config.get(&name("mlp_only_layers", "")).and_then(|list| list.as_array());
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        // GGUF has neither setting, so there the tensors tell.
        let is_dense =
            dense.is_some_and(|list| list.contains(&index.into())) || checkpoint.has(&part(index, "", "ffn_up.weight"));
        layer.has_experts = (index + 1) % step == 0 && !is_dense;
    }
    let norm_topk_prob = config.flag(&name("norm_topk_prob", "expert_weights_norm"), true)?;
    Ok(Decoder { experts: Some(Experts::read(config, norm_topk_prob)?), ..decoder })
}
