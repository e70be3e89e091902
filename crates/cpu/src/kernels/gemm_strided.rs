//! GEMM on matrices that are not packed: the states and palettized weights of Core ML programs.
//!
//! An output's chain of operations depends on its depth alone, never on its tile or on the instruction set.

use std::ops::Range;

use super::{
    Floats, Palettized, Strided, enabled,
    microkernel::{Element, F16, F32},
    pointwise::{Sums, WAYS, exp, load, reduce, store},
};
use crate::simd::Simd;

/// The rows of the right matrix in a tile.
pub(crate) const TILE_WIDTH: usize = 4;

/// The indices of a palettized row that are expanded at a time. They take a whole number of bytes.
pub(crate) const PALETTE_RUN: usize = 16;

/// `left × rightᵀ`: sets `output[m × stride + n]` to the dot product of row `m` of `left` and row `n` of `right`.
pub(super) fn gemm_nt<S: Simd>(simd: S, left: &[f32], right: Strided, output: &mut [f32], stride: usize) {
    match right.values {
        Floats::F32(_) => enabled!(simd, gemm_nt_of::<S, F32>(simd, left, right, output, stride)),
        Floats::F16(_) => enabled!(simd, gemm_nt_of::<S, F16>(simd, left, right, output, stride)),
    }
}

#[inline(always)]
fn gemm_nt_of<S: Simd, E: Element>(simd: S, left: &[f32], right: Strided, output: &mut [f32], stride: usize) {
    let rows = left.len() / right.len;
    let mut row = 0;
    while row < rows {
        let left = &left[row * right.len..];
        let output = &mut output[row * stride..];
        row += match rows - row {
            4.. if const { S::REGISTERS >= 32 } => gemm_nt_tiles::<S, E, 4>(simd, left, right, output, stride),
            2.. => gemm_nt_tiles::<S, E, 2>(simd, left, right, output, stride),
            _ => gemm_nt_tiles::<S, E, 1>(simd, left, right, output, stride),
        };
    }
}

/// Returns the number of rows that it covered.
#[inline(always)]
fn gemm_nt_tiles<S: Simd, E: Element, const M: usize>(
    simd: S,
    left: &[f32],
    right: Strided,
    output: &mut [f32],
    stride: usize,
) -> usize {
    let len = right.len;
    let bytes = right.values.bytes();
    assert!(M * len <= left.len() && right.end() * E::BYTES <= bytes.len());
    let whole = len / WAYS * WAYS;
    // Each output has `WAYS` running sums. A tile of several rows has registers for only one vector of them at a time.
    let vectors_per_pass = if M == 1 { Sums::<S>::VECTORS } else { 1 };
    for first in (0..right.rows).step_by(TILE_WIDTH) {
        // A short last tile repeats its last row.
        let starts: [usize; TILE_WIDTH] = std::array::from_fn(|n| (first + n).min(right.rows - 1) * right.stride);
        let mut lanes = [[[0.0; WAYS]; TILE_WIDTH]; M];
        for pass in 0..Sums::<S>::VECTORS / vectors_per_pass {
            let lane_of = |vector: usize| (pass * vectors_per_pass + vector) * S::LANES;
            let mut totals = [[Sums::new(simd); TILE_WIDTH]; M];
            for run in (0..whole).step_by(WAYS) {
                for vector in 0..vectors_per_pass {
                    let k = run + lane_of(vector);
                    let mut factors = [simd.splat(0.0); TILE_WIDTH];
                    // SAFETY: the assertion covers every row, and each vector ends within its row.
                    unsafe {
                        for n in 0..TILE_WIDTH {
                            factors[n] = E::load(simd, bytes.as_ptr().add((starts[n] + k) * E::BYTES), 0);
                        }
                        for m in 0..M {
                            let values = simd.load_f32(left.as_ptr().add(m * len + k).cast());
                            for n in 0..TILE_WIDTH {
                                let total = totals[m][n].of(vector);
                                *total = simd.mul_add(values, factors[n], *total);
                            }
                        }
                    }
                }
            }
            for m in 0..M {
                for n in 0..TILE_WIDTH {
                    for vector in 0..vectors_per_pass {
                        store(simd, &mut lanes[m][n][lane_of(vector)..], *totals[m][n].of(vector));
                    }
                }
            }
        }
        for m in 0..M {
            for n in 0..TILE_WIDTH.min(right.rows - first) {
                let mut total = reduce(lanes[m][n], |a, b| a + b);
                for k in whole..len {
                    total += left[m * len + k] * right.values.get(starts[n] + k);
                }
                output[m * stride + first + n] = total;
            }
        }
    }
    M
}

