//! Log-probabilities. They are the model's own, from before any bias, penalty, mask or temperature.

use tokenmill_cpu::logits::{keep_largest, log_total};

use crate::{Candidate, Odds};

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
