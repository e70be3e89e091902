//! Decides which tokens of which sequences go into each step. It does no I/O and sees no tensors.
//!
//! The row budget goes to decoding first, then to chunks of prompts, mostly in order of arrival. When pages run out, cached
//! prefixes go first, then paused sequences, then the newest; a sequence that lost its pages is computed again later.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use tokenmill_core::{Batch, Limits, PAGE_SIZE, Result, Rows, SeqState, StateEdit, ensure};

use super::{
    Activity, Clip,
    disk::Trail,
    pace::Pace,
    pages::PagePool,
    scope::{CacheScope, Lookup},
    seats::{Holding, Seats, shared_len},
};

/// What finished requests may always leave behind.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spare {
    pub pages: usize,
    pub seq_states: usize,
}

pub(super) struct Sequence<J> {
    pub tokens: Vec<u32>,
    /// The positions whose keys and values are in its pages.
    computed: usize,
    /// The first position whose logits it has yet to get.
    first_wanted: usize,
    /// Empty while it waits.
    pub pages: Vec<u32>,
    pub holding: Holding,
    /// The positions from which later requests are likely to go on.
    pub bookmarks: BTreeSet<usize>,
    /// Whether its pages join the prefix cache.
    pub keep: bool,
    pub scope: CacheScope,
    /// Whether it sits out steps because its reader is behind.
    pub paused: bool,
    /// Whether it sits out a step because more of its pages may be on disk.
    pub restoring: bool,
    pub trail: Trail,
    /// Its audio, while that waits for the encoder, and after.
    pub unheard: Option<Arc<Clip>>,
    audio: Option<Arc<Clip>>,
    pub job: J,
}

impl<J> Sequence<J> {
    pub fn new(tokens: Vec<u32>, first_wanted: usize, keep: bool, job: J) -> Self {
        Self {
            tokens,
            computed: 0,
            first_wanted,
            pages: Vec::new(),
            holding: Holding::default(),
            bookmarks: BTreeSet::new(),
            keep,
            scope: CacheScope::default(),
            paused: false,
            restoring: false,
            trail: Trail::new(),
            unheard: None,
            audio: None,
            job,
        }
    }

    /// Takes a clip that has been encoded. It is the encoder that decides how many tokens its rows stand in for.
    pub fn take_audio(&mut self, clip: Arc<Clip>, limits: &Limits) -> Result<()> {
        if let (Some(tokens), Some(rows)) = (clip.replaces.clone(), clip.rows.get()) {
            let pad = self.tokens[tokens.start];
            self.tokens.splice(tokens, std::iter::repeat_n(pad, rows.len() / limits.input_embed_width));
            self.first_wanted = self.tokens.len() - 1;
        }
        self.audio = Some(clip);
        ensure!(self.tokens.len() < limits.context, Model, "the encoder gave more rows than the context holds");
        Ok(())
    }

