//! Paged attention: splits the attention op into tasks, and finds their keys and values through each block table.
//!
//! With grouped-query attention (GQA), the query heads that share a KV head are treated as extra queries of that head,
//! so its keys and values are read once for all of them.
//!
//! A task normally takes one chunk of queries and one KV head through every split of the KV cache. When that gives too
//! few tasks, or in decoding, the splits become tasks of their own and are merged afterwards, as in flash-decoding.
//! Both ways merge the same splits in the same order, and so give the same bits.
//!
//! Sequences that share a prefix share its pages. In decoding, their tasks for one split and head run one after another,
//! so that only the first reads it from memory. That is the saving of cascade attention.
//!
//! In sparse attention, each token has chunks of its own. Their splits are runs of the blocks that it selected, which
//! are first copied together.
//!
//! In a tree of draft tokens, each branch has chunks of its own. Its last pages are first copied, with its tokens and
//! their ancestors put at their positions. So the kernel sees what it would in plain decoding, and gives the same bits.

use std::{array, mem, ops::Range};

use tokenmill_core::{AttentionMask, Batch, Limits, MAX_TREE_TOKENS, PAGE_SIZE, Result, Rows, Span, ValueShape};

use super::{
    kv_write::quantize_head,
    sparse::{BlockSource, Selection},
};
use crate::{
    kernels::{
        HeadRole, Kernels, KvSplit, MaskBounds, Queries, SCORES_LEN, SPLIT_LEN, SPLIT_PAGES, SharedSlice, SoftmaxState,
    },
    runtime::{
        buffer::Buffer,
        kv_cache::{KvPlacement, PagedCache},
        pool::ThreadPool,
    },
};

/// The most queries in a chunk. They go through a split together, while it is in the CPU's cache.
const CHUNK_QUERIES: usize = 48;

/// With up to this many queries in each chunk, reading keys and values takes longer than multiplying them.
const DECODING_QUERIES: usize = 12;

/// The scratch floats that the scores of a chunk take.
const SCORES_SCRATCH: usize = CHUNK_QUERIES * SCORES_LEN;

/// The floats kept for the softmax states of flash-decoding, which become resident only as they are used. They are
/// enough for one sequence of 900,000 positions with 32 heads of 128. A step that needs more does not use them.
const STATE_FLOATS: usize = 16 << 20;

/// Replaces [`STATE_FLOATS`] when memory is short.
pub(crate) const LOW_MEMORY_STATE_FLOATS: usize = 1 << 20;

/// The most pages that the tokens of a tree lie in.
const TREE_PAGES: usize = MAX_TREE_TOKENS.div_ceil(PAGE_SIZE) + 1;

/// The most splits in a step of flash-decoding, which together hold 8 million positions.
const MAX_SPLIT_WORK: usize = 1 << 15;

/// Consecutive queries of one sequence, numbered within a KV head: the GQA group of one row, then that of the next.
struct QueryChunk {
    /// The sequence's index in the batch.
    span: usize,
    queries: Range<usize>,
    /// The splits that any of its queries attends to.
    splits: Range<usize>,
    /// The number of softmax states that all earlier chunks have for one KV head.
    states_before: usize,
}

/// One chunk's attention to one split, which is a task for each KV head.
struct SplitWork {
    chunk: usize,
    split: usize,
    /// The address of the split's first page, by which shared splits are recognised.
    address: usize,
    /// The entries of the list that read the same pages, this one included.
    sharers: Range<usize>,
}

/// The memory that all attention ops share.
pub(crate) struct AttentionWorkspace {
    chunks: Vec<QueryChunk>,
    /// It never grows past its first capacity. A step that needs more does not use flash-decoding.
    split_work: Vec<SplitWork>,
    /// The softmax state of each query for each split, for flash-decoding.
    states: Buffer<f32>,
}

