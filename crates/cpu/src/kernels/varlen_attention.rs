//! Flash attention in floats over one head of one text, for encoders, which have no KV cache.
//!
//! Most texts are short, so the cost of each query matters more than that of the two products. The lanes of a vector
//! are therefore different queries, and the softmax needs no reduction across lanes. A query's sums run over the keys
//! in order, so its bits do not depend on the width of the vectors or on the other queries.

use std::ops::Range;

use super::{
    enabled,
    pointwise::{exp, load, store},
};
use crate::simd::Simd;

/// The queries in a tile.
pub(crate) const TILE_QUERIES: usize = 32;

/// The most queries in a call.
pub(crate) const MAX_QUERIES: usize = 8 * TILE_QUERIES;

/// The keys that every tile goes through while they are in the CPU's cache.
const BLOCK_KEYS: usize = 128;

/// The number of keys in a block and the size of a head are padded to a multiple of this.
const PADDING: usize = 8;

/// One value for each query of a tile.
type Lanes = [f32; TILE_QUERIES];

/// One head's vectors, for each position of a text.
#[derive(Clone, Copy)]
pub(crate) struct HeadRows<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

/// The work of one call.
pub(crate) struct VarlenHead<'a> {
    pub queries: HeadRows<'a>,
    pub keys: HeadRows<'a>,
    pub values: HeadRows<'a>,
    pub head_size: usize,
    /// The number of tokens in the text.
    pub len: usize,
    /// The positions of the queries. The first is a multiple of [`TILE_QUERIES`].
    pub positions: Range<usize>,
    pub scale: f32,
    /// Keys that are further than this from their query are skipped. The bias must mask them too.
    pub radius: usize,
    /// What is added to a score, at index `bias.len() / 2 + query - key`. It reaches a tile past the text's end.
    pub bias: Option<&'a [f32]>,
}

impl VarlenHead<'_> {
    /// The scratch floats that a call needs.
    pub fn scratch_len(head_size: usize) -> usize {
        let size = head_size.next_multiple_of(PADDING);
        2 * BLOCK_KEYS * size + BLOCK_KEYS * TILE_QUERIES + MAX_QUERIES * (2 * size + 2)
    }
}

/// The queries of a tile and their online softmax. Both matrices are transposed.
struct Tile<'a> {
    queries: &'a mut [Lanes],
    weighted_values: &'a mut [Lanes],
    largest_score: &'a mut Lanes,
    weight_sum: &'a mut Lanes,
}

impl<'a> Tile<'a> {
    /// Divides `2 × size + 2` items into the parts of a tile.
    #[inline(always)]
    fn new(memory: &'a mut [Lanes], size: usize) -> Self {
        let (queries, memory) = memory.split_at_mut(size);
        let (weighted_values, memory) = memory.split_at_mut(size);
        let (largest_score, weight_sum) = memory.split_at_mut(1);
        Self { queries, weighted_values, largest_score: &mut largest_score[0], weight_sum: &mut weight_sum[0] }
    }
}

