//! Native FLAC. A frame does not give its size: it ends where its checksum holds and another frame starts.
//!
//! symphonia's reader ends without an error when a file that declares no length is truncated, and skips most of a
//! second file that is concatenated to the first.

use symphonia::core::{
    checksum::{Crc8Ccitt, Crc16Ansi},
    io::Monitor,
};

use super::{Container, Item, LOST, MAX_JUNK, Queue};
use crate::{
    codec::CodecConfig,
    error::{AudioError, AudioResult},
    input::{Input, be},
};

const MAX_HEADER: usize = 16;
/// The most frames in a row that may fail their checksum.
const MAX_BAD: u64 = 100;

pub(super) struct Flac {
    input: Input,
    info: Option<Vec<u8>>,
    rate: u32,
    block: u64,
    frame_bytes: usize,
    total: Option<u64>,
    /// The sample after the last good frame.
    next: u64,
    /// The number of the first sample, which is not 0 in a file that was cut out of a longer one.
    origin: u64,
}

struct Header {
    first: u64,
    samples: u64,
}

impl Flac {
    pub(super) fn new(input: Input) -> AudioResult<Self> {
        let mut this = Self { input, info: None, rate: 0, block: 0, frame_bytes: 0, total: None, next: 0, origin: 0 };
        this.read_metadata().map(|()| this)
    }

    /// Reads from the magic to the first frame.
    fn read_metadata(&mut self) -> AudioResult<()> {
        let input = &mut self.input;
        let mut header = input.take(8)?.split_off(4);
        if header[0] & 127 != 0 || be(&header, 1, 3)? != 34 {
            return Err(AudioError::Damaged("there is no STREAMINFO"));
        }
        let info = input.take(34)?;
        while header[0] < 128 {
            header = input.take(4)?;
            if header[0] == 0 {
                return Err(LOST);
            }
            input.skip(be(&header, 1, 3)?)?;
        }
        let bits = be(&info, 10, 8)?;
        self.block = be(&info, 2, 2)?;
        self.rate = (bits >> 44) as u32;
        self.total = Some(bits & ((1 << 36) - 1)).filter(|&total| total > 0);
        self.frame_bytes = (self.block * ((bits >> 41 & 7) + 1) * 5 + 1024) as usize;
        self.info = Some(info);
        self.next = 0;
        self.origin = 0;
        Ok(())
    }

    /// The size of the next frame, if it is intact.
    fn frame_size(&mut self, is_last: bool) -> AudioResult<Option<usize>> {
        let mut crc = Crc16Ansi::new(0);
        let mut size = 0;
        while size < self.frame_bytes {
            let bytes = self.input.peek(size + 1024 + MAX_HEADER)?;
            if size == bytes.len() {
                break;
            }
            for &byte in &bytes[size..bytes.len().min(size + 1024)] {
                crc.process_byte(byte);
                size += 1;
                let rest = &bytes[size..];
                if crc.crc() == 0
                    && (rest.is_empty()
                        || rest.len() < MAX_HEADER && rest[0] == 0xFF
                        || rest.starts_with(b"TAG")
                        || rest.starts_with(b"ID3")
                        || starts_file(rest)
                        || header(rest, self.block).is_some())
                {
                    return Ok(Some(size));
                }
            }
        }
        // Anything may follow the last frame, and the decoder reads only what it needs.
        Ok((is_last && self.holds_checksum(size)?).then_some(size))
    }

    fn holds_checksum(&mut self, size: usize) -> AudioResult<bool> {
        let mut crc = Crc16Ansi::new(0);
        Ok(self.input.peek(size)?.iter().any(|&byte| {
            crc.process_byte(byte);
            crc.crc() == 0
        }))
    }
}

/// Whether another file's magic and `STREAMINFO` come next, as they do in concatenated files.
fn starts_file(bytes: &[u8]) -> bool {
    matches!(bytes, [b'f', b'L', b'a', b'C', 0 | 128, 0, 0, 34, ..])
}

fn header(bytes: &[u8], block: u64) -> Option<Header> {
    let &[0xFF, sync @ (0xF8 | 0xF9), codes, _, lead, ..] = bytes else { return None };
    let ones = lead.leading_ones() as usize;
    if ones == 1 || ones == 8 {
        return None;
    }
    let mut at = 4 + ones.max(1);
    let number = bytes.get(5..at)?.iter().fold(u64::from(lead & 127 >> ones), |n, &byte| n << 6 | u64::from(byte & 63));
    let samples = match codes >> 4 {
        0 => return None,
        1 => 192,
        code @ 2..=5 => 144 << code,
        code @ 6..=7 => {
            let width = usize::from(code - 5);
            at += width;
            be(bytes, at - width, width).ok()? + 1
        }
        code => 1 << code,
    };
    at += match codes & 15 {
        12 => 1,
        13 | 14 => 2,
        _ => 0,
    };
    let mut crc = Crc8Ccitt::new(0);
    crc.process_buf_bytes(bytes.get(..=at)?);
    (crc.crc() == 0).then_some(Header { first: if sync == 0xF8 { number * block } else { number }, samples })
}

impl Container for Flac {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        if let Some(info) = self.info.take() {
            queue.push_back(Item::Track { setup: CodecConfig::Flac(info), delay: 0.0 });
            return Ok(true);
        }
        let complete = self.total.is_some_and(|total| self.next >= total);
        let mut bad = 0;
        let mut cut = false;
        for junk in 0..MAX_JUNK {
            let bytes = self.input.peek(MAX_HEADER)?;
            cut |= junk == 0 && bytes.first() == Some(&0xFF);
            let frame = header(bytes, self.block);
            let is_short = !complete && (cut || self.total.is_some());
            if bytes.is_empty() {
                return if is_short { Err(AudioError::Truncated) } else { Ok(false) };
            }
            if starts_file(bytes) {
                if is_short {
                    queue.push_back(Item::Damage);
                }
                return self.read_metadata().map(|()| true);
            }
            if let Some(Header { first, samples }) = frame {
                if let Some(size) = self.frame_size(self.total == Some(first + samples))? {
                    if junk == 0 && self.next == 0 {
                        self.origin = first;
                    }
                    if junk > 0 && first > self.next {
                        let time = first.saturating_sub(self.origin) as f64 / f64::from(self.rate);
                        queue.extend([Item::Damage, Item::Time(time)]);
                    }
                    queue.push_back(Item::packet(self.input.take(size)?));
                    self.next = first + samples;
                    return Ok(true);
                }
                bad += 1;
                if bad > MAX_BAD {
                    break;
                }
            }
            self.input.consume(1);
        }
        if complete { Ok(false) } else { Err(LOST) }
    }

    fn seconds(&self) -> Option<f64> {
        Some(self.total.filter(|&total| self.next <= self.origin + total)? as f64 / f64::from(self.rate))
    }
}
