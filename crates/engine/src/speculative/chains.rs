//! Drafts chains of tokens with a neural network: the model's own head, or a draft model.
//!
//! Each token takes a pass of the network, so the length of a chain is chosen beforehand, from its request's acceptance
//! rate.

use std::collections::BTreeMap;

use tokenmill_core::{OpTime, Result, Runner};
use tokenmill_cpu::logits::{Scratch, argmax};

use super::{DraftHead, DraftModel, acceptance::AcceptanceRate, costs::CostModel, costs::RowBudget, max_depth};
use crate::{
    job::Job,
    sequence::Sequence,
    step::{Draft, Step},
};

/// The acceptance rate that is assumed until it has been measured.
const ACCEPTANCE_PRIOR: f64 = 0.85;

/// A network that drafts.
pub enum DraftNetwork {
    /// The runner's own head.
    Head(Box<DraftHead>),
    /// A smaller model.
    Model(Box<DraftModel>),
}

/// The two ways to pick a draft token from a network's logits.
#[derive(Clone, Copy)]
struct Picks {
    /// With the random number that the target will use. This does better the closer the two distributions are.
    sampled: u32,
    likeliest: u32,
}

/// What is known of how well the network drafts for one request.
#[derive(Default)]
struct Record {
    acceptance: AcceptanceRate,
    /// How many more times the likeliest token has been right than the sampled one.
    lead_of_likeliest: i32,
    /// The picks for a position that the target has yet to sample.
    pending: Option<(usize, Picks)>,
}

/// A chain in the making.
pub(super) struct PendingChain<'a> {
    pub target: &'a Sequence<Job>,
    /// The length that it should reach.
    pub len: usize,
    pub tokens: Vec<u32>,
    prefers_likeliest: bool,
    /// The picks for its first token.
    first_picks: Option<Picks>,
}

impl PendingChain<'_> {
    pub fn is_unfinished(&self) -> bool {
        self.tokens.len() < self.len
    }

    /// Picks the next token from the network's logits. `token_of` gives the token that a logit's index stands for. If
    /// the logits are not finite, the chain ends here.
    pub fn push_from(&mut self, logits: &[f32], token_of: impl Fn(u32) -> u32, scratch: &mut Scratch) {
        let position = self.target.tokens.len() + self.tokens.len();
        let sampler = self.target.job.sampler();
        let Some(sampled) = sampler.and_then(|sampler| sampler.sample_draft(logits, position, scratch)) else {
            self.len = self.tokens.len();
            return;
        };
        let picks = Picks { sampled: token_of(sampled), likeliest: token_of(argmax(logits)) };
        self.first_picks.get_or_insert(picks);
        self.tokens.push(if self.prefers_likeliest { picks.likeliest } else { picks.sampled });
    }
}

/// How long the chains of a step should be.
pub(super) struct ChainLengths {
    /// One for each sequence of the step.
    pub lengths: Vec<usize>,
    /// The tokens that they are expected to give, less their price.
    pub gain: f64,
}

pub(super) struct ChainDrafter {
    network: DraftNetwork,
    /// By the ids of the requests.
    records: BTreeMap<u64, Record>,
    /// Whether the drafts of the current step are its own.
    has_drafted: bool,
}

impl ChainDrafter {
    pub fn new(network: DraftNetwork) -> Self {
        Self { network, records: BTreeMap::new(), has_drafted: false }
    }

    pub fn remove(&mut self, request_id: u64) {
        self.records.remove(&request_id);
        match &mut self.network {
            DraftNetwork::Head(head) => head.remove(request_id),
            DraftNetwork::Model(model) => model.remove(request_id),
        }
    }

    /// Empties a draft model's KV cache.
    pub fn reset(&mut self) {
        if let DraftNetwork::Model(model) = &mut self.network {
            model.reset();
        }
    }

    /// The time spent in a draft model, if there is one.
    pub fn profile(&self) -> Option<OpTime> {
        if let DraftNetwork::Model(model) = &self.network { Some(model.profile()) } else { None }
    }

