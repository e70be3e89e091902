//! Verifies that the GPU really ran a submission.
//!
//! When Metal fails a command buffer, wgpu reports success, and the output buffers keep their old contents. On Metal,
//! one submission consists of several command buffers: the queue's writes, each run of copies, and each compute pass.
//! Any one of them can fail alone, so a counter is passed through them all. It is set along with the inputs,
//! incremented by the last dispatch of each pass, and read back after the results.

use tokenmill_core::Result;
use wgpu::{BindGroup, Buffer, CommandEncoder, ComputePass, ComputePipeline};

use crate::context::Context;

pub(crate) const COUNTER_BYTES: usize = 4;

const INCREMENT: &str = "
@group(0) @binding(0) var<storage, read_write> counter: u32;

@compute @workgroup_size(1)
fn main() {
    counter += 1u;
}";

/// The pipeline that increments a counter.
pub(crate) fn increment_pipeline(device: &wgpu::Device) -> ComputePipeline {
    let source = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(INCREMENT.into()) };
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(source),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    })
}

/// A counter on the GPU, and the value that it must have after the latest submission.
pub(crate) struct CompletionCounter {
    pub buffer: Buffer,
    group: BindGroup,
    expected: u32,
}

impl CompletionCounter {
    pub fn new(context: &Context) -> Result<Self> {
        let buffer = context.storage(COUNTER_BYTES)?;
        let group = context.bind(&context.increment, [&buffer].into_iter());
        context.check()?;
        Ok(Self { buffer, group, expected: 0 })
    }

    /// The starting value for a submission that has `passes` compute passes. No earlier submission can have left that
    /// value in the counter.
    pub fn start(&mut self, passes: usize) -> [u8; COUNTER_BYTES] {
        let first = self.expected.wrapping_add(1);
        self.expected = first.wrapping_add(passes as u32);
        first.to_le_bytes()
    }

    pub fn increment(&self, context: &Context, pass: &mut ComputePass) {
        pass.set_pipeline(&context.increment);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    pub fn copy_to(&self, commands: &mut CommandEncoder, target: &Buffer, at: usize) {
        commands.copy_buffer_to_buffer(&self.buffer, 0, target, at as u64, COUNTER_BYTES as u64);
    }

    /// Checks the bytes that were read back. After a failure no cache can be trusted, so the device counts as lost.
    pub fn verify(&self, context: &Context, bytes: &[u8]) -> Result<()> {
        if !bytes.starts_with(&self.expected.to_le_bytes()) {
            context.lose("it did not run work that it reported as done");
        }
        context.check()
    }
}

/// The completion counter for submissions that only write or copy, and the buffer through which it is read back.
pub(crate) struct TransferCheck {
    counter: CompletionCounter,
    readback: Buffer,
}

impl TransferCheck {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self { counter: CompletionCounter::new(context)?, readback: context.readable(COUNTER_BYTES)? })
    }

    /// Submits the queue's pending writes and some copies, waits for them, and verifies that both ran.
    pub fn submit(&mut self, context: &Context, copies: impl FnOnce(&mut CommandEncoder)) -> Result<()> {
        let first = self.counter.start(0);
        context.queue.write_buffer(&self.counter.buffer, 0, &first);
        context.submit(context.record(|commands| {
            copies(commands);
            self.counter.copy_to(commands, &self.readback, 0);
        }));
        context.map(&self.readback, wgpu::MapMode::Read);
        context.read(&self.readback, |bytes| self.counter.verify(context, bytes))?
    }
}
