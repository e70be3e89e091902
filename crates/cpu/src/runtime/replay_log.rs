//! Notes what recurrent ops were given in a step's tentative rows, so that the rows that are kept can be played again.

use std::ops::Range;

use tokenmill_core::{Batch, Limits, Result, SeqState, error};

use super::buffer::Buffer;

/// What a segment's journal must hold for each row.
#[derive(Default)]
pub(crate) struct ReplayWidths {
    /// The inputs of all its recurrent ops.
    pub inputs: usize,
    /// The widest output of any.
    pub output: usize,
}

pub(crate) struct StateReplayLog {
    /// Input after input, each with room for the most tentative rows.
    notes: Buffer<f32>,
    capacity: usize,
    /// The slot of each span of the latest step, and where its rows are in each input's notes.
    spans: Vec<(u32, Range<usize>)>,
    replay: Batch,
    tokens: Vec<u32>,
    /// It takes the outputs of a replay, which nothing reads.
    discard: Buffer<f32>,
}

/// Some rows of the notes.
pub(crate) struct LoggedRows<'a> {
    notes: &'a [f32],
    capacity: usize,
    rows: Range<usize>,
}

impl LoggedRows<'_> {
    pub fn input(&self, column: usize, width: usize) -> &[f32] {
        &self.notes[column * self.capacity..][self.rows.start * width..self.rows.end * width]
    }
}

impl StateReplayLog {
    pub fn bytes(widths: &ReplayWidths, limits: &Limits) -> usize {
        4 * limits.speculative_rows * (widths.inputs + widths.output)
    }

    pub fn new(widths: &ReplayWidths, limits: &Limits) -> Result<Self> {
        let (capacity, spans) = (limits.speculative_rows, Vec::with_capacity(limits.sequences));
        let (notes, discard) = (Buffer::new(capacity * widths.inputs)?, Buffer::new(capacity * widths.output)?);
        Ok(Self { notes, capacity, spans, replay: Batch::default(), tokens: vec![0; capacity], discard })
    }

    pub fn begin(&mut self, batch: &Batch) {
        self.spans.clear();
        self.spans.extend(batch.speculative());
    }

    /// `column` is the width of all the inputs that come before this one.
    pub fn note(&mut self, batch: &Batch, column: usize, width: usize, input: &[f32]) {
        for (span, (_, noted)) in batch.spans().iter().zip(&self.spans) {
            let ([_, rows], notes) = (span.committed_and_speculative(), &mut self.notes[column * self.capacity..]);
            notes[noted.start * width..noted.end * width].copy_from_slice(&input[rows.start * width..rows.end * width]);
        }
    }

    /// A batch of the first `rows` that were tentative in a slot, their inputs, and room for outputs.
    pub fn replay<'a>(&'a mut self, slot: u32, rows: usize) -> Result<(&'a Batch, LoggedRows<'a>, &'a mut [f32])> {
        let noted = self.spans.iter().position(|(own, noted)| *own == slot && (1..=noted.len()).contains(&rows));
        let noted = noted.ok_or_else(|| error!(Runtime, "slot {slot} has no {rows} tentative rows to keep"))?;
        let (first, capacity, notes) = (self.spans.swap_remove(noted).1.start, self.capacity, &self.notes);
        self.replay.clear();
        // Any start but 0 leaves the slot as it is.
        self.replay.push_with_state(1, &self.tokens[..rows], &[], 0, SeqState { slot, ..SeqState::default() });
        Ok((&self.replay, LoggedRows { notes, capacity, rows: first..first + rows }, &mut self.discard))
    }
}
