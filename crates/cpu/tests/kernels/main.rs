//! Tests every kernel path that this CPU supports against the scalar device, and against itself in other batches.
//!
//! As unit tests, these would have all the kernels compiled a second time, which takes minutes.

mod hybrid_ops;
mod images;
mod lora;
mod same_bits;
mod tensor_ops;
mod text_encoders;
mod trees;

use std::collections::HashMap;

use half::{bf16, f16};
use proptest::{prelude::*, test_runner::TestRng};
use tokenmill_core::{
    Activation, Affine, AttentionMask, AttentionOptions, Batch, CacheKind, DType, Device, Limits, LinearWeights, Op,
    PAGE_SIZE, Plan, PlanRunner, ReferenceDevice, Rows, Runner, ScaleType, SeqState, StateEdit, Weight,
};
use tokenmill_cpu::CpuDevice;
use tokenmill_testing::*;

/// The scalar device, rounding inputs as the documentation says that the kernels do.
fn reference_for(rounds_to_bf16: bool) -> ReferenceDevice {
    fn quantize(op: &Op, weight: &Weight, input: &mut [f32]) {
        let bounded_pairs = |linear: &&LinearWeights| match linear.weight.dtype() {
            DType::IQ4_NL | DType::IQ4_XS | DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S | DType::IQ3_XXS => 2,
            DType::Q8_0 | DType::Affine(Affine { bits: 6.., .. }) => 1,
            _ => 0,
        };
        round_to_bytes(weight, input, op.linear_weights().iter().map(bounded_pairs).max().unwrap_or(0));
    }
    fn quantize_or_round(op: &Op, weight: &Weight, input: &mut [f32]) {
        match weight.dtype() {
            DType::BF16 => input.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32()),
            _ => quantize(op, weight, input),
        }
    }
    ReferenceDevice { round_input: Some(if rounds_to_bf16 { quantize_or_round } else { quantize }) }
}

#[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
fn devices(threads: usize) -> Vec<CpuDevice> {
    let named = |name| CpuDevice::new(Some(name), Some(threads)).unwrap();
    let mut devices = Vec::from_iter(CpuDevice::kernel_names().into_iter().map(named));
    // Emulated Arm runs are slow enough without them.
    #[cfg(target_arch = "x86_64")]
    devices.extend(devices[0].wide_stand_ins());
    devices
}

/// The usual test model in each of these types, and the hybrid one, each with a name for messages.
fn models(rng: &mut TestRng, dtypes: Vec<DType>) -> Vec<(String, Plan)> {
    let mut models = Vec::from_iter(dtypes.into_iter().map(|dtype| (dtype.to_string(), model(rng, dtype))));
    models.push(("the hybrid model".into(), hybrid_model(rng)));
    models
}

fn assert_matches_reference(plan: &Plan, tokens: &[u32], what: &str) {
    assert_within(1e-5, plan, tokens, what);
}

/// Checks every path against the scalar device, and that the reproducible paths agree bit for bit.
fn assert_within(share: f32, plan: &Plan, tokens: &[u32], what: &str) {
    let mut references = HashMap::new();
    let mut first_bits = None;
    for device in devices(2) {
        let what = format!("{what} on {}", device.kernels());
        let rounds_to_bf16 = device.rounds_to_bf16();
        let expected =
            references.entry(rounds_to_bf16).or_insert_with(|| run(&reference_for(rounds_to_bf16), plan, tokens));
        let found = run(&device, plan, tokens);
        assert_close(share, &found, expected, &what);
        if device.arithmetic() == "cpu" {
            assert!(*first_bits.get_or_insert_with(|| bits(&found)) == bits(&found), "{what}");
        }
    }
}

