//! The GEMM of 8-bit inputs and quantized weights, blocked into chunks of columns and tiles of rows.
//!
//! With few rows, as in decoding, tiles decode the packed weights as they go. With many, each chunk is first unpacked
//! to one byte per weight, so that all its tiles share that work. Both ways give the same bits.

use std::hint::black_box;

use tokenmill_core::DType;

use super::{
    Epilogue, GemmArgs, PANEL_ROWS, PLANE_ROWS, Panel, PanelOutputs, Q8Block, SHORT_PREFETCH_DISTANCE,
    block_dot::{BlockPrefetch, MAX_TILE_ROWS, add_block, operand},
    enabled,
    formats::{Chunk, Format, INDEX_SCRATCH, MINS, SCALES, UNPACKED_LEN, join_indices, unit_blocks, unit_len},
    gemm_amx::{AMX_SCRATCH, AmxTiles},
    pointwise::{load, store},
    quantize::CHUNK,
    unroll,
};
use crate::simd::{Amx, Simd};

/// The scratch memory that an unpacked chunk takes.
const UNPACKED_FLOATS: usize = CHUNK * UNPACKED_LEN / 4;

/// The scratch memory that a GEMM needs.
pub(crate) const GEMM_SCRATCH: usize = UNPACKED_FLOATS + INDEX_SCRATCH + AMX_SCRATCH;

/// The prefetch distance in each plane, in bytes, for a single tile with AVX-512. Such a tile is through a chunk before
/// the next has arrived from memory.
const LONG_PREFETCH_DISTANCE: usize = 3456;

/// The rows in a full tile. Each needs two registers for integer sums, and with 32 registers gets two more for totals.
pub(super) const fn tile_rows<S: Simd>() -> usize {
    match S::REGISTERS {
        32.. => MAX_TILE_ROWS,
        16.. => 4,
        _ => 1,
    }
}

/// The vectors in a tile of this many rows.
const fn tile_vectors<S: Simd, F: Format>(rows: usize) -> usize {
    match rows {
        1 if F::HAS_NARROW_TILES => 1,
        // With AVX-512, a row of a K-quant takes less time in two passes of one vector than in one pass of two.
        1 if S::LANES == 16 && F::HAS_TALL_TILES && F::BLOCKS == 8 => 1,
        1 if S::LANES < 16 && S::REGISTERS >= 16 => 4,
        _ => 2,
    }
}

/// Whether a tile's totals are kept in memory. With 16 registers the compiler would spill some of them anyway, in a way
/// that costs Q4_0 5%. The types that update a total twice for each block do better with the compiler's choice.
const fn spills_totals<S: Simd, F: Format>(rows: usize) -> bool {
    S::REGISTERS == 16 && rows == tile_rows::<S>() && F::GROUPS == 1 && !F::HAS_MIN
}

/// How many passes such a tile needs to cover a panel's outputs.
const fn passes<S: Simd, F: Format>(rows: usize) -> usize {
    PANEL_ROWS / (tile_vectors::<S, F>(rows) * S::LANES)
}

/// The bytes of each plane that hold one block, on average.
const fn block_len<F: Format>() -> usize {
    PLANE_ROWS * F::BYTES / F::BLOCKS
}

/// The cache lines of each plane to prefetch per block, when the unpacking and at least two tiles share the
/// prefetching.
const fn unpacked_lines<S: Simd, F: Format>() -> usize {
    if F::GROUPS == 2 && F::OFFSET >= 32 && S::LANES == 16 { 2 } else { 1 }
}

