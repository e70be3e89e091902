//! The kernels of recurrent layers: causal convolution, the gated delta rule and Mamba-2's selective scan.
//!
//! All go token by token. The chunked forms of the last two round differently, so results would depend on the batch.

use tokenmill_core::{Activation, CausalConv};

use super::{
    PANEL_ROWS, PanelOutputs,
    pointwise::{gate, load, store},
};
use crate::simd::{Simd, prefetch};

/// How far ahead the selective scan prefetches its state.
const STATE_PREFETCH_FLOATS: usize = 512;

/// How one token changes the state matrix of one head.
#[derive(Clone, Copy, Default)]
pub(crate) struct StateGates {
    /// The factor on the state: `eᵍ` in the delta rule, and `exp(Δ A)` in Mamba-2.
    pub decay: f32,
    /// The factor on the update: `β` in the delta rule, and `Δ` in Mamba-2.
    pub strength: f32,
}

/// One output row of a depthwise convolution. It has a row of weights for each of `rows`.
#[inline(always)]
pub(super) fn causal_conv1d<S: Simd>(simd: S, rows: &[&[f32]], conv: &CausalConv, output: &mut [f32]) {
    const RUN: usize = 8 * PANEL_ROWS;
    let width = output.len();
    for (start, output) in (0..).step_by(RUN).zip(output.chunks_mut(RUN)) {
        let sums = &mut [0.0; RUN][..output.len()];
        if let Some(bias) = &conv.bias {
            sums.copy_from_slice(&bias[start..][..output.len()]);
        }
        for (row, weights) in rows.iter().zip(conv.taps.chunks_exact(width)) {
            for ((sum, x), weight) in sums.iter_mut().zip(&row[start..]).zip(&weights[start..]) {
                *sum += x * weight;
            }
        }
        output.copy_from_slice(sums);
        if conv.has_silu {
            gate(simd, Activation::Sigmoid, sums, output);
        }
    }
}

/// Advances one panel of columns of a head's state matrix `S` by some tokens, and replaces their values by their
/// outputs.
///
/// `vectors` has each token's query and then its key.
#[inline(always)]
pub(super) fn delta_rule<S: Simd>(
    simd: S,
    vectors: &[f32],
    gates: &[StateGates],
    matrix: &mut [PanelOutputs],
    values: &mut [PanelOutputs],
) {
    let size = matrix.len();
    let last = values.len() - 1;
    let vector = |index: usize| &vectors[index * size..][..size];
    for pass in 0..PANEL_ROWS / (2 * S::LANES) {
        let lanes = [2 * pass * S::LANES, (2 * pass + 1) * S::LANES];
        // This is `Sᵀk`. For later tokens, the pass that updates the matrix accumulates it too, in the same order.
        let mut recalled = [simd.splat(0.0); 2];
        for (row, &key) in matrix.iter().zip(vector(1)) {
            for n in 0..2 {
                recalled[n] = simd.mul_add(simd.splat(key), load(simd, &row[lanes[n]..]), recalled[n]);
            }
        }
        for (token, (value, &StateGates { decay, strength: beta })) in values.iter_mut().zip(gates).enumerate() {
            let mut change = recalled;
            let mut result = [simd.splat(0.0); 2];
            for n in 0..2 {
                let error = simd.mul_add(simd.splat(-decay), recalled[n], load(simd, &value[lanes[n]..]));
                change[n] = simd.mul(simd.splat(beta), error);
                recalled[n] = simd.splat(0.0);
            }
            let query = vector(2 * token);
            let key = vector(2 * token + 1);
            let next_key = vector(2 * last.min(token + 1) + 1);
            for i in 0..size {
                for n in 0..2 {
                    let cells = &mut matrix[i][lanes[n]..];
                    let new =
                        simd.mul_add(simd.splat(key[i]), change[n], simd.mul(simd.splat(decay), load(simd, cells)));
                    store(simd, cells, new);
                    result[n] = simd.mul_add(simd.splat(query[i]), new, result[n]);
                    recalled[n] = simd.mul_add(simd.splat(next_key[i]), new, recalled[n]);
                }
            }
            for n in 0..2 {
                store(simd, &mut value[lanes[n]..], result[n]);
            }
        }
    }
}

/// As [`delta_rule`], for Mamba-2. `vectors` has each token's `C` and then its `B`, the values are `x`, and `skip` is
/// `D`.
#[inline(always)]
pub(super) fn selective_scan<S: Simd>(
    simd: S,
    vectors: &[f32],
    gates: &[StateGates],
    skip: f32,
    matrix: &mut [PanelOutputs],
    values: &mut [PanelOutputs],
) {
    for ((value, gates), vectors) in values.iter_mut().zip(gates).zip(vectors.chunks_exact(2 * matrix.len())) {
        if 4 * S::LANES <= PANEL_ROWS {
            scan_token::<S, 4>(simd, vectors, *gates, skip, matrix, value);
        } else {
            scan_token::<S, 2>(simd, vectors, *gates, skip, matrix, value);
        }
    }
}

/// Takes `N` vectors of columns at a time, which gives the sums of the outputs enough independent chains.
#[inline(always)]
fn scan_token<S: Simd, const N: usize>(
    simd: S,
    vectors: &[f32],
    gates: StateGates,
    skip: f32,
    matrix: &mut [PanelOutputs],
    value: &mut PanelOutputs,
) {
    let (c, b) = vectors.split_at(matrix.len());
    let decay = simd.splat(gates.decay);
    for pass in 0..PANEL_ROWS / (N * S::LANES) {
        let lane = |n: usize| (pass * N + n) * S::LANES;
        let mut change = [decay; N];
        let mut result = [decay; N];
        for n in 0..N {
            let x = load(simd, &value[lane(n)..]);
            change[n] = simd.mul(simd.splat(gates.strength), x);
            result[n] = simd.mul(simd.splat(skip), x);
        }
        for ((row, &b), &c) in matrix.iter_mut().zip(b).zip(c) {
            // In decoding, the state comes from memory, and the next panel follows this one.
            for line in (0..PANEL_ROWS).step_by(16) {
                prefetch(row.as_ptr().wrapping_add(STATE_PREFETCH_FLOATS + line));
            }
            for n in 0..N {
                let cells = &mut row[lane(n)..];
                let new = simd.mul_add(simd.splat(b), change[n], simd.mul(decay, load(simd, cells)));
                store(simd, cells, new);
                result[n] = simd.mul_add(simd.splat(c), new, result[n]);
            }
        }
        for n in 0..N {
            store(simd, &mut value[lane(n)..], result[n]);
        }
    }
}
