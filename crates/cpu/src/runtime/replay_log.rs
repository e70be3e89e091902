//! [`StateReplayLog`]: lets speculative decoding work with recurrent state, which cannot be rolled back.
//!
//! Speculative rows leave the state unchanged, and their inputs to each recurrent op are logged. The rows that are
//! accepted are then replayed from the log to advance the state.

use std::ops::Range;

use tokenmill_core::{Batch, Limits, Result, SeqState, error};

use super::buffer::Buffer;

/// The floats that a segment's log needs for each row.
#[derive(Default)]
pub(crate) struct ReplayWidths {
    /// The total width of the inputs of all its recurrent ops.
    pub inputs: usize,
    /// The width of the widest output.
    pub output: usize,
}

pub(crate) struct StateReplayLog {
    /// One input after another, each with room for `capacity` rows.
    inputs: Buffer<f32>,
    /// The most speculative rows in a batch.
    capacity: usize,
    /// For each span of the latest batch: its slot, and where its speculative rows are in each logged input.
    spans: Vec<(u32, Range<usize>)>,
    /// The batch of a replay, and placeholder tokens for it.
    batch: Batch,
    tokens: Vec<u32>,
    discard: Buffer<f32>,
}

/// What is needed to replay the accepted rows of one sequence.
pub(crate) struct Replay<'a> {
    pub batch: &'a Batch,
    pub logged: LoggedRows<'a>,
    /// Room for the outputs, which nothing reads.
    pub discard: &'a mut [f32],
}

/// Some rows of every logged input.
pub(crate) struct LoggedRows<'a> {
    inputs: &'a [f32],
    capacity: usize,
    rows: Range<usize>,
}

impl LoggedRows<'_> {
    /// The rows of the input that was [recorded](StateReplayLog::record) at `column`.
    pub fn input(&self, column: usize, width: usize) -> &[f32] {
        &self.inputs[column * self.capacity..][self.rows.start * width..self.rows.end * width]
    }
}

impl StateReplayLog {
    pub fn bytes(widths: &ReplayWidths, limits: &Limits) -> usize {
        4 * limits.speculative_rows * (widths.inputs + widths.output)
    }

    pub fn new(widths: &ReplayWidths, limits: &Limits) -> Result<Self> {
        let capacity = limits.speculative_rows;
        Ok(Self {
            inputs: Buffer::new(capacity * widths.inputs)?,
            discard: Buffer::new(capacity * widths.output)?,
            capacity,
            spans: Vec::with_capacity(limits.sequences),
            batch: Batch::default(),
            tokens: vec![0; capacity],
        })
    }

    /// Starts the log of a new batch.
    pub fn begin(&mut self, batch: &Batch) {
        self.spans.clear();
        self.spans.extend(batch.speculative());
    }

    /// Logs the speculative rows of one input. `column` is the total width of the inputs that come before it.
    pub fn record(&mut self, batch: &Batch, column: usize, width: usize, input: &[f32]) {
        for (span, (_, logged)) in batch.spans().iter().zip(&self.spans) {
            let [_, rows] = span.committed_and_speculative();
            let log = &mut self.inputs[column * self.capacity..];
            log[logged.start * width..logged.end * width].copy_from_slice(&input[rows.start * width..rows.end * width]);
        }
    }

    /// Takes the first `rows` speculative rows of a slot out of the log.
    pub fn replay(&mut self, slot: u32, rows: usize) -> Result<Replay<'_>> {
        let index = self.spans.iter().position(|(own, logged)| *own == slot && (1..=logged.len()).contains(&rows));
        let index = index.ok_or_else(|| error!(Runtime, "slot {slot} has no {rows} draft tokens to accept"))?;
        let (_, logged) = self.spans.swap_remove(index);
        self.batch.clear();
        // A span that starts at 0 would reset the slot. Any other start will do.
        self.batch.push_with_state(1, &self.tokens[..rows], &[], 0, SeqState { slot, ..SeqState::default() });
        let logged =
            LoggedRows { inputs: &self.inputs, capacity: self.capacity, rows: logged.start..logged.start + rows };
        Ok(Replay { batch: &self.batch, logged, discard: &mut self.discard })
    }
}
