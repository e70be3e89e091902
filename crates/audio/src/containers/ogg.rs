//! Opus, Vorbis and FLAC in Ogg, including chained and multiplexed streams.
//!
//! symphonia's reader only logs lost pages, and its timestamps run on across them, so the loss goes unreported and
//! later audio comes early. It also searches junk for the next page without a limit.

use std::mem;

use symphonia::core::{checksum::Crc32, io::Monitor};

use super::{Choice, Container, Item, LOST, MAX_JUNK, MAX_PACKET, Queue};
use crate::{
    codec::{CodecConfig, OPUS_RATE},
    error::{AudioError, AudioResult},
    input::{Input, be, field, le},
};

const CONTINUED: u8 = 1;
const FIRST: u8 = 2;
const LAST: u8 = 4;
const HEADER: usize = 27;
const MAX_PAGE: u64 = 65_307;
/// The granule position of a page on which no packet ends.
const NO_GRANULE: u64 = u64::MAX;
/// The size of an ID3v1 tag. That much junk at the end of a file does not count as damage.
const MAX_TAG: u64 = 128;
/// The most streams that may play together.
const MAX_STREAMS: usize = 256;

pub(super) struct Ogg {
    input: Input,
    choice: Choice,
    stream: Option<Stream>,
    /// The serial numbers of the streams that play together. A chained file has several such groups in turn.
    serials: Vec<u64>,
    /// The first pages of the sound streams of a group, while its first pages are being read.
    heads: Option<Vec<Page>>,
    /// The serial number and granule position of the file's last page.
    last: Option<(u64, u64)>,
    seconds: Option<f64>,
}

struct Stream {
    serial: u64,
    sequence: u64,
    rate: f64,
    /// The first packet.
    head: Vec<u8>,
    packets: u64,
    /// A packet that continues on the next page.
    partial: Vec<u8>,
    /// The granule position of the last page that had one.
    granule: u64,
    /// Whether pages were lost since then.
    has_lost_pages: bool,
    has_ended: bool,
}

struct Page {
    flags: u8,
    granule: u64,
    serial: u64,
    sequence: u64,
    lacing: Vec<u8>,
    body: Vec<u8>,
    /// Whether bytes were passed over to reach it.
    follows_junk: bool,
}

/// The sizes of the header and of the whole of a page that starts `offset` bytes ahead.
fn page_sizes(input: &mut Input, offset: usize) -> AudioResult<(usize, usize)> {
    let header = HEADER + input.peek_at(offset, HEADER)?.get(26).map_or(0, |&count| usize::from(count));
    let body = input.peek_at(offset, header)?.iter().skip(HEADER).map(|&size| usize::from(size)).sum::<usize>();
    Ok((header, header + body))
}

/// Whether a stream that starts with this packet is sound.
fn is_sound(head: &[u8]) -> bool {
    [&b"OpusHead"[..], b"\x01vorbis", b"\x7FFLAC", b"Speex"].iter().any(|magic| head.starts_with(magic))
}

/// Ogg flags no stream as default, so this is `false` for each sound stream. It consumes nothing.
pub(super) fn default_flags(input: &mut Input) -> AudioResult<Vec<bool>> {
    let mut flags = Vec::new();
    let mut offset = 0;
    for _ in 0..MAX_STREAMS {
        if !matches!(input.peek_at(offset, 6)?, [b'O', b'g', b'g', b'S', 0, kind] if kind & FIRST != 0) {
            break;
        }
        let (header, size) = page_sizes(input, offset)?;
        if is_sound(input.peek_at(offset + header, 8)?) {
            flags.push(false);
        }
        offset += size;
    }
    Ok(flags)
}

