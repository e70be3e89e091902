//! Quantizes the input of a quantized GEMM to 8 bits, in blocks of 32 values that each have their own scale.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{
    SharedSlice,
    block_dot::MAX_TILE_ROWS,
    gemm_amx::MIN_AMX_ROWS,
    pointwise::{load, round},
};
use crate::simd::{ByteProduct, Simd};

/// The blocks in a chunk. A GEMM works through the columns one chunk at a time, so that those weights stay in the L1
/// cache.
pub(super) const CHUNK: usize = 8;

/// 32 quantized inputs of one row. Like ggml's `block_q8_1`, it carries the sums that offset weights need.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q8Block {
    /// Signed bytes from -127 to 127, four to a word.
    pub(super) quads: [i32; 8],
    pub(super) scale: f32,
    /// Minus the sum of the inputs after quantization: for each half, then for the whole.
    pub(super) negated_totals: [f32; 3],
    /// Minus the sum of the bytes, as a partial sum of the instruction set: for each half, then for the whole.
    pub(super) negated_sums: [i32; 3],
    /// Minus 128 times the sum of the bytes, which cancels the 128 added to signed codes to make them unsigned.
    pub(super) sign_correction: i32,
}

/// What the scale of a block keeps within the range of a byte. Each bound includes those before it.
///
/// AVX2 sums the products of each pair of bytes in 16 bits, so the tighter the bound, the more quads it can add up before
/// it must widen the sums. The other instruction sets use the same bound, so that they all give the same bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InputBound {
    /// Each value.
    Values,
    /// The sum of each pair, which lets codes have a full 8 bits.
    Pairs,
    /// The sum of the positive values, and that of the negative ones, in the same pair of two neighbouring quads. This is
    /// still finer than the one scale for 256 values that llama.cpp uses with most of the types that need it.
    TwoPairs,
}

/// The shape of a prepared input. Its blocks are ordered as a GEMM reads them: by chunk, then tile, then block, then
/// row.
#[derive(Clone, Copy)]
pub(crate) struct InputLayout {
    pub rows: usize,
    pub columns: usize,
    pub tile_rows: usize,
    pub bound: InputBound,
}

/// A part of an input that one task prepares.
#[derive(Clone)]
pub(crate) struct InputPart {
    /// Whole tiles.
    pub rows: Range<usize>,
    /// The indices of chunks of columns.
    pub chunks: Range<usize>,
}

impl InputPart {
    /// The first block of each chunk.
    pub(super) fn first_blocks(&self) -> impl Iterator<Item = usize> {
        self.chunks.clone().map(|chunk| chunk * CHUNK)
    }
}

impl InputLayout {
    /// The layout of so many rows, in tiles that suit their number.
    pub fn with_rows(self, rows: usize) -> Self {
        let tile_rows = if rows < MIN_AMX_ROWS { self.tile_rows.min(MAX_TILE_ROWS) } else { self.tile_rows };
        Self { rows, tile_rows, ..self }
    }

    /// The chunks in a row.
    pub fn chunks(&self) -> usize {
        self.blocks_per_row().div_ceil(CHUNK)
    }

    pub(super) fn blocks_per_row(&self) -> usize {
        self.columns.div_ceil(32)
    }

    /// The rows in the tile that starts at `row`.
    pub(super) fn height(&self, row: usize) -> usize {
        self.tile_rows.min(self.rows - row)
    }

    /// The blocks in the chunk that starts at `block`.
    pub(super) fn depth(&self, block: usize) -> usize {
        CHUNK.min(self.blocks_per_row() - block)
    }

    /// The indices of the blocks in one tile of one chunk, given the tile's first row and the chunk's first block.
    pub(super) fn tile(&self, row: usize, block: usize) -> Range<usize> {
        let start = block * self.rows + row * self.depth(block);
        start..start + self.height(row) * self.depth(block)
    }
}

