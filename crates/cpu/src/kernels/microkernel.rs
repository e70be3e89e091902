//! The register-tiled GEMM microkernel that float weights and both attention products use.
//!
//! The right-hand matrix has its outputs side by side, one to a lane. Each output is one chain of multiply-adds over
//! ascending depth, whatever the shape of its tile.

use super::{PANEL_ROWS, PLANES, Panel, enabled, unroll};
use crate::simd::{Simd, prefetch};

/// The rows in a tile that suits any instruction set.
pub(super) const TILE_ROWS: usize = 6;

/// The rows in the tallest tile, which makes the most of a matrix that is only two vectors wide.
pub(super) const fn tallest_tile<S: Simd>() -> usize {
    if S::LANES == 16 { 2 * TILE_ROWS } else { TILE_ROWS }
}

/// The element type of the right-hand matrix. Left-hand rows and results are 32-bit words, typed as floats even when
/// they hold integers.
pub(super) trait Element {
    const BYTES: usize = 4;
    /// How many words of a row it is multiplied by, in turn.
    const STEPS: usize = 1;
    /// Whether it is an element of the KV cache, and not of weights. This decides which shapes of tile are compiled.
    const IS_KV: bool = false;

    /// # Safety
    /// `from` must point to `S::LANES` elements.
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const u8, _step: usize) -> S::Floats {
        // SAFETY: the caller vouches for the pointer.
        unsafe { simd.load_f32(from) }
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, left: S::Floats, right: S::Floats, total: S::Floats) -> S::Floats {
        simd.mul_add(left, right, total)
    }
}

pub(super) struct F32;

impl Element for F32 {}

pub(super) struct F16;

impl Element for F16 {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const u8, _: usize) -> S::Floats {
        // SAFETY: the caller vouches for the pointer.
        unsafe { simd.load_f16(from) }
    }
}

/// Two BF16 numbers to a word, for rows of f32.
pub(super) struct Bf16;

impl Element for Bf16 {
    const STEPS: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const u8, step: usize) -> S::Floats {
        // SAFETY: the caller vouches for the pointer.
        let pair = simd.bits(unsafe { simd.load_f32(from) });
        simd.reinterpret(if step == 0 { simd.shift_left(pair, 16) } else { simd.and(pair, simd.splat_int(-1 << 16)) })
    }
}

/// Two BF16 numbers to a word, in the rows too.
pub(super) struct Bf16Pairs;

impl Element for Bf16Pairs {
    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, left: S::Floats, right: S::Floats, total: S::Floats) -> S::Floats {
        simd.dot_bf16(total, right, left)
    }
}

/// Two 16-bit integers to a word, in the rows too. The results are integers.
pub(super) struct ShortPairs;

impl Element for ShortPairs {
    const IS_KV: bool = true;

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, left: S::Floats, right: S::Floats, total: S::Floats) -> S::Floats {
        simd.reinterpret(simd.dot_shorts(simd.bits(total), simd.bits(right), simd.bits(left)))
    }
}

/// The same as [`ShortPairs`], for weights.
pub(super) struct WeightShortPairs;

impl Element for WeightShortPairs {
    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, left: S::Floats, right: S::Floats, total: S::Floats) -> S::Floats {
        ShortPairs::mul_add(simd, left, right, total)
    }
}

/// Two 8-bit integers, for rows of [`ShortPairs`].
pub(super) struct BytePairs;

impl Element for BytePairs {
    const BYTES: usize = 2;
    const IS_KV: bool = true;

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const u8, _: usize) -> S::Floats {
        // SAFETY: the caller vouches for the pointer.
        simd.reinterpret(unsafe { simd.load_byte_pairs(from) })
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, left: S::Floats, right: S::Floats, total: S::Floats) -> S::Floats {
        ShortPairs::mul_add(simd, left, right, total)
    }
}

/// A stride for rows that are interleaved word by word, in tiles of [`TILE_ROWS`] and a last one that may be shorter.
pub(super) const INTERLEAVED: usize = 1;

/// Puts one row's words in their places in an [`INTERLEAVED`] tile of `height` rows.
#[inline(always)]
pub(super) fn interleave_row(tile: &mut [f32], row: usize, height: usize, words: &[f32]) {
    tile[row..].iter_mut().step_by(height).zip(words).for_each(|(place, word)| *place = *word);
}

/// Four runs of memory to prefetch, evenly, in the course of several tiles.
#[derive(Clone, Copy)]
pub(super) struct TilePrefetch {
    runs: [*const u8; PLANES],
    /// How far each run moves on for 64 bytes of each plane that are read.
    pace: usize,
}

impl TilePrefetch {
    /// Spreads the prefetching of as much memory as one tile reads over `tiles` equal tiles. Prefetching it all in the
    /// first would stall that one, and leave memory idle during the others.
    pub fn new(runs: [*const u8; PLANES], tiles: usize) -> Self {
        Self { runs, pace: 64usize.div_ceil(tiles) }
    }
}

/// One row of tiles: `result = left × right`, or `result += left × right` if it accumulates.
pub(super) struct TileGemm<'a> {
    /// From 1 to [`TILE_ROWS`], or for weights [`tallest_tile`].
    pub rows: usize,
    /// A quarter of the depth.
    pub rounds: usize,
    /// [`PANEL_ROWS`] for weights, and a multiple of 16 for the KV cache.
    pub columns: usize,
    pub left: &'a [f32],
    /// Depth `k` is in plane `k % 4`, at `k / 4` times the stride.
    pub right: Panel<'a>,
    pub right_stride: usize,
    pub result: &'a mut [f32],
    pub result_stride: usize,
    pub accumulates: bool,
    pub ahead: &'a mut TilePrefetch,
}

