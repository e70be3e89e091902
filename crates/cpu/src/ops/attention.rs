//! Spreads the attention op over the threads.

use std::{array, ops::Range};

use tokenmill_core::{AttentionMask, Batch, Limits, PAGE_SIZE, Result, Span};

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

/// The queries in a task. They go through a segment together, while it is in the cache.
const TASK_QUERIES: usize = 48;

/// With up to this many queries in each task, reading keys and values takes longer than multiplying them.
const DECODING_QUERIES: usize = 12;

/// The scratch memory that the scores of a task take.
const SEGMENT_SCRATCH: usize = TASK_QUERIES * SCORES_LEN;

/// The floats kept for summaries that different threads write, which become resident only as they are used. They serve
/// one sequence of 900,000 positions and 32 heads of 128. A step that needs more is split by head and task alone.
const SHARED_SUMMARIES: usize = 16 << 20;

/// As many, where memory is short.
pub(crate) const LOW_MEMORY_STATES: usize = 1 << 20;

/// Some queries of one span, numbered within one key head.
struct QueryChunk {
    span: usize,
    queries: Range<usize>,
    /// Those that any of its queries see.
    splits: Range<usize>,
    /// The segments of all the tasks before it.
    segments_before: usize,
    /// The summaries that those have for one head.
    summaries_before: usize,
}

/// One attention op in one step.
pub(crate) struct AttentionStep<'a> {
    pub kernels: &'static dyn Kernels,
    pub batch: &'a Batch,
    pub pages: &'a PagedCache,
    pub placement: &'a KvPlacement,
    pub query: &'a [f32],
    pub scale: f32,
    pub attention_mask: AttentionMask,
}

/// Puts the keys and values of a step in a cache.
pub(crate) struct KvWriteStep<'a> {
    pub kernels: &'static dyn Kernels,
    pub batch: &'a Batch,
    pub pages: &'a mut PagedCache,
    pub placement: &'a KvPlacement,
}

/// The memory that attention ops share.
pub(crate) struct AttentionWorkspace {
    tasks: Vec<QueryChunk>,
    states: Buffer<f32>,
}

impl AttentionWorkspace {
    pub fn new(limits: &Limits, largest_group: usize, low_memory: bool) -> Result<Self> {
        let tasks = Vec::with_capacity(limits.rows * largest_group / TASK_QUERIES + limits.sequences);
        Ok(Self { tasks, states: Buffer::new(if low_memory { LOW_MEMORY_STATES } else { SHARED_SUMMARIES })? })
    }
}

/// The scratch memory that a thread needs.
pub(crate) fn scratch_len(placement: &KvPlacement) -> usize {
    SEGMENT_SCRATCH + 3 * TASK_QUERIES * SoftmaxState::len(placement.padded_size())
}

/// Rounds a head's vector, and returns its scale. Keys that get only 8 bits are first [spread](Kernels::hadamard), in
/// `spare`, and so are the queries that meet them.
fn round(
    kernels: &dyn Kernels,
    placement: &KvPlacement,
    role: HeadRole,
    head: &[f32],
    shorts: &mut [i16],
    spare: &mut [f32],
) -> f32 {
    let hadamard = &mut spare[..placement.padded_size()];
    if !placement.shape.is_q8 || role == HeadRole::Value {
        return kernels.quantize_head(role, placement.shape.is_q8, head, shorts);
    }
    kernels.hadamard(head, hadamard);
    kernels.quantize_head(role, role == HeadRole::Key, hadamard, shorts)
}

impl KvWriteStep<'_> {
    pub fn run(self, pool: &mut ThreadPool, [keys, values]: [&[f32]; 2]) {
        let Self { kernels, batch, pages, placement } = self;
        let (shape, padded) = (placement.shape, placement.padded_size());
        pool.run(if keys.is_empty() { 0 } else { shape.heads }, |head, scratch| {
            let (shorts, spare) = scratch.split_at_mut(padded);
            let (key, value) = bytemuck::cast_slice_mut(shorts).split_at_mut(padded);
            for span in batch.spans() {
                for (position, row) in span.stored(shape) {
                    let own =
                        (row * shape.heads + head) * shape.head_size..(row * shape.heads + head + 1) * shape.head_size;
                    let key_scale = round(kernels, placement, HeadRole::Key, &keys[own.clone()], key, spare);
                    let value_scale = round(kernels, placement, HeadRole::Value, &values[own], value, spare);
                    let pair = [(&*key, key_scale), (&*value, value_scale)];
                    // SAFETY: each task has a different head, and nothing else has the pages meanwhile.
                    unsafe { pages.store(placement, batch.table(span, shape.kind()), head, position, pair) };
                }
            }
        });
    }
}

