//! APR's tensor types. Those that GGUF lacks are transcoded to the nearest GGUF type, with their quantized values
//! intact.

use half::f16;
use tokenmill_core::{Bytes, DType, Transcode};

use crate::checkpoint::tensors::Tensor;

/// Returns nothing if the bytes do not fit the shape.
pub(super) fn tensor(kind: u8, shape: Vec<usize>, bytes: Bytes) -> Option<Tensor> {
    let values = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len)).filter(|&count| count > 0)?;
    let columns = shape.last().copied().unwrap_or(1);
    let plain = |dtype: DType| Some((dtype, dtype.bytes_for(columns)?.checked_mul(values / columns)?, None));
    let (dtype, len, transcode): (_, _, Option<Transcode>) = match kind {
        0 => plain(DType::F32)?,
        1 => plain(DType::F16)?,
        30 => plain(DType::BF16)?,
        14 => plain(DType::Q6_K)?,
        12 if columns.is_multiple_of(256) => plain(DType::Q4_K)?,
        12 => (
            DType::Q4_1,
            columns.div_ceil(256).checked_mul(144)?.checked_mul(values / columns)?,
            Some(Transcode { header: 0, row: from_padded_q4_k }),
        ),
        8 | 128 => (DType::Q4_0, values.div_ceil(32) * 18, Some(Transcode { header: 0, row: from_q4 })),
        9 | 129 => (DType::Q8_0, values.checked_add(4)?, Some(Transcode { header: 4, row: from_q8 })),
        3 if values.checked_mul(8) == Some(bytes.len()) => {
            return Some(floats(shape, bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32)));
        }
        3 => return None,
        _ => {
            let name = ["I32", "I64", "I8", "U8"].get(usize::from(kind).wrapping_sub(4));
            return Some(Tensor {
                shape,
                data: Err(name.map_or(format!("number {kind}"), |&name| name.into())),
                transcode: None,
            });
        }
    };
    if len != bytes.len() {
        return None;
    }
    let Some(transcode) = transcode.filter(|_| !columns.is_multiple_of(32)) else {
        return Some(Tensor { shape, data: Ok((dtype, bytes)), transcode });
    };
    // Rows that are not whole blocks must be dequantized. Q4_K pads each row, while Q4 and Q8 blocks run across rows.
    let run = if dtype == DType::Q4_1 { columns } else { values };
    let decode = |row: usize| {
        let mut values = vec![0.0; run.next_multiple_of(32)];
        let mut blocks = vec![0; values.len() / 32 * dtype.block_bytes()];
        (transcode.row)(&bytes, [row, run], &mut blocks);
        dtype.dequantize(&blocks, &mut values);
        values.into_iter().take(run)
    };
    Some(floats(shape, (0..values / run).flat_map(decode)))
}

fn floats(shape: Vec<usize>, values: impl Iterator<Item = f32>) -> Tensor {
    Tensor {
        shape,
        data: Ok((DType::F32, values.flat_map(f32::to_le_bytes).collect::<Vec<_>>().into())),
        transcode: None,
    }
}

/// Byte `i` has values `2i` and `2i + 1`, where Q4_0 has `i` and `i + 16`.
fn from_q4(tensor: &[u8], [row, _]: [usize; 2], blocks: &mut [u8]) {
    let stored = tensor[row * blocks.len()..].as_chunks::<18>().0;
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

/// One scale serves the whole tensor. Each block gets it, rounded to f16.
fn from_q8(tensor: &[u8], [row, columns]: [usize; 2], blocks: &mut [u8]) {
    let scale = f16::from_f32(f32::from_le_bytes([tensor[0], tensor[1], tensor[2], tensor[3]]));
    for (block, codes) in blocks.chunks_exact_mut(34).zip(tensor[4 + row * columns..][..columns].chunks(32)) {
        block[..2].copy_from_slice(&scale.to_le_bytes());
        block[2..2 + codes.len()].copy_from_slice(codes);
    }
}

/// Each 32 values of Q4_K have a scale and a minimum, as a block of Q4_1 does, which rounds those two to f16.
fn from_padded_q4_k(tensor: &[u8], [row, columns]: [usize; 2], blocks: &mut [u8]) {
    let stored = tensor[row * columns.div_ceil(256) * 144..].as_chunks::<144>().0;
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
