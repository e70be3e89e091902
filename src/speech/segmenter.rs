//! The VAD segmenter: cuts a stream of audio into chunks at quiet points, and leaves silence out.
//!
//! Whisper tends to stop at a long pause, and hallucinates text for one. So a long pause is never part of a chunk with
//! speech. If it is silent, it is left out. If it is not, it becomes a chunk of its own, and the model judges it.
//!
//! The times of words move with the window around them. For word timestamps, speech without a long pause is therefore cut as in
//! Whisper's sequential long-form algorithm: a chunk is a whole window, and the next starts where the model's last segment ended.

use std::ops::Range;

use tokenmill_audio::{Decoder, RATE, SILENCE};
use tokenmill_core::{Error, Result};

use super::{
    mel::HOP,
    vad::{CLICK, SMOOTHING, Vad, smoothed},
};

/// Times here are in frames, of 10 ms. A pause this long is cut off the start of a chunk.
const LEADING_PAUSE: usize = 100;

/// A pause this long ends a chunk.
const PAUSE: usize = 300;

/// What is kept of a pause on either side.
const MARGIN: usize = 30;

/// The shortest chunk that is split in two.
const MIN_SPLIT: usize = 200;

/// A run of samples that is decoded as one request.
pub(super) struct Chunk {
    /// The index of its first sample in the whole audio.
    pub start: usize,
    pub samples: Vec<f32>,
    /// Whether each frame stands out from the background.
    sounds: Vec<bool>,
    /// Whether it may end within a word. The next chunk then cannot be cut until this one has been decoded.
    pub is_open: bool,
}

impl Chunk {
    pub fn new(start: usize, samples: Vec<f32>, sounds: Vec<bool>) -> Self {
        Self { start, samples, sounds, is_open: false }
    }

    /// The time of a moment in it, in the whole audio.
    pub fn time(&self, sample: usize) -> f64 {
        (self.start + sample.min(self.samples.len())) as f64 / RATE as f64
    }

    /// The seconds of sound from a sample on.
    pub fn sound_after(&self, sample: usize) -> f32 {
        self.sounds.iter().skip(sample / HOP).filter(|&&is_sound| is_sound).count() as f32 / 100.0
    }

    /// Whether nothing in it stands out, as in a tone or an even noise.
    pub fn is_steady(&self) -> bool {
        !self.sounds.contains(&true)
    }

    /// What follows the sample at which the model stopped, if speech may be left there. It `has_more` if the model said so.
    pub fn rest(&self, sample: usize, has_more: bool) -> Option<Self> {
        let frame = sample / HOP;
        let min_seconds = if has_more { 0.4 } else { 1.5 };
        let from = if self.sound_after(sample) >= min_seconds {
            frame
        } else {
            // Timestamps are not exact, so a little sound right after one is the last word. Sound after a pause is not.
            frame + first_pause(self.sounds.get(frame..)?, LEADING_PAUSE)?
        };
        let onset = self.sounds.get(from..)?.iter().position(|&is_sound| is_sound)?;
        Some(self.part(from + onset.saturating_sub(MARGIN)..self.sounds.len()))
    }

    /// All that follows a sample.
    pub fn after(&self, sample: usize) -> Self {
        self.part((sample / HOP).min(self.sounds.len())..self.sounds.len())
    }

    /// Splits it at the quietest point of its middle third, unless it is too short.
    pub fn halves(&self) -> Option<[Self; 2]> {
        let len = Some(self.sounds.len()).filter(|&len| len >= MIN_SPLIT)?;
        let middle = quietest(&loudness(&self.samples), len / 3..len * 2 / 3);
        Some([self.part(0..middle), self.part(middle..len)])
    }

    /// Splits it at its longest pause between sounds, if that has at least so many frames.
    pub fn turns(&self, shortest: usize) -> Option<[Self; 2]> {
        let sounds = Vec::from_iter((0..self.sounds.len()).filter(|&frame| self.sounds[frame]));
        let pause = sounds.windows(2).map(|pair| pair[0] + 1..pair[1]).max_by_key(Range::len)?;
        // The pause goes to the first part, since Whisper's first timestamp cannot be late.
        let cut = pause.end - MARGIN.min(pause.len() / 2);
        (pause.len() >= shortest).then(|| [self.part(0..cut), self.part(cut..self.sounds.len())])
    }

