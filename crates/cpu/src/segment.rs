//! Runs compiled steps on a batch. Once its pages exist, a step allocates nothing.

use std::{array, mem, ops::Range, time::Instant};

use tokenmill_core::{
    Activation, AttentionMask, Batch, CacheKind, Limits, OpTime, Result, Segment, StateEdit, ValueShape, cannot_draft,
    ensure,
};

use crate::{
    attention::{self, Attention, Storing},
    buffer::{Buffer, Shared},
    experts::{self, Mixing, PackedMoe},
    inputs::Inputs,
    journal::Journal,
    kernels::Kernels,
    lending::lend,
    linear::{MAX_TARGETS, Map, Products, Target},
    pages::{Pages, Placement},
    pool::Pool,
    recurrent::{Recurrent, Rule},
    rowwise::Simple,
    shelf::Shelf,
    streaming::Streamer,
};

/// A value and the buffer that holds it. An op's outputs never share a buffer with its inputs.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub buffer: usize,
    pub shape: ValueShape,
}

impl Slot {
    fn len(&self, batch: &Batch) -> usize {
        batch.count(self.shape.rows) * self.shape.width
    }

    fn read<'a>(&self, buffers: &'a [Buffer<f32>], batch: &Batch) -> &'a [f32] {
        &buffers[self.buffer][..self.len(batch)]
    }
}

pub(crate) struct Output {
    pub map: Map,
    pub gate: Option<(Map, Activation)>,
    pub residual: Option<Slot>,
    pub slot: Slot,
    /// Its first chunk in the streamer's route, if it has any.
    pub chunk: Option<usize>,
}

/// The `place` of a recurrent op is where its state lies in every slot, and each of its inputs has a column in the journal.
pub(crate) enum Step {
    Simple(Simple, Slot),
    Linear { input: Slot, columns: usize, outputs: Vec<Output> },
    Experts { input: Slot, scores: Slot, moe: PackedMoe, residual: Option<Slot>, output: Slot },
    Attention { query: Slot, placement: Placement, scale: f32, attention_mask: AttentionMask, output: Slot },
    KvWrite { stored: [Slot; 2], placement: Placement },
    Recurrent { rule: Rule, inputs: Vec<(Slot, usize)>, place: Range<usize>, output: Slot },
}

/// A [head that drafts](tokenmill_core::DraftHead).
pub(crate) struct Head {
    pub steps: Vec<(Step, usize)>,
    pub hidden: Slot,
    /// The logits and the next hidden state.
    pub outputs: [Slot; 2],
}

pub(crate) struct CpuSegment {
    /// Each step, with its index in `profile`.
    pub steps: Vec<(Step, usize)>,
    pub profile: Vec<OpTime>,
    pub input: Option<Slot>,
    pub output: Slot,
    pub head: Option<Head>,
    pub limits: Limits,
    pub machine: Machine,
}

/// What steps run on.
pub(crate) struct Machine {
    pub kernels: &'static dyn Kernels,
    pub pool: Pool,
    /// The packed weights.
    pub arena: Buffer<u8>,
    pub buffers: Vec<Buffer<f32>>,
    pub inputs: Inputs,
    /// By the number of their [`CacheKind`].
    pub stores: [Pages; 3],
    pub attention: attention::Workspace,
    pub experts: experts::Workspace,
    pub journal: Journal,
    pub streamer: Streamer,
    pub shelves: Vec<Shelf>,
}

impl Segment for CpuSegment {
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]> {
        self.machine.admit(batch, &self.limits)?;
        if let Some(slot) = self.input {
            ensure!(input.len() == slot.len(batch), Runtime, "a segment's input does not match its batch");
            self.machine.buffers[slot.buffer][..input.len()].copy_from_slice(input);
        }
        self.machine.journal.begin(batch);
        self.machine.run_all(&self.steps, batch, &mut self.profile)?;
        Ok(self.output.read(&self.machine.buffers, batch))
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        let Slot { buffer, shape } = self.head.as_ref()?.hidden;
        self.machine.buffers[buffer].chunks(shape.width).nth(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        let head = self.head.as_ref().ok_or_else(cannot_draft)?;
        batch.check_draft()?;
        self.machine.admit(batch, &self.limits)?;
        self.machine.run_all(&head.steps, batch, &mut self.profile)?;
        Ok(head.outputs.map(|slot| slot.read(&self.machine.buffers, batch)))
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        match edit {
            StateEdit::Copy { kind: store, from, to } => {
                self.machine.stores[store as usize].copy(from, to, self.limits.count(store))
            }
            StateEdit::Keep { slot, rows } => self.machine.replay(&self.steps, slot, rows),
        }
    }

    fn save(&self, store: CacheKind, id: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.machine.stores[store as usize].save(id, bytes)
    }

    fn load<'a>(&mut self, store: CacheKind, id: u32, bytes: &'a [u8]) -> Result<&'a [u8]> {
        self.machine.stores[store as usize].load(id, bytes, self.limits.count(store))
    }

    fn profile(&self) -> Vec<OpTime> {
        self.profile.clone()
    }
}

impl Machine {
    /// Checks a batch, and makes sure that its pages exist.
    fn admit(&mut self, batch: &Batch, limits: &Limits) -> Result<()> {
        batch.check(limits)?;
        CacheKind::ALL
            .into_iter()
            .zip(&mut self.stores)
            .try_for_each(|(store, pages)| batch.highest(store).map_or(Ok(()), |last| pages.reserve(last)))
    }

