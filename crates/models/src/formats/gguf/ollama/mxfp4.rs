//! The MXFP4 layout of Ollama's first gpt-oss files, which predate GGML's own.

use std::ops::Range;

use tokenmill_core::transcode::{StoredRows, Transcode};

/// Its number among the weight types. GGML withdrew that number before GGUF began.
pub(in crate::formats::gguf) const TYPE_NUMBER: u32 = 4;

/// A scale, and 32 codes of 4 bits.
const BLOCK_BYTES: usize = 17;

/// Blocks with codes `2i` and `2i + 1` in byte `i`, where GGML has codes `i` and `i + 16`.
#[derive(Debug)]
pub(in crate::formats::gguf) struct SequentialMxfp4;

impl Transcode for SequentialMxfp4 {
    fn convert(&self, stored: &StoredRows, rows: Range<usize>, output: &mut [u8]) {
        let row_bytes = output.len() / rows.len().max(1);
        let blocks = stored.codes.from(rows.start * row_bytes).as_chunks::<BLOCK_BYTES>().0;
        for (block, target) in blocks.iter().zip(output.as_chunks_mut::<BLOCK_BYTES>().0) {
            let code = |index: usize| block[1 + index / 2] >> (index % 2 * 4) & 0xf;
            target[0] = block[0];
            for (index, byte) in target[1..].iter_mut().enumerate() {
                *byte = code(index) | code(index + 16) << 4;
            }
        }
    }
}
