//! The cost model of speculative decoding. It measures what more rows in a step cost, and prices them in tokens.
//!
//! A step is bound by memory bandwidth at first and then by compute, with jumps where the kernels change their tiles. So
//! each number of rows has an estimate of its own. All times also drift together, with the length of the context and the
//! load on the machine. A Kalman filter over the logarithms of the times tells the two apart.

use std::{array, time::Duration};

use super::MAX_DRAFT;

/// The numbers of rows that have an estimate. Those between them are interpolated.
const KNOTS: [usize; 22] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 20, 24, 32, 48, 64, 256];

/// The filter's state has each knot's deviation from the prior curve, and then the level that all times share.
const LEVEL: usize = KNOTS.len();
const STATES: usize = LEVEL + 1;

/// The rows at which compute is assumed to take as long as reading the weights, before any step has been timed.
const PRIOR_KNEE: f64 = 6.0;

/// The variance of the logarithm of that number.
const KNEE_VARIANCE: f64 = 0.4;

/// The variance that the curve gains apart from that, as the rows grow by a factor of e. In an MoE model, for one, each row
/// reads more experts.
const CURVE_VARIANCE: f64 = 0.04;

/// The variance of one measurement.
const NOISE_VARIANCE: f64 = 0.004;

/// The variance that the level gains with each step, and when the batch changes.
const DRIFT_VARIANCE: f64 = 0.0002;
const NEW_BATCH_VARIANCE: f64 = 100.0;

/// Errors are clipped to this many standard deviations, since a busy machine has stalls.
const MAX_ERROR: f64 = 2.5;

/// How far each step moves the curve back to its prior. What was measured long ago is thus measured again.
const DECAY_TO_PRIOR: f64 = 0.0002;

/// A time is taken to be this many standard deviations below its estimate, so that one in doubt gets tried.
const OPTIMISM: f64 = 0.5;

/// Every price is relative to a plain step, so one is run after this many steps with drafts. The gap starts short, and
/// grows by the factor each time.
const FIRST_PLAIN_GAP: usize = 2;
const PLAIN_GAP_GROWTH: usize = 3;
const MAX_PLAIN_GAP: usize = 80;

/// The assumed time of one pass of a draft head or a draft model, relative to a plain step.
const PRIOR_PASS_COST: f64 = 0.1;

/// How far each step moves the measured time of such a pass back to that.
const PASS_DECAY: f64 = 0.002;

/// The weight that earlier steps keep with each new one, in the measured speedup.
const SPEEDUP_DECAY: f64 = 0.93;

/// Draft rows must promise this speedup, since the model is rough.
const MIN_SPEEDUP: f64 = 1.05;

/// In a large batch, rows cost this much more. Their time delays every sequence, and their tokens help only a few.
const BATCH_MARKUP: f64 = 0.4;

type Vector = [f64; STATES];

/// The draft rows that a step may have, and their prices. A price is the tokens that the same time would give in other
/// steps, so a draft pays if it is expected to give more.
pub(super) struct RowBudget {
    /// The price of no row, of one row, of two rows, and so on.
    prices: Vec<f64>,
    /// The price of one pass of a draft head or a draft model.
    pub pass_price: f64,
    pub rows_per_sequence: usize,
}

impl RowBudget {
    /// So many rows for each sequence, which are taken however unlikely their tokens are.
    pub fn fixed(sequences: usize, rows_per_sequence: usize) -> Self {
        let prices = (0..=sequences * rows_per_sequence).map(|rows| -(rows as f64)).collect();
        Self { prices, pass_price: 0.0, rows_per_sequence }
    }

    /// The most draft rows in the step.
    pub fn rows(&self) -> usize {
        self.prices.len() - 1
    }

    pub fn price(&self, rows: usize) -> f64 {
        self.prices[rows]
    }

    /// The lowest average price of any further rows, once `rows` are taken. Tokens that are less likely cannot pay.
    pub fn break_even(&self, rows: usize) -> f64 {
        let average = |more: usize| (self.price(rows + more) - self.price(rows)) / more as f64;
        (1..=self.rows() - rows).map(average).fold(f64::INFINITY, f64::min)
    }
}

#[derive(Clone, Copy)]
struct StepSize {
    sequences: usize,
    rows: usize,
}

pub(super) struct CostModel {
    mean: Vector,
    covariance: Box<[Vector; STATES]>,
    prior_covariance: Box<[Vector; STATES]>,
    /// The previous step, if it only decoded.
    previous: Option<StepSize>,
    /// How many steps in a row have had drafts, and how many may.
    drafting_steps: usize,
    plain_gap: usize,
    /// The time of one pass of a draft head or a draft model, relative to a plain step.
    pass_cost: f64,
    /// The passes since the previous step, and their seconds.
    passes: usize,
    pass_seconds: f64,
    /// Decaying sums of the tokens and of the time of recent steps, both relative to plain steps.
    recent_tokens: f64,
    recent_cost: f64,
}

