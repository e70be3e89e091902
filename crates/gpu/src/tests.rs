//! Tests each op's shaders against the reference device. The ignored tests need an adapter, such as Mesa's lavapipe.

use std::sync::{LazyLock, atomic::Ordering};

use proptest::test_runner::TestRng;
use tokenmill_core::{
    Activation, AttentionMask, Batch, CacheKind, Conv2dShape, DType, Device, KvCacheShape, Limits, LinearWeights, Op,
    PAGE_SIZE, Plan, PlanRunner, Projection, ReferenceDevice, Rows, Runner, SeqState, StateEdit, TRANSFERS, Value,
};
use tokenmill_testing::*;

use crate::{Adapter, Capabilities, Features, GpuDevice, MOST_SHARDS, lower::lower};

static ADAPTER: LazyLock<Adapter> =
    LazyLock::new(|| Adapter::all().into_iter().next().expect("there is no GPU adapter"));

pub(crate) fn open(features: &str) -> GpuDevice {
    GpuDevice::open(&ADAPTER, features.parse().unwrap(), 2, false).unwrap()
}

/// Devices with the plain kernels, with those for 8-bit activations, and with the best ones for f16. The second is not
/// told its subgroup size, as on cards where that varies.
static DEVICES: LazyLock<[GpuDevice; 3]> = LazyLock::new(|| {
    let mut variable_subgroups = open("subgroups,dot");
    variable_subgroups.capabilities.subgroup_sizes = [4, 128];
    [open("plain"), variable_subgroups, open(&Features { dot: false, ..ADAPTER.supported() }.to_string())]
});

/// The reference device, set to quantize activations as `device` does when it has no cooperative matrices.
fn reference_for(device: &GpuDevice) -> ReferenceDevice {
    ReferenceDevice {
        round_input: device.features().dot.then_some(|_, weight, input| round_to_bytes(weight, input, false)),
    }
}

/// Compares each device with the reference. The relative tolerance `share` is widened where activations are rounded to
/// f16.
fn assert_within(share: f32, devices: &[GpuDevice], plan: &Plan, prompts: &[Vec<u32>], what: &str) {
    for device in devices {
        let mut runners =
            [device as &dyn Device, &reference_for(device)].map(|it| PlanRunner::on(it, plan, LIMITS).unwrap());
        for prompt in prompts {
            let [found, expected] =
                runners.each_mut().map(|it| step(it, 0, prompt, &[7, 2, 9, 0, 1, 3, 4, 12, 11, 5, 6]));
            let share = if device.features().f16 && prompt.len() > 8 { share.max(2e-3) } else { share };
            assert_close(share, &found, &expected, &format!("{what}, {} rows, {}", prompt.len(), device.features()));
        }
    }
}

fn prompts<const N: usize>(rng: &mut TestRng, lens: [usize; N]) -> [Vec<u32>; N] {
    lens.map(|len| tokens(rng, len))
}

fn table(sketch: &mut TestPlan, rng: &mut TestRng, width: usize) -> Value {
    sketch.embed(weight(rng, DType::F32, VOCABULARY, width))
}

fn join(sketch: &mut TestPlan, values: &[Value]) -> Value {
    let join = |left, right| {
        let width = sketch.plan.shape(left).width + sketch.plan.shape(right).width;
        sketch.add(width, |output| Op::Concat { inputs: [left, right], output })
    };
    values.iter().copied().reduce(join).unwrap()
}

fn norm(sketch: &mut TestPlan, rng: &mut TestRng, input: Value, len: usize, residual: Option<Value>) -> Value {
    let width = sketch.plan.shape(input).width;
    let scale = floats(rng, len).into();
    sketch.add(width, |output| Op::RmsNorm { input, scale, epsilon: 1e-3, residual, output })
}

fn matmul_plan(rng: &mut TestRng, dtype: DType, columns: usize) -> Plan {
    let mut sketch = TestPlan::default();
    let [input, residual] = [columns, 275].map(|width| table(&mut sketch, rng, width));
    let output = sketch.linear(input, linear_weights(rng, dtype, 275, columns), Some(residual));
    sketch.end_stage(output)
}

