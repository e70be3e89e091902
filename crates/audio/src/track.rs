//! Decodes one sound track: drives its container, its codec and the resampler, and puts silence where packets are missing.

use tokenmill_core::Result;

use crate::{
    RATE,
    codec::Codec,
    containers::{Container, Item, Queue},
    error::{AudioError, AudioResult},
    resample::{RATES, Resampler},
};

/// A track's damage score rises by 2 for each bad packet and falls by 1 for each good one. A track that ends with a
/// higher score than this is an error.
const MAX_DAMAGE: u32 = 200;

/// The shortest gap between packets, in seconds, that is filled with silence. A shorter one is rounding or clock drift.
pub(crate) const MIN_GAP: f64 = 0.5;

/// The shortest gap that is filled after damage, where a gap is expected.
const MIN_GAP_AFTER_DAMAGE: f64 = 0.005;

/// A gap longer than this many seconds is treated as a jump in the timestamps, unless the declared duration has room
/// for it.
const MAX_GAP: f64 = 600.0;

/// The most seconds of silence that are inserted into one track, since a small file could ask for years of it.
const MAX_SILENCE: f64 = 4.0 * 3600.0;

const TOO_MANY_BAD_PACKETS: AudioError = AudioError::Damaged("too many packets cannot be decoded");

/// One sound track, as mono samples at [`RATE`].
pub(crate) struct Track {
    name: String,
    container: Box<dyn Container>,
    queue: Queue,
    codec: Option<Codec>,
    resampler: Option<Resampler>,
    stream: Stream,
    /// The seconds of silence inserted so far.
    silence: f64,
    /// The frames of inserted silence that have yet to be emitted.
    pending_silence: u64,
    /// Whether packets may have been lost since the container last gave a time.
    is_resyncing: bool,
    damage: u32,
    has_good_packet: bool,
    first_damage: Option<f64>,
    ready: Vec<f32>,
    yielded: u64,
    /// How the track ended, once it has.
    status: Option<Result<()>>,
}

/// The packets from one codec header to the next. Files that were joined have one stream each.
#[derive(Default)]
struct Stream {
    /// The part to keep, in seconds.
    start: f64,
    end: Option<f64>,
    /// The seconds of silence before the first packet.
    lead: f64,
    /// The sample rate, once a packet has given samples.
    rate: Option<u32>,
    /// The frames so far, with the silence in gaps.
    frames: u64,
    /// The frames in the last good packet, which a lost one is assumed to have had too.
    packet_frames: u64,
    /// The packets that were lost before the first good one.
    lost_packets: u64,
}

impl Track {
    /// Decodes the first samples.
    pub(crate) fn new(container: Box<dyn Container>, name: &str) -> Self {
        let mut this = Self {
            name: name.into(),
            container,
            queue: Queue::new(),
            codec: None,
            resampler: None,
            stream: Stream::default(),
            silence: 0.0,
            pending_silence: 0,
            is_resyncing: false,
            damage: 0,
            has_good_packet: false,
            first_damage: None,
            ready: Vec::new(),
            yielded: 0,
            status: None,
        };
        this.fill();
        this
    }

    /// Fails if there are no samples.
    pub(crate) fn non_empty(self) -> Result<Self> {
        if self.ready.is_empty() { self.status().map(|()| self) } else { Ok(self) }
    }

    /// Whether it ended with neither a sample nor a bad packet.
    pub(crate) fn is_blank(&self) -> bool {
        self.position() == 0.0 && self.damage == 0 && self.codec.is_some()
    }

    /// Whether its codec could not be set up, or its packets are garbage.
    pub(crate) fn is_undecodable(&self) -> bool {
        !self.is_blank() && (!self.has_good_packet || self.damage > MAX_DAMAGE)
    }

    pub(crate) fn seconds(&self) -> Option<f64> {
        self.container.seconds().filter(|seconds| seconds.is_finite() && *seconds > 0.0)
    }

    pub(crate) fn first_damage(&self) -> Option<f64> {
        self.first_damage
    }

    /// The error that ended the track, if one has.
    pub(crate) fn status(&self) -> Result<()> {
        self.status.clone().unwrap_or(Ok(()))
    }

    /// The next samples. There are none only at the end.
    pub(crate) fn peek(&mut self) -> &[f32] {
        self.fill();
        &self.ready
    }

    /// Moves past up to `count` samples that were peeked.
    pub(crate) fn consume(&mut self, count: usize) {
        self.yielded += self.ready.drain(..count.min(self.ready.len())).len() as u64;
    }

    /// The seconds that have been decoded.
    fn position(&self) -> f64 {
        (self.yielded + self.ready.len() as u64) as f64 / RATE as f64
    }

    fn fill(&mut self) {
        while self.ready.is_empty() && self.status.is_none() {
            let outcome = self.step();
            if matches!(outcome, Ok(true)) {
                continue;
            }
            if let Some(resampler) = self.resampler.take() {
                resampler.finish(&mut self.ready);
            }
            let seconds = self.position();
            let error = match outcome {
                Err(error) => Some(error),
                Ok(_) if self.damage > MAX_DAMAGE => Some(TOO_MANY_BAD_PACKETS),
                Ok(_) if self.damage > 0 && !self.has_good_packet => {
                    Some(AudioError::Damaged("no packet can be decoded"))
                }
                Ok(_) if seconds > 0.0 => None,
                Ok(_) => Some(AudioError::NoSamples),
            };
            self.status = Some(error.map_or(Ok(()), |error| Err(error.into_error(&self.name, seconds))));
        }
    }