/// The share of a step's time that is assumed to go on compute.
fn compute_share(rows: usize) -> f64 {
    1.0 / (1.0 + (PRIOR_KNEE / rows as f64).powi(2))
}

/// The logarithm of the assumed time of a step, relative to the time of reading the weights.
fn prior_log_time(rows: usize) -> f64 {
    (rows as f64 / PRIOR_KNEE).hypot(1.0).ln()
}

/// The three states that make up the time of a step, with their weights.
fn terms(rows: usize) -> [(usize, f64); 3] {
    let upper = KNOTS.partition_point(|&knot| knot < rows).clamp(1, KNOTS.len() - 1);
    let share = ((rows - KNOTS[upper - 1]) as f64 / (KNOTS[upper] - KNOTS[upper - 1]) as f64).min(1.0);
    [(upper - 1, 1.0 - share), (upper, share), (LEVEL, 1.0)]
}

impl Default for CostModel {
    fn default() -> Self {
        let between = |one: usize, other: usize| match (KNOTS.get(one), KNOTS.get(other)) {
            (Some(&one), Some(&other)) => {
                KNEE_VARIANCE * compute_share(one) * compute_share(other)
                    + CURVE_VARIANCE * (one.min(other) as f64).ln()
            }
            _ => 0.0,
        };
        let covariance = Box::new(array::from_fn(|one| array::from_fn(|other| between(one, other))));
        Self {
            mean: [0.0; STATES],
            prior_covariance: covariance.clone(),
            covariance,
            previous: None,
            drafting_steps: 0,
            plain_gap: FIRST_PLAIN_GAP,
            pass_cost: PRIOR_PASS_COST,
            passes: 0,
            pass_seconds: 0.0,
            recent_tokens: 1.0,
            recent_cost: 1.0,
        }
    }
}

impl CostModel {
    /// Takes note of a step with prefill, whose time says nothing about decoding.
    pub fn observe_prefill(&mut self) {
        self.previous = None;
    }

    /// Takes note of a pass in which a draft head or a draft model drafted one token for each of its sequences.
    pub fn observe_draft_pass(&mut self, time: Duration) {
        self.passes += 1;
        self.pass_seconds += time.as_secs_f64();
    }

    /// Learns from a decode-only step, in which `accepted` draft tokens were accepted.
    pub fn observe_decode(&mut self, sequences: usize, rows: usize, accepted: usize, time: Duration) {
        let previous = self.previous.replace(StepSize { sequences, rows });
        let is_same_batch = previous.is_some_and(|previous| previous.sequences == sequences);
        self.predict(if is_same_batch { DRIFT_VARIANCE } else { NEW_BATCH_VARIANCE });
        self.correct(rows, time.as_secs_f64().max(1e-9).ln());
        if self.drafting_steps >= self.plain_gap {
            self.plain_gap = (self.plain_gap * PLAIN_GAP_GROWTH).min(MAX_PLAIN_GAP);
        }
        self.drafting_steps = if rows > sequences { self.drafting_steps + 1 } else { 0 };

        let plain_seconds = self.log_time(sequences).exp();
        if self.passes > 0 {
            // The average follows a falling time quickly, and a rising one slowly.
            let measured = self.pass_seconds / self.passes as f64 / plain_seconds;
            self.pass_cost += 0.3 * (measured - self.pass_cost).min(self.pass_cost);
        }
        self.pass_cost += PASS_DECAY * (PRIOR_PASS_COST - self.pass_cost);
        let cost = (self.log_time(rows).exp() + self.pass_seconds) / plain_seconds;
        self.recent_cost = SPEEDUP_DECAY * self.recent_cost + cost;
        self.recent_tokens = SPEEDUP_DECAY * self.recent_tokens + 1.0 + accepted as f64 / sequences as f64;
        (self.passes, self.pass_seconds) = (0, 0.0);
    }

