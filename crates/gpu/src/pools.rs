//! The GPU memory of the paged KV caches and the recurrent slots. A pool doubles when a higher page id is first used,
//! so a long context costs nothing until it fills.

use tokenmill_core::{CacheKind, Limits, Result, ensure};
use wgpu::{Buffer, MapMode};

use crate::{context::Context, graph::Pool};

/// The number of pages that a pool starts with, which is enough for most conversations.
const FIRST_PAGES: usize = 16;

/// The bytes of one page in one layer's pool.
struct PagePart<'a> {
    buffer: &'a Buffer,
    offset: u64,
    len: u64,
}

pub(crate) struct Pools {
    pools: Vec<Pool>,
    limits: Limits,
    /// The number of pages or slots that are allocated so far, for each [`CacheKind`].
    counts: [usize; 3],
    /// wgpu cannot copy within one buffer, so a page is copied through this one.
    copy_scratch: Buffer,
}

impl Pools {
    pub fn new(context: &Context, pools: Vec<Pool>, limits: &Limits) -> Result<Self> {
        let copy_scratch = context.storage(pools.iter().map(|pool| pool.page_bytes).max().unwrap_or(0))?;
        Ok(Self { pools, limits: *limits, counts: [0; 3], copy_scratch })
    }

    fn of(&self, kind: CacheKind) -> impl Iterator<Item = &Pool> {
        self.pools.iter().filter(move |pool| pool.kind == kind)
    }

    /// Whether a page or slot is allocated. It is always true for a kind that has no pools.
    pub fn has(&self, kind: CacheKind, id: u32) -> bool {
        (id as usize) < self.counts[kind as usize] || self.of(kind).next().is_none()
    }

    /// Grows the pools of a kind to include `id`, and further if there is memory. Buffers may be replaced even if it
    /// fails.
    pub fn grow(&mut self, context: &Context, buffers: &mut [Buffer], kind: CacheKind, id: u32) -> Result<()> {
        let most = self.limits.count(kind);
        let least = if kind == CacheKind::Slots { 1 } else { FIRST_PAGES };
        ensure!((id as usize) < most, Runtime, "there is no page {id}");
        let needed = id as usize + 1;
        let preferred = needed.next_power_of_two().max(least).min(most);
        self.resize(context, buffers, kind, preferred).or_else(|_| self.resize(context, buffers, kind, needed))
    }

    fn resize(&mut self, context: &Context, buffers: &mut [Buffer], kind: CacheKind, count: usize) -> Result<()> {
        for pool in self.of(kind) {
            for (number, shard) in pool.shards.iter().enumerate() {
                let bytes = count.saturating_sub(number * pool.shard_pages).min(pool.shard_pages) * pool.page_bytes;
                if bytes as u64 > buffers[shard.0].size() {
                    let old = &buffers[shard.0];
                    let new = context.storage(bytes)?;
                    // This waits for the copy, so at most one buffer exists in both sizes at a time.
                    context.transfer(|commands| commands.copy_buffer_to_buffer(old, 0, &new, 0, old.size()))?;
                    std::mem::replace(&mut buffers[shard.0], new).destroy();
                }
            }
        }
        self.counts[kind as usize] = count;
        Ok(())
    }

    /// Where a page is in each pool of its kind.
    fn parts<'a>(&'a self, buffers: &'a [Buffer], kind: CacheKind, id: u32) -> impl Iterator<Item = PagePart<'a>> {
        self.of(kind).map(move |pool| {
            let shard = pool.shards[id as usize / pool.shard_pages];
            let page = id as usize % pool.shard_pages;
            PagePart { buffer: &buffers[shard.0], offset: (page * pool.page_bytes) as u64, len: pool.page_bytes as u64 }
        })
    }

    fn page_bytes(&self, kind: CacheKind) -> usize {
        self.of(kind).map(|pool| pool.page_bytes).sum()
    }

    /// Copies one page to another. Both must be allocated.
    pub fn copy(&self, context: &Context, buffers: &[Buffer], kind: CacheKind, from: u32, to: u32) -> Result<()> {
        context.transfer(|commands| {
            for (source, target) in self.parts(buffers, kind, from).zip(self.parts(buffers, kind, to)) {
                commands.copy_buffer_to_buffer(source.buffer, source.offset, &self.copy_scratch, 0, source.len);
                commands.copy_buffer_to_buffer(&self.copy_scratch, 0, target.buffer, target.offset, source.len);
            }
        })
    }

    /// Reads a page back from the GPU, and appends it to `bytes`.
    pub fn save(
        &self,
        context: &Context,
        buffers: &[Buffer],
        kind: CacheKind,
        id: u32,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        ensure!(self.has(kind, id), Runtime, "page {id} was never used");
        let page = context.readable(self.page_bytes(kind))?;
        let mut len = 0;
        context.transfer(|commands| {
            for part in self.parts(buffers, kind, id) {
                commands.copy_buffer_to_buffer(part.buffer, part.offset, &page, len, part.len);
                len += part.len;
            }
        })?;
        context.map(&page, MapMode::Read);
        context.read(&page, |saved| bytes.extend_from_slice(&saved[..len as usize]))
    }

    /// Fills an allocated page from the start of `bytes`, and returns the remaining bytes.
    pub fn load<'a>(
        &self,
        context: &Context,
        buffers: &[Buffer],
        kind: CacheKind,
        id: u32,
        mut bytes: &'a [u8],
    ) -> Result<&'a [u8]> {
        ensure!(bytes.len() >= self.page_bytes(kind), Runtime, "a saved page is too short");
        for part in self.parts(buffers, kind, id) {
            let (saved, rest) = bytes.split_at(part.len as usize);
            context.queue.write_buffer(part.buffer, part.offset, saved);
            bytes = rest;
        }
        context.flush()?;
        Ok(bytes)
    }
}
