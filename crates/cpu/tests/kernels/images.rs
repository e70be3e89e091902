//! What vision towers need of a device, and the language models that take their output.

use std::time::Instant;

use tokenmill_core::Progress;

use super::*;

#[test]
fn the_tokens_of_images_match_the_reference() {
    let expected = run_with_images(&ReferenceDevice::default());
    for device in devices(2) {
        assert_close(1e-3, &run_with_images(&device), &expected, device.kernels());
    }
}

fn tower(rng: &mut TestRng) -> Plan {
    let mut sketch = TestPlan::default();
    let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, 77));
    let input = sketch.add(77, |output| Op::Scale { input, factor: 9.0, output });
    let input = sketch.add(77, |output| Op::Clamp { input, min: -6.0, max: 5.0, output });
    let output = sketch.add(77, |output| Op::GeluTanh { input, output });
    sketch.end_stage(output)
}

#[test]
fn the_ops_of_towers_match_the_reference() {
    let rng = &mut rng(41);
    assert_within(1e-6, &tower(rng), &tokens(rng, 30), "a clamp and GELU's tanh form");
}

fn one_matmul(table: Weight, weights: LinearWeights) -> Plan {
    let mut sketch = TestPlan::default();
    let input = sketch.embed(table);
    let output = sketch.linear(input, weights, None);
    sketch.end_stage(output)
}

#[test]
fn the_int16_gemm_is_as_close_as_f16_would_be_with_the_same_bits_in_any_batch() {
    let rng = &mut rng(43);
    for (dtype, columns) in [(DType::F32, 13), (DType::F16, 301), (DType::BF16, 1300)] {
        let plan = one_matmul(weight(rng, DType::F32, VOCABULARY, columns), linear_weights(rng, dtype, 45, columns));
        let tokens = tokens(rng, 31);
        let whole = run(&devices(1)[0].with_int16_gemm(), &plan, &tokens);
        assert_close(3e-4, &whole, &run(&ReferenceDevice::default(), &plan, &tokens), &dtype.to_string());
        for device in devices(2).iter().filter(|device| device.arithmetic() == devices(1)[0].arithmetic()) {
            for rows in [1, 5, 31] {
                let found = run(&device.with_int16_gemm(), &plan, &tokens[31 - rows..]);
                assert!(
                    bits(&found) == bits(&whole[45 * (31 - rows)..]),
                    "{dtype}, {rows} rows on {}",
                    device.kernels()
                );
            }
        }
    }
}

#[test]
fn the_int16_gemm_neither_overflows_nor_loses_a_nan() {
    // Parallel vectors have the largest dot product.
    let mut inputs = vec![3e9; VOCABULARY * 512];
    inputs[512 + 300] = f32::NAN;
    let plan = one_matmul(f32_weight(&inputs, 512), LinearWeights::new(f32_weight(&[-2e-9; 512], 512), None));
    for device in devices(1) {
        let found = run(&device.with_int16_gemm(), &plan, &[0, 1]);
        assert!((found[0] + 3072.0).abs() < 1.0 && found[1].is_nan(), "{found:?} on {}", device.kernels());
    }
}

#[test]
fn a_segment_that_pauses_after_every_op_gives_the_same_bits() {
    let rng = &mut rng(42);
    let mut segment = devices(2)[0].compile(&tower(rng), 0..1, &LIMITS).unwrap();
    let mut batch = Batch::default();
    batch.push_with_state(0, &tokens(rng, 30), &[0], 30, SeqState { windows: &[0], ..SeqState::default() });
    let mut pauses = 0;
    let mut from = 0;
    let found = loop {
        match segment.run_until(&batch, from, Instant::now()).unwrap() {
            Progress::Paused(point) => (from, pauses) = (point, pauses + 1),
            Progress::Done(output) => break bits(output),
        }
    };
    assert_eq!(pauses, 3);
    assert!(found == bits(segment.run(&batch, &[]).unwrap()));
}
