//! The types of ggml in which each weight has a code of its own.

use tokenmill_core::{DType, IQ4_VALUES, MXFP4_VALUES};

use super::{
    Centered5, Centered7Halves, Format, NonLinear8, Signed8, Unit, WithMin4, WithMin4Halves, WithMin6, formats,
};
use crate::simd::Simd;

impl<S: Simd> Unit<S> {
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

formats! {
    Q8_0 for Q8_0 as Signed8 {
        const HAS_TALL_TILES: bool = true;
        fn codes(u, _, quad) -> S::Ints { u.word(2 + 4 * quad) }
        fn scale(u, _, _) -> S::Floats { u.half(0) }
    }
    Q4_0 for Q4_0 as Centered5 {
        const OFFSET: usize = 8;
        const HAS_TALL_TILES: bool = true;
        fn codes(u, _, quad) -> S::Ints { u.nibbles(2, quad) }
        fn scale(u, _, _) -> S::Floats { u.half(0) }
    }
    Q4_1 for Q4_1 as WithMin4 {
        fn codes(u, _, quad) -> S::Ints { u.nibbles(4, quad) }
        fn scale(u, _, _) -> S::Floats { u.half(0) }
        fn min(u, _, _) -> S::Floats { u.simd.mul(u.half(2), u.simd.splat(-1.0)) }
    }
    Q5_0 for Q5_0 as Centered5 {
        const HAS_TALL_TILES: bool = true;
        fn codes(u, _, quad) -> S::Ints { u.join(u.nibbles(6, quad), 4, u.bit_field(2, quad, 1)) }
        fn scale(u, _, _) -> S::Floats { u.half(0) }
    }
    Q5_1 for Q5_1 as WithMin6 {
        fn codes(u, _, quad) -> S::Ints { u.join(u.nibbles(8, quad), 4, u.bit_field(4, quad, 1)) }
        fn scale(u, _, _) -> S::Floats { u.half(0) }
        fn min(u, _, _) -> S::Floats { u.simd.mul(u.half(2), u.simd.splat(-1.0)) }
    }
    Q2K for Q2_K as WithMin4Halves {
        fn codes(u, block, quad) -> S::Ints { u.bit_field(16 + block / 4 * 32 + 4 * quad, block % 4 * 2, 2) }
        fn scale(u, block, group) -> S::Floats { u.times(80, u.byte_field(2 * block + group, 0, 4)) }
        fn min(u, block, group) -> S::Floats { u.times(82, u.byte_field(2 * block + group, 4, 4)) }
    }
    Q3K for Q3_K as Centered7Halves {
        const OFFSET: usize = 4;
        fn codes(u, block, quad) -> S::Ints {
            u.join(u.bit_field(32 + block / 4 * 32 + 4 * quad, block % 4 * 2, 2), 2, u.bit_field(4 * quad, block, 1))
        }
        fn scale(u, block, group) -> S::Floats {
            let i = 2 * block + group;
            u.times(108, u.minus_32(u.join(u.byte_field(96 + i % 8, i / 8 * 4, 4), 4, u.byte_field(104 + i % 4, i / 4 * 2, 2))))
        }
    }
    Q4K for Q4_K as WithMin4 {
        const HAS_TALL_TILES: bool = true;
        fn codes(u, block, quad) -> S::Ints { u.bit_field(16 + block / 2 * 32 + 4 * quad, block % 2 * 4, 4) }
        fn scale(u, block, _) -> S::Floats { u.times(0, u.six_bits(block, 0)) }
        fn min(u, block, _) -> S::Floats { u.times(2, u.six_bits(block, 1)) }
    }
    Q5K for Q5_K as WithMin6 {
        const HAS_TALL_TILES: bool = true;
        fn codes(u, block, quad) -> S::Ints {
            u.join(u.bit_field(48 + block / 2 * 32 + 4 * quad, block % 2 * 4, 4), 4, u.bit_field(16 + 4 * quad, block, 1))
        }
        fn scale(u, block, _) -> S::Floats { u.times(0, u.six_bits(block, 0)) }
        fn min(u, block, _) -> S::Floats { u.times(2, u.six_bits(block, 1)) }
    }
    Q6K for Q6_K as Centered7Halves {
        const OFFSET: usize = 32;
        const HAS_TALL_TILES: bool = true;
        fn codes(u, block, quad) -> S::Ints {
            // Four blocks share these three words, as `weights/split_codes.rs` arranged them.
            let first = block / 4 * 96 + 4 * quad;
            match block % 4 {
                3 => u.top_bits([first, first + 32, first + 64]),
                place => u.bit_field(first + 32 * place, 0, 6),
            }
        }
        fn scale(u, block, group) -> S::Floats { u.times(208, u.byte(192 + 2 * block + group)) }
    }
    Iq4Nl for IQ4_NL as NonLinear8 {
        fn codes(u, _, quad) -> S::Ints { u.simd.look_up(IQ4_VALUES, u.nibbles(2, quad)) }
        fn scale(u, _, _) -> S::Floats { u.half(0) }
    }
    Iq4Xs for IQ4_XS as NonLinear8 {
        const HAS_TALL_TILES: bool = true;
        fn codes(u, block, quad) -> S::Ints { u.simd.look_up(IQ4_VALUES, u.nibbles(8 + 16 * block, quad)) }
        fn scale(u, block, _) -> S::Floats {
            u.times(0, u.minus_32(u.join(u.extract(u.word(4), 4 * block, 15), 4, u.extract(u.short(2), 2 * block, 3))))
        }
    }
    Mxfp4 for MXFP4 as Centered5 {
        const HAS_TALL_TILES: bool = true;
        fn codes(u, _, quad) -> S::Ints { u.simd.look_up(const { raised(MXFP4_VALUES, 16) }, u.nibbles(1, quad)) }
        fn scale(u, _, _) -> S::Floats {
            u.simd.mul(u.simd.reinterpret(u.simd.shift_left(u.extract(u.byte(0), 0, 255), 23)), u.simd.splat(0.5))
        }
    }
    Nvfp4 for NVFP4 as Centered7Halves {
        fn codes(u, _, quad) -> S::Ints { u.simd.look_up(const { raised(MXFP4_VALUES, 64) }, u.nibbles(2, quad)) }
        fn scale(u, _, group) -> S::Floats { u.simd.mul(u.f8_pair(0)[group], u.simd.splat(0.5 * 256.0)) }
    }
    Tq1 for TQ1_0 as Centered5 {
        const OFFSET: usize = 1;
        const HAS_NARROW_TILES: bool = true;
        fn codes(u, block, quad) -> S::Ints {
            let (at, place) = match 8 * block + quad {
                0..40 => (4 * quad, block),
                40..60 => (32 + quad % 4 * 4, 2 * (block - 5) + quad / 4),
                _ => (48, quad % 4),
            };
            u.simd.ternary_digits(u.word(at), place)
        }
        fn scale(u, _, _) -> S::Floats { u.half(52) }
    }
    Tq2 for TQ2_0 as Centered5 {
        const OFFSET: usize = 1;
        fn codes(u, block, quad) -> S::Ints { u.bit_field(block / 4 * 32 + 4 * quad, block % 4 * 2, 2) }
        fn scale(u, _, _) -> S::Floats { u.half(64) }
    }
    Q1_0 for Q1_0 as Centered5 {
        const OFFSET: usize = 1;
        fn codes(u, block, quad) -> S::Ints { u.single_bits(u.word(2 + 4 * block), quad, 1) }
        fn scale(u, _, _) -> S::Floats { u.half(0) }
    }
    Q2_0 for Q2_0 as Centered5 {
        const OFFSET: usize = 1;
        fn codes(u, block, quad) -> S::Ints { u.bit_field(2 + 8 * block + quad / 4 * 4, quad % 4 * 2, 2) }
        fn scale(u, _, _) -> S::Floats { u.half(0) }
    }
}

/// A table of values as codes with this offset.
const fn raised(mut table: [i8; 16], offset: i8) -> [i8; 16] {
    let mut i = 0;
    while i < 16 {
        table[i] += offset;
        i += 1;
    }
    table
}
