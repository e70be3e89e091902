//! A model as data: straight lists of ops over `[rows, width]` values, where the row count is the only free dimension.

use std::{collections::HashSet, ops::Range};

use crate::{AttentionMask, CacheKind, Limits, LinearWeights, MAX_TAPS, Op, Result, Weight, ensure};

/// A value that one op writes and later ops read. It indexes [`Plan::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// Which rows of a batch a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// One per token.
    All,
    /// One per token whose logits are wanted.
    Output,
    /// One per row that the batch was [given](crate::Batch::add_input_embeds).
    InputEmbeds,
}

/// The shape of a [`Value`]. Values are f32, row after row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueShape {
    /// Which rows it has.
    pub rows: Rows,
    /// The length of a row.
    pub width: usize,
}

/// The shape of one layer's paged keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cache {
    /// The number of key and value heads.
    pub heads: usize,
    /// The length of a head.
    pub head_size: usize,
    /// How many positions a query sees, its own included, if not all.
    pub window: Option<usize>,
    /// It is set for a cache that holds this many given rows, such as an encoder's, and no positions of the sequence.
    pub encoder_rows: Option<usize>,
    /// Whether a device may round its elements to 8 bits. Otherwise they take 16.
    pub is_q8: bool,
}

impl Cache {
    /// One that keeps every position of the sequence in 16 bits.
    pub fn new(heads: usize, head_size: usize) -> Self {
        Self { heads, head_size, window: None, encoder_rows: None, is_q8: false }
    }

    /// The size of an element.
    pub fn element_bytes(&self) -> usize {
        if self.is_q8 { 1 } else { 2 }
    }

    /// Where its pages are.
    pub fn kind(&self) -> CacheKind {
        match self {
            Self { encoder_rows: Some(_), .. } => CacheKind::Slots,
            Self { window: Some(_), .. } => CacheKind::Windows,
            _ => CacheKind::Pages,
        }
    }
}

/// The input, one layer, or the head. A stage reads only its own values, those of the first stage, and the output of
/// the stage before it.
#[derive(Clone, Debug)]
pub struct Stage {
    /// Its ops in order, each with the name under which it is profiled.
    pub ops: Vec<(&'static str, Op)>,
    /// What it hands on. The last stage's output is the logits, or an encoder's hidden states.
    pub output: Value,
}

/// A few layers that guess the token after the next, from the next and from the model's hidden state. They run between
/// steps, in the model's own caches.
#[derive(Clone, Debug)]
pub struct DraftHead {
    /// Its ops, which read no value of the model's. The output is the logits.
    pub stage: Stage,
    /// The model's hidden state, in the wanted rows. The head is given that for its first guess.
    pub hidden: Value,
    /// What it is given for each later guess.
    pub next_hidden: Value,
    /// Whether each guess is at the next position. Otherwise all are at that of the first.
    pub advances_position: bool,
}

/// Everything that a device needs to run a model.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The shape of each [`Value`].
    pub values: Vec<ValueShape>,
    /// The shape of each cache.
    pub caches: Vec<Cache>,
    /// The stages in order.
    pub stages: Vec<Stage>,
    /// It belongs to the segment that has the last stage.
    pub draft_head: Option<DraftHead>,
    /// The length past which a sequence is [long](crate::SeqState::longrope), if that changes anything.
    pub short_context: Option<usize>,
}

impl Plan {
    /// Adds a value.
    pub fn value(&mut self, rows: Rows, width: usize) -> Value {
        self.values.push(ValueShape { rows, width });
        Value(self.values.len() - 1)
    }

    /// The shape of a value.
    pub fn shape(&self, value: Value) -> ValueShape {
        self.values[value.0]
    }

    /// The ops of some stages, in order.
    pub fn ops(&self, stages: Range<usize>) -> impl Iterator<Item = &(&'static str, Op)> {
        self.stages[stages].iter().flat_map(|stage| &stage.ops)
    }

    /// The head that drafts, if it goes with these stages.
    pub fn draft_head_of(&self, stages: &Range<usize>) -> Option<&DraftHead> {
        self.draft_head.as_ref().filter(|_| stages.end == self.stages.len())
    }