#[test]
fn kernels_are_named_as_people_write_them() {
    let read = |list: &str| list.parse::<Features>().map(|features| features.to_string()).ok();
    assert_eq!(
        ["Plain", "dot, F16", "matrices"].map(read),
        ["plain", "dot,f16", "subgroups,f16,matrices"].map(|it| Some(it.into()))
    );
    assert_eq!(["", "plain,dot", "cuda"].map(read), [None, None, None]);
}

#[test]
fn values_experts_and_caches_are_refused_just_past_what_can_be_bound() {
    let fits = |plan: &Plan, limits: Limits, binding_bytes: usize| {
        let capabilities = Capabilities {
            features: Features::default(),
            subgroup_sizes: [32; 2],
            matrix_side: None,
            binding_bytes,
            most_shards: MOST_SHARDS,
        };
        let lowered = lower(&capabilities, plan, 0..1, &limits);
        lowered.inspect_err(|error| assert!(error.to_string().contains("the GPU can bind"), "{error}")).is_ok()
    };
    let rng = &mut rng(16);
    let one_row = Limits { rows: 1, output_rows: 1, speculative_rows: 0, ..LIMITS };

    let mut sketch = TestPlan::default();
    let output = sketch.embed(weight(rng, DType::Q8_0, VOCABULARY, 1024));
    let plan = sketch.end_stage(output);
    let value = 4 * LIMITS.rows * 1024;
    assert!(fits(&plan, LIMITS, value) && !fits(&plan, LIMITS, value - 1));

    // An expert's gate and up share a binding.
    let mut sketch = TestPlan::default();
    let input = table(&mut sketch, rng, 256);
    let output = sketch.experts(rng, input, [DType::F32; 2], true);
    let plan = sketch.end_stage(output);
    let expert = 2 * 4 * 256 * 256;
    assert!(fits(&plan, one_row, expert) && !fits(&plan, one_row, expert - 1));

    let mut sketch = TestPlan::default();
    let x = table(&mut sketch, rng, 16);
    let output = sketch.attention([x, x, x], 16);
    let plan = sketch.end_stage(output);
    let page = 2 * 2 * PAGE_SIZE * 16;
    let holds = |pages| fits(&plan, Limits { pages, ..one_row }, 3 * page);
    assert!(holds(3 * MOST_SHARDS) && !holds(3 * MOST_SHARDS + 1));
}