#[test]
fn matmuls_match_the_reference_for_every_type_and_tile() {
    let rng = &mut rng(1);
    for dtype in dtypes() {
        let columns = if dtype.is_float() { 301 } else { 352usize.next_multiple_of(dtype.block_len()) };
        let mut sketch = TestPlan::default();
        let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, columns));
        let residual = sketch.embed(weight(rng, DType::F32, VOCABULARY, 275));
        let output = sketch.linear(input, linear_weights(rng, dtype, 275, columns), Some(residual));
        let plan = sketch.end_stage(output);
        for rows in (1..=13).chain([29, 31, 60]) {
            assert_matches_reference(&plan, &tokens(rng, rows), &format!("{dtype} with {rows} rows"));
        }
    }
}

#[test]
fn the_largest_codes_and_inputs_do_not_saturate() {
    // The last two pairs round up on both sides, to a sum of 128.
    let pairs =
        [[1.0, 1.0], [-1.0, -1.0], [1.0, 0.0], [0.0, -1.0], [1.0, -1.0], [-1.0, 1.0], [1.5, 125.5], [-1.5, -125.5]];
    let signs = (0..VOCABULARY * 256).map(|i| pairs[i / 256 % 8][i % 2]);
    let table = f32_weight(&signs.collect::<Vec<_>>(), 256);
    for dtype in dtypes().into_iter().filter(|dtype| !dtype.is_float()) {
        // Each byte pattern puts some type's codes at one end of their range.
        let rows = [0x00, 0xff, 0x80, 0x7f, 0x77].map(|byte: u8| {
            let mut block = vec![byte; dtype.block_bytes()];
            // These keep the scales finite, and zero points within the range of the codes.
            for (at, kind, _) in scale_fields(dtype) {
                block[at + kind.bytes() - 1] = if kind == ScaleType::F16 { 0x21 } else { 0x3c };
            }
            match dtype {
                DType::MXFP4 => block[0] = 120,
                DType::NVFP4 => block[..2].fill(0x21),
                DType::IQ1_M => block[55] = byte & 0x0f | 0x20,
                DType::Affine(Affine { bits, has_zero_point: true, .. }) => {
                    block[dtype.block_bytes() - 2..].copy_from_slice(&[!byte >> (8 - bits), 0]);
                }
                _ => {}
            }
            block.repeat(256 / dtype.block_len())
        });
        let mut sketch = TestPlan::default();
        let input = sketch.embed(table.clone());
        let map = LinearWeights::new(Weight::new(dtype, 5, 256, rows.concat().into()).unwrap(), None);
        let output = sketch.linear(input, map, None);
        let plan = sketch.end_stage(output);
        for tokens in [&[0, 1][..], &[0, 1, 2, 3, 4, 5, 6, 7]] {
            assert_matches_reference(&plan, tokens, &dtype.to_string());
        }
    }
}

#[test]
fn gated_matmuls_match_the_reference_with_mixed_types() {
    let rng = &mut rng(2);
    let mut sketch = TestPlan::default();
    // Large inputs reach both flat ends of the activation.
    let input =
        sketch.embed(f32_weight(&floats(rng, VOCABULARY * 256).iter().map(|x| 60.0 * x).collect::<Vec<_>>(), 256));
    for activation in [Activation::Silu, Activation::GeluTanh] {
        let gate = linear_weights(rng, DType::BF16, 70, 256);
        let up = linear_weights(rng, DType::Q4_K, 70, 256);
        let output = sketch.add(70, |output| Op::GatedLinear { input, gate, up, activation, output });
        assert_matches_reference(&sketch.end_stage(output), &tokens(rng, 300), "gate");
    }
}

#[test]
fn experts_of_every_type_match_the_reference() {
    let rng = &mut rng(22);
    for dtype in dtypes().into_iter().filter(|dtype| !dtype.is_float()) {
        let mut sketch = TestPlan::default();
        let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, 256));
        // With float down projections, no rounding of a hidden value can go the other way.
        let output = sketch.experts(rng, input, [dtype, DType::F32], true);
        let plan = sketch.end_stage(output);
        for rows in [1, 17] {
            assert_within(2e-5, &plan, &tokens(rng, rows), &format!("{dtype} with {rows} rows"));
        }
    }
}

