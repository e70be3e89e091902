//! Log-probabilities. They are the model's own, from before any bias, penalty, mask or temperature.

use tokenmill_cpu::logits::{keep_largest, log_total};

use crate::{Logprobs, TokenLogprob};

/// The odds of token `id` and of the `count` likeliest. `spell` gives a token's bytes.
pub(super) fn of(logits: &[f32], largest: f32, id: u32, count: usize, spell: impl Fn(u32) -> Vec<u8>) -> Logprobs {
    let (total, mut top) = (log_total(logits, largest), Vec::new());
    let candidate = |id: u32| TokenLogprob::new(id, spell(id), logits[id as usize] - largest - total);
    if count > 0 {
        keep_largest(logits, count, &mut top);
    }
    Logprobs::new(candidate(id), top.into_iter().map(|(_, id)| candidate(id)).collect())
}