/// The next page with a good checksum.
fn page(input: &mut Input) -> AudioResult<Option<Page>> {
    let mut cut = false;
    for junk in 0..MAX_JUNK {
        let start = input.peek(5)?;
        if start.is_empty() {
            return if cut { Err(AudioError::Truncated) } else { Ok(None) };
        }
        if b"OggS\0".starts_with(start) && (junk == 0 || start.len() == 5) {
            let (body, size) = page_sizes(input, 0)?;
            let bytes = input.peek(size)?;
            cut |= bytes.len() < size;
            if bytes.len() == size {
                let mut crc = Crc32::new(0);
                for part in [&bytes[..22], &[0; 4], &bytes[26..]] {
                    crc.process_buf_bytes(part);
                }
                if u64::from(crc.crc()) == le(bytes, 22, 4)? {
                    let page = Page {
                        flags: bytes[5],
                        granule: le(bytes, 6, 8)?,
                        serial: le(bytes, 14, 4)?,
                        sequence: le(bytes, 18, 4)?,
                        lacing: bytes[HEADER..body].to_vec(),
                        body: bytes[body..].to_vec(),
                        follows_junk: junk > 0,
                    };
                    input.consume(size);
                    return Ok(Some(page));
                }
            }
        }
        input.consume(1);
    }
    Err(LOST)
}

impl Ogg {
    pub(super) fn new(mut input: Input, choice: Choice) -> AudioResult<Self> {
        let mut last = None;
        if input.can_seek() {
            let start = input.position();
            let length = input.make_seekable()?;
            input.seek(length.saturating_sub(MAX_PAGE))?;
            while let Ok(Some(page)) = page(&mut input) {
                last = Some((page.serial, page.granule)).filter(|_| page.granule != NO_GRANULE);
            }
            input.seek(start)?;
        }
        Ok(Self { input, choice, stream: None, serials: Vec::new(), heads: None, last, seconds: None })
    }

    /// Notes the first page of a stream. Streams that play together all start before any has a second page.
    fn announce(&mut self, page: Page) -> AudioResult<()> {
        if self.heads.is_none() {
            self.serials.clear();
        }
        if self.serials.len() == MAX_STREAMS {
            return Err(AudioError::Unsupported(format!("over {MAX_STREAMS} streams")));
        }
        self.serials.push(page.serial);
        let heads = self.heads.get_or_insert_default();
        if is_sound(&page.body) {
            heads.push(page);
        }
        Ok(())
    }

    /// Starts the chosen stream of the group that was announced, if one was.
    fn begin(&mut self, queue: &mut Queue) -> AudioResult<()> {
        let Some(heads) = self.heads.take() else { return Ok(()) };
        if heads.is_empty() && self.stream.is_some() {
            return Ok(());
        }
        let page = self.choice.pick(heads.into_iter())?;
        let head = &page.body;
        let (rate, delay) = if head.starts_with(b"OpusHead") {
            (OPUS_RATE.into(), le(head, 10, 2)?)
        } else if head.starts_with(b"\x01vorbis") {
            (le(head, 12, 4)?, 0)
        } else if head.starts_with(b"\x7FFLAC") {
            (be(head, 27, 3)? >> 4, 0)
        } else {
            return Err(AudioError::codec(b"Speex"));
        };
        let Page { serial, sequence, .. } = page;
        let rate = rate as f64;
        if let Some((_, granule)) = self.last.take().filter(|last| last.0 == serial) {
            self.seconds = Some(granule.saturating_sub(delay) as f64 / rate);
        }
        let stream = Stream {
            serial,
            sequence,
            rate,
            head: Vec::new(),
            packets: 0,
            partial: Vec::new(),
            granule: 0,
            has_lost_pages: false,
            has_ended: false,
        };
        self.stream.insert(stream).page(page, queue)
    }
}

