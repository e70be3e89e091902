//! Tests each op's shaders against the reference device. The ignored tests need an adapter, such as Mesa's lavapipe.

use std::sync::{LazyLock, atomic::Ordering};

use proptest::test_runner::TestRng;
use tokenmill_core::{
    Activation, AttentionMask, AttentionOptions, Batch, CacheKind, Conv2dShape, DType, Device, KvCacheShape, Limits,
    LinearWeights, Op, PAGE_SIZE, Plan, PlanRunner, Projection, ReferenceDevice, Rows, Runner, SeqState, StateEdit,
    TRANSFERS, Value, Weight,
};
use tokenmill_testing::*;

use crate::{
    Adapter, Capabilities, FAST_SUBMISSION_FLOPS, Features, GpuDevice, MAX_SHARDS, lower::lower, pack::decodes,
    step_inputs::StepShape, submissions::submissions,
};

static ADAPTER: LazyLock<Adapter> =
    LazyLock::new(|| Adapter::all().into_iter().next().expect("there is no GPU adapter"));

pub(crate) fn open(features: &str) -> GpuDevice {
    GpuDevice::open(&ADAPTER, features.parse().unwrap(), 2, false).unwrap()
}

/// A device for each family of kernels.
struct Devices {
    /// Uses no optional feature.
    plain: GpuDevice,
    /// Uses 8-bit activations. Its GEMV has as many lanes as on a real card.
    int8: GpuDevice,
    /// Uses the best f16 kernels that the adapter supports.
    f16: GpuDevice,
}

impl Devices {
    fn all(&self) -> [&GpuDevice; 3] {
        [&self.plain, &self.int8, &self.f16]
    }
}

static DEVICES: LazyLock<Devices> = LazyLock::new(|| {
    let mut int8 = open("subgroups,dot");
    int8.capabilities.max_subgroup_size = 128;
    let f16_features = Features { dot: false, ..ADAPTER.supported() };
    Devices { plain: open("plain"), int8, f16: open(&f16_features.to_string()) }
});

/// A graphics card, for the tests that only lower a plan.
const CARD: Capabilities = Capabilities {
    features: Features { subgroups: true, dot: false, f16: false, matrices: false },
    max_subgroup_size: 32,
    matrix_side: None,
    binding_bytes: 1 << 30,
    max_shards: MAX_SHARDS,
    max_submission_flops: FAST_SUBMISSION_FLOPS,
};

/// A copy of a device that can bind only this many bytes, so that it has to shard its weights and caches.
fn with_binding_limit(device: &GpuDevice, bytes: usize) -> GpuDevice {
    let mut device = device.clone();
    device.capabilities.binding_bytes = bytes;
    device
}

/// A batch of one sequence, whose last `output_rows` rows have outputs.
fn batch_of(start: usize, tokens: &[u32], block_table: &[u32], output_rows: usize) -> Batch {
    let mut batch = Batch::default();
    let seq_state = SeqState { windows: block_table, ..SeqState::default() };
    batch.push_with_state(start, tokens, block_table, output_rows, seq_state);
    batch
}

/// The reference device, set to quantize activations as `device` does when it has no cooperative matrices.
fn reference_for(device: &GpuDevice) -> ReferenceDevice {
    ReferenceDevice {
        round_input: device.features().dot.then_some(|_, weight, input| round_to_bytes(weight, input, 0)),
    }
}

/// Compares each device with the reference. The relative tolerance is widened where activations are rounded to f16.
fn assert_within(tolerance: f32, devices: &[&GpuDevice], plan: &Plan, prompts: &[Vec<u32>], what: &str) {
    let block_table = [7, 2, 9, 0, 1, 3, 4, 12, 11, 5, 6];
    for &device in devices {
        let mut runner = PlanRunner::on(device, plan, LIMITS).unwrap();
        let mut reference = PlanRunner::on(&reference_for(device), plan, LIMITS).unwrap();
        for prompt in prompts {
            let found = step(&mut runner, 0, prompt, &block_table);
            let expected = step(&mut reference, 0, prompt, &block_table);
            let uses_f16_gemm = device.features().f16 && prompt.len() > 8;
            let tolerance = if uses_f16_gemm { tolerance.max(2e-3) } else { tolerance };
            assert_close(
                tolerance,
                &found,
                &expected,
                &format!("{what}, {} rows, {}", prompt.len(), device.features()),
            );
        }
    }
}

fn prompts<const N: usize>(rng: &mut TestRng, lens: [usize; N]) -> [Vec<u32>; N] {
    lens.map(|len| tokens(rng, len))
}

/// Adds an embedding with a random table.
fn random_input(builder: &mut TestPlan, rng: &mut TestRng, width: usize) -> Value {
    builder.embed(weight(rng, DType::F32, VOCABULARY, width))
}

