//! The cost model of speculative decoding. It measures what more rows in a step cost, and picks the draft lengths that
//! give the most tokens per second.

use std::{array, f64::consts::LN_2, time::Duration};

/// The logarithm of how much longer a step takes with each doubling of its rows, before any step has been timed. A step
/// is bound by memory bandwidth at first, and then by compute.
const PRIOR_SLOPES: [f64; 8] = [0.06, 0.15, 0.35, 0.55, 0.65, LN_2, LN_2, LN_2];

/// The assumed time of one pass of a draft head or a draft model, relative to a step of one row.
const PRIOR_DRAFT_COST: f64 = 0.1;

/// The share of a prediction's error that one step corrects.
const LEARNING_RATE: f64 = 0.1;

/// Errors are clipped to this, since a busy machine has stalls.
const MAX_ERROR: f64 = 0.25;

/// How far each step moves the estimates back to their priors. One that is wrongly high would otherwise stop
/// speculation, and never be measured again.
const DECAY_TO_PRIOR: f64 = 0.002;

/// Speculation must promise this speedup, since the model is rough.
const MIN_SPEEDUP: f64 = 1.05;

/// A draft token that is less likely to be accepted would save less than the error in any measured cost.
const MIN_ACCEPTANCE: f64 = 0.12;

#[derive(Clone, Copy)]
struct TimedStep {
    rows: usize,
    seconds: f64,
}

pub(super) struct CostModel {
    /// The current estimates of what [`PRIOR_SLOPES`] assumes.
    slopes: [f64; PRIOR_SLOPES.len()],
    /// The previous step, if it only decoded. Only consecutive steps are compared, because times drift.
    previous: Option<TimedStep>,
    /// The seconds of a step of one row.
    one_row_seconds: Option<f64>,
    /// The seconds of one pass of the drafter.
    draft_seconds: Option<f64>,
}

impl Default for CostModel {
    fn default() -> Self {
        Self { slopes: PRIOR_SLOPES, previous: None, one_row_seconds: None, draft_seconds: None }
    }
}

/// How much of each doubling lies below `rows`, from 0 to 1.
fn doublings(rows: usize) -> [f64; PRIOR_SLOPES.len()] {
    array::from_fn(|doubling| ((rows as f64).log2() - doubling as f64).clamp(0.0, 1.0))
}

/// Updates a moving average, which follows a falling time quickly and a rising one slowly.
fn smooth(mean: &mut Option<f64>, time: f64) {
    *mean = Some(mean.map_or(time, |mean| mean + 0.3 * (time - mean).min(MAX_ERROR * mean)));
}

impl CostModel {
    /// The time of a step, relative to a step of one row.
    fn step_cost(&self, rows: usize) -> f64 {
        doublings(rows).iter().zip(self.slopes).map(|(share, slope)| share * slope).sum::<f64>().exp()
    }

    /// Takes note of a step with prefill, whose time says nothing about decoding.
    pub fn observe_prefill(&mut self) {
        self.previous = None;
    }

    /// Learns from a decode-only step.
    pub fn observe_decode(&mut self, rows: usize, time: Duration) {
        let step = TimedStep { rows, seconds: time.as_secs_f64().max(1e-9) };
        let previous = self.previous.replace(step).unwrap_or(step);
        let one_row_seconds = step.seconds / self.step_cost(rows);
        let predicted_previous = one_row_seconds * self.step_cost(previous.rows);
        let error = (predicted_previous / previous.seconds).ln().clamp(-MAX_ERROR, MAX_ERROR);

        let now = doublings(rows);
        let before = doublings(previous.rows);
        for (index, slope) in self.slopes.iter_mut().enumerate() {
            let correction = LEARNING_RATE * error * (now[index] - before[index]);
            let decay = DECAY_TO_PRIOR * (PRIOR_SLOPES[index] - *slope);
            *slope = (*slope + (correction + decay)).clamp(0.0, LN_2);
        }
        smooth(&mut self.one_row_seconds, one_row_seconds);
        if let Some(seconds) = &mut self.draft_seconds {
            *seconds += DECAY_TO_PRIOR * (PRIOR_DRAFT_COST * one_row_seconds - *seconds);
        }
    }

