//! Qwen3.5, dense or MoE: a hybrid of Gated DeltaNet (linear attention) layers and a few of gated full attention.

use std::ops::Range;

use tokenmill_core::{Activation, GatedDeltaNet, MAX_TAPS, Result, Value, ensure};

use super::{Definition, Family, qwen2::QWEN2};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Name, name},
    },
    layers::{
        decoder_config::{DecoderConfig, LINEAR_ATTENTION},
        experts::MoeConfig,
        limits::read_head_dim,
        loader::{DecoderLoader, in_layer, slice_outputs},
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
    let config = &checkpoint.config;
    for key in ["hidden_act", "output_gate_type"] {
        config.allow_only(&name(key, ""), &["silu".into(), "swish".into()])?;
    }
    config.allow_only(&name("attn_output_gate", ""), &[true.into()])?;
    // The MTP head is loaded only for speculative decoding.
    checkpoint.skip(&name("mtp.", ""));

    let mut decoder = DecoderConfig::read_common(checkpoint, Rotary::Partial)?;
    let interval = config.count(&name("full_attention_interval", "full_attention_interval"), Some(4))?;
    let pattern = decoder.layer_pattern(config, LINEAR_ATTENTION, &name("", "attention.recurrent_layers"), interval);
    for (layer, is_linear_attention) in decoder.layers.iter_mut().zip(pattern) {
        layer.is_linear_attention = is_linear_attention;
    }
    let zero_centered_norms = !is_from_mlx(checkpoint, &decoder);
    Ok(DecoderConfig { decoder_layer, zero_centered_norms, qk_norm: true, attn_output_gate: true, ..decoder })
}

/// MLX's converter adds 1 to the norms' weights. The only sign of that, which MLX itself goes by, is that it also moves
/// the convolution's axis of length 1 to the end.
fn is_from_mlx(checkpoint: &Checkpoint, decoder: &DecoderConfig) -> bool {
    let Some(index) = decoder.layers.iter().position(|layer| layer.is_linear_attention) else { return false };
    let conv1d = in_layer(index, "linear_attn.conv1d.weight", "ssm_conv1d.weight");
    matches!(checkpoint.shape(&conv1d), Ok([_, taps, 1]) if *taps > 1)
}

fn read_moe_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let moe = MoeConfig::read(&checkpoint.config, true)?;
    Ok(DecoderConfig { moe: Some(moe), ..read_config(checkpoint)? })
}

fn decoder_layer(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let normed = loader.norm(&in_layer(index, "input_layernorm", "attn_norm"), x, None)?;
    let residual = loader.output_rows(index, x);
    let x = if loader.decoder.layers[index].is_linear_attention {
        gated_delta_net(loader, index, normed, residual)?
    } else {
        loader.self_attention(index, normed, Some(residual))?
    };

    let normed = loader.norm(&in_layer(index, "post_attention_layernorm", "post_attention_norm"), x, None)?;
    if loader.decoder.moe.is_none() {
        return loader.mlp(index, normed, Some(x));
    }
    let x = shared_expert(loader, index, normed, x)?;
    loader.moe_block(index, normed, x)
}

pub(crate) struct DeltaNetConfig {
    pub num_k_heads: usize,
    pub num_v_heads: usize,
    pub head_k_dim: usize,
    pub head_v_dim: usize,
    pub conv_kernel_size: usize,
}

