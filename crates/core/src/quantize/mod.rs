//! Quantizes float weights while a model loads. Blocks of 32 values are identical to those of `llama-quantize`.

mod k_quants;

use half::f16;

use crate::DType;

/// Rounds half away from zero to a signed byte, in a form that vectorizes without any particular instruction.
fn round(value: f32) -> u8 {
    // Adding 1.5 × 2²³ leaves the nearest integer in the low bits. Setting the last bit first breaks a tie outwards.
    (f32::from_bits(value.to_bits() | 1) + k_quants::ROUNDER).to_bits() as u8
}

/// Whether [`quantize_block`] can encode a type.
pub(crate) fn can_quantize_to(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, Q8_0 | Q4_0 | Q5_0 | Q5_1 | Q4_K | Q5_K | Q6_K)
}

/// Encodes one block.
pub(crate) fn quantize_block(dtype: DType, values: &[f32], block: &mut [u8]) {
    match dtype {
        DType::Q4_K | DType::Q5_K => k_quants::with_minimums(dtype, &values.as_chunks().0[0], block),
        DType::Q6_K => k_quants::q6_k(&values.as_chunks().0[0], block),
        DType::Q5_1 => q5_1(&values.as_chunks().0[0], block),
        _ => symmetric(dtype, &values.as_chunks().0[0], block),
    }
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The first of the values that have the largest magnitude.
fn extreme(values: &[f32]) -> f32 {
    // Magnitudes order like their bits, and a NaN outranks them all, so it reaches the scale and is not lost.
    let magnitude = |value: &f32| value.to_bits() & 0x7fff_ffff;
    let largest = values.iter().map(magnitude).fold(0, u32::max);
    values.iter().copied().find(|value| magnitude(value) == largest).unwrap_or(0.0)
}

/// Q8_0, Q4_0 or Q5_0.
fn symmetric(dtype: DType, values: &[f32; 32], block: &mut [u8]) {
    let scale = match dtype {
        DType::Q8_0 => f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max)) / 127.0,
        DType::Q4_0 => extreme(values) / -8.0,
        _ => extreme(values) / -16.0,
    };
    let inverse = inverse(scale);
    let (head, codes) = block.split_at_mut(2);
    head.copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    match dtype {
        DType::Q8_0 => {
            for (code, value) in codes.iter_mut().zip(values) {
                *code = round(value * inverse);
            }
        }
        DType::Q4_0 => write_nibbles(values.map(|value| ((value * inverse + 8.5) as u8).min(15)), codes),
        _ => write_five_bits(values.map(|value| ((value * inverse + 16.5) as u8).min(31)), codes),
    }
}

fn q5_1(values: &[f32; 32], block: &mut [u8]) {
    let min = values.iter().copied().fold(f32::MAX, f32::min);
    let max = values.iter().copied().fold(f32::MIN, f32::max);
    // `min` and `max` pass over a NaN, so the last term brings it into the scale.
    let scale = (max - min) / 31.0 + 0.0 * extreme(values);
    let inverse = inverse(scale);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    block[2..4].copy_from_slice(&f16::from_f32(min).to_le_bytes());
    write_five_bits(values.map(|value| (((value - min) * inverse + 0.5) as u8).min(31)), &mut block[4..]);
}

/// Puts the low four bits of codes `i` and `i + 16` in byte `i`.
fn write_nibbles(codes: [u8; 32], target: &mut [u8]) {
    for (i, byte) in target[..16].iter_mut().enumerate() {
        *byte = codes[i] & 15 | codes[i + 16] << 4;
    }
}

/// Writes a word with the fifth bit of each code, and then their nibbles.
fn write_five_bits(codes: [u8; 32], target: &mut [u8]) {
    let fifth_bits = codes.iter().enumerate().fold(0, |bits, (i, code)| bits | u32::from(code >> 4) << i);
    target[..4].copy_from_slice(&fifth_bits.to_le_bytes());
    write_nibbles(codes, &mut target[4..]);
}
