//! [`CpuContext`]: the threads, weights, buffers and caches on which the ops of one segment run.

use std::ops::Range;

use tokenmill_core::{Batch, ValueShape};

use super::{attention::AttentionWorkspace, inputs::InputBuffers, lora::LoraWorkspace, moe::MoeWorkspace};
use crate::{
    kernels::Kernels,
    runtime::{buffer::Buffer, kv_cache::PagedCache, pool::ThreadPool, replay_log::StateReplayLog},
    weights::{expert_cache::ExpertCache, streaming::Streamer},
};

/// The buffer that holds a value of the plan. An op's outputs never share a buffer with its inputs.
#[derive(Clone, Copy)]
pub(crate) struct ValueBuffer {
    /// An index into [`CpuContext::buffers`].
    pub buffer: usize,
    pub shape: ValueShape,
}

impl ValueBuffer {
    /// The floats that the value has in this batch.
    pub fn len(&self, batch: &Batch) -> usize {
        batch.count(self.shape.rows) * self.shape.width
    }

    pub fn read<'a>(&self, buffers: &'a [Buffer<f32>], batch: &Batch) -> &'a [f32] {
        &buffers[self.buffer][..self.len(batch)]
    }
}

/// Everything that the ops of a segment read and write.
pub(crate) struct CpuContext {
    pub kernels: &'static dyn Kernels,
    pub pool: ThreadPool,
    /// The resident packed weights.
    pub arena: Buffer<u8>,
    /// The activations.
    pub buffers: Vec<Buffer<f32>>,
    pub inputs: InputBuffers,
    /// The KV caches and the recurrent state, indexed by [`CacheKind`](tokenmill_core::CacheKind).
    pub caches: [PagedCache; 3],
    pub attention: AttentionWorkspace,
    pub moe: MoeWorkspace,
    pub lora: LoraWorkspace,
    /// The groups of rows of the latest per-head linear op.
    pub head_groups: Vec<Range<usize>>,
    pub replay_log: StateReplayLog,
    pub streamer: Streamer,
    /// One for each MoE layer whose experts are streamed.
    pub expert_caches: Vec<ExpertCache>,
}

impl AsMut<[Buffer<f32>]> for CpuContext {
    fn as_mut(&mut self) -> &mut [Buffer<f32>] {
        &mut self.buffers
    }
}
