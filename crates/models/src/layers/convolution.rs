//! Depthwise causal convolutions, and LFM2's gated short convolution, which is a mixer by itself.

use std::ops::Range;

use tokenmill_core::{Activation, CausalConv, MAX_TAPS, Result, Value, ensure};

use super::loader::{DecoderLoader, in_layer, slice_outputs};
use crate::checkpoint::{
    Checkpoint,
    config::{Config, Name},
};

pub(crate) fn read_kernel_size(config: &Config, setting: &Name) -> Result<usize> {
    let size = config.count(setting, None)?;
    ensure!(size <= MAX_TAPS, Model, "the convolution has {size} taps, over the limit of {MAX_TAPS}");
    Ok(size)
}

/// The tensors of a depthwise convolution.
pub(super) struct ConvWeights {
    kernel_size: usize,
    /// As `[channel, tap]`.
    weight: Vec<f32>,
    bias: Option<Vec<f32>>,
}

impl ConvWeights {
    /// The bias is read if the convolution must have one or the file has one.
    pub fn read(
        checkpoint: &Checkpoint,
        name: &Name,
        channels: usize,
        kernel_size: usize,
        needs_bias: bool,
    ) -> Result<Self> {
        let weight = checkpoint.floats(&name.join("weight", "weight"), &[channels, kernel_size])?;
        let bias = name.join("bias", "bias");
        let bias = (needs_bias || checkpoint.has(&bias)).then(|| checkpoint.vector(&bias, channels)).transpose()?;
        Ok(Self { kernel_size, weight, bias })
    }

    /// The convolution of some channels, followed by SiLU.
    pub fn with_silu(&self, channels: Range<usize>) -> CausalConv {
        let mut taps = Vec::with_capacity(self.kernel_size * channels.len());
        for tap in 0..self.kernel_size {
            taps.extend(channels.clone().map(|channel| self.weight[channel * self.kernel_size + tap]));
        }
        CausalConv { taps, bias: self.bias.as_ref().map(|bias| bias[channels].to_vec()), has_silu: true }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ShortConvConfig {
    /// `conv_L_cache`.
    pub kernel_size: usize,
    /// Whether the convolution and both projections have a bias.
    pub has_bias: bool,
}

impl DecoderLoader<'_> {
    /// `out_proj(C × conv(B × x))`, where `in_proj` gives `B`, `C` and `x`.
    pub(super) fn short_conv(
        &mut self,
        index: usize,
        ShortConvConfig { kernel_size, has_bias }: ShortConvConfig,
        input: Value,
        residual: Option<Value>,
    ) -> Result<Value> {
        let name = |module: &str| in_layer(index, &format!("conv.{module}"), &format!("shortconv.{module}"));
        let size = self.decoder.hidden_size;
        let in_proj = self.linear_weights(&name("in_proj"), 3 * size, size, has_bias)?;
        let conv = ConvWeights::read(self.checkpoint, &name("conv"), size, kernel_size, has_bias)?;
        let out_proj = self.linear_weights(&name("out_proj"), size, size, has_bias)?;

        let [b, c, x] = [0, 1, 2].map(|part| slice_outputs(&in_proj, part * size..(part + 1) * size));
        let [b, c, x] = self.builder.linears("convolution inputs", input, [b, c, x]);
        let x = self.builder.gate(x, b, Activation::Identity);
        let x = self.builder.causal_conv1d(x, CausalConv { has_silu: false, ..conv.with_silu(0..size) });
        let x = self.builder.gate(x, c, Activation::Identity);
        let x = self.output_rows(index, x);
        Ok(self.builder.linear("convolution output", x, out_proj, residual))
    }
}
