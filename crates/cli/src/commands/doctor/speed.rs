//! A model of a usual shape with random weights, and its speed on a device.

use std::{
    fmt,
    time::{Duration, Instant},
};

use rand_core::SeedableRng;
use rand_xorshift::XorShiftRng;
use serde_json::{Value, json};
use tokenmill::Result;
use tokenmill_core::{
    Activation, Batch, DType, Device, Limits, LinearWeights, Op, PAGE_SIZE, Plan, PlanRunner, Projection, Rows, Runner,
};
use tokenmill_synthetic::{TestPlan, VOCABULARY, rope_config, weight};

// These are half the layers of Llama-3.2-1B, with a smaller output head.
const LAYERS: usize = 8;
const WIDTH: usize = 2048;
const FFN_WIDTH: usize = 8192;
const HEAD_SIZE: usize = 64;
const KV_WIDTH: usize = 8 * HEAD_SIZE;
const LOGITS: usize = 32_768;
const DTYPE: DType = DType::Q4_K;

const PROMPT_TOKENS: usize = 256;

/// Each phase is run again until it has had this long.
const TIMING: Duration = Duration::from_millis(300);

pub struct SpeedModel {
    plan: Plan,
}

/// The tokens a second of each phase.
#[derive(Clone, Copy)]
pub struct Speed {
    pub prefill: f64,
    pub decode: f64,
    /// The bytes of weights that decoding reads in a second.
    read_rate: f64,
}

impl SpeedModel {
    pub fn describe() -> String {
        format!(
            "{LAYERS} Llama layers of width {WIDTH} in {DTYPE}, with random weights and a prompt of {PROMPT_TOKENS} tokens"
        )
    }

    pub fn new() -> Self {
        let rng = &mut XorShiftRng::seed_from_u64(1);
        let rope = rope_config(rng, HEAD_SIZE / 2);
        let mut linear = |rows, columns| LinearWeights::new(weight(rng, DTYPE, rows, columns), None);
        let norm =
            |input, output| Op::RmsNorm { input, scale: [1.0; WIDTH].into(), epsilon: 1e-5, residual: None, output };

        let mut builder = TestPlan::default();
        let mut x = builder.embed(linear(VOCABULARY, WIDTH).weight);
        for _ in 0..LAYERS {
            let input = builder.add(WIDTH, |output| norm(x, output));
            let projections = [WIDTH, KV_WIDTH, KV_WIDTH].map(|rows| Projection {
                weights: linear(rows, WIDTH),
                residual: None,
                output: builder.plan.value(Rows::All, rows),
            });
            let [query, key, value] = projections.each_ref().map(|projection| projection.output);
            builder.ops.push(("op", Op::Linear { input, projections: projections.into() }));
            let [query, key] = [(query, WIDTH), (key, KV_WIDTH)].map(|(input, width)| {
                builder.add(width, |output| Op::Rope { input, head_size: HEAD_SIZE, rope_config: rope.clone(), output })
            });
            let attended = builder.attention([query, key, value], HEAD_SIZE);
            x = builder.linear(attended, linear(WIDTH, WIDTH), Some(x));

            let input = builder.add(WIDTH, |output| norm(x, output));
            let [gate, up] = [(); 2].map(|()| linear(FFN_WIDTH, WIDTH));
            let activation = Activation::Silu;
            let gated = builder.add(FFN_WIDTH, |output| Op::GatedLinear { input, gate, up, activation, output });
            x = builder.linear(gated, linear(WIDTH, FFN_WIDTH), Some(x));
        }
        let [last, input, output] = [WIDTH, WIDTH, LOGITS].map(|width| builder.plan.value(Rows::Output, width));
        let projections = vec![Projection { weights: linear(LOGITS, WIDTH), residual: None, output }];
        let head = [Op::SelectRows { input: x, output: last }, norm(last, input), Op::Linear { input, projections }];
        builder.ops.extend(head.map(|op| ("op", op)));
        Self { plan: builder.end_stage(output) }
    }

    /// The best of several steps of each phase.
    pub fn speed_on(&self, device: &dyn Device) -> Result<Speed> {
        let context = PROMPT_TOKENS + 1;
        let pages = Vec::from_iter(0..context.div_ceil(PAGE_SIZE) as u32);
        let limits = Limits {
            rows: PROMPT_TOKENS,
            output_rows: 1,
            sequences: 1,
            context,
            pages: pages.len(),
            vocabulary: VOCABULARY,
            ..Limits::default()
        };
        let mut runner = PlanRunner::on(device, &self.plan, limits)?;
        let mut rate = |start: usize, len: usize| -> Result<f64> {
            let mut batch = Batch::default();
            batch.push(start, &Vec::from_iter((0..len).map(|index| (index % VOCABULARY) as u32)), &pages, 1);
            let started = Instant::now();
            let mut best: f64 = 0.0;
            while best == 0.0 || started.elapsed() < TIMING {
                let begun = Instant::now();
                runner.step(&batch)?;
                best = best.max(len as f64 / begun.elapsed().as_secs_f64());
            }
            Ok(best)
        };
        let prefill = rate(0, PROMPT_TOKENS)?;
        let decode = rate(PROMPT_TOKENS, 1)?;
        let bytes: usize = self.plan.weights().iter().map(|weight| weight.rows() * weight.row_bytes()).sum();
        Ok(Speed { prefill, decode, read_rate: decode * bytes as f64 })
    }
}

impl Speed {
    pub fn to_json(self) -> Value {
        json!({
            "prefill_tokens_per_second": self.prefill,
            "decode_tokens_per_second": self.decode,
            "decode_bytes_per_second": self.read_rate,
        })
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { prefill, decode, read_rate } = self;
        write!(formatter, "prefill {prefill:.0} and decode {decode:.1} tokens/s ({:.1} GB/s)", read_rate / 1e9)
    }
}
