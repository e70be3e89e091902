//! Keeps full pages on disk, so that prefixes outlive the process and the memory cache.
//!
//! A page's key is the SHA-256 of the key before it and its tokens. The first key stands for the model, its
//! arithmetic and any cache salt, so an entry is found only by an engine that would have computed the same bits, and only
//! for a request with the same salt. An entry holds the page of the window layers too.
//! A recurrent model can go on only where it has a slot, so that is an entry of its own.

mod folder;
#[cfg(fuzzing)]
pub(super) mod fuzzing;

use std::{
    mem,
    path::Path,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, SyncSender},
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use sha2::{Digest, Sha256};
use tokenmill_core::{Batch, CacheKind, Error, PAGE_SIZE, Plan, Result, Runner, SeqState, error};
use xxhash_rust::xxh3::Xxh3;

use super::{scheduler::Sequence, scope::CacheScope};
use crate::options::Warnings;
use folder::{Folder, Key};

/// Raise this with any change to the bits of keys and values that a few tokens at the start of a text would not show.
const ARITHMETIC: u32 = 1;

/// This bit is set in the first token that is hashed, for a sequence that uses LongRoPE's long factors.
const LONG_ROPE_FLAG: u32 = 1 << 31;

/// Pages that wait to be written take up to this much memory. Beyond it they are offered again after a later step.
const QUEUE_BYTES: usize = 128 << 20;

/// How much is read between two steps.
const READ_BYTES: usize = 32 << 20;

/// A slot is far larger than a page, so it is saved only after every so many.
pub(super) const SLOT_PAGES: usize = 4;

/// Only the last of the slots among so many pages is read.
const LEAP_PAGES: usize = 8 * SLOT_PAGES;

/// A page to be written, with the time of its last use.
type Entry = (Key, SystemTime, Vec<u8>);

/// One sequence's dealings with the disk.
pub(super) struct Trail {
    keys: Vec<Key>,
    /// The pages that are on disk or on their way.
    saved: usize,
    /// Whether a page of its prompt was not there.
    missed: bool,
    began: SystemTime,
}

impl Trail {
    pub fn new() -> Self {
        Self { keys: Vec::new(), saved: 0, missed: false, began: SystemTime::now() }
    }

    /// Later pages count as older, so a prefix is evicted from its end and what is left of it stays useful.
    fn age(&self, page: usize) -> SystemTime {
        self.began - Duration::from_millis(page as u64)
    }
}

pub(crate) struct DiskCache {
    folder: Arc<Folder>,
    root: Key,
    /// The size of a page, of a window page and of a slot.
    sizes: [usize; 3],
    buffer: Vec<u8>,
    /// Taken when it is dropped.
    writer: Option<(SyncSender<Entry>, JoinHandle<()>)>,
    is_frugal: bool,
    failure: Arc<Mutex<Option<Error>>>,
}

