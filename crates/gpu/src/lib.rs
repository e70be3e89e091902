//! The GPU device: WGSL kernels that wgpu runs on Vulkan, Metal and DirectX 12. `docs/gpu.md` describes them.
//!
//! `lower` turns a plan into a `graph` of buffers and dispatches. A `segment` allocates that graph on the GPU, and runs
//! each step as a `command_program`, in `submissions` of bounded work.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod adapter;
mod command_program;
mod completion;
mod context;
mod graph;
mod lower;
mod native;
mod pack;
mod pools;
mod segment;
mod shader;
mod step_inputs;
mod submissions;
mod timer;

use std::{ops::Range, sync::Arc};

use tokenmill_core::{Device, Limits, Op, OptionName, Plan, Result, Segment, Weight, error};

pub use adapter::{Adapter, Features, Kind};
use context::Context;
pub use shader::kernels_version;

/// The most buffers that a kernel binds in addition to the shards of a cache pool.
const OTHER_BINDINGS: usize = 10;
const MAX_SHARDS: usize = 16;

/// The most work in one submission, for a card or Apple silicon and for any other GPU. Even the slowest of each kind
/// should finish it within a second. The first is also llama.cpp's limit.
const FAST_SUBMISSION_FLOPS: u64 = 200_000_000_000;
const SLOW_SUBMISSION_FLOPS: u64 = 20_000_000_000;

/// The properties of an adapter that lowering depends on.
#[derive(Clone, Copy)]
struct Capabilities {
    features: Features,
    /// The driver may run a shader with any subgroup size up to this.
    max_subgroup_size: usize,
    /// The side of the cooperative matrices (tensor core tiles), if they are used.
    matrix_side: Option<usize>,
    /// The size of the largest buffer that a shader can bind.
    binding_bytes: usize,
    /// The most buffers that a cache pool is sharded over.
    max_shards: usize,
    /// The most work in one submission.
    max_submission_flops: u64,
}

impl Capabilities {
    fn new(adapter: &Adapter, features: Features) -> Self {
        let info = adapter.raw.get_info();
        let limits = adapter.raw.limits();
        Self {
            features,
            max_subgroup_size: info.subgroup_max_size as usize,
            matrix_side: adapter.matrix_side().filter(|_| features.matrices),
            // Larger allocations fail on some drivers long before their memory is full.
            binding_bytes: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 30) as usize,
            max_shards: (limits.max_storage_buffers_per_shader_stage as usize)
                .saturating_sub(OTHER_BINDINGS)
                .clamp(1, MAX_SHARDS),
            max_submission_flops: if adapter.kind <= Kind::Unified {
                FAST_SUBMISSION_FLOPS
            } else {
                SLOW_SUBMISSION_FLOPS
            },
        }
    }
}

/// Names what keeps the GPU from running some stages of a plan, or returns `None` if it can run them.
pub fn missing_kernel(plan: &Plan, stages: Range<usize>) -> Option<String> {
    let mut ops = plan.ops(stages.clone()).chain(plan.draft_ops(&stages));
    let missing_op = ops.find_map(|(_, op)| missing_for_op(plan, op)).map(str::to_owned);
    missing_op.or_else(|| plan.weights_of(stages).into_iter().find_map(missing_for_weight))
}

