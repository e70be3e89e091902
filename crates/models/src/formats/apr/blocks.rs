//! APR's tensor types. Those that GGUF lacks are transcoded to the nearest GGUF type, with their quantized values
//! intact.

use std::ops::Range;

use half::f16;
use tokenmill_core::{
    Bytes, DType,
    transcode::{StoredRows, Transcode},
};

use crate::checkpoint::tensors::Tensor;

/// One of APR's own block formats.
#[derive(Debug)]
enum Blocks {
    Q4,
    /// One scale serves the whole tensor, and comes before its first row.
    Q8 {
        scale: f16,
    },
    /// Q4_K with each row padded to a whole number of super-blocks.
    PaddedQ4K,
}

impl Blocks {
    /// Converts one row of `columns` values. `tensor_from` gives the tensor's bytes from an offset on.
    fn convert_row<'a>(&self, tensor_from: impl Fn(usize) -> &'a [u8], row: usize, columns: usize, blocks: &mut [u8]) {
        match *self {
            Self::Q4 => from_q4(tensor_from(row * blocks.len()), blocks),
            Self::Q8 { scale } => from_q8(scale, &tensor_from(self.header_len() + row * columns)[..columns], blocks),
            Self::PaddedQ4K => from_padded_q4_k(tensor_from(row * columns.div_ceil(256) * 144), blocks),
        }
    }

    fn dtype(&self) -> DType {
        match self {
            Self::Q4 => DType::Q4_0,
            Self::Q8 { .. } => DType::Q8_0,
            Self::PaddedQ4K => DType::Q4_1,
        }
    }
}

impl Transcode for Blocks {
    fn convert(&self, stored: &StoredRows, rows: Range<usize>, output: &mut [u8]) {
        let row_bytes = output.len() / rows.len();
        let columns = row_bytes / self.dtype().block_bytes() * 32;
        for (row, blocks) in rows.zip(output.chunks_exact_mut(row_bytes)) {
            self.convert_row(|offset| stored.codes.from(offset), row, columns, blocks);
        }
    }

    fn header_len(&self) -> usize {
        if matches!(self, Self::Q8 { .. }) { 4 } else { 0 }
    }
}

/// Returns nothing if the bytes do not fit the shape.
pub(super) fn tensor(kind: u8, shape: Vec<usize>, bytes: Bytes) -> Option<Tensor> {
    let values = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len)).filter(|&count| count > 0)?;
    let columns = shape.last().copied().unwrap_or(1);
    let plain = |dtype: DType| {
        let len = dtype.bytes_for(columns)?.checked_mul(values / columns)?;
        (len == bytes.len()).then(|| Tensor::new(shape.clone(), dtype, bytes.clone()))
    };
    let (blocks, len) = match kind {
        0 => return plain(DType::F32),
        1 => return plain(DType::F16),
        30 => return plain(DType::BF16),
        14 => return plain(DType::Q6_K),
        12 if columns.is_multiple_of(256) => return plain(DType::Q4_K),
        12 => (Blocks::PaddedQ4K, columns.div_ceil(256).checked_mul(144)?.checked_mul(values / columns)?),
        8 | 128 => (Blocks::Q4, values.div_ceil(32) * 18),
        9 | 129 => {
            (Blocks::Q8 { scale: f16::from_f32(f32::from_le_bytes(*bytes.first_chunk()?)) }, values.checked_add(4)?)
        }
        3 if values.checked_mul(8) == Some(bytes.len()) => {
            return Some(floats(shape, bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32)));
        }
        3 => return None,
        _ => {
            let name = ["I32", "I64", "I8", "U8"].get(usize::from(kind).wrapping_sub(4));
            return Some(Tensor::of_unsupported_type(
                shape,
                &name.map_or(format!("number {kind}"), |&name| name.into()),
            ));
        }
    };
    if len != bytes.len() {
        return None;
    }
    let dtype = blocks.dtype();
    if columns.is_multiple_of(32) {
        return Some(Tensor::transcoded(shape, dtype, bytes, blocks));
    }
    // Rows that are not whole blocks must be dequantized. Q4_K pads each row, while Q4 and Q8 blocks run across rows.
    let run = if dtype == DType::Q4_1 { columns } else { values };
    let decode = |row: usize| {
        let mut values = vec![0.0; run.next_multiple_of(32)];
        let mut converted = vec![0; values.len() / 32 * dtype.block_bytes()];
        blocks.convert_row(|offset| &bytes[offset..], row, run, &mut converted);
        dtype.dequantize(&converted, &mut values);
        values.into_iter().take(run)
    };
    Some(floats(shape, (0..values / run).flat_map(decode)))
}

fn floats(shape: Vec<usize>, values: impl Iterator<Item = f32>) -> Tensor {
    Tensor::new(shape, DType::F32, values.flat_map(f32::to_le_bytes).collect::<Vec<_>>().into())
}

/// Byte `i` has values `2i` and `2i + 1`, where Q4_0 has `i` and `i + 16`.
fn from_q4(row: &[u8], blocks: &mut [u8]) {
    let stored = row.as_chunks::<18>().0;
    for (block, stored) in blocks.as_chunks_mut::<18>().0.iter_mut().zip(stored) {
        block[..2].copy_from_slice(&stored[..2]);
        for i in 0..8 {
            let low = stored[2 + i];
            let high = stored[10 + i];
            block[2 + 2 * i] = low & 15 | high << 4;
            block[3 + 2 * i] = low >> 4 | high & 0xf0;
        }
    }
}

/// Each block gets the tensor's scale, rounded to f16.
fn from_q8(scale: f16, row: &[u8], blocks: &mut [u8]) {
    for (block, codes) in blocks.chunks_exact_mut(34).zip(row.chunks(32)) {
        block[..2].copy_from_slice(&scale.to_le_bytes());
        block[2..2 + codes.len()].copy_from_slice(codes);
    }
}

/// Each 32 values of Q4_K have a scale and a minimum, as a block of Q4_1 does, which rounds those two to f16.
fn from_padded_q4_k(row: &[u8], blocks: &mut [u8]) {
    let stored = row.as_chunks::<144>().0;
    for (index, block) in blocks.as_chunks_mut::<20>().0.iter_mut().enumerate() {
        let stored = &stored[index / 8];
        let part = index % 8;
        let [scale, min] = DType::scale_and_min(stored, part);
        block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        block[2..4].copy_from_slice(&f16::from_f32(-min).to_le_bytes());
        let code = |i: usize| stored[16 + part / 2 * 32 + i] >> (part % 2 * 4) & 15;
        for i in 0..16 {
            block[4 + i] = code(i) | code(i + 16) << 4;
        }
    }
}