impl DiskCache {
    /// The runner must not have run yet, and its first page and slot are overwritten. A frugal cache queues few pages,
    /// and waits for room.
    ///
    /// A folder that cannot be written for now is no error, but the first [failure](Self::failure). Later failures go to
    /// `warnings`, once each time that writes begin to fail.
    pub fn open(
        path: &Path,
        limit: u64,
        plan: &Plan,
        kernels: &str,
        runner: &mut dyn Runner,
        is_frugal: bool,
        warnings: Warnings,
    ) -> Result<Self> {
        // The results for a few tokens stand for the page layout and the kernels' arithmetic.
        let (mut batch, mut buffer, mut model) = (Batch::default(), Vec::new(), Xxh3::new());
        let tokens = [1, 2, 3, 4].map(|id| id % runner.limits().vocabulary as u32);
        let windows: &[u32] = if runner.limits().window > 0 { &[0] } else { &[] };
        batch.push_with_state(
            0,
            &tokens[..tokens.len().min(runner.limits().context)],
            &[0],
            1,
            SeqState { windows, ..SeqState::default() },
        );
        let mut absorb = |numbers: &[f32]| numbers.iter().for_each(|number| model.update(&number.to_le_bytes()));
        absorb(runner.step(&batch)?);
        plan.ops(0..plan.stages.len()).flat_map(|(_, op)| op.constants()).for_each(absorb);
        let (limits, mut sizes) = (*runner.limits(), [0; 3]);
        for (store, _) in CacheKind::ALL
            .into_iter()
            .zip([true, limits.window > 0, limits.is_recurrent])
            .filter(|&(_, is_used)| is_used)
        {
            buffer.clear();
            runner.save(store, 0, &mut buffer)?;
            model.update(&buffer);
            sizes[store as usize] = buffer.len();
        }
        for len in plan.caches.iter().filter_map(|cache| cache.window).chain(plan.short_context) {
            model.update(&(len as u64).to_le_bytes());
        }
        for weight in plan.weights() {
            model.update(weight.dtype().to_string().as_bytes());
            weight.stored(0..weight.rows()).pieces().for_each(|piece| model.update(piece));
        }
        let root = Sha256::new().chain_update(ARITHMETIC.to_le_bytes()).chain_update(model.digest128().to_le_bytes());
        let (root, page_bytes) = (root.chain_update(kernels).finalize().into(), sizes[0] + sizes[1]);

        let (folder, failure) = Folder::open(path, limit, page_bytes.max(sizes[2]))?;
        let (folder, failure) = (Arc::new(folder), Arc::new(Mutex::new(failure)));
        let queued = if is_frugal { 0 } else { QUEUE_BYTES / (page_bytes + sizes[2] / SLOT_PAGES).max(1) };
        let (sender, entries) = mpsc::sync_channel::<Entry>(queued.clamp(4, 4096));
        let (target, report) = (folder.clone(), Arc::clone(&failure));
        let thread = thread::Builder::new().name("tokenmill-disk".into()).spawn(move || {
            for (key, age, page) in entries {
                let failure = target.write(&key, age, &page).err();
                let before = mem::replace(&mut *report.lock().unwrap_or_else(PoisonError::into_inner), failure.clone());
                if let (None, Some(failure)) = (before, failure) {
                    warnings.report(&Self::warning(&failure));
                }
            }
        });
        let thread = thread.map_err(|cause| error!(Runtime, "cannot start the cache's thread: {cause}"))?;
        Ok(Self { folder, root, sizes, buffer, writer: Some((sender, thread)), is_frugal, failure })
    }

    /// Why the latest write failed, if it did.
    pub(super) fn failure(&self) -> Arc<Mutex<Option<Error>>> {
        self.failure.clone()
    }

    /// What the user is told of a failure.
    pub fn warning(failure: &Error) -> String {
        format!("{failure}; replies are not affected, but no prefix is saved while that lasts")
    }

    pub(super) fn pages_per_step(&self) -> usize {
        READ_BYTES.div_ceil(self.page_bytes().max(1))
    }

    fn page_bytes(&self) -> usize {
        self.sizes[0] + self.sizes[1]
    }

    /// The key that comes before that of a sequence's first page.
    fn first_key(&self, scope: &CacheScope) -> Key {
        match scope.salt {
            Some(salt) => Sha256::new_with_prefix(self.root).chain_update("salt").chain_update(salt).finalize().into(),
            None => self.root,
        }
    }

    fn key(&self, trail: &mut Trail, scope: &CacheScope, tokens: &[u32], page: usize) -> Key {
        while trail.keys.len() <= page {
            let previous = trail.keys.last().copied().unwrap_or_else(|| self.first_key(scope));
            let mut hash = Sha256::new_with_prefix(previous);
            for (position, &token) in tokens.iter().enumerate().skip(trail.keys.len() * PAGE_SIZE).take(PAGE_SIZE) {
                let flag = if position == 0 && scope.longrope { LONG_ROPE_FLAG } else { 0 };
                hash.update((token | flag).to_le_bytes());
            }
            trail.keys.push(hash.finalize().into());
        }
        trail.keys[page]
    }

    /// Whether the next page of a sequence is worth looking for.
    pub(super) fn may_have<J>(sequence: &Sequence<J>) -> bool {
        !sequence.trail.missed && !sequence.reusable_pages().is_empty()
    }