#[test]
#[ignore = "needs a GPU adapter"]
fn every_type_is_read_exactly() {
    let rng = &mut rng(1);
    for &dtype in DType::ALL {
        let mut sketch = TestPlan::default();
        let table = weight(rng, dtype, VOCABULARY, 501usize.next_multiple_of(dtype.block_len()));
        let embedded = sketch.embed(table.clone());
        let found = run(&DEVICES[0], &sketch.end_stage(embedded), &Vec::from_iter(0..VOCABULARY as u32));
        assert_close(2e-7, &found, &table.to_f32(), &dtype.to_string());
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn matmuls_match_the_reference_for_every_type_and_kernel() {
    let rng = &mut rng(2);
    for &dtype in DType::ALL {
        let plan =
            matmul_plan(rng, dtype, if dtype.is_float() { 301 } else { 1120usize.next_multiple_of(dtype.block_len()) });
        // Past the decoding of a block, types differ only in being float, and in having minimums or two scales.
        if [DType::F32, DType::F16, DType::Q8_0, DType::Q4_K, DType::Q2_K].contains(&dtype) {
            assert_within(2e-5, &*DEVICES, &plan, &prompts(rng, [1, 2, 7, 9, 70]), &dtype.to_string());
        } else {
            assert_within(2e-5, &DEVICES[1..2], &plan, &prompts(rng, [1, 70]), &dtype.to_string());
        }
    }
    assert_within(
        2e-5,
        &[open("f16")],
        &matmul_plan(rng, DType::Q5_1, 64),
        &prompts(rng, [70]),
        "f16 without matrices",
    );
}

#[test]
#[ignore = "needs a GPU adapter"]
fn stacked_gated_and_sharded_matmuls_match_the_reference() {
    let rng = &mut rng(3);
    let mut sketch = TestPlan::default();
    let input = table(&mut sketch, rng, 512);
    let input = norm(&mut sketch, rng, input, 512, None);
    let projections = [(DType::Q4_0, 8200), (DType::Q4_0, 3), (DType::BF16, 5)].map(|(dtype, rows)| Projection {
        weights: LinearWeights {
            bias: (rows > 3).then(|| floats(rng, rows).into()),
            ..linear_weights(rng, dtype, rows, 512)
        },
        residual: None,
        output: sketch.plan.value(Rows::All, rows),
    });
    let mut outputs = Vec::from(projections.each_ref().map(|it| it.output));
    sketch.ops.push(("op", Op::Linear { input, projections: projections.into() }));
    for (activation, dtype) in [(Activation::Silu, DType::Q4_K), (Activation::GeluTanh, DType::F16)] {
        let gate = linear_weights(rng, dtype, 71, 512);
        let up = linear_weights(rng, DType::Q4_K, 71, 512);
        outputs.push(sketch.add(71, |output| Op::GatedLinear { input, gate, up, activation, output }));
    }
    let output = join(&mut sketch, &outputs);
    let plan = sketch.end_stage(output);
    let limits = Limits { rows: 12, output_rows: 12, ..LIMITS };
    let mut sharded = DEVICES[2].clone();
    sharded.capabilities.binding_bytes = 1_300_000;
    for (device, len) in [(&DEVICES[0], 1), (&DEVICES[1], 3), (&DEVICES[1], 12), (&sharded, 1), (&sharded, 12)] {
        let prompt = tokens(rng, len);
        let found = step(&mut PlanRunner::on(device, &plan, limits).unwrap(), 0, &prompt, &[0]);
        assert_close(
            2e-3,
            &found,
            &run(&reference_for(device), &plan, &prompt),
            &format!("{len} rows, {}", device.features()),
        );
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn huge_inputs_do_not_overflow_and_a_nan_is_not_lost() {
    let rng = &mut rng(4);
    let mut values: Vec<_> = floats(rng, VOCABULARY * 64).iter().map(|x| 1e7 * x).collect();
    values[37] = f32::NAN;
    let mut sketch = TestPlan::default();
    let input = sketch.embed(f32_weight(&values, 64));
    let output = sketch.linear(input, linear_weights(rng, DType::Q8_0, 8, 64), None);
    let plan = sketch.end_stage(output);
    assert_within(2e-5, &*DEVICES, &plan, &[Vec::from_iter(1..20)], "huge inputs");
    for (device, len) in DEVICES.iter().flat_map(|device| [(device, 2), (device, 20)]) {
        let found = run(device, &plan, &Vec::from_iter(0..len));
        assert!(found.iter().enumerate().all(|(index, value)| value.is_nan() == (index < 8)), "{}", device.features());
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn the_ops_on_single_rows_match_the_reference() {
    let rng = &mut rng(5);
    let mut sketch = TestPlan::default();
    let x = table(&mut sketch, rng, 1200);
    let heads = norm(&mut sketch, rng, x, 6, Some(x));
    let rotated =
        sketch.add(1200, |output| Op::Rope { input: heads, head_size: 24, rope_config: rope_config(rng, 5), output });
    let table = floats(rng, LIMITS.context * 1200).into();
    let input = sketch.add(1200, |output| Op::AddPositions { input: rotated, table, output });
    // A large scale reaches both flat ends of the activations.
    let scale = floats(rng, 1200).iter().map(|x| 9.0 * x).collect();
    let shift = floats(rng, 1200).into();
    let wide = sketch.add(1200, |output| Op::LayerNorm { input, scale, shift, epsilon: 1e-3, output });
    let mut outputs = vec![rotated, sketch.add(1200, |output| Op::Gelu { input: wide, output })];
    let all = sketch.add(1200, |output| Op::Scale { input: wide, factor: 3.0, output });
    for (gate_width, activation) in [(77, Activation::Sigmoid), (77, Activation::GeluTanh), (1, Activation::Silu)] {
        let [input, gate] = [(3, 77), (99, gate_width)]
            .map(|(start, len)| sketch.add(len, |output| Op::SelectColumns { input: all, start, output }));
        let input = sketch.add(77, |output| Op::Gate { input, gate, activation, output });
        outputs.push(sketch.add(77, |output| Op::SoftCap { input, cap: 9.0, output }));
    }
    let output = join(&mut sketch, &outputs);
    assert_within(3e-5, &DEVICES[..2], &sketch.end_stage(output), &prompts(rng, [130]), "rows");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn input_embeds_im2col_and_cross_attention_match_the_reference() {
    let rng = &mut rng(6);
    let limits = Limits { input_embed_rows: 150, input_embed_width: 30, context: 100, ..LIMITS };
    let mut sketch = TestPlan::default();
    let x = table(&mut sketch, rng, 30);
    let input_embeds = sketch.add(30, |output| Op::InputEmbeds { output });
    let conv_shape = Conv2dShape { size: [5, 3], channels: 2, kernel: [3, 2], stride: [2, 1], padding: [1, 1] };
    let input = sketch.add(12 * 12, |output| Op::Im2Col { input: input_embeds, conv_shape, output });
    let map = linear_weights(rng, DType::F32, 7, 12);
    let convolved = sketch.add(12 * 7, |output| Op::Linear {
        input,
        projections: vec![Projection { weights: map, residual: None, output }],
    });
    let audio = sketch.plan.value(Rows::InputEmbeds, 30);
    sketch.ops.push(("op", Op::InputEmbeds { output: audio }));
    sketch.plan.caches.push(KvCacheShape { encoder_rows: Some(150), ..KvCacheShape::new(2, 15) });
    let cross_attended = sketch.add(30, |output| Op::Attention {
        query: x,
        stored: Some([audio; 2]),
        cache: 0,
        scale: 3.0,
        attention_mask: AttentionMask::Bidirectional,
        output,
    });
    let input = join(&mut sketch, &[x, convolved, cross_attended]);
    let output = sketch.plan.value(Rows::Output, 144);
    sketch.ops.push(("op", Op::SelectRows { input, output }));
    let plan = sketch.end_stage(output);
    let prompt = tokens(rng, 20);
    let rows = floats(rng, 150 * 30);
    let [found, expected] = [&DEVICES[1] as &dyn Device, &ReferenceDevice::default()].map(|device| {
        let mut runner = PlanRunner::on(device, &plan, limits).unwrap();
        let mut batch = Batch::default();
        let seq_state = SeqState { windows: &[0], slot: 2, longrope: false };
        batch.push_with_state(0, &prompt, &[0], 17, seq_state);
        batch.add_input_embeds(&rows, 30, Some(9));
        let first = runner.step(&batch).unwrap().to_vec();
        batch.clear();
        batch.push_with_state(20, &[5], &[0], 1, seq_state);
        [&first, runner.step(&batch).unwrap()].concat()
    });
    assert_close(1e-3, &found, &expected, "audio");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn experts_match_the_reference() {
    let rng = &mut rng(7);
    let mut sharded = DEVICES[2].clone();
    sharded.capabilities.binding_bytes = 700_000;
    for (device, dtype, width) in
        [(&DEVICES[0], DType::F16, 40), (&DEVICES[1], DType::Q4_0, 64), (&sharded, DType::F32, 128)]
    {
        let mut sketch = TestPlan::default();
        let input = table(&mut sketch, rng, width);
        let output =
            sketch.experts(rng, input, [dtype, if width == 128 { DType::Q8_0 } else { DType::F32 }], width == 64);
        let plan = sketch.end_stage(output);
        let limits = Limits { rows: 280, ..LIMITS };
        let mut runner = PlanRunner::on(device, &plan, limits).unwrap();
        // With one token throughout, an expert gets more rows than a tile takes.
        for prompt in [vec![3; 280], tokens(rng, 1), tokens(rng, 5), tokens(rng, 45)] {
            let found = step(&mut runner, 0, &prompt, &[0, 1, 2, 3, 4]);
            let what = format!("{} rows of {dtype}", prompt.len());
            assert_close(
                if device.features().f16 { 2e-3 } else { 2e-5 },
                &found,
                &run(&reference_for(device), &plan, &prompt),
                &what,
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn recurrent_ops_match_the_reference() {
    let rng = &mut rng(8);
    for (key_size, value_size) in [(35, 7), (32, 72)] {
        let mut sketch = TestPlan::default();
        let input = table(&mut sketch, rng, 4 * value_size);
        let value = sketch.add(4 * value_size, |output| Op::TokenShift { input, output });
        let output = sketch.delta_net(rng, value, key_size);
        assert_within(5e-5, &DEVICES[..1], &sketch.end_stage(output), &prompts(rng, [100, 3]), "delta rule");
    }
}

/// Runs a prompt in chunks whose sizes reach each attention kernel. Another sequence shares the batch of the third
/// chunk.
fn in_chunks(device: &dyn Device, plan: &Plan, prompt: &[u32]) -> Vec<f32> {
    let limits = Limits { speculative_rows: 0, ..LIMITS };
    let mut runner = PlanRunner::on(device, plan, limits).unwrap();
    let mut results = Vec::new();
    let mut done = 0;
    let pages = [7, 45, 9, 0, 21, 3, 4, 12, 11, 5, 6];
    for len in [prompt.len() - 140, 130, 6, 3, 1] {
        let mut batch = Batch::default();
        if len == 6 {
            batch.push_with_state(0, &[1, 2, 3, 4], &[30], 0, SeqState { windows: &[30], slot: 1, longrope: true });
        }
        batch.push_with_state(
            done,
            &prompt[done..done + len],
            &pages,
            len,
            SeqState { windows: &pages, ..SeqState::default() },
        );
        let all = runner.step(&batch).unwrap();
        results.extend(&all[all.len() - all.len() / batch.tokens().len() * len..]);
        done += len;
    }
    results
}

#[test]
#[ignore = "needs a GPU adapter"]
fn attention_matches_the_reference_in_every_shape() {
    let rng = &mut rng(9);
    let mut sharded = DEVICES[0].clone();
    sharded.capabilities.binding_bytes = 1_400_000;
    let shapes = [
        (1, 1, 6, None, false),
        (2, 3, 16, Some(70), false),
        (1, 7, 80, Some(5), true),
        (2, 2, 64, None, false),
        (1, 2, 1040, None, false),
    ];
    for (heads, group, size, window, is_q8) in shapes {
        let mut sketch = TestPlan { window, is_q8, ..TestPlan::default() };
        let [query, key, value] = [group, 1, 1].map(|n| table(&mut sketch, rng, heads * n * size));
        let [query, key] = [query, key].map(|input| {
            let width = sketch.plan.shape(input).width;
            let rope_config = rope_config(rng, size / 3);
            let input =
                sketch.add(width, |output| Op::Scale { input, factor: 15.0 / (size as f32).sqrt().sqrt(), output });
            sketch.add(width, |output| Op::Rope { input, head_size: size, rope_config, output })
        });
        let output = sketch.attention([query, key, value], size);
        let plan = sketch.end_stage(output);
        let prompt = tokens(rng, if size > 100 { 150 } else { 600 });
        let [found, expected] =
            [if size == 64 { &sharded } else { &DEVICES[0] } as &dyn Device, &ReferenceDevice::default()]
                .map(|device| in_chunks(device, &plan, &prompt));
        assert_close(if is_q8 { 0.03 } else { 2e-3 }, &found, &expected, &format!("heads of {size}"));
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn attention_follows_each_mask() {
    let rng = &mut rng(10);
    for (attention_mask, window) in
        [(AttentionMask::Bidirectional, None), (AttentionMask::SkipsFirst, None), (AttentionMask::Earlier, Some(60))]
    {
        let mut sketch = TestPlan::default();
        let [query, key, value] =
            [32, 16, 16].map(|width| sketch.embed(f32_weight(&floats(rng, VOCABULARY * width), width)));
        sketch.plan.caches.push(KvCacheShape { window, ..KvCacheShape::new(1, 16) });
        sketch.ops.push(("op", Op::KvWrite { stored: [key, value], cache: 0 }));
        let output = sketch.add(32, |output| Op::Attention {
            query,
            stored: None,
            cache: 0,
            scale: 0.7,
            attention_mask,
            output,
        });
        let plan = sketch.end_stage(output);
        let prompt = tokens(rng, 201);
        let [found, expected] = [&DEVICES[0] as &dyn Device, &ReferenceDevice::default()].map(|device| {
            let mut runner = PlanRunner::on(device, &plan, LIMITS).unwrap();
            [step(&mut runner, 0, &prompt[..200], &[3, 2, 1, 0]), step(&mut runner, 200, &prompt[200..], &[3, 2, 1, 0])]
                .concat()
        });
        // Position 0 may see nothing.
        assert_close(1e-3, &found[32..], &expected[32..], &format!("{attention_mask:?}"));
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn stale_cells_and_copied_or_saved_pages_change_nothing() {
    let rng = &mut rng(11);
    let mut values = floats(rng, VOCABULARY * 32);
    values[..32].fill(f32::NAN);
    let mut sketch = TestPlan::default();
    let x = sketch.embed(f32_weight(&values, 32));
    let output = sketch.attention([x, x, x], 16);
    let plan = sketch.end_stage(output);
    let prompt = Vec::from_iter(1..30);
    let device = &DEVICES[0];
    let mut runner = PlanRunner::on(device, &plan, LIMITS).unwrap();
    assert!(step(&mut runner, 0, &[0; 64], &[0]).iter().all(|value| value.is_nan()));
    let mut found = step(&mut runner, 0, &prompt[..20], &[0]);
    runner.edit(StateEdit::Copy { kind: CacheKind::Pages, from: 0, to: 45 }).unwrap();
    let mut saved = Vec::new();
    let mut other = PlanRunner::on(device, &plan, LIMITS).unwrap();
    runner.save(CacheKind::Pages, 45, &mut saved).unwrap();
    assert!(other.load(CacheKind::Pages, 3, &saved[1..]).is_err());
    other.load(CacheKind::Pages, 3, &saved).unwrap();
    found.extend(step(&mut other, 20, &prompt[20..], &[3]));
    assert_eq!(bits(&found), bits(&run(device, &plan, &prompt)));
}

#[test]
#[ignore = "needs a GPU adapter"]
fn speculative_rows_change_no_bit_and_count_only_once_accepted() {
    let rng = &mut rng(12);
    let plan = model(rng, DType::Q8_0);
    let prompt = tokens(rng, 2 * PAGE_SIZE + 20);
    let pages = [0, 1, 2];
    let start = 2 * PAGE_SIZE - 10;
    let [mut plain, mut drafted] = [(); 2].map(|()| PlanRunner::on(&DEVICES[1], &plan, LIMITS).unwrap());
    for runner in [&mut plain, &mut drafted] {
        step(runner, 0, &prompt[..start], &pages);
    }
    let expected: Vec<_> =
        (start..prompt.len()).flat_map(|at| step(&mut plain, at, &prompt[at..=at], &pages)).collect();
    let mut found = Vec::new();
    let mut done = start;
    for (kept, dropped) in [(0, 2), (2, 0), (1, 4), (18, 3), (0, 1), (3, 0)] {
        let mut batch = Batch::default();
        let own = [&prompt[done..=done + kept], &tokens(rng, dropped)].concat();
        batch.push_with_state(0, &[1, 2, 3], &[9], 0, SeqState { windows: &[9], slot: 2, longrope: false });
        batch.mark_speculative(2);
        batch.push_with_state(done, &own, &pages, own.len(), SeqState { windows: &pages, ..SeqState::default() });
        batch.mark_speculative(kept + dropped);
        found.extend_from_slice(&drafted.step(&batch).unwrap()[3 * 96..][..(1 + kept) * 96]);
        if kept > 0 {
            drafted.edit(StateEdit::Accept { slot: 0, rows: kept }).unwrap();
        }
        done += 1 + kept;
    }
    assert!(bits(&found) == bits(&expected));
    assert_close(0.03, &found, &run(&ReferenceDevice::default(), &plan, &prompt)[start * 96..], "the whole model");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_warm_step_creates_nothing_submits_once_and_reads_back_only_output_rows() {
    let rng = &mut rng(13);
    let device = open("plain");
    let mut sketch = TestPlan::default();
    let x = table(&mut sketch, rng, 32);
    let input = sketch.attention([x, x, x], 16);
    let outputs = sketch.plan.value(Rows::Output, 32);
    let output = sketch.plan.value(Rows::Output, 50_000);
    let projections =
        vec![Projection { weights: linear_weights(rng, DType::Q8_0, 50_000, 32), residual: None, output }];
    sketch.ops.extend([
        ("op", Op::SelectRows { input, output: outputs }),
        ("op", Op::Linear { input: outputs, projections }),
    ]);
    let mut runner = PlanRunner::on(&device, &sketch.end_stage(output), Limits { output_rows: 8, ..LIMITS }).unwrap();
    let mut step = |start: usize, len: usize, outputs: usize| {
        let mut batch = Batch::default();
        batch.push_with_state(
            start,
            &vec![1; len],
            &[0, 1, 2],
            outputs,
            SeqState { windows: &[0, 1, 2], ..SeqState::default() },
        );
        assert_eq!(runner.step(&batch).unwrap().len(), 50_000 * outputs);
        let moved = runner.profile().into_iter().find(|entry| entry.name == TRANSFERS).unwrap().bytes as usize;
        [
            device.context.objects_created.load(Ordering::Relaxed),
            device.context.submissions.load(Ordering::Relaxed),
            moved,
        ]
    };
    let mut before = step(0, 1, 1);
    for (start, len, outputs) in [(1, 1, 1), (2, 1, 1), (3, 100, 0), (103, 40, 2), (143, 5, 5)] {
        let after = step(start, len, outputs);
        // A row of logits is 200,000 bytes, and all that is sent is less.
        assert_eq!([after[0] - before[0], after[1] - before[1], (after[2] - before[2]) / 200_000], [0, 1, outputs]);
        before = after;
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_lost_device_and_buffers_past_the_limit_give_errors() {
    let plan = matmul_plan(&mut rng(14), DType::Q8_0, 64);
    let mut device = open("plain");
    let mut runner = PlanRunner::on(&device, &plan, LIMITS).unwrap();
    let mut batch = Batch::default();
    batch.push_with_state(0, &[1], &[0], 1, SeqState { windows: &[0], ..SeqState::default() });
    runner.step(&batch).unwrap();
    device.context.device.destroy();
    let compiled = PlanRunner::on(&device, &plan, LIMITS).map(drop);
    for result in [runner.step(&batch).map(drop), runner.step(&batch).map(drop), compiled] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains("was lost") && message.contains("load the model again"), "{message}");
    }
    assert!(device.self_test().is_err());
    device.capabilities.binding_bytes = 1000;
    assert!(PlanRunner::on(&device, &plan, LIMITS).is_err_and(|error| error.to_string().contains("lower `context`")));
}

#[test]
#[ignore = "needs a GPU adapter"]
fn work_that_is_discarded_with_no_error_fails_and_loses_the_device() {
    let mut sketch = TestPlan::default();
    let x = table(&mut sketch, &mut rng(17), 32);
    let output = sketch.attention([x, x, x], 16);
    let plan = sketch.end_stage(output);
    let mut batch = Batch::default();
    batch.push_with_state(0, &[1], &[0], 1, SeqState { windows: &[0], ..SeqState::default() });

    for work in ["step", "copy", "grow", "save", "load", "upload"] {
        let device = open("plain");
        let mut runner = PlanRunner::on(&device, &plan, LIMITS).unwrap();
        let mut page = Vec::new();
        runner.step(&batch).unwrap();
        runner.save(CacheKind::Pages, 0, &mut page).unwrap();

        device.context.discards_commands.store(true, Ordering::Relaxed);
        let result = match work {
            "step" => runner.step(&batch).map(drop),
            "copy" => runner.edit(StateEdit::Copy { kind: CacheKind::Pages, from: 0, to: 1 }),
            "grow" => runner.edit(StateEdit::Copy { kind: CacheKind::Pages, from: 0, to: 45 }),
            "save" => runner.save(CacheKind::Pages, 0, &mut page),
            "load" => runner.load(CacheKind::Pages, 1, &page).map(drop),
            _ => PlanRunner::on(&device, &plan, LIMITS).map(drop),
        };
        device.context.discards_commands.store(false, Ordering::Relaxed);
        for result in [result, runner.step(&batch).map(drop)] {
            let message = result.unwrap_err().to_string();
            assert!(message.contains("did not run") && message.contains("load the model again"), "{work}: {message}");
        }
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn the_fastest_kernels_pass_the_self_test_and_can_be_timed() {
    let device = GpuDevice::open(&ADAPTER, ADAPTER.supported(), 1, true).unwrap();
    device.self_test().unwrap();
    let mut runner = PlanRunner::on(&device, &matmul_plan(&mut rng(15), DType::Q8_0, 64), LIMITS).unwrap();
    step(&mut runner, 0, &[1], &[0]);
    let op = runner.profile().into_iter().find(|entry| entry.name == "op").unwrap();
    // Two embeddings and the matmul, whose rows are each two planes of codes and one of scales.
    assert_eq!((op.calls, op.bytes, op.time.is_zero()), (3, 275 * (32 + 32 + 16), false));
}