/// `left × right`: sets each row of `output` to the sum of the rows of `right`, weighted by that row of `left`.
pub(super) fn gemm_nn<S: Simd>(simd: S, left: &[f32], right: Strided, output: &mut [f32]) {
    match right.values {
        Floats::F32(_) => enabled!(simd, gemm_nn_of::<S, F32>(simd, left, right, output)),
        Floats::F16(_) => enabled!(simd, gemm_nn_of::<S, F16>(simd, left, right, output)),
    }
}

#[inline(always)]
fn gemm_nn_of<S: Simd, E: Element>(simd: S, left: &[f32], right: Strided, output: &mut [f32]) {
    for (weights, output) in left.chunks_exact(right.rows).zip(output.chunks_exact_mut(right.len)) {
        // A causal mask leaves zeros from some position on. They are skipped, since the rows there may be stale.
        let weights = &weights[..weights.iter().rposition(|&weight| weight != 0.0).map_or(0, |last| last + 1)];
        let mut column = 0;
        while column < right.len {
            column += match (right.len - column) / S::LANES {
                4.. => gemm_nn_vectors::<S, E, 4>(simd, weights, right, column, output),
                1.. => gemm_nn_vectors::<S, E, 1>(simd, weights, right, column, output),
                0 => gemm_nn_column(simd, weights, right, column, output),
            };
        }
    }
}

/// Returns the number of columns that it covered.
#[inline(always)]
fn gemm_nn_vectors<S: Simd, E: Element, const N: usize>(
    simd: S,
    weights: &[f32],
    right: Strided,
    column: usize,
    output: &mut [f32],
) -> usize {
    let bytes = right.values.bytes();
    assert!(weights.len() <= right.rows && column + N * S::LANES <= right.len && right.end() * E::BYTES <= bytes.len());
    let mut totals = [simd.splat(0.0); N];
    for (k, &weight) in weights.iter().enumerate() {
        for n in 0..N {
            let at = k * right.stride + column + n * S::LANES;
            // SAFETY: the assertion covers these columns of every row.
            totals[n] = simd.mul_add(
                simd.splat(weight),
                unsafe { E::load(simd, bytes.as_ptr().add(at * E::BYTES), 0) },
                totals[n],
            );
        }
    }
    for n in 0..N {
        store(simd, &mut output[column + n * S::LANES..], totals[n]);
    }
    N * S::LANES
}

/// As [`gemm_nn_vectors`], for one column. It rounds as they do, since the instruction set decides which columns are
/// left over.
#[inline(always)]
fn gemm_nn_column<S: Simd>(simd: S, weights: &[f32], right: Strided, column: usize, output: &mut [f32]) -> usize {
    let mut total = simd.splat(0.0);
    for (k, &weight) in weights.iter().enumerate() {
        total = simd.mul_add(simd.splat(weight), simd.splat(right.values.get(k * right.stride + column)), total);
    }
    let mut lanes = [0.0; WAYS];
    store(simd, &mut lanes, total);
    output[column] = lanes[0];
    1
}

/// Looks up some rows in their palettes. Each row is padded with arbitrary values to a multiple of [`PALETTE_RUN`].
pub(super) fn expand<S: Simd>(simd: S, matrix: &Palettized, rows: Range<usize>, output: &mut [f32]) {
    match matrix.bits {
        ..=4 => enabled!(simd, expand_with::<S, 16>(simd, matrix, rows, output)),
        5..=6 => enabled!(simd, expand_with::<S, 64>(simd, matrix, rows, output)),
        _ => enabled!(simd, expand_with::<S, 256>(simd, matrix, rows, output)),
    }
}

