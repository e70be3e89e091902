//! The scalar reference device. Each op is written as its definition, with f64 sums and no regard for speed.

use std::{collections::HashMap, ops::Range};

use crate::{
    Activation, Batch, CacheKind, Device, GatedDeltaNet, Limits, LinearWeights, Moe, Op, PAGE_SIZE, Plan, Projection,
    Result, Segment, Span, StateEdit, Value, Weight, cannot_draft,
};

type Rounding = fn(&Op, &Weight, &mut [f32]);

/// The device that others are tested against.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReferenceDevice {
    /// Quantizes the activations before each matmul in the way that some kernels do. Those kernels can then be tested
    /// with a tolerance tight enough to reveal a single wrong bit.
    pub round_input: Option<Rounding>,
}

impl Device for ReferenceDevice {
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>> {
        plan.check_segment(&stages, limits)?;
        Ok(Box::new(Interpreter {
            device: *self,
            plan: plan.clone(),
            stages,
            limits: *limits,
            values: vec![Vec::new(); plan.values.len()],
            states: HashMap::new(),
            speculative: Vec::new(),
        }))
    }
}

/// The address of one position's key and value, or of one op's recurrent state.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StateKey {
    kind: CacheKind,
    /// The page or slot.
    id: u32,
    /// The index of the KV cache, or that of the recurrent op's output value.
    owner: usize,
    /// The position within the page, or 0 for recurrent state.
    offset: usize,
}

/// The state that a recurrent op would have if `accepted` of the latest step's speculative rows were accepted.
struct SpeculativeState {
    key: StateKey,
    accepted: usize,
    state: Vec<f32>,
}

/// The keys and the values of all KV heads at one position.
struct KvEntry<'a> {
    keys: &'a [f32],
    values: &'a [f32],
}

struct Interpreter {
    device: ReferenceDevice,
    plan: Plan,
    stages: Range<usize>,
    limits: Limits,
    values: Vec<Vec<f32>>,
    states: HashMap<StateKey, Vec<f32>>,
    speculative: Vec<SpeculativeState>,
}

impl Segment for Interpreter {
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]> {
        batch.check(&self.limits)?;
        if let Some(value) = self.plan.input_of(self.stages.start) {
            self.values[value.0] = input.to_vec();
        }
        self.speculative.clear();
        let plan = self.plan.clone();
        for (_, op) in plan.ops(self.stages.clone()) {
            self.execute(op, batch);
        }
        Ok(&self.values[self.plan.stages[self.stages.end - 1].output.0])
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        let states: Vec<_> = match edit {
            StateEdit::Copy { kind, from, to } => {
                let sources = self.states.iter().filter(|(key, _)| key.kind == kind && key.id == from);
                sources.map(|(&key, state)| (StateKey { id: to, ..key }, state.clone())).collect()
            }
            StateEdit::Accept { slot, rows } => {
                let accepted = self.speculative.iter().filter(|draft| draft.key.id == slot && draft.accepted == rows);
                accepted.map(|draft| (draft.key, draft.state.clone())).collect()
            }
        };
        self.states.extend(states);
        Ok(())
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        self.plan.draft_head.as_ref().map(|head| self.row(head.hidden, row))
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        batch.check_draft()?;
        batch.check(&self.limits)?;
        let head = self.plan.draft_head.clone().ok_or_else(cannot_draft)?;
        for (_, op) in &head.stage.ops {
            self.execute(op, batch);
        }
        Ok([head.stage.output, head.next_hidden].map(|value| &self.values[value.0][..]))
    }
}

impl Interpreter {
    fn execute(&mut self, op: &Op, batch: &Batch) {
        for (output, result) in op.outputs().into_iter().zip(self.evaluate(op, batch)) {
            self.values[output.0] = result;
        }
    }

    fn row(&self, value: Value, row: usize) -> &[f32] {
        let width = self.plan.shape(value).width;
        &self.values[value.0][row * width..][..width]
    }

