//! A polyphase resampler to [`RATE`]. Its Kaiser-windowed sinc is centred on each output sample, so it adds no delay.

use std::{f64::consts::PI, ops::RangeInclusive};

use crate::{RATE, pcm::finite};

pub(crate) const RATES: RangeInclusive<u32> = 1_000..=768_000;

/// With these, the response is flat to 91% of the lower Nyquist frequency and 90 dB down from 100%.
const HALF_WIDTH: f64 = 64.0;
const CUTOFF: f64 = 0.955;
const BETA: f64 = 9.0;
/// Ratios that need more coefficients than this interpolate between fewer phases.
const TABLE: usize = 1 << 18;
const LANES: usize = 16;

pub(crate) struct Resampler {
    rate: u64,
    taps: usize,
    phases: u64,
    /// The filter: a row of `taps` coefficients for each phase, and a last row for an offset of one whole sample.
    table: Vec<f32>,
    /// The input from the first tap of the next output on.
    window: Vec<f32>,
    /// How far the next output is past its centre tap, in `1 / RATE` of an input sample.
    offset: u64,
}

impl Resampler {
    pub(crate) fn new(rate: u32) -> Self {
        let mut this = Self { rate: rate.into(), taps: 0, phases: 0, table: vec![], window: vec![], offset: 0 };
        if rate as usize == RATE {
            return this;
        }
        let scale = (RATE as f64 / f64::from(rate)).min(1.0);
        let half = ((HALF_WIDTH / scale).ceil() as usize).next_multiple_of(LANES / 2);
        let phases = (RATE / gcd(RATE, rate as usize)).min(TABLE / (2 * half));
        let gain = CUTOFF * scale / bessel(BETA);
        for phase in 0..=phases {
            this.table.extend((0..2 * half).map(|tap| {
                let distance = tap as f64 - (half - 1) as f64 - phase as f64 / phases as f64;
                let angle = PI * CUTOFF * scale * distance;
                let sinc = if angle == 0.0 { 1.0 } else { angle.sin() / angle };
                (gain * sinc * bessel(BETA * (1.0 - (distance / half as f64).powi(2)).max(0.0).sqrt())) as f32
            }));
        }
        Self { taps: 2 * half, phases: phases as u64, window: vec![0.0; half - 1], ..this }
    }

    pub(crate) fn rate(&self) -> u32 {
        self.rate as u32
    }

    pub(crate) fn push(&mut self, input: &[f32], output: &mut Vec<f32>) {
        if self.taps == 0 {
            return output.extend_from_slice(input);
        }
        self.window.extend_from_slice(input);
        let mut start = 0;
        while let Some(window) = self.window.get(start..start + self.taps) {
            let place = self.offset * self.phases;
            let row = &self.table[place as usize / RATE * self.taps..];
            let between = place as usize % RATE;
            let mut sample = dot(window, row);
            if between > 0 {
                sample += (dot(window, &row[self.taps..]) - sample) * (between as f32 / RATE as f32);
            }
            output.push(finite(sample));
            self.offset += self.rate;
            start += self.offset as usize / RATE;
            self.offset %= RATE as u64;
        }
        self.window.drain(..start);
    }

    /// Yields the outputs that fall before the end of the input.
    pub(crate) fn finish(mut self, output: &mut Vec<f32>) {
        self.push(&vec![0.0; self.taps / 2], output);
    }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    for (left, right) in left.as_chunks::<LANES>().0.iter().zip(right.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    sums.iter().sum()
}

/// The modified Bessel function of the first kind and order zero.
fn bessel(x: f64) -> f64 {
    (1..24).rev().fold(1.0, |sum, k| 1.0 + sum * (x * x / f64::from(4 * k * k)))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
