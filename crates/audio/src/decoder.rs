//! Opens a recording, chooses among its sound tracks, and mixes those that were chosen.

use std::{
    fmt,
    fs::File,
    io::{Cursor, Read},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokenmill_core::{Error, Field, Result, ensure, error};

use crate::{
    RATE, SILENCE,
    containers::{self, Samples, TrackList},
    error::AudioError,
    input::{Input, Source},
    pcm::finite,
    resample::RATES,
    track::Track,
};

/// The most sound tracks that are decoded side by side.
const MAX_MIXED: usize = 32;

/// A recording, read a little at a time as mono samples at [`RATE`].
pub struct Decoder {
    name: String,
    is_stream: bool,
    /// The tracks of a file that has several, until some are selected.
    unselected: Option<TrackList>,
    /// The tracks that are mixed.
    tracks: Vec<Track>,
    /// Reading fails once this is set.
    pub is_cancelled: Arc<AtomicBool>,
}

impl Decoder {
    /// Opens a file. Anything but a regular file, such as a FIFO, is read as a stream.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.is_file(), file)));
        let (is_file, file) = opened.map_err(|cause| AudioError::Io(cause).into_error(&name, 0.0))?;
        if is_file { Self::from_source(Source::seekable(file), &name) } else { Self::from_reader(file, &name) }
    }

    /// Reads a file that is in memory. Errors call it `name`.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static, name: &str) -> Result<Self> {
        Self::from_source(Source::seekable(Cursor::new(bytes)), name)
    }

    /// Reads a stream. Errors call it `name`.
    ///
    /// An MP4 is first copied to a temporary file. So is a stream with several sound tracks, unless one is named.
    pub fn from_reader(reader: impl Read + Send + 'static, name: &str) -> Result<Self> {
        Self::from_source(Source::Stream(Box::new(reader)), name)
    }

    /// Wraps mono samples whose sample rate is `rate`.
    pub fn from_samples(samples: Vec<f32>, rate: u32) -> Result<Self> {
        ensure!(RATES.contains(&rate), InvalidInput, "the sample rate is {rate} Hz; give one from 1000 to 768000");
        ensure!(!samples.is_empty(), InvalidInput, "the audio holds no samples; give at least one");
        let name = "the audio";
        let track = Track::new(Box::new(Samples::new(samples, rate)), name).non_empty()?;
        Ok(Self {
            name: name.into(),
            is_stream: false,
            unselected: None,
            tracks: vec![track],
            is_cancelled: Arc::default(),
        })
    }

    fn from_source(source: Source, name: &str) -> Result<Self> {
        let is_stream = matches!(source, Source::Stream(_));
        let list = containers::open(Input::new(source)).map_err(|error| error.into_error(name, 0.0))?;
        let mut this =
            Self { name: name.into(), is_stream, unselected: None, tracks: Vec::new(), is_cancelled: Arc::default() };
        if list.is_default.len() > 1 {
            this.unselected = Some(list);
        } else {
            this.open_one(list, 0)?;
        }
        Ok(this)
    }

    /// Selects the sound track with this index. It must be called before the first read, or not at all.
    ///
    /// `None` mixes the tracks that are flagged as default. If there are none, or they are silent, it mixes the others.
    pub fn select(&mut self, index: Option<usize>) -> Result<()> {
        let count = self.unselected.as_ref().map_or(1, |list| list.is_default.len());
        if let Some(index) = index.filter(|&index| index >= count) {
            let name = self.name.replace(char::is_control, " ");
            let choices = if count == 1 { "0".into() } else { format!("0 to {}", count - 1) };
            return Err(error!(InvalidInput, "{name} has no sound track {index}; give {choices}").about(Field::Track));
        }
        match (self.unselected.take(), index) {
            (None, _) => Ok(()),
            (Some(list), Some(index)) => self.open_one(list, index),
            (Some(list), None) => self.open_defaults(list),
        }
    }

    fn open_one(&mut self, list: TrackList, index: usize) -> Result<()> {
        let container = list.into_track(index).map_err(|error| error.into_error(&self.name, 0.0))?;
        self.tracks = vec![Track::new(container, &self.name).non_empty()?];
        Ok(())
    }

    fn open_defaults(&mut self, mut list: TrackList) -> Result<()> {
        let (defaults, others): (Vec<_>, Vec<_>) =
            (0..list.is_default.len()).partition(|&index| list.is_default[index]);
        let takes_defaults = others.is_empty()
            || self.open_all(&mut list, &defaults)?.into_iter().any(|track| has_sound(track, &self.is_cancelled));
        let mut tracks = self.open_all(&mut list, if takes_defaults { &defaults } else { &others })?;
        // Ignore tracks that were declared but never written, as long as another track has samples.
        if tracks.iter().any(|track| !track.is_blank()) {
            tracks.retain(|track| !track.is_blank());
        }
        self.tracks = tracks.into_iter().map(Track::non_empty).collect::<Result<_>>()?;
        Ok(())
    }

    fn open_all(&self, list: &mut TrackList, indices: &[usize]) -> Result<Vec<Track>> {
        let name = &self.name;
        if indices.len() > MAX_MIXED {
            return Err(AudioError::NeedsChoice(format!("over {MAX_MIXED} sound tracks to mix")).into_error(name, 0.0));
        }
        let open = |&index: &usize| match list.fork_track(index) {
            Ok(container) => Ok(Track::new(container, name)),
            Err(AudioError::Unsupported(what)) => Err(unsupported_track(&what, index, name)),
            Err(error) => Err(error.into_error(name, 0.0)),
        };
        indices.iter().map(open).collect()
    }

    /// The duration in seconds that the file declares, if any. The decoded audio may be longer or shorter.
    pub fn seconds(&self) -> Option<f64> {
        self.tracks.iter().filter_map(Track::seconds).max_by(f64::total_cmp)
    }

    /// Whether reading may have to wait for more to arrive.
    pub fn is_stream(&self) -> bool {
        self.is_stream
    }

    /// The time in seconds of the first damaged part that was skipped.
    pub fn first_damage(&self) -> Option<f64> {
        self.tracks.iter().filter_map(Track::first_damage).min_by(f64::total_cmp)
    }

    /// Appends a little more audio. At the end it appends nothing and returns false.
    ///
    /// For a truncated or damaged file, this first yields everything that can be decoded, and then fails on every call.
    pub fn read(&mut self, samples: &mut Vec<f32>) -> Result<bool> {
        self.select(None)?;
        ensure!(!self.is_cancelled.load(Ordering::Relaxed), Runtime, "the transcription was cancelled");
        let lengths = self.tracks.iter_mut().map(|track| track.peek().len());
        let Some(length) = lengths.filter(|&length| length > 0).min() else {
            return self.tracks.iter().try_for_each(Track::status).map(|()| false);
        };
        // Tracks are summed, not averaged, so that a silent one leaves the others as they are.
        let start = samples.len();
        samples.resize(start + length, 0.0);
        for track in &mut self.tracks {
            for (sum, sample) in samples[start..].iter_mut().zip(track.peek()) {
                *sum = finite(*sum + sample);
            }
            track.consume(length);
        }
        Ok(true)
    }
}

fn unsupported_track(what: &str, index: usize, name: &str) -> Error {
    let problem = AudioError::NeedsChoice(format!("{what}, which is not supported, in sound track {index}"));
    problem.into_error(name, 0.0).about(Field::AudioFormat)
}

/// Reads a track up to its first sound. One that cannot be decoded counts as sound, so that its error is reported.
fn has_sound(mut track: Track, is_cancelled: &AtomicBool) -> bool {
    while !is_cancelled.load(Ordering::Relaxed) {
        let samples = track.peek();
        let length = samples.len();
        if length == 0 {
            return track.is_undecodable();
        }
        let energy = samples.iter().map(|sample| sample * sample).sum::<f32>();
        if energy > SILENCE * length.max(RATE / 100) as f32 {
            return true;
        }
        track.consume(length);
    }
    true
}

impl fmt::Debug for Decoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Decoder").field("name", &self.name).finish_non_exhaustive()
    }
}