fn concat(builder: &mut TestPlan, values: &[Value]) -> Value {
    let concat = |left, right| {
        let width = builder.plan.shape(left).width + builder.plan.shape(right).width;
        builder.add(width, |output| Op::Concat { inputs: [left, right], output })
    };
    values.iter().copied().reduce(concat).unwrap()
}

fn norm(builder: &mut TestPlan, rng: &mut TestRng, input: Value, len: usize, residual: Option<Value>) -> Value {
    let width = builder.plan.shape(input).width;
    let scale = floats(rng, len).into();
    builder.add(width, |output| Op::RmsNorm { input, scale, epsilon: 1e-3, residual, output })
}

fn matmul_plan(rng: &mut TestRng, dtype: DType, columns: usize) -> Plan {
    let mut builder = TestPlan::default();
    let input = random_input(&mut builder, rng, columns);
    let residual = random_input(&mut builder, rng, 275);
    let output = builder.linear(input, linear_weights(rng, dtype, 275, columns), Some(residual));
    builder.end_stage(output)
}

#[test]
fn feature_lists_are_parsed_and_normalized() {
    let normalized = |list: &str| list.parse::<Features>().map(|features| features.to_string()).ok();
    assert_eq!(normalized("Plain").as_deref(), Some("plain"));
    assert_eq!(normalized("dot, F16").as_deref(), Some("dot,f16"));
    assert_eq!(normalized("matrices").as_deref(), Some("subgroups,f16,matrices"));
    for invalid in ["", "plain,dot", "cuda"] {
        assert_eq!(normalized(invalid), None, "{invalid}");
    }
}

#[test]
fn values_experts_and_caches_are_refused_just_past_what_can_be_bound() {
    let fits = |plan: &Plan, limits: Limits, binding_bytes: usize| {
        let capabilities = Capabilities { binding_bytes, ..CARD };
        let lowered = lower(&capabilities, plan, 0..1, &limits);
        lowered.inspect_err(|error| assert!(error.to_string().contains("the GPU can bind"), "{error}")).is_ok()
    };
    let rng = &mut rng(16);
    let one_row = Limits { rows: 1, output_rows: 1, speculative_rows: 0, ..LIMITS };

    let mut builder = TestPlan::default();
    let output = builder.embed(weight(rng, DType::Q8_0, VOCABULARY, 1024));
    let plan = builder.end_stage(output);
    let value_bytes = 4 * LIMITS.rows * 1024;
    assert!(fits(&plan, LIMITS, value_bytes));
    assert!(!fits(&plan, LIMITS, value_bytes - 1));

    // An expert's gate and up share a binding.
    let mut builder = TestPlan::default();
    let input = random_input(&mut builder, rng, 256);
    let output = builder.experts(rng, input, [DType::F32; 2], true);
    let plan = builder.end_stage(output);
    let expert_bytes = 2 * 4 * 256 * 256;
    assert!(fits(&plan, one_row, expert_bytes));
    assert!(!fits(&plan, one_row, expert_bytes - 1));

    let mut builder = TestPlan::default();
    let x = random_input(&mut builder, rng, 16);
    let output = builder.attention([x, x, x], 16);
    let plan = builder.end_stage(output);
    let page_bytes = 2 * 2 * PAGE_SIZE * 16;
    let holds = |pages| fits(&plan, Limits { pages, ..one_row }, 3 * page_bytes);
    assert!(holds(3 * MAX_SHARDS));
    assert!(!holds(3 * MAX_SHARDS + 1));
}

