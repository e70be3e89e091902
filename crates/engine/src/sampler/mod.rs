//! Samples a token from a row of logits: bias, penalties, bans, mask, temperature, top-k, top-p and min-p, in that
//! order. A [`chain`] can take the place of the last four.
//!
//! Its randomness is a function of the seed and the position alone, so batching and caching cannot change it.

mod chain;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use tokenmill_cpu::logits::{self, Scratch, Truncation, choose};

pub use chain::SamplerStage;

/// Restricts which tokens may be sampled next, as in constrained decoding.
pub trait LogitMask {
    /// Sets the logit of each token that is not allowed to minus infinity.
    fn apply(&self, logits: &mut [f32]);
}

/// Biases and bans that depend on the tokens so far, like Transformers' logits processors.
pub trait LogitsProcessor: Send {
    /// Adds its biases. This comes before the penalties.
    fn add_bias(&self, _logits: &mut [f32]) {}

    /// Lowers logits, to minus infinity for a token that is banned. This comes after the penalties.
    fn penalize(&self, logits: &mut [f32]);

    /// Takes note of a token that was sampled.
    fn accept(&mut self, id: u32);
}

/// Sampling settings, with every default filled in.
#[derive(Clone, Copy, Debug)]
pub struct SamplingParams {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is no limit.
    pub top_k: usize,
    /// 1 is no limit.
    pub top_p: f32,
    /// 0 is no limit.
    pub min_p: f32,
    /// Scales the logits of tokens in the prompt or the reply. 1 is off.
    pub repeat_penalty: f32,
    /// How many of the latest tokens the repeat penalty covers.
    pub repeat_window: usize,
    /// Subtracted from the logit of each token in the reply.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time that it is in the reply.
    pub frequency_penalty: f32,
    /// The same seed gives the same tokens.
    pub seed: u64,
}

impl SamplingParams {
    /// Whether it always picks the likeliest token.
    pub fn is_greedy(&self) -> bool {
        self.temperature <= 0.0 || self.top_k == 1
    }

