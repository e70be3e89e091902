//! Lowers each op of a plan to the steps that run it.

use std::{collections::BTreeSet, sync::Arc};

use tokenmill_core::{
    AttentionOptions, CacheKind, Expert, KvCacheShape, LinearWeights, Moe, Op, RopeConfig, Rows, Value, ValueShape,
    Weight,
};

use super::Compiler;
use crate::{
    kernels::VarlenHead,
    ops::{
        attention,
        context::ValueBuffer,
        head_linear::PackedHeads,
        matmul::MAX_TARGETS,
        moe::{MoeSizes, PackedMoe},
        recurrent::RecurrentOp,
        routing::Router,
        rowwise::RowwiseOp,
        sparse::Indexer,
        varlen_attention::PackedVarlen,
    },
    segment::{LinearOutput, RecurrentInput, Step},
    weights::pack::PackedExpert,
};

impl<'a> Compiler<'a> {
    pub(super) fn lower(&mut self, name: &'static str, op: &'a Op) {
        match *op {
            Op::Embed { ref table, output } => {
                let table = self.embedding_table(table);
                self.push_rowwise(name, RowwiseOp::Embed(table), output);
            }
            Op::InputEmbeds { output } => self.push_rowwise(name, RowwiseOp::InputEmbeds, output),
            Op::MergeEmbeds { input, start, adds, output } => {
                let input = self.buffer_of(input);
                let embed_width = self.limits.input_embed_width;
                self.push_rowwise(name, RowwiseOp::MergeEmbeds { input, embed_width, start, adds }, output);
            }
            Op::RmsNorm { input, ref scale, epsilon, residual, output } => {
                let input = self.buffer_of(input);
                let residual = residual.map(|value| self.buffer_of(value));
                self.push_rowwise(name, RowwiseOp::RmsNorm { input, scale: scale.clone(), epsilon, residual }, output);
            }
            Op::GroupedRmsNorm { input, ref scale, groups, epsilon, output } => {
                let input = self.buffer_of(input);
                let op = RowwiseOp::GroupedRmsNorm { input, scale: scale.clone(), groups, epsilon };
                self.push_rowwise(name, op, output);
            }
            Op::LayerNorm { input, ref scale, ref shift, epsilon, output } => {
                let input = self.buffer_of(input);
                let op = RowwiseOp::LayerNorm { input, scale: scale.clone(), shift: shift.clone(), epsilon };
                self.push_rowwise(name, op, output);
            }
            Op::AddPositions { input, ref table, output } => {
                let op = RowwiseOp::AddPositions { input: self.buffer_of(input), table: table.clone() };
                self.push_rowwise(name, op, output);
            }
            Op::AddTokenType { input, ref embedding, output } => {
                let op = RowwiseOp::AddTokenType { input: self.buffer_of(input), embedding: embedding.clone() };
                self.push_rowwise(name, op, output);
            }
            Op::Im2Col { input, conv_shape, output } => {
                let op = RowwiseOp::Im2Col(self.buffer_of(input), conv_shape);
                self.push_rowwise(name, op, output);
            }
            Op::Gelu { input, output } => {
                let op = RowwiseOp::Gelu(self.buffer_of(input));
                self.push_rowwise(name, op, output);
            }
            Op::GeluTanh { input, output } => {
                let op = RowwiseOp::GeluTanh(self.buffer_of(input));
                self.push_rowwise(name, op, output);
            }
            Op::Clamp { input, min, max, output } => {
                let op = RowwiseOp::Clamp { input: self.buffer_of(input), min, max };
                self.push_rowwise(name, op, output);
            }
            Op::Scale { input, factor, output } => {
                let op = RowwiseOp::Scale(self.buffer_of(input), factor);
                self.push_rowwise(name, op, output);
            }
            Op::SoftCap { input, cap, output } => {
                let op = RowwiseOp::SoftCap(self.buffer_of(input), cap);
                self.push_rowwise(name, op, output);
            }
            Op::Gate { input, gate, activation, output } => {
                let op = RowwiseOp::Gate { input: self.buffer_of(input), gate: self.buffer_of(gate), activation };
                self.push_rowwise(name, op, output);
            }
            Op::Rope { input, head_size, ref rope_config, output } => {
                let input = self.buffer_of(input);
                let angles = self.rope_angles(name, rope_config);
                self.push_rowwise(name, RowwiseOp::Rope { input, head_size, angles }, output);
            }
            Op::SelectColumns { input, start, output } => {
                let op = RowwiseOp::SelectColumns(self.buffer_of(input), start);
                self.push_rowwise(name, op, output);
            }
            Op::SelectRows { input, output } => {
                let input = self.buffer_of(input);
                let is_gathered = input.shape.rows == Rows::Output;
                let op = if is_gathered { RowwiseOp::SelectColumns(input, 0) } else { RowwiseOp::SelectRows(input) };
                self.push_rowwise(name, op, output);
            }
            Op::Concat { inputs, output } => {
                let op = RowwiseOp::Join { inputs: inputs.map(|value| self.buffer_of(value)), heads: 1 };
                self.push_rowwise(name, op, output);
            }
            Op::ConcatHeads { inputs, heads, output } => {
                let op = RowwiseOp::Join { inputs: inputs.map(|value| self.buffer_of(value)), heads };
                self.push_rowwise(name, op, output);
            }
            Op::MixStreams { streams, gates, output } => {
                self.reserve_scratch(self.plan.shape(output).width);
                let op = RowwiseOp::MixStreams { streams: self.buffer_of(streams), gates: self.buffer_of(gates) };
                self.push_rowwise(name, op, output);
            }
            Op::AddToStreams { streams, input, gates, output } => {
                let [streams, input, gates] = [streams, input, gates].map(|value| self.buffer_of(value));
                self.push_rowwise(name, RowwiseOp::AddToStreams { streams, input, gates }, output);
            }
            Op::HeadLinear { input, ref weights, output } => self.push_head_linear(name, input, weights, output),
            Op::Linear { input, ref projections } => {
                for projections in projections.chunks(MAX_TARGETS) {
                    let outputs = projections
                        .iter()
                        .map(|projection| {
                            self.linear_output(&projection.weights, None, projection.residual, projection.output)
                        })
                        .collect();
                    self.push_linear(name, input, &projections[0].weights.weight, outputs);
                }
            }
            Op::GatedLinear { input, ref gate, ref up, activation, output } => {
                let output = self.linear_output(up, Some((gate, activation)), None, output);
                self.push_linear(name, input, &up.weight, vec![output]);
            }
            Op::Moe { input, scores, ref moe, residual, output } => {
                let input = self.buffer_of(input);
                let scores = self.buffer_of(scores);
                let residual = residual.map(|value| self.buffer_of(value));
                let moe = self.packed_moe(moe, input.shape);
                let output = self.define(output);
                self.push(name, Step::Moe { input, scores, moe, residual, output });
            }
            Op::Attention {
                query,
                new_kv: Some([key, value]),
                cache,
                scale,
                options: AttentionOptions { varlen: Some(ref varlen), .. },
                output,
                ..
            } => {
                let inputs = [query, key, value].map(|value| self.buffer_of(value));
                let KvCacheShape { heads: kv_heads, head_size, .. } = self.plan.caches[cache];
                let sizes = [inputs[0].shape.width / head_size, kv_heads, head_size];
                let attention = PackedVarlen::new(varlen, sizes, scale, self.limits.context);
                self.reserve_scratch(VarlenHead::scratch_len(head_size));
                let output = self.define(output);
                self.push(name, Step::VarlenAttention { inputs, attention, output });
            }
            Op::Attention { query, new_kv, cache, scale, attention_mask, ref options, output } => {
                if let Some(new_kv) = new_kv {
                    self.push_kv_write("store keys and values", new_kv, cache);
                }
                let placement = self.placement(cache);
                let query = self.buffer_of(query);
                let selected_blocks =
                    options.selected_blocks.map(|blocks| (self.buffer_of(blocks.indices), blocks.block_len));
                self.reserve_scratch(attention::scratch_len(&placement, selected_blocks.is_some()));
                let output = self.define(output);
                let key_width = placement.shape.heads * placement.shape.head_size;
                self.largest_gqa_group = self.largest_gqa_group.max(query.shape.width / key_width);
                let (softcap, sinks) = (options.softcap, options.sinks.clone());
                let step = Step::Attention {
                    query,
                    placement,
                    scale,
                    attention_mask,
                    softcap,
                    sinks,
                    selected_blocks,
                    output,
                };
                self.push(name, step);
            }
            Op::Indexer { query, key, block_len, output } => {
                let [query, key] = [query, key].map(|value| self.buffer_of(value));
                let output = self.define(output);
                let key_size = key.shape.width;
                let place = self.caches[CacheKind::Pages as usize].place_floats(Indexer::page_len(block_len, key_size));
                let indexer = Indexer { block_len, key_size, count: output.shape.width, place };
                self.reserve_scratch(indexer.scratch_len(self.limits.context));
                self.push(name, Step::Indexer { query, key, indexer, output });
            }
            Op::KvWrite { new_kv, cache } => self.push_kv_write(name, new_kv, cache),
            Op::TokenShift { input, output } => self.push_recurrent(name, RecurrentOp::TokenShift, &[input], output),
            Op::CausalConv1d { input, ref conv, output } => {
                self.push_recurrent(name, RecurrentOp::CausalConv1d(conv.clone()), &[input], output)
            }
            Op::Mamba2 { ref inputs, ref mamba, output } => {
                self.push_recurrent(name, RecurrentOp::Mamba2(mamba.clone()), inputs, output)
            }
            Op::GatedDeltaNet { ref inputs, ref delta_net, output } => {
                self.push_recurrent(name, RecurrentOp::DeltaRule(delta_net.clone()), inputs, output)
            }
        }
    }

