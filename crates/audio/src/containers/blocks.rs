//! The samples of an AIFF or CAF file that are in blocks of one size.
//!
//! As in WAV, a recorder that is killed may leave a header that declares too little. So whatever follows the declared
//! samples is read as more of them, unless it is a chunk.

use super::{Container, Item, Queue, is_chunk_name};
use crate::{
    codec::BlockFormat,
    error::{AudioError, AudioResult},
    input::{Input, be},
};

pub(super) struct Blocks {
    input: Input,
    format: BlockFormat,
    /// The bytes that are left of those that were declared, if any were.
    left: Option<u64>,
    seconds: Option<f64>,
    has_begun: bool,
}

impl Blocks {
    /// `input` is at the first sample, and `size` is the number of bytes that its header declares.
    pub(super) fn new(input: Input, format: BlockFormat, size: Option<u64>) -> Self {
        Self { input, format, left: size, seconds: size.map(|size| format.seconds(size)), has_begun: false }
    }

    /// Whether the file ends after `offset` more bytes, but for chunks.
    fn ends_after(&mut self, offset: usize) -> AudioResult<bool> {
        let rest = self.input.peek_at(offset, 9)?;
        // AIFF pads a chunk of odd size.
        let rest = rest.strip_prefix(&[0]).unwrap_or(rest);
        if rest.starts_with(b"FORM") || rest.starts_with(b"caff") {
            return Err(AudioError::Damaged("another file was joined to it"));
        }
        // Samples may spell a name by chance, but seldom a small size after it too.
        Ok(rest.len() < 8 || (is_chunk_name(&rest[..4]) && be(rest, 4, 1)? == 0))
    }
}

impl Container for Blocks {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        let block = self.format.block_bytes();
        if let Some(left) = self.left.filter(|&left| left < block as u64) {
            if self.ends_after(left as usize)? {
                return Ok(false);
            }
            self.left = None;
            self.seconds = None;
        }
        let wanted = self.left.unwrap_or(u64::MAX).min(self.format.packet_bytes() as u64);
        let whole = self.input.peek(wanted as usize)?.len() / block * block;
        if whole == 0 {
            return if self.left.is_none() { Ok(false) } else { Err(AudioError::Truncated) };
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            queue.push_back(Item::Track { setup: self.format.setup(), delay: 0.0 });
        }
        queue.push_back(Item::packet(self.input.take(whole)?));
        self.left = self.left.map(|left| left - whole as u64);
        Ok(true)
    }

    fn seconds(&self) -> Option<f64> {
        self.seconds
    }
}
