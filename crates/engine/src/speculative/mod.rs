//! Speculative decoding: a drafter proposes the next few tokens of each sequence, and one step verifies them all.
//!
//! The target model samples each position as it would have anyway, and a draft is accepted only while it matches. So
//! speculation changes no token, and the length of drafts is free to adapt to measured times.

mod acceptance;
mod costs;
mod draft_model;
mod ngrams;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokenmill_core::{Batch, Limits, OpTime, Result, Runner};
use tokenmill_cpu::logits::argmax;

use crate::{
    job::Job,
    scheduler::Scheduler,
    sequence::Sequence,
    step::{ScheduledSeq, Step},
};
use acceptance::AcceptanceRate;
use costs::CostModel;
pub use draft_model::DraftModel;
use ngrams::NgramIndex;

/// The most tokens in a draft.
pub const MAX_DRAFT: usize = 15;

/// The acceptance rate that is assumed of a draft head or a draft model, until it has been measured.
const ACCEPTANCE_PRIOR: f64 = 0.85;

/// Where draft tokens come from.
pub enum Drafter {
    /// N-gram lookup (prompt lookup decoding): what followed the same tokens earlier in the sequence.
    Ngrams,
    /// The runner's own [head](tokenmill_core::DraftHead) for multi-token prediction (MTP).
    Head {
        /// Whether each draft token is computed at the next position, rather than all at the same.
        advances_position: bool,
    },
    /// A smaller model.
    Model(Box<DraftModel>),
}

/// What is kept for one request.
#[derive(Default)]
struct DraftState {
    ngrams: NgramIndex,
    acceptance: AcceptanceRate,
    /// The hidden state that gave its latest token, if there is a head to use it.
    hidden: Vec<f32>,
}

/// Runs a drafter, and decides how many tokens it drafts for each sequence.
pub struct Speculator {
    drafter: Drafter,
    fixed_length: Option<usize>,
    costs: CostModel,
    /// By the id of their requests.
    states: BTreeMap<u64, DraftState>,
    /// The draft head's batch, kept for its memory.
    head_batch: Batch,
}

impl Speculator {
    /// With a `fixed_length`, drafts are that long wherever they can be, whether or not that pays.
    pub fn new(drafter: Drafter, fixed_length: Option<usize>) -> Self {
        let costs = CostModel::default();
        Self { drafter, fixed_length, costs, states: BTreeMap::new(), head_batch: Batch::default() }
    }

    /// Drops all that is kept for a request.
    pub(crate) fn remove(&mut self, request_id: u64) {
        self.states.remove(&request_id);
        if let Drafter::Model(model) = &mut self.drafter {
            model.remove(request_id);
        }
    }

    /// Empties a draft model's KV cache.
    pub(crate) fn reset(&mut self) {
        if let Drafter::Model(model) = &mut self.drafter {
            model.reset();
        }
    }

    /// The time spent in a draft model, if there is one.
    pub(crate) fn profile(&self) -> Option<OpTime> {
        if let Drafter::Model(model) = &self.drafter { Some(model.profile()) } else { None }
    }

    /// Adds draft tokens to a step, as far as they are likely to pay.
    pub(crate) fn propose(
        &mut self,
        step: &mut Step,
        scheduler: &mut Scheduler<Job>,
        runner: &mut dyn Runner,
    ) -> Result<()> {
        // Do not speculate in steps with prefill: prefill rows are never wasted, and draft rows may be.
        if !step.is_decode_only() {
            return Ok(());
        }
        let mut lengths = self.choose_lengths(&mut step.scheduled, scheduler.sequences(), runner.limits());
        for (scheduled, len) in step.scheduled.iter().zip(&mut lengths) {
            *len = scheduler.reserve_drafts(scheduled.index, *len);
        }
        let sequences = scheduler.sequences();
        match &mut self.drafter {
            Drafter::Ngrams => {
                for (scheduled, len) in step.scheduled.iter_mut().zip(lengths) {
                    scheduled.drafts.truncate(len);
                }
            }
            &mut Drafter::Head { advances_position } => {
                self.run_head(&mut step.scheduled, &lengths, advances_position, sequences, runner)?;
            }
            Drafter::Model(model) => model.propose(&mut step.scheduled, &lengths, sequences, &mut self.costs)?,
        }
        if step.scheduled.iter().any(|scheduled| !scheduled.drafts.is_empty()) {
            scheduler.add_drafts(step);
        }
        Ok(())
    }

