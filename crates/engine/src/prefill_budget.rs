//! The budget for chunked prefill: how many prompt tokens may share a step with decoding, so that the inter-token
//! latency stays low while a long prompt is processed.
//!
//! Chunking never changes a result, so the budget is free to adapt to measured times.

use std::time::Duration;

use tokenmill_core::Batch;

/// How long a step that mixes prefill with decoding should take.
pub(crate) const TARGET_STEP_TIME: Duration = Duration::from_millis(250);

/// A smaller chunk would take about as long, since the weights must be read all the same.
const MIN_CHUNK_ROWS: usize = 16;

/// About the position at which attention costs a small model as much as its weights do.
const COST_DOUBLING_POSITION: f64 = 2048.0;

/// How much prefill may share a step with decoding. The default starts small, and adapts to the times of steps.
#[derive(Clone, Copy)]
pub struct PrefillBudget {
    /// The work that fits the target time, in rows at position 0.
    work: f64,
}

fn row_cost(position: usize) -> f64 {
    1.0 + position as f64 / COST_DOUBLING_POSITION
}

fn batch_cost(batch: &Batch) -> f64 {
    batch.spans().iter().map(|span| span.rows.len() as f64 * row_cost(span.start)).sum()
}

impl Default for PrefillBudget {
    fn default() -> Self {
        Self { work: 2.0 * MIN_CHUNK_ROWS as f64 }
    }
}

impl PrefillBudget {
    /// Favours throughput over latency, since full steps read the weights fewer times. It never adapts.
    pub const UNLIMITED: Self = Self { work: f64::INFINITY };

    /// Adapts to the time of a step that had prefill in it.
    pub(crate) fn observe(&mut self, batch: &Batch, time: Duration) {
        let has_enough_prefill = batch.tokens().len() >= batch.spans().len() + MIN_CHUNK_ROWS / 2;
        if self.work.is_finite() && has_enough_prefill {
            self.work = batch_cost(batch) * TARGET_STEP_TIME.div_duration_f64(time.max(Duration::from_micros(1)));
        }
    }

    /// How many rows of a prompt may join the batch, from `position` on.
    pub(crate) fn rows(&self, batch: &Batch, position: usize) -> usize {
        let affordable = ((self.work - batch_cost(batch)) / row_cost(position)) as usize;
        let prefill_rows = batch.tokens().len() - batch.spans().len();
        affordable.max(MIN_CHUNK_ROWS.saturating_sub(prefill_rows))
    }
}