impl DeltaNetConfig {
    pub fn read(config: &Config) -> Result<Self> {
        let num_k_heads = config.count(&name("linear_num_key_heads", "ssm.group_count"), None)?;
        let num_v_heads = config.count(&name("linear_num_value_heads", "ssm.time_step_rank"), None)?;
        let head_k_dim = read_head_dim(config, &name("linear_key_head_dim", "ssm.state_size"), None)?;
        let gguf_v_dim = config.optional_count(&name("", "ssm.inner_size"))?.map(|size| size.div_ceil(num_v_heads));
        let head_v_dim = read_head_dim(config, &name("linear_value_head_dim", ""), gguf_v_dim)?;
        let conv_kernel_size = config.count(&name("linear_conv_kernel_dim", "ssm.conv_kernel"), None)?;
        ensure!(
            num_v_heads.is_multiple_of(num_k_heads),
            Model,
            "{num_v_heads} value heads cannot share {num_k_heads} key heads evenly"
        );
        ensure!(
            conv_kernel_size <= MAX_TAPS,
            Model,
            "the convolution has {conv_kernel_size} taps, over the limit of {MAX_TAPS}"
        );
        Ok(Self { num_k_heads, num_v_heads, head_k_dim, head_v_dim, conv_kernel_size })
    }
}

fn gated_delta_net(loader: &mut DecoderLoader, index: usize, input: Value, residual: Value) -> Result<Value> {
    let name = |hf: &str, gguf: &str| in_layer(index, &format!("linear_attn.{hf}"), gguf);
    let checkpoint = loader.checkpoint;
    let &DecoderConfig { hidden_size, rms_norm_eps, .. } = loader.decoder;
    let DeltaNetConfig { num_k_heads, num_v_heads, head_k_dim, head_v_dim, conv_kernel_size } =
        DeltaNetConfig::read(&checkpoint.config)?;
    let key_dim = num_k_heads * head_k_dim;
    let value_dim = num_v_heads * head_v_dim;
    let conv_dim = 2 * key_dim + value_dim;
    let q_channels = 0..key_dim;
    let k_channels = key_dim..2 * key_dim;
    let v_channels = 2 * key_dim..conv_dim;

    // Newer GGUF converters join the first two projections, and also the last two.
    let qkv_gate = name("in_proj_qkv_z", "attn_qkv_gate");
    let (qkv, z) = if checkpoint.has_gguf_names() && loader.has_module(&qkv_gate) {
        let joined = loader.linear_weights(&qkv_gate, conv_dim + value_dim, hidden_size, false)?;
        (slice_outputs(&joined, 0..conv_dim), slice_outputs(&joined, conv_dim..conv_dim + value_dim))
    } else {
        let qkv = loader.linear_weights(&name("in_proj_qkv", "attn_qkv"), conv_dim, hidden_size, false)?;
        (qkv, loader.linear_weights(&name("in_proj_z", "attn_gate"), value_dim, hidden_size, false)?)
    };
    // These two are tiny, and their errors build up in the recurrent state, so they are not quantized.
    let unquantized = |name: &Name, rows: usize| checkpoint.linear_weights(name, rows, hidden_size, false, None);
    let beta_alpha = name("in_proj_b_a", "ssm_beta_alpha");
    let (a, b) = if checkpoint.has_gguf_names() && loader.has_module(&beta_alpha) {
        let joined = unquantized(&beta_alpha, 2 * num_v_heads)?;
        (slice_outputs(&joined, num_v_heads..2 * num_v_heads), slice_outputs(&joined, 0..num_v_heads))
    } else {
        (
            unquantized(&name("in_proj_a", "ssm_alpha"), num_v_heads)?,
            unquantized(&name("in_proj_b", "ssm_beta"), num_v_heads)?,
        )
    };
    let [q, k, v] = [&q_channels, &k_channels, &v_channels].map(|channels| slice_outputs(&qkv, channels.clone()));
    let in_proj = [q, k, v, z, a, b];
    let [query, key, value, gate, decay, beta] = loader.builder.linears("delta inputs", input, in_proj);

    let conv1d = checkpoint.matrix(&name("conv1d.weight", "ssm_conv1d.weight"), conv_dim, conv_kernel_size, None)?;
    let conv1d = conv1d.to_f32();
    let query = loader.builder.causal_conv1d(query, conv_taps(&conv1d, conv_kernel_size, q_channels));
    let key = loader.builder.causal_conv1d(key, conv_taps(&conv1d, conv_kernel_size, k_channels));
    let value = loader.builder.causal_conv1d(value, conv_taps(&conv1d, conv_kernel_size, v_channels));

    // An L2 norm is an RMSNorm divided by `√dim`. Queries are then scaled by `1 / √dim` once more.
    let dim = head_k_dim as f32;
    let query = loader.builder.rms_norm(query, vec![dim.recip(); head_k_dim], 1e-6 / dim, None);
    let key = loader.builder.rms_norm(key, vec![dim.sqrt().recip(); head_k_dim], 1e-6 / dim, None);

    // GGUF converters store `-exp(A_log)`.
    let mut rates = checkpoint.vector(&name("A_log", "ssm_a"), num_v_heads)?;
    if !checkpoint.is_converted {
        for rate in &mut rates {
            *rate = -libm::expf(*rate);
        }
    }
    // They also reorder the value heads, so that the key heads are tiled (0 1 0 1) and not interleaved (0 0 1 1).
    let key_head_of =
        |head: usize| if checkpoint.is_converted { head % num_k_heads } else { head / (num_v_heads / num_k_heads) };
    let delta_net = GatedDeltaNet {
        key_size: head_k_dim,
        value_size: head_v_dim,
        key_heads: (0..num_v_heads).map(key_head_of).collect(),
        rates,
        biases: checkpoint.vector(&name("dt_bias", "ssm_dt.bias"), num_v_heads)?,
    };
    let x = loader.builder.gated_delta_rule([query, key, value, decay, beta], delta_net);

    // This is the model's only norm whose weights are not zero-centered.
    let norm_weight = checkpoint.vector(&name("norm.weight", "ssm_norm.weight"), head_v_dim)?;
    let x = loader.builder.rms_norm(x, norm_weight, rms_norm_eps, None);
    let x = loader.builder.gate(x, gate, Activation::Silu);
    let x = loader.output_rows(index, x);
    let out_proj = loader.linear_weights(&name("out_proj", "ssm_out"), hidden_size, value_dim, false)?;
    Ok(loader.builder.linear("delta output", x, out_proj, Some(residual)))
}

