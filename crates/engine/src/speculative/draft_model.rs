//! A smaller model that drafts for the target model. It has a scheduler and a KV cache of its own.
//!
//! Each target sequence has a draft sequence, which catches up with it only when a draft is wanted. So the draft model
//! costs nothing while speculation does not pay.

use std::time::Instant;

use tokenmill_core::{Limits, OpTime, Result, Runner};
use tokenmill_cpu::logits::Scratch;

use super::{MAX_DRAFT, chains::PendingChain, costs::CostModel};
use crate::{
    job::Job, kv::IdleCacheBudget, prefill_budget::PrefillBudget, request::Request, scheduler::Scheduler,
    sequence::Sequence, step::Step,
};

/// A draft model with its KV cache.
pub struct DraftModel {
    runner: Box<dyn Runner>,
    /// The job of a draft sequence is the id of its target's request.
    scheduler: Scheduler<u64>,
    step: Step,
    /// The number of token ids that both models have.
    shared_vocabulary: usize,
    scratch: Scratch,
}

/// A chain with its draft sequence.
struct PendingDraft<'a, 'b> {
    /// The index of that sequence.
    index: usize,
    chain: &'a mut PendingChain<'b>,
}

impl DraftModel {
    /// The two vocabularies may differ only in their padding.
    pub fn new(runner: Box<dyn Runner>, idle_cache: IdleCacheBudget, target_vocabulary: usize) -> Self {
        let limits = *runner.limits();
        Self {
            runner,
            scheduler: Scheduler::new(limits, idle_cache, PrefillBudget::default()),
            step: Step::default(),
            shared_vocabulary: target_vocabulary.min(limits.vocabulary),
            scratch: Scratch::default(),
        }
    }

    pub(super) fn remove(&mut self, request_id: u64) {
        self.scheduler.remove(|sequence| sequence.job == request_id);
    }

    pub(super) fn reset(&mut self) {
        self.scheduler.reset();
        self.scheduler.remove(|_| true);
    }

    /// All its ops as one entry.
    pub(super) fn profile(&self) -> OpTime {
        let mut total = OpTime::new("drafts");
        for op in self.runner.profile() {
            total.calls += op.calls;
            total.time += op.time;
        }
        total
    }

    /// Drafts each chain up to its length. One whose draft sequence needs more than a step to catch up stays empty.
    pub(super) fn propose(&mut self, chains: &mut [PendingChain], costs: &mut CostModel) -> Result<()> {
        for sequence in self.scheduler.sequences_mut() {
            sequence.is_paused = true;
        }
        let mut drafts = Vec::new();
        for chain in chains {
            if chain.len > 0
                && let Some(index) = self.sync_with(chain.target)
            {
                drafts.push(PendingDraft { index, chain });
            }
        }
        if drafts.is_empty() {
            return Ok(());
        }
        let outcome = self.catch_up(&mut drafts, costs).and_then(|()| self.extend_drafts(&mut drafts, costs));
        if outcome.is_err() {
            // Their pages may not match their tokens, so they must stay out of the prefix cache.
            for sequence in self.scheduler.sequences_mut() {
                sequence.cacheable = false;
            }
            self.scheduler.remove(|_| true);
        }
        outcome
    }

    /// Gives a target's draft sequence the target's tokens and unpauses it. Returns its index, unless the target has
    /// outgrown the draft model's context.
    fn sync_with(&mut self, target: &Sequence<Job>) -> Option<usize> {
        let Limits { context, vocabulary, .. } = *self.runner.limits();
        if target.tokens.len() >= context {
            return None;
        }
        // Only padding can be past the vocabulary.
        let tokens_from = |start: usize| target.tokens[start..].iter().map(|&id| id.min(vocabulary as u32 - 1));
        let sequences = self.scheduler.sequences_mut();
        if let Some(index) = sequences.iter().position(|sequence| sequence.job == target.job.id) {
            let known = sequences[index].tokens.len();
            sequences[index].is_paused = false;
            self.scheduler.append_tokens(index, tokens_from(known));
            return Some(index);
        }

        let index = sequences.len();
        let mut scope = target.kv.scope.clone();
        // The draft model switches to its long RoPE factors at a length of its own.
        scope.longrope = false;
        let request = Request { cacheable: target.cacheable, scope, ..Request::uncached(tokens_from(0).collect()) };
        self.scheduler.add(Sequence::new(request, 1, target.job.id));
        Some(index)
    }

    /// Runs one step over the tokens that the draft sequences have not seen. Each that reaches its end gets its first
    /// draft token.
    fn catch_up(&mut self, drafts: &mut [PendingDraft], costs: &mut CostModel) -> Result<()> {
        let Self { runner, scheduler, step, shared_vocabulary, scratch } = self;
        let mut first_error = None;
        scheduler.admit(|_, edit| {
            if let Err(error) = runner.edit(edit) {
                first_error.get_or_insert(error);
            }
        });
        if let Some(error) = first_error {
            return Err(error);
        }
        scheduler.schedule(step);
        if step.is_empty() {
            return Ok(());
        }

        let vocabulary = runner.limits().vocabulary;
        let started = Instant::now();
        let mut rows = runner.step(&step.batch)?.chunks(vocabulary);
        for scheduled in &step.scheduled {
            scheduler.commit(scheduled);
            if scheduled.output_rows > 0
                && let Some(draft) = drafts.iter_mut().find(|draft| draft.index == scheduled.index)
                && let Some(logits) = rows.next()
            {
                draft.chain.push_from(&logits[..*shared_vocabulary], |id| id, scratch);
            }
        }
        scheduler.prefill_budget.observe(&step.batch, started.elapsed());
        // A long catch-up is paid for once, and says little about the cost of the next draft.
        if step.scheduled.iter().all(|scheduled| scheduled.rows <= MAX_DRAFT + 1) {
            costs.observe_draft_pass(started.elapsed());
        }
        for scheduled in &step.scheduled {
            scheduler.finish_step(scheduled.index, |edit| runner.edit(edit).is_ok());
        }
        Ok(())
    }

    /// Decodes until each draft that has a first token has reached its length.
    fn extend_drafts(&mut self, drafts: &mut [PendingDraft], costs: &mut CostModel) -> Result<()> {
        let Self { runner, scheduler, step: Step { batch, .. }, shared_vocabulary, scratch } = self;
        let Limits { vocabulary, is_recurrent, .. } = *runner.limits();
        for PendingDraft { index, chain } in &mut *drafts {
            chain.len = if chain.tokens.is_empty() { 0 } else { 1 + scheduler.reserve_drafts(*index, chain.len - 1) };
        }
        loop {
            let started = Instant::now();
            let unfinished: Vec<_> = drafts.iter_mut().filter(|draft| draft.chain.is_unfinished()).collect();
            if unfinished.is_empty() {
                return Ok(());
            }
            batch.clear();
            for draft in &unfinished {
                let sequence = &scheduler.sequences()[draft.index];
                // Recurrent state does not advance over speculative rows, so the whole draft is fed again.
                let cached = if is_recurrent { 0 } else { draft.chain.tokens.len() - 1 };
                let tokens = &draft.chain.tokens[cached..];
                sequence.add_to_batch(batch, sequence.kv.computed + cached, tokens, 1);
                batch.mark_speculative(tokens.len());
            }
            for (draft, logits) in unfinished.into_iter().zip(runner.step(batch)?.chunks(vocabulary)) {
                draft.chain.push_from(&logits[..*shared_vocabulary], |id| id, scratch);
            }
            costs.observe_draft_pass(started.elapsed());
        }
    }
}
