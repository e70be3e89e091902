//! Picks a token from a row of logits: bias, penalties, bans, mask, temperature, top-k, top-p, min-p, in that order.
//!
//! Its randomness is a function of the seed and the position alone, so batching and caching cannot change it.

use std::collections::{BTreeMap, VecDeque};

use tokenmill_cpu::logits::{self, Scratch, Truncation, choose};
use tokenmill_text::GrammarMatcher;

use super::ReplyRules;

/// Sampling settings with nothing left open. A `top_k` of 0 is no limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampling {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    pub repeat_window: usize,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub seed: u64,
}

#[cfg(test)]
impl Sampling {
    /// The model's own distribution.
    pub const PLAIN: Self = Self {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repeat_penalty: 1.0,
        repeat_window: usize::MAX,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        seed: 1,
    };
}

pub(crate) struct Sampler {
    settings: Sampling,
    bias: Vec<(u32, f32)>,
    rules: Option<ReplyRules>,
    /// Ids from this on are never picked.
    limit: usize,
    /// The tokens that the repeat penalty covers, in order and by count. They are empty if there is none.
    window: VecDeque<u32>,
    repeated: BTreeMap<u32, u32>,
    /// How often the reply has each token, if that is penalized.
    generated: BTreeMap<u32, u32>,
    adjusted: Vec<f32>,
    scratch: Scratch,
}

impl Sampler {
    /// The ids in `bias` and `prompt` are within the vocabulary.
    pub fn new(settings: Sampling, bias: Vec<(u32, f32)>, prompt: &[u32]) -> Self {
        let (window, repeated, generated, adjusted, scratch) = Default::default();
        let mut sampler =
            Self { settings, bias, rules: None, limit: usize::MAX, window, repeated, generated, adjusted, scratch };
        prompt.iter().for_each(|&id| sampler.remember(id));
        sampler
    }

