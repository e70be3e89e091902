//! MP4, M4A and QuickTime: finds the packets of the sound track, in the index and then in any fragments.

use std::collections::VecDeque;

use super::{
    Container, Item, LOST, MAX_PACKET, Queue,
    mp4_boxes::{BAD_INDEX, after_dates, all, find, rows, setup},
    mp4_chunks::{Chunks, Run},
};
use crate::{
    codec::Setup,
    fault::{Fault, Outcome},
    input::{Input, be},
};

const MAX_INDEX: u64 = 256 << 20;

/// The index counts each frame of plain samples as a packet. This many are read at a time.
const PCM_FRAMES: u64 = 4096;

pub(super) struct Mp4 {
    input: Input,
    length: u64,
    /// Where to look for the next fragment.
    cursor: u64,
    /// What comes before the next packet.
    start: Vec<Item>,
    /// The size of a frame, if the samples are plain.
    frame: Option<u64>,
    track: u64,
    /// Each track's number and default packet size, if there are fragments.
    defaults: Vec<(u64, u64)>,
    chunks: Chunks,
    /// The current chunk, or what is left of the current fragment.
    runs: VecDeque<Run>,
    /// The sizes of the packets in those runs that list them.
    sizes: VecDeque<u32>,
    /// Bytes in the packets so far. An index that reuses bytes could otherwise go on almost forever.
    spent: u64,
    end: Option<f64>,
    seconds: Option<f64>,
}

impl Mp4 {
    pub(super) fn new(mut input: Input) -> Outcome<Self> {
        let mut this = Self {
            length: input.make_seekable()?,
            cursor: input.position(),
            input,
            start: Vec::new(),
            frame: None,
            track: 0,
            defaults: Vec::new(),
            chunks: Chunks::default(),
            runs: VecDeque::new(),
            sizes: VecDeque::new(),
            spent: 0,
            end: None,
            seconds: None,
        };
        let moov = match this.next_box(b"moov") {
            Ok(None) | Err(Fault::Truncated) => return Err(Fault::NoIndex),
            found => found?.unwrap_or_default().1,
        };
        let is_sound = |trak: &&[u8]| find(trak, "mdia/hdlr").is_ok_and(|hdlr| hdlr.get(8..12) == Some(b"soun"));
        let mut refusal = Fault::NoSound;
        for trak in all(&moov, "trak").filter(is_sound) {
            match find(trak, "mdia/minf/stbl/stsd").and_then(setup) {
                Ok(setup) => {
                    for trex in all(find(&moov, "mvex").unwrap_or_default(), "trex").take(256) {
                        this.defaults.push((be(trex, 4, 4)?, be(trex, 16, 4)?));
                    }
                    this.track = after_dates(find(trak, "tkhd")?)?;
                    this.index(find(trak, "mdia/minf/stbl")?)?;
                    let (wait, delay, end) = this.time(&moov, trak, setup.delay()?)?;
                    this.frame =
                        if let Setup::Pcm(pcm) = setup { Some((pcm.width * pcm.channels) as u64) } else { None };
                    this.start = vec![Item::Track { setup, delay }, Item::End(end), Item::Time(wait)];
                    return Ok(this);
                }
                Err(fault) => refusal = fault,
            }
        }
        Err(refusal)
    }

    /// The position and body of the next top-level box with this name.
    fn next_box(&mut self, name: &[u8; 4]) -> Outcome<Option<(u64, Vec<u8>)>> {
        while self.cursor < self.length {
            let start = self.cursor;
            self.input.seek(start)?;
            let header = self.input.take(8)?;
            if !self.defaults.is_empty() && !header[4..].iter().all(|byte| (b' '..=b'~').contains(byte)) {
                self.recover(start)?;
                continue;
            }
            let size = match be(&header, 0, 4)? {
                0 => self.length - start,
                1 => be(&self.input.take(8)?, 0, 8)?,
                size => size,
            };
            let body = size.checked_sub(self.input.position() - start).ok_or(BAD_INDEX)?;
            self.cursor = start.saturating_add(size);
            if header[4..] == *name {
                return if body > MAX_INDEX {
                    Err(Fault::Unsupported(format!("an index of over {} MiB", MAX_INDEX >> 20)))
                } else {
                    Ok(Some((start, self.input.take(body as usize)?)))
                };
            }
        }
        if self.cursor > self.length { Err(Fault::Truncated) } else { Ok(None) }
    }

