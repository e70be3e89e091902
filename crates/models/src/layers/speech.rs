//! What the speech families share: convolutions, and Whisper's pre-LayerNorm transformer with self-attention and
//! cross-attention.

use tokenmill_core::{AttentionMask, Conv2dShape, KvCacheShape, LinearWeights, Result, Rows, Value};

use super::{builder::PlanBuilder, limits::split_into_heads};
use crate::checkpoint::{Checkpoint, Quant, config::name};

const LAYER_NORM_EPS: f32 = 1e-5;

/// The sizes of an encoder or a decoder.
#[derive(Clone, Copy)]
pub(crate) struct SpeechConfig {
    pub d_model: usize,
    pub attention_heads: usize,
    pub ffn_dim: usize,
}

/// What a transformer's ops are called in a profile.
pub(crate) struct ProfileNames {
    linear: &'static str,
    self_attention: &'static str,
}

pub(crate) const ENCODER: ProfileNames =
    ProfileNames { linear: "encoder products", self_attention: "encoder attention" };
pub(crate) const DECODER: ProfileNames = ProfileNames { linear: "decoder products", self_attention: "attention" };

/// Builds one plan of a speech model. These models do not load from GGUF, so their tensors have no GGUF names.
pub(crate) struct SpeechLoader<'a> {
    pub builder: PlanBuilder,
    checkpoint: &'a Checkpoint,
    quant: Option<Quant>,
    config: SpeechConfig,
    head_dim: usize,
    names: ProfileNames,
}