/// # Safety
/// No other thread may be using the blocks of this part.
#[inline(always)]
pub(super) unsafe fn quantize<S: Simd>(
    simd: S,
    floats: &[f32],
    layout: InputLayout,
    part: InputPart,
    blocks: &SharedSlice<Q8Block>,
) {
    for first in part.rows.clone().step_by(layout.tile_rows) {
        let height = layout.height(first);
        for chunk in part.first_blocks() {
            // SAFETY: tiles do not overlap, and this one is the caller's.
            let tile = unsafe { blocks.part(layout.tile(first, chunk)) };
            for row in 0..height {
                let values =
                    &floats[(first + row) * layout.columns + chunk * 32..].as_chunks().0[..layout.depth(chunk)];
                // Each stage covers all the blocks, since one block's dependency chain is too long for the CPU to
                // overlap with the next.
                let mut largest = [0.0; CHUNK];
                for (largest, values) in largest.iter_mut().zip(values) {
                    *largest = magnitude(values, layout.bound);
                }
                let mut scales = largest;
                let mut inverses = largest;
                for i in 0..CHUNK {
                    scales[i] = largest[i] / 127.0;
                    inverses[i] = 127.0 / largest[i].max(1e-30);
                }
                let mut bytes = [[0u8; 32]; CHUNK];
                for ((bytes, values), inverse) in bytes.iter_mut().zip(values).zip(inverses) {
                    for i in (0..32).step_by(S::LANES) {
                        let integers = round(simd, simd.mul(load(simd, &values[i..]), simd.splat(inverse)));
                        // SAFETY: 32 is a multiple of the number of lanes.
                        unsafe { simd.store_i8(bytes[i..].as_mut_ptr(), integers) };
                    }
                }
                for block in 0..values.len() {
                    tile[block * height + row] = with_sums::<S>(bytes[block], scales[block]);
                }
            }
        }
    }
}

/// The largest magnitude of all that `bound` covers.
#[inline(always)]
fn magnitude(values: &[f32; 32], bound: InputBound) -> f32 {
    // Magnitudes order like their bits, and a NaN outranks them all, so it reaches the scale and is not lost.
    let mut largest = 0;
    match bound {
        InputBound::Values => {
            for value in values {
                largest = largest.max(value.abs().to_bits());
            }
        }
        InputBound::Pairs => {
            for i in 0..32 {
                largest = largest.max(values[i].abs().to_bits()).max((values[i] + values[i ^ 1]).abs().to_bits());
            }
        }
        InputBound::TwoPairs => {
            for i in 0..32 {
                let four = [values[i], values[i ^ 1], values[i ^ 4], values[i ^ 5]];
                let sum = (four[0] + four[1]) + (four[2] + four[3]);
                let magnitudes = (four[0].abs() + four[1].abs()) + (four[2].abs() + four[3].abs());
                largest = largest.max((0.5 * (magnitudes + sum.abs())).abs().to_bits());
            }
        }
    }
    f32::from_bits(largest)
}

/// Makes a block from its bytes and scale, adding the bytes several at a time within 64-bit words.
#[inline(always)]
fn with_sums<S: Simd>(bytes: [u8; 32], scale: f32) -> Q8Block {
    // For each half, the sums of the first and of the second pair of bytes of its quads.
    let words: [u64; 4] = bytemuck::cast(bytes);
    let mut halves = [[0; 2]; 2];
    for half in 0..2 {
        let mut pairs = 0;
        for word in [words[2 * half], words[2 * half + 1]] {
            let raised = word ^ 0x8080_8080_8080_8080;
            pairs += (raised & 0x00ff_00ff_00ff_00ff) + (raised >> 8 & 0x00ff_00ff_00ff_00ff);
        }
        pairs += pairs >> 32;
        halves[half] = [i32::from(pairs as u16) - 8 * 128, i32::from((pairs >> 16) as u16) - 8 * 128];
    }
    let whole = [halves[0][0] + halves[1][0], halves[0][1] + halves[1][1]];
    let negated = |[first, second]: [i32; 2]| match S::BYTE_PRODUCT {
        ByteProduct::UnsignedPairs => -first & 0xffff | -second << 16,
        _ => -first - second,
    };
    let negated_total = |[first, second]: [i32; 2]| -scale * (first + second) as f32;
    Q8Block {
        quads: bytemuck::cast(bytes),
        scale,
        negated_totals: [negated_total(halves[0]), negated_total(halves[1]), negated_total(whole)],
        negated_sums: [negated(halves[0]), negated(halves[1]), negated(whole)],
        sign_correction: -128 * (whole[0] + whole[1]),
    }
}
