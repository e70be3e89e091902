//! Gives each candidate for a draft token its probability of being accepted, from the evidence of all sources.
//!
//! It is a multinomial logistic regression, with one more class for a token that no source has named. The initial weights
//! were fitted to SmolLM2-1.7B's prose, code, edits and JSON. Each request then tunes a copy by gradient descent.

use std::{array, iter};

/// The step size of gradient descent.
const LEARNING_RATE: f32 = 0.02;

/// Scores are capped here, so that their exponentials stay finite.
const MAX_SCORE: f32 = 30.0;

/// A kind of evidence that a token comes next.
#[derive(Clone, Copy)]
pub(super) enum Feature {
    /// It is 1 for every candidate.
    Bias,
    /// The token's recycled probability after the last token, after the last two, and after the last three.
    AfterUnigram,
    AfterBigram,
    AfterTrigram,
    /// The first of those, scaled by the number of rows that it is the average of.
    AfterFrequentUnigram,
    /// Its probability at the same position in the previous step, after a draft token that was rejected.
    AfterRejected,
    /// Its logit for the last sampled token. The runners-up often come just after (LogitSpec, Liu et al., 2025).
    RunnerUp,
    /// The sum of its probabilities over the reply.
    Frequency,
    /// The same where nothing has been recycled for the last token, so that there is little else to go by.
    FrequencyAlone,
    /// Its share of the matches in the prompt, and that share scaled by the length of its longest.
    PromptShare,
    PromptLength,
    /// The same in the reply so far.
    ReplyShare,
    ReplyLength,
    /// The same in earlier replies.
    HistoryShare,
    HistoryLength,
    /// The length of a match that ends a token or two earlier, as when a name has been replaced in a copy.
    SubstitutedLength,
    /// The grammar allows only a few continuations. It is 1 for every candidate then.
    Constrained,
    /// The token is the longest that begins one of those continuations. Its value is one over their number.
    Forced,
}

const FEATURES: usize = Feature::Forced as usize + 1;

const INITIAL_WEIGHTS: [(Feature, f32); FEATURES] = [
    (Feature::Bias, -4.2),
    (Feature::AfterUnigram, 2.5),
    (Feature::AfterBigram, 1.1),
    (Feature::AfterTrigram, 1.0),
    (Feature::AfterFrequentUnigram, 0.6),
    (Feature::AfterRejected, 2.2),
    (Feature::RunnerUp, 0.5),
    (Feature::Frequency, 0.5),
    (Feature::FrequencyAlone, 0.8),
    (Feature::PromptShare, 2.9),
    (Feature::PromptLength, 1.7),
    (Feature::ReplyShare, 0.5),
    (Feature::ReplyLength, 0.1),
    (Feature::HistoryShare, -0.3),
    (Feature::HistoryLength, 1.6),
    (Feature::SubstitutedLength, 0.7),
    (Feature::Constrained, 3.4),
    (Feature::Forced, 1.6),
];

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub token: u32,
    features: [f32; FEATURES],
    /// It is set by [`Ranker::rank`].
    pub probability: f32,
}

impl Candidate {
    pub fn get(&self, feature: Feature) -> f32 {
        self.features[feature as usize]
    }

    pub fn set(&mut self, feature: Feature, value: f32) {
        self.features[feature as usize] = value;
    }
}

/// The candidates for one position.
#[derive(Default)]
pub(super) struct Candidates(pub Vec<Candidate>);

impl Candidates {
    /// The candidate for a token, which is added if no source has named it yet.
    pub fn entry(&mut self, token: u32) -> &mut Candidate {
        let index = self.0.iter().position(|candidate| candidate.token == token).unwrap_or_else(|| {
            let features = array::from_fn(|index| f32::from(index == Feature::Bias as usize));
            self.0.push(Candidate { token, features, probability: 0.0 });
            self.0.len() - 1
        });
        &mut self.0[index]
    }
}

pub(super) struct Ranker {
    weights: [f32; FEATURES],
}

impl Default for Ranker {
    fn default() -> Self {
        let mut weights = [0.0; FEATURES];
        for (feature, weight) in INITIAL_WEIGHTS {
            weights[feature as usize] = weight;
        }
        Self { weights }
    }
}

impl Ranker {
    /// Sets the probabilities, and sorts the candidates from the likeliest down.
    pub fn rank(&self, Candidates(candidates): &mut Candidates) {
        for candidate in &mut *candidates {
            let score: f32 = iter::zip(candidate.features, self.weights).map(|(value, weight)| value * weight).sum();
            candidate.probability = score.min(MAX_SCORE).exp();
        }
        // The class of all other tokens has a score of 0.
        let total = 1.0 + candidates.iter().map(|candidate| candidate.probability).sum::<f32>();
        for candidate in &mut *candidates {
            candidate.probability /= total;
        }
        candidates.sort_unstable_by(|one, other| other.probability.total_cmp(&one.probability));
    }

    /// Learns from ranked candidates that `token` is what came.
    pub fn learn(&mut self, Candidates(candidates): &Candidates, token: u32) {
        for candidate in candidates {
            let error = f32::from(candidate.token == token) - candidate.probability;
            for (weight, value) in iter::zip(&mut self.weights, candidate.features) {
                *weight += LEARNING_RATE * error * value;
            }
        }
    }
}
