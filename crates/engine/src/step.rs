//! The scheduler's output: the batch for one forward pass, and each sequence's part in it.

use tokenmill_core::Batch;

/// One sequence's part in a step.
pub(crate) struct ScheduledSeq {
    /// Its index among the scheduler's sequences.
    pub index: usize,
    /// How many of its tokens the step computes.
    pub rows: usize,
    /// How many of the last of those need logits.
    pub output_rows: usize,
    /// The draft tokens that the step verifies after those rows.
    pub drafts: Vec<u32>,
    /// How many of the draft tokens were accepted.
    pub accepted: usize,
}

impl ScheduledSeq {
    pub fn new(index: usize, rows: usize, output_rows: usize) -> Self {
        Self { index, rows, output_rows, drafts: Vec::new(), accepted: 0 }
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

    /// Whether every sequence in the step decodes, so that there is no prefill in it.
    pub fn is_decode_only(&self) -> bool {
        !self.is_empty() && self.scheduled.iter().all(|seq| seq.rows == 1 && seq.output_rows == 1)
    }
}
