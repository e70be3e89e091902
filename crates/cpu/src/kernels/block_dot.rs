//! The inner loop of the quantized GEMM: adds the dot products of one block of 32 columns to a tile of accumulators.
//!
//! Integer sums inside a block are exact, and each output then has one f32 chain over ascending blocks. So the shape of
//! a tile, and whether its weights were unpacked first, cannot change a bit of the result.

use super::{
    PLANES, Q8Block,
    formats::{Format, Unit},
    unroll,
};
use crate::simd::{ByteProduct, Simd, prefetch};

pub(super) const MAX_TILE_ROWS: usize = 6;

/// Prefetches all four planes at an even pace. Prefetching in bursts costs a third of the bandwidth.
#[derive(Clone, Copy)]
pub(super) struct BlockPrefetch {
    pub next: *const u8,
    pub stride: usize,
    /// How far it moves on with each block.
    pub step: usize,
}

impl BlockPrefetch {
    /// Prefetches one quad's share of `lines` cache lines of each plane.
    #[inline(always)]
    pub fn fetch(&self, lines: usize, quad: usize) {
        for line in quad * PLANES * lines / 8..(quad + 1) * PLANES * lines / 8 {
            prefetch(self.next.wrapping_add(line % PLANES * self.stride + line / PLANES * 64));
        }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.next = self.next.wrapping_add(self.step);
    }
}

/// Whether 128 is added to signed codes, because the 8-bit dot product takes only unsigned weights.
const fn is_made_unsigned<S: Simd, F: Format>() -> bool {
    F::SIGNED && !matches!(S::BYTE_PRODUCT, ByteProduct::Signed)
}

/// Codes as the 8-bit dot product takes them.
#[inline(always)]
pub(super) fn operand<S: Simd, F: Format>(simd: S, codes: S::Ints) -> S::Ints {
    if is_made_unsigned::<S, F>() { simd.xor(codes, simd.splat_int(0x8080_8080u32 as i32)) } else { codes }
}

/// Makes the compiler compute a sum here. Decoding a K-quant branches on the index of the block, and the compiler would
/// move the sum below that branch.
#[inline(always)]
fn pin<S: Simd, F: Format>(simd: S, sum: S::Ints) -> S::Ints {
    if F::HAS_TALL_TILES && F::BLOCKS == 8 { simd.pin_before_branch(sum) } else { simd.pin(sum) }
}

/// The quads that a partial sum can take before it must be widened.
const fn quads_per_partial<S: Simd, F: Format>() -> usize {
    match S::BYTE_PRODUCT {
        ByteProduct::UnsignedPairs => F::QUADS_IN_16_BITS,
        _ => 8 / F::GROUPS,
    }
}

/// The power of two that is a format's offset. It has no meaning if that is 0.
pub(super) const fn offset_shift<F: Format>() -> usize {
    F::OFFSET.trailing_zeros() as usize % 8
}

/// Adds one block to `M` rows by `N` vectors of totals, while it prefetches `lines` cache lines of each plane.
#[inline(always)]
pub(super) fn add_block<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    units: [Unit<S>; N],
    block: usize,
    inputs: &[Q8Block; M],
    totals: &mut [[S::Floats; N]; M],
    ahead: BlockPrefetch,
    lines: usize,
) {
    if const { S::MATRIX_PRODUCT && F::UNPACKED } {
        return add_zipped_block::<S, F, M, N>(simd, units, inputs, totals, ahead);
    }
    let per_group = 8 / F::GROUPS;
    let per_partial = const { quads_per_partial::<S, F>() };
    let zero = simd.splat_int(0);
    let mut partials = [[zero; N]; M];
    let mut sums = [[zero; N]; M];
    let mut earlier_codes = [zero; N];
    unroll!(S, quad in 0..8, {
        ahead.fetch(lines, quad);
        let group = quad / per_group;
        let which_sum = if F::GROUPS == 2 { group } else { 2 };
        if quad == per_group {
            sums = [[zero; N]; M];
        }
        if quad == 0 && is_made_unsigned::<S, F>() {
            for m in 0..M {
                let start = if per_partial == 8 { &mut partials[m] } else { &mut sums[m] };
                *start = [simd.splat_int(inputs[m].sign_correction); N];
            }
        }
        if quad.is_multiple_of(per_group) && F::OFFSET > 0 {
            // Starting from -offset × the sum of the inputs takes the offset out of every code.
            for m in 0..M {
                let negated_sum = simd.splat_int(inputs[m].negated_sums[which_sum]);
                if per_partial == per_group {
                    partials[m] = [simd.shift_partial(negated_sum, offset_shift::<F>()); N];
                } else {
                    sums[m] = [simd.widen_shifted(negated_sum, offset_shift::<F>()); N];
                }
            }
        }

        let mut codes = [zero; N];
        for n in 0..N {
            codes[n] = F::codes(units[n], block, quad);
            if !F::UNPACKED {
                codes[n] = operand::<S, F>(simd, codes[n]);
            }
        }
        if per_partial != 2 {
            for m in 0..M {
                let input = simd.splat_int(inputs[m].quads[quad]);
                for n in 0..N {
                    partials[m][n] = simd.dot(partials[m][n], codes[n], input);
                    if (quad + 1).is_multiple_of(per_partial) {
                        sums[m][n] = pin::<S, F>(simd, simd.add_int(sums[m][n], simd.widen(partials[m][n])));
                        partials[m][n] = zero;
                    } else {
                        partials[m][n] = pin::<S, F>(simd, partials[m][n]);
                    }
                }
            }
        } else if quad % 2 == 1 {
            // Taking both quads at once spares the registers of the partial sums.
            for m in 0..M {
                let earlier_input = simd.splat_int(inputs[m].quads[quad & 6]);
                let input = simd.splat_int(inputs[m].quads[quad]);
                for n in 0..N {
                    let partial = simd.dot(simd.dot(zero, earlier_codes[n], earlier_input), codes[n], input);
                    sums[m][n] = simd.pin(simd.add_int(sums[m][n], simd.widen(partial)));
                }
            }
        }
        if quad.is_multiple_of(2) {
            earlier_codes = codes;
        }

        if (quad + 1).is_multiple_of(per_group) {
            add_group::<S, F, M, N>(simd, units, block, group, inputs, &sums, totals);
        }
    });
    // The compiler would otherwise warn of the assignment in the last unrolled quad.
    let _ = earlier_codes;
}

