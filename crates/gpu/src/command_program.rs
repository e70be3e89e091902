//! A subgraph that is compiled for the GPU. One run uploads its inputs, dispatches its kernels and reads back its
//! results. That is a single submission, unless it is [too much work](crate::submissions) for one.

use std::time::{Duration, Instant};

use tokenmill_core::{Limits, OpTime, Result, Rows, TRANSFERS};
use wgpu::{BindGroup, Buffer, BufferUsages, CommandBuffer, CommandEncoder, ComputePipeline, MapMode};

use crate::{
    GpuDevice,
    completion::{COUNTER_BYTES, CompletionCounter},
    context::Context,
    graph::{BufferId, InputSource, Subgraph},
    step_inputs::StepShape,
    submissions::{Slice, launches, submissions},
    timer::Timer,
};

/// The bytes reserved for the completion counter at the start of both staging buffers. This size keeps the data after
/// it aligned.
const COUNTER_PREFIX_BYTES: usize = 16;

/// The most submissions that wait in the queue. Metal allows only a few thousand command buffers.
const MAX_QUEUED: usize = 32;

/// Where one input is in the upload buffer, and the buffer that it is copied to.
struct StagedInput<'a> {
    source: &'a InputSource,
    target: BufferId,
    offset: usize,
    len: usize,
}

pub(crate) struct CommandProgram {
    subgraph: Subgraph,
    limits: Limits,
    /// The most work in one submission.
    max_flops: u64,
    pipelines: Vec<ComputePipeline>,
    /// One per dispatch, or none while they need to be rebuilt.
    bind_groups: Vec<BindGroup>,
    /// The staging buffer for inputs, which stays mapped between runs. `Queue::write_buffer` would allocate a new one
    /// each time.
    upload: Buffer,
    readback: Buffer,
    counter: CompletionCounter,
    /// Commands for another step of the same shape as the last, recorded ahead while the GPU was busy.
    next: Option<(StepShape, CommandBuffer)>,
    timer: Option<Timer>,
    pub results: Vec<Vec<f32>>,
    pub profile: Vec<OpTime>,
    /// For each dispatch, the index of its entry in `profile`.
    profile_entries: Vec<usize>,
}

