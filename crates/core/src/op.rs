//! The steps of a plan. Ops are coarse, so that a device needs no optimizer to fuse them.

use std::{collections::HashMap, ops::Range, slice, sync::Arc};

use crate::{Value, Weight};

/// The most positions that a convolution looks at.
pub const MAX_TAPS: usize = 16;

/// The map `x ↦ weight · x + bias`.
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
    /// The map to apply.
    pub map: LinearWeights,
    /// A value to add to the result.
    pub residual: Option<Value>,
    /// The result.
    pub output: Value,
}

/// What a gate goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x × sigmoid(x)`.
    Silu,
    /// GELU in its tanh form, which is `x × sigmoid(√(8/π) × (x + 0.044715 x³))`.
    GeluTanh,
}

/// How RoPE turns a head: elements `i` and `i + n` by `position × frequencies[i]`, for the `n` frequencies.
#[derive(Clone, Debug)]
pub struct RopeConfig {
    /// The angle per position of each pair.
    pub frequencies: Vec<f32>,
    /// Those for every position of a [long](crate::SeqState::longrope) sequence.
    pub long_frequencies: Vec<f32>,
    /// What the turned elements are multiplied by.
    pub gain: f32,
}

impl RopeConfig {
    /// The frequencies for a sequence.
    pub fn frequencies(&self, longrope: bool) -> &[f32] {
        if longrope { &self.long_frequencies } else { &self.frequencies }
    }
}

/// The map `x ↦ down(activation(gate(x)) × up(x))`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Expert {
    pub gate: LinearWeights,
    pub up: LinearWeights,
    pub down: LinearWeights,
}

/// Experts, of which each row takes those with its highest scores. Of equal scores, the first is the higher.
#[derive(Clone, Debug)]
pub struct Moe {
    /// They are all of one shape.
    pub experts: Vec<Expert>,
    /// How many a row takes.
    pub top_k: usize,
    /// Whether their weights are the softmax of the chosen scores alone, and not of all.
    pub norm_topk_prob: bool,
    /// What each expert's weight is then multiplied by.
    pub scales: Vec<f32>,
    /// That of their gates.
    pub activation: Activation,
}

/// The heads of a gated delta rule. Each keeps a matrix `S` of `key_size` by `value_size`, and for each token does
/// `S ← eᵍ S`, then `S ← S + k (β (v − Sᵀk))ᵀ`, and gives `Sᵀq`.
#[derive(Clone, Debug)]
pub struct GatedDeltaNet {
    /// The length of a query or a key.
    pub key_size: usize,
    /// The length of a value.
    pub value_size: usize,
    /// For each head, which of the queries and keys it takes.
    pub key_heads: Vec<usize>,
    /// For each head, the `rate` in `g = rate × softplus(decay + bias)`. `β` is `sigmoid(strength)`.
    pub rates: Vec<f32>,
    /// For each head, the `bias`.
    pub biases: Vec<f32>,
}

/// A row as an image, and a kernel that slides over it. Each pair is for time, then for frequency, and the row has the
/// channels of each frequency of each time.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Conv2dShape {
    pub size: [usize; 2],
    pub channels: usize,
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    /// The zeros at each end.
    pub padding: [usize; 2],
}

impl Conv2dShape {
    /// How many places the kernel takes.
    pub fn places(&self) -> [usize; 2] {
        [0, 1].map(|axis| {
            (self.size[axis] + 2 * self.padding[axis] + self.stride[axis]).saturating_sub(self.kernel[axis])
                / self.stride[axis]
        })
    }

    /// The values that it sees at each.
    pub fn patch_len(&self) -> usize {
        self.channels * self.kernel[0] * self.kernel[1]
    }

    /// Writes what the kernel sees at each place: by channel, then frequency, then time, as PyTorch's filters are.
    pub fn im2col(&self, row: &[f32], patches: &mut [f32]) {
        let (taps, heights) = (self.kernel[0] * self.kernel[1], self.places()[1]);
        for (number, patch) in patches.chunks_exact_mut(self.patch_len()).enumerate() {
            for tap in 0..taps {
                let (place, offset) =
                    ([number / heights, number % heights], [tap % self.kernel[0], tap / self.kernel[0]]);
                let at = [0, 1]
                    .map(|axis| (place[axis] * self.stride[axis] + offset[axis]).wrapping_sub(self.padding[axis]));
                let targets = patch[tap..].iter_mut().step_by(taps);
                match at[0] < self.size[0] && at[1] < self.size[1] {
                    true => targets
                        .zip(&row[(at[0] * self.size[1] + at[1]) * self.channels..])
                        .for_each(|(to, &from)| *to = from),
                    false => targets.for_each(|to| *to = 0.0),
                }
            }
        }
    }
}

