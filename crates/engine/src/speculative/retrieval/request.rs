//! Gathers the candidates for one request's draft tokens from every source, and learns from what the request samples.

use std::iter;

use tokenmill_cpu::logits::keep_largest;

use super::{
    history::History,
    ranker::{Candidate, Candidates, Feature, Ranker},
    recent::{RUNNERS_UP, RecentLogits},
    recycling::{ORDERS, RecyclingTable, TOP_K, TopTokens},
    suffix_index::{MAX_MATCH_LEN, Match, SuffixIndex},
    tree::{GrowingTree, Node},
};
use crate::{job::Job, sequence::Sequence, step::ScheduledSeq};

/// The weight of a row that follows a rejected token, beside one of the text itself.
const REJECTED_WEIGHT: f32 = 0.5;

/// The most tokens by which a copy may differ from its source at one place, and still be followed.
const MAX_SUBSTITUTED: usize = 2;

/// What may be used beside the request's own tokens.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    pub history: Option<&'a History>,
    pub follows_grammar: bool,
    /// Whether the logits of the latest steps have been recycled.
    pub is_recycling: bool,
}

#[derive(Default)]
pub(super) struct RequestDrafter {
    /// The prompt and the reply so far.
    own_tokens: SuffixIndex,
    recent: RecentLogits,
    ranker: Ranker,
    pub tree: GrowingTree,
    /// The length of the sequence before which it is not searched, if rows are expensive.
    pub skips_until: usize,
    /// The candidates after the sequence's last token, and then after each node of the tree.
    predictions: Vec<Candidates>,
}

impl RequestDrafter {
    /// Starts a new tree.
    pub fn begin(&mut self, sequence: &Sequence<Job>) {
        self.own_tokens.extend(&sequence.tokens[self.own_tokens.tokens().len()..]);
        self.tree.truncate(0);
        self.predictions.clear();
    }

    /// The candidates after the tree's newest node, or after the sequence if the tree is empty. The likeliest is first.
    pub fn predict(&mut self, sequence: &mut Sequence<Job>, sources: Sources) -> &[Candidate] {
        let path = self.tree.path_to(self.tree.newest());
        let context = [&sequence.tokens[sequence.tokens.len().saturating_sub(MAX_MATCH_LEN)..], &path].concat();
        let mut candidates = Candidates::default();

        // A reply that is recycled has been counted already, so its matches weigh less than those of the prompt.
        let reply_start = sequence.tokens.len() - if sources.is_recycling { sequence.job.generated() } else { 0 };
        self.look_up_own_tokens(&context, reply_start, &mut candidates);
        let mut is_recycled = false;
        if let Some(history) = sources.history {
            let matches = Vec::from_iter(history.replies.matches(&context));
            add_matches(&matches, |_| [Feature::HistoryShare, Feature::HistoryLength], &mut candidates);
            is_recycled = add_recycled(&history.recycled, &context, &mut candidates);
        }
        self.recent.add_candidates(&context, path.len(), &mut candidates);
        if sources.follows_grammar {
            constrain(&mut sequence.job, &path, &mut candidates);
        }
        self.recent.add_features(&context, path.len(), !is_recycled, &mut candidates);

        self.ranker.rank(&mut candidates);
        self.predictions.push(candidates);
        &self.predictions[self.tree.len()].0
    }

    fn look_up_own_tokens(&self, context: &[u32], reply_start: usize, candidates: &mut Candidates) {
        let features = |found: &Match| {
            if found.position < reply_start {
                [Feature::PromptShare, Feature::PromptLength]
            } else {
                [Feature::ReplyShare, Feature::ReplyLength]
            }
        };
        add_matches(&Vec::from_iter(self.own_tokens.matches(context)), features, candidates);

        for skipped in 1..=MAX_SUBSTITUTED.min(context.len()) {
            let (earlier, substitute) = context.split_at(context.len() - skipped);
            for found in self.own_tokens.matches(earlier).filter(|found| found.len > 1) {
                if let Some([replaced @ .., next]) =
                    self.own_tokens.tokens().get(found.position..=found.position + skipped)
                    && replaced != substitute
                {
                    let candidate = candidates.entry(*next);
                    let longest = candidate.get(Feature::SubstitutedLength).max((found.len as f32).ln());
                    candidate.set(Feature::SubstitutedLength, longest);
                }
            }
        }
    }

