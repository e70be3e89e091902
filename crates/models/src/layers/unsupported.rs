//! Refuses the GGUF keys that would change the logits, and that none of our families implements.

use serde_json::Value;
use tokenmill_core::{Activation, Result, ensure};

use super::decoder_config::DecoderConfig;
use crate::checkpoint::config::{Config, name};

/// Keys for which 0 or false means "not used".
const SWITCHES: [&str; 13] = [
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attention.qk_clip",
    "classifier_free_guidance",
    "final_logit_sigmoid_capping",
    "rescale_every_n_layers",
    "rope.scaling.alpha",
    "router_logit_softcapping",
    "swiglu_clamp",
    "swiglu_clamp_exp",
    "swiglu_clamp_shexp",
    "swin_norm",
    "use_parallel_residual",
];

/// Factors and counts, for which 1 changes nothing either.
const FACTORS: [&str; 4] = ["attention.output_scale", "attention.value_scale", "loop.count", "num_loops"];

/// Refuses a key unless it is absent or has one of these values. It may have a value for each layer.
fn allow_numbers(config: &Config, key: &str, allowed: &[f64]) -> Result<()> {
    let setting = name("", key);
    let is_allowed = |value: &Value| {
        let number = value.as_f64().or(value.as_bool().map(f64::from));
        number.is_some_and(|number| allowed.iter().any(|allowed| (number - allowed).abs() <= 1e-6 * allowed))
    };
    match config.get(&setting) {
        Some(Value::Array(values)) if values.iter().all(is_allowed) => Ok(()),
        Some(value) if is_allowed(value) => Ok(()),
        _ => config.allow_only(&setting, &[]),
    }
}

/// Checks the keys that no family implements.
pub(crate) fn check_gguf(config: &Config) -> Result<()> {
    SWITCHES.iter().try_for_each(|key| allow_numbers(config, key, &[0.0]))?;
    FACTORS.iter().try_for_each(|key| allow_numbers(config, key, &[0.0, 1.0]))
}

/// Checks the keys whose values the family fixes. A file may repeat those values, but not give others.
pub(super) fn check_gguf_decoder(config: &Config, decoder: &DecoderConfig) -> Result<()> {
    let default_scale = (decoder.layers[0].head_dim as f32).sqrt().recip();
    allow_numbers(config, "attention.scale", &[0.0, decoder.attention_scale.unwrap_or(default_scale).into()])?;
    allow_numbers(config, "embedding_scale", &[0.0, decoder.embedding_scale.into()])?;
    allow_numbers(config, "residual_scale", &[0.0, decoder.residual_multiplier.into()])?;
    allow_numbers(config, "logit_scale", &[0.0, decoder.logits_scaling.into()])?;
    let groups = decoder.moe.and_then(|moe| moe.sigmoid_routing).map_or(1, |routing| routing.n_group);
    allow_numbers(config, "expert_group_count", &[0.0, 1.0, groups as f64])?;

    let activations = match decoder.hidden_act {
        Activation::Relu => ["relu2", "relu_sqr"],
        Activation::GeluTanh => ["gelu_pytorch_tanh", "gelu_new"],
        _ => ["silu", "swish"],
    };
    config.allow_only(&name("", "hidden_activation"), &activations.map(Into::into))?;

    // A window that covers the whole context changes nothing.
    let window = name("", "attention.sliding_window");
    let limits_attention = config.optional_count(&window)?.is_some_and(|window| window < decoder.context);
    if limits_attention && !decoder.reads_sliding_window {
        config.allow_only(&window, &[])?;
    }

    let pattern = name("", "attention.rope_pattern");
    let flags = config.get(&pattern).and_then(Value::as_array);
    for (layer, flag) in decoder.layers.iter().zip(flags.into_iter().flatten()) {
        ensure!(
            layer.rope.is_some() == (flag == true || flag == 1),
            Model,
            "{} leaves RoPE out of some layers, which is not supported in this model; use a release without that setting",
            config.describe(&pattern)
        );
    }
    Ok(())
}
