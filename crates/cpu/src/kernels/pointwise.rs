//! Kernels that work within one row: the exponential, gating, norms and RoPE.

use std::f32::consts::LOG2_E;

use crate::simd::Simd;

/// Reductions keep this many running values, and combine them in a fixed order.
pub(super) const WAYS: usize = 16;

#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, values: &[f32]) -> S::Floats {
    // SAFETY: the slice has been checked to hold a vector.
    unsafe { simd.load_f32(values[..S::LANES].as_ptr().cast()) }
}

#[inline(always)]
pub(super) fn store<S: Simd>(simd: S, values: &mut [f32], vector: S::Floats) {
    // SAFETY: the slice has been checked to hold a vector.
    unsafe { simd.store(values[..S::LANES].as_mut_ptr().cast(), vector) }
}

/// Combines running values pairwise.
#[inline(always)]
pub(super) fn reduce(mut values: [f32; WAYS], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            values[i] = combine(values[i], values[i + half]);
        }
    }
    values[0]
}

/// `eˣ` to a few parts in ten million. It is exactly 0 from -88 down, stays finite, and passes NaN on.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // Adding 1.5 × 2²³ + 127 leaves the exponent field of 2ⁿ in the low bits, for the n nearest to x / ln 2.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let x = simd.min(simd.splat(88.0), simd.max(simd.splat(-88.0), x));
    let rounded = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(ROUNDER));
    let n = simd.add(rounded, simd.splat(-ROUNDER));
    // ln 2 comes in two parts, the first so short that n times it is exact.
    let rest = simd.mul_add(n, simd.splat(-355.0 / 512.0), x);
    let rest = simd.mul_add(n, simd.splat(2.121_944_4e-4), rest);
    let mut series = simd.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.mul_add(series, rest, simd.splat(coefficient));
    }
    simd.mul(series, simd.reinterpret(simd.shift_left(simd.bits(rounded), 23)))
}

/// The slices are whole vectors.
#[inline(always)]
pub(super) fn gate<S: Simd>(simd: S, gate: &[f32], up: &mut [f32]) {
    for (gate, up) in gate.chunks_exact(S::LANES).zip(up.chunks_exact_mut(S::LANES)) {
        let x = load(simd, gate);
        let silu = simd.div(x, simd.add(simd.splat(1.0), exp(simd, simd.mul(x, simd.splat(-1.0)))));
        store(simd, up, simd.mul(silu, load(simd, up)));
    }
}

#[inline(always)]
pub(super) fn norm(input: &[f32], scale: &[f32], epsilon: f32, output: &mut [f32]) {
    for (input, output) in input.chunks_exact(scale.len()).zip(output.chunks_exact_mut(scale.len())) {
        let mut squares = [0.0; WAYS];
        let (whole, tail) = input.as_chunks::<WAYS>();
        for values in whole {
            for i in 0..WAYS {
                squares[i] += values[i] * values[i];
            }
        }
        let total = tail.iter().fold(reduce(squares, |a, b| a + b), |total, x| total + x * x);
        let factor = (total / input.len() as f32 + epsilon).sqrt().recip();
        for ((output, x), scale) in output.iter_mut().zip(input).zip(scale) {
            *output = x * factor * scale;
        }
    }
}

#[inline(always)]
pub(super) fn rope(input: &[f32], angles: &[f32], output: &mut [f32]) {
    let pairs = angles.len() / 2;
    let (cosines, sines) = (&angles[..pairs], &angles[pairs..][..pairs]);
    for (input, output) in input.chunks_exact(2 * pairs).zip(output.chunks_exact_mut(2 * pairs)) {
        let ((low, high), (new_low, new_high)) = (input.split_at(pairs), output.split_at_mut(pairs));
        let (high, new_high) = (&high[..pairs], &mut new_high[..pairs]);
        for i in 0..pairs {
            new_low[i] = low[i] * cosines[i] - high[i] * sines[i];
            new_high[i] = high[i] * cosines[i] + low[i] * sines[i];
        }
    }
}
