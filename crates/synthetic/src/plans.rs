//! Small plans with random weights.

use rand_core::Rng;
use tokenmill_core::{
    Activation, AttentionMask, AttentionOptions, CausalConv, DType, Expert, GatedDeltaNet, KvCacheShape, Limits,
    LinearWeights, Mamba2, Moe, Op, Plan, Projection, RopeConfig, Rows, SelectedBlocks, SigmoidRouting, Stage, Value,
    Weight,
};

use crate::{f32_weight, floats, weight};

/// The vocabulary size of every test plan.
pub const VOCABULARY: usize = 40;

/// Limits that are large enough for every test plan.
pub const LIMITS: Limits = Limits {
    rows: 700,
    output_rows: 700,
    speculative_rows: 40,
    sequences: 4,
    context: 700,
    pages: 48,
    vocabulary: VOCABULARY,
    non_causal: false,
    window: 700,
    is_recurrent: true,
    seq_states: 4,
    longrope_threshold: None,
    unpaged: None,
    input_embed_rows: 0,
    input_embed_width: 0,
};

/// Builds a small plan op by op.
#[derive(Default)]
pub struct TestPlan {
    pub plan: Plan,
    /// The ops of the stage that is being built.
    pub ops: Vec<(&'static str, Op)>,
    /// Whether later attention ops are bidirectional instead of causal.
    pub bidirectional: bool,
    /// Whether later attention ops have an 8-bit KV cache.
    pub is_q8: bool,
    /// The sliding window of later attention ops.
    pub window: Option<usize>,
    /// The options of later attention ops.
    pub options: AttentionOptions,
    /// If it is set, later attention ops have a latent cache, and ignore their values.
    pub latent_size: Option<usize>,
}

impl TestPlan {
    /// Adds an op with one output of this width, and returns that output.
    pub fn add(&mut self, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let output = self.plan.value(Rows::All, width);
        self.ops.push(("op", op(output)));
        output
    }

    pub fn embed(&mut self, table: Weight) -> Value {
        self.add(table.columns(), |output| Op::Embed { table, output })
    }

    pub fn linear(&mut self, input: Value, weights: LinearWeights, residual: Option<Value>) -> Value {
        self.add(weights.weight.rows(), |output| Op::Linear {
            input,
            projections: vec![Projection { weights, residual, output }],
        })
    }

    /// Self-attention with a KV cache of its own.
    pub fn attention(&mut self, [query, key, value]: [Value; 3], head_size: usize) -> Value {
        let cache = self.plan.caches.len();
        let attention_mask = if self.bidirectional { AttentionMask::Bidirectional } else { AttentionMask::Causal };
        let shape = KvCacheShape::new(self.plan.shape(key).width / head_size, head_size);
        let shape = KvCacheShape { window: self.window, is_q8: self.is_q8, latent_size: self.latent_size, ..shape };
        self.plan.caches.push(shape);
        let new_kv = Some([key, if shape.latent_size.is_some() { key } else { value }]);
        let options = self.options.clone();
        let width = self.plan.shape(query).width / head_size * shape.value_size();
        self.add(width, |output| Op::Attention { query, new_kv, cache, scale: 0.7, attention_mask, options, output })
    }

    /// Makes later attention ops sparse: each token selects `count` blocks, by keys and queries of its own.
    pub fn select_blocks(&mut self, rng: &mut dyn Rng, block_len: usize, count: usize) {
        // Small whole numbers make every score exact, so that all devices break the same ties.
        let mut whole_numbers = |width: usize| {
            let values = Vec::from_iter(floats(rng, VOCABULARY * width).iter().map(|x| (8.0 * x).round()));
            self.embed(f32_weight(&values, width))
        };
        let [query, key] = [11 * 6, 6].map(&mut whole_numbers);
        let indices = self.add(count, |output| Op::Indexer { query, key, block_len, output });
        self.options.selected_blocks = Some(SelectedBlocks { indices, block_len });
    }

