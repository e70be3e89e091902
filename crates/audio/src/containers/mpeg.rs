//! Raw streams of frames: MP3, MP2, MP1, and AAC in ADTS.
//!
//! Frames have no timestamps. To keep times right after damage, the lost frames are counted or estimated.
//!
//! symphonia's MP3 reader takes a truncated frame for the end of the stream, and skips damage without reporting it,
//! which shifts all later times. Its ADTS reader can stop at damage in the middle. Both give an estimated length as if
//! the file had declared it.

use std::collections::VecDeque;

use super::{
    Container, Item, LOST, MAX_JUNK, Queue,
    mpeg_frame::{Frame, VbrHeader, vbr_header},
    skip_id3,
};
use crate::{
    codec::CodecConfig,
    error::{AudioError, AudioResult},
    input::{Input, le},
};

/// The most bytes, other than zeros, that may come before the first frame, and after the last.
const MAX_BEFORE: usize = 8 << 10;
const MAX_AFTER: usize = 64 << 10;
/// The bytes of an ID3v1 tag.
const TAG: usize = 128;
/// The bytes that are needed to parse a frame's header.
const HEADER: usize = 6;
/// The bytes in the smallest frame of MP3.
const MIN_FRAME: u64 = 24;
/// Samples by which every MP3 decoder lags.
const DECODER_DELAY: u64 = 529;
/// The frames on either side of damage from which its bit rate is estimated.
const NEIGHBOURS: usize = 64;
/// The most bytes that are read ahead to count the frames that survived damage.
const MAX_LOOKAHEAD: u64 = 256 << 20;

pub(super) struct Mpeg {
    input: Input,
    /// The last frame.
    current: Option<Frame>,
    /// The sizes of the last frames.
    recent_sizes: VecDeque<usize>,
    declared: Option<Declared>,
    /// The frames since the VBR header, including lost ones.
    frames: u64,
    seconds: Option<f64>,
}

/// The length of the stream according to its VBR header.
struct Declared {
    frames: u64,
    end: Option<u64>,
    loss_estimate: LossEstimate,
}

/// The result of counting the remaining frames, which is done at the first damage.
#[derive(Clone, Copy)]
enum LossEstimate {
    NotMade,
    /// The count does not explain the damage, as when the file is also truncated.
    Inconclusive,
    /// The frames that were lost for each byte that is passed over.
    FramesPerByte(f64),
}

/// The next frame, if there is one, and what was passed over to reach it.
struct NextFrame {
    frame: Option<Frame>,
    junk: usize,
    /// How many bytes of the junk are not zero.
    non_zero: usize,
}

/// Moves to the first frame, if there is one near the start.
pub(super) fn find_first_frame(input: &mut Input) -> AudioResult<bool> {
    let mut non_zero = 0;
    for junk in 0..MAX_JUNK {
        if confirmed_frame(input, 0, junk == 0)?.is_some() {
            return Ok(true);
        }
        let &[byte] = input.peek(1)? else { break };
        non_zero += usize::from(byte != 0);
        if non_zero > MAX_BEFORE {
            break;
        }
        input.consume(1);
    }
    Ok(false)
}

/// The frame that is `offset` bytes ahead, if enough similar frames follow to rule out a chance match. Fewer are needed
/// where a frame is `expected`.
fn confirmed_frame(input: &mut Input, offset: usize, expected: bool) -> AudioResult<Option<Frame>> {
    let Some(first) = Frame::parse(input.peek_at(offset, HEADER)?) else { return Ok(None) };
    let mut at = offset + first.size;
    for seen in 1..4 {
        let bytes = input.peek(at + HEADER)?;
        match bytes.get(at..).and_then(Frame::parse) {
            Some(next) if next.is_like(&first) => at += next.size,
            // The byte order mark of UTF-16 text reads as the start of MP1.
            _ if first.layer == 1 && seen == 1 => return Ok(None),
            _ if expected && (seen > 1 || bytes.len() < at + HEADER) || seen > 1 && bytes.len() == at => break,
            _ => return Ok(None),
        }
    }
    Ok(Some(first))
}

impl Mpeg {
    pub(super) fn new(input: Input) -> Self {
        Self { input, current: None, recent_sizes: VecDeque::new(), declared: None, frames: 0, seconds: None }
    }

