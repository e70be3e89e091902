//! Flash attention over one split of one KV head.
//!
//! Splits are fixed by absolute position, and each has a softmax of its own, as in flash-decoding. Merging them in
//! ascending order (online softmax) gives the same bits however the queries were grouped and whichever threads did
//! the work.
//!
//! Both `Q Kᵀ` and `P V` multiply 16-bit integers, which x86 does twice as fast as floats. Each query, key, value and
//! row of attention weights has its own scale, as fine as it can be without any sum overflowing 32 bits. A Q8 cache
//! holds 8-bit integers, which are widened as they are loaded.
//!
//! The latent cache of MLA has only keys. Each page's values are made from them just before they are used.

use std::{array::from_fn, ops::Range};

use tokenmill_core::PAGE_SIZE;

use super::{
    PLANES, Panel, enabled,
    microkernel::{Element, INTERLEAVED, TILE_ROWS, TileGemm, TilePrefetch, interleave_row},
    pointwise::{Sums, WAYS, exp, load, reduce, round, soft_cap, store},
};
use crate::simd::{Simd, prefetch};

/// The pages in a split. Memory is read fastest in this many runs at once.
pub(crate) const SPLIT_PAGES: usize = PLANES;

/// The positions in a split.
pub(crate) const SPLIT_LEN: usize = SPLIT_PAGES * PAGE_SIZE;

/// The scratch memory that each query's scores take. The padding keeps rows off each other's cache sets.
pub(crate) const SCORES_LEN: usize = SPLIT_LEN + WAYS;

const LARGEST_SHORT: f32 = i16::MAX as f32;

/// The largest Euclidean norm of a quantized query or key. A dot product is at most the product of two norms. The
/// square root of 2³¹ is 46,340, and rounding adds at most 32 to the norm of the largest head.
const MAX_NORM: f32 = 46_000.0;

/// The largest element of a value, and the largest sum of a row of weights. Their product is below 2³¹, even if every
/// weight is rounded up.
const LARGEST_VALUE: f32 = 8191.0;
const MAX_WEIGHT_SUM: f32 = 262_000.0;

/// Quantized queries that share a KV head: the GQA group of one row, then that of the next row.
pub(crate) struct Queries<'a> {
    /// Their integers, two to a word, padded as the head is, and interleaved in tiles.
    pub words: &'a [f32],
    pub scales: &'a [f32],
    pub mask: MaskBounds,
    /// The soft cap on their scores.
    pub softcap: Option<f32>,
}

impl Queries<'_> {
    /// Puts the words of one of `count` queries in their places.
    pub fn interleave(query: usize, count: usize, own: &[f32], words: &mut [f32]) {
        let first = query / TILE_ROWS * TILE_ROWS;
        interleave_row(&mut words[first * own.len()..], query - first, TILE_ROWS.min(count - first), own);
    }
}

/// The attention mask of consecutive queries, as the range of positions that each one sees.
#[derive(Clone, Copy)]
pub(crate) struct MaskBounds {
    /// The query heads per KV head (the GQA group).
    pub group: usize,
    /// The first query's position times `group`, plus its place in the group.
    pub first: usize,
    /// Every query sees up to here, even past its own position. It is 0 for a causal mask.
    pub min_end: usize,
    /// The sliding window: the most positions that a query sees.
    pub window: usize,
    /// The positions at the start that no query sees.
    pub skipped: usize,
}

impl MaskBounds {
    /// The first position that a query sees.
    pub fn oldest(&self, query: usize) -> usize {
        ((self.first + query) / self.group + 1).saturating_sub(self.window).max(self.skipped)
    }

    /// The position after the last that a query sees.
    pub fn end(&self, query: usize) -> usize {
        ((self.first + query) / self.group + 1).max(self.min_end)
    }

    /// How many positions of a split come before the first that a query sees.
    pub fn hidden(&self, query: usize, split: usize) -> usize {
        self.oldest(query).saturating_sub(split * SPLIT_LEN).min(SPLIT_LEN)
    }

    /// How many positions of a split come no later than the last that a query sees.
    pub fn visible(&self, query: usize, split: usize) -> usize {
        self.end(query).saturating_sub(split * SPLIT_LEN).min(SPLIT_LEN)
    }
}

