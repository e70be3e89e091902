//! The log-mel spectrogram that both speech families take.

use std::{f64::consts::TAU, sync::Arc};

use realfft::{RealFftPlanner, RealToComplex};
use tokenmill_audio::RATE;

/// The hop length: the samples from one frame to the next.
pub(super) const HOP: usize = 160;

/// The length of the FFT and of its Hann window, in samples.
const WINDOW: usize = 400;

pub(super) struct MelExtractor {
    transform: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    /// For each bin, the first frequency that it takes, and the weights from there on.
    filters: Vec<(usize, Vec<f32>)>,
}

/// Slaney's scale is linear up to 1 kHz, which is 15, and then has 27 steps for each factor of 6.4.
fn hertz(mel: f64) -> f64 {
    if mel < 15.0 { mel * 200.0 / 3.0 } else { 1000.0 * libm::pow(6.4, (mel - 15.0) / 27.0) }
}

impl MelExtractor {
    pub fn new(bins: usize) -> Self {
        let top = 15.0 + 27.0 * (RATE as f64 / 2000.0).log(6.4);
        let filter = |bin: usize| {
            let [low, middle, high] = [0, 1, 2].map(|edge| hertz(top * (bin + edge) as f64 / (bins + 1) as f64));
            let weight = |index: usize| {
                let frequency = (index * RATE) as f64 / WINDOW as f64;
                (((frequency - low) / (middle - low)).min((high - frequency) / (high - middle)) * 2.0 / (high - low))
                    as f32
            };
            let first = (0..=WINDOW / 2).find(|&index| weight(index) > 0.0).unwrap_or(0);
            (first, (first..=WINDOW / 2).map(weight).take_while(|&weight| weight > 0.0).collect())
        };
        Self {
            transform: RealFftPlanner::new().plan_fft_forward(WINDOW),
            window: (0..WINDOW)
                .map(|index| (0.5 - 0.5 * libm::cos(TAU * index as f64 / WINDOW as f64)) as f32)
                .collect(),
            filters: (0..bins).map(filter).collect(),
        }
    }

    /// One frame after another, for samples that are padded with silence to `least`, which is more than a window.
    pub fn log_mel(&self, samples: &[f32], least: usize) -> Vec<f32> {
        let len = samples.len().max(least);
        let gain = samples.iter().fold(1.0, |peak: f32, sample| peak.max(sample.abs())).recip();
        let mut mel = self.filtered(len / HOP, |at| {
            // Frames are centred on their time, and the ends are mirrors.
            let at = (len - 1) - at.abs_diff(WINDOW / 2).abs_diff(len - 1);
            samples.get(at).map_or(0.0, |sample| sample * gain)
        });
        for value in &mut mel {
            *value = libm::log10f(value.max(1e-10));
        }
        let floor = mel.iter().fold(f32::MIN, |top, &value| top.max(value)) - 8.0;
        for value in &mut mel {
            *value = (value.max(floor) + 4.0) / 4.0;
        }
        mel
    }

    /// The power in each bin, for each frame that lies wholly within the samples.
    pub fn powers(&self, samples: &[f32]) -> Vec<f32> {
        let frames = samples.len().checked_sub(WINDOW).map_or(0, |spare| spare / HOP + 1);
        if samples.iter().all(|&sample| sample == 0.0) {
            return vec![0.0; frames * self.filters.len()];
        }
        self.filtered(frames, |at| samples[at])
    }

    fn filtered(&self, frames: usize, sample: impl Fn(usize) -> f32) -> Vec<f32> {
        let mut frame = self.transform.make_input_vec();
        let mut spectrum = self.transform.make_output_vec();
        let mut scratch = self.transform.make_scratch_vec();
        let mut powers = Vec::with_capacity(frames * self.filters.len());
        for start in (0..frames).map(|index| index * HOP) {
            for (index, (value, weight)) in frame.iter_mut().zip(&self.window).enumerate() {
                *value = sample(start + index) * weight;
            }
            // It fails only for buffers of other lengths than its own.
            let _ = self.transform.process_with_scratch(&mut frame, &mut spectrum, &mut scratch);
            powers.extend(self.filters.iter().map(|(first, weights)| {
                weights.iter().zip(&spectrum[*first..]).map(|(weight, value)| weight * value.norm_sqr()).sum::<f32>()
            }));
        }
        powers
    }
}
