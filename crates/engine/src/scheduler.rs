//! Continuous batching: decides which tokens of which sequences go into each step. It does no I/O and sees no tensors.
//!
//! Each step has a budget of rows (tokens). Decoding gets them first, and chunked prefill the rest, mostly first come,
//! first served. When KV pages run out, cached prefixes are evicted first. Then paused sequences are preempted, and
//! then the newest. A preempted sequence is recomputed later.
//!
//! The owner calls [`Scheduler::admit`] and [`Scheduler::schedule`], runs the batch, and then calls
//! [`Scheduler::commit`] and [`Scheduler::finish_step`] for each sequence in it.

use std::mem;

use tokenmill_core::{Limits, PAGE_SIZE, Rows, StateEdit};

use crate::{
    kv::{DiskCursor, IdleCacheBudget, Lookup, PrefixCache, SeqKv, StateCache, common_prefix_len},
    prefill_budget::PrefillBudget,
    report::Activity,
    sequence::{Sequence, Status},
    step::{ScheduledSeq, Step},
};

pub(crate) struct Scheduler<J> {
    limits: Limits,
    idle_cache: IdleCacheBudget,
    prefix_cache: PrefixCache,
    state_cache: StateCache,
    pub prefill_budget: PrefillBudget,
    /// A recurrent model's steps end at each multiple of this many positions, so that the disk cache can save its
    /// state.
    pub state_save_interval: Option<usize>,
    /// In order of arrival.
    sequences: Vec<Sequence<J>>,
}

impl<J> Scheduler<J> {
    pub fn new(limits: Limits, idle_cache: IdleCacheBudget, prefill_budget: PrefillBudget) -> Self {
        Self {
            limits,
            idle_cache,
            prefix_cache: PrefixCache::new(limits.pages, idle_cache.pages),
            state_cache: StateCache::new(limits, idle_cache.seq_states),
            prefill_budget,
            state_save_interval: None,
            sequences: Vec::new(),
        }
    }

    pub fn add(&mut self, sequence: Sequence<J>) {
        self.sequences.push(sequence);
    }

    pub fn sequences(&self) -> &[Sequence<J>] {
        &self.sequences
    }

    pub fn sequences_mut(&mut self) -> &mut [Sequence<J>] {
        &mut self.sequences
    }

    pub fn into_sequences(self) -> Vec<Sequence<J>> {
        self.sequences
    }

    /// Removes the sequences for which `is_done` holds, and releases their pages.
    pub fn remove(&mut self, is_done: impl Fn(&Sequence<J>) -> bool) {
        for mut sequence in self.sequences.extract_if(.., |sequence| is_done(sequence)) {
            release(&mut sequence, &mut self.prefix_cache, &mut self.state_cache);
        }
    }

    /// Empties the KV cache. Every admitted sequence waits again, and will be recomputed.
    pub fn reset(&mut self) {
        self.prefix_cache = PrefixCache::new(self.limits.pages, self.idle_cache.pages);
        self.state_cache = StateCache::new(self.limits, self.idle_cache.seq_states);
        for sequence in &mut self.sequences {
            sequence.kv = SeqKv::new(sequence.kv.scope.clone());
            if sequence.is_admitted() {
                sequence.status = Status::Waiting;
            }
        }
    }

    pub fn activity(&self) -> Activity {
        let running = self.sequences.iter().filter(|sequence| sequence.is_admitted()).count();
        Activity {
            running,
            waiting: self.sequences.len() - running,
            pages: self.limits.pages,
            used_pages: self.prefix_cache.pages_in_use(),
            disk_failure: None,
        }
    }