#[test]
#[ignore = "needs a GPU adapter"]
fn every_type_is_read_exactly() {
    let rng = &mut rng(1);
    for dtype in dtypes().into_iter().filter(|&dtype| decodes(dtype)) {
        let mut builder = TestPlan::default();
        let table = weight(rng, dtype, VOCABULARY, 501usize.next_multiple_of(dtype.block_len()));
        let embedded = builder.embed(table.clone());
        let found = run(&DEVICES.plain, &builder.end_stage(embedded), &Vec::from_iter(0..VOCABULARY as u32));
        assert_close(2e-7, &found, &table.to_f32(), &dtype.to_string());
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn matmuls_match_the_reference_for_every_type_and_kernel() {
    let rng = &mut rng(2);
    for dtype in dtypes().into_iter().filter(|&dtype| decodes(dtype)) {
        let columns = if dtype.is_float() { 301 } else { 1120usize.next_multiple_of(dtype.block_len()) };
        let plan = matmul_plan(rng, dtype, columns);
        // Once a block is decoded, types differ only in whether they are floats, have minimums, or have two scales. So
        // the first five cover every path of every kernel. The last has the largest codebook in workgroup memory.
        if [DType::F32, DType::F16, DType::Q8_0, DType::Q4_K, DType::Q2_K, DType::IQ1_M].contains(&dtype) {
            assert_within(2e-5, &DEVICES.all(), &plan, &prompts(rng, [1, 2, 7, 9, 70]), &dtype.to_string());
        } else {
            assert_within(2e-5, &[&DEVICES.int8], &plan, &prompts(rng, [1, 70]), &dtype.to_string());
        }
    }
    let device = open("f16");
    let plan = matmul_plan(rng, DType::Q5_1, 64);
    assert_within(2e-5, &[&device], &plan, &prompts(rng, [70]), "f16 without matrices");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn stacked_gated_and_sharded_matmuls_match_the_reference() {
    let rng = &mut rng(3);
    let mut builder = TestPlan::default();
    let input = random_input(&mut builder, rng, 512);
    let input = norm(&mut builder, rng, input, 512, None);
    let projections = [(DType::Q4_0, 8200), (DType::Q4_0, 3), (DType::BF16, 5)].map(|(dtype, rows)| Projection {
        weights: LinearWeights {
            bias: (rows > 3).then(|| floats(rng, rows).into()),
            ..linear_weights(rng, dtype, rows, 512)
        },
        residual: None,
        output: builder.plan.value(Rows::All, rows),
    });
    let mut outputs = Vec::from(projections.each_ref().map(|projection| projection.output));
    builder.ops.push(("op", Op::Linear { input, projections: projections.into() }));
    for (activation, dtype) in [(Activation::Silu, DType::Q4_K), (Activation::GeluTanh, DType::F16)] {
        let gate = linear_weights(rng, dtype, 71, 512);
        let up = linear_weights(rng, DType::Q4_K, 71, 512);
        outputs.push(builder.add(71, |output| Op::GatedLinear { input, gate, up, activation, output }));
    }
    let output = concat(&mut builder, &outputs);
    let plan = builder.end_stage(output);
    let limits = Limits { rows: 12, output_rows: 12, ..LIMITS };
    let sharded = with_binding_limit(&DEVICES.f16, 1_300_000);
    for (device, len) in [(&DEVICES.plain, 1), (&DEVICES.int8, 3), (&DEVICES.int8, 12), (&sharded, 1), (&sharded, 12)] {
        let prompt = tokens(rng, len);
        let found = step(&mut PlanRunner::on(device, &plan, limits).unwrap(), 0, &prompt, &[0]);
        let expected = run(&reference_for(device), &plan, &prompt);
        assert_close(2e-3, &found, &expected, &format!("{len} rows, {}", device.features()));
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn huge_inputs_do_not_overflow_and_a_nan_is_not_lost() {
    let rng = &mut rng(4);
    let mut values: Vec<_> = floats(rng, VOCABULARY * 64).iter().map(|x| 1e7 * x).collect();
    values[37] = f32::NAN;
    let mut builder = TestPlan::default();
    let input = builder.embed(f32_weight(&values, 64));
    let output = builder.linear(input, linear_weights(rng, DType::Q8_0, 8, 64), None);
    let plan = builder.end_stage(output);
    assert_within(2e-5, &DEVICES.all(), &plan, &[Vec::from_iter(1..20)], "huge inputs");
    // Only token 0 has the NaN, so only the first row's 8 outputs may.
    for device in DEVICES.all() {
        for len in [2, 20] {
            let found = run(device, &plan, &Vec::from_iter(0..len));
            for (index, value) in found.iter().enumerate() {
                assert_eq!(value.is_nan(), index < 8, "{}", device.features());
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn rowwise_ops_match_the_reference() {
    let rng = &mut rng(5);
    let mut builder = TestPlan::default();
    let x = random_input(&mut builder, rng, 1200);
    let heads = norm(&mut builder, rng, x, 6, Some(x));
    let rotated =
        builder.add(1200, |output| Op::Rope { input: heads, head_size: 24, rope_config: rope_config(rng, 5), output });
    let table = floats(rng, LIMITS.context * 1200).into();
    let input = builder.add(1200, |output| Op::AddPositions { input: rotated, table, output });
    // A large scale reaches both flat ends of the activations.
    let scale = floats(rng, 1200).iter().map(|x| 9.0 * x).collect();
    let shift = floats(rng, 1200).into();
    let wide = builder.add(1200, |output| Op::LayerNorm { input, scale, shift, epsilon: 1e-3, output });
    let mut outputs = vec![rotated, builder.add(1200, |output| Op::Gelu { input: wide, output })];
    let all = builder.add(1200, |output| Op::Scale { input: wide, factor: 3.0, output });
    let activations = [Activation::Sigmoid, Activation::GeluTanh, Activation::Identity, Activation::Relu];
    for (gate_width, activation) in
        activations.map(|activation| (77, activation)).into_iter().chain([(1, Activation::Silu)])
    {
        let input = builder.add(77, |output| Op::SelectColumns { input: all, start: 3, output });
        let gate = builder.add(gate_width, |output| Op::SelectColumns { input: all, start: 99, output });
        let input = builder.add(77, |output| Op::Gate { input, gate, activation, output });
        outputs.push(builder.add(77, |output| Op::SoftCap { input, cap: 9.0, output }));
    }
    let output = concat(&mut builder, &outputs);
    assert_within(3e-5, &[&DEVICES.plain, &DEVICES.int8], &builder.end_stage(output), &prompts(rng, [130]), "rows");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn input_embeds_im2col_and_cross_attention_match_the_reference() {
    let rng = &mut rng(6);
    let limits = Limits { input_embed_rows: 150, input_embed_width: 30, context: 100, ..LIMITS };
    let mut builder = TestPlan::default();
    let input = random_input(&mut builder, rng, 30);
    let x = builder.add(30, |output| Op::MergeEmbeds { input, start: 0, adds: false, output });
    let input_embeds = builder.add(30, |output| Op::InputEmbeds { output });
    let conv_shape = Conv2dShape { size: [5, 3], channels: 2, kernel: [3, 2], stride: [2, 1], padding: [1, 1] };
    let input = builder.add(12 * 12, |output| Op::Im2Col { input: input_embeds, conv_shape, output });
    let weights = linear_weights(rng, DType::F32, 7, 12);
    let convolved = builder
        .add(12 * 7, |output| Op::Linear { input, projections: vec![Projection { weights, residual: None, output }] });
    let audio = builder.plan.value(Rows::InputEmbeds, 30);
    builder.ops.push(("op", Op::InputEmbeds { output: audio }));
    builder.plan.caches.push(KvCacheShape { encoder_rows: Some(150), ..KvCacheShape::new(2, 15) });
    let cross_attended = builder.add(30, |output| Op::Attention {
        query: x,
        new_kv: Some([audio; 2]),
        cache: 0,
        scale: 3.0,
        attention_mask: AttentionMask::Bidirectional,
        options: AttentionOptions::default(),
        output,
    });
    let input = concat(&mut builder, &[x, convolved, cross_attended]);
    let output = builder.plan.value(Rows::Output, 144);
    builder.ops.push(("op", Op::SelectRows { input, output }));
    let plan = builder.end_stage(output);
    let prompt = tokens(rng, 20);
    let rows = floats(rng, 150 * 30);
    let prefill_and_decode = |device: &dyn Device| {
        let mut runner = PlanRunner::on(device, &plan, limits).unwrap();
        let mut batch = Batch::default();
        let seq_state = SeqState { windows: &[0], slot: 2, longrope: false };
        batch.push_with_state(0, &prompt, &[0], 17, seq_state);
        batch.add_input_embeds(&rows, 30, Some(9));
        let prefill = runner.step(&batch).unwrap().to_vec();
        batch.clear();
        batch.push_with_state(20, &[5], &[0], 1, seq_state);
        [&prefill, runner.step(&batch).unwrap()].concat()
    };
    let found = prefill_and_decode(&DEVICES.int8);
    let expected = prefill_and_decode(&ReferenceDevice::default());
    assert_close(1e-3, &found, &expected, "audio");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn experts_match_the_reference() {
    let rng = &mut rng(7);
    let sharded = with_binding_limit(&DEVICES.f16, 700_000);
    for (device, dtype, width) in
        [(&DEVICES.plain, DType::F16, 40), (&DEVICES.int8, DType::Q4_0, 64), (&sharded, DType::F32, 128)]
    {
        let down_dtype = if width == 128 { DType::Q8_0 } else { DType::F32 };
        let norm_topk_prob = width == 64;
        let mut builder = TestPlan::default();
        let input = random_input(&mut builder, rng, width);
        let output = builder.experts(rng, input, [dtype, down_dtype], norm_topk_prob);
        let plan = builder.end_stage(output);
        let limits = Limits { rows: 280, ..LIMITS };
        let mut runner = PlanRunner::on(device, &plan, limits).unwrap();
        // A prompt of one repeated token routes more rows to an expert than one GEMM tile holds.
        for prompt in [vec![3; 280], tokens(rng, 1), tokens(rng, 5), tokens(rng, 45)] {
            let found = step(&mut runner, 0, &prompt, &[0, 1, 2, 3, 4]);
            let expected = run(&reference_for(device), &plan, &prompt);
            let tolerance = if device.features().f16 { 2e-3 } else { 2e-5 };
            assert_close(tolerance, &found, &expected, &format!("{} rows of {dtype}", prompt.len()));
        }
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn experts_with_biases_and_sigmoid_routing_match_the_reference() {
    let rng = &mut rng(40);
    let mut builder = TestPlan::default();
    let input = random_input(&mut builder, rng, 192);
    let output = builder.biased_experts(rng, input, Activation::SwigluOai { alpha: 1.7, limit: 0.4 }, 4);
    let plan = builder.end_stage(output);
    let sharded = with_binding_limit(&DEVICES.plain, 1_650_000);
    assert_within(2e-5, &[&sharded], &plan, &prompts(rng, [1, 45]), "experts with biases");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn recurrent_ops_match_the_reference() {
    let rng = &mut rng(8);
    for (key_size, value_size) in [(35, 7), (32, 72)] {
        let mut builder = TestPlan::default();
        let input = random_input(&mut builder, rng, 4 * value_size);
        let value = builder.add(4 * value_size, |output| Op::TokenShift { input, output });
        let value = builder.plain_conv(rng, value);
        let output = builder.delta_net(rng, value, key_size);
        assert_within(5e-5, &[&DEVICES.plain], &builder.end_stage(output), &prompts(rng, [100, 3]), "delta rule");
    }
}

/// Runs a prompt in chunks whose sizes reach each attention kernel. Another sequence shares the batch of the third
/// chunk.
fn chunked_prefill(device: &dyn Device, plan: &Plan, prompt: &[u32]) -> Vec<f32> {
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
        let seq_state = SeqState { windows: &pages, ..SeqState::default() };
        batch.push_with_state(done, &prompt[done..done + len], &pages, len, seq_state);
        let output = runner.step(&batch).unwrap();
        let width = output.len() / batch.tokens().len();
        results.extend(&output[output.len() - width * len..]);
        done += len;
    }
    results
}

struct AttentionCase {
    kv_heads: usize,
    /// The number of query heads that share a KV head (GQA).
    group: usize,
    head_size: usize,
    window: Option<usize>,
    is_q8: bool,
}

#[test]
#[ignore = "needs a GPU adapter"]
fn attention_matches_the_reference_in_every_shape() {
    let rng = &mut rng(9);
    let sharded = with_binding_limit(&DEVICES.plain, 1_400_000);
    let shapes = [
        AttentionCase { kv_heads: 1, group: 1, head_size: 6, window: None, is_q8: false },
        AttentionCase { kv_heads: 2, group: 3, head_size: 16, window: Some(70), is_q8: false },
        AttentionCase { kv_heads: 1, group: 7, head_size: 80, window: Some(5), is_q8: true },
        AttentionCase { kv_heads: 2, group: 2, head_size: 64, window: None, is_q8: false },
        AttentionCase { kv_heads: 1, group: 2, head_size: 1040, window: None, is_q8: false },
    ];
    for AttentionCase { kv_heads, group, head_size, window, is_q8 } in shapes {
        let mut builder = TestPlan { window, is_q8, ..TestPlan::default() };
        if group == 3 {
            builder.options.softcap = Some(2.0);
            builder.options.sinks = Some([-3.0, 0.5, 1.0, 2.0, 6.0, 200.0].into());
        }
        let query = random_input(&mut builder, rng, kv_heads * group * head_size);
        let key = random_input(&mut builder, rng, kv_heads * head_size);
        let value = random_input(&mut builder, rng, kv_heads * head_size);
        let [query, key] = [query, key].map(|input| {
            let width = builder.plan.shape(input).width;
            let rope_config = rope_config(rng, head_size / 3);
            let factor = 15.0 / (head_size as f32).sqrt().sqrt();
            let input = builder.add(width, |output| Op::Scale { input, factor, output });
            builder.add(width, |output| Op::Rope { input, head_size, rope_config, output })
        });
        let output = builder.attention([query, key, value], head_size);
        let plan = builder.end_stage(output);
        let prompt = tokens(rng, if head_size > 100 { 150 } else { 600 });
        let device = if head_size == 64 { &sharded } else { &DEVICES.plain };
        let found = chunked_prefill(device, &plan, &prompt);
        let expected = chunked_prefill(&ReferenceDevice::default(), &plan, &prompt);
        let tolerance = if is_q8 { 0.03 } else { 2e-3 };
        assert_close(tolerance, &found, &expected, &format!("heads of {head_size}"));
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn the_tokens_of_images_match_the_reference() {
    let [found, expected] = [&DEVICES.plain as &dyn Device, &ReferenceDevice::default()].map(run_with_images);
    assert_close(1e-3, &found, &expected, "images");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn adapters_match_the_reference_alone_and_in_a_batch() {
    for device in DEVICES.all() {
        let expected = run_with_adapters(&reference_for(device), DType::Q8_0, 3);
        let [together, alone] = [3, 1].map(|per_step| run_with_adapters(device, DType::Q8_0, per_step));
        let what = device.features().to_string();
        let tolerance = if device.features().f16 { 2e-3 } else { 1e-4 };
        assert_close(tolerance, &together, &expected, &what);
        assert_close(tolerance, &alone, &expected, &what);
        assert!(device.features().f16 || bits(&together) == bits(&alone), "{what}");
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn attention_follows_each_mask() {
    let rng = &mut rng(10);
    for (attention_mask, window) in
        [(AttentionMask::Bidirectional, None), (AttentionMask::SkipsFirst, None), (AttentionMask::Earlier, Some(60))]
    {
        let mut builder = TestPlan::default();
        let [query, key, value] =
            [32, 16, 16].map(|width| builder.embed(f32_weight(&floats(rng, VOCABULARY * width), width)));
        builder.plan.caches.push(KvCacheShape { window, ..KvCacheShape::new(1, 16) });
        builder.ops.push(("op", Op::KvWrite { new_kv: [key, value], cache: 0 }));
        let output = builder.add(32, |output| Op::Attention {
            query,
            new_kv: None,
            cache: 0,
            scale: 0.7,
            attention_mask,
            options: AttentionOptions::default(),
            output,
        });
        let plan = builder.end_stage(output);
        let prompt = tokens(rng, 201);
        let prefill_and_decode = |device: &dyn Device| {
            let mut runner = PlanRunner::on(device, &plan, LIMITS).unwrap();
            let prefill = step(&mut runner, 0, &prompt[..200], &[3, 2, 1, 0]);
            let decode = step(&mut runner, 200, &prompt[200..], &[3, 2, 1, 0]);
            [prefill, decode].concat()
        };
        let found = prefill_and_decode(&DEVICES.plain);
        let expected = prefill_and_decode(&ReferenceDevice::default());
        // Position 0 is skipped, because some masks let it attend to nothing.
        assert_close(1e-3, &found[32..], &expected[32..], &format!("{attention_mask:?}"));
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn stale_cells_and_copied_or_saved_pages_change_nothing() {
    let rng = &mut rng(11);
    let mut values = floats(rng, VOCABULARY * 32);
    values[..32].fill(f32::NAN);
    let mut builder = TestPlan::default();
    let x = builder.embed(f32_weight(&values, 32));
    let output = builder.attention([x, x, x], 16);
    let plan = builder.end_stage(output);
    let prompt = Vec::from_iter(1..30);
    let device = &DEVICES.plain;
    let mut runner = PlanRunner::on(device, &plan, LIMITS).unwrap();
    // Fill page 0 with NaNs, and then reuse it for a shorter sequence.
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
    let mut plain = PlanRunner::on(&DEVICES.int8, &plan, LIMITS).unwrap();
    let mut speculating = PlanRunner::on(&DEVICES.int8, &plan, LIMITS).unwrap();
    for runner in [&mut plain, &mut speculating] {
        step(runner, 0, &prompt[..start], &pages);
    }
    let expected: Vec<_> =
        (start..prompt.len()).flat_map(|at| step(&mut plain, at, &prompt[at..=at], &pages)).collect();
    let mut found = Vec::new();
    let mut done = start;
    for (accepted, rejected) in [(0, 2), (2, 0), (1, 4), (18, 3), (0, 1), (3, 0)] {
        let mut batch = Batch::default();
        let rows = [&prompt[done..=done + accepted], &tokens(rng, rejected)].concat();
        // Another sequence comes first in the batch, with speculative rows that are never accepted.
        batch.push_with_state(0, &[1, 2, 3], &[9], 0, SeqState { windows: &[9], slot: 2, longrope: false });
        batch.mark_speculative(2);
        batch.push_with_state(done, &rows, &pages, rows.len(), SeqState { windows: &pages, ..SeqState::default() });
        batch.mark_speculative(accepted + rejected);
        found.extend_from_slice(&speculating.step(&batch).unwrap()[3 * 96..][..(1 + accepted) * 96]);
        if accepted > 0 {
            speculating.edit(StateEdit::Accept { slot: 0, rows: accepted }).unwrap();
        }
        done += 1 + accepted;
    }
    assert!(bits(&found) == bits(&expected));
    assert_close(0.03, &found, &run(&ReferenceDevice::default(), &plan, &prompt)[start * 96..], "the whole model");
}

/// Runs a prompt in chunks of these sizes, over and over. `neighbours` other sequences decode in each step.
fn in_chunks(runner: &mut PlanRunner, prompt: &[u32], sizes: &[usize], neighbours: u32) -> Vec<u32> {
    let pages = [7, 2, 9, 0, 1, 3, 4, 12, 11, 5, 6];
    let mut results = Vec::new();
    let mut done = 0;
    for &size in sizes.iter().cycle() {
        let chunk = &prompt[done..prompt.len().min(done + size)];
        if chunk.is_empty() {
            break;
        }
        let mut batch = Batch::default();
        for slot in 1..=neighbours {
            let pages = [20 + slot];
            batch.push_with_state(0, &[slot], &pages, 1, SeqState { windows: &pages, slot, longrope: false });
        }
        batch.push_with_state(done, chunk, &pages, chunk.len(), SeqState { windows: &pages, ..SeqState::default() });
        let output = runner.step(&batch).unwrap();
        results.extend(bits(&output[output.len() / batch.tokens().len() * neighbours as usize..]));
        done += chunk.len();
    }
    results
}

fn assert_batch_invariant(device: &GpuDevice, plan: &Plan, prompt: &[u32], what: &str) {
    let mut runner = PlanRunner::on(device, plan, LIMITS).unwrap();
    let expected = in_chunks(&mut runner, prompt, &[prompt.len()], 0);
    // These reach both GEMVs and the GEMM, and attention in splits, by rows and in tiles.
    for (sizes, neighbours) in [(&[1, 3, 70, 8, 9][..], 0), (&[7, 1, 40], 3)] {
        let found = in_chunks(&mut runner, prompt, sizes, neighbours);
        let differing = found.iter().zip(&expected).filter(|(found, expected)| found != expected).count();
        assert_eq!(
            (found.len(), differing),
            (expected.len(), 0),
            "{what} in chunks of {sizes:?}, {}",
            device.features()
        );
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_row_has_the_same_bits_in_a_step_of_any_size() {
    let rng = &mut rng(18);
    for device in [&DEVICES.plain, &DEVICES.int8] {
        assert_batch_invariant(device, &model(rng, DType::Q4_K), &tokens(rng, 200), "the whole model");
        // These rows have several blocks for each lane, and not as many for every lane.
        for (dtype, columns) in [(DType::F16, 2301), (DType::Q6_K, 2304)] {
            let mut builder = TestPlan::default();
            let input = random_input(&mut builder, rng, columns);
            let input = norm(&mut builder, rng, input, columns, None);
            let output = builder.linear(input, linear_weights(rng, dtype, 70, columns), None);
            assert_batch_invariant(device, &builder.end_stage(output), &tokens(rng, 91), &dtype.to_string());
        }
    }

    // With this many KV heads there are only 8 splits, so that each has several pages.
    let mut builder = TestPlan::default();
    builder.options.softcap = Some(2.0);
    builder.options.sinks = Some(floats(rng, 32 * 16).into());
    let query = random_input(&mut builder, rng, 32 * 16 * 64);
    let x = random_input(&mut builder, rng, 32 * 64);
    let output = builder.attention([query, x, x], 64);
    let plan = builder.end_stage(output);
    let prompt = tokens(rng, 24);
    let pages = [0; 11];
    let mut runner = PlanRunner::on(&DEVICES.plain, &plan, Limits { rows: 64, output_rows: 64, ..LIMITS }).unwrap();
    step(&mut runner, 0, &tokens(rng, 64), &pages);
    let pages = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];
    let at_once = step(&mut runner, 640, &prompt, &pages);
    let in_fours = prompt.chunks(4).enumerate().flat_map(|(n, chunk)| step(&mut runner, 640 + 4 * n, chunk, &pages));
    assert!(bits(&Vec::from_iter(in_fours)) == bits(&at_once));
}

#[test]
fn no_submission_of_a_large_model_deep_in_its_context_has_too_much_work() {
    // This is a global layer of Gemma 4 31B, with its gate and up projections.
    let zeros = |rows: usize, columns: usize| {
        let bytes = vec![0; rows * DType::Q4_0.bytes_for(columns).unwrap()];
        LinearWeights::new(Weight::new(DType::Q4_0, rows, columns, bytes.into()).unwrap(), None)
    };
    let mut builder = TestPlan::default();
    let [input, query, key] = [5376, 32 * 512, 4 * 512].map(|width| builder.embed(zeros(VOCABULARY, width).weight));
    builder.attention([query, key, key], 512);
    let [gate, up] = [(); 2].map(|()| zeros(21_504, 5376));
    let output =
        builder.add(21_504, |output| Op::GatedLinear { input, gate, up, activation: Activation::Silu, output });
    let plan = builder.end_stage(output);
    let limits = Limits { context: 1 << 18, pages: 1 << 12, window: 0, ..LIMITS };
    let graph = lower(&CARD, &plan, 0..1, &limits).unwrap();

    for (start, len) in [(0, 512), (250_000, 512), (250_000, 1)] {
        let shape = StepShape::of(&batch_of(start, &vec![0; len], &[0; 1 << 12], 0));
        let submissions = submissions(&graph.step, &shape, FAST_SUBMISSION_FLOPS);
        let needed = len as u64 * (4 * 32 * 512 * start as u64 + 4 * 21_504 * 5376);
        let flops =
            Vec::from_iter(submissions.iter().map(|slices| slices.iter().map(|slice| slice.flops).sum::<u64>()));
        assert!(flops.iter().all(|&flops| flops <= FAST_SUBMISSION_FLOPS), "{flops:?}");
        assert!((needed..2 * needed).contains(&flops.iter().sum()), "{flops:?}");
        assert!(flops.len() as u64 <= 2 * needed.div_ceil(FAST_SUBMISSION_FLOPS), "{flops:?}");
        assert_eq!(flops.len() == 1, len == 1);
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_step_in_many_submissions_has_the_bits_of_one() {
    let rng = &mut rng(19);
    let plan = model(rng, DType::Q8_0);
    let prompt = tokens(rng, 150);
    let results = |device: &GpuDevice| {
        let mut runner = PlanRunner::on(device, &plan, LIMITS).unwrap();
        let before = device.context.submissions.load(Ordering::Relaxed);
        let results = in_chunks(&mut runner, &prompt, &[144, 4, 1], 1);
        (results, device.context.submissions.load(Ordering::Relaxed) - before)
    };
    let mut device = GpuDevice::open(&ADAPTER, "subgroups,dot".parse().unwrap(), 2, true).unwrap();
    let (expected, few) = results(&device);
    for (max_flops, is_timed) in [(1, true), (3_000_000, false)] {
        device.capabilities.max_submission_flops = max_flops;
        device.is_timed = is_timed;
        let (found, many) = results(&device);
        assert!(found == expected && many > few + 10, "{max_flops}: {many} submissions");
    }
}

/// What a device has done so far.
struct Counters {
    objects_created: usize,
    submissions: usize,
    bytes_transferred: usize,
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_warm_step_creates_nothing_submits_once_and_reads_back_only_output_rows() {
    let rng = &mut rng(13);
    let device = open("plain");
    let mut builder = TestPlan::default();
    let x = random_input(&mut builder, rng, 32);
    let input = builder.attention([x, x, x], 16);
    let outputs = builder.plan.value(Rows::Output, 32);
    let output = builder.plan.value(Rows::Output, 50_000);
    let projections =
        vec![Projection { weights: linear_weights(rng, DType::Q8_0, 50_000, 32), residual: None, output }];
    builder.ops.extend([
        ("op", Op::SelectRows { input, output: outputs }),
        ("op", Op::Linear { input: outputs, projections }),
    ]);
    let mut runner = PlanRunner::on(&device, &builder.end_stage(output), Limits { output_rows: 8, ..LIMITS }).unwrap();
    let mut step = |start: usize, len: usize, output_rows: usize| {
        let batch = batch_of(start, &vec![1; len], &[0, 1, 2], output_rows);
        assert_eq!(runner.step(&batch).unwrap().len(), 50_000 * output_rows);
        let transfers = runner.profile().into_iter().find(|entry| entry.name == TRANSFERS).unwrap();
        Counters {
            objects_created: device.context.objects_created.load(Ordering::Relaxed),
            submissions: device.context.submissions.load(Ordering::Relaxed),
            bytes_transferred: transfers.bytes as usize,
        }
    };
    let mut before = step(0, 1, 1);
    for (start, len, output_rows) in [(1, 1, 1), (2, 1, 1), (3, 100, 0), (103, 40, 2), (143, 5, 5)] {
        let after = step(start, len, output_rows);
        assert_eq!(after.objects_created, before.objects_created);
        assert_eq!(after.submissions, before.submissions + 1);
        // A row of logits is 200,000 bytes, and a step's uploads are less than that in all.
        assert_eq!((after.bytes_transferred - before.bytes_transferred) / 200_000, output_rows);
        before = after;
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_lost_device_and_buffers_past_the_limit_give_errors() {
    let plan = matmul_plan(&mut rng(14), DType::Q8_0, 64);
    let mut device = open("plain");
    let mut runner = PlanRunner::on(&device, &plan, LIMITS).unwrap();
    let batch = batch_of(0, &[1], &[0], 1);
    runner.step(&batch).unwrap();
    device.context.device.destroy();
    let compiled = PlanRunner::on(&device, &plan, LIMITS).map(drop);
    for result in [runner.step(&batch).map(drop), runner.step(&batch).map(drop), compiled] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains("was lost") && message.contains("try again"), "{message}");
    }
    assert!(device.check().is_err());
    device.capabilities.binding_bytes = 1000;
    assert!(PlanRunner::on(&device, &plan, LIMITS).is_err_and(|error| error.to_string().contains("lower `context`")));
}

#[test]
#[ignore = "needs a GPU adapter"]
fn work_that_is_discarded_with_no_error_fails_and_loses_the_device() {
    let mut builder = TestPlan::default();
    let x = random_input(&mut builder, &mut rng(17), 32);
    let output = builder.attention([x, x, x], 16);
    let plan = builder.end_stage(output);
    let batch = batch_of(0, &[1], &[0], 1);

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
            assert!(message.contains("did not run") && message.contains("try again"), "{work}: {message}");
        }
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn each_op_can_be_timed() {
    let device = GpuDevice::open(&ADAPTER, ADAPTER.supported(), 1, true).unwrap();
    let mut runner = PlanRunner::on(&device, &matmul_plan(&mut rng(15), DType::Q8_0, 64), LIMITS).unwrap();
    step(&mut runner, 0, &[1], &[0]);
    let op = runner.profile().into_iter().find(|entry| entry.name == "op").unwrap();
    // Two embeddings and the matmul, whose rows are each two planes of codes and one of scales.
    assert_eq!(op.calls, 3);
    assert_eq!(op.bytes, 275 * (32 + 32 + 16));
    assert!(!op.time.is_zero());
}
