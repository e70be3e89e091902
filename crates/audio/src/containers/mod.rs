//! Recognizes a container by its content and splits it into packets.
//!
//! These demuxers are our own, because each of symphonia's (as of 0.6.1) drops audio without an error on some
//! truncated, damaged or concatenated files. Each module says what symphonia's reader for its container lacks.

mod aiff;
mod blocks;
mod caf;
mod flac;
mod matroska;
mod mp4;
mod mp4_boxes;
mod mp4_chunks;
mod mp4_fragments;
mod mpeg;
mod mpeg_frame;
mod ogg;
mod wav;

use std::{collections::VecDeque, vec};

use crate::{
    codec::CodecConfig,
    error::{AudioError, AudioResult},
    input::Input,
    pcm::finite,
};

/// The most bytes searched for the next packet after damage.
const MAX_JUNK: usize = 4 << 20;
/// The most bytes in a packet or a codec's header.
const MAX_PACKET: usize = 16 << 20;
const LOST: AudioError = AudioError::Damaged("what follows is not audio");

/// What a container holds. Times are in seconds.
pub(crate) enum Item {
    /// Starts a stream. Its first `delay` seconds are dropped.
    Track { setup: CodecConfig, delay: f64 },
    /// Where the stream stops, counting its delay. A time that has already passed is ignored.
    End(Option<f64>),
    /// The timestamp of the next packet.
    Time(f64),
    /// A packet. Its last `padding` seconds are dropped.
    Packet { data: Vec<u8>, padding: f64 },
    /// Bytes that could not be read were passed over.
    Damage,
    /// Packets may be missing here. It is damage if the next time shows a gap.
    Discontinuity,
    /// This many packets are missing.
    Lost(u64),
    /// The first packets after some that are missing. They end `seconds` after the last good packet did.
    AfterLoss { packets: Vec<Vec<u8>>, seconds: f64 },
    /// Mono samples and their rate.
    Samples(Vec<f32>, u32),
}

impl Item {
    fn packet(data: Vec<u8>) -> Self {
        Self::Packet { data, padding: 0.0 }
    }
}

pub(crate) type Queue = VecDeque<Item>;

pub(crate) trait Container: Send {
    /// Moves forward, queueing any items it passes. At the end it queues nothing, and returns false or fails.
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool>;

    /// The declared length.
    fn seconds(&self) -> Option<f64>;
}

/// Which sound track to read, of the `count` that the start of the file lists.
#[derive(Clone, Copy)]
struct Choice {
    index: usize,
    count: usize,
}

impl Choice {
    /// Picks the chosen track. A concatenated file lists its tracks again for each part. A part with extra tracks is
    /// rejected, because they would be silently ignored.
    fn pick<T>(self, tracks: impl Iterator<Item = T>) -> AudioResult<T> {
        let tracks = Vec::from_iter(tracks);
        if tracks.is_empty() {
            return Err(AudioError::NoSound);
        }
        let is_covered = tracks.len() <= self.count;
        tracks.into_iter().nth(self.index).filter(|_| is_covered).ok_or_else(Self::mismatch)
    }

    fn mismatch() -> AudioError {
        AudioError::Unsupported("parts with different numbers of sound tracks".into())
    }
}

type OpenTrack = fn(Input, Choice) -> AudioResult<Box<dyn Container>>;

/// A recognized file and its sound tracks, none of which has been read.
pub(crate) struct TrackList {
    /// Whether each track is flagged as default. If the list is empty, opening track 0 reports what is wrong.
    pub is_default: Vec<bool>,
    input: Input,
    open: OpenTrack,
}

impl TrackList {
    fn choice(&self, index: usize) -> Choice {
        Choice { index, count: self.is_default.len().max(1) }
    }

    pub(crate) fn into_track(self, index: usize) -> AudioResult<Box<dyn Container>> {
        let choice = self.choice(index);
        (self.open)(self.input, choice)
    }

    /// Opens a track so that others can be opened too.
    pub(crate) fn fork_track(&mut self, index: usize) -> AudioResult<Box<dyn Container>> {
        (self.open)(self.input.fork()?, self.choice(index))
    }
}

