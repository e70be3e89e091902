//! What sparse attention adds to paged attention: the indexer that picks each token's blocks of positions, and the
//! gathering of those blocks into pages that the attention kernel can read.

use std::ops::Range;

use tokenmill_core::{Batch, CacheKind, PAGE_SIZE, Span};

use crate::{
    kernels::{INDEX_LANES, IndexLanes, Kernels, KvPage},
    runtime::{
        kv_cache::{KvPlacement, PagedCache},
        pool::ThreadPool,
    },
};

/// An [`Op::Indexer`](tokenmill_core::Op::Indexer), with its place in the pages.
pub(crate) struct Indexer {
    pub block_len: usize,
    pub key_size: usize,
    /// The blocks that each token selects.
    pub count: usize,
    /// Where its keys lie in every page, as runs of [`INDEX_LANES`] blocks.
    pub place: Range<usize>,
}

impl Indexer {
    /// The floats that the keys of a page take.
    pub fn page_len(block_len: usize, key_size: usize) -> usize {
        (PAGE_SIZE / block_len).next_multiple_of(INDEX_LANES) * key_size
    }

    /// The scratch floats that a thread needs: two for each block of the context.
    pub fn scratch_len(&self, context: usize) -> usize {
        2 * (context / self.block_len)
    }

    pub fn store_keys(&self, batch: &Batch, cache: &mut PagedCache, keys: &[f32]) {
        for span in batch.spans() {
            let block_table = batch.block_table(span, CacheKind::Pages);
            for row in span.rows.clone().filter(|&row| (span.position(row) + 1).is_multiple_of(self.block_len)) {
                let position = span.position(row);
                let block = position % PAGE_SIZE / self.block_len;
                let page = cache.floats_mut(block_table[position / PAGE_SIZE], self.place.clone());
                let run: &mut [IndexLanes] = &mut page.as_chunks_mut().0[block / INDEX_LANES * self.key_size..];
                for (lanes, &element) in run.iter_mut().zip(&keys[row * self.key_size..][..self.key_size]) {
                    lanes[block % INDEX_LANES] = element;
                }
            }
        }
    }

    /// Writes the indices of each row's blocks.
    pub fn select(
        &self,
        kernels: &dyn Kernels,
        pool: &mut ThreadPool,
        batch: &Batch,
        cache: &PagedCache,
        queries: &[f32],
        output: &mut [f32],
    ) {
        let query_width = queries.len() / batch.tokens().len();
        let blocks_per_page = PAGE_SIZE / self.block_len;
        pool.run_pieces("rows", output, self.count, |start, indices, scratch| {
            let row = start / self.count;
            let span = batch.span_of(row);
            let complete_blocks = (span.position(row) + 1) / self.block_len;
            if complete_blocks <= self.count {
                for (block, index) in indices.iter_mut().enumerate() {
                    *index = block as f32;
                }
                return;
            }

            let queries = &queries[row * query_width..][..query_width];
            let ranks: &mut [u64] = bytemuck::cast_slice_mut(&mut scratch[..2 * complete_blocks]);
            let mut block = 0;
            for (ranks, &page) in ranks.chunks_mut(blocks_per_page).zip(batch.block_table(span, CacheKind::Pages)) {
                let runs = cache.floats(page, self.place.clone()).as_chunks().0.chunks(self.key_size);
                for (ranks, keys) in ranks.chunks_mut(INDEX_LANES).zip(runs) {
                    let mut scores = [0.0; INDEX_LANES];
                    kernels.score_blocks(queries, keys, &mut scores);
                    for (rank, score) in ranks.iter_mut().zip(scores) {
                        // No score is negative, so their bits are in the same order as they are. The best comes first.
                        *rank = u64::from(!score.abs().to_bits()) << 32 | block;
                        block += 1;
                    }
                }
            }
            ranks.select_nth_unstable(self.count);
            let best = &mut ranks[..self.count];
            best.sort_unstable_by_key(|&rank| rank as u32);
            for (index, &mut rank) in indices.iter_mut().zip(best) {
                *index = rank as u32 as f32;
            }
        });
    }
}

/// The blocks that the rows of a batch attend to.
#[derive(Clone, Copy)]
pub(crate) struct Selection<'a> {
    /// The output of the indexer, with a row for each row of queries.
    pub indices: &'a [f32],
    /// The length of such a row.
    pub count: usize,
    pub block_len: usize,
}

impl Selection<'_> {
    /// The first position at which a token leaves a block out. Before it, attention is dense.
    pub fn first_sparse_position(&self) -> usize {
        (self.count + 1) * self.block_len - 1
    }

    /// How many positions a token sees, from [that position](Self::first_sparse_position) on.
    pub fn visible_len(&self, position: usize) -> usize {
        self.count * self.block_len + (position + 1) % self.block_len
    }

    /// The first position of each block that the token in this row of the queries sees, in ascending order.
    pub fn block_starts(&self, row: usize, position: usize) -> impl Iterator<Item = usize> {
        let selected = self.indices[row * self.count..][..self.count].iter().map(|&block| block as usize);
        let incomplete = (!(position + 1).is_multiple_of(self.block_len)).then_some(position / self.block_len);
        selected.chain(incomplete).map(|block| block * self.block_len)
    }
}

/// One KV head of one sequence, from which blocks are copied.
pub(super) struct BlockSource<'a> {
    pub batch: &'a Batch,
    pub span: &'a Span,
    pub cache: &'a PagedCache,
    pub placement: &'a KvPlacement,
    pub head: usize,
    pub block_len: usize,
}

impl BlockSource<'_> {
    /// Copies the blocks that begin at these positions side by side into `page`, which has the layout of one head.
    pub fn gather(&self, starts: impl Iterator<Item = usize>, page: &mut [f32]) {
        let (vectors, scales) = page.split_at_mut(page.len() - 2 * PAGE_SIZE);
        // The scale of a value must be finite even at a position that is masked.
        scales.fill(0.0);
        let vectors: &mut [u8] = bytemuck::cast_slice_mut(vectors);
        let (keys, values) = vectors.split_at_mut(vectors.len() / 2);
        let pair_bytes = 2 * self.placement.shape.element_bytes();
        let value_bytes = values.len() / PAGE_SIZE;
        let block_table = self.batch.block_table(self.span, CacheKind::Pages);
        let len = self.block_len;
        for (to, start) in (0..PAGE_SIZE).step_by(len).zip(starts) {
            let from = start % PAGE_SIZE;
            let source: KvPage = self.cache.kv_page(self.placement, block_table, start / PAGE_SIZE, self.head);
            let copy_keys = match len * pair_bytes {
                4 => copy_column::<4>,
                8 => copy_column::<8>,
                16 => copy_column::<16>,
                32 => copy_column::<32>,
                _ => copy_column::<64>,
            };
            copy_keys(&source.keys[from * pair_bytes..], &mut keys[to * pair_bytes..], PAGE_SIZE / len);
            let run = len * value_bytes;
            values[to * value_bytes..][..run].copy_from_slice(&source.values[from * value_bytes..][..run]);
            for (scales, source) in scales.chunks_mut(PAGE_SIZE).zip(source.scales) {
                scales[to..to + len].copy_from_slice(&source[from..from + len]);
            }
        }
    }
}

/// Copies the first of every `stride` pieces of `BYTES` bytes.
fn copy_column<const BYTES: usize>(source: &[u8], target: &mut [u8], stride: usize) {
    let targets = target.as_chunks_mut::<BYTES>().0.iter_mut().step_by(stride);
    for (target, piece) in targets.zip(source.as_chunks().0.iter().step_by(stride)) {
        *target = *piece;
    }
}