pub(super) fn gemm<S: Simd, F: Format>(simd: S, dtype: DType, args: GemmArgs) {
    let GemmArgs { panel, input, first, outputs, scratch, epilogue } = args;
    let layout = input.layout;
    let tiles = outputs.len().div_ceil(layout.tile_rows);
    let passes = passes::<S, F>(outputs.len());
    // Only an input that is laid out for AMX has taller tiles.
    let amx = simd.amx().filter(|_| layout.tile_rows > MAX_TILE_ROWS);
    // Codes that are bytes already gain little from being unpacked.
    let direct_tiles = if F::BYTES > 32 * F::BLOCKS { 4 } else { 1 };
    let unpacks = amx.is_some() || if F::HAS_TALL_TILES { tiles > direct_tiles } else { outputs.len() > 1 };
    let (unpacked, scratch) = scratch.split_at_mut(UNPACKED_FLOATS);
    let (indices, scratch) = scratch.split_at_mut(INDEX_SCRATCH);
    let unpacked: &mut [u8] = bytemuck::cast_slice_mut(unpacked);
    let chunk_len = CHUNK / unit_blocks::<F>(dtype) * unit_len::<F>(dtype);
    // Panels are consecutive, so what follows a chunk is nearly always needed next. A single pass can prefetch closer.
    let distance = match (tiles, passes) {
        (1, _) if S::LANES == 16 && F::HAS_TALL_TILES => chunk_len.max(LONG_PREFETCH_DISTANCE),
        (1, 1) => unit_len::<F>(dtype).max(SHORT_PREFETCH_DISTANCE),
        _ => chunk_len,
    };
    let step = chunk_len.div_ceil(CHUNK * (tiles * passes + usize::from(unpacks)));

    let chunks = panel.chunks(chunk_len);
    let last = chunks.len() - 1;
    for (index, weights) in chunks.enumerate() {
        let mut ahead = BlockPrefetch { next: weights.start().wrapping_add(distance), stride: panel.stride(), step };
        let mut chunk = Chunk { weights, dtype, indices: &[] };
        if const { F::WIDE_INDEX_WORDS > 0 } {
            let target = &mut *indices;
            enabled!(simd, join_indices::<S, F>(simd, chunk, target));
            chunk.indices = indices;
        }
        if unpacks {
            let target = &mut *unpacked;
            ahead = enabled!(simd, unpack::<S, F>(simd, chunk, target, ahead));
            chunk.weights = Panel::new(unpacked, 0);
        }
        let depth = layout.depth(index * CHUNK);
        let whole = outputs.len() / layout.tile_rows * layout.tile_rows;
        for rows in [0..whole, whole..outputs.len()].into_iter().filter(|rows| !rows.is_empty()) {
            let tiles = Tiles {
                chunk,
                inputs: &input.blocks[layout.tile(first + rows.start, index * CHUNK).start..][..rows.len() * depth],
                outputs: &mut outputs[rows.clone()],
                first: rows.start,
                accumulates: index > 0,
                epilogue: if index == last { Some(&mut *epilogue) } else { None },
                ahead,
            };
            let height = layout.tile_rows.min(rows.len());
            ahead = match amx {
                Some(amx) if const { S::MAY_HAVE_AMX } => {
                    tiles.run_on_amx::<S, F::Unpacked>(simd, amx, height, scratch)
                }
                _ if unpacks => tiles.run::<S, F::Unpacked>(simd, height),
                _ => tiles.run::<S, F>(simd, height),
            };
        }
    }
}

