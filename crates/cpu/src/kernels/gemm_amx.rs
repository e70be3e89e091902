//! The quantized GEMM on Intel AMX, for one chunk of unpacked weights.
//!
//! AMX gives the exact integer sums of each block, and the vector units scale them as on every other path. So the bits
//! are the same. While the vector units scale one tile of rows, AMX multiplies the next.

use std::{array, mem};

use super::{
    PANEL_ROWS, Panel, PanelOutputs, Q8Block,
    block_dot::{BlockPrefetch, add_group, offset_shift},
    formats::{Chunk, Format, UNPACKED_LEN},
    pointwise::{load, store},
    quantize::CHUNK,
};
use crate::simd::{Amx, Simd, TileConfig, TileShape};

/// The rows in a full tile. AMX could take 16, but tasks are cut in multiples of 12.
pub(super) const AMX_TILE_ROWS: usize = 12;

/// With fewer rows, there are no two tiles to overlap, and the vector units do it all.
pub(super) const MIN_AMX_ROWS: usize = 2 * AMX_TILE_ROWS;

/// The integer sums of one tile, typed as floats: for each group of each block, a row for each input row.
type Sums = [[PanelOutputs; AMX_TILE_ROWS]; 2 * CHUNK];

/// The scratch memory for the sums of two tiles.
pub(super) const AMX_SCRATCH: usize = 2 * size_of::<Sums>() / 4;

/// The outputs in a tile register, which is half a panel.
const TILE_COLUMNS: usize = 16;

/// Tiles of equal height on one chunk.
pub(super) struct AmxTiles<'a> {
    /// Unpacked, with a block for each block of an input row.
    pub chunk: Chunk<'a>,
    pub inputs: &'a [Q8Block],
    pub outputs: &'a mut [PanelOutputs],
    pub height: usize,
    pub accumulates: bool,
    /// At least [`AMX_SCRATCH`] long.
    pub scratch: &'a mut [f32],
}

impl AmxTiles<'_> {
    /// Returns how far the prefetching got.
    #[inline(always)]
    pub fn run<S: Simd, F: Format>(self, simd: S, amx: impl Amx, mut ahead: BlockPrefetch) -> BlockPrefetch {
        let Self { chunk, inputs, outputs, height, accumulates, scratch } = self;
        let depth = inputs.len() / outputs.len();
        assert!(F::UNPACKED && S::LANES == TILE_COLUMNS);
        assert!(depth * UNPACKED_LEN <= chunk.weights.len() && depth <= CHUNK && height <= AMX_TILE_ROWS);
        let [first, second]: &mut [Sums; 2] =
            bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(&mut scratch[..AMX_SCRATCH]));
        let mut filling = first;
        let mut filled = second;

        amx.configure(&config::<F>(height));
        let mut input_tiles = inputs.chunks_exact(depth * height);
        let mut output_tiles = outputs.chunks_exact_mut(height);
        let mut to_scale: Option<(&[Q8Block], &mut [PanelOutputs])> = None;
        loop {
            let to_multiply = input_tiles.next();
            for step in 0..depth.max(height) {
                if let Some(inputs) = to_multiply
                    && step < depth
                {
                    for quad in 0..8 {
                        ahead.fetch(1, quad);
                    }
                    ahead.advance();
                    // SAFETY: the tiles are configured for this format and height, and the weights have the block.
                    unsafe {
                        multiply_block::<F>(amx, chunk.weights, step, &inputs[step * height..][..height], filling)
                    };
                }
                if let Some((inputs, outputs)) = &mut to_scale
                    && step < height
                {
                    if !accumulates {
                        outputs[step] = [0.0; PANEL_ROWS];
                    }
                    // SAFETY: the weights have `depth` blocks, as asserted.
                    unsafe { scale_row::<S, F>(simd, chunk, inputs, height, step, filled, &mut outputs[step]) };
                }
            }
            to_scale = to_multiply.zip(output_tiles.next());
            if to_scale.is_none() {
                break;
            }
            mem::swap(&mut filling, &mut filled);
        }
        amx.release();
        ahead
    }
}

