//! Tests that every CPU gives the same bits.
//!
//! The other tests compare the kernel paths of one machine with each other and with the scalar device. These compare
//! machines, through checksums that x86-64 and Arm must both match. After an intended change to the arithmetic, write
//! down the new checksums, and raise the disk cache's `ARITHMETIC_VERSION`.

use tokenmill_core::DType;
use tokenmill_cpu::logits::{Scratch, Truncation, choose, largest, log_probability};
use tokenmill_testing::*;

use crate::devices;

/// FNV-1a over whole words.
fn checksum(words: impl IntoIterator<Item = u32>) -> u64 {
    words.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, word| (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3))
}

#[test]
fn a_model_with_every_op_has_the_same_logits_on_every_cpu() {
    let rng = &mut rng(20);
    let dtypes = [DType::F16, DType::BF16, DType::Q8_0, DType::Q4_K, DType::Q6_K];
    let plans = dtypes.map(|dtype| model(rng, dtype));
    // The prompt reaches the second split of the KV cache.
    let prompt = tokens(rng, 270);
    for device in devices(2).iter().filter(|device| device.arithmetic() == "cpu") {
        let logits = plans.iter().flat_map(|plan| bits(&run(device, plan, &prompt)));
        assert_eq!(checksum(logits), 0x442eab3313d79d4e, "{}", device.kernels());
    }
}

#[test]
fn so_has_a_hybrid_model() {
    let rng = &mut rng(25);
    let plan = hybrid_model(rng);
    // The prompt outgrows the blocks that sparse attention selects.
    let prompt = tokens(rng, 300);
    for device in devices(2).iter().filter(|device| device.arithmetic() == "cpu") {
        assert_eq!(checksum(bits(&run(device, &plan, &prompt))), 0x193ba33a7954d341, "{}", device.kernels());
    }
}

#[test]
fn every_weight_type_gives_the_same_products_on_every_cpu() {
    let rng = &mut rng(24);
    let mut sketch = TestPlan::default();
    let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, 512));
    let add = |sum, dtype| Some(sketch.linear(input, linear_weights(rng, dtype, 20, 512), sum));
    let sum = dtypes().into_iter().fold(None, add).unwrap();
    let plan = sketch.end_stage(sum);
    let prompt = tokens(rng, 19);
    for device in devices(2).iter().filter(|device| device.arithmetic() == "cpu") {
        assert_eq!(checksum(bits(&run(device, &plan, &prompt))), 0x269390611daa84b2, "{}", device.kernels());
    }
}

#[test]
fn sampling_and_logprobs_are_the_same_on_every_cpu() {
    let rng = &mut rng(21);
    let truncation = Truncation { temperature: 0.8, top_k: 0, top_p: 0.95, min_p: 0.0 };
    let mut results = Vec::new();
    for round in 0..200 {
        let logits = Vec::from_iter(floats(rng, 1003).iter().map(|x| 9.0 * x));
        let largest = largest(&logits);
        let token = choose(truncation, &logits, largest, f64::from(round) / 200.0, &mut Scratch::default());
        results.extend([token, log_probability(&logits, largest, token).to_bits()]);
    }
    assert_eq!(checksum(results), 0x40582bd25dc880b7);
}
