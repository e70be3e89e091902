//! Checks that a plan is well formed, so that devices can rely on its shapes and on the order of its ops.

use std::{collections::HashSet, ops::Range};

use crate::{
    Activation, AttentionMask, AttentionOptions, Expert, KvCacheShape, Limits, LinearWeights, Lora, MAX_ADAPTERS,
    MAX_TAPS, Moe, Op, Plan, Result, Rows, SPARSE_BLOCK_LENS, Value, ValueShape, ensure,
};

impl Plan {
    /// Checks that the plan is well formed, and that `stages` can run as a segment: they read nothing from earlier
    /// stages but their input. Devices rely on both.
    pub fn check_segment(&self, stages: &Range<usize>, limits: &Limits) -> Result<()> {
        self.check(limits)?;
        ensure!(!stages.is_empty() && stages.end <= self.stages.len(), Runtime, "the plan has no stages {stages:?}");
        let mut values: HashSet<Value> = self.input_of(stages.start).into_iter().collect();
        let mut caches = HashSet::new();
        for (name, op) in self.ops(stages.clone()).chain(self.draft_ops(stages)) {
            if let Some((cache, Some(_))) = op.cache() {
                caches.insert(cache);
            }
            let has_cache = op.cache().is_none_or(|(cache, _)| caches.contains(&cache));
            let has_inputs = op.inputs().iter().all(|input| values.contains(input));
            ensure!(has_cache && has_inputs, Runtime, "op `{name}` needs more than stages {stages:?} have");
            values.extend(op.outputs());
        }
        Ok(())
    }

    /// Checks that shapes agree and that each value is written once, before it is read.
    fn check(&self, limits: &Limits) -> Result<()> {
        let mut written = vec![false; self.values.len()];
        let head = self.draft_head.as_ref();
        for (index, stage) in self.stages.iter().chain(head.map(|head| &head.stage)).enumerate() {
            let mut visible = Vec::new();
            if index < self.stages.len() {
                visible.extend(self.input_of(index));
                visible.extend(self.ops(0..index.min(1)).flat_map(|(_, op)| op.outputs()));
            }
            for (name, op) in &stage.ops {
                let ready = op.inputs().iter().all(|input| visible.contains(input));
                let mut claim = |value: &Value| written.get_mut(value.0).is_some_and(|w| !std::mem::replace(w, true));
                let fresh = op.outputs().iter().all(&mut claim);
                ensure!(
                    ready && fresh && self.shapes_are_valid(op, limits),
                    Runtime,
                    "op `{name}` of stage {index} is malformed"
                );
                visible.extend(op.outputs());
            }
            let has_output = visible.contains(&stage.output) || index == 0 && stage.ops.is_empty();
            ensure!(has_output, Runtime, "stage {index} does not write its output");
        }
        let is_state =
            |value: Value| written.get(value.0) == Some(&true) && self.shape(value).width == limits.input_embed_width;
        let has_states = head.is_none_or(|head| is_state(head.hidden) && is_state(head.next_hidden));
        ensure!(has_states, Runtime, "the head that drafts is malformed");
        Ok(())
    }