#[test]
fn reordered_columns_and_a_scale_for_the_whole_matrix_match_the_reference() {
    let rng = &mut rng(23);
    let scaled = weight(rng, DType::NVFP4, 70, 128).with_scales([0.37].into());
    for weight in [gptq_weight(rng, 72, 128), scaled] {
        let mut sketch = TestPlan::default();
        let input = sketch.embed(f32_weight(&floats(rng, VOCABULARY * 128), 128));
        let bias = Some(floats(rng, weight.rows()).into());
        let output = sketch.linear(input, LinearWeights::new(weight, bias), None);
        let plan = sketch.end_stage(output);
        for rows in [1, 3, 31] {
            assert_matches_reference(&plan, &tokens(rng, rows), &format!("{rows} rows"));
        }
    }
}

#[test]
fn a_tied_embedding_is_read_back_from_its_packed_copy() {
    let rng = &mut rng(3);
    for dtype in dtypes() {
        let table = weight(rng, dtype, VOCABULARY, 501usize.next_multiple_of(dtype.block_len()));
        let mut sketch = TestPlan::default();
        let embedded = sketch.embed(table.clone());
        sketch.linear(embedded, LinearWeights::new(table.clone(), None), None);
        let all: Vec<u32> = (0..VOCABULARY as u32).collect();
        assert_eq!(run(&devices(2)[0], &sketch.end_stage(embedded), &all), table.to_f32(), "{dtype}");
    }
}

#[test]
fn norms_and_rope_match_the_reference() {
    let rng = &mut rng(4);
    for head in [6, 16, 72] {
        let mut sketch = TestPlan::default();
        let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, 3 * head));
        let input = sketch.add(3 * head, |output| Op::RmsNorm {
            input,
            scale: floats(rng, head).into(),
            epsilon: 1e-3,
            residual: Some(input),
            output,
        });
        let output = sketch.add(3 * head, |output| Op::Rope {
            input,
            head_size: head,
            rope_config: rope_config(rng, (head / 2).min(20)),
            output,
        });
        assert_matches_reference(&sketch.end_stage(output), &tokens(rng, 130), "norm and rope");
    }
}

#[test]
fn the_ops_of_encoders_match_the_reference() {
    let rng = &mut rng(10);
    for width in [6, 32, 77] {
        let mut sketch = TestPlan::default();
        let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, width));
        let table = floats(rng, LIMITS.context * width).into();
        let input = sketch.add(width, |output| Op::AddPositions { input, table, output });
        // A large scale reaches both flat ends of the activation.
        let scale = floats(rng, width).iter().map(|x| 9.0 * x).collect();
        let shift = floats(rng, width).into();
        let input = sketch.add(width, |output| Op::LayerNorm { input, scale, shift, epsilon: 1e-3, output });
        let output = sketch.add(width, |output| Op::Gelu { input, output });
        assert_within(1e-6, &sketch.end_stage(output), &tokens(rng, 130), "positions, layer norm and GELU");
    }
}

#[test]
fn gates_scales_and_caps_match_the_reference() {
    let rng = &mut rng(11);
    for (width, gate_width, activation) in
        [(77, 77, Activation::Sigmoid), (64, 64, Activation::GeluTanh), (5, 1, Activation::Silu)]
    {
        let mut sketch = TestPlan::default();
        let all = sketch.embed(weight(rng, DType::F32, VOCABULARY, 200));
        let all = sketch.add(200, |output| Op::Scale { input: all, factor: 40.0, output });
        let [input, gate] = [(3, width), (99, gate_width)]
            .map(|(start, len)| sketch.add(len, |output| Op::SelectColumns { input: all, start, output }));
        let input = sketch.add(width, |output| Op::Gate { input, gate, activation, output });
        let output = sketch.add(width, |output| Op::SoftCap { input, cap: 9.0, output });
        assert_matches_reference(&sketch.end_stage(output), &tokens(rng, 50), "gate and cap");
    }
}

