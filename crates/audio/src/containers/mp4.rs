//! MP4, M4A and QuickTime: finds the packets of the sound track, in the index and then in any fragments.
//!
//! symphonia's reader ignores edit lists, so it neither trims the encoder's delay nor keeps the time of sound that
//! starts late. It also ends without an error at a truncated or damaged fragment.

use std::collections::VecDeque;

use super::{
    Choice, Container, Item, LOST, MAX_PACKET, Queue,
    mp4_boxes::{BAD_INDEX, after_dates, all, find, rows, setup},
    mp4_chunks::{Chunks, PacketRun},
    mp4_fragments::{DefaultSize, Fragment},
};
use crate::{
    codec::CodecConfig,
    error::{AudioError, AudioResult},
    input::{Input, be},
    track::MIN_GAP,
};

const MAX_INDEX: u64 = 256 << 20;

/// The index counts each PCM frame as a packet. This many are read at a time.
const PCM_FRAMES: u64 = 4096;

pub(super) struct Mp4 {
    input: Input,
    choice: Choice,
    length: u64,
    /// Where this file starts, if several were joined. Its offsets count from there.
    origin: u64,
    /// Where to look for the next fragment.
    cursor: u64,
    /// The items to queue before the next packet.
    start: Vec<Item>,
    /// The size of a frame, if the codec is PCM.
    frame: Option<u64>,
    track: u64,
    /// The default packet size of each track. It is empty unless the file is fragmented.
    defaults: Vec<DefaultSize>,
    chunks: Chunks,
    /// The current chunk, or what is left of the current fragment.
    runs: VecDeque<PacketRun>,
    /// The sizes of the packets in those runs that list them.
    sizes: VecDeque<u32>,
    /// The total size of the packets so far. It is limited to the file's length, since an index that reuses bytes could
    /// otherwise go on almost forever.
    packet_bytes: u64,
    /// The packets so far.
    packets: u64,
    /// The packets of the index that follow a pause, by their number, each with its time.
    after_pauses: VecDeque<(u64, f64)>,
    clock: FragmentClock,
    end: Option<f64>,
    seconds: Option<f64>,
}

/// What is needed to tell when a fragment starts.
#[derive(Default)]
struct FragmentClock {
    ticks_per_second: f64,
    /// The seconds before the first packet.
    wait: f64,
    /// The decode time of the first packet.
    first_ticks: Option<u64>,
    /// The number of the last fragment.
    sequence: Option<u64>,
    /// The bytes of damage since the track's last fragment.
    skipped: u64,
}

/// What a track's edit list says, in seconds.
struct Timing {
    /// The silence before the first packet.
    wait: f64,
    /// The length that is dropped from the start.
    delay: f64,
    /// Where the track is cut short, if it is.
    end: Option<f64>,
}

/// A top-level box, whose body is next in the input.
struct TopBox {
    name: [u8; 4],
    start: u64,
    body_size: u64,
}

fn sound_tracks(moov: &[u8]) -> impl Iterator<Item = &[u8]> {
    all(moov, "trak").filter(|trak| find(trak, "mdia/hdlr").is_ok_and(|hdlr| hdlr.get(8..12) == Some(b"soun")))
}

/// Whether each sound track is enabled, which is how MP4 flags a default. This consumes nothing.
pub(super) fn default_flags(input: &mut Input) -> AudioResult<Vec<bool>> {
    let moov = Mp4::unopened(input.fork()?, Choice { index: 0, count: 1 }, 0)?.moov()?;
    let is_enabled = |trak| find(trak, "tkhd").and_then(|tkhd| be(tkhd, 1, 3)).is_ok_and(|flags| flags & 1 != 0);
    Ok(sound_tracks(&moov).map(is_enabled).collect())
}

