//! Decodes ggml's quantized types: reads their codes and scales out of a packed panel, one output to a lane.
//!
//! Every type comes down to `weight = scale × (code − offset) − min`, in blocks of 32 weights.

use tokenmill_core::{DType, IQ4_VALUES, MXFP4_VALUES};

use super::{PANEL_ROWS, PLANE_ROWS, Panel};
use crate::simd::Simd;

/// One vector's worth of lanes in one packed unit: a block, or a K-quant's super-block of eight.
#[derive(Clone, Copy)]
pub(super) struct Unit<S> {
    simd: S,
    /// The start of the unit, in the plane that has the first lane.
    start: *const u8,
    /// The first lane's index among that plane's rows.
    lane: usize,
    /// The distance to the next plane, which has the second half of a vector of 16 lanes.
    stride: usize,
}

impl<S: Simd> Unit<S> {
    /// # Safety
    /// The weights must hold unit `index` of `F`, and must outlive the result. Only `F` may read it.
    /// `lane` must be a multiple of `S::LANES` below `PANEL_ROWS`.
    #[inline(always)]
    pub unsafe fn new<F: Format>(simd: S, weights: Panel, index: usize, lane: usize) -> Self {
        let start = weights.start().wrapping_add(index * unit_len::<F>());
        let stride = weights.stride();
        if F::UNPACKED {
            Self { simd, start, lane, stride }
        } else {
            Self { simd, start: start.wrapping_add(lane / PLANE_ROWS * stride), lane: lane % PLANE_ROWS, stride }
        }
    }

    /// The addresses of the field that each row has at offset `at`.
    #[inline(always)]
    fn field(self, at: usize, width: usize) -> [*const u8; 2] {
        let first = self.start.wrapping_add(at * PLANE_ROWS + self.lane * width);
        [first, first.wrapping_add(self.stride)]
    }

    /// A word of an [`Unpacked`] block, whose rows all lie side by side.
    #[inline(always)]
    fn unpacked(self, at: usize) -> S::Floats {
        // SAFETY: formats name only fields inside their unit, which the caller of `new` promised is valid.
        unsafe { self.simd.load_f32(self.start.add(at * PANEL_ROWS + 4 * self.lane)) }
    }

    #[inline(always)]
    fn half(self, at: usize) -> S::Floats {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_f16(self.field(at, 2)) }
    }

    #[inline(always)]
    fn short(self, at: usize) -> S::Ints {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_u16(self.field(at, 2)) }
    }

    #[inline(always)]
    fn byte(self, at: usize) -> S::Ints {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_i8(self.field(at, 1)) }
    }

    #[inline(always)]
    fn word(self, at: usize) -> S::Ints {
        // SAFETY: as in `unpacked`.
        unsafe { self.simd.gather_words(self.field(at, 4)) }
    }

    #[inline(always)]
    fn extract(self, word: S::Ints, shift: usize, mask: i32) -> S::Ints {
        self.simd.and(self.simd.shift_right(word, shift), self.simd.splat_int(mask))
    }

    /// `bits` bits of each byte of a word, from bit `shift` up.
    #[inline(always)]
    fn bit_field(self, at: usize, shift: usize, bits: usize) -> S::Ints {
        self.extract(self.word(at), shift, ((1 << bits) - 1) * 0x0101_0101)
    }

    /// `bits` bits of byte `at`, which was packed as part of a word, from bit `shift` up.
    #[inline(always)]
    fn byte_field(self, at: usize, shift: usize, bits: usize) -> S::Ints {
        self.extract(self.word(at / 4 * 4), at % 4 * 8 + shift, (1 << bits) - 1)
    }

    /// A quad of the 32 nibbles from `at`: the low ones of 16 bytes, then the high ones.
    #[inline(always)]
    fn nibbles(self, at: usize, quad: usize) -> S::Ints {
        self.bit_field(at + quad % 4 * 4, quad / 4 * 4, 4)
    }

    /// Puts `high` above the `bits` bits of `low`.
    #[inline(always)]
    fn join(self, low: S::Ints, bits: usize, high: S::Ints) -> S::Ints {
        self.simd.or(low, self.simd.shift_left(high, bits))
    }

    /// The 6-bit codes that are stored in the top two bits of each byte of three words.
    #[inline(always)]
    fn top_bits(self, [first, second, third]: [usize; 3]) -> S::Ints {
        let simd = self.simd;
        let mixed = simd.xor(simd.shift_right(self.word(first), 2), self.word(second));
        let mixed = simd.xor(simd.shift_right(mixed, 2), self.word(third));
        self.extract(mixed, 2, 0x3f3f_3f3f)
    }

    /// The f16 at `at` times a whole number.
    #[inline(always)]
    fn times(self, at: usize, factor: S::Ints) -> S::Floats {
        self.simd.mul(self.half(at), self.simd.convert(factor))
    }

    #[inline(always)]
    fn minus_32(self, value: S::Ints) -> S::Ints {
        self.simd.add_int(value, self.simd.splat_int(-32))
    }

    /// The 6-bit scale (`which` = 0) or minimum (1) of a Q4_K or Q5_K block.
    #[inline(always)]
    fn six_bits(self, block: usize, which: usize) -> S::Ints {
        // Whole words are decoded, so that four blocks share the work.
        let first = 4 + 4 * which;
        let four = match block {
            0..4 => self.bit_field(first, 0, 6),
            _ => self.join(self.bit_field(12, 4 * which, 4), 4, self.bit_field(first, 6, 2)),
        };
        self.extract(four, block % 4 * 8, 255)
    }
}

