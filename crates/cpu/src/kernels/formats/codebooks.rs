//! The I-quants, in which four or eight weights share an index into a codebook.
//!
//! A table gives each weight a level in four bits, with room in the lowest for its sign. A byte shuffle then turns level
//! and sign into a code. `weights/split_codes.rs` has arranged the signs so that a shift and a mask put them in place.

use tokenmill_core::{DType, IQ2_MAGNITUDES, IQ3_S_MAGNITUDES, IQ3_XXS_MAGNITUDES, codebooks::*};

use super::{Centered5, Centered7, Centered7Halves, Chunk, Format, Unit, WithMin4, formats};
use crate::{
    kernels::{PANEL_ROWS, PLANE_ROWS, pointwise::store},
    simd::Simd,
};

/// The low bytes of four indices for each lane, and their high bytes.
pub(in crate::kernels) type IndexBytes<S> = [<S as Simd>::Ints; 2];

/// The words that [`join_indices`] may write: for each of eight blocks, up to eight 16-bit indices of each row.
pub(in crate::kernels) const INDEX_SCRATCH: usize = 8 * 4 * PANEL_ROWS;

/// Writes the wide indices of a chunk, which is one unit, as 16-bit numbers.
///
/// They are looked up by scalar loads. Those would stall if they had to wait for the vector code that joins each index.
#[inline(always)]
pub(in crate::kernels) fn join_indices<S: Simd, F: Format>(simd: S, chunk: Chunk, joined: &mut [f32]) {
    assert!(chunk.weights.len() >= F::BYTES * PLANE_ROWS);
    let high_mask = simd.splat_int(((1 << F::WIDE_INDEX_BITS) - 1) / 256 * 0x0100_0100);
    let low_mask = simd.splat_int(0x00ff_00ff);
    for lane in (0..PANEL_ROWS).step_by(S::LANES) {
        // SAFETY: the chunk holds the unit, as asserted.
        let unit = unsafe { F::unit(simd, chunk, 0, lane) };
        for block in 0..8 {
            for word in 0..F::WIDE_INDEX_WORDS {
                let [low, high] = F::indices(unit, block, word);
                let even = simd.or(simd.and(low, low_mask), simd.and(simd.shift_left(high, 8), high_mask));
                let odd = simd.or(simd.and(simd.shift_right(low, 8), low_mask), simd.and(high, high_mask));
                let at = 2 * (block * F::WIDE_INDEX_WORDS + word) * PANEL_ROWS + lane;
                store(simd, &mut joined[at..], simd.reinterpret(even));
                store(simd, &mut joined[at + PANEL_ROWS..], simd.reinterpret(odd));
            }
        }
    }
}

/// Moves the four levels in the low 16 bits to a byte each.
const fn levels_in_bytes(levels: u32) -> u32 {
    levels & 15 | (levels >> 4 & 15) << 8 | (levels >> 8 & 15) << 16 | (levels >> 12 & 15) << 24
}

/// Puts the first quad of each entry in the low nibbles and the second in the high ones, `shift` bits up. If the table
/// is longer than the codebook, its second half has the lowest bit of every nibble set.
const fn table_of_eights<const N: usize>(codebook: &[u32], shift: u32) -> [u32; N] {
    let mut table = [0; N];
    let mut i = 0;
    while i < N {
        let entry = codebook[i % codebook.len()];
        let flags = if i < codebook.len() { 0 } else { 0x1111_1111 };
        table[i] = (levels_in_bytes(entry) | levels_in_bytes(entry >> 16) << 4) << shift | flags;
        i += 1;
    }
    table
}

const fn table_of_fours<const N: usize>(codebook: &[u16; N]) -> [u32; N] {
    let mut table = [0; N];
    let mut i = 0;
    while i < N {
        table[i] = levels_in_bytes(codebook[i] as u32) << 1;
        i += 1;
    }
    table
}

static IQ1_S_TABLE: [u32; 2048] = table_of_eights(&IQ1_GRID, 0);
/// The index's twelfth bit is the sign of the shift that its eight weights share.
static IQ1_M_TABLE: [u32; 4096] = table_of_eights(&IQ1_GRID, 1);
static IQ2_XXS_TABLE: [u32; 256] = table_of_eights(&IQ2_XXS_GRID, 1);
static IQ2_XS_TABLE: [u32; 512] = table_of_eights(&IQ2_XS_GRID, 1);
static IQ2_S_TABLE: [u32; 1024] = table_of_eights(&IQ2_S_GRID, 1);
static IQ3_XXS_TABLE: [u32; 256] = table_of_fours(&IQ3_XXS_GRID);
static IQ3_S_TABLE: [u32; 512] = table_of_fours(&IQ3_S_GRID);

/// The code for each level and sign.
const fn signed_codes(magnitudes: &[i8], offset: i8) -> [i8; 16] {
    let mut codes = [0; 16];
    let mut level = 0;
    while level < magnitudes.len() {
        codes[2 * level] = offset + magnitudes[level];
        codes[2 * level + 1] = offset - magnitudes[level];
        level += 1;
    }
    codes
}

