//! Lossless conversion from a file format's own quantized layout to the blocks of a [`DType`](crate::DType).
//!
//! Such a weight may come from several tensors: its codes, and side tensors with its scales and zero points.

mod affine;
mod floats;
mod group_values;

use std::{fmt::Debug, ops::Range, sync::Arc};

pub use affine::{AffineCodes, CodeLayout, Offsets, ZeroPointBias};
pub use floats::{Fp4Codes, Fp8Codes, GgufNvfp4};
pub use group_values::{Element, GroupLayout, GroupShape, GroupValues};

/// Converts the rows of one stored tensor.
pub trait Transcode: Debug + Send + Sync {
    /// Writes these rows to `output`, one after another. `output` has room for exactly those.
    fn convert(&self, stored: &StoredRows, rows: Range<usize>, output: &mut [u8]);

    /// The size of what comes before the first row in the tensor of codes.
    fn header_len(&self) -> usize {
        0
    }

    /// The other tensors that it reads.
    fn side_tensors(&self) -> [Option<&GroupValues>; 2] {
        [None; 2]
    }

    /// Whether every row is spread over the whole tensor, because that is stored column by column.
    fn is_column_major(&self) -> bool {
        false
    }

    /// See [`Weight::column_order`](crate::Weight::column_order).
    fn column_order(&self) -> Option<&Arc<[u32]>> {
        None
    }
}

/// The parts of a weight's tensors that hold some of its rows.
#[derive(Clone, Copy, Default)]
pub struct StoredRows<'a> {
    /// Of the tensor of codes.
    pub codes: Window<'a>,
    /// Of each of the [side tensors](Transcode::side_tensors).
    pub sides: [Window<'a>; 2],
}

/// A range of a tensor's bytes, which is addressed by offsets in the whole tensor.
#[derive(Clone, Copy, Default)]
pub struct Window<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) start: usize,
}

impl<'a> Window<'a> {
    /// The bytes from this offset on.
    #[inline]
    pub fn from(self, offset: usize) -> &'a [u8] {
        &self.bytes[offset - self.start..]
    }

    /// The little-endian 32-bit word of this index.
    #[inline]
    fn word(self, index: usize) -> u32 {
        u32::from_le_bytes(self.from(4 * index).as_chunks().0[0])
    }

    /// Field `index` of a stream of bits, least significant first. The stream's words are `stride` words apart, from
    /// word `first` on.
    #[inline]
    fn field(self, first: usize, stride: usize, bits: usize, index: usize) -> u32 {
        let at = first + index * bits / 32 * stride;
        let shift = index * bits % 32;
        let mut field = self.word(at) >> shift;
        if shift + bits > 32 {
            field |= self.word(at + stride) << (32 - shift);
        }
        field & ((1 << bits) - 1)
    }
}

/// The largest group that a [`DType`](crate::DType) can have and that divides both the stored groups and the rows.
/// Each such group repeats the scale of the stored group that it is part of.
fn common_group_len(group_len: usize, columns: usize) -> Option<usize> {
    let divides =
        |len: &usize| columns.is_multiple_of(*len) && (group_len >= columns || group_len.is_multiple_of(*len));
    [256, 128, 64, 32].into_iter().find(divides)
}

/// Spreads 32 codes out of a stream of bits, least significant first, into a byte each.
#[inline(always)]
fn unpack_stream<const BITS: usize>(stream: &[u8]) -> [u8; 32] {
    let mut codes = [0; 32];
    for (eight, packed) in codes.as_chunks_mut::<8>().0.iter_mut().zip(stream[..4 * BITS].as_chunks::<BITS>().0) {
        let mut bytes = [0; 8];
        bytes[..BITS].copy_from_slice(packed);
        let mut word = u64::from_le_bytes(bytes);
        // Each round halves the runs of codes, and moves every second run up to a lane of its own.
        for (run, lanes) in [(4, 1), (2, 0x0000_0001_0000_0001), (1, 0x0001_0001_0001_0001)] {
            let mask = ((1u64 << (run * BITS)) - 1) * lanes;
            word = word & mask | (word >> (run * BITS) & mask) << (8 * run);
        }
        *eight = word.to_le_bytes();
    }
    codes
}

/// AWQ packs eight rows into a word in the order 0, 2, 4, 6, 1, 3, 5, 7. This is the shift that reaches a row.
#[inline]
fn awq_shift(row: usize) -> usize {
    row % 2 * 16 + row % 8 / 2 * 4
}
