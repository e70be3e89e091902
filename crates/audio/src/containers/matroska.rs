//! WebM and Matroska, read from front to back without relying on sizes, cues or a duration.
//!
//! symphonia's reader gives the same error at the end of a complete live recording or pipe as for a truncated one. It
//! also cannot open a truncated file that declares its size, and ignores `DiscardPadding`.

use super::{Choice, Container, Item, LOST, MAX_JUNK, MAX_PACKET, Queue};
use crate::{
    codec::CodecConfig,
    error::{AudioError, AudioResult},
    input::{Input, be, field},
    pcm::{Encoding, Pcm},
};

const EBML: u64 = 0x1A45_DFA3;
const SEGMENT: u64 = 0x1853_8067;
const INFO: u64 = 0x1549_A966;
const TIMESTAMP_SCALE: u64 = 0x2A_D7B1;
const DURATION: u64 = 0x4489;
const TRACKS: u64 = 0x1654_AE6B;
const TRACK_NUMBER: u64 = 0xD7;
const TRACK_TYPE: u64 = 0x83;
const FLAG_ENABLED: u64 = 0xB9;
const FLAG_DEFAULT: u64 = 0x88;
const CODEC_ID: u64 = 0x86;
const CODEC_PRIVATE: u64 = 0x63A2;
const CODEC_DELAY: u64 = 0x56AA;
const AUDIO: u64 = 0xE1;
const FREQUENCY: u64 = 0xB5;
const CHANNELS: u64 = 0x9F;
const BIT_DEPTH: u64 = 0x6264;
const CONTENT_ENCODINGS: u64 = 0x6D80;
const CLUSTER: u64 = 0x1F43_B675;
const TIMESTAMP: u64 = 0xE7;
const SIMPLE_BLOCK: u64 = 0xA3;
const BLOCK_GROUP: u64 = 0xA0;
const BLOCK: u64 = 0xA1;
const DISCARD_PADDING: u64 = 0x75A2;
/// Elements to pass over: those of a cluster, those of a segment, and the two allowed anywhere.
const OTHERS: [u64; 12] =
    [0xA7, 0xAB, 0xAF, 0x5854, 0x114D_9B74, 0x1C53_BB6B, 0x1941_A469, 0x1043_A770, 0x1254_C367, EBML, 0xEC, 0xBF];

pub(super) struct Matroska {
    input: Input,
    choice: Choice,
    track: Option<u64>,
    /// What was read while opening.
    opening: Queue,
    /// The furthest position that a segment or cluster says it reaches.
    end: u64,
    /// Where the segment ends, if it says.
    segment_end: Option<u64>,
    seconds: Option<f64>,
    /// The length of a timestamp tick, in seconds.
    tick: f64,
    clusters: Option<ClusterTicks>,
}

/// The timestamps of a segment's first cluster and of the latest one.
#[derive(Clone, Copy)]
struct ClusterTicks {
    first: u64,
    latest: u64,
}

/// Reads a variable-length integer. Returns its value without the length marker, and the marker.
fn number(bytes: &mut &[u8]) -> Option<(u64, u64)> {
    let length = bytes.first().filter(|&&byte| byte != 0)?.leading_zeros() as usize + 1;
    let marker = 1 << (7 * length);
    Some((be(bytes.split_off(..length)?, 0, length).ok()? ^ marker, marker))
}

/// Takes an element's ID and its size, if that is known.
fn header(bytes: &mut &[u8]) -> Option<(u64, Option<u64>)> {
    let (id, id_marker) = number(bytes)?;
    let (size, marker) = number(bytes)?;
    Some((id | id_marker, (size != marker - 1).then_some(size)))
}

fn children(mut bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let (id, size) = header(&mut bytes)?;
        Some((id, bytes.split_off(..usize::try_from(size?).ok()?)?))
    })
}

fn child(bytes: &[u8], id: u64) -> Option<&[u8]> {
    children(bytes).find(|child| child.0 == id).map(|child| child.1)
}

fn integer(bytes: &[u8], id: u64) -> Option<u64> {
    child(bytes, id).and_then(|bytes| be(bytes, 0, bytes.len()).ok())
}

fn float(bytes: &[u8], id: u64) -> Option<f64> {
    let bits = integer(bytes, id)?;
    Some(if child(bytes, id)?.len() == 4 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) })
}

