//! Lowers stages of a plan to a [`Graph`]: assigns a buffer to each value, and turns each op into dispatches.

mod attention;
mod lora;
mod matmul;
mod recurrent;
mod rowwise;

use std::{collections::HashMap, mem, ops::Range};

use tokenmill_core::{CacheKind, Limits, Op, OptionName, Plan, Result, Value, ValueShape, WeightId, error};

use crate::{
    Capabilities,
    graph::{BATCH, BufferId, BufferInit, Dispatch, Graph, InputSource, Launch, Pool, Subgraph},
    shader::Kernel,
    step_inputs::{StepShape, describe_batch},
};
use matmul::{PreparedInput, WeightShard};

/// A value, and the buffer that holds it. No dispatch binds a buffer both to read and to write it.
#[derive(Clone, Copy)]
struct Tensor {
    buffer: BufferId,
    shape: ValueShape,
    /// An op that has yet to be applied to the buffer's contents to get the value.
    fused: FusedOp,
}

/// An op that is fused into the kernels that read its output, which saves a dispatch and the barrier after it.
#[derive(Clone, Copy)]
enum FusedOp {
    None,
    Norm { scale: BufferId, epsilon: f32 },
    Rope { angles: BufferId, pairs: usize },
}

/// Lowers some stages of a plan. Fails if they need buffers larger than the adapter can bind.
pub(crate) fn lower<'a>(
    capabilities: &'a Capabilities,
    plan: &'a Plan,
    stages: Range<usize>,
    limits: &'a Limits,
) -> Result<Graph<'a>> {
    plan.check_segment(&stages, limits)?;
    if let Some(missing) = crate::missing_kernel(plan, stages.clone()) {
        return Err(tokenmill_core::error!(Model, "the GPU has no kernels for {missing}"));
    }
    let mut lowering = Lowering {
        capabilities,
        plan,
        limits,
        graph: Graph::default(),
        subgraph: Subgraph::default(),
        name: "",
        tensors: HashMap::new(),
        readers: HashMap::new(),
        ref_counts: HashMap::new(),
        temporaries: Vec::new(),
        prepared: Vec::new(),
        weight_shards: HashMap::new(),
        caches: HashMap::new(),
    };
    lowering.buffer(BufferInit::Zeros(InputSource::Batch.bytes(&StepShape::largest(limits), limits)));
    lowering.graph.replay.sources.push((InputSource::Batch, BATCH));
    if let Some(input) = plan.input_of(stages.start) {
        let tensor = lowering.define(input);
        lowering.subgraph.sources.push((InputSource::Input(tensor.shape), tensor.buffer));
    }
    let head = plan.draft_head_of(&stages);
    let mut results = vec![plan.stages[stages.end - 1].output];
    results.extend(head.map(|head| head.hidden));
    lowering.graph.step = lowering.lower_ops(plan.ops(stages).collect(), &results);
    if let Some(head) = head {
        let results = [head.stage.output, head.next_hidden];
        lowering.graph.draft = Some(lowering.lower_ops(head.stage.ops.iter().collect(), &results));
    }
    lowering.graph.check(capabilities, limits)?;
    Ok(lowering.graph)
}

struct Lowering<'a> {
    capabilities: &'a Capabilities,
    plan: &'a Plan,
    limits: &'a Limits,
    graph: Graph<'a>,
    /// The subgraph that is being built.
    subgraph: Subgraph,
    /// The profile name of the op that is being lowered.
    name: &'static str,
    tensors: HashMap<Value, Tensor>,
    /// The ops that read each value. Results have no entry, so that the op that writes one is never fused away.
    readers: HashMap<Value, Vec<&'a Op>>,
    /// For each reusable buffer, the number of live values in it. A buffer with none is free.
    ref_counts: HashMap<BufferId, usize>,
    /// The scratch buffers of the op that is being lowered.
    temporaries: Vec<BufferId>,
    /// The GEMM inputs that this op has already converted.
    prepared: Vec<PreparedInput>,
    /// The buffers of the weights seen so far, so that shared weights are uploaded once.
    weight_shards: HashMap<Vec<Vec<WeightId>>, Vec<WeightShard>>,
    /// The pool of each KV cache, by its index in the plan.
    caches: HashMap<usize, Pool>,
}

