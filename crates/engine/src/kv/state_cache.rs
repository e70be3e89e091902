//! The allocator of sliding-window pages and recurrent-state slots, with state checkpoints (llama.cpp's context
//! checkpoints).
//!
//! For these models, cached KV pages are not enough to resume from a prefix. A sliding-window layer needs its latest
//! pages, which a sequence frees as it moves on, and a recurrent layer needs its state as it was at that very token.
//! A checkpoint keeps both for one prefix.
//!
//! An [unpaged](Limits::unpaged) runner holds one sequence and has no checkpoints. It can resume only from what it
//! holds.

use tokenmill_core::{CacheKind, Limits, PAGE_SIZE, StateEdit};

use super::scope::{CacheScope, Lookup, common_prefix_len};

/// The number is bounded because every new sequence is compared with every checkpoint.
const MAX_CHECKPOINTS: usize = 256;

/// The window pages and the slot that a sequence or a checkpoint holds.
#[derive(Clone, Default)]
pub(crate) struct StateHandle {
    /// The page table of the sliding-window layers.
    pub windows: Vec<u32>,
    /// The entries of `windows` before this have slid out of the window, and were freed.
    pub first_window: usize,
    pub slot: Option<u32>,
}

struct Checkpoint {
    tokens: Vec<u32>,
    scope: CacheScope,
    state: StateHandle,
}

/// Reference counts for the window pages or slots that were ever allocated. The others take no memory.
#[derive(Default)]
struct IdPool {
    ref_counts: Vec<usize>,
    free: Vec<u32>,
}

impl IdPool {
    /// Whether another id could be had only by going past `limit`.
    fn is_exhausted(&self, limit: usize) -> bool {
        self.free.is_empty() && self.ref_counts.len() >= limit
    }

    fn allocate(&mut self) -> u32 {
        let id = self.free.pop().unwrap_or_else(|| {
            self.ref_counts.push(0);
            self.ref_counts.len() as u32 - 1
        });
        self.ref_counts[id as usize] = 1;
        id
    }

    fn add_ref(&mut self, id: u32) {
        self.ref_counts[id as usize] += 1;
    }

    fn drop_ref(&mut self, id: u32) {
        self.ref_counts[id as usize] -= 1;
        if self.ref_counts[id as usize] == 0 {
            self.free.push(id);
        }
    }
}

pub(crate) struct StateCache {
    limits: Limits,
    /// The minimum capacity for checkpoints, in sequences.
    idle_states: usize,
    windows: IdPool,
    slots: IdPool,
    /// The least recently used comes first.
    checkpoints: Vec<Checkpoint>,
    /// The tokens that an unpaged runner is known to hold. While a sequence runs, they are the prefix it resumed from.
    unpaged_tokens: Vec<u32>,
    unpaged_scope: CacheScope,
    /// The number of sequences that hold a state, now and at the peak.
    running: usize,
    peak_running: usize,
}

/// How many sequence states a runner needs for `running` sequences, with at least `idle` more for checkpoints.
/// Each sequence leaves two checkpoints, and all may share a third.
pub fn seq_states_for(running: usize, idle: usize) -> usize {
    running + idle.max(2 * running + 1)
}

impl StateCache {
    pub fn new(limits: Limits, idle_states: usize) -> Self {
        Self {
            limits,
            idle_states,
            windows: IdPool::default(),
            slots: IdPool::default(),
            checkpoints: Vec::new(),
            unpaged_tokens: Vec::new(),
            unpaged_scope: CacheScope::default(),
            running: 0,
            peak_running: 0,
        }
    }

    /// Whether the model has sliding-window or recurrent layers. If not, there is nothing to allocate or checkpoint.
    pub fn is_needed(&self) -> bool {
        self.limits.seq_states > 0
    }

    /// Whether no more sequences can be admitted.
    pub fn is_full(&self) -> bool {
        (self.is_needed() || self.limits.unpaged.is_some()) && self.running >= self.limits.sequences
    }

