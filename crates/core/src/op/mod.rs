//! The ops that a plan is made of, and their parameters. Ops are coarse and already fused, so a device needs no graph
//! optimizer.

mod activation;
mod attention;
mod conv2d;
mod lora;
mod moe;
mod recurrent;

use std::{collections::HashMap, slice, sync::Arc};

use crate::{Value, Weight};
pub use activation::Activation;
pub use attention::{
    AttentionMask, AttentionOptions, Llama4Scaling, RelativeBias, RopeConfig, RopePosition, SPARSE_BLOCK_LENS,
    SelectedBlocks, VarlenAttention,
};
pub use conv2d::Conv2dShape;
pub use lora::{AdapterSet, Lora, MAX_ADAPTERS};
pub use moe::{Expert, Moe, SigmoidRouting};
pub use recurrent::{CausalConv, GatedDeltaNet, MAX_TAPS, Mamba2};

/// The weights of a linear layer: `y = weight · x + bias`.
#[derive(Clone, Debug)]
pub struct LinearWeights {
    /// One row per output.
    pub weight: Weight,
    /// One value per output.
    pub bias: Option<Arc<[f32]>>,
    /// The updates of LoRA adapters, in the order in which they are added. Only [`Op::Linear`] and [`Op::GatedLinear`]
    /// take any.
    pub loras: Vec<Lora>,
}

