//! Rearranges the bits within the blocks of some of ggml's types, so that fewer instructions decode them.
//!
//! The functions take `rows` rows whose fields are interleaved: one row as a file has it, or the eight of a plane.

use std::{array, ops::Range};

use tokenmill_core::DType;

/// The low six bits of each byte of a word.
const SIX_BITS: u32 = 0x3f3f_3f3f;

/// Changes whole blocks from the file's layout to the one that the kernels read.
pub(super) fn rearrange(dtype: DType, rows: usize, blocks: &mut [u8]) {
    match dtype {
        DType::Q5_0 => map_words(dtype, rows, blocks, 2..6, spread_fifth_bits),
        DType::Q5_1 => map_words(dtype, rows, blocks, 4..8, spread_fifth_bits),
        DType::Q6_K => {
            for block in blocks.chunks_exact_mut(rows * dtype.block_bytes()) {
                // Put the first half's `qh` right after its `ql`.
                block[rows * 64..rows * 160].rotate_right(rows * 32);
                map_q6_k_words(rows, block, join_q6_k_codes);
            }
        }
        DType::IQ2_XXS => map_word_pairs(dtype, rows, blocks, |[indices, signs]| [indices, spread_seven_signs(signs)]),
        DType::IQ2_XS => map_word_pairs(dtype, rows, blocks, split_iq2_xs),
        DType::IQ3_XXS => map_words(dtype, rows, blocks, 66..98, spread_seven_signs),
        DType::IQ1_M => map_iq1_m_scales(rows, blocks, gather_iq1_m_scales),
        _ => transpose_bits(dtype, rows, blocks),
    }
}

/// Undoes [`rearrange`].
pub(super) fn restore(dtype: DType, rows: usize, blocks: &mut [u8]) {
    match dtype {
        DType::Q5_0 => map_words(dtype, rows, blocks, 2..6, gather_fifth_bits),
        DType::Q5_1 => map_words(dtype, rows, blocks, 4..8, gather_fifth_bits),
        DType::Q6_K => {
            for block in blocks.chunks_exact_mut(rows * dtype.block_bytes()) {
                map_q6_k_words(rows, block, split_q6_k_codes);
                block[rows * 64..rows * 160].rotate_left(rows * 32);
            }
        }
        DType::IQ2_XXS => map_word_pairs(dtype, rows, blocks, |[indices, signs]| [indices, gather_seven_signs(signs)]),
        DType::IQ2_XS => map_word_pairs(dtype, rows, blocks, join_iq2_xs),
        DType::IQ3_XXS => map_words(dtype, rows, blocks, 66..98, gather_seven_signs),
        DType::IQ1_M => map_iq1_m_scales(rows, blocks, scatter_iq1_m_scales),
        _ => transpose_bits(dtype, rows, blocks),
    }
}

/// The rearrangements that undo themselves.
fn transpose_bits(dtype: DType, rows: usize, blocks: &mut [u8]) {
    match dtype {
        DType::Q1_0 => map_words(dtype, rows, blocks, 2..18, transpose_single_bits),
        DType::IQ2_S => {
            map_words(dtype, rows, blocks, 34..66, transpose_single_bits);
            map_words(dtype, rows, blocks, 66..74, transpose_bit_pairs);
        }
        DType::IQ3_S => map_words(dtype, rows, blocks, 66..106, transpose_single_bits),
        DType::Q2_0 => map_words(dtype, rows, blocks, 2..18, transpose_bit_pairs),
        _ => {}
    }
}

/// Applies `change` to each word in these bytes of each block.
fn map_words(dtype: DType, rows: usize, blocks: &mut [u8], bytes: Range<usize>, change: impl Fn(u32) -> u32) {
    for block in blocks.chunks_exact_mut(rows * dtype.block_bytes()) {
        for word in block[rows * bytes.start..rows * bytes.end].as_chunks_mut().0 {
            *word = change(u32::from_le_bytes(*word)).to_le_bytes();
        }
    }
}

