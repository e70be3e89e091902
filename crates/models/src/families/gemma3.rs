//! Gemma 3: a norm before and after both attention and the MLP, and sliding-window attention in most layers.

use tokenmill_core::{Activation, Result, Value};

use super::{Definition, Family};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{
        decoder_config::DecoderConfig,
        loader::{DecoderLoader, in_layer},
        rope::{self, Rotary},
    },
};

pub(super) const GEMMA3: Family = Family {
    names: &["gemma3", "gemma3_text"],
    defaults: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": true}"#,
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<eos>", "<end_of_turn>"],
};

/// By default, every sixth layer is full attention.
const SLIDING_WINDOW_PATTERN: usize = 6;

const LAYERS_OF_27B: usize = 62;

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let mut decoder = read_common_config(checkpoint, Rotary::Full)?;
    let head_dim = decoder.layers[0].head_dim;
    let local_rope = rope::local(checkpoint, head_dim, decoder.context)?;
    for layer in &mut decoder.layers {
        if layer.sliding_window.is_some() {
            layer.rope = Some(local_rope.clone());
        }
    }
    // GGUF lacks this setting. It is the head size in every release but the 27B.
    let default_scalar = if decoder.layers.len() == LAYERS_OF_27B {
        decoder.hidden_size / decoder.num_attention_heads
    } else {
        head_dim
    };
    let scalar = checkpoint.config.number(&name("query_pre_attn_scalar", ""), Some(default_scalar as f64))?;
    Ok(DecoderConfig {
        decoder_layer,
        zero_centered_norms: true,
        attention_scale: Some(scalar.sqrt().recip() as f32),
        ..decoder
    })
}

/// The part of the config that Gemma 4 shares.
pub(super) fn read_common_config(checkpoint: &Checkpoint, rotary: Rotary) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    config.allow_only(&name("hidden_activation", ""), &["gelu_pytorch_tanh".into()])?;
    config.allow_only(&name("use_bidirectional_attention", ""), &[false.into(), "vision".into()])?;

    // The pattern is either a period or a list with a flag for each layer.
    let patterns =
        [name("sliding_window_pattern", "attention.sliding_window_pattern"), name("_sliding_window_pattern", "")];
    let period = if config.get(&patterns[0]).is_some_and(|pattern| pattern.is_array()) {
        SLIDING_WINDOW_PATTERN
    } else {
        config.count(config.first_present(&patterns), Some(SLIDING_WINDOW_PATTERN))?
    };
    let mut decoder = DecoderConfig::read_common(checkpoint, rotary)?.with_sliding_window(config, period)?;

    let softcapping = name("final_logit_softcapping", "final_logit_softcapping");
    if config.get(&softcapping).is_some_and(|cap| cap.as_f64() != Some(0.0)) {
        decoder.final_logit_softcapping = Some(config.number(&softcapping, None)? as f32);
    }
    Ok(DecoderConfig {
        hidden_act: Activation::GeluTanh,
        embedding_scale: (decoder.hidden_size as f32).sqrt(),
        qk_norm: true,
        ..decoder
    })
}

fn decoder_layer(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let x = attention_block(loader, index, x)?;
    let normed = loader.norm(&in_layer(index, "pre_feedforward_layernorm", "ffn_norm"), x, None)?;
    let hidden = loader.mlp(index, normed, None)?;
    loader.norm(&in_layer(index, "post_feedforward_layernorm", "post_ffw_norm"), hidden, Some(x))
}

/// `x + norm(self_attn(norm(x)))`.
pub(super) fn attention_block(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let normed = loader.norm(&in_layer(index, "input_layernorm", "attn_norm"), x, None)?;
    let hidden = loader.self_attention(index, normed, None)?;
    let residual = loader.output_rows(index, x);
    loader.norm(&in_layer(index, "post_attention_layernorm", "post_attention_norm"), hidden, Some(residual))
}
