//! The GPU device: WGSL kernels that wgpu runs on Vulkan, Metal and DirectX 12. `docs/gpu.md` describes them.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod adapter;
mod blueprint;
mod context;
mod feed;
mod lower;
mod native;
mod pack;
mod pools;
mod receipt;
mod routine;
mod segment;
mod shader;
mod timer;
mod trial;

use std::{ops::Range, sync::Arc};

use tokenmill_core::{Device, Limits, Plan, Result, Segment, ensure};

pub use adapter::{Adapter, Features, Kind};
use context::Context;

/// A kernel that has a pool binds at most this many other buffers.
const OTHER_BINDINGS: usize = 10;
const MOST_SHARDS: usize = 16;

/// What lowering must know of an adapter.
#[derive(Clone, Copy)]
struct Traits {
    features: Features,
    /// The least and the most. A shader may be given any between them.
    subgroup_sizes: [usize; 2],
    matrix_side: Option<usize>,
    binding_bytes: usize,
    /// The most buffers that a pool is spread over.
    most_shards: usize,
}

impl Traits {
    fn new(adapter: &Adapter, features: Features) -> Self {
        let (info, limits) = (adapter.raw.get_info(), adapter.raw.limits());
        Self {
            features,
            subgroup_sizes: [info.subgroup_min_size, info.subgroup_max_size].map(|size| size as usize),
            matrix_side: adapter.matrix_side().filter(|_| features.matrices),
            // Larger allocations fail on some drivers long before their memory is full.
            binding_bytes: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 30) as usize,
            most_shards: (limits.max_storage_buffers_per_shader_stage as usize)
                .saturating_sub(OTHER_BINDINGS)
                .clamp(1, MOST_SHARDS),
        }
    }
}

impl Adapter {
    /// The most of its memory that some stages of a plan take, once their caches are full. It fails if they cannot be
    /// bound. The adapter is not opened for this.
    pub fn footprint(&self, features: Features, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<u64> {
        let traits = Traits::new(self, features);
        let blueprint = lower::lower(&traits, plan, stages, limits)?;
        let pools = || blueprint.pools.iter().map(|pool| (pool.page_bytes * limits.count(pool.store)) as u64);
        // While a pool grows, one of its buffers is held twice.
        let growing = pools().max().unwrap_or(0).min(traits.binding_bytes as u64);
        let buffers = blueprint.buffers.iter().map(|buffer| buffer.bytes()).chain(blueprint.step.transit_bytes(limits));
        Ok(buffers.map(|bytes| bytes as u64).chain(pools()).sum::<u64>() + growing)
    }
}

/// An open GPU, with one set of kernels.
#[derive(Clone)]
pub struct GpuDevice {
    context: Arc<Context>,
    traits: Traits,
    threads: usize,
    is_timed: bool,
}

impl GpuDevice {
    /// `threads` of the CPU pack the weights. A timed device gives the time of each op in its profiles, and is slower.
    pub fn open(adapter: &Adapter, features: Features, threads: usize, is_timed: bool) -> Result<Self> {
        adapter.check()?;
        adapter.check_features(features)?;
        let has_clock = adapter.raw.features().contains(wgpu::Features::TIMESTAMP_QUERY);
        ensure!(has_clock || !is_timed, InvalidInput, "{} cannot time its ops; drop --profile", adapter.name);
        let context = Arc::new(Context::open(adapter, features, is_timed)?);
        Ok(Self { context, traits: Traits::new(adapter, features), threads, is_timed })
    }

    /// The kernels in use.
    pub fn features(&self) -> Features {
        self.traits.features
    }

    /// Checks that its driver gets some small products right.
    pub fn try_out(&self) -> Result<()> {
        trial::run(self)
    }
}

impl Device for GpuDevice {
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>> {
        let blueprint = lower::lower(&self.traits, plan, stages, limits)?;
        Ok(Box::new(segment::GpuSegment::new(self, blueprint, limits)?))
    }
}

#[cfg(test)]
mod tests;
