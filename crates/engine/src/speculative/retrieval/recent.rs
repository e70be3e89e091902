//! What the logits of a request's own steps say about its next tokens, whatever the n-gram before them.

use std::collections::HashMap;

use super::{
    ranker::{Candidates, Feature},
    recycling::TopTokens,
};

/// How many runners-up are kept, and how many of those are candidates by themselves.
pub(super) const RUNNERS_UP: usize = 32;
const CANDIDATE_RUNNERS_UP: usize = 8;

/// A runner-up's logit counts until it is this far above that of the last one.
const MAX_MARGIN: f32 = 4.0;

#[derive(Default)]
pub(super) struct RecentLogits {
    /// The largest logits of the row that gave the last token, from the largest down.
    runners_up: Vec<(f32, u32)>,
    /// For each position after that token, the average of the rejected rows that predicted it.
    after_rejected: Vec<TopTokens>,
    /// For each token, the sum of the square roots of its probabilities over the reply.
    frequencies: HashMap<u32, f32>,
}

impl RecentLogits {
    /// Forgets what held only for the positions of the previous step.
    pub fn clear_positions(&mut self) {
        self.runners_up.clear();
        self.after_rejected.clear();
    }

    /// Adds the row of a token that was sampled.
    pub fn add_sampled(&mut self, top: &TopTokens) {
        for (token, probability) in top.iter() {
            *self.frequencies.entry(token).or_default() += probability.sqrt();
        }
    }

    /// Takes the largest logits of the row that gave the last token.
    pub fn set_runners_up(&mut self, largest: Vec<(f32, u32)>) {
        self.runners_up = largest;
    }

    /// Adds a rejected row, which predicts the position that is `depth` after the next one.
    pub fn add_rejected(&mut self, depth: usize, top: &TopTokens) {
        if self.after_rejected.len() <= depth {
            self.after_rejected.resize(depth + 1, TopTokens::default());
        }
        self.after_rejected[depth].blend(top);
    }

    /// Adds candidates for the token after `context`, whose last `depth` tokens are drafts.
    pub fn add_candidates(&self, context: &[u32], depth: usize, candidates: &mut Candidates) {
        for (token, probability) in self.after_rejected.get(depth).into_iter().flat_map(TopTokens::iter) {
            candidates.entry(token).set(Feature::AfterRejected, probability.sqrt().sqrt());
        }
        for (_, token) in self.unused_runners_up(context, depth).take(CANDIDATE_RUNNERS_UP) {
            candidates.entry(token);
        }
    }

    /// Adds its evidence to the candidates that all sources have named.
    pub fn add_features(&self, context: &[u32], depth: usize, is_alone: bool, Candidates(candidates): &mut Candidates) {
        let lowest = self.runners_up.last().map_or(0.0, |&(logit, _)| logit);
        for (logit, token) in self.unused_runners_up(context, depth) {
            if let Some(candidate) = candidates.iter_mut().find(|candidate| candidate.token == token) {
                candidate.set(Feature::RunnerUp, 1.0 + (logit - lowest).min(MAX_MARGIN) / MAX_MARGIN);
            }
        }
        for candidate in candidates {
            let frequency = self.frequencies.get(&candidate.token).map_or(0.0, |sum| sum.ln_1p());
            candidate.set(if is_alone { Feature::FrequencyAlone } else { Feature::Frequency }, frequency);
        }
    }

    /// The runners-up that have not just been sampled or drafted. They say nothing beyond two positions.
    fn unused_runners_up(&self, context: &[u32], depth: usize) -> impl Iterator<Item = (f32, u32)> {
        let used = &context[context.len().saturating_sub(depth + 1)..];
        self.runners_up.iter().copied().filter(move |(_, token)| depth < 2 && !used.contains(token))
    }
}