/// The keys and values that one page of the KV cache holds for one head.
///
/// Keys are laid out as `[pair of elements][position]` and values as `[pair of positions][element]`, so that in both
/// attention products the lanes are different outputs. A pair is two 16-bit integers, or two bytes in a Q8 cache.
#[derive(Clone, Copy)]
pub(crate) struct KvPage<'a> {
    pub keys: &'a [u8],
    /// In a latent cache, these are the keys again.
    pub values: &'a [u8],
    /// The scale of each key, then the scale of each value.
    pub scales: &'a [[f32; PAGE_SIZE]; 2],
}

/// [`SPLIT_LEN`] consecutive positions of one KV head, and the part of them that is needed.
pub(crate) struct KvSplit<'a> {
    /// A page that is not needed is replaced by the nearest one that is.
    pub pages: [KvPage<'a>; SPLIT_PAGES],
    /// The head size, padded to a multiple of the widest vector.
    pub padded_size: usize,
    /// In a latent cache, how many of a key's elements make its value, padded likewise.
    pub latent_size: Option<usize>,
    pub is_q8: bool,
    /// The split starts at position `index × SPLIT_LEN`.
    pub index: usize,
    /// The first page that is needed.
    pub first_page: usize,
    /// The end of the needed positions, counted from the start of the split.
    pub len: usize,
}

/// The partial result of one query in an online softmax. This type only describes the layout of a slice of floats.
///
/// The slice starts with the weighted sum of values. After padding, it ends with the scale of that sum while it is
/// still in integers, the largest score, and the sum of the weights.
pub(crate) struct SoftmaxState;

impl SoftmaxState {
    pub fn len(padded_head_size: usize) -> usize {
        padded_head_size + WAYS
    }

    /// Divides the weighted sum of values by the sum of the weights. An attention sink adds to the latter only.
    pub fn normalize(state: &[f32], sink: Option<f32>, output: &mut [f32]) {
        let largest_score = state[state.len() - 2];
        let sink_weight = sink.map_or(0.0, |sink| libm::expf(sink - largest_score));
        let factor = (state[state.len() - 1] + sink_weight).recip();
        for (output, sum) in output.iter_mut().zip(state) {
            *output = sum * factor;
        }
    }
}

/// What a head's vector is used as, which decides how it is scaled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HeadRole {
    Query,
    Key,
    Value,
    /// Both a key and a value.
    Latent,
}

/// Quantizes a vector to 16 bits, or to 8 if `is_q8`, and pads it with zeros. Returns its scale, which is NaN if any
/// element is.
#[inline(always)]
pub(super) fn quantize_head<S: Simd>(simd: S, role: HeadRole, is_q8: bool, values: &[f32], shorts: &mut [i16]) -> f32 {
    let (whole, rest) = values.as_chunks::<WAYS>();
    let mut tail = [0.0; WAYS];
    tail[..rest.len()].copy_from_slice(rest);
    let tail = if rest.is_empty() { &[][..] } else { &[tail] };
    let mut squares = Sums::new(simd);
    let mut largest = simd.splat(0.0);
    for part in [whole, tail] {
        for values in part {
            for vector in 0..Sums::<S>::VECTORS {
                let x = load(simd, &values[vector * S::LANES..]);
                *squares.of(vector) = simd.mul_add(x, x, *squares.of(vector));
                largest = simd.max(largest, simd.reinterpret(simd.and(simd.bits(x), simd.splat_int(i32::MAX))));
            }
        }
    }
    let length = squares.total(simd).sqrt();
    let largest = largest_of(simd, largest);
    // `0.0 * length` is there only to pass on a NaN.
    let scale = match role {
        _ if is_q8 => larger(largest / f32::from(i8::MAX), 0.0 * length),
        // The floor is for vectors so short that their squares may have underflowed.
        HeadRole::Query | HeadRole::Key => larger(largest / LARGEST_SHORT, larger(1e-17, length) / MAX_NORM),
        HeadRole::Latent => larger(largest / LARGEST_VALUE, larger(1e-17, length) / MAX_NORM),
        HeadRole::Value => larger(largest / LARGEST_VALUE, 0.0 * length),
    };
    let inverse = simd.splat(scale.max(1e-30).recip());
    let mut targets = shorts.chunks_exact_mut(S::LANES);
    for part in [whole, tail] {
        for (values, shorts) in part.as_flattened().chunks_exact(S::LANES).zip(&mut targets) {
            // SAFETY: the chunk holds a vector's worth.
            unsafe { simd.store_i16(shorts.as_mut_ptr().cast(), round(simd, simd.mul(load(simd, values), inverse))) };
        }
    }
    scale
}

