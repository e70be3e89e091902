//! The kernels of recurrent layers: causal convolution and the gated delta rule.
//!
//! Both go token by token. The chunked form of the delta rule rounds differently, so results would depend on the batch.

use tokenmill_core::Activation;

use super::{
    PANEL_ROWS, PanelOutputs,
    pointwise::{gate, load, store},
};
use crate::simd::Simd;

/// The gates of one token and head in the gated delta rule.
#[derive(Clone, Copy, Default)]
pub(crate) struct DeltaGates {
    /// `eᵍ`, by which the state is multiplied.
    pub decay: f32,
    /// `β`, the strength of the update.
    pub beta: f32,
}

/// One output row of a depthwise convolution, followed by SiLU. `taps` has a row of weights for each of `rows`.
#[inline(always)]
pub(super) fn causal_conv1d<S: Simd>(simd: S, rows: &[&[f32]], taps: &[f32], output: &mut [f32]) {
    const RUN: usize = 8 * PANEL_ROWS;
    let width = output.len();
    for (start, output) in (0..).step_by(RUN).zip(output.chunks_mut(RUN)) {
        let sums = &mut [0.0; RUN][..output.len()];
        for (row, weights) in rows.iter().zip(taps.chunks_exact(width)) {
            for ((sum, x), weight) in sums.iter_mut().zip(&row[start..]).zip(&weights[start..]) {
                *sum += x * weight;
            }
        }
        output.copy_from_slice(sums);
        gate(simd, Activation::Sigmoid, sums, output);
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
    gates: &[DeltaGates],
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
        for (token, (value, &DeltaGates { decay, beta })) in values.iter_mut().zip(gates).enumerate() {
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