    fn run_all(&mut self, steps: &[(Step, usize)], batch: &Batch, profile: &mut [OpTime]) -> Result<()> {
        let mut clock = Instant::now();
        for (step, entry) in steps {
            self.run(step, batch);
            self.streamer.failure.take()?;
            let (entry, started) = (&mut profile[*entry], mem::replace(&mut clock, Instant::now()));
            entry.calls += 1;
            entry.time += clock - started;
        }
        Ok(())
    }

    /// Runs the recurrent ops again, on rows that were tentative.
    fn replay(&mut self, steps: &[(Step, usize)], slot: u32, rows: usize) -> Result<()> {
        let (batch, noted, discard) = self.journal.replay(slot, rows)?;
        for (step, _) in steps {
            if let Step::Recurrent { rule, inputs, place, output } = step {
                let input =
                    |index: usize| inputs.get(index).map_or(&[][..], |&(slot, at)| noted.input(at, slot.shape.width));
                let slots = &mut self.stores[CacheKind::Slots as usize];
                let op = Recurrent { kernels: self.kernels, batch, slots, place: place.clone() };
                op.run(&mut self.pool, rule, array::from_fn(input), &mut discard[..output.len(batch)]);
            }
        }
        Ok(())
    }

    fn run(&mut self, step: &Step, batch: &Batch) {
        match step {
            Step::Simple(op, output) => self.write(output, batch, |machine, values| {
                machine.run_simple(op, batch, values, output.shape.width);
            }),
            Step::Linear { input, columns, outputs } => self.run_linear(input, *columns, outputs, batch),
            Step::Experts { input, scores, moe, residual, output } => self.write(output, batch, |machine, values| {
                let read = |slot: &Slot| slot.read(&machine.buffers, batch);
                let (kernels, arena, residual) = (machine.kernels, &machine.arena, residual.as_ref().map(read));
                let (streamer, shelf) = (&machine.streamer, moe.shelf.map(|shelf| &mut machine.shelves[shelf]));
                let mixing =
                    Mixing { kernels, arena, streamer, shelf, moe, input: read(input), scores: read(scores), residual };
                mixing.run(&mut machine.pool, &mut machine.inputs, &mut machine.experts, values);
            }),
            &Step::Attention { query, ref placement, scale, attention_mask, ref output } => {
                self.write(output, batch, |machine, values| {
                    let (kernels, pages) = (machine.kernels, &machine.stores[placement.shape.kind() as usize]);
                    let query = query.read(&machine.buffers, batch);
                    let attention = Attention { kernels, batch, pages, placement, query, scale, attention_mask };
                    attention.run(&mut machine.pool, &mut machine.attention, values);
                })
            }
            Step::KvWrite { stored, placement } => {
                let pages = &mut self.stores[placement.shape.kind() as usize];
                let storing = Storing { kernels: self.kernels, batch, pages, placement };
                storing.run(&mut self.pool, stored.map(|slot| slot.read(&self.buffers, batch)));
            }
            Step::Recurrent { rule, inputs, place, output } => self.write(output, batch, |machine, values| {
                let read = |slot: &Slot| slot.read(&machine.buffers, batch);
                inputs.iter().for_each(|(slot, at)| machine.journal.note(batch, *at, slot.shape.width, read(slot)));
                let slots = &mut machine.stores[CacheKind::Slots as usize];
                let op = Recurrent { kernels: machine.kernels, batch, slots, place: place.clone() };
                let input = |index: usize| inputs.get(index).map_or(&[][..], |(slot, _)| read(slot));
                op.run(&mut machine.pool, rule, array::from_fn(input), values);
            }),
        }
    }

    /// Lends out the buffer of a value, unless it has no rows.
    fn write(&mut self, slot: &Slot, batch: &Batch, fill: impl FnOnce(&mut Self, &mut [f32])) {
        if slot.len(batch) > 0 {
            lend(self, [Some(slot.buffer)], |machine, [buffer]| fill(machine, &mut buffer[..slot.len(batch)]));
        }
    }

    fn run_linear(&mut self, input: &Slot, columns: usize, outputs: &[Output], batch: &Batch) {
        if input.len(batch) == 0 {
            return;
        }
        let indices = array::from_fn(|index| outputs.get(index).map(|output| output.slot.buffer));
        lend(self, indices, |machine, buffers| machine.multiply(input, columns, outputs, batch, buffers));
    }

    /// `buffers` are those of the outputs.
    fn multiply(
        &mut self,
        input: &Slot,
        columns: usize,
        outputs: &[Output],
        batch: &Batch,
        buffers: &mut [Buffer<f32>; MAX_TARGETS],
    ) {
        let maps = outputs.iter().flat_map(|output| output.gate.iter().map(|(gate, _)| gate).chain([&output.map]));
        let dtypes = maps.map(|map| map.matrix.dtype);
        let floats = input.read(&self.buffers, batch);
        let input = self.inputs.prepare(self.kernels, &mut self.pool, floats, columns, dtypes);
        let products = Products { kernels: self.kernels, arena: &self.arena, input };
        let mut pairs = outputs.iter().zip(buffers);
        let targets: [_; MAX_TARGETS] = array::from_fn(|_| {
            let (output, buffer) = pairs.next()?;
            let target = Target {
                map: &output.map,
                gate: output.gate.as_ref().map(|(gate, activation)| (gate, *activation)),
                residual: output.residual.map(|slot| &self.buffers[slot.buffer][..]),
                output: Shared::new(buffer),
            };
            let Some(chunk) = output.chunk else { return Some(target) };
            self.streamer.run(&mut self.pool, &products, &target, chunk);
            None
        });
        products.run(&mut self.pool, &targets);
    }
}

impl AsMut<[Buffer<f32>]> for Machine {
    fn as_mut(&mut self) -> &mut [Buffer<f32>] {
        &mut self.buffers
    }
}
