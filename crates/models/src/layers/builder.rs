//! Appends ops to a plan and works out their shapes, so that a family reads like its forward pass.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{
    Activation, AttentionMask, Cache, Conv2dShape, GatedDeltaNet, LinearWeights, Moe, Op, Plan, Projection, RopeConfig,
    Rows, Stage, Value, ValueShape, Weight,
};

#[derive(Default)]
pub(crate) struct Builder {
    plan: Plan,
    ops: Vec<(&'static str, Op)>,
}

impl Builder {
    fn add(&mut self, name: &'static str, rows: Rows, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let output = self.plan.value(rows, width);
        self.ops.push((name, op(output)));
        output
    }

    /// Adds an op whose output has the shape of `input`.
    fn like(&mut self, name: &'static str, input: Value, op: impl FnOnce(Value) -> Op) -> Value {
        self.add(name, self.plan.shape(input).rows, self.plan.shape(input).width, op)
    }

    pub fn embed(&mut self, table: Weight) -> Value {
        self.add("embed", Rows::All, table.columns(), |output| Op::Embed { table, output })
    }

    pub fn given(&mut self, rows: Rows, width: usize) -> Value {
        self.add("embed", rows, width, |output| Op::InputEmbeds { output })
    }

    pub fn patches(&mut self, input: Value, conv_shape: Conv2dShape) -> Value {
        let (rows, width) =
            (self.plan.shape(input).rows, conv_shape.places().iter().product::<usize>() * conv_shape.patch_len());
        self.add("patches", rows, width, |output| Op::Im2Col { input, conv_shape, output })
    }

    /// Changes what a profile calls the latest op.
    pub fn rename_last(&mut self, name: &'static str) {
        self.ops.last_mut().into_iter().for_each(|op| op.0 = name);
    }

    pub fn norm(&mut self, input: Value, scale: Vec<f32>, epsilon: f32, residual: Option<Value>) -> Value {
        self.like("norm", input, |output| Op::Norm { input, scale: scale.into(), epsilon, residual, output })
    }

    pub fn layer_norm(&mut self, input: Value, [scale, shift]: [Vec<f32>; 2], epsilon: f32) -> Value {
        self.like("norm", input, |output| Op::LayerNorm {
            input,
            scale: scale.into(),
            shift: shift.into(),
            epsilon,
            output,
        })
    }

    pub fn add_positions(&mut self, input: Value, table: Vec<f32>) -> Value {
        self.like("embed", input, |output| Op::AddPositions { input, table: table.into(), output })
    }

    pub fn gelu(&mut self, input: Value) -> Value {
        self.like("gelu", input, |output| Op::Gelu { input, output })
    }

    pub fn scale(&mut self, input: Value, factor: f32) -> Value {
        if factor == 1.0 { input } else { self.like("scale", input, |output| Op::Scale { input, factor, output }) }
    }

    pub fn soft_cap(&mut self, input: Value, cap: f32) -> Value {
        self.like("scale", input, |output| Op::SoftCap { input, cap, output })
    }

    pub fn gate(&mut self, input: Value, gate: Value, activation: Activation) -> Value {
        self.like("gate", input, |output| Op::Gate { input, gate, activation, output })
    }

    /// Applies each map to `input`, and adds `residual` to each result.
    pub fn linear<const N: usize>(
        &mut self,
        name: &'static str,
        input: Value,
        linear_weights: [LinearWeights; N],
        residual: Option<Value>,
    ) -> [Value; N] {
        self.some_linear(name, input, linear_weights.map(Some), residual).map(|output| output.unwrap_or(input))
    }

    /// As [`Self::linear`], for those of the maps that are there.
    pub fn some_linear<const N: usize>(
        &mut self,
        name: &'static str,
        input: Value,
        linear_weights: [Option<LinearWeights>; N],
        residual: Option<Value>,
    ) -> [Option<Value>; N] {
        let ValueShape { rows, width } = self.plan.shape(input);
        let mut project = |map: LinearWeights| Projection {
            output: self.plan.value(rows, width / map.weight.columns() * map.weight.rows()),
            map,
            residual,
        };
        let projections = linear_weights.map(|map| map.map(&mut project));
        let outputs = projections.each_ref().map(|projection| Some(projection.as_ref()?.output));
        self.ops.push((name, Op::Linear { input, projections: projections.into_iter().flatten().collect() }));
        outputs
    }

    pub fn gated_linear(
        &mut self,
        input: Value,
        gate: LinearWeights,
        up: LinearWeights,
        activation: Activation,
    ) -> Value {
        let rows = self.plan.shape(input).rows;
        self.add("gate and up", rows, up.weight.rows(), |output| Op::GatedLinear {
            input,
            gate,
            up,
            activation,
            output,
        })
    }

    pub fn experts(&mut self, input: Value, scores: Value, moe: Moe, residual: Option<Value>) -> Value {
        self.like("experts", input, |output| Op::Experts { input, scores, moe: moe.into(), residual, output })
    }

    pub fn rope(&mut self, input: Value, head_size: usize, rope_config: &Arc<RopeConfig>) -> Value {
        self.like("rope", input, |output| Op::Rope { input, head_size, rope_config: rope_config.clone(), output })
    }

    /// Adds a cache, and returns its number.
    pub fn cache(&mut self, shape: Cache) -> usize {
        self.plan.caches.push(shape);
        self.plan.caches.len() - 1
    }

    pub fn attention(
        &mut self,
        query: Value,
        stored: Option<[Value; 2]>,
        cache: usize,
        scale: f32,
        attention_mask: AttentionMask,
    ) -> Value {
        self.like("attention", query, |output| Op::Attention { query, stored, cache, scale, attention_mask, output })
    }

    pub fn store(&mut self, stored: [Value; 2], cache: usize) {
        self.ops.push(("store keys and values", Op::KvWrite { stored, cache }));
    }

    pub fn delay(&mut self, input: Value) -> Value {
        self.like("draft input", input, |output| Op::TokenShift { input, output })
    }

    pub fn join(&mut self, inputs: [Value; 2]) -> Value {
        let [left, right] = inputs.map(|value| self.plan.shape(value));
        self.add("draft input", left.rows, left.width + right.width, |output| Op::Join { inputs, output })
    }

    pub fn convolve(&mut self, input: Value, taps: Vec<f32>) -> Value {
        self.like("convolution", input, |output| Op::CausalConv1d { input, taps: taps.into(), output })
    }

    pub fn delta_rule(&mut self, inputs: [Value; 5], delta_net: GatedDeltaNet) -> Value {
        self.like("delta rule", inputs[2], |output| Op::DeltaRule { inputs, delta_net: delta_net.into(), output })
    }

    pub fn select_rows(&mut self, input: Value) -> Value {
        self.add("select rows", Rows::Output, self.plan.shape(input).width, |output| Op::SelectRows { input, output })
    }

    pub fn select_columns(&mut self, input: Value, columns: Range<usize>) -> Value {
        let (rows, start) = (self.plan.shape(input).rows, columns.start);
        self.add("select columns", rows, columns.len(), |output| Op::SelectColumns { input, start, output })
    }

    pub fn end_stage(&mut self, output: Value) {
        self.plan.stages.push(Stage { ops: std::mem::take(&mut self.ops), output });
    }

    /// Ends a stage that is no part of the model's step. A profile shows all its ops as one.
    pub fn take_draft(&mut self, output: Value) -> Stage {
        Stage { ops: self.ops.drain(..).map(|(_, op)| ("drafts", op)).collect(), output }
    }

    pub fn finish(self) -> Plan {
        self.plan
    }
}
