//! Apple's Core Audio Format (CAF).
//!
//! symphonia's reader gives nothing of a file that is truncated, or whose recorder never wrote the size of its data.

use super::{Container, Item, MAX_PACKET, Queue, blocks::Blocks, mp4_boxes::elementary_stream};
use crate::{
    adpcm::Adpcm,
    codec::{BlockFormat, CodecConfig},
    error::{AudioError, AudioResult},
    input::{Input, be, field},
    pcm::{Encoding, Pcm},
};

/// The most bytes in the table of packets, which is enough for days.
const MAX_TABLE: u64 = 64 << 20;

/// The bytes of that table before its first packet.
const TABLE_HEADER: usize = 24;

/// The codecs whose packets are in that table.
const TABLE_CODECS: [&[u8]; 9] = [b"aac ", b"aach", b"aacp", b"alac", b"flac", b"opus", b".mp1", b".mp2", b".mp3"];

const BAD_TABLE: AudioError = AudioError::Damaged("its table of packets is not valid");

/// The `desc` chunk. A size of 0 means that the table has one for each packet.
struct Description {
    rate: u32,
    codec: Vec<u8>,
    flags: u64,
    packet_bytes: u64,
    packet_frames: u64,
    channels: u64,
    bits: u64,
}

/// Packets of a lossy or lossless codec, which the table cuts.
struct Packets {
    input: Input,
    description: Description,
    table: Vec<u8>,
    /// Where the next packet's entry is in the table.
    entry: usize,
    packets_left: u64,
    /// What must come before the first packet.
    preamble: Vec<Item>,
    seconds: f64,
}

pub(super) fn open(mut input: Input) -> AudioResult<Box<dyn Container>> {
    // The description is always the first chunk.
    let description = Description::read(&input.take(52)?[20..])?;
    let block_format = description.block_format()?;
    let mut cookie = Vec::new();
    let mut table = None;
    let mut data_start = None;
    while table.is_none() || data_start.is_none() || !input.peek(1)?.is_empty() {
        let header = input.take(12).map_err(|cause| if data_start.is_some() { AudioError::NoTable } else { cause })?;
        let size = be(&header, 4, 8)?;
        match &header[..4] {
            b"data" => {
                // The samples follow a count of edits. A size of -1 means that they go on to the end.
                input.skip(4)?;
                let size = size.checked_sub(4).filter(|_| size != u64::MAX);
                if let Some(format) = block_format {
                    return Ok(Box::new(Blocks::new(input, format, size)));
                }
                data_start = Some(input.position());
                if table.is_some() {
                    break;
                }
                let length = input.make_seekable()?;
                input.seek(input.position().saturating_add(size.ok_or(AudioError::NoTable)?).min(length))?;
            }
            b"kuki" if size <= MAX_PACKET as u64 => cookie = input.take(size as usize)?,
            b"pakt" if size <= MAX_TABLE => table = Some(input.take(size as usize)?),
            b"pakt" => return Err(BAD_TABLE),
            _ => input.skip(size)?,
        }
    }
    input.seek(data_start.unwrap_or_default())?;
    let table = table.unwrap_or_default();
    let [valid_frames, priming_frames] = [be(&table, 8, 8)?, be(&table, 16, 4)?];
    let [seconds, delay] = [valid_frames, priming_frames].map(|frames| frames as f64 / f64::from(description.rate));
    let preamble =
        vec![Item::Track { setup: description.codec_config(&cookie)?, delay }, Item::End(Some(delay + seconds))];
    Ok(Box::new(Packets {
        packets_left: be(&table, 0, 8)?,
        entry: TABLE_HEADER,
        input,
        description,
        table,
        preamble,
        seconds,
    }))
}

impl Description {
    fn read(body: &[u8]) -> AudioResult<Self> {
        Ok(Self {
            rate: f64::from_bits(be(body, 0, 8)?).round() as u32,
            codec: field(body, 8, 4)?.to_vec(),
            flags: be(body, 12, 4)?,
            packet_bytes: be(body, 16, 4)?,
            packet_frames: be(body, 20, 4)?,
            channels: be(body, 24, 4)?,
            bits: be(body, 28, 4)?,
        })
    }

