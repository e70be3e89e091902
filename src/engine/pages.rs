//! Hands out page numbers, and remembers which tokens the pages hold so that prefixes are computed once.
//!
//! Known pages form a tree: a page's parent holds the tokens before its own. Tokens are compared whole, not by hash.
//! Whoever uses a page uses all its ancestors, so an idle page has only idle descendants, and leaves are evicted first.

use tokenmill_core::{CacheKind, PAGE_SIZE, StateEdit};

use super::{
    scope::{CacheScope, Lookup},
    seats::shared_len,
};

#[derive(Default)]
struct Page {
    users: usize,
    /// Empty unless the page is in the tree. Only a leaf has fewer than a full page of them.
    tokens: Vec<u32>,
    /// That of the request that computed it.
    scope: CacheScope,
    parent: Option<u32>,
    children: Vec<u32>,
    last_used: u64,
}

/// The pages of a sequence that is starting.
pub(super) struct Lease {
    pub pages: Vec<u32>,
    /// The positions that they hold already, once `edit` is made.
    pub cached: usize,
    pub edit: Option<StateEdit>,
}

pub(super) struct PagePool {
    /// Those that were ever handed out. A page takes no memory before that.
    pages: Vec<Page>,
    capacity: usize,
    roots: Vec<u32>,
    free: Vec<u32>,
    in_use: usize,
    /// Beyond this many idle pages, an old one is recycled rather than a new one touched. It grows to the most that
    /// were ever in use, so the cache follows the work and not the model's largest context.
    idle_limit: usize,
    clock: u64,
}

impl PagePool {
    pub fn new(capacity: usize, idle_limit: usize) -> Self {
        Self { pages: Vec::new(), capacity, roots: Vec::new(), free: Vec::new(), in_use: 0, idle_limit, clock: 0 }
    }

    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// The full pages that hold the start of a request's first `most` tokens, and a page with some more, with their number.
    fn find(&self, request: Lookup, most: usize) -> (Vec<u32>, Option<(u32, usize)>) {
        let mut pages = Vec::new();
        for (start, tokens) in (0..most).step_by(PAGE_SIZE).zip(request.tokens.chunks(PAGE_SIZE)) {
            let found = self.best_child(pages.last().copied(), tokens, request);
            match found.map(|(page, shared)| (page, shared.min(most - start))) {
                Some((page, PAGE_SIZE)) => pages.push(page),
                partial => return (pages, partial),
            }
        }
        (pages, None)
    }

    /// How many of a request's first `most` tokens it can take from the cache.
    pub fn cached(&self, request: Lookup, most: usize) -> usize {
        let (pages, partial) = self.find(request, most);
        pages.len() * PAGE_SIZE + partial.map_or(0, |(_, shared)| shared)
    }

    /// Finds pages for all of a request's tokens, with up to `most` of them cached, or takes nothing if there are too few.
    /// `will_keep` says that the sequence will return what it computes to the cache.
    pub fn lease(&mut self, request: Lookup, most: usize, will_keep: bool) -> Option<Lease> {
        let (mut pages, partial) = self.find(request, most);
        let needed = request.tokens.len().div_ceil(PAGE_SIZE);
        let idle_hits = pages.iter().filter(|&&page| self.page(page).users == 0).count();
        if self.in_use + idle_hits + needed - pages.len() > self.capacity {
            return None;
        }
        pages.iter().for_each(|&page| self.hold(page));

        let (mut cached, mut edit) = (pages.len() * PAGE_SIZE, None);
        if let Some((from, shared)) = partial {
            self.hold(from);
            // A private page stays, or its owner could tell that someone's prompt starts with its own.
            if will_keep && shared == self.page(from).tokens.len() && !self.page(from).scope.is_private() {
                // The sequence continues all that the page holds, so it can write on in place.
                self.unlink(from);
                pages.push(from);
                cached += shared;
            } else {
                if let Some(to) = self.allocate() {
                    pages.push(to);
                    (cached, edit) = (cached + shared, Some(StateEdit::Copy { kind: CacheKind::Pages, from, to }));
                }
                self.let_go(from);
            }
        }
        while pages.len() < needed {
            pages.push(self.allocate()?);
        }
        Some(Lease { pages, cached, edit })
    }

