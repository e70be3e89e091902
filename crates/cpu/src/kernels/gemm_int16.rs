//! The GEMM of float weights and inputs that have both been quantized to 16-bit integers (W16A16), which x86 multiplies
//! twice as fast as floats.
//!
//! Each chunk of 256 columns of each row has its own scale. It is chosen as for the queries and keys of attention, so
//! that no sum can overflow 32 bits. The error is about that of rounding both operands to F16.
//!
//! A row of weights has its integers, two to a word, and then the scale of each chunk.

use super::{
    GemmArgs, HeadRole, InputLayout, InputPart, PANEL_ROWS, PLANE_ROWS, PLANES, SharedSlice, enabled,
    flash_attention::quantize_head,
    gemm_float::{runs_at, tile_count},
    microkernel::{INTERLEAVED, TILE_ROWS, TileGemm, TilePrefetch, WeightShortPairs, interleave_row, tallest_tile},
    pointwise::{load, store},
    quantize::CHUNK,
};
use crate::simd::Simd;

/// The columns that share a scale.
pub(crate) const INT16_GROUP: usize = 32 * CHUNK;

/// Quantizes whole tiles of rows, in the order in which the GEMM reads them. The scales go by chunk, and then by row.
///
/// # Safety
/// No other thread may be using the words and scales of this part.
#[inline(always)]
pub(super) unsafe fn quantize<S: Simd>(
    simd: S,
    floats: &[f32],
    layout: InputLayout,
    part: InputPart,
    words: &SharedSlice<f32>,
    scales: &SharedSlice<f32>,
) {
    let layout = InputLayout { tile_rows: TILE_ROWS, ..layout };
    for first in part.rows.clone().step_by(TILE_ROWS) {
        let height = layout.height(first);
        for chunk in part.chunks.clone() {
            let blocks = layout.tile(first, chunk * CHUNK);
            let first_scale = chunk * layout.rows + first;
            // SAFETY: tiles do not overlap, and this one is the caller's.
            let (tile, scales) = unsafe {
                (words.part(blocks.start * 16..blocks.end * 16), scales.part(first_scale..first_scale + height))
            };
            let columns = chunk * INT16_GROUP..layout.columns.min((chunk + 1) * INT16_GROUP);
            let mut rows = [[0.0f32; INT16_GROUP / 2]; TILE_ROWS];
            for row in 0..height {
                let values = &floats[(first + row) * layout.columns..][columns.clone()];
                scales[row] =
                    quantize_head(simd, HeadRole::Query, false, values, bytemuck::cast_slice_mut(&mut rows[row]));
            }
            if height == TILE_ROWS {
                for (k, words) in (0..INT16_GROUP / 2).zip(tile.as_chunks_mut::<TILE_ROWS>().0) {
                    for row in 0..TILE_ROWS {
                        words[row] = rows[row][k];
                    }
                }
            } else {
                for row in 0..height {
                    interleave_row(tile, row, height, &rows[row]);
                }
            }
        }
    }
}

pub(super) fn gemm<S: Simd>(simd: S, args: GemmArgs) {
    let GemmArgs { panel, input, first, outputs, scratch, epilogue } = args;
    let layout = InputLayout { tile_rows: TILE_ROWS, ..input.layout };
    let count = outputs.len();
    let chunk_len = PLANE_ROWS * 2 * INT16_GROUP;
    let scales_start = PLANE_ROWS * 2 * 32 * layout.blocks_per_row();
    for (chunk, weights) in panel.chunks(chunk_len).take(layout.chunks()).enumerate() {
        let weight_scales = &panel.plane(chunk % PLANES)[scales_start + chunk / PLANES * 4 * PANEL_ROWS..];
        let weight_scales: [f32; PANEL_ROWS] = bytemuck::pod_read_unaligned(&weight_scales[..4 * PANEL_ROWS]);
        let mut ahead = TilePrefetch::new(runs_at(weights, chunk_len), tile_count::<S>(count));
        let mut row = 0;
        while row < count {
            let rows =
                if count - row >= tallest_tile::<S>() { tallest_tile::<S>() } else { TILE_ROWS.min(count - row) };
            let sums = &mut scratch[..rows * PANEL_ROWS];
            let gemm = TileGemm {
                rows,
                rounds: layout.depth(chunk * CHUNK) * 16 / PLANES,
                columns: PANEL_ROWS,
                left: &input.shorts[layout.tile(first + row, chunk * CHUNK).start * 16..],
                right: weights,
                right_stride: 4 * PANEL_ROWS,
                result: sums,
                result_stride: PANEL_ROWS,
                accumulates: false,
                ahead: &mut ahead,
            };
            gemm.run::<S, WeightShortPairs, INTERLEAVED>(simd);

            let outputs = &mut outputs[row..row + rows];
            let input_scales = &input.short_scales[chunk * layout.rows + first + row..];
            let (totals, sums, weight_scales) = (&mut *outputs, sums.as_chunks().0, &weight_scales);
            enabled!(simd, add_scaled(simd, sums, input_scales, weight_scales, chunk > 0, totals));
            if chunk + 1 == layout.chunks() {
                epilogue(row, outputs);
            }
            row += rows;
        }
    }
}

/// Converts the integer sums of one chunk to floats, and adds them to the `totals` of any earlier chunks.
#[inline(always)]
fn add_scaled<S: Simd>(
    simd: S,
    sums: &[[f32; PANEL_ROWS]],
    input_scales: &[f32],
    weight_scales: &[f32; PANEL_ROWS],
    accumulates: bool,
    totals: &mut [[f32; PANEL_ROWS]],
) {
    for ((totals, sums), &input_scale) in totals.iter_mut().zip(sums).zip(input_scales) {
        for at in (0..PANEL_ROWS).step_by(S::LANES) {
            let scale = simd.mul(load(simd, &weight_scales[at..]), simd.splat(input_scale));
            let earlier = if accumulates { load(simd, &totals[at..]) } else { simd.splat(0.0) };
            let sum = simd.convert(simd.bits(load(simd, &sums[at..])));
            store(simd, &mut totals[at..], simd.mul_add(sum, scale, earlier));
        }
    }
}
