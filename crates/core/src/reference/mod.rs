//! The scalar reference device. Each op is written as its definition, with f64 sums and no regard for speed.

mod formulas;

use std::{collections::HashMap, ops::Range};

use crate::{
    Activation, Batch, CacheKind, Device, Limits, LinearWeights, Moe, Op, PAGE_SIZE, Plan, Projection, Result, Segment,
    SelectedBlocks, Span, StateEdit, Value, Weight, cannot_draft,
};
use formulas::{
    KvEntry, activate, attend, delta_rule_step, dot, gated, normal_cdf, rms_norm, rotate, route, select_blocks,
    selective_scan_step,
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
    owner: Owner,
    /// The position within the page, or 0 for recurrent state.
    offset: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    /// The KV cache of this index.
    Cache(usize),
    /// The op that has this output.
    Op(Value),
}

/// The state that a recurrent op would have if `accepted` of the latest step's speculative rows were accepted.
struct SpeculativeState {
    key: StateKey,
    accepted: usize,
    state: Vec<f32>,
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
        batch.check_trees(self.verifies_trees())?;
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
            StateEdit::Move { kind, from, to } => {
                let is_source = |key: &StateKey| key.kind == kind && key.id == from.page && key.offset == from.offset;
                let sources = self.states.iter().filter(|(key, _)| is_source(key));
                sources
                    .map(|(&key, state)| (StateKey { id: to.page, offset: to.offset, ..key }, state.clone()))
                    .collect()
            }
        };
        self.states.extend(states);
        Ok(())
    }

    fn verifies_trees(&self) -> bool {
        self.plan.allows_trees()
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
                }
            }
            Op::MergeEmbeds { input, start, adds, .. } => {
                for (_, row) in rows_with_spans(batch) {
                    let values = self.row(*input, row);
                    match batch.input_embed_for(row, self.limits.input_embed_width) {
                        Some(embed) if *adds => result.extend(values.iter().zip(&embed[*start..]).map(|(x, y)| x + y)),
                        Some(embed) => result.extend(&embed[*start..][..values.len()]),
                        None => result.extend(values),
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
            Op::AddTokenType { input, embedding, .. } => {
                for (_, row) in rows_with_spans(batch) {
                    let token_type = if batch.is_in_second_text(row) { 1.0 } else { 0.0 };
                    result.extend(self.row(*input, row).iter().zip(&embedding[..]).map(|(x, y)| x + token_type * y));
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
            Op::GeluTanh { input, .. } => {
                result.extend(self.values[input.0].iter().map(|&x| gated(Activation::GeluTanh, x, 1.0)));
            }
            Op::Clamp { input, min, max, .. } => {
                result.extend(self.values[input.0].iter().map(|x| x.max(*min).min(*max)));
            }
            Op::Scale { input, factor, .. } => result.extend(self.values[input.0].iter().map(|x| x * factor)),
            Op::SoftCap { input, cap, .. } => {
                result.extend(self.values[input.0].iter().map(|x| cap * (x / cap).tanh()))
            }
            Op::Gate { input, gate, activation, .. } => {
                let gates = &self.values[gate.0];
                let values_per_gate = self.plan.shape(*input).width / self.plan.shape(*gate).width;
                for (i, x) in self.values[input.0].iter().enumerate() {
                    result.push(gated(*activation, gates[i / values_per_gate], *x));
                }
            }
            Op::RmsNorm { input, scale, epsilon, residual, .. } => {
                for group in self.values[input.0].chunks(scale.len()) {
                    result.extend(rms_norm(group, scale, *epsilon));
                }
                self.add_residual(&mut result, *residual);
            }
            Op::GroupedRmsNorm { input, scale, groups, epsilon, .. } => {
                let len = scale.len() / groups;
                for (group, scale) in self.values[input.0].chunks(len).zip(scale.chunks(len).cycle()) {
                    result.extend(rms_norm(group, scale, *epsilon));
                }
            }
            Op::HeadLinear { input, weights, .. } => {
                let heads = self.values[input.0].chunks(weights[0].weight.columns());
                for (head, weights) in heads.zip(weights.iter().cycle()) {
                    result.extend(self.linear(op, weights, head));
                }
            }
            Op::Linear { input, projections } => {
                let project = |projection: &Projection| {
                    let mut result = self.adapted_linear(op, &projection.weights, *input, batch);
                    self.add_residual(&mut result, projection.residual);
                    result
                };
                return projections.iter().map(project).collect();
            }
            Op::GatedLinear { input, gate, up, activation, .. } => {
                let [gates, ups] = [gate, up].map(|layer| self.adapted_linear(op, layer, *input, batch));
                result.extend(gates.into_iter().zip(ups).map(|(gate, up)| gated(*activation, gate, up)));
            }
            Op::Moe { input, scores, moe, residual, .. } => {
                for row in 0..batch.count(self.plan.shape(*input).rows) {
                    result.extend(self.moe_row(op, moe, self.row(*input, row), self.row(*scores, row)));
                }
                self.add_residual(&mut result, *residual);
            }
            Op::Rope { input, head_size, rope_config, .. } => {
                for (_, row) in rows_with_spans(batch) {
                    for head in self.row(*input, row).chunks(*head_size) {
                        result.extend(rotate(head, rope_config, batch, row));
                    }
                }
            }
            Op::Attention { query, new_kv, cache, scale, attention_mask, options, .. } => {
                if let Some(new_kv) = new_kv {
                    self.write_kv(batch, *new_kv, *cache);
                }
                let shape = self.plan.caches[*cache];
                for (span, row) in rows_with_spans(batch) {
                    let end = shape.encoder_rows.unwrap_or(span.end());
                    let mut past = Vec::new();
                    for position in attention_mask.visible_positions(span, row, end, shape.window) {
                        if options.selected_blocks.is_some_and(|blocks| !self.is_selected(blocks, span, row, position))
                        {
                            continue;
                        }
                        let displaced = span.displaced(row).find(|&(own, _)| own == position);
                        let stored_at = displaced.map_or(position, |(_, stored_at)| stored_at);
                        let entry = &self.states[&self.kv_key(batch, span, *cache, stored_at)];
                        let (keys, values) = entry.split_at(shape.heads * shape.head_size);
                        past.push(KvEntry { keys, values, offset: position as isize - span.position(row) as isize });
                    }
                    result.extend(attend(self.row(*query, row), &past, &shape, *scale, options));
                }
            }
            Op::Indexer { query, key, block_len, output } => {
                for (span, row) in rows_with_spans(batch) {
                    let pages = batch.block_table(span, CacheKind::Pages);
                    let key_at = |position: usize| StateKey {
                        kind: CacheKind::Pages,
                        id: pages[position / PAGE_SIZE],
                        owner: Owner::Op(*output),
                        offset: position % PAGE_SIZE,
                    };
                    self.states.insert(key_at(span.position(row)), self.row(*key, row).to_vec());
                    let block_ends = (block_len - 1..=span.position(row)).step_by(*block_len);
                    let keys = Vec::from_iter(block_ends.map(|position| &self.states[&key_at(position)][..]));
                    result.extend(select_blocks(self.row(*query, row), &keys, self.plan.shape(*output).width));
                }
            }
            Op::KvWrite { new_kv, cache } => self.write_kv(batch, *new_kv, *cache),
            Op::TokenShift { input, output } => {
                result = self.scan(batch, *output, self.plan.shape(*input).width, |this, row, past| {
                    std::mem::replace(past, this.row(*input, row).to_vec())
                });
            }
            Op::CausalConv1d { input, conv, output } => {
                let width = self.plan.shape(*input).width;
                let activation = if conv.has_silu { Activation::Silu } else { Activation::Identity };
                result = self.scan(batch, *output, conv.taps.len() - width, |this, row, past| {
                    past.extend(this.row(*input, row));
                    let convolve = |column: usize| {
                        let products = past.iter().zip(&conv.taps).skip(column).step_by(width).map(|(x, w)| x * w);
                        let bias = conv.bias.as_ref().map_or(0.0, |bias| bias[column]);
                        activate(activation, products.sum::<f32>() + bias)
                    };
                    let sums = (0..width).map(convolve).collect();
                    past.drain(..width);
                    sums
                });
            }
            Op::Mamba2 { inputs, mamba, output } => {
                let len = mamba.state_size * self.plan.shape(*output).width;
                result = self.scan(batch, *output, len, |this, row, state| {
                    selective_scan_step(mamba, state, inputs.map(|value| this.row(value, row)))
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
            Op::ConcatHeads { inputs, heads, .. } => {
                let [left, right] =
                    inputs.map(|value| self.values[value.0].chunks(self.plan.shape(value).width / heads));
                result.extend(left.zip(right).flat_map(|(left, right)| left.iter().chain(right)));
            }
            Op::MixStreams { streams, gates, output } => {
                let shape = self.plan.shape(*output);
                let count = self.plan.shape(*streams).width / shape.width;
                for row in 0..batch.count(shape.rows) {
                    let pairs = self.row(*gates, row).iter().zip(self.row(*streams, row));
                    let values = Vec::from_iter(pairs.map(|(&gate, &x)| gated(Activation::Sigmoid, gate, x)));
                    let sum = |column: usize| values[column..].iter().step_by(shape.width).sum::<f32>();
                    result.extend((0..shape.width).map(|column| sum(column) / count as f32));
                }
            }
            Op::AddToStreams { streams, input, gates, .. } => {
                let shape = self.plan.shape(*input);
                for row in 0..batch.count(shape.rows) {
                    for (stream, &gate) in self.row(*streams, row).chunks(shape.width).zip(self.row(*gates, row)) {
                        let pairs = stream.iter().zip(self.row(*input, row));
                        result.extend(pairs.map(|(old, &x)| old + 2.0 * gated(Activation::Sigmoid, gate, x)));
                    }
                }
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

    /// Whether sparse attention lets the query of a row see a position that is not after its own.
    fn is_selected(&self, blocks: SelectedBlocks, span: &Span, row: usize, position: usize) -> bool {
        let block = position / blocks.block_len;
        let is_incomplete = block == (span.position(row) + 1) / blocks.block_len;
        is_incomplete || self.row(blocks.indices, row).contains(&(block as f32))
    }

    fn kv_key(&self, batch: &Batch, span: &Span, cache: usize, position: usize) -> StateKey {
        let shape = self.plan.caches[cache];
        let page_size = shape.encoder_rows.unwrap_or(PAGE_SIZE);
        let kind = shape.kind();
        let id = batch.block_table(span, kind)[position / page_size];
        StateKey { kind, id, owner: Owner::Cache(cache), offset: position % page_size }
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
            let key = StateKey { kind: CacheKind::Slots, id: span.slot, owner: Owner::Op(output), offset: 0 };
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

    fn gated_linear(
        &self,
        op: &Op,
        [gate, up]: [&LinearWeights; 2],
        activation: Activation,
        input: &[f32],
    ) -> Vec<f32> {
        let pairs = self.linear(op, gate, input).into_iter().zip(self.linear(op, up, input));
        pairs.map(|(gate, up)| gated(activation, gate, up)).collect()
    }

    fn moe_row(&self, op: &Op, moe: &Moe, input: &[f32], scores: &[f32]) -> Vec<f32> {
        let mut sums = vec![0.0; input.len()];
        for (index, weight) in route(moe, scores) {
            let expert = &moe.experts[index];
            let gate = expert.gate.as_ref().unwrap_or(&expert.up);
            let hidden = self.gated_linear(op, [gate, &expert.up], moe.activation, input);
            for (sum, y) in sums.iter_mut().zip(self.linear(op, &expert.down, &hidden)) {
                *sum += weight * y;
            }
        }
        sums
    }

    /// A linear layer, with the updates of each row's adapters.
    fn adapted_linear(&self, op: &Op, layer: &LinearWeights, input: Value, batch: &Batch) -> Vec<f32> {
        let mut result = self.linear(op, layer, &self.values[input.0]);
        for lora in &layer.loras {
            let [a, b] = [&lora.a, &lora.b].map(|matrix| Vec::from_iter(matrix.iter().map(|value| value.to_f32())));
            let adapters = batch.adapters_by_row(self.plan.shape(input).rows);
            for (row, _) in adapters.enumerate().filter(|(_, adapters)| adapters.contains(lora.adapter)) {
                let shrunk = Vec::from_iter(a.chunks(lora.columns()).map(|a_row| dot(a_row, self.row(input, row))));
                for (sum, b_row) in result[row * lora.rows()..].iter_mut().zip(b.chunks(lora.rank)) {
                    *sum += lora.scale * dot(b_row, &shrunk);
                }
            }
        }
        result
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