    /// A page of the caller's own, unless all are in use.
    pub fn allocate(&mut self) -> Option<u32> {
        let page = self.free.pop().or_else(|| {
            let may_grow = self.pages.len() < self.capacity;
            if may_grow && self.pages.len() - self.in_use <= self.idle_limit {
                self.pages.push(Page::default());
                return Some(self.pages.len() as u32 - 1);
            }
            let leaves = (0..).zip(&self.pages).filter(|(_, page)| page.users == 0 && page.children.is_empty());
            let (oldest, _) = leaves.min_by_key(|(_, page)| page.last_used)?;
            self.unlink(oldest);
            Some(oldest)
        })?;
        self.hold(page);
        Some(page)
    }

    /// Makes known what the last page of `table` holds. If another page holds that already, the table switches to it,
    /// since both have the same bits.
    pub fn publish(&mut self, table: &mut [u32], tokens: &[u32], scope: &CacheScope) {
        let Some((page, before)) = table.split_last_mut() else { return };
        let parent = before.last().copied();
        match self.best_child(parent, tokens, scope.shortest_lookup()) {
            Some((twin, shared)) if shared == tokens.len() => {
                self.hold(twin);
                self.let_go(std::mem::replace(page, twin));
            }
            _ => {
                self.siblings_mut(parent).push(*page);
                let page = &mut self.pages[*page as usize];
                page.tokens = tokens.to_vec();
                page.scope = scope.clone();
                page.parent = parent;
            }
        }
    }

    /// Takes back a sequence's pages. `known` is the tokens that they hold, if the last, partial page is to be kept too.
    pub fn release(&mut self, mut table: Vec<u32>, known: &[u32], scope: &CacheScope) {
        let (full, rest) = known.as_chunks::<PAGE_SIZE>();
        if !rest.is_empty() {
            self.publish(&mut table[..=full.len()], rest, scope);
        }
        table.into_iter().rev().for_each(|page| self.let_go(page));
    }

    fn page(&self, page: u32) -> &Page {
        &self.pages[page as usize]
    }

    fn siblings_mut(&mut self, parent: Option<u32>) -> &mut Vec<u32> {
        parent.map_or(&mut self.roots, |parent| &mut self.pages[parent as usize].children)
    }

    /// The page under `parent` from which a request can reuse the most of these tokens, and how many that is.
    fn best_child(&self, parent: Option<u32>, tokens: &[u32], request: Lookup) -> Option<(u32, usize)> {
        let children = parent.map_or(&self.roots, |parent| &self.page(parent).children);
        let shared = |id: u32| {
            let page = self.page(id);
            page.scope.reusable(request, shared_len(&page.tokens, tokens))
        };
        children
            .iter()
            .map(|&page| (page, shared(page)))
            .filter(|&(_, shared)| shared > 0)
            .max_by_key(|&(_, shared)| shared)
    }

    fn unlink(&mut self, page: u32) {
        self.siblings_mut(self.page(page).parent).retain(|&sibling| sibling != page);
        self.pages[page as usize].tokens.clear();
        self.pages[page as usize].scope = CacheScope::default();
    }

    fn hold(&mut self, page: u32) {
        self.pages[page as usize].users += 1;
        self.in_use += usize::from(self.page(page).users == 1);
        self.idle_limit = self.idle_limit.max(self.in_use);
    }

    fn let_go(&mut self, id: u32) {
        self.clock += 1;
        let page = &mut self.pages[id as usize];
        (page.users, page.last_used) = (page.users - 1, self.clock);
        if page.users == 0 {
            self.in_use -= 1;
            if page.tokens.is_empty() {
                self.free.push(id);
            }
        }
    }
}