impl AttentionWorkspace {
    pub fn new(limits: &Limits, largest_gqa_group: usize, low_memory: bool) -> Result<Self> {
        let chunks = Vec::with_capacity(limits.rows * largest_gqa_group.div_ceil(CHUNK_QUERIES));
        let states = Buffer::new(if low_memory { LOW_MEMORY_STATE_FLOATS } else { STATE_FLOATS })?;
        let most_splits = chunks.capacity().saturating_mul(limits.context.div_ceil(SPLIT_LEN) + 1);
        let split_work = Vec::with_capacity(most_splits.min(MAX_SPLIT_WORK));
        Ok(Self { chunks, split_work, states })
    }
}

/// The scratch floats that a thread needs.
pub(crate) fn scratch_len(placement: &KvPlacement, is_sparse: bool) -> usize {
    let states = 3 * CHUNK_QUERIES * SoftmaxState::len(placement.padded_size());
    kernel_scratch_len(placement) + gathered_len(placement, is_sparse) + states
}

/// The scratch floats of the kernel itself: the scores, and the values of one page of a latent cache.
fn kernel_scratch_len(placement: &KvPlacement) -> usize {
    SCORES_SCRATCH + placement.padded_latent_size().map_or(0, |size| PAGE_SIZE * size / 2)
}

/// The scratch floats for the pages of one split that are copied: its selected blocks, or the end of a branch.
fn gathered_len(placement: &KvPlacement, is_sparse: bool) -> usize {
    placement.head_len() * if is_sparse { SPLIT_PAGES } else { TREE_PAGES }
}

/// One layer's attention, for one batch.
pub(crate) struct AttentionStep<'a> {
    pub kernels: &'static dyn Kernels,
    pub batch: &'a Batch,
    pub cache: &'a PagedCache,
    pub placement: &'a KvPlacement,
    pub query: &'a [f32],
    /// There is a query for every token, or only for those whose logits are computed.
    pub query_shape: ValueShape,
    pub scale: f32,
    pub attention_mask: AttentionMask,
    pub softcap: Option<f32>,
    /// One for each query head.
    pub sinks: Option<&'a [f32]>,
    pub selection: Option<Selection<'a>>,
}

