//! Voice activity detection: finds the frames that stand out from a steady background.
//!
//! Each band of frequencies is compared with its own background, so a loud tone, hum or hiss does not hide quieter speech.
//! The result says where to cut and how much evidence of speech there is. It never keeps audible sound from the model.

use super::mel::{HOP, MelExtractor};

/// Times here are in frames, of 10 ms. Power is averaged over this many.
pub(super) const SMOOTHING: usize = 10;

/// Less sound than this is a click.
pub(super) const CLICK: usize = SMOOTHING + 5;

/// A click is ignored unless there is more sound within this many frames.
const CLICK_CONTEXT: usize = 200;

/// A level that holds for this long is background. No syllable does.
const STEADY: usize = 128;

/// The mel bands. The lowest is not used, because rumble would pass for speech there.
const BANDS: usize = 16;

/// How far above its background a band must be: 5.4 dB, which steady noise rarely reaches by chance.
const PROMINENCE: f32 = 3.5;

/// The least background: a band's power in 16-bit dither, and 50 dB under the loudest band, which leaks into the others.
const FLOOR: f32 = 1e-9;
const LEAKAGE: f32 = 1e-5;

/// The power in each band of one frame.
type Bands = [f32; BANDS];

/// Keeps the spectra of the frames at the front of a stream, so that each is computed once.
pub(super) struct Vad {
    mel_extractor: MelExtractor,
    frames: Vec<Bands>,
}

impl Vad {
    pub fn new() -> Self {
        Self { mel_extractor: MelExtractor::new(BANDS), frames: Vec::new() }
    }

    /// Moves the front of the stream forward.
    pub fn advance(&mut self, frames: usize) {
        self.frames.drain(..frames.min(self.frames.len()));
    }

    /// Whether each of the first `count` frames stands out. The samples start at the front of the stream.
    pub fn sounds(&mut self, samples: &[f32], count: usize) -> Vec<bool> {
        let unseen = samples.get(self.frames.len() * HOP..).unwrap_or_default();
        self.frames.extend(self.mel_extractor.powers(unseen).as_chunks().0);
        let frames = &self.frames[..count.min(self.frames.len())];
        let floors = frames.iter().map(|bands| bands.iter().fold(FLOOR, |floor, power| floor.max(power * LEAKAGE)));
        let floors = smoothed(&Vec::from_iter(floors), SMOOTHING);
        let mut sounds = vec![false; count];
        for band in 1..BANDS {
            let levels = smoothed(&Vec::from_iter(frames.iter().map(|bands| bands[band])), SMOOTHING);
            for (frame, background) in background(&levels).into_iter().enumerate() {
                sounds[frame] |= levels[frame] > PROMINENCE * background.max(floors[frame]);
            }
        }
        without_clicks(&sounds)
    }
}

/// The mean of the `len` values around each.
pub(super) fn smoothed(powers: &[f32], len: usize) -> Vec<f32> {
    let around = |frame: usize| &powers[frame.saturating_sub(len / 2)..powers.len().min(frame + len / 2)];
    (0..powers.len()).map(around).map(|powers| powers.iter().sum::<f32>() / powers.len() as f32).collect()
}

/// The highest level that holds throughout some [`STEADY`] frames around each frame: a morphological opening.
///
/// Unlike a mean, it follows noise that starts, stops or fades, so those changes are not taken for speech.
fn background(levels: &[f32]) -> Vec<f32> {
    if levels.is_empty() {
        return Vec::new();
    }
    let len = STEADY.min(levels.len());
    let padding = vec![0.0; len - 1];
    let minima = sliding(levels.to_vec(), len, f32::min);
    sliding([&padding[..], &minima, &padding].concat(), len, f32::max)
}

/// The minimum or maximum of each window of `len` values. Each pass doubles the width of the windows.
fn sliding(mut values: Vec<f32>, len: usize, pick: fn(f32, f32) -> f32) -> Vec<f32> {
    let mut width = 1;
    while width < len {
        let step = width.min(len - width);
        for index in 0..values.len() - step {
            values[index] = pick(values[index], values[index + step]);
        }
        values.truncate(values.len() - step);
        width += step;
    }
    values
}

fn without_clicks(sounds: &[bool]) -> Vec<bool> {
    let has_company = |frame: usize| {
        let around = &sounds[frame.saturating_sub(CLICK_CONTEXT / 2)..sounds.len().min(frame + CLICK_CONTEXT / 2)];
        around.iter().filter(|&&is_sound| is_sound).nth(CLICK - 1).is_some()
    };
    (0..sounds.len()).map(|frame| sounds[frame] && has_company(frame)).collect()
}
