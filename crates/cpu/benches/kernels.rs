//! Times each kernel, and states its share of the machine's limit: `cargo bench -p tokenmill-cpu [-- FILTER...]`.
//!
//! Decoding is limited by the bytes that can be read in a second, and prefill by operations. Both limits are measured
//! here, in the same run. A filter is part of a row's name, or the name of a set of kernels.

use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

use tokenmill_core::{
    Activation, AttentionMask, AttentionOptions, Batch, DType, KvCacheShape, Limits, LinearWeights, Op, PAGE_SIZE,
    Plan, PlanRunner, Projection, RopeConfig, Rows, Runner, Stage, Value, Weight,
};
use tokenmill_cpu::{CpuDevice, Peak};
use tokenmill_testing::read_rate;

const WIDTH: usize = 2048;
const OUTPUTS: usize = 4096;
/// Enough to defeat every cache.
const STREAM_BYTES: usize = 400 << 20;
const DEPTH: usize = 4096;
const LIMITS: Limits = Limits {
    rows: 256,
    output_rows: 1,
    speculative_rows: 0,
    sequences: 1,
    context: 2 * DEPTH,
    pages: 128,
    vocabulary: 1,
    non_causal: false,
    window: 0,
    is_recurrent: false,
    seq_states: 0,
    longrope_threshold: None,
    unpaged: None,
    input_embed_rows: 0,
    input_embed_width: 0,
};

fn best_seconds(mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    let mut best = f64::MAX;
    for round in 0.. {
        let begun = Instant::now();
        work();
        best = best.min(begun.elapsed().as_secs_f64());
        if round >= 2 && start.elapsed().as_secs_f64() > 0.5 {
            break;
        }
    }
    best
}