/// The positions of a cache that a query sees, as far as they are in its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionMask {
    /// Those up to its own.
    Causal,
    /// All, up to the end of its span, or of the given rows.
    Bidirectional,
    /// Those up to its own, but for position 0.
    SkipsFirst,
    /// Those before its own. The window is one wider for it, as Transformers has it for Gemma 4's drafter.
    Earlier,
}

impl AttentionMask {
    /// What the query at `position` sees of a cache that is filled up to `end`.
    pub(crate) fn seen(self, position: usize, end: usize, window: Option<usize>) -> Range<usize> {
        let (first, end, extra) = match self {
            Self::Causal => (0, position + 1, 0),
            Self::Bidirectional => (0, end, 0),
            Self::SkipsFirst => (1, position + 1, 0),
            Self::Earlier => (0, position, 1),
        };
        window.map_or(0, |window| end.saturating_sub(window + extra)).max(first)..end
    }
}

/// A step of a model.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Op {
    /// Looks up each token's row of `table`, unless a given row [stands in](crate::Batch::replacement) for it.
    Embed { table: Weight, output: Value },
    /// Takes the rows that the batch was given, or zeros past their end.
    InputEmbeds { output: Value },
    /// [Cuts](Conv2dShape::im2col) each row into patches, which a [`Op::Linear`] turns into a convolution.
    Im2Col { input: Value, conv_shape: Conv2dShape, output: Value },
    /// Adds to each row the row of `table` that its position picks. The table covers the context.
    AddPositions { input: Value, table: Arc<[f32]>, output: Value },
    /// RMS-normalizes each run of `scale.len()` values, be that a row or a head, multiplies it by `scale`, and adds
    /// `residual`.
    Norm { input: Value, scale: Arc<[f32]>, epsilon: f32, residual: Option<Value>, output: Value },
    /// Gives each row a mean of 0 and a variance of 1, multiplies it by `scale` and adds `shift`.
    LayerNorm { input: Value, scale: Arc<[f32]>, shift: Arc<[f32]>, epsilon: f32, output: Value },
    /// Multiplies each value by the standard normal distribution function of it.
    Gelu { input: Value, output: Value },
    /// Multiplies each value by `factor`.
    Scale { input: Value, factor: f32, output: Value },
    /// Computes `cap × tanh(input / cap)`.
    SoftCap { input: Value, cap: f32, output: Value },
    /// Computes `activation(gate) × input`. A gate of one value serves its whole row.
    Gate { input: Value, gate: Value, activation: Activation, output: Value },
    /// Applies several maps to each row of one input, or to each run of a row if that is several inputs long.
    Linear { input: Value, projections: Vec<Projection> },
    /// Computes `activation(gate(input)) × up(input)`.
    GatedLinear { input: Value, gate: LinearWeights, up: LinearWeights, activation: Activation, output: Value },
    /// Adds to `residual` the weighted results of the experts that `scores` choose, from the highest score down.
    Experts { input: Value, scores: Value, moe: Arc<Moe>, residual: Option<Value>, output: Value },
    /// Turns the start of each head, and leaves the rest as it is.
    Rope { input: Value, head_size: usize, rope_config: Arc<RopeConfig>, output: Value },
    /// Stores a key and a value in the numbered cache, unless an earlier op does. Then it attends to what that holds.
    /// A cache of [given](crate::Cache::encoder_rows) rows is stored in the step that has those, and is seen whole.
    Attention {
        query: Value,
        stored: Option<[Value; 2]>,
        cache: usize,
        scale: f32,
        attention_mask: AttentionMask,
        output: Value,
    },
    /// Stores a key and a value in the numbered cache, for a head that drafts or for layers on another device.
    KvWrite { stored: [Value; 2], cache: usize },
    /// Gives each position the row of the one before it, which is kept in the sequence's slot, or zeros.
    TokenShift { input: Value, output: Value },
    /// Puts the rows of two values side by side.
    Join { inputs: [Value; 2], output: Value },
    /// Takes the SiLU of a weighted sum, column by column, of a position and those just before it. `taps` has a row of
    /// weights for each, the oldest first. The earlier positions are kept in the sequence's slot.
    CausalConv1d { input: Value, taps: Arc<[f32]>, output: Value },
    /// Runs a recurrence on the query, key, value, decay and strength. Its matrices are kept in the sequence's slot.
    DeltaRule { inputs: [Value; 5], delta_net: Arc<GatedDeltaNet>, output: Value },
    /// Keeps the wanted rows.
    SelectRows { input: Value, output: Value },
    /// Keeps as many columns as the output has, from `start` on.
    SelectColumns { input: Value, start: usize, output: Value },
}