impl CommandProgram {
    pub fn new(device: &GpuDevice, subgraph: Subgraph, limits: &Limits) -> Result<Self> {
        let context = &device.context;
        let staging = subgraph.staging_bytes(limits);
        let upload =
            context.buffer(COUNTER_PREFIX_BYTES + staging.upload, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
        context.map(&upload, MapMode::Write);
        context.wait()?;
        let mut profile = vec![OpTime::new(TRANSFERS)];
        let mut profile_entries = Vec::new();
        let mut pipelines = Vec::new();
        for dispatch in &subgraph.dispatches {
            let known = profile.iter().position(|entry| entry.name == dispatch.name);
            profile_entries.push(known.unwrap_or(profile.len()));
            if known.is_none() {
                profile.push(OpTime::new(dispatch.name));
            }
            pipelines.push(context.pipeline(&dispatch.kernel.shader)?);
        }
        Ok(Self {
            pipelines,
            timer: device.is_timed.then(|| Timer::new(context, subgraph.dispatches.len())).transpose()?,
            results: vec![Vec::new(); subgraph.results.len()],
            readback: context.readable(COUNTER_PREFIX_BYTES + staging.readback)?,
            counter: CompletionCounter::new(context)?,
            bind_groups: Vec::new(),
            next: None,
            limits: *limits,
            max_flops: device.capabilities.max_submission_flops,
            subgraph,
            upload,
            profile,
            profile_entries,
        })
    }

    /// Drops the bind groups and the recorded commands. Call it whenever a buffer is replaced.
    pub fn unbind(&mut self) {
        self.bind_groups.clear();
        self.next = None;
    }

    /// Runs one step. `send` is called for each input, with a function that writes the input's bytes to the staging
    /// buffer.
    pub fn run(
        &mut self,
        context: &Context,
        buffers: &[Buffer],
        shape: StepShape,
        mut send: impl FnMut(&InputSource, &dyn Fn(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let started = Instant::now();
        if self.bind_groups.is_empty() {
            self.bind(context, buffers)?;
        }
        for input in self.staged_inputs(&shape) {
            send(input.source, &|bytes| context.write(&self.upload, input.offset, bytes))?;
        }
        let submissions = submissions(&self.subgraph, &shape, self.max_flops);
        let passes = submissions.iter().map(|slices| self.passes(slices).len()).sum();
        context.write(&self.upload, 0, &self.counter.start(passes))?;
        self.upload.unmap();

        let submitted = self.submit(context, buffers, &shape, &submissions);
        context.map(&self.upload, MapMode::Write);
        submitted?;
        context.map(&self.readback, MapMode::Read);

        // A decode step is usually followed by one of the same shape.
        let is_decode = shape.is_few(Rows::All) && submissions.len() == 1;
        let next = is_decode.then(|| (shape, self.record(context, buffers, &shape, &submissions, 0)));
        context.read(&self.readback, |bytes| {
            let (counter, mut bytes) = bytes.split_at(COUNTER_PREFIX_BYTES);
            for (result, (value, _)) in self.results.iter_mut().zip(&self.subgraph.results) {
                let len = shape.bytes(*value);
                result.resize(len / 4, 0.0);
                bytemuck::cast_slice_mut(result).copy_from_slice(&bytes[..len]);
                bytes = &bytes[len..];
            }
            self.counter.verify(context, counter)
        })??;
        self.next = next;
        self.update_profile(context, &shape, started.elapsed())
    }

    fn submit(
        &mut self,
        context: &Context,
        buffers: &[Buffer],
        shape: &StepShape,
        submissions: &[Vec<Slice>],
    ) -> Result<()> {
        if let Some((_, commands)) = self.next.take().filter(|(recorded_shape, _)| recorded_shape == shape) {
            context.submit(commands);
            return Ok(());
        }
        for index in 0..submissions.len() {
            if index > 0 && index.is_multiple_of(MAX_QUEUED) {
                context.wait()?;
            }
            context.submit(self.record(context, buffers, shape, submissions, index));
        }
        Ok(())
    }

    fn bind(&mut self, context: &Context, buffers: &[Buffer]) -> Result<()> {
        let mut bind_groups = Vec::with_capacity(self.pipelines.len());
        for (dispatch, pipeline) in self.subgraph.dispatches.iter().zip(&self.pipelines) {
            bind_groups.push(context.bind(pipeline, dispatch.kernel.buffers.iter().map(|id| &buffers[id.0])));
        }
        context.check()?;
        self.bind_groups = bind_groups;
        Ok(())
    }

    /// The layout of the upload buffer for a step.
    fn staged_inputs(&self, shape: &StepShape) -> impl Iterator<Item = StagedInput<'_>> {
        self.subgraph.sources.iter().scan(COUNTER_PREFIX_BYTES, move |next, (source, target)| {
            let offset = *next;
            let len = source.bytes(shape, &self.limits);
            *next += len.next_multiple_of(16);
            Some(StagedInput { source, target: *target, offset, len })
        })
    }

    /// Records one of a step's submissions. The first also has the upload, and the last the readback.
    fn record(
        &self,
        context: &Context,
        buffers: &[Buffer],
        shape: &StepShape,
        submissions: &[Vec<Slice>],
        index: usize,
    ) -> CommandBuffer {
        context.record(|commands| {
            if index == 0 {
                self.record_upload(commands, buffers, shape);
            }
            for slices in self.passes(&submissions[index]) {
                self.record_pass(context, commands, shape, slices);
            }
            if index + 1 == submissions.len() {
                self.record_readback(commands, buffers, shape);
            }
        })
    }

    /// The compute passes of a submission. Only passes can be timed, so each slice then has its own.
    fn passes<'a>(&self, slices: &'a [Slice]) -> Vec<&'a [Slice]> {
        if self.timer.is_some() && !slices.is_empty() { slices.chunks(1).collect() } else { vec![slices] }
    }

    fn record_upload(&self, commands: &mut CommandEncoder, buffers: &[Buffer], shape: &StepShape) {
        for StagedInput { target, offset, len, .. } in self.staged_inputs(shape).filter(|input| input.len > 0) {
            commands.copy_buffer_to_buffer(&self.upload, offset as u64, &buffers[target.0], 0, len as u64);
        }
        commands.copy_buffer_to_buffer(&self.upload, 0, &self.counter.buffer, 0, COUNTER_BYTES as u64);
    }

