//! AIFF and AIFF-C.
//!
//! symphonia's reader stops at the declared size without an error, and does not read `ima4`.

use super::{Container, blocks::Blocks};
use crate::{
    adpcm::Adpcm,
    codec::BlockFormat,
    error::{AudioError, AudioResult},
    input::{Input, be, field},
    pcm::{Encoding, Pcm},
};

pub(super) fn open(mut input: Input) -> AudioResult<Box<dyn Container>> {
    let is_compressed = input.take(12)?.ends_with(b"AIFC");
    let mut format = None;
    // Where the samples are, and their size, if they come before their format.
    let mut earlier_samples = None;
    loop {
        let header = input.take(8)?;
        let size = be(&header, 4, 4)?;
        let next_chunk = input.position() + size.next_multiple_of(2);
        match &header[..4] {
            b"COMM" => {
                let found = read_format(input.peek(size.min(22) as usize)?, is_compressed)?;
                if let Some((position, size)) = earlier_samples {
                    input.seek(position)?;
                    return Ok(Box::new(Blocks::new(input, found, size)));
                }
                format = Some(found);
            }
            b"SSND" => {
                let offset = be(&input.take(8)?, 0, 4)?;
                input.skip(offset)?;
                // A program that writes to a pipe leaves a size of zero, or one near the largest.
                let size = size.checked_sub(8 + offset).filter(|size| !matches!(size, 0x7F00_0000..=0x8000_0100));
                if let Some(format) = format {
                    return Ok(Box::new(Blocks::new(input, format, size)));
                }
                input.make_seekable()?;
                earlier_samples = Some((input.position(), size));
            }
            _ => {}
        }
        input.skip(next_chunk.saturating_sub(input.position()))?;
    }
}

fn read_format(body: &[u8], is_compressed: bool) -> AudioResult<BlockFormat> {
    let channels = be(body, 0, 2)?;
    let bits = be(body, 6, 2)?;
    // The rate is a float of 80 bits.
    let rate = (be(body, 10, 8)? as f64 * 2f64.powi(be(body, 8, 2)? as i32 - 16383 - 63)).round() as u32;
    let name = if is_compressed { field(body, 18, 4)? } else { b"NONE" };
    let (encoding, bits, is_big_endian) = match &name.to_ascii_lowercase()[..] {
        b"none" | b"twos" => (Encoding::Signed, bits, true),
        b"sowt" => (Encoding::Signed, bits, false),
        b"in24" => (Encoding::Signed, 24, true),
        b"in32" => (Encoding::Signed, 32, true),
        b"42ni" => (Encoding::Signed, 24, false),
        b"23ni" => (Encoding::Signed, 32, false),
        b"fl32" => (Encoding::Float, 32, true),
        b"fl64" => (Encoding::Float, 64, true),
        b"raw " => (Encoding::Unsigned, 8, true),
        b"ulaw" => (Encoding::MuLaw, 8, true),
        b"alaw" => (Encoding::ALaw, 8, true),
        b"ima4" => return Adpcm::of_quicktime(channels as usize, rate).map(BlockFormat::Adpcm),
        _ => return Err(AudioError::codec(name)),
    };
    Pcm::new(encoding, bits, is_big_endian, channels, rate).map(BlockFormat::Pcm)
}
