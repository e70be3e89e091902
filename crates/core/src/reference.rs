//! The scalar device: each op written as its definition, with f64 sums and no thought for speed.

use std::{collections::HashMap, ops::Range};

use crate::{
    Activation, Batch, CacheKind, Device, GatedDeltaNet, Limits, LinearWeights, Moe, Op, PAGE_SIZE, Plan, Projection,
    Result, Segment, Span, StateEdit, Value, Weight, cannot_draft,
};

type Rounding = fn(&Op, &Weight, &mut [f32]);

/// The device that others are tested against.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReferenceDevice {
    /// Rounds the input of one of an op's weights as some kernels do. They can then be held to a tolerance that is
    /// tight enough to show a single wrong bit.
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
            cells: HashMap::new(),
            speculative: Vec::new(),
        }))
    }
}

/// A page or slot, then a cache and a position in the page, or the output of a recurrent op and 0.
type Cell = ((CacheKind, u32), usize, usize);

struct Interpreter {
    device: ReferenceDevice,
    plan: Plan,
    stages: Range<usize>,
    limits: Limits,
    values: Vec<Vec<f32>>,
    cells: HashMap<Cell, Vec<f32>>,
    /// What a recurrent op's cell would hold after so many of the latest step's tentative rows.
    speculative: Vec<(Cell, usize, Vec<f32>)>,
}