impl<'a> Lowering<'a> {
    /// Lowers a list of ops to one subgraph. A value's buffer is freed for reuse after its last use.
    fn lower_ops(&mut self, ops: Vec<&'a (&'static str, Op)>, results: &[Value]) -> Subgraph {
        for (_, op) in &ops {
            for value in op.inputs().into_iter().filter(|value| !results.contains(value)) {
                self.readers.entry(value).or_default().push(op);
            }
        }
        self.subgraph.sources.push((InputSource::Batch, BATCH));
        for (dead_values, (name, op)) in Op::dead_values(&ops, results).into_iter().zip(ops) {
            self.name = name;
            self.lower(op);
            self.prepared.clear();
            for buffer in mem::take(&mut self.temporaries) {
                self.release(buffer);
            }
            for value in dead_values {
                self.free(value);
            }
        }
        for value in results {
            let Tensor { shape, buffer, .. } = self.tensors[value];
            self.subgraph.results.push((shape, buffer));
        }
        for &value in results {
            self.free(value);
        }
        mem::take(&mut self.subgraph)
    }

    fn lower(&mut self, op: &'a Op) {
        match op {
            Op::Linear { input, projections } => self.linear(*input, projections),
            Op::GatedLinear { input, gate, up, activation, output } => {
                self.gated_linear(*input, [gate, up], *activation, *output)
            }
            Op::Moe { input, scores, moe, residual, output } => self.experts(*input, *scores, moe, *residual, *output),
            &Op::Attention { query, new_kv, cache, scale, attention_mask, ref options, output } => {
                if let Some(new_kv) = new_kv {
                    self.write_kv("store keys and values", new_kv, cache);
                }
                self.attention(query, cache, scale, attention_mask, options, output);
            }
            &Op::KvWrite { new_kv, cache } => self.write_kv(self.name, new_kv, cache),
            Op::TokenShift { input, output } => self.causal_conv(*input, None, *output),
            Op::CausalConv1d { input, conv, output } => self.causal_conv(*input, Some(conv), *output),
            Op::GatedDeltaNet { inputs, delta_net, output } => self.delta_rule(inputs, delta_net, *output),
            Op::Embed { table, output } => self.embed(table, *output),
            Op::RmsNorm { input, scale, epsilon, residual, output } => {
                self.norm(*input, scale, None, *epsilon, *residual, *output)
            }
            Op::LayerNorm { input, scale, shift, epsilon, output } => {
                self.norm(*input, scale, Some(shift), *epsilon, None, *output)
            }
            Op::Rope { input, head_size, rope_config, output } => self.rope(*input, *head_size, rope_config, *output),
            Op::InputEmbeds { output } => self.input_embeds(*output),
            &Op::MergeEmbeds { input, start, adds, output } => self.merge_embeds(input, start, adds, output),
            Op::Im2Col { input, conv_shape, output } => self.im2col(*input, conv_shape, *output),
            Op::AddPositions { input, table, output } => self.map_with_constants("positions", *input, table, *output),
            Op::Scale { input, factor, output } => self.map_with_constants("scale", *input, &[*factor], *output),
            Op::SoftCap { input, cap, output } => self.map_with_constants("soft_cap", *input, &[*cap], *output),
            Op::Gelu { input, output } => self.map(self.map_kernel("gelu", *input), *output),
            Op::SelectRows { input, output } => self.map(self.map_kernel("output_rows", *input), *output),
            Op::Concat { inputs, output } => self.concat(*inputs, *output),
            &Op::SelectColumns { input, start, output } => self.select_columns(input, start, output),
            &Op::Gate { input, gate, activation, output } => self.gate(input, gate, activation, output),
            Op::Mamba2 { .. }
            | Op::AddTokenType { .. }
            | Op::GroupedRmsNorm { .. }
            | Op::GeluTanh { .. }
            | Op::Clamp { .. }
            | Op::MixStreams { .. }
            | Op::AddToStreams { .. }
            | Op::HeadLinear { .. }
            | Op::ConcatHeads { .. }
            | Op::Indexer { .. } => {
                unreachable!("a plan with an op that has no kernel is refused before it is lowered")
            }
        }
    }

    fn buffer(&mut self, contents: BufferInit<'a>) -> BufferId {
        self.graph.buffers.push(contents);
        BufferId(self.graph.buffers.len() - 1)
    }

    /// A buffer that is initialized with these values.
    fn constants(&mut self, values: &[f32]) -> BufferId {
        self.buffer(BufferInit::Words(bytemuck::cast_slice(values).to_vec()))
    }

    /// A buffer that the CPU fills before each step.
    fn source(&mut self, source: InputSource) -> BufferId {
        let buffer = self.buffer(BufferInit::Zeros(source.bytes(&StepShape::largest(self.limits), self.limits)));
        self.subgraph.sources.push((source, buffer));
        buffer
    }

    /// Takes a free buffer of exactly this size, or adds a new one.
    fn allocate(&mut self, bytes: usize) -> BufferId {
        let fits =
            |(buffer, count): &(&BufferId, &usize)| **count == 0 && self.graph.buffers[buffer.0].bytes() == bytes;
        let unused = self.ref_counts.iter().filter(fits).map(|(&buffer, _)| buffer).min_by_key(|buffer| buffer.0);
        let buffer = unused.unwrap_or_else(|| self.buffer(BufferInit::Zeros(bytes)));
        self.ref_counts.insert(buffer, 1);
        buffer
    }

    /// A scratch buffer that is freed at the end of the current op.
    fn temporary(&mut self, bytes: usize) -> BufferId {
        let buffer = self.allocate(bytes);
        self.temporaries.push(buffer);
        buffer
    }

    fn release(&mut self, buffer: BufferId) {
        if let Some(count) = self.ref_counts.get_mut(&buffer) {
            *count -= 1;
        }
    }

    /// Allocates the buffer of an op's output.
    fn define(&mut self, value: Value) -> Tensor {
        let shape = self.plan.shape(value);
        let buffer = self.allocate(StepShape::largest(self.limits).bytes(shape));
        let tensor = Tensor { buffer, shape, fused: FusedOp::None };
        self.tensors.insert(value, tensor);
        tensor
    }

    /// Fuses an op into the readers of its output, if they all support that. Returns whether it did.
    fn fuse_into_readers(
        &mut self,
        input: Value,
        output: Value,
        fused: FusedOp,
        can_fuse: impl Fn(&Op) -> bool,
    ) -> bool {
        let is_fused = self.readers.get(&output).is_some_and(|readers| readers.iter().all(|op| can_fuse(op)));
        if is_fused {
            let tensor = Tensor { fused, ..self.tensors[&input] };
            self.ref_counts.entry(tensor.buffer).and_modify(|count| *count += 1);
            self.tensors.insert(output, tensor);
        }
        is_fused
    }

    fn free(&mut self, value: Value) {
        if let Some(tensor) = self.tensors.remove(&value) {
            self.release(tensor.buffer);
        }
    }

    /// Adds a pool of pages or slots, with as many shards as its full size needs.
    fn pool(&mut self, kind: CacheKind, page_bytes: usize) -> Pool {
        let page_bytes = page_bytes.max(1).next_multiple_of(16);
        let shard_pages = (self.capabilities.binding_bytes / page_bytes).max(1);
        let count = self.limits.count(kind).div_ceil(shard_pages).clamp(1, self.capabilities.max_shards);
        let pool = Pool {
            kind,
            page_bytes,
            shard_pages,
            shards: (0..count).map(|_| self.buffer(BufferInit::Zeros(0))).collect(),
        };
        self.graph.pools.push(pool.clone());
        pool
    }

    fn kernel(&self, template: &'static str) -> Kernel {
        describe_batch(Kernel::new(template, BATCH), self.limits).set("subgroups", self.capabilities.features.subgroups)
    }

    fn push(&mut self, kernel: Kernel, launch: impl Fn(&StepShape) -> Launch + Send + 'static) {
        self.subgraph.dispatches.push(Dispatch { name: self.name, kernel, launch: Box::new(launch) });
    }

    /// Adds a dispatch that reads no weights or cache.
    fn push_without_weights(&mut self, kernel: Kernel, groups: impl Fn(&StepShape) -> [usize; 3] + Send + 'static) {
        self.push(kernel, move |shape| Launch { groups: groups(shape), ..Launch::default() });
    }
}