    /// Whether the shapes of an op's inputs, outputs and parameters agree.
    fn shapes_are_valid(&self, op: &Op, limits: &Limits) -> bool {
        let per_token = |width| ValueShape { rows: Rows::All, width };
        let linear_fits = |linear: &LinearWeights, input: &Value, output: &Value| {
            let input = self.shape(*input);
            let rows = linear.weight.rows();
            let columns = linear.weight.columns();
            let chunks = if matches!(op, Op::Linear { .. }) { input.width / columns } else { 1 };
            input.width == chunks * columns
                && self.shape(*output) == ValueShape { width: chunks * rows, ..input }
                && op.linear_weights()[0].weight.columns() == columns
                && op.linear_weights()[0].weight.column_order() == linear.weight.column_order()
                && (chunks == 1 || linear.weight.column_order().is_none())
                && linear.bias.as_ref().is_none_or(|bias| bias.len() == rows)
                && (linear.loras.is_empty() || (chunks == 1 && input.rows != Rows::InputEmbeds))
                && linear.loras.iter().all(|lora| lora_fits(lora, [rows, columns]))
        };
        let same_shape = |a: &Value, b: &Value| self.shape(*a) == self.shape(*b);
        let same_shape_in_groups = |input: &Value, output: &Value, group: usize| {
            same_shape(input, output) && group > 0 && self.shape(*input).width.is_multiple_of(group)
        };
        let with_width = |value: &Value, width| ValueShape { width, ..self.shape(*value) };
        let shapes_agree = match op {
            Op::Embed { table, output } => {
                self.shape(*output) == per_token(table.columns()) && table.column_order().is_none()
            }
            Op::InputEmbeds { output } => self.shape(*output).width == limits.input_embed_width,
            Op::Im2Col { input, conv_shape, output } => {
                !conv_shape.stride.contains(&0)
                    && self.shape(*input).width == conv_shape.size[0] * conv_shape.size[1] * conv_shape.channels
                    && self.shape(*output)
                        == with_width(
                            input,
                            conv_shape.output_size().iter().product::<usize>() * conv_shape.patch_len(),
                        )
            }
            Op::AddPositions { input, table, output } => {
                let width = self.shape(*output).width;
                [*input, *output].map(|value| self.shape(value)) == [per_token(width); 2]
                    && table.len() >= limits.context * width
            }
            Op::AddTokenType { input, embedding, output } => {
                [*input, *output].map(|value| self.shape(value)) == [per_token(embedding.len()); 2]
            }
            Op::RmsNorm { input, scale, residual, output, .. } => {
                same_shape_in_groups(input, output, scale.len()) && residual.is_none_or(|r| same_shape(&r, output))
            }
            Op::GroupedRmsNorm { input, scale, groups, output, .. } => {
                same_shape_in_groups(input, output, *groups) && scale.len() == self.shape(*input).width
            }
            Op::LayerNorm { input, scale, shift, output, .. } => {
                same_shape(input, output) && [scale.len(), shift.len()] == [self.shape(*input).width; 2]
            }
            Op::MergeEmbeds { input, start, output, .. } => {
                let ValueShape { rows, width } = self.shape(*input);
                rows == Rows::All && same_shape(input, output) && start + width <= limits.input_embed_width
            }
            Op::Gelu { input, output }
            | Op::GeluTanh { input, output }
            | Op::Clamp { input, output, .. }
            | Op::Scale { input, output, .. }
            | Op::SoftCap { input, output, .. } => same_shape(input, output),
            Op::Gate { input, gate, activation, output } => {
                let may_broadcast = !matches!(activation, Activation::SwigluOai { .. });
                same_shape(input, output)
                    && (same_shape(input, gate) || may_broadcast && self.shape(*gate) == with_width(input, 1))
            }
            Op::Linear { input, projections } => projections.iter().all(|p| {
                linear_fits(&p.weights, input, &p.output)
                    && p.residual.is_none_or(|r| self.shape(r) == self.shape(p.output))
            }),
            Op::GatedLinear { input, gate, up, output, .. } => {
                linear_fits(gate, input, output) && linear_fits(up, input, output)
            }
            Op::HeadLinear { input, weights, output } => weights.first().is_some_and(|first| {
                let shape = [first.weight.rows(), first.weight.columns()];
                weights.iter().all(|linear| has_shape(linear, shape))
                    && self.shape(*input).width == weights.len() * shape[1]
                    && self.shape(*output) == with_width(input, weights.len() * shape[0])
            }),
            Op::Moe { input, scores, moe, residual, output } => {
                moe_is_valid(moe, self.shape(*input).width)
                    && self.shape(*scores) == with_width(input, moe.experts.len())
                    && residual.iter().chain([input]).all(|value| same_shape(value, output))
            }
            Op::Rope { input, head_size, rope_config, output } => {
                self.shape(*input).rows == Rows::All
                    && same_shape_in_groups(input, output, *head_size)
                    && (1..=head_size / 2).contains(&rope_config.frequencies.len())
                    && rope_config.long_frequencies.len() == rope_config.frequencies.len()
                    && rope_config.axes.iter().all(|&axis| axis < 3)
                    && rope_config.llama4_scaling.is_none_or(|scaling| scaling.original_context > 0)
            }
            Op::Attention { query, new_kv, cache, attention_mask, options, output, .. } => {
                self.caches.get(*cache).is_some_and(|cache| {
                    let rows = if cache.encoder_rows.is_some() { Rows::InputEmbeds } else { Rows::All };
                    let kv_shape = ValueShape { rows, width: cache.heads * cache.head_size };
                    let query_heads = self.shape(*query).width / cache.head_size.max(1);
                    new_kv.iter().flatten().all(|&value| self.shape(value) == kv_shape)
                        && new_kv.is_none_or(|[key, value]| cache.latent_size.is_none() || key == value)
                        && cache.value_size() <= cache.head_size
                        && query_heads.is_multiple_of(cache.heads)
                        && self.shape(*query) == per_token(query_heads * cache.head_size)
                        && self.shape(*output) == per_token(query_heads * cache.value_size())
                        && self.options_are_valid(options, query_heads, cache, *attention_mask)
                        && (options.varlen.is_none() || new_kv.is_some() && limits.non_causal)
                        && cache.encoder_rows.is_none_or(|len| {
                            *attention_mask == AttentionMask::Bidirectional
                                && len == limits.input_embed_rows
                                && len >= limits.context
                        })
                        && cache.window.is_none_or(|window| {
                            *attention_mask != AttentionMask::Bidirectional && (1..=limits.window).contains(&window)
                        })
                })
            }
            Op::KvWrite { new_kv, cache } => self.caches.get(*cache).is_some_and(|cache| {
                cache.encoder_rows.is_none()
                    && cache.latent_size.is_none()
                    && new_kv.map(|x| self.shape(x)) == [per_token(cache.heads * cache.head_size); 2]
            }),
            Op::TokenShift { input, output } => self.shape(*input).rows == Rows::All && same_shape(input, output),
            Op::Concat { inputs: [left, right], output } => {
                self.shape(*left).rows == self.shape(*right).rows
                    && self.shape(*output) == with_width(left, self.shape(*left).width + self.shape(*right).width)
            }
            Op::ConcatHeads { inputs: [left, right], heads, output } => {
                let widths = [left, right].map(|value| self.shape(*value).width);
                self.shape(*left).rows == self.shape(*right).rows
                    && widths.iter().all(|width| width.is_multiple_of(*heads))
                    && self.shape(*output) == with_width(left, widths[0] + widths[1])
            }
            Op::MixStreams { streams, gates, output } => {
                same_shape_in_groups(streams, gates, self.shape(*output).width)
                    && self.shape(*output).rows == self.shape(*streams).rows
            }
            Op::AddToStreams { streams, input, gates, output } => {
                same_shape(streams, output)
                    && self.shape(*gates).rows == self.shape(*input).rows
                    && self.shape(*streams) == with_width(input, self.shape(*gates).width * self.shape(*input).width)
            }
            Op::Indexer { query, key, block_len, output } => {
                [query, key, output].iter().all(|value| self.shape(**value).rows == Rows::All)
                    && self.shape(*query).width.is_multiple_of(self.shape(*key).width)
                    && SPARSE_BLOCK_LENS.contains(block_len)
            }
            Op::CausalConv1d { input, conv, output } => {
                let width = self.shape(*output).width;
                [*input, *output].map(|value| self.shape(value)) == [per_token(width); 2]
                    && (1..=MAX_TAPS).any(|count| conv.taps.len() == count * width)
                    && conv.bias.as_ref().is_none_or(|bias| bias.len() == width)
            }
            Op::Mamba2 { inputs, mamba, output } => {
                let heads = mamba.rates.len();
                let groups = self.shape(inputs[1]).width / mamba.state_size.max(1);
                let state_width = groups * mamba.state_size;
                inputs.map(|value| self.shape(value))
                    == [heads * mamba.head_size, state_width, state_width, heads].map(per_token)
                    && same_shape(&inputs[0], output)
                    && heads.is_multiple_of(groups)
                    && mamba.time_step_limit[0] <= mamba.time_step_limit[1]
                    && [mamba.dt_biases.len(), mamba.skips.len()] == [heads; 2]
            }
            Op::GatedDeltaNet { inputs, delta_net, output } => {
                let heads = delta_net.key_heads.len();
                let keys = self.shape(inputs[0]).width;
                inputs.map(|value| self.shape(value))
                    == [keys, keys, heads * delta_net.value_size, heads, heads].map(per_token)
                    && same_shape_in_groups(&inputs[2], output, delta_net.value_size)
                    && [delta_net.rates.len(), delta_net.biases.len()] == [heads; 2]
                    && delta_net.key_heads.iter().all(|head| (1..=keys).contains(&((head + 1) * delta_net.key_size)))
            }
            Op::SelectColumns { input, start, output } => {
                let ValueShape { rows, width } = self.shape(*output);
                self.shape(*input).rows == rows && start + width <= self.shape(*input).width
            }
            Op::SelectRows { input, output } => {
                self.shape(*output).rows == Rows::Output && self.shape(*input) == per_token(self.shape(*output).width)
            }
        };
        shapes_agree && op.outputs().iter().all(|&output| self.shape(output).width > 0)
    }

