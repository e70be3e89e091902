//! Speculative decoding: a drafter proposes the next few tokens of each sequence, and one step verifies them all.
//!
//! The target model samples each position as it would have anyway, and a draft is accepted only while it matches. So
//! speculation changes no token, and the size of drafts is free to adapt to measured times.
//!
//! - `retrieval` drafts trees from earlier text, recycled logits and the grammar, at almost no cost.
//! - `chains` drafts with a network: the model's own head, or a draft model.
//! - `costs` says what more rows in a step cost. Where both can draft, the one that promises more for that price does.

mod acceptance;
mod chains;
mod costs;
mod draft_head;
mod draft_model;
mod retrieval;

use std::time::{Duration, Instant};

use tokenmill_core::{MAX_TREE_TOKENS, OpTime, Result, Runner};

use crate::{job::Job, scheduler::Scheduler, sequence::Sequence, step::Step};
use chains::ChainDrafter;
pub use chains::DraftNetwork;
use costs::{CostModel, RowBudget};
pub use draft_head::DraftHead;
pub use draft_model::DraftModel;
pub use retrieval::Retrieval;
use retrieval::RetrievalDrafter;

/// The most tokens in a draft.
pub const MAX_DRAFT: usize = MAX_TREE_TOKENS;

/// Runs the drafters, and decides how many tokens they draft for each sequence.
pub struct Speculator {
    retrieval: Option<RetrievalDrafter>,
    chains: Option<ChainDrafter>,
    fixed_length: Option<usize>,
    costs: CostModel,
    /// The time that retrieval has taken in the current step. It grows with the rows, and so counts as part of their cost.
    retrieval_time: Duration,
}

impl Speculator {
    /// With a `fixed_length`, drafts have that many tokens wherever they can, whether or not that pays.
    pub fn new(retrieval: Option<Retrieval>, network: Option<DraftNetwork>, fixed_length: Option<usize>) -> Self {
        Self {
            retrieval: retrieval.map(RetrievalDrafter::new),
            chains: network.map(ChainDrafter::new),
            fixed_length,
            costs: CostModel::default(),
            retrieval_time: Duration::ZERO,
        }
    }

    /// Drops what is kept for a request that has ended.
    pub(crate) fn remove(&mut self, sequence: &Sequence<Job>) {
        if let Some(retrieval) = &mut self.retrieval {
            retrieval.remove(sequence);
        }
        if let Some(chains) = &mut self.chains {
            chains.remove(sequence.job.id);
        }
    }

    /// Drops all that a panic may have left half changed.
    pub(crate) fn reset(&mut self) {
        if let Some(retrieval) = &mut self.retrieval {
            retrieval.reset();
        }
        if let Some(chains) = &mut self.chains {
            chains.reset();
        }
    }

    /// The time spent in a draft model, if there is one.
    pub(crate) fn profile(&self) -> Option<OpTime> {
        self.chains.as_ref()?.profile()
    }

    /// Adds draft tokens to a step, as far as they are likely to pay.
    pub(crate) fn propose(
        &mut self,
        step: &mut Step,
        scheduler: &mut Scheduler<Job>,
        runner: &mut dyn Runner,
    ) -> Result<()> {
        // Do not speculate in steps with prefill: prefill rows are never wasted, and draft rows may be.
        // One row of a prompt that is being scored looks like a decode row, but has more tokens after it.
        let is_at_end = |sequence: &Sequence<Job>| sequence.kv.computed + 1 == sequence.tokens.len();
        if !step.is_decode_only()
            || !step.scheduled.iter().all(|scheduled| is_at_end(&scheduler.sequences()[scheduled.index]))
        {
            return Ok(());
        }
        let budget = self.row_budget(step.scheduled.len(), runner);
        let started = Instant::now();
        let may_branch = runner.verifies_trees();
        let retrieval = self.retrieval.as_mut();
        let trees =
            retrieval.map(|retrieval| retrieval.grow_trees(step, scheduler.sequences_mut(), &budget, may_branch));
        self.retrieval_time = started.elapsed();

        let chains = self.chains.as_mut().map(|chains| {
            let planned = chains.choose_lengths(step, scheduler.sequences(), &budget);
            (chains, planned)
        });
        let trees_gain = trees.as_ref().map_or(0.0, |trees| trees.gain);
        if let Some((chains, mut planned)) = chains.filter(|(_, planned)| planned.gain > trees_gain) {
            for (scheduled, len) in step.scheduled.iter().zip(&mut planned.lengths) {
                *len = scheduler.reserve_drafts(scheduled.index, *len);
            }
            chains.propose(step, &planned.lengths, scheduler.sequences(), runner, &mut self.costs)?;
        } else if let Some(trees) = trees {
            for (scheduled, tree) in step.scheduled.iter_mut().zip(trees.trees) {
                scheduled.draft = tree.likeliest(scheduler.reserve_drafts(scheduled.index, tree.len()));
            }
        }
        if step.scheduled.iter().any(|scheduled| !scheduled.draft.tokens.is_empty()) {
            scheduler.add_drafts(step);
        }
        Ok(())
    }

    /// Keeps the likeliest tokens of each row of a step's logits, for later drafts.
    pub(crate) fn recycle(&mut self, step: &Step, outputs: &[f32], sequences: &[Sequence<Job>]) {
        if let Some(retrieval) = &mut self.retrieval {
            let started = Instant::now();
            retrieval.observe(step, outputs, sequences);
            self.retrieval_time += started.elapsed();
        }
    }

    /// Learns from a step that took `time`, and whose drafts have been verified.
    pub(crate) fn observe(&mut self, step: &Step, time: Duration, sequences: &[Sequence<Job>], runner: &dyn Runner) {
        if step.is_decode_only() {
            let accepted = step.scheduled.iter().map(|scheduled| scheduled.accepted()).sum();
            let rows = step.batch.tokens().len();
            self.costs.observe_decode(step.scheduled.len(), rows, accepted, time + self.retrieval_time);
        } else {
            self.costs.observe_prefill();
        }
        if let Some(chains) = &mut self.chains {
            chains.observe(step, sequences, runner);
        }
    }

    fn row_budget(&self, sequences: usize, runner: &dyn Runner) -> RowBudget {
        let limits = runner.limits();
        let free_rows = (limits.rows.min(limits.output_rows) - sequences).min(limits.speculative_rows);
        match self.fixed_length {
            Some(len) => RowBudget::fixed(sequences, len.min(MAX_DRAFT).min(free_rows / sequences)),
            None => self.costs.budget(sequences, free_rows),
        }
    }
}

/// How many draft tokens in a row a sequence can use. Its last token needs no row, so it is never drafted.
fn max_depth(sequence: &Sequence<Job>) -> usize {
    sequence.job.tokens_left().saturating_sub(1).min(MAX_DRAFT)
}
