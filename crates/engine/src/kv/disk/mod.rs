//! The prefix cache on disk. It keeps full KV pages, so that prefixes outlive the process and the cache in memory.
//!
//! A page's key is the SHA-256 of the previous page's key and its own tokens. The first key of the chain covers the
//! model, its arithmetic and any cache salt. So an entry is found only by an engine that would have computed the same
//! bits, and only for a request with the same salt.
//!
//! A page's entry includes the page of the sliding-window layers. Recurrent state is an entry of its own, and a
//! recurrent model can resume only where there is one.

mod folder;
#[cfg(fuzzing)]
pub mod fuzzing;

use std::{
    mem,
    ops::Range,
    path::Path,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, SyncSender},
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use sha2::{Digest, Sha256};
use tokenmill_core::{Batch, CacheKind, Error, PAGE_SIZE, Plan, Result, Runner, SeqState, error};
use xxhash_rust::xxh3::Xxh3;

use super::{SeqKv, scope::CacheScope};
use folder::{Folder, Key};

/// Raise this with any change to the bits of keys and values that a few tokens at the start of a text would not show.
const ARITHMETIC_VERSION: u32 = 2;

/// This bit is set in the first token that is hashed, for a sequence that uses LongRoPE's long factors.
const LONG_ROPE_FLAG: u32 = 1 << 31;

/// The most memory in the write queue. A page that does not fit is offered again after a later step.
const QUEUE_BYTES: usize = 128 << 20;

/// The most that is read between two steps.
const READ_BYTES_PER_STEP: usize = 32 << 20;

/// Recurrent state is far larger than a page, so it is saved only once in this many pages.
const PAGES_PER_STATE: usize = 4;

/// The same interval, in positions.
pub(crate) const STATE_SAVE_INTERVAL: usize = PAGES_PER_STATE * PAGE_SIZE;

/// A recurrent model restores up to this many pages at a time, and reads only the last saved state among them.
const MAX_RESTORED_PAGES: usize = 8 * PAGES_PER_STATE;

/// Where and how a [`DiskCache`] keeps its files.
pub struct DiskCacheConfig<'a> {
    /// The folder.
    pub path: &'a Path,
    /// The most bytes in it.
    pub max_bytes: u64,
    /// Names the devices and their kernels, since others would compute other bits.
    pub kernels: &'a str,
    /// Keeps the write queue short, and waits for room in it.
    pub low_memory: bool,
}

/// An entry in the write queue.
struct QueuedEntry {
    key: Key,
    last_used: SystemTime,
    bytes: Vec<u8>,
}

/// How far one sequence has got in reading from the disk cache and writing to it.
pub(crate) struct DiskCursor {
    /// The keys of its first pages, as far as they have been needed.
    keys: Vec<Key>,
    /// The number of its pages that are on disk or in the write queue.
    saved_pages: usize,
    has_missed: bool,
    created: SystemTime,
}

impl DiskCursor {
    pub fn new() -> Self {
        Self { keys: Vec::new(), saved_pages: 0, has_missed: false, created: SystemTime::now() }
    }

    /// Whether a page of its prompt was not on disk, so that there is no use in looking for later ones.
    pub fn has_missed(&self) -> bool {
        self.has_missed
    }

    /// Later pages count as older, so a prefix is evicted from its end and what is left of it stays useful.
    fn last_used(&self, page: usize) -> SystemTime {
        self.created - Duration::from_millis(page as u64)
    }
}

/// The sizes, in bytes, of what a runner saves. A kind that the model lacks has size 0.
struct EntrySizes {
    page: usize,
    window_page: usize,
    slot: usize,
}

impl EntrySizes {
    fn page_entry(&self) -> usize {
        self.page + self.window_page
    }
}

