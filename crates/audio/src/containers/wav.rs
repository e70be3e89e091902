//! WAV and RF64.
//!
//! A recorder that is killed leaves a header that declares too little data. So whatever follows the declared data is
//! also read as samples, unless it is a chunk, a tag or another WAV file.
//!
//! symphonia's reader stops at the declared size without an error, and does not read RF64.

use super::{Container, Item, MAX_PACKET, Queue, is_chunk_name, mpeg, skip_id3};
use crate::{
    adpcm::Adpcm,
    codec::BlockFormat,
    error::{AudioError, AudioResult},
    input::{Input, le},
    pcm::{Encoding, Pcm},
};

/// The bytes of an ID3v1 tag.
const TAG: usize = 128;

struct Wav {
    input: Input,
    format: BlockFormat,
    header: Header,
    extent: Extent,
    /// The bytes of samples since the header.
    done: u64,
    seconds: Option<f64>,
}

struct Header {
    payload: Payload,
    /// The size of the sample data, unless the header has a placeholder.
    size: Option<u64>,
    /// The position at which the file says that it ends, or 0.
    end: u64,
}

/// What the data chunk holds.
#[derive(Clone, Copy)]
enum Payload {
    Blocks(BlockFormat),
    /// A stream of MP3 or MP2 frames.
    Mpeg,
}

/// How far the samples go.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    /// Up to this position.
    Declared(u64),
    /// To the end of the input, since the header gives no size.
    Unknown,
    /// To the end of the input, past the size that the header gives.
    Overrun,
}

impl Header {
    /// Reads up to the first sample.
    fn read(input: &mut Input) -> AudioResult<Self> {
        let start = input.position();
        let riff = le(&input.take(12)?, 4, 4)?;
        let mut end = if is_placeholder(riff) { 0 } else { start + 8 + riff };
        let mut payload = None;
        let mut long_size = None;
        loop {
            let header = input.take(8)?;
            let size = le(&header, 4, 4)?;
            match &header[..4] {
                b"data" => {
                    let size = match size {
                        0xFFFF_FFFF => long_size,
                        // The data may really be empty if the file declares other chunks after it.
                        0 if end > input.position() => Some(0),
                        _ => Some(size).filter(|&size| !is_placeholder(size)),
                    };
                    let payload = payload.ok_or(AudioError::Damaged("there is no fmt chunk before the data"))?;
                    return Ok(Self { payload, size, end });
                }
                b"fmt " | b"ds64" => {
                    let wanted = size.min(40) as usize;
                    let body = input.peek(wanted)?.get(..wanted).ok_or(AudioError::Truncated)?;
                    if header[0] == b'f' {
                        payload = Some(read_format(body)?);
                    } else {
                        let long =
                            |at| le(body, at, 8).map(|size| (1..i64::MAX as u64).contains(&size).then_some(size));
                        end = long(0)?.map_or(0, |riff| start + 8 + riff);
                        long_size = long(8)?;
                    }
                }
                [0, 0, 0, 0] => return Err(AudioError::Damaged("a chunk has no name")),
                _ => {}
            }
            input.skip(size)?;
            // Some writers leave out the padding of odd chunks.
            if size % 2 == 1 && !matches!(input.peek(4)?, b"data" | b"fmt ") {
                input.skip(1)?;
            }
        }
    }

    fn extent(&self, first_sample: u64) -> Extent {
        self.size.map_or(Extent::Unknown, |size| Extent::Declared(first_sample + size))
    }
}

/// What may follow the declared data, other than more samples.
enum Trailer {
    End,
    Wav,
    Id3,
    /// A further `data` chunk of this size.
    Data(u64),
    /// Metadata of this many bytes in all.
    Metadata(u64),
}

pub(super) fn open(mut input: Input) -> AudioResult<Box<dyn Container>> {
    let header = Header::read(&mut input)?;
    let Payload::Blocks(format) = header.payload else {
        // The frames tell their own length, and their reader passes over the chunks that follow them.
        while skip_id3(&mut input)? {}
        let has_frames = mpeg::find_first_frame(&mut input)?;
        return if has_frames { Ok(Box::new(mpeg::Mpeg::new(input))) } else { Err(AudioError::NoSamples) };
    };
    let seconds = header.size.map(|size| format.seconds(size));
    Ok(Box::new(Wav { extent: header.extent(input.position()), input, format, header, done: 0, seconds }))
}

impl Wav {
    /// What starts `offset` bytes ahead, or `None` for samples.
    fn trailer(&mut self, offset: usize) -> AudioResult<Option<Trailer>> {
        let bytes = self.input.peek_at(offset, TAG + 4)?.to_vec();
        let after_tag = bytes.get(TAG..);
        Ok(match bytes[..] {
            [] => Some(Trailer::End),
            [b'R', b'I' | b'F', _, _, _, _, _, _, b'W', b'A', b'V', b'E', ..] => Some(Trailer::Wav),
            [b'I', b'D', b'3', 2..=4, 0, _, ..128, ..128, ..128, ..128, ..] => Some(Trailer::Id3),
            [b'T', b'A', b'G', ..] if matches!(after_tag, Some(b"" | b"RIFF")) => Some(Trailer::Metadata(TAG as u64)),
            _ if bytes.starts_with(b"APETAGEX") && bytes.len() >= 32 => {
                Some(Trailer::Metadata(32 + le(&bytes, 12, 4)?))
            }
            [b'd', b'a', b't', b'a', _, _, _, _, ..] => Some(Trailer::Data(le(&bytes, 4, 4)?)),
            _ if bytes.len() >= 8 && is_chunk_name(&bytes[..4]) => {
                let size = 8 + le(&bytes, 4, 4)?;
                self.is_chunk(offset, size)?.then_some(Trailer::Metadata(size))
            }
            _ => None,
        })
    }

