//! Qwen3.5, dense or MoE: a hybrid of Gated DeltaNet (linear attention) layers and a few of gated full attention.

use tokenmill_core::{Result, Value};

use super::{Definition, Family, qwen2::QWEN2};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, name},
    },
    layers::{
        decoder_config::{DecoderConfig, LINEAR_ATTENTION, Mixer, require_silu},
        delta_net::DeltaNetConfig,
        loader::{DecoderLoader, in_layer},
        moe_config::MoeConfig,
        rope::Rotary,
    },
};

pub(super) const QWEN3_5: Family = Family {
    names: &["qwen3_5", "qwen3_5_text", "qwen35"],
    defaults: r#"{"partial_rotary_factor": 0.25, "head_dim": 256}"#,
    definition: Definition::Decoder(read_config),
    ..QWEN2
};

pub(super) const QWEN3_5_MOE: Family = Family {
    names: &["qwen3_5_moe", "qwen3_5_moe_text", "qwen35moe"],
    definition: Definition::Decoder(read_moe_config),
    ..QWEN3_5
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    require_silu(&checkpoint.config, "output_gate_type")?;
    read_hybrid_config(checkpoint, DeltaNetConfig::read)?.with_mrope(&checkpoint.config, [11, 11, 10])
}

/// The part of the config that Qwen3-Next and Qwen4 share.
pub(super) fn read_hybrid_config(
    checkpoint: &Checkpoint,
    read_delta_net: fn(&Config) -> Result<DeltaNetConfig>,
) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    require_silu(config, "hidden_act")?;
    config.allow_only(&name("attn_output_gate", ""), &[true.into()])?;
    // The MTP head is loaded only for speculative decoding.
    checkpoint.skip(&name("mtp.", ""));

    let mut decoder = DecoderConfig::read_common(checkpoint, Rotary::Partial)?;
    let interval = config.count(&name("full_attention_interval", "full_attention_interval"), Some(4))?;
    let pattern = decoder.layer_pattern(config, LINEAR_ATTENTION, &name("", "attention.recurrent_layers"), interval);
    for (layer, is_linear_attention) in decoder.layers.iter_mut().zip(pattern) {
        if is_linear_attention {
            layer.mixer = Mixer::GatedDeltaNet(read_delta_net(config)?);
        }
    }
    let zero_centered_norms = !is_from_mlx(checkpoint, &decoder);
    Ok(DecoderConfig { decoder_layer, zero_centered_norms, qk_norm: true, attn_output_gate: true, ..decoder })
}

/// MLX's converter adds 1 to the norms' weights. The only sign of that, which MLX itself goes by, is that it also moves
/// the convolution's axis of length 1 to the end.
fn is_from_mlx(checkpoint: &Checkpoint, decoder: &DecoderConfig) -> bool {
    let Some(index) = decoder.layers.iter().position(|layer| layer.mixer != Mixer::Attention) else { return false };
    let conv1d = in_layer(index, "linear_attn.conv1d.weight", "ssm_conv1d.weight");
    matches!(checkpoint.shape(&conv1d), Ok([_, taps, 1]) if *taps > 1)
}

fn read_moe_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let moe = with_shared_expert(MoeConfig::read(&checkpoint.config, true)?, &checkpoint.config)?;
    Ok(read_config(checkpoint)?.with_moe(moe, |_| true))
}

pub(super) fn with_shared_expert(moe: MoeConfig, config: &Config) -> Result<MoeConfig> {
    let size = config.count(&name("shared_expert_intermediate_size", "expert_shared_feed_forward_length"), None)?;
    Ok(MoeConfig { has_shared_expert_gate: true, ..moe.with_shared_expert("mlp.shared_expert", Some(size)) })
}

/// It is Llama's, but for GGUF's name of the second norm.
fn decoder_layer(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let x = loader.mixer_block(index, x)?;
    let normed = loader.norm(&in_layer(index, "post_attention_layernorm", "post_attention_norm"), x, None)?;
    loader.feed_forward(index, normed, x)
}
