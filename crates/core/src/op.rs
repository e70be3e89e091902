//! The ops that a plan is made of, and their parameters. Ops are coarse and already fused, so a device needs no graph
//! optimizer.

use std::{collections::HashMap, ops::Range, slice, sync::Arc};

use crate::{Value, Weight};

/// The largest kernel size of an [`Op::CausalConv1d`].
pub const MAX_TAPS: usize = 16;

/// The weights of a linear layer: `y = weight · x + bias`.
#[derive(Clone, Debug)]
pub struct LinearWeights {
    /// One row per output.
    pub weight: Weight,
    /// One value per output.
    pub bias: Option<Arc<[f32]>>,
}

/// One output of an [`Op::Linear`].
#[derive(Clone, Debug)]
pub struct Projection {
    /// The weight and bias.
    pub weights: LinearWeights,
    /// A value to add to the result.
    pub residual: Option<Value>,
    /// The result.
    pub output: Value,
}

/// The activation function of a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x × sigmoid(x)`.
    Silu,
    /// GELU in its tanh form, which is `x × sigmoid(√(8/π) × (x + 0.044715 x³))`.
    GeluTanh,
}

/// Rotary position embedding (RoPE) in the NeoX, or `rotate_half`, layout.
///
/// With `n` frequencies, elements `i` and `i + n` of a head are rotated by the angle `position × frequencies[i]`. The
/// rotary dimension is therefore `2n`.
#[derive(Clone, Debug)]
pub struct RopeConfig {
    /// The angle per position of each pair (`inv_freq` in Transformers).
    pub frequencies: Vec<f32>,
    /// The frequencies that replace them, at every position, in a [LongRoPE](crate::SeqState::longrope) sequence.
    pub long_frequencies: Vec<f32>,
    /// The factor on the rotated elements (`attention_scaling` in Transformers).
    pub attention_scaling: f32,
}

impl RopeConfig {
    /// The frequencies for a sequence.
    pub fn frequencies(&self, longrope: bool) -> &[f32] {
        if longrope { &self.long_frequencies } else { &self.frequencies }
    }
}

/// One expert of an MoE layer, which is a gated MLP: `down(activation(gate(x)) × up(x))`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Expert {
    pub gate: LinearWeights,
    pub up: LinearWeights,
    pub down: LinearWeights,
}

/// A mixture-of-experts (MoE) layer. Each token is routed to the `top_k` experts with the highest router scores. Ties
/// go to the lower index.
#[derive(Clone, Debug)]
pub struct Moe {
    /// The experts, which all have the same shape.
    pub experts: Vec<Expert>,
    /// The number of experts per token.
    pub top_k: usize,
    /// Whether the routing weights are a softmax over the top `k` scores only. Otherwise it is over all scores.
    pub norm_topk_prob: bool,
    /// For each expert, a factor on its routing weight.
    pub scales: Vec<f32>,
    /// The activation function of the experts' gates.
    pub activation: Activation,
}

/// The parameters of a gated delta net (linear attention) layer.
///
/// Each head keeps a state matrix `S` of `key_size` by `value_size`. For each token it decays the state with `S ← eᵍ
/// S`, updates it with `S ← S + k (β (v − Sᵀk))ᵀ`, and outputs `Sᵀq`. Here `g = rate × softplus(decay + bias)` and `β =
/// sigmoid(beta)`, where `decay` and `beta` are inputs of [`Op::GatedDeltaNet`].
#[derive(Clone, Debug)]
pub struct GatedDeltaNet {
    /// The length of a query or a key.
    pub key_size: usize,
    /// The length of a value.
    pub value_size: usize,
    /// For each value head, the index of its query and key head.
    pub key_heads: Vec<usize>,
    /// For each value head, the `rate` in `g`.
    pub rates: Vec<f32>,
    /// For each value head, the `bias` in `g`.
    pub biases: Vec<f32>,
}

/// The shape of a 2-D convolution, for im2col. Each pair is `[time, frequency]`, and an input row is laid out as
/// `[time][frequency][channel]`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Conv2dShape {
    pub size: [usize; 2],
    pub channels: usize,
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    /// The zero padding on each side.
    pub padding: [usize; 2],
}

