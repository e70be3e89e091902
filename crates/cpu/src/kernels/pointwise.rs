//! Kernels that work within one row: the exponential, activations, norms and RoPE.

use std::{
    array::from_fn,
    f32::consts::{FRAC_1_SQRT_2, LOG2_E},
};

use tokenmill_core::Activation;

use super::{PANEL_ROWS, PanelOutputs};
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

/// Rounds to the nearest integers. Magnitudes must be below 2²².
#[inline(always)]
pub(super) fn round<S: Simd>(simd: S, x: S::Floats) -> S::Ints {
    // Adding 1.5 × 2²³ adds the nearest integer to the bits of that number.
    const ROUNDER: f32 = 12_582_912.0;
    simd.add_int(simd.bits(simd.add(x, simd.splat(ROUNDER))), simd.splat_int(-(ROUNDER.to_bits() as i32)))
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

/// [`WAYS`] running sums, held in as many vectors as that takes. Every instruction set thus adds in the same order.
#[derive(Clone, Copy)]
pub(super) struct Sums<S: Simd>([S::Floats; 4]);

impl<S: Simd> Sums<S> {
    /// The vectors that are in use.
    pub const VECTORS: usize = WAYS / S::LANES;

    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self([simd.splat(0.0); 4])
    }

    /// The sums to which the vector of this index in a row is added.
    #[inline(always)]
    pub fn of(&mut self, vector: usize) -> &mut S::Floats {
        &mut self.0[vector % Self::VECTORS]
    }

    #[inline(always)]
    pub fn total(self, simd: S) -> f32 {
        let mut lanes = [0.0; WAYS];
        for vector in 0..Self::VECTORS {
            store(simd, &mut lanes[vector * S::LANES..], self.0[vector]);
        }
        reduce(lanes, |a, b| a + b)
    }
}

/// `eˣ` to a few parts in ten million. It is exactly 0 from -88 down, stays finite, and passes NaN on.
///
/// It interleaves several vectors, because one vector's dependency chain is too long for the CPU to overlap with the
/// next.
#[inline(always)]
pub(super) fn exp<S: Simd, const N: usize>(simd: S, mut x: [S::Floats; N]) -> [S::Floats; N] {
    // Adding 1.5 × 2²³ + 127 leaves the exponent field of 2ⁿ in the low bits, for the n nearest to x / ln 2.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let mut rounded = x;
    let mut series = [simd.splat(1.0 / 720.0); N];
    for i in 0..N {
        x[i] = simd.min(simd.splat(88.0), simd.max(simd.splat(-88.0), x[i]));
        rounded[i] = simd.mul_add(x[i], simd.splat(LOG2_E), simd.splat(ROUNDER));
    }
    // ln 2 comes in two parts, the first so short that n times it is exact.
    for part in [-355.0 / 512.0, 2.121_944_4e-4] {
        for i in 0..N {
            x[i] = simd.mul_add(simd.add(rounded[i], simd.splat(-ROUNDER)), simd.splat(part), x[i]);
        }
    }
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        for i in 0..N {
            series[i] = simd.mul_add(series[i], x[i], simd.splat(coefficient));
        }
    }
    for i in 0..N {
        series[i] = simd.mul(series[i], simd.reinterpret(simd.shift_left(simd.bits(rounded[i]), 23)));
    }
    series
}

/// Multiplies each of `values` by the activation of its gate, as in SwiGLU and GeGLU.
#[inline(always)]
pub(super) fn gate<S: Simd>(simd: S, activation: Activation, gates: &[f32], values: &mut [f32]) {
    let (gates, last_gates) = gates[..values.len()].as_chunks();
    let (values, last_values) = values.as_chunks_mut();
    for (gates, values) in gates.iter().zip(values) {
        gate_panel(simd, activation, gates, values);
    }
    if !last_values.is_empty() {
        let [mut gates, mut values] = [[0.0; PANEL_ROWS]; 2];
        gates[..last_gates.len()].copy_from_slice(last_gates);
        values[..last_values.len()].copy_from_slice(last_values);
        gate_panel(simd, activation, &gates, &mut values);
        last_values.copy_from_slice(&values[..last_gates.len()]);
    }
}

