//! The GEMM of float inputs and F32, F16 or BF16 weights.

use half::bf16;

use super::{
    GemmArgs, InputLayout, InputPart, PANEL_ROWS, PLANE_ROWS, PLANES, Panel, SHORT_PREFETCH_DISTANCE, SharedSlice,
    microkernel::{Element, INTERLEAVED, TILE_ROWS, TileGemm, TilePrefetch, interleave_row, tallest_tile},
    quantize::CHUNK,
};
use crate::simd::Simd;

/// Copies whole tiles of rows into the order in which the GEMM reads them, and pads them with zeros. A 32-bit word
/// holds `PER_WORD` values: one as it is, or two that are rounded to BF16.
///
/// # Safety
/// No other thread may be using the words of this part.
#[inline(always)]
pub(super) unsafe fn interleave<const PER_WORD: usize>(
    floats: &[f32],
    layout: InputLayout,
    part: InputPart,
    words: &SharedSlice<f32>,
) {
    let layout = InputLayout { tile_rows: TILE_ROWS, ..layout };
    for first in part.rows.clone().step_by(TILE_ROWS) {
        for chunk in part.first_blocks() {
            let blocks = layout.tile(first, chunk);
            let height = layout.height(first);
            // SAFETY: tiles do not overlap, and this one is the caller's.
            let tile = unsafe { words.part(blocks.start * 32 / PER_WORD..blocks.end * 32 / PER_WORD) };
            let mut padded = [[0.0; 32 * CHUNK]; TILE_ROWS];
            for (row, padded) in (first..first + height).zip(&mut padded) {
                let values = &floats[row * layout.columns..][chunk * 32..layout.columns.min((chunk + CHUNK) * 32)];
                match PER_WORD {
                    1 => padded[..values.len()].copy_from_slice(values),
                    _ => round_to_bf16(values, bytemuck::cast_slice_mut(padded)),
                }
            }
            if height == TILE_ROWS {
                for (k, words) in (0..32 * CHUNK).zip(tile.as_chunks_mut::<TILE_ROWS>().0) {
                    for row in 0..TILE_ROWS {
                        words[row] = padded[row][k];
                    }
                }
            } else {
                for row in 0..height {
                    interleave_row(tile, row, height, &padded[row]);
                }
            }
        }
    }
}

/// Rounds to nearest, with ties to even.
#[inline(always)]
fn round_to_bf16(values: &[f32], halves: &mut [u16]) {
    for (half, value) in halves.iter_mut().zip(values) {
        *half = bf16::from_f32(*value).to_bits();
    }
}

/// The tiles that cover so many rows.
pub(super) fn tile_count<S: Simd>(rows: usize) -> usize {
    rows / tallest_tile::<S>() + (rows % tallest_tile::<S>()).div_ceil(TILE_ROWS)
}

/// The address that is `distance` bytes into each plane.
pub(super) fn runs_at(weights: Panel, distance: usize) -> [*const u8; PLANES] {
    std::array::from_fn(|plane| weights.start().wrapping_add(plane * weights.stride() + distance))
}

/// `PER_WORD` is the number of inputs in a word, as [`interleave`] left them.
pub(super) fn gemm<S: Simd, E: Element, const PER_WORD: usize>(simd: S, mut args: GemmArgs) {
    let count = args.outputs.len();
    let tiles = tile_count::<S>(count);
    let chunk_len = PLANE_ROWS * 32 * CHUNK * E::BYTES / (PER_WORD * E::STEPS);
    // Panels are consecutive, so what follows a chunk is nearly always needed next. A single pass can prefetch closer.
    let distance = if tiles == 1 && (count <= 2 || S::LANES == 16) { SHORT_PREFETCH_DISTANCE } else { chunk_len };
    for (index, weights) in args.panel.chunks(chunk_len).enumerate() {
        let ahead = TilePrefetch::new(runs_at(weights, distance), tiles);
        multiply_chunk::<S, E, PER_WORD>(simd, weights, index, ahead, &mut args);
    }
}

/// Multiplies every row by the weights of one chunk of columns, and runs the epilogue if that is the last.
pub(super) fn multiply_chunk<S: Simd, E: Element, const PER_WORD: usize>(
    simd: S,
    weights: Panel,
    chunk: usize,
    mut ahead: TilePrefetch,
    args: &mut GemmArgs,
) {
    let layout = InputLayout { tile_rows: TILE_ROWS, ..args.input.layout };
    let words = if PER_WORD == 1 { args.input.floats } else { args.input.pairs };
    let count = args.outputs.len();
    let mut row = 0;
    while row < count {
        let rows = if count - row >= tallest_tile::<S>() { tallest_tile::<S>() } else { TILE_ROWS.min(count - row) };
        let outputs = &mut args.outputs[row..row + rows];
        let gemm = TileGemm {
            rows,
            rounds: weights.len() / (PANEL_ROWS * E::BYTES),
            columns: PANEL_ROWS,
            left: &words[layout.tile(args.first + row, chunk * CHUNK).start * 32 / PER_WORD..],
            right: weights,
            right_stride: PANEL_ROWS * E::BYTES,
            result: outputs.as_flattened_mut(),
            result_stride: PANEL_ROWS,
            accumulates: chunk > 0,
            ahead: &mut ahead,
        };
        gemm.run::<S, E, INTERLEAVED>(simd);
        if chunk + 1 == layout.chunks() {
            (args.epilogue)(row, outputs);
        }
        row += rows;
    }
}
