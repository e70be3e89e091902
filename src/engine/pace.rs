//! Sizes the prompt chunks that share a step with decoding, so that streams keep flowing while a long prompt is read.
//!
//! Chunking never changes a result, so this is free to follow the clock.

use std::time::Duration;

use tokenmill_core::Batch;

/// How long such a step should take.
pub(super) const TARGET: Duration = Duration::from_millis(250);

/// Fewer rows than this would take about as long, since the weights must be read all the same.
const FEWEST_ROWS: usize = 16;

/// About the position at which attention costs a small model as much as its weights do.
const DOUBLING_DEPTH: f64 = 2048.0;

/// The work that fits the target, in rows at position 0.
#[derive(Clone, Copy)]
pub(crate) struct Pace(f64);

fn cost(position: usize) -> f64 {
    1.0 + position as f64 / DOUBLING_DEPTH
}

fn work(batch: &Batch) -> f64 {
    batch.spans().iter().map(|span| span.rows.len() as f64 * cost(span.start)).sum()
}

impl Pace {
    /// Before anything has been timed.
    pub const CAUTIOUS: Self = Self(2.0 * FEWEST_ROWS as f64);

    /// For work that nobody watches, since full steps read the weights fewer times. It learns nothing.
    pub const UNLIMITED: Self = Self(f64::INFINITY);

    /// Learns from a step that read some of a prompt.
    pub fn observe(&mut self, batch: &Batch, time: Duration) {
        if self.0.is_finite() && batch.tokens().len() >= batch.spans().len() + FEWEST_ROWS / 2 {
            self.0 = work(batch) * TARGET.div_duration_f64(time.max(Duration::from_micros(1)));
        }
    }

    /// How many rows of a prompt that is at `position` may join the batch.
    pub fn rows(&self, batch: &Batch, position: usize) -> usize {
        let prompt_rows = batch.tokens().len() - batch.spans().len();
        (((self.0 - work(batch)) / cost(position)) as usize).max(FEWEST_ROWS.saturating_sub(prompt_rows))
    }
}