/// Decodes a chunk of weights into [`Format::Unpacked`] blocks. Returns how far the prefetching got.
#[inline(always)]
fn unpack<S: Simd, F: Format>(simd: S, chunk: Chunk, unpacked: &mut [u8], mut ahead: BlockPrefetch) -> BlockPrefetch {
    let Chunk { weights, dtype, .. } = chunk;
    // The unpacked format may have a larger offset.
    let raise = simd.splat_int((F::Unpacked::OFFSET - F::OFFSET) as i32 * 0x0101_0101);
    let mut targets = unpacked.chunks_exact_mut(UNPACKED_LEN);
    for index in 0..weights.len() / unit_len::<F>(dtype) {
        for (block, target) in (0..unit_blocks::<F>(dtype)).zip(&mut targets) {
            for quad in 0..8 {
                ahead.fetch(unpacked_lines::<S, F>(), quad);
            }
            ahead.advance();
            for lane in (0..PANEL_ROWS).step_by(S::LANES) {
                // SAFETY: the weights hold that many units, and the fields that are written lie inside `target`.
                unsafe {
                    let unit = F::unit(simd, chunk, index, lane);
                    let target = target.as_mut_ptr().add(4 * lane);
                    // All quads are decoded before any is stored, so that the compiler can share their work.
                    let mut quads = [raise; 8];
                    unroll!(S, quad in 0..8, {
                        quads[quad] = simd.add_int(F::codes(unit, block, quad), raise);
                    });
                    unroll!(S, quad in 0..8, {
                        let codes = if S::MATRIX_PRODUCT {
                            simd.zip([quads[quad & 6], quads[quad | 1]])[quad % 2]
                        } else {
                            operand::<S, F>(simd, quads[quad])
                        };
                        simd.store(target.add(4 * quad * PANEL_ROWS), simd.reinterpret(codes));
                    });
                    for group in 0..F::GROUPS {
                        simd.store(target.add((SCALES + 4 * group) * PANEL_ROWS), F::scale(unit, block, group));
                        if F::HAS_MIN {
                            simd.store(target.add((MINS + 4 * group) * PANEL_ROWS), F::min(unit, block, group));
                        }
                    }
                }
            }
        }
    }
    ahead
}

/// Tiles of equal height on one chunk.
struct Tiles<'a, 'b> {
    chunk: Chunk<'a>,
    inputs: &'a [Q8Block],
    outputs: &'a mut [PanelOutputs],
    /// The index of the first of `outputs` among all those of the GEMM.
    first: usize,
    accumulates: bool,
    epilogue: Option<&'a mut Epilogue<'b>>,
    ahead: BlockPrefetch,
}

impl Tiles<'_, '_> {
    /// Returns how far the prefetching got.
    #[inline(always)]
    fn run<S: Simd, F: Format>(self, simd: S, height: usize) -> BlockPrefetch {
        match height {
            2 if const { F::HAS_TALL_TILES && tile_rows::<S>() >= 2 } => {
                enabled!(simd, self.of_shape::<S, F, 2, 2>(simd))
            }
            3 if const { F::HAS_TALL_TILES && tile_rows::<S>() >= 3 } => {
                enabled!(simd, self.of_shape::<S, F, 3, 2>(simd))
            }
            4 if const { F::HAS_TALL_TILES && tile_rows::<S>() >= 4 } => {
                enabled!(simd, self.of_shape::<S, F, 4, 2>(simd))
            }
            5 if const { F::HAS_TALL_TILES && tile_rows::<S>() >= 5 } => {
                enabled!(simd, self.of_shape::<S, F, 5, 2>(simd))
            }
            6 if const { F::HAS_TALL_TILES && tile_rows::<S>() >= 6 } => {
                enabled!(simd, self.of_shape::<S, F, 6, 2>(simd))
            }
            _ if const { tile_vectors::<S, F>(1) == 1 } => enabled!(simd, self.of_shape::<S, F, 1, 1>(simd)),
            _ if const { tile_vectors::<S, F>(1) == 4 } => enabled!(simd, self.of_shape::<S, F, 1, 4>(simd)),
            _ => enabled!(simd, self.of_shape::<S, F, 1, 2>(simd)),
        }
    }

    /// As [`Self::run`].
    fn run_on_amx<S: Simd, F: Format>(
        self,
        simd: S,
        amx: impl Amx,
        height: usize,
        scratch: &mut [f32],
    ) -> BlockPrefetch {
        let Self { chunk, inputs, outputs, first, accumulates, epilogue, ahead } = self;
        let tiles = AmxTiles { chunk, inputs, outputs, height, accumulates, scratch };
        let ahead = enabled!(simd, tiles.run::<S, F>(simd, amx, ahead));
        if let Some(epilogue) = epilogue {
            for (tile, outputs) in outputs.chunks_mut(height).enumerate() {
                epilogue(first + tile * height, outputs);
            }
        }
        ahead
    }