    /// The ops of [that head](Self::draft_head_of), or none.
    pub fn draft_ops(&self, stages: &Range<usize>) -> &[(&'static str, Op)] {
        self.draft_head_of(stages).map_or(&[], |head| &head.stage.ops)
    }

    /// The value that enters a stage from the one before it.
    pub fn input_of(&self, stage: usize) -> Option<Value> {
        stage.checked_sub(1).map(|before| self.stages[before].output)
    }

    /// Every distinct matrix, embedding tables included.
    pub fn weights(&self) -> Vec<&Weight> {
        let mut seen = HashSet::new();
        let stages = 0..self.stages.len();
        let all = self.ops(stages.clone()).chain(self.draft_ops(&stages)).flat_map(|(_, op)| {
            let table = if let Op::Embed { table, .. } = op { Some(table) } else { None };
            op.linear_weights().into_iter().map(|map| &map.weight).chain(table)
        });
        all.filter(|weight| seen.insert(weight.identity())).collect()
    }

    /// The size of what a store keeps: for each position in a page, or for each slot.
    pub fn stored_bytes(&self, kind: CacheKind) -> usize {
        let caches = self.caches.iter().filter(|cache| cache.kind() == kind);
        let states = self.ops(0..self.stages.len()).filter(|_| kind == CacheKind::Slots).map(|(_, op)| match op {
            Op::CausalConv1d { input, taps, .. } => taps.len().saturating_sub(self.shape(*input).width),
            Op::TokenShift { input, .. } => self.shape(*input).width,
            Op::DeltaRule { delta_net, output, .. } => delta_net.key_size * self.shape(*output).width,
            _ => 0,
        });
        caches
            .map(|cache| 2 * cache.encoder_rows.unwrap_or(1) * cache.heads * cache.head_size * cache.element_bytes())
            .sum::<usize>()
            + states.sum::<usize>() * size_of::<f32>()
    }

    /// How many positions, its own included, any query reaches back over in a cache that has a window. It may be 0.
    pub fn window(&self) -> usize {
        let mut ops = self.draft_ops(&(0..self.stages.len())).iter();
        let looks_further =
            ops.any(|(_, op)| matches!(op, Op::Attention { attention_mask: AttentionMask::Earlier, .. }));
        let widest = self.caches.iter().filter_map(|cache| cache.window).max();
        widest.map_or(0, |window| window + 2 * usize::from(looks_further))
    }

    /// Checks that the plan is well formed, and that some stages can be a segment: they take nothing from earlier ones
    /// but their input. Devices rely on both.
    pub fn check_segment(&self, stages: &Range<usize>, limits: &Limits) -> Result<()> {
        self.check(limits)?;
        ensure!(!stages.is_empty() && stages.end <= self.stages.len(), Runtime, "the plan has no stages {stages:?}");
        let (mut values, mut caches) = (HashSet::<_>::from_iter(self.input_of(stages.start)), HashSet::new());
        for (name, op) in self.ops(stages.clone()).chain(self.draft_ops(stages)) {
            caches.extend(op.cache().and_then(|(cache, stored)| stored.and(Some(cache))));
            let has_cache = op.cache().is_none_or(|(cache, _)| caches.contains(&cache));
            let is_whole = has_cache && op.inputs().iter().all(|input| values.contains(input));
            ensure!(is_whole, Runtime, "op `{name}` needs more than stages {stages:?} have");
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
                ensure!(ready && fresh && self.fits(op, limits), Runtime, "op `{name}` of stage {index} is malformed");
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

    fn fits(&self, op: &Op, limits: &Limits) -> bool {
        let all = |width| ValueShape { rows: Rows::All, width };
        let linear_weights = |map: &LinearWeights, input: &Value, output: &Value| {
            let (input, rows) = (self.shape(*input), map.weight.rows());
            let runs = if matches!(op, Op::Linear { .. }) { input.width / map.weight.columns() } else { 1 };
            input.width == runs * map.weight.columns()
                && self.shape(*output) == ValueShape { width: runs * rows, ..input }
                && op.linear_weights()[0].weight.columns() == map.weight.columns()
                && map.bias.as_ref().is_none_or(|bias| bias.len() == rows)
        };
        let in_groups = |input: &Value, output: &Value, group: usize| {
            self.shape(*input) == self.shape(*output) && group > 0 && self.shape(*input).width.is_multiple_of(group)
        };
        let beside = |value: &Value, width| ValueShape { width, ..self.shape(*value) };
        let shapes_agree = match op {
            Op::Embed { table, output } => self.shape(*output) == all(table.columns()),
            Op::InputEmbeds { output } => self.shape(*output).width == limits.input_embed_width,
            Op::Im2Col { input, conv_shape, output } => {
                !conv_shape.stride.contains(&0)
                    && self.shape(*input).width == conv_shape.size[0] * conv_shape.size[1] * conv_shape.channels
                    && self.shape(*output)
                        == beside(input, conv_shape.places().iter().product::<usize>() * conv_shape.patch_len())
            }
            Op::AddPositions { input, table, output } => {
                let width = self.shape(*output).width;
                [*input, *output].map(|value| self.shape(value)) == [all(width); 2]
                    && table.len() >= limits.context * width
            }
            Op::Norm { input, scale, residual, output, .. } => {
                in_groups(input, output, scale.len()) && residual.is_none_or(|r| in_groups(&r, output, 1))
            }
            Op::LayerNorm { input, scale, shift, output, .. } => {
                in_groups(input, output, 1) && [scale.len(), shift.len()] == [self.shape(*input).width; 2]
            }
            Op::Gelu { input, output } | Op::Scale { input, output, .. } | Op::SoftCap { input, output, .. } => {
                in_groups(input, output, 1)
            }
            Op::Gate { input, gate, output, .. } => {
                in_groups(input, output, 1) && [self.shape(*input), beside(input, 1)].contains(&self.shape(*gate))
            }
            Op::Linear { input, projections } => projections.iter().all(|p| {
                linear_weights(&p.map, input, &p.output)
                    && p.residual.is_none_or(|r| self.shape(r) == self.shape(p.output))
            }),
            Op::GatedLinear { input, gate, up, output, .. } => {
                linear_weights(gate, input, output) && linear_weights(up, input, output)
            }
            Op::Experts { input, scores, moe, residual, output } => {
                let (count, width) = (moe.experts.len(), self.shape(*input).width);
                let hidden = moe.experts.first().map_or(0, |expert| expert.up.weight.rows());
                let shapes = [[hidden, width], [hidden, width], [width, hidden]].into_iter().cycle();
                let has_shape = |(map, shape): (&&LinearWeights, [usize; 2])| {
                    [map.weight.rows(), map.weight.columns()] == shape && map.bias.is_none()
                };
                op.linear_weights().iter().zip(shapes).all(has_shape)
                    && (1..=count).contains(&moe.top_k)
                    && (self.shape(*scores), moe.scales.len()) == (beside(input, count), count)
                    && residual.iter().chain([input]).all(|value| in_groups(value, output, 1))
            }
            Op::Rope { input, head_size, rope_config, output } => {
                self.shape(*input).rows == Rows::All
                    && in_groups(input, output, *head_size)
                    && (1..=head_size / 2).contains(&rope_config.frequencies.len())
                    && rope_config.long_frequencies.len() == rope_config.frequencies.len()
            }
            Op::Attention { query, stored, cache, attention_mask, output, .. } => {
                self.caches.get(*cache).is_some_and(|cache| {
                    let rows = if cache.encoder_rows.is_some() { Rows::InputEmbeds } else { Rows::All };
                    let shared = ValueShape { rows, width: cache.heads * cache.head_size };
                    stored.iter().flatten().all(|&value| self.shape(value) == shared)
                        && self.shape(*query).rows == Rows::All
                        && in_groups(query, output, shared.width)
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
            Op::KvWrite { stored, cache } => self.caches.get(*cache).is_some_and(|cache| {
                cache.encoder_rows.is_none() && stored.map(|x| self.shape(x)) == [all(cache.heads * cache.head_size); 2]
            }),
            Op::TokenShift { input, output } => self.shape(*input).rows == Rows::All && in_groups(input, output, 1),
            Op::Join { inputs: [left, right], output } => {
                self.shape(*left).rows == self.shape(*right).rows
                    && self.shape(*output) == beside(left, self.shape(*left).width + self.shape(*right).width)
            }
            Op::CausalConv1d { input, taps, output } => {
                let width = self.shape(*output).width;
                [*input, *output].map(|value| self.shape(value)) == [all(width); 2]
                    && (1..=MAX_TAPS).any(|count| taps.len() == count * width)
            }
            Op::DeltaRule { inputs, delta_net, output } => {
                let (heads, keys) = (delta_net.key_heads.len(), self.shape(inputs[0]).width);
                inputs.map(|value| self.shape(value))
                    == [keys, keys, heads * delta_net.value_size, heads, heads].map(all)
                    && in_groups(&inputs[2], output, delta_net.value_size)
                    && [delta_net.rates.len(), delta_net.biases.len()] == [heads; 2]
                    && delta_net.key_heads.iter().all(|head| (1..=keys).contains(&((head + 1) * delta_net.key_size)))
            }
            Op::SelectColumns { input, start, output } => {
                let ValueShape { rows, width } = self.shape(*output);
                self.shape(*input).rows == rows && start + width <= self.shape(*input).width
            }
            Op::SelectRows { input, output } => {
                self.shape(*output).rows == Rows::Output && self.shape(*input) == all(self.shape(*output).width)
            }
        };
        shapes_agree && op.outputs().iter().all(|&output| self.shape(output).width > 0)
    }
}
