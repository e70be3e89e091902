//! The GPU's [`Segment`]. Once the pages that a step needs exist, the step creates no buffer, pipeline or bind group.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{Batch, CacheKind, Limits, OpTime, Result, Segment, StateEdit, cannot_draft, ensure, error};
use wgpu::Buffer;

use crate::{
    GpuDevice,
    command_program::CommandProgram,
    context::Context,
    graph::{BufferInit, Graph, InputSource},
    pack,
    pools::Pools,
    step_inputs::{StepInputs, StepShape},
};

pub(crate) struct GpuSegment {
    resources: Resources,
    step: CommandProgram,
    draft: Option<CommandProgram>,
    replay: CommandProgram,
    pools: Pools,
    /// For each span of the latest step, its slot and the range of its speculative rows among all of them.
    speculative: Vec<(u32, Range<usize>)>,
}

/// The buffers and the context that a segment's command programs share.
struct Resources {
    context: Arc<Context>,
    buffers: Vec<Buffer>,
    limits: Limits,
    step_inputs: StepInputs,
}

impl Resources {
    fn run(&mut self, program: &mut CommandProgram, batch: &Batch, input: &[f32]) -> Result<()> {
        let shape = StepShape::of(batch);
        program.run(&self.context, &self.buffers, shape, |source, write| {
            let has_right_size = !matches!(source, InputSource::Input(value) if shape.bytes(*value) != 4 * input.len());
            ensure!(has_right_size, Runtime, "a segment's input does not match its batch");
            write(self.step_inputs.bytes(source, batch, input, &self.limits)?)
        })
    }
}

impl GpuSegment {
    pub fn new(device: &GpuDevice, graph: Graph, limits: &Limits) -> Result<Self> {
        let context = device.context.clone();
        let Graph { buffers: contents, pools, step, draft, replay } = graph;
        // Allocate every buffer before reading any weight, so that a lack of memory is reported at once.
        let buffers = contents.iter().map(|contents| context.storage(contents.bytes())).collect::<Result<Vec<_>>>()?;
        let compile = |subgraph| CommandProgram::new(device, subgraph, limits);
        let step = compile(step)?;
        let draft = draft.map(compile).transpose()?;
        let replay = compile(replay)?;
        let mut matrices = Vec::new();
        for (buffer, contents) in buffers.iter().zip(&contents) {
            match contents {
                BufferInit::Zeros(_) => {}
                BufferInit::Words(words) => context.queue.write_buffer(buffer, 0, bytemuck::cast_slice(words)),
                BufferInit::Weights(runs) => matrices.push((buffer, &runs[..])),
            }
        }
        pack::upload(&context, device.threads, &matrices)?;
        let pools = Pools::new(&context, pools, limits)?;
        let resources = Resources { context, buffers, limits: *limits, step_inputs: StepInputs::default() };
        Ok(Self { resources, step, draft, replay, pools, speculative: Vec::new() })
    }

    /// Makes sure that a page or slot exists, by growing its pools if necessary.
    fn reserve(&mut self, kind: CacheKind, id: u32) -> Result<()> {
        if self.pools.has(kind, id) {
            return Ok(());
        }
        self.step.unbind();
        self.replay.unbind();
        if let Some(draft) = &mut self.draft {
            draft.unbind();
        }
        self.pools.grow(&self.resources.context, &mut self.resources.buffers, kind, id)
    }

    /// Checks a batch, and makes sure that its pages exist.
    fn prepare(&mut self, batch: &Batch) -> Result<()> {
        batch.check(&self.resources.limits)?;
        for kind in CacheKind::ALL {
            if let Some(highest) = batch.highest(kind) {
                self.reserve(kind, highest)?;
            }
        }
        Ok(())
    }

    /// Advances a slot's recurrent state by replaying the first `rows` of its speculative rows.
    fn accept(&mut self, slot: u32, rows: usize) -> Result<()> {
        let index = self.speculative.iter().position(|(own, range)| *own == slot && (1..=range.len()).contains(&rows));
        let index = index.ok_or_else(|| error!(Runtime, "slot {slot} has no {rows} draft tokens to accept"))?;
        let (_, range) = self.speculative.swap_remove(index);
        let first = range.start;
        let Resources { context, buffers, step_inputs, .. } = &mut self.resources;
        self.replay
            .run(context, buffers, StepShape::of_replay(), |_, write| write(step_inputs.replay(slot, first, rows)))
    }
}

impl Segment for GpuSegment {
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]> {
        batch.check_trees(self.verifies_trees())?;
        self.prepare(batch)?;
        self.speculative.clear();
        self.speculative.extend(batch.speculative());
        self.resources.run(&mut self.step, batch, input)?;
        Ok(&self.step.results[0])
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        self.step.results.get(1)?.chunks(self.resources.limits.input_embed_width).nth(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        batch.check_draft()?;
        self.prepare(batch)?;
        let draft = self.draft.as_mut().ok_or_else(cannot_draft)?;
        self.resources.run(draft, batch, &[])?;
        Ok([&draft.results[0], &draft.results[1]])
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        match edit {
            StateEdit::Copy { kind, from, to } => {
                self.reserve(kind, from.max(to))?;
                self.pools.copy(&self.resources.context, &self.resources.buffers, kind, from, to)
            }
            StateEdit::Accept { slot, rows } => self.accept(slot, rows),
            StateEdit::Move { .. } => Err(error!(Runtime, "a GPU verifies no trees, so it has no token to move")),
        }
    }

    fn save(&self, kind: CacheKind, id: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.pools.save(&self.resources.context, &self.resources.buffers, kind, id, bytes)
    }

    fn load<'a>(&mut self, kind: CacheKind, id: u32, bytes: &'a [u8]) -> Result<&'a [u8]> {
        self.reserve(kind, id)?;
        self.pools.load(&self.resources.context, &self.resources.buffers, kind, id, bytes)
    }

    fn profile(&self) -> Vec<OpTime> {
        let programs = [&self.step, &self.replay].into_iter().chain(&self.draft);
        programs.flat_map(|program| &program.profile).filter(|entry| entry.calls > 0).cloned().collect()
    }
}
