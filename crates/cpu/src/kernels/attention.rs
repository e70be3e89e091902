//! Attention over one segment of one head's keys and values.
//!
//! Segments are fixed by absolute position, and each has a softmax of its own. Merging them in ascending order gives
//! the same bits however the queries were grouped and whichever threads did the work.

use tokenmill_core::PAGE_SIZE;

use super::{
    enabled,
    float::{F16, Product, TILE_ROWS},
    pointwise::{WAYS, exp, load, reduce, store},
};
use crate::{pages::Head, simd::Simd};

/// The positions in a segment.
pub(crate) const SEGMENT: usize = 4 * PAGE_SIZE;

/// The scratch memory that the scores of a tile take.
pub(crate) const SEGMENT_SCRATCH: usize = TILE_ROWS * SEGMENT;

/// Queries that share a key head: those of a row, then those of the next row.
pub(crate) struct Queries<'a> {
    /// Already scaled, and side by side.
    pub values: &'a [f32],
    /// The query heads per key head.
    pub group: usize,
    /// The first query's position times `group`, plus its place in the group.
    pub first: usize,
}

impl Queries<'_> {
    /// How many positions of a segment a query sees.
    pub fn visible(&self, query: usize, segment: usize) -> usize {
        ((self.first + query) / self.group + 1).saturating_sub(segment * SEGMENT).min(SEGMENT)
    }
}

/// What one query has gathered: the weighted sum of values, padding, then the largest score and the sum of weights.
pub(crate) struct Summary;

impl Summary {
    pub fn len(padded_head_size: usize) -> usize {
        padded_head_size + WAYS
    }

    pub fn finish(summary: &[f32], output: &mut [f32]) {
        let factor = summary[summary.len() - 1].recip();
        output.iter_mut().zip(summary).for_each(|(output, sum)| *output = sum * factor);
    }
}

pub(super) fn attend<S: Simd>(
    simd: S,
    queries: &Queries,
    head: &Head,
    segment: usize,
    summaries: &mut [f32],
    scratch: &mut [f32],
) {
    let (size, stride) = (head.size(), Summary::len(head.padded_size()));
    let first_page = segment * SEGMENT / PAGE_SIZE;
    for (tile, summaries) in summaries.chunks_mut(TILE_ROWS * stride).enumerate() {
        let (first, rows) = (tile * TILE_ROWS, summaries.len() / stride);
        let len = queries.visible(first + rows - 1, segment);
        let (pages, padded_len) = (len.div_ceil(PAGE_SIZE), len.next_multiple_of(WAYS));
        let scores = &mut scratch[..rows * SEGMENT];
        scores.fill(0.0);
        summaries.fill(0.0);

        for page in 0..pages {
            let next = if page + 1 < pages { head.keys(first_page + page + 1) } else { head.values(first_page) };
            let product = Product {
                rows,
                depth: size,
                columns: PAGE_SIZE.min(padded_len - page * PAGE_SIZE),
                left: &queries.values[first * size..],
                left_stride: size,
                right: head.keys(first_page + page),
                right_stride: PAGE_SIZE,
                result: &mut scores[page * PAGE_SIZE..],
                result_stride: SEGMENT,
                ahead: if tile == 0 { next } else { head.keys(first_page + page) }.as_ptr(),
            };
            product.run::<S, F16>(simd);
        }
        for (row, (scores, summary)) in scores.chunks_mut(SEGMENT).zip(summaries.chunks_mut(stride)).enumerate() {
            let (scores, visible) = (&mut scores[..padded_len], queries.visible(first + row, segment));
            summary[stride - 2..].copy_from_slice(&enabled!(simd, softmax(simd, scores, visible)));
        }
        // Values are read only up to the tile's last position. Those past a query's own are this sequence's, not stale,
        // and their weight of exactly zero leaves the sum as it is.
        for page in 0..pages {
            let values = head.values(first_page + page);
            let next = match page + 1 < pages {
                true => head.values(first_page + page + 1),
                false => head.keys_if_present(first_page + pages).unwrap_or(values),
            };
            let product = Product {
                rows,
                depth: PAGE_SIZE.min(len - page * PAGE_SIZE),
                columns: head.padded_size(),
                left: &scores[page * PAGE_SIZE..],
                left_stride: SEGMENT,
                right: values,
                right_stride: head.padded_size(),
                result: summaries,
                result_stride: stride,
                ahead: if tile == 0 { next } else { values }.as_ptr(),
            };
            product.run::<S, F16>(simd);
        }
    }
}

/// Turns the visible scores into weights and the rest into zeros. Returns the largest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [f32], visible: usize) -> [f32; 2] {
    scores[visible..].fill(f32::NEG_INFINITY);
    let mut running = simd.splat(f32::MIN);
    for scores in scores.chunks_exact(S::LANES) {
        running = simd.max(running, load(simd, scores));
    }
    let mut lanes = [f32::MIN; WAYS];
    store(simd, &mut lanes, running);
    let largest = reduce(lanes, |a, b| if a > b { a } else { b });

    let mut running = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = exp(simd, simd.add(load(simd, scores), simd.splat(-largest)));
        store(simd, scores, weights);
        running = simd.add(running, weights);
    }
    let mut lanes = [0.0; WAYS];
    store(simd, &mut lanes, running);
    [largest, reduce(lanes, |a, b| a + b)]
}

#[inline(always)]
pub(super) fn merge(summary: &mut [f32], next: &[f32]) {
    let at = summary.len() - 2;
    let (old, new) = (summary[at], next[at]);
    let shrunk = (-(old - new).abs()).exp();
    let (keep, take, largest) = if old >= new { (1.0, shrunk, old) } else { (shrunk, 1.0, new) };
    (summary[at], summary[at + 1]) = (largest, summary[at + 1] * keep + next[at + 1] * take);
    for (sum, next) in summary[..at + 2 - WAYS].iter_mut().zip(next) {
        *sum = *sum * keep + next * take;
    }
}