/// A folder of KV pages for one model, and the thread that writes to it.
pub struct DiskCache {
    folder: Arc<Folder>,
    root_key: Key,
    sizes: EntrySizes,
    read_buffer: Vec<u8>,
    /// The write queue and its thread. It is `None` only during the drop.
    writer: Option<(SyncSender<QueuedEntry>, JoinHandle<()>)>,
    low_memory: bool,
    failure: Arc<Mutex<Option<Error>>>,
}

impl DiskCache {
    /// The runner must not have run yet, since its first page and slot are overwritten.
    ///
    /// A folder that cannot be written for now is no error: it shows as [`Activity::disk_failure`](crate::Activity).
    /// Later failures go to `on_warning`, once each time that writes begin to fail.
    pub fn open(
        config: &DiskCacheConfig,
        plan: &Plan,
        runner: &mut dyn Runner,
        on_warning: impl Fn(&str) + Send + 'static,
    ) -> Result<Self> {
        let (fingerprint, sizes) = fingerprint_model(plan, runner)?;
        let root_key = Sha256::new()
            .chain_update(ARITHMETIC_VERSION.to_le_bytes())
            .chain_update(fingerprint.to_le_bytes())
            .chain_update(config.kernels)
            .finalize()
            .into();

        let (folder, failure) = Folder::open(config.path, config.max_bytes, sizes.page_entry().max(sizes.slot))?;
        let folder = Arc::new(folder);
        let failure = Arc::new(Mutex::new(failure));

        let bytes_per_page = sizes.page_entry() + sizes.slot / PAGES_PER_STATE;
        let queue_len = if config.low_memory { 0 } else { QUEUE_BYTES / bytes_per_page.max(1) };
        let (sender, queue) = mpsc::sync_channel(queue_len.clamp(4, 4096));
        let write = {
            let folder = folder.clone();
            let failure = failure.clone();
            move || write_entries(queue, &folder, &failure, on_warning)
        };
        let thread = thread::Builder::new()
            .name("tokenmill-disk".into())
            .spawn(write)
            .map_err(|cause| error!(Runtime, "cannot start the cache's thread: {cause}").public())?;
        Ok(Self {
            folder,
            root_key,
            sizes,
            read_buffer: Vec::new(),
            writer: Some((sender, thread)),
            low_memory: config.low_memory,
            failure,
        })
    }

    /// What the user is told of a failure to write.
    fn warning(failure: &Error) -> String {
        format!("{failure}; replies are not affected, but no prefix is saved while that lasts")
    }

    /// That warning, if the latest write failed.
    pub fn failure_warning(&self) -> Option<String> {
        self.failure.lock().ok()?.as_ref().map(Self::warning)
    }

    /// Why the latest write failed, if it did.
    pub(crate) fn failure(&self) -> Arc<Mutex<Option<Error>>> {
        self.failure.clone()
    }

    /// The most pages to restore between two steps.
    pub(crate) fn pages_per_step(&self) -> usize {
        READ_BYTES_PER_STEP.div_ceil(self.sizes.page_entry().max(1))
    }

    /// Fills a sequence's first pages in `page_range`, if the disk has valid copies. Returns how many positions that
    /// adds.
    pub(crate) fn restore(
        &mut self,
        tokens: &[u32],
        kv: &mut SeqKv,
        page_range: Range<usize>,
        runner: &mut dyn Runner,
    ) -> Option<usize> {
        let end_page = self.load(tokens, kv, page_range, runner);
        kv.disk_cursor.has_missed = end_page.is_none();
        Some(end_page? * PAGE_SIZE - kv.computed)
    }