/// The queries of a tile, and how many positions of one page it reads.
struct QueryTile {
    first: usize,
    rows: usize,
    len: usize,
}

/// Writes the [`SoftmaxState`] of each query for `split`, and prefetches the keys of `next`.
pub(super) fn attend<S: Simd, E: Element>(
    simd: S,
    queries: &Queries,
    split: &KvSplit,
    next: &KvSplit,
    states: &mut [f32],
    scratch: &mut [f32],
) {
    let size = split.padded_size;
    let stride = SoftmaxState::len(size);
    let count = queries.scales.len();
    let tiles = count.div_ceil(TILE_ROWS);
    let pages = split.len.div_ceil(PAGE_SIZE);
    let kv = &split.pages;
    let next_kv = &next.pages;
    let (scratch, latent_values) = scratch.split_at_mut(count * SCORES_LEN);
    // A tile reads as far as its last query sees. Positions that a query does not see get a weight of exactly zero.
    let tile_on = |tile: usize, page: usize| {
        let first = tile * TILE_ROWS;
        let rows = TILE_ROWS.min(count - first);
        let visible = queries.mask.visible(first + rows - 1, split.index);
        QueryTile { first, rows, len: visible.saturating_sub(page * PAGE_SIZE).min(PAGE_SIZE) }
    };
    // While one page is read, prefetch a quarter of each upcoming page if all four are needed, or else the whole of
    // one.
    let ahead = |page: usize, upcoming: [&[u8]; SPLIT_PAGES], all_four: bool| {
        let quarter = |page: usize, part: usize| upcoming[page][part * upcoming[page].len() / PLANES..].as_ptr();
        TilePrefetch::new(from_fn(|run| if all_four { quarter(run, page) } else { quarter(page, run) }), tiles)
    };
    let wanted = split.first_page..pages;
    let is_whole = pages - split.first_page == SPLIT_PAGES;

    // The scores, `Q Kᵀ`.
    for page in wanted.clone() {
        let mut ahead = ahead(page, kv.map(|page| page.values), is_whole);
        for scales in kv[page].scales.as_flattened().chunks(16) {
            prefetch(scales.as_ptr());
        }
        for tile in 0..tiles {
            let QueryTile { first, rows, len } = tile_on(tile, page);
            let gemm = TileGemm {
                rows,
                rounds: size / 2 / PLANES,
                columns: len.next_multiple_of(WAYS),
                left: &queries.words[first * size / 2..],
                right: Panel::new(kv[page].keys, E::BYTES * PAGE_SIZE),
                right_stride: PLANES * E::BYTES * PAGE_SIZE,
                result: &mut scratch[first * SCORES_LEN + (page - wanted.start) * PAGE_SIZE..],
                result_stride: SCORES_LEN,
                accumulates: false,
                ahead: &mut ahead,
            };
            gemm.run::<S, E, INTERLEAVED>(simd);
        }
    }

    // The attention weights `P`, which replace the scores.
    for (query, (scores, state)) in scratch.chunks_mut(SCORES_LEN).zip(states.chunks_mut(stride)).enumerate() {
        let scale = queries.scales[query];
        let softcap = queries.softcap;
        let skipped = wanted.start * PAGE_SIZE;
        let seen =
            queries.mask.hidden(query, split.index) - skipped..queries.mask.visible(query, split.index) - skipped;
        let scores = scores[..wanted.len() * PAGE_SIZE].as_chunks_mut().0;
        let kv = &kv[wanted.clone()];
        state[stride - 3..].copy_from_slice(&enabled!(simd, softmax(simd, scores, seen, scale, softcap, kv)));
    }

    // The weighted sums of values, `P V`.
    let value_size = split.latent_size.unwrap_or(size);
    for page in wanted.clone() {
        let mut values = kv[page].values;
        if split.latent_size.is_some() {
            let target = &mut bytemuck::cast_slice_mut(latent_values)[..PAGE_SIZE / 2 * value_size * E::BYTES];
            let transposed = &mut *target;
            enabled!(simd, values_from_keys::<E>(values, transposed));
            values = target;
        }
        let all_four = is_whole && next.first_page == 0 && next.len > SPLIT_LEN - PAGE_SIZE;
        let mut ahead = ahead(page, next_kv.map(|page| page.keys), all_four);
        for QueryTile { first, rows, len } in (0..tiles).map(|tile| tile_on(tile, page)).filter(|tile| tile.len > 0) {
            let gemm = TileGemm {
                rows,
                rounds: len.div_ceil(2 * PLANES),
                columns: value_size,
                left: &scratch[first * SCORES_LEN + (page - wanted.start) * PAGE_SIZE / 2..],
                right: Panel::new(values, E::BYTES * value_size),
                right_stride: PLANES * E::BYTES * value_size,
                result: &mut states[first * stride..],
                result_stride: stride,
                accumulates: page > wanted.start,
                ahead: &mut ahead,
            };
            gemm.run::<S, E, SCORES_LEN>(simd);
        }
    }

    // Convert the integer sums to floats.
    enabled!(simd, {
        for state in states.chunks_exact_mut(stride) {
            let scale = simd.splat(state[stride - 3]);
            state[value_size..size].fill(0.0);
            for sums in state[..value_size].chunks_exact_mut(S::LANES) {
                store(simd, sums, simd.mul(simd.convert(simd.bits(load(simd, sums))), scale));
            }
        }
    });
}

