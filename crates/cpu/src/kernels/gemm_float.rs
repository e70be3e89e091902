//! The GEMM of float inputs and F32, F16 or BF16 weights.

use half::bf16;

use super::{
    GemmArgs, InputLayout, InputPart, PANEL_ROWS, PLANE_ROWS, PLANES, SHORT_PREFETCH_DISTANCE, SharedSlice,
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

/// `PER_WORD` is the number of inputs in a word, as [`interleave`] left them.
pub(super) fn gemm<S: Simd, E: Element, const PER_WORD: usize>(simd: S, args: GemmArgs) {
    let GemmArgs { panel, input, first, outputs, epilogue, .. } = args;
    let layout = InputLayout { tile_rows: TILE_ROWS, ..input.layout };
    let count = outputs.len();
    let words = if PER_WORD == 1 { input.floats } else { input.pairs };
    let tall_tiles = count / tallest_tile::<S>();
    let leftover_rows = count % tallest_tile::<S>();
    let tiles = tall_tiles + leftover_rows.div_ceil(TILE_ROWS);
    let chunk_len = PLANE_ROWS * 32 * CHUNK * E::BYTES / (PER_WORD * E::STEPS);
    // Panels are consecutive, so what follows a chunk is nearly always needed next. A single pass can prefetch closer.
    let distance = if tiles == 1 && (count <= 2 || S::LANES == 16) { SHORT_PREFETCH_DISTANCE } else { chunk_len };

    let chunks = panel.chunks(chunk_len);
    let last = chunks.len() - 1;
    for (index, weights) in chunks.enumerate() {
        let runs = std::array::from_fn::<_, PLANES, _>(|plane| {
            weights.start().wrapping_add(plane * panel.stride() + distance)
        });
        let mut ahead = TilePrefetch::new(runs, tiles);
        let mut row = 0;
        for tile in 0..tiles {
            let rows = if tile < tall_tiles { tallest_tile::<S>() } else { TILE_ROWS.min(count - row) };
            let outputs = &mut outputs[row..row + rows];
            let gemm = TileGemm {
                rows,
                rounds: weights.len() / (PANEL_ROWS * E::BYTES),
                columns: PANEL_ROWS,
                left: &words[layout.tile(first + row, index * CHUNK).start * 32 / PER_WORD..],
                right: weights,
                right_stride: PANEL_ROWS * E::BYTES,
                result: outputs.as_flattened_mut(),
                result_stride: PANEL_ROWS,
                accumulates: index > 0,
                ahead: &mut ahead,
            };
            gemm.run::<S, E, INTERLEAVED>(simd);
            if index == last {
                epilogue(row, outputs);
            }
            row += rows;
        }
    }
}
