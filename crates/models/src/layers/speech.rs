//! What the speech families share: convolutions, and layers with a LayerNorm before each part.

use tokenmill_core::{AttentionMask, Cache, Conv2dShape, LinearWeights, Result, Rows, Value};

use super::{builder::Builder, limits::head_share};
use crate::checkpoint::{Checkpoint, Quant, config::name};

const EPSILON: f32 = 1e-5;

/// Appends the ops of one transformer. Speech models come only in folders, so tensors have one name.
pub(crate) struct Stack<'a> {
    pub builder: Builder,
    checkpoint: &'a Checkpoint,
    quant: Option<Quant>,
    width: usize,
    heads: usize,
    head_size: usize,
    hidden: usize,
    /// What the ops are called in a profile: products, then attention.
    names: [&'static str; 2],
}

pub(crate) const ENCODER: [&str; 2] = ["encoder products", "encoder attention"];

impl<'a> Stack<'a> {
    /// The sizes are the width, the heads and the width of the feed-forward part.
    pub fn new(
        checkpoint: &'a Checkpoint,
        quant: Option<Quant>,
        [width, heads, hidden]: [usize; 3],
        names: [&'static str; 2],
    ) -> Result<Self> {
        let head_size = head_share(width, heads)?;
        Ok(Self { builder: Builder::default(), checkpoint, quant, width, heads, head_size, hidden, names })
    }

    pub fn affine(&self, tensor: &str, rows: usize, columns: usize, needs_bias: bool) -> Result<LinearWeights> {
        let LinearWeights { weight, bias } =
            self.checkpoint.affine(&name(tensor, ""), rows, columns, needs_bias, self.quant)?;
        Ok(LinearWeights { weight: weight.narrowed(), bias })
    }

    pub fn linear(
        &mut self,
        tensor: &str,
        input: Value,
        [rows, columns]: [usize; 2],
        residual: Option<Value>,
    ) -> Result<Value> {
        let map = self.affine(tensor, rows, columns, true)?;
        Ok(self.builder.linear(self.names[0], input, [map], residual)[0])
    }

    pub fn norm(&mut self, tensor: &str, input: Value) -> Result<Value> {
        let [scale, shift] =
            ["weight", "bias"].map(|part| self.checkpoint.vector(&name(format!("{tensor}.{part}"), ""), self.width));
        Ok(self.builder.layer_norm(input, [scale?, shift?], EPSILON))
    }

    /// A convolution and its GELU. The first one sees few values for each result, so it is never quantized.
    pub fn convolve(
        &mut self,
        tensor: &str,
        input: Value,
        conv_shape: Conv2dShape,
        outputs: usize,
        is_first: bool,
    ) -> Result<Value> {
        let shape = [outputs, conv_shape.channels, conv_shape.kernel[1], conv_shape.kernel[0]];
        let weight =
            self.checkpoint.filters(&name(format!("{tensor}.weight"), ""), &shape, self.quant.filter(|_| !is_first))?;
        let bias = Some(self.checkpoint.vector(&name(format!("{tensor}.bias"), ""), outputs)?.into());
        let patches = self.builder.patches(input, conv_shape);
        let [result] = self.builder.linear("encoder convolutions", patches, [LinearWeights { weight, bias }], None);
        Ok(self.builder.gelu(result))
    }

    /// A cache for attention. With `given`, it holds that many given rows.
    pub fn cache(&mut self, given: Option<usize>) -> usize {
        self.builder.cache(Cache { encoder_rows: given, ..Cache::new(self.heads, self.head_size) })
    }

    /// Adds to `x` its attention to itself, or to `source`. Whisper's keys have no bias.
    pub fn attend(
        &mut self,
        part: &str,
        x: Value,
        source: Option<Value>,
        cache: usize,
        attention_mask: AttentionMask,
    ) -> Result<Value> {
        let (normed, width) = (self.norm(&format!("{part}_layer_norm"), x)?, self.width);
        let [query, key, value] =
            ["q", "k", "v"].map(|kind| self.affine(&format!("{part}.{kind}_proj"), width, width, kind != "k"));
        let [query, key, value] = match source {
            None => self.builder.linear(self.names[0], normed, [query?, key?, value?], None),
            Some(source) => {
                let [key, value] = self.builder.linear("audio keys and values", source, [key?, value?], None);
                [self.builder.linear(self.names[0], normed, [query?], None)[0], key, value]
            }
        };
        let scale = (self.head_size as f32).sqrt().recip();
        let mixed = self.builder.attention(query, Some([key, value]), cache, scale, attention_mask);
        self.builder.rename_last(if source.is_some() { "attention to audio" } else { self.names[1] });
        self.linear(&format!("{part}.out_proj"), mixed, [width, width], Some(x))
    }

    pub fn feed_forward(&mut self, layer: &str, x: Value) -> Result<Value> {
        let normed = self.norm(&format!("{layer}.final_layer_norm"), x)?;
        let hidden = self.linear(&format!("{layer}.fc1"), normed, [self.hidden, self.width], None)?;
        let hidden = self.builder.gelu(hidden);
        self.linear(&format!("{layer}.fc2"), hidden, [self.width, self.hidden], Some(x))
    }

    /// The given rows with their positions, through so many layers. Those need their keys only once, so all share a cache.
    pub fn encode(&mut self, prefix: &str, layers: usize, positions: Vec<f32>) -> Result<Value> {
        let (x, cache) = (self.builder.given(Rows::All, self.width), self.cache(None));
        let mut x = self.builder.add_positions(x, positions);
        for layer in (0..layers).map(|index| format!("{prefix}.layers.{index}")) {
            self.builder.end_stage(x);
            x = self.attend(&format!("{layer}.self_attn"), x, None, cache, AttentionMask::Bidirectional)?;
            x = self.feed_forward(&layer, x)?;
        }
        Ok(x)
    }
}