/// Registers 0 and 1 take inputs, 2 and 3 the two halves of the panel, and the other four take sums.
fn config<F: Format>(height: usize) -> TileConfig {
    let group_len = 32 / F::GROUPS;
    let inputs = TileShape { rows: height, row_bytes: group_len };
    let weights = TileShape { rows: group_len / 4, row_bytes: 4 * TILE_COLUMNS };
    let sums = TileShape { rows: height, row_bytes: 4 * TILE_COLUMNS };
    TileConfig::new([inputs, inputs, weights, weights, sums, sums, sums, sums])
}

/// Stores the integer sums of each group of one block. `inputs` has that block of each row.
///
/// # Safety
/// The tiles must have the [`config`] for `inputs.len()` rows, and the weights must have the block.
#[inline(always)]
unsafe fn multiply_block<F: Format>(amx: impl Amx, weights: Panel, block: usize, inputs: &[Q8Block], sums: &mut Sums) {
    for group in 0..F::GROUPS {
        let first_byte = group * 32 / F::GROUPS;
        let index = block * F::GROUPS + group;
        let left = inputs.as_ptr().cast::<u8>().wrapping_add(mem::offset_of!(Q8Block, quads) + first_byte);
        let right = weights.start().wrapping_add(block * UNPACKED_LEN + first_byte * PANEL_ROWS);
        let sums = sums[index].as_mut_ptr().cast();
        // Tile registers are not renamed, so two sets take turns.
        // SAFETY: the caller vouches for the tiles. The pointers have the group's bytes for every row.
        unsafe {
            if index.is_multiple_of(2) {
                multiply::<0, 4, 5>(amx, left, right, sums);
            } else {
                multiply::<1, 6, 7>(amx, left, right, sums);
            }
        }
    }
}

/// # Safety
/// The tiles must have a [`config`], and each pointer must have the rows of its tiles.
#[inline(always)]
unsafe fn multiply<const INPUTS: usize, const LOW: usize, const HIGH: usize>(
    amx: impl Amx,
    inputs: *const u8,
    weights: *const u8,
    sums: *mut u8,
) {
    const HALF: usize = 4 * TILE_COLUMNS;
    const STRIDE: usize = 4 * PANEL_ROWS;
    // SAFETY: the caller vouches for the tiles and the pointers.
    unsafe {
        amx.zero::<LOW>();
        amx.zero::<HIGH>();
        amx.load::<INPUTS>(inputs, size_of::<Q8Block>());
        amx.load::<2>(weights, STRIDE);
        amx.dot::<LOW, INPUTS, 2>();
        amx.load::<3>(weights.add(HALF), STRIDE);
        amx.dot::<HIGH, INPUTS, 3>();
        amx.store::<LOW>(sums, STRIDE);
        amx.store::<HIGH>(sums.add(HALF), STRIDE);
    }
}

/// Scales the sums of one row of a tile, block after block, and adds them to its outputs.
///
/// # Safety
/// The weights must have a block for each block of an input row.
#[inline(always)]
unsafe fn scale_row<S: Simd, F: Format>(
    simd: S,
    chunk: Chunk,
    inputs: &[Q8Block],
    height: usize,
    row: usize,
    sums: &Sums,
    outputs: &mut PanelOutputs,
) {
    let mut totals = [[load(simd, outputs), load(simd, &outputs[TILE_COLUMNS..])]];
    for (block, input) in inputs[row..].iter().step_by(height).enumerate() {
        // SAFETY: the caller vouches for the block, and both halves are inside the panel.
        let units = unsafe { [F::unit(simd, chunk, block, 0), F::unit(simd, chunk, block, TILE_COLUMNS)] };
        for group in 0..F::GROUPS {
            // The codes were multiplied as unsigned numbers. This takes their offset out again.
            let correction = simd.splat_int(match F::OFFSET {
                _ if F::SIGNED => input.sign_correction,
                0 => 0,
                _ => input.negated_sums[if F::GROUPS == 2 { group } else { 2 }] << offset_shift::<F>(),
            });
            let sums = &sums[block * F::GROUPS + group][row];
            let low = simd.add_int(simd.bits(load(simd, sums)), correction);
            let high = simd.add_int(simd.bits(load(simd, &sums[TILE_COLUMNS..])), correction);
            add_group::<S, F, 1, 2>(simd, units, 0, group, array::from_ref(input), &[[low, high]], &mut totals);
        }
    }
    store(simd, outputs, totals[0][0]);
    store(simd, &mut outputs[TILE_COLUMNS..], totals[0][1]);
}