    /// Queues the full pages of these first `tokens` of a sequence that the disk lacks, and marks the others as used.
    pub(crate) fn save(&self, tokens: &[u32], kv: &mut SeqKv, runner: &dyn Runner) {
        let SeqKv { pages, computed, state, scope, disk_cursor: cursor } = kv;
        for (index, &page) in
            pages[..tokens.len().min(*computed) / PAGE_SIZE].iter().enumerate().skip(cursor.saved_pages)
        {
            let key = self.page_key(cursor, scope, tokens, index);
            let last_used = cursor.last_used(index);
            let is_on_disk = self.folder.refresh(&key, self.sizes.page_entry(), last_used);
            // A window page that was freed before its turn came can no longer be saved.
            let is_lost = index < state.first_window;
            if !is_on_disk && !is_lost {
                let window = state.windows.get(index).map(|&page| (CacheKind::Windows, page));
                let parts = [(CacheKind::Pages, page)].into_iter().chain(window);
                if !self.enqueue(key, last_used, parts, self.sizes.page_entry(), runner) {
                    return;
                }
            }
            if let Some(slot) = state.slot
                && (index + 1).is_multiple_of(PAGES_PER_STATE)
                && !self.folder.refresh(&state_key(&key), self.sizes.slot, last_used)
                && (index + 1) * PAGE_SIZE == *computed
            {
                self.enqueue(state_key(&key), last_used, [(CacheKind::Slots, slot)], self.sizes.slot, runner);
            }
            cursor.saved_pages = index + 1;
        }
    }

    /// Copies pages or a slot, `len` bytes in all, from the runner into the write queue. Returns whether it could.
    fn enqueue(
        &self,
        key: Key,
        last_used: SystemTime,
        parts: impl IntoIterator<Item = (CacheKind, u32)>,
        len: usize,
        runner: &dyn Runner,
    ) -> bool {
        let Some((queue, _)) = &self.writer else { return false };
        let mut bytes = Vec::with_capacity(len);
        for (kind, id) in parts {
            if runner.save(kind, id, &mut bytes).is_err() {
                return false;
            }
        }
        let entry = QueuedEntry { key, last_used, bytes };
        if self.low_memory { queue.send(entry).is_ok() } else { queue.try_send(entry).is_ok() }
    }

    /// Returns the index of the page after those that it filled.
    fn load(
        &mut self,
        tokens: &[u32],
        kv: &mut SeqKv,
        page_range: Range<usize>,
        runner: &mut dyn Runner,
    ) -> Option<usize> {
        let first = page_range.start;
        let last = if kv.state.slot.is_some() { self.last_page_with_state(tokens, kv, page_range)? } else { first };
        let SeqKv { pages, state, scope, disk_cursor: cursor, .. } = kv;
        for (index, &page) in (first..).zip(&pages[first..=last]) {
            let key = self.page_key(cursor, scope, tokens, index);
            let entry = self.folder.read(&key, self.sizes.page_entry(), &mut self.read_buffer)?;
            let (page_bytes, window_bytes) = entry.split_at(self.sizes.page);
            runner.load(CacheKind::Pages, page, page_bytes).ok()?;
            if !window_bytes.is_empty() {
                runner.load(CacheKind::Windows, *state.windows.get(index)?, window_bytes).ok()?;
            }
        }
        if let Some(slot) = state.slot {
            let entry = self.folder.read(&state_key(&cursor.keys[last]), self.sizes.slot, &mut self.read_buffer)?;
            runner.load(CacheKind::Slots, slot, entry).ok()?;
        }
        Some(last + 1)
    }

    /// The last page in `page_range` that has recurrent state saved after it, and no page missing before it.
    fn last_page_with_state(&self, tokens: &[u32], kv: &mut SeqKv, page_range: Range<usize>) -> Option<usize> {
        let mut last = None;
        for index in page_range.take(MAX_RESTORED_PAGES) {
            let key = self.page_key(&mut kv.disk_cursor, &kv.scope, tokens, index);
            if self.folder.open_entry(&key, self.sizes.page_entry()).is_none() {
                break;
            }
            if self.folder.open_entry(&state_key(&key), self.sizes.slot).is_some() {
                last = Some(index);
            }
        }
        last
    }

    /// The key from which the hash chain of a sequence starts.
    fn first_key(&self, scope: &CacheScope) -> Key {
        let Some(salt) = scope.salt else { return self.root_key };
        Sha256::new_with_prefix(self.root_key).chain_update("salt").chain_update(salt).finalize().into()
    }