    /// Computes each of an op's outputs.
    fn evaluate(&mut self, op: &Op, batch: &Batch) -> Vec<Vec<f32>> {
        let mut result = Vec::new();
        match op {
            Op::Embed { table, .. } => {
                result.resize(batch.tokens().len() * table.columns(), 0.0);
                for (index, row) in result.chunks_mut(table.columns()).enumerate() {
                    let token = batch.tokens()[index] as usize;
                    table.dtype().dequantize(table.row(token, &mut vec![0; table.row_bytes()]), row);
                    for value in &mut *row {
                        *value *= table.scale();
                    }
                    if let Some(input_embed) = batch.input_embed_for(index, row.len()) {
                        row.copy_from_slice(input_embed);
                    }
                }
            }
            Op::InputEmbeds { output } => {
                let shape = self.plan.shape(*output);
                let zeros = vec![0.0; shape.width];
                for row in 0..batch.count(shape.rows) {
                    result.extend(batch.input_embeds(row, shape.width).unwrap_or(&zeros));
                }
            }
            Op::Im2Col { input, conv_shape, output } => {
                let rows = self.values[input.0].chunks(self.plan.shape(*input).width);
                let output_width = self.plan.shape(*output).width;
                result.resize(rows.len() * output_width, 0.0);
                for (row, patches) in rows.zip(result.chunks_mut(output_width)) {
                    conv_shape.im2col(row, patches);
                }
            }
            Op::AddPositions { input, table, .. } => {
                for (span, row) in rows_with_spans(batch) {
                    let values = self.row(*input, row);
                    result.extend(values.iter().zip(&table[span.position(row) * values.len()..]).map(|(x, y)| x + y));
                }
            }
            Op::LayerNorm { input, scale, shift, epsilon, .. } => {
                for row in self.values[input.0].chunks(scale.len()) {
                    let mean = dot(row, &vec![1.0; row.len()]) / row.len() as f32;
                    let centred: Vec<f32> = row.iter().map(|x| x - mean).collect();
                    let root = (dot(&centred, &centred) / row.len() as f32 + epsilon).sqrt();
                    result.extend((0..row.len()).map(|i| centred[i] / root * scale[i] + shift[i]));
                }
            }
            Op::Gelu { input, .. } => result.extend(self.values[input.0].iter().map(|&x| x * normal_cdf(x.into()))),
            Op::Scale { input, factor, .. } => result.extend(self.values[input.0].iter().map(|x| x * factor)),
            Op::SoftCap { input, cap, .. } => {
                result.extend(self.values[input.0].iter().map(|x| cap * (x / cap).tanh()))
            }
            Op::Gate { input, gate, activation, .. } => {
                let gates = &self.values[gate.0];
                let values_per_gate = self.plan.shape(*input).width / self.plan.shape(*gate).width;
                for (i, x) in self.values[input.0].iter().enumerate() {
                    result.push(activate(*activation, gates[i / values_per_gate]) * x);
                }
            }
            Op::RmsNorm { input, scale, epsilon, residual, .. } => {
                for group in self.values[input.0].chunks(scale.len()) {
                    let root = (dot(group, group) / group.len() as f32 + epsilon).sqrt();
                    result.extend(group.iter().zip(scale.iter()).map(|(x, scale)| x / root * scale));
                }
                self.add_residual(&mut result, *residual);
            }
            Op::Linear { input, projections } => {
                let project = |projection: &Projection| {
                    let mut result = self.linear(op, &projection.weights, &self.values[input.0]);
                    self.add_residual(&mut result, projection.residual);
                    result
                };
                return projections.iter().map(project).collect();
            }
            Op::GatedLinear { input, gate, up, activation, .. } => {
                result = self.gated(op, [gate, up], *activation, &self.values[input.0]);
            }
            Op::Moe { input, scores, moe, residual, .. } => {
                for row in 0..batch.count(self.plan.shape(*input).rows) {
                    result.extend(self.moe_row(op, moe, self.row(*input, row), self.row(*scores, row)));
                }
                self.add_residual(&mut result, *residual);
            }
            Op::Rope { input, head_size, rope_config, .. } => {
                for (span, row) in rows_with_spans(batch) {
                    let frequencies = rope_config.frequencies(span.longrope);
                    for head in self.row(*input, row).chunks(*head_size) {
                        result.extend(rotate(head, frequencies, rope_config.attention_scaling, span.position(row)));
                    }
                }
            }
            Op::Attention { query, new_kv, cache, scale, attention_mask, .. } => {
                if let Some(new_kv) = new_kv {
                    self.write_kv(batch, *new_kv, *cache);
                }
                let shape = self.plan.caches[*cache];
                for (span, row) in rows_with_spans(batch) {
                    let end = shape.encoder_rows.unwrap_or(span.end());
                    let mut past = Vec::new();
                    for position in attention_mask.visible_positions(span.position(row), end, shape.window) {
                        let entry = &self.states[&self.kv_key(batch, span, *cache, position)];
                        let (keys, values) = entry.split_at(shape.heads * shape.head_size);
                        past.push(KvEntry { keys, values });
                    }
                    result.extend(attend(self.row(*query, row), &past, shape.head_size, *scale));
                }
            }
            Op::KvWrite { new_kv, cache } => self.write_kv(batch, *new_kv, *cache),
            Op::TokenShift { input, output } => {
                result = self.scan(batch, *output, self.plan.shape(*input).width, |this, row, past| {
                    std::mem::replace(past, this.row(*input, row).to_vec())
                });
            }
            Op::CausalConv1d { input, taps, output } => {
                let width = self.plan.shape(*input).width;
                result = self.scan(batch, *output, taps.len() - width, |this, row, past| {
                    past.extend(this.row(*input, row));
                    let sum = |column| past.iter().zip(&**taps).skip(column).step_by(width).map(|(x, w)| x * w).sum();
                    let sums = (0..width).map(|column| activate(Activation::Silu, sum(column))).collect();
                    past.drain(..width);
                    sums
                });
            }
            Op::GatedDeltaNet { inputs, delta_net, output } => {
                let len = delta_net.key_size * self.plan.shape(*output).width;
                result = self.scan(batch, *output, len, |this, row, state| {
                    delta_rule_step(delta_net, state, inputs.map(|value| this.row(value, row)))
                });
            }
            Op::Concat { inputs, output } => {
                let rows = 0..batch.count(self.plan.shape(*output).rows);
                result.extend(rows.flat_map(|row| inputs.map(|value| self.row(value, row))).flatten());
            }
            Op::SelectColumns { input, start, output } => {
                let rows = self.values[input.0].chunks(self.plan.shape(*input).width);
                result.extend(rows.flat_map(|row| &row[*start..][..self.plan.shape(*output).width]));
            }
            Op::SelectRows { input, .. } => {
                result.extend(batch.output_rows().iter().flat_map(|&row| self.row(*input, row)))
            }
        }
        vec![result]
    }