impl Mp4 {
    pub(super) fn new(input: Input, choice: Choice, origin: u64) -> AudioResult<Self> {
        let mut this = Self::unopened(input, choice, origin)?;
        let moov = this.moov()?;
        let trak = choice.pick(sound_tracks(&moov))?;
        let setup = setup(find(trak, "mdia/minf/stbl/stsd")?)?;
        for trex in all(find(&moov, "mvex").unwrap_or_default(), "trex").take(256) {
            this.defaults.push(DefaultSize { track: be(trex, 4, 4)?, size: be(trex, 16, 4)? });
        }
        this.track = after_dates(find(trak, "tkhd")?)?;
        this.index(find(trak, "mdia/minf/stbl")?)?;
        let Timing { wait, delay, end } = this.read_timing(&moov, trak, setup.delay()?)?;
        this.clock.wait = wait;
        this.clock.first_ticks = (!this.runs.is_empty()).then_some(0);
        this.frame = if let CodecConfig::Pcm(pcm) = setup { Some((pcm.width * pcm.channels) as u64) } else { None };
        this.start = vec![Item::Track { setup, delay }, Item::End(end), Item::Time(wait)];
        Ok(this)
    }

    fn unopened(mut input: Input, choice: Choice, origin: u64) -> AudioResult<Self> {
        Ok(Self {
            length: input.make_seekable()?,
            cursor: input.position(),
            input,
            choice,
            origin,
            start: Vec::new(),
            frame: None,
            track: 0,
            defaults: Vec::new(),
            chunks: Chunks::default(),
            runs: VecDeque::new(),
            sizes: VecDeque::new(),
            packet_bytes: 0,
            packets: 0,
            after_pauses: VecDeque::new(),
            clock: FragmentClock::default(),
            end: None,
            seconds: None,
        })
    }

    fn moov(&mut self) -> AudioResult<Vec<u8>> {
        let body = self.next_box(&[b"moov"]).and_then(|found| self.body(&found.ok_or(AudioError::NoIndex)?));
        body.map_err(|error| if matches!(error, AudioError::Truncated) { AudioError::NoIndex } else { error })
    }

    /// The next top-level box with one of these names.
    fn next_box(&mut self, names: &[&[u8; 4]]) -> AudioResult<Option<TopBox>> {
        while self.cursor < self.length {
            let start = self.cursor;
            self.input.seek(start)?;
            let header = self.input.take(8)?;
            let name = [header[4], header[5], header[6], header[7]];
            let size = match be(&header, 0, 4)? {
                0 => self.length - start,
                1 => be(&self.input.take(8)?, 0, 8)?,
                size => size,
            };
            let body_size = size.checked_sub(self.input.position() - start);
            if !self.defaults.is_empty() {
                if body_size.is_none() || !name.iter().all(|byte| (b' '..=b'~').contains(byte)) {
                    self.recover(start)?;
                    continue;
                }
                // A box that runs past the end is cut off, unless its size is damaged and fragments follow.
                if size > self.length - start {
                    self.recover(start).map_err(|_| AudioError::Truncated)?;
                    continue;
                }
            }
            let body_size = body_size.ok_or(BAD_INDEX)?;
            self.cursor = start.saturating_add(size);
            if names.contains(&&name) {
                return Ok(Some(TopBox { name, start, body_size }));
            }
        }
        if self.cursor > self.length { Err(AudioError::Truncated) } else { Ok(None) }
    }

    fn body(&mut self, found: &TopBox) -> AudioResult<Vec<u8>> {
        if found.body_size > MAX_INDEX {
            return Err(AudioError::Unsupported(format!("an index of over {} MiB", MAX_INDEX >> 20)));
        }
        self.input.take(found.body_size as usize)
    }

