//! Quantizes to Q4_K, Q5_K and Q6_K, by the method of `llama-quantize` without an importance matrix.
//!
//! Each sub-block tries a range of grids, fits a scale to each by weighted least squares, and keeps the best. The
//! sub-blocks of a super-block are searched side by side, one to a SIMD lane.

use std::array::from_fn;

use half::f16;
use wide::f32x8;

use super::{extreme, inverse};
use crate::DType;

/// Adding this to a small number leaves no bits for a fraction.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Rounds to the nearest whole number from `low` to `high`, in a form that vectorizes. A NaN gives `low`.
#[inline(always)]
fn nearest(value: f32, low: f32, high: f32) -> f32 {
    let raised = if value > low { value } else { low };
    let clamped = if raised < high { raised } else { high };
    (clamped + ROUNDER) - ROUNDER
}

/// The same for each lane.
#[inline(always)]
fn nearest_lanes(values: f32x8, low: f32, high: f32) -> f32x8 {
    let raised = values.simd_gt(f32x8::splat(low)).select(values, f32x8::splat(low));
    (raised.fast_min(f32x8::splat(high)) + ROUNDER) - ROUNDER
}

/// Eight sub-blocks of `LEN` values, with a sub-block in each lane.
fn transposed<const LEN: usize>(values: &[f32]) -> [f32x8; LEN] {
    from_fn(|index| f32x8::from_array(from_fn(|lane| values[LEN * lane + index])))
}

#[inline(always)]
fn sum(len: usize, term: impl Fn(usize) -> f32x8) -> f32x8 {
    (0..len).fold(f32x8::ZERO, |sum, index| sum + term(index))
}

/// For each sub-block of 32, the line `scale × code + min` that fits it best, as `[scales, mins]`. No minimum is
/// positive. `stretches` are added to the largest code to make the grids that are tried.
fn fit_lines(values: &[f32; 256], top: f32, stretches: impl Iterator<Item = f32>) -> [[f32; 8]; 2] {
    let x = transposed::<32>(values);
    let rms = (sum(32, |i| x[i] * x[i]) / 32.0).sqrt();
    let weights = x.map(|x| rms + x.abs());
    let sum_w = sum(32, |i| weights[i]);
    let sum_x = sum(32, |i| weights[i] * x[i]);
    let error_of = |codes: &[f32x8; 32], scale: f32x8, min: f32x8| {
        sum(32, |i| {
            let error = scale * codes[i] + min - x[i];
            weights[i] * (error * error)
        })
    };

    let max = x.into_iter().fold(x[0], f32x8::max);
    let mut min = x.into_iter().fold(f32x8::ZERO, f32x8::min);
    let mut scale = (max - min) / top;
    let factor = top / (max - min);
    let mut codes = x.map(|x| nearest_lanes(factor * (x - min), 0.0, top));
    let mut least_error = error_of(&codes, scale, min);
    for stretch in stretches {
        let factor = (top + stretch) / (max - min);
        let [mut sum_c, mut sum_cc, mut sum_cx] = [f32x8::ZERO; 3];
        for i in 0..32 {
            codes[i] = nearest_lanes(factor * (x[i] - min), 0.0, top);
            let weighted = weights[i] * codes[i];
            sum_c += weighted;
            sum_cc += weighted * codes[i];
            sum_cx += weighted * x[i];
        }
        let determinant = sum_w * sum_cc - sum_c * sum_c;
        let free_scale = (sum_w * sum_cx - sum_x * sum_c) / determinant;
        let free_min = (sum_cc * sum_x - sum_c * sum_cx) / determinant;
        let is_positive = free_min.simd_gt(f32x8::ZERO);
        let new_scale = is_positive.select(sum_cx / sum_cc, free_scale);
        let new_min = is_positive.select(f32x8::ZERO, free_min);

        let error = error_of(&codes, new_scale, new_min);
        let is_better = determinant.simd_gt(f32x8::ZERO) & error.simd_lt(least_error);
        least_error = is_better.select(error, least_error);
        scale = is_better.select(new_scale, scale);
        min = is_better.select(new_min, min);
    }
    [scale.to_array(), min.to_array()]
}

/// Quantizes numbers that are not negative to 6 bits, and returns those with their own scale.
fn six_bits(numbers: [f32; 8]) -> (f16, [u8; 8]) {
    let largest = numbers.into_iter().fold(0.0, f32::max);
    let factor = if largest > 0.0 { 63.0 / largest } else { 0.0 };
    (f16::from_f32(largest / 63.0), numbers.map(|number| nearest(factor * number, 0.0, 63.0) as u8))
}