#[test]
fn experts_match_the_reference() {
    let rng = &mut rng(12);
    // With one token throughout, an expert gets more rows than a task takes.
    for (dtype, width, prompt) in
        [(DType::F16, 40, vec![3; 280]), (DType::Q4_0, 64, tokens(rng, 1)), (DType::Q4_0, 64, tokens(rng, 45))]
    {
        let mut sketch = TestPlan::default();
        let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, width));
        let output = sketch.experts(rng, input, [dtype, DType::F32], prompt.len() > 1);
        assert_matches_reference(&sketch.end_stage(output), &prompt, "experts");
    }
}

#[test]
fn recurrent_ops_match_the_reference() {
    let rng = &mut rng(13);
    for (key_size, value_size) in [(5, 7), (32, 72)] {
        let mut sketch = TestPlan::default();
        let value = sketch.embed(weight(rng, DType::F32, VOCABULARY, 4 * value_size));
        let output = sketch.delta_net(rng, value, key_size);
        assert_matches_reference(&sketch.end_stage(output), &tokens(rng, 100), "delta rule");
    }
}

#[test]
fn windows_and_shared_caches_match_the_reference() {
    let rng = &mut rng(14);
    for window in [1, 5, 64, 300] {
        let mut sketch = TestPlan { window: Some(window), ..TestPlan::default() };
        let inputs = [32, 16, 16].map(|width| sketch.embed(f32_weight(&floats(rng, VOCABULARY * width), width)));
        let query = sketch.attention(inputs, 16);
        let output = sketch.add(32, |output| Op::Attention {
            query,
            new_kv: None,
            cache: 0,
            scale: 0.5,
            attention_mask: AttentionMask::Causal,
            options: AttentionOptions::default(),
            output,
        });
        assert_within(5e-4, &sketch.end_stage(output), &tokens(rng, 600), &format!("a window of {window}"));
    }
}

#[test]
fn attention_is_as_close_to_the_reference_as_f16_would_be() {
    let rng = &mut rng(5);
    let causal = [(1, 1, 6, 600), (2, 3, 16, 300), (1, 7, 80, 70), (2, 2, 128, 65), (1, 5, 32, 1)].map(|x| (x, false));
    for ((heads, group, size, len), bidirectional) in
        causal.into_iter().chain([((2, 1, 32, 7), true), ((1, 1, 16, 270), true)])
    {
        let tables = [group, 1, 1].map(|n| floats(rng, VOCABULARY * heads * n * size));
        // Queries are rounded too, as the kernels round all three.
        let [exact, halves] = [|x| x, |x| f16::from_f32(x).to_f32()].map(|round| {
            let mut sketch = TestPlan { bidirectional, ..TestPlan::default() };
            let inputs = tables.each_ref().map(|table| {
                sketch.embed(f32_weight(&Vec::from_iter(table.iter().copied().map(round)), table.len() / VOCABULARY))
            });
            let output = sketch.attention(inputs, size);
            sketch.end_stage(output)
        });
        let prompt = tokens(rng, len);
        let expected = run(&ReferenceDevice::default(), &exact, &prompt);
        let error = |found: Vec<f32>| found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        let allowed = error(run(&ReferenceDevice::default(), &halves, &prompt));
        for device in devices(2) {
            let found = error(run(&device, &exact, &prompt));
            assert!(found <= allowed, "size {size} on {}: {found} > {allowed}", device.kernels());
        }
    }
}

#[test]
fn a_q8_kv_cache_is_close_to_the_reference_even_if_keys_have_outliers() {
    let rng = &mut rng(15);
    for size in [6, 64, 80, 128] {
        let mut tables = [2, 1, 1].map(|heads| floats(rng, VOCABULARY * heads * size));
        // Every key has one element of 20, which would leave the others 13 steps in all.
        tables[1].iter_mut().step_by(size).for_each(|element| *element = 20.0);
        tables[0].iter_mut().for_each(|element| *element *= 2.0 / (size as f32).sqrt());
        let mut sketch = TestPlan { is_q8: true, ..TestPlan::default() };
        let inputs = tables.map(|table| sketch.embed(f32_weight(&table, table.len() / VOCABULARY)));
        let output = sketch.attention(inputs, size);
        assert_within(0.015, &sketch.end_stage(output), &tokens(rng, 300), &format!("heads of {size}"));
    }
}