    /// Adds the likeliest tokens first, and stops where the gain is largest.
    pub fn choose_lengths(&self, step: &Step, sequences: &[Sequence<Job>], budget: &RowBudget) -> ChainLengths {
        let mut tokens = Vec::new();
        for (index, scheduled) in step.scheduled.iter().enumerate() {
            let sequence = &sequences[scheduled.index];
            if matches!(&self.network, DraftNetwork::Head(head) if !head.has_hidden(sequence.job.id)) {
                continue;
            }
            let acceptance = self.records.get(&sequence.job.id).map(|record| record.acceptance);
            let rate = acceptance.unwrap_or_default().estimate(ACCEPTANCE_PRIOR);
            let depths = 1..=max_depth(sequence).min(budget.rows_per_sequence);
            tokens.extend(depths.map(|depth| (rate.powi(depth as i32), index)));
        }
        tokens.sort_by(|(one, _), (other, _)| other.total_cmp(one));

        let mut lengths = vec![0; step.scheduled.len()];
        let mut best = ChainLengths { lengths: lengths.clone(), gain: 0.0 };
        let mut expected_tokens = 0.0;
        let mut passes = 0;
        for (rows, (probability, index)) in (1..=budget.rows()).zip(tokens) {
            lengths[index] += 1;
            expected_tokens += probability;
            passes = passes.max(lengths[index]);
            let gain = expected_tokens - budget.price(rows) - passes as f64 * budget.pass_price;
            if gain > best.gain {
                best.gain = gain;
                best.lengths.clone_from(&lengths);
            }
        }
        best
    }

    /// Gives each sequence of the step a draft of up to its length, for which room has been reserved.
    pub fn propose(
        &mut self,
        step: &mut Step,
        lengths: &[usize],
        sequences: &[Sequence<Job>],
        runner: &mut dyn Runner,
        costs: &mut CostModel,
    ) -> Result<()> {
        let targets = step.scheduled.iter().map(|scheduled| &sequences[scheduled.index]);
        let mut chains = Vec::from_iter(targets.zip(lengths).map(|(target, &len)| {
            let prefers_likeliest = self.records.get(&target.job.id).is_some_and(|record| record.lead_of_likeliest > 0);
            PendingChain { target, len, tokens: Vec::new(), prefers_likeliest, first_picks: None }
        }));
        match &mut self.network {
            DraftNetwork::Head(head) => head.propose(&mut chains, runner, costs)?,
            DraftNetwork::Model(model) => model.propose(&mut chains, costs)?,
        }
        for ((scheduled, chain), &len) in step.scheduled.iter_mut().zip(chains).zip(lengths) {
            let record = self.records.entry(chain.target.job.id).or_default();
            record.pending = chain.first_picks.map(|picks| (chain.target.tokens.len(), picks));
            // A token that the network failed to give counts as rejected, or it would be asked again at every step.
            if chain.len < len {
                record.acceptance.record(false);
            }
            scheduled.draft = Draft::chain(chain.tokens);
        }
        self.has_drafted = true;
        Ok(())
    }

    /// Learns from a step whose drafts have been verified, whichever drafter made them.
    pub fn observe(&mut self, step: &Step, sequences: &[Sequence<Job>], runner: &dyn Runner) {
        for (scheduled, span) in step.scheduled.iter().zip(step.batch.spans()) {
            let request_id = sequences[scheduled.index].job.id;
            let Record { acceptance, lead_of_likeliest, pending } = self.records.entry(request_id).or_default();
            if let Some((position, picks)) = pending.take()
                && let Some(&token) = sequences[scheduled.index].tokens.get(position)
            {
                *lead_of_likeliest += i32::from(picks.likeliest == token) - i32::from(picks.sampled == token);
            }
            let drafted = if self.has_drafted { scheduled.draft.tokens.len() } else { 0 };
            if drafted == 0 {
                acceptance.record_idle_step();
            }
            // The tokens after the first rejected one were never tested.
            for depth in 0..drafted.min(scheduled.accepted() + 1) {
                acceptance.record(depth < scheduled.accepted());
            }
            if let DraftNetwork::Head(head) = &mut self.network
                && scheduled.output_rows > 0
            {
                let first_draft_row = span.outputs.start + scheduled.output_rows;
                let row = scheduled.last_accepted.map_or(first_draft_row - 1, |index| first_draft_row + index);
                if let Some(hidden) = runner.hidden(row) {
                    head.set_hidden(request_id, hidden);
                }
            }
        }
        self.has_drafted = false;
    }
}