    /// The rows of audio that go with some positions, and the position from which they stand in for tokens, if they do.
    fn input_embeds(&self, positions: Range<usize>, width: usize) -> Option<(&[f32], Option<usize>)> {
        let clip = self.audio.as_ref()?;
        let (rows, Some(Range { start: first, .. })) = (clip.rows.get()?, clip.replaces.clone()) else {
            return clip.rows.get().filter(|_| positions.start == 0).map(|rows| (&rows[..], None));
        };
        let (start, end) = (positions.start.max(first), positions.end.min(first + rows.len() / width));
        (start < end).then(|| (&rows[(start - first) * width..(end - first) * width], Some(start)))
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    /// The indices of the pages that it will fill next, as far as it needs no logits from them.
    pub fn reusable_pages(&self) -> Range<usize> {
        self.computed / PAGE_SIZE..if self.is_running() { self.first_wanted / PAGE_SIZE } else { 0 }
    }

    /// Adds to a batch some tokens at positions that it has pages for.
    pub fn push(&self, batch: &mut Batch, start: usize, tokens: &[u32], wanted: usize) {
        let longrope = self.scope.longrope;
        let seat = SeqState { windows: &self.holding.windows, slot: self.holding.slot.unwrap_or(0), longrope };
        batch.push_with_state(start, tokens, &self.pages[..(start + tokens.len()).div_ceil(PAGE_SIZE)], wanted, seat);
    }

    fn left(&self) -> usize {
        self.tokens.len() - self.computed
    }

    fn is_running(&self) -> bool {
        !self.pages.is_empty()
    }

    fn release(&mut self, pool: &mut PagePool, seats: &mut Seats) {
        let known = if self.keep { &self.tokens[..self.computed] } else { &[] };
        if self.is_running() {
            seats.leave(std::mem::take(&mut self.holding), &self.tokens[..self.computed], &self.scope, self.keep);
        }
        pool.release(std::mem::take(&mut self.pages), known, &self.scope);
        self.computed = 0;
    }
}

/// One sequence's part in a step.
pub(super) struct Member {
    pub index: usize,
    pub rows: usize,
    pub wanted: usize,
    /// The tokens that are tried after those rows, and how many of them held.
    pub drafts: Vec<u32>,
    pub accepted: usize,
}

impl Member {
    pub fn new(index: usize, rows: usize, wanted: usize) -> Self {
        Self { index, rows, wanted, drafts: Vec::new(), accepted: 0 }
    }
}

/// The batch to run. Members are in the order of its spans.
#[derive(Default)]
pub(super) struct Step {
    pub batch: Batch,
    pub members: Vec<Member>,
}

impl Step {
    pub fn is_decoding(&self) -> bool {
        !self.members.is_empty() && self.members.iter().all(|member| (member.rows, member.wanted) == (1, 1))
    }
}

pub(super) struct Scheduler<J> {
    limits: Limits,
    spare: Spare,
    pool: PagePool,
    seats: Seats,
    pub pace: Pace,
    /// A recurrent model ends a step at each multiple of this, where the disk cache takes its slot.
    pub pause_every: Option<usize>,
    /// In order of arrival.
    sequences: Vec<Sequence<J>>,
}

impl<J> Scheduler<J> {
    pub fn new(limits: Limits, spare: Spare, pace: Pace) -> Self {
        let (pool, seats) = (PagePool::new(limits.pages, spare.pages), Seats::new(limits, spare.seq_states));
        Self { limits, spare, pool, seats, pace, pause_every: None, sequences: Vec::new() }
    }

    /// Forgets what every page and seat holds. All sequences wait again.
    pub fn reset(&mut self) {
        self.pool = PagePool::new(self.limits.pages, self.spare.pages);
        self.seats = Seats::new(self.limits, self.spare.seq_states);
        for sequence in &mut self.sequences {
            sequence.pages.clear();
            sequence.holding = Holding::default();
            sequence.computed = 0;
            sequence.trail = Trail::new();
        }
    }

    pub fn add(&mut self, sequence: Sequence<J>) {
        self.sequences.push(sequence);
    }

    pub fn sequences_mut(&mut self) -> &mut [Sequence<J>] {
        &mut self.sequences
    }

    pub fn remove(&mut self, is_over: impl Fn(&Sequence<J>) -> bool) {
        for mut sequence in self.sequences.extract_if(.., |sequence| is_over(sequence)) {
            sequence.release(&mut self.pool, &mut self.seats);
        }
    }

    pub fn activity(&self) -> Activity {
        let running = self.sequences.iter().filter(|sequence| sequence.is_running()).count();
        let (waiting, pages, used_pages) = (self.sequences.len() - running, self.limits.pages, self.pool.in_use());
        Activity { running, waiting, pages, used_pages, ..Activity::default() }
    }

    /// Gives waiting sequences their pages, as far as there are places and pages. `apply` must make each edit at once.
    pub fn start(&mut self, mut apply: impl FnMut(&mut Sequence<J>, StateEdit)) {
        // A sequence that has grown long is computed again from its start.
        let short = self.limits.short_context.unwrap_or(usize::MAX);
        for sequence in self.sequences.iter_mut().filter(|it| it.tokens.len() > short && !it.scope.longrope) {
            sequence.release(&mut self.pool, &mut self.seats);
            sequence.scope.longrope = true;
            sequence.trail = Trail::new();
        }
        let mut active = self.sequences.iter().filter(|sequence| sequence.is_running() && !sequence.paused).count();
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            if sequence.paused || sequence.is_running() || sequence.unheard.is_some() {
                continue;
            }
            // Nothing overtakes a sequence that waits for room, or a long prompt could wait for ever.
            if active >= self.limits.sequences || !(self.awaits_prefix(index) || self.lease(index, &mut apply)) {
                return;
            }
            active += 1;
        }
    }

