//! Runs compiled steps on a batch. Once its pages exist, a step allocates nothing.

use std::{array, mem, ops::Range, time::Instant};

use tokenmill_core::{
    Activation, AttentionMask, Batch, CacheKind, Limits, OpTime, Result, Segment, StateEdit, cannot_draft, ensure,
};

use crate::{
    kernels::SharedSlice,
    ops::{
        attention::{AttentionStep, KvWriteStep},
        context::{CpuContext, ValueBuffer},
        matmul::{MAX_TARGETS, MatMul, MatMulTarget},
        moe::{MoeStep, PackedMoe},
        recurrent::{RecurrentOp, RecurrentStep},
        rowwise::RowwiseOp,
    },
    runtime::{buffer::Buffer, kv_cache::KvPlacement, lending::lend},
    weights::pack::PackedLinear,
};

pub(crate) struct LinearOutput {
    pub linear: PackedLinear,
    pub gate: Option<(PackedLinear, Activation)>,
    pub residual: Option<ValueBuffer>,
    pub slot: ValueBuffer,
    /// Its first chunk in the streamer's route, if it has any.
    pub chunk: Option<usize>,
}

/// The `place` of a recurrent op is where its state lies in every slot, and each of its inputs has a column in the journal.
pub(crate) enum Step {
    RowwiseOp(RowwiseOp, ValueBuffer),
    Linear {
        input: ValueBuffer,
        columns: usize,
        outputs: Vec<LinearOutput>,
    },
    Experts {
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
        output: ValueBuffer,
    },
    KvWrite {
        stored: [ValueBuffer; 2],
        placement: KvPlacement,
    },
    Recurrent {
        rule: RecurrentOp,
        inputs: Vec<(ValueBuffer, usize)>,
        place: Range<usize>,
        output: ValueBuffer,
    },
}

/// A [head that drafts](tokenmill_core::DraftHead).
pub(crate) struct CompiledDraftHead {
    pub steps: Vec<(Step, usize)>,
    pub hidden: ValueBuffer,
    /// The logits and the next hidden state.
    pub outputs: [ValueBuffer; 2],
}

pub(crate) struct CpuSegment {
    /// Each step, with its index in `profile`.
    pub steps: Vec<(Step, usize)>,
    pub profile: Vec<OpTime>,
    pub input: Option<ValueBuffer>,
    pub output: ValueBuffer,
    pub head: Option<CompiledDraftHead>,
    pub limits: Limits,
    pub context: CpuContext,
}

impl Segment for CpuSegment {
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]> {
        self.context.admit(batch, &self.limits)?;
        if let Some(slot) = self.input {
            ensure!(input.len() == slot.len(batch), Runtime, "a segment's input does not match its batch");
            self.context.buffers[slot.buffer][..input.len()].copy_from_slice(input);
        }
        self.context.replay_log.begin(batch);
        self.context.run_all(&self.steps, batch, &mut self.profile)?;
        Ok(self.output.read(&self.context.buffers, batch))
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        let ValueBuffer { buffer, shape } = self.head.as_ref()?.hidden;
        self.context.buffers[buffer].chunks(shape.width).nth(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        let head = self.head.as_ref().ok_or_else(cannot_draft)?;
        batch.check_draft()?;
        self.context.admit(batch, &self.limits)?;
        self.context.run_all(&head.steps, batch, &mut self.profile)?;
        Ok(head.outputs.map(|slot| slot.read(&self.context.buffers, batch)))
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        match edit {
            StateEdit::Copy { kind: store, from, to } => {
                self.context.caches[store as usize].copy(from, to, self.limits.count(store))
            }
            StateEdit::Keep { slot, rows } => self.context.replay(&self.steps, slot, rows),
        }
    }

    fn save(&self, store: CacheKind, id: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.context.caches[store as usize].save(id, bytes)
    }

    fn load<'a>(&mut self, store: CacheKind, id: u32, bytes: &'a [u8]) -> Result<&'a [u8]> {
        self.context.caches[store as usize].load(id, bytes, self.limits.count(store))
    }

    fn profile(&self) -> Vec<OpTime> {
        self.profile.clone()
    }
}

impl CpuContext {
    /// Checks a batch, and makes sure that its pages exist.
    fn admit(&mut self, batch: &Batch, limits: &Limits) -> Result<()> {
        batch.check(limits)?;
        CacheKind::ALL
            .into_iter()
            .zip(&mut self.caches)
            .try_for_each(|(store, pages)| batch.highest(store).map_or(Ok(()), |last| pages.reserve(last)))
    }

    fn run_all(&mut self, steps: &[(Step, usize)], batch: &Batch, profile: &mut [OpTime]) -> Result<()> {
        let mut clock = Instant::now();
        for (step, entry) in steps {
            self.run(step, batch);
            self.streamer.first_error.take()?;
            let (entry, started) = (&mut profile[*entry], mem::replace(&mut clock, Instant::now()));
            entry.calls += 1;
            entry.time += clock - started;
        }
        Ok(())
    }