#[test]
fn attention_sums_do_not_overflow_at_any_scale() {
    // Equal queries and keys give the largest score. Equal weights and values give the largest weighted sum.
    let row = |token: usize, size: f32| (0..128).map(move |i| if token == 0 || i < 2 { size } else { 0.0 });
    for (key_size, value_size) in [(0.3, 1.0), (0.0, -1e6), (1e5, 1e-12)] {
        let table = |size| f32_weight(&(0..VOCABULARY).flat_map(|token| row(token, size)).collect::<Vec<_>>(), 128);
        let mut sketch = TestPlan::default();
        let key = sketch.embed(table(key_size));
        let value = sketch.embed(table(value_size));
        let output = sketch.attention([key, key, value], 128);
        let plan = sketch.end_stage(output);
        for token in [0, 1] {
            // Equal weights all round the same way, by up to half of one part in 1,023.
            assert_within(5e-4, &plan, &[token; 270], &format!("keys of {key_size}"));
        }
    }
}

#[test]
fn results_do_not_depend_on_chunks_neighbours_cache_hits_or_threads() {
    let rng = &mut rng(7);
    // All of them would take AddressSanitizer many minutes, and other tests show it every type's tiles.
    let dtypes = if cfg!(sanitized) { vec![DType::Q8_0] } else { dtypes() };
    for (name, plan) in models(rng, dtypes) {
        let threads = 2 + rng.next_u32() as usize % 7;
        let len = 290 + rng.next_u32() as usize % 40;
        let prompt = tokens(rng, len);
        for (alone, crowded) in devices(1).iter().zip(devices(threads)) {
            let expected = run(alone, &plan, &prompt);
            assert!(expected.iter().all(|value| value.is_finite()));
            let mut runner = PlanRunner::on(&crowded, &plan, LIMITS).unwrap();
            let mut found = Vec::new();
            let mut done = 0;
            let mut pages = [3, 1, 4, 15, 9, 2];
            while done < len {
                let chunk = [1, 1, 2, 3, 5, 7, 8, 13, 30, 90][rng.next_u32() as usize % 10].min(len - done);
                let before = rng.next_u32() as usize % 4;
                let mut batch = Batch::default();
                if before > 0 {
                    // Most neighbours are in their second KV split.
                    let seq_state = SeqState { windows: &[20, 21, 22, 23, 24], slot: 3, longrope: true };
                    batch.push_with_state(before % 2 * 300, &tokens(rng, before), seq_state.windows, before, seq_state);
                }
                // The pages that the window has left are the neighbour's by now.
                let mut windows = pages;
                windows[..(done + 1).saturating_sub(WINDOW) / PAGE_SIZE].fill(20);
                batch.push_with_state(
                    done,
                    &prompt[done..done + chunk],
                    &pages,
                    chunk,
                    SeqState { windows: &windows, ..SeqState::default() },
                );
                found.extend_from_slice(&runner.step(&batch).unwrap()[before * 96..]);
                done += chunk;
                if rng.next_u32().is_multiple_of(4) {
                    // Another sequence goes on from here, and this one then finds the prefix in the cache.
                    runner.edit(StateEdit::Copy { kind: CacheKind::Slots, from: 0, to: 1 }).unwrap();
                    step(&mut runner, done, &tokens(rng, 9), &pages);
                    runner.edit(StateEdit::Copy { kind: CacheKind::Slots, from: 1, to: 0 }).unwrap();
                    let page = &mut pages[done / PAGE_SIZE];
                    for kind in [CacheKind::Pages, CacheKind::Windows] {
                        runner.edit(StateEdit::Copy { kind, from: *page, to: *page ^ 32 }).unwrap();
                    }
                    *page ^= 32;
                }
            }
            assert!(bits(&found) == bits(&expected), "{name} on {}", alone.kernels());
        }
    }
}