/// Recognizes a container by its first bytes, and lists its sound tracks.
pub(crate) fn open(mut input: Input) -> AudioResult<TrackList> {
    while skip_id3(&mut input)? {}
    let tagged = input.position() > 0;
    let head = input.peek(64)?.to_vec();
    let has = |at: usize, magic: &[u8]| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let unsupported = |what: &str| Err(AudioError::Unsupported(what.into()));
    let any = |at, magics: &[&[u8]]| magics.iter().any(|magic| has(at, magic));
    let list = |is_default, input, open: OpenTrack| Ok(TrackList { is_default, input, open });
    if head.is_empty() {
        Err(if tagged { AudioError::NoSamples } else { AudioError::Empty })
    } else if any(0, &[b"RIFF", b"RF64", b"BW64"]) && has(8, b"WAVE") {
        list(vec![true], input, |input, _| wav::open(input))
    } else if has(0, b"fLaC") {
        list(vec![true], input, |input, _| Ok(Box::new(flac::Flac::new(input)?)))
    } else if has(0, b"OggS") {
        list(ogg::default_flags(&mut input)?, input, |input, choice| Ok(Box::new(ogg::Ogg::new(input, choice)?)))
    } else if has(0, b"\x1A\x45\xDF\xA3") {
        list(matroska::default_flags(&mut input)?, input, |input, choice| {
            Ok(Box::new(matroska::Matroska::new(input, choice)?))
        })
    } else if any(0, &[b"\x89PNG", b"\xFF\xD8\xFF", b"GIF8", b"II*\0", b"MM\0*"])
        || any(8, &[b"WEBP", b"heic", b"mif1", b"avif"])
    {
        Err(AudioError::NotAudio("an image, not audio"))
    } else if has(0, b"\0") && any(4, &[b"ftyp", b"moov", b"mdat", b"wide"]) {
        list(mp4::default_flags(&mut input)?, input, |input, choice| Ok(Box::new(mp4::Mp4::new(input, choice, 0)?)))
    } else if has(0, b"%PDF") {
        Err(AudioError::NotAudio("a PDF, not audio"))
    } else if any(0, &[b"PK\x03\x04", b"\x1F\x8B"]) {
        Err(AudioError::NotAudio("an archive, not audio"))
    } else if has(0, b"#!AMR") {
        unsupported("the codec AMR")
    } else if has(0, b"caff") {
        list(vec![true], input, |input, _| caf::open(input))
    } else if has(0, b"FORM") && has(8, b"AIF") {
        list(vec![true], input, |input, _| aiff::open(input))
    } else if has(0, b"RIFF") && has(8, b"AVI ") {
        unsupported("the AVI format")
    } else if has(0, b"RIFX") {
        unsupported("big-endian WAV")
    } else if has(0, b"FLV\x01") {
        unsupported("the FLV format")
    } else if has(0, b"\x30\x26\xB2\x75") {
        unsupported("the WMA format")
    } else if has(0, b"\0\0\x01\xBA") {
        unsupported("an MPEG program stream")
    } else if has(0, b"\x0B\x77") {
        unsupported("the codec AC-3")
    } else if is_transport_stream(&mut input)? {
        unsupported("an MPEG transport stream")
    } else if mpeg::find_first_frame(&mut input)? {
        list(vec![true], input, |input, _| Ok(Box::new(mpeg::Mpeg::new(input))))
    } else if tagged {
        Err(LOST)
    } else if head.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) {
        Err(AudioError::UnknownFormat)
    } else if head.trim_ascii().starts_with(b"<") {
        Err(AudioError::NotAudio("HTML or XML text, not audio"))
    } else {
        Err(AudioError::NotAudio("text, not audio"))
    }
}

/// Each packet starts with the same byte. Camcorders and Blu-ray put four bytes before it.
fn is_transport_stream(input: &mut Input) -> AudioResult<bool> {
    let head = input.peek(4 * 192)?;
    let starts_packets = |prefix: usize| head.iter().skip(prefix).step_by(188 + prefix).take(4).eq(&[0x47; 4]);
    Ok(starts_packets(0) || starts_packets(4))
}

fn is_chunk_name(name: &[u8]) -> bool {
    name.iter().all(|&byte| byte.is_ascii_alphanumeric() || matches!(byte, b' ' | b'_' | b'-'))
}

/// Moves past an ID3v2 tag, if one is next.
fn skip_id3(input: &mut Input) -> AudioResult<bool> {
    let &[b'I', b'D', b'3', 2..=4, _, flags, a, b, c, d] = input.peek(10)? else { return Ok(false) };
    let size = [a, b, c, d].iter().fold(0, |size, &byte| size << 7 | u64::from(byte & 127));
    input.skip(size + if flags & 0x10 == 0 { 10 } else { 20 })?;
    Ok(true)
}

/// Samples that the caller already has.
pub(crate) struct Samples {
    samples: vec::IntoIter<f32>,
    rate: u32,
    seconds: f64,
}

impl Samples {
    pub(crate) fn new(samples: Vec<f32>, rate: u32) -> Self {
        Self { seconds: samples.len() as f64 / f64::from(rate), samples: samples.into_iter(), rate }
    }
}

impl Container for Samples {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        if self.samples.len() == 0 {
            return Ok(false);
        }
        queue.push_back(Item::Samples(self.samples.by_ref().take(4096).map(finite).collect(), self.rate));
        Ok(true)
    }

    fn seconds(&self) -> Option<f64> {
        Some(self.seconds)
    }
}
