//! Mixtral: Mistral with a mixture of experts in place of every MLP. GGUF calls it `llama`.

use tokenmill_core::Result;

use super::{
    Definition, Family,
    mistral::{self, MISTRAL},
};
use crate::{
    checkpoint::config::{Config, name},
    layers::{decoder_config::DecoderConfig, moe_config::MoeConfig},
};

pub(super) const MIXTRAL: Family = Family {
    names: &["mixtral"],
    defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2}"#,
    renames: &[
        (".mlp.", ".block_sparse_moe."),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
    ],
    definition: Definition::Decoder(|checkpoint| with_experts(mistral::read_config(checkpoint)?, &checkpoint.config)),
    ..MISTRAL
};

pub(super) fn with_experts(decoder: DecoderConfig, config: &Config) -> Result<DecoderConfig> {
    let moe = MoeConfig::read_sized(config, &name("intermediate_size", "feed_forward_length"), true)?;
    Ok(decoder.with_moe(moe, |_| true))
}
