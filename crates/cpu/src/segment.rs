//! [`CpuSegment`]: runs the compiled steps of a forward pass on a batch.
//!
//! Once the batch's KV pages exist, a forward pass allocates nothing.

use std::{array, ops::Range, slice, sync::Arc, time::Instant};

use tokenmill_core::{
    Activation, AttentionMask, Batch, CacheKind, Limits, OpTime, Progress, Result, Segment, StateEdit, cannot_draft,
    ensure,
};

use crate::{
    kernels::SharedSlice,
    ops::{
        attention::AttentionStep,
        context::{CpuContext, ValueBuffer},
        head_linear::PackedHeads,
        kv_write::KvWriteStep,
        matmul::{MAX_TARGETS, MatMul, MatMulTarget},
        moe::{MoeStep, PackedMoe},
        recurrent::{RecurrentOp, RecurrentStep},
        rowwise::RowwiseOp,
        sparse::{Indexer, Selection},
        varlen_attention::PackedVarlen,
    },
    runtime::{buffer::Buffer, kv_cache::KvPlacement, lending::lend, replay_log::Replay},
    weights::pack::PackedLinear,
};

/// One output of a [`Step::Linear`].
pub(crate) struct LinearOutput {
    pub linear: PackedLinear,
    pub gate: Option<(PackedLinear, Activation)>,
    pub has_gelu: bool,
    pub residual: Option<ValueBuffer>,
    pub buffer: ValueBuffer,
    /// Its first chunk in the read schedule, if its weights are streamed.
    pub first_chunk: Option<usize>,
}

/// An input of a [`Step::Recurrent`].
pub(crate) struct RecurrentInput {
    pub buffer: ValueBuffer,
    /// Where the replay log keeps it.
    pub log_column: usize,
}

/// An op of the plan, with buffers for its values and its weights packed.
pub(crate) enum Step {
    Rowwise {
        op: RowwiseOp,
        output: ValueBuffer,
    },
    Linear {
        input: ValueBuffer,
        columns: usize,
        outputs: Vec<LinearOutput>,
    },
    HeadLinear {
        input: ValueBuffer,
        /// The buffer in which the input is ordered head by head.
        sorted: ValueBuffer,
        heads: PackedHeads,
        output: ValueBuffer,
    },
    Moe {
        input: ValueBuffer,
        scores: ValueBuffer,
        moe: PackedMoe,
        residual: Option<ValueBuffer>,
        output: ValueBuffer,
    },
    Attention {
        query: ValueBuffer,
        placement: KvPlacement,
        scale: f32,
        attention_mask: AttentionMask,
        softcap: Option<f32>,
        sinks: Option<Arc<[f32]>>,
        /// The indices of the selected blocks, and the length of a block.
        selected_blocks: Option<(ValueBuffer, usize)>,
        output: ValueBuffer,
    },
    VarlenAttention {
        /// The queries, keys and values.
        inputs: [ValueBuffer; 3],
        attention: PackedVarlen,
        output: ValueBuffer,
    },
    Indexer {
        query: ValueBuffer,
        key: ValueBuffer,
        indexer: Indexer,
        output: ValueBuffer,
    },
    KvWrite {
        keys: ValueBuffer,
        values: ValueBuffer,
        placement: KvPlacement,
    },
    Recurrent {
        op: RecurrentOp,
        inputs: Vec<RecurrentInput>,
        /// Where its state lies in every slot.
        state: Range<usize>,
        output: ValueBuffer,
    },
}

pub(crate) struct ProfiledStep {
    pub step: Step,
    /// The index in [`CpuSegment::profile`] to which its time is added.
    pub profile_entry: usize,
}

/// The steps of a [`DraftHead`](tokenmill_core::DraftHead), which proposes tokens for speculative decoding.
pub(crate) struct CompiledDraftHead {
    pub steps: Vec<ProfiledStep>,
    /// The main model's hidden states.
    pub hidden: ValueBuffer,
    pub logits: ValueBuffer,
    pub next_hidden: ValueBuffer,
}

/// The steps of some stages, with the buffers through which data enters and leaves them.
pub(crate) struct Program {
    /// Absent if the stages start from tokens.
    pub input: Option<ValueBuffer>,
    pub steps: Vec<ProfiledStep>,
    pub output: ValueBuffer,
    pub draft_head: Option<CompiledDraftHead>,
}

/// Some stages of a plan, compiled for the CPU.
pub(crate) struct CpuSegment {
    pub program: Program,
    pub profile: Vec<OpTime>,
    pub limits: Limits,
    pub verifies_trees: bool,
    pub context: CpuContext,
}

