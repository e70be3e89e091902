//! A program on the GPU. A run sends its sources, dispatches and reads its results back, all in one submission.

use std::time::{Duration, Instant};

use tokenmill_core::{Limits, OpTime, Result, Rows, TRANSFERS};
use wgpu::{BindGroup, Buffer, BufferUsages, CommandBuffer, CommandEncoder, ComputePipeline, MapMode};

use crate::{
    blueprint::{Launch, Program, Source},
    context::Context,
    feed::Shape,
    receipt::{COUNTER_BYTES, Counter},
    timer::Timer,
};

/// The start of the outbox and of the inbox is kept for the counter. This much keeps what follows aligned.
const COUNTER_ROOM: usize = 16;

pub(crate) struct Routine {
    program: Program,
    limits: Limits,
    pipelines: Vec<ComputePipeline>,
    groups: Vec<BindGroup>,
    /// It stays mapped between runs. The queue's own way to write makes a buffer each time.
    outbox: Buffer,
    inbox: Buffer,
    counter: Counter,
    /// The commands for another run of the last shape, which were recorded while the GPU worked.
    next: Option<(Shape, CommandBuffer)>,
    timer: Option<Timer>,
    pub results: Vec<Vec<f32>>,
    pub profile: Vec<OpTime>,
    /// The entry there of each dispatch.
    entries: Vec<usize>,
}