impl Conv2dShape {
    /// The size of the output along each axis.
    pub fn output_size(&self) -> [usize; 2] {
        [0, 1].map(|axis| {
            let padded = self.size[axis] + 2 * self.padding[axis];
            (padded + self.stride[axis]).saturating_sub(self.kernel[axis]) / self.stride[axis]
        })
    }

    /// The number of input values under the kernel at one output position.
    pub fn patch_len(&self) -> usize {
        self.channels * self.kernel[0] * self.kernel[1]
    }

    /// Writes one patch per output position. A patch is laid out as `[channel][frequency][time]`, to match PyTorch's
    /// filters.
    pub fn im2col(&self, row: &[f32], patches: &mut [f32]) {
        let taps = self.kernel[0] * self.kernel[1];
        let [_, output_bins] = self.output_size();
        for (index, patch) in patches.chunks_exact_mut(self.patch_len()).enumerate() {
            let first_time = index / output_bins * self.stride[0];
            let first_bin = index % output_bins * self.stride[1];
            for tap in 0..taps {
                // A coordinate in the leading padding wraps around, and so fails the same check as one past the end.
                let time = (first_time + tap % self.kernel[0]).wrapping_sub(self.padding[0]);
                let bin = (first_bin + tap / self.kernel[0]).wrapping_sub(self.padding[1]);
                let targets = patch[tap..].iter_mut().step_by(taps);
                if time < self.size[0] && bin < self.size[1] {
                    let channels = &row[(time * self.size[1] + bin) * self.channels..];
                    for (target, &value) in targets.zip(channels) {
                        *target = value;
                    }
                } else {
                    for target in targets {
                        *target = 0.0;
                    }
                }
            }
        }
    }
}

/// Which positions of the KV cache a query attends to. A sliding window narrows this further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionMask {
    /// Every position up to and including its own.
    Causal,
    /// Every position up to the end of its span or, in cross-attention, every encoder row.
    Bidirectional,
    /// Like [`Self::Causal`], but without position 0.
    SkipsFirst,
    /// Only the positions before its own. A sliding window is then one position wider, as it is for Gemma 4's draft
    /// model in Transformers.
    Earlier,
}

impl AttentionMask {
    /// The positions that the query at `position` attends to, in a cache that is filled up to `end`.
    pub(crate) fn visible_positions(self, position: usize, end: usize, window: Option<usize>) -> Range<usize> {
        let unwindowed = match self {
            Self::Causal => 0..position + 1,
            Self::Bidirectional => 0..end,
            Self::SkipsFirst => 1..position + 1,
            Self::Earlier => 0..position,
        };
        let Some(window) = window else { return unwindowed };
        let width = window + usize::from(self == Self::Earlier);
        unwindowed.end.saturating_sub(width).max(unwindowed.start)..unwindowed.end
    }
}

