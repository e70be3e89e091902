//! Resamples a stream to [`RATE`] with rubato, keeping its length and adding no delay.
//!
//! This uses rubato's sinc resampler. The FFT one needs blocks of a whole second for a rate such as 383,999 Hz, so a
//! file's header could make it take a great deal of memory and time.

use std::ops::RangeInclusive;

use rubato::{
    Adjustable, Async, FixedAsync, Resampler as _, SincInterpolationParameters, SincInterpolationType, WindowFunction,
    audioadapter_buffers::direct::InterleavedSlice,
};

use crate::{RATE, pcm::finite};

pub(crate) const RATES: RangeInclusive<u32> = 1_000..=768_000;

/// The length of the filter, in samples of the lower rate. With this length and [`CUTOFF`], the response is flat to
/// 91% of the lower Nyquist frequency, and over 90 dB down from 100%.
const SINC_LEN: f64 = 176.0;
const CUTOFF: f32 = 0.955;
/// The most coefficients that are stored to give every output an exact phase of the filter. All common rates fit.
const MAX_COEFFICIENTS: usize = 1 << 17;
/// For other rates, the phases that are stored for each sample of the lower rate. Those between are interpolated.
const OVERSAMPLING: f64 = 32.0;
/// The output samples that are computed at a time.
const BLOCK: usize = 32;
/// How far the ratio of the first block may be from the true one. The lowest rate needs a factor of 44.
const MAX_RELATIVE_RATIO: f64 = 64.0;

pub(crate) struct Resampler {
    rate: u32,
    /// `None` if the input is already at [`RATE`].
    sinc: Option<Async<f32>>,
    /// Input that does not yet fill a block.
    pending: Vec<f32>,
    /// Whether the first block, which holds only the filter's delay, has been dropped.
    is_primed: bool,
    samples_in: u64,
    samples_out: u64,
}

impl Resampler {
    /// `rate` must be in [`RATES`].
    pub(crate) fn new(rate: u32) -> Self {
        let sinc = (rate as usize != RATE).then(|| sinc_resampler(rate));
        Self { rate, sinc, pending: Vec::new(), is_primed: false, samples_in: 0, samples_out: 0 }
    }

    pub(crate) fn rate(&self) -> u32 {
        self.rate
    }

    pub(crate) fn push(&mut self, input: &[f32], output: &mut Vec<f32>) {
        let Some(sinc) = &mut self.sinc else { return output.extend_from_slice(input) };
        self.samples_in += input.len() as u64;
        self.pending.extend_from_slice(input);
        let mut rest = &self.pending[..];
        while let Some(samples) = rest.split_off(..sinc.input_frames_next()) {
            let block = resample_block(sinc, samples);
            if self.is_primed {
                output.extend(block.map(finite));
                self.samples_out += BLOCK as u64;
            } else {
                sinc.set_resample_ratio_relative(1.0, false).expect("the true ratio is allowed");
                self.is_primed = true;
            }
        }
        self.pending.drain(..self.pending.len() - rest.len());
    }

    /// Yields the outputs that fall before the end of the input.
    pub(crate) fn finish(mut self, output: &mut Vec<f32>) {
        let total = (self.samples_in * RATE as u64).div_ceil(self.rate.into());
        let end = output.len() + (total - self.samples_out) as usize;
        while output.len() < end {
            self.push(&[0.0; 256], output);
        }
        output.truncate(end);
    }
}

/// A resampler whose first block spans exactly the filter's delay, so that its second starts at the first input sample.
///
/// Dropping `output_delay()` samples instead would leave the audio shifted by a fraction of a sample.
fn sinc_resampler(rate: u32) -> Async<f32> {
    let ratio = RATE as f64 / f64::from(rate);
    // The delay depends on the exact length and phases, so give values that rubato does not round up: a multiple of 8,
    // and at least 3 phases for cubic interpolation.
    let sinc_len = ((SINC_LEN / ratio.min(1.0)) as usize).next_multiple_of(8);
    let exact_phases = (1..=MAX_COEFFICIENTS / sinc_len).find(|phases| (phases * rate as usize).is_multiple_of(RATE));
    let (phases, interpolation) = match exact_phases {
        Some(phases) => (phases, SincInterpolationType::Nearest),
        None => (((OVERSAMPLING * ratio.min(1.0)).ceil() as usize).max(3), SincInterpolationType::Cubic),
    };
    let parameters = SincInterpolationParameters::new(sinc_len, WindowFunction::BlackmanHarris)
        .f_cutoff(CUTOFF)
        .oversampling_factor(phases)
        .interpolation(interpolation);
    let mut sinc = Async::new_sinc(ratio, MAX_RELATIVE_RATIO, &parameters, BLOCK, 1, FixedAsync::Output)
        .expect("the ratio is positive");
    // In input samples. rubato centres its filter one phase past the middle, and steps before each output.
    let delay = sinc_len as f64 / 2.0 - 1.0 / phases as f64 - 1.0 / ratio;
    sinc.set_resample_ratio(BLOCK as f64 / delay, false).expect("the first ratio is allowed for every rate in RATES");
    sinc
}

/// `samples` must be as many as `sinc` asks for.
fn resample_block(sinc: &mut Async<f32>, samples: &[f32]) -> [f32; BLOCK] {
    let mut block = [0.0; BLOCK];
    let input = InterleavedSlice::new(samples, 1, samples.len()).expect("one channel fits its slice");
    let mut output = InterleavedSlice::new_mut(&mut block, 1, BLOCK).expect("one channel fits its slice");
    sinc.process_into_buffer(&input, &mut output, None).expect("the buffers have the sizes that rubato asks for");
    block
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOME_RATES: [u32; 10] = [1000, 1001, 8000, 15_999, 16_000, 44_100, 44_101, 48_000, 383_999, 768_000];

    fn resample(input: &[f32], rate: u32, chunk: usize) -> Vec<f32> {
        let mut resampler = Resampler::new(rate);
        let mut output = Vec::new();
        for samples in input.chunks(chunk) {
            resampler.push(samples, &mut output);
            assert!(resampler.pending.len() < 10_000, "{rate}");
        }
        resampler.finish(&mut output);
        output
    }

    #[test]
    fn chunking_changes_nothing() {
        for rate in SOME_RATES {
            let input = Vec::from_iter((0..rate / 10).map(|at| (at as f32).sin()));
            let whole = resample(&input, rate, input.len());
            assert!(rate as usize != RATE || whole == input);
            for chunk in [1, 7, 1152] {
                assert!(resample(&input, rate, chunk) == whole, "{rate} {chunk}");
            }
        }
    }

    #[test]
    fn the_output_lasts_as_long_as_the_input() {
        for rate in RATES.step_by(7919).chain(SOME_RATES) {
            for length in [0, 1, 2, 441, 3000] {
                let expected = (length * RATE).div_ceil(rate as usize);
                assert_eq!(resample(&vec![0.5; length], rate, 100).len(), expected, "{rate} {length}");
            }
        }
    }

    #[test]
    fn samples_that_overflow_stay_finite() {
        for rate in SOME_RATES {
            let input = [[f32::MAX; 500], [f32::MIN; 500]].concat();
            assert!(resample(&input, rate, 100).iter().all(|sample| sample.is_finite()), "{rate}");
        }
    }
}