    fn part(&self, frames: Range<usize>) -> Self {
        let samples = self.samples[frames.start * HOP..self.samples.len().min(frames.end * HOP)].to_vec();
        let is_open = self.is_open && frames.end == self.sounds.len();
        Self { start: self.start + frames.start * HOP, samples, sounds: self.sounds[frames].to_vec(), is_open }
    }
}

/// What was cut off the front of the audio.
pub(super) enum Cut {
    Chunk(Chunk),
    Silence,
    End,
}

pub(super) struct Segmenter {
    decoder: Decoder,
    vad: Vad,
    /// The most frames in a chunk.
    max_frames: usize,
    /// Whether it follows the sequential long-form algorithm between long pauses.
    is_sequential: bool,
    samples: Vec<f32>,
    /// The index of the first of those in the whole audio.
    start: usize,
    has_ended: bool,
    /// What ended the audio. It is reported once all the audio before it has been handed out.
    failure: Option<Error>,
}

impl Segmenter {
    pub fn new(decoder: Decoder, max_frames: usize, is_sequential: bool) -> Self {
        Self {
            decoder,
            vad: Vad::new(),
            max_frames,
            is_sequential,
            samples: Vec::new(),
            start: 0,
            has_ended: false,
            failure: None,
        }
    }

    /// Takes back the end of the last chunk, with which the next then starts.
    pub fn rewind(&mut self, rest: Chunk) {
        self.start = rest.start;
        self.samples.splice(..0, rest.samples);
        self.vad = Vad::new();
    }

    /// The seconds that have been cut off.
    pub fn position(&self) -> f64 {
        self.start as f64 / RATE as f64
    }

    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    pub fn next(&mut self) -> Result<Cut> {
        while !self.has_ended && self.samples.len() <= self.max_frames * HOP {
            let more = self.decoder.read(&mut self.samples);
            self.has_ended = !matches!(more, Ok(true));
            self.failure = more.err();
        }
        if self.samples.is_empty() {
            return self.failure.take().map_or(Ok(Cut::End), Err);
        }
        let is_last = self.samples.len() <= self.max_frames * HOP;
        let loudness = loudness(&self.samples[..self.samples.len().min(self.max_frames * HOP)]);
        let len = loudness.len();
        let mut sounds = self.vad.sounds(&self.samples, len);
        let audible =
            Vec::from_iter(loudness.iter().zip(&sounds).map(|(&power, &is_sound)| is_sound || power > SILENCE));
        let shortest = if self.is_sequential { PAUSE } else { LEADING_PAUSE };
        let leading = |is_active| leading_pause(is_active, is_last, shortest);
        let mut is_open = false;
        let end = if let Some(pause) = leading(&audible).or(leading(&sounds)) {
            pause
        } else if let Some(pause_start) = first_pause(&sounds, PAUSE) {
            pause_start + MARGIN
        } else if is_last || self.is_sequential {
            is_open = !is_last;
            len
        } else {
            // Whisper takes a sentence that runs to the very end of its window for one that is cut off.
            quietest(&loudness, len * 2 / 3..len - len / 30)
        };
        sounds.truncate(end);
        self.vad.advance(end);
        let start = self.start;
        let taken = self.samples.drain(..self.samples.len().min(end * HOP));
        self.start += taken.len();
        if audible[..end].iter().filter(|&&is_audible| is_audible).count() < CLICK.min(end) {
            return Ok(Cut::Silence);
        }
        Ok(Cut::Chunk(Chunk { start, samples: taken.collect(), sounds, is_open }))
    }
}

/// How many frames to cut off the front, if that is a pause of `shortest` frames or more.
fn leading_pause(is_active: &[bool], is_last: bool, shortest: usize) -> Option<usize> {
    let pause = is_active.iter().take_while(|&&is_active| !is_active).count();
    if pause == is_active.len() && (is_last || pause <= shortest) {
        return Some(pause);
    }
    (pause >= shortest).then(|| pause - MARGIN)
}