/// Splits packets that share a block. The `lacing` is 0 for none, 1 for Xiph's, 2 for equal sizes and 3 for EBML's.
fn unlace(mut bytes: &[u8], lacing: u8) -> Option<Vec<&[u8]>> {
    let count = if lacing == 0 { 0 } else { usize::from(*bytes.split_off_first()?) };
    let mut sizes = Vec::<usize>::new();
    for _ in 0..count {
        sizes.push(match (lacing, sizes.last()) {
            (1, _) => {
                let length = bytes.iter().position(|&byte| byte < 255)? + 1;
                bytes.split_off(..length)?.iter().map(|&byte| usize::from(byte)).sum()
            }
            (2, _) => bytes.len() / (count + 1),
            (_, None) => number(&mut bytes)?.0 as usize,
            (_, Some(&last)) => {
                let (step, marker) = number(&mut bytes)?;
                last.checked_add(step as usize)?.checked_sub((marker / 2 - 1) as usize)?
            }
        });
    }
    let mut packets = sizes.into_iter().map(|size| bytes.split_off(..size)).collect::<Option<Vec<_>>>()?;
    packets.push(bytes);
    Some(packets)
}

fn track(entry: &[u8]) -> AudioResult<Item> {
    if child(entry, CONTENT_ENCODINGS).is_some() {
        return Err(AudioError::Unsupported("an encrypted or compressed track".into()));
    }
    let [codec, private, audio] = [CODEC_ID, CODEC_PRIVATE, AUDIO].map(|id| child(entry, id).unwrap_or_default());
    let pcm = |encoding, width| {
        let channels = integer(audio, CHANNELS).unwrap_or(1).clamp(1, 65535) as usize;
        CodecConfig::Pcm(Pcm {
            encoding,
            width,
            is_big_endian: false,
            channels,
            rate: float(audio, FREQUENCY).unwrap_or(8000.0) as u32,
        })
    };
    let setup = match (codec.split(|&byte| byte == 0).next().unwrap_or_default(), integer(audio, BIT_DEPTH)) {
        (b"A_OPUS", _) => CodecConfig::Opus(private.to_vec()),
        (b"A_VORBIS", _) => match unlace(private, 1).as_deref() {
            Some(&[first, _, last]) => CodecConfig::Vorbis([first, last].concat()),
            _ => return Err(AudioError::Damaged("Vorbis has no headers")),
        },
        (b"A_AAC", _) => CodecConfig::Aac(private.to_vec()),
        (b"A_ALAC", _) => CodecConfig::Alac(private.to_vec()),
        (b"A_FLAC", _) => CodecConfig::Flac(field(private, 8, 34)?.to_vec()),
        (b"A_MPEG/L1", _) => CodecConfig::Mp1,
        (b"A_MPEG/L2", _) => CodecConfig::Mp2,
        (b"A_MPEG/L3", _) => CodecConfig::Mp3,
        (b"A_PCM/INT/LIT", Some(bits @ (16 | 24 | 32))) => pcm(Encoding::Signed, bits as usize / 8),
        (b"A_PCM/FLOAT/IEEE", Some(bits @ (32 | 64))) => pcm(Encoding::Float, bits as usize / 8),
        (other, _) => return Err(AudioError::codec(other)),
    };
    let delay = setup.delay()?.max(integer(entry, CODEC_DELAY).unwrap_or(0) as f64 / 1e9);
    Ok(Item::Track { setup, delay })
}

fn sound_tracks(tracks: &[u8]) -> impl Iterator<Item = &[u8]> {
    children(tracks).map(|(_, entry)| entry).filter(|entry| integer(entry, TRACK_TYPE) == Some(2))
}

/// Whether each sound track is flagged as default, which it is unless it says otherwise. This consumes nothing.
pub(super) fn default_flags(input: &mut Input) -> AudioResult<Vec<bool>> {
    let mut offset = 0;
    while offset < MAX_PACKET {
        let mut bytes = input.peek_at(offset, 12)?;
        let available = bytes.len();
        let parsed = header(&mut bytes);
        offset += available - bytes.len();
        match parsed {
            Some((SEGMENT, _)) => {}
            Some((TRACKS, Some(size))) if size <= MAX_PACKET as u64 => {
                let is_default = |entry| [FLAG_ENABLED, FLAG_DEFAULT].iter().all(|&id| integer(entry, id) != Some(0));
                return Ok(sound_tracks(input.peek_at(offset, size as usize)?).map(is_default).collect());
            }
            Some((id, Some(size))) if id != CLUSTER && size <= MAX_PACKET as u64 => offset += size as usize,
            _ => break,
        }
    }
    Ok(Vec::new())
}

