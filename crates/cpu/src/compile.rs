//! Turns stages of a plan into steps: gives each value a buffer, and packs the weights.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
    sync::Arc,
};

use tokenmill_core::{
    Activation, CacheKind, Device, Identity, Limits, LinearWeights, Moe, Op, OpTime, Plan, Result, RopeConfig, Rows,
    Segment, Value, ValueShape, Weight, ensure,
};

use crate::{
    device::CpuDevice,
    ops::{
        attention::{self, AttentionWorkspace},
        context::{CpuContext, ValueBuffer},
        inputs::InputBuffers,
        matmul::{MATMUL_SCRATCH, MAX_TARGETS},
        moe::{MoeSizes, MoeWorkspace, PackedMoe},
        recurrent::RecurrentOp,
        rowwise::{EmbeddingTable, RowwiseOp},
    },
    runtime::{
        buffer::Buffer,
        kv_cache::{KvPlacement, PagedCache},
        pool::ThreadPool,
        replay_log::{ReplayWidths, StateReplayLog},
    },
    segment::{CompiledDraftHead, CpuSegment, LinearOutput, Step},
    weights::{
        expert_cache::{self, ExpertCache},
        pack::{PackedLinear, PackedMatrix, pack},
        reader::RING_BUFFERS,
        residency::Residency,
        streaming::{ReadSchedule, ScratchSize, Streamer},
    },
};

/// The memory, in bytes, that a plan takes on a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// All its matrices, if they were resident.
    pub weights: usize,
    /// The peak size of its activations and scratch memory.
    pub buffers: usize,
    /// The ring of read buffers, which exists only for streaming [past the cache](CpuDevice::past_the_cache).
    pub ring: usize,
    /// One page or slot of each [`CacheKind`].
    pub pages: [usize; 3],
}

impl Device for CpuDevice {
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>> {
        Ok(Box::new(compile(*self, plan, stages, limits)?))
    }
}

impl CpuDevice {
    /// The memory that a whole plan would take on a device that [keeps](Self::keeping) only some of its weights.
    pub fn footprint(&self, plan: &Plan, limits: &Limits) -> Result<Footprint> {
        footprint(self.keeping(0), plan, limits)
    }
}