    /// Tunes the ranker on the tokens that were sampled since the tree began, as far as it had candidates for them.
    pub fn learn(&mut self, sequence: &Sequence<Job>) {
        let mut parent = None;
        for &token in &sequence.tokens[self.own_tokens.tokens().len()..] {
            let Some(candidates) = self.predictions.get(parent.map_or(0, |index| index + 1)) else { break };
            self.ranker.learn(candidates, token);
            let Some(child) = self.tree.find(Node { token, parent }) else { break };
            parent = Some(child);
        }
        self.predictions.clear();
        self.recent.clear_positions();
    }

    /// Keeps the likeliest tokens of the sequence's `rows` of logits, from a step that has been committed.
    pub fn recycle(
        &mut self,
        scheduled: &ScheduledSeq,
        rows: &[&[f32]],
        sequence: &Sequence<Job>,
        table: &mut RecyclingTable,
    ) {
        let draft = &scheduled.draft;
        let draft_start = sequence.kv.computed - scheduled.accepted();
        let before_draft = &sequence.tokens[draft_start.saturating_sub(ORDERS)..draft_start];
        let accepted = &sequence.tokens[draft_start..sequence.kv.computed];

        let paths = iter::once(Vec::new()).chain((0..draft.tokens.len()).map(|index| draft.path_to(index)));
        for (path, logits) in paths.zip(&rows[scheduled.output_rows - 1..]) {
            let is_accepted = accepted.starts_with(&path);
            let is_last = path == accepted;
            let mut largest = Vec::new();
            keep_largest(logits, if is_last { RUNNERS_UP } else { TOP_K }, &mut largest);
            // If a grammar or a bias has overruled the model, the token that was sampled is the better guess.
            let sampled = sequence.tokens.get(draft_start + path.len()).filter(|_| is_accepted);
            let is_likely = |token: u32| largest.iter().take(TOP_K).any(|&(_, likely)| likely == token);
            let imposed = sampled.filter(|&&token| !is_likely(token)).map(|&token| [(0.0, token)]);
            let Some(top) = TopTokens::of(
                imposed.as_ref().map_or(&largest, |imposed| &imposed[..]),
                if is_accepted { 1.0 } else { REJECTED_WEIGHT },
            ) else {
                continue;
            };
            table.add(&[before_draft, &path].concat(), &top);
            if is_accepted {
                self.recent.add_sampled(&top);
            }
            if is_last {
                self.recent.set_runners_up(largest);
            }
            if let Some(depth) = path.len().checked_sub(accepted.len() + 1) {
                self.recent.add_rejected(depth, &top);
            }
        }
    }
}

/// Lets matches vote for their next tokens, each with the square of its length. `features` says where a match counts.
fn add_matches(matches: &[Match], features: impl Fn(&Match) -> [Feature; 2], candidates: &mut Candidates) {
    let votes = |found: &Match| found.len.pow(2) as f32;
    let total: f32 = matches.iter().map(votes).sum();
    for found in matches {
        let [share, length] = features(found);
        let candidate = candidates.entry(found.next);
        candidate.set(share, candidate.get(share) + votes(found) / total);
        candidate.set(length, candidate.get(length) + votes(found) / total * (found.len as f32).ln());
    }
}

/// Returns whether the table has anything for the context.
fn add_recycled(table: &RecyclingTable, context: &[u32], candidates: &mut Candidates) -> bool {
    let features: [Feature; ORDERS] = [Feature::AfterUnigram, Feature::AfterBigram, Feature::AfterTrigram];
    let mut is_found = false;
    for (feature, successors) in iter::zip(features, table.successors(context)) {
        let Some(successors) = successors else { continue };
        is_found = true;
        for (token, probability) in successors.iter() {
            let candidate = candidates.entry(token);
            candidate.set(feature, probability.sqrt().sqrt());
            if matches!(feature, Feature::AfterUnigram) {
                candidate.set(Feature::AfterFrequentUnigram, probability.sqrt() * successors.weight.ln_1p());
            }
        }
    }
    is_found
}

/// Drops the candidates that the request's grammar forbids after `path`, and adds those that it forces.
fn constrain(job: &mut Job, path: &[u32], candidates: &mut Candidates) {
    let mut allowed = Vec::from_iter(candidates.0.iter().map(|candidate| candidate.token));
    let forced = job.constrain_draft(path, &mut allowed);
    if allowed.len() < candidates.0.len() {
        candidates.0.retain(|candidate| allowed.contains(&candidate.token));
    }
    for &token in &forced {
        candidates.entry(token).set(Feature::Forced, 1.0 / forced.len() as f32);
    }
    for candidate in &mut candidates.0 {
        candidate.set(Feature::Constrained, f32::from(!forced.is_empty()));
    }
}
