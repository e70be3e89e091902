//! Gemma 3: a norm on both sides of each part of a layer, and a window in most layers.

use tokenmill_core::{Activation, Result, Value};

use super::{Family, Kind};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{
        decoder::Decoder,
        decoder_layer::{Loader, part},
        rope::{self, Turns},
    },
};

pub(super) const GEMMA3: Family = Family {
    names: &["gemma3", "gemma3_text"],
    defaults: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": true}"#,
    kind: Kind::Decoder(describe),
    stop_tokens: &["<eos>", "<end_of_turn>"],
};

fn describe(checkpoint: &Checkpoint) -> Result<Decoder> {
    let (config, mut decoder) = (&checkpoint.config, shared(checkpoint, Turns::Whole)?);
    let head_size = decoder.layers[0].head_size;
    let local = rope::local(checkpoint, head_size, decoder.context)?;
    decoder
        .layers
        .iter_mut()
        .filter(|layer| layer.window.is_some())
        .for_each(|layer| layer.rope_config = Some(local.clone()));
    // GGUF lacks this setting. It is the head size in every release but the largest.
    let usual = if decoder.layers.len() == 62 { decoder.width / decoder.heads } else { head_size };
    let scalar = config.number(&name("query_pre_attn_scalar", ""), Some(usual as f64))?;
    Ok(Decoder { layer, offset_norms: true, attention_scale: Some(scalar.sqrt().recip() as f32), ..decoder })
}

/// What Gemma 4 has too.
pub(super) fn shared(checkpoint: &Checkpoint, turns: Turns) -> Result<Decoder> {
    let config = &checkpoint.config;
    config.allow_only(&name("hidden_activation", ""), &["gelu_pytorch_tanh".into()])?;
    config.allow_only(&name("use_bidirectional_attention", ""), &[false.into(), "vision".into()])?;
    let periods =
        [name("sliding_window_pattern", "attention.sliding_window_pattern"), name("_sliding_window_pattern", "")];
    let is_listed = config.get(&periods[0]).is_some_and(|pattern| pattern.is_array());
    let period = if is_listed { 6 } else { config.count(config.first(&periods), Some(6))? };
    let decoder = Decoder::read_any(checkpoint, turns)?.with_window(config, period)?;
    let cap = name("final_logit_softcapping", "final_logit_softcapping");
    let is_capped = config.get(&cap).is_some_and(|cap| cap.as_f64() != Some(0.0));
    Ok(Decoder {
        activation: Activation::GeluTanh,
        embedding_scale: (decoder.width as f32).sqrt(),
        logit_cap: is_capped.then(|| config.number(&cap, None)).transpose()?.map(|cap| cap as f32),
        head_norms: true,
        ..decoder
    })
}

fn layer(loader: &mut Loader, index: usize, x: Value) -> Result<Value> {
    let (x, result) = first_parts(loader, index, x)?;
    loader.norm(&part(index, "post_feedforward_layernorm", "post_ffw_norm"), result, Some(x))
}

/// The stream after attention, and the result of the feed-forward part before its second norm.
pub(super) fn first_parts(loader: &mut Loader, index: usize, x: Value) -> Result<(Value, Value)> {
    let normed = loader.norm(&part(index, "input_layernorm", "attn_norm"), x, None)?;
    let (mixed, x) = (loader.attention(index, normed, None)?, loader.wanted(index, x));
    let x = loader.norm(&part(index, "post_attention_layernorm", "post_attention_norm"), mixed, Some(x))?;
    let normed = loader.norm(&part(index, "pre_feedforward_layernorm", "ffn_norm"), x, None)?;
    Ok((x, loader.feed_forward(index, normed, None)?))
}
