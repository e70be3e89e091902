//! Appends ops to a plan and infers their output shapes, so that a family reads like its forward pass.
//!
//! Each op has a name for profiles. Those names and the order of the ops are part of the disk cache's keys.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{
    Activation, AttentionMask, AttentionOptions, CausalConv, Conv2dShape, GatedDeltaNet, KvCacheShape, LinearWeights,
    Mamba2, Moe, Op, Plan, Projection, RopeConfig, Rows, Stage, Value, ValueShape, Weight,
};

#[derive(Default)]
pub(crate) struct PlanBuilder {
    plan: Plan,
    /// The ops of the stage that is being built.
    ops: Vec<(&'static str, Op)>,
}

impl PlanBuilder {
    fn add(&mut self, name: &'static str, rows: Rows, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let output = self.plan.value(rows, width);
        self.ops.push((name, op(output)));
        output
    }

    /// Adds an op whose output has the shape of `input`.
    fn add_like(&mut self, name: &'static str, input: Value, op: impl FnOnce(Value) -> Op) -> Value {
        let ValueShape { rows, width } = self.plan.shape(input);
        self.add(name, rows, width, op)
    }

    pub fn width(&self, value: Value) -> usize {
        self.plan.shape(value).width
    }

    pub fn embed(&mut self, table: Weight) -> Value {
        self.add("embed", Rows::All, table.columns(), |output| Op::Embed { table, output })
    }

    /// The rows that a batch brings in place of token ids, such as a spectrogram or an encoder's output.
    pub fn input_embeds(&mut self, rows: Rows, width: usize) -> Value {
        self.add("embed", rows, width, |output| Op::InputEmbeds { output })
    }

    /// Puts an encoder's output in place of the rows of its placeholder tokens.
    pub fn replace_by_embeds(&mut self, input: Value) -> Value {
        self.add_like("embed", input, |output| Op::MergeEmbeds { input, start: 0, adds: false, output })
    }

    /// Adds the columns of that output from `start` on to those rows.
    pub fn add_embeds(&mut self, input: Value, start: usize) -> Value {
        self.add_like("embed", input, |output| Op::MergeEmbeds { input, start, adds: true, output })
    }

    pub fn im2col(&mut self, input: Value, conv_shape: Conv2dShape) -> Value {
        let rows = self.plan.shape(input).rows;
        let width = conv_shape.output_size().iter().product::<usize>() * conv_shape.patch_len();
        self.add("patches", rows, width, |output| Op::Im2Col { input, conv_shape, output })
    }

    /// Changes the profile name of the latest op.
    pub fn rename_last(&mut self, name: &'static str) {
        if let Some((last, _)) = self.ops.last_mut() {
            *last = name;
        }
    }

    /// Normalizes each run of `weight.len()` values, be that a row or a head, and then adds `residual`.
    pub fn rms_norm(&mut self, input: Value, weight: Vec<f32>, epsilon: f32, residual: Option<Value>) -> Value {
        self.add_like("norm", input, |output| Op::RmsNorm { input, scale: weight.into(), epsilon, residual, output })
    }

    /// Normalizes each of `groups` runs of a row. `weight` is as long as the whole row.
    pub fn grouped_rms_norm(&mut self, input: Value, weight: Vec<f32>, groups: usize, epsilon: f32) -> Value {
        self.add_like("norm", input, |output| Op::GroupedRmsNorm {
            input,
            scale: weight.into(),
            groups,
            epsilon,
            output,
        })
    }