/// Applies `change` to the two words of each 32 weights of IQ2_XXS or IQ2_XS.
fn map_word_pairs(dtype: DType, rows: usize, blocks: &mut [u8], change: impl Fn([u32; 2]) -> [u32; 2]) {
    for block in blocks.chunks_exact_mut(rows * dtype.block_bytes()) {
        for pairs in block[rows * 2..rows * 66].as_chunks_mut::<4>().0.chunks_exact_mut(2 * rows) {
            let (firsts, seconds) = pairs.split_at_mut(rows);
            for (first, second) in firsts.iter_mut().zip(seconds) {
                [*first, *second] = change([*first, *second].map(u32::from_le_bytes)).map(u32::to_le_bytes);
            }
        }
    }
}

/// Swaps the bits in `mask` with those that are `distance` places higher.
#[inline(always)]
fn swap_bits(word: u32, mask: u32, distance: u32) -> u32 {
    let differing = (word ^ word >> distance) & mask;
    word ^ differing ^ differing << distance
}

/// Moves the bit of weight `8k + 4h + b` to bit `k + 4h` of byte `b`, or back.
#[inline(always)]
fn transpose_single_bits(word: u32) -> u32 {
    swap_bits(swap_bits(word, 0x00aa_00aa, 7), 0xcccc, 14)
}

/// Moves 2-bit field `b` of byte `q` to field `q` of byte `b`, or back.
#[inline(always)]
fn transpose_bit_pairs(word: u32) -> u32 {
    swap_bits(swap_bits(word, 0x00cc_00cc, 6), 0xf0f0, 12)
}

/// Takes four runs of seven signs, and four other bits above those. The signs are arranged as [`transpose_single_bits`]
/// does it. That leaves the places of the eighth signs, at the top, to the other four bits.
#[inline(always)]
fn spread_seven_signs(word: u32) -> u32 {
    let bytes = (0..4).fold(0, |bytes, k| bytes | (word >> (7 * k) & 127) << (8 * k));
    transpose_single_bits(bytes) | word & 0xf000_0000
}

fn gather_seven_signs(word: u32) -> u32 {
    let bytes = transpose_single_bits(word);
    (0..4).fold(word & 0xf000_0000, |signs, k| signs | (bytes >> (8 * k) & 127) << (7 * k))
}

/// Turns four 9-bit indices with seven signs each into the form of IQ2_XXS, with the ninth bits where that has a scale.
#[inline(always)]
fn split_iq2_xs(words: [u32; 2]) -> [u32; 2] {
    let mut indices = 0;
    let mut signs = 0;
    for k in 0..4 {
        let short = words[k / 2] >> (k % 2 * 16) & 0xffff;
        indices |= (short & 255) << (8 * k);
        signs |= short >> 9 << (7 * k) | (short >> 8 & 1) << (28 + k);
    }
    [indices, spread_seven_signs(signs)]
}

fn join_iq2_xs([indices, signs]: [u32; 2]) -> [u32; 2] {
    let signs = gather_seven_signs(signs);
    let short = |k: u32| indices >> (8 * k) & 255 | (signs >> (28 + k) & 1) << 8 | (signs >> (7 * k) & 127) << 9;
    [short(0) | short(1) << 16, short(2) | short(3) << 16]
}

/// Applies `change` to the four 16-bit words that hold the scales of each IQ1_M block.
fn map_iq1_m_scales(rows: usize, blocks: &mut [u8], change: impl Fn([u16; 4]) -> [u16; 4]) {
    for block in blocks.chunks_exact_mut(rows * DType::IQ1_M.block_bytes()) {
        let shorts = block[rows * 48..].as_chunks_mut().0;
        for row in 0..rows {
            let changed = change(array::from_fn(|index| u16::from_le_bytes(shorts[index * rows + row])));
            for (index, short) in changed.into_iter().enumerate() {
                shorts[index * rows + row] = short.to_le_bytes();
            }
        }
    }
}

