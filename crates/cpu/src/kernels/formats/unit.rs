//! Reads the fields of packed weights, one output to a lane.

use super::Chunk;
use crate::{
    kernels::{PANEL_ROWS, PLANE_ROWS, Panel},
    simd::Simd,
};

/// One vector's worth of lanes in one packed unit: what the weight type calls a block, be that 32 weights or 256.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Unit<S: Simd> {
    pub simd: S,
    /// The scale and the minimum, in a format whose blocks all share those of their unit.
    pub shared: [S::Floats; 2],
    /// The first lane's place in [`Chunk::indices`].
    pub(super) indices: *const u8,
    /// The start of the unit, in the plane that has the first lane.
    start: *const u8,
    /// The first lane's index among that plane's rows.
    lane: usize,
    /// The distance to the next plane, which has the second half of a vector of 16 lanes.
    stride: usize,
}

impl<S: Simd> Unit<S> {
    /// Unit `index` of weights that are packed in planes.
    ///
    /// # Safety
    /// The chunk must hold that unit, and must outlive the result. Only fields of its type may be read. `lane` must be a
    /// multiple of `S::LANES` below `PANEL_ROWS`.
    #[inline(always)]
    pub unsafe fn packed(simd: S, chunk: Chunk, index: usize, lane: usize) -> Self {
        let stride = chunk.weights.stride();
        let at = index * chunk.dtype.block_bytes() * PLANE_ROWS + lane / PLANE_ROWS * stride;
        Self {
            simd,
            shared: [simd.splat(0.0); 2],
            indices: chunk.indices.as_ptr().wrapping_add(lane).cast(),
            start: chunk.weights.start().wrapping_add(at),
            lane: lane % PLANE_ROWS,
            stride,
        }
    }

    /// The unit at byte `at` of unpacked weights.
    ///
    /// # Safety
    /// As for [`Self::packed`].
    #[inline(always)]
    pub(super) unsafe fn side_by_side(simd: S, weights: Panel, at: usize, lane: usize) -> Self {
        let start = weights.start().wrapping_add(at);
        Self { simd, shared: [simd.splat(0.0); 2], indices: std::ptr::null(), start, lane, stride: 0 }
    }

    /// The addresses of the field that each row has at offset `at`.
    #[inline(always)]
    pub(super) fn field(self, at: usize, width: usize) -> [*const u8; 2] {
        let first = self.start.wrapping_add(at * PLANE_ROWS + self.lane * width);
        [first, first.wrapping_add(self.stride)]
    }

    /// A word of an [`Unpacked`](super::Unpacked) block, whose rows all lie side by side.
    #[inline(always)]
    pub fn unpacked(self, at: usize) -> S::Floats {
        // SAFETY: formats name only fields inside their unit, which the caller of its constructor promised is valid.
        unsafe { self.simd.load_f32(self.start.add(at * PANEL_ROWS + 4 * self.lane)) }
    }

    #[inline(always)]
    pub fn half(self, at: usize) -> S::Floats {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_f16(self.field(at, 2)) }
    }

    #[inline(always)]
    pub fn short(self, at: usize) -> S::Ints {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_u16(self.field(at, 2)) }
    }

    #[inline(always)]
    pub fn byte(self, at: usize) -> S::Ints {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_i8(self.field(at, 1)) }
    }

    #[inline(always)]
    pub fn word(self, at: usize) -> S::Ints {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_words(self.field(at, 4)) }
    }

    #[inline(always)]
    pub fn extract(self, word: S::Ints, shift: usize, mask: i32) -> S::Ints {
        self.simd.and(self.simd.shift_right(word, shift), self.simd.splat_int(mask))
    }

    /// `bits` bits of each byte of a word, from bit `shift` up.
    #[inline(always)]
    pub fn bit_field(self, at: usize, shift: usize, bits: usize) -> S::Ints {
        self.extract(self.word(at), shift, ((1 << bits) - 1) * 0x0101_0101)
    }

    /// `bits` bits of byte `at`, which was packed as part of a word, from bit `shift` up.
    #[inline(always)]
    pub fn byte_field(self, at: usize, shift: usize, bits: usize) -> S::Ints {
        self.extract(self.word(at / 4 * 4), at % 4 * 8 + shift, (1 << bits) - 1)
    }

    /// A quad of the 32 nibbles from `at`: the low ones of 16 bytes, then the high ones.
    #[inline(always)]
    pub fn nibbles(self, at: usize, quad: usize) -> S::Ints {
        self.bit_field(at + quad % 4 * 4, quad / 4 * 4, 4)
    }

    /// Puts `high` above the `bits` bits of `low`.
    #[inline(always)]
    pub fn join(self, low: S::Ints, bits: usize, high: S::Ints) -> S::Ints {
        self.simd.or(low, self.simd.shift_left(high, bits))
    }

    /// Two FP8 (E4M3) numbers, divided by 256.
    #[inline(always)]
    pub fn f8_pair(self, at: usize) -> [S::Floats; 2] {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_f8_pairs(self.field(at, 2)) }
    }

    /// A quad out of a word that has one bit for each of 32 weights, as `weights/split_codes.rs` arranged it. Each bit
    /// is moved to bit `place` of its byte.
    #[inline(always)]
    pub fn single_bits(self, word: S::Ints, quad: usize, place: usize) -> S::Ints {
        let bit = quad / 2 + quad % 2 * 4;
        let moved = if bit < place {
            self.simd.shift_left(word, place - bit)
        } else {
            self.simd.shift_right(word, bit - place)
        };
        self.simd.and(moved, self.simd.splat_int(0x0101_0101 << place))
    }
}