/// A quantized type. `block` counts within a unit, and a quad is four consecutive weights of a block.
pub(super) trait Format {
    /// The bytes that one row has in a unit.
    const BYTES: usize;
    /// The blocks in a unit.
    const BLOCKS: usize;
    /// The width of a code. Codes of 8 bits are signed; the others are not.
    const BITS: usize;
    /// Whether codes are offset by half their range.
    const CENTERED: bool = false;
    /// The parts of a block that have their own scale: 1 or 2.
    const GROUPS: usize = 1;
    const HAS_MIN: bool = false;
    /// Whether the codes are already as the 8-bit dot product takes them.
    const UNPACKED: bool = false;

    /// The format of its blocks once they are [`Unpacked`].
    type Unpacked: Format;

    fn codes<S: Simd>(unit: Unit<S>, block: usize, quad: usize) -> S::Ints;

    fn scale<S: Simd>(unit: Unit<S>, block: usize, group: usize) -> S::Floats;

    #[inline(always)]
    fn min<S: Simd>(unit: Unit<S>, _block: usize, _group: usize) -> S::Floats {
        unit.simd.splat(0.0)
    }
}

/// The bytes that a unit has in each plane. Unpacked blocks have only one.
pub(super) const fn unit_len<F: Format>() -> usize {
    F::BYTES * if F::UNPACKED { PANEL_ROWS } else { PLANE_ROWS }
}

macro_rules! formats {
    ($($name:ident for $dtype:ident {
        $(const $constant:ident: $type:ty = $value:expr;)+
        $(fn $method:ident($unit:ident, $block:pat, $index:pat) -> $result:ident $body:block)+
    })+) => {$(
        pub(super) struct $name;

        impl Format for $name {
            const BYTES: usize = DType::$dtype.block_bytes();
            const BLOCKS: usize = DType::$dtype.block_len() / 32;
            $(const $constant: $type = $value;)+

            type Unpacked = Unpacked<{ $name::BITS }, { $name::CENTERED }, { $name::GROUPS }, { $name::HAS_MIN }>;

            $(#[inline(always)]
            fn $method<S: Simd>($unit: Unit<S>, $block: usize, $index: usize) -> S::$result $body)+
        }
    )+};
}

