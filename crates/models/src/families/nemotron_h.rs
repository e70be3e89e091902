//! Nemotron-H, which includes Nemotron Nano 2 and Nemotron 3. Each layer has only one module: Mamba-2, attention
//! without RoPE, an MLP with squared ReLU, or experts of that kind.

use tokenmill_core::{Activation, Result, Value, error};

use super::{Definition, Family};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format, Name, name},
    },
    layers::{
        decoder_config::{DecoderConfig, Mixer, require_silu},
        loader::{DecoderLoader, in_layer},
        mamba2::{Mamba2Config, Mamba2Keys},
        moe_config::MoeConfig,
    },
};

pub(super) const NEMOTRON_H: Family = Family {
    names: &["nemotron_h", "nemotron_h_moe"],
    defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true}"#,
    renames: &[
        (".embed_tokens.", ".embeddings."),
        ("model.norm.", "model.norm_f."),
        ("backbone.norm.", "backbone.norm_f."),
        (".input_layernorm.", ".norm."),
        (".mamba.", ".mixer."),
        (".self_attn.", ".mixer."),
        (".mlp.", ".mixer."),
    ],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["</s>", "<SPECIAL_12>", "<|im_end|>"],
};

const MAMBA_KEYS: Mamba2Keys = Mamba2Keys {
    num_heads: "mamba_num_heads",
    state_size: "ssm_state_size",
    n_groups: &["mamba_n_groups", "n_groups"],
    conv_kernel: &["mamba_d_conv", "conv_kernel"],
    conv_bias: &["mamba_conv_bias", "use_conv_bias"],
    proj_bias: "use_bias",
};

/// The list of the layers' types, or the string with a character for each.
fn pattern_name(config: &Config) -> Name {
    config
        .first_present(&["layers_block_type", "layer_types", "hybrid_override_pattern"].map(|key| name(key, "")))
        .clone()
}

/// Gives the shared decoder two settings that Nemotron-H's configs have in other ways.
pub(super) fn adapt_config(config: &mut Config) {
    // Transformers counts the layers in their pattern, and newer configs give no other count.
    let pattern = config.get(&pattern_name(config));
    if let Some(count) = pattern.and_then(|list| list.as_array().map(Vec::len).or(list.as_str().map(str::len))) {
        config.set("num_hidden_layers", count.into());
    }
    if let Some(size) = ["head_dim", "attention_head_dim"].iter().find_map(|key| config.get(&name(*key, ""))).cloned() {
        config.set("head_dim", size);
    }
}

/// A layer's character in `hybrid_override_pattern`.
fn layer_symbol(config: &Config, index: usize) -> Option<u8> {
    if config.format == Format::Gguf {
        let lacks = |key: &str| config.is_zero_at(&name("", key), index);
        return Some(match (lacks("attention.head_count_kv"), lacks("feed_forward_length")) {
            (true, true) => b'M',
            (false, true) => b'*',
            (true, false) if config.get(&name("", "expert_count")).is_some_and(|count| count != 0) => b'E',
            (true, false) => b'-',
            (false, false) => return None,
        });
    }
    let pattern = config.get(&pattern_name(config))?;
    match pattern[index].as_str() {
        Some("mamba" | "linear_attention") => Some(b'M'),
        Some("attention" | "full_attention") => Some(b'*'),
        Some("moe") => Some(b'E'),
        Some("mlp") => Some(b'-'),
        _ => pattern.as_str()?.as_bytes().get(index).copied(),
    }
}

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    config.allow_only(&name("mlp_hidden_act", ""), &["relu2".into()])?;
    config.allow_only(&name("sliding_window", ""), &[])?;
    require_silu(config, "mamba_hidden_act")?;
    checkpoint.skip(&name("mtp.", ""));

    let mut decoder = DecoderConfig { keeps_qk_permuted: true, ..DecoderConfig::read_without_rope(checkpoint)? };
    let size = |key: &str| config.count(&name(key, ""), Some(1));
    let inner_size = size("mamba_num_heads")? * size("mamba_head_dim")?;
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        let symbol = layer_symbol(config, index);
        layer.is_moe = symbol == Some(b'E');
        layer.mixer = match symbol {
            Some(b'M') => Mixer::Mamba2(Mamba2Config::read(config, &MAMBA_KEYS, inner_size)?),
            Some(b'*') => Mixer::Attention,
            Some(b'-' | b'E') => Mixer::None,
            _ => {
                let setting =
                    if checkpoint.is_converted { name("", "attention.head_count_kv") } else { pattern_name(config) };
                return Err(error!(
                    Model,
                    "{} gives layer {index} no known type; download the model again",
                    config.describe(&setting)
                ));
            }
        };
    }
    if decoder.layers.iter().any(|layer| layer.is_moe) {
        decoder.moe = Some(read_moe_config(config)?);
    }
    let epsilons =
        ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"].map(|key| name("layer_norm_epsilon", key));
    Ok(DecoderConfig {
        decoder_layer,
        rms_norm_eps: config.number(config.first_present(&epsilons), Some(1e-5))? as f32,
        // Without a `gate_proj`, the activation of `up_proj` is multiplied by `up_proj` itself, which gives ReLU².
        hidden_act: Activation::Relu,
        has_gated_mlp: false,
        ..decoder
    })
}

fn read_moe_config(config: &Config) -> Result<MoeConfig> {
    let moe = MoeConfig::read_sigmoid(config, config.flag(&name("norm_topk_prob", "expert_weights_norm"), true)?)?;
    let shared_size = name("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    let moe = moe.with_shared_expert("mlp.shared_experts", config.optional_count(&shared_size)?);
    Ok(MoeConfig { latent_size: config.optional_count(&name("moe_latent_size", "moe_latent_size"))?, ..moe })
}

fn decoder_layer(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    if loader.decoder.layers[index].mixer != Mixer::None {
        return loader.mixer_block(index, x);
    }
    let x = loader.output_rows(index, x);
    let normed = loader.norm(&in_layer(index, "input_layernorm", "attn_norm"), x, None)?;
    loader.feed_forward(index, normed, x)
}