    /// An MoE layer that routes each row to 3 of 7 experts, whose hidden size is the width of `input`. `dtypes` has
    /// the type of the gate and up weights, and that of the down weights.
    pub fn experts(&mut self, rng: &mut dyn Rng, input: Value, dtypes: [DType; 2], norm_topk_prob: bool) -> Value {
        let [gate_up_dtype, down_dtype] = dtypes;
        let width = self.plan.shape(input).width;
        let scores = self.embed(weight(rng, DType::F32, VOCABULARY, 7));
        let mut linear = |dtype| LinearWeights::new(weight(rng, dtype, width, width), None);
        let experts = (0..7)
            .map(|_| Expert { gate: Some(linear(gate_up_dtype)), up: linear(gate_up_dtype), down: linear(down_dtype) })
            .collect();
        let scales = floats(rng, 7);
        let moe =
            Moe { experts, top_k: 3, norm_topk_prob, sigmoid_routing: None, scales, activation: Activation::Silu };
        self.add(width, |output| Op::Moe { input, scores, moe: moe.into(), residual: Some(input), output })
    }

    /// An MoE layer whose 12 experts have biases. Each row takes 3 by sigmoid routing, from `top_groups` of 4 groups.
    /// With ReLU, the experts have no gate.
    pub fn biased_experts(
        &mut self,
        rng: &mut dyn Rng,
        input: Value,
        activation: Activation,
        top_groups: usize,
    ) -> Value {
        let width = self.plan.shape(input).width;
        let scores = self.embed(weight(rng, DType::F32, VOCABULARY, 12));
        let mut linear = || linear_weights(rng, DType::F16, width, width);
        let has_gate = activation != Activation::Relu;
        let experts =
            (0..12).map(|_| Expert { gate: has_gate.then(&mut linear), up: linear(), down: linear() }).collect();
        let sigmoid_routing = Some(SigmoidRouting { biases: floats(rng, 12), groups: 4, top_groups, epsilon: 0.1 });
        let moe =
            Moe { experts, top_k: 3, norm_topk_prob: has_gate, sigmoid_routing, scales: floats(rng, 12), activation };
        self.add(width, |output| Op::Moe { input, scores, moe: moe.into(), residual: None, output })
    }

    /// A causal convolution of three taps, with a bias and no SiLU.
    pub fn plain_conv(&mut self, rng: &mut dyn Rng, input: Value) -> Value {
        let width = self.plan.shape(input).width;
        let conv = CausalConv { taps: floats(rng, 3 * width), bias: Some(floats(rng, width)), has_silu: false }.into();
        self.add(width, |output| Op::CausalConv1d { input, conv, output })
    }

    /// Mamba-2's selective scan of `x`, with four heads in two groups.
    pub fn mamba2(&mut self, rng: &mut dyn Rng, x: Value, state_size: usize) -> Value {
        let width = self.plan.shape(x).width;
        let [b, c, dt] =
            [2 * state_size, 2 * state_size, 4].map(|len| self.embed(weight(rng, DType::F32, VOCABULARY, len)));
        let mamba = Mamba2 {
            state_size,
            head_size: width / 4,
            rates: vec![-0.01, -0.3, -2.0, -90.0],
            dt_biases: floats(rng, 4),
            skips: floats(rng, 4),
            time_step_limit: [0.5, 1.0],
        };
        self.add(width, |output| Op::Mamba2 { inputs: [x, b, c, dt], mamba: mamba.into(), output })
    }

    /// A causal convolution of `value`, then a gated delta net with four value heads and two key heads.
    pub fn delta_net(&mut self, rng: &mut dyn Rng, value: Value, key_size: usize) -> Value {
        let width = self.plan.shape(value).width;
        let conv = CausalConv { taps: floats(rng, 4 * width), bias: None, has_silu: true }.into();
        let value = self.add(width, |output| Op::CausalConv1d { input: value, conv, output });
        let [query, key, decay, beta] =
            [2 * key_size, 2 * key_size, 4, 4].map(|len| self.embed(weight(rng, DType::F32, VOCABULARY, len)));
        let key_heads = vec![0, 1, 1, 0];
        let rates = vec![-0.01, -0.3, -2.0, -90.0];
        let biases = floats(rng, 4);
        let delta_net = GatedDeltaNet { key_size, value_size: width / 4, key_heads, rates, biases }.into();
        self.add(width, |output| Op::GatedDeltaNet { inputs: [query, key, value, decay, beta], delta_net, output })
    }