    /// Moves the cursor from a damaged box at `start` to the next fragment, or past zeros that pad the file.
    fn recover(&mut self, start: u64) -> AudioResult<()> {
        self.input.seek(start)?;
        let mut is_padding = true;
        loop {
            let has_moved = self.input.position() > start;
            match self.input.peek(16)? {
                [_, _, _, _, b'm', b'o', b'o', b'f', _, _, _, _, b'm', b'f', b'h', b'd'] if has_moved => {
                    self.start.push(Item::Damage);
                    self.clock.skipped += self.input.position() - start;
                }
                [] if is_padding => {}
                [] => return Err(LOST),
                &[byte, ..] => {
                    is_padding &= byte == 0;
                    self.input.consume(1);
                    continue;
                }
            }
            self.cursor = self.input.position();
            return Ok(());
        }
    }

    /// Reads the track's timestamps and edit list, and works out its duration.
    fn read_timing(&mut self, moov: &[u8], trak: &[u8], codec_delay: f64) -> AudioResult<Timing> {
        let scale = after_dates(find(trak, "mdia/mdhd")?)?.max(1) as f64;
        self.clock.ticks_per_second = scale;
        let mut total = 0.0;
        let mut packets = 0;
        for row in rows(find(trak, "mdia/minf/stbl/stts")?, 4, 8)? {
            let count = be(row, 0, 4)?;
            let ticks = be(row, 4, 4)?;
            total += (count * ticks) as f64 / scale;
            packets += count;
            // A pause in the recording is stored as a long duration of the packet before it.
            if ticks as f64 / scale >= MIN_GAP {
                self.after_pauses.push_back((packets, total));
            }
        }
        // The start and the length of each edit. An empty edit before the first of them delays the track.
        let mut edits = Vec::new();
        let mut wait = 0.0;
        if let Ok(elst) = find(trak, "edts/elst") {
            let width = if be(elst, 0, 1)? == 1 { 8 } else { 4 };
            let movie_scale = after_dates(find(moov, "mvhd")?)?.max(1) as f64;
            for row in rows(elst, 4, 2 * width + 4)? {
                let length = be(row, 0, width)? as f64 / movie_scale;
                match row[width] {
                    ..128 => edits.push((be(row, width, width)? as f64 / scale, length)),
                    _ => wait += if edits.is_empty() { length } else { 0.0 },
                }
            }
        }
        let delay = edits.first().map_or(codec_delay, |edit| edit.0);
        if !self.defaults.is_empty() {
            return Ok(Timing { wait, delay, end: None });
        }
        // An edit's length is coarse, so it counts only when it cuts off more than rounding could.
        let cut = match edits[..] {
            [(_, length)] if length > 0.0 && delay + length < total - 0.01 => Some(delay + length),
            _ => None,
        };
        self.end = cut.is_none().then_some(total);
        self.seconds = Some(wait + cut.unwrap_or(total) - delay);
        Ok(Timing { wait, delay, end: cut })
    }

    fn index(&mut self, stbl: &[u8]) -> AudioResult<()> {
        let stsz = find(stbl, "stsz")?;
        let size = Some(be(stsz, 4, 4)?).filter(|&size| size > 0);
        if size.is_none() {
            self.sizes = rows(stsz, 8, 4)?.map(|row| Ok(be(row, 0, 4)? as u32)).collect::<AudioResult<_>>()?;
        }
        self.chunks = Chunks::new(stbl, be(stsz, 8, 4)?, size)?;
        self.next_chunk();
        Ok(())
    }

    fn next_chunk(&mut self) {
        let origin = self.origin;
        self.runs
            .extend(self.chunks.next().map(|run| PacketRun { position: run.position.saturating_add(origin), ..run }));
    }