    fn next_frame(&mut self) -> AudioResult<NextFrame> {
        let mut non_zero = 0;
        let mut cut = false;
        for junk in 0..MAX_JUNK {
            while self.skip_tag()? {}
            let bytes = self.input.peek(HEADER)?;
            let first = bytes.first().copied();
            let short = bytes.len() < HEADER;
            let frame = Frame::parse(bytes).filter(|frame| self.current.is_none_or(|last| last.is_like(frame)));
            if let Some(frame) = frame.filter(|_| junk == 0) {
                // A frame that runs past the end is cut off, unless its size is damaged and others follow.
                cut = self.input.peek(frame.size)?.len() < frame.size;
                if !cut && !self.overlaps_next(&frame)? {
                    return Ok(NextFrame { frame: Some(frame), junk, non_zero });
                }
            }
            match first {
                None if cut => return Err(AudioError::Truncated),
                None if non_zero > MAX_AFTER => break,
                None => return Ok(NextFrame { frame: None, junk, non_zero }),
                Some(0xFF) if junk == 0 && short => return Err(AudioError::Truncated),
                Some(_) => {}
            }
            if let Some(frame) = confirmed_frame(&mut self.input, 0, junk == 0)?.filter(|_| junk > 0 || !cut) {
                return Ok(NextFrame { frame: Some(frame), junk, non_zero });
            }
            non_zero += usize::from(first != Some(0));
            self.input.consume(1);
        }
        Err(LOST)
    }