formats! {
    Q8_0 for Q8_0 {
        const BITS: usize = 8;
        fn codes(u, _, quad) -> Ints { u.word(2 + 4 * quad) }
        fn scale(u, _, _) -> Floats { u.half(0) }
    }
    Q4_0 for Q4_0 {
        const BITS: usize = 4;
        const CENTERED: bool = true;
        fn codes(u, _, quad) -> Ints { u.nibbles(2, quad) }
        fn scale(u, _, _) -> Floats { u.half(0) }
    }
    Q4_1 for Q4_1 {
        const BITS: usize = 4;
        const HAS_MIN: bool = true;
        fn codes(u, _, quad) -> Ints { u.nibbles(4, quad) }
        fn scale(u, _, _) -> Floats { u.half(0) }
        fn min(u, _, _) -> Floats { u.simd.mul(u.half(2), u.simd.splat(-1.0)) }
    }
    Q5_0 for Q5_0 {
        const BITS: usize = 5;
        const CENTERED: bool = true;
        fn codes(u, _, quad) -> Ints { u.join(u.nibbles(6, quad), 4, u.bit_field(2, quad, 1)) }
        fn scale(u, _, _) -> Floats { u.half(0) }
    }
    Q5_1 for Q5_1 {
        const BITS: usize = 5;
        const HAS_MIN: bool = true;
        fn codes(u, _, quad) -> Ints { u.join(u.nibbles(8, quad), 4, u.bit_field(4, quad, 1)) }
        fn scale(u, _, _) -> Floats { u.half(0) }
        fn min(u, _, _) -> Floats { u.simd.mul(u.half(2), u.simd.splat(-1.0)) }
    }
    Q2K for Q2_K {
        const BITS: usize = 2;
        const GROUPS: usize = 2;
        const HAS_MIN: bool = true;
        fn codes(u, block, quad) -> Ints { u.bit_field(16 + block / 4 * 32 + 4 * quad, block % 4 * 2, 2) }
        fn scale(u, block, group) -> Floats { u.times(80, u.byte_field(2 * block + group, 0, 4)) }
        fn min(u, block, group) -> Floats { u.times(82, u.byte_field(2 * block + group, 4, 4)) }
    }
    Q3K for Q3_K {
        const BITS: usize = 3;
        const CENTERED: bool = true;
        const GROUPS: usize = 2;
        fn codes(u, block, quad) -> Ints {
            u.join(u.bit_field(32 + block / 4 * 32 + 4 * quad, block % 4 * 2, 2), 2, u.bit_field(4 * quad, block, 1))
        }
        fn scale(u, block, group) -> Floats {
            let i = 2 * block + group;
            u.times(108, u.minus_32(u.join(u.byte_field(96 + i % 8, i / 8 * 4, 4), 4, u.byte_field(104 + i % 4, i / 4 * 2, 2))))
        }
    }
    Q4K for Q4_K {
        const BITS: usize = 4;
        const HAS_MIN: bool = true;
        fn codes(u, block, quad) -> Ints { u.bit_field(16 + block / 2 * 32 + 4 * quad, block % 2 * 4, 4) }
        fn scale(u, block, _) -> Floats { u.times(0, u.six_bits(block, 0)) }
        fn min(u, block, _) -> Floats { u.times(2, u.six_bits(block, 1)) }
    }
    Q5K for Q5_K {
        const BITS: usize = 5;
        const HAS_MIN: bool = true;
        fn codes(u, block, quad) -> Ints {
            u.join(u.bit_field(48 + block / 2 * 32 + 4 * quad, block % 2 * 4, 4), 4, u.bit_field(16 + 4 * quad, block, 1))
        }
        fn scale(u, block, _) -> Floats { u.times(0, u.six_bits(block, 0)) }
        fn min(u, block, _) -> Floats { u.times(2, u.six_bits(block, 1)) }
    }
    Q6K for Q6_K {
        const BITS: usize = 6;
        const CENTERED: bool = true;
        const GROUPS: usize = 2;
        fn codes(u, block, quad) -> Ints {
            // Four blocks share these three words, as `weights/split_codes.rs` arranged them.
            let first = block / 4 * 96 + 4 * quad;
            match block % 4 {
                3 => u.top_bits([first, first + 32, first + 64]),
                place => u.bit_field(first + 32 * place, 0, 6),
            }
        }
        fn scale(u, block, group) -> Floats { u.times(208, u.byte(192 + 2 * block + group)) }
    }
    Iq4Nl for IQ4_NL {
        const BITS: usize = 8;
        fn codes(u, _, quad) -> Ints { u.simd.look_up(IQ4_VALUES, u.nibbles(2, quad)) }
        fn scale(u, _, _) -> Floats { u.half(0) }
    }
    Iq4Xs for IQ4_XS {
        const BITS: usize = 8;
        fn codes(u, block, quad) -> Ints { u.simd.look_up(IQ4_VALUES, u.nibbles(8 + 16 * block, quad)) }
        fn scale(u, block, _) -> Floats {
            u.times(0, u.minus_32(u.join(u.extract(u.word(4), 4 * block, 15), 4, u.extract(u.short(2), 2 * block, 3))))
        }
    }
    Mxfp4 for MXFP4 {
        const BITS: usize = 5;
        const CENTERED: bool = true;
        fn codes(u, _, quad) -> Ints { u.simd.look_up(MXFP4_CENTERED, u.nibbles(1, quad)) }
        fn scale(u, _, _) -> Floats {
            u.simd.mul(u.simd.reinterpret(u.simd.shift_left(u.extract(u.byte(0), 0, 255), 23)), u.simd.splat(0.5))
        }
    }
}

const MXFP4_CENTERED: [i8; 16] = {
    let mut table = MXFP4_VALUES;
    let mut i = 0;
    while i < 16 {
        table[i] += 16;
        i += 1;
    }
    table
};

/// A block with a byte for each code and f32 scales, so that many rows share the work of decoding it.
///
/// Its parameters are the constants of the source [`Format`], and not that type itself. Formats that agree on them,
/// such as Q4_1 and Q4_K, then share one copy of the unrolled tiles, which are slow to compile.
pub(super) struct Unpacked<const BITS: usize, const CENTERED: bool, const GROUPS: usize, const HAS_MIN: bool>;

/// Where an [`Unpacked`] row has its scales and its minimums, after its 32 codes, and where it ends.
pub(super) const SCALES: usize = 32;
pub(super) const MINS: usize = 40;
pub(super) const UNPACKED_BYTES: usize = 48;

impl<const BITS: usize, const CENTERED: bool, const GROUPS: usize, const HAS_MIN: bool> Format
    for Unpacked<BITS, CENTERED, GROUPS, HAS_MIN>
{
    const BYTES: usize = UNPACKED_BYTES;
    const BLOCKS: usize = 1;
    const BITS: usize = BITS;
    const CENTERED: bool = CENTERED;
    const GROUPS: usize = GROUPS;
    const HAS_MIN: bool = HAS_MIN;
    const UNPACKED: bool = true;

    type Unpacked = Self;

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
