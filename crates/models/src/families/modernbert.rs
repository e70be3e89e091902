//! ModernBERT: a pre-norm encoder with RoPE and GeGLU. Two layers in three have a sliding window.

use serde_json::Value as Json;
use tokenmill_core::{Activation, Result, Value, VarlenAttention};

use super::{Definition, Family, bert::BERT};
use crate::{
    architecture::Architecture,
    checkpoint::{
        Checkpoint, Quant,
        config::{Config, Format, Name, name},
    },
    layers::{encoder::EncoderLoader, loader::slice_outputs},
    metadata::pooling::{GGUF_CLS, GGUF_MEAN, HeadLayer, Pool, Pooling, is_reranker},
};

pub(super) const MODERNBERT: Family =
    Family { names: &["modernbert", "modern-bert"], definition: Definition::Custom(build), ..BERT };

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let config = &checkpoint.config;
    config.allow_only(&activation(), &["gelu".into(), "silu".into()])?;
    let mut loader = EncoderLoader::new(checkpoint, quant)?;
    loader.layer_norm_eps = config.number(&name("norm_eps", "attention.layer_norm_epsilon"), Some(1e-5))? as f32;
    let radius = config.count(&name("local_attention", "attention.sliding_window"), Some(128))? / 2;
    let global_rope =
        loader.rope(theta(config, "full_attention", name("global_rope_theta", "rope.freq_base"), 160_000.0)?)?;
    let local_rope =
        loader.rope(theta(config, "sliding_attention", name("local_rope_theta", "rope.freq_base_swa"), 10_000.0)?)?;

    let prefix = loader.find_prefix(&["model."], "final_norm.weight");
    let in_model = |hf: &str, gguf: &str| name(format!("{prefix}{hf}"), gguf);
    let mut x = loader.embed(&in_model("embeddings.tok_embeddings.weight", "token_embd.weight"))?;
    x = loader.layer_norm(&in_model("embeddings.norm", "token_embd_norm"), x)?;
    loader.builder.end_stage(x);

    for index in 0..loader.sizes.layers {
        let layer = in_model(&format!("layers.{index}"), &format!("blk.{index}"));
        let (rope, radius) = if is_local(config, index)? { (&local_rope, Some(radius)) } else { (&global_rope, None) };
        // The embeddings have just been normalized.
        let normed = if index == 0 { x } else { loader.layer_norm(&layer.join("attn_norm", "attn_norm"), x)? };
        let qkv = loader.fused_qkv(&layer.join("attn.Wqkv", "attn_qkv"))?;
        let hidden = loader.attention(normed, qkv, Some(rope), VarlenAttention { radius, relative_bias: None });
        x = loader.attention_output(&layer.join("attn.Wo", "attn_output"), hidden, x)?;
        x = mlp(&mut loader, &layer, x)?;
        loader.builder.end_stage(x);
    }
    x = loader.layer_norm(&in_model("final_norm", "output_norm"), x)?;
    let pooling = pooling(&loader)?;
    Ok(loader.finish(x, MODERNBERT.name(), pooling))
}

fn activation() -> Name {
    name("hidden_activation", "hidden_activation")
}

/// The base of RoPE in the layers of one type. `older` is its name outside `rope_parameters`.
fn theta(config: &Config, layer_type: &str, older: Name, default: f64) -> Result<f64> {
    for rope_type in ["rope_parameters.rope_type".to_owned(), format!("rope_parameters.{layer_type}.rope_type")] {
        config.allow_only(&name(rope_type, "rope.scaling.type"), &["default".into(), "none".into()])?;
    }
    let names = [name(format!("rope_parameters.{layer_type}.rope_theta"), ""), older];
    config.number(config.first_present(&names), Some(default))
}

/// Whether a layer has the sliding window.
fn is_local(config: &Config, index: usize) -> Result<bool> {
    let period = name("global_attn_every_n_layers", "attention.sliding_window_pattern");
    match config.get(&name("layer_types", "attention.sliding_window_pattern")).and_then(|types| types.get(index)) {
        Some(layer_type) => Ok(layer_type == "sliding_attention" || layer_type == true || layer_type == 1),
        None => Ok(!index.is_multiple_of(config.count(&period, Some(3))?)),
    }
}

/// `x + down(activation(gate(norm(x))) × up(norm(x)))`. The gate is the first half of one matrix.
fn mlp(loader: &mut EncoderLoader, layer: &Name, x: Value) -> Result<Value> {
    let size = loader.intermediate_size;
    let normed = loader.layer_norm(&layer.join("mlp_norm", "ffn_norm"), x)?;
    let fused = loader.linear_weights(&layer.join("mlp.Wi", "ffn_up"), 2 * size, loader.sizes.width)?;
    let (gate, up) = (slice_outputs(&fused, 0..size), slice_outputs(&fused, size..2 * size));
    let hidden = if loader.checkpoint.config.get(&activation()).is_some_and(|activation| activation == "silu") {
        loader.builder.gated_linear(normed, gate, up, Activation::Silu)
    } else {
        let [gate, up] = loader.builder.linears("gate and up", normed, [gate, up]);
        let gate = loader.builder.gelu(gate);
        loader.builder.gate(up, gate, Activation::Identity)
    };
    loader.down(&layer.join("mlp.Wo", "ffn_down"), hidden, x)
}

/// A cross-encoder's head is `classifier(norm(gelu(dense(x))))`.
fn pooling(loader: &EncoderLoader) -> Result<Pooling> {
    let (checkpoint, width) = (loader.checkpoint, loader.sizes.width);
    let config = &checkpoint.config;
    let classifier = name("classifier", "cls.output");
    if !is_reranker(checkpoint, &classifier, width) {
        // A checkpoint from pre-training has a head that embeddings do not use.
        for unused in [name("head.", "cls.weight"), name("decoder.", "cls.bias"), name("", "cls.norm.")] {
            checkpoint.skip(&unused);
        }
        return Pooling::of_embedder(config, Vec::new());
    }
    config.allow_only(&name("classifier_activation", "classifier.activation"), &["gelu".into()])?;
    let setting = name("classifier_pooling", "classifier.pooling_type");
    config.allow_only(&setting, &[Json::from("mean"), GGUF_MEAN.into(), "cls".into(), GGUF_CLS.into()])?;
    // The defaults are those of llama.cpp and of Transformers.
    let is_mean =
        config.get(&setting).map_or(config.format == Format::Gguf, |pool| pool == "mean" || pool == GGUF_MEAN);
    let [weight, bias] = loader.norm_weights(&name("head.norm", "cls.norm"))?;
    let head = vec![
        HeadLayer::linear(checkpoint, &name("head.dense", "cls"), width, width)?,
        HeadLayer::Gelu,
        HeadLayer::LayerNorm { weight, bias, epsilon: loader.layer_norm_eps },
        HeadLayer::linear(checkpoint, &classifier, 1, width)?,
    ];
    Ok(Pooling::of_reranker(if is_mean { Pool::Mean } else { Pool::First }, head))
}
