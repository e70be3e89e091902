//! Hands out window pages and slots, and remembers the points from which a sequence can go on.
//!
//! Cached pages are not enough for that. A window layer needs its latest pages, which a sequence gives up as it moves on,
//! and a recurrent layer needs its state as it was at that very token. A bookmark keeps both for one prefix.
//! A runner with a [sole state](Limits::unpaged) has one seat and no bookmarks, and can go on only from what it holds.

use tokenmill_core::{CacheKind, Limits, PAGE_SIZE, StateEdit};

use super::scope::{CacheScope, Lookup};

/// Every new sequence is compared with every bookmark.
const MAX_BOOKMARKS: usize = 256;

/// What a sequence or a bookmark holds.
#[derive(Clone, Default)]
pub(super) struct Holding {
    /// The entries before `first` have been given up.
    pub windows: Vec<u32>,
    pub first: usize,
    pub slot: Option<u32>,
}

struct Bookmark {
    tokens: Vec<u32>,
    scope: CacheScope,
    holding: Holding,
}

/// The numbers of one store that were ever handed out. The others take no memory.
#[derive(Default)]
struct Numbers {
    users: Vec<usize>,
    free: Vec<u32>,
}

impl Numbers {
    fn let_go(&mut self, id: u32) {
        self.users[id as usize] -= 1;
        self.free.extend((self.users[id as usize] == 0).then_some(id));
    }
}

pub(super) struct Seats {
    limits: Limits,
    /// How many sequences' worth bookmarks may always hold.
    spare: usize,
    windows: Numbers,
    slots: Numbers,
    /// The one that was used longest ago comes first.
    bookmarks: Vec<Bookmark>,
    /// What a sole state is known to hold. While it is taken, that is the prefix from which its sequence went on.
    held: Vec<u32>,
    held_scope: CacheScope,
    taken: usize,
    most_taken: usize,
}

/// The seats for so many running sequences. Each leaves two bookmarks, and all may share a third.
pub(crate) fn seats_for(running: usize, spare: usize) -> usize {
    running + spare.max(2 * running + 1)
}