/// One operation of a model's forward pass.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
#[expect(clippy::large_enum_variant, reason = "a plan has few ops, and they are never moved")]
pub enum Op {
    /// Looks up each token's row of `table`, unless an input embedding [replaces](crate::Batch::input_embed_for) it.
    Embed { table: Weight, output: Value },
    /// Outputs the batch's input embeddings, padded with rows of zeros.
    InputEmbeds { output: Value },
    /// [Unfolds](Conv2dShape::im2col) each row into patches. An [`Op::Linear`] over those completes a 2-D convolution.
    Im2Col { input: Value, conv_shape: Conv2dShape, output: Value },
    /// Adds absolute position embeddings. `table` has a row for every position of the context.
    AddPositions { input: Value, table: Arc<[f32]>, output: Value },
    /// RMSNorm over each group of `scale.len()` values (a whole row, or one head), times `scale`, plus `residual`.
    RmsNorm { input: Value, scale: Arc<[f32]>, epsilon: f32, residual: Option<Value>, output: Value },
    /// LayerNorm over each row, times `scale`, plus `shift`.
    LayerNorm { input: Value, scale: Arc<[f32]>, shift: Arc<[f32]>, epsilon: f32, output: Value },
    /// Exact GELU: `x × Φ(x)`, where `Φ` is the standard normal distribution function.
    Gelu { input: Value, output: Value },
    /// Multiplies each value by `factor`.
    Scale { input: Value, factor: f32, output: Value },
    /// Computes `cap × tanh(input / cap)`.
    SoftCap { input: Value, cap: f32, output: Value },
    /// Computes `activation(gate) × input`. A gate of width 1 is broadcast over its row.
    Gate { input: Value, gate: Value, activation: Activation, output: Value },
    /// Applies several linear layers to the same input. If a row is a multiple of their input width, as after
    /// [`Op::Im2Col`], each chunk of that width is projected separately.
    ///
    /// Here and in [`Op::GatedLinear`], the weights must all have the same [column order](Weight::column_order).
    Linear { input: Value, projections: Vec<Projection> },
    /// Computes `activation(gate(input)) × up(input)`, the first half of a SwiGLU or GeGLU MLP.
    GatedLinear { input: Value, gate: LinearWeights, up: LinearWeights, activation: Activation, output: Value },
    /// An MoE layer. Routes each row by the router's `scores`, sums the weighted outputs of its experts from the
    /// highest score down, and adds `residual`.
    Moe { input: Value, scores: Value, moe: Arc<Moe>, residual: Option<Value>, output: Value },
    /// Applies RoPE to the rotary dimensions at the start of each head, and copies the rest.
    Rope { input: Value, head_size: usize, rope_config: Arc<RopeConfig>, output: Value },
    /// Paged attention, with grouped-query attention (GQA) if the query has more heads than the cache.
    ///
    /// It first writes the key and value in `new_kv` to the KV cache at index `cache`. `new_kv` is `None` if an earlier
    /// op writes that cache. A [cross-attention cache](crate::KvCacheShape::encoder_rows) is written in the step that has the
    /// encoder's output, and every query attends to all of it.
    Attention {
        query: Value,
        new_kv: Option<[Value; 2]>,
        cache: usize,
        scale: f32,
        attention_mask: AttentionMask,
        output: Value,
    },
    /// Writes a key and a value to a KV cache without attending, for a draft head or for layers on another device.
    KvWrite { new_kv: [Value; 2], cache: usize },
    /// Outputs the previous position's row, or zeros at position 0. The last row is kept in the sequence's slot.
    TokenShift { input: Value, output: Value },
    /// Concatenates two values along their columns.
    Concat { inputs: [Value; 2], output: Value },
    /// A depthwise causal convolution over positions, followed by SiLU. `taps` has one row of weights per kernel
    /// position, the oldest first. The previous inputs are kept in the sequence's slot.
    CausalConv1d { input: Value, taps: Arc<[f32]>, output: Value },
    /// The recurrence of a [`GatedDeltaNet`]. `inputs` are the query, key, value, decay and beta. The state matrices
    /// are kept in the sequence's slot.
    GatedDeltaNet { inputs: [Value; 5], delta_net: Arc<GatedDeltaNet>, output: Value },
    /// Gathers the batch's [output rows](crate::Batch::output_rows).
    SelectRows { input: Value, output: Value },
    /// Takes a slice of columns that begins at `start` and is as wide as the output.
    SelectColumns { input: Value, start: usize, output: Value },
}

impl Op {
    /// The values that the op reads.
    pub fn inputs(&self) -> Vec<Value> {
        match self {
            Op::Embed { .. } | Op::InputEmbeds { .. } => Vec::new(),
            Op::Linear { input, projections } => {
                projections.iter().filter_map(|p| p.residual).chain([*input]).collect()
            }
            Op::Attention { query, new_kv, .. } => {
                [*query].into_iter().chain(new_kv.iter().flatten().copied()).collect()
            }
            Op::RmsNorm { input, residual, .. } => [*input].into_iter().chain(*residual).collect(),
            Op::Moe { input, scores, residual, .. } => [*input, *scores].into_iter().chain(*residual).collect(),
            Op::Gate { input, gate, .. } => vec![*input, *gate],
            Op::GatedDeltaNet { inputs, .. } => inputs.to_vec(),
            Op::Concat { inputs, .. } | Op::KvWrite { new_kv: inputs, .. } => inputs.to_vec(),
            Op::AddPositions { input, .. }
            | Op::Im2Col { input, .. }
            | Op::LayerNorm { input, .. }
            | Op::Gelu { input, .. }
            | Op::Scale { input, .. }
            | Op::SoftCap { input, .. }
            | Op::GatedLinear { input, .. }
            | Op::Rope { input, .. }
            | Op::CausalConv1d { input, .. }
            | Op::TokenShift { input, .. }
            | Op::SelectRows { input, .. }
            | Op::SelectColumns { input, .. } => vec![*input],
        }
    }

