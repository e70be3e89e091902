//! The bookkeeping of the paged KV cache. These modules decide what goes where. The runner owns the memory: for the
//! CPU, see `runtime/kv_cache.rs` in `tokenmill-cpu`.
//!
//! As in vLLM's paged attention, a sequence's keys and values lie in pages (blocks) of a fixed size, which its page
//! table (block table) lists. There are three caches:
//!
//! - `prefix_cache` allocates the pages of full-attention layers, and shares them between sequences with a common prefix.
//! - `state_cache` allocates the pages of sliding-window layers and the slots of recurrent state, and checkpoints both.
//! - `disk` keeps all of these in files, beyond the life of the process.

mod disk;
mod prefix_cache;
mod scope;
mod state_cache;

#[cfg(fuzzing)]
pub use disk::fuzzing;
pub use disk::{DiskCache, DiskCacheConfig};
pub(crate) use disk::{DiskCursor, STATE_SAVE_INTERVAL};
pub(crate) use prefix_cache::PrefixCache;
pub use scope::CacheScope;
pub(crate) use scope::{Lookup, common_prefix_len};
pub use state_cache::seq_states_for;
pub(crate) use state_cache::{StateCache, StateHandle};

/// The KV pages and sequence states that the prefix cache may always keep when idle.
#[derive(Clone, Copy, Default)]
pub struct IdleCacheBudget {
    /// Pages of the full-attention layers.
    pub pages: usize,
    /// State checkpoints, each counted as one sequence's window pages and recurrent slot.
    pub seq_states: usize,
}

/// One sequence's share of the KV cache.
pub(crate) struct SeqKv {
    /// Its page table. It is empty until the sequence is admitted.
    pub pages: Vec<u32>,
    /// The number of positions whose keys and values are in those pages.
    pub computed: usize,
    pub state: StateHandle,
    pub scope: CacheScope,
    pub disk_cursor: DiskCursor,
}

impl SeqKv {
    pub fn new(scope: CacheScope) -> Self {
        Self { pages: Vec::new(), computed: 0, state: StateHandle::default(), scope, disk_cursor: DiskCursor::new() }
    }
}