    pub fn below(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    pub fn with_rules(self, rules: Option<ReplyRules>) -> Self {
        Self { rules, ..self }
    }

    /// Picks the token for `position`, unless the guide allows none. The logits are finite, up to `largest`.
    pub(super) fn sample(
        &mut self,
        logits: &[f32],
        largest: f32,
        position: usize,
        guide: Option<&GrammarMatcher>,
    ) -> Option<u32> {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let Sampling { temperature, top_k, top_p, min_p, seed, .. } = self.settings;
        let (cut, share) = (Truncation { temperature, top_k, top_p, min_p }, uniform(seed, position));
        let is_plain = self.bias.is_empty() && self.repeated.is_empty() && self.generated.is_empty();
        let id = if is_plain && self.rules.is_none() && guide.is_none() && logits.len() <= self.limit {
            choose(cut, logits, largest, share, &mut self.scratch)
        } else {
            let adjusted = &mut self.adjusted;
            logits.clone_into(adjusted);
            self.bias.iter().for_each(|&(id, bias)| adjusted[id as usize] += bias);
            if let Some(rules) = &self.rules {
                rules.add_bias(adjusted);
            }
            for &id in self.repeated.keys() {
                let logit = &mut adjusted[id as usize];
                *logit =
                    if *logit > 0.0 { *logit / repeat_penalty } else { *logit * repeat_penalty }.clamp(-1e30, 1e30);
            }
            for (&id, &count) in &self.generated {
                adjusted[id as usize] -= presence_penalty + frequency_penalty * count as f32;
            }
            if let Some(rules) = &self.rules {
                rules.ban(adjusted);
            }
            if let Some(guide) = guide {
                guide.mask(adjusted);
            }
            adjusted.truncate(self.limit);
            let largest = Some(logits::largest(adjusted)).filter(|&largest| largest > f32::MIN)?;
            choose(cut, adjusted, largest, share, &mut self.scratch)
        };
        self.remember(id);
        if let Some(rules) = &mut self.rules {
            rules.push(id);
        }
        if presence_penalty != 0.0 || frequency_penalty != 0.0 {
            *self.generated.entry(id).or_default() += 1;
        }
        Some(id)
    }

    fn remember(&mut self, id: u32) {
        if self.settings.repeat_penalty == 1.0 {
            return;
        }
        self.window.push_back(id);
        *self.repeated.entry(id).or_default() += 1;
        if self.window.len() > self.settings.repeat_window
            && let Some(oldest) = self.window.pop_front()
            && let Some(count @ 2..) = self.repeated.remove(&oldest)
        {
            self.repeated.insert(oldest, count - 1);
        }
    }
}

/// A number in [0, 1), from two rounds of the SplitMix64 mixer. Changing this changes what every seed gives.
fn uniform(seed: u64, position: usize) -> f64 {
    let mix = |x: u64| {
        let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    (mix(mix(seed) ^ position as u64) >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling::PLAIN;
    const PLACES: [usize; 4] = [2500, 0, 1023, 1024];

    /// How often each of four tokens is drawn, whose probabilities are 0.4, 0.3, 0.2 and 0.1, among many unlikely ones.
    fn assert_shares(settings: Sampling, expected: [f64; 4]) {
        let mut logits = vec![-25.0; 2501];
        PLACES.iter().zip([0.4f32, 0.3, 0.2, 0.1]).for_each(|(&place, p)| logits[place] = p.ln());
        let (mut sampler, mut counts) = (Sampler::new(settings, Vec::new(), &[]), vec![0.0; logits.len()]);
        (0..2000)
            .for_each(|position| counts[sampler.sample(&logits, 0.4f32.ln(), position, None).unwrap() as usize] += 1.0);
        let sum: f64 = expected.iter().sum();
        for (place, expected) in PLACES.into_iter().zip(expected) {
            let (share, tolerance) = (counts[place] / 2000.0, if expected == 0.0 { 0.0 } else { 0.035 });
            assert!((share - expected / sum).abs() <= tolerance, "{settings:?}: token {place} has share {share}");
        }
    }

    #[test]
    fn draws_follow_the_truncated_distribution() {
        assert_shares(PLAIN, [4.0, 3.0, 2.0, 1.0]);
        assert_shares(Sampling { temperature: 0.5, ..PLAIN }, [16.0, 9.0, 4.0, 1.0]);
        assert_shares(Sampling { top_k: 2, ..PLAIN }, [4.0, 3.0, 0.0, 0.0]);
        assert_shares(Sampling { top_p: 0.75, ..PLAIN }, [4.0, 3.0, 2.0, 0.0]);
        assert_shares(Sampling { min_p: 0.6, ..PLAIN }, [4.0, 3.0, 0.0, 0.0]);
        // Top-p sees the distribution after top-k, and before min-p.
        assert_shares(Sampling { top_k: 3, top_p: 0.75, ..PLAIN }, [4.0, 3.0, 0.0, 0.0]);
        assert_shares(Sampling { top_p: 0.5, min_p: 0.6, ..PLAIN }, [4.0, 3.0, 0.0, 0.0]);
    }

    #[test]
    fn extreme_settings_are_greedy() {
        for settings in [
            Sampling { temperature: 0.0, ..PLAIN },
            Sampling { temperature: 1e-40, ..PLAIN },
            Sampling { top_k: 1, temperature: 5.0, ..PLAIN },
            Sampling { top_p: 0.0, ..PLAIN },
            Sampling { min_p: 1.0, ..PLAIN },
        ] {
            assert_shares(settings, [1.0, 0.0, 0.0, 0.0]);
        }
    }

    #[test]
    fn the_penalty_covers_the_prompt_and_the_reply_and_both_signs() {
        let mut sampler = Sampler::new(Sampling { temperature: 0.0, repeat_penalty: 2.0, ..PLAIN }, Vec::new(), &[0]);
        assert_eq!([0, 1, 2].map(|position| sampler.sample(&[3.0, 2.5, 2.0], 3.0, position, None).unwrap()), [1, 2, 0]);
        assert_eq!(sampler.sample(&[-1.0, -3.0, -3.0, -1.5], -1.0, 3, None), Some(3));
    }

    #[test]
    fn bias_and_the_other_penalties_follow_their_formulas() {
        let greedy = |settings: Sampling, bias: &[(u32, f32)]| {
            let mut sampler = Sampler::new(Sampling { temperature: 0.0, ..settings }, bias.to_vec(), &[0]);
            [0; 5].map(|position| sampler.sample(&[3.0, 2.5, 1.7], 3.0, position, None).unwrap())
        };
        assert_eq!(greedy(PLAIN, &[(2, 1.0), (0, -0.4)]), [2; 5]);
        // Neither counts the prompt.
        assert_eq!(greedy(Sampling { presence_penalty: 1.0, ..PLAIN }, &[]), [0, 1, 0, 0, 0]);
        assert_eq!(greedy(Sampling { frequency_penalty: 1.0, ..PLAIN }, &[]), [0, 1, 0, 2, 1]);
        assert_eq!(greedy(Sampling { repeat_penalty: 2.0, repeat_window: 1, ..PLAIN }, &[]), [1, 0, 1, 0, 1]);
        assert_eq!(greedy(Sampling { repeat_penalty: 2.0, repeat_window: 0, ..PLAIN }, &[]), [0; 5]);
    }
}