#[test]
fn sixty_four_threads_give_the_bits_of_one() {
    let rng = &mut rng(18);
    // These are wide enough for inputs to be cut by columns, and state matrices by panels.
    let mut sketch = TestPlan::default();
    let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, 4352));
    let [quantized, float] =
        [DType::Q4_K, DType::BF16].map(|dtype| sketch.linear(input, linear_weights(rng, dtype, 288, 4352), None));
    let mixed = sketch.attention([quantized, float, float], 96);
    let output = sketch.delta_net(rng, mixed, 8);
    let plans = [sketch.end_stage(output), model(rng, DType::Q8_0), model(rng, DType::F16), hybrid_model(rng)];
    let prompt = tokens(rng, 300);
    let logits = |device: &CpuDevice, plan: &Plan| {
        let mut runner = PlanRunner::on(device, plan, LIMITS).unwrap();
        let chunks = [0..7, 7..290, 290..291, 291..300];
        bits(&chunks.map(|rows| step(&mut runner, rows.start, &prompt[rows], &[0, 1, 2, 3, 4])).concat())
    };
    let [one, many] = [1, 64].map(|threads| CpuDevice::new(None, Some(threads)).unwrap());
    for plan in &plans {
        let expected = logits(&one, plan);
        assert!(logits(&many, plan) == expected);
        assert!(logits(&many.profiling(), plan) == expected);
    }
}

#[test]
fn sequences_that_share_a_prefix_decode_as_they_do_alone() {
    let rng = &mut rng(22);
    let mut sketch = TestPlan::default();
    let inputs = [96, 48, 48].map(|width| sketch.embed(weight(rng, DType::F32, VOCABULARY, width)));
    let output = sketch.attention(inputs, 16);
    let plan = sketch.end_stage(output);
    // The sequences share two splits of the KV cache with the first, or one, or a part of one, or nothing.
    let first = tokens(rng, 560);
    let shared_pages = [8, 8, 4, 6, 0, 8];
    let prompts = shared_pages.map(|pages| [&first[..pages * PAGE_SIZE], &tokens(rng, 9)].concat());
    let device = &devices(3)[0];
    let mut runner = PlanRunner::on(device, &plan, Limits { sequences: 6, is_recurrent: false, ..LIMITS }).unwrap();
    step(&mut runner, 0, &first, &Vec::from_iter(0..9));

    let mut batch = Batch::default();
    let mut expected = Vec::new();
    for (own_page, (prompt, shared)) in (10..).zip(prompts.iter().zip(shared_pages)) {
        let pages = Vec::from_iter((0..shared as u32).chain([own_page]));
        let last = prompt.len() - 1;
        step(&mut runner, shared * PAGE_SIZE, &prompt[shared * PAGE_SIZE..last], &pages);
        batch.push_with_state(last, &prompt[last..], &pages, 1, SeqState { windows: &pages, ..SeqState::default() });
        expected.extend_from_slice(&run(device, &plan, prompt)[last * 96..]);
    }
    assert!(bits(runner.step(&batch).unwrap()) == bits(&expected));
}

