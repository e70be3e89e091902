//! A lowered segment as data: its buffers and its dispatches. Building a graph allocates nothing on the GPU, so it is
//! also used to work out what would fit.

use std::sync::Arc;

use tokenmill_core::{CacheKind, Limits, RopeConfig, Rows, ValueShape, Weight};

use crate::{pack::WeightRows, shader::Kernel, step_inputs::StepShape};

/// An index into [`Graph::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BufferId(pub usize);

/// The buffer that describes the batch.
pub(crate) const BATCH: BufferId = BufferId(0);

/// What a buffer holds when it is created.
pub(crate) enum BufferInit<'a> {
    /// This many zero bytes.
    Zeros(usize),
    Words(Vec<u32>),
    Weights(Vec<WeightRows<'a>>),
}

impl BufferInit<'_> {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Zeros(bytes) => *bytes,
            Self::Words(words) => 4 * words.len(),
            Self::Weights(runs) => runs.iter().map(WeightRows::bytes).sum(),
        }
    }
}

/// The pages of one KV cache, or the slots of one recurrent op. The buffers start out empty and grow on demand.
#[derive(Clone)]
pub(crate) struct Pool {
    pub kind: CacheKind,
    pub page_bytes: usize,
    /// The number of pages in a full shard.
    pub shard_pages: usize,
    /// The buffers that the pages are spread over, because one binding has a limited size.
    pub shards: Vec<BufferId>,
}

/// The grid of a dispatch in one step. If it has no workgroups, the dispatch is skipped.
#[derive(Clone, Copy, Default)]
pub(crate) struct Launch {
    pub groups: [usize; 3],
    /// The bytes of weights and cache that the dispatch reads, each counted once. This is only for profiles.
    pub bytes: usize,
    /// An upper bound on the work of a matmul or of attention, by which steps are cut into submissions. It is 0 for the
    /// other kernels, whose work is small beside theirs.
    pub flops: u64,
}

/// A kernel, and the function that sizes its grid for a step.
pub(crate) struct Dispatch {
    pub name: &'static str,
    pub kernel: Kernel,
    pub launch: Box<dyn Fn(&StepShape) -> Launch + Send>,
}

/// An input that the CPU uploads for each step.
#[derive(Clone)]
pub(crate) enum InputSource {
    Batch,
    /// The output of the previous segment.
    Input(ValueShape),
    InputEmbeds,
    /// The packed embedding row of each token. The table itself stays in its file, since a step needs so little of it.
    Embeddings(Weight),
    /// The RoPE cosines and sines for each row. They come from the CPU, because a GPU's are too imprecise at large
    /// angles.
    Angles(Arc<RopeConfig>),
}

/// The part of a graph that runs as a whole, between an upload and a readback.
#[derive(Default)]
pub(crate) struct Subgraph {
    pub sources: Vec<(InputSource, BufferId)>,
    pub dispatches: Vec<Dispatch>,
    /// The values that are read back to the CPU.
    pub results: Vec<(ValueShape, BufferId)>,
}

/// The sizes of the staging buffers through which a subgraph's data reaches and leaves the GPU.
pub(crate) struct StagingBytes {
    pub upload: usize,
    pub readback: usize,
}

impl Subgraph {
    /// The staging memory that the largest step needs.
    pub fn staging_bytes(&self, limits: &Limits) -> StagingBytes {
        let largest = StepShape::largest(limits);
        StagingBytes {
            upload: self.sources.iter().map(|(source, _)| source.bytes(&largest, limits).next_multiple_of(16)).sum(),
            readback: self.results.iter().map(|(shape, _)| largest.bytes(*shape)).sum(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Graph<'a> {
    pub buffers: Vec<BufferInit<'a>>,
    pub pools: Vec<Pool>,
    /// The forward pass.
    pub step: Subgraph,
    /// The draft head for speculative decoding, if this segment has it.
    pub draft: Option<Subgraph>,
    /// Replays accepted speculative rows through the recurrent ops, to advance a slot's state.
    pub replay: Subgraph,
}

/// The index into `Batch.counts` of `common.wgsl` that holds the number of such rows.
pub(crate) fn count_index(rows: Rows) -> usize {
    match rows {
        Rows::All => 0,
        Rows::Output => 1,
        Rows::InputEmbeds => 2,
    }
}