    /// Learns from a pass in which a draft head or a draft model drafted one token for each of its sequences.
    pub fn observe_draft_pass(&mut self, time: Duration) {
        smooth(&mut self.draft_seconds, time.as_secs_f64());
    }

    /// The draft length for each sequence of a step, with at most `free_rows` draft tokens in all.
    ///
    /// `acceptance_probs` has, for each sequence, the probability that its draft is accepted up to each token. Tokens
    /// are added most probable first, and the point with the most expected tokens for its cost wins.
    pub fn best_lengths(
        &self,
        acceptance_probs: &[Vec<f64>],
        free_rows: usize,
        drafting_takes_time: bool,
    ) -> Vec<usize> {
        let mut candidates = Vec::new();
        for (index, probabilities) in acceptance_probs.iter().enumerate() {
            candidates.extend(
                probabilities
                    .iter()
                    .filter(|&&probability| probability >= MIN_ACCEPTANCE)
                    .map(|&probability| (probability, index)),
            );
        }
        candidates.sort_by(|(a, _), (b, _)| b.total_cmp(a));
        let pass_cost = match (self.draft_seconds, self.one_row_seconds) {
            _ if !drafting_takes_time => 0.0,
            (Some(draft), Some(one_row)) => draft / one_row,
            _ => PRIOR_DRAFT_COST,
        };

        let mut lengths = vec![0; acceptance_probs.len()];
        let mut rows = acceptance_probs.len();
        let mut expected_tokens = rows as f64;
        let mut passes = 0;
        let mut best_rate = MIN_SPEEDUP * expected_tokens / self.step_cost(rows);
        let mut best_lengths = lengths.clone();
        for (probability, index) in candidates.into_iter().take(free_rows) {
            lengths[index] += 1;
            rows += 1;
            expected_tokens += probability;
            passes = passes.max(lengths[index]);
            let rate = expected_tokens / (self.step_cost(rows) + passes as f64 * pass_cost);
            if rate > best_rate {
                best_rate = rate;
                best_lengths.clone_from(&lengths);
            }
        }
        best_lengths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The total draft length that the cost model picks, after it has timed steps of many sizes. `milliseconds` gives
    /// the time of a step from its rows, and `acceptance` is the probability that a draft token is accepted.
    fn total_draft_len(
        milliseconds: fn(usize) -> usize,
        draft_milliseconds: Option<u64>,
        acceptance: f64,
        sequences: usize,
    ) -> usize {
        let mut costs = CostModel::default();
        for rows in (0..900).map(|step| [1, 16, 2, 8, 32, 4, 3][step % 7]) {
            costs.observe_decode(rows, Duration::from_millis(milliseconds(rows) as u64));
            if let Some(time) = draft_milliseconds {
                costs.observe_draft_pass(Duration::from_millis(time));
            }
        }
        let acceptance_probs = vec![Vec::from_iter((1..=15).map(|len| acceptance.powi(len))); sequences];
        costs.best_lengths(&acceptance_probs, 32 - sequences, draft_milliseconds.is_some()).iter().sum()
    }

    #[test]
    fn drafts_are_only_as_long_as_is_worthwhile() {
        // Up to four rows take the time of one.
        let typical = |rows: usize| 25 * rows.max(4);
        assert_eq!(total_draft_len(typical, None, 0.7, 1), 3);
        assert_eq!(total_draft_len(typical, None, 0.01, 1), 0);
        assert_eq!(total_draft_len(typical, None, 0.9, 8), 0);
        assert_eq!(total_draft_len(typical, Some(10), 0.8, 1), 3);
        assert_eq!(total_draft_len(typical, Some(90), 0.8, 1), 0);

        let compute_bound = |rows| 100 * rows;
        assert_eq!(total_draft_len(compute_bound, None, 0.9, 1), 0);

        let memory_bound = |_| 100;
        assert!(total_draft_len(memory_bound, None, 0.9, 1) > 12);
    }
}