    fn add_residual(&self, result: &mut [f32], residual: Option<Value>) {
        let Some(residual) = residual else { return };
        for (y, x) in result.iter_mut().zip(&self.values[residual.0]) {
            *y += x;
        }
    }

    fn kv_key(&self, batch: &Batch, span: &Span, cache: usize, position: usize) -> StateKey {
        let shape = self.plan.caches[cache];
        let page_size = shape.encoder_rows.unwrap_or(PAGE_SIZE);
        let kind = shape.kind();
        let id = batch.block_table(span, kind)[position / page_size];
        StateKey { kind, id, owner: cache, offset: position % page_size }
    }

    fn write_kv(&mut self, batch: &Batch, pair: [Value; 2], cache: usize) {
        for span in batch.spans() {
            for (position, row) in span.kv_writes(self.plan.caches[cache]) {
                self.states.insert(self.kv_key(batch, span, cache, position), pair.map(|x| self.row(x, row)).concat());
            }
        }
    }

    /// Runs a recurrent op. `step` maps a row and the op's state to an output row, and updates the state, which starts
    /// as `len` zeros.
    fn scan(
        &mut self,
        batch: &Batch,
        output: Value,
        len: usize,
        step: impl Fn(&Self, usize, &mut Vec<f32>) -> Vec<f32>,
    ) -> Vec<f32> {
        let mut result = Vec::new();
        for span in batch.spans() {
            let key = StateKey { kind: CacheKind::Slots, id: span.slot, owner: output.0, offset: 0 };
            let [committed, speculative] = span.committed_and_speculative();
            let mut state = self.states.remove(&key).filter(|_| span.start > 0).unwrap_or_else(|| vec![0.0; len]);
            for row in committed {
                result.extend(step(self, row, &mut state));
            }
            self.states.insert(key, state.clone());
            for (accepted, row) in (1..).zip(speculative) {
                result.extend(step(self, row, &mut state));
                self.speculative.push(SpeculativeState { key, accepted, state: state.clone() });
            }
        }
        result
    }

    fn gated(&self, op: &Op, [gate, up]: [&LinearWeights; 2], activation: Activation, input: &[f32]) -> Vec<f32> {
        let pairs = self.linear(op, gate, input).into_iter().zip(self.linear(op, up, input));
        pairs.map(|(gate, up)| activate(activation, gate) * up).collect()
    }

    fn moe_row(&self, op: &Op, moe: &Moe, input: &[f32], scores: &[f32]) -> Vec<f32> {
        let mut ranked: Vec<usize> = (0..scores.len()).collect();
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let share = |&expert: &usize| (scores[expert] - scores[ranked[0]]).exp();
        let softmax_len = if moe.norm_topk_prob { moe.top_k } else { scores.len() };
        let total: f32 = ranked[..softmax_len].iter().map(share).sum();
        let mut sums = vec![0.0; input.len()];
        for index in &ranked[..moe.top_k] {
            let expert = &moe.experts[*index];
            let weight = share(index) / total * moe.scales[*index];
            let hidden = self.gated(op, [&expert.gate, &expert.up], moe.activation, input);
            for (sum, y) in sums.iter_mut().zip(self.linear(op, &expert.down, &hidden)) {
                *sum += weight * y;
            }
        }
        sums
    }