    /// Whether good frames start inside this one, as they do if its size is damaged or bytes of it are missing.
    fn overlaps_next(&mut self, frame: &Frame) -> AudioResult<bool> {
        let after = self.input.peek_at(frame.size, HEADER)?;
        if after.len() < HEADER || Frame::parse(after).is_some_and(|next| next.is_like(frame)) {
            return Ok(false);
        }
        for offset in 1..frame.size {
            if confirmed_frame(&mut self.input, offset, false)?.is_some_and(|inner| inner.is_like(frame)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn skip_tag(&mut self) -> AudioResult<bool> {
        let size = match self.input.peek(32)? {
            tag if tag.len() == 32 && tag.starts_with(b"APETAGEX") => {
                32 + if tag[23] & 0x20 == 0 { 0 } else { le(tag, 12, 4)? }
            }
            tag if tag.starts_with(b"TAG") => self.input.peek(TAG)?.len() as u64,
            tag if tag.starts_with(b"LYRICSBEGIN") => {
                let is_end = |mark: &[u8]| matches!(mark, b"LYRICS200" | b"LYRICSEND");
                let Some(end) = self.input.peek(MAX_AFTER)?.windows(9).position(is_end) else { return Ok(false) };
                end as u64 + 9
            }
            _ => return skip_id3(&mut self.input),
        };
        self.input.skip(size).map(|()| true)
    }

    /// The number of frames that were lost in the `junk` bytes that were just skipped.
    fn lost_frames(&mut self, junk: usize) -> AudioResult<u64> {
        let loss_estimate = match self.declared {
            Some(Declared { loss_estimate: LossEstimate::NotMade, frames, end: Some(end) }) => {
                self.loss_estimate(frames, end, junk)?
            }
            Some(Declared { loss_estimate, .. }) => loss_estimate,
            None => LossEstimate::Inconclusive,
        };
        if let Some(declared) = &mut self.declared {
            declared.loss_estimate = loss_estimate;
        }
        let frames_per_byte = match loss_estimate {
            LossEstimate::FramesPerByte(ratio) => ratio,
            LossEstimate::NotMade | LossEstimate::Inconclusive => self.usual_frame_size()?.recip(),
        };
        Ok((junk as f64 * frames_per_byte).round() as u64)
    }

    /// Counts the remaining frames, and compares them with the declared number. That is exact at any bit rate, and even
    /// if bytes are missing.
    fn loss_estimate(&mut self, declared_frames: u64, end: u64, mut junk: usize) -> AudioResult<LossEstimate> {
        let bytes_left = end.saturating_sub(self.input.position()) + junk as u64;
        if bytes_left > MAX_LOOKAHEAD {
            return Ok(LossEstimate::Inconclusive);
        }
        let input = self.input.preview(bytes_left as usize + MAX_AFTER)?;
        let mut ahead = Self { current: self.current, ..Self::new(input) };
        let mut counted = self.frames;
        while counted <= declared_frames {
            let Ok(found) = ahead.next_frame() else { break };
            junk += found.junk;
            match found.frame {
                Some(frame) if vbr_header(&frame, &ahead.input.take(frame.size)?).is_none() => counted += 1,
                _ if (declared_frames - counted) * MIN_FRAME > bytes_left => break,
                _ => return Ok(LossEstimate::FramesPerByte((declared_frames - counted) as f64 / junk as f64)),
            }
        }
        Ok(LossEstimate::Inconclusive)
    }

    /// The usual size of the frames before and after the current position, where a frame starts.
    ///
    /// It is the mean of the middle half, since a few frames at an onset or in silence are far larger or smaller.
    fn usual_frame_size(&mut self) -> AudioResult<f64> {
        let mut sizes = Vec::from_iter(self.recent_sizes.iter().copied());
        let mut offset = 0;
        for _ in 0..NEIGHBOURS {
            let Some(frame) = Frame::parse(self.input.peek_at(offset, HEADER)?) else { break };
            offset += frame.size;
            sizes.push(frame.size);
        }
        sizes.sort_unstable();
        let middle = &sizes[sizes.len() / 4..sizes.len() - sizes.len() / 4];
        Ok(middle.iter().sum::<usize>() as f64 / middle.len() as f64)
    }

    /// Queues the damage and the lost frames that the junk before a frame implies.
    fn account_for(&mut self, found: &NextFrame, frame: &Frame, queue: &mut Queue) -> AudioResult<()> {
        let starts_file = vbr_header(frame, self.input.peek(frame.size)?).is_some();
        let lost = match &self.declared {
            Some(declared) if starts_file => declared.frames.saturating_sub(self.frames + 1),
            None if starts_file => 0,
            _ => self.lost_frames(found.junk)?,
        };
        if lost > 0 || found.non_zero > 0 {
            queue.extend([Item::Damage, Item::Lost(lost)]);
            self.frames += lost;
        }
        Ok(())
    }

    /// Checks the frames against their declared number. Returns whether it queued damage.
    fn finish(&mut self, found: &NextFrame, queue: &mut Queue) -> AudioResult<bool> {
        let mut is_damaged = found.non_zero > TAG;
        if let Some(Declared { frames, end, .. }) = self.declared.take() {
            // Some encoders count the header as a frame, and damage loses frames but not bytes.
            let lacks_frames = self.frames + 1 < frames;
            let lacks_bytes = end.map(|end| self.input.position() < end);
            if lacks_bytes.map_or(lacks_frames, |lacks_bytes| lacks_bytes && self.frames < frames) {
                return Err(AudioError::Truncated);
            }
            is_damaged = lacks_frames && found.junk > 0;
        }
        if is_damaged {
            queue.push_back(Item::Damage);
        }
        Ok(is_damaged)
    }
}

impl Container for Mpeg {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        let found = self.next_frame()?;
        let Some(frame) = found.frame else { return self.finish(&found, queue) };
        if found.junk > 0 {
            self.account_for(&found, &frame, queue)?;
        }
        let start = self.input.position();
        let mut data = self.input.take(frame.size)?;
        let setup = match frame.layer {
            0 => CodecConfig::Aac(frame.config.to_be_bytes().to_vec()),
            1 => CodecConfig::Mp1,
            2 => CodecConfig::Mp2,
            _ => CodecConfig::Mp3,
        };
        let last = self.current.replace(frame);
        if let Some(VbrHeader { frames, bytes, gaps }) = vbr_header(&frame, &data) {
            let seconds = |samples: u64| samples as f64 / f64::from(frame.rate);
            let delay = gaps.map_or(0, |gaps| gaps.delay + DECODER_DELAY);
            let padding = gaps.map_or(0, |gaps| gaps.padding.saturating_sub(DECODER_DELAY));
            let end = (frames * frame.samples).saturating_sub(padding);
            queue.extend([Item::Track { setup, delay: seconds(delay) }, Item::End(Some(seconds(end)))]);
            let declared =
                Declared { frames, end: (bytes > 0).then_some(start + bytes), loss_estimate: LossEstimate::NotMade };
            self.declared = (frames > 0).then_some(declared);
            self.seconds = self.seconds.or(Some(seconds(end.saturating_sub(delay))));
            self.frames = 0;
            return Ok(true);
        }
        if !last.is_some_and(|last| last.is_like(&frame)) {
            queue.push_back(Item::Track { setup, delay: 0.0 });
        }
        self.frames += 1;
        if self.recent_sizes.len() == NEIGHBOURS {
            self.recent_sizes.pop_front();
        }
        self.recent_sizes.push_back(frame.size);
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