/// Rewrites the first elements of a page's keys in the layout of values.
///
/// In both layouts, two elements of two positions lie together as a square. So the squares are transposed as a
/// matrix, and each is transposed in itself, which swaps its two middle integers.
#[inline(always)]
fn values_from_keys<E: Element>(keys: &[u8], values: &mut [u8]) {
    if E::BYTES == 4 {
        transpose_squares(bytemuck::cast_slice(keys), bytemuck::cast_slice_mut(values), |square: u64| {
            let difference = (square ^ square >> 16) & 0xffff_0000;
            square ^ difference ^ difference << 16
        });
    } else {
        transpose_squares(bytemuck::cast_slice(keys), bytemuck::cast_slice_mut(values), |square: u32| {
            let difference = (square ^ square >> 8) & 0xff00;
            square ^ difference ^ difference << 8
        });
    }
}

#[inline(always)]
fn transpose_squares<T: Copy>(keys: &[T], values: &mut [T], transpose: impl Fn(T) -> T) {
    /// The squares that are written together. They are the [`WAYS`] elements to which a head is padded.
    const RUN: usize = WAYS / 2;
    const POSITION_PAIRS: usize = PAGE_SIZE / 2;
    let values = values.as_chunks_mut::<RUN>().0;
    let runs = values.len() / POSITION_PAIRS;
    let keys = &keys.as_chunks::<POSITION_PAIRS>().0.as_chunks::<RUN>().0[..runs];
    for (run, keys) in keys.iter().enumerate() {
        for pair in 0..POSITION_PAIRS {
            values[pair * runs + run] = from_fn(|row| transpose(keys[row][pair]));
        }
    }
}

