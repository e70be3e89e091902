//! Rearranges the codes that ggml splits over two places in a block, so that fewer instructions decode them.
//!
//! The functions take `rows` rows whose fields are interleaved: one row as a file has it, or the eight of a plane.

use tokenmill_core::DType;

/// The low six bits of each byte of a word.
const SIX_BITS: u32 = 0x3f3f_3f3f;

/// Changes whole blocks from the file's layout to the one that the kernels read.
pub(super) fn rearrange(dtype: DType, rows: usize, blocks: &mut [u8]) {
    match dtype {
        DType::Q5_0 | DType::Q5_1 => map_fifth_bits(dtype, rows, blocks, spread_fifth_bits),
        DType::Q6_K => {
            for block in blocks.chunks_exact_mut(rows * dtype.block_bytes()) {
                // Put the first half's `qh` right after its `ql`.
                block[rows * 64..rows * 160].rotate_right(rows * 32);
                map_q6_k_words(rows, block, join_q6_k_codes);
            }
        }
        _ => {}
    }
}

/// Undoes [`rearrange`].
pub(super) fn restore(dtype: DType, rows: usize, blocks: &mut [u8]) {
    match dtype {
        DType::Q5_0 | DType::Q5_1 => map_fifth_bits(dtype, rows, blocks, gather_fifth_bits),
        DType::Q6_K => {
            for block in blocks.chunks_exact_mut(rows * dtype.block_bytes()) {
                map_q6_k_words(rows, block, split_q6_k_codes);
                block[rows * 64..rows * 160].rotate_left(rows * 32);
            }
        }
        _ => {}
    }
}

/// Applies `change` to each word that holds the fifth bits of 32 codes.
fn map_fifth_bits(dtype: DType, rows: usize, blocks: &mut [u8], change: impl Fn(u32) -> u32) {
    let start = if dtype == DType::Q5_0 { 2 } else { 4 };
    for block in blocks.chunks_exact_mut(rows * dtype.block_bytes()) {
        for word in block[rows * start..rows * (start + 4)].as_chunks_mut().0 {
            *word = change(u32::from_le_bytes(*word)).to_le_bytes();
        }
    }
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
