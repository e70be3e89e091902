//! The scheduler's output: the batch for one forward pass, and each sequence's part in it.

use tokenmill_core::{Batch, TreeShape};

/// One sequence's part in a step.
pub(crate) struct ScheduledSeq {
    /// Its index among the scheduler's sequences.
    pub index: usize,
    /// How many of its tokens the step computes.
    pub rows: usize,
    /// How many of the last of those need logits.
    pub output_rows: usize,
    /// The draft tokens that the step verifies after those rows.
    pub draft: Draft,
    /// The index of the last draft token that was accepted, if any was.
    pub last_accepted: Option<usize>,
}

impl ScheduledSeq {
    pub fn new(index: usize, rows: usize, output_rows: usize) -> Self {
        Self { index, rows, output_rows, draft: Draft::default(), last_accepted: None }
    }

    /// How many of the draft tokens were accepted.
    pub fn accepted(&self) -> usize {
        self.last_accepted.map_or(0, |index| self.draft.shape.depth(index))
    }
}

/// Draft tokens that form a chain or a tree.
#[derive(Default)]
pub(crate) struct Draft {
    /// In depth-first order.
    pub tokens: Vec<u32>,
    pub shape: TreeShape,
}

impl Draft {
    pub fn chain(tokens: Vec<u32>) -> Self {
        Self { shape: TreeShape::chain(tokens.len()), tokens }
    }

    /// The tokens from the first level down to the one at `index`.
    pub fn path_to(&self, index: usize) -> Vec<u32> {
        let mut path = Vec::from_iter(self.shape.path_from(index).map(|index| self.tokens[index]));
        path.reverse();
        path
    }
}

#[derive(Default)]
pub(crate) struct Step {
    pub batch: Batch,
    /// In the order of the batch's spans.
    pub scheduled: Vec<ScheduledSeq>,
}

impl Step {
    pub fn is_empty(&self) -> bool {
        self.scheduled.is_empty()
    }

    /// Each sequence's part with its rows of `outputs`. The rows of its draft tokens come last.
    pub fn with_outputs<'a>(&self, outputs: &'a [f32]) -> impl Iterator<Item = (&ScheduledSeq, Vec<&'a [f32]>)> {
        let row_width = outputs.len() / self.batch.output_rows().len().max(1);
        let mut rows = outputs.chunks_exact(row_width.max(1));
        self.scheduled
            .iter()
            .map(move |seq| (seq, rows.by_ref().take(seq.output_rows + seq.draft.tokens.len()).collect()))
    }

    /// Whether every sequence in the step decodes, so that there is no prefill in it.
    pub fn is_decode_only(&self) -> bool {
        !self.is_empty() && self.scheduled.iter().all(|seq| seq.rows == 1 && seq.output_rows == 1)
    }
}