impl Segment for CpuSegment {
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]> {
        batch.check_trees(self.verifies_trees)?;
        self.context.prepare(batch, &self.limits)?;
        if let Some(target) = self.program.input {
            ensure!(input.len() == target.len(batch), Runtime, "a segment's input does not match its batch");
            self.context.buffers[target.buffer][..input.len()].copy_from_slice(input);
        }
        self.context.replay_log.begin(batch);
        self.context.run_steps(&self.program.steps, batch, &mut self.profile)?;
        Ok(self.program.output.read(&self.context.buffers, batch))
    }

    fn run_until(&mut self, batch: &Batch, from: usize, deadline: Instant) -> Result<Progress<'_>> {
        ensure!(self.program.input.is_none(), Runtime, "only the first stages of a plan can be paused");
        if from == 0 {
            batch.check_trees(self.verifies_trees)?;
            self.context.prepare(batch, &self.limits)?;
            self.context.replay_log.begin(batch);
        }
        for (index, step) in self.program.steps.iter().enumerate().skip(from) {
            if index > from && Instant::now() >= deadline {
                return Ok(Progress::Paused(index));
            }
            self.context.run_steps(slice::from_ref(step), batch, &mut self.profile)?;
        }
        Ok(Progress::Done(self.program.output.read(&self.context.buffers, batch)))
    }

    fn verifies_trees(&self) -> bool {
        self.verifies_trees
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        let ValueBuffer { buffer, shape } = self.program.draft_head.as_ref()?.hidden;
        self.context.buffers[buffer].chunks(shape.width).nth(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        let head = self.program.draft_head.as_ref().ok_or_else(cannot_draft)?;
        batch.check_draft()?;
        self.context.prepare(batch, &self.limits)?;
        self.context.run_steps(&head.steps, batch, &mut self.profile)?;
        Ok([head.logits, head.next_hidden].map(|value| value.read(&self.context.buffers, batch)))
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        match edit {
            StateEdit::Copy { kind, from, to } => {
                self.context.caches[kind as usize].copy(from, to, self.limits.count(kind))
            }
            StateEdit::Accept { slot, rows } => self.context.replay(&self.program.steps, slot, rows),
            StateEdit::Move { kind, from, to } => self.context.caches[kind as usize].move_token(from, to),
        }
    }

    fn save(&self, kind: CacheKind, id: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.context.caches[kind as usize].save(id, bytes)
    }

    fn load<'a>(&mut self, kind: CacheKind, id: u32, bytes: &'a [u8]) -> Result<&'a [u8]> {
        self.context.caches[kind as usize].load(id, bytes, self.limits.count(kind))
    }

    fn profile(&self) -> Vec<OpTime> {
        self.profile.clone()
    }
}

impl CpuContext {
    /// Checks a batch against the limits, and allocates any pages that it is the first to use.
    fn prepare(&mut self, batch: &Batch, limits: &Limits) -> Result<()> {
        batch.check(limits)?;
        for (kind, cache) in CacheKind::ALL.into_iter().zip(&mut self.caches) {
            if let Some(last) = batch.highest(kind) {
                cache.reserve(last)?;
            }
        }
        Ok(())
    }

    fn run_steps(&mut self, steps: &[ProfiledStep], batch: &Batch, profile: &mut [OpTime]) -> Result<()> {
        let mut started = Instant::now();
        for ProfiledStep { step, profile_entry } in steps {
            self.run_step(step, batch);
            self.streamer.first_error.take()?;
            let entry = &mut profile[*profile_entry];
            self.pool.report_regions(&mut entry.regions);
            let finished = Instant::now();
            entry.calls += 1;
            entry.time += finished - started;
            started = finished;
        }
        Ok(())
    }

    /// Commits accepted speculative rows to a slot's state, by running the recurrent ops on their logged inputs.
    fn replay(&mut self, steps: &[ProfiledStep], slot: u32, rows: usize) -> Result<()> {
        let Replay { batch, logged, discard } = self.replay_log.replay(slot, rows)?;
        for ProfiledStep { step, .. } in steps {
            let Step::Recurrent { op, inputs, state, output } = step else { continue };
            let inputs = array::from_fn(|index| match inputs.get(index) {
                Some(input) => logged.input(input.log_column, input.buffer.shape.width),
                None => &[],
            });
            let slots = &mut self.caches[CacheKind::Slots as usize];
            let step = RecurrentStep { kernels: self.kernels, batch, slots, state: state.clone() };
            step.run(&mut self.pool, op, inputs, &mut discard[..output.len(batch)]);
        }
        Ok(())
    }

