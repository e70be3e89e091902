//! Encodes the media items that prefill is about to reach, a slice of time between two steps, so that replies keep
//! streaming. The latest rows are cached by their items' hashes, as in vLLM's encoder cache.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use tokenmill_core::{Limits, Result, Runner, ensure};

use super::{Encoding, MediaHash, MediaItem, MediaRole};
use crate::{job::Job, prefill_budget::TARGET_STEP_TIME, sequence::Sequence};

/// The most memory for cached rows.
const CACHE_BYTES: usize = 64 << 20;

/// Like the prefix cache, this one shares nothing between cache salts.
type CacheKey = (Option<[u8; 32]>, MediaHash);

#[derive(Default)]
pub(crate) struct MediaEncoder {
    current: Option<CurrentItem>,
    /// The least recently used comes first.
    cache: VecDeque<(CacheKey, Arc<[f32]>)>,
}

/// The item that is being encoded.
struct CurrentItem {
    request_id: u64,
    index: usize,
    encoding: Box<dyn Encoding>,
}

impl MediaEncoder {
    /// The sequence to encode for next: the one that was begun, or else the oldest that waits for an item.
    pub fn next_sequence(&mut self, sequences: &[Sequence<Job>], limits: &Limits) -> Option<usize> {
        let needs = |sequence: &Sequence<Job>| sequence.is_runnable().then(|| sequence.awaited_item(limits)).flatten();
        if let Some(current) = &self.current {
            let is_waiting = |sequence: &Sequence<Job>| {
                sequence.job.id == current.request_id && needs(sequence) == Some(current.index)
            };
            match sequences.iter().position(is_waiting) {
                Some(index) => return Some(index),
                None => self.current = None,
            }
        }
        sequences.iter().position(|sequence| needs(sequence).is_some())
    }

    /// Works on the item that the [next sequence](Self::next_sequence) waits for. Once that is encoded, all the choices
    /// of its request get its rows.
    pub fn advance(&mut self, sequences: &mut [Sequence<Job>], next: usize, runner: &mut dyn Runner) -> Result<()> {
        let sequence = &sequences[next];
        let Some(index) = sequence.awaited_item(runner.limits()) else { return Ok(()) };
        let items = sequence.media.items().clone();
        let item = &items[index];
        let key = (sequence.kv.scope.salt, item.hash);
        let cached = self.cache.iter().position(|(own, _)| *own == key);
        let rows = match cached.and_then(|at| self.cache.remove(at)) {
            Some((_, rows)) => rows,
            None => match self.encode(sequence.job.id, index, item, runner)? {
                Some(rows) => rows,
                None => return Ok(()),
            },
        };
        if cached.is_some() || sequence.cacheable {
            self.remember(key, rows.clone());
        }
        for choice in sequences.iter_mut().filter(|other| Arc::ptr_eq(other.media.items(), &items)) {
            choice.media.set_rows(index, rows.clone(), runner.limits().input_embed_width);
        }
        Ok(())
    }

    fn encode(
        &mut self,
        request_id: u64,
        index: usize,
        item: &MediaItem,
        runner: &mut dyn Runner,
    ) -> Result<Option<Arc<[f32]>>> {
        let mut encoding = match self.current.take() {
            Some(current) => current.encoding,
            None => item.source.clone().start_encoding()?,
        };
        let Some(rows) = encoding.advance(runner, Instant::now() + TARGET_STEP_TIME)? else {
            self.current = Some(CurrentItem { request_id, index, encoding });
            return Ok(None);
        };
        let has_shape = rows.len() == item.placeholders.len() * runner.limits().input_embed_width;
        ensure!(
            has_shape || item.role == MediaRole::CrossAttention,
            Runtime,
            "an encoder's output does not match the tokens that it stands for"
        );
        Ok(Some(rows))
    }

    fn remember(&mut self, key: CacheKey, rows: Arc<[f32]>) {
        if size_of_val(&*rows) > CACHE_BYTES {
            return;
        }
        self.cache.push_back((key, rows));
        let mut bytes: usize = self.cache.iter().map(|(_, rows)| size_of_val(&**rows)).sum();
        while bytes > CACHE_BYTES
            && let Some((_, oldest)) = self.cache.pop_front()
        {
            bytes -= size_of_val(&*oldest);
        }
    }
}
