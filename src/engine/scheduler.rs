//! Decides which tokens of which sequences go into each step. It does no I/O and sees no tensors.
//!
//! The row budget goes to decoding first, then to chunks of prompts in order of arrival. When pages run out, cached
//! prefixes go first, then paused sequences, then the newest; a sequence that lost its pages is computed again later.

use tokenmill_core::{Batch, Limits, PAGE_SIZE, StateEdit};

use super::pages::PagePool;

pub(super) struct Sequence<J> {
    tokens: Vec<u32>,
    /// The positions whose keys and values are in its pages.
    computed: usize,
    /// The first position whose logits it has yet to get.
    first_wanted: usize,
    /// Empty while it waits.
    pages: Vec<u32>,
    /// Whether its pages join the prefix cache.
    pub keep: bool,
    /// Whether it sits out steps because its reader is behind.
    pub paused: bool,
    pub job: J,
}

impl<J> Sequence<J> {
    pub fn new(tokens: Vec<u32>, first_wanted: usize, keep: bool, job: J) -> Self {
        Self { tokens, computed: 0, first_wanted, pages: Vec::new(), keep, paused: false, job }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
    }

    fn is_running(&self) -> bool {
        !self.pages.is_empty()
    }

    fn release(&mut self, pool: &mut PagePool) {
        let known = if self.keep { &self.tokens[..self.computed] } else { &[] };
        pool.release(std::mem::take(&mut self.pages), known);
        self.computed = 0;
    }
}

/// One sequence's part in a step.
pub(super) struct Member {
    pub index: usize,
    pub rows: usize,
    pub wanted: usize,
}

/// The edits to make, then the batch to run. Members are in the order of its spans.
#[derive(Default)]
pub(super) struct Step {
    pub edits: Vec<StateEdit>,
    pub batch: Batch,
    pub members: Vec<Member>,
}

pub(super) struct Scheduler<J> {
    limits: Limits,
    pool: PagePool,
    /// In order of arrival.
    sequences: Vec<Sequence<J>>,
}

impl<J> Scheduler<J> {
    pub fn new(limits: Limits, idle_pages: usize) -> Self {
        Self { limits, pool: PagePool::new(limits.pages, idle_pages), sequences: Vec::new() }
    }

    pub fn add(&mut self, sequence: Sequence<J>) {
        self.sequences.push(sequence);
    }

    pub fn sequences_mut(&mut self) -> &mut [Sequence<J>] {
        &mut self.sequences
    }

    pub fn remove(&mut self, is_over: impl Fn(&Sequence<J>) -> bool) {
        for mut sequence in self.sequences.extract_if(.., |sequence| is_over(sequence)) {
            sequence.release(&mut self.pool);
        }
    }

    /// Fills `step`. It stays empty only if every sequence is paused.
    pub fn schedule(&mut self, step: &mut Step) {
        step.edits.clear();
        step.batch.clear();
        step.members.clear();
        let is_decoding = |sequence: &Sequence<J>| sequence.is_running() && sequence.computed + 1 == sequence.len();
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            if !sequence.paused && is_decoding(sequence) && self.has_room(step) && self.grow(index) {
                self.enlist(index, step);
            }
        }
        let mut running = self.sequences.iter().filter(|sequence| sequence.is_running() && !sequence.paused).count();
        let mut queue_is_stuck = false;
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            if sequence.paused || is_decoding(sequence) || !self.has_room(step) {
                continue;
            }
            if !sequence.is_running() {
                // Nothing overtakes a waiting sequence, or a long prompt could wait for ever.
                queue_is_stuck = queue_is_stuck || running >= self.limits.sequences || !self.start(index, step);
                if queue_is_stuck {
                    continue;
                }
                running += 1;
            }
            self.enlist(index, step);
        }
    }

    /// Records that a member's rows were computed.
    pub fn commit(&mut self, member: &Member) -> &mut Sequence<J> {
        let sequence = &mut self.sequences[member.index];
        let was_full = sequence.computed / PAGE_SIZE;
        sequence.computed += member.rows;
        sequence.first_wanted += member.wanted;
        if sequence.keep {
            for page in was_full..sequence.computed / PAGE_SIZE {
                self.pool.publish(&mut sequence.pages[..=page], &sequence.tokens[page * PAGE_SIZE..][..PAGE_SIZE]);
            }
        }
        sequence
    }

    fn has_room(&self, step: &Step) -> bool {
        step.members.len() < self.limits.sequences
            && step.batch.tokens().len() < self.limits.rows
            && step.batch.wanted().len() < self.limits.wanted_rows
    }

    fn enlist(&self, index: usize, step: &mut Step) {
        let Sequence { tokens, computed, first_wanted, pages, .. } = &self.sequences[index];
        let end = tokens.len().min(computed + self.limits.rows - step.batch.tokens().len());
        let end = end.min(first_wanted + self.limits.wanted_rows - step.batch.wanted().len());
        let wanted = end.saturating_sub(*first_wanted);
        step.batch.push(*computed, &tokens[*computed..end], &pages[..end.div_ceil(PAGE_SIZE)], wanted);
        step.members.push(Member { index, rows: end - computed, wanted });
    }

    /// Gets a waiting sequence the pages for all its tokens, and whatever of them is cached.
    fn start(&mut self, index: usize, step: &mut Step) -> bool {
        loop {
            let sequence = &mut self.sequences[index];
            let reusable = &sequence.tokens[..sequence.first_wanted];
            if let Some(lease) = self.pool.lease(reusable, sequence.len(), sequence.keep) {
                (sequence.pages, sequence.computed) = (lease.pages, lease.cached);
                step.edits.extend(lease.edit);
                return true;
            }
            if !self.preempt(None) {
                return false;
            }
        }
    }

    /// Gets a decoding sequence the page for its next position.
    fn grow(&mut self, index: usize) -> bool {
        while self.sequences[index].pages.len() * PAGE_SIZE < self.sequences[index].len() {
            match self.pool.allocate() {
                Some(page) => self.sequences[index].pages.push(page),
                None if self.preempt(Some(index)) => {}
                None => return false,
            }
        }
        true
    }

    /// Takes the pages of a paused sequence, or else of the newest that came after `elder`. Neither is in the step yet.
    fn preempt(&mut self, elder: Option<usize>) -> bool {
        let paused = self.sequences.iter().rposition(|sequence| sequence.paused && sequence.is_running());
        let newest =
            self.sequences.iter().rposition(Sequence::is_running).filter(|&i| elder.is_some_and(|elder| i > elder));
        paused.or(newest).map(|victim| self.sequences[victim].release(&mut self.pool)).is_some()
    }
}