#[inline(always)]
fn gate_panel<S: Simd>(simd: S, activation: Activation, gates: &PanelOutputs, values: &mut PanelOutputs) {
    match activation {
        Activation::Identity => *values = from_fn(|i| gates[i] * values[i]),
        // The comparison is this way round so that a NaN is passed on.
        Activation::Relu => *values = from_fn(|i| if gates[i] < 0.0 { 0.0 } else { gates[i] } * values[i]),
        _ if 4 * S::LANES <= PANEL_ROWS => gate_vectors::<S, 4>(simd, activation, gates, values),
        _ => gate_vectors::<S, 2>(simd, activation, gates, values),
    }
}

/// The activations that are made of a sigmoid.
#[inline(always)]
fn gate_vectors<S: Simd, const N: usize>(
    simd: S,
    activation: Activation,
    gates: &PanelOutputs,
    values: &mut PanelOutputs,
) {
    /// Minus √(8/π).
    const SLOPE: f32 = -1.595_769;
    let one = simd.splat(1.0);
    for (gates, values) in gates.chunks_exact(N * S::LANES).zip(values.chunks_exact_mut(N * S::LANES)) {
        let mut exponents = [simd.splat(-1.0); N];
        let mut tops = [one; N];
        for i in 0..N {
            let mut x = load(simd, &gates[i * S::LANES..]);
            if activation == Activation::GeluTanh {
                exponents[i] = simd.mul_add(simd.mul(x, x), simd.splat(0.044_715 * SLOPE), simd.splat(SLOPE));
            }
            if let Activation::SwigluOai { alpha, limit } = activation {
                x = simd.min(simd.splat(limit), x);
                exponents[i] = simd.splat(-alpha);
                let values = &mut values[i * S::LANES..];
                let clamped = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), load(simd, values)));
                store(simd, values, simd.add(clamped, one));
            }
            exponents[i] = simd.mul(x, exponents[i]);
            if activation != Activation::Sigmoid {
                tops[i] = x;
            }
        }
        let powers = exp(simd, exponents);
        for i in 0..N {
            let values = &mut values[i * S::LANES..];
            store(simd, values, simd.mul(simd.div(tops[i], simd.add(one, powers[i])), load(simd, values)));
        }
    }
}

/// `cap × tanh(x / cap)`, written as `2 cap × sigmoid(2x / cap) − cap`.
#[inline(always)]
pub(super) fn soft_cap<S: Simd>(simd: S, input: &[f32], cap: f32, output: &mut [f32]) {
    for (input, output) in input.chunks(PANEL_ROWS).zip(output.chunks_mut(PANEL_ROWS)) {
        let mut gates = [0.0; PANEL_ROWS];
        let mut values = [2.0 * cap; PANEL_ROWS];
        for (gate, x) in gates.iter_mut().zip(input) {
            *gate = x * (2.0 / cap);
        }
        gate_panel(simd, Activation::Sigmoid, &gates, &mut values);
        for (output, value) in output.iter_mut().zip(values) {
            *output = value - cap;
        }
    }
}

#[inline(always)]
pub(super) fn add_bias<S: Simd>(simd: S, bias: &[f32], rows: &mut [PanelOutputs]) {
    let mut padded = [0.0; PANEL_ROWS];
    let bias = bias.first_chunk().unwrap_or_else(|| {
        padded[..bias.len()].copy_from_slice(bias);
        &padded
    });
    for row in rows {
        for at in (0..PANEL_ROWS).step_by(S::LANES) {
            let sum = simd.add(load(simd, &row[at..]), load(simd, &bias[at..]));
            store(simd, &mut row[at..], sum);
        }
    }
}

#[inline(always)]
pub(super) fn accumulate(input: &[f32], factor: f32, sums: &mut [f32]) {
    for (sum, x) in sums.iter_mut().zip(input) {
        *sum += factor * x;
    }
}