    fn options_are_valid(
        &self,
        options: &AttentionOptions,
        query_heads: usize,
        cache: &KvCacheShape,
        attention_mask: AttentionMask,
    ) -> bool {
        let can_be_sparse =
            attention_mask == AttentionMask::Causal && cache.window.is_none() && cache.latent_size.is_none();
        let can_be_varlen = attention_mask == AttentionMask::Bidirectional
            && *cache == KvCacheShape { is_q8: cache.is_q8, ..KvCacheShape::new(cache.heads, cache.head_size) }
            && options.softcap.is_none()
            && options.sinks.is_none();
        options.sinks.as_ref().is_none_or(|sinks| sinks.len() == query_heads)
            && options.varlen.as_ref().is_none_or(|varlen| {
                let bias = varlen.relative_bias.as_ref();
                can_be_varlen && bias.is_none_or(|bias| bias.table.len() == query_heads * (2 * bias.max_distance + 1))
            })
            && options.selected_blocks.is_none_or(|blocks| {
                can_be_sparse
                    && SPARSE_BLOCK_LENS.contains(&blocks.block_len)
                    && self.shape(blocks.indices).rows == Rows::All
            })
    }
}

fn lora_fits(lora: &Lora, [rows, columns]: [usize; 2]) -> bool {
    lora.adapter < MAX_ADAPTERS
        && lora.rank > 0
        && [lora.a.len(), lora.b.len()] == [lora.rank * columns, rows * lora.rank]
}

