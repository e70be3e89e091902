//! Random weights of every type.

use std::sync::Arc;

use half::{bf16, f16};
use rand_core::Rng;
use tokenmill_core::{
    Affine, DType, ScaleType, Weight,
    transcode::{AffineCodes, CodeLayout, Element, GroupLayout, GroupShape, GroupValues, Offsets},
};

/// Uniform random values from -1 to 1.
pub fn floats(rng: &mut dyn Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.next_u32() as i32 as f32 / i32::MAX as f32).collect()
}

pub fn f32_weight(values: &[f32], columns: usize) -> Weight {
    Weight::new(DType::F32, values.len() / columns, columns, bytemuck::cast_slice(values).to_vec().into()).unwrap()
}

/// Every fixed type, and of the others enough to cover each value of each parameter.
pub fn dtypes() -> Vec<DType> {
    use ScaleType::*;
    let affine = [
        (1, 128, F16, false),
        (2, 32, BF16, true),
        (3, 64, F32, false),
        (4, 64, BF16, false),
        (4, 128, F16, true),
        (5, 256, F32, true),
        (6, 64, F16, false),
        (8, 32, BF16, false),
        (8, 256, F16, true),
    ];
    let affine = affine.map(|(bits, group_len, scale, has_zero_point)| {
        DType::Affine(Affine { bits, group_len, scale, has_zero_point })
    });
    [DType::FIXED, &affine, &[DType::F8 { group_len: 32 }, DType::F8 { group_len: 128 }]].concat()
}

/// The offset and the type of each float in a block, and a magnitude for it that gives realistic weights.
pub fn scale_fields(dtype: DType) -> Vec<(usize, ScaleType, f32)> {
    let halves = |offsets: &[usize], largest: f32| offsets.iter().map(|&at| (at, ScaleType::F16, largest)).collect();
    match dtype {
        DType::F32 => vec![(0, ScaleType::F32, 0.2)],
        DType::BF16 => vec![(0, ScaleType::BF16, 0.2)],
        DType::MXFP4 | DType::NVFP4 | DType::IQ1_M => Vec::new(),
        DType::F16 | DType::Q1_0 | DType::Q2_0 => halves(&[0], 0.2),
        DType::Q8_0 | DType::IQ4_NL | DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S => halves(&[0], 2e-3),
        DType::IQ3_XXS | DType::IQ3_S => halves(&[0], 1e-3),
        DType::Q4_0 | DType::Q5_0 | DType::IQ1_S => halves(&[0], 2e-2),
        DType::Q4_1 | DType::Q5_1 => halves(&[0, 2], 1e-2),
        DType::Q4_K | DType::Q5_K => halves(&[0, 2], 3e-4),
        DType::Q2_K => halves(&[80, 82], 1e-2),
        DType::Q3_K => halves(&[108], 2e-3),
        DType::Q6_K => halves(&[208], 1e-4),
        DType::IQ4_XS => halves(&[0], 1e-4),
        DType::TQ1_0 => halves(&[52], 0.2),
        DType::TQ2_0 => halves(&[64], 0.2),
        DType::F8 { group_len } => vec![(group_len, ScaleType::F32, 1e-3)],
        DType::Affine(affine) => {
            let scale = (affine.code_bytes(), affine.scale, 0.3 / (1 << affine.bits) as f32);
            let bias = (affine.code_bytes() + affine.scale.bytes(), affine.scale, 0.1);
            if affine.has_zero_point { vec![scale] } else { vec![scale, bias] }
        }
    }
}

/// A weight with random codes and random packed scales. Only the float scales are limited, to keep the values in a
/// realistic range.
pub fn weight(rng: &mut dyn Rng, dtype: DType, rows: usize, columns: usize) -> Weight {
    let mut bytes = vec![0; rows * dtype.bytes_for(columns).unwrap()];
    rng.fill_bytes(&mut bytes);
    let fields = scale_fields(dtype);
    for block in bytes.chunks_mut(dtype.block_bytes()) {
        let random = floats(rng, 3);
        let random = if matches!(dtype, DType::F32 | DType::BF16) { &random[..] } else { &random[1..] };
        for (&(at, kind, largest), x) in fields.iter().zip(random) {
            let target = &mut block[at..at + kind.bytes()];
            match kind {
                ScaleType::F16 => target.copy_from_slice(&f16::from_f32(largest * x).to_le_bytes()),
                ScaleType::BF16 => target.copy_from_slice(&bf16::from_f32(largest * x).to_le_bytes()),
                ScaleType::F32 => target.copy_from_slice(&(largest * x).to_le_bytes()),
            }
        }
        match dtype {
            DType::MXFP4 => block[0] = 120 + block[0] % 4,
            DType::NVFP4 => [block[0], block[1]] = [block[0] & 0x9f, block[1] & 0x9f],
            // These bits are the top of its F16 scale.
            DType::IQ1_M => block[55] = block[55] & 0x8f | 0x10,
            DType::Affine(affine) if affine.has_zero_point => {
                let at = block.len() - 2;
                [block[at], block[at + 1]] = [block[at] >> (8 - affine.bits), 0];
            }
            _ => {}
        }
    }
    Weight::new(dtype, rows, columns, bytes.into()).unwrap()
}

/// A 4-bit weight as GPTQ stores it with `desc_act`: column by column, with its columns in random groups of 32.
pub fn gptq_weight(rng: &mut dyn Rng, rows: usize, columns: usize) -> Weight {
    let mut codes = vec![0; rows * columns / 2];
    rng.fill_bytes(&mut codes);
    let scales = floats(rng, rows * columns / 32).into_iter().flat_map(|x| f16::from_f32(0.02 * x).to_le_bytes());
    let shape = GroupShape { matrices: 1, rows, columns, group_rows: 1, group_len: 32 };
    let element = Element::Float(ScaleType::F16);
    let scales = GroupValues::new(Vec::from_iter(scales).into(), element, GroupLayout::ColumnMajor, shape).unwrap();
    let mut groups = Vec::from_iter((0..columns as i32).map(|column| column / 32));
    groups.sort_by_cached_key(|_| rng.next_u32());
    let transcode =
        AffineCodes::new(4, CodeLayout::Gptq, codes.len(), scales, Offsets::Symmetric, Some(&groups)).unwrap();
    Weight::transcoded(transcode.dtype(), rows, columns, codes.into(), Arc::new(transcode)).unwrap()
}
