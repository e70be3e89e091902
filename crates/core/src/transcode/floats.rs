//! Converts weights of 4-bit and 8-bit floats, whose scales are in a tensor of their own or in blocks of another size.

use std::ops::Range;

use super::{Element, GroupShape, GroupValues, StoredRows, Transcode, common_group_len, unpack_stream};
use crate::{DType, Result, ensure, error};

/// E4M3's NaN, without its sign.
const E4M3_NAN: u8 = 0x7f;

fn check_size(shape: &GroupShape, bits: usize, code_bytes: usize) -> Result<()> {
    let expected = [shape.matrices, shape.rows, bits].into_iter().fold(shape.columns / 8, usize::saturating_mul);
    ensure!(code_bytes == expected, Model, "it has {code_bytes} bytes, but its codes take {expected}");
    Ok(())
}

/// A matrix of FP8 (E4M3) values, with any scales.
#[derive(Debug)]
pub struct Fp8Codes {
    columns: usize,
    group_len: usize,
    scales: Option<GroupValues>,
}

impl Fp8Codes {
    /// `code_bytes` is the size of the tensor of values.
    pub fn new(columns: usize, code_bytes: usize, scales: Option<GroupValues>) -> Result<Self> {
        let stored_group_len = scales.as_ref().map_or(columns, |scales| scales.shape.group_len);
        let group_len = common_group_len(stored_group_len, columns).ok_or_else(|| {
            error!(Model, "groups of {stored_group_len} in rows of {columns} are not supported, only multiples of 32")
        })?;
        if let Some(scales) = &scales {
            check_size(&scales.shape, 8, code_bytes)?;
            ensure!(!matches!(scales.element, Element::I8 | Element::Packed(_)), Model, "its scales are not floats");
        }
        Ok(Self { columns, group_len, scales })
    }

    /// The type that it converts to.
    pub fn dtype(&self) -> DType {
        DType::F8 { group_len: self.group_len }
    }
}

impl Transcode for Fp8Codes {
    fn convert(&self, stored: &StoredRows, rows: Range<usize>, output: &mut [u8]) {
        let mut targets = output.chunks_exact_mut(self.dtype().block_bytes());
        for row in rows {
            let groups = stored.codes.from(row * self.columns)[..self.columns].chunks_exact(self.group_len);
            for ((group, values), target) in groups.enumerate().zip(&mut targets) {
                let mut scale = self.scales.as_ref().map_or(1.0, |scales| {
                    scales.float(stored.sides[0], row, group * self.group_len / scales.shape.group_len)
                });
                // The kernels do not know E4M3's NaN, so the scale carries it.
                if values.iter().fold(false, |found, value| found | (value & 0x7f == E4M3_NAN)) {
                    scale = f32::NAN;
                }
                target[..self.group_len].copy_from_slice(values);
                target[self.group_len..].copy_from_slice(&scale.to_le_bytes());
            }
        }
    }

    fn side_tensors(&self) -> [Option<&GroupValues>; 2] {
        [self.scales.as_ref(), None]
    }
}

/// A matrix of FP4 (E2M1) codes, two consecutive ones to a byte, with the scales of NVFP4 or of MXFP4.
#[derive(Debug)]
pub struct Fp4Codes {
    dtype: DType,
    scales: GroupValues,
}

impl Fp4Codes {
    /// `code_bytes` is the size of the tensor of codes.
    pub fn new(code_bytes: usize, scales: GroupValues) -> Result<Self> {
        let GroupShape { columns, group_len, .. } = scales.shape;
        let dtype = match (scales.element, group_len) {
            (Element::E4M3, 16) => DType::NVFP4,
            (Element::E8M0, 32) => DType::MXFP4,
            _ => return Err(error!(Model, "its scales are neither those of NVFP4 nor those of MXFP4")),
        };
        ensure!(columns.is_multiple_of(32), Model, "rows of {columns} are not supported, only multiples of 32");
        check_size(&scales.shape, 4, code_bytes)?;
        Ok(Self { dtype, scales })
    }

    /// The type that it converts to.
    pub fn dtype(&self) -> DType {
        self.dtype
    }
}

impl Transcode for Fp4Codes {
    fn convert(&self, stored: &StoredRows, rows: Range<usize>, output: &mut [u8]) {
        let row_bytes = self.scales.shape.columns / 2;
        let scale_bytes = self.dtype.block_bytes() - 16;
        let mut targets = output.chunks_exact_mut(self.dtype.block_bytes());
        for row in rows {
            let blocks = stored.codes.from(row * row_bytes)[..row_bytes].as_chunks::<16>().0;
            let scales = self.scales.raw(stored.sides[0], row, 0).chunks_exact(scale_bytes);
            for ((packed, scales), target) in blocks.iter().zip(scales).zip(&mut targets) {
                write_fp4_block(scales, unpack_stream::<4>(packed), target);
            }
        }
    }

    fn side_tensors(&self) -> [Option<&GroupValues>; 2] {
        [Some(&self.scales), None]
    }
}

/// Writes one or two scales, and then the codes, with codes `i` and `i + 16` in byte `i`.
#[inline(always)]
fn write_fp4_block(scales: &[u8], codes: [u8; 32], target: &mut [u8]) {
    target[0] = scales[0];
    target[scales.len() - 1] = scales[scales.len() - 1];
    let bytes: [u8; 16] = std::array::from_fn(|i| codes[i] | codes[i + 16] << 4);
    target[scales.len()..].copy_from_slice(&bytes);
}

/// GGUF's NVFP4, whose blocks have four scales and then four runs of 16 codes, with codes `i` and `i + 8` in byte `i`.
#[derive(Debug)]
pub struct GgufNvfp4;

impl GgufNvfp4 {
    /// The values in one of its blocks.
    pub const BLOCK_LEN: usize = 64;
}

impl Transcode for GgufNvfp4 {
    fn convert(&self, stored: &StoredRows, rows: Range<usize>, output: &mut [u8]) {
        let blocks = stored.codes.from(rows.start * (output.len() / rows.len())).as_chunks::<36>().0;
        for (block, targets) in blocks.iter().zip(output.as_chunks_mut::<36>().0) {
            for (half, target) in targets.chunks_exact_mut(18).enumerate() {
                // llama.cpp ignores the sign of a scale, and reads its NaN as 0.
                let scales = [block[2 * half], block[2 * half + 1]]
                    .map(|scale| if scale == E4M3_NAN { 0 } else { scale & 0x7f });
                let bytes = &block[4 + 16 * half..][..16];
                let codes = std::array::from_fn(|i| bytes[i / 16 * 8 + i % 8] >> (i / 8 % 2 * 4) & 15);
                write_fp4_block(&scales, codes, target);
            }
        }
    }
}