    /// Samples may spell a name by chance. A real chunk also ends within the file's declared size, or where another begins.
    fn is_chunk(&mut self, offset: usize, size: u64) -> AudioResult<bool> {
        if self.input.position() + offset as u64 + size <= self.header.end {
            return Ok(true);
        }
        if size > MAX_PACKET as u64 {
            return Ok(false);
        }
        let Some((_, after)) = self.input.peek_at(offset + size as usize - 1, 6)?.split_first() else {
            return Ok(false);
        };
        let after = after.strip_prefix(&[0]).unwrap_or(after);
        Ok(after.is_empty() || after.get(..3).is_some_and(is_chunk_name))
    }

    /// Handles what follows the declared data, after `left` remaining bytes that are less than a frame. Returns false
    /// at the end.
    fn pass_trailer(&mut self, left: usize) -> AudioResult<bool> {
        // A chunk of odd size is followed by a byte of padding, which some writers leave out.
        let has_padding = self.input.peek_at(left, 1)? == [0];
        let offset = left + usize::from(has_padding);
        let may_pad =
            (self.input.position() + left as u64) % 2 == 1 || self.header.size.is_some_and(|size| size % 2 == 1);
        let trailer = if has_padding && !may_pad { None } else { self.trailer(offset)? };
        let Some(trailer) = trailer else {
            self.extent = Extent::Overrun;
            self.seconds = None;
            return Ok(true);
        };
        let size = match trailer {
            Trailer::End => return Ok(false),
            Trailer::Wav => {
                self.input.skip(offset as u64)?;
                self.header = Header::read(&mut self.input)?;
                let Payload::Blocks(format) = self.header.payload else {
                    return Err(AudioError::Damaged("a WAV file with MP3 was joined to it"));
                };
                self.format = format;
                self.extent = self.header.extent(self.input.position());
                self.done = 0;
                self.seconds = None;
                return Ok(true);
            }
            Trailer::Id3 => {
                self.input.skip(offset as u64)?;
                skip_id3(&mut self.input)?;
                0
            }
            Trailer::Data(size) => {
                self.input.skip(offset as u64 + 8)?;
                size
            }
            // All the samples are there, even if the metadata is cut off.
            Trailer::Metadata(size) => match self.input.skip(offset as u64 + size) {
                Err(AudioError::Truncated) => return Ok(false),
                other => other.map(|()| 0)?,
            },
        };
        self.extent = Extent::Declared(self.input.position() + size);
        Ok(true)
    }
}

/// Whether this is a size that programs write when they cannot know the real one.
fn is_placeholder(size: u64) -> bool {
    matches!(size, 0 | 0x7FFF_0000..=0x8000_0100 | 0xFFFF_0000..)
}

fn read_format(body: &[u8]) -> AudioResult<Payload> {
    let tag = match le(body, 0, 2)? {
        0xFFFE => le(body, 24, 2)?,
        tag => tag,
    };
    let channels = le(body, 2, 2)?;
    let rate = le(body, 4, 4)? as u32;
    let block = le(body, 12, 2)?;
    let bits = le(body, 14, 2)?;
    let encoding = match tag {
        1 if bits <= 8 => Encoding::Unsigned,
        1 => Encoding::Signed,
        3 => Encoding::Float,
        6 => Encoding::ALaw,
        7 => Encoding::MuLaw,
        2 | 0x11 if bits == 4 => {
            return Ok(Payload::Blocks(BlockFormat::Adpcm(Adpcm::of_wav(
                tag,
                channels as usize,
                rate,
                block as usize,
            )?)));
        }
        2 | 0x11 => return Err(AudioError::Unsupported(format!("{bits}-bit ADPCM"))),
        0x50 | 0x55 => return Ok(Payload::Mpeg),
        0x31 => return Err(AudioError::codec(b"GSM")),
        _ => return Err(AudioError::Unsupported(format!("the WAV codec {tag:#06x}"))),
    };
    // Samples of over 16 bits may be padded to a wider type.
    let bits = if bits > 16 { bits.max(8 * (block / channels.max(1))) } else { bits };
    Ok(Payload::Blocks(BlockFormat::Pcm(Pcm::new(encoding, bits, false, channels, rate)?)))
}

impl Container for Wav {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        let block = self.format.block_bytes();
        let left = match self.extent {
            Extent::Declared(end) => end - self.input.position(),
            Extent::Unknown | Extent::Overrun => u64::MAX,
        };
        let may_end_short = matches!(self.format, BlockFormat::Adpcm(_));
        if left == 0 || (left < block as u64 && !may_end_short) {
            return self.pass_trailer(left as usize);
        }
        let bytes = self.input.peek(left.min(self.format.packet_bytes() as u64) as usize)?;
        let whole = if may_end_short { bytes.len() } else { bytes.len() / block * block };
        if whole == 0 {
            let only_padding = bytes.len() as u64 <= self.done % 2;
            let is_whole = self.extent == Extent::Overrun || (self.extent == Extent::Unknown && only_padding);
            return if is_whole { Ok(false) } else { Err(AudioError::Truncated) };
        }
        if self.done == 0 {
            queue.push_back(Item::Track { setup: self.format.setup(), delay: 0.0 });
        }
        queue.push_back(Item::packet(self.input.take(whole)?));
        self.done += whole as u64;
        Ok(true)
    }

    fn seconds(&self) -> Option<f64> {
        self.seconds
    }
}
