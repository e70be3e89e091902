//! The allocator of KV pages (vLLM's block manager), with prefix caching, so that a shared prefix is computed once.
//!
//! Cached pages form a prefix tree: a page's parent holds the tokens before its own. Tokens are compared in full, not
//! by hash. A sequence that uses a page uses all its ancestors, so an idle page has only idle descendants, and eviction
//! takes the least recently used leaf.

use std::{collections::BTreeSet, mem};

use tokenmill_core::{CacheKind, PAGE_SIZE, StateEdit};

use super::scope::{CacheScope, Lookup, common_prefix_len};

#[derive(Default)]
struct Page {
    ref_count: usize,
    /// Empty unless the page is in the tree. Only a leaf can be partly filled.
    tokens: Vec<u32>,
    /// The scope of the request that computed it.
    scope: CacheScope,
    parent: Option<u32>,
    children: Vec<u32>,
    last_used: u64,
}

/// A cached page, and how many of its tokens a request can reuse.
#[derive(Clone, Copy)]
struct PageMatch {
    page: u32,
    len: usize,
}

/// The longest cached prefix of a request.
struct PrefixMatch {
    full_pages: Vec<u32>,
    /// The next page, if some of its tokens match.
    partial: Option<PageMatch>,
}

/// The pages of a sequence that is being admitted.
pub(crate) struct Allocation {
    pub pages: Vec<u32>,
    /// The number of positions that they already hold, once `copy` is made.
    pub cached: usize,
    /// The copy-on-write of a page that is shared only in part.
    pub copy: Option<StateEdit>,
}

pub(crate) struct PrefixCache {
    /// The pages that were ever allocated. A page takes no memory before that.
    pages: Vec<Page>,
    capacity: usize,
    roots: Vec<u32>,
    /// Pages that are neither in use nor in the tree.
    free: Vec<u32>,
    /// The idle leaves of the tree, by the time of their last use and their id.
    evictable: BTreeSet<(u64, u32)>,
    in_use: usize,
    /// With more idle pages than this, one is evicted rather than a new one touched. It grows to the most pages that
    /// were ever in use, so that the cache's size follows the workload and not the model's largest context.
    idle_limit: usize,
    /// A logical clock for LRU eviction.
    clock: u64,
}

impl PrefixCache {
    pub fn new(capacity: usize, idle_limit: usize) -> Self {
        Self {
            pages: Vec::new(),
            capacity,
            roots: Vec::new(),
            free: Vec::new(),
            evictable: BTreeSet::new(),
            in_use: 0,
            idle_limit,
            clock: 0,
        }
    }

    pub fn pages_in_use(&self) -> usize {
        self.in_use
    }

    /// How many of a request's first `max_len` tokens are cached.
    pub fn cached_len(&self, request: Lookup, max_len: usize) -> usize {
        let PrefixMatch { full_pages, partial } = self.match_prefix(request, max_len);
        full_pages.len() * PAGE_SIZE + partial.map_or(0, |partial| partial.len)
    }

    /// Allocates pages for all of a request's tokens, reusing up to `max_cached` cached ones. If there are too few
    /// pages, it takes none. `cacheable` says that what the sequence computes will return to the cache.
    pub fn allocate(&mut self, request: Lookup, max_cached: usize, cacheable: bool) -> Option<Allocation> {
        let PrefixMatch { full_pages: mut pages, partial } = self.match_prefix(request, max_cached);
        let needed = request.tokens.len().div_ceil(PAGE_SIZE);
        let idle_hits = pages.iter().filter(|&&page| self.page(page).ref_count == 0).count();
        if self.in_use + idle_hits + needed - pages.len() > self.capacity {
            return None;
        }
        for &page in &pages {
            self.add_ref(page);
        }

        let mut cached = pages.len() * PAGE_SIZE;
        let mut copy = None;
        if let Some(PageMatch { page: from, len }) = partial {
            self.add_ref(from);
            // A private page stays in the tree, or its owner could tell that someone's prompt starts with its own.
            let source = self.page(from);
            if cacheable && len == source.tokens.len() && !source.scope.is_private() {
                // The sequence continues all that the page holds, so it can append in place.
                self.remove_from_tree(from);
                pages.push(from);
                cached += len;
            } else {
                if let Some(to) = self.allocate_page() {
                    pages.push(to);
                    cached += len;
                    copy = Some(StateEdit::Copy { kind: CacheKind::Pages, from, to });
                }
                self.drop_ref(from);
            }
        }
        while pages.len() < needed {
            pages.push(self.allocate_page()?);
        }
        Some(Allocation { pages, cached, copy })
    }