impl Op {
    /// The values that it reads.
    pub fn inputs(&self) -> Vec<Value> {
        match self {
            Op::Embed { .. } | Op::InputEmbeds { .. } => Vec::new(),
            Op::Linear { input, projections } => {
                projections.iter().filter_map(|p| p.residual).chain([*input]).collect()
            }
            Op::Attention { query, stored, .. } => {
                [*query].into_iter().chain(stored.iter().flatten().copied()).collect()
            }
            Op::Norm { input, residual, .. } => [*input].into_iter().chain(*residual).collect(),
            Op::Experts { input, scores, residual, .. } => [*input, *scores].into_iter().chain(*residual).collect(),
            Op::Gate { input, gate, .. } => vec![*input, *gate],
            Op::DeltaRule { inputs, .. } => inputs.to_vec(),
            Op::Join { inputs, .. } | Op::KvWrite { stored: inputs, .. } => inputs.to_vec(),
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

    /// The values that it writes.
    pub fn outputs(&self) -> Vec<Value> {
        match self {
            Op::Linear { projections, .. } => projections.iter().map(|p| p.output).collect(),
            Op::KvWrite { .. } => Vec::new(),
            Op::Embed { output, .. }
            | Op::InputEmbeds { output }
            | Op::Im2Col { output, .. }
            | Op::AddPositions { output, .. }
            | Op::Norm { output, .. }
            | Op::LayerNorm { output, .. }
            | Op::Gelu { output, .. }
            | Op::Scale { output, .. }
            | Op::SoftCap { output, .. }
            | Op::Gate { output, .. }
            | Op::GatedLinear { output, .. }
            | Op::Experts { output, .. }
            | Op::Rope { output, .. }
            | Op::Attention { output, .. }
            | Op::CausalConv1d { output, .. }
            | Op::TokenShift { output, .. }
            | Op::Join { output, .. }
            | Op::DeltaRule { output, .. }
            | Op::SelectRows { output, .. }
            | Op::SelectColumns { output, .. } => vec![*output],
        }
    }

    /// For each of a run of ops, the values whose buffers are free once it is done. The `results` never are.
    pub fn spent_values(ops: &[&(&str, Self)], results: &[Value]) -> Vec<Vec<Value>> {
        let numbered = || ops.iter().map(|(_, op)| op).enumerate();
        let uses = numbered().flat_map(|(index, op)| op.inputs().into_iter().map(move |value| (value, index)));
        let last_use: HashMap<Value, usize> = uses.collect();
        let spent = |(index, op): (usize, &Self)| {
            let mut values = [op.inputs(), op.outputs()].concat();
            values.retain(|value| last_use.get(value).is_none_or(|&last| last == index) && !results.contains(value));
            values
        };
        numbered().map(spent).collect()
    }

    /// The cache that it uses, and any key and value that it stores there.
    pub fn cache(&self) -> Option<(usize, Option<[Value; 2]>)> {
        match *self {
            Op::Attention { cache, stored, .. } => Some((cache, stored)),
            Op::KvWrite { cache, stored } => Some((cache, Some(stored))),
            _ => None,
        }
    }

    /// The maps that it multiplies by.
    pub fn linear_weights(&self) -> Vec<&LinearWeights> {
        match self {
            Op::Linear { projections, .. } => projections.iter().map(|p| &p.map).collect(),
            Op::GatedLinear { gate, up, .. } => vec![gate, up],
            Op::Experts { moe, .. } => moe.experts.iter().flat_map(|e| [&e.gate, &e.up, &e.down]).collect(),
            _ => Vec::new(),
        }
    }

    /// Every number that it computes with, apart from its matrices.
    pub fn constants(&self) -> Vec<&[f32]> {
        let mut constants: Vec<&[f32]> = match self {
            Op::Embed { .. } | Op::Gelu { .. } | Op::Gate { .. } | Op::Linear { .. } | Op::GatedLinear { .. } => vec![],
            Op::SelectRows { .. } | Op::SelectColumns { .. } | Op::InputEmbeds { .. } | Op::Im2Col { .. } => vec![],
            Op::KvWrite { .. } | Op::TokenShift { .. } | Op::Join { .. } => vec![],
            Op::AddPositions { table, .. } | Op::CausalConv1d { taps: table, .. } => vec![table],
            Op::Norm { scale, epsilon, .. } => vec![scale, slice::from_ref(epsilon)],
            Op::LayerNorm { scale, shift, epsilon, .. } => vec![scale, shift, slice::from_ref(epsilon)],
            Op::Experts { moe, .. } => vec![&moe.scales],
            Op::Rope { rope_config, .. } => {
                vec![&rope_config.frequencies, &rope_config.long_frequencies, slice::from_ref(&rope_config.gain)]
            }
            Op::Scale { factor: x, .. } | Op::SoftCap { cap: x, .. } | Op::Attention { scale: x, .. } => {
                vec![slice::from_ref(x)]
            }
            Op::DeltaRule { delta_net, .. } => vec![&delta_net.rates, &delta_net.biases],
        };
        constants.extend(self.linear_weights().into_iter().filter_map(|map| map.bias.as_deref()));
        constants
    }
}
