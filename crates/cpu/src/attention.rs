//! Spreads the attention op over the threads.

use std::ops::Range;

use tokenmill_core::{AttentionMask, Batch, Limits, PAGE_SIZE, Result, Span};

use crate::{
    buffer::{Buffer, Shared},
    kernels::{Kernels, Queries, Reach, Role, SCORES_LEN, SEGMENT, Segment, Summary},
    pages::{Pages, Placement},
    pool::Pool,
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
pub(crate) const FEW_SUMMARIES: usize = 1 << 20;

/// Some queries of one span, numbered within one key head.
struct Task {
    span: usize,
    queries: Range<usize>,
    /// Those that any of its queries see.
    segments: Range<usize>,
    /// The segments of all the tasks before it.
    segments_before: usize,
    /// The summaries that those have for one head.
    summaries_before: usize,
}

/// One attention op in one step.
pub(crate) struct Attention<'a> {
    pub kernels: &'static dyn Kernels,
    pub batch: &'a Batch,
    pub pages: &'a Pages,
    pub placement: &'a Placement,
    pub query: &'a [f32],
    pub scale: f32,
    pub attention_mask: AttentionMask,
}

/// Puts the keys and values of a step in a cache.
pub(crate) struct Storing<'a> {
    pub kernels: &'static dyn Kernels,
    pub batch: &'a Batch,
    pub pages: &'a mut Pages,
    pub placement: &'a Placement,
}

/// The memory that attention ops share.
pub(crate) struct Workspace {
    tasks: Vec<Task>,
    summaries: Buffer<f32>,
}

impl Workspace {
    pub fn new(limits: &Limits, largest_group: usize, is_frugal: bool) -> Result<Self> {
        let tasks = Vec::with_capacity(limits.rows * largest_group / TASK_QUERIES + limits.sequences);
        Ok(Self { tasks, summaries: Buffer::new(if is_frugal { FEW_SUMMARIES } else { SHARED_SUMMARIES })? })
    }
}

/// The scratch memory that a thread needs.
pub(crate) fn scratch_len(placement: &Placement) -> usize {
    SEGMENT_SCRATCH + 3 * TASK_QUERIES * Summary::len(placement.padded_size())
}

/// Rounds a head's vector, and returns its scale. Keys that get only 8 bits are first [spread](Kernels::spread), in
/// `spare`, and so are the queries that meet them.
fn round(
    kernels: &dyn Kernels,
    placement: &Placement,
    role: Role,
    head: &[f32],
    shorts: &mut [i16],
    spare: &mut [f32],
) -> f32 {
    let spread = &mut spare[..placement.padded_size()];
    if !placement.shape.is_q8 || role == Role::Value {
        return kernels.round_head(role, placement.shape.is_q8, head, shorts);
    }
    kernels.spread(head, spread);
    kernels.round_head(role, role == Role::Key, spread, shorts)
}

impl Storing<'_> {
    pub fn run(self, pool: &mut Pool, [keys, values]: [&[f32]; 2]) {
        let Self { kernels, batch, pages, placement } = self;
        let (shape, padded) = (placement.shape, placement.padded_size());
        pool.run(if keys.is_empty() { 0 } else { shape.heads }, |head, scratch| {
            let (shorts, spare) = scratch.split_at_mut(padded);
            let (key, value) = bytemuck::cast_slice_mut(shorts).split_at_mut(padded);
            for span in batch.spans() {
                for (position, row) in span.stored(shape) {
                    let own =
                        (row * shape.heads + head) * shape.head_size..(row * shape.heads + head + 1) * shape.head_size;
                    let key_scale = round(kernels, placement, Role::Key, &keys[own.clone()], key, spare);
                    let value_scale = round(kernels, placement, Role::Value, &values[own], value, spare);
                    let pair = [(&*key, key_scale), (&*value, value_scale)];
                    // SAFETY: each task has a different head, and nothing else has the pages meanwhile.
                    unsafe { pages.store(placement, batch.table(span, shape.kind()), head, position, pair) };
                }
            }
        });
    }
}

