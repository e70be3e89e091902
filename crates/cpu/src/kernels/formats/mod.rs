//! Decodes the quantized types: reads their codes and scales out of a packed panel, one output to a lane.
//!
//! Every type comes down to `weight = scale × (code − offset) − min`, in blocks of 32 weights.

mod affine;
mod bit_fields;
mod codebooks;
mod unit;

pub(super) use affine::*;
pub(super) use bit_fields::*;
pub(super) use codebooks::*;
use tokenmill_core::DType;
pub(super) use unit::Unit;

use super::{InputBound, PANEL_ROWS, PLANE_ROWS, Panel};
use crate::simd::Simd;

/// A quantized type. A unit has one or more blocks, and a quad is four consecutive weights of a block.
pub(super) trait Format {
    /// The format of its blocks once they are [`Unpacked`].
    type Unpacked: Format;

    /// The bytes that one row has in a unit, and the blocks in it. Where those vary, this is only a typical unit.
    const BYTES: usize;
    const BLOCKS: usize;
    /// What is subtracted from each code: 0 or a power of two.
    const OFFSET: usize = Self::Unpacked::OFFSET;
    /// Whether the codes are signed bytes.
    const SIGNED: bool = Self::Unpacked::SIGNED;
    /// The quads whose products with the inputs fit a 16-bit sum, in which AVX2 adds two products for each quad.
    const QUADS_IN_16_BITS: usize = Self::Unpacked::QUADS_IN_16_BITS;
    /// The parts of a block that have their own scale: 1 or 2.
    const GROUPS: usize = Self::Unpacked::GROUPS;
    const HAS_MIN: bool = Self::Unpacked::HAS_MIN;
    /// Whether the codes are already as the 8-bit dot product takes them.
    const UNPACKED: bool = false;
    /// Whether tiles of several rows read it directly. That is a little faster than unpacking for a few rows, but slow
    /// to compile, so only the commonest types do it.
    const HAS_TALL_TILES: bool = false;
    /// Whether decoding takes so many registers that a tile has only one vector.
    const HAS_NARROW_TILES: bool = false;
    /// Whether a tile of one row has code for each of the eight blocks in a unit, so that its shifts are constants.
    const UNROLLS_BLOCKS: bool = Self::BLOCKS == 8;
    /// The width of its codebook's indices, if they are wider than a byte, and how many fours of them a block has.
    const WIDE_INDEX_BITS: usize = 0;
    const WIDE_INDEX_WORDS: usize = 0;

    /// The type that it reads, given that of the weights. For most formats it is a constant.
    fn dtype(of_weights: DType) -> DType;

    /// # Safety
    /// The chunk must hold unit `index` of this format, and must outlive the result. `lane` must be a multiple of
    /// `S::LANES` below `PANEL_ROWS`.
    #[inline(always)]
    unsafe fn unit<S: Simd>(simd: S, chunk: Chunk, index: usize, lane: usize) -> Unit<S> {
        // SAFETY: the caller vouches for the unit.
        unsafe { Unit::packed(simd, Chunk { dtype: Self::dtype(chunk.dtype), ..chunk }, index, lane) }
    }

    fn codes<S: Simd>(unit: Unit<S>, block: usize, quad: usize) -> S::Ints;

    fn scale<S: Simd>(unit: Unit<S>, block: usize, group: usize) -> S::Floats;

    #[inline(always)]
    fn min<S: Simd>(unit: Unit<S>, _block: usize, _group: usize) -> S::Floats {
        unit.simd.splat(0.0)
    }

    /// The low bytes and the high bytes of four codebook indices. `word` counts such fours within the block.
    #[inline(always)]
    fn indices<S: Simd>(_unit: Unit<S>, _block: usize, _word: usize) -> IndexBytes<S> {
        unreachable!("the format has no wide indices")
    }
}

/// Defines the formats of types that have no parameters.
macro_rules! formats {
    ($($name:ident for $dtype:ident as $unpacked:ident {
        $(const $constant:ident: $type:ty = $value:expr;)*
        $(fn $method:ident($unit:ident, $block:pat, $index:pat) -> $result:ty $body:block)+
    })+) => {$(
        pub(in crate::kernels) struct $name;

        impl Format for $name {
            type Unpacked = $unpacked;

            const BYTES: usize = DType::$dtype.block_bytes();
            const BLOCKS: usize = DType::$dtype.block_len() / 32;
            $(const $constant: $type = $value;)*

            #[inline(always)]
            fn dtype(_: DType) -> DType {
                DType::$dtype
            }

            $(#[inline(always)]
            fn $method<S: Simd>($unit: Unit<S>, $block: usize, $index: usize) -> $result $body)+
        }
    )+};
}
use formats;

