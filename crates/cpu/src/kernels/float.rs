//! The product of f32 rows and a float matrix whose outputs lie side by side. Weights, keys and values all use it.
//!
//! Each output is one chain of fused products over ascending depth, whatever the shape of its tile.

use super::{Input, Outputs, enabled};
use crate::{pack::STRIP, simd::Simd};

/// The most rows in a tile.
pub(super) const TILE_ROWS: usize = 6;

/// The columns of a weight that are multiplied at a time, so that they stay in the first cache for every row.
const CHUNK: usize = 256;

pub(super) trait Element {
    const BYTES: usize;

    /// # Safety
    /// `from` must point to `S::LANES` elements.
    unsafe fn load<S: Simd>(simd: S, from: *const u8) -> S::Floats;
}

macro_rules! elements {
    ($($name:ident: $bytes:literal, |$simd:ident, $from:ident| $load:expr;)+) => {$(
        pub(super) struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<S: Simd>($simd: S, $from: *const u8) -> S::Floats {
                // SAFETY: the caller vouches for the pointer.
                unsafe { $load }
            }
        }
    )+};
}

elements! {
    F32: 4, |simd, from| simd.load_f32(from);
    F16: 2, |simd, from| simd.load_f16(from);
    Bf16: 2, |simd, from| simd.reinterpret(simd.shift_left(simd.load_u16(from), 16));
}

/// `result += left × right`. Strides count items.
pub(super) struct Product<'a> {
    pub rows: usize,
    pub depth: usize,
    /// A multiple of the number of lanes.
    pub columns: usize,
    pub left: &'a [f32],
    pub left_stride: usize,
    pub right: &'a [u8],
    pub right_stride: usize,
    pub result: &'a mut [f32],
    pub result_stride: usize,
    /// Memory to prefetch, as much as is read of `right`.
    pub ahead: *const u8,
}

impl Product<'_> {
    pub fn run<S: Simd, E: Element>(mut self, simd: S) {
        let Self { rows, depth, columns, .. } = self;
        assert!(
            (1..=TILE_ROWS).contains(&rows)
                && depth > 0
                && columns.is_multiple_of(S::LANES)
                && (rows - 1) * self.left_stride + depth <= self.left.len()
                && ((depth - 1) * self.right_stride + columns) * E::BYTES <= self.right.len()
                && (rows - 1) * self.result_stride + columns <= self.result.len()
        );
        let across = match rows {
            1 => Self::across::<S, E, 1>,
            2 => Self::across::<S, E, 2>,
            3 => Self::across::<S, E, 3>,
            4 => Self::across::<S, E, 4>,
            5 => Self::across::<S, E, 5>,
            _ => Self::across::<S, E, 6>,
        };
        // SAFETY: the assertion covers every item that a tile of `rows` rows touches.
        unsafe { across(&mut self, simd) }
    }

    /// Covers the columns with the widest tiles that fit in the registers.
    ///
    /// # Safety
    /// The three slices must hold a product of `M` rows.
    unsafe fn across<S: Simd, E: Element, const M: usize>(&mut self, simd: S) {
        let mut column = 0;
        while column < self.columns {
            // SAFETY: each tile is at most as wide as the columns that are left.
            column += unsafe {
                match (self.columns - column) / S::LANES {
                    4.. if const { 4 * M + 5 <= S::REGISTERS } => self.tile::<S, E, M, 4>(simd, column),
                    2.. => self.tile::<S, E, M, 2>(simd, column),
                    _ => self.tile::<S, E, M, 1>(simd, column),
                }
            };
        }
    }

    /// Returns the number of columns that it covered.
    ///
    /// # Safety
    /// The three slices must hold a product of `M` rows and `N` vectors from `column` on.
    unsafe fn tile<S: Simd, E: Element, const M: usize, const N: usize>(&mut self, simd: S, column: usize) -> usize {
        let Self { depth, left_stride, right_stride, result_stride, .. } = *self;
        let (left, right, result) = (self.left.as_ptr(), self.right.as_ptr(), self.result.as_mut_ptr());
        let ahead = self.ahead.wrapping_add(column * depth * E::BYTES);
        // SAFETY: every index is inside the product that the caller vouches for.
        enabled!(simd, unsafe {
            let width = N * S::LANES * E::BYTES;
            let mut totals = [[simd.splat(0.0); N]; M];
            for m in 0..M {
                for n in 0..N {
                    totals[m][n] = simd.load_f32(result.add(m * result_stride + column + n * S::LANES).cast());
                }
            }
            for k in 0..depth {
                for line in 0..width.div_ceil(64) {
                    simd.prefetch(ahead.wrapping_add(k * width + 64 * line));
                }
                let mut factors = [simd.splat(0.0); N];
                for n in 0..N {
                    factors[n] = E::load(simd, right.add((k * right_stride + column + n * S::LANES) * E::BYTES));
                }
                for m in 0..M {
                    let value = simd.splat(*left.add(m * left_stride + k));
                    for n in 0..N {
                        totals[m][n] = simd.mul_add(value, factors[n], totals[m][n]);
                    }
                }
            }
            for m in 0..M {
                for n in 0..N {
                    simd.store(result.add(m * result_stride + column + n * S::LANES).cast(), totals[m][n]);
                }
            }
        });
        N * S::LANES
    }
}

pub(super) fn product<S: Simd, E: Element>(
    simd: S,
    strip: &[u8],
    input: &Input,
    first: usize,
    outputs: &mut [Outputs],
    _: &mut [f32],
) {
    let width = input.layout.columns;
    let chunk = if outputs.len() <= 2 { CHUNK / 4 } else { CHUNK };
    outputs.fill([0.0; STRIP]);
    for (index, weights) in strip.chunks(chunk * STRIP * E::BYTES).enumerate() {
        for (tile, outputs) in outputs.chunks_mut(TILE_ROWS).enumerate() {
            let product = Product {
                rows: outputs.len(),
                depth: weights.len() / (STRIP * E::BYTES),
                columns: STRIP,
                left: &input.floats[(first + tile * TILE_ROWS) * width + index * chunk..],
                left_stride: width,
                right: weights,
                right_stride: STRIP,
                result: outputs.as_flattened_mut(),
                result_stride: STRIP,
                ahead: if tile == 0 { weights.as_ptr_range().end } else { weights.as_ptr() },
            };
            product.run::<S, E>(simd);
        }
    }
}
