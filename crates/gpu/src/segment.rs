//! Stages of a plan on the GPU. Once its pages exist, a step makes no buffer, pipeline or bind group.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{Batch, CacheKind, Limits, OpTime, Result, Segment, StateEdit, cannot_draft, ensure, error};
use wgpu::Buffer;

use crate::{
    GpuDevice,
    blueprint::{Blueprint, Contents, Source},
    context::Context,
    feed::{Feed, Shape},
    pack,
    pools::Pools,
    routine::Routine,
};

pub(crate) struct GpuSegment {
    machine: Machine,
    step: Routine,
    draft: Option<Routine>,
    replay: Routine,
    pools: Pools,
    /// The slot of each span of the latest step, and where its rows are among the tentative ones.
    noted: Vec<(u32, Range<usize>)>,
}

/// What routines run on.
struct Machine {
    context: Arc<Context>,
    buffers: Vec<Buffer>,
    limits: Limits,
    feed: Feed,
}

impl Machine {
    fn run(&mut self, routine: &mut Routine, batch: &Batch, input: &[f32]) -> Result<()> {
        let shape = Shape::of(batch);
        routine.run(&self.context, &self.buffers, shape, |source, write| {
            let is_whole = !matches!(source, Source::Input(value) if shape.bytes(*value) != 4 * input.len());
            ensure!(is_whole, Runtime, "a segment's input does not match its batch");
            write(self.feed.bytes(source, batch, input, &self.limits)?)
        })
    }
}

impl GpuSegment {
    pub fn new(device: &GpuDevice, blueprint: Blueprint, limits: &Limits) -> Result<Self> {
        let (context, Blueprint { buffers: contents, pools, step, draft, replay }) =
            (device.context.clone(), blueprint);
        // All the memory is asked for before any weight is read, so a lack of it shows at once.
        let buffers = contents.iter().map(|contents| context.storage(contents.bytes())).collect::<Result<Vec<_>>>()?;
        let routine = |program| Routine::new(&context, program, limits, device.is_timed);
        let (step, draft, replay) = (routine(step)?, draft.map(routine).transpose()?, routine(replay)?);
        let mut matrices = Vec::new();
        for (buffer, contents) in buffers.iter().zip(&contents) {
            match contents {
                Contents::Zeros(_) => {}
                Contents::Words(words) => context.queue.write_buffer(buffer, 0, bytemuck::cast_slice(words)),
                Contents::Weights(runs) => matrices.push((buffer, &runs[..])),
            }
        }
        pack::upload(&context, device.threads, &matrices)?;
        let pools = Pools::new(&context, pools, limits)?;
        let machine = Machine { context, buffers, limits: *limits, feed: Feed::default() };
        Ok(Self { machine, step, draft, replay, pools, noted: Vec::new() })
    }

    fn reserve(&mut self, store: CacheKind, id: u32) -> Result<()> {
        if self.pools.has(store, id) {
            return Ok(());
        }
        [&mut self.step, &mut self.replay].into_iter().chain(&mut self.draft).for_each(Routine::unbind);
        self.pools.grow(&self.machine.context, &mut self.machine.buffers, store, id)
    }

    /// Checks a batch, and makes sure that its pages exist.
    fn admit(&mut self, batch: &Batch) -> Result<()> {
        batch.check(&self.machine.limits)?;
        CacheKind::ALL
            .into_iter()
            .try_for_each(|store| batch.highest(store).map_or(Ok(()), |last| self.reserve(store, last)))
    }

    fn keep(&mut self, slot: u32, rows: usize) -> Result<()> {
        let noted = self.noted.iter().position(|(own, noted)| *own == slot && (1..=noted.len()).contains(&rows));
        let noted = noted.ok_or_else(|| error!(Runtime, "slot {slot} has no {rows} tentative rows to keep"))?;
        let (first, Machine { context, buffers, feed, .. }) =
            (self.noted.swap_remove(noted).1.start, &mut self.machine);
        self.replay.run(context, buffers, Shape::of_replay(), |_, write| write(feed.replay(slot, first, rows)))
    }
}

impl Segment for GpuSegment {
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]> {
        self.admit(batch)?;
        self.noted.clear();
        self.noted.extend(batch.speculative());
        self.machine.run(&mut self.step, batch, input)?;
        Ok(&self.step.results[0])
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        self.step.results.get(1)?.chunks(self.machine.limits.input_embed_width).nth(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        batch.check_draft()?;
        self.admit(batch)?;
        let draft = self.draft.as_mut().ok_or_else(cannot_draft)?;
        self.machine.run(draft, batch, &[])?;
        Ok([&draft.results[0], &draft.results[1]])
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        match edit {
            StateEdit::Copy { kind: store, from, to } => {
                self.reserve(store, from.max(to))?;
                self.pools.copy(&self.machine.context, &self.machine.buffers, store, [from, to])
            }
            StateEdit::Keep { slot, rows } => self.keep(slot, rows),
        }
    }

    fn save(&self, store: CacheKind, id: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.pools.save(&self.machine.context, &self.machine.buffers, store, id, bytes)
    }

    fn load<'a>(&mut self, store: CacheKind, id: u32, bytes: &'a [u8]) -> Result<&'a [u8]> {
        self.reserve(store, id)?;
        self.pools.load(&self.machine.context, &self.machine.buffers, store, id, bytes)
    }

    fn profile(&self) -> Vec<OpTime> {
        let routines = [&self.step, &self.replay].into_iter().chain(&self.draft);
        routines.flat_map(|routine| &routine.profile).filter(|entry| entry.calls > 0).cloned().collect()
    }
}