/// Encodes a super-block of Q4_K or Q5_K.
pub(super) fn with_minimums(dtype: DType, values: &[f32; 256], block: &mut [u8]) {
    let (top, first_stretch, tries) = if dtype == DType::Q4_K { (15.0, -1.0, 21) } else { (31.0, -0.5, 16) };
    let [scales, mins] = fit_lines(values, top, (0..tries).map(|step| first_stretch + 0.1 * step as f32));
    let (mut scale, scales) = six_bits(scales);
    let (min, mins) = six_bits(mins.map(|min| -min));
    if !extreme(values).is_finite() {
        scale = f16::NAN;
    }

    block.fill(0);
    block[..2].copy_from_slice(&scale.to_le_bytes());
    block[2..4].copy_from_slice(&min.to_le_bytes());
    for j in 0..4 {
        block[4 + j] = scales[j] | scales[j + 4] >> 4 << 6;
        block[8 + j] = mins[j] | mins[j + 4] >> 4 << 6;
        block[12 + j] = scales[j + 4] & 15 | mins[j + 4] << 4;
    }
    // Q4_K has no fifth bits.
    let fifth_bytes = block.len() - 144;
    let (fifth_bits, nibbles) = block[16..].split_at_mut(fifth_bytes);
    for (j, values) in values.as_chunks::<32>().0.iter().enumerate() {
        let step = scale.to_f32() * f32::from(scales[j]);
        let offset = min.to_f32() * f32::from(mins[j]);
        let codes = values.map(|value| nearest((value + offset) / step, 0.0, top) as u8);
        for (byte, code) in nibbles[j / 2 * 32..].iter_mut().zip(codes) {
            *byte |= (code & 15) << (j % 2 * 4);
        }
        for (byte, code) in fifth_bits.iter_mut().zip(codes) {
            *byte |= code >> 4 << j;
        }
    }
}

/// For each of eight sub-blocks of 16, the scale that fits it best with codes from -32 to 31.
fn fit_scales(values: &[f32]) -> [f32; 8] {
    let x = transposed::<16>(values);
    let extremes = f32x8::from_array(from_fn(|lane| extreme(&values[16 * lane..][..16])));
    let mut scale = f32x8::ZERO;
    // The part of the weighted sum of squares that the best fit so far explains.
    let mut best = f32x8::ZERO;
    for stretch in [0].into_iter().chain(-9..0).chain(1..=9) {
        let factor = -(32.0 + 0.1 * stretch as f32) / extremes;
        let [mut sum_cx, mut sum_cc] = [f32x8::ZERO; 2];
        for x in x {
            let code = nearest_lanes(factor * x, -32.0, 31.0);
            sum_cx += x * x * x * code;
            sum_cc += x * x * code * code;
        }
        let is_better = sum_cc.simd_gt(f32x8::ZERO) & (sum_cx * sum_cx).simd_gt(best * sum_cc);
        scale = is_better.select(sum_cx / sum_cc, scale);
        best = is_better.select(scale * sum_cx, best);
    }
    scale.to_array()
}

/// Encodes a super-block of Q6_K.
pub(super) fn q6_k(values: &[f32; 256], block: &mut [u8]) {
    let halves = [fit_scales(&values[..128]), fit_scales(&values[128..])];
    let scales = halves.as_flattened();
    let factor = -128.0 * inverse(extreme(scales));
    let scale = if extreme(values).is_finite() { f16::from_f32(inverse(factor)) } else { f16::NAN };

    block.fill(0);
    block[208..].copy_from_slice(&scale.to_le_bytes());
    for (j, values) in values.as_chunks::<16>().0.iter().enumerate() {
        let own_scale = nearest(factor * scales[j], -128.0, 127.0);
        block[192 + j] = (own_scale as i8).cast_unsigned();
        let step = scale.to_f32() * own_scale;
        for (i, value) in (16 * j..).zip(values) {
            let code = (nearest(value / step, -32.0, 31.0) + 32.0) as u8;
            block[i / 128 * 64 + i % 64] |= (code & 15) << (i % 128 / 64 * 4);
            block[128 + i / 128 * 32 + i % 32] |= code >> 4 << (i % 128 / 32 * 2);
        }
    }
}