    fn linear(&self, op: &Op, layer: &LinearWeights, input: &[f32]) -> Vec<f32> {
        let mut input = input.to_vec();
        let mut weights = layer.weight.to_f32();
        let columns = layer.weight.columns();
        // The inputs are rounded in the blocks that the kernels see.
        if let Some(order) = layer.weight.column_order() {
            let reorder = |row: &[f32]| Vec::from_iter(order.iter().map(|&column| row[column as usize]));
            input = input.chunks(columns).flat_map(reorder).collect();
            weights = weights.chunks(columns).flat_map(reorder).collect();
        }
        if let Some(round) = self.device.round_input {
            round(op, &layer.weight, &mut input);
        }
        let bias = |output: usize| layer.bias.as_ref().map_or(0.0, |bias| bias[output]);
        input
            .chunks(columns)
            .flat_map(|x| weights.chunks(columns).enumerate().map(move |(i, w)| dot(w, x) + bias(i)))
            .collect()
    }
}

/// Each row of a batch, with the span that contains it.
fn rows_with_spans(batch: &Batch) -> impl Iterator<Item = (&Span, usize)> {
    batch.spans().iter().flat_map(|span| span.rows.clone().map(move |row| (span, row)))
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

/// The standard normal distribution function, as ½ + φ(x) × (x + x³/3 + x⁵/15 + …). It is flat past ±8.
fn normal_cdf(x: f64) -> f32 {
    let x = x.clamp(-8.0, 8.0);
    let terms = (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    (0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()) as f32
}

fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::GeluTanh => {
            x / 2.0 * (1.0 + (std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
        }
    }
}

/// Advances a gated delta net by one token. `state` holds each head's matrix, column by column.
fn delta_rule_step(
    delta_net: &GatedDeltaNet,
    state: &mut [f32],
    [query, key, value, decay, beta]: [&[f32]; 5],
) -> Vec<f32> {
    let GatedDeltaNet { key_size, value_size, key_heads, rates, biases } = delta_net;
    let step = |(index, column): (usize, &mut [f32])| {
        let head = index / value_size;
        let [query, key] = [query, key].map(|heads| &heads[key_heads[head] * key_size..][..*key_size]);
        let kept = (f64::from(rates[head]) * f64::from(decay[head] + biases[head]).exp().ln_1p()).exp() as f32;
        for x in column.iter_mut() {
            *x *= kept;
        }
        let change = activate(Activation::Sigmoid, beta[head]) * (value[index] - dot(column, key));
        for (x, key) in column.iter_mut().zip(key) {
            *x += key * change;
        }
        dot(column, query)
    };
    state.chunks_mut(*key_size).enumerate().map(step).collect()
}

fn rotate(head: &[f32], frequencies: &[f32], attention_scaling: f32, position: usize) -> Vec<f32> {
    let mut rotated = head.to_vec();
    for (i, frequency) in frequencies.iter().enumerate() {
        let j = i + frequencies.len();
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        rotated[i] = attention_scaling * (head[i] * cos - head[j] * sin);
        rotated[j] = attention_scaling * (head[j] * cos + head[i] * sin);
    }
    rotated
}

/// Attention for all the query heads of one token. Under GQA, consecutive query heads share a KV head.
fn attend(queries: &[f32], past: &[KvEntry], head_size: usize, scale: f32) -> Vec<f32> {
    let Some(first) = past.first() else { return vec![0.0; queries.len()] };
    let heads_per_kv_head = queries.len() / first.keys.len();
    let mut result = Vec::new();
    for (head, query) in queries.chunks(head_size).enumerate() {
        let kv_start = head / heads_per_kv_head * head_size;
        let scores: Vec<f32> = past.iter().map(|entry| dot(query, &entry.keys[kv_start..]) * scale).collect();
        let largest = scores.iter().copied().fold(f32::MIN, f32::max);
        let weights: Vec<f64> = scores.iter().map(|score| f64::from(score - largest).exp()).collect();
        let total: f64 = weights.iter().sum();
        for i in kv_start..kv_start + head_size {
            let sum: f64 = past.iter().zip(&weights).map(|(entry, weight)| f64::from(entry.values[i]) * weight).sum();
            result.push((sum / total) as f32);
        }
    }
    result
}