    /// The prices of up to `free_rows` draft rows, in a step of so many sequences.
    pub fn budget(&self, sequences: usize, free_rows: usize) -> RowBudget {
        let speedup = (self.recent_tokens / self.recent_cost).max(MIN_SPEEDUP);
        let plain_step_price = speedup * (sequences as f64 + BATCH_MARKUP * (sequences - 1) as f64);
        let known_rows = self.previous.map_or(sequences, |previous| previous.rows);
        // The larger the batch, the less there is to win by trying.
        let optimism = OPTIMISM / (sequences as f64).sqrt();
        let cost = |rows: usize| {
            let doubt = optimism * self.variance_of_ratio(rows, known_rows).sqrt();
            (self.log_time(rows) - doubt - self.log_time(sequences)).exp()
        };
        let plain_cost = cost(sequences);
        let most_rows = if self.drafting_steps < self.plain_gap { free_rows.min(sequences * MAX_DRAFT) } else { 0 };
        RowBudget {
            prices: (0..=most_rows).map(|rows| plain_step_price * (cost(sequences + rows) - plain_cost)).collect(),
            pass_price: plain_step_price * self.pass_cost,
            rows_per_sequence: MAX_DRAFT,
        }
    }

    /// The logarithm of the estimated seconds of a step.
    fn log_time(&self, rows: usize) -> f64 {
        prior_log_time(rows) + terms(rows).iter().map(|&(state, weight)| weight * self.mean[state]).sum::<f64>()
    }

    /// The covariance of one state with the logarithm of the time of a step.
    fn covariance_with(&self, state: usize, rows: usize) -> f64 {
        terms(rows).iter().map(|&(other, weight)| weight * self.covariance[state][other]).sum()
    }

    /// The covariance of the logarithms of the times of two steps.
    fn covariance_of(&self, rows: usize, other_rows: usize) -> f64 {
        terms(rows).iter().map(|&(state, weight)| weight * self.covariance_with(state, other_rows)).sum()
    }

    /// The variance of the logarithm of the ratio of those times.
    fn variance_of_ratio(&self, rows: usize, other_rows: usize) -> f64 {
        let sum = self.covariance_of(rows, rows) + self.covariance_of(other_rows, other_rows);
        (sum - 2.0 * self.covariance_of(rows, other_rows)).max(0.0)
    }

    /// The filter's prediction: the level drifts, and the curve decays to its prior.
    fn predict(&mut self, level_variance: f64) {
        let kept: Vector = array::from_fn(|state| if state == LEVEL { 1.0 } else { 1.0 - DECAY_TO_PRIOR });
        for (one, (row, prior)) in self.covariance.iter_mut().zip(self.prior_covariance.iter()).enumerate() {
            self.mean[one] *= kept[one];
            for (other, (value, prior)) in row.iter_mut().zip(prior).enumerate() {
                *value = prior + kept[one] * kept[other] * (*value - prior);
            }
        }
        self.covariance[LEVEL][LEVEL] += level_variance;
    }

    /// The filter's update, from the logarithm of the measured seconds of a step.
    fn correct(&mut self, rows: usize, measured: f64) {
        let with_states: Vector = array::from_fn(|state| self.covariance_with(state, rows));
        let variance = self.covariance_of(rows, rows) + NOISE_VARIANCE;
        let limit = MAX_ERROR * variance.sqrt();
        let error = (measured - self.log_time(rows)).min(limit).max(-limit);
        for (one, row) in self.covariance.iter_mut().enumerate() {
            self.mean[one] += with_states[one] / variance * error;
            for (value, other) in row.iter_mut().zip(with_states) {
                *value -= with_states[one] * other / variance;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rows that one sequence settles on, if each draft token is half as likely as the one before it.
    fn usual_rows(milliseconds: impl Fn(f64) -> f64) -> usize {
        let mut costs = CostModel::default();
        let mut counts = [0; MAX_DRAFT + 2];
        for step in 0..400u32 {
            let budget = costs.budget(1, MAX_DRAFT);
            let gain = |rows: usize| 1.0 - 0.5f64.powi(rows as i32) - budget.price(rows);
            let drafted = (0..=budget.rows()).max_by(|&one, &other| gain(one).total_cmp(&gain(other))).unwrap();
            // The machine slows down steadily, and stalls now and then.
            let load = (1.0 + f64::from(step) / 200.0) * if step % 37 == 36 { 5.0 } else { 1.0 };
            let time = Duration::from_secs_f64(milliseconds(1.0 + drafted as f64) * load / 1000.0);
            costs.observe_decode(1, 1 + drafted, drafted.min(step.trailing_zeros() as usize), time);
            counts[1 + drafted] += 1;
        }
        (0..counts.len()).max_by_key(|&rows| counts[rows]).unwrap()
    }

    #[test]
    fn drafts_fill_the_rows_that_are_free_and_no_others() {
        assert_eq!(usual_rows(|rows| 10.0 * rows), 1);
        assert_eq!(usual_rows(|rows| 3.0 + 7.0 * rows), 1);
        assert_eq!(usual_rows(|rows| 10.0 * (rows / 2.0).ceil()), 2);
        assert!((3..=4).contains(&usual_rows(|rows| 10.0 * (rows / 4.0).ceil())));
    }
}