    /// Moves to the next fragment, or to the next of several files that were joined. Returns false at the end.
    fn next_part(&mut self) -> AudioResult<bool> {
        let found = if self.defaults.is_empty() {
            // The index is complete, so what follows its packets need not be valid.
            self.next_box(&[b"ftyp"]).unwrap_or(None)
        } else {
            self.next_box(&[b"ftyp", b"moof"])?
        };
        let Some(found) = found else { return Ok(false) };
        if found.name == *b"ftyp" {
            self.input.seek(found.start)?;
            let next = Self::new(self.input.fork()?, self.choice, found.start)?;
            *self = Self { packet_bytes: self.packet_bytes, ..next };
            return Ok(true);
        }
        let moof = self.body(&found)?;
        match Fragment::parse(&moof, found.start, self.origin, self.track, &self.defaults) {
            Ok(fragment) => self.begin_fragment(fragment, found.start),
            Err(_) => self.recover(found.start)?,
        }
        Ok(true)
    }

    fn begin_fragment(&mut self, fragment: Fragment, position: u64) {
        let clock = &mut self.clock;
        let previous = clock.sequence.replace(fragment.sequence);
        // A fragment may have been left out whole, or damage may have hidden the track's part of one.
        if fragment.runs.is_empty() || previous.is_some_and(|previous| fragment.sequence > previous + 1) {
            self.start.push(Item::Discontinuity);
        }
        if fragment.runs.is_empty() {
            return;
        }
        let skipped = std::mem::take(&mut clock.skipped);
        if let Some(ticks) = fragment.ticks {
            let first = *clock.first_ticks.get_or_insert(if skipped > 0 { 0 } else { ticks });
            self.start.push(Item::Time(clock.wait + ticks.saturating_sub(first) as f64 / clock.ticks_per_second));
        } else if skipped > 0 {
            // Without timestamps, assume that the damaged bytes held packets as densely as the bytes before them.
            let packets_per_byte = self.packets as f64 / (position - self.origin).saturating_sub(skipped).max(1) as f64;
            self.start.push(Item::Lost((skipped as f64 * packets_per_byte).round() as u64));
        }
        self.runs.extend(fragment.runs);
        self.sizes.extend(fragment.sizes);
    }
}

impl Container for Mp4 {
    fn advance(&mut self, queue: &mut Queue) -> AudioResult<bool> {
        if !self.start.is_empty() {
            queue.extend(self.start.drain(..));
            return Ok(true);
        }
        let Some(run) = self.runs.front_mut() else { return self.next_part() };
        while let Some(&(_, time)) = self.after_pauses.front().filter(|(packet, _)| *packet <= self.packets) {
            queue.push_back(Item::Time(self.clock.wait + time));
            self.after_pauses.pop_front();
        }
        let (size, count) = match (run.size, self.frame) {
            // Old QuickTime files give a size of 1.
            (Some(size), Some(frame)) if size <= frame => {
                (frame * run.count.min(PCM_FRAMES), run.count.min(PCM_FRAMES))
            }
            (size, _) => (size.or_else(|| self.sizes.pop_front().map(u64::from)).ok_or(BAD_INDEX)?, 1),
        };
        if size <= MAX_PACKET as u64 && run.position.saturating_add(size) > self.length {
            if self.defaults.is_empty() {
                return Err(AudioError::Truncated);
            }
            // The fragment is cut off, unless its offsets are damaged and others follow.
            self.runs.clear();
            self.sizes.clear();
            let has_more = self.recover(self.cursor).is_ok() && self.cursor < self.length;
            return if has_more { Ok(true) } else { Err(AudioError::Truncated) };
        }
        self.packet_bytes += size.max(1);
        if size > MAX_PACKET as u64 || self.packet_bytes > self.length {
            return Err(BAD_INDEX);
        }
        self.input.seek(run.position)?;
        let packet = self.input.take(size as usize)?;
        run.position += size;
        run.count -= count;
        self.packets += count;
        if run.count == 0 {
            self.runs.pop_front();
            self.next_chunk();
        }
        if self.runs.is_empty() && self.end.is_some() {
            queue.push_back(Item::End(self.end));
        }
        queue.push_back(Item::packet(packet));
        Ok(true)
    }

    fn seconds(&self) -> Option<f64> {
        self.seconds
    }
}