    /// It is `None` for a codec whose packets are in a table.
    fn block_format(&self) -> AudioResult<Option<BlockFormat>> {
        let &Self { rate, flags, packet_bytes, channels, .. } = self;
        let pcm = |encoding, bits| Pcm::new(encoding, bits, flags & 2 == 0, channels, rate).map(BlockFormat::Pcm);
        let format = match self.codec[..] {
            [b'l', b'p', b'c', b'm'] => {
                // A sample may be padded to a wider type.
                let bits = self.bits.max(8 * packet_bytes / channels.max(1));
                pcm(if flags & 1 == 1 { Encoding::Float } else { Encoding::Signed }, bits)
            }
            [b'u', b'l', b'a', b'w'] => pcm(Encoding::MuLaw, 8),
            [b'a', b'l', b'a', b'w'] => pcm(Encoding::ALaw, 8),
            [b'i', b'm', b'a', b'4'] => Adpcm::of_quicktime(channels as usize, rate).map(BlockFormat::Adpcm),
            [b'm', b's', 0, tag @ (2 | 0x11)] => {
                Adpcm::of_wav(tag.into(), channels as usize, rate, packet_bytes as usize).map(BlockFormat::Adpcm)
            }
            _ if TABLE_CODECS.contains(&&self.codec[..]) => return Ok(None),
            _ => Err(AudioError::codec(&self.codec)),
        };
        format.map(Some)
    }

    fn codec_config(&self, cookie: &[u8]) -> AudioResult<CodecConfig> {
        Ok(match &self.codec[..] {
            b".mp1" => CodecConfig::Mp1,
            b".mp2" => CodecConfig::Mp2,
            b".mp3" => CodecConfig::Mp3,
            // An older cookie has the headers of two MP4 boxes before it.
            b"alac" => {
                CodecConfig::Alac(field(cookie, if cookie.get(4..8) == Some(b"frma") { 24 } else { 0 }, 24)?.to_vec())
            }
            b"flac" => CodecConfig::Flac(field(cookie, 16, 34)?.to_vec()),
            b"opus" if self.channels > 2 => {
                return Err(AudioError::Unsupported("Opus that is neither mono nor stereo".into()));
            }
            // The cookie of Opus is not documented. Without it, there is no gain and the usual order of channels.
            b"opus" => CodecConfig::Opus([&b"OpusHead\x01"[..], &[self.channels as u8], &[0; 9]].concat()),
            // The cookie of AAC is an `esds` box without its version.
            _ => elementary_stream(&[&[0; 4], cookie].concat())?,
        })
    }
}

impl Packets {
    /// A size that is the same for all packets, or else the next number in the table, which has seven bits in each byte.
    fn size(&mut self, fixed: u64) -> AudioResult<u64> {
        if fixed > 0 {
            return Ok(fixed);
        }
        let rest = self.table.get(self.entry..).unwrap_or_default();
        let len = rest.iter().take(8).position(|&byte| byte < 128).ok_or(BAD_TABLE)? + 1;
        self.entry += len;
        Ok(rest[..len].iter().fold(0, |size, &byte| size << 7 | u64::from(byte & 127)))
    }
}

impl Container for Packets {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        if self.packets_left == 0 {
            return Ok(false);
        }
        self.packets_left -= 1;
        let bytes = self.size(self.description.packet_bytes)?;
        self.size(self.description.packet_frames)?;
        if bytes > MAX_PACKET as u64 {
            return Err(BAD_TABLE);
        }
        let packet = Item::packet(self.input.take(bytes as usize)?);
        queue.extend(self.preamble.drain(..).chain([packet]));
        Ok(true)
    }

    fn seconds(&self) -> Option<f64> {
        Some(self.seconds)
    }
}