    /// The longest prefix from which a request can resume, given that the KV pages of `cached` tokens are cached.
    pub fn resumable_len(&self, request: Lookup, cached: usize) -> usize {
        if let Some(rewind_limit) = self.limits.unpaged {
            let held = &self.unpaged_tokens;
            let shared = self.unpaged_scope.reusable(request, 0, common_prefix_len(held, request.tokens)).min(cached);
            if shared == held.len() || held.len() <= rewind_limit { shared } else { 0 }
        } else if self.is_needed() {
            self.best_checkpoint(request, cached).map_or(0, |(_, len)| len)
        } else {
            cached
        }
    }

    /// Allocates the state of a request that resumes from a [resumable](Self::resumable_len) position. The caller must
    /// make the `edits` at once.
    pub fn acquire(&mut self, request: Lookup, position: usize, edits: &mut Vec<StateEdit>) -> StateHandle {
        self.running += 1;
        self.peak_running = self.peak_running.max(self.running);
        self.unpaged_tokens.truncate(position);

        let mut state = StateHandle::default();
        if let Some((index, _)) = self.best_checkpoint(request, position) {
            let saved = self.checkpoints[index].state.clone();
            self.mark_used(index);
            state = self.share(&saved, position);
        }
        state.slot = self.limits.is_recurrent.then(|| self.copy_on_write(CacheKind::Slots, state.slot, edits));
        // Full window pages stay shared, but the sequence will write to a partial one.
        if !position.is_multiple_of(PAGE_SIZE)
            && let Some(last) = state.windows.last_mut()
        {
            *last = self.copy_on_write(CacheKind::Windows, Some(*last), edits);
        }
        state
    }

    /// Frees the window pages that `computed` positions have left behind, and allocates those up to position `end`.
    pub fn slide_window(&mut self, state: &mut StateHandle, computed: usize, end: usize) {
        if self.limits.window == 0 {
            return;
        }
        let first_window = self.limits.first_window_page(computed);
        for &page in &state.windows[state.first_window..first_window] {
            self.windows.drop_ref(page);
        }
        state.first_window = first_window;
        while state.windows.len() * PAGE_SIZE < end {
            state.windows.push(self.allocate(CacheKind::Windows));
        }
    }

    /// Checkpoints a prefix of a running sequence, whose recurrent state must be at the end of that prefix. `apply`
    /// makes an edit, and returns whether it could.
    pub fn checkpoint(
        &mut self,
        tokens: &[u32],
        scope: &CacheScope,
        state: &StateHandle,
        apply: impl FnMut(StateEdit) -> bool,
    ) {
        if self.refresh_checkpoint(tokens, scope) {
            return;
        }
        let mut saved = self.share(state, tokens.len());
        let mut edits = Vec::new();
        if saved.slot.is_some() {
            saved.slot = Some(self.copy_on_write(CacheKind::Slots, saved.slot, &mut edits));
        }
        if edits.into_iter().all(apply) {
            self.add_checkpoint(tokens, scope, saved);
        } else {
            self.drop_refs(saved);
        }
    }

    /// Takes back a sequence's state. If it is `cacheable`, that becomes a checkpoint for its `computed` tokens.
    pub fn release(&mut self, state: StateHandle, computed: &[u32], scope: &CacheScope, cacheable: bool) {
        self.running -= 1;
        if let Some(rewind_limit) = self.limits.unpaged {
            if cacheable {
                computed.clone_into(&mut self.unpaged_tokens);
                self.unpaged_scope = scope.clone();
            } else if computed.len() > rewind_limit {
                self.unpaged_tokens.clear();
            }
        }
        if self.is_needed() && cacheable && !computed.is_empty() && !self.refresh_checkpoint(computed, scope) {
            let saved = self.share(&state, computed.len());
            self.add_checkpoint(computed, scope, saved);
        }
        self.drop_refs(state);
    }

