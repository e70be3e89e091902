//! gpt-oss: attention with sinks, a sliding window in every second layer, and experts with a clamped SwiGLU.

use tokenmill_core::{Activation, Result};

use super::{Definition, Family};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{decoder_config::DecoderConfig, moe_config::MoeConfig},
};

pub(super) const GPT_OSS: Family = Family {
    names: &["gpt_oss", "gpt-oss"],
    // Older GGUF files do not say that YaRN's ramp is not truncated.
    defaults: r#"{"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "sliding_window": 128, "attention_bias": true, "num_experts_per_tok": 4, "rope_theta": 150000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
        "gpt-oss.rope.scaling.yarn_truncate": false}"#,
    renames: &[(".mlp.gate.", ".mlp.router."), (".ffn_norm.", ".post_attention_norm.")],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<|return|>", "<|call|>", "<|endoftext|>"],
};

const SLIDING_WINDOW_PATTERN: usize = 2;

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let decoder = DecoderConfig::read(checkpoint)?.with_sliding_window(config, SLIDING_WINDOW_PATTERN)?;
    let moe = MoeConfig::read_sized(config, &name("intermediate_size", "expert_feed_forward_length"), true)?;
    let hidden_act = Activation::SwigluOai {
        alpha: config.number(&name("swiglu_alpha", ""), Some(1.702))? as f32,
        limit: config.number(&name("swiglu_limit", ""), Some(7.0))? as f32,
    };
    let decoder = decoder.with_moe(MoeConfig { has_gpt_oss_layout: true, ..moe }, |_| true);
    Ok(DecoderConfig { hidden_act, has_attention_sinks: true, ..decoder })
}