impl AttentionStep<'_> {
    pub fn run(&self, pool: &mut ThreadPool, workspace: &mut AttentionWorkspace, output: &mut [f32]) {
        let AttentionWorkspace { chunks, split_work, states } = workspace;
        let (split_count, state_count) = self.list_chunks(chunks);
        let heads = self.placement.shape.heads;
        let too_few_tasks = pool.threads() > 1 && heads * chunks.len() < 8 * pool.threads();
        // Decoding is limited by memory bandwidth. Each page is then best read from end to end, head after head.
        let is_decoding = chunks.iter().all(|chunk| chunk.queries.len() <= DECODING_QUERIES);
        let fits = heads * state_count * self.state_len() <= states.len() && split_count <= split_work.capacity();

        if (too_few_tasks || is_decoding) && split_count > chunks.len() && fits {
            self.list_split_work(chunks, split_work);
            self.attend_by_split(pool, chunks, split_work, states);
            self.merge_splits(pool, chunks, is_decoding, Some(states), output);
        } else {
            // The branches of a tree read the same pages, as the chunks of a prompt do.
            self.merge_splits(pool, chunks, is_decoding && !self.batch.has_tree(), None, output);
        }
    }

    /// Lists the splits of every chunk, with those that read the same pages side by side.
    fn list_split_work(&self, chunks: &[QueryChunk], list: &mut Vec<SplitWork>) {
        list.clear();
        for (index, chunk) in chunks.iter().enumerate() {
            for split in chunk.splits.clone() {
                let address = self.split(chunk, 0, split).pages[0].keys.as_ptr().addr();
                list.push(SplitWork { chunk: index, split, address, sharers: 0..0 });
            }
        }
        if chunks.len() > 1 {
            list.sort_unstable_by_key(|work| work.address);
        }
        let mut start = 0;
        for sharers in list.chunk_by_mut(|one, other| one.address == other.address) {
            let end = start + sharers.len();
            for work in sharers {
                work.sharers = start..end;
            }
            start = end;
        }
    }

    /// The first pass of flash-decoding: each task writes the states of one chunk and KV head for one split.
    fn attend_by_split(&self, pool: &mut ThreadPool, chunks: &[QueryChunk], list: &[SplitWork], states: &mut [f32]) {
        let heads = self.placement.shape.heads;
        let task_count = heads * list.len();
        let states = SharedSlice::new(states);
        let work_of = |task: usize| {
            // Tasks go through the sharers of a split for one head, and then through the same for the next head.
            let sharers = &list[task / heads].sharers;
            let offset = task - heads * sharers.start;
            let head = offset / sharers.len();
            let work = &list[sharers.start + offset % sharers.len()];
            let chunk = &chunks[work.chunk];
            (chunk, head, self.split(chunk, head, work.split))
        };
        pool.run("splits", task_count, |task, scratch| {
            let (chunk, head, split) = work_of(task);
            let (_, _, next) = work_of((task + 1) % task_count);
            let (scores, gathered, scratch) = self.divide(scratch);
            let split = self.with_copied_pages(split, chunk, head, gathered);
            // SAFETY: each split of each head of each chunk has its own range.
            let states = unsafe { states.part(self.states_of(chunk, head, split.index)) };
            self.kernels.attend(&self.queries(chunk, head, scratch), &split, &next, states, scores);
        });
    }

    /// Each task merges the splits of one chunk and KV head in order, and writes their outputs. It attends to each
    /// split itself, unless the states are `precomputed`.
    fn merge_splits(
        &self,
        pool: &mut ThreadPool,
        chunks: &[QueryChunk],
        is_decoding: bool,
        precomputed: Option<&[f32]>,
        output: &mut [f32],
    ) {
        let heads = self.placement.shape.heads;
        let task_count = heads * chunks.len();
        let state_len = self.state_len();
        let output = SharedSlice::new(output);
        let work_of = |task: usize| {
            if is_decoding {
                (&chunks[task / heads], task % heads)
            } else {
                // In prefill, consecutive tasks share a KV head, which then stays in the CPU's cache.
                (&chunks[task % chunks.len()], task / chunks.len())
            }
        };
        pool.run(if precomputed.is_some() { "merging" } else { "query chunks" }, task_count, |task, scratch| {
            let (chunk, head) = work_of(task);
            let mask = self.mask(chunk);
            let (scores, gathered, scratch) = self.divide(scratch);
            let (totals, scratch) = scratch.split_at_mut(chunk.queries.len() * state_len);
            let (fresh, scratch) = scratch.split_at_mut(totals.len());
            if let Some(states) = precomputed {
                for index in chunk.splits.clone() {
                    self.merge(mask, index, totals, &states[self.states_of(chunk, head, index)]);
                }
            } else {
                let queries = self.queries(chunk, head, scratch);
                for index in chunk.splits.clone() {
                    let next = if index + 1 < chunk.splits.end {
                        self.split(chunk, head, index + 1)
                    } else {
                        let (next_chunk, next_head) = work_of((task + 1) % task_count);
                        self.split(next_chunk, next_head, next_chunk.splits.start)
                    };
                    let split = self.with_copied_pages(self.split(chunk, head, index), chunk, head, gathered);
                    self.kernels.attend(&queries, &split, &next, fresh, scores);
                    self.merge(mask, index, totals, fresh);
                }
            }
            let shape = self.placement.shape;
            for (query, total) in chunk.queries.clone().zip(totals.chunks_mut(state_len)) {
                if shape.is_q8 && shape.latent_size.is_some() {
                    // These values were rotated along with their keys, and the transform is its own inverse.
                    let size = self.placement.padded_size();
                    fresh[..size].copy_from_slice(&total[..size]);
                    self.kernels.hadamard(&fresh[..size], &mut total[..size]);
                }
                let index = self.index_of(chunk, head, query);
                let sink = self.sinks.map(|sinks| sinks[index % sinks.len()]);
                let size = shape.value_size();
                // SAFETY: each query of each head belongs to one task.
                SoftmaxState::normalize(total, sink, unsafe { output.part(index * size..(index + 1) * size) });
            }
        });
    }

    /// Divides a thread's scratch memory into the kernel's own, the room for copied pages, and the rest.
    fn divide<'s>(&self, scratch: &'s mut [f32]) -> (&'s mut [f32], &'s mut [f32], &'s mut [f32]) {
        let (for_kernel, scratch) = scratch.split_at_mut(kernel_scratch_len(self.placement));
        let (gathered, rest) = scratch.split_at_mut(gathered_len(self.placement, self.selection.is_some()));
        (for_kernel, gathered, rest)
    }

    /// Merges each query's state for one split into its running total.
    fn merge(&self, mask: MaskBounds, split: usize, totals: &mut [f32], states: &[f32]) {
        let len = self.state_len();
        for (query, (total, state)) in totals.chunks_mut(len).zip(states.chunks(len)).enumerate() {
            // Up to the first split that a query sees, its total means nothing and is overwritten.
            if split <= mask.oldest(query) / SPLIT_LEN {
                total.copy_from_slice(state);
            } else if mask.visible(query, split) > 0 {
                self.kernels.merge(total, state);
            }
        }
    }

    /// Cuts the batch's queries into chunks. Returns the number of splits in all of them, and the number of softmax
    /// states that they have for one KV head.
    fn list_chunks(&self, chunks: &mut Vec<QueryChunk>) -> (usize, usize) {
        chunks.clear();
        let mut split_count = 0;
        let mut states_before = 0;
        for (index, span) in self.batch.spans().iter().enumerate() {
            let group = self.gqa_group();
            let rows = self.query_rows(span).len();
            let first_sparse = self.selection.map_or(usize::MAX, |selection| selection.first_sparse_position());
            let dense_rows = first_sparse.saturating_sub(span.end() - rows).min(rows);
            let starts_run = |&row: &usize| row >= dense_rows || span.starts_branch(span.rows.end - rows + row);
            let run_ends = (1..rows).filter(starts_run).chain([rows]);
            let runs = run_ends.scan(0, |start, end| Some(mem::replace(start, end) * group..end * group));
            for queries in runs.flat_map(in_chunks) {
                let mut chunk = QueryChunk { span: index, queries, splits: 0..0, states_before };
                let mask = self.mask(&chunk);
                chunk.splits = mask.oldest(0) / SPLIT_LEN..mask.end(chunk.queries.len() - 1).div_ceil(SPLIT_LEN);
                split_count += chunk.splits.len();
                states_before += chunk.splits.len() * chunk.queries.len();
                chunks.push(chunk);
            }
        }
        (split_count, states_before)
    }

    /// The query heads per KV head.
    fn gqa_group(&self) -> usize {
        let shape = self.placement.shape;
        self.query_shape.width / (shape.heads * shape.head_size)
    }

    fn state_len(&self) -> usize {
        SoftmaxState::len(self.placement.padded_size())
    }

    /// Where [`AttentionWorkspace::states`] holds the states of one chunk and KV head for one split.
    fn states_of(&self, chunk: &QueryChunk, head: usize, split: usize) -> Range<usize> {
        let heads = self.placement.shape.heads;
        let count = chunk.queries.len();
        let first = heads * chunk.states_before + ((split - chunk.splits.start) * heads + head) * count;
        first * self.state_len()..(first + count) * self.state_len()
    }

    fn span(&self, chunk: &QueryChunk) -> &Span {
        &self.batch.spans()[chunk.span]
    }

    /// The rows of the input that have a sequence's queries. They belong to its last tokens.
    fn query_rows(&self, span: &Span) -> Range<usize> {
        if self.query_shape.rows == Rows::Output { span.outputs.clone() } else { span.rows.clone() }
    }

    /// Which head of the input a query is, and of the output its result, counting through all the rows.
    fn index_of(&self, chunk: &QueryChunk, head: usize, query: usize) -> usize {
        let group = self.gqa_group();
        let row = self.query_rows(self.span(chunk)).start + query / group;
        (row * self.placement.shape.heads + head) * group + query % group
    }

    /// The row of the batch that has the token of one of a chunk's queries.
    fn token_row(&self, chunk: &QueryChunk, query: usize) -> usize {
        let span = self.span(chunk);
        span.rows.end - self.query_rows(span).len() + query / self.gqa_group()
    }

    /// The position of a chunk's first query.
    fn position(&self, chunk: &QueryChunk) -> usize {
        self.span(chunk).position(self.token_row(chunk, chunk.queries.start))
    }

    /// The selection, if it leaves out any block of this chunk.
    fn selection_of(&self, chunk: &QueryChunk) -> Option<Selection<'_>> {
        self.selection.filter(|selection| self.position(chunk) >= selection.first_sparse_position())
    }

    /// Quantizes and interleaves the queries of a chunk in `scratch`.
    fn queries<'s>(&self, chunk: &QueryChunk, head: usize, scratch: &'s mut [f32]) -> Queries<'s> {
        let count = chunk.queries.len();
        let head_size = self.placement.shape.head_size;
        let words_per_query = self.placement.padded_size() / 2;
        let (quantized, scratch) = scratch.split_at_mut(words_per_query);
        let (spare, scratch) = scratch.split_at_mut(2 * words_per_query);
        let (words, scratch) = scratch.split_at_mut(count * words_per_query);
        let scales = &mut scratch[..count];
        for (index, scale) in scales.iter_mut().enumerate() {
            let query = &self.query[self.index_of(chunk, head, chunk.queries.start + index) * head_size..][..head_size];
            let shorts = bytemuck::cast_slice_mut(quantized);
            *scale = self.scale * quantize_head(self.kernels, self.placement, HeadRole::Query, query, shorts, spare);
            Queries::interleave(index, count, quantized, words);
        }
        Queries { words, scales, mask: self.mask(chunk), softcap: self.softcap }
    }

    fn mask(&self, chunk: &QueryChunk) -> MaskBounds {
        let shape = self.placement.shape;
        let span = self.span(chunk);
        let group = self.gqa_group();
        // A query that must not see its own position is treated as if it were one position earlier.
        let lag = usize::from(self.attention_mask == AttentionMask::Earlier);
        // In cross-attention, the cache holds the encoder's rows and not the sequence's.
        let cache_len = shape.encoder_rows.unwrap_or(span.end());
        // Among the blocks that it selected, a token comes last.
        let position = self.position(chunk);
        let position = self.selection_of(chunk).map_or(position, |selection| selection.visible_len(position) - 1);
        MaskBounds {
            group,
            first: (position - lag) * group + chunk.queries.start % group,
            min_end: if self.attention_mask.is_bidirectional_in(span) { cache_len } else { 0 },
            window: shape.window.map_or(usize::MAX, |window| window + lag),
            skipped: usize::from(self.attention_mask == AttentionMask::SkipsFirst),
        }
    }

    /// Looks up the pages of a split in the sequence's block table.
    fn split(&self, chunk: &QueryChunk, head: usize, index: usize) -> KvSplit<'_> {
        let shape = self.placement.shape;
        let block_table = self.batch.block_table(self.span(chunk), shape.kind());
        let mask = self.mask(chunk);
        let first_page = mask.hidden(0, index) / PAGE_SIZE;
        let len = mask.visible(chunk.queries.len() - 1, index);
        let pages = array::from_fn(|page| {
            let nearest_needed = page.clamp(first_page, (len - 1) / PAGE_SIZE);
            self.cache.kv_page(self.placement, block_table, index * SPLIT_PAGES + nearest_needed, head)
        });
        let padded_size = self.placement.padded_size();
        let latent_size = self.placement.padded_latent_size();
        KvSplit { pages, padded_size, latent_size, is_q8: shape.is_q8, index, first_page, len }
    }

    /// Replaces the pages of a split that a chunk cannot read as they are by copies in `scratch`.
    fn with_copied_pages<'s>(
        &self,
        split: KvSplit<'s>,
        chunk: &QueryChunk,
        head: usize,
        scratch: &'s mut [f32],
    ) -> KvSplit<'s> {
        match self.selection_of(chunk) {
            Some(selection) => self.with_selected_blocks(split, selection, chunk, head, scratch),
            None if self.span(chunk).tree.is_some() => self.with_branch_in_place(split, chunk, head, scratch),
            None => split,
        }
    }

    /// Copies each page in which a token of the chunk's branch belongs but is not stored, and puts the token there.
    fn with_branch_in_place<'s>(
        &self,
        mut split: KvSplit<'s>,
        chunk: &QueryChunk,
        head: usize,
        scratch: &'s mut [f32],
    ) -> KvSplit<'s> {
        let placement = self.placement;
        let span = self.span(chunk);
        let block_table = self.batch.block_table(span, placement.shape.kind());
        let stored = |page: usize| self.cache.head_bytes(placement, block_table, page, head);
        let last_row = self.token_row(chunk, chunk.queries.end - 1);
        let last_page = span.position(last_row) / PAGE_SIZE;
        let pages = (0..=last_page).rev().zip(scratch.chunks_mut(placement.head_len()).take(TREE_PAGES));
        for (page, copy) in pages.filter(|(page, _)| page / SPLIT_PAGES == split.index) {
            let mut displaced =
                span.displaced(last_row).filter(|(position, _)| position / PAGE_SIZE == page).peekable();
            if displaced.peek().is_none() {
                continue;
            }
            let copy = bytemuck::cast_slice_mut(copy);
            copy.copy_from_slice(stored(page));
            for (position, stored_at) in displaced {
                placement.copy_token(stored(stored_at / PAGE_SIZE), stored_at % PAGE_SIZE, copy, position % PAGE_SIZE);
            }
            split.pages[page % SPLIT_PAGES] = placement.kv_page(copy);
        }
        split
    }

    /// Puts the blocks that the chunk selected side by side, in place of the split's own pages.
    fn with_selected_blocks<'s>(
        &self,
        split: KvSplit<'s>,
        selection: Selection,
        chunk: &QueryChunk,
        head: usize,
        scratch: &'s mut [f32],
    ) -> KvSplit<'s> {
        let &Self { batch, cache, placement, .. } = self;
        let span = self.span(chunk);
        let block_len = selection.block_len;
        let source = BlockSource { batch, span, cache, placement, head, block_len };
        let row = self.query_rows(span).start + chunk.queries.start / self.gqa_group();
        let mut starts = selection.block_starts(row, self.position(chunk)).skip(split.index * SPLIT_LEN / block_len);
        let page_count = split.len.div_ceil(PAGE_SIZE);
        let page_len = placement.head_len();
        for page in scratch.chunks_mut(page_len).take(page_count) {
            source.gather(&mut starts, page);
        }
        let scratch = &*scratch;
        let page = |index: usize| bytemuck::cast_slice(&scratch[index.min(page_count - 1) * page_len..][..page_len]);
        KvSplit { pages: array::from_fn(|index| placement.kv_page(page(index))), ..split }
    }
}

/// Cuts queries into runs of at most [`CHUNK_QUERIES`].
fn in_chunks(queries: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    queries.clone().step_by(CHUNK_QUERIES).map(move |first| first..queries.end.min(first + CHUNK_QUERIES))
}
