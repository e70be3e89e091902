//! MoE routing: picks each row's experts from the router's logits, and groups the rows by expert.

use std::ops::Range;

use tokenmill_core::{Activation, Moe, SigmoidRouting};

use super::matmul::TASK_ROWS;
use crate::kernels::Kernels;

/// One of the experts that a row is routed to.
#[derive(Clone, Copy, Default)]
pub(super) struct Choice {
    pub expert: usize,
    pub weight: f32,
    /// Its row once all choices are sorted by expert.
    pub sorted_row: usize,
}

/// The settings of a [`Moe`] that decide its routing.
pub(crate) struct Router {
    pub top_k: usize,
    norm_topk_prob: bool,
    sigmoid: Option<SigmoidRouting>,
    scales: Vec<f32>,
}

impl Router {
    pub fn of(moe: &Moe) -> Self {
        let &Moe { top_k, norm_topk_prob, .. } = moe;
        Self { top_k, norm_topk_prob, sigmoid: moe.sigmoid_routing.clone(), scales: moe.scales.clone() }
    }

    /// The scratch floats that a thread needs.
    pub fn scratch_len(&self) -> usize {
        3 * self.scales.len()
    }

    /// Fills `choices` with one row's experts and their routing weights, from the highest score down.
    pub(super) fn choose(&self, kernels: &dyn Kernels, logits: &[f32], choices: &mut [Choice], scratch: &mut [f32]) {
        // This makes the weights NaN if any logit is, even one that was not chosen.
        let any_nan = 0.0 * logits.iter().sum::<f32>();
        let chosen_total = |choices: &[Choice]| choices.iter().map(|choice| choice.weight).sum::<f32>();
        let divisor = if let Some(routing) = &self.sigmoid {
            choose_by_sigmoid(kernels, routing, logits, choices, scratch);
            any_nan + if self.norm_topk_prob { chosen_total(choices) + routing.epsilon } else { 1.0 }
        } else {
            take_top(logits, choices);
            let largest = choices[0].weight;
            for choice in &mut *choices {
                choice.weight = libm::expf(choice.weight - largest);
            }
            if self.norm_topk_prob {
                chosen_total(choices) + any_nan
            } else {
                logits.iter().map(|logit| libm::expf(logit - largest)).sum()
            }
        };
        for choice in choices {
            choice.weight *= self.scales[choice.expert] / divisor;
        }
    }
}

/// Fills `choices` with the experts that have the highest scores, by insertion sort. Each weight is that score.
fn take_top(scores: &[f32], choices: &mut [Choice]) {
    for (expert, &score) in scores.iter().enumerate() {
        let mut rank = expert.min(choices.len());
        while rank > 0 && score.total_cmp(&choices[rank - 1].weight).is_gt() {
            rank -= 1;
        }
        if rank < choices.len() {
            choices[rank..].rotate_right(1);
            choices[rank] = Choice { expert, weight: score, sorted_row: 0 };
        }
    }
}

/// Each weight is the sigmoid of the expert's logit.
fn choose_by_sigmoid(
    kernels: &dyn Kernels,
    routing: &SigmoidRouting,
    logits: &[f32],
    choices: &mut [Choice],
    scratch: &mut [f32],
) {
    let (weights, scratch) = scratch.split_at_mut(logits.len());
    let (scores, scratch) = scratch.split_at_mut(logits.len());
    weights.fill(1.0);
    kernels.gate(Activation::Sigmoid, logits, weights);
    scores.copy_from_slice(weights);
    kernels.accumulate(&routing.biases, 1.0, scores);

    if routing.top_groups < routing.groups {
        let group_len = logits.len() / routing.groups;
        let group_scores = &mut scratch[..routing.groups];
        for (group_score, scores) in group_scores.iter_mut().zip(scores.chunks(group_len)) {
            let mut best = [Choice::default(); 2];
            take_top(scores, &mut best);
            *group_score = best[0].weight + best[1].weight;
        }
        for (group, scores) in scores.chunks_mut(group_len).enumerate() {
            let is_ahead =
                |&other: &usize| group_scores[other].total_cmp(&group_scores[group]).then(group.cmp(&other)).is_gt();
            if (0..routing.groups).filter(is_ahead).count() >= routing.top_groups {
                scores.fill(f32::NEG_INFINITY);
            }
        }
    }
    take_top(scores, choices);
    for choice in choices {
        choice.weight = weights[choice.expert];
    }
}

/// The rows of a batch, grouped by the experts that they are routed to.
pub(super) struct Routing {
    /// `top_k` for each row, from the highest score down.
    pub choices: Vec<Choice>,
    /// The row of the batch that each sorted row comes from.
    pub source_rows: Vec<usize>,
    /// The counting sort's next sorted row for each expert.
    cursors: Vec<usize>,
    /// Runs of at most [`TASK_ROWS`] sorted rows that share an expert.
    pub groups: Vec<Range<usize>>,
    /// The expert of each group.
    pub group_experts: Vec<usize>,
}

impl Routing {
    pub fn new(choices: usize, experts: usize) -> Self {
        let groups = experts + choices / TASK_ROWS;
        Self {
            choices: vec![Choice::default(); choices],
            source_rows: vec![0; choices],
            cursors: Vec::with_capacity(experts),
            groups: Vec::with_capacity(groups),
            group_experts: Vec::with_capacity(groups),
        }
    }

    /// Sorts the first `count` choices by expert.
    pub fn sort(&mut self, router: &Router, count: usize) {
        let Self { choices, source_rows, cursors, groups, group_experts } = self;
        let choices = &mut choices[..count];
        cursors.clear();
        cursors.resize(router.scales.len(), 0);
        for choice in &*choices {
            cursors[choice.expert] += 1;
        }

        // Turn each expert's count into its first sorted row.
        groups.clear();
        group_experts.clear();
        let mut start = 0;
        for (expert, cursor) in cursors.iter_mut().enumerate() {
            let end = start + *cursor;
            *cursor = start;
            groups.extend((start..end).step_by(TASK_ROWS).map(|first| first..end.min(first + TASK_ROWS)));
            group_experts.resize(groups.len(), expert);
            start = end;
        }

        for (index, choice) in choices.iter_mut().enumerate() {
            choice.sorted_row = cursors[choice.expert];
            source_rows[choice.sorted_row] = index / router.top_k;
            cursors[choice.expert] += 1;
        }
    }
}
