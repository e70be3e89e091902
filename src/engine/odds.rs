//! Log-probabilities. They are the model's own, from before any bias, penalty, mask or temperature.

use wide::f32x8;

use super::sampler::keep_largest;
use crate::{Candidate, Odds};

/// The logarithm of the sum of `exp(logit - largest)`.
pub(crate) fn log_total(logits: &[f32], largest: f32) -> f32 {
    let (whole, tail) = logits.as_chunks::<8>();
    let power = |&logits: &[f32; 8]| (f32x8::from(logits) - largest).max(f32x8::splat(-80.0)).exp();
    let sums = whole.chunks(32).map(|run| run.iter().map(power).fold(f32x8::ZERO, |a, b| a + b).reduce_add());
    sums.chain(tail.iter().map(|logit| (logit - largest).exp())).map(f64::from).sum::<f64>().ln() as f32
}

pub(crate) fn log_probability(logits: &[f32], largest: f32, id: u32) -> f32 {
    logits[id as usize] - largest - log_total(logits, largest)
}

/// The odds of token `id` and of the `count` likeliest. `spell` gives a token's bytes.
pub(super) fn of(logits: &[f32], largest: f32, id: u32, count: usize, spell: impl Fn(u32) -> Vec<u8>) -> Odds {
    let (total, mut top) = (log_total(logits, largest), Vec::new());
    let candidate =
        |id: u32| Candidate { id, bytes: spell(id), log_probability: logits[id as usize] - largest - total };
    if count > 0 {
        keep_largest(logits, count, &mut top);
    }
    Odds { chosen: candidate(id), likeliest: top.into_iter().map(|(_, id)| candidate(id)).collect() }
}