    fn page_key(&self, cursor: &mut DiskCursor, scope: &CacheScope, tokens: &[u32], page: usize) -> Key {
        while cursor.keys.len() <= page {
            let previous = cursor.keys.last().copied().unwrap_or_else(|| self.first_key(scope));
            let mut hash = Sha256::new_with_prefix(previous);
            for (position, &token) in tokens.iter().enumerate().skip(cursor.keys.len() * PAGE_SIZE).take(PAGE_SIZE) {
                let flag = if position == 0 && scope.longrope { LONG_ROPE_FLAG } else { 0 };
                hash.update((token | flag).to_le_bytes());
            }
            cursor.keys.push(hash.finalize().into());
        }
        cursor.keys[page]
    }
}

impl Drop for DiskCache {
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.writer.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}

/// The key of the recurrent state at the end of a page.
fn state_key(page: &Key) -> Key {
    Sha256::new_with_prefix(page).chain_update("slot").finalize().into()
}

/// Hashes all that decides the bits of a model's KV cache, and measures its entries.
fn fingerprint_model(plan: &Plan, runner: &mut dyn Runner) -> Result<(u128, EntrySizes)> {
    let limits = *runner.limits();
    let mut hash = Xxh3::new();

    // The results for a few tokens stand for the page layout and the kernels' arithmetic.
    let tokens = [1, 2, 3, 4].map(|id| id % limits.vocabulary as u32);
    let tokens = &tokens[..tokens.len().min(limits.context)];
    let windows: &[u32] = if limits.window > 0 { &[0] } else { &[] };
    let mut batch = Batch::default();
    batch.push_with_state(0, tokens, &[0], 1, SeqState { windows, ..SeqState::default() });
    let mut hash_floats = |numbers: &[f32]| {
        for number in numbers {
            hash.update(&number.to_le_bytes());
        }
    };
    hash_floats(runner.step(&batch)?);
    for constants in plan.ops(0..plan.stages.len()).flat_map(|(_, op)| op.constants()) {
        hash_floats(constants);
    }

    let mut hash_saved = |kind: CacheKind| -> Result<usize> {
        let mut bytes = Vec::new();
        runner.save(kind, 0, &mut bytes)?;
        hash.update(&bytes);
        Ok(bytes.len())
    };
    let page = hash_saved(CacheKind::Pages)?;
    let window_page = if limits.window > 0 { hash_saved(CacheKind::Windows)? } else { 0 };
    let slot = if limits.is_recurrent { hash_saved(CacheKind::Slots)? } else { 0 };

    for len in plan.length_thresholds() {
        hash.update(&(len as u64).to_le_bytes());
    }
    for weight in plan.weights() {
        hash.update(weight.dtype().to_string().as_bytes());
        for bytes in [weight.stored(0..weight.rows())].into_iter().chain(weight.side_bytes(0..weight.rows())) {
            bytes.pieces().for_each(|piece| hash.update(piece));
        }
        if weight.scale() != 1.0 {
            hash.update(&weight.scale().to_le_bytes());
        }
        for column in weight.column_order().into_iter().flat_map(|order| order.iter()) {
            hash.update(&column.to_le_bytes());
        }
    }
    Ok((hash.digest128(), EntrySizes { page, window_page, slot }))
}

/// The writer's thread. It ends when the queue's sender is dropped.
fn write_entries(
    queue: Receiver<QueuedEntry>,
    folder: &Folder,
    latest_failure: &Mutex<Option<Error>>,
    on_warning: impl Fn(&str),
) {
    for entry in queue {
        let failure = folder.write(&entry.key, entry.last_used, &entry.bytes).err();
        let previous =
            mem::replace(&mut *latest_failure.lock().unwrap_or_else(PoisonError::into_inner), failure.clone());
        if let Some(failure) = failure
            && previous.is_none()
        {
            on_warning(&DiskCache::warning(&failure));
        }
    }
}