    /// Moves waiting sequences to running, while there is room for them in the batch and in the KV cache.
    ///
    /// `apply` must make each edit to the runner's cache at once.
    pub fn admit(&mut self, mut apply: impl FnMut(&mut Sequence<J>, StateEdit)) {
        self.switch_to_longrope();
        let mut active = self.sequences.iter().filter(|sequence| sequence.is_admitted() && !sequence.is_paused).count();
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            if sequence.status != Status::Waiting || sequence.is_paused {
                continue;
            }
            if active >= self.limits.sequences {
                return;
            }
            // Nothing overtakes a sequence that waits for pages, or a long prompt could starve.
            if !self.wait_for_shared_prefix(index) && !self.allocate(index, &mut apply) {
                return;
            }
            active += 1;
        }
    }

    /// Fills `step` from the running sequences. It stays empty only if none is runnable, or if they wait for the encoder.
    pub fn schedule(&mut self, step: &mut Step) {
        step.batch.clear();
        step.scheduled.clear();
        self.schedule_decodes(step);
        self.schedule_prefills(step);
    }

    /// Records that a step computed a sequence's rows, and adds the pages that they filled to the prefix cache.
    pub fn commit(&mut self, scheduled: &ScheduledSeq) -> &mut Sequence<J> {
        let sequence = &mut self.sequences[scheduled.index];
        let kv = &mut sequence.kv;
        let full_pages_before = kv.computed / PAGE_SIZE;
        kv.computed += scheduled.rows;
        sequence.next_output += scheduled.output_rows;
        sequence.media.release_before(kv.computed);
        if sequence.cacheable {
            for page in full_pages_before..kv.computed / PAGE_SIZE {
                let tokens = &sequence.tokens[page * PAGE_SIZE..][..PAGE_SIZE];
                self.prefix_cache.insert(&mut kv.pages[..=page], tokens, &kv.scope);
            }
        }
        sequence
    }

    /// Saves the state checkpoints that are due, and slides the sequence's window.
    ///
    /// It may free window pages, so it comes after [`Self::commit`] and after anything that reads the pages just
    /// filled. `apply` must make each edit at once, and return whether it could.
    pub fn finish_step(&mut self, index: usize, mut apply: impl FnMut(StateEdit) -> bool) {
        let Sequence { tokens, kv, checkpoints, cacheable, .. } = &mut self.sequences[index];
        for position in checkpoints.extract_if(..=kv.computed, |_| true) {
            // Recurrent state cannot be rewound, so it can be saved only where the step ended.
            let has_state = position == kv.computed || !self.limits.is_recurrent;
            if *cacheable && self.state_cache.is_needed() && has_state {
                self.state_cache.checkpoint(&tokens[..position], &kv.scope, &kv.state, &mut apply);
            }
        }
        let next_step_end = tokens.len().min(kv.computed + self.limits.rows);
        self.state_cache.slide_window(&mut kv.state, kv.computed, next_step_end);
    }

    /// Reserves room for up to `count` draft tokens after a running sequence's own, and returns for how many it could.
    /// It never preempts.
    pub fn reserve_drafts(&mut self, index: usize, count: usize) -> usize {
        let boundary = self.step_boundary(index);
        let Sequence { tokens, kv, .. } = &mut self.sequences[index];
        let mut end = (tokens.len() + count).min(self.limits.context).min(boundary);
        if let Some(longrope_threshold) = self.limits.longrope_threshold
            && !kv.scope.longrope
        {
            end = end.min(longrope_threshold);
        }
        while kv.pages.len() * PAGE_SIZE < end
            && let Some(page) = self.prefix_cache.allocate_page()
        {
            kv.pages.push(page);
        }
        end = end.min(kv.pages.len() * PAGE_SIZE);
        self.state_cache.slide_window(&mut kv.state, kv.computed, end);
        end.saturating_sub(tokens.len())
    }

    /// Rebuilds the batch of a decode-only step with its draft tokens, for which room was
    /// [reserved](Self::reserve_drafts).
    pub fn add_drafts(&self, step: &mut Step) {
        step.batch.clear();
        for ScheduledSeq { index, draft, .. } in &step.scheduled {
            let sequence = &self.sequences[*index];
            let start = sequence.kv.computed;
            let tokens = [&sequence.tokens[start..], &draft.tokens].concat();
            sequence.add_to_batch(&mut step.batch, start, &tokens, tokens.len());
            step.batch.mark_tree(draft.shape);
        }
    }

    /// Appends tokens that were not sampled from the sequence's own logits. It then needs the logits of the last only.
    pub fn append_tokens(&mut self, index: usize, tokens: impl Iterator<Item = u32>) {
        let sequence = &mut self.sequences[index];
        sequence.tokens.extend(tokens);
        sequence.next_output = sequence.tokens.len() - 1;
        if sequence.is_admitted() && self.grow_page_table(index) {
            self.finish_step(index, |_| false);
        } else {
            self.preempt(index);
        }
    }

    /// LongRoPE changes the keys of every position once a sequence outgrows the short context, so it is recomputed.
    fn switch_to_longrope(&mut self) {
        let Some(longrope_threshold) = self.limits.longrope_threshold else { return };
        for sequence in &mut self.sequences {
            if sequence.tokens.len() > longrope_threshold && !sequence.kv.scope.longrope {
                release(sequence, &mut self.prefix_cache, &mut self.state_cache);
                sequence.kv.scope.longrope = true;
                sequence.kv.disk_cursor = DiskCursor::new();
            }
        }
    }

    /// Returns whether a waiting sequence should stay so, because another is about to compute pages that it could
    /// reuse. That other sequence is then asked for a checkpoint at the end of the shared prefix.
    fn wait_for_shared_prefix(&mut self, index: usize) -> bool {
        let waiting = &self.sequences[index];
        let reusable = &waiting.tokens[..waiting.next_output];
        let mut best: Option<(usize, usize)> = None;
        for (other_index, other) in self.sequences.iter().enumerate() {
            let is_filling_cache = other.is_admitted() && other.cacheable && !other.is_paused;
            if !is_filling_cache {
                continue;
            }
            let shareable = reusable.len().min(other.kv.scope.shared_len(&waiting.kv.scope));
            let shared_end = common_prefix_len(&reusable[..shareable], &other.tokens) / PAGE_SIZE * PAGE_SIZE;
            if shared_end > other.kv.computed && best.is_none_or(|(_, best_end)| shared_end >= best_end) {
                best = Some((other_index, shared_end));
            }
        }
        let Some((other_index, shared_end)) = best else { return false };
        self.sequences[other_index].checkpoints.insert(shared_end);
        true
    }

    /// Gives a waiting sequence its state and the pages for all its tokens, reusing the longest cached prefix.
    /// Returns false if there is no room, even after preempting the paused sequences.
    fn allocate(&mut self, index: usize, apply: &mut impl FnMut(&mut Sequence<J>, StateEdit)) -> bool {
        let mut max_reused = self.sequences[index].next_output;
        loop {
            let Sequence { tokens, cacheable, kv, .. } = &self.sequences[index];
            let lookup = Lookup { scope: &kv.scope, tokens };
            let cached = self.prefix_cache.cached_len(lookup, max_reused);
            let reused = self.state_cache.resumable_len(lookup, cached);
            let allocation =
                if self.state_cache.is_full() { None } else { self.prefix_cache.allocate(lookup, reused, *cacheable) };
            let Some(allocation) = allocation else {
                let Some(victim) = self.newest_paused() else { return false };
                self.preempt(victim);
                continue;
            };
            if allocation.cached < reused {
                // There was no free page to copy a partly shared page into. Try again with the shorter prefix.
                max_reused = allocation.cached;
                self.prefix_cache.release(allocation.pages, &[], &kv.scope);
                continue;
            }

            let mut edits = Vec::from_iter(allocation.copy);
            let state = self.state_cache.acquire(lookup, reused, &mut edits);
            let sequence = &mut self.sequences[index];
            sequence.status = Status::Running;
            sequence.kv.pages = allocation.pages;
            sequence.kv.computed = allocation.cached;
            sequence.kv.state = state;
            // Checkpoint at the end of the shared prefix: later prompts will likely branch here too.
            sequence.checkpoints.insert(cached / PAGE_SIZE * PAGE_SIZE);
            sequence.checkpoints.retain(|&position| position > allocation.cached);
            for edit in edits {
                apply(sequence, edit);
            }
            self.finish_step(index, |_| false);
            return true;
        }
    }

    fn schedule_decodes(&mut self, step: &mut Step) {
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            let is_decoding = sequence.is_runnable() && sequence.uncomputed() == 1;
            if is_decoding && self.row_budget(index, step, false) > 0 && self.grow_page_table(index) {
                self.schedule_rows(index, 1, step);
            }
        }
    }

    /// Chunked prefill: fills the rest of the step with as much of each prompt as fits.
    fn schedule_prefills(&self, step: &mut Step) {
        let beside_decodes = !step.is_empty() && !self.limits.non_causal;
        // A short prompt need not wait for a long one to end, but it leaves half of each step to it.
        let short_prompt = self.short_prompt();
        if let Some(index) = short_prompt {
            let budget = self.row_budget(index, step, beside_decodes);
            self.schedule_rows(index, budget / 2, step);
        }
        for (index, _) in self.prefills() {
            if Some(index) != short_prompt {
                let budget = self.row_budget(index, step, beside_decodes);
                self.schedule_rows(index, budget, step);
            }
        }
    }

    /// The runnable sequences that are in prefill, oldest first, with their indices.
    fn prefills(&self) -> impl Iterator<Item = (usize, &Sequence<J>)> {
        self.sequences.iter().enumerate().filter(|(_, sequence)| sequence.is_runnable() && sequence.uncomputed() > 1)
    }

    /// The shortest prefill, if it has less than half as much left as the oldest.
    fn short_prompt(&self) -> Option<usize> {
        if self.limits.non_causal {
            return None;
        }
        let (_, oldest) = self.prefills().next()?;
        let (index, shortest) = self.prefills().min_by_key(|(_, sequence)| sequence.uncomputed())?;
        (oldest.uncomputed() > 2 * shortest.uncomputed()).then_some(index)
    }

    /// The most rows that a sequence may add to the step.
    fn row_budget(&self, index: usize, step: &Step, beside_decodes: bool) -> usize {
        let sequence = &self.sequences[index];
        let batch = &step.batch;
        if step.scheduled.len() >= self.limits.sequences || batch.output_rows().len() >= self.limits.output_rows {
            return 0;
        }
        let mut rows = self.limits.rows - batch.tokens().len();
        if beside_decodes {
            rows = rows.min(self.prefill_budget.rows(batch, sequence.kv.computed));
        }
        // With bidirectional attention, a sequence cannot be split into chunks.
        if self.limits.non_causal && rows < sequence.uncomputed() { 0 } else { rows }
    }

    /// The position at which a recurrent sequence's step must end, because its state can be saved only between steps.
    fn step_boundary(&self, index: usize) -> usize {
        let sequence = &self.sequences[index];
        if !self.limits.is_recurrent || !sequence.cacheable {
            return usize::MAX;
        }
        let next_checkpoint = sequence.checkpoints.first().copied().unwrap_or(usize::MAX);
        match self.state_save_interval {
            Some(interval) => next_checkpoint.min((sequence.kv.computed + 1).next_multiple_of(interval)),
            None => next_checkpoint,
        }
    }

    /// Adds up to `max_rows` of a sequence's uncomputed tokens to the step.
    fn schedule_rows(&self, index: usize, max_rows: usize, step: &mut Step) {
        let sequence = &self.sequences[index];
        if max_rows == 0 || sequence.awaited_item(&self.limits).is_some() {
            return;
        }
        let start = sequence.kv.computed;
        let free_output_rows = self.limits.output_rows - step.batch.output_rows().len();
        let end = (start + max_rows)
            .min(sequence.tokens.len())
            .min(sequence.next_output + free_output_rows)
            .min(self.step_boundary(index));
        let free_rows = self.limits.rows - step.batch.tokens().len();
        let Some(end) = sequence.media.span_end(start..end, start + free_rows) else { return };
        let output_rows = end.saturating_sub(sequence.next_output);

        let input_embeds = sequence.media.count_rows(start..end);
        if input_embeds > 0 && step.batch.count(Rows::InputEmbeds) + input_embeds > self.limits.input_embed_rows {
            return;
        }

        sequence.add_to_batch(&mut step.batch, start, &sequence.tokens[start..end], output_rows);
        step.scheduled.push(ScheduledSeq::new(index, end - start, output_rows));
    }

    /// Allocates pages for the tokens that a running sequence has gained, and returns whether it could. It may preempt
    /// paused and newer sequences, none of which is in the step yet.
    fn grow_page_table(&mut self, index: usize) -> bool {
        while self.sequences[index].kv.pages.len() * PAGE_SIZE < self.sequences[index].tokens.len() {
            if let Some(page) = self.prefix_cache.allocate_page() {
                self.sequences[index].kv.pages.push(page);
            } else if let Some(victim) = self.newest_paused().or_else(|| self.newest_after(index)) {
                self.preempt(victim);
            } else {
                return false;
            }
        }
        true
    }

    /// The newest admitted sequence that is paused.
    fn newest_paused(&self) -> Option<usize> {
        self.sequences.iter().rposition(|sequence| sequence.is_admitted() && sequence.is_paused)
    }

    /// The newest admitted sequence, if it arrived after the one at `index`.
    fn newest_after(&self, index: usize) -> Option<usize> {
        self.sequences.iter().rposition(Sequence::is_admitted).filter(|&newest| newest > index)
    }

    fn preempt(&mut self, index: usize) {
        release(&mut self.sequences[index], &mut self.prefix_cache, &mut self.state_cache);
    }
}

/// Takes back a sequence's pages and state. If it is cacheable, what it computed stays in the prefix cache.
fn release<J>(sequence: &mut Sequence<J>, prefix_cache: &mut PrefixCache, state_cache: &mut StateCache) {
    if sequence.is_admitted() {
        sequence.status = Status::Waiting;
    }
    let Sequence { tokens, kv, cacheable, .. } = sequence;
    if kv.pages.is_empty() {
        return;
    }
    let computed = &tokens[..kv.computed];
    state_cache.release(mem::take(&mut kv.state), computed, &kv.scope, *cacheable);
    prefix_cache.release(mem::take(&mut kv.pages), if *cacheable { computed } else { &[] }, &kv.scope);
    kv.computed = 0;
}
