//! Bare runs of frames: MP3, MP2, and AAC in ADTS.

use super::{Container, Item, LOST, MAX_JUNK, Queue, skip_id3};
use crate::{
    codec::{AAC_RATES, Setup},
    fault::{Fault, Outcome},
    input::{Input, be, le},
};

/// The most bytes, other than zeros, that may come before the first frame, and after the last.
const MAX_BEFORE: usize = 8 << 10;
const MAX_AFTER: usize = 64 << 10;
/// An ID3v1 tag between two joined files is no damage.
const MAX_TAG: usize = 129;
/// Samples by which every MP3 decoder lags.
const DECODER_DELAY: u64 = 529;

pub(super) struct Mpeg {
    input: Input,
    /// The last frame.
    current: Option<Frame>,
    declared: Option<Declared>,
    frames: u64,
    seconds: Option<f64>,
    has_skipped: bool,
}

#[derive(Clone, Copy)]
struct Frame {
    /// 0 for AAC.
    layer: u8,
    rate: u32,
    channels: u8,
    /// The first two bytes of AAC's configuration.
    config: u16,
    samples: u64,
    size: usize,
    /// Where AAC's payload or MP3's Xing header starts.
    body: usize,
}

/// A Xing or VBRI header. A count that it leaves out is zero.
struct Summary {
    frames: u64,
    bytes: u64,
    /// The encoder's delay and padding, in samples.
    gaps: Option<(u64, u64)>,
}

/// Where a summary says that the stream ends.
struct Declared {
    frames: u64,
    end: Option<u64>,
}

impl Frame {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let &[0xFF, b @ 0xE0..=0xFF, c, d, ..] = bytes else { return None };
        if b & 0xF6 == 0xF0 {
            let (index, channels) = (c >> 2 & 15, (c & 1) << 2 | d >> 6);
            let (size, body) = ((be(bytes, 3, 3).ok()? >> 5 & 0x1FFF) as usize, if b & 1 == 1 { 7 } else { 9 });
            let config = u16::from((c >> 6) + 1) << 11 | u16::from(index) << 7 | u16::from(channels) << 3;
            let rate = *AAC_RATES.get(usize::from(index))?;
            return (size > body).then_some(Self { layer: 0, rate, channels, config, samples: 1024, size, body });
        }
        let (version, layer, channels) = (b >> 3 & 3, 4 - (b >> 1 & 3), if d >> 6 == 3 { 1 } else { 2 });
        let rate = [44100, 48000, 32000].get(usize::from(c >> 2 & 3))? / [4, 1, 2, 1][usize::from(version)];
        let kilobits: [u32; 14] = match (version, layer) {
            (3, 3) => [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
            (3, 2) => [32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384],
            (0 | 2, 2 | 3) => [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
            _ => return None,
        };
        let samples = if layer == 3 && version != 3 { 576 } else { 1152 };
        let size = samples * 125 * kilobits.get(usize::from(c >> 4).checked_sub(1)?)? / rate + u32::from(c >> 1 & 1);
        let body = match (version, channels) {
            (3, 2) => 36,
            (3, _) | (_, 2) => 21,
            _ => 13,
        };
        Some(Self { layer, rate, channels, config: 0, samples: samples.into(), size: size as usize, body })
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.layer, self.rate, self.channels, self.config) == (other.layer, other.rate, other.channels, other.config)
    }
}

impl Mpeg {
    /// Looks for frames near the start.
    pub(super) fn find(input: Input) -> Outcome<Option<Self>> {
        let mut this = Self { input, current: None, declared: None, frames: 0, seconds: None, has_skipped: false };
        let mut margin = 0;
        for junk in 0..MAX_JUNK {
            if this.confirmed(junk == 0)?.is_some() {
                return Ok(Some(this));
            }
            let &[byte] = this.input.peek(1)? else { break };
            margin += usize::from(byte != 0);
            if margin > MAX_BEFORE {
                break;
            }
            this.input.consume(1);
        }
        Ok(None)
    }

    /// The frame that is next, if enough like it follow to rule out chance. Where one is `expected`, less will do.
    fn confirmed(&mut self, expected: bool) -> Outcome<Option<Frame>> {
        let Some(first) = Frame::parse(self.input.peek(6)?) else { return Ok(None) };
        let mut at = first.size;
        for seen in 1..4 {
            let bytes = self.input.peek(at + 6)?;
            match bytes.get(at..).and_then(Frame::parse) {
                Some(next) if next.is_like(&first) => at += next.size,
                _ if expected && (seen > 1 || bytes.len() < at + 6) || seen > 1 && bytes.len() == at => break,
                _ => return Ok(None),
            }
        }
        Ok(Some(first))
    }