    /// Ends the current stage at `output`, and returns the plan so far.
    pub fn end_stage(&mut self, output: Value) -> Plan {
        self.plan.stages.push(Stage { ops: std::mem::take(&mut self.ops), output });
        self.plan.clone()
    }
}

/// Random linear weights with a bias.
pub fn linear_weights(rng: &mut dyn Rng, dtype: DType, rows: usize, columns: usize) -> LinearWeights {
    LinearWeights::new(weight(rng, dtype, rows, columns), Some(floats(rng, rows).into()))
}

pub fn rope_config(rng: &mut dyn Rng, pairs: usize) -> std::sync::Arc<RopeConfig> {
    let plain = RopeConfig::new(floats(rng, pairs));
    RopeConfig { long_frequencies: floats(rng, pairs), attention_scaling: 1.2, ..plain }.into()
}

pub fn tokens(rng: &mut dyn Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.next_u32() % VOCABULARY as u32).collect()
}

/// The sliding window of the second attention op in [`model`].
pub const WINDOW: usize = 70;

/// A small decoder in two stages, with every op that depends on other positions.
pub fn model(rng: &mut dyn Rng, dtype: DType) -> Plan {
    let mut builder = TestPlan::default();
    let x = builder.embed(weight(rng, dtype, VOCABULARY, 256));
    builder.end_stage(x);
    let input = builder.add(256, |output| Op::RmsNorm {
        input: x,
        scale: floats(rng, 256).into(),
        epsilon: 1e-5,
        residual: None,
        output,
    });
    let [query, key, value] =
        [96, 32, 32].map(|rows| builder.linear(input, linear_weights(rng, dtype, rows, 256), None));
    let query =
        builder.add(96, |output| Op::Rope { input: query, head_size: 16, rope_config: rope_config(rng, 8), output });
    let hidden = builder.attention([query, key, value], 16);
    builder.window = Some(WINDOW);
    builder.is_q8 = true;
    let hidden = builder.attention([hidden, key, value], 16);
    let hidden = builder.delta_net(rng, hidden, 8);
    // The experts are 96 wide, which is too narrow for super-blocks.
    let expert_dtype = if dtype.block_len() <= 32 { dtype } else { DType::Q4_0 };
    let hidden = builder.experts(rng, hidden, [expert_dtype; 2], true);
    let gate = linear_weights(rng, dtype, 96, 256);
    let up = linear_weights(rng, dtype, 96, 256);
    let gated = builder.add(96, |output| Op::GatedLinear { input, gate, up, activation: Activation::Silu, output });
    let output = builder.linear(hidden, linear_weights(rng, DType::Q8_0, 96, 96), Some(gated));
    builder.end_stage(output)
}

/// A second small decoder, with the ops that depend on other positions and that only the CPU has.
pub fn hybrid_model(rng: &mut dyn Rng) -> Plan {
    let mut builder = TestPlan::default();
    let x = builder.embed(weight(rng, DType::F32, VOCABULARY, 96));
    builder.end_stage(x);
    let x = builder.plain_conv(rng, x);
    let x = builder.mamba2(rng, x, 8);
    let x = builder.biased_experts(rng, x, Activation::Relu, 2);
    let [key, value] = [48, 48].map(|rows| builder.linear(x, linear_weights(rng, DType::Q8_0, rows, 96), None));
    builder.select_blocks(rng, 4, 70);
    builder.options.softcap = Some(5.0);
    let x = builder.attention([x, key, value], 24);
    builder.options = AttentionOptions { sinks: Some(floats(rng, 2).into()), ..AttentionOptions::default() };
    builder.latent_size = Some(32);
    let x = builder.attention([x, key, key], 48);
    let weights = (0..2).map(|_| linear_weights(rng, DType::Q4_0, 48, 32)).collect();
    let output = builder.add(96, |output| Op::HeadLinear { input: x, weights, output });
    builder.end_stage(output)
}