/// Some channels of a depthwise convolution's weight, transposed from `[channel, tap]` to `[tap, channel]`.
fn conv_taps(weight: &[f32], kernel_size: usize, channels: Range<usize>) -> Vec<f32> {
    let mut taps = Vec::with_capacity(kernel_size * channels.len());
    for tap in 0..kernel_size {
        taps.extend(channels.clone().map(|channel| weight[channel * kernel_size + tap]));
    }
    taps
}

/// The expert that every token uses, weighted by a sigmoid gate of its own.
fn shared_expert(loader: &mut DecoderLoader, index: usize, input: Value, residual: Value) -> Result<Value> {
    let setting = name("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    let intermediate_size = loader.checkpoint.config.count(&setting, None)?;
    let hidden_size = loader.decoder.hidden_size;
    let expert_gate = in_layer(index, "mlp.shared_expert_gate", "ffn_gate_inp_shexp");
    let expert_gate = loader.checkpoint.linear_weights(&expert_gate, 1, hidden_size, false, None)?;
    let load = |kind: &str, rows, columns| {
        let name = in_layer(index, &format!("mlp.shared_expert.{kind}_proj"), &format!("ffn_{kind}_shexp"));
        loader.linear_weights(&name, rows, columns, false)
    };
    let gate_proj = load("gate", intermediate_size, hidden_size)?;
    let up_proj = load("up", intermediate_size, hidden_size)?;
    let down_proj = load("down", hidden_size, intermediate_size)?;

    let gate = loader.builder.linear("router", input, expert_gate, None);
    let x = loader.builder.gated_linear(input, gate_proj, up_proj, Activation::Silu);
    let x = loader.builder.gate(x, gate, Activation::Sigmoid);
    Ok(loader.builder.linear("down", x, down_proj, Some(residual)))
}