    fn next_frame(&mut self) -> Outcome<Option<Frame>> {
        let (mut margin, mut cut) = (0, false);
        for junk in 0..MAX_JUNK {
            while self.skip_tag()? {}
            let bytes = self.input.peek(6)?;
            let (first, short) = (bytes.first().copied(), bytes.len() < 6);
            let frame = Frame::parse(bytes).filter(|frame| self.current.is_none_or(|last| last.is_like(frame)));
            if let Some(frame) = frame.filter(|_| junk == 0) {
                // A frame that runs past the end is cut off, unless its size is damaged and others follow.
                cut = self.input.peek(frame.size)?.len() < frame.size;
                if !cut {
                    return Ok(Some(frame));
                }
            }
            match first {
                None if cut => return Err(Fault::Truncated),
                None if margin > MAX_AFTER => break,
                None => return Ok(None),
                Some(0xFF) if junk == 0 && short => return Err(Fault::Truncated),
                Some(byte) => margin += usize::from(byte != 0),
            }
            if let Some(frame) = self.confirmed(junk == 0)?.filter(|_| junk > 0 || !cut) {
                self.has_skipped = cut || margin > MAX_TAG || (self.current.is_some() && junk > MAX_TAG + frame.size);
                return Ok(Some(frame));
            }
            self.input.consume(1);
        }
        Err(LOST)
    }

    fn skip_tag(&mut self) -> Outcome<bool> {
        match self.input.peek(32)? {
            tag if tag.len() == 32 && tag.starts_with(b"APETAGEX") => {
                let size = if tag[23] & 0x20 == 0 { 0 } else { le(tag, 12, 4)? };
                self.input.skip(32 + size).map(|()| true)
            }
            _ => skip_id3(&mut self.input),
        }
    }
}

/// Reads a frame that is a header and not sound.
fn summary(frame: &Frame, data: &[u8]) -> Option<Summary> {
    if data.get(36..40) == Some(b"VBRI") {
        return Some(Summary { frames: be(data, 50, 4).ok()?, bytes: be(data, 46, 4).ok()?, gaps: None });
    }
    let (b"Xing" | b"Info", mut rest) = data.get(frame.body..)?.split_at_checked(4)? else { return None };
    let flags = be(rest.split_off(..4)?, 0, 4).ok()?;
    let mut values = [0; 4];
    for (index, size) in [4, 4, 100, 4].into_iter().enumerate().filter(|(index, _)| flags >> index & 1 == 1) {
        values[index] = be(rest.split_off(..size)?, 0, 4).ok()?;
    }
    let gaps = be(rest, 21, 3).ok().filter(|_| rest.starts_with(b"LAME") || rest.starts_with(b"Lav"));
    Some(Summary { frames: values[0], bytes: values[1], gaps: gaps.map(|gaps| (gaps >> 12, gaps & 0xFFF)) })
}

impl Container for Mpeg {
    fn advance(&mut self, queue: &mut Queue) -> Outcome<bool> {
        let Some(frame) = self.next_frame()? else {
            // Some encoders count the header as a frame, and damage loses frames but not bytes.
            let position = self.input.position();
            let short = |it: &Declared| {
                self.frames + 1 < it.frames && it.end.is_none_or(|end| position < end)
                    || self.frames < it.frames && it.end.is_some_and(|end| position < end)
            };
            return if self.declared.as_ref().is_some_and(short) { Err(Fault::Truncated) } else { Ok(false) };
        };
        queue.extend(std::mem::take(&mut self.has_skipped).then_some(Item::Damage));
        let start = self.input.position();
        let mut data = self.input.take(frame.size)?;
        let setup = match frame.layer {
            0 => Setup::Aac(frame.config.to_be_bytes().to_vec()),
            2 => Setup::Mp2,
            _ => Setup::Mp3,
        };
        let last = self.current.replace(frame);
        if let Some(Summary { frames, bytes, gaps }) = summary(&frame, &data).filter(|_| frame.layer == 3) {
            let seconds = |samples: u64| samples as f64 / f64::from(frame.rate);
            let delay = gaps.map_or(0, |(delay, _)| delay + DECODER_DELAY);
            let end = (frames * frame.samples).saturating_sub(gaps.map_or(0, |it| it.1.saturating_sub(DECODER_DELAY)));
            queue.extend([Item::Track { setup, delay: seconds(delay) }, Item::End(Some(seconds(end)))]);
            self.declared = (frames > 0).then_some(Declared { frames, end: (bytes > 0).then_some(start + bytes) });
            self.seconds = self.seconds.or(Some(seconds(end.saturating_sub(delay))));
            self.frames = 0;
            return Ok(true);
        }
        if !last.is_some_and(|last| last.is_like(&frame)) {
            queue.push_back(Item::Track { setup, delay: 0.0 });
        }
        self.frames += 1;
        if self.declared.take_if(|declared| self.frames > declared.frames).is_some() {
            queue.push_back(Item::End(None));
        }
        queue.push_back(Item::packet(if frame.layer == 0 { data.split_off(frame.body) } else { data }));
        Ok(true)
    }

    fn seconds(&self) -> Option<f64> {
        self.seconds
    }
}