/// The weights of one panel for up to 256 columns.
#[derive(Clone, Copy)]
pub(super) struct Chunk<'a> {
    pub weights: Panel<'a>,
    /// Their type, or the type that they were unpacked from.
    pub dtype: DType,
    /// What [`join_indices`] made of them, if the format has wide indices.
    pub indices: &'a [f32],
}

/// The blocks in a unit.
#[inline(always)]
pub(super) fn unit_blocks<F: Format>(dtype: DType) -> usize {
    if F::UNPACKED { 1 } else { F::dtype(dtype).block_len() / 32 }
}

/// The bytes that a unit has in each plane. Unpacked blocks have only one.
#[inline(always)]
pub(super) fn unit_len<F: Format>(dtype: DType) -> usize {
    if F::UNPACKED { UNPACKED_LEN } else { F::dtype(dtype).block_bytes() * PLANE_ROWS }
}

/// A block with a byte for each code and f32 scales, so that many rows share the work of decoding it.
///
/// Its parameters are the constants of [`Format`] that a tile depends on. All formats share the few kinds below, and so
/// their unrolled tiles, which are slow to compile.
pub(super) struct Unpacked<
    const SIGNED: bool,
    const OFFSET: usize,
    const QUADS_IN_16_BITS: usize,
    const GROUPS: usize,
    const HAS_MIN: bool,
>;

// An input is at most 127, and a 16-bit sum may wrap on the way. So if it starts from the offset's correction, it takes
// 8 quads of codes that are within 16 of their offset, or 4 quads within 32. Wider codes need an `InputBound`.
type Centered5 = Unpacked<false, 16, 8, 1, false>;
type Centered7 = Unpacked<false, 64, 4, 1, false>;
type Centered7Halves = Unpacked<false, 64, 4, 2, false>;
type WithMin4 = Unpacked<false, 0, 8, 1, true>;
type WithMin4Halves = Unpacked<false, 0, 4, 2, true>;
type WithMin6 = Unpacked<false, 0, 4, 1, true>;
type WithMin8 = Unpacked<true, 0, 1, 1, true>;
type Signed8 = Unpacked<true, 0, 1, 1, false>;
/// Its codes are at most 113.
type NonLinear8 = Unpacked<true, 0, 2, 1, false>;

/// The bound on the inputs that keeps a type's 16-bit sums from overflowing.
pub(crate) fn input_bound(dtype: DType) -> InputBound {
    use DType::*;
    match dtype {
        IQ4_NL | IQ4_XS | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS => InputBound::TwoPairs,
        Affine(affine) if affine.bits >= 6 => InputBound::Pairs,
        Q8_0 => InputBound::Pairs,
        _ => InputBound::Values,
    }
}

/// Where an [`Unpacked`] row has its scales and its minimums, after its 32 codes, and where it ends.
pub(super) const SCALES: usize = 32;
pub(super) const MINS: usize = 40;
const UNPACKED_BYTES: usize = 48;

/// The bytes of an [`Unpacked`] block, with all the rows of a panel.
pub(super) const UNPACKED_LEN: usize = PANEL_ROWS * UNPACKED_BYTES;

impl<const SIGNED: bool, const OFFSET: usize, const QUADS: usize, const GROUPS: usize, const HAS_MIN: bool> Format
    for Unpacked<SIGNED, OFFSET, QUADS, GROUPS, HAS_MIN>
{
    type Unpacked = Self;

    const BYTES: usize = UNPACKED_BYTES;
    const BLOCKS: usize = 1;
    const OFFSET: usize = OFFSET;
    const SIGNED: bool = SIGNED;
    const QUADS_IN_16_BITS: usize = QUADS;
    const GROUPS: usize = GROUPS;
    const HAS_MIN: bool = HAS_MIN;
    const UNPACKED: bool = true;
    const HAS_TALL_TILES: bool = true;

    fn dtype(of_weights: DType) -> DType {
        of_weights
    }

    #[inline(always)]
    unsafe fn unit<S: Simd>(simd: S, chunk: Chunk, index: usize, lane: usize) -> Unit<S> {
        // SAFETY: the caller vouches for the unit.
        unsafe { Unit::side_by_side(simd, chunk.weights, index * UNPACKED_LEN, lane) }
    }

    #[inline(always)]
    fn codes<S: Simd>(unit: Unit<S>, _: usize, quad: usize) -> S::Ints {
        unit.simd.bits(unit.unpacked(4 * quad))
    }

    #[inline(always)]
    fn scale<S: Simd>(unit: Unit<S>, _: usize, group: usize) -> S::Floats {
        unit.unpacked(SCALES + 4 * group)
    }

    #[inline(always)]
    fn min<S: Simd>(unit: Unit<S>, _: usize, group: usize) -> S::Floats {
        unit.unpacked(MINS + 4 * group)
    }
}