fn missing_for_op(plan: &Plan, op: &Op) -> Option<&'static str> {
    const MLA: &str = "latent attention (MLA)";
    const SPARSE: &str = "sparse attention";
    match op {
        Op::Mamba2 { .. } => Some("Mamba-2"),
        Op::GroupedRmsNorm { .. } => Some("grouped RMSNorm"),
        Op::GeluTanh { .. } | Op::Clamp { .. } => Some("vision towers"),
        Op::MixStreams { .. } | Op::AddToStreams { .. } => Some("hyper-connections"),
        Op::HeadLinear { .. } | Op::ConcatHeads { .. } => Some(MLA),
        Op::Attention { cache, .. } if plan.caches[*cache].latent_size.is_some() => Some(MLA),
        Op::AddTokenType { .. } => Some("token types"),
        Op::Attention { options, .. } if options.varlen.as_ref().is_some_and(|varlen| !varlen.is_plain()) => {
            Some("bidirectional attention with a sliding window or a relative position bias")
        }
        Op::Indexer { .. } => Some(SPARSE),
        Op::Attention { options, .. } if options.selected_blocks.is_some() => Some(SPARSE),
        Op::Moe { moe, .. } if moe.experts[0].gate.is_none() => Some("ReLU² experts"),
        Op::Moe { moe, .. }
            if moe.sigmoid_routing.as_ref().is_some_and(|routing| routing.top_groups < routing.groups) =>
        {
            Some("routing by groups of experts")
        }
        _ => None,
    }
}

fn missing_for_weight(weight: &Weight) -> Option<String> {
    let dtype = weight.dtype();
    if !pack::decodes(dtype) {
        Some(format!("{dtype} weights"))
    } else if weight.column_order().is_some() {
        Some(format!("{dtype} weights with `desc_act`"))
    } else if weight.scale() != 1.0 {
        Some(format!("{dtype} weights with a scale for the whole matrix"))
    } else {
        None
    }
}

impl Adapter {
    /// The peak GPU memory that some stages of a plan use, with their caches full. Fails if they need buffers larger
    /// than the adapter can bind. This does not open the adapter.
    pub fn footprint(&self, features: Features, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<u64> {
        let capabilities = Capabilities::new(self, features);
        let graph = lower::lower(&capabilities, plan, stages, limits)?;
        let pools = || graph.pools.iter().map(|pool| (pool.page_bytes * limits.count(pool.kind)) as u64);
        // While a pool grows, the old and the new copy of one of its buffers both exist.
        let growing = pools().max().unwrap_or(0).min(capabilities.binding_bytes as u64);
        let buffers: u64 = graph.buffers.iter().map(|buffer| buffer.bytes() as u64).sum();
        let staging = graph.step.staging_bytes(limits);
        Ok(buffers + staging.upload as u64 + staging.readback as u64 + pools().sum::<u64>() + growing)
    }
}

/// An open GPU, with one set of kernels.
#[derive(Clone)]
pub struct GpuDevice {
    context: Arc<Context>,
    capabilities: Capabilities,
    threads: usize,
    is_timed: bool,
}

impl GpuDevice {
    /// Opens the adapter. `threads` CPU threads pack the weights for upload. With `is_timed`, profiles include each
    /// op's GPU time, and steps are slower.
    pub fn open(adapter: &Adapter, features: Features, threads: usize, is_timed: bool) -> Result<Self> {
        adapter.check()?;
        adapter.check_features(features)?;
        let has_clock = adapter.raw.features().contains(wgpu::Features::TIMESTAMP_QUERY);
        if is_timed && !has_clock {
            let error = error!(InvalidInput, "{} cannot time its ops", adapter.name);
            return Err(error.remedy("drop {}", &[OptionName::Profile]));
        }
        let context = Arc::new(Context::open(adapter, features, is_timed)?);
        Ok(Self { context, capabilities: Capabilities::new(adapter, features), threads, is_timed })
    }

    /// The kernels in use.
    pub fn features(&self) -> Features {
        self.capabilities.features
    }

    /// The same device with another bound on a submission's work, so that small checks can reach sliced dispatches.
    pub fn with_submission_flops(&self, max_submission_flops: u64) -> Self {
        Self { capabilities: Capabilities { max_submission_flops, ..self.capabilities }, ..self.clone() }
    }

    /// Fails if the device is lost, as after a reset by its driver. Nothing that was compiled for it can run again.
    pub fn check(&self) -> Result<()> {
        self.context.check_not_lost()
    }
}

impl Device for GpuDevice {
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>> {
        let graph = lower::lower(&self.capabilities, plan, stages, limits)?;
        Ok(Box::new(segment::GpuSegment::new(self, graph, limits)?))
    }
}

#[cfg(test)]
mod shader_tests;