pub(super) fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Seats {
    pub fn new(limits: Limits, spare: usize) -> Self {
        let (windows, slots, bookmarks, held, held_scope) = Default::default();
        Self { limits, spare, windows, slots, bookmarks, held, held_scope, taken: 0, most_taken: 0 }
    }

    /// Whether the model has windows or recurrent layers. If not, nothing here holds or limits anything.
    pub fn matter(&self) -> bool {
        self.limits.seq_states > 0
    }

    pub fn are_full(&self) -> bool {
        (self.matter() || self.limits.unpaged.is_some()) && self.taken >= self.limits.sequences
    }

    /// The bookmark from which the most of a request's first `most` tokens need not be computed, and how many that is.
    fn best(&self, request: Lookup, most: usize) -> Option<(usize, usize)> {
        let reach = |(index, Bookmark { tokens: own, scope, holding }): (usize, &Bookmark)| {
            let shared = scope.reusable(request, shared_len(own, request.tokens)).min(most);
            let has_state = !self.limits.is_recurrent || shared == own.len();
            let has_windows = self.limits.window == 0 || self.limits.first_window_page(shared) >= holding.first;
            (shared > 0 && has_state && has_windows).then_some((index, shared))
        };
        self.bookmarks.iter().enumerate().filter_map(reach).max_by_key(|&(_, shared)| shared)
    }

    /// How many of its tokens a request can go on after, given that the pages of the first `cached` are cached.
    pub fn resumable(&self, request: Lookup, cached: usize) -> usize {
        match self.limits.unpaged {
            Some(rewinds_within) => {
                let shared = self.held_scope.reusable(request, shared_len(&self.held, request.tokens)).min(cached);
                if shared == self.held.len() || self.held.len() <= rewinds_within { shared } else { 0 }
            }
            None if self.matter() => self.best(request, cached).map_or(0, |(_, shared)| shared),
            None => cached,
        }
    }

    /// Seats a request that goes on from a position that is [resumable](Self::resumable). The edits must be made at once.
    pub fn take(&mut self, request: Lookup, position: usize, edits: &mut Vec<StateEdit>) -> Holding {
        self.taken += 1;
        self.held.truncate(position);
        self.most_taken = self.most_taken.max(self.taken);
        let mut holding = self.best(request, position).map_or_else(Holding::default, |(index, _)| {
            self.bookmarks[index..].rotate_left(1);
            self.share(&self.bookmarks[self.bookmarks.len() - 1].holding.clone(), position)
        });
        let slot = self.limits.is_recurrent.then(|| self.replace(CacheKind::Slots, holding.slot, edits));
        // Full pages are shared. It will write on the last.
        if let Some(last) = holding.windows.last_mut().filter(|_| !position.is_multiple_of(PAGE_SIZE)) {
            *last = self.replace(CacheKind::Windows, Some(*last), edits);
        }
        Holding { slot, ..holding }
    }

    /// Gives a sequence the window pages for the positions up to `end`, and takes those that `computed` has left behind.
    pub fn slide(&mut self, holding: &mut Holding, computed: usize, end: usize) {
        if self.limits.window > 0 {
            let first = self.limits.first_window_page(computed);
            holding.windows[holding.first..first].iter().for_each(|&page| self.windows.let_go(page));
            holding.first = first;
            while holding.windows.len() * PAGE_SIZE < end {
                holding.windows.push(self.allocate(CacheKind::Windows));
            }
        }
    }

    /// Bookmarks a prefix of a running sequence, whose slot must be at its end. `apply` says whether an edit was made.
    pub fn bookmark(
        &mut self,
        tokens: &[u32],
        scope: &CacheScope,
        holding: &Holding,
        apply: impl FnMut(StateEdit) -> bool,
    ) {
        if self.refresh(tokens, scope) {
            return;
        }
        let (mut kept, mut edits) = (self.share(holding, tokens.len()), Vec::new());
        kept.slot = kept.slot.map(|slot| self.replace(CacheKind::Slots, Some(slot), &mut edits));
        if edits.into_iter().all(apply) { self.add(tokens, scope, kept) } else { self.let_go(kept) }
    }

    /// Takes back a sequence's seat. What it holds becomes a bookmark for the tokens that it computed, if it is to `keep` them.
    pub fn leave(&mut self, holding: Holding, known: &[u32], scope: &CacheScope, keep: bool) {
        self.taken -= 1;
        match self.limits.unpaged {
            Some(_) if keep => {
                known.clone_into(&mut self.held);
                self.held_scope = scope.clone();
            }
            Some(rewinds_within) if known.len() > rewinds_within => self.held.clear(),
            _ => {}
        }
        if self.matter() && keep && !known.is_empty() && !self.refresh(known, scope) {
            let kept = self.share(&holding, known.len());
            self.add(known, scope, kept);
        }
        self.let_go(holding);
    }

    /// Counts the bookmark for these tokens as just used, and returns whether there is one.
    fn refresh(&mut self, tokens: &[u32], scope: &CacheScope) -> bool {
        let found = self.bookmarks.iter().position(|bookmark| {
            bookmark.tokens == tokens && bookmark.scope.reusable(scope.shortest_lookup(), tokens.len()) == tokens.len()
        });
        found.map(|index| self.bookmarks[index..].rotate_left(1)).is_some()
    }

    fn add(&mut self, tokens: &[u32], scope: &CacheScope, holding: Holding) {
        if self.bookmarks.len() >= MAX_BOOKMARKS {
            self.evict();
        }
        self.bookmarks.push(Bookmark { tokens: tokens.to_vec(), scope: scope.clone(), holding });
    }

    fn evict(&mut self) {
        let oldest = self.bookmarks.remove(0);
        self.let_go(oldest.holding);
    }

    /// Holds once more what it takes of a holding to go on from `position`.
    fn share(&mut self, holding: &Holding, position: usize) -> Holding {
        let windows = holding.windows[..holding.windows.len().min(position.div_ceil(PAGE_SIZE))].to_vec();
        let first = self.limits.first_window_page(position).min(windows.len());
        windows[first..].iter().for_each(|&page| self.windows.users[page as usize] += 1);
        holding.slot.iter().for_each(|&slot| self.slots.users[slot as usize] += 1);
        Holding { windows, first, slot: holding.slot }
    }

    fn let_go(&mut self, holding: Holding) {
        holding.windows[holding.first..].iter().for_each(|&page| self.windows.let_go(page));
        holding.slot.iter().for_each(|&slot| self.slots.let_go(slot));
    }

    fn numbers(&mut self, store: CacheKind) -> &mut Numbers {
        if store == CacheKind::Slots { &mut self.slots } else { &mut self.windows }
    }

    /// Trades a hold on a page or slot for a copy of the caller's own.
    fn replace(&mut self, store: CacheKind, from: Option<u32>, edits: &mut Vec<StateEdit>) -> u32 {
        let to = self.allocate(store);
        if let Some(from) = from {
            edits.push(StateEdit::Copy { kind: store, from, to });
            self.numbers(store).let_go(from);
        }
        to
    }

    /// There is always one to be had, since there are more seats than running sequences.
    fn allocate(&mut self, store: CacheKind) -> u32 {
        let each = if store == CacheKind::Slots { 1 } else { self.limits.window_pages_per_sequence() };
        let limit = each * seats_for(self.most_taken, self.spare).min(self.limits.seq_states);
        while self.numbers(store).free.is_empty()
            && self.numbers(store).users.len() >= limit
            && !self.bookmarks.is_empty()
        {
            self.evict();
        }
        let numbers = self.numbers(store);
        let id = numbers.free.pop().unwrap_or(numbers.users.len() as u32);
        numbers.users.resize(numbers.users.len().max(id as usize + 1), 0);
        numbers.users[id as usize] = 1;
        id
    }
}