/// The WGSL type as which a shader accesses a pool.
#[derive(Clone, Copy)]
struct Element {
    wgsl_type: &'static str,
    bytes: usize,
}

impl Element {
    const F32: Self = Self { wgsl_type: "f32", bytes: 4 };
    const VEC4_F32: Self = Self { wgsl_type: "vec4<f32>", bytes: 16 };
    const VEC2_U32: Self = Self { wgsl_type: "vec2<u32>", bytes: 8 };
    const VEC4_U32: Self = Self { wgsl_type: "vec4<u32>", bytes: 16 };
}

impl Pool {
    /// Binds the pool's shards to a kernel, as arrays of `element`.
    fn bind(&self, kernel: Kernel, element: Element, is_written: bool) -> Kernel {
        let mut kernel = kernel
            .sizes([
                ("pool_shards", self.shards.len()),
                ("shard_pages", self.shard_pages),
                ("page_len", self.page_bytes / element.bytes),
            ])
            .set("pool_type", element.wgsl_type)
            .set("pool_is_written", is_written);
        for (number, &shard) in self.shards.iter().enumerate() {
            kernel = kernel.bind(&format!("pool{number}"), element.wgsl_type, Some(shard), !is_written);
        }
        kernel
    }
}

impl Graph<'_> {
    /// Fails if a buffer or a pool is larger than the adapter can bind.
    fn check(&self, capabilities: &Capabilities, limits: &Limits) -> Result<()> {
        let holds = |pool: &Pool| {
            pool.page_bytes <= capabilities.binding_bytes
                && limits.count(pool.kind) <= pool.shard_pages * pool.shards.len()
        };
        if !self.pools.iter().all(holds)
            || self.buffers.iter().any(|buffer| buffer.bytes() > capabilities.binding_bytes)
        {
            let error = error!(
                Runtime,
                "this needs larger buffers than the {} MiB that the GPU can bind",
                capabilities.binding_bytes >> 20
            );
            return Err(error.remedy(
                "lower {} or {}, or use {} cpu",
                &[OptionName::Context, OptionName::Parallel, OptionName::Device],
            ));
        }
        Ok(())
    }
}