/// Eight times IQ1_M's values, -1, 0 and 1 plus or minus an eighth, with an offset of 64.
const IQ1_M_CODES: [i8; 16] = [57, 55, 65, 63, 73, 71, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

impl<S: Simd> Unit<S> {
    /// Moves four fields of `bits` bits from the low end of each lane to the low end of a byte each. The bits above them
    /// are not cleared.
    #[inline(always)]
    fn spread(self, fields: S::Ints, bits: usize) -> S::Ints {
        let simd = self.simd;
        let pair = (1 << (2 * bits)) - 1;
        let pairs = self.join(self.extract(fields, 0, pair), 16, self.extract(fields, 2 * bits, pair));
        simd.or(pairs, simd.shift_left(pairs, 8 - bits))
    }

    /// The byte of this block among the eight from `at`, in the low bits of each lane. The others are not cleared.
    #[inline(always)]
    fn byte_of_block(self, at: usize, block: usize) -> S::Ints {
        self.simd.shift_right(self.word(at + block / 4 * 4), block % 4 * 8)
    }

    /// Replaces the top four bits of a word of signs, which hold something else, by the eighth sign of each entry. That
    /// makes the number of its minus signs even.
    #[inline(always)]
    fn complete_signs(self, word: S::Ints) -> S::Ints {
        let simd = self.simd;
        let mut parity = word;
        for shift in [16, 8, 4] {
            parity = simd.xor(parity, simd.shift_left(parity, shift));
        }
        simd.xor(word, simd.and(parity, simd.splat_int(-1 << 28)))
    }

    /// The entry of a table for byte `index` of the words from `at` on.
    #[inline(always)]
    fn entry(self, table: &[u32; 256], at: usize, index: usize) -> S::Ints {
        let [first, second] = self.field(at + index / 4 * 4, 4);
        // SAFETY: formats name only fields inside their unit, and no byte is past the table's end.
        unsafe { self.simd.gather_entries::<u8>(table, [first.add(index % 4), second.wrapping_add(index % 4)]) }
    }

    /// The entry of a table for one of a block's wide indices.
    #[inline(always)]
    fn wide_entry<F: Format, const N: usize>(self, table: &[u32; N], block: usize, index: usize) -> S::Ints {
        const { assert!(N == 1 << F::WIDE_INDEX_BITS) };
        let word = 2 * (block * F::WIDE_INDEX_WORDS + index / 4) + index % 2;
        let first = self.indices.wrapping_add(4 * word * PANEL_ROWS + index % 4 / 2 * 2);
        // SAFETY: a GEMM joins the indices of each chunk before it reads any codes, and that masks them to below `N`.
        unsafe { self.simd.gather_entries::<u16>(table, [first, first.wrapping_add(4 * PLANE_ROWS)]) }
    }

    /// The nibbles that an entry of eight has for a quad.
    #[inline(always)]
    fn half_of(self, entry: S::Ints, quad: usize) -> S::Ints {
        self.extract(entry, quad % 2 * 4, 0x0f0f_0f0f)
    }

    #[inline(always)]
    fn iq2_codes(self, entry: S::Ints, signs: S::Ints, quad: usize) -> S::Ints {
        let signed = self.simd.or(entry, self.extract(signs, quad / 2, 0x1111_1111));
        self.simd.look_up(const { signed_codes(&IQ2_MAGNITUDES, 64) }, self.half_of(signed, quad))
    }

    #[inline(always)]
    fn iq3_codes(self, codes: [i8; 16], entry: S::Ints, signs: S::Ints, quad: usize) -> S::Ints {
        self.simd.look_up(codes, self.simd.or(entry, self.single_bits(signs, quad, 0)))
    }

    /// The f16 at `at`, times `factor`, times `number + ½`.
    #[inline(always)]
    fn scaled(self, at: usize, factor: f32, number: S::Ints) -> S::Floats {
        let simd = self.simd;
        simd.mul(self.half(at), simd.mul_add(simd.convert(number), simd.splat(factor), simd.splat(0.5 * factor)))
    }
}

formats! {
    Iq1S for IQ1_S as WithMin4 {
        const HAS_NARROW_TILES: bool = true;
        const UNROLLS_BLOCKS: bool = false;
        const WIDE_INDEX_BITS: usize = 11;
        const WIDE_INDEX_WORDS: usize = 1;
        fn indices(u, block, _) -> IndexBytes<S> { [u.word(2 + 4 * block), u.spread(u.short(34 + 2 * block), 3)] }
        fn codes(u, block, quad) -> S::Ints { u.half_of(u.wide_entry::<Self, _>(&IQ1_S_TABLE, block, quad / 2), quad) }
        fn scale(u, block, _) -> S::Floats { u.scaled(0, 2.0, u.extract(u.short(34 + 2 * block), 12, 7)) }
        fn min(u, block, _) -> S::Floats {
            // The codes are the values plus 1, and the top bit chooses between shifts of plus and minus an eighth.
            let is_lowered = u.simd.convert(u.simd.shift_right(u.short(34 + 2 * block), 15));
            u.simd.mul(Self::scale(u, block, 0), u.simd.mul_add(is_lowered, u.simd.splat(0.25), u.simd.splat(0.875)))
        }
    }
    Iq1M for IQ1_M as Centered7Halves {
        const HAS_NARROW_TILES: bool = true;
        const UNROLLS_BLOCKS: bool = false;
        const WIDE_INDEX_BITS: usize = 12;
        const WIDE_INDEX_WORDS: usize = 1;
        fn indices(u, block, _) -> IndexBytes<S> { [u.word(4 * block), u.spread(u.short(32 + 2 * block), 4)] }
        fn codes(u, block, quad) -> S::Ints {
            u.simd.look_up(IQ1_M_CODES, u.half_of(u.wide_entry::<Self, _>(&IQ1_M_TABLE, block, quad / 2), quad))
        }
        fn scale(u, block, group) -> S::Floats {
            let low = u.simd.shift_right(u.short(48 + block / 4 * 2), block % 4 * 4);
            let high = u.simd.shift_right(u.short(52), 2 * block);
            u.scaled(54, 0.25, u.join(u.extract(low, 2 * group, 3), 2, u.extract(high, group, 1)))
        }
    }
    Iq2Xxs for IQ2_XXS as Centered7 {
        const HAS_NARROW_TILES: bool = true;
        const UNROLLS_BLOCKS: bool = false;
        fn codes(u, block, quad) -> S::Ints {
            u.iq2_codes(u.entry(&IQ2_XXS_TABLE, 2 + 8 * block, quad / 2), u.complete_signs(u.word(6 + 8 * block)), quad)
        }
        fn scale(u, block, _) -> S::Floats { u.scaled(0, 0.25, u.simd.shift_right(u.word(6 + 8 * block), 28)) }
    }
    Iq2Xs for IQ2_XS as Centered7Halves {
        const HAS_NARROW_TILES: bool = true;
        const UNROLLS_BLOCKS: bool = false;
        const WIDE_INDEX_BITS: usize = 9;
        const WIDE_INDEX_WORDS: usize = 1;
        fn indices(u, block, _) -> IndexBytes<S> {
            [u.word(2 + 8 * block), u.spread(u.simd.shift_right(u.word(6 + 8 * block), 28), 1)]
        }
        fn codes(u, block, quad) -> S::Ints {
            let entry = u.wide_entry::<Self, _>(&IQ2_XS_TABLE, block, quad / 2);
            u.iq2_codes(entry, u.complete_signs(u.word(6 + 8 * block)), quad)
        }
        fn scale(u, block, group) -> S::Floats { u.scaled(0, 0.25, u.extract(u.byte_of_block(66, block), 4 * group, 15)) }
    }
    Iq2S for IQ2_S as Centered7Halves {
        const HAS_NARROW_TILES: bool = true;
        const UNROLLS_BLOCKS: bool = false;
        const WIDE_INDEX_BITS: usize = 10;
        const WIDE_INDEX_WORDS: usize = 1;
        fn indices(u, block, _) -> IndexBytes<S> {
            [u.word(2 + 4 * block), u.simd.shift_right(u.word(66 + block / 4 * 4), block % 4 * 2)]
        }
        fn codes(u, block, quad) -> S::Ints {
            u.iq2_codes(u.wide_entry::<Self, _>(&IQ2_S_TABLE, block, quad / 2), u.word(34 + 4 * block), quad)
        }
        fn scale(u, block, group) -> S::Floats { u.scaled(0, 0.25, u.extract(u.byte_of_block(74, block), 4 * group, 15)) }
    }
    Iq3Xxs for IQ3_XXS as Centered7 {
        const HAS_NARROW_TILES: bool = true;
        const UNROLLS_BLOCKS: bool = false;
        fn codes(u, block, quad) -> S::Ints {
            let entry = u.entry(&IQ3_XXS_TABLE, 2 + 8 * block, quad);
            u.iq3_codes(const { signed_codes(&IQ3_XXS_MAGNITUDES, 64) }, entry, u.complete_signs(u.word(66 + 4 * block)), quad)
        }
        fn scale(u, block, _) -> S::Floats { u.scaled(0, 0.5, u.simd.shift_right(u.word(66 + 4 * block), 28)) }
    }
    Iq3S for IQ3_S as Centered5 {
        const HAS_NARROW_TILES: bool = true;
        const UNROLLS_BLOCKS: bool = false;
        const WIDE_INDEX_BITS: usize = 9;
        const WIDE_INDEX_WORDS: usize = 2;
        fn indices(u, block, word) -> IndexBytes<S> {
            [u.word(2 + 8 * block + 4 * word), u.simd.shift_right(u.word(66 + block / 4 * 4), block % 4 + 4 * word)]
        }
        fn codes(u, block, quad) -> S::Ints {
            let entry = u.wide_entry::<Self, _>(&IQ3_S_TABLE, block, quad);
            u.iq3_codes(const { signed_codes(&IQ3_S_MAGNITUDES, 16) }, entry, u.word(74 + 4 * block), quad)
        }
        fn scale(u, block, _) -> S::Floats { u.scaled(0, 2.0, u.extract(u.word(106), 4 * block, 15)) }
    }
}