/// Gives `write` the position and the result of each query.
pub(super) fn attend<S: Simd>(simd: S, head: &VarlenHead, scratch: &mut [f32], write: &mut dyn FnMut(usize, &[f32])) {
    let &VarlenHead { head_size, len, radius, .. } = head;
    let size = head_size.next_multiple_of(PADDING);
    let (keys, scratch) = scratch.split_at_mut(BLOCK_KEYS * size);
    let (values, scratch) = scratch.split_at_mut(BLOCK_KEYS * size);
    let (scores, tiles) = scratch.as_chunks_mut::<TILE_QUERIES>().0.split_at_mut(BLOCK_KEYS);
    let tile_positions = || {
        let starts = head.positions.clone().step_by(TILE_QUERIES);
        starts.map(|first| first..head.positions.end.min(first + TILE_QUERIES))
    };
    let visible = |queries: &Range<usize>| queries.start.saturating_sub(radius)..queries.end.saturating_add(radius);

    for (positions, memory) in tile_positions().zip(tiles.chunks_mut(2 * size + 2)) {
        enabled!(simd, start_tile(simd, head, positions, memory, size));
    }

    let needed = visible(&head.positions);
    for first_key in (needed.start / BLOCK_KEYS * BLOCK_KEYS..needed.end.min(len)).step_by(BLOCK_KEYS) {
        let block = first_key..len.min(first_key + BLOCK_KEYS);
        for (rows, packed) in [(head.keys, &mut *keys), (head.values, &mut *values)] {
            let block = block.clone();
            enabled!(simd, pack(simd, rows, block, head_size, packed));
        }
        for (positions, memory) in tile_positions().zip(tiles.chunks_mut(2 * size + 2)) {
            let seen = visible(&positions);
            let seen = seen.start.max(block.start) / PADDING * PADDING..seen.end.min(block.end);
            if seen.is_empty() {
                continue;
            }
            let skipped = (seen.start - block.start) * size;
            let bias = head.bias.map(|bias| &bias[bias.len() / 2 + positions.start - (seen.end - 1)..]);
            let work = TileWork { keys: &keys[skipped..], values: &values[skipped..], count: seen.len(), bias };
            let mut tile = Tile::new(memory, size);
            for lane in (0..positions.len()).step_by(2 * S::LANES) {
                let (tile, scores) = (&mut tile, &mut *scores);
                if positions.len() - lane > S::LANES {
                    enabled!(simd, work.run::<S, 2>(simd, tile, lane, scores));
                } else {
                    enabled!(simd, work.run::<S, 1>(simd, tile, lane, scores));
                }
            }
        }
    }

    for (positions, memory) in tile_positions().zip(tiles.chunks_mut(2 * size + 2)) {
        let Tile { weighted_values, weight_sum, .. } = Tile::new(memory, size);
        let result = &mut keys[..head_size];
        for (lane, position) in positions.enumerate() {
            let factor = weight_sum[lane].recip();
            for (result, sums) in result.iter_mut().zip(&*weighted_values) {
                *result = sums[lane % TILE_QUERIES] * factor;
            }
            write(position, result);
        }
    }
}

/// Transposes and scales the queries of a tile, and empties its softmax.
#[inline(always)]
fn start_tile<S: Simd>(simd: S, head: &VarlenHead, positions: Range<usize>, memory: &mut [Lanes], size: usize) {
    memory.fill([0.0; TILE_QUERIES]);
    let tile = Tile::new(memory, size);
    tile.largest_score.fill(f32::MIN);
    for (lane, position) in (0..TILE_QUERIES).zip(positions) {
        let query = &head.queries.values[position * head.queries.stride..][..head.head_size];
        for (lanes, value) in tile.queries.iter_mut().zip(query) {
            lanes[lane] = *value;
        }
    }
    for values in tile.queries.as_flattened_mut().chunks_exact_mut(S::LANES) {
        store(simd, values, simd.mul(load(simd, values), simd.splat(head.scale)));
    }
}

/// Copies a block of keys or values together, and pads it with zeros.
#[inline(always)]
fn pack<S: Simd>(simd: S, rows: HeadRows, block: Range<usize>, head_size: usize, packed: &mut [f32]) {
    let size = head_size.next_multiple_of(PADDING);
    let one = simd.splat(std::hint::black_box(1.0));
    let padded_len = block.len().next_multiple_of(PADDING);
    packed[if size == head_size { block.len() * size } else { 0 }..padded_len * size].fill(0.0);
    for (position, packed) in block.zip(packed.chunks_exact_mut(size)) {
        let mut sources = rows.values[position * rows.stride..][..head_size].chunks_exact(S::LANES);
        // Multiplying keeps the compiler from making this short loop a call to `memcpy`.
        for (source, packed) in sources.by_ref().zip(packed.chunks_exact_mut(S::LANES)) {
            store(simd, packed, simd.mul(load(simd, source), one));
        }
        if !sources.remainder().is_empty() {
            packed[head_size - sources.remainder().len()..head_size].copy_from_slice(sources.remainder());
        }
    }
}

/// The keys and values of a block that a tile sees.
#[derive(Clone, Copy)]
struct TileWork<'a> {
    keys: &'a [f32],
    values: &'a [f32],
    count: usize,
    /// It starts at the bias of the tile's first query and the last key.
    bias: Option<&'a [f32]>,
}

