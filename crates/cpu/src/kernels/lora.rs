//! The two small products of LoRA, which vLLM calls shrink (`A · x`) and expand (`B · that`).
//!
//! Each output is one chain of multiply-adds over ascending depth, whatever the shape of its tile.

use half::f16;

use super::enabled;
use crate::simd::{Simd, prefetch};

/// Adapters are cut into slices of this rank. The last is padded with zeros.
pub(crate) const LORA_RANK: usize = 16;

/// How far ahead of its reads a short tile prefetches, in bytes.
pub(crate) const LORA_PREFETCH_DISTANCE: usize = 4096;

/// Adds `left × right` to `sums`. `right` has a row of `WIDTH` values for each step of the depth, and the rows of `left`
/// start `stride` apart.
pub(super) fn accumulate<S: Simd, const WIDTH: usize>(
    simd: S,
    left: &[f32],
    stride: usize,
    right: &[[f16; WIDTH]],
    sums: &mut [[f32; WIDTH]],
) {
    enabled!(simd, {
        let mut row = 0;
        while row < sums.len() {
            let left = &left[row * stride..];
            let sums = &mut sums[row..];
            row += match sums.len() {
                8.. if const { S::REGISTERS == 32 } => across::<S, WIDTH, 8>(simd, left, stride, right, sums),
                4.. => across::<S, WIDTH, 4>(simd, left, stride, right, sums),
                2.. => across::<S, WIDTH, 2>(simd, left, stride, right, sums),
                _ => across::<S, WIDTH, 1>(simd, left, stride, right, sums),
            };
        }
    });
}

/// Computes the first `M` rows, and returns that number.
#[inline(always)]
fn across<S: Simd, const WIDTH: usize, const M: usize>(
    simd: S,
    left: &[f32],
    stride: usize,
    right: &[[f16; WIDTH]],
    sums: &mut [[f32; WIDTH]],
) -> usize {
    assert!(M <= sums.len() && (M - 1) * stride + right.len() <= left.len());
    // SAFETY: the assertion covers the rows, and the width is a whole number of tiles.
    unsafe {
        if const { WIDTH == S::LANES } {
            tile::<S, WIDTH, M, 1>(simd, left, stride, right, sums, 0);
        } else {
            for column in (0..WIDTH).step_by(2 * S::LANES) {
                tile::<S, WIDTH, M, 2>(simd, left, stride, right, sums, column);
            }
        }
    }
    M
}

/// # Safety
/// `left` and `sums` must have `M` rows, and `N` vectors from `column` on must be within the width.
#[inline(always)]
unsafe fn tile<S: Simd, const WIDTH: usize, const M: usize, const N: usize>(
    simd: S,
    left: &[f32],
    stride: usize,
    right: &[[f16; WIDTH]],
    sums: &mut [[f32; WIDTH]],
    column: usize,
) {
    let sums = sums.as_mut_ptr().cast::<f32>();
    let mut totals = [[simd.splat(0.0); N]; M];
    // SAFETY: every index is inside the tile that the caller vouches for.
    unsafe {
        for m in 0..M {
            for n in 0..N {
                totals[m][n] = simd.load_f32(sums.add(m * WIDTH + column + n * S::LANES).cast());
            }
        }
        for (k, weights) in right.iter().enumerate() {
            // A taller tile computes for long enough that the hardware prefetcher keeps up.
            if const { M <= 2 && WIDTH == LORA_RANK } {
                prefetch(weights.as_ptr().wrapping_byte_add(LORA_PREFETCH_DISTANCE));
            }
            let mut factors = [simd.splat(0.0); N];
            for n in 0..N {
                factors[n] = simd.load_f16(weights.as_ptr().add(column + n * S::LANES).cast());
            }
            for m in 0..M {
                let value = simd.splat(*left.get_unchecked(m * stride + k));
                for n in 0..N {
                    totals[m][n] = simd.mul_add(value, factors[n], totals[m][n]);
                }
            }
        }
        for m in 0..M {
            for n in 0..N {
                simd.store(sums.add(m * WIDTH + column + n * S::LANES).cast(), totals[m][n]);
            }
        }
    }
}