impl LinearWeights {
    /// A layer that no adapter changes.
    pub fn new(weight: Weight, bias: Option<Arc<[f32]>>) -> Self {
        Self { weight, bias, loras: Vec::new() }
    }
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

/// One operation of a model's forward pass.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
#[expect(clippy::large_enum_variant, reason = "a plan has few ops, and they are never moved")]
pub enum Op {
    /// Looks up each token's row of `table`.
    Embed { table: Weight, output: Value },
    /// Copies its input, but for the tokens that [have an input embedding](crate::Batch::input_embed_for). Those get
    /// that embedding's columns from `start` on, in place of their row or, if it `adds`, on top of it.
    MergeEmbeds { input: Value, start: usize, adds: bool, output: Value },
    /// Outputs the batch's input embeddings, padded with rows of zeros.
    InputEmbeds { output: Value },
    /// [Unfolds](Conv2dShape::im2col) each row into patches. An [`Op::Linear`] over those completes a 2-D convolution.
    Im2Col { input: Value, conv_shape: Conv2dShape, output: Value },
    /// Adds absolute position embeddings. `table` has a row for every position of the context.
    AddPositions { input: Value, table: Arc<[f32]>, output: Value },
    /// Adds `embedding` to the tokens of a [pair's second text](crate::Span::second_text), which have token type 1.
    AddTokenType { input: Value, embedding: Arc<[f32]>, output: Value },
    /// RMSNorm over each group of `scale.len()` values (a whole row, or one head), times `scale`, plus `residual`.
    RmsNorm { input: Value, scale: Arc<[f32]>, epsilon: f32, residual: Option<Value>, output: Value },
    /// RMSNorm over each of `groups` equal runs of a row. Here `scale` is as long as the whole row.
    GroupedRmsNorm { input: Value, scale: Arc<[f32]>, groups: usize, epsilon: f32, output: Value },
    /// LayerNorm over each row, times `scale`, plus `shift`.
    LayerNorm { input: Value, scale: Arc<[f32]>, shift: Arc<[f32]>, epsilon: f32, output: Value },
    /// Exact GELU: `x × Φ(x)`, where `Φ` is the standard normal distribution function.
    Gelu { input: Value, output: Value },
    /// GELU in its [tanh form](Activation::GeluTanh).
    GeluTanh { input: Value, output: Value },
    /// Raises each value to at least `min`, and then lowers it to at most `max`.
    Clamp { input: Value, min: f32, max: f32, output: Value },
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
    /// Applies a linear layer of its own to each head of a row. There are as many heads as `weights`.
    HeadLinear { input: Value, weights: Vec<LinearWeights>, output: Value },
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
        options: AttentionOptions,
        output: Value,
    },
    /// The indexer of sparse attention, which picks the blocks of `block_len` positions that each token attends to.
    ///
    /// It caches the `key` of each block's last position, in the sequence's pages. A token scores each block that is
    /// complete at its position, by the sum of `relu(query · key)` over its query heads. The output has the indices of
    /// the best blocks in ascending order, and ties go to the earlier block. If there are too few blocks to fill a row,
    /// it has the indices from 0 on.
    Indexer { query: Value, key: Value, block_len: usize, output: Value },
    /// Writes a key and a value to a KV cache without attending, for a draft head or for layers on another device.
    KvWrite { new_kv: [Value; 2], cache: usize },
    /// Outputs the previous position's row, or zeros at position 0. The last row is kept in the sequence's slot.
    TokenShift { input: Value, output: Value },
    /// Concatenates two values along their columns.
    Concat { inputs: [Value; 2], output: Value },
    /// Concatenates each of the `heads` heads of one value with the same head of the other.
    ConcatHeads { inputs: [Value; 2], heads: usize, output: Value },
    /// Reads the residual streams of hyper-connections, which lie side by side and are each as wide as the output. It
    /// gives their mean, after each value has been multiplied by the sigmoid of its gate.
    MixStreams { streams: Value, gates: Value, output: Value },
    /// Writes to those streams: adds `2 × sigmoid(gate) × input` to each, with one gate for each stream.
    AddToStreams { streams: Value, input: Value, gates: Value, output: Value },
    /// A [`CausalConv`]. The previous inputs are kept in the sequence's slot.
    CausalConv1d { input: Value, conv: Arc<CausalConv>, output: Value },
    /// The selective scan of [`Mamba2`]. `inputs` are `x`, `B`, `C` and `dt`. The state matrices are kept in the
    /// sequence's slot.
    Mamba2 { inputs: [Value; 4], mamba: Arc<Mamba2>, output: Value },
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
            Op::Attention { query, new_kv, options, .. } => {
                let selected = options.selected_blocks.map(|blocks| blocks.indices);
                [*query].into_iter().chain(new_kv.iter().flatten().copied()).chain(selected).collect()
            }
            Op::Indexer { query, key, .. } => vec![*query, *key],
            Op::MixStreams { streams, gates, .. } => vec![*streams, *gates],
            Op::AddToStreams { streams, input, gates, .. } => vec![*streams, *input, *gates],
            Op::Mamba2 { inputs, .. } => inputs.to_vec(),
            Op::RmsNorm { input, residual, .. } => [*input].into_iter().chain(*residual).collect(),
            Op::Moe { input, scores, residual, .. } => [*input, *scores].into_iter().chain(*residual).collect(),
            Op::Gate { input, gate, .. } => vec![*input, *gate],
            Op::GatedDeltaNet { inputs, .. } => inputs.to_vec(),
            Op::Concat { inputs, .. } | Op::ConcatHeads { inputs, .. } | Op::KvWrite { new_kv: inputs, .. } => {
                inputs.to_vec()
            }
            Op::AddPositions { input, .. }
            | Op::AddTokenType { input, .. }
            | Op::Im2Col { input, .. }
            | Op::GroupedRmsNorm { input, .. }
            | Op::HeadLinear { input, .. }
            | Op::LayerNorm { input, .. }
            | Op::MergeEmbeds { input, .. }
            | Op::Gelu { input, .. }
            | Op::GeluTanh { input, .. }
            | Op::Clamp { input, .. }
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
            | Op::AddTokenType { output, .. }
            | Op::RmsNorm { output, .. }
            | Op::GroupedRmsNorm { output, .. }
            | Op::HeadLinear { output, .. }
            | Op::Indexer { output, .. }
            | Op::ConcatHeads { output, .. }
            | Op::MixStreams { output, .. }
            | Op::AddToStreams { output, .. }
            | Op::Mamba2 { output, .. }
            | Op::LayerNorm { output, .. }
            | Op::MergeEmbeds { output, .. }
            | Op::Gelu { output, .. }
            | Op::GeluTanh { output, .. }
            | Op::Clamp { output, .. }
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
            Op::Moe { moe, .. } => moe.experts.iter().flat_map(Expert::linears).collect(),
            Op::HeadLinear { weights, .. } => weights.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// All the op's float parameters other than its weight matrices.
    pub fn constants(&self) -> Vec<&[f32]> {
        let mut constants: Vec<&[f32]> = match self {
            Op::Embed { .. } | Op::Gelu { .. } | Op::Linear { .. } | Op::HeadLinear { .. } => vec![],
            Op::SelectRows { .. } | Op::SelectColumns { .. } | Op::InputEmbeds { .. } | Op::Im2Col { .. } => vec![],
            Op::KvWrite { .. } | Op::TokenShift { .. } | Op::Concat { .. } | Op::ConcatHeads { .. } => vec![],
            Op::Indexer { .. } | Op::MixStreams { .. } | Op::AddToStreams { .. } => vec![],
            Op::MergeEmbeds { .. } | Op::GeluTanh { .. } => vec![],
            Op::Clamp { min, max, .. } => vec![slice::from_ref(min), slice::from_ref(max)],
            Op::Gate { activation, .. } | Op::GatedLinear { activation, .. } => activation.constants(),
            Op::AddPositions { table, .. } | Op::AddTokenType { embedding: table, .. } => vec![table],
            Op::CausalConv1d { conv, .. } => [&conv.taps[..]].into_iter().chain(conv.bias.as_deref()).collect(),
            Op::RmsNorm { scale, epsilon, .. } | Op::GroupedRmsNorm { scale, epsilon, .. } => {
                vec![scale, slice::from_ref(epsilon)]
            }
            Op::LayerNorm { scale, shift, epsilon, .. } => vec![scale, shift, slice::from_ref(epsilon)],
            Op::Moe { moe, .. } => {
                let biases = moe.sigmoid_routing.as_ref().map(|routing| &routing.biases[..]);
                [&moe.scales[..]].into_iter().chain(biases).chain(moe.activation.constants()).collect()
            }
            Op::Rope { rope_config, .. } => {
                let RopeConfig { frequencies, long_frequencies, attention_scaling, llama4_scaling, .. } =
                    &**rope_config;
                let beta = llama4_scaling.as_ref().map(|scaling| slice::from_ref(&scaling.beta));
                [frequencies, long_frequencies, slice::from_ref(attention_scaling)].into_iter().chain(beta).collect()
            }
            Op::Scale { factor: x, .. } | Op::SoftCap { cap: x, .. } => vec![slice::from_ref(x)],
            Op::Attention { scale, options, .. } => {
                let sinks = options.sinks.as_deref().unwrap_or_default();
                let bias = options.varlen.iter().filter_map(|varlen| Some(&varlen.relative_bias.as_ref()?.table[..]));
                [slice::from_ref(scale), options.softcap.as_slice(), sinks].into_iter().chain(bias).collect()
            }
            Op::GatedDeltaNet { delta_net, .. } => vec![&delta_net.rates, &delta_net.biases],
            Op::Mamba2 { mamba, .. } => vec![&mamba.rates, &mamba.dt_biases, &mamba.skips, &mamba.time_step_limit],
        };
        constants.extend(self.linear_weights().into_iter().filter_map(|linear| linear.bias.as_deref()));
        constants
    }
}