    pub fn layer_norm(&mut self, input: Value, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Value {
        let op = |output| Op::LayerNorm { input, scale: weight.into(), shift: bias.into(), epsilon, output };
        self.add_like("norm", input, op)
    }

    /// Adds absolute position embeddings.
    pub fn add_positions(&mut self, input: Value, table: Vec<f32>) -> Value {
        self.add_like("embed", input, |output| Op::AddPositions { input, table: table.into(), output })
    }

    /// Adds an embedding to the tokens of a pair's second text.
    pub fn add_token_type(&mut self, input: Value, embedding: Vec<f32>) -> Value {
        self.add_like("embed", input, |output| Op::AddTokenType { input, embedding: embedding.into(), output })
    }

    pub fn gelu(&mut self, input: Value) -> Value {
        self.add_like("gelu", input, |output| Op::Gelu { input, output })
    }

    pub fn gelu_tanh(&mut self, input: Value) -> Value {
        self.add_like("gelu", input, |output| Op::GeluTanh { input, output })
    }

    pub fn clamp(&mut self, input: Value, min: f32, max: f32) -> Value {
        if min == f32::NEG_INFINITY && max == f32::INFINITY {
            return input;
        }
        self.add_like("clamp", input, |output| Op::Clamp { input, min, max, output })
    }

    pub fn scale(&mut self, input: Value, factor: f32) -> Value {
        if factor == 1.0 {
            return input;
        }
        self.add_like("scale", input, |output| Op::Scale { input, factor, output })
    }

    pub fn soft_cap(&mut self, input: Value, cap: f32) -> Value {
        self.add_like("scale", input, |output| Op::SoftCap { input, cap, output })
    }

    /// `activation(gate) × input`.
    pub fn gate(&mut self, input: Value, gate: Value, activation: Activation) -> Value {
        self.add_like("gate", input, |output| Op::Gate { input, gate, activation, output })
    }

    /// Applies a linear layer, and adds `residual` to the result.
    pub fn linear(
        &mut self,
        name: &'static str,
        input: Value,
        weights: LinearWeights,
        residual: Option<Value>,
    ) -> Value {
        let projection = self.projection(input, weights, residual);
        let output = projection.output;
        self.ops.push((name, Op::Linear { input, projections: vec![projection] }));
        output
    }

    /// Applies several linear layers to one input, in one op.
    pub fn linears<const N: usize>(
        &mut self,
        name: &'static str,
        input: Value,
        weights: [LinearWeights; N],
    ) -> [Value; N] {
        let projections = weights.map(|weights| self.projection(input, weights, None));
        let outputs = projections.each_ref().map(|projection| projection.output);
        self.push_linears(name, input, projections.into());
        outputs
    }

    /// As [`Self::linears`], where some of the layers may be absent.
    pub fn optional_linears<const N: usize>(
        &mut self,
        name: &'static str,
        input: Value,
        weights: [Option<LinearWeights>; N],
    ) -> [Option<Value>; N] {
        let projections = weights.map(|weights| Some(self.projection(input, weights?, None)));
        let outputs = projections.each_ref().map(|projection| Some(projection.as_ref()?.output));
        self.push_linears(name, input, projections.into_iter().flatten().collect());
        outputs
    }

    /// Adds one op, or several if the projections take their input in different orders.
    fn push_linears(&mut self, name: &'static str, input: Value, projections: Vec<Projection>) {
        for run in projections.chunk_by(|a, b| a.weights.weight.column_order() == b.weights.weight.column_order()) {
            self.ops.push((name, Op::Linear { input, projections: run.to_vec() }));
        }
    }

    fn projection(&mut self, input: Value, weights: LinearWeights, residual: Option<Value>) -> Projection {
        let ValueShape { rows, width } = self.plan.shape(input);
        // After im2col, one row holds the inputs for many positions.
        let inputs_per_row = width / weights.weight.columns();
        let output = self.plan.value(rows, inputs_per_row * weights.weight.rows());
        Projection { weights, residual, output }
    }

    /// `activation(gate(input)) × up(input)`, as in SwiGLU and GeGLU.
    pub fn gated_linear(
        &mut self,
        input: Value,
        gate: LinearWeights,
        up: LinearWeights,
        activation: Activation,
    ) -> Value {
        if gate.weight.column_order() != up.weight.column_order() {
            let [gate, up] = self.linears("gate and up", input, [gate, up]);
            return self.gate(up, gate, activation);
        }
        let rows = self.plan.shape(input).rows;
        let width = up.weight.rows();
        self.add("gate and up", rows, width, |output| Op::GatedLinear { input, gate, up, activation, output })
    }

    /// Applies a linear layer of its own to each head.
    pub fn head_linear(&mut self, name: &'static str, input: Value, weights: Vec<LinearWeights>) -> Value {
        let width = weights.iter().map(|linear| linear.weight.rows()).sum();
        self.add(name, self.plan.shape(input).rows, width, |output| Op::HeadLinear { input, weights, output })
    }

    pub fn experts(&mut self, input: Value, scores: Value, moe: Moe, residual: Option<Value>) -> Value {
        self.add_like("experts", input, |output| Op::Moe { input, scores, moe: moe.into(), residual, output })
    }

    pub fn rope(&mut self, input: Value, head_size: usize, rope_config: &Arc<RopeConfig>) -> Value {
        self.add_like("rope", input, |output| Op::Rope { input, head_size, rope_config: rope_config.clone(), output })
    }

    /// Adds a KV cache, and returns its index.
    pub fn kv_cache(&mut self, shape: KvCacheShape) -> usize {
        self.plan.caches.push(shape);
        self.plan.caches.len() - 1
    }

    /// Writes the key and value to a KV cache, if there are any, and attends to what that holds.
    pub fn attention(
        &mut self,
        query: Value,
        key_value: Option<[Value; 2]>,
        cache: usize,
        scale: f32,
        attention_mask: AttentionMask,
    ) -> Value {
        self.attention_with(query, key_value, cache, scale, attention_mask, AttentionOptions::default())
    }

    pub fn attention_with(
        &mut self,
        query: Value,
        key_value: Option<[Value; 2]>,
        cache: usize,
        scale: f32,
        attention_mask: AttentionMask,
        options: AttentionOptions,
    ) -> Value {
        let ValueShape { rows, width } = self.plan.shape(query);
        let shape = self.plan.caches[cache];
        let op = |output| Op::Attention { query, new_kv: key_value, cache, scale, attention_mask, options, output };
        self.add("attention", rows, width / shape.head_size * shape.value_size(), op)
    }

    /// The indices of the `count` blocks that each token attends to.
    pub fn indexer(&mut self, query: Value, key: Value, block_len: usize, count: usize) -> Value {
        self.add("indexer", Rows::All, count, |output| Op::Indexer { query, key, block_len, output })
    }

    pub fn kv_write(&mut self, key: Value, value: Value, cache: usize) {
        self.ops.push(("store keys and values", Op::KvWrite { new_kv: [key, value], cache }));
    }

    /// Gives each position the row of the position before it.
    pub fn token_shift(&mut self, input: Value) -> Value {
        self.add_like("draft input", input, |output| Op::TokenShift { input, output })
    }

    /// Concatenates along the feature dimension.
    pub fn concat(&mut self, left: Value, right: Value) -> Value {
        let rows = self.plan.shape(left).rows;
        let width = self.plan.shape(left).width + self.plan.shape(right).width;
        self.add("draft input", rows, width, |output| Op::Concat { inputs: [left, right], output })
    }

    /// Concatenates one value or more along the feature dimension.
    pub fn concat_all(&mut self, values: Vec<Value>) -> Value {
        values[1..].iter().fold(values[0], |left, &right| self.concat_heads(left, right, 1))
    }

    pub fn concat_heads(&mut self, left: Value, right: Value, heads: usize) -> Value {
        let rows = self.plan.shape(left).rows;
        let width = self.plan.shape(left).width + self.plan.shape(right).width;
        self.add("concatenate", rows, width, |output| Op::ConcatHeads { inputs: [left, right], heads, output })
    }

    /// The mean of `count` residual streams, each value gated by a sigmoid.
    pub fn mix_streams(&mut self, streams: Value, gates: Value, count: usize) -> Value {
        let ValueShape { rows, width } = self.plan.shape(streams);
        self.add("hyper-connections", rows, width / count, |output| Op::MixStreams { streams, gates, output })
    }

    /// Adds `2 × sigmoid(gate) × input` to each residual stream.
    pub fn add_to_streams(&mut self, streams: Value, input: Value, gates: Value) -> Value {
        self.add_like("hyper-connections", streams, |output| Op::AddToStreams { streams, input, gates, output })
    }

    pub fn causal_conv1d(&mut self, input: Value, conv: CausalConv) -> Value {
        self.add_like("convolution", input, |output| Op::CausalConv1d { input, conv: conv.into(), output })
    }

    /// The inputs are `x`, `B`, `C` and `dt`.
    pub fn selective_scan(&mut self, inputs: [Value; 4], mamba: Mamba2) -> Value {
        self.add_like("selective scan", inputs[0], |output| Op::Mamba2 { inputs, mamba: mamba.into(), output })
    }

    /// The inputs are the query, key, value, decay and beta.
    pub fn gated_delta_rule(&mut self, inputs: [Value; 5], delta_net: GatedDeltaNet) -> Value {
        let [_, _, value, ..] = inputs;
        self.add_like("delta rule", value, |output| Op::GatedDeltaNet { inputs, delta_net: delta_net.into(), output })
    }

    /// Keeps only the rows whose output the batch asks for.
    pub fn select_rows(&mut self, input: Value) -> Value {
        self.add("select rows", Rows::Output, self.plan.shape(input).width, |output| Op::SelectRows { input, output })
    }

    pub fn select_columns(&mut self, input: Value, columns: Range<usize>) -> Value {
        let rows = self.plan.shape(input).rows;
        let start = columns.start;
        self.add("select columns", rows, columns.len(), |output| Op::SelectColumns { input, start, output })
    }

    pub fn end_stage(&mut self, output: Value) {
        self.plan.stages.push(Stage { ops: std::mem::take(&mut self.ops), output });
    }

    /// Ends a draft head's stage, which is not part of the model's forward pass. A profile shows all its ops as one.
    pub fn end_draft_stage(&mut self, output: Value) -> Stage {
        Stage { ops: self.ops.drain(..).map(|(_, op)| ("drafts", op)).collect(), output }
    }

    pub fn finish(self) -> Plan {
        self.plan
    }
}