fn compile(device: CpuDevice, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<CpuSegment> {
    let mut compiler = Compiler::new(device, plan, &stages, limits)?;
    let (input, steps, output, head) = compiler.lower_stages(stages);
    let mut expert_caches = Vec::new();
    for (step, _) in steps.iter().chain(head.iter().flat_map(|head| &head.steps)) {
        if let Step::Experts { moe: PackedMoe { experts, expert_cache: Some(_), .. }, .. } = step {
            let bytes = experts.iter().flatten().map(|map| map.matrix.end()).sum();
            expert_caches.push(ExpertCache::new(
                experts,
                compiler.residency.room_for_experts(bytes) / expert_cache::place_len(experts),
            )?);
        }
    }
    let context = CpuContext {
        kernels: device.kernels,
        arena: pack(device.threads, &compiler.matrices, compiler.arena_len)?,
        pool: ThreadPool::new(device.threads, compiler.scratch_len())?,
        buffers: compiler.sizes.into_iter().map(Buffer::new).collect::<Result<_>>()?,
        inputs: InputBuffers::new(compiler.largest_input)?,
        caches: compiler.caches,
        attention: AttentionWorkspace::new(limits, compiler.largest_group, device.weight_budget.is_some())?,
        moe: MoeWorkspace::new(&compiler.needs)?,
        replay_log: StateReplayLog::new(&compiler.noted, limits)?,
        streamer: Streamer::new(compiler.room, compiler.schedule, device.has_ring)?,
        expert_caches,
    };
    Ok(CpuSegment { steps, profile: compiler.profile, input, output, head, limits: *limits, context })
}

fn footprint(device: CpuDevice, plan: &Plan, limits: &Limits) -> Result<Footprint> {
    let stages = 0..plan.stages.len();
    let mut compiler = Compiler::new(device, plan, &stages, limits)?;
    compiler.lower_stages(stages);
    let floats =
        compiler.sizes.iter().sum::<usize>() + device.threads * compiler.scratch_len() + attention::LOW_MEMORY_STATES;
    let inputs =
        InputBuffers::bytes(device.kernels, compiler.largest_input, compiler.placed.values().map(|it| it.dtype));
    Ok(Footprint {
        weights: compiler.placed.values().map(|matrix| matrix.at(0).end()).sum(),
        buffers: 4 * floats + inputs + compiler.needs.bytes() + StateReplayLog::bytes(&compiler.noted, limits),
        ring: RING_BUFFERS * compiler.schedule.buffer_len(),
        pages: compiler.caches.each_ref().map(PagedCache::page_bytes),
    })
}

type Steps = Vec<(Step, usize)>;

struct Compiler<'a> {
    plan: &'a Plan,
    limits: &'a Limits,
    threads: usize,
    residency: Residency,
    steps: Steps,
    profile: Vec<OpTime>,
    slots: HashMap<Value, ValueBuffer>,
    /// The length of each buffer, and those that hold no live value.
    sizes: Vec<usize>,
    spare: Vec<usize>,
    angles: Vec<(Arc<RopeConfig>, ValueBuffer)>,
    /// Those that go into the arena, and all.
    matrices: Vec<(&'a Weight, PackedMatrix)>,
    placed: HashMap<Identity, PackedMatrix>,
    arena_len: usize,
    caches: [PagedCache; 3],
    placements: HashMap<usize, KvPlacement>,
    scratch: usize,
    largest_input: usize,
    largest_group: usize,
    needs: MoeSizes,
    noted: ReplayWidths,
    room: ScratchSize,
    schedule: ReadSchedule,
    expert_caches: usize,
}

impl<'a> Compiler<'a> {
    fn new(device: CpuDevice, plan: &'a Plan, stages: &Range<usize>, limits: &'a Limits) -> Result<Self> {
        ensure!(cfg!(target_endian = "little"), Runtime, "big-endian CPUs are not supported");
        plan.check_segment(stages, limits)?;
        ensure!(
            limits.is_recurrent || plan.stored_bytes(CacheKind::Slots) == 0,
            Runtime,
            "the limits allow for no slots"
        );
        let ops = || plan.ops(stages.clone()).chain(plan.draft_ops(stages)).map(|(_, op)| op);
        let mut compiler = Self {
            plan,
            limits,
            threads: device.threads,
            residency: Residency::choose(ops(), device.weight_budget.unwrap_or(usize::MAX)),
            steps: Vec::new(),
            profile: Vec::new(),
            slots: HashMap::new(),
            sizes: Vec::new(),
            spare: Vec::new(),
            angles: Vec::new(),
            matrices: Vec::new(),
            placed: HashMap::new(),
            arena_len: 0,
            caches: Default::default(),
            placements: HashMap::new(),
            scratch: 0,
            largest_input: 0,
            largest_group: 0,
            needs: MoeSizes::default(),
            noted: ReplayWidths::default(),
            room: ScratchSize::default(),
            schedule: ReadSchedule::default(),
            expert_caches: 0,
        };
        ops().flat_map(Op::linear_weights).for_each(|map| compiler.place(&map.weight));
        Ok(compiler)
    }

    /// Returns the input, the steps, the output, and any head that drafts.
    fn lower_stages(
        &mut self,
        stages: Range<usize>,
    ) -> (Option<ValueBuffer>, Steps, ValueBuffer, Option<CompiledDraftHead>) {
        let (plan, result) = (self.plan, self.plan.stages[stages.end - 1].output);
        let head = plan.draft_head_of(&stages);
        let input = plan.input_of(stages.start).map(|value| self.define(value));
        let steps = self.lower_ops(plan.ops(stages).collect(), &[result, head.map_or(result, |head| head.hidden)]);
        let output = self.slot(result);
        let head = head.map(|head| {
            self.free(result);
            let outputs = [head.stage.output, head.next_hidden];
            let steps = self.lower_ops(head.stage.ops.iter().collect(), &outputs);
            CompiledDraftHead { steps, hidden: self.slot(head.hidden), outputs: outputs.map(|value| self.slot(value)) }
        });
        (input, steps, output, head)
    }

    /// Each value but the `results` gives up its buffer after its last use.
    fn lower_ops(&mut self, ops: Vec<&'a (&'static str, Op)>, results: &[Value]) -> Steps {
        for (spent, (name, op)) in Op::spent_values(&ops, results).into_iter().zip(ops) {
            self.lower(name, op);
            spent.into_iter().for_each(|value| self.free(value));
        }
        self.spare.extend(self.angles.drain(..).map(|(_, slot)| slot.buffer));
        std::mem::take(&mut self.steps)
    }

    fn scratch_len(&self) -> usize {
        self.scratch.max(MATMUL_SCRATCH + self.room.floats())
    }

    fn packed(&self, weight: &Weight) -> Option<PackedMatrix> {
        self.placed.get(&weight.identity()).copied().filter(|_| !self.residency.is_streamed(weight))
    }

    fn place(&mut self, weight: &'a Weight) {
        self.placed.entry(weight.identity()).or_insert_with(|| {
            if self.residency.is_streamed(weight) {
                self.room.include(weight);
                return PackedMatrix::new(weight, 0);
            }
            let matrix = PackedMatrix::new(weight, self.arena_len);
            self.arena_len = matrix.end();
            self.matrices.push((weight, matrix));
            matrix
        });
    }

    fn map(&self, LinearWeights { weight, bias }: &LinearWeights) -> PackedLinear {
        let file = self.residency.is_streamed(weight).then(|| weight.clone());
        PackedLinear { matrix: self.placed[&weight.identity()], bias: bias.clone(), file }
    }

    fn output(
        &mut self,
        map: &LinearWeights,
        gate: Option<(&LinearWeights, Activation)>,
        residual: Option<Value>,
        value: Value,
    ) -> LinearOutput {
        let (map, gate) = (self.map(map), gate.map(|(gate, activation)| (self.map(gate), activation)));
        let chunk = self.schedule.add(&map, gate.as_ref().map(|(gate, _)| gate), self.threads);
        LinearOutput {
            linear: map,
            gate,
            residual: residual.map(|value| self.slot(value)),
            slot: self.define(value),
            chunk,
        }
    }

    fn placement(&mut self, cache: usize) -> KvPlacement {
        let shape = self.plan.caches[cache];
        let placement =
            *self.placements.entry(cache).or_insert_with(|| self.caches[shape.kind() as usize].place(shape));
        self.scratch = self.scratch.max(attention::scratch_len(&placement));
        placement
    }

    /// Takes the spare buffer of the same size that was used last, which is the likeliest to be in the cache.
    fn allocate(&mut self, shape: ValueShape) -> ValueBuffer {
        let size = self.limits.capacity(shape.rows) * shape.width;
        let buffer = match self.spare.iter().rposition(|&buffer| self.sizes[buffer] == size) {
            Some(index) => self.spare.remove(index),
            None => {
                self.sizes.push(size);
                self.sizes.len() - 1
            }
        };
        ValueBuffer { buffer, shape }
    }

    fn define(&mut self, value: Value) -> ValueBuffer {
        let slot = self.allocate(self.plan.shape(value));
        self.slots.insert(value, slot);
        slot
    }

    fn slot(&self, value: Value) -> ValueBuffer {
        self.slots[&value]
    }

    fn free(&mut self, value: Value) {
        self.spare.extend(self.slots.remove(&value).map(|slot| slot.buffer));
    }

    fn push(&mut self, name: &'static str, step: Step) {
        let entry = self.profile.iter().position(|entry| entry.name == name).unwrap_or(self.profile.len());
        if entry == self.profile.len() {
            self.profile.push(OpTime::new(name));
        }
        self.steps.push((step, entry));
    }

    fn lower(&mut self, name: &'static str, op: &'a Op) {
        let (simple, output) = match op {
            Op::Embed { table, output } => {
                self.scratch = self
                    .scratch
                    .max((PackedMatrix::new(table, 0).scratch_per_row() + table.row_slice_len(0..1)).div_ceil(4));
                (
                    RowwiseOp::Embed(
                        self.packed(table).map_or_else(|| EmbeddingTable::File(table.clone()), EmbeddingTable::Packed),
                    ),
                    output,
                )
            }
            Op::Norm { input, scale, epsilon, residual, output } => {
                let (input, residual) = (self.slot(*input), residual.map(|value| self.slot(value)));
                (RowwiseOp::Norm { input, scale: scale.clone(), epsilon: *epsilon, residual }, output)
            }
            Op::LayerNorm { input, scale, shift, epsilon, output } => {
                let (scale, shift) = (scale.clone(), shift.clone());
                (RowwiseOp::LayerNorm { input: self.slot(*input), scale, shift, epsilon: *epsilon }, output)
            }
            Op::AddPositions { input, table, output } => {
                (RowwiseOp::AddPositions { input: self.slot(*input), table: table.clone() }, output)
            }
            Op::InputEmbeds { output } => (RowwiseOp::InputEmbeds, output),
            Op::Im2Col { input, conv_shape, output } => (RowwiseOp::Im2Col(self.slot(*input), *conv_shape), output),
            Op::Gelu { input, output } => (RowwiseOp::Gelu(self.slot(*input)), output),
            Op::Scale { input, factor, output } => (RowwiseOp::Scale(self.slot(*input), *factor), output),
            Op::SoftCap { input, cap, output } => (RowwiseOp::SoftCap(self.slot(*input), *cap), output),
            &Op::Gate { input, gate, activation, ref output } => {
                (RowwiseOp::Gate { input: self.slot(input), gate: self.slot(gate), activation }, output)
            }
            &Op::Rope { input, head_size, ref rope_config, ref output } => {
                (RowwiseOp::Rope { input: self.slot(input), head_size, angles: self.angles(name, rope_config) }, output)
            }
            Op::SelectColumns { input, start, output } => (RowwiseOp::SelectColumns(self.slot(*input), *start), output),
            Op::Join { inputs, output } => (RowwiseOp::Join(inputs.map(|value| self.slot(value))), output),
            Op::SelectRows { input, output } => (RowwiseOp::SelectRows(self.slot(*input)), output),
            Op::Linear { input, projections } => {
                for projections in projections.chunks(MAX_TARGETS) {
                    let outputs =
                        projections.iter().map(|it| self.output(&it.map, None, it.residual, it.output)).collect();
                    self.push_linear(name, *input, projections[0].map.weight.columns(), outputs);
                }
                return;
            }
            Op::GatedLinear { input, gate, up, activation, output } => {
                let output = self.output(up, Some((gate, *activation)), None, *output);
                return self.push_linear(name, *input, up.weight.columns(), vec![output]);
            }
            Op::Experts { input, scores, moe, residual, output } => {
                let (input, scores, residual) = (self.slot(*input), self.slot(*scores), residual.map(|r| self.slot(r)));
                let (moe, output) = (self.moe(moe, input.shape), self.define(*output));
                return self.push(name, Step::Experts { input, scores, moe, residual, output });
            }
            &Op::Attention { query, stored, cache, scale, attention_mask, output } => {
                stored.into_iter().for_each(|stored| self.push_store("store keys and values", stored, cache));
                let (placement, query, output) = (self.placement(cache), self.slot(query), self.define(output));
                let keys = placement.shape.heads * placement.shape.head_size;
                self.largest_group = self.largest_group.max(query.shape.width / keys);
                return self.push(name, Step::Attention { query, placement, scale, attention_mask, output });
            }
            &Op::KvWrite { stored, cache } => return self.push_store(name, stored, cache),
            &Op::TokenShift { input, output } => {
                return self.push_recurrent(name, RecurrentOp::TokenShift, &[input], output);
            }
            Op::CausalConv1d { input, taps, output } => {
                return self.push_recurrent(name, RecurrentOp::CausalConv1d(taps.clone()), &[*input], *output);
            }
            Op::DeltaRule { inputs, delta_net, output } => {
                return self.push_recurrent(name, RecurrentOp::Delta(delta_net.clone()), inputs, *output);
            }
        };
        let output = self.define(*output);
        self.push(name, Step::RowwiseOp(simple, output));
    }

    fn push_store(&mut self, name: &'static str, stored: [Value; 2], cache: usize) {
        let (stored, placement) = (stored.map(|value| self.slot(value)), self.placement(cache));
        self.push(name, Step::KvWrite { stored, placement });
    }

    fn push_recurrent(&mut self, name: &'static str, rule: RecurrentOp, inputs: &[Value], output: Value) {
        let note = |&value: &Value| {
            let (slot, column) = (self.slot(value), self.noted.inputs);
            self.noted.inputs += slot.shape.width;
            (slot, column)
        };
        let (inputs, output) = (inputs.iter().map(note).collect(), self.define(output));
        let place = self.caches[CacheKind::Slots as usize].place_floats(rule.state_len(output.shape.width));
        self.noted.output = self.noted.output.max(output.shape.width);
        self.scratch = self.scratch.max(rule.scratch_len());
        self.push(name, Step::Recurrent { rule, inputs, place, output });
    }

    fn push_linear(&mut self, name: &'static str, input: Value, columns: usize, outputs: Vec<LinearOutput>) {
        let input = self.slot(input);
        let len = self.limits.capacity(input.shape.rows) * (input.shape.width / columns) * columns.next_multiple_of(32);
        self.largest_input = self.largest_input.max(len);
        self.push(name, Step::Linear { input, columns, outputs });
    }

    fn moe(&mut self, moe: &'a Moe, input: ValueShape) -> PackedMoe {
        let &Moe { ref experts, top_k, norm_topk_prob, ref scales, activation } = moe;
        let (choices, hidden) = (self.limits.capacity(input.rows) * top_k, experts[0].up.weight.rows());
        let MoeSizes { choices: most, experts: count, width, hidden: widest } = &mut self.needs;
        (*most, *count) = (choices.max(*most), experts.len().max(*count));
        (*width, *widest) = (input.width.max(*width), hidden.max(*widest));
        self.largest_input = self.largest_input.max(choices * input.width.max(hidden).next_multiple_of(32));
        let experts: Vec<_> = experts.iter().map(|e| [&e.gate, &e.up, &e.down].map(|map| self.map(map))).collect();
        let dtypes = [0..2, 2..3].map(|maps| {
            let all = experts.iter().flat_map(|expert| &expert[maps.clone()]).map(|map| map.matrix.dtype);
            Vec::from_iter(BTreeSet::from_iter(all))
        });
        let expert_cache = experts.iter().flatten().any(|map| map.file.is_some()).then_some(self.expert_caches);
        self.expert_caches += usize::from(expert_cache.is_some());
        PackedMoe { experts, dtypes, expert_cache, top_k, norm_topk_prob, scales: scales[..].into(), activation }
    }

    /// The angles of a rotation, which are worked out once in a step, before their first use.
    fn angles(&mut self, name: &'static str, rope_config: &Arc<RopeConfig>) -> ValueBuffer {
        if let Some((_, slot)) = self.angles.iter().find(|(known, _)| Arc::ptr_eq(known, rope_config)) {
            return *slot;
        }
        let slot = self.allocate(ValueShape { rows: Rows::All, width: 2 * rope_config.frequencies.len() });
        self.angles.push((rope_config.clone(), slot));
        self.push(name, Step::RowwiseOp(RowwiseOp::Angles(rope_config.clone()), slot));
        slot
    }
}