impl TileWork<'_> {
    /// Takes `N` vectors of queries, from `lane` on, through one step of the online softmax.
    #[inline(always)]
    fn run<S: Simd, const N: usize>(self, simd: S, tile: &mut Tile, lane: usize, scores: &mut [Lanes]) {
        let size = tile.queries.len();
        let scores = &mut scores[..self.count.next_multiple_of(PADDING)];
        multiply::<S, N>(simd, self.keys, [size, 1], tile.queries, lane, None, scores);
        let scores = &mut scores[..self.count];

        let mut rescaling = [simd.splat(0.0); N];
        for n in 0..N {
            let at = lane + n * S::LANES;
            if let Some(bias) = self.bias {
                for (from_last, scores) in scores.iter_mut().rev().enumerate() {
                    let biased = simd.add(load(simd, &scores[at..]), load(simd, &bias[from_last + at..]));
                    store(simd, &mut scores[at..], biased);
                }
            }
            rescaling[n] = softmax(simd, tile, at, scores);
        }
        multiply::<S, N>(simd, self.values, [1, size], scores, lane, Some(rescaling), tile.weighted_values);
    }
}

/// Turns the scores of one vector of queries into weights. Returns the factor for their sums over earlier blocks.
#[inline(always)]
fn softmax<S: Simd>(simd: S, tile: &mut Tile, at: usize, scores: &mut [Lanes]) -> S::Floats {
    let earlier_largest = load(simd, &tile.largest_score[at..]);
    let mut largest = earlier_largest;
    for scores in &*scores {
        largest = simd.max(load(simd, &scores[at..]), largest);
    }
    store(simd, &mut tile.largest_score[at..], largest);
    let shift = simd.mul(largest, simd.splat(-1.0));
    let [rescaling] = exp(simd, [simd.add(earlier_largest, shift)]);

    let mut sum = simd.mul(load(simd, &tile.weight_sum[at..]), rescaling);
    let (fours, rest) = scores.as_chunks_mut::<4>();
    for four in fours {
        let mut shifted = [shift; 4];
        for i in 0..4 {
            shifted[i] = simd.add(load(simd, &four[i][at..]), shift);
        }
        let weights = exp(simd, shifted);
        for i in 0..4 {
            store(simd, &mut four[i][at..], weights[i]);
            sum = simd.add(sum, weights[i]);
        }
    }
    for scores in rest {
        let [weight] = exp(simd, [simd.add(load(simd, &scores[at..]), shift)]);
        store(simd, &mut scores[at..], weight);
        sum = simd.add(sum, weight);
    }
    store(simd, &mut tile.weight_sum[at..], sum);
    rescaling
}

/// `result = left × right`, plus `kept × result` if that is given, for `N` vectors from `lane` on.
///
/// `strides` are those of the rows and of the columns of `left`. The result has a multiple of [`PADDING`] rows.
#[inline(always)]
fn multiply<S: Simd, const N: usize>(
    simd: S,
    left: &[f32],
    [row_stride, column_stride]: [usize; 2],
    right: &[Lanes],
    lane: usize,
    kept: Option<[S::Floats; N]>,
    result: &mut [Lanes],
) {
    let height = if S::REGISTERS >= 32 { PADDING } else { PADDING / 2 };
    assert!(lane + N * S::LANES <= TILE_QUERIES && !right.is_empty() && !result.is_empty());
    assert!((result.len() - 1) * row_stride + (right.len() - 1) * column_stride < left.len());
    for (tile, result) in result.chunks_exact_mut(height).enumerate() {
        let mut totals = [[simd.splat(0.0); N]; PADDING];
        if let Some(kept) = kept {
            for m in 0..height {
                for n in 0..N {
                    totals[m][n] = simd.mul(load(simd, &result[m][lane + n * S::LANES..]), kept[n]);
                }
            }
        }
        for (k, right) in right.iter().enumerate() {
            let mut factors = [simd.splat(0.0); N];
            for n in 0..N {
                factors[n] = load(simd, &right[lane + n * S::LANES..]);
            }
            for m in 0..height {
                // SAFETY: the second assertion covers every row of the result and every row of `right`.
                let value = unsafe { *left.get_unchecked((tile * height + m) * row_stride + k * column_stride) };
                for n in 0..N {
                    totals[m][n] = simd.mul_add(simd.splat(value), factors[n], totals[m][n]);
                }
            }
        }
        for m in 0..height {
            for n in 0..N {
                store(simd, &mut result[m][lane + n * S::LANES..], totals[m][n]);
            }
        }
    }
}
