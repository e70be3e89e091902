//! Compiles stages of a plan into a [`CpuSegment`]: assigns each value a buffer, lays out the KV cache, and packs the
//! weights.

mod lower;

use std::{collections::HashMap, ops::Range, sync::Arc};

use tokenmill_core::{
    Activation, CacheKind, Device, Limits, LinearWeights, Op, OpTime, Plan, Result, RopeConfig, Rows, Segment, Value,
    ValueShape, Weight, WeightId, ensure,
};

use crate::{
    device::CpuDevice,
    ops::{
        attention::{self, AttentionWorkspace},
        context::{CpuContext, ValueBuffer},
        inputs::InputBuffers,
        lora::LoraWorkspace,
        matmul::MATMUL_SCRATCH,
        moe::{MoeSizes, MoeWorkspace, PackedMoe},
        rowwise::{EmbeddingTable, RowwiseOp},
    },
    row_pruning::prunable_ops,
    runtime::{
        buffer::Buffer,
        kv_cache::{KvPlacement, PagedCache},
        replay_log::{ReplayWidths, StateReplayLog},
    },
    segment::{CompiledDraftHead, CpuSegment, LinearOutput, ProfiledStep, Program, Step},
    weights::{
        expert_cache::{self, ExpertCache},
        lora::LoraLayout,
        pack::{PackedExpert, PackedLinear, PackedMatrix, pack},
        reader::RING_BUFFERS,
        residency::Residency,
        streaming::{ReadSchedule, ScratchSize, Streamer, mapped_bytes},
    },
};

/// The memory, in bytes, that a plan takes on a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// All its matrices, if they were resident.
    pub weights: usize,
    /// The peak size of its activations, scratch memory and LoRA adapters.
    pub buffers: usize,
    /// The ring of read buffers, which exists only for streaming [past the cache](CpuDevice::past_the_cache).
    pub ring: usize,
    /// One page or slot of each [`CacheKind`].
    pub pages: [usize; 3],
}

impl Device for CpuDevice {
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>> {
        Ok(Box::new(compile(self, plan, stages, limits)?))
    }
}

impl CpuDevice {
    /// The memory that a whole plan would take on a device that [keeps](Self::keeping) only some of its weights.
    pub fn footprint(&self, plan: &Plan, limits: &Limits) -> Result<Footprint> {
        footprint(&self.keeping(0), plan, limits)
    }
}

