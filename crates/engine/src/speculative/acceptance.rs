//! A running estimate of the acceptance rate of draft tokens.

/// The weight that earlier outcomes keep with each new one.
const DECAY: f64 = 0.97;

/// The weight that they keep with each step that has no draft. The estimate thus drifts back to its prior, and a
/// drafter that was given up is tried again now and then.
const IDLE_DECAY: f64 = 0.98;

/// How many outcomes the prior counts for.
const PRIOR_WEIGHT: f64 = 3.0;

#[derive(Clone, Copy, Default)]
pub(super) struct AcceptanceRate {
    accepted: f64,
    drafted: f64,
}

impl AcceptanceRate {
    pub fn record(&mut self, is_accepted: bool) {
        self.accepted = self.accepted * DECAY + f64::from(is_accepted);
        self.drafted = self.drafted * DECAY + 1.0;
    }

    pub fn record_idle_step(&mut self) {
        self.accepted *= IDLE_DECAY;
        self.drafted *= IDLE_DECAY;
    }

    pub fn estimate(&self, prior: f64) -> f64 {
        (self.accepted + PRIOR_WEIGHT * prior) / (self.drafted + PRIOR_WEIGHT)
    }
}