impl TileGemm<'_> {
    /// The rows of `left` start `STRIDE` words apart.
    pub fn run<S: Simd, E: Element, const STRIDE: usize>(mut self, simd: S) {
        let Self { rows, rounds, columns, .. } = self;
        let depth = PLANES * rounds * E::STEPS;
        assert!(
            ((1..=TILE_ROWS).contains(&rows) || (!E::IS_KV && rows == tallest_tile::<S>()))
                && rounds > 0
                && columns.is_multiple_of(S::LANES)
                && if STRIDE == INTERLEAVED { rows * depth } else { (rows - 1) * STRIDE + depth } <= self.left.len()
                && (rounds - 1) * self.right_stride + columns * E::BYTES <= self.right.len()
                && (rows - 1) * self.result_stride + columns <= self.result.len()
        );
        let across = match rows {
            1 => Self::across::<S, E, STRIDE, 1>,
            2 => Self::across::<S, E, STRIDE, 2>,
            3 => Self::across::<S, E, STRIDE, 3>,
            4 => Self::across::<S, E, STRIDE, 4>,
            5 => Self::across::<S, E, STRIDE, 5>,
            12 if const { !E::IS_KV && tallest_tile::<S>() == 12 } => Self::across::<S, E, STRIDE, 12>,
            _ => Self::across::<S, E, STRIDE, 6>,
        };
        // SAFETY: the assertion covers every item that a tile of `rows` rows touches.
        unsafe { across(&mut self, simd) }
    }

    /// Covers the columns with the widest tiles that fit in the registers. Widths that no caller needs are not
    /// compiled.
    ///
    /// # Safety
    /// The three slices must hold a product of `M` rows.
    unsafe fn across<S: Simd, E: Element, const STRIDE: usize, const M: usize>(&mut self, simd: S) {
        enabled!(simd, {
            let mut column = 0;
            while column < self.columns {
                // SAFETY: each tile is at most as wide as the columns that are left.
                column += unsafe {
                    match (self.columns - column) / S::LANES {
                        4.. if const { 4 * M + 5 <= S::REGISTERS && (E::IS_KV || 4 * S::LANES <= PANEL_ROWS) } => {
                            self.tile::<S, E, STRIDE, M, 4>(simd, column)
                        }
                        2.. => self.tile::<S, E, STRIDE, M, 2>(simd, column),
                        _ if const { E::IS_KV && S::LANES == 16 } => self.tile::<S, E, STRIDE, M, 1>(simd, column),
                        _ => unreachable!("the columns are an even number of vectors"),
                    }
                };
            }
        });
    }

    /// Returns the number of columns that it covered.
    ///
    /// # Safety
    /// The three slices must hold a product of `M` rows and `N` vectors from `column` on.
    #[inline(always)]
    unsafe fn tile<S: Simd, E: Element, const STRIDE: usize, const M: usize, const N: usize>(
        &mut self,
        simd: S,
        column: usize,
    ) -> usize {
        let Self { rounds, right_stride, result_stride, .. } = *self;
        let left = self.left.as_ptr();
        let result = self.result.as_mut_ptr();
        let right = self.right.start().wrapping_add(column * E::BYTES);
        let plane_stride = self.right.stride();
        let width = N * S::LANES * E::BYTES;
        let runs = self.ahead.runs;
        let step = (width * self.ahead.pace).div_ceil(64);
        let mut totals = [[simd.splat(0.0); N]; M];
        // SAFETY: every index is inside the product that the caller vouches for.
        unsafe {
            if self.accumulates {
                for m in 0..M {
                    for n in 0..N {
                        totals[m][n] = simd.load_f32(result.add(m * result_stride + column + n * S::LANES).cast());
                    }
                }
            }
            for round in 0..rounds {
                unroll!(S, plane in 0..4, {
                    for line in 0..width.div_ceil(64) {
                        prefetch(runs[plane].wrapping_add(round * step + 64 * line));
                    }
                    let right = right.add(plane * plane_stride + round * right_stride);
                    for step in 0..E::STEPS {
                        let right = if step > 0 { simd.reload(right) } else { right };
                        let k = (PLANES * round + plane) * E::STEPS + step;
                        let mut factors = [simd.splat(0.0); N];
                        for n in 0..N {
                            factors[n] = E::load(simd, right.add(n * S::LANES * E::BYTES), step);
                        }
                        for m in 0..M {
                            let tile = m / TILE_ROWS * TILE_ROWS * PLANES * rounds * E::STEPS;
                            let at = match STRIDE {
                                INTERLEAVED => tile + k * M.min(TILE_ROWS) + m % TILE_ROWS,
                                _ => m * STRIDE + k,
                            };
                            let value = simd.splat(*left.add(at));
                            for n in 0..N {
                                totals[m][n] = E::mul_add(simd, value, factors[n], totals[m][n]);
                                // Otherwise the compiler overlaps two steps, which takes more than 16 registers.
                                if const { E::STEPS > 1 && S::REGISTERS == 16 } {
                                    totals[m][n] = simd.reinterpret(simd.pin(simd.bits(totals[m][n])));
                                }
                            }
                        }
                    }
                });
            }
            for m in 0..M {
                for n in 0..N {
                    simd.store(result.add(m * result_stride + column + n * S::LANES).cast(), totals[m][n]);
                }
            }
        }
        for run in &mut self.ahead.runs {
            *run = run.wrapping_add(rounds * step);
        }
        N * S::LANES
    }
}
