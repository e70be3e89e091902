//! Test support: helpers for comparing devices with the reference device on synthetic plans, and a scripted model.
#![allow(missing_docs)]

mod images;
mod lora;
mod renamed;
mod scripted;

use proptest::test_runner::{RngAlgorithm, TestRng};
use tokenmill_core::{Batch, DType, Device, Plan, PlanRunner, Runner, SeqState, Weight};

pub use images::run_with_images;
pub use lora::run_with_adapters;
pub use renamed::{HARMONY_TOKENS, write_with_tokens};
pub use scripted::ScriptedModel;
pub use tokenmill_synthetic::*;

/// A deterministic random number generator.
pub fn rng(seed: u8) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32])
}

/// Runs `tokens` from the position `start` with the block table `pages`, and returns the output of every row.
pub fn step(runner: &mut PlanRunner, start: usize, tokens: &[u32], pages: &[u32]) -> Vec<f32> {
    let mut batch = Batch::default();
    batch.push_with_state(start, tokens, pages, tokens.len(), SeqState { windows: pages, ..SeqState::default() });
    runner.step(&batch).unwrap().to_vec()
}

/// Prefills `tokens` on a new runner, in pages that are out of order, and returns the output of every row.
pub fn run(device: &dyn Device, plan: &Plan, tokens: &[u32]) -> Vec<f32> {
    step(&mut PlanRunner::on(device, plan, LIMITS).unwrap(), 0, tokens, &[7, 2, 9, 0, 1, 3, 4, 12, 11, 5, 6])
}

/// The bit patterns of floats, for exact comparisons.
pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Quantizes the activations for a quantized weight to 8 bits, in blocks of 32. The scale also keeps within 127 any sum of
/// values from one pair of each of `bounded_pairs` neighbouring quads.
pub fn round_to_bytes(weight: &Weight, input: &mut [f32], bounded_pairs: usize) {
    if weight.dtype().is_float() || matches!(weight.dtype(), DType::F8 { .. }) {
        return;
    }
    for block in input.chunks_mut(32) {
        let mut largest = block.iter().fold(1e-30, |largest, x| x.abs().max(largest));
        for first in (0..block.len()).step_by(2).filter(|first| bounded_pairs > 0 && first % (4 * bounded_pairs) < 4) {
            let pairs = (0..bounded_pairs).map(|quad| [block[first + 4 * quad], block[first + 4 * quad + 1]]);
            let sum: f32 = pairs.clone().map(|[a, b]| a + b).sum();
            let magnitudes: f32 = pairs.map(|[a, b]| a.abs() + b.abs()).sum();
            largest = largest.max(if bounded_pairs == 1 { sum.abs() } else { 0.5 * (magnitudes + sum.abs()) });
        }
        for x in block {
            *x = (*x * (127.0 / largest)).round_ties_even() * (largest / 127.0);
        }
    }
}

/// Asserts that each value is close to the expected one. The tolerance is relative to the largest expected magnitude.
#[track_caller]
pub fn assert_close(relative_tolerance: f32, found: &[f32], expected: &[f32], what: &str) {
    let tolerance = relative_tolerance * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
    assert!(tolerance > 0.0 && tolerance.is_finite(), "{what}");
    assert_eq!(found.len(), expected.len(), "{what}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{what}, value {index}: {found} != {expected}");
    }
}