impl Attention<'_> {
    fn group(&self) -> usize {
        self.query.len() / self.batch.tokens().len() / (self.placement.shape.heads * self.placement.shape.head_size)
    }

    fn summary_len(&self) -> usize {
        Summary::len(self.placement.padded_size())
    }

    pub fn run(&self, pool: &mut Pool, workspace: &mut Workspace, output: &mut [f32]) {
        let heads = self.placement.shape.heads;
        let Workspace { tasks, summaries } = workspace;
        let (segments, summary_count) = self.list_tasks(tasks);
        let (tasks, output) = (&tasks[..], Shared::new(output));
        let too_few_tasks = pool.threads() > 1 && heads * tasks.len() < 8 * pool.threads();
        // With few queries, memory is the limit. Each page is then best read from end to end, one head after another.
        let is_decoding = tasks.iter().all(|task| task.queries.len() <= DECODING_QUERIES);
        let split = (too_few_tasks || is_decoding)
            && segments > tasks.len()
            && heads * summary_count * self.summary_len() <= summaries.len();

        if split {
            let summaries = Shared::new(summaries);
            let piece = |index: usize| {
                let (segment, head) = (index / heads, index % heads);
                let task = &tasks[tasks.partition_point(|task| task.segments_before <= segment) - 1];
                (task, head, self.segment(task, head, task.segments.start + segment - task.segments_before))
            };
            pool.run(heads * segments, |index, scratch| {
                let ((task, head, segment), (_, _, next)) = (piece(index), piece((index + 1) % (heads * segments)));
                let (scores, scratch) = scratch.split_at_mut(SEGMENT_SCRATCH);
                // SAFETY: each segment of each head of each task has its own room.
                let summaries = unsafe { summaries.part(self.room(task, head, segment.index)) };
                self.kernels.attend(&self.queries(task, head, scratch), [segment, next], summaries, scores);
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
            let (queries, reach) = ((!split).then(|| self.queries(task, head, scratch)), self.reach(task));
            for segment in task.segments.clone() {
                let next = if let Some(queries) = &queries {
                    let next = match segment + 1 < task.segments.end {
                        true => self.segment(task, head, segment + 1),
                        false => self.segment(next_task, next_head, next_task.segments.start),
                    };
                    self.kernels.attend(queries, [self.segment(task, head, segment), next], fresh, scores);
                    &*fresh
                } else {
                    &summaries[self.room(task, head, segment)]
                };
                for (query, (total, next)) in totals.chunks_mut(stride).zip(next.chunks(stride)).enumerate() {
                    // What it gathered before its first segment is nothing, and is overwritten.
                    if segment <= reach.oldest(query) / SEGMENT {
                        total.copy_from_slice(next);
                    } else if reach.visible(query, segment) > 0 {
                        self.kernels.merge(total, next);
                    }
                }
            }
            for (query, total) in task.queries.clone().zip(totals.chunks(stride)) {
                // SAFETY: each query of each head belongs to one task.
                Summary::finish(total, unsafe { output.part(self.place_of(task, head, query)) });
            }
        });
    }

    /// Returns the number of segments in all the tasks, and of their summaries for one head.
    fn list_tasks(&self, tasks: &mut Vec<Task>) -> (usize, usize) {
        tasks.clear();
        let (mut segments_before, mut summaries_before) = (0, 0);
        for (index, span) in self.batch.spans().iter().enumerate() {
            let count = span.rows.len() * self.group();
            for first in (0..count).step_by(TASK_QUERIES) {
                let queries = first..count.min(first + TASK_QUERIES);
                let mut task = Task { span: index, queries, segments: 0..0, segments_before, summaries_before };
                let reach = self.reach(&task);
                task.segments = reach.oldest(0) / SEGMENT..reach.end(task.queries.len() - 1).div_ceil(SEGMENT);
                segments_before += task.segments.len();
                summaries_before += task.segments.len() * task.queries.len();
                tasks.push(task);
            }
        }
        (segments_before, summaries_before)
    }

    /// Where the shared summaries of one segment lie.
    fn room(&self, task: &Task, head: usize, segment: usize) -> Range<usize> {
        let (heads, count) = (self.placement.shape.heads, task.queries.len());
        let first = heads * task.summaries_before + ((segment - task.segments.start) * heads + head) * count;
        first * self.summary_len()..(first + count) * self.summary_len()
    }

    /// How much of the cache there is for a span.
    fn end(&self, span: &Span) -> usize {
        self.placement.shape.encoder_rows.unwrap_or(span.end())
    }

    fn table<'s>(&'s self, span: &'s Span) -> &'s [u32] {
        self.batch.table(span, self.placement.shape.kind())
    }

    fn span(&self, task: &Task) -> &Span {
        &self.batch.spans()[task.span]
    }

    /// Where a query lies in the input, and its result in the output.
    fn place_of(&self, task: &Task, head: usize, query: usize) -> Range<usize> {
        let (shape, group) = (self.placement.shape, self.group());
        let row = self.span(task).rows.start + query / group;
        let start = ((row * shape.heads + head) * group + query % group) * shape.head_size;
        start..start + shape.head_size
    }

    fn queries<'s>(&self, task: &Task, head: usize, scratch: &'s mut [f32]) -> Queries<'s> {
        let (count, len) = (task.queries.len(), self.placement.padded_size() / 2);
        let (own, scratch) = scratch.split_at_mut(len);
        let (spare, scratch) = scratch.split_at_mut(2 * len);
        let (words, scales) = scratch[..count * (len + 1)].split_at_mut(count * len);
        for (index, scale) in scales.iter_mut().enumerate() {
            let values = &self.query[self.place_of(task, head, task.queries.start + index)];
            *scale = self.scale
                * round(self.kernels, self.placement, Role::Query, values, bytemuck::cast_slice_mut(own), spare);
            Queries::interleave(index, count, own, words);
        }
        Queries { words, scales, reach: self.reach(task) }
    }

    fn reach(&self, task: &Task) -> Reach {
        let (span, group) = (self.span(task), self.group());
        let lag = usize::from(self.attention_mask == AttentionMask::Earlier);
        Reach {
            group,
            first: (span.start - lag) * group + task.queries.start,
            least: if self.attention_mask == AttentionMask::Bidirectional { self.end(span) } else { 0 },
            window: self.placement.shape.window.map_or(usize::MAX, |window| window + lag),
            skipped: usize::from(self.attention_mask == AttentionMask::SkipsFirst),
        }
    }

    fn segment(&self, task: &Task, head: usize, index: usize) -> Segment<'_> {
        let head = self.pages.head(self.placement, self.table(self.span(task)), head);
        let reach = self.reach(task);
        Segment {
            head,
            index,
            first_page: reach.hidden(0, index) / PAGE_SIZE,
            len: reach.visible(task.queries.len() - 1, index),
        }
    }
}
