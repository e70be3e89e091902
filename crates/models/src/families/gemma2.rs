//! Gemma 2: a norm before and after both attention and the MLP, sliding windows in every second layer, and soft caps.

use tokenmill_core::{Activation, Result, Value};

use super::{Definition, Family};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{
        decoder_config::DecoderConfig,
        loader::{DecoderLoader, in_layer},
        rope::Rotary,
    },
};

pub(super) const GEMMA2: Family = Family {
    names: &["gemma2"],
    defaults: r#"{"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "tie_word_embeddings": true,
        "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
        "gemma2.attention.sliding_window": 4096, "gemma2.attn_logit_softcapping": 50,
        "gemma2.final_logit_softcapping": 30}"#,
    renames: &[],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<eos>", "<end_of_turn>"],
};

const SLIDING_WINDOW_PATTERN: usize = 2;

const LAYERS_OF_27B: usize = 46;

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    config.allow_only(&name("use_bidirectional_attention", ""), &[false.into()])?;
    let cap = config.optional_number(&name("attn_logit_softcapping", "attn_logit_softcapping"))?;
    let decoder = read_common_config(checkpoint, Rotary::Full, SLIDING_WINDOW_PATTERN)?;
    let decoder = DecoderConfig { attn_logit_softcapping: cap.map(|cap| cap as f32), ..decoder };
    with_gemma2_layers(decoder, checkpoint, LAYERS_OF_27B)
}

/// The part of the config that all later Gemmas share. Every `period`-th layer is full attention.
pub(super) fn read_common_config(checkpoint: &Checkpoint, rotary: Rotary, period: usize) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    config.allow_only(&name("hidden_activation", ""), &["gelu_pytorch_tanh".into()])?;
    let decoder = DecoderConfig::read_common(checkpoint, rotary)?.with_sliding_window(config, period)?;
    let cap = config.optional_number(&name("final_logit_softcapping", "final_logit_softcapping"))?;
    Ok(DecoderConfig {
        hidden_act: Activation::GeluTanh,
        embedding_scale: (decoder.hidden_size as f32).sqrt(),
        final_logit_softcapping: cap.map(|cap| cap as f32),
        ..decoder
    })
}

/// Adds the layers, norms and query scale that Gemma 3 has too.
pub(super) fn with_gemma2_layers(
    decoder: DecoderConfig,
    checkpoint: &Checkpoint,
    layers_of_27b: usize,
) -> Result<DecoderConfig> {
    // GGUF lacks this setting. It is the head size in every release but the 27B.
    let default_scalar = if decoder.layers.len() == layers_of_27b {
        decoder.hidden_size / decoder.num_attention_heads
    } else {
        decoder.layers[0].head_dim
    };
    let scalar = checkpoint.config.number(&name("query_pre_attn_scalar", ""), Some(default_scalar as f64))?;
    Ok(DecoderConfig {
        decoder_layer,
        zero_centered_norms: true,
        attention_scale: Some(scalar.sqrt().recip() as f32),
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