/// The operations a second of a loop that works only on registers.
fn peak_rate(device: &CpuDevice, peak: Peak) -> f64 {
    let start = Instant::now();
    let operations: usize = thread::scope(|scope| {
        let threads = Vec::from_iter((0..device.threads()).map(|_| scope.spawn(|| device.spin(peak))));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    operations as f64 / start.elapsed().as_secs_f64()
}

/// Describes the rate of a step that takes `amount` bytes or operations, and its share of `limit`.
///
/// On a shared machine the limit can halve from one second to the next, so the two are measured in turns.
fn share_of(limit: impl Fn() -> f64, runner: &mut PlanRunner, batch: &Batch, amount: usize, unit: &str) -> String {
    const TURNS: usize = 21;
    let mut rates = Vec::new();
    let mut shares = Vec::new();
    for _ in 0..TURNS {
        let begun = Instant::now();
        black_box(runner.step(batch).unwrap());
        let rate = amount as f64 / begun.elapsed().as_secs_f64();
        // The runner's threads spin for a moment, which would lower the limit.
        thread::sleep(Duration::from_millis(3));
        rates.push(rate);
        shares.push(rate / limit());
    }
    let median = |mut values: Vec<f64>| *values.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1;
    format!("{:6.1} {unit} ({:3.0}%)", median(rates) / 1e9, 100.0 * median(shares))
}

/// Bytes of 0x3c are ordinary numbers in every type.
fn weight(dtype: DType, rows: usize, columns: usize) -> Weight {
    Weight::new(dtype, rows, columns, vec![0x3c; rows * dtype.bytes_for(columns).unwrap()].into()).unwrap()
}

/// A plan that applies `op` many times to the same inputs.
fn plan(widths: &[usize], output_width: usize, count: usize, op: impl Fn(&mut Plan, &[Value], Value) -> Op) -> Plan {
    let mut plan = Plan::default();
    let inputs: Vec<_> = widths.iter().map(|&width| plan.value(Rows::All, width)).collect();
    let embed = |(&output, &width)| ("embed", Op::Embed { table: weight(DType::F32, 1, width), output });
    let mut ops: Vec<_> = inputs.iter().zip(widths).map(embed).collect();
    for _ in 0..count {
        let output = plan.value(Rows::All, output_width);
        ops.push(("op", op(&mut plan, &inputs, output)));
    }
    plan.stages.push(Stage { ops, output: inputs[0] });
    plan
}

fn linear(dtype: DType, rows: usize, columns: usize) -> impl Fn(&mut Plan, &[Value], Value) -> Op {
    move |_, inputs, output| {
        let map = LinearWeights::new(weight(dtype, rows, columns), None);
        Op::Linear { input: inputs[0], projections: vec![Projection { weights: map, residual: None, output }] }
    }
}

fn batch_of(start: usize, rows: usize) -> Batch {
    let mut batch = Batch::default();
    batch.push(start, &vec![0; rows], &Vec::from_iter(0..(start + rows).div_ceil(PAGE_SIZE) as u32), 0);
    batch
}

/// The seconds that a step of `rows` rows at position `start` takes.
fn time(runner: &mut PlanRunner, start: usize, rows: usize) -> f64 {
    let batch = batch_of(start, rows);
    best_seconds(|| _ = black_box(runner.step(&batch).unwrap()))
}

fn main() {
    let words = std::env::args().skip(1).filter(|word| !word.starts_with('-'));
    let (paths, filters): (Vec<_>, Vec<_>) = words.partition(|word| CpuDevice::kernel_names().contains(&word.as_str()));
    let wanted = |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    let device = CpuDevice::new(paths.first().map(String::as_str), None).unwrap();
    let compile = |plan: Plan| PlanRunner::on(&device, &plan, LIMITS).unwrap();
    let threads = device.threads();

    let memory = vec![1u64; STREAM_BYTES / 8];
    let bandwidth = || read_rate(threads, &memory);
    // A neighbour on the same core can halve one measurement.
    let best = |measure: &dyn Fn() -> f64| (0..4).map(|_| measure()).fold(0.0, f64::max);
    let peak = |kind| best(&|| peak_rate(&device, kind));
    let bytes = best(&bandwidth);
    let int8 = peak(Peak::Bytes);
    let narrow_blocks = peak(Peak::Blocks { wide_codes: false });
    let wide_blocks = peak(Peak::Blocks { wide_codes: true });
    let float = peak(Peak::Floats);
    println!("{}, {threads} threads: {:.1} GB/s", device.kernels(), bytes / 1e9);
    println!(
        "Gop/s: f32 {:.0}, int8 {:.0}, scaled blocks of 4-bit codes {:.0} and of 8-bit codes {:.0}",
        float / 1e9,
        int8 / 1e9,
        narrow_blocks / 1e9,
        wide_blocks / 1e9
    );
    let share = |amount: usize, seconds: f64, limit: f64, unit: &str| {
        let rate = amount as f64 / seconds;
        format!("{:6.1} {unit} ({:3.0}%)", rate / 1e9, 100.0 * rate / limit)
    };

    for dtype in tokenmill_testing::dtypes().into_iter().filter(|dtype| wanted(&dtype.to_string())) {
        let size = OUTPUTS * dtype.bytes_for(WIDTH).unwrap();
        let products = |count| compile(plan(&[WIDTH], OUTPUTS, count, linear(dtype, OUTPUTS, WIDTH)));
        let count = STREAM_BYTES / size;
        let mut streaming = products(count);
        let [one, four, eight] = [1, 4, 8].map(|rows| time(&mut streaming, 0, rows));
        let limit = match dtype {
            DType::F32 | DType::F16 | DType::BF16 | DType::F8 { .. } => Peak::Floats,
            DType::Q8_0 | DType::IQ4_NL | DType::IQ4_XS => Peak::Blocks { wide_codes: true },
            _ => Peak::Blocks { wide_codes: false },
        };
        let operations = 2 * 2 * 256 * WIDTH * OUTPUTS;
        let prefill = share_of(|| peak_rate(&device, limit), &mut products(2), &batch_of(0, 256), operations, "Gop/s");
        let name = dtype.to_string();
        let decode = share_of(bandwidth, &mut streaming, &batch_of(0, 1), count * size, "GB/s");
        println!(
            "{name:10} decode {decode}   prefill {prefill}   4 rows {:.2}x, 8 rows {:.2}x",
            four / one,
            eight / one
        );
    }

    for (heads, group, head_size) in [(8, 2, 128), (8, 4, 64)].into_iter().filter(|_| wanted("attention")) {
        let kv_width = heads * head_size;
        let layers = 12;
        let mut runner =
            compile(plan(&[kv_width * group, kv_width], kv_width * group, layers, |plan, inputs, output| {
                plan.caches.push(KvCacheShape::new(heads, head_size));
                Op::Attention {
                    attention_mask: AttentionMask::Causal,
                    query: inputs[0],
                    new_kv: Some([inputs[1]; 2]),
                    cache: plan.caches.len() - 1,
                    scale: 1.0,
                    options: AttentionOptions::default(),
                    output,
                }
            }));
        // Writing a position of each page gives it memory of its own.
        for start in (0..DEPTH).step_by(PAGE_SIZE) {
            let mut batch = Batch::default();
            batch.push(0, &[0], &[(start / PAGE_SIZE) as u32], 0);
            runner.step(&batch).unwrap();
        }
        let decode = share_of(bandwidth, &mut runner, &batch_of(DEPTH, 1), layers * DEPTH * kv_width * 4, "GB/s");
        // A product of 16-bit integers does half as much as one of bytes.
        let operations = layers * 256 * (DEPTH + 128) * kv_width * group * 4;
        let limit = || peak_rate(&device, Peak::Bytes) / 2.0;
        let prefill = share_of(limit, &mut runner, &batch_of(DEPTH, 256), operations, "Gop/s");
        println!("attention  decode {decode}   prefill {prefill}   {group} queries for each head of {head_size}");
    }

    // With a single panel of outputs, most of a matmul's time goes on preparing its input.
    for dtype in [DType::Q4_0, DType::Q8_0, DType::F16].into_iter().filter(|_| wanted("input")) {
        let mut runner = compile(plan(&[WIDTH], 32, 50, linear(dtype, 32, WIDTH)));
        let rate = share(50 * 48 * WIDTH * 4, time(&mut runner, 0, 48), bytes, "GB/s");
        println!("input      {rate}   of values read for {dtype}, within the caches");
    }

    if wanted("gate") {
        let mut runner = compile(plan(&[32], OUTPUTS, 20, |_, inputs, output| {
            let [gate, up] = [(); 2].map(|()| LinearWeights::new(weight(DType::Q4_0, OUTPUTS, 32), None));
            Op::GatedLinear { input: inputs[0], gate, up, activation: Activation::Silu, output }
        }));
        let rate = share(20 * 48 * OUTPUTS * 4, time(&mut runner, 0, 48), bytes, "GB/s");
        println!("gate       {rate}   of values written, after the shortest product");
    }

    if wanted("hand-off") {
        let mut runner = compile(plan(&[32], 32 * threads, 500, linear(DType::Q4_0, 32 * threads, 32)));
        println!(
            "hand-off   {:6.2} µs for the smallest op that uses every thread",
            time(&mut runner, 0, 1) * 1e6 / 500.0
        );
    }

    let scale: std::sync::Arc<[f32]> = vec![1.0; 64].into();
    let rope_config = std::sync::Arc::new(RopeConfig::new(scale.to_vec()));
    for name in ["norm", "rope"].into_iter().filter(|name| wanted(name)) {
        let mut runner = compile(plan(&[WIDTH], WIDTH, 200, |_, inputs, output| match name {
            "norm" => Op::RmsNorm { input: inputs[0], scale: scale.clone(), epsilon: 1e-6, residual: None, output },
            _ => Op::Rope { input: inputs[0], head_size: 128, rope_config: rope_config.clone(), output },
        }));
        println!(
            "{name:10} {}   of values read and written, within the caches",
            share(200 * 32 * WIDTH * 8, time(&mut runner, 0, 32), bytes, "GB/s")
        );
    }
}