    /// Runs the recurrent ops again, on rows that were tentative.
    fn replay(&mut self, steps: &[(Step, usize)], slot: u32, rows: usize) -> Result<()> {
        let (batch, noted, discard) = self.replay_log.replay(slot, rows)?;
        for (step, _) in steps {
            if let Step::Recurrent { rule, inputs, place, output } = step {
                let input =
                    |index: usize| inputs.get(index).map_or(&[][..], |&(slot, at)| noted.input(at, slot.shape.width));
                let slots = &mut self.caches[CacheKind::Slots as usize];
                let op = RecurrentStep { kernels: self.kernels, batch, slots, place: place.clone() };
                op.run(&mut self.pool, rule, array::from_fn(input), &mut discard[..output.len(batch)]);
            }
        }
        Ok(())
    }

    fn run(&mut self, step: &Step, batch: &Batch) {
        match step {
            Step::RowwiseOp(op, output) => self.write(output, batch, |context, values| {
                context.run_rowwise(op, batch, values, output.shape.width);
            }),
            Step::Linear { input, columns, outputs } => self.run_linear(input, *columns, outputs, batch),
            Step::Experts { input, scores, moe, residual, output } => self.write(output, batch, |context, values| {
                let read = |slot: &ValueBuffer| slot.read(&context.buffers, batch);
                let (kernels, arena, residual) = (context.kernels, &context.arena, residual.as_ref().map(read));
                let (streamer, expert_cache) =
                    (&context.streamer, moe.expert_cache.map(|expert_cache| &mut context.expert_caches[expert_cache]));
                let mixing = MoeStep {
                    kernels,
                    arena,
                    streamer,
                    expert_cache,
                    moe,
                    input: read(input),
                    scores: read(scores),
                    residual,
                };
                mixing.run(&mut context.pool, &mut context.inputs, &mut context.moe, values);
            }),
            &Step::Attention { query, ref placement, scale, attention_mask, ref output } => {
                self.write(output, batch, |context, values| {
                    let (kernels, pages) = (context.kernels, &context.caches[placement.shape.kind() as usize]);
                    let query = query.read(&context.buffers, batch);
                    let attention = AttentionStep { kernels, batch, pages, placement, query, scale, attention_mask };
                    attention.run(&mut context.pool, &mut context.attention, values);
                })
            }
            Step::KvWrite { stored, placement } => {
                let pages = &mut self.caches[placement.shape.kind() as usize];
                let storing = KvWriteStep { kernels: self.kernels, batch, pages, placement };
                storing.run(&mut self.pool, stored.map(|slot| slot.read(&self.buffers, batch)));
            }
            Step::Recurrent { rule, inputs, place, output } => self.write(output, batch, |context, values| {
                let read = |slot: &ValueBuffer| slot.read(&context.buffers, batch);
                inputs.iter().for_each(|(slot, at)| context.replay_log.note(batch, *at, slot.shape.width, read(slot)));
                let slots = &mut context.caches[CacheKind::Slots as usize];
                let op = RecurrentStep { kernels: context.kernels, batch, slots, place: place.clone() };
                let input = |index: usize| inputs.get(index).map_or(&[][..], |(slot, _)| read(slot));
                op.run(&mut context.pool, rule, array::from_fn(input), values);
            }),
        }
    }

    /// Lends out the buffer of a value, unless it has no rows.
    fn write(&mut self, slot: &ValueBuffer, batch: &Batch, fill: impl FnOnce(&mut Self, &mut [f32])) {
        if slot.len(batch) > 0 {
            lend(self, [Some(slot.buffer)], |context, [buffer]| fill(context, &mut buffer[..slot.len(batch)]));
        }
    }

    fn run_linear(&mut self, input: &ValueBuffer, columns: usize, outputs: &[LinearOutput], batch: &Batch) {
        if input.len(batch) == 0 {
            return;
        }
        let indices = array::from_fn(|index| outputs.get(index).map(|output| output.slot.buffer));
        lend(self, indices, |context, buffers| context.multiply(input, columns, outputs, batch, buffers));
    }

    /// `buffers` are those of the outputs.
    fn multiply(
        &mut self,
        input: &ValueBuffer,
        columns: usize,
        outputs: &[LinearOutput],
        batch: &Batch,
        buffers: &mut [Buffer<f32>; MAX_TARGETS],
    ) {
        let maps = outputs.iter().flat_map(|output| output.gate.iter().map(|(gate, _)| gate).chain([&output.linear]));
        let dtypes = maps.map(|map| map.matrix.dtype);
        let floats = input.read(&self.buffers, batch);
        let input = self.inputs.prepare(self.kernels, &mut self.pool, floats, columns, dtypes);
        let matmul = MatMul { kernels: self.kernels, arena: &self.arena, input };
        let mut pairs = outputs.iter().zip(buffers);
        let targets: [_; MAX_TARGETS] = array::from_fn(|_| {
            let (output, buffer) = pairs.next()?;
            let target = MatMulTarget {
                linear: &output.linear,
                gate: output.gate.as_ref().map(|(gate, activation)| (gate, *activation)),
                residual: output.residual.map(|slot| &self.buffers[slot.buffer][..]),
                output: SharedSlice::new(buffer),
            };
            let Some(chunk) = output.chunk else { return Some(target) };
            matmul.run_streamed(&mut self.pool, &mut self.streamer, &target, chunk);
            None
        });
        matmul.run(&mut self.pool, &targets);
    }
}