    /// Allocates one unshared page, unless all are in use.
    pub fn allocate_page(&mut self) -> Option<u32> {
        let idle = self.pages.len() - self.in_use;
        let page = if let Some(page) = self.free.pop() {
            page
        } else if self.pages.len() < self.capacity && idle <= self.idle_limit {
            self.pages.push(Page::default());
            self.pages.len() as u32 - 1
        } else {
            self.evict()?
        };
        self.add_ref(page);
        Some(page)
    }

    /// Caches the last page of a page table, which holds `tokens`. If another page holds them already, the table
    /// switches to that one, since both have the same bits.
    pub fn insert(&mut self, table: &mut [u32], tokens: &[u32], scope: &CacheScope) {
        let Some((page, before)) = table.split_last_mut() else { return };
        let parent = before.last().copied();
        if let Some(duplicate) = self.best_child(before, tokens, scope.shortest_lookup())
            && duplicate.len == tokens.len()
        {
            self.add_ref(duplicate.page);
            self.drop_ref(mem::replace(page, duplicate.page));
            return;
        }
        self.children_mut(parent).push(*page);
        let page = &mut self.pages[*page as usize];
        page.tokens = tokens.to_vec();
        page.scope = scope.clone();
        page.parent = parent;
    }

    /// Takes back a sequence's pages. To cache its last, partial page too, pass the tokens that they hold as
    /// `computed`.
    pub fn release(&mut self, mut table: Vec<u32>, computed: &[u32], scope: &CacheScope) {
        let (full_pages, rest) = computed.as_chunks::<PAGE_SIZE>();
        if !rest.is_empty() {
            self.insert(&mut table[..=full_pages.len()], rest, scope);
        }
        for page in table.into_iter().rev() {
            self.drop_ref(page);
        }
    }

    /// Walks the tree along a request's first `max_len` tokens.
    fn match_prefix(&self, request: Lookup, max_len: usize) -> PrefixMatch {
        let mut full_pages = Vec::new();
        for (start, tokens) in (0..max_len).step_by(PAGE_SIZE).zip(request.tokens.chunks(PAGE_SIZE)) {
            let Some(mut child) = self.best_child(&full_pages, tokens, request) else { break };
            child.len = child.len.min(max_len - start);
            if child.len < PAGE_SIZE {
                return PrefixMatch { full_pages, partial: Some(child) };
            }
            full_pages.push(child.page);
        }
        PrefixMatch { full_pages, partial: None }
    }

    /// The page after those of `path` from which a request can reuse the most of these tokens.
    fn best_child(&self, path: &[u32], tokens: &[u32], request: Lookup) -> Option<PageMatch> {
        let children = path.last().map_or(&self.roots, |&parent| &self.page(parent).children);
        let matches = children.iter().map(|&id| {
            let page = self.page(id);
            let matching = common_prefix_len(&page.tokens, tokens);
            PageMatch { page: id, len: page.scope.reusable(request, path.len() * PAGE_SIZE, matching) }
        });
        matches.filter(|child| child.len > 0).max_by_key(|child| child.len)
    }

    /// Takes the least recently used idle leaf out of the tree.
    fn evict(&mut self) -> Option<u32> {
        let (_, oldest) = self.evictable.pop_first()?;
        self.remove_from_tree(oldest);
        Some(oldest)
    }

    fn page(&self, id: u32) -> &Page {
        &self.pages[id as usize]
    }

    fn children_mut(&mut self, parent: Option<u32>) -> &mut Vec<u32> {
        parent.map_or(&mut self.roots, |parent| &mut self.pages[parent as usize].children)
    }

    fn remove_from_tree(&mut self, id: u32) {
        let parent = self.page(id).parent;
        self.children_mut(parent).retain(|&sibling| sibling != id);
        if let Some(parent) = parent {
            self.offer_for_eviction(parent);
        }
        let page = &mut self.pages[id as usize];
        page.tokens.clear();
        page.scope = CacheScope::default();
    }

    fn add_ref(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        page.ref_count += 1;
        if page.ref_count == 1 {
            self.evictable.remove(&(page.last_used, id));
            self.in_use += 1;
            self.idle_limit = self.idle_limit.max(self.in_use);
        }
    }

    fn drop_ref(&mut self, id: u32) {
        self.clock += 1;
        let page = &mut self.pages[id as usize];
        page.ref_count -= 1;
        page.last_used = self.clock;
        if page.ref_count == 0 {
            self.in_use -= 1;
            if page.tokens.is_empty() {
                self.free.push(id);
            } else {
                self.offer_for_eviction(id);
            }
        }
    }

    /// Makes a page of the tree evictable, if it is now an idle leaf.
    fn offer_for_eviction(&mut self, id: u32) {
        let page = self.page(id);
        if page.ref_count == 0 && page.children.is_empty() {
            self.evictable.insert((page.last_used, id));
        }
    }
}