impl Matroska {
    /// Reads up to the list of tracks, so that a codec that is not supported fails here.
    pub(super) fn new(input: Input, choice: Choice) -> AudioResult<Self> {
        let mut this = Self {
            input,
            choice,
            track: None,
            opening: Queue::new(),
            end: 0,
            segment_end: None,
            seconds: None,
            tick: 1e-3,
            clusters: None,
        };
        let mut opening = Queue::new();
        while this.track.is_none() {
            opening.clear();
            this.advance(&mut opening)?;
        }
        Ok(Self { opening, ..this })
    }

    fn choose_track(&mut self, tracks: &[u8]) -> AudioResult<Item> {
        let entry = self.choice.pick(sound_tracks(tracks))?;
        self.track = integer(entry, TRACK_NUMBER);
        track(entry)
    }

    /// Returns `None` if the block is damaged.
    fn block(&self, mut block: &[u8], padding: f64, queue: &mut Queue) -> Option<()> {
        if Some(number(&mut block)?.0) == self.track {
            let &[high, low, flags] = block.split_off(..3)? else { return None };
            let mut packets = unlace(block, flags >> 1 & 3)?;
            let offset = f64::from(i16::from_be_bytes([high, low]));
            if let Some(ClusterTicks { first, latest }) = self.clusters {
                queue.push_back(Item::Time((latest as f64 - first as f64 + offset) * self.tick));
            }
            let last = Item::Packet { data: packets.pop()?.to_vec(), padding };
            queue.extend(packets.into_iter().map(|packet| Item::packet(packet.to_vec())).chain([last]));
        }
        Some(())
    }

    /// Moves to the next cluster after damage.
    fn recover(&mut self) -> AudioResult<bool> {
        for _ in 0..MAX_JUNK * 4 {
            self.input.consume(1);
            match be(self.input.peek(4)?, 0, 4) {
                Ok(CLUSTER) => return Ok(true),
                Ok(_) => {}
                Err(_) => break,
            }
        }
        Err(LOST)
    }
}

impl Container for Matroska {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        if !self.opening.is_empty() {
            queue.append(&mut self.opening);
            return Ok(true);
        }
        let position = self.input.position();
        let mut bytes = self.input.peek(12)?;
        let available = bytes.len();
        let parsed = header(&mut bytes);
        let length = available - bytes.len();
        match parsed {
            None if available == 0 && position >= self.end && self.track.is_some() => return Ok(false),
            Some((id @ (SEGMENT | CLUSTER), size)) => {
                self.input.consume(length);
                let end = size.filter(|&size| size > 0).map_or(0, |size| self.input.position() + size);
                self.end = self.end.max(end);
                if id == SEGMENT {
                    self.segment_end = (end > 0).then_some(end);
                    self.clusters = None;
                }
            }
            Some((id @ (INFO | TRACKS | TIMESTAMP | SIMPLE_BLOCK | BLOCK_GROUP), Some(size)))
                if size <= MAX_PACKET as u64 =>
            {
                self.input.consume(length);
                let body = self.input.take(size as usize)?;
                match id {
                    INFO => {
                        self.tick = integer(&body, TIMESTAMP_SCALE).unwrap_or(1_000_000) as f64 / 1e9;
                        self.seconds = float(&body, DURATION).map(|duration| duration * self.tick);
                    }
                    TIMESTAMP => {
                        let ticks = be(&body, 0, body.len())?;
                        let first = self.clusters.map_or(ticks, |clusters| clusters.first);
                        self.clusters = Some(ClusterTicks { first, latest: ticks });
                    }
                    TRACKS => queue.push_back(self.choose_track(&body)?),
                    SIMPLE_BLOCK => self.block(&body, 0.0, queue).unwrap_or_else(|| queue.push_back(Item::Damage)),
                    _ => {
                        let negative = child(&body, DISCARD_PADDING).and_then(<[u8]>::first) >= Some(&128);
                        let padding = integer(&body, DISCARD_PADDING).filter(|_| !negative).unwrap_or(0) as f64 / 1e9;
                        let block = child(&body, BLOCK).unwrap_or_default();
                        self.block(block, padding, queue).unwrap_or_else(|| queue.push_back(Item::Damage));
                    }
                }
            }
            Some((id, Some(size))) if OTHERS.contains(&id) => self.input.skip(length as u64 + size)?,
            _ if self.segment_end == Some(position) && self.track.is_some() => return Ok(false),
            None if available < 12 => return Err(AudioError::Truncated),
            _ => return self.recover().inspect(|_| queue.push_back(Item::Damage)),
        }
        Ok(true)
    }

    fn seconds(&self) -> Option<f64> {
        self.seconds
    }
}