#[inline(always)]
pub(super) fn gelu<S: Simd>(simd: S, values: &mut [f32]) {
    let mut runs = values.chunks_exact_mut(4 * S::LANES);
    for run in &mut runs {
        gelu_of_four_vectors(simd, run);
    }
    let rest = runs.into_remainder();
    if !rest.is_empty() {
        let mut run = [0.0; 4 * WAYS];
        run[..rest.len()].copy_from_slice(rest);
        gelu_of_four_vectors(simd, &mut run);
        rest.copy_from_slice(&run[..rest.len()]);
    }
}

/// `x Φ(x)`, written as `max(x, 0) − |x| Q(|x|)`. The tail `Q` is formula 7.1.26 of Abramowitz and Stegun, good to
/// 10⁻⁷.
#[inline(always)]
fn gelu_of_four_vectors<S: Simd>(simd: S, values: &mut [f32]) {
    let zero = simd.splat(0.0);
    let one = simd.splat(1.0);
    let mut x = [zero; 4];
    let mut exponents = [zero; 4];
    let mut sizes = [zero; 4];
    let mut t = [zero; 4];
    for i in 0..4 {
        x[i] = load(simd, &values[i * S::LANES..]);
        exponents[i] = simd.mul(simd.mul(x[i], x[i]), simd.splat(-0.5));
        sizes[i] = simd.reinterpret(simd.and(simd.bits(x[i]), simd.splat_int(i32::MAX)));
        t[i] = simd.div(one, simd.mul_add(sizes[i], simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    }
    let bells = exp(simd, exponents);
    let mut series = [zero; 4];
    for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        for i in 0..4 {
            series[i] = simd.mul(simd.add(series[i], simd.splat(-0.5 * coefficient)), t[i]);
        }
    }
    for i in 0..4 {
        let result = simd.mul_add(simd.mul(series[i], bells[i]), sizes[i], simd.max(zero, x[i]));
        store(simd, &mut values[i * S::LANES..], result);
    }
}

#[inline(always)]
fn mean_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut sums = [0.0; WAYS];
    let (whole, tail) = values.as_chunks::<WAYS>();
    for values in whole {
        for i in 0..WAYS {
            sums[i] += term(values[i]);
        }
    }
    tail.iter().fold(reduce(sums, |a, b| a + b), |total, &x| total + term(x)) / values.len() as f32
}

#[inline(always)]
pub(super) fn layer_norm(input: &[f32], scale: &[f32], shift: &[f32], epsilon: f32, output: &mut [f32]) {
    let mean = mean_of(input, |x| x);
    let factor = (mean_of(input, |x| (x - mean) * (x - mean)) + epsilon).sqrt().recip();
    for (((output, x), scale), shift) in output.iter_mut().zip(input).zip(scale).zip(shift) {
        *output = (x - mean) * factor * scale + shift;
    }
}

#[inline(always)]
pub(super) fn rms_norm(input: &[f32], scale: &[f32], epsilon: f32, output: &mut [f32]) {
    for (input, output) in input.chunks_exact(scale.len()).zip(output.chunks_exact_mut(scale.len())) {
        let factor = (mean_of(input, |x| x * x) + epsilon).sqrt().recip();
        for ((output, x), scale) in output.iter_mut().zip(input).zip(scale) {
            *output = x * factor * scale;
        }
    }
}

/// Rotates elements `i` and `i + pairs` of each head (NeoX style). Elements past the rotary dimension are copied.
#[inline(always)]
pub(super) fn rope(input: &[f32], head_size: usize, angles: &[f32], output: &mut [f32]) {
    let pairs = angles.len() / 2;
    let cosines = &angles[..pairs];
    let sines = &angles[pairs..][..pairs];
    for (input, output) in input.chunks_exact(head_size).zip(output.chunks_exact_mut(head_size)) {
        if head_size > 2 * pairs {
            output[2 * pairs..].copy_from_slice(&input[2 * pairs..]);
        }
        let (low, high) = input.split_at(pairs);
        let (new_low, new_high) = output.split_at_mut(pairs);
        let high = &high[..pairs];
        let new_high = &mut new_high[..pairs];
        for i in 0..pairs {
            new_low[i] = low[i] * cosines[i] - high[i] * sines[i];
            new_high[i] = high[i] * cosines[i] + low[i] * sines[i];
        }
    }
}