    /// Learns from a step that took `time`, and whose drafts have been verified.
    pub(crate) fn observe(&mut self, step: &Step, time: Duration, sequences: &[Sequence<Job>], runner: &dyn Runner) {
        if step.is_decode_only() {
            self.costs.observe_decode(step.batch.tokens().len(), time);
        } else {
            self.costs.observe_prefill();
        }
        let mut first_row = 0;
        for ScheduledSeq { index, output_rows, drafts, accepted, .. } in &step.scheduled {
            let state = self.states.entry(sequences[*index].job.id).or_default();
            if drafts.is_empty() {
                state.acceptance.record_idle_step();
            }
            // The tokens after the first rejected one were never tested.
            for depth in 0..drafts.len().min(accepted + 1) {
                state.acceptance.record(depth < *accepted);
            }
            if *output_rows > 0
                && let Some(hidden) = runner.hidden(first_row + output_rows - 1 + accepted)
            {
                hidden.clone_into(&mut state.hidden);
            }
            first_row += output_rows + drafts.len();
        }
    }

    /// How many tokens to draft for each sequence of a step.
    fn choose_lengths(
        &mut self,
        scheduled: &mut [ScheduledSeq],
        sequences: &[Sequence<Job>],
        limits: &Limits,
    ) -> Vec<usize> {
        let count = scheduled.len();
        let free_rows = (limits.rows.min(limits.output_rows) - count).min(limits.speculative_rows);
        let probabilities: Vec<_> =
            scheduled.iter_mut().map(|seq| self.acceptance_probs(&sequences[seq.index], &mut seq.drafts)).collect();
        match self.fixed_length {
            Some(len) => probabilities.iter().map(|own| own.len().min(len).min(free_rows / count)).collect(),
            None => {
                let drafting_takes_time = !matches!(self.drafter, Drafter::Ngrams);
                self.costs.best_lengths(&probabilities, free_rows, drafting_takes_time)
            }
        }
    }

    /// For each token of the longest possible draft, the probability that it and all before it are accepted.
    /// N-gram drafts cost nothing, so they are made here, into `drafts`, and cut to length later.
    fn acceptance_probs(&mut self, sequence: &Sequence<Job>, drafts: &mut Vec<u32>) -> Vec<f64> {
        let max_len = sequence.job.tokens_left().saturating_sub(1).min(MAX_DRAFT);
        if max_len == 0 {
            return Vec::new();
        }
        let state = self.states.entry(sequence.job.id).or_default();
        let mut probabilities = match self.drafter {
            Drafter::Ngrams => {
                let (tokens, probabilities) = state.ngrams.propose(&sequence.tokens, max_len).into_iter().unzip();
                *drafts = tokens;
                probabilities
            }
            Drafter::Head { .. } if state.hidden.is_empty() => Vec::new(),
            Drafter::Head { .. } | Drafter::Model(_) => vec![state.acceptance.estimate(ACCEPTANCE_PRIOR); max_len],
        };
        let mut so_far = 1.0;
        for probability in &mut probabilities {
            so_far *= *probability;
            *probability = so_far;
        }
        probabilities
    }

    /// Drafts with the runner's head, one token for each sequence at a time.
    fn run_head(
        &mut self,
        scheduled: &mut [ScheduledSeq],
        lengths: &[usize],
        advances_position: bool,
        sequences: &[Sequence<Job>],
        runner: &mut dyn Runner,
    ) -> Result<()> {
        let Limits { vocabulary, input_embed_width: width, .. } = *runner.limits();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        for depth in 0..longest {
            let started = Instant::now();
            let unfinished: Vec<_> =
                scheduled.iter_mut().zip(lengths).filter(|&(_, &len)| len > depth).map(|(seq, _)| seq).collect();
            self.head_batch.clear();
            for seq in &unfinished {
                let sequence = &sequences[seq.index];
                let computed = sequence.kv.computed;
                let position = if advances_position { computed + depth } else { computed };
                let token = seq.drafts.last().unwrap_or(&sequence.tokens[computed]);
                sequence.add_to_batch(&mut self.head_batch, position, &[*token], 1);
                let state = self.states.entry(sequence.job.id).or_default();
                self.head_batch.add_input_embeds(&state.hidden, width, None);
            }
            let [logits, hidden] = runner.draft(&self.head_batch)?;
            let outputs = logits.chunks(vocabulary).zip(hidden.chunks(width));
            for (seq, (logits, hidden)) in unfinished.into_iter().zip(outputs) {
                seq.drafts.push(argmax(logits));
                let state = self.states.entry(sequences[seq.index].job.id).or_default();
                hidden.clone_into(&mut state.hidden);
            }
            self.costs.observe_draft_pass(started.elapsed());
        }
        Ok(())
    }
}