/// The start of the first run of `len` frames without sound.
fn first_pause(sounds: &[bool], len: usize) -> Option<usize> {
    sounds.windows(len).position(|frames| !frames.contains(&true))
}

/// The power around each frame, above 300 Hz. Below that, hum would hide speech, and rumble would pass for it.
fn loudness(samples: &[f32]) -> Vec<f32> {
    // A Butterworth filter of the second order, which starts as if the first sample had always been there.
    const GAIN: f32 = 0.920_066;
    const FEEDBACK: [f32; 2] = [1.833_733, -0.846_532];
    let mut inputs = [samples[0]; 2];
    let mut outputs = [0.0; 2];
    let mut square = |&sample: &f32| {
        let output =
            GAIN * (sample - 2.0 * inputs[0] + inputs[1]) + FEEDBACK[0] * outputs[0] + FEEDBACK[1] * outputs[1];
        inputs = [sample, inputs[0]];
        // Left to fade in silence, the output would become subnormal, which is slow.
        outputs = [if output.abs() < 1e-15 { 0.0 } else { output }, outputs[0]];
        output * output
    };
    let power = |frame: &[f32]| frame.iter().map(&mut square).sum::<f32>() / frame.len() as f32;
    smoothed(&Vec::from_iter(samples.chunks(HOP).map(power)), SMOOTHING)
}

