//! Quantizes float weights to Q8_0 or Q4_0 while a model loads. The blocks are identical to those of `llama-quantize`.

use half::f16;

use crate::DType;

/// Rounds half away from zero to a signed byte, in a form that vectorizes without any particular instruction.
fn round(value: f32) -> u8 {
    // Adding 1.5 × 2²³ leaves the nearest integer in the low bits. Setting the last bit first breaks a tie outwards.
    (f32::from_bits(value.to_bits() | 1) + 12_582_912.0).to_bits() as u8
}

/// Encodes one block. `dtype` is Q8_0 or Q4_0.
pub(crate) fn quantize_block(dtype: DType, values: &[f32; 32], block: &mut [u8]) {
    // Magnitudes order like their bits, and a NaN outranks them all, so it reaches the scale and is not lost.
    let magnitude = |value: &f32| value.to_bits() & 0x7fff_ffff;
    let largest = values.iter().map(magnitude).fold(0, u32::max);
    let scale = match dtype {
        DType::Q8_0 => f32::from_bits(largest) / 127.0,
        _ => values.iter().find(|value| magnitude(value) == largest).map_or(0.0, |value| value / -8.0),
    };
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let (head, codes) = block.split_at_mut(2);
    head.copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if dtype == DType::Q8_0 {
        for (code, value) in codes.iter_mut().zip(values) {
            *code = round(value * inverse);
        }
    } else {
        let nibble = |value: f32| ((value * inverse + 8.5) as u8).min(15);
        for (i, code) in codes.iter_mut().enumerate() {
            *code = nibble(values[i]) | nibble(values[i + 16]) << 4;
        }
    }
}