/// Turns a query's integer scores into integer weights, two to a word, which are zero at masked positions.
///
/// Returns the last three floats of its [`SoftmaxState`]: the scale of the weighted sums, the largest score and the sum
/// of the weights.
#[inline(always)]
fn softmax<S: Simd>(
    simd: S,
    pages: &mut [[f32; PAGE_SIZE]],
    Range { start: hidden, end: visible }: Range<usize>,
    query_scale: f32,
    softcap: Option<f32>,
    kv: &[KvPage],
) -> [f32; 3] {
    let seen = visible.div_ceil(PAGE_SIZE);
    let query_scale = simd.splat(query_scale);
    let mut largest = [simd.splat(f32::MIN); 4];
    for (page, (scores, kv)) in pages[..seen].iter_mut().zip(kv).enumerate() {
        for (scores, scales) in scores.chunks_exact_mut(S::LANES).zip(kv.scales[0].chunks_exact(S::LANES)) {
            let scale = simd.mul(load(simd, scales), query_scale);
            store(simd, scores, simd.mul(simd.convert(simd.bits(load(simd, scores))), scale));
        }
        if let Some(cap) = softcap {
            let uncapped = *scores;
            soft_cap(simd, &uncapped, cap, scores);
        }
        scores[..PAGE_SIZE.min(hidden.saturating_sub(page * PAGE_SIZE))].fill(f32::NEG_INFINITY);
        scores[PAGE_SIZE.min(visible - page * PAGE_SIZE)..].fill(f32::NEG_INFINITY);
        for scores in scores.chunks_exact(4 * S::LANES) {
            for i in 0..4 {
                largest[i] = simd.max(load(simd, &scores[i * S::LANES..]), largest[i]);
            }
        }
    }
    let largest = largest_of(simd, simd.max(simd.max(largest[0], largest[1]), simd.max(largest[2], largest[3])));

    // Each weight is multiplied by the scale of its value, which is finite even at a stale position.
    let mut total = Sums::new(simd);
    let mut scaled_total = Sums::new(simd);
    let mut heaviest = simd.splat(0.0);
    for (scores, kv) in pages[..seen].iter_mut().zip(kv) {
        for (scores, scales) in scores.chunks_exact_mut(4 * S::LANES).zip(kv.scales[1].chunks_exact(4 * S::LANES)) {
            let mut weights = [simd.splat(-largest); 4];
            for i in 0..4 {
                weights[i] = simd.add(load(simd, &scores[i * S::LANES..]), weights[i]);
            }
            let weights = exp(simd, weights);
            for i in 0..4 {
                let scaled = simd.mul(weights[i], load(simd, &scales[i * S::LANES..]));
                store(simd, &mut scores[i * S::LANES..], scaled);
                *total.of(i) = simd.add(*total.of(i), weights[i]);
                *scaled_total.of(i) = simd.add(*scaled_total.of(i), scaled);
                heaviest = simd.max(scaled, heaviest);
            }
        }
    }

    let scale = larger(largest_of(simd, heaviest) / LARGEST_SHORT, scaled_total.total(simd) / MAX_WEIGHT_SUM);
    let inverse = simd.splat(scale.max(1e-30).recip());
    let words = pages[..seen].as_mut_ptr().cast::<f32>();
    for page in 0..seen {
        for vector in 0..PAGE_SIZE / S::LANES {
            let at = page * PAGE_SIZE + vector * S::LANES;
            // SAFETY: both places are within the pages that are seen. Each is overwritten only after it has been read.
            unsafe {
                let weights = round(simd, simd.mul(simd.load_f32(words.add(at).cast()), inverse));
                simd.store_i16(words.add(at / 2).cast(), weights);
            }
        }
    }
    let end = pages.len() * PAGE_SIZE / 2;
    pages.as_flattened_mut()[seen * PAGE_SIZE / 2..end].fill(0.0);
    [scale, largest, total.total(simd)]
}

/// The larger of the two, and NaN if `b` is.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
pub(super) fn largest_of<S: Simd>(simd: S, vector: S::Floats) -> f32 {
    let mut lanes = [f32::MIN; WAYS];
    store(simd, &mut lanes, vector);
    reduce(lanes, larger)
}

/// One step of an online softmax: rescales two states to the larger of their maxima, and adds them.
#[inline(always)]
pub(super) fn merge(state: &mut [f32], next: &[f32]) {
    let at = state.len() - 2;
    let old = state[at];
    let new = next[at];
    let shrunk = libm::expf(-(old - new).abs());
    let (keep, take, largest) = if old >= new { (1.0, shrunk, old) } else { (shrunk, 1.0, new) };
    state[at] = largest;
    state[at + 1] = state[at + 1] * keep + next[at + 1] * take;
    for (sum, next) in state[..at + 2 - WAYS].iter_mut().zip(next) {
        *sum = *sum * keep + next * take;
    }
}