fn compile(device: &CpuDevice, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<CpuSegment> {
    let mut compiler = Compiler::new(device, plan, &stages, limits)?;
    let program = compiler.lower_stages(stages);
    let expert_caches = new_expert_caches(&program, &compiler.residency)?;
    let low_memory = device.weight_budget.is_some();
    let context = CpuContext {
        kernels: device.kernels,
        arena: pack(device.kernels, device.threads, &compiler.resident, compiler.arena_len)?,
        pool: device.thread_pool(compiler.scratch_len())?,
        buffers: compiler.buffer_lens.into_iter().map(Buffer::new).collect::<Result<_>>()?,
        inputs: InputBuffers::new(compiler.largest_input)?,
        caches: compiler.caches,
        attention: AttentionWorkspace::new(limits, compiler.largest_gqa_group, low_memory)?,
        moe: MoeWorkspace::new(&compiler.moe_sizes)?,
        lora: LoraWorkspace::new(&compiler.loras, limits.rows)?,
        head_groups: Vec::with_capacity(compiler.head_group_count),
        replay_log: StateReplayLog::new(&compiler.replay_widths, limits)?,
        streamer: Streamer::new(device.kernels, compiler.streaming_scratch, compiler.read_schedule, device.has_ring)?,
        expert_caches,
    };
    Ok(CpuSegment { program, profile: compiler.profile, limits: *limits, verifies_trees: plan.allows_trees(), context })
}

/// Makes a cache for each MoE layer whose experts are streamed, in the order of [`PackedMoe::expert_cache`].
fn new_expert_caches(program: &Program, residency: &Residency) -> Result<Vec<ExpertCache>> {
    let mut caches = Vec::new();
    let draft_steps = program.draft_head.iter().flat_map(|head| &head.steps);
    for ProfiledStep { step, .. } in program.steps.iter().chain(draft_steps) {
        if let Step::Moe { moe: PackedMoe { experts, expert_cache: Some(_), .. }, .. } = step {
            let bytes = experts.iter().flat_map(PackedExpert::linears).map(|linear| linear.matrix.end()).sum();
            let capacity = residency.budget_for_experts(bytes) / expert_cache::entry_len(experts);
            caches.push(ExpertCache::new(experts, capacity)?);
        }
    }
    Ok(caches)
}

fn footprint(device: &CpuDevice, plan: &Plan, limits: &Limits) -> Result<Footprint> {
    let stages = 0..plan.stages.len();
    let mut compiler = Compiler::new(device, plan, &stages, limits)?;
    compiler.lower_stages(stages);
    let activations: usize = compiler.buffer_lens.iter().sum();
    let floats = activations + device.threads * compiler.scratch_len() + attention::LOW_MEMORY_STATE_FLOATS;
    let formats = compiler.matrices.values().map(|matrix| matrix.input_format(device.kernels));
    let inputs = InputBuffers::bytes(compiler.largest_input, formats);
    let replay_log = StateReplayLog::bytes(&compiler.replay_widths, limits);
    let lora = LoraWorkspace::bytes(&compiler.loras, limits.rows);
    Ok(Footprint {
        weights: compiler.matrices.values().map(|matrix| matrix.at(0).end()).sum(),
        buffers: 4 * floats + inputs + compiler.moe_sizes.bytes() + replay_log + lora + compiler.mapped_bytes,
        ring: RING_BUFFERS * compiler.read_schedule.buffer_len().unwrap_or(0),
        pages: compiler.caches.each_ref().map(PagedCache::page_bytes),
    })
}

/// Lowers ops to steps, and adds up the memory that they will need. It allocates none of that memory.
struct Compiler<'a> {
    plan: &'a Plan,
    limits: &'a Limits,
    threads: usize,
    steps: Vec<ProfiledStep>,
    profile: Vec<OpTime>,

    /// The buffer of each live value.
    live: HashMap<Value, ValueBuffer>,
    buffer_lens: Vec<usize>,
    /// The buffers that hold no live value, in the order in which they were freed.
    free_buffers: Vec<usize>,
    /// Whether the op that is being lowered runs only for the output rows.
    is_pruned: bool,
    /// The buffers that hold the output rows of its inputs, or their columns in another order.
    gathered: Vec<usize>,
    /// The cosines and sines that have been computed for each RoPE configuration.
    rope_angles: Vec<(Arc<RopeConfig>, ValueBuffer)>,

    residency: Residency,
    /// The layout of every weight, resident or streamed.
    matrices: HashMap<WeightId, PackedMatrix>,
    /// The weights to pack into the arena.
    resident: Vec<(&'a Weight, PackedMatrix)>,
    arena_len: usize,
    loras: LoraLayout,
    streaming_scratch: ScratchSize,
    read_schedule: ReadSchedule,
    /// The most bytes of files that are mapped at once, for weights that are read through their mapping.
    mapped_bytes: usize,
    expert_cache_count: usize,

    caches: [PagedCache; 3],
    /// Where each of the plan's KV caches lies in a page, by its index in the plan.
    placements: HashMap<usize, KvPlacement>,
    replay_widths: ReplayWidths,

    /// The most scratch floats that a thread needs for any op other than a matmul.
    op_scratch: usize,
    /// The most values in the padded input of any matmul.
    largest_input: usize,
    /// The most query heads that share a KV head.
    largest_gqa_group: usize,
    moe_sizes: MoeSizes,
    /// The most groups of rows in a per-head linear op.
    head_group_count: usize,
}

impl<'a> Compiler<'a> {
    fn new(device: &CpuDevice, plan: &'a Plan, stages: &Range<usize>, limits: &'a Limits) -> Result<Self> {
        ensure!(cfg!(target_endian = "little"), Runtime, "big-endian CPUs are not supported");
        plan.check_segment(stages, limits)?;
        ensure!(
            limits.is_recurrent || plan.cache_bytes(CacheKind::Slots) == 0,
            Runtime,
            "the limits allow for no slots"
        );
        let ops = || plan.ops(stages.clone()).chain(plan.draft_ops(stages)).map(|(_, op)| op);
        let mut compiler = Self {
            plan,
            limits,
            threads: device.threads,
            steps: Vec::new(),
            profile: Vec::new(),
            live: HashMap::new(),
            buffer_lens: Vec::new(),
            free_buffers: Vec::new(),
            is_pruned: false,
            gathered: Vec::new(),
            rope_angles: Vec::new(),
            residency: Residency::choose(ops(), device.integer_gemms, device.weight_budget.unwrap_or(usize::MAX)),
            matrices: HashMap::new(),
            resident: Vec::new(),
            arena_len: 0,
            loras: LoraLayout::default(),
            streaming_scratch: ScratchSize::default(),
            read_schedule: ReadSchedule::default(),
            mapped_bytes: 0,
            expert_cache_count: 0,
            caches: Default::default(),
            placements: HashMap::new(),
            replay_widths: ReplayWidths::default(),
            op_scratch: 0,
            largest_input: 0,
            largest_gqa_group: 0,
            moe_sizes: MoeSizes::default(),
            head_group_count: 0,
        };
        for op in ops() {
            let is_grouped = matches!(op, Op::Moe { .. } | Op::HeadLinear { .. });
            // A gate is read along with its up projection, and each thread may be reading another expert.
            let at_once = if is_grouped { 2 * device.threads } else { 2 };
            for linear in op.linear_weights() {
                compiler.place_weight(&linear.weight, PackedMatrix::of_op(op, &linear.weight, device.integer_gemms));
                compiler.mapped_bytes = compiler.mapped_bytes.max(at_once * mapped_bytes(&linear.weight));
            }
        }
        Ok(compiler)
    }

    fn lower_stages(&mut self, stages: Range<usize>) -> Program {
        let plan = self.plan;
        let result = plan.stages[stages.end - 1].output;
        let head = plan.draft_head_of(&stages);
        let input = plan.input_of(stages.start).map(|value| self.define(value));
        let steps = self.lower_ops(plan.ops(stages).collect(), &[result, head.map_or(result, |head| head.hidden)]);
        let output = self.buffer_of(result);
        let draft_head = head.map(|head| {
            self.free(result);
            let steps = self.lower_ops(head.stage.ops.iter().collect(), &[head.stage.output, head.next_hidden]);
            CompiledDraftHead {
                steps,
                hidden: self.buffer_of(head.hidden),
                logits: self.buffer_of(head.stage.output),
                next_hidden: self.buffer_of(head.next_hidden),
            }
        });
        Program { input, steps, output, draft_head }
    }

    /// Lowers ops in order. Every value except the `results` frees its buffer after its last use.
    fn lower_ops(&mut self, ops: Vec<&'a (&'static str, Op)>, results: &[Value]) -> Vec<ProfiledStep> {
        let prunable = prunable_ops(self.plan, &ops, results);
        for (index, last_used) in Op::dead_values(&ops, results).into_iter().enumerate() {
            let (name, op) = ops[index];
            self.is_pruned = prunable[index];
            self.loras.start_op();
            let is_fused = index > 0 && self.fuse_gelu(&ops[index - 1].1, op, &last_used);
            if !is_fused {
                self.lower(name, op);
            }
            self.is_pruned = false;
            self.free_buffers.append(&mut self.gathered);
            for value in last_used {
                self.free(value);
            }
        }
        self.free_buffers.extend(self.rope_angles.drain(..).map(|(_, angles)| angles.buffer));
        std::mem::take(&mut self.steps)
    }

    /// Moves a GELU into the epilogue of the matmul before it, if nothing else reads that result. Returns whether it did.
    fn fuse_gelu(&mut self, previous: &Op, op: &Op, last_used: &[Value]) -> bool {
        let (Op::Linear { projections, .. }, &Op::Gelu { input, output }) = (previous, op) else { return false };
        let Some(ProfiledStep { step: Step::Linear { outputs, .. }, .. }) = self.steps.last_mut() else { return false };
        let ([projection], [linear]) = (&projections[..], &mut outputs[..]) else { return false };
        if projection.output != input || projection.residual.is_some() || !last_used.contains(&input) {
            return false;
        }
        linear.has_gelu = true;
        self.live.remove(&input);
        self.live.insert(output, linear.buffer);
        true
    }

    /// The scratch floats that each thread needs.
    fn scratch_len(&self) -> usize {
        self.op_scratch.max(MATMUL_SCRATCH + self.streaming_scratch.floats())
    }

    fn reserve_scratch(&mut self, floats: usize) {
        self.op_scratch = self.op_scratch.max(floats);
    }

    /// Gives a weight its place in the arena, unless it is streamed or already has one.
    fn place_weight(&mut self, weight: &'a Weight, matrix: PackedMatrix) {
        self.matrices.entry(weight.identity()).or_insert_with(|| {
            if self.residency.is_streamed(weight) {
                self.streaming_scratch.include(&matrix.source(weight), &matrix);
                return matrix;
            }
            let matrix = matrix.at(self.arena_len);
            self.arena_len = matrix.end();
            self.resident.push((weight, matrix));
            matrix
        });
    }

    fn packed_linear(&self, LinearWeights { weight, bias, .. }: &LinearWeights) -> PackedLinear {
        let matrix = self.matrices[&weight.identity()];
        let file = self.residency.is_streamed(weight).then(|| matrix.source(weight));
        PackedLinear { bias: bias.clone(), file, ..PackedLinear::resident(weight, matrix) }
    }

    /// As [`Self::packed_linear`], with its LoRA updates.
    fn adapted_linear(&mut self, weights: &LinearWeights) -> PackedLinear {
        PackedLinear { loras: self.loras.place(weights), ..self.packed_linear(weights) }
    }

    /// A tied embedding is read from the packed output matrix, if that is resident.
    fn embedding_table(&mut self, table: &Weight) -> EmbeddingTable {
        let scratch_bytes = PackedMatrix::new(table, 0).scratch_per_row() + table.row_slice_len(0..1);
        self.reserve_scratch(scratch_bytes.div_ceil(4));
        match self.matrices.get(&table.identity()) {
            Some(&matrix) if !self.residency.is_streamed(table) && matrix.integers.is_none() => {
                EmbeddingTable::Packed { matrix, scale: table.scale() }
            }
            _ => EmbeddingTable::File(table.clone()),
        }
    }

    fn linear_output(
        &mut self,
        weights: &LinearWeights,
        gate: Option<(&LinearWeights, Activation)>,
        residual: Option<Value>,
        output: Value,
    ) -> LinearOutput {
        let linear = self.adapted_linear(weights);
        let gate = gate.map(|(gate, activation)| (self.adapted_linear(gate), activation));
        let first_chunk = self.read_schedule.add(&linear, gate.as_ref().map(|(gate, _)| gate), self.threads);
        let residual = residual.map(|value| self.buffer_of(value));
        LinearOutput { linear, gate, has_gelu: false, residual, buffer: self.define(output), first_chunk }
    }

    /// Where one of the plan's KV caches lies in a page. The first call for a cache makes room for it.
    fn placement(&mut self, cache: usize) -> KvPlacement {
        let shape = self.plan.caches[cache];
        let paged = &mut self.caches[shape.kind() as usize];
        let placement = *self.placements.entry(cache).or_insert_with(|| paged.place(shape));
        self.reserve_scratch(attention::scratch_len(&placement, false));
        placement
    }

    /// Reuses the most recently freed buffer of the same size, which is the likeliest to be in the CPU's cache.
    fn allocate(&mut self, shape: ValueShape) -> ValueBuffer {
        let len = self.limits.capacity(shape.rows) * shape.width;
        let buffer = match self.free_buffers.iter().rposition(|&buffer| self.buffer_lens[buffer] == len) {
            Some(index) => self.free_buffers.remove(index),
            None => {
                self.buffer_lens.push(len);
                self.buffer_lens.len() - 1
            }
        };
        ValueBuffer { buffer, shape }
    }

    /// Gives a value its buffer.
    fn define(&mut self, value: Value) -> ValueBuffer {
        let mut shape = self.plan.shape(value);
        if self.is_pruned {
            shape.rows = Rows::Output;
        }
        let buffer = self.allocate(shape);
        self.live.insert(value, buffer);
        buffer
    }

    /// The buffer from which an op reads a value. For a pruned op, this may add a step that gathers the output rows.
    fn buffer_of(&mut self, value: Value) -> ValueBuffer {
        let whole = self.live[&value];
        if !self.is_pruned || whole.shape.rows == Rows::Output {
            return whole;
        }
        let output = self.allocate(ValueShape { rows: Rows::Output, ..whole.shape });
        self.gathered.push(output.buffer);
        self.push("select rows", Step::Rowwise { op: RowwiseOp::SelectRows(whole), output });
        output
    }

    fn free(&mut self, value: Value) {
        if let Some(freed) = self.live.remove(&value) {
            self.free_buffers.push(freed.buffer);
        }
    }

    /// Appends a step. Steps of the same name share an entry in the profile.
    fn push(&mut self, name: &'static str, step: Step) {
        let known = self.profile.iter().position(|entry| entry.name == name);
        let profile_entry = known.unwrap_or_else(|| {
            self.profile.push(OpTime::new(name));
            self.profile.len() - 1
        });
        self.steps.push(ProfiledStep { step, profile_entry });
    }
}