/// The middle of the best pause among these frames.
fn quietest(loudness: &[f32], frames: Range<usize>) -> usize {
    let powers = smoothed(loudness, MARGIN);
    let floor = powers.iter().fold(SILENCE, |floor, &power| floor.max(power * 1e-5));
    // In decibels. Of two equal pauses, the later makes fewer chunks.
    let cost = |frame: &usize| 10.0 * libm::log10f(powers[*frame] + floor) - *frame as f32 / 200.0;
    frames.min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(loudness.len()).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The levels of what lies under the speech.
    #[derive(Clone, Copy)]
    struct Background {
        hiss: f32,
        hum: f32,
        rumble: f32,
        whistle: f32,
    }

    const NOTHING: Background = Background { hiss: 0.0, hum: 0.0, rumble: 0.0, whistle: 0.0 };

    fn noise(at: usize) -> f32 {
        let mixed = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 54) as f32 / 512.0 - 1.0
    }

    fn chunks(samples: Vec<f32>) -> Vec<Chunk> {
        let mut segmenter = Segmenter::new(Decoder::from_samples(samples, RATE as u32).unwrap(), 3000, false);
        let mut chunks = Vec::new();
        loop {
            match segmenter.next().unwrap() {
                Cut::Chunk(chunk) => chunks.push(chunk),
                Cut::Silence => {}
                Cut::End => return chunks,
            }
        }
    }

    /// Each stretch has its seconds and the level of its syllables.
    fn recording(stretches: &[(f32, f32)], background: Background) -> Vec<f32> {
        let levels =
            stretches.iter().flat_map(|&(seconds, level)| std::iter::repeat_n(level, (seconds * RATE as f32) as usize));
        let mut drift = 0.0;
        let sample = |(at, level): (usize, f32)| {
            let wave = |step: f64| (at as f64 * step).sin() as f32;
            drift = 0.999 * drift + background.rumble * noise(at);
            let tones = background.hum * wave(0.0236) + background.whistle * wave(1.2);
            level * wave(0.2) * (1.1 + wave(1e-3)) + background.hiss * noise(at) + tones + drift
        };
        levels.enumerate().map(sample).collect()
    }

    /// Checks the times of the chunks in which something stands out.
    #[track_caller]
    fn assert_speech(chunks: &[Chunk], expected: &[[f64; 2]]) {
        let speech = chunks.iter().filter(|chunk| !chunk.is_steady());
        let found = Vec::from_iter(speech.map(|chunk| [chunk.time(0), chunk.time(usize::MAX)]));
        let is_near = found.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| (a - b).abs() < 0.35);
        assert!(found.len() == expected.len() && is_near, "{found:?}");
    }

    #[test]
    fn an_even_noise_is_steady_even_beside_a_quieter_one() {
        let chunks = chunks((0..12 * RATE).map(|at| noise(at) * if at < 8 * RATE { 0.05 } else { 0.001 }).collect());
        assert!(chunks.len() == 1 && chunks[0].is_steady());
    }

    #[test]
    fn only_silence_is_left_out() {
        let stretches = [(4.0, 0.0), (2.0, 0.3), (4.0, 0.0), (2.0, 0.01), (4.0, 0.0)];
        for background in [Background { hiss: 0.02, ..NOTHING }, Background { whistle: 0.3, ..NOTHING }] {
            let samples = recording(&stretches, background);
            let chunks = chunks(samples.clone());
            assert_speech(&chunks, &[[3.7, 6.3], [9.7, 12.3]]);
            assert!(Vec::from_iter(chunks.into_iter().flat_map(|chunk| chunk.samples)) == samples);
        }
        let dither = Background { hiss: 1.0 / 32768.0, ..NOTHING };
        assert!(chunks(recording(&[(4.0, 0.0), (0.01, 0.5), (4.0, 0.0)], dither)).is_empty());
        // This voice is under the level of silence, and still stands out from the dither.
        assert_speech(&chunks(recording(&[(2.0, 0.0), (2.0, 6e-5)], dither)), &[[1.7, 4.0]]);
    }

    #[test]
    fn a_word_after_a_pause_is_left_for_another_chunk_and_the_end_of_one_is_not() {
        let chunk = chunks(recording(&[(2.0, 0.3), (1.5, 0.0), (0.5, 0.3)], NOTHING)).remove(0);
        assert_speech(&[chunk.rest(RATE * 3 / 2, false).unwrap()], &[[3.2, 4.0]]);
        assert!(chunk.rest(RATE * 7 / 2, false).is_none());
    }

    #[test]
    fn a_sequential_chunk_is_a_whole_window_and_the_next_starts_where_it_is_rewound() {
        let samples = recording(&[(2.0, 0.0), (22.0, 0.3), (0.6, 0.0), (10.0, 0.3)], NOTHING);
        let mut segmenter = Segmenter::new(Decoder::from_samples(samples.clone(), RATE as u32).unwrap(), 3000, true);
        let Ok(Cut::Chunk(first)) = segmenter.next() else { panic!() };
        assert!(first.is_open && first.samples == samples[..30 * RATE]);
        assert_eq!(first.halves().unwrap().map(|half| half.is_open), [false, true]);
        segmenter.rewind(first.after(24 * RATE));
        let Ok(Cut::Chunk(second)) = segmenter.next() else { panic!() };
        assert!(!second.is_open && second.start == 24 * RATE && second.samples == samples[24 * RATE..]);
    }

    #[test]
    fn chunks_end_in_pauses_and_leave_long_ones_out() {
        let hiss = Background { hiss: 0.003, ..NOTHING };
        let hum = Background { hum: 0.1, ..NOTHING };
        let rumble = Background { rumble: 0.001, ..NOTHING };
        for background in [NOTHING, hiss, hum, rumble] {
            let cuts = |stretches: &[(f32, f32)]| chunks(recording(stretches, background));
            assert_speech(&cuts(&[(0.5, 0.0), (12.0, 0.3), (1.0, 0.0), (9.0, 0.3)]), &[[0.0, 22.5]]);
            assert_speech(&cuts(&[(24.0, 0.3), (0.6, 0.0), (8.0, 0.3)]), &[[0.0, 24.3], [24.3, 32.6]]);
            let far_apart = [(4.0, 0.0), (5.0, 0.3), (35.0, 0.0), (2.0, 0.02), (4.0, 0.0)];
            assert_speech(&cuts(&far_apart), &[[3.7, 9.3], [43.7, 46.3]]);
            assert_speech(&cuts(&[(4.0, 0.0), (0.01, 0.5), (4.0, 0.0)]), &[]);
        }
    }
}