    /// Fills the next pages of a sequence, if the disk has sound copies. Returns how many positions that adds.
    pub(super) fn restore<J>(&mut self, sequence: &mut Sequence<J>, runner: &mut dyn Runner) -> Option<usize> {
        let end = self.load(sequence, runner);
        sequence.trail.missed = end.is_none();
        Some(end? * PAGE_SIZE - sequence.computed())
    }

    /// Returns the index of the page after those that it filled.
    fn load<J>(&mut self, sequence: &mut Sequence<J>, runner: &mut dyn Runner) -> Option<usize> {
        let (wanted, page_bytes, slot_bytes) = (sequence.reusable_pages(), self.page_bytes(), self.sizes[2]);
        let Sequence { tokens, trail, pages, holding, scope, .. } = sequence;
        let last = match holding.slot {
            None => wanted.start,
            Some(_) => {
                let keys = wanted.clone().take(LEAP_PAGES).map(|index| (index, self.key(trail, scope, tokens, index)));
                let present = keys.take_while(|(_, key)| self.folder.open_entry(key, page_bytes).is_some());
                present.filter(|(_, key)| self.folder.open_entry(&slot_key(key), slot_bytes).is_some()).last()?.0
            }
        };
        for (index, &id) in (wanted.start..).zip(&pages[wanted.start..=last]) {
            let key = self.key(trail, scope, tokens, index);
            let (page, window) = self.folder.read(&key, page_bytes, &mut self.buffer)?.split_at(self.sizes[0]);
            runner.load(CacheKind::Pages, id, page).ok()?;
            if !window.is_empty() {
                runner.load(CacheKind::Windows, *holding.windows.get(index)?, window).ok()?;
            }
        }
        if let Some(slot) = holding.slot {
            let key = slot_key(&trail.keys[last]);
            runner.load(CacheKind::Slots, slot, self.folder.read(&key, slot_bytes, &mut self.buffer)?).ok()?;
        }
        Some(last + 1)
    }

    /// Hands the writer the full pages of a sequence that the disk lacks, and marks the others as used.
    pub(super) fn save<J>(&self, sequence: &mut Sequence<J>, runner: &dyn Runner) {
        let Some((sender, _)) = self.writer.as_ref().filter(|_| sequence.keep) else { return };
        let computed = sequence.computed();
        let Sequence { tokens, trail, pages, holding, scope, .. } = sequence;
        for (index, &id) in pages[..computed / PAGE_SIZE].iter().enumerate().skip(trail.saved) {
            let (key, age) = (self.key(trail, scope, tokens, index), trail.age(index));
            let send = |key: Key, parts: &[Option<(CacheKind, u32)>]| {
                let mut bytes =
                    Vec::with_capacity(parts.iter().flatten().map(|&(store, _)| self.sizes[store as usize]).sum());
                parts.iter().flatten().all(|&(store, id)| runner.save(store, id, &mut bytes).is_ok())
                    && if self.is_frugal {
                        sender.send((key, age, bytes)).is_ok()
                    } else {
                        sender.try_send((key, age, bytes)).is_ok()
                    }
            };
            // A window page that was given up before its turn came is lost to the disk.
            let parts =
                [Some((CacheKind::Pages, id)), holding.windows.get(index).map(|&page| (CacheKind::Windows, page))];
            if !(self.folder.refresh(&key, self.page_bytes(), age) || index < holding.first || send(key, &parts)) {
                return;
            }
            if let Some(slot) = holding.slot.filter(|_| (index + 1).is_multiple_of(SLOT_PAGES))
                && !self.folder.refresh(&slot_key(&key), self.sizes[2], age)
                && (index + 1) * PAGE_SIZE == computed
            {
                send(slot_key(&key), &[Some((CacheKind::Slots, slot))]);
            }
            trail.saved = index + 1;
        }
    }
}

/// The key of the slot that follows a page.
fn slot_key(page: &Key) -> Key {
    Sha256::new_with_prefix(page).chain_update("slot").finalize().into()
}

impl Drop for DiskCache {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.writer.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