impl Routine {
    pub fn new(context: &Context, program: Program, limits: &Limits, is_timed: bool) -> Result<Self> {
        let [sent, read] = program.transit_bytes(limits);
        let outbox = context.buffer(COUNTER_ROOM + sent, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
        context.map(&outbox, MapMode::Write);
        context.wait()?;
        let mut profile = vec![OpTime::new(TRANSFERS)];
        let entries = Vec::from_iter(program.dispatches.iter().map(|dispatch| {
            profile.iter().position(|entry| entry.name == dispatch.name).unwrap_or_else(|| {
                profile.push(OpTime::new(dispatch.name));
                profile.len() - 1
            })
        }));
        Ok(Self {
            pipelines: program
                .dispatches
                .iter()
                .map(|it| context.pipeline(&it.kernel.shader))
                .collect::<Result<_>>()?,
            timer: is_timed.then(|| Timer::new(context, program.dispatches.len())).transpose()?,
            results: vec![Vec::new(); program.results.len()],
            inbox: context.readable(COUNTER_ROOM + read)?,
            counter: Counter::new(context)?,
            groups: Vec::new(),
            next: None,
            limits: *limits,
            program,
            outbox,
            profile,
            entries,
        })
    }

    /// It must be called when a buffer is replaced.
    pub fn unbind(&mut self) {
        (self.groups, self.next) = (Vec::new(), None);
    }

    /// `send` is given each source, and a function that takes its bytes.
    pub fn run(
        &mut self,
        context: &Context,
        buffers: &[Buffer],
        shape: Shape,
        mut send: impl FnMut(&Source, &dyn Fn(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let started = Instant::now();
        if self.groups.is_empty() {
            let dispatches = self.program.dispatches.iter().zip(&self.pipelines);
            let groups = dispatches
                .map(|(it, pipeline)| context.bind(pipeline, it.kernel.buffers.iter().map(|id| &buffers[id.0])));
            let groups = groups.collect();
            context.check()?;
            self.groups = groups;
        }
        for (source, _, at, _) in self.sources(&shape) {
            send(source, &|bytes| context.write(&self.outbox, at, bytes))?;
        }
        let passes = if self.timer.is_some() { Self::launches(&self.program, &shape).count() } else { 1 };
        context.write(&self.outbox, 0, &self.counter.start(passes))?;
        self.outbox.unmap();
        let ready = self.next.take().filter(|(known, _)| *known == shape).map(|(_, commands)| commands);
        context.submit(ready.unwrap_or_else(|| self.record(context, buffers, &shape)));
        context.map(&self.outbox, MapMode::Write);
        context.map(&self.inbox, MapMode::Read);
        let next = shape.is_few(Rows::All).then(|| (shape, self.record(context, buffers, &shape)));
        context.read(&self.inbox, |bytes| {
            let (counter, mut bytes) = bytes.split_at(COUNTER_ROOM);
            for (result, (value, _)) in self.results.iter_mut().zip(&self.program.results) {
                result.resize(shape.bytes(*value) / 4, 0.0);
                bytemuck::cast_slice_mut(result).copy_from_slice(&bytes[..shape.bytes(*value)]);
                bytes = &bytes[shape.bytes(*value)..];
            }
            self.counter.verify(context, counter)
        })??;
        self.next = next;
        self.account(context, &shape, started.elapsed())
    }

    /// Each source, the number of its buffer, and its place and size in the outbox.
    fn sources(&self, shape: &Shape) -> impl Iterator<Item = (&Source, usize, usize, usize)> {
        self.program.sources.iter().scan(COUNTER_ROOM, move |next, (source, buffer)| {
            let (at, len) = (*next, source.bytes(shape, &self.limits));
            *next += len.next_multiple_of(16);
            Some((source, buffer.0, at, len))
        })
    }

    /// The dispatches that a step has, by their numbers.
    fn launches(program: &Program, shape: &Shape) -> impl Iterator<Item = (usize, Launch)> {
        program
            .dispatches
            .iter()
            .map(move |it| (it.launch)(shape))
            .enumerate()
            .filter(|(_, launch)| !launch.groups.contains(&0))
    }

    fn record(&self, context: &Context, buffers: &[Buffer], shape: &Shape) -> CommandBuffer {
        context.record(|commands| {
            self.record_upload(commands, buffers, shape);
            self.record_passes(context, commands, shape);
            self.record_readback(commands, buffers, shape);
        })
    }

    fn record_upload(&self, commands: &mut CommandEncoder, buffers: &[Buffer], shape: &Shape) {
        for (_, buffer, at, len) in self.sources(shape).filter(|source| source.3 > 0) {
            commands.copy_buffer_to_buffer(&self.outbox, at as u64, &buffers[buffer], 0, len as u64);
        }
        commands.copy_buffer_to_buffer(&self.outbox, 0, &self.counter.buffer, 0, COUNTER_BYTES as u64);
    }

    fn record_passes(&self, context: &Context, commands: &mut CommandEncoder, shape: &Shape) {
        let launches = Self::launches(&self.program, shape);
        let Some(timer) = &self.timer else { return self.dispatch(context, commands, None, launches) };
        let mut turns = 0;
        for launch in launches {
            self.dispatch(context, commands, Some(timer.writes(turns)), [launch]);
            turns += 1;
        }
        timer.resolve(commands, turns);
    }

    fn record_readback(&self, commands: &mut CommandEncoder, buffers: &[Buffer], shape: &Shape) {
        let mut at = COUNTER_ROOM as u64;
        for (value, buffer) in &self.program.results {
            let len = shape.bytes(*value) as u64;
            commands.copy_buffer_to_buffer(&buffers[buffer.0], 0, &self.inbox, at, len);
            at += len;
        }
        self.counter.copy_to(commands, &self.inbox, 0);
    }

    fn dispatch(
        &self,
        context: &Context,
        commands: &mut CommandEncoder,
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites>,
        launches: impl IntoIterator<Item = (usize, Launch)>,
    ) {
        let mut pass = commands.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        for (number, launch) in launches {
            let [x, y, z] = launch.groups.map(|count| u32::try_from(count).unwrap_or(u32::MAX));
            pass.set_pipeline(&self.pipelines[number]);
            pass.set_bind_group(0, &self.groups[number], &[]);
            pass.dispatch_workgroups(x, y, z);
        }
        self.counter.increment(context, &mut pass);
    }

    fn account(&mut self, context: &Context, shape: &Shape, mut time: Duration) -> Result<()> {
        let times = self.timer.as_ref().map_or(Ok(Vec::new()), |timer| timer.read(context))?;
        for (turn, (number, launch)) in Self::launches(&self.program, shape).enumerate() {
            let (entry, own) =
                (&mut self.profile[self.entries[number]], times.get(turn).copied().unwrap_or_default().min(time));
            (entry.calls, entry.time, entry.bytes) =
                (entry.calls + 1, entry.time + own, entry.bytes + launch.bytes as u64);
            (entry.dispatches, time) = (entry.calls, time - own);
        }
        let sent: usize = self.sources(shape).map(|source| source.3).sum();
        let (moved, entry) =
            (sent + self.results.iter().map(|result| 4 * result.len()).sum::<usize>(), &mut self.profile[0]);
        (entry.calls, entry.time, entry.bytes) = (entry.calls + 1, entry.time + time, entry.bytes + moved as u64);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::open;

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn a_run_fails_if_any_one_of_its_command_buffers_did_not_run() {
        for skipped in ["nothing", "upload", "passes", "readback"] {
            let context = open("plain").context;
            let shape = Shape::default();
            let mut routine = Routine::new(&context, Program::default(), &Limits::default(), false).unwrap();
            routine.run(&context, &[], shape, |_, _| Ok(())).unwrap();

            let commands = context.record(|commands| {
                if skipped != "upload" {
                    routine.record_upload(commands, &[], &shape);
                }
                if skipped != "passes" {
                    routine.record_passes(&context, commands, &shape);
                }
                if skipped != "readback" {
                    routine.record_readback(commands, &[], &shape);
                }
            });
            routine.next = Some((shape, commands));
            let error = routine.run(&context, &[], shape, |_, _| Ok(())).err();
            let is_caught = error.map(|error| error.to_string().contains("did not run"));
            assert_eq!(is_caught, (skipped != "nothing").then_some(true), "{skipped}");
        }
    }
}