    /// The values that the op writes.
    pub fn outputs(&self) -> Vec<Value> {
        match self {
            Op::Linear { projections, .. } => projections.iter().map(|p| p.output).collect(),
            Op::KvWrite { .. } => Vec::new(),
            Op::Embed { output, .. }
            | Op::InputEmbeds { output }
            | Op::Im2Col { output, .. }
            | Op::AddPositions { output, .. }
            | Op::RmsNorm { output, .. }
            | Op::LayerNorm { output, .. }
            | Op::Gelu { output, .. }
            | Op::Scale { output, .. }
            | Op::SoftCap { output, .. }
            | Op::Gate { output, .. }
            | Op::GatedLinear { output, .. }
            | Op::Moe { output, .. }
            | Op::Rope { output, .. }
            | Op::Attention { output, .. }
            | Op::CausalConv1d { output, .. }
            | Op::TokenShift { output, .. }
            | Op::Concat { output, .. }
            | Op::GatedDeltaNet { output, .. }
            | Op::SelectRows { output, .. }
            | Op::SelectColumns { output, .. } => vec![*output],
        }
    }

    /// Liveness analysis: for each op, the values whose buffers can be reused once it has run. `results` stay live.
    pub fn dead_values(ops: &[&(&str, Self)], results: &[Value]) -> Vec<Vec<Value>> {
        let mut last_use = HashMap::new();
        for (index, (_, op)) in ops.iter().enumerate() {
            for value in op.inputs() {
                last_use.insert(value, index);
            }
        }
        let mut spent = Vec::with_capacity(ops.len());
        for (index, (_, op)) in ops.iter().enumerate() {
            let mut values = [op.inputs(), op.outputs()].concat();
            values.retain(|value| last_use.get(value).is_none_or(|&last| last == index) && !results.contains(value));
            spent.push(values);
        }
        spent
    }

    /// The index of the KV cache that the op uses, and the key and value that it writes there, if it does.
    pub fn cache(&self) -> Option<(usize, Option<[Value; 2]>)> {
        match *self {
            Op::Attention { cache, new_kv, .. } => Some((cache, new_kv)),
            Op::KvWrite { cache, new_kv } => Some((cache, Some(new_kv))),
            _ => None,
        }
    }

    /// The weights of the op's linear layers.
    pub fn linear_weights(&self) -> Vec<&LinearWeights> {
        match self {
            Op::Linear { projections, .. } => projections.iter().map(|p| &p.weights).collect(),
            Op::GatedLinear { gate, up, .. } => vec![gate, up],
            Op::Moe { moe, .. } => moe.experts.iter().flat_map(|e| [&e.gate, &e.up, &e.down]).collect(),
            _ => Vec::new(),
        }
    }

    /// All the op's float parameters other than its weight matrices.
    pub fn constants(&self) -> Vec<&[f32]> {
        let mut constants: Vec<&[f32]> = match self {
            Op::Embed { .. } | Op::Gelu { .. } | Op::Gate { .. } | Op::Linear { .. } | Op::GatedLinear { .. } => vec![],
            Op::SelectRows { .. } | Op::SelectColumns { .. } | Op::InputEmbeds { .. } | Op::Im2Col { .. } => vec![],
            Op::KvWrite { .. } | Op::TokenShift { .. } | Op::Concat { .. } => vec![],
            Op::AddPositions { table, .. } | Op::CausalConv1d { taps: table, .. } => vec![table],
            Op::RmsNorm { scale, epsilon, .. } => vec![scale, slice::from_ref(epsilon)],
            Op::LayerNorm { scale, shift, epsilon, .. } => vec![scale, shift, slice::from_ref(epsilon)],
            Op::Moe { moe, .. } => vec![&moe.scales],
            Op::Rope { rope_config, .. } => {
                vec![
                    &rope_config.frequencies,
                    &rope_config.long_frequencies,
                    slice::from_ref(&rope_config.attention_scaling),
                ]
            }
            Op::Scale { factor: x, .. } | Op::SoftCap { cap: x, .. } | Op::Attention { scale: x, .. } => {
                vec![slice::from_ref(x)]
            }
            Op::GatedDeltaNet { delta_net, .. } => vec![&delta_net.rates, &delta_net.biases],
        };
        constants.extend(self.linear_weights().into_iter().filter_map(|linear| linear.bias.as_deref()));
        constants
    }
}