#[inline(always)]
fn expand_with<S: Simd, const N: usize>(simd: S, matrix: &Palettized, rows: Range<usize>, output: &mut [f32]) {
    let &Palettized { bits, columns, group, .. } = matrix;
    let mut palette = [0.0; N];
    let mut loaded_group = None;
    let mask = simd.splat_int((1 << bits) - 1);
    // For each vector of a run: the two bytes that hold each lane's index, and where in them it starts.
    let mut sources = [mask; 4];
    let mut shifts = [mask; 4];
    // The bit offset of a row's first index for which those were computed.
    let mut known_phase = None;
    for (row, output) in rows.zip(output.chunks_exact_mut(columns.next_multiple_of(PALETTE_RUN))) {
        if loaded_group.replace(row / group) != Some(row / group) {
            widen(simd, matrix.palettes.from((row / group) << bits), &mut palette[..1 << bits]);
        }
        let bytes = &matrix.indices[row * columns * bits / 8..];
        let phase = row * columns * bits % 8;
        if known_phase.replace(phase) != Some(phase) {
            let [mut pairs, mut offsets] = [[0.0; PALETTE_RUN]; 2];
            for lane in 0..PALETTE_RUN {
                let bit = (phase + lane * bits) as u32;
                pairs[lane] = f32::from_bits(bit / 8 + (((bit / 8 + 1) % 16) << 8));
                offsets[lane] = f32::from_bits(bit % 8);
            }
            for vector in 0..PALETTE_RUN / S::LANES {
                sources[vector] = simd.bits(load(simd, &pairs[vector * S::LANES..]));
                shifts[vector] = simd.bits(load(simd, &offsets[vector * S::LANES..]));
            }
        }
        for (run, output) in output.as_chunks_mut::<PALETTE_RUN>().0.iter_mut().enumerate() {
            let rest = &bytes[2 * bits * run..];
            let window = rest.first_chunk().copied().unwrap_or_else(|| padded(rest));
            for vector in 0..PALETTE_RUN / S::LANES {
                let words = simd.look_up(bytemuck::cast::<[u8; 16], _>(window), sources[vector]);
                let indices = simd.and(simd.shift_each_right(words, shifts[vector]), mask);
                // SAFETY: the mask keeps indices within the part of the palette that was just filled.
                store(simd, &mut output[vector * S::LANES..], unsafe { simd.pick(&palette, indices) });
            }
        }
    }
}

#[cold]
fn padded(bytes: &[u8]) -> [u8; 16] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

/// Fills `output` from the start of `values`.
#[inline(always)]
fn widen<S: Simd>(simd: S, values: Floats, output: &mut [f32]) {
    match values {
        Floats::F16(halves) if output.len().is_multiple_of(S::LANES) => {
            for (halves, output) in halves[..output.len()].chunks_exact(S::LANES).zip(output.chunks_exact_mut(S::LANES))
            {
                // SAFETY: the chunk holds a vector.
                store(simd, output, unsafe { simd.load_f16(halves.as_ptr().cast()) });
            }
        }
        _ => {
            for (index, value) in output.iter_mut().enumerate() {
                *value = values.get(index);
            }
        }
    }
}

#[inline(always)]
pub(super) fn exponentiate<S: Simd>(simd: S, values: &mut [f32]) {
    let (whole, tail) = values.as_chunks_mut::<{ 2 * WAYS }>();
    let mut last = [0.0; 2 * WAYS];
    last[..tail.len()].copy_from_slice(tail);
    for run in whole.iter_mut().chain([&mut last]) {
        for pair in run.chunks_exact_mut(2 * S::LANES) {
            let powers = exp(simd, [load(simd, pair), load(simd, &pair[S::LANES..])]);
            store(simd, pair, powers[0]);
            store(simd, &mut pair[S::LANES..], powers[1]);
        }
    }
    tail.copy_from_slice(&last[..tail.len()]);
}