    /// Moves the cursor from damage to the next fragment, or past zeros that pad the file.
    fn recover(&mut self, start: u64) -> Outcome<()> {
        self.input.seek(start)?;
        let mut is_padding = true;
        loop {
            match self.input.peek(16)? {
                [_, _, _, _, b'm', b'o', b'o', b'f', _, _, _, _, b'm', b'f', b'h', b'd'] => {
                    self.start.push(Item::Damage)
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

    /// Works out the length. Returns how long the edit list waits before the sound, and the part of that which it keeps.
    fn time(&mut self, moov: &[u8], trak: &[u8], codec_delay: f64) -> Outcome<(f64, f64, Option<f64>)> {
        let scale = after_dates(find(trak, "mdia/mdhd")?)?.max(1) as f64;
        let mut total = 0.0;
        for row in rows(find(trak, "mdia/minf/stbl/stts")?, 4, 8)? {
            total += (be(row, 0, 4)? * be(row, 4, 4)?) as f64 / scale;
        }
        let (mut edits, mut wait) = (Vec::new(), 0.0);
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
            return Ok((wait, delay, None));
        }
        // An edit's length is coarse, so it counts only when it cuts off more than rounding could.
        let cut = match edits[..] {
            [(_, length)] if length > 0.0 && delay + length < total - 0.01 => Some(delay + length),
            _ => None,
        };
        self.end = cut.is_none().then_some(total);
        self.seconds = Some(wait + cut.unwrap_or(total) - delay);
        Ok((wait, delay, cut))
    }

    fn index(&mut self, stbl: &[u8]) -> Outcome<()> {
        let stsz = find(stbl, "stsz")?;
        let size = Some(be(stsz, 4, 4)?).filter(|&size| size > 0);
        if size.is_none() {
            self.sizes = rows(stsz, 8, 4)?.map(|row| Ok(be(row, 0, 4)? as u32)).collect::<Outcome<_>>()?;
        }
        self.chunks = Chunks::new(stbl, be(stsz, 8, 4)?, size)?;
        self.runs.extend(self.chunks.next());
        Ok(())
    }

    fn fragment(&mut self, start: u64, moof: &[u8]) -> Outcome<()> {
        let mut position = start;
        for traf in all(moof, "traf") {
            let tfhd = find(traf, "tfhd")?;
            let (flags, track) = (be(tfhd, 1, 3)?, be(tfhd, 4, 4)?);
            let base = match flags {
                _ if flags & 1 != 0 => be(tfhd, 8, 8)?,
                _ if flags & 0x2_0000 != 0 => start,
                _ => position,
            };
            let default = match flags & 0x10 {
                0 => self.defaults.iter().find(|default| default.0 == track).map_or(0, |default| default.1),
                _ => be(tfhd, 8 + 8 * (flags & 1) as usize + 4 * (flags & 0xA).count_ones() as usize, 4)?,
            };
            position = base;
            for trun in all(traf, "trun") {
                let (flags, count) = (be(trun, 1, 3)?, be(trun, 4, 4)?);
                if flags & 1 != 0 {
                    position = base.saturating_add_signed((be(trun, 8, 4)? as i32).into());
                }
                let words = |mask: u64| 4 * (flags & mask).count_ones() as usize;
                let size = (flags & 0x200 == 0).then_some(default);
                if track == self.track && count > 0 {
                    self.runs.push_back(Run { position, count, size });
                }
                if size.is_some() {
                    position = position.saturating_add(count * default);
                    continue;
                }
                for row in 0..count as usize {
                    let size = be(trun, 8 + words(5) + row * words(0xF00) + words(0x100), 4)?;
                    position = position.saturating_add(size);
                    self.sizes.extend((track == self.track).then_some(size as u32));
                }
            }
        }
        Ok(())
    }
}

impl Container for Mp4 {
    fn advance(&mut self, queue: &mut Queue) -> Outcome<bool> {
        if !self.start.is_empty() {
            queue.extend(self.start.drain(..));
            return Ok(true);
        }
        let Some(run) = self.runs.front_mut() else {
            if self.defaults.is_empty() {
                return Ok(false);
            }
            let Some((start, moof)) = self.next_box(b"moof")? else { return Ok(false) };
            return self.fragment(start, &moof).map(|()| true);
        };
        let (size, count) = match (run.size, self.frame) {
            // Old QuickTime files give a size of 1.
            (Some(size), Some(frame)) if size <= frame => {
                (frame * run.count.min(PCM_FRAMES), run.count.min(PCM_FRAMES))
            }
            (size, _) => (size.or_else(|| self.sizes.pop_front().map(u64::from)).ok_or(BAD_INDEX)?, 1),
        };
        if size <= MAX_PACKET as u64 && run.position.saturating_add(size) > self.length {
            return Err(Fault::Truncated);
        }
        self.spent += size.max(1);
        if size > MAX_PACKET as u64 || self.spent > self.length {
            return Err(BAD_INDEX);
        }
        self.input.seek(run.position)?;
        let packet = self.input.take(size as usize)?;
        (run.position, run.count) = (run.position + size, run.count - count);
        if run.count == 0 {
            self.runs.pop_front();
            self.runs.extend(self.chunks.next());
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
