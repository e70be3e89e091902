//! Drafts trees of tokens by retrieval, which needs no network and works with any model.
//!
//! For each token of a tree, several sources name candidates for the next, and a `ranker` gives each its probability. The
//! trees of a step grow together, likeliest token first, until one more would not pay for its row.

mod history;
mod ranker;
mod recent;
mod recycling;
mod request;
mod suffix_index;
mod tree;

use std::collections::BTreeMap;

use super::{costs::RowBudget, max_depth};
use crate::{job::Job, sequence::Sequence, step::Step};
use history::Histories;
use request::{RequestDrafter, Sources};
use tree::{GrowingTree, Node};

/// A row is expensive if it costs more tokens than this, as it does in a large batch. Only long matches and a grammar can pay
/// for such rows, so the time for recycling is saved.
const EXPENSIVE_ROW_PRICE: f64 = 0.35;

/// While rows are expensive, a request that had no token worth a row is not searched for this many steps.
const SKIPPED_STEPS: usize = 3;

/// The sources that retrieval uses.
#[derive(Clone, Copy)]
pub enum Retrieval {
    /// Only the request's own tokens (prompt lookup decoding).
    PromptLookup,
    /// Those, its grammar, earlier replies and recycled logits.
    All {
        /// The most memory for what is kept from one request to the next.
        history_bytes: usize,
    },
}

/// The drafts of a step.
pub(super) struct Trees {
    /// One for each sequence of the step.
    pub trees: Vec<GrowingTree>,
    /// The tokens that they are expected to give, less their price.
    pub gain: f64,
}

/// A token that may join a tree.
struct Leaf {
    /// The index of its sequence in the step.
    seq: usize,
    node: Node,
    /// The probability that it and all its ancestors are accepted.
    probability: f64,
}

pub(super) struct RetrievalDrafter {
    /// It is `None` for prompt lookup alone.
    histories: Option<Histories>,
    /// By the ids of the requests.
    requests: BTreeMap<u64, RequestDrafter>,
    /// Whether logits are recycled, which they are only while rows are cheap.
    is_recycling: bool,
}

impl RetrievalDrafter {
    pub fn new(retrieval: Retrieval) -> Self {
        let histories = match retrieval {
            Retrieval::PromptLookup => None,
            Retrieval::All { history_bytes } => Some(Histories::new(history_bytes)),
        };
        Self { is_recycling: histories.is_some(), histories, requests: BTreeMap::new() }
    }

    pub fn remove(&mut self, sequence: &Sequence<Job>) {
        self.requests.remove(&sequence.job.id);
        if let Some(histories) = &mut self.histories {
            histories.finish(sequence);
        }
    }

    pub fn reset(&mut self) {
        self.requests.clear();
        if let Some(histories) = &mut self.histories {
            histories.clear();
        }
    }

    /// Unless they `may_branch`, the trees are chains.
    pub fn grow_trees(
        &mut self,
        step: &Step,
        sequences: &mut [Sequence<Job>],
        budget: &RowBudget,
        may_branch: bool,
    ) -> Trees {
        let mut best = Trees { trees: vec![GrowingTree::default(); step.scheduled.len()], gain: 0.0 };
        let first_price = budget.break_even(0);
        let are_rows_expensive = first_price > EXPENSIVE_ROW_PRICE;
        self.is_recycling = self.histories.is_some() && !are_rows_expensive;
        if first_price >= 1.0 {
            return best;
        }
        let width = if may_branch { budget.rows_per_sequence } else { 1 };
        let mut leaves = Vec::new();
        for (seq, scheduled) in step.scheduled.iter().enumerate() {
            let sequence = &mut sequences[scheduled.index];
            let request = self.requests.entry(sequence.job.id).or_default();
            if are_rows_expensive && sequence.tokens.len() < request.skips_until {
                continue;
            }
            request.begin(sequence);
            let first_level = Vec::from_iter(self.children(sequence, width));
            if first_level.iter().all(|&(_, probability)| probability <= first_price) {
                self.requests.entry(sequence.job.id).or_default().skips_until =
                    sequence.tokens.len() + 1 + SKIPPED_STEPS;
            }
            leaves.extend(first_level.into_iter().map(|(node, probability)| Leaf { seq, node, probability }));
        }

        let mut lens = vec![0; step.scheduled.len()];
        let mut best_lens = lens.clone();
        let mut expected_tokens = 0.0;
        for rows in 1..=budget.rows() {
            let likeliest =
                (0..leaves.len()).max_by(|&one, &other| leaves[one].probability.total_cmp(&leaves[other].probability));
            let Some(Leaf { seq, node, probability }) = likeliest.map(|index| leaves.swap_remove(index)) else { break };
            if probability <= budget.break_even(rows - 1) {
                break;
            }
            let sequence = &mut sequences[step.scheduled[seq].index];
            self.requests.entry(sequence.job.id).or_default().tree.push(node);
            lens[seq] += 1;
            if lens[seq] < budget.rows_per_sequence {
                let children = self.children(sequence, width);
                leaves.extend(children.map(|(node, own)| Leaf { seq, node, probability: probability * own }));
            } else {
                leaves.retain(|leaf| leaf.seq != seq);
            }
            expected_tokens += probability;
            if expected_tokens - budget.price(rows) > best.gain {
                best.gain = expected_tokens - budget.price(rows);
                best_lens.clone_from(&lens);
            }
        }

        for ((tree, scheduled), len) in best.trees.iter_mut().zip(&step.scheduled).zip(best_lens) {
            tree.clone_from(&self.requests.entry(sequences[scheduled.index].job.id).or_default().tree);
            tree.truncate(len);
        }
        best
    }

    /// Up to `width` of the likeliest tokens after the newest node of a sequence's tree, each with its probability if that
    /// node is accepted.
    fn children(&mut self, sequence: &mut Sequence<Job>, width: usize) -> impl Iterator<Item = (Node, f64)> {
        let request = self.requests.entry(sequence.job.id).or_default();
        let history = self.histories.as_ref().and_then(|histories| histories.get(sequence));
        let sources = Sources { history, follows_grammar: self.histories.is_some(), is_recycling: self.is_recycling };
        let parent = request.tree.newest();
        let has_room = request.tree.path_to(parent).len() < max_depth(sequence);
        let candidates = request.predict(sequence, sources);
        let likeliest = candidates.iter().take(if has_room { width } else { 0 });
        likeliest.map(move |candidate| (Node { token: candidate.token, parent }, candidate.probability.into()))
    }

    /// Learns from the tokens that a step has sampled, and from its logits.
    pub fn observe(&mut self, step: &Step, outputs: &[f32], sequences: &[Sequence<Job>]) {
        for (scheduled, rows) in step.with_outputs(outputs) {
            let sequence = &sequences[scheduled.index];
            // Only a sequence that has sampled a token has a row to learn from.
            if sequence.job.generated() == 0 || scheduled.output_rows == 0 {
                continue;
            }
            let request = self.requests.entry(sequence.job.id).or_default();
            request.learn(sequence);
            if let Some(histories) = self.histories.as_mut().filter(|_| self.is_recycling) {
                histories
                    .update(sequence, |history| request.recycle(scheduled, &rows, sequence, &mut history.recycled));
            }
        }
    }
}