    fn run_step(&mut self, step: &Step, batch: &Batch) {
        match step {
            Step::Rowwise { op, output } => self.write(output, batch, |context, results| {
                context.run_rowwise(op, batch, results, output.shape.width);
            }),
            Step::Linear { input, columns, outputs } => self.run_linear(input, *columns, outputs, batch),
            Step::HeadLinear { input, sorted, heads, output } => self.write(output, batch, |context, results| {
                context.write(sorted, batch, |context, sorted| {
                    context.run_head_linear(heads, input.buffer, sorted, results);
                });
            }),
            Step::Moe { input, scores, moe, residual, output } => self.write(output, batch, |context, results| {
                let read = |value: &ValueBuffer| value.read(&context.buffers, batch);
                let step = MoeStep {
                    kernels: context.kernels,
                    arena: &context.arena,
                    streamer: &context.streamer,
                    expert_cache: moe.expert_cache.map(|index| &mut context.expert_caches[index]),
                    moe,
                    input: read(input),
                    scores: read(scores),
                    residual: residual.as_ref().map(read),
                };
                step.run(&mut context.pool, &mut context.inputs, &mut context.moe, results);
            }),
            Step::Attention { query, placement, scale, attention_mask, softcap, sinks, selected_blocks, output } => {
                self.write(output, batch, |context, results| {
                    let selection = selected_blocks.map(|(indices, block_len)| Selection {
                        indices: indices.read(&context.buffers, batch),
                        count: indices.shape.width,
                        block_len,
                    });
                    let step = AttentionStep {
                        kernels: context.kernels,
                        batch,
                        cache: &context.caches[placement.shape.kind() as usize],
                        placement,
                        query: query.read(&context.buffers, batch),
                        query_shape: query.shape,
                        scale: *scale,
                        attention_mask: *attention_mask,
                        softcap: *softcap,
                        sinks: sinks.as_deref(),
                        selection,
                    };
                    step.run(&mut context.pool, &mut context.attention, results);
                })
            }
            Step::VarlenAttention { inputs, attention, output } => self.write(output, batch, |context, results| {
                let inputs = inputs.map(|input| input.read(&context.buffers, batch));
                attention.run(context.kernels, &mut context.pool, batch, inputs, results);
            }),
            Step::Indexer { query, key, indexer, output } => self.write(output, batch, |context, results| {
                let cache = &mut context.caches[CacheKind::Pages as usize];
                indexer.store_keys(batch, cache, key.read(&context.buffers, batch));
                let queries = query.read(&context.buffers, batch);
                indexer.select(context.kernels, &mut context.pool, batch, cache, queries, results);
            }),
            Step::KvWrite { keys, values, placement } => {
                let cache = &mut self.caches[placement.shape.kind() as usize];
                let step = KvWriteStep { kernels: self.kernels, batch, cache, placement };
                step.run(&mut self.pool, keys.read(&self.buffers, batch), values.read(&self.buffers, batch));
            }
            Step::Recurrent { op, inputs, state, output } => self.write(output, batch, |context, results| {
                let read = |input: &RecurrentInput| input.buffer.read(&context.buffers, batch);
                for input in inputs {
                    context.replay_log.record(batch, input.log_column, input.buffer.shape.width, read(input));
                }
                let inputs = array::from_fn(|index| inputs.get(index).map_or(&[][..], read));
                let slots = &mut context.caches[CacheKind::Slots as usize];
                let step = RecurrentStep { kernels: context.kernels, batch, slots, state: state.clone() };
                step.run(&mut context.pool, op, inputs, results);
            }),
        }
    }

    /// Calls `fill` with the buffer of `output`, unless that has no rows in this batch.
    fn write(&mut self, output: &ValueBuffer, batch: &Batch, fill: impl FnOnce(&mut Self, &mut [f32])) {
        let len = output.len(batch);
        if len > 0 {
            lend(self, [Some(output.buffer)], |context, [buffer]| fill(context, &mut buffer[..len]));
        }
    }

    fn run_linear(&mut self, input: &ValueBuffer, columns: usize, outputs: &[LinearOutput], batch: &Batch) {
        if input.len(batch) == 0 {
            return;
        }
        let indices = array::from_fn(|index| outputs.get(index).map(|output| output.buffer.buffer));
        lend(self, indices, |context, buffers| context.multiply(input, columns, outputs, batch, buffers));
    }

    /// Multiplies one input by the weights of each output. `buffers` are those of the outputs.
    fn multiply(
        &mut self,
        input: &ValueBuffer,
        columns: usize,
        outputs: &[LinearOutput],
        batch: &Batch,
        buffers: &mut [Buffer<f32>; MAX_TARGETS],
    ) {
        let linears =
            outputs.iter().flat_map(|output| output.gate.iter().map(|(gate, _)| gate).chain([&output.linear]));
        let formats = linears.clone().map(|linear| linear.matrix.input_format(self.kernels));
        let floats = input.read(&self.buffers, batch);
        let loras = linears.flat_map(|linear| &linear.loras);
        let lora = self.lora.shrink(self.kernels, &mut self.pool, batch, loras, floats, input.shape);
        let input = self.inputs.prepare(self.kernels, &mut self.pool, floats, columns, formats);
        let matmul = MatMul { kernels: self.kernels, arena: &self.arena, input, lora };

        // Streamed targets run one by one, in the order of the read schedule. Resident ones share a parallel region.
        let mut resident = [const { None }; MAX_TARGETS];
        for (index, (output, buffer)) in outputs.iter().zip(buffers).enumerate() {
            let target = MatMulTarget {
                linear: &output.linear,
                gate: output.gate.as_ref().map(|(gate, activation)| (gate, *activation)),
                has_gelu: output.has_gelu,
                residual: output.residual.map(|residual| &self.buffers[residual.buffer][..]),
                output: SharedSlice::new(buffer),
                output_stride: output.linear.matrix.rows,
            };
            match output.first_chunk {
                Some(chunk) => matmul.run_streamed(&mut self.pool, &mut self.streamer, &target, chunk),
                None => resident[index] = Some(target),
            }
        }
        matmul.run(&mut self.pool, &resident);
    }
}
