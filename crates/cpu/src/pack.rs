//! Rearranges weights so that one load gives the same field of many outputs.
//!
//! A strip holds [`STRIP`] rows. A field of `w` bytes at offset `o` of row `r` moves to `o × STRIP + r × w`. Nothing is
//! widened or rounded, so a packed matrix is the size of the file's, and the layout suits every instruction set.

use std::ops::Range;

use tokenmill_core::{DType, Weight};

/// The rows, and so outputs, in a strip. The last strip of a matrix is padded with zeros.
pub(crate) const STRIP: usize = 32;

/// Where a packed weight lies in the segment's arena.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub dtype: DType,
    pub rows: usize,
    row_bytes: usize,
    start: usize,
}

impl Matrix {
    pub fn new(weight: &Weight, start: usize) -> Self {
        Self { dtype: weight.dtype(), rows: weight.rows(), row_bytes: weight.row_bytes(), start }
    }

    pub fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP)
    }

    /// The part of the arena that holds these strips.
    pub fn bytes(&self, strips: Range<usize>) -> Range<usize> {
        self.start + strips.start * STRIP * self.row_bytes..self.start + strips.end * STRIP * self.row_bytes
    }

    /// Restores one row as the file had it, so that a tied embedding needs no second copy of the table.
    pub fn unpack_row<'a>(&self, arena: &[u8], row: usize, bytes: &'a mut [u8]) -> &'a [u8] {
        let (strip, lane) = (&arena[self.bytes(row / STRIP..row / STRIP + 1)], row % STRIP);
        let bytes = &mut bytes[..self.row_bytes];
        for (range, width) in fields(self.dtype, self.row_bytes) {
            for at in range.step_by(width) {
                bytes[at..at + width].copy_from_slice(&strip[at * STRIP + lane * width..][..width]);
            }
        }
        for at in fifth_bits(self.dtype, self.row_bytes) {
            for word in bytes[at..at + 4].as_chunks_mut().0 {
                let spread = u32::from_le_bytes(*word);
                *word = (0..32).fold(0, |bits, i| bits | (spread >> (i % 4 * 8 + i / 4) & 1) << i).to_le_bytes();
            }
        }
        bytes
    }
}

/// The runs of equally wide fields in a row, with that width. Codes move four bytes at a time, as a byte product takes
/// them; scales move one at a time.
fn fields(dtype: DType, row_bytes: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    // Each entry is the length of a run and the width of its fields. Floats go in runs of a cache line.
    let runs: &[(usize, usize)] = match dtype {
        DType::F32 => &[(64, 4)],
        DType::F16 | DType::BF16 => &[(64, 2)],
        DType::Q8_0 => &[(2, 2), (32, 4)],
        DType::Q4_0 | DType::IQ4_NL => &[(2, 2), (16, 4)],
        DType::Q4_1 => &[(4, 2), (16, 4)],
        DType::Q5_0 => &[(2, 2), (20, 4)],
        DType::Q5_1 => &[(4, 2), (20, 4)],
        DType::Q2_K => &[(80, 4), (4, 2)],
        DType::Q3_K => &[(108, 4), (2, 2)],
        DType::Q4_K => &[(4, 2), (140, 4)],
        DType::Q5_K => &[(4, 2), (172, 4)],
        DType::Q6_K => &[(192, 4), (16, 1), (2, 2)],
        DType::IQ4_XS => &[(4, 2), (132, 4)],
        DType::MXFP4 => &[(1, 1), (16, 4)],
    };
    runs.iter().cycle().scan(0, move |at: &mut usize, &(len, width)| {
        let start = std::mem::replace(at, *at + len);
        (start < row_bytes).then(|| (start..row_bytes.min(start + len), width))
    })
}

/// The offsets in a row of the words that hold the fifth bit of 32 codes. Packing moves the bit of code `4q + b` to bit
/// `q` of byte `b`, where a shift and a mask can reach it.
fn fifth_bits(dtype: DType, row_bytes: usize) -> impl Iterator<Item = usize> {
    let first = match dtype {
        DType::Q5_0 => 2,
        DType::Q5_1 => 4,
        _ => row_bytes,
    };
    (first..row_bytes).step_by(dtype.block_bytes())
}

/// Packs the strip that starts at row `first` into zeroed memory. `scratch` holds a strip.
pub(crate) fn pack_strip(weight: &Weight, first: usize, strip: &mut [u8], scratch: &mut [u8]) {
    let row_bytes = weight.row_bytes();
    let mut rows: [&[u8]; STRIP] = [&[]; STRIP];
    let count = STRIP.min(weight.rows() - first);
    for (lane, scratch) in scratch.chunks_mut(row_bytes).take(count).enumerate() {
        rows[lane] = weight.row(first + lane, scratch);
    }
    for (range, width) in fields(weight.dtype(), row_bytes) {
        let packed = &mut strip[range.start * STRIP..range.end * STRIP];
        match width {
            1 => transpose::<1>(&rows[..count], range, packed),
            2 => transpose::<2>(&rows[..count], range, packed),
            _ => transpose::<4>(&rows[..count], range, packed),
        }
    }
    for at in fifth_bits(weight.dtype(), row_bytes) {
        for word in strip[at * STRIP..(at + 4) * STRIP].as_chunks_mut().0 {
            let bits = u32::from_le_bytes(*word);
            *word = [0, 1, 2, 3].map(|byte| {
                let x = bits >> byte & 0x1111_1111;
                let x = (x | x >> 3) & 0x0303_0303;
                let x = (x | x >> 6) & 0x000f_000f;
                (x | x >> 12) as u8
            });
        }
    }
}

fn transpose<const WIDTH: usize>(rows: &[&[u8]], range: Range<usize>, packed: &mut [u8]) {
    let packed = packed.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<STRIP>().0;
    for (lane, row) in rows.iter().enumerate().take(STRIP) {
        for (lanes, field) in packed.iter_mut().zip(row[range.clone()].as_chunks().0) {
            lanes[lane] = *field;
        }
    }
}