impl Segment for Interpreter {
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]> {
        batch.check(&self.limits)?;
        if let Some(value) = self.plan.input_of(self.stages.start) {
            self.values[value.0] = input.to_vec();
        }
        self.speculative.clear();
        self.plan.clone().ops(self.stages.clone()).for_each(|(_, op)| self.execute(op, batch));
        Ok(&self.values[self.plan.stages[self.stages.end - 1].output.0])
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        let cells: Vec<_> = match edit {
            StateEdit::Copy { kind, from, to } => {
                let copies = self.cells.iter().filter(|((place, ..), _)| *place == (kind, from));
                copies.map(|(&(_, owner, offset), cell)| (((kind, to), owner, offset), cell.clone())).collect()
            }
            StateEdit::Keep { slot, rows } => {
                let kept = self.speculative.iter().filter(|(cell, count, _)| (cell.0.1, *count) == (slot, rows));
                kept.map(|(cell, _, state)| (*cell, state.clone())).collect()
            }
        };
        self.cells.extend(cells);
        Ok(())
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        self.plan.draft_head.as_ref().map(|head| self.row(head.hidden, row))
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        batch.check_draft()?;
        batch.check(&self.limits)?;
        let head = self.plan.draft_head.clone().ok_or_else(cannot_draft)?;
        head.stage.ops.iter().for_each(|(_, op)| self.execute(op, batch));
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

    fn evaluate(&mut self, op: &Op, batch: &Batch) -> Vec<Vec<f32>> {
        let mut result = Vec::new();
        match op {
            Op::Embed { table, .. } => {
                result.resize(batch.tokens().len() * table.columns(), 0.0);
                for (index, (&token, row)) in batch.tokens().iter().zip(result.chunks_mut(table.columns())).enumerate()
                {
                    table.dtype().dequantize(table.row(token as usize, &mut vec![0; table.row_bytes()]), row);
                    batch
                        .replacement(index, row.len())
                        .into_iter()
                        .for_each(|input_embeds| row.copy_from_slice(input_embeds));
                }
            }
            Op::InputEmbeds { output } => {
                let (shape, zeros) = (self.plan.shape(*output), vec![0.0; self.plan.shape(*output).width]);
                result.extend(
                    (0..batch.count(shape.rows)).flat_map(|row| batch.input_embeds(row, shape.width).unwrap_or(&zeros)),
                );
            }
            Op::Im2Col { input, conv_shape, output } => {
                let [from, to] = [input, output].map(|value| self.plan.shape(*value).width);
                result.resize(self.values[input.0].len() / from * to, 0.0);
                self.values[input.0]
                    .chunks(from)
                    .zip(result.chunks_mut(to))
                    .for_each(|(row, patches)| conv_shape.im2col(row, patches));
            }
            Op::AddPositions { input, table, .. } => {
                for (span, row) in batch.spans().iter().flat_map(|span| span.rows.clone().map(move |row| (span, row))) {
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
            Op::Gelu { input, .. } => result.extend(self.values[input.0].iter().map(|&x| x * normal_below(x.into()))),
            Op::Scale { input, factor, .. } => result.extend(self.values[input.0].iter().map(|x| x * factor)),
            Op::SoftCap { input, cap, .. } => {
                result.extend(self.values[input.0].iter().map(|x| cap * (x / cap).tanh()))
            }
            Op::Gate { input, gate, activation, .. } => {
                let (gates, served) =
                    (&self.values[gate.0], self.plan.shape(*input).width / self.plan.shape(*gate).width);
                result.extend(
                    (0..).zip(&self.values[input.0]).map(|(i, x)| activate(*activation, gates[i / served]) * x),
                );
            }
            Op::Norm { input, scale, epsilon, residual, .. } => {
                for group in self.values[input.0].chunks(scale.len()) {
                    let root = (dot(group, group) / group.len() as f32 + epsilon).sqrt();
                    result.extend(group.iter().zip(scale.iter()).map(|(x, scale)| x / root * scale));
                }
                self.add(&mut result, *residual);
            }
            Op::Linear { input, projections } => {
                let project = |projection: &Projection| {
                    let mut result = self.apply(op, &projection.map, &self.values[input.0]);
                    self.add(&mut result, projection.residual);
                    result
                };
                return projections.iter().map(project).collect();
            }
            Op::GatedLinear { input, gate, up, activation, .. } => {
                result = self.gated(op, [gate, up], *activation, &self.values[input.0]);
            }
            Op::Experts { input, scores, moe, residual, .. } => {
                for row in 0..batch.count(self.plan.shape(*input).rows) {
                    result.extend(self.mix(op, moe, self.row(*input, row), self.row(*scores, row)));
                }
                self.add(&mut result, *residual);
            }
            Op::Rope { input, head_size, rope_config, .. } => {
                for (span, row) in batch.spans().iter().flat_map(|span| span.rows.clone().map(move |row| (span, row))) {
                    for head in self.row(*input, row).chunks(*head_size) {
                        result.extend(rotate(
                            head,
                            rope_config.frequencies(span.longrope),
                            rope_config.gain,
                            span.position(row),
                        ));
                    }
                }
            }
            Op::Attention { query, stored, cache, scale, attention_mask, .. } => {
                let shape = self.plan.caches[*cache];
                stored.iter().for_each(|&stored| self.kind(batch, stored, *cache));
                for span in batch.spans() {
                    for row in span.rows.clone() {
                        let seen = attention_mask.seen(
                            span.position(row),
                            shape.encoder_rows.unwrap_or(span.end()),
                            shape.window,
                        );
                        let cells = seen.map(|at| &self.cells[&self.cell(batch, span, *cache, at)]);
                        let past = cells.map(|cell| cell.split_at(shape.heads * shape.head_size).into());
                        result.extend(attend(
                            self.row(*query, row),
                            &past.collect::<Vec<_>>(),
                            shape.head_size,
                            *scale,
                        ));
                    }
                }
            }
            Op::KvWrite { stored, cache } => self.kind(batch, *stored, *cache),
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
            Op::DeltaRule { inputs, delta_net, output } => {
                let len = delta_net.key_size * self.plan.shape(*output).width;
                result = self.scan(batch, *output, len, |this, row, state| {
                    recur(delta_net, state, inputs.map(|value| this.row(value, row)))
                });
            }
            Op::Join { inputs, output } => {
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

    fn add(&self, result: &mut [f32], residual: Option<Value>) {
        result.iter_mut().zip(residual.iter().flat_map(|value| &self.values[value.0])).for_each(|(y, x)| *y += x);
    }

    fn cell(&self, batch: &Batch, span: &Span, cache: usize, position: usize) -> Cell {
        let shape = self.plan.caches[cache];
        let page_size = shape.encoder_rows.unwrap_or(PAGE_SIZE);
        ((shape.kind(), batch.table(span, shape.kind())[position / page_size]), cache, position % page_size)
    }

    fn kind(&mut self, batch: &Batch, pair: [Value; 2], cache: usize) {
        for span in batch.spans() {
            for (position, row) in span.stored(self.plan.caches[cache]) {
                self.cells.insert(self.cell(batch, span, cache, position), pair.map(|x| self.row(x, row)).concat());
            }
        }
    }

    /// Gathers what `step` makes of each row and of the op's state in its slot, which starts as `len` zeros.
    fn scan(
        &mut self,
        batch: &Batch,
        output: Value,
        len: usize,
        step: impl Fn(&Self, usize, &mut Vec<f32>) -> Vec<f32>,
    ) -> Vec<f32> {
        let mut result = Vec::new();
        for span in batch.spans() {
            let (cell, [committed, speculative]) =
                (((CacheKind::Slots, span.slot), output.0, 0), span.committed_and_speculative());
            let mut state = self.cells.remove(&cell).filter(|_| span.start > 0).unwrap_or_else(|| vec![0.0; len]);
            committed.for_each(|row| result.extend(step(self, row, &mut state)));
            self.cells.insert(cell, state.clone());
            for (count, row) in (1..).zip(speculative) {
                result.extend(step(self, row, &mut state));
                self.speculative.push((cell, count, state.clone()));
            }
        }
        result
    }

    fn gated(&self, op: &Op, [gate, up]: [&LinearWeights; 2], activation: Activation, input: &[f32]) -> Vec<f32> {
        let pairs = self.apply(op, gate, input).into_iter().zip(self.apply(op, up, input));
        pairs.map(|(gate, up)| activate(activation, gate) * up).collect()
    }

    fn mix(&self, op: &Op, moe: &Moe, input: &[f32], scores: &[f32]) -> Vec<f32> {
        let mut ranked: Vec<usize> = (0..scores.len()).collect();
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let share = |&expert: &usize| (scores[expert] - scores[ranked[0]]).exp();
        let total: f32 = ranked[..if moe.norm_topk_prob { moe.top_k } else { scores.len() }].iter().map(share).sum();
        let mut sums = vec![0.0; input.len()];
        for index in &ranked[..moe.top_k] {
            let (expert, weight) = (&moe.experts[*index], share(index) / total * moe.scales[*index]);
            let hidden = self.gated(op, [&expert.gate, &expert.up], moe.activation, input);
            sums.iter_mut().zip(self.apply(op, &expert.down, &hidden)).for_each(|(sum, y)| *sum += weight * y);
        }
        sums
    }

    fn apply(&self, op: &Op, map: &LinearWeights, input: &[f32]) -> Vec<f32> {
        let mut input = input.to_vec();
        if let Some(round) = self.device.round_input {
            round(op, &map.weight, &mut input);
        }
        let (weights, columns) = (map.weight.to_f32(), map.weight.columns());
        let bias = |output: usize| map.bias.as_ref().map_or(0.0, |bias| bias[output]);
        input
            .chunks(columns)
            .flat_map(|x| weights.chunks(columns).enumerate().map(move |(i, w)| dot(w, x) + bias(i)))
            .collect()
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

/// The standard normal distribution function, as ½ + φ(x) × (x + x³/3 + x⁵/15 + …). It is flat past ±8.
fn normal_below(x: f64) -> f32 {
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

/// Moves a recurrence on by one token. `state` holds each column of each head's matrix in turn.
fn recur(delta_net: &GatedDeltaNet, state: &mut [f32], [query, key, value, decay, strength]: [&[f32]; 5]) -> Vec<f32> {
    let GatedDeltaNet { key_size, value_size, key_heads, rates, biases } = delta_net;
    let step = |(index, column): (usize, &mut [f32])| {
        let head = index / value_size;
        let [query, key] = [query, key].map(|heads| &heads[key_heads[head] * key_size..][..*key_size]);
        let kept = (f64::from(rates[head]) * f64::from(decay[head] + biases[head]).exp().ln_1p()).exp() as f32;
        column.iter_mut().for_each(|x| *x *= kept);
        let change = activate(Activation::Sigmoid, strength[head]) * (value[index] - dot(column, key));
        column.iter_mut().zip(key).for_each(|(x, key)| *x += key * change);
        dot(column, query)
    };
    state.chunks_mut(*key_size).enumerate().map(step).collect()
}

fn rotate(head: &[f32], frequencies: &[f32], gain: f32, position: usize) -> Vec<f32> {
    let mut turned = head.to_vec();
    for (i, frequency) in frequencies.iter().enumerate() {
        let (j, (sin, cos)) = (i + frequencies.len(), (position as f32 * frequency).sin_cos());
        (turned[i], turned[j]) = (gain * (head[i] * cos - head[j] * sin), gain * (head[j] * cos + head[i] * sin));
    }
    turned
}

fn attend(queries: &[f32], past: &[[&[f32]; 2]], head_size: usize, scale: f32) -> Vec<f32> {
    let Some([keys, _]) = past.first() else { return vec![0.0; queries.len()] };
    let group = queries.len() / keys.len();
    let mut result = Vec::new();
    for (head, query) in queries.chunks(head_size).enumerate() {
        let shared = head / group * head_size;
        let scores: Vec<f32> = past.iter().map(|[key, _]| dot(query, &key[shared..]) * scale).collect();
        let largest = scores.iter().copied().fold(f32::MIN, f32::max);
        let shares: Vec<f64> = scores.iter().map(|score| f64::from(score - largest).exp()).collect();
        let total: f64 = shares.iter().sum();
        let mix =
            |i: usize| past.iter().zip(&shares).map(|([_, value], share)| f64::from(value[i]) * share).sum::<f64>();
        result.extend((shared..shared + head_size).map(|i| (mix(i) / total) as f32));
    }
    result
}
