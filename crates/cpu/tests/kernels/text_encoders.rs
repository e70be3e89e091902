//! What embedding models and rerankers need of a device.

use tokenmill_core::{RelativeBias, VarlenAttention};

use super::*;

/// Token types, attention with two query heads for each of two KV heads, and a matmul that GELU follows.
fn encoder(rng: &mut TestRng, head_size: usize, varlen: VarlenAttention) -> Plan {
    let options = AttentionOptions { varlen: Some(varlen), ..AttentionOptions::default() };
    let mut sketch = TestPlan { bidirectional: true, options, ..TestPlan::default() };
    let width = 4 * head_size;
    let [input, key, value] =
        [width, width / 2, width / 2].map(|width| sketch.embed(f32_weight(&floats(rng, VOCABULARY * width), width)));
    let embedding = floats(rng, width).into();
    let query = sketch.add(width, |output| Op::AddTokenType { input, embedding, output });
    let input = sketch.attention([query, key, value], head_size);
    let input = sketch.linear(input, linear_weights(rng, DType::F32, 45, width), None);
    let output = sketch.add(45, |output| Op::Gelu { input, output });
    sketch.end_stage(output)
}

/// Runs texts in one step. The second half of each has token type 1.
fn run_texts(device: &dyn Device, plan: &Plan, texts: &[Vec<u32>]) -> Vec<f32> {
    let limits = Limits { vocabulary: VOCABULARY, sequences: 3, pages: 15, ..Limits::of_encoder(400, 300, 0) };
    let mut batch = Batch::default();
    for (first_page, text) in (0..).step_by(5).zip(texts) {
        batch.push(0, text, &Vec::from_iter(first_page..first_page + 5), text.len());
        batch.mark_second_text(text.len() / 2);
    }
    device.compile(plan, 0..1, &limits).unwrap().run(&batch, &[]).unwrap().to_vec()
}

#[test]
fn varlen_attention_matches_the_reference_with_the_same_bits_in_any_batch() {
    let rng = &mut rng(44);
    let relative_bias = Some(RelativeBias { max_distance: 9, table: floats(rng, 4 * 19).into() });
    let cases = [
        (16, 300, VarlenAttention::default()),
        (6, 270, VarlenAttention { radius: Some(5), relative_bias: None }),
        (8, 140, VarlenAttention { radius: None, relative_bias }),
    ];
    for (head_size, len, varlen) in cases {
        let plan = encoder(rng, head_size, varlen);
        let texts = [1, 43, len].map(|len| tokens(rng, len));
        let expected = run_texts(&ReferenceDevice::default(), &plan, &texts);
        let alone = run_texts(&devices(1)[0], &plan, &texts[1..2]);
        for device in devices(2) {
            let found = run_texts(&device, &plan, &texts);
            assert_close(1e-5, &found, &expected, device.kernels());
            if device.arithmetic() == devices(1)[0].arithmetic() {
                assert!(bits(&found[45..45 * 44]) == bits(&alone), "{}", device.kernels());
            }
        }
    }
}

#[test]
fn streamed_weights_give_the_int16_gemm_the_same_bits() {
    let rng = &mut rng(45);
    let plan = encoder(rng, 70, VarlenAttention::default());
    let texts = [tokens(rng, 9)];
    let device = devices(2)[0].with_int16_gemm();
    assert!(bits(&run_texts(&device.keeping(0), &plan, &texts)) == bits(&run_texts(&device, &plan, &texts)));
}

#[test]
fn the_int8_gemm_bears_outliers_with_the_same_bits_in_any_batch_and_when_streamed() {
    let rng = &mut rng(46);
    let mut inputs = floats(rng, VOCABULARY * 640);
    // The transform of a lone value is flat, and has the largest sums that a group can have.
    inputs[..640].fill(0.0);
    inputs.iter_mut().step_by(128).for_each(|value| *value = 30.0);
    let weight = f32_weight(&floats(rng, 45 * 640), 640);
    let [exact, plan] = [weight.clone(), weight.quantized(DType::Q8_0)].map(|weight| {
        let mut sketch = TestPlan::default();
        let input = sketch.embed(f32_weight(&inputs, 640));
        let output = sketch.linear(input, LinearWeights::new(weight, None), None);
        sketch.end_stage(output)
    });
    let tokens = Vec::from_iter((0..23).rev());
    let first = devices(1)[0].with_int8_gemm();
    let whole = run(&first, &plan, &tokens);
    assert_close(0.02, &whole, &run(&ReferenceDevice::default(), &exact, &tokens), "W8A8");
    assert!(bits(&whole) != bits(&run(&devices(1)[0], &plan, &tokens)));
    assert!(bits(&whole) == bits(&run(&first.keeping(0), &plan, &tokens)));
    for device in devices(2).iter().filter(|device| device.arithmetic() == first.arithmetic()) {
        for rows in [1, 5, 23] {
            let found = run(&device.with_int8_gemm(), &plan, &tokens[23 - rows..]);
            assert!(bits(&found) == bits(&whole[45 * (23 - rows)..]), "{rows} rows on {}", device.kernels());
        }
    }
}