    /// The index of the checkpoint that covers the most of a request's first `max_len` tokens, and how many it covers.
    fn best_checkpoint(&self, request: Lookup, max_len: usize) -> Option<(usize, usize)> {
        let usable = self.checkpoints.iter().enumerate().filter_map(|(index, Checkpoint { tokens, scope, state })| {
            let len = scope.reusable(request, 0, common_prefix_len(tokens, request.tokens)).min(max_len);
            let has_recurrent_state = !self.limits.is_recurrent || len == tokens.len();
            let has_windows = self.limits.window == 0 || self.limits.first_window_page(len) >= state.first_window;
            (len > 0 && has_recurrent_state && has_windows).then_some((index, len))
        });
        usable.max_by_key(|&(_, len)| len)
    }

    /// Marks the checkpoint for these tokens as just used, and returns whether there is one.
    fn refresh_checkpoint(&mut self, tokens: &[u32], scope: &CacheScope) -> bool {
        let found = self.checkpoints.iter().position(|checkpoint| {
            checkpoint.tokens == tokens
                && checkpoint.scope.reusable(scope.shortest_lookup(), 0, tokens.len()) == tokens.len()
        });
        if let Some(index) = found {
            self.mark_used(index);
        }
        found.is_some()
    }

    fn mark_used(&mut self, index: usize) {
        self.checkpoints[index..].rotate_left(1);
    }

    fn add_checkpoint(&mut self, tokens: &[u32], scope: &CacheScope, state: StateHandle) {
        if self.checkpoints.len() >= MAX_CHECKPOINTS {
            self.evict_checkpoint();
        }
        self.checkpoints.push(Checkpoint { tokens: tokens.to_vec(), scope: scope.clone(), state });
    }

    fn evict_checkpoint(&mut self) {
        let oldest = self.checkpoints.remove(0);
        self.drop_refs(oldest.state);
    }

    /// Takes another reference to the parts of a state that are needed to resume from `position`.
    fn share(&mut self, state: &StateHandle, position: usize) -> StateHandle {
        let window_count = state.windows.len().min(position.div_ceil(PAGE_SIZE));
        let windows = state.windows[..window_count].to_vec();
        let first_window = self.limits.first_window_page(position).min(window_count);
        for &page in &windows[first_window..] {
            self.windows.add_ref(page);
        }
        if let Some(slot) = state.slot {
            self.slots.add_ref(slot);
        }
        StateHandle { windows, first_window, slot: state.slot }
    }

    fn drop_refs(&mut self, state: StateHandle) {
        for &page in &state.windows[state.first_window..] {
            self.windows.drop_ref(page);
        }
        if let Some(slot) = state.slot {
            self.slots.drop_ref(slot);
        }
    }

    fn pool(&mut self, kind: CacheKind) -> &mut IdPool {
        if kind == CacheKind::Slots { &mut self.slots } else { &mut self.windows }
    }

    /// Trades a reference to a shared page or slot for an unshared copy. With nothing to copy, it only allocates.
    fn copy_on_write(&mut self, kind: CacheKind, from: Option<u32>, edits: &mut Vec<StateEdit>) -> u32 {
        let to = self.allocate(kind);
        if let Some(from) = from {
            edits.push(StateEdit::Copy { kind, from, to });
            self.pool(kind).drop_ref(from);
        }
        to
    }

    /// It evicts checkpoints as needed. It cannot fail, since the runner has more states than running sequences.
    fn allocate(&mut self, kind: CacheKind) -> u32 {
        let per_sequence = if kind == CacheKind::Slots { 1 } else { self.limits.window_pages_per_sequence() };
        let states = seq_states_for(self.peak_running, self.idle_states).min(self.limits.seq_states);
        while self.pool(kind).is_exhausted(per_sequence * states) && !self.checkpoints.is_empty() {
            self.evict_checkpoint();
        }
        self.pool(kind).allocate()
    }
}
