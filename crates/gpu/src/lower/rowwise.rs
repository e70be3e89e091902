//! Lowers the ops that work on each row separately and have no weight matrix: embeddings, norms, RoPE and elementwise
//! ops.

use std::sync::Arc;

use tokenmill_core::{Activation, Conv2dShape, Op, RopeConfig, Rows, Value, Weight};

use super::{FusedOp, Lowering, Tensor};
use crate::{
    graph::{BufferId, BufferInit, InputSource},
    pack::{BLOCK, PackedLayout},
    shader::Kernel,
    step_inputs::StepShape,
};

const THREADS: usize = 128;

/// The most workgroups for one row. Their threads then take several values each.
const MAX_GROUPS_PER_ROW: usize = 4096;

impl Lowering<'_> {
    /// A kernel of `map.wgsl`, with its first input.
    pub(super) fn map_kernel(&self, kind: &str, input: Value) -> Kernel {
        self.map_kernel_on(kind, self.tensors[&input].buffer)
    }

    pub(super) fn map_kernel_on(&self, kind: &str, buffer: BufferId) -> Kernel {
        self.kernel("map").set("kind", kind).reads("x", "f32", buffer)
    }

    pub(super) fn map(&mut self, kernel: Kernel, output: Value) {
        let Tensor { buffer, shape, .. } = self.define(output);
        self.map_into(kernel, buffer, shape.width, move |step| step.count(shape.rows));
    }

    pub(super) fn map_into(
        &mut self,
        kernel: Kernel,
        buffer: BufferId,
        width: usize,
        rows: impl Fn(&StepShape) -> usize + Send + 'static,
    ) {
        let groups_per_row = width.div_ceil(THREADS).min(MAX_GROUPS_PER_ROW);
        let kernel = kernel.writes("y", "f32", buffer).sizes([
            ("width", width),
            ("threads", THREADS),
            ("groups_per_row", groups_per_row),
        ]);
        self.push_without_weights(kernel, move |step| [groups_per_row, rows(step), 1]);
    }

    /// An elementwise op with constants. They are in a buffer, so that layers that differ only in them share a shader.
    pub(super) fn map_with_constants(&mut self, kind: &str, input: Value, constants: &[f32], output: Value) {
        let constants = self.constants(constants);
        self.map(self.map_kernel(kind, input).reads("constants", "f32", constants), output);
    }

    pub(super) fn select_columns(&mut self, input: Value, start: usize, output: Value) {
        let start = self.buffer(BufferInit::Words(vec![start as u32]));
        let kernel = self.map_kernel("columns", input).set("input_width", self.plan.shape(input).width);
        self.map(kernel.reads("start", "u32", start), output);
    }

    pub(super) fn concat(&mut self, [left, right]: [Value; 2], output: Value) {
        let kernel = self.map_kernel("concat", left).set("input_width", self.plan.shape(left).width);
        self.map(kernel.reads("other", "f32", self.tensors[&right].buffer), output);
    }

    pub(super) fn gate_kernel(&self, input: BufferId, gate: BufferId, activation: Activation) -> Kernel {
        self.map_kernel_on("gate", input).reads("other", "f32", gate).activation(Some(activation))
    }

    pub(super) fn gate(&mut self, input: Value, gate: Value, activation: Activation, output: Value) {
        let kernel = self.gate_kernel(self.tensors[&input].buffer, self.tensors[&gate].buffer, activation);
        self.map(kernel.set("is_shared", self.plan.shape(gate).width == 1), output);
    }

    pub(super) fn im2col(&mut self, input: Value, conv_shape: &Conv2dShape, output: Value) {
        let kernel = self
            .map_kernel("im2col", input)
            .set("size", conv_shape.size.to_vec())
            .set("kernel", conv_shape.kernel.to_vec())
            .set("stride", conv_shape.stride.to_vec())
            .set("padding", conv_shape.padding.to_vec());
        self.map(kernel.sizes([("channels", conv_shape.channels), ("heights", conv_shape.output_size()[1])]), output);
    }

    /// The buffer of an input that several ops may need. It is uploaded only once.
    fn shared_source(&mut self, source: InputSource, is_same: impl Fn(&InputSource) -> bool) -> BufferId {
        let known = self.subgraph.sources.iter().find(|(known, _)| is_same(known)).map(|&(_, buffer)| buffer);
        known.unwrap_or_else(|| self.source(source))
    }

    fn input_embeds_buffer(&mut self) -> BufferId {
        self.shared_source(InputSource::InputEmbeds, |known| matches!(known, InputSource::InputEmbeds))
    }

    pub(super) fn input_embeds(&mut self, output: Value) {
        let input_embeds = self.input_embeds_buffer();
        self.map(self.map_kernel_on("input_embeds", input_embeds), output);
    }

    /// If nothing else reads the input, it is changed in place, and a step without input embeddings needs no dispatch.
    pub(super) fn merge_embeds(&mut self, input: Value, start: usize, adds: bool, output: Value) {
        let input_embeds = self.input_embeds_buffer();
        let Tensor { buffer, shape, .. } = self.tensors[&input];
        let has_one_reader = self.readers.get(&input).is_some_and(|readers| readers.len() == 1);
        let is_in_place = has_one_reader && self.ref_counts.get(&buffer) == Some(&1);
        let kernel = self.kernel("map").set("kind", "merge_embeds").set("adds", adds).set("is_in_place", is_in_place);
        let kernel = kernel.sizes([("embed_width", self.limits.input_embed_width), ("first_column", start)]);
        let kernel = kernel.reads("other", "f32", input_embeds);
        if !is_in_place {
            return self.map(kernel.reads("x", "f32", buffer), output);
        }
        self.ref_counts.insert(buffer, 2);
        self.tensors.insert(output, self.tensors[&input]);
        let rows = move |step: &StepShape| if step.count(Rows::InputEmbeds) == 0 { 0 } else { step.count(shape.rows) };
        self.map_into(kernel, buffer, shape.width, rows);
    }

    pub(super) fn embed(&mut self, table: &Weight, output: Value) {
        let rows = self.source(InputSource::Embeddings(table.clone()));
        let output = self.define(output);
        let kernel = PackedLayout::of(table).describe(self.kernel("embed")).set("threads", 64usize);
        let kernel = kernel.reads("weights", "vec4<u32>", rows).writes("y", "f32", output.buffer);
        let groups_per_row = table.columns().div_ceil(64 * BLOCK);
        self.push_without_weights(kernel, move |step| [groups_per_row, step.count(Rows::All), 1]);
    }

    /// RMSNorm or, with a `shift`, LayerNorm. A plain RMSNorm that only matmuls read is fused into them.
    pub(super) fn norm(
        &mut self,
        input: Value,
        scale: &[f32],
        shift: Option<&[f32]>,
        epsilon: f32,
        residual: Option<Value>,
        output: Value,
    ) {
        let shape = self.plan.shape(input);
        let len = scale.len();
        let scale = self.constants(scale);
        let is_matmul_input = |op: &Op| {
            let (Op::Linear { input, .. } | Op::GatedLinear { input, .. } | Op::Moe { input, .. }) = op else {
                return false;
            };
            *input == output
                && op.inputs().iter().filter(|&&value| value == output).count() == 1
                && op.linear_weights()[0].weight.columns() == len
        };
        let is_plain = len == shape.width && shift.is_none() && residual.is_none();
        // With a draft head, the norm before the logits cannot be fused. It never is, so that a head changes no logit.
        let gives_logits = |op: &&Op| {
            matches!(op, Op::Linear { .. }) && op.linear_weights()[0].weight.rows() == self.limits.vocabulary
        };
        let is_last =
            shape.rows == Rows::Output && self.readers.get(&output).is_some_and(|ops| ops.iter().any(gives_logits));
        if is_plain
            && !is_last
            && self.fuse_into_readers(input, output, FusedOp::Norm { scale, epsilon }, is_matmul_input)
        {
            return;
        }
        let shift = shift.map(|shift| self.constants(shift));
        let output = self.define(output);
        let kernel = self
            .kernel("norm")
            .sizes([("width", shape.width), ("len", len), ("threads", (len / 4).next_power_of_two().clamp(128, 256))])
            .float("epsilon", epsilon)
            .reads("x", "f32", self.tensors[&input].buffer)
            .reads("scale", "f32", scale)
            .reads("shift", "f32", shift)
            .reads("residual", "f32", residual.map(|value| self.tensors[&value].buffer))
            .writes("y", "f32", output.buffer);
        self.push_without_weights(kernel, move |step| [shape.width / len, step.count(shape.rows), 1]);
    }

    /// RoPE. It is fused into attention and the KV cache write if nothing else reads its output.
    pub(super) fn rope(&mut self, input: Value, head_size: usize, rope_config: &Arc<RopeConfig>, output: Value) {
        let is_same =
            |known: &InputSource| matches!(known, InputSource::Angles(known) if Arc::ptr_eq(known, rope_config));
        let angles = self.shared_source(InputSource::Angles(rope_config.clone()), is_same);
        let plan = self.plan;
        let fused = FusedOp::Rope { angles, pairs: rope_config.frequencies.len() };
        let is_query_or_key = |op: &Op| {
            op.cache().is_some_and(|(cache, stored)| {
                plan.caches[cache].head_size == head_size && stored.is_none_or(|[_, value]| value != output)
            })
        };
        if !self.fuse_into_readers(input, output, fused, is_query_or_key) {
            let heads = Tensor { fused, ..self.tensors[&input] };
            self.map(heads.as_heads(self.kernel("map").set("kind", "rope"), head_size), output);
        }
    }
}

impl Tensor {
    /// Binds this tensor as the input of `heads.wgsl`, with any fused RoPE.
    pub(super) fn as_heads(&self, kernel: Kernel, head_size: usize) -> Kernel {
        let kernel =
            kernel.reads("x", "f32", self.buffer).sizes([("width", self.shape.width), ("head_size", head_size)]);
        match self.fused {
            FusedOp::Rope { angles, pairs } => kernel.reads("angles", "vec2<f32>", angles).set("pairs", pairs),
            _ => kernel,
        }
    }
}