    fn push_rowwise(&mut self, name: &'static str, op: RowwiseOp, output: Value) {
        let output = self.define(output);
        self.push(name, Step::Rowwise { op, output });
    }

    fn push_kv_write(&mut self, name: &'static str, new_kv: [Value; 2], cache: usize) {
        let [keys, values] = new_kv.map(|value| self.live[&value]);
        let placement = self.placement(cache);
        self.push(name, Step::KvWrite { keys, values, placement });
    }

    fn push_recurrent(&mut self, name: &'static str, op: RecurrentOp, values: &[Value], output: Value) {
        let mut inputs = Vec::new();
        for &value in values {
            let buffer = self.buffer_of(value);
            inputs.push(RecurrentInput { buffer, log_column: self.replay_widths.inputs });
            self.replay_widths.inputs += buffer.shape.width;
        }
        let output = self.define(output);
        let state = self.caches[CacheKind::Slots as usize].place_floats(op.state_len(output.shape.width));
        self.replay_widths.output = self.replay_widths.output.max(output.shape.width);
        self.reserve_scratch(op.scratch_len());
        self.push(name, Step::Recurrent { op, inputs, state, output });
    }

    /// `weight` is any of the weights of `outputs`.
    fn push_linear(&mut self, name: &'static str, input: Value, weight: &Weight, outputs: Vec<LinearOutput>) {
        let columns = weight.columns();
        let mut input = self.buffer_of(input);
        if let Some(order) = weight.column_order() {
            let output = self.allocate(input.shape);
            self.gathered.push(output.buffer);
            self.push(name, Step::Rowwise { op: RowwiseOp::ReorderColumns(input, order.clone()), output });
            input = output;
        }
        let rows = self.limits.capacity(input.shape.rows) * (input.shape.width / columns);
        self.largest_input = self.largest_input.max(rows * columns.next_multiple_of(32));
        self.push(name, Step::Linear { input, columns, outputs });
    }