    #[inline(always)]
    fn of_shape<S: Simd, F: Format, const M: usize, const N: usize>(self, simd: S) -> BlockPrefetch {
        let Self { chunk, inputs, outputs, first, accumulates, mut epilogue, mut ahead } = self;
        let depth = inputs.len() / outputs.len();
        assert!(depth / unit_blocks::<F>(chunk.dtype) * unit_len::<F>(chunk.dtype) <= chunk.weights.len());
        let tiles = outputs.as_chunks_mut::<M>().0.iter_mut().zip(inputs.as_chunks::<M>().0.chunks(depth));
        for (tile, (outputs, inputs)) in tiles.enumerate() {
            for pass in 0..PANEL_ROWS / (N * S::LANES) {
                let lane = pass * N * S::LANES;
                let mut totals = [[simd.splat(0.0); N]; M];
                if accumulates {
                    for m in 0..M {
                        for n in 0..N {
                            totals[m][n] = load(simd, &outputs[m][lane + n * S::LANES..]);
                        }
                    }
                }
                let sums = if const { spills_totals::<S, F>(M) } { black_box(&mut totals) } else { &mut totals };
                // SAFETY: the weights hold that many blocks, as asserted, and the tile's lanes are inside the panel.
                unsafe { add_chunk::<S, F, M, N>(simd, chunk, lane, inputs, sums, &mut ahead) };
                for m in 0..M {
                    for n in 0..N {
                        store(simd, &mut outputs[m][lane + n * S::LANES..], totals[m][n]);
                    }
                }
            }
            if let Some(epilogue) = &mut epilogue {
                epilogue(first + tile * M, outputs);
            }
        }
        ahead
    }
}

/// # Safety
/// The weights must have a block for each of `inputs`, and `N` vectors from `lane` on must be inside the panel.
#[inline(always)]
unsafe fn add_chunk<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    chunk: Chunk,
    lane: usize,
    inputs: &[[Q8Block; M]],
    totals: &mut [[S::Floats; N]; M],
    ahead: &mut BlockPrefetch,
) {
    let lines = if F::UNPACKED { unpacked_lines::<S, F>() } else { block_len::<F>().div_ceil(64 * passes::<S, F>(M)) };
    for (index, inputs) in inputs.chunks_exact(unit_blocks::<F>(chunk.dtype)).enumerate() {
        // SAFETY: the caller vouches for the unit and the lanes.
        let mut units = [unsafe { F::unit(simd, chunk, index, lane) }; N];
        for n in 1..N {
            // SAFETY: as above.
            units[n] = unsafe { F::unit(simd, chunk, index, lane + n * S::LANES) };
        }
        // With one row, decoding is most of the work, and constant shifts make it much cheaper.
        if const { M == 1 && F::UNROLLS_BLOCKS && N == 4 && S::LANES == 8 } {
            // Eight blocks of AVX2 code would overflow the CPU's micro-op cache, so the bound is hidden.
            for half in 0..black_box(2).min(2) {
                unroll!(S, index in 0..4, {
                    let block = 4 * half + index;
                    add_block::<S, F, M, N>(simd, units, block, &inputs[block], totals, *ahead, lines);
                    ahead.advance();
                });
            }
        } else if const { M == 1 && F::UNROLLS_BLOCKS } {
            unroll!(S, block in 0..8, {
                add_block::<S, F, M, N>(simd, units, block, &inputs[block], totals, *ahead, lines);
                ahead.advance();
            });
        } else {
            for block in 0..unit_blocks::<F>(chunk.dtype) {
                add_block::<S, F, M, N>(simd, units, block, &inputs[block], totals, *ahead, lines);
                ahead.advance();
            }
        }
    }
}