    fn record_readback(&self, commands: &mut CommandEncoder, buffers: &[Buffer], shape: &StepShape) {
        let mut at = COUNTER_PREFIX_BYTES as u64;
        for (value, buffer) in &self.subgraph.results {
            let len = shape.bytes(*value) as u64;
            commands.copy_buffer_to_buffer(&buffers[buffer.0], 0, &self.readback, at, len);
            at += len;
        }
        self.counter.copy_to(commands, &self.readback, 0);
        if let Some(timer) = &self.timer {
            timer.resolve(commands, launches(&self.subgraph, shape).count());
        }
    }

    fn record_pass(&self, context: &Context, commands: &mut CommandEncoder, shape: &StepShape, slices: &[Slice]) {
        let timestamp_writes =
            self.timer.as_ref().zip(slices.first()).and_then(|(timer, slice)| self.timestamps(timer, shape, slice));
        let mut pass = commands.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        let word = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        for slice in slices {
            let [x, y, z] = slice.groups.map(word);
            pass.set_pipeline(&self.pipelines[slice.dispatch]);
            pass.set_bind_group(0, &self.bind_groups[slice.dispatch], &[]);
            pass.set_immediates(0, bytemuck::cast_slice(&slice.first.map(word)));
            pass.dispatch_workgroups(x, y, z);
        }
        self.counter.increment(context, &mut pass);
    }

    /// A dispatch is timed from the start of its first slice to the end of its last.
    fn timestamps<'a>(
        &self,
        timer: &'a Timer,
        shape: &StepShape,
        slice: &Slice,
    ) -> Option<wgpu::ComputePassTimestampWrites<'a>> {
        let mut all = launches(&self.subgraph, shape).enumerate();
        let (number, (_, launch)) = all.find(|(_, (dispatch, _))| *dispatch == slice.dispatch)?;
        let is_last = (0..2).all(|axis| slice.first[axis] + slice.groups[axis] == launch.groups[axis]);
        timer.writes(number, slice.first == [0, 0], is_last)
    }

    /// Adds a step to the profile. The part of its wall time that no dispatch accounts for counts as transfers.
    fn update_profile(&mut self, context: &Context, shape: &StepShape, wall_time: Duration) -> Result<()> {
        let times = match &self.timer {
            Some(timer) => timer.read(context)?,
            None => Vec::new(),
        };
        let mut unaccounted = wall_time;
        for (pass, (index, launch)) in launches(&self.subgraph, shape).enumerate() {
            let time = times.get(pass).copied().unwrap_or_default().min(unaccounted);
            unaccounted -= time;
            let entry = &mut self.profile[self.profile_entries[index]];
            entry.calls += 1;
            entry.dispatches += 1;
            entry.time += time;
            entry.bytes += launch.bytes as u64;
        }

        let uploaded: usize = self.staged_inputs(shape).map(|input| input.len).sum();
        let read_back: usize = self.results.iter().map(|result| 4 * result.len()).sum();
        let transfers = &mut self.profile[0];
        transfers.calls += 1;
        transfers.time += unaccounted;
        transfers.bytes += (uploaded + read_back) as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shader_tests::open;

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn a_run_fails_if_any_one_of_its_command_buffers_did_not_run() {
        for skipped in ["nothing", "upload", "passes", "readback"] {
            let device = open("plain");
            let context = device.context.clone();
            let shape = StepShape::default();
            let mut program = CommandProgram::new(&device, Subgraph::default(), &Limits::default()).unwrap();
            program.run(&context, &[], shape, |_, _| Ok(())).unwrap();

            let commands = context.record(|commands| {
                if skipped != "upload" {
                    program.record_upload(commands, &[], &shape);
                }
                if skipped != "passes" {
                    program.record_pass(&context, commands, &shape, &[]);
                }
                if skipped != "readback" {
                    program.record_readback(commands, &[], &shape);
                }
            });
            program.next = Some((shape, commands));
            let error = program.run(&context, &[], shape, |_, _| Ok(())).err();
            let is_caught = error.map(|error| error.to_string().contains("did not run"));
            assert_eq!(is_caught, (skipped != "nothing").then_some(true), "{skipped}");
        }
    }
}