    fn push_head_linear(&mut self, name: &'static str, input: Value, weights: &[LinearWeights], output: Value) {
        let input = self.buffer_of(input);
        let sorted = self.allocate(input.shape);
        self.gathered.push(sorted.buffer);
        let output = self.define(output);
        let heads = PackedHeads {
            linears: weights.iter().map(|linear| self.packed_linear(linear)).collect(),
            dtypes: Vec::from_iter(BTreeSet::from_iter(weights.iter().map(|linear| linear.weight.dtype()))),
            columns: weights[0].weight.columns(),
        };
        let rows = self.limits.capacity(input.shape.rows);
        self.largest_input = self.largest_input.max(rows * weights.len() * heads.columns.next_multiple_of(32));
        self.head_group_count = self.head_group_count.max(heads.group_count(rows));
        self.push(name, Step::HeadLinear { input, sorted, heads, output });
    }

    fn packed_moe(&mut self, moe: &Moe, input: ValueShape) -> PackedMoe {
        let &Moe { ref experts, top_k, activation, .. } = moe;
        let router = Router::of(moe);
        self.reserve_scratch(router.scratch_len());
        let choices = self.limits.capacity(input.rows) * top_k;
        let hidden = experts[0].up.weight.rows();
        let mut linears = experts.iter().flat_map(Expert::linears);
        let reordered = if linears.any(|linear| linear.weight.column_order().is_some()) { hidden } else { 0 };
        self.moe_sizes.include(MoeSizes { choices, experts: experts.len(), width: input.width, hidden, reordered });
        self.largest_input = self.largest_input.max(choices * input.width.max(hidden).next_multiple_of(32));

        let experts = Vec::from_iter(experts.iter().map(|expert| PackedExpert {
            gate: expert.gate.as_ref().map(|gate| self.packed_linear(gate)),
            up: self.packed_linear(&expert.up),
            down: self.packed_linear(&expert.down),
        }));
        let gates_and_ups = experts.iter().flat_map(|expert| expert.gate.iter().chain([&expert.up]));
        let up_dtypes = BTreeSet::from_iter(gates_and_ups.map(|linear| linear.matrix.dtype));
        let down_dtypes = BTreeSet::from_iter(experts.iter().map(|expert| expert.down.matrix.dtype));

        let mut expert_cache = None;
        if experts.iter().flat_map(PackedExpert::linears).any(|linear| linear.file.is_some()) {
            expert_cache = Some(self.expert_cache_count);
            self.expert_cache_count += 1;
        }
        let shares_input =
            |expert: &PackedExpert| expert.gate.as_ref().is_none_or(|gate| gate.column_order == expert.up.column_order);
        PackedMoe {
            shares_inputs: experts.iter().all(shares_input),
            experts,
            up_dtypes: Vec::from_iter(up_dtypes),
            down_dtypes: Vec::from_iter(down_dtypes),
            expert_cache,
            router,
            activation,
        }
    }

    /// The cosines and sines for a RoPE configuration. They are computed once per forward pass, before their first use.
    fn rope_angles(&mut self, name: &'static str, rope_config: &Arc<RopeConfig>) -> ValueBuffer {
        if let Some((_, angles)) = self.rope_angles.iter().find(|(known, _)| Arc::ptr_eq(known, rope_config)) {
            return *angles;
        }
        let output = self.allocate(ValueShape { rows: Rows::All, width: 2 * rope_config.frequencies.len() });
        self.rope_angles.push((rope_config.clone(), output));
        self.push(name, Step::Rowwise { op: RowwiseOp::RopeAngles(rope_config.clone()), output });
        output
    }
}
