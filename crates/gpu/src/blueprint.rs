//! A segment as data: its buffers and its dispatches. Nothing of it is on the GPU yet, so it also tells what would fit.

use std::sync::Arc;

use tokenmill_core::{CacheKind, Limits, RopeConfig, Rows, ValueShape, Weight};

use crate::{feed::Shape, pack::Run, shader::Kernel};

/// It indexes [`Blueprint::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BufferId(pub usize);

/// The buffer that describes the batch.
pub(crate) const BATCH: BufferId = BufferId(0);

pub(crate) enum Contents<'a> {
    /// So many bytes.
    Zeros(usize),
    Words(Vec<u32>),
    Weights(Vec<Run<'a>>),
}

impl Contents<'_> {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Zeros(bytes) => *bytes,
            Self::Words(words) => 4 * words.len(),
            Self::Weights(runs) => runs.iter().map(Run::bytes).sum(),
        }
    }
}

/// The pages of one cache, or the slots of one recurrent op. Its buffers start out empty.
#[derive(Clone)]
pub(crate) struct Pool {
    pub store: CacheKind,
    pub page_bytes: usize,
    pub shard_pages: usize,
    pub shards: Vec<BufferId>,
}

/// What a dispatch does in some step. With no workgroups, it is left out.
#[derive(Default)]
pub(crate) struct Launch {
    pub groups: [usize; 3],
    /// Of weights and caches, counting each once.
    pub bytes: usize,
}

pub(crate) struct Dispatch {
    pub name: &'static str,
    pub kernel: Kernel,
    pub launch: Box<dyn Fn(&Shape) -> Launch + Send>,
}

/// What the CPU sends for each step.
#[derive(Clone)]
pub(crate) enum Source {
    Batch,
    /// The output of the segment before.
    Input(ValueShape),
    InputEmbeds,
    /// The packed row of each token. Tables stay in their files, since a step needs so little of them.
    Embeddings(Weight),
    /// The cosine and sine of each row's angles. A GPU's are too coarse at large ones.
    Angles(Arc<RopeConfig>),
}

/// What one submission does.
#[derive(Default)]
pub(crate) struct Program {
    pub sources: Vec<(Source, BufferId)>,
    pub dispatches: Vec<Dispatch>,
    /// What is read back.
    pub results: Vec<(ValueShape, BufferId)>,
}

impl Program {
    /// The room that its sources and its results need on their way.
    pub fn transit_bytes(&self, limits: &Limits) -> [usize; 2] {
        let most = Shape::largest(limits);
        let sent = self.sources.iter().map(|(source, _)| source.bytes(&most, limits).next_multiple_of(16));
        [sent.sum(), self.results.iter().map(|(shape, _)| most.bytes(*shape)).sum()]
    }
}

#[derive(Default)]
pub(crate) struct Blueprint<'a> {
    pub buffers: Vec<Contents<'a>>,
    pub pools: Vec<Pool>,
    pub step: Program,
    pub draft: Option<Program>,
    /// It plays kept rows into a slot.
    pub replay: Program,
}

/// The number of the batch's count for some rows.
pub(crate) fn counted(rows: Rows) -> usize {
    match rows {
        Rows::All => 0,
        Rows::Output => 1,
        Rows::InputEmbeds => 2,
    }
}