    /// Whether any of the three penalties is on.
    pub fn has_penalties(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

#[cfg(test)]
impl SamplingParams {
    /// The model's own distribution.
    pub(crate) const PLAIN: Self = Self {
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

/// The sampling state of one sequence.
pub struct Sampler {
    params: SamplingParams,
    logit_bias: Vec<(u32, f32)>,
    processors: Vec<Box<dyn LogitsProcessor>>,
    /// The stages that replace the temperature, top-k, top-p and min-p of `params`.
    chain: Option<Vec<SamplerStage>>,
    /// Ids from this on are never sampled.
    id_limit: usize,
    /// The tokens that the repeat penalty covers, in order. It is empty if that penalty is off.
    repeat_window: VecDeque<u32>,
    /// How often each token is in that window.
    window_counts: BTreeMap<u32, u32>,
    /// How often each token is in the reply. It is empty if the presence and frequency penalties are off.
    output_counts: BTreeMap<u32, u32>,
    /// A copy of the logits, for biases, penalties and masks to change.
    adjusted: Vec<f32>,
    scratch: Scratch,
}

impl Sampler {
    /// The ids in `logit_bias` and `prompt` must be within the vocabulary.
    pub fn new(params: SamplingParams, logit_bias: Vec<(u32, f32)>, prompt: &[u32]) -> Self {
        let mut sampler = Self {
            params,
            logit_bias,
            processors: Vec::new(),
            chain: None,
            id_limit: usize::MAX,
            repeat_window: VecDeque::new(),
            window_counts: BTreeMap::new(),
            output_counts: BTreeMap::new(),
            adjusted: Vec::new(),
            scratch: Scratch::default(),
        };
        for &id in prompt {
            sampler.push_to_repeat_window(id);
        }
        sampler
    }

    /// Samples only ids below `id_limit`.
    pub fn with_id_limit(self, id_limit: usize) -> Self {
        Self { id_limit, ..self }
    }

    /// Applies one more processor to every row.
    pub fn with_processor(mut self, processor: impl LogitsProcessor + 'static) -> Self {
        self.processors.push(Box::new(processor));
        self
    }

    /// Runs these stages, if there is a chain, in place of the temperature, top-k, top-p and min-p.
    pub fn with_chain(self, chain: Option<Vec<SamplerStage>>) -> Self {
        Self { chain, ..self }
    }

    /// Samples the token for `position`, unless none is allowed. `largest` is the largest of the logits.
    pub fn sample(
        &mut self,
        logits: &[f32],
        largest: f32,
        position: usize,
        mask: Option<&dyn LogitMask>,
    ) -> Option<u32> {
        let mut scratch = mem::take(&mut self.scratch);
        let (logits, largest) = if mask.is_some() || self.adjusts_logits() || logits.len() > self.id_limit {
            self.adjust(logits, mask);
            (&self.adjusted[..], Some(logits::largest(&self.adjusted)).filter(|&largest| largest > f32::MIN)?)
        } else {
            (logits, largest)
        };
        let id = self.draw(logits, largest, position, &mut scratch)?;
        self.scratch = scratch;
        self.accept(id);
        Some(id)
    }

    /// Samples a draft token for `position` from a drafter's logits, with the random number that the real token will be
    /// drawn with. It applies no bias, penalty or mask.
    pub(crate) fn sample_draft(&self, logits: &[f32], position: usize, scratch: &mut Scratch) -> Option<u32> {
        self.draw(logits, logits::largest_finite(logits)?, position, scratch)
    }

    fn draw(&self, logits: &[f32], largest: f32, position: usize, scratch: &mut Scratch) -> Option<u32> {
        let SamplingParams { temperature, top_k, top_p, min_p, seed, .. } = self.params;
        let random = uniform(seed, position);
        match &self.chain {
            // XTC tosses a coin of its own, which must not depend on the draw.
            Some(stages) => chain::sample(stages, logits, random, uniform(!seed, position)),
            None => Some(choose(Truncation { temperature, top_k, top_p, min_p }, logits, largest, random, scratch)),
        }
    }

    fn adjusts_logits(&self) -> bool {
        !self.logit_bias.is_empty()
            || !self.window_counts.is_empty()
            || !self.output_counts.is_empty()
            || !self.processors.is_empty()
    }

    /// Fills `adjusted` with the logits after biases, penalties, bans and the mask.
    fn adjust(&mut self, logits: &[f32], mask: Option<&dyn LogitMask>) {
        let SamplingParams { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.params;
        let adjusted = &mut self.adjusted;
        logits.clone_into(adjusted);
        for &(id, bias) in &self.logit_bias {
            adjusted[id as usize] += bias;
        }
        for processor in &self.processors {
            processor.add_bias(adjusted);
        }
        for &id in self.window_counts.keys() {
            let logit = adjusted[id as usize];
            let penalized = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
            adjusted[id as usize] = penalized.clamp(-1e30, 1e30);
        }
        for (&id, &count) in &self.output_counts {
            adjusted[id as usize] -= presence_penalty + frequency_penalty * count as f32;
        }
        for processor in &self.processors {
            processor.penalize(adjusted);
        }
        if let Some(mask) = mask {
            mask.apply(adjusted);
        }
        adjusted.truncate(self.id_limit);
    }

    fn accept(&mut self, id: u32) {
        self.push_to_repeat_window(id);
        for processor in &mut self.processors {
            processor.accept(id);
        }
        if self.params.presence_penalty != 0.0 || self.params.frequency_penalty != 0.0 {
            *self.output_counts.entry(id).or_default() += 1;
        }
    }

    fn push_to_repeat_window(&mut self, id: u32) {
        if self.params.repeat_penalty == 1.0 {
            return;
        }
        self.repeat_window.push_back(id);
        *self.window_counts.entry(id).or_default() += 1;
        if self.repeat_window.len() > self.params.repeat_window
            && let Some(oldest) = self.repeat_window.pop_front()
            && let Some(count @ 2..) = self.window_counts.remove(&oldest)
        {
            self.window_counts.insert(oldest, count - 1);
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

    const PLAIN: SamplingParams = SamplingParams::PLAIN;

    /// The ids of four likely tokens, among many unlikely ones.
    const LIKELY_IDS: [usize; 4] = [2500, 0, 1023, 1024];

    /// Samples from logits that give those tokens the probabilities 0.4, 0.3, 0.2 and 0.1. Asserts that they are drawn
    /// in the proportions `expected`.
    fn assert_frequencies(params: SamplingParams, expected: [f64; 4]) {
        let mut logits = vec![-25.0; 2501];
        for (id, probability) in LIKELY_IDS.into_iter().zip([0.4f32, 0.3, 0.2, 0.1]) {
            logits[id] = probability.ln();
        }
        let mut sampler = Sampler::new(params, Vec::new(), &[]);
        let mut counts = vec![0.0; logits.len()];
        for position in 0..2000 {
            let id = sampler.sample(&logits, 0.4f32.ln(), position, None).unwrap();
            counts[id as usize] += 1.0;
        }
        let sum: f64 = expected.iter().sum();
        for (id, expected) in LIKELY_IDS.into_iter().zip(expected) {
            let frequency = counts[id] / 2000.0;
            let tolerance = if expected == 0.0 { 0.0 } else { 0.035 };
            assert!(
                (frequency - expected / sum).abs() <= tolerance,
                "{params:?}: token {id} has frequency {frequency}"
            );
        }
    }

    #[test]
    fn draws_follow_the_truncated_distribution() {
        assert_frequencies(PLAIN, [4.0, 3.0, 2.0, 1.0]);
        assert_frequencies(SamplingParams { temperature: 0.5, ..PLAIN }, [16.0, 9.0, 4.0, 1.0]);
        assert_frequencies(SamplingParams { top_k: 2, ..PLAIN }, [4.0, 3.0, 0.0, 0.0]);
        assert_frequencies(SamplingParams { top_p: 0.75, ..PLAIN }, [4.0, 3.0, 2.0, 0.0]);
        assert_frequencies(SamplingParams { min_p: 0.6, ..PLAIN }, [4.0, 3.0, 0.0, 0.0]);
        // Top-p sees the distribution after top-k, and before min-p.
        assert_frequencies(SamplingParams { top_k: 3, top_p: 0.75, ..PLAIN }, [4.0, 3.0, 0.0, 0.0]);
        assert_frequencies(SamplingParams { top_p: 0.5, min_p: 0.6, ..PLAIN }, [4.0, 3.0, 0.0, 0.0]);
    }

    #[test]
    fn extreme_settings_are_greedy() {
        for settings in [
            SamplingParams { temperature: 0.0, ..PLAIN },
            SamplingParams { temperature: 1e-40, ..PLAIN },
            SamplingParams { top_k: 1, temperature: 5.0, ..PLAIN },
            SamplingParams { top_p: 0.0, ..PLAIN },
            SamplingParams { min_p: 1.0, ..PLAIN },
        ] {
            assert_frequencies(settings, [1.0, 0.0, 0.0, 0.0]);
        }
    }

    #[test]
    fn the_repeat_penalty_covers_the_prompt_and_the_reply_and_both_signs() {
        let mut sampler =
            Sampler::new(SamplingParams { temperature: 0.0, repeat_penalty: 2.0, ..PLAIN }, Vec::new(), &[0]);
        assert_eq!([0, 1, 2].map(|position| sampler.sample(&[3.0, 2.5, 2.0], 3.0, position, None).unwrap()), [1, 2, 0]);
        assert_eq!(sampler.sample(&[-1.0, -3.0, -3.0, -1.5], -1.0, 3, None), Some(3));
    }

    #[test]
    fn bias_and_the_other_penalties_follow_their_formulas() {
        let greedy = |settings: SamplingParams, bias: &[(u32, f32)]| {
            let mut sampler = Sampler::new(SamplingParams { temperature: 0.0, ..settings }, bias.to_vec(), &[0]);
            [0; 5].map(|position| sampler.sample(&[3.0, 2.5, 1.7], 3.0, position, None).unwrap())
        };
        assert_eq!(greedy(PLAIN, &[(2, 1.0), (0, -0.4)]), [2; 5]);
        // The presence and frequency penalties do not count the prompt.
        assert_eq!(greedy(SamplingParams { presence_penalty: 1.0, ..PLAIN }, &[]), [0, 1, 0, 0, 0]);
        assert_eq!(greedy(SamplingParams { frequency_penalty: 1.0, ..PLAIN }, &[]), [0, 1, 0, 2, 1]);
        assert_eq!(greedy(SamplingParams { repeat_penalty: 2.0, repeat_window: 1, ..PLAIN }, &[]), [1, 0, 1, 0, 1]);
        assert_eq!(greedy(SamplingParams { repeat_penalty: 2.0, repeat_window: 0, ..PLAIN }, &[]), [0; 5]);
    }
}