    fn step(&mut self) -> AudioResult<bool> {
        if self.pending_silence > 0 {
            let zeros = vec![0.0; self.pending_silence.min(RATE as u64) as usize];
            self.pending_silence -= zeros.len() as u64;
            match self.stream.rate {
                Some(rate) => self.emit(&zeros, rate)?,
                None => self.ready.extend(zeros),
            }
            return Ok(true);
        }
        let Some(item) = self.queue.pop_front() else { return self.container.advance(&mut self.queue) };
        match item {
            Item::Track { setup, delay } => {
                self.codec = Some(Codec::new(setup)?);
                self.stream = Stream { start: delay, ..Stream::default() };
            }
            Item::Time(time) => self.fill_gap(time)?,
            Item::End(end) => {
                let Stream { rate, frames: decoded, .. } = self.stream;
                let passed = |&end: &f64| rate.is_some_and(|rate| frames(end, rate) < decoded);
                self.stream.end = end.filter(|end| *end > 0.0 && !passed(end));
            }
            Item::Packet { data, padding } => self.packet(data, padding)?,
            Item::AfterLoss { packets, seconds } => self.after_loss(packets, seconds)?,
            Item::Damage => self.note_damage(),
            Item::Discontinuity => self.is_resyncing = true,
            Item::Lost(packets) => self.replace_lost(packets)?,
            Item::Samples(samples, rate) => self.emit(&samples, rate)?,
        }
        Ok(true)
    }

    fn packet(&mut self, data: Vec<u8>, padding: f64) -> AudioResult<()> {
        let Some((mut samples, rate)) = self.codec.as_mut().and_then(|codec| codec.decode(data)) else {
            // The cap lets a track recover from a long run of bad packets.
            self.damage = (self.damage + 2).min(MAX_DAMAGE + 2);
            self.note_damage();
            return self.replace_lost(1);
        };
        self.damage = self.damage.saturating_sub(1);
        self.has_good_packet = true;
        if samples.is_empty() {
            return Ok(());
        }
        // This sets the rate, at which any silence before the packet is emitted.
        self.emit(&[], rate)?;
        self.stream.packet_frames = samples.len() as u64;
        samples.truncate((samples.len() as u64).saturating_sub(frames(padding, rate)) as usize);
        self.queue.push_front(Item::Samples(samples, rate));
        let lost = std::mem::take(&mut self.stream.lost_packets);
        self.replace_lost(lost)
    }

    /// Puts silence before the packets, so that all together last `seconds`.
    fn after_loss(&mut self, packets: Vec<Vec<u8>>, mut seconds: f64) -> AudioResult<()> {
        self.note_damage();
        let decoded = Vec::from_iter(packets.into_iter().filter_map(|packet| self.codec.as_mut()?.decode(packet)));
        for (samples, rate) in decoded.into_iter().rev() {
            seconds -= samples.len() as f64 / f64::from(rate);
            self.queue.push_front(Item::Samples(samples, rate));
        }
        self.fill_gap(self.stream_time() + seconds)
    }

    fn stream_time(&self) -> f64 {
        self.stream.lead + self.stream.rate.map_or(0.0, |rate| self.stream.frames as f64 / f64::from(rate))
    }

    /// Fills any gap before a packet that starts at `time`.
    fn fill_gap(&mut self, time: f64) -> AudioResult<()> {
        let gap = time - self.stream_time();
        let is_resyncing = std::mem::take(&mut self.is_resyncing);
        let shortest = if is_resyncing { MIN_GAP_AFTER_DAMAGE } else { MIN_GAP };
        let longest = self.seconds().unwrap_or(MAX_GAP);
        if !(shortest..=longest).contains(&gap) {
            return Ok(());
        }
        if is_resyncing {
            self.first_damage.get_or_insert(self.position());
        }
        self.stream.lost_packets = 0;
        self.insert_silence(gap)
    }

    /// Puts silence in place of lost packets.
    fn replace_lost(&mut self, packets: u64) -> AudioResult<()> {
        let Some(rate) = self.stream.rate else {
            self.stream.lost_packets = self.stream.lost_packets.saturating_add(packets);
            return Ok(());
        };
        self.insert_silence(packets as f64 * self.stream.packet_frames as f64 / f64::from(rate))
    }

    fn insert_silence(&mut self, seconds: f64) -> AudioResult<()> {
        self.silence += seconds;
        if self.silence > MAX_SILENCE {
            return Err(AudioError::Damaged("over four hours of it are missing"));
        }
        if self.stream.rate.is_none() {
            self.stream.lead += seconds;
        }
        self.pending_silence = frames(seconds, self.stream.rate.unwrap_or(RATE as u32));
        Ok(())
    }

    fn note_damage(&mut self) {
        self.first_damage.get_or_insert(self.position());
        self.is_resyncing = true;
    }

    fn emit(&mut self, samples: &[f32], rate: u32) -> AudioResult<()> {
        if !RATES.contains(&rate) {
            return Err(AudioError::Unsupported(format!("a sample rate of {rate} Hz")));
        }
        if let Some(resampler) = self.resampler.take_if(|resampler| resampler.rate() != rate) {
            resampler.finish(&mut self.ready);
        }
        let stream = &mut self.stream;
        let index = |seconds| frames(seconds, rate).saturating_sub(stream.frames).min(samples.len() as u64) as usize;
        let start = index(stream.start);
        let end = stream.end.map_or(samples.len(), index);
        stream.frames += samples.len() as u64;
        stream.rate = Some(rate);
        let resampler = self.resampler.get_or_insert_with(|| Resampler::new(rate));
        resampler.push(&samples[start.min(end)..end], &mut self.ready);
        Ok(())
    }
}

fn frames(seconds: f64, rate: u32) -> u64 {
    (seconds * f64::from(rate)).round() as u64
}