    /// Whether another sequence is about to compute a page that this one could then share.
    fn awaits_prefix(&mut self, index: usize) -> bool {
        let Sequence { tokens, first_wanted, scope, .. } = &self.sequences[index];
        let reusable = &tokens[..*first_wanted];
        let others = (0..)
            .zip(&self.sequences)
            .filter(|(_, other)| other.is_running() && other.keep && !other.paused && other.scope.shares_with(scope));
        let shared =
            others.map(|(number, other)| (number, shared_len(reusable, &other.tokens) / PAGE_SIZE * PAGE_SIZE));
        let best = shared
            .filter(|&(number, end): &(usize, _)| end > self.sequences[number].computed)
            .max_by_key(|&(_, end)| end);
        best.map(|(number, end)| self.sequences[number].bookmarks.insert(end)).is_some()
    }

    /// Fills `step` from the sequences that have started. It stays empty only if all are paused or restoring.
    pub fn schedule(&mut self, step: &mut Step) {
        step.batch.clear();
        step.members.clear();
        let is_ready = |sequence: &Sequence<J>| sequence.is_running() && !sequence.paused && !sequence.restoring;
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            if is_ready(sequence) && sequence.left() == 1 && self.room(index, step, false) > 0 && self.grow(index) {
                self.enlist(index, 1, step);
            }
        }
        let is_paced = !step.members.is_empty() && !self.limits.non_causal;
        let prompts = || (0..).zip(&self.sequences).filter(|(_, sequence)| is_ready(sequence) && sequence.left() > 1);
        // A short prompt need not wait for a long one to end, but it leaves half of each step to that.
        let shortest = prompts().min_by_key(|(_, sequence)| sequence.left()).filter(|&(index, sequence)| {
            !self.limits.non_causal
                && prompts().next().is_some_and(|(oldest, first)| oldest != index && first.left() > 2 * sequence.left())
        });
        if let Some((index, _)) = shortest {
            self.enlist(index, self.room(index, step, is_paced) / 2, step);
        }
        for (index, _) in prompts().filter(|&(index, _)| shortest.is_none_or(|(first, _)| first != index)) {
            self.enlist(index, self.room(index, step, is_paced), step);
        }
    }

    /// Gets a running sequence room for up to `count` tokens after its own, at no other's cost. Returns for how many.
    pub fn reserve(&mut self, index: usize, count: usize) -> usize {
        let (pause, sequence) = (self.next_pause(index), &mut self.sequences[index]);
        let (len, short) = (sequence.tokens.len(), self.limits.short_context.filter(|_| !sequence.scope.longrope));
        let end = (len + count).min(self.limits.context).min(short.unwrap_or(usize::MAX)).min(pause);
        let missing = end.div_ceil(PAGE_SIZE).saturating_sub(sequence.pages.len());
        sequence.pages.extend((0..missing).map_while(|_| self.pool.allocate()));
        let end = end.min(sequence.pages.len() * PAGE_SIZE);
        self.seats.slide(&mut sequence.holding, sequence.computed, end);
        end.saturating_sub(len)
    }

    /// Puts the drafts of a decoding step's members into its batch. Their room must have been [reserved](Self::reserve).
    pub fn add_drafts(&self, step: &mut Step) {
        step.batch.clear();
        for Member { index, drafts, .. } in &step.members {
            let sequence = &self.sequences[*index];
            let tokens = [&sequence.tokens[sequence.computed..], drafts].concat();
            sequence.push(&mut step.batch, sequence.computed, &tokens, tokens.len());
            step.batch.mark_speculative(drafts.len());
        }
    }

    /// Adds tokens that did not come from a sequence's own logits. It then wants those of the last.
    pub fn append(&mut self, index: usize, tokens: impl Iterator<Item = u32>) {
        let sequence = &mut self.sequences[index];
        sequence.tokens.extend(tokens);
        sequence.first_wanted = sequence.tokens.len() - 1;
        match sequence.is_running() && self.grow(index) {
            true => self.settle(index, |_| false),
            false => self.sequences[index].release(&mut self.pool, &mut self.seats),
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
                let tokens = &sequence.tokens[page * PAGE_SIZE..][..PAGE_SIZE];
                self.pool.publish(&mut sequence.pages[..=page], tokens, &sequence.scope);
            }
        }
        sequence
    }

    /// Follows [`Self::commit`] and any use of the pages just filled: sets the bookmarks that are due, and slides the
    /// windows. `apply` must make each edit at once, and say whether it could.
    pub fn settle(&mut self, index: usize, mut apply: impl FnMut(StateEdit) -> bool) {
        let Sequence { tokens, computed, holding, bookmarks, keep, scope, .. } = &mut self.sequences[index];
        for position in bookmarks.extract_if(..=*computed, |_| true) {
            if *keep && self.seats.matter() && (position == *computed || !self.limits.is_recurrent) {
                self.seats.bookmark(&tokens[..position], scope, holding, &mut apply);
            }
        }
        self.seats.slide(holding, *computed, tokens.len().min(*computed + self.limits.rows));
    }

    /// The most rows that a sequence could add to the step.
    fn room(&self, index: usize, step: &Step, is_paced: bool) -> usize {
        let (sequence, batch) = (&self.sequences[index], &step.batch);
        let rows = self.limits.rows - batch.tokens().len();
        let rows = if is_paced { rows.min(self.pace.rows(batch, sequence.computed)) } else { rows };
        let is_cut = self.limits.non_causal && rows < sequence.left();
        let is_full =
            step.members.len() >= self.limits.sequences || batch.output_rows().len() >= self.limits.output_rows;
        if is_cut || is_full { 0 } else { rows }
    }

    /// The position at which a step must end for a sequence, because a slot can be copied only between steps.
    fn next_pause(&self, index: usize) -> usize {
        let Sequence { computed, bookmarks, keep, .. } = &self.sequences[index];
        let pauses = [bookmarks.first().copied(), self.pause_every.map(|len| (computed + 1).next_multiple_of(len))];
        pauses.into_iter().flatten().filter(|_| self.limits.is_recurrent && *keep).min().unwrap_or(usize::MAX)
    }

    fn enlist(&self, index: usize, room: usize, step: &mut Step) {
        let sequence @ Sequence { tokens, computed, first_wanted, .. } = &self.sequences[index];
        let end = tokens
            .len()
            .min(computed + room)
            .min(first_wanted + self.limits.output_rows - step.batch.output_rows().len());
        let (end, width) = (end.min(self.next_pause(index)), self.limits.input_embed_width);
        let (wanted, input_embeds) = (end.saturating_sub(*first_wanted), sequence.input_embeds(*computed..end, width));
        let fits = |(rows, _): (&[f32], _)| {
            step.batch.count(Rows::InputEmbeds) + rows.len() / width <= self.limits.input_embed_rows
        };
        if room > 0 && input_embeds.is_none_or(fits) {
            sequence.push(&mut step.batch, *computed, &tokens[*computed..end], wanted);
            input_embeds.into_iter().for_each(|(rows, replaced)| step.batch.add_input_embeds(rows, width, replaced));
            step.members.push(Member::new(index, end - computed, wanted));
        }
    }

    /// Gets a waiting sequence a seat, the pages for all its tokens, and whatever of them is cached.
    fn lease(&mut self, index: usize, apply: &mut impl FnMut(&mut Sequence<J>, StateEdit)) -> bool {
        let mut most = self.sequences[index].first_wanted;
        loop {
            let Sequence { tokens, keep, scope, .. } = &self.sequences[index];
            let request = Lookup { scope, tokens };
            let cached = self.pool.cached(request, most);
            let reused = self.seats.resumable(request, cached);
            match (!self.seats.are_full()).then(|| self.pool.lease(request, reused, *keep)).flatten() {
                // There was no page for a copy of the last.
                Some(lease) if lease.cached < reused => {
                    most = lease.cached;
                    self.pool.release(lease.pages, &[], scope);
                }
                Some(lease) => {
                    let mut edits = Vec::from_iter(lease.edit);
                    let holding = self.seats.take(request, reused, &mut edits);
                    let sequence = &mut self.sequences[index];
                    (sequence.pages, sequence.computed, sequence.holding) = (lease.pages, lease.cached, holding);
                    // Where two prompts have parted, a third may.
                    sequence.bookmarks.insert(cached / PAGE_SIZE * PAGE_SIZE);
                    sequence.bookmarks.retain(|&position| position > lease.cached);
                    edits.into_iter().for_each(|edit| apply(sequence, edit));
                    self.settle(index, |_| false);
                    return true;
                }
                None if self.preempt(None) => {}
                None => return false,
            }
        }
    }

    /// Gets a running sequence the pages for the tokens that it has gained.
    fn grow(&mut self, index: usize) -> bool {
        while self.sequences[index].pages.len() * PAGE_SIZE < self.sequences[index].tokens.len() {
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
        paused.or(newest).map(|victim| self.sequences[victim].release(&mut self.pool, &mut self.seats)).is_some()
    }
}
