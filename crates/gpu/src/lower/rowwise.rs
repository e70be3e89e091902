//! The ops that take each row by itself, and have no matrix to multiply by.

use std::sync::Arc;

use tokenmill_core::{Activation, Conv2dShape, Op, RopeConfig, Rows, Value, Weight};

use super::{Lowering, Pending, Slot};
use crate::{
    blueprint::{BufferId, Contents, Source},
    feed::Shape,
    pack::{BLOCK, Layout},
    shader::Kernel,
};

const THREADS: usize = 128;

/// The most workgroups for one row. Their threads then take several values each.
const MOST_ACROSS: usize = 4096;

impl Lowering<'_> {
    /// A kernel of `map.wgsl`, with its first input.
    pub(super) fn mapping(&self, kind: &str, input: Value) -> Kernel {
        self.mapping_from(kind, self.slots[&input].buffer)
    }

    pub(super) fn mapping_from(&self, kind: &str, buffer: BufferId) -> Kernel {
        self.kernel("map").set("kind", kind).reads("x", "f32", buffer)
    }

    pub(super) fn map(&mut self, kernel: Kernel, output: Value) {
        let Slot { buffer, shape, .. } = self.define(output);
        self.map_into(kernel, buffer, shape.width, move |step| step.count(shape.rows));
    }

    pub(super) fn map_into(
        &mut self,
        kernel: Kernel,
        buffer: BufferId,
        width: usize,
        rows: impl Fn(&Shape) -> usize + Send + 'static,
    ) {
        let across = width.div_ceil(THREADS).min(MOST_ACROSS);
        let kernel =
            kernel.writes("y", "f32", buffer).sizes([("width", width), ("threads", THREADS), ("across", across)]);
        self.push_light(kernel, move |step| [across, rows(step), 1]);
    }

    /// The numbers are in a buffer, so that layers which differ only in them share a shader.
    pub(super) fn with_numbers(&mut self, kind: &str, input: Value, numbers: &[f32], output: Value) {
        let numbers = self.numbers(numbers);
        self.map(self.mapping(kind, input).reads("numbers", "f32", numbers), output);
    }

    pub(super) fn select_columns(&mut self, input: Value, start: usize, output: Value) {
        let start = self.buffer(Contents::Words(vec![start as u32]));
        let kernel = self.mapping("columns", input).set("input_width", self.plan.shape(input).width);
        self.map(kernel.reads("start", "u32", start), output);
    }

    pub(super) fn join(&mut self, [left, right]: [Value; 2], output: Value) {
        let kernel = self.mapping("join", left).set("input_width", self.plan.shape(left).width);
        self.map(kernel.reads("other", "f32", self.slots[&right].buffer), output);
    }

    pub(super) fn gating(&self, input: BufferId, gate: BufferId, activation: Activation) -> Kernel {
        self.mapping_from("gate", input).reads("other", "f32", gate).set("activation", format!("{activation:?}"))
    }

    pub(super) fn gate(&mut self, input: Value, gate: Value, activation: Activation, output: Value) {
        let kernel = self.gating(self.slots[&input].buffer, self.slots[&gate].buffer, activation);
        self.map(kernel.set("is_shared", self.plan.shape(gate).width == 1), output);
    }

    pub(super) fn patches(&mut self, input: Value, conv_shape: &Conv2dShape, output: Value) {
        let pairs = [
            ("size", conv_shape.size),
            ("kernel", conv_shape.kernel),
            ("stride", conv_shape.stride),
            ("padding", conv_shape.padding),
        ];
        let kernel = pairs
            .into_iter()
            .fold(self.mapping("patches", input), |kernel, (name, pair)| kernel.set(name, pair.to_vec()));
        self.map(kernel.sizes([("channels", conv_shape.channels), ("heights", conv_shape.places()[1])]), output);
    }

    /// The buffer of a source that several ops may need.
    fn shared_source(&mut self, source: Source, is_same: impl Fn(&Source) -> bool) -> BufferId {
        let known = self.program.sources.iter().find(|(known, _)| is_same(known)).map(|&(_, buffer)| buffer);
        known.unwrap_or_else(|| self.source(source))
    }

    fn input_embed_rows(&mut self) -> BufferId {
        self.shared_source(Source::InputEmbeds, |known| matches!(known, Source::InputEmbeds))
    }

    pub(super) fn given(&mut self, output: Value) {
        let given = self.input_embed_rows();
        self.map(self.mapping_from("given", given), output);
    }

    pub(super) fn embed(&mut self, table: &Weight, output: Value) {
        let given = (self.limits.input_embed_rows > 0 && self.limits.input_embed_width == table.columns())
            .then(|| self.input_embed_rows());
        let (rows, output) = (self.source(Source::Embeddings(table.clone())), self.define(output));
        let kernel = Layout::of(table).describe(self.kernel("embed")).set("threads", 64usize);
        let kernel =
            kernel.reads("weights", "vec4<u32>", rows).reads("given", "f32", given).writes("y", "f32", output.buffer);
        let across = table.columns().div_ceil(64 * BLOCK);
        self.push_light(kernel, move |step| [across, step.count(Rows::All), 1]);
    }

    pub(super) fn norm(
        &mut self,
        input: Value,
        scale: &[f32],
        shift: Option<&[f32]>,
        epsilon: f32,
        residual: Option<Value>,
        output: Value,
    ) {
        let (shape, len, scale) = (self.plan.shape(input), scale.len(), self.numbers(scale));
        let multiplies_it = |op: &Op| {
            let (Op::Linear { input, .. } | Op::GatedLinear { input, .. } | Op::Experts { input, .. }) = op else {
                return false;
            };
            *input == output
                && op.inputs().iter().filter(|&&value| value == output).count() == 1
                && op.linear_weights()[0].weight.columns() == len
        };
        let is_plain = len == shape.width && shift.is_none() && residual.is_none();
        if is_plain && self.defer(input, output, Pending::Norm { scale, epsilon }, multiplies_it) {
            return;
        }
        let (shift, output) = (shift.map(|shift| self.numbers(shift)), self.define(output));
        let kernel = self
            .kernel("norm")
            .sizes([("width", shape.width), ("len", len), ("threads", (len / 4).next_power_of_two().clamp(128, 256))])
            .float("epsilon", epsilon)
            .reads("x", "f32", self.slots[&input].buffer)
            .reads("scale", "f32", scale)
            .reads("shift", "f32", shift)
            .reads("residual", "f32", residual.map(|value| self.slots[&value].buffer))
            .writes("y", "f32", output.buffer);
        self.push_light(kernel, move |step| [shape.width / len, step.count(shape.rows), 1]);
    }

    pub(super) fn rope(&mut self, input: Value, head_size: usize, rope_config: &Arc<RopeConfig>, output: Value) {
        let is_same = |known: &Source| matches!(known, Source::Angles(known) if Arc::ptr_eq(known, rope_config));
        let angles = self.shared_source(Source::Angles(rope_config.clone()), is_same);
        let (plan, pending) = (self.plan, Pending::Rope { angles, pairs: rope_config.frequencies.len() });
        let is_query_or_key = |op: &Op| {
            op.cache().is_some_and(|(cache, stored)| {
                plan.caches[cache].head_size == head_size && stored.is_none_or(|[_, value]| value != output)
            })
        };
        if !self.defer(input, output, pending, is_query_or_key) {
            let heads = Slot { pending, ..self.slots[&input] };
            self.map(heads.as_heads(self.kernel("map").set("kind", "rope"), head_size), output);
        }
    }
}

impl Slot {
    /// Tells `heads.wgsl` what it reads.
    pub(super) fn as_heads(&self, kernel: Kernel, head_size: usize) -> Kernel {
        let kernel =
            kernel.reads("x", "f32", self.buffer).sizes([("width", self.shape.width), ("head_size", head_size)]);
        match self.pending {
            Pending::Rope { angles, pairs } => kernel.reads("angles", "vec2<f32>", angles).set("pairs", pairs),
            _ => kernel,
        }
    }
}
