//! Vectorized passes over a row of logits: argmax, top-k, top-p and min-p sampling, and logprobs.
//!
//! An argument named `largest` must be the largest of the logits. Every CPU gives the same bits, so a seed picks the
//! same tokens on all of them.

use std::{cmp::Ordering, f32::consts::LOG2_E};

use wide::{f32x8, u32x8};

/// Scans keep this many running values, which lets the compiler use vectors.
const WAYS: usize = 16;

/// The sampling settings, which apply in this order. A temperature of 0 is greedy, and a `top_k` of 0 is no limit.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Truncation {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

/// What [`choose`] reuses from call to call.
#[derive(Default)]
pub struct Scratch {
    /// The logits that top-k keeps, with their tokens.
    kept: Vec<(f32, u32)>,
    /// The unnormalized probability of each of those, or of every token, padded with zeros to a multiple of eight.
    weights: Vec<f32>,
    /// The weights near the top-p cutoff, with their indices.
    border: Vec<(f32, u32)>,
}

/// Samples a token, given a uniform random number `share` from 0 to 1. It is the token at which the cumulative
/// probability, after truncation, passes `share`.
pub fn choose(truncation: Truncation, logits: &[f32], largest: f32, share: f64, scratch: &mut Scratch) -> u32 {
    let Truncation { temperature, top_k, top_p, min_p } = truncation;
    if temperature == 0.0 || top_k == 1 {
        return first_at(logits, largest);
    }
    let Scratch { kept, weights, border } = scratch;
    kept.clear();
    weights.clear();
    if (1..logits.len()).contains(&top_k) {
        keep_largest(logits, top_k, kept);
        weights.extend(kept.iter().map(|&(logit, _)| logit));
    } else {
        weights.extend_from_slice(logits);
    }
    weights.resize(weights.len().next_multiple_of(8), f32::NEG_INFINITY);
    for eight in weights.as_chunks_mut().0 {
        let exponents = (f32x8::from_array(*eight) - largest) / temperature;
        // A token further down has less than 10⁻¹³ of the best one's weight, and a million of them round to nothing.
        let floor = f32x8::splat(-30.0);
        *eight = (exp(exponents.fast_max(floor)).fast_min(f32x8::ONE) & exponents.simd_ge(floor)).to_array();
    }
    if top_p < 1.0 {
        keep_top_p(weights, top_p, border);
    }
    if min_p > 0.0 {
        for weight in &mut *weights {
            *weight = if *weight >= min_p { *weight } else { 0.0 };
        }
    }
    let drawn = draw(weights, share);
    kept.get(drawn).map_or(drawn as u32, |&(_, id)| id)
}

/// The argmax, which greedy decoding picks. If the logits are not finite, it may be any token.
pub fn argmax(logits: &[f32]) -> u32 {
    first_at(logits, largest(logits))
}

fn first_at(logits: &[f32], largest: f32) -> u32 {
    above(logits, largest).next().map_or(0, |(_, id)| id)
}

fn likelier_first(a: &(f32, u32), b: &(f32, u32)) -> Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