#[test]
fn skipping_the_rows_that_nothing_reads_changes_no_bit() {
    let rng = &mut rng(19);
    let mut sketch = TestPlan { window: Some(WINDOW), ..TestPlan::default() };
    let x = sketch.embed(weight(rng, DType::F32, VOCABULARY, 64));
    // The first query is also a key, which the cache needs in every row. The second layer shares that cache.
    let x = sketch.attention([x, x, x], 16);
    let query = sketch.linear(x, linear_weights(rng, DType::Q8_0, 128, 64), None);
    let rope_config = rope_config(rng, 8);
    let query = sketch.add(128, |output| Op::Rope { input: query, head_size: 16, rope_config, output });
    let attention_mask = AttentionMask::Causal;
    let mixed = sketch.add(128, |output| Op::Attention {
        query,
        new_kv: None,
        cache: 0,
        scale: 0.5,
        attention_mask,
        options: AttentionOptions::default(),
        output,
    });
    let x = sketch.linear(mixed, linear_weights(rng, DType::F16, 64, 128), Some(x));
    let x = sketch.experts(rng, x, [DType::Q4_0; 2], true);
    let mut unpruned = TestPlan { plan: sketch.plan.clone(), ops: sketch.ops.clone(), ..TestPlan::default() };
    let unpruned = unpruned.end_stage(x);
    let output = sketch.plan.value(Rows::Output, 64);
    sketch.ops.push(("select", Op::SelectRows { input: x, output }));
    let pruned = sketch.end_stage(output);

    let device = &devices(3)[0];
    let prompt = tokens(rng, 300);
    let expected = run(device, &unpruned, &prompt);
    let mut runner = PlanRunner::on(device, &pruned, LIMITS).unwrap();
    for (rows, outputs) in [(0..100, 0), (100..280, 1), (280..299, 7), (299..300, 1)] {
        let mut batch = Batch::default();
        batch.push_with_state(0, &prompt[..9], &[9], 2, SeqState { windows: &[9], slot: 1, longrope: false });
        batch.push_with_state(0, &prompt[..5], &[8], 0, SeqState { windows: &[8], slot: 2, longrope: false });
        let seq_state = SeqState { windows: &[0, 1, 2, 3, 4], ..SeqState::default() };
        batch.push_with_state(rows.start, &prompt[rows.clone()], seq_state.windows, outputs, seq_state);
        let wanted = [&expected[7 * 64..9 * 64], &expected[(rows.end - outputs) * 64..rows.end * 64]].concat();
        assert!(bits(runner.step(&batch).unwrap()) == bits(&wanted), "{rows:?}");
    }
    // Each op that was pruned has its output rows gathered first, unless its inputs have no others.
    assert!(runner.profile().iter().any(|op| op.name == "select rows"));
}

#[test]
fn speculative_rows_change_the_state_only_once_they_are_kept() {
    let rng = &mut rng(16);
    let plans = [model(rng, DType::Q8_0), hybrid_model(rng)];
    let prompt = tokens(rng, 80);
    let reference = ReferenceDevice::default();
    let cpus = devices(3);
    let devices = cpus.iter().map(|device| device as &dyn Device).chain([&reference as &dyn Device]);
    for (device, plan) in devices.flat_map(|device| plans.iter().map(move |plan| (device, plan))) {
        let mut runner = PlanRunner::on(device, plan, LIMITS).unwrap();
        let mut found = Vec::new();
        let mut done = 0;
        for (committed, kept, dropped) in [(3, 0, 2), (1, 2, 0), (0, 1, 4), (20, 18, 3), (1, 0, 1), (34, 0, 0)] {
            let own = [&prompt[done..done + committed + kept], &tokens(rng, dropped)].concat();
            let mut batch = Batch::default();
            batch.push_with_state(0, &[1, 2, 3], &[9], 0, SeqState { windows: &[9], slot: 2, longrope: false });
            batch.mark_speculative(2);
            batch.push_with_state(done, &own, &[0, 1], own.len(), SeqState { windows: &[0, 1], ..SeqState::default() });
            batch.mark_speculative(kept + dropped);
            found.extend_from_slice(&runner.step(&batch).unwrap()[3 * 96..][..(committed + kept) * 96]);
            if kept > 0 {
                runner.edit(StateEdit::Accept { slot: 0, rows: kept }).unwrap();
            }
            done += committed + kept;
        }
        assert!(bits(&found) == bits(&run(device, plan, &prompt)));
    }
}

