//! The ops that only some families have, against the scalar device.

use proptest::test_runner::TestRng;
use tokenmill_core::{Activation, AttentionOptions, DType, Llama4Scaling, Op, RopeConfig, SPARSE_BLOCK_LENS, Value};
use tokenmill_testing::*;

use crate::{assert_matches_reference, assert_within};

const SWIGLU_OAI: Activation = Activation::SwigluOai { alpha: 1.7, limit: 0.4 };

fn random_rows<const N: usize>(sketch: &mut TestPlan, rng: &mut TestRng, widths: [usize; N]) -> [Value; N] {
    widths.map(|width| sketch.embed(f32_weight(&floats(rng, VOCABULARY * width), width)))
}

#[test]
fn the_other_gates_match_the_reference() {
    let rng = &mut rng(30);
    for activation in [Activation::Identity, Activation::Relu, SWIGLU_OAI] {
        let mut sketch = TestPlan::default();
        let [input, gate] = random_rows(&mut sketch, rng, [77; 2]);
        let output = sketch.add(77, |output| Op::Gate { input, gate, activation, output });
        assert_matches_reference(&sketch.end_stage(output), &tokens(rng, 9), &format!("{activation:?}"));
    }
}

#[test]
fn sigmoid_routing_and_experts_with_biases_or_no_gate_match_the_reference() {
    let rng = &mut rng(31);
    for (activation, top_groups) in [(SWIGLU_OAI, 4), (Activation::Relu, 2), (Activation::Silu, 1)] {
        let mut sketch = TestPlan::default();
        let [input] = random_rows(&mut sketch, rng, [40]);
        let output = sketch.biased_experts(rng, input, activation, top_groups);
        assert_matches_reference(&sketch.end_stage(output), &tokens(rng, 60), &format!("{top_groups} groups"));
    }
}

#[test]
fn mamba_2_matches_the_reference() {
    let rng = &mut rng(32);
    for (state_size, head_size) in [(5, 7), (32, 80)] {
        let mut sketch = TestPlan::default();
        let [x] = random_rows(&mut sketch, rng, [4 * head_size]);
        let x = sketch.plain_conv(rng, x);
        let input = sketch.mamba2(rng, x, state_size);
        let scale = floats(rng, 4 * head_size).into();
        let output =
            sketch.add(4 * head_size, |output| Op::GroupedRmsNorm { input, scale, groups: 2, epsilon: 0.1, output });
        assert_matches_reference(&sketch.end_stage(output), &tokens(rng, 50), "selective scan");
    }
}

#[test]
fn per_head_ops_match_the_reference() {
    let rng = &mut rng(33);
    // The longest prompt gives a head more rows than a task takes.
    for (dtype, columns, len) in [(DType::F16, 20, 1), (DType::BF16, 40, 30), (DType::Q4_0, 64, 270)] {
        let mut sketch = TestPlan::default();
        let [input, other] = random_rows(&mut sketch, rng, [3 * columns, 3 * 5]);
        let weights = (0..3).map(|_| linear_weights(rng, dtype, 37, columns)).collect();
        let projected = sketch.add(3 * 37, |output| Op::HeadLinear { input, weights, output });
        let output = sketch.add(3 * 42, |output| Op::ConcatHeads { inputs: [projected, other], heads: 3, output });
        assert_matches_reference(&sketch.end_stage(output), &tokens(rng, len), &dtype.to_string());
    }
}

#[test]
fn hyper_connections_and_rope_by_other_positions_match_the_reference() {
    let rng = &mut rng(34);
    let mut sketch = TestPlan::default();
    let [streams, gates, stream_gates] = random_rows(&mut sketch, rng, [3 * 38, 3 * 38, 3]);
    let input = sketch.add(38, |output| Op::MixStreams { streams, gates, output });
    let llama4_scaling = Some(Llama4Scaling { beta: 0.5, original_context: 7 });
    let rope_config = RopeConfig { llama4_scaling, position_lag: 3, ..RopeConfig::new(floats(rng, 9)) }.into();
    let input = sketch.add(38, |output| Op::Rope { input, head_size: 19, rope_config, output });
    let output = sketch.add(3 * 38, |output| Op::AddToStreams { streams, input, gates: stream_gates, output });
    assert_matches_reference(&sketch.end_stage(output), &tokens(rng, 30), "streams");
}

#[test]
fn sinks_and_soft_caps_match_the_reference() {
    let rng = &mut rng(35);
    let options = AttentionOptions {
        softcap: Some(0.8),
        sinks: Some([-3.0, 0.5, 6.0, 200.0].into()),
        ..AttentionOptions::default()
    };
    let mut sketch = TestPlan { options, ..TestPlan::default() };
    let inputs = random_rows(&mut sketch, rng, [64, 32, 32]);
    let output = sketch.attention(inputs, 16);
    assert_within(5e-4, &sketch.end_stage(output), &tokens(rng, 270), "sinks");
}

#[test]
fn latent_attention_matches_the_reference() {
    let rng = &mut rng(36);
    for (latent_size, head_size, len) in [(32, 40, 270), (40, 64, 70), (128, 192, 5)] {
        for (is_q8, tolerance) in [(false, 5e-4), (true, 0.03)] {
            let mut sketch = TestPlan { latent_size: Some(latent_size), is_q8, ..TestPlan::default() };
            let [query, key] = random_rows(&mut sketch, rng, [3 * head_size, head_size]);
            let query = sketch.add(3 * head_size, |output| Op::Scale { input: query, factor: 0.5, output });
            let output = sketch.attention([query, key, key], head_size);
            assert_within(
                tolerance,
                &sketch.end_stage(output),
                &tokens(rng, len),
                &format!("a latent of {latent_size}"),
            );
        }
    }
}

#[test]
fn sparse_attention_matches_the_reference() {
    let rng = &mut rng(37);
    // The selected blocks fill part of a page, a whole split, two splits, and one block.
    for (block_len, (count, len)) in SPARSE_BLOCK_LENS.into_iter().zip([(5, 90), (64, 300), (35, 320), (1, 70)]) {
        let is_q8 = block_len == 2;
        let mut sketch = TestPlan { is_q8, ..TestPlan::default() };
        sketch.select_blocks(rng, block_len, count);
        let inputs = random_rows(&mut sketch, rng, [64, 32, 32]);
        let output = sketch.attention(inputs, 16);
        let tolerance = if is_q8 { 0.03 } else { 5e-4 };
        assert_within(tolerance, &sketch.end_stage(output), &tokens(rng, len), &format!("blocks of {block_len}"));
    }
}
