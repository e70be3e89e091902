//! The GEMM of float inputs and FP8 weights. Each weight is multiplied by its group's scale, and then used as an F32
//! weight would be.
//!
//! One row decodes the weights as it goes. For more, each chunk is first unpacked to F32. Both ways give the same bits.

use std::mem;

use tokenmill_core::DType;

use super::{
    GemmArgs, InputLayout, PANEL_ROWS, PLANE_ROWS, PLANES, Panel, SHORT_PREFETCH_DISTANCE, enabled,
    formats::{Chunk, Unit},
    gemm_float::{multiply_chunk, runs_at, tile_count},
    microkernel::{F32, TILE_ROWS, TilePrefetch},
    pointwise::store,
    quantize::CHUNK,
};
use crate::simd::{Simd, prefetch};

/// The columns in a chunk.
const CHUNK_COLUMNS: usize = 32 * CHUNK;

/// The floats that each plane has in an unpacked chunk.
const PLANE_FLOATS: usize = CHUNK_COLUMNS / PLANES * PANEL_ROWS;

/// The columns whose weights fill a cache line of each plane.
const LINE_COLUMNS: usize = 64 / PLANE_ROWS;

pub(super) fn gemm<S: Simd>(simd: S, dtype: DType, mut args: GemmArgs) {
    if args.outputs.len() == 1 {
        return match S::LANES {
            16 => enabled!(simd, gemv::<S, 2>(simd, dtype, args)),
            _ => enabled!(simd, gemv::<S, 4>(simd, dtype, args)),
        };
    }
    let chunk_len = chunk_len(dtype);
    let unpacked = &mut mem::take(&mut args.scratch)[..PLANES * PLANE_FLOATS];
    for (index, weights) in args.panel.chunks(chunk_len).enumerate() {
        let target = &mut *unpacked;
        let columns = enabled!(simd, unpack(simd, weights, dtype, target));
        let floats = &unpacked[..(PLANES - 1) * PLANE_FLOATS + columns / PLANES * PANEL_ROWS];
        // Each tile reads nearly four times the bytes that the next chunk has.
        let ahead = TilePrefetch::new(runs_at(weights, chunk_len), 3 * tile_count::<S>(args.outputs.len()));
        let floats = Panel::new(bytemuck::cast_slice(floats), 4 * PLANE_FLOATS);
        multiply_chunk::<S, F32, 1>(simd, floats, index, ahead, &mut args);
    }
}

/// The bytes that each plane has in a packed chunk.
fn chunk_len(dtype: DType) -> usize {
    CHUNK_COLUMNS / dtype.block_len() * dtype.block_bytes() * PLANE_ROWS
}

/// A group's scale, with the factor that [`Unit::f8_pair`] leaves out.
#[inline(always)]
fn scale_of<S: Simd>(unit: Unit<S>, dtype: DType) -> S::Floats {
    unit.simd.mul(unit.simd.reinterpret(unit.word(dtype.block_len())), unit.simd.splat(256.0))
}

/// Writes a chunk as F32 weights are packed, and returns its columns.
#[inline(always)]
fn unpack<S: Simd>(simd: S, weights: Panel, dtype: DType, unpacked: &mut [f32]) -> usize {
    let group_len = dtype.block_len();
    let groups = weights.len() / (dtype.block_bytes() * PLANE_ROWS);
    for group in 0..groups {
        for lane in (0..PANEL_ROWS).step_by(S::LANES) {
            // SAFETY: the weights hold that many groups.
            let unit = unsafe { Unit::packed(simd, Chunk { weights, dtype, indices: &[] }, group, lane) };
            let scale = scale_of(unit, dtype);
            for column in (0..group_len).step_by(PLANES) {
                let at = (group * group_len + column) / PLANES * PANEL_ROWS + lane;
                let values = [unit.f8_pair(column), unit.f8_pair(column + 2)];
                for plane in 0..PLANES {
                    store(
                        simd,
                        &mut unpacked[plane * PLANE_FLOATS + at..],
                        simd.mul(values[plane / 2][plane % 2], scale),
                    );
                }
            }
        }
    }
    groups * group_len
}

/// Multiplies one row, `N` vectors of outputs at a time.
#[inline(always)]
fn gemv<S: Simd, const N: usize>(simd: S, dtype: DType, args: GemmArgs) {
    let GemmArgs { panel, input, first, outputs, epilogue, .. } = args;
    let layout = InputLayout { tile_rows: TILE_ROWS, ..input.layout };
    let group_len = dtype.block_len();
    let unit_len = dtype.block_bytes() * PLANE_ROWS;
    for lane in (0..PANEL_ROWS).step_by(N * S::LANES) {
        let mut totals = [simd.splat(0.0); N];
        for (chunk, weights) in panel.chunks(chunk_len(dtype)).enumerate() {
            let inputs = &input.floats[32 * layout.tile(first, chunk * CHUNK).start..];
            for (group, inputs) in inputs.chunks_exact(group_len).take(weights.len() / unit_len).enumerate() {
                // SAFETY: the weights hold that many groups, and the lanes are inside the panel.
                let mut units = [unsafe { Unit::packed(simd, Chunk { weights, dtype, indices: &[] }, group, lane) }; N];
                let mut scales = [simd.splat(0.0); N];
                for n in 0..N {
                    // SAFETY: as above.
                    units[n] = unsafe {
                        Unit::packed(simd, Chunk { weights, dtype, indices: &[] }, group, lane + n * S::LANES)
                    };
                    scales[n] = scale_of(units[n], dtype);
                }
                let ahead = runs_at(weights, group * unit_len + SHORT_PREFETCH_DISTANCE);
                for (line, inputs) in inputs.as_chunks::<LINE_COLUMNS>().0.iter().enumerate() {
                    for pair in 0..LINE_COLUMNS / 2 {
                        prefetch(ahead[pair].wrapping_add(64 * line));
                        for n in 0..N {
                            let values = units[n].f8_pair(line * LINE_COLUMNS + 2 * pair);
                            for index in 0..2 {
                                let weight = simd.mul(values[index], scales[n]);
                                totals[n] = simd.mul_add(simd.splat(inputs[2 * pair + index]), weight, totals[n]);
                            }
                        }
                    }
                }
            }
        }
        for n in 0..N {
            store(simd, &mut outputs[0][lane + n * S::LANES..], totals[n]);
        }
    }
    epilogue(0, outputs);
}
