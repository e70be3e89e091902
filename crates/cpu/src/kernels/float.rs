//! The product of rows and float weights.

use std::ops::Range;

use half::bf16;

use super::{
    Job, Layout, SHORT_LEAD,
    activations::CHUNK,
    tiles::{Ahead, Element, INTERLEAVED, Product, TILE_ROWS, interleave_row, tallest_tile},
};
use crate::{
    buffer::Shared,
    pack::{PLANE_ROWS, PLANES, STRIP},
    simd::Simd,
};

/// Copies whole tiles of rows into the order in which a product reads them, and pads them with zeros. A word takes one
/// value as it is, or two that are rounded to BF16.
///
/// # Safety
/// No other thread may be using the words of these rows.
#[inline(always)]
pub(super) unsafe fn interleave<const PER_WORD: usize>(
    floats: &[f32],
    layout: Layout,
    rows: Range<usize>,
    words: &Shared<f32>,
) {
    let layout = Layout { tile_rows: TILE_ROWS, ..layout };
    for first in rows.step_by(TILE_ROWS) {
        for chunk in (0..layout.blocks_per_row()).step_by(CHUNK) {
            let (blocks, height) = (layout.tile(first, chunk), layout.height(first));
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
pub(super) fn product<S: Simd, E: Element, const PER_WORD: usize>(simd: S, job: Job) {
    let Job { strip, input, first, outputs, finish, .. } = job;
    let (layout, count) = (Layout { tile_rows: TILE_ROWS, ..input.layout }, outputs.len());
    let words = if PER_WORD == 1 { input.floats } else { input.pairs };
    let (tall, short) = (count / tallest_tile::<S>(), count % tallest_tile::<S>());
    let tiles = tall + short.div_ceil(TILE_ROWS);
    let chunk_len = PLANE_ROWS * 32 * CHUNK * E::BYTES / (PER_WORD * E::STEPS);
    // Strips are consecutive, so what follows a chunk is nearly always wanted next. One pass needs less of a lead.
    let lead = if tiles == 1 && (count <= 2 || S::LANES == 16) { SHORT_LEAD } else { chunk_len };

    let chunks = strip.chunks(chunk_len);
    let last = chunks.len() - 1;
    for (index, weights) in chunks.enumerate() {
        let runs =
            std::array::from_fn::<_, PLANES, _>(|plane| weights.start().wrapping_add(plane * strip.stride() + lead));
        let (mut ahead, mut row) = (Ahead::new(runs, tiles), 0);
        for tile in 0..tiles {
            let rows = if tile < tall { tallest_tile::<S>() } else { TILE_ROWS.min(count - row) };
            let outputs = &mut outputs[row..row + rows];
            let product = Product {
                rows,
                rounds: weights.len() / (STRIP * E::BYTES),
                columns: STRIP,
                left: &words[layout.tile(first + row, index * CHUNK).start * 32 / PER_WORD..],
                right: weights,
                right_stride: STRIP * E::BYTES,
                result: outputs.as_flattened_mut(),
                result_stride: STRIP,
                accumulates: index > 0,
                ahead: &mut ahead,
            };
            product.run::<S, E, INTERLEAVED>(simd);
            if index == last {
                finish(row, outputs);
            }
            row += rows;
        }
    }
}