#[test]
fn streaming_changes_no_bit() {
    let rng = &mut rng(17);
    for (name, plan) in models(rng, dtypes()) {
        let prompt = tokens(rng, 290);
        let device = &devices(3)[0];
        let expected = run(device, &plan, &prompt);
        let all = device.footprint(&plan, &LIMITS).unwrap().weights;
        for (budget, device) in
            [(0, device), (all / 8, device), (all / 8, &device.past_the_cache()), (all * 3 / 4, device)]
        {
            let mut runner = PlanRunner::on(&device.keeping(budget), &plan, LIMITS).unwrap();
            // Single tokens make the expert cache evict.
            let chunks = (0..20).map(|row| row..row + 1).chain(std::iter::once(20..290));
            let found = chunks.flat_map(|rows| step(&mut runner, rows.start, &prompt[rows], &[0, 1, 2, 3, 4]));
            assert!(bits(&Vec::from_iter(found)) == bits(&expected), "{name} in {budget} bytes");
        }
    }
}

#[test]
fn stale_positions_and_copied_or_saved_pages_change_nothing() {
    let rng = &mut rng(6);
    let mut values = floats(rng, VOCABULARY * 32);
    values[..32].fill(f32::NAN);
    let mut sketch = TestPlan::default();
    let x = sketch.embed(f32_weight(&values, 32));
    let output = sketch.attention([x, x, x], 16);
    let plan = sketch.end_stage(output);
    let prompt: Vec<_> = (1..30).collect();
    for device in devices(2) {
        let mut runner = PlanRunner::on(&device, &plan, LIMITS).unwrap();
        assert!(step(&mut runner, 0, &[0; 64], &[0]).iter().all(|value| value.is_nan()));
        let mut found = step(&mut runner, 0, &prompt[..20], &[0]);
        runner.edit(StateEdit::Copy { kind: CacheKind::Pages, from: 0, to: 5 }).unwrap();
        let mut saved = Vec::new();
        let mut other = PlanRunner::on(&device, &plan, LIMITS).unwrap();
        runner.save(CacheKind::Pages, 5, &mut saved).unwrap();
        assert!(other.load(CacheKind::Pages, 3, &saved[1..]).is_err());
        other.load(CacheKind::Pages, 3, &saved).unwrap();
        found.extend(step(&mut other, 20, &prompt[20..], &[3]));
        assert_eq!(bits(&found), bits(&run(&device, &plan, &prompt)));
    }
}

#[test]
fn a_nan_input_survives_quantization() {
    let rng = &mut rng(7);
    let mut values = floats(rng, VOCABULARY * 64);
    values[37] = f32::NAN;
    let mut sketch = TestPlan::default();
    let input = sketch.embed(f32_weight(&values, 64));
    let output = sketch.linear(input, linear_weights(rng, DType::Q8_0, 8, 64), None);
    let plan = sketch.end_stage(output);
    for device in devices(1) {
        let is_nan: Vec<_> = run(&device, &plan, &[0, 1]).iter().map(|value| value.is_nan()).collect();
        assert_eq!(is_nan, [[true; 8], [false; 8]].concat());
    }
}

#[test]
fn a_plan_can_be_cut_between_devices() {
    let rng = &mut rng(8);
    let plan = model(rng, DType::Q4_0);
    let prompt = tokens(rng, 9);
    let cpu = &devices(2)[0];
    let segments = vec![
        ReferenceDevice::default().compile(&plan, 0..1, &LIMITS).unwrap(),
        cpu.compile(&plan, 1..2, &LIMITS).unwrap(),
    ];
    assert_eq!(step(&mut PlanRunner::new(segments, LIMITS), 0, &prompt, &[0]), run(cpu, &plan, &prompt));
}

#[test]
fn a_batch_past_the_limits_is_refused() {
    let mut runner = PlanRunner::on(&devices(1)[0], &model(&mut rng(9), DType::F16), LIMITS).unwrap();
    for (start, token, page) in [(0, VOCABULARY as u32, 0), (64, 0, 0), (0, 0, LIMITS.pages as u32)] {
        let mut batch = Batch::default();
        batch.push_with_state(start, &[token], &[page], 1, SeqState { windows: &[0, 1], ..SeqState::default() });
        assert!(runner.step(&batch).is_err());
    }
}