/// As [`add_block`], with Arm's i8mm: two rows and two quads at a time, on codes that were zipped as they were
/// unpacked.
#[inline(always)]
fn add_zipped_block<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    units: [Unit<S>; N],
    inputs: &[Q8Block; M],
    totals: &mut [[S::Floats; N]; M],
    ahead: BlockPrefetch,
) {
    let zero = simd.splat_int(0);
    let per_group = 8 / F::GROUPS;
    for group in 0..F::GROUPS {
        // With an odd number of rows, the last is paired with itself.
        let mut squares = [[[zero; 2]; N]; MAX_TILE_ROWS / 2];
        for quad in (group * per_group..(group + 1) * per_group).step_by(2) {
            ahead.fetch(1, quad + 1);
            for pair in 0..M.div_ceil(2) {
                let upper = &inputs[2 * pair].quads;
                let lower = &inputs[(2 * pair + 1).min(M - 1)].quads;
                let rows = [[upper[quad], upper[quad + 1]], [lower[quad], lower[quad + 1]]];
                for n in 0..N {
                    for half in 0..2 {
                        let codes = F::codes(units[n], 0, quad + half);
                        squares[pair][n][half] = simd.dot_square(squares[pair][n][half], codes, rows);
                    }
                }
            }
        }
        let mut sums = [[zero; N]; M];
        for m in 0..M {
            let negated_sum = inputs[m].negated_sums[if F::GROUPS == 2 { group } else { 2 }];
            for n in 0..N {
                sums[m][n] = simd.rows_of_squares(squares[m / 2][n])[m % 2];
                if F::OFFSET > 0 {
                    sums[m][n] = simd.add_int(sums[m][n], simd.splat_int(negated_sum << offset_shift::<F>()));
                }
            }
        }
        add_group::<S, F, M, N>(simd, units, 0, group, inputs, &sums, totals);
    }
}

/// Scales the integer sums of one group, and adds them to the totals.
#[inline(always)]
pub(super) fn add_group<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    units: [Unit<S>; N],
    block: usize,
    group: usize,
    inputs: &[Q8Block; M],
    sums: &[[S::Ints; N]; M],
    totals: &mut [[S::Floats; N]; M],
) {
    let mut scales = [simd.splat(0.0); N];
    let mut mins = [simd.splat(0.0); N];
    for n in 0..N {
        scales[n] = F::scale(units[n], block, group);
        mins[n] = F::min(units[n], block, group);
    }
    for m in 0..M {
        let scale = simd.splat(inputs[m].scale);
        let negated_total = simd.splat(inputs[m].negated_totals[if F::GROUPS == 2 { group } else { 2 }]);
        for n in 0..N {
            totals[m][n] = simd.mul_add(simd.convert(sums[m][n]), simd.mul(scales[n], scale), totals[m][n]);
            if F::HAS_MIN {
                totals[m][n] = simd.mul_add(mins[n], negated_total, totals[m][n]);
            }
        }
    }
}