impl<'a> SpeechLoader<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        quant: Option<Quant>,
        config: SpeechConfig,
        names: ProfileNames,
    ) -> Result<Self> {
        let head_dim = split_into_heads(config.d_model, config.attention_heads)?;
        Ok(Self { builder: PlanBuilder::default(), checkpoint, quant, config, head_dim, names })
    }

    pub fn linear_weights(&self, module: &str, rows: usize, columns: usize, needs_bias: bool) -> Result<LinearWeights> {
        let LinearWeights { weight, bias, .. } =
            self.checkpoint.linear_weights(&name(module, ""), rows, columns, needs_bias, self.quant)?;
        Ok(LinearWeights::new(weight.into_f16_if_lossless(), bias))
    }

    /// A linear layer with a bias.
    pub fn linear(
        &mut self,
        module: &str,
        input: Value,
        out_features: usize,
        in_features: usize,
        residual: Option<Value>,
    ) -> Result<Value> {
        let weights = self.linear_weights(module, out_features, in_features, true)?;
        Ok(self.builder.linear(self.names.linear, input, weights, residual))
    }

    pub fn layer_norm(&mut self, module: &str, input: Value) -> Result<Value> {
        let weight = self.checkpoint.vector(&name(format!("{module}.weight"), ""), self.config.d_model)?;
        let bias = self.checkpoint.vector(&name(format!("{module}.bias"), ""), self.config.d_model)?;
        Ok(self.builder.layer_norm(input, weight, bias, LAYER_NORM_EPS))
    }

    /// A convolution, as im2col and a matrix product, followed by GELU.
    ///
    /// A model's first convolution sums few inputs for each output, so it is never quantized.
    pub fn conv_gelu(
        &mut self,
        module: &str,
        input: Value,
        conv_shape: Conv2dShape,
        out_channels: usize,
        is_first: bool,
    ) -> Result<Value> {
        let [kernel_time, kernel_frequency] = conv_shape.kernel;
        let shape = [out_channels, conv_shape.channels, kernel_frequency, kernel_time];
        let quant = if is_first { None } else { self.quant };
        let weight = self.checkpoint.conv_weight(&name(format!("{module}.weight"), ""), &shape, quant)?;
        let bias = self.checkpoint.vector(&name(format!("{module}.bias"), ""), out_channels)?;
        let weights = LinearWeights::new(weight, Some(bias.into()));

        let x = self.builder.im2col(input, conv_shape);
        let x = self.builder.linear("encoder convolutions", x, weights, None);
        Ok(self.builder.gelu(x))
    }

    /// Adds a KV cache. One for cross-attention has a fixed number of `encoder_rows`.
    pub fn kv_cache(&mut self, encoder_rows: Option<usize>) -> usize {
        self.builder
            .kv_cache(KvCacheShape { encoder_rows, ..KvCacheShape::new(self.config.attention_heads, self.head_dim) })
    }

    /// `x + self_attn(layer_norm(x))`.
    pub fn self_attention(&mut self, layer: &str, x: Value, cache: usize, mask: AttentionMask) -> Result<Value> {
        let module = format!("{layer}.self_attn");
        let normed = self.layer_norm(&format!("{module}_layer_norm"), x)?;
        let qkv_proj = self.qkv_weights(&module)?;
        let [query, key, value] = self.builder.linears(self.names.linear, normed, qkv_proj);
        let attended = self.builder.attention(query, Some([key, value]), cache, self.attention_scale(), mask);
        self.builder.rename_last(self.names.self_attention);
        self.out_proj(&module, attended, x)
    }

    /// `x + encoder_attn(layer_norm(x), encoder_output)`, and the query.
    pub fn cross_attention(
        &mut self,
        layer: &str,
        x: Value,
        encoder_output: Value,
        cache: usize,
    ) -> Result<(Value, Value)> {
        let module = format!("{layer}.encoder_attn");
        let normed = self.layer_norm(&format!("{module}_layer_norm"), x)?;
        let [q_proj, k_proj, v_proj] = self.qkv_weights(&module)?;
        let key_value = self.builder.linears("audio keys and values", encoder_output, [k_proj, v_proj]);
        let query = self.builder.linear(self.names.linear, normed, q_proj, None);
        let scale = self.attention_scale();
        let attended = self.builder.attention(query, Some(key_value), cache, scale, AttentionMask::Bidirectional);
        self.builder.rename_last("attention to audio");
        Ok((self.out_proj(&module, attended, x)?, query))
    }

    /// The first `width` columns, and the others if there are any.
    pub fn split_columns(&mut self, x: Value, width: usize) -> (Value, Option<Value>) {
        let all = self.builder.width(x);
        if all == width {
            return (x, None);
        }
        (self.builder.select_columns(x, 0..width), Some(self.builder.select_columns(x, width..all)))
    }

    /// Concatenates along the feature dimension.
    pub fn join_columns(&mut self, first: Value, others: impl IntoIterator<Item = Value>) -> Value {
        others.into_iter().fold(first, |left, right| {
            let joined = self.builder.concat(left, right);
            self.builder.rename_last("alignment heads");
            joined
        })
    }

    fn attention_scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }

    /// Whisper's `k_proj` has no bias.
    fn qkv_weights(&self, module: &str) -> Result<[LinearWeights; 3]> {
        let d_model = self.config.d_model;
        let load = |part, needs_bias| self.linear_weights(&format!("{module}.{part}"), d_model, d_model, needs_bias);
        Ok([load("q_proj", true)?, load("k_proj", false)?, load("v_proj", true)?])
    }

    fn out_proj(&mut self, module: &str, input: Value, residual: Value) -> Result<Value> {
        let d_model = self.config.d_model;
        self.linear(&format!("{module}.out_proj"), input, d_model, d_model, Some(residual))
    }

    /// `x + fc2(gelu(fc1(layer_norm(x))))`.
    pub fn mlp(&mut self, layer: &str, x: Value) -> Result<Value> {
        let SpeechConfig { d_model, ffn_dim, .. } = self.config;
        let normed = self.layer_norm(&format!("{layer}.final_layer_norm"), x)?;
        let hidden = self.linear(&format!("{layer}.fc1"), normed, ffn_dim, d_model, None)?;
        let hidden = self.builder.gelu(hidden);
        self.linear(&format!("{layer}.fc2"), hidden, d_model, ffn_dim, Some(x))
    }

    /// Adds position embeddings to the batch's input rows, and runs them through the encoder's layers.
    ///
    /// An encoder layer needs its keys and values only once, so all the layers share one KV cache.
    pub fn encoder_layers(&mut self, encoder: &str, count: usize, positions: Vec<f32>) -> Result<Value> {
        let cache = self.kv_cache(None);
        let mut x = self.builder.input_embeds(Rows::All, self.config.d_model);
        x = self.builder.add_positions(x, positions);
        for index in 0..count {
            let layer = format!("{encoder}.layers.{index}");
            self.builder.end_stage(x);
            x = self.self_attention(&layer, x, cache, AttentionMask::Bidirectional)?;
            x = self.mlp(&layer, x)?;
        }
        Ok(x)
    }
}