impl AttentionStep<'_> {
    fn group(&self) -> usize {
        self.query.len() / self.batch.tokens().len() / (self.placement.shape.heads * self.placement.shape.head_size)
    }

    fn summary_len(&self) -> usize {
        SoftmaxState::len(self.placement.padded_size())
    }

    pub fn run(&self, pool: &mut ThreadPool, workspace: &mut AttentionWorkspace, output: &mut [f32]) {
        let heads = self.placement.shape.heads;
        let AttentionWorkspace { tasks, states } = workspace;
        let (splits, summary_count) = self.list_tasks(tasks);
        let (tasks, output) = (&tasks[..], SharedSlice::new(output));
        let too_few_tasks = pool.threads() > 1 && heads * tasks.len() < 8 * pool.threads();
        // With few queries, memory is the limit. Each page is then best read from end to end, one head after another.
        let is_decoding = tasks.iter().all(|task| task.queries.len() <= DECODING_QUERIES);
        let is_split = (too_few_tasks || is_decoding)
            && splits > tasks.len()
            && heads * summary_count * self.summary_len() <= states.len();

        if is_split {
            let states = SharedSlice::new(states);
            let piece = |index: usize| {
                let (split, head) = (index / heads, index % heads);
                let task = &tasks[tasks.partition_point(|task| task.segments_before <= split) - 1];
                (task, head, self.split(task, head, task.splits.start + split - task.segments_before))
            };
            pool.run(heads * splits, |index, scratch| {
                let ((task, head, split), (_, _, next)) = (piece(index), piece((index + 1) % (heads * splits)));
                let (scores, scratch) = scratch.split_at_mut(SEGMENT_SCRATCH);
                // SAFETY: each segment of each head of each task has its own room.
                let states = unsafe { states.part(self.room(task, head, split.index)) };
                self.kernels.attend(&self.queries(task, head, scratch), &split, &next, states, scores);
            });
        }
        // The queries of a prompt take turns on one head, while that is in the cache.
        let count = heads * tasks.len();
        let piece = |index: usize| match is_decoding {
            true => (&tasks[index / heads], index % heads),
            false => (&tasks[index % tasks.len()], index / tasks.len()),
        };
        pool.run(count, |index, scratch| {
            let ((task, head), (next_task, next_head)) = (piece(index), piece((index + 1) % count));
            let (stride, len) = (self.summary_len(), task.queries.len() * self.summary_len());
            let (scores, scratch) = scratch.split_at_mut(SEGMENT_SCRATCH);
            let (totals, scratch) = scratch.split_at_mut(len);
            let (fresh, scratch) = scratch.split_at_mut(len);
            let (queries, mask) = ((!is_split).then(|| self.queries(task, head, scratch)), self.mask(task));
            for split in task.splits.clone() {
                let next = if let Some(queries) = &queries {
                    let next = match split + 1 < task.splits.end {
                        true => self.split(task, head, split + 1),
                        false => self.split(next_task, next_head, next_task.splits.start),
                    };
                    self.kernels.attend(queries, &self.split(task, head, split), &next, fresh, scores);
                    &*fresh
                } else {
                    &states[self.room(task, head, split)]
                };
                for (query, (total, next)) in totals.chunks_mut(stride).zip(next.chunks(stride)).enumerate() {
                    // What it gathered before its first segment is nothing, and is overwritten.
                    if split <= mask.oldest(query) / SPLIT_LEN {
                        total.copy_from_slice(next);
                    } else if mask.visible(query, split) > 0 {
                        self.kernels.merge(total, next);
                    }
                }
            }
            for (query, total) in task.queries.clone().zip(totals.chunks(stride)) {
                // SAFETY: each query of each head belongs to one task.
                SoftmaxState::normalize(total, unsafe { output.part(self.place_of(task, head, query)) });
            }
        });
    }

    /// Returns the number of segments in all the tasks, and of their summaries for one head.
    fn list_tasks(&self, tasks: &mut Vec<QueryChunk>) -> (usize, usize) {
        tasks.clear();
        let (mut segments_before, mut summaries_before) = (0, 0);
        for (index, span) in self.batch.spans().iter().enumerate() {
            let count = span.rows.len() * self.group();
            for first in (0..count).step_by(TASK_QUERIES) {
                let queries = first..count.min(first + TASK_QUERIES);
                let mut task = QueryChunk { span: index, queries, splits: 0..0, segments_before, summaries_before };
                let mask = self.mask(&task);
                task.splits = mask.oldest(0) / SPLIT_LEN..mask.end(task.queries.len() - 1).div_ceil(SPLIT_LEN);
                segments_before += task.splits.len();
                summaries_before += task.splits.len() * task.queries.len();
                tasks.push(task);
            }
        }
        (segments_before, summaries_before)
    }

    /// Where the shared summaries of one segment lie.
    fn room(&self, task: &QueryChunk, head: usize, split: usize) -> Range<usize> {
        let (heads, count) = (self.placement.shape.heads, task.queries.len());
        let first = heads * task.summaries_before + ((split - task.splits.start) * heads + head) * count;
        first * self.summary_len()..(first + count) * self.summary_len()
    }

    /// How much of the cache there is for a span.
    fn end(&self, span: &Span) -> usize {
        self.placement.shape.encoder_rows.unwrap_or(span.end())
    }

    fn table<'s>(&'s self, span: &'s Span) -> &'s [u32] {
        self.batch.table(span, self.placement.shape.kind())
    }

    fn span(&self, task: &QueryChunk) -> &Span {
        &self.batch.spans()[task.span]
    }

    /// Where a query lies in the input, and its result in the output.
    fn place_of(&self, task: &QueryChunk, head: usize, query: usize) -> Range<usize> {
        let (shape, group) = (self.placement.shape, self.group());
        let row = self.span(task).rows.start + query / group;
        let start = ((row * shape.heads + head) * group + query % group) * shape.head_size;
        start..start + shape.head_size
    }

    fn queries<'s>(&self, task: &QueryChunk, head: usize, scratch: &'s mut [f32]) -> Queries<'s> {
        let (count, len) = (task.queries.len(), self.placement.padded_size() / 2);
        let (own, scratch) = scratch.split_at_mut(len);
        let (spare, scratch) = scratch.split_at_mut(2 * len);
        let (words, scales) = scratch[..count * (len + 1)].split_at_mut(count * len);
        for (index, scale) in scales.iter_mut().enumerate() {
            let values = &self.query[self.place_of(task, head, task.queries.start + index)];
            *scale = self.scale
                * round(self.kernels, self.placement, HeadRole::Query, values, bytemuck::cast_slice_mut(own), spare);
            Queries::interleave(index, count, own, words);
        }
        Queries { words, scales, mask: self.mask(task) }
    }

    fn mask(&self, task: &QueryChunk) -> MaskBounds {
        let (span, group) = (self.span(task), self.group());
        let lag = usize::from(self.attention_mask == AttentionMask::Earlier);
        MaskBounds {
            group,
            first: (span.start - lag) * group + task.queries.start,
            min_end: if self.attention_mask == AttentionMask::Bidirectional { self.end(span) } else { 0 },
            window: self.placement.shape.window.map_or(usize::MAX, |window| window + lag),
            skipped: usize::from(self.attention_mask == AttentionMask::SkipsFirst),
        }
    }

    /// Looks up the pages of a split in the block table.
    fn split(&self, task: &QueryChunk, head: usize, index: usize) -> KvSplit<'_> {
        let block_table = self.table(self.span(task));
        let mask = self.mask(task);
        let first_page = mask.hidden(0, index) / PAGE_SIZE;
        let len = mask.visible(task.queries.len() - 1, index);
        let pages = array::from_fn(|page| {
            let nearest_needed = page.clamp(first_page, (len - 1) / PAGE_SIZE);
            self.pages.kv_page(self.placement, block_table, index * SPLIT_PAGES + nearest_needed, head)
        });
        KvSplit {
            pages,
            padded_size: self.placement.padded_size(),
            is_q8: self.placement.shape.is_q8,
            index,
            first_page,
            len,
        }
    }
}
