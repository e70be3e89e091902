//! The memory of caches and slots. It doubles as higher pages are first used, so a long context costs nothing until it fills.

use tokenmill_core::{CacheKind, Limits, Result, ensure};
use wgpu::{Buffer, MapMode};

use crate::{blueprint::Pool, context::Context};

/// The pages that a store starts with, which is enough for most conversations.
const FIRST_PAGES: usize = 16;

pub(crate) struct Pools {
    pools: Vec<Pool>,
    limits: Limits,
    /// The pages that each store has.
    counts: [usize; 3],
    /// A buffer cannot be copied into itself, so a page goes through here.
    spare: Buffer,
}

impl Pools {
    pub fn new(context: &Context, pools: Vec<Pool>, limits: &Limits) -> Result<Self> {
        let spare = context.storage(pools.iter().map(|pool| pool.page_bytes).max().unwrap_or(0))?;
        Ok(Self { pools, limits: *limits, counts: [0; 3], spare })
    }

    fn of(&self, store: CacheKind) -> impl Iterator<Item = &Pool> {
        self.pools.iter().filter(move |pool| pool.store == store)
    }

    pub fn has(&self, store: CacheKind, id: u32) -> bool {
        (id as usize) < self.counts[store as usize] || self.of(store).next().is_none()
    }

    /// Makes room up to a page, and for more if the memory allows. That replaces buffers, even if it fails.
    pub fn grow(&mut self, context: &Context, buffers: &mut [Buffer], store: CacheKind, id: u32) -> Result<()> {
        let (most, least) = (self.limits.count(store), if store == CacheKind::Slots { 1 } else { FIRST_PAGES });
        ensure!((id as usize) < most, Runtime, "there is no page {id}");
        let (needed, mut resize) = (id as usize + 1, |count| self.resize(context, buffers, store, count));
        resize(needed.next_power_of_two().max(least).min(most)).or_else(|_| resize(needed))
    }

    fn resize(&mut self, context: &Context, buffers: &mut [Buffer], store: CacheKind, count: usize) -> Result<()> {
        for pool in self.of(store) {
            for (number, shard) in pool.shards.iter().enumerate() {
                let bytes = count.saturating_sub(number * pool.shard_pages).min(pool.shard_pages) * pool.page_bytes;
                if bytes as u64 > buffers[shard.0].size() {
                    let (old, new) = (&buffers[shard.0], context.storage(bytes)?);
                    // This waits for the copy, so only one buffer is ever held twice.
                    context.transfer(|commands| commands.copy_buffer_to_buffer(old, 0, &new, 0, old.size()))?;
                    std::mem::replace(&mut buffers[shard.0], new).destroy();
                }
            }
        }
        self.counts[store as usize] = count;
        Ok(())
    }

    /// Each buffer that has a part of a page, with its offset and length.
    fn parts<'a>(
        &'a self,
        buffers: &'a [Buffer],
        store: CacheKind,
        id: u32,
    ) -> impl Iterator<Item = (&'a Buffer, u64, u64)> {
        self.of(store).map(move |pool| {
            let (shard, page) = (id as usize / pool.shard_pages, id as usize % pool.shard_pages);
            (&buffers[pool.shards[shard].0], (page * pool.page_bytes) as u64, pool.page_bytes as u64)
        })
    }

    fn page_bytes(&self, store: CacheKind) -> usize {
        self.of(store).map(|pool| pool.page_bytes).sum()
    }

    /// Both must exist.
    pub fn copy(&self, context: &Context, buffers: &[Buffer], store: CacheKind, [from, to]: [u32; 2]) -> Result<()> {
        context.transfer(|commands| {
            for ((source, at, len), (target, to, _)) in
                self.parts(buffers, store, from).zip(self.parts(buffers, store, to))
            {
                commands.copy_buffer_to_buffer(source, at, &self.spare, 0, len);
                commands.copy_buffer_to_buffer(&self.spare, 0, target, to, len);
            }
        })
    }

    pub fn save(
        &self,
        context: &Context,
        buffers: &[Buffer],
        store: CacheKind,
        id: u32,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        ensure!(self.has(store, id), Runtime, "page {id} was never used");
        let (page, mut len) = (context.readable(self.page_bytes(store))?, 0);
        context.transfer(|commands| {
            for (source, at, part) in self.parts(buffers, store, id) {
                commands.copy_buffer_to_buffer(source, at, &page, len, part);
                len += part;
            }
        })?;
        context.map(&page, MapMode::Read);
        context.read(&page, |saved| bytes.extend_from_slice(&saved[..len as usize]))
    }

    /// The page must exist. Returns the bytes after its own.
    pub fn load<'a>(
        &self,
        context: &Context,
        buffers: &[Buffer],
        store: CacheKind,
        id: u32,
        mut bytes: &'a [u8],
    ) -> Result<&'a [u8]> {
        ensure!(bytes.len() >= self.page_bytes(store), Runtime, "a saved page is too short");
        for (target, at, len) in self.parts(buffers, store, id) {
            context.queue.write_buffer(target, at, &bytes[..len as usize]);
            bytes = &bytes[len as usize..];
        }
        context.flush().map(|()| bytes)
    }
}