/// Whether a linear layer has these numbers of rows and columns, and no LoRA.
fn has_shape(linear: &LinearWeights, shape: [usize; 2]) -> bool {
    [linear.weight.rows(), linear.weight.columns()] == shape
        && linear.bias.as_ref().is_none_or(|bias| bias.len() == shape[0])
        && linear.loras.is_empty()
}

/// Whether the experts are alike and take rows of this width, and the router can always find `top_k` of them.
fn moe_is_valid(moe: &Moe, width: usize) -> bool {
    let Some(first) = moe.experts.first() else { return false };
    let count = moe.experts.len();
    let hidden = first.up.weight.rows();
    let is_like_first = |expert: &Expert| {
        expert.gate.is_some() == first.gate.is_some()
            && expert.gate.iter().chain([&expert.up]).all(|linear| has_shape(linear, [hidden, width]))
            && has_shape(&expert.down, [width, hidden])
    };
    moe.experts.iter().all(is_like_first)
        && (1..=count).contains(&moe.top_k)
        && moe.scales.len() == count
        && moe.sigmoid_routing.as_ref().is_none_or(|routing| {
            routing.biases.len() == count
                && count.is_multiple_of(routing.groups)
                && routing.top_groups <= routing.groups
                && moe.top_k <= count / routing.groups * routing.top_groups
        })
}