impl Stream {
    fn packet(&mut self, packet: Vec<u8>, queue: &mut Queue) -> AudioResult<()> {
        self.packets += 1;
        if self.packets == 1 {
            self.head.clone_from(&packet);
        }
        let track = |setup, delay| Item::Track { setup, delay };
        // The stream's first byte identifies its codec: `O` is Opus, 1 is Vorbis and 0x7F is FLAC.
        match (self.head.first(), self.packets, packet.first()) {
            (Some(b'O'), 1, _) => {
                queue.push_back(track(CodecConfig::Opus(packet), le(&self.head, 10, 2)? as f64 / self.rate))
            }
            (Some(b'O'), 2, _) if packet.starts_with(b"OpusTags") => {}
            (Some(1), ..=3, Some(5)) => {
                queue.push_back(track(CodecConfig::Vorbis([&self.head[..], &packet].concat()), 0.0))
            }
            (Some(1), _, None | Some(1 | 3)) => {}
            (Some(0x7F), 1, _) => queue.push_back(track(CodecConfig::Flac(field(&packet, 17, 34)?.to_vec()), 0.0)),
            (Some(0x7F), _, None | Some(..=0xFE)) => {}
            _ => queue.push_back(Item::packet(packet)),
        }
        Ok(())
    }

    fn page(&mut self, page: Page, queue: &mut Queue) -> AudioResult<()> {
        if page.sequence != self.sequence || page.flags & CONTINUED == 0 {
            self.partial.clear();
        }
        // A recording of a broadcast goes from the headers straight to a late page, and has lost nothing.
        self.has_lost_pages |= page.sequence > self.sequence && (self.granule > 0 || page.follows_junk);
        self.sequence = page.sequence + 1;
        self.has_ended = page.flags & LAST != 0;
        queue.push_back(Item::End(self.has_ended.then_some(page.granule as f64 / self.rate)));
        let mut items = Queue::new();
        let mut headless = page.flags & CONTINUED != 0 && self.partial.is_empty();
        let mut at = 0;
        for size in page.lacing.into_iter().map(usize::from) {
            // Only a packet of tags and pictures can be too long, and its end is not needed.
            if !headless && self.partial.len() < MAX_PACKET {
                self.partial.extend_from_slice(&page.body[at..at + size]);
            }
            at += size;
            if size < 255 && !mem::take(&mut headless) {
                let packet = mem::take(&mut self.partial);
                self.packet(packet, &mut items)?;
            }
        }
        if page.granule == NO_GRANULE {
            queue.extend(items);
            return Ok(());
        }
        let seconds = page.granule.saturating_sub(mem::replace(&mut self.granule, page.granule)) as f64 / self.rate;
        // Pages of headers take no time, so the loss of one costs no sound.
        if !mem::take(&mut self.has_lost_pages) || seconds == 0.0 {
            queue.extend(items);
            return Ok(());
        }
        let mut packets = Vec::new();
        for item in items {
            match item {
                Item::Packet { data, .. } => packets.push(data),
                other => queue.push_back(other),
            }
        }
        queue.push_back(Item::AfterLoss { packets, seconds });
        Ok(())
    }
}

impl Container for Ogg {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        let start = self.input.position();
        let Some(page) = page(&mut self.input)? else {
            if self.heads.is_some() {
                return self.begin(queue).map(|()| true);
            }
            // Live recorders often stop after a whole page without marking it as the last, so that proves nothing.
            return match &self.stream {
                None => Err(AudioError::Damaged("its first page is not valid")),
                Some(stream) if !stream.partial.is_empty() => Err(AudioError::Truncated),
                Some(stream) if !stream.has_ended && self.input.position() > start + MAX_TAG => {
                    queue.push_back(Item::Damage);
                    Ok(true)
                }
                Some(_) => Ok(false),
            };
        };
        if page.flags & FIRST != 0 {
            return self.announce(page).map(|()| true);
        }
        self.begin(queue)?;
        match &mut self.stream {
            Some(stream) if stream.serial == page.serial => stream.page(page, queue)?,
            // The first page of this stream was lost, and without it none can be decoded.
            Some(_) if !self.serials.contains(&page.serial) => queue.push_back(Item::Damage),
            _ => {}
        }
        Ok(true)
    }

    fn seconds(&self) -> Option<f64> {
        self.seconds
    }
}