/// In the file, each word has four scales of 3 bits and a quarter of the block's F16 scale. This gives two words with
/// the low two bits of the 16 scales, one with their high bits, and the F16.
fn gather_iq1_m_scales(stored: [u16; 4]) -> [u16; 4] {
    let mut gathered = [0; 4];
    for i in 0..16 {
        let scale = stored[i / 4] >> (i % 4 * 3);
        gathered[i / 8] |= (scale & 3) << (i % 8 * 2);
        gathered[2] |= (scale >> 2 & 1) << i;
        gathered[3] |= (stored[i / 4] >> (12 + i % 4) & 1) << i;
    }
    gathered
}

fn scatter_iq1_m_scales(gathered: [u16; 4]) -> [u16; 4] {
    let mut stored = [0; 4];
    for i in 0..16 {
        let scale = gathered[i / 8] >> (i % 8 * 2) & 3 | (gathered[2] >> i & 1) << 2;
        stored[i / 4] |= scale << (i % 4 * 3) | (gathered[3] >> i & 1) << (12 + i % 4);
    }
    stored
}

/// Moves the bit of code `4q + b` to bit `q` of byte `b`, where a shift and a mask can reach it.
fn spread_fifth_bits(bits: u32) -> u32 {
    u32::from_le_bytes([0, 1, 2, 3].map(|byte| {
        let x = bits >> byte & 0x1111_1111;
        let x = (x | x >> 3) & 0x0303_0303;
        let x = (x | x >> 6) & 0x000f_000f;
        (x | x >> 12) as u8
    }))
}

fn gather_fifth_bits(spread: u32) -> u32 {
    (0..32).fold(0, |bits, code| bits | (spread >> (code % 4 * 8 + code / 4) & 1) << code)
}

/// Applies `change` to each three words that together hold the same quad of four Q6_K blocks: two of ggml's `ql`,
/// and one of its `qh`.
fn map_q6_k_words(rows: usize, super_block: &mut [u8], change: impl Fn([u32; 3]) -> [u32; 3]) {
    let run = 8 * rows;
    for half in super_block.as_chunks_mut::<4>().0.chunks_exact_mut(3 * run) {
        let (first, rest) = half.split_at_mut(run);
        let (second, third) = rest.split_at_mut(run);
        for ((first, second), third) in first.iter_mut().zip(second).zip(third) {
            [*first, *second, *third] = change([*first, *second, *third].map(u32::from_le_bytes)).map(u32::to_le_bytes);
        }
    }
}

/// Gives each of three blocks the low six bits of a byte, where one mask decodes it. The fourth block takes the top two
/// bits of all three bytes, in the form that [`fourth_q6_k_quad`] reads.
#[inline(always)]
fn join_q6_k_codes([even, odd, high]: [u32; 3]) -> [u32; 3] {
    let join = |low: u32, high: u32| low & 0x0f0f_0f0f | (high & 0x0303_0303) << 4;
    let whole = [join(even, high), join(odd, high >> 2), join(even >> 4, high >> 4)];
    let fourth = join(odd >> 4, high >> 6);
    // Decoding mixes bits of the other three codes into the fourth. Mixing them in here too cancels that.
    let mixed = fourth ^ fourth_q6_k_quad(whole);
    [
        whole[0] | (mixed & 0x0303_0303) << 6,
        whole[1] | (mixed & 0x0c0c_0c0c) << 4,
        whole[2] | (mixed & 0x3030_3030) << 2,
    ]
}

/// Shifts the top two bits of each byte of three words into one code. It needs only one mask, since it uses XOR.
#[inline(always)]
fn fourth_q6_k_quad([first, second, third]: [u32; 3]) -> u32 {
    (first >> 6 ^ second >> 4 ^ third >> 2) & SIX_BITS
}

fn split_q6_k_codes(words: [u32; 3]) -> [u32; 3] {
    let quads = [words[0], words[1], words[2], fourth_q6_k_quad(words)];
    let low = quads.map(|quad| quad & 0x0f0f_0f0f);
    let high = quads.map(|quad| quad >> 4 & 0x0303_0303);
    [low[0] | low[2] << 4, low[1] | low[3] << 4, high[0] | high[1] << 2 | high[2] << 4 | high[3] << 6]
}