/// Top-k: finds the `count` largest logits, from the largest down.
pub fn keep_largest(logits: &[f32], count: usize, kept: &mut Vec<(f32, u32)>) {
    // Each time the list is cut back to `count`, its smallest logit becomes the threshold for the rest.
    let mut floor = f32::MIN;
    for (first, run) in (0..).step_by(1024).zip(logits.chunks(1024)) {
        kept.extend(above(run, floor).map(|(logit, id)| (logit, first + id)));
        if kept.len() >= 2 * count {
            floor = kept.select_nth_unstable_by(count - 1, likelier_first).1.0;
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(likelier_first);
    kept.truncate(count);
}

/// Top-p: zeroes all but the fewest weights that make up `top_p` of the sum. Weights are from 0 to 1.
///
/// Sorting a vocabulary takes as long as a small model's step. So the weights are summed into a histogram of narrow
/// buckets, and only the bucket that holds the cutoff is sorted.
fn keep_top_p(weights: &mut [f32], top_p: f32, border: &mut Vec<(f32, u32)>) {
    let mut sums = [0.0; 2048];
    let bucket = |weight: f32| (weight.to_bits() >> 19) as usize % 2048;
    for &weight in &*weights {
        sums[bucket(weight)] += f64::from(weight);
    }
    let mut missing = sums.iter().sum::<f64>() * f64::from(top_p);
    let mut cutoff = sums.len() - 1;
    while cutoff > 0 && (sums[cutoff] == 0.0 || sums[cutoff] < missing) {
        missing -= sums[cutoff];
        cutoff -= 1;
    }
    border.clear();
    border.extend(weights.iter().copied().zip(0..).filter(|&(weight, _)| bucket(weight) == cutoff));
    border.sort_unstable_by(likelier_first);
    for weight in &mut *weights {
        *weight = if bucket(*weight) > cutoff { *weight } else { 0.0 };
    }
    for &(weight, index) in &*border {
        weights[index as usize] = weight;
        missing -= f64::from(weight);
        if missing <= 0.0 {
            break;
        }
    }
}

/// The index at which the running sum of the weights passes this share of their total.
fn draw(weights: &[f32], share: f64) -> usize {
    let eights = weights.as_chunks::<8>().0;
    let sum = |eight: &[f32; 8]| f64::from(sum_of(*eight));
    let mut left = share * eights.iter().map(sum).sum::<f64>();
    let eight = first_past(eights.iter().map(sum), &mut left);
    8 * eight + first_past(eights[eight].into_iter().map(f64::from), &mut left)
}

/// Subtracts weights from `left` until one exceeds it, and returns that one's index. If none does, it returns the index
/// of the last weight that is not 0.
fn first_past(weights: impl Iterator<Item = f64>, left: &mut f64) -> usize {
    let mut last = 0;
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        if weight > *left {
            return index;
        }
        *left -= weight;
        last = index;
    }
    last
}

/// The logits of at least `floor`, with their indices.
fn above(logits: &[f32], floor: f32) -> impl Iterator<Item = (f32, u32)> {
    let runs = (0..).step_by(2 * WAYS).zip(logits.chunks(2 * WAYS));
    let runs = runs.filter(move |(_, run)| run.iter().fold(false, |any, &logit| any | (logit >= floor)));
    runs.flat_map(|(first, run)| run.iter().copied().zip(first..)).filter(move |&(logit, _)| logit >= floor)
}

/// The largest logit, or else `f32::MIN`.
pub fn largest(logits: &[f32]) -> f32 {
    scan(logits).0
}

/// The largest logit, unless any is NaN or infinite.
pub fn largest_finite(logits: &[f32]) -> Option<f32> {
    let (largest, is_finite) = scan(logits);
    is_finite.then_some(largest)
}

/// The largest logit, or else `f32::MIN`, and whether all are finite.
fn scan(logits: &[f32]) -> (f32, bool) {
    let mut largest = [f32::MIN; WAYS];
    let mut poison = [0.0; WAYS];
    let mut visit = |run: &[f32]| {
        for ((largest, poison), &logit) in largest.iter_mut().zip(&mut poison).zip(run) {
            *largest = if logit > *largest { logit } else { *largest };
            // This adds zero for a finite logit, and NaN for any other.
            *poison += 0.0 * logit;
        }
    };
    let (runs, tail) = logits.as_chunks::<WAYS>();
    for run in runs {
        visit(run);
    }
    visit(tail);
    (largest.into_iter().fold(f32::MIN, f32::max), poison == [0.0; WAYS])
}

/// The log-sum-exp of `logit - largest`.
pub fn log_total(logits: &[f32], largest: f32) -> f32 {
    let (whole, tail) = logits.as_chunks::<8>();
    let power = |&logits: &[f32; 8]| exp((f32x8::from(logits) - largest).max(f32x8::splat(-80.0)));
    let sums = whole.chunks(32).map(|run| sum_of(run.iter().map(power).fold(f32x8::ZERO, |a, b| a + b).to_array()));
    let rest = tail.iter().map(|logit| libm::expf(logit - largest));
    libm::log(sums.chain(rest).map(f64::from).sum()) as f32
}

/// `eˣ` for `x` from -80 to 0, to a few parts in ten million. The one in `wide` rounds differently on each CPU.
#[inline(always)]
fn exp(x: f32x8) -> f32x8 {
    // Adding 1.5 × 2²³ + 127 leaves the exponent field of 2ⁿ in the low bits, for the n nearest to x / ln 2.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let rounded = x * LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    // ln 2 comes in two parts, the first so short that n times it is exact.
    let rest = x - n * (355.0 / 512.0) + n * 2.121_944_4e-4;
    let mut series = f32x8::splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    series * bytemuck::cast::<u32x8, f32x8>(bytemuck::cast::<f32x8, u32x8>(rounded) << 23)
}

/// Adds in a fixed order, which `wide` does not.
#[inline(always)]
fn sum_of(x: [f32; 8]) -> f32 {
    ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]))
}

/// The logprob of token `id`.
pub fn log_probability(logits: &[f32], largest: f32, id: u32) -> f32 {
    logits[id as usize] - largest - log_total(logits, largest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_p_keeps_what_sorting_would() {
        // Many weights share a bucket, and some are equal.
        let weights: Vec<f32> =
            (0..3000).map(|i| (-8.0 * (f64::from(i % 2900) * 0.618_034).fract() as f32).exp()).collect();
        let mut sorted: Vec<_> = weights.iter().copied().zip(0..).collect();
        sorted.sort_by(likelier_first);
        let total: f64 = weights.iter().copied().map(f64::from).sum();
        for share in [0.0, 0.01, 0.5, 0.9, 0.999] {
            let mut expected = vec![0.0; weights.len()];
            let mut sum = 0.0;
            for &(weight, index) in &sorted {
                expected[index as usize] = weight;
                sum += f64::from(weight);
                if sum >= total * f64::from(share) {
                    break;
                }
            }
            let mut found = weights.clone();
            keep_top_p(&mut found, share, &mut Vec::new());
            assert!(found == expected, "{share}");
        }
    }

    #[test]
    fn the_exponential_is_close_to_the_exact_one() {
        for step in 0..=8000 {
            let x = step as f32 / -100.0;
            let found = f64::from(exp(f32x8::splat(x)).to_array()[0]);
            assert!((found / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
        }
    }

    #[test]
    fn logits_that_are_not_finite_are_found_anywhere() {
        for (place, bad) in [(0, f32::NAN), (17, f32::INFINITY), (39, f32::NEG_INFINITY)] {
            let mut logits = [-2.0; 40];
            assert_eq!(largest_finite(&logits), Some(-2.0));
            logits[place] = bad;
            assert_eq!(largest_finite(&logits), None);
        }
    }
}
