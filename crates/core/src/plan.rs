//! A model's compute graph as data: flat lists of ops over `[rows, width]` values, where the row count is the only
//! dynamic dimension. `validate.rs` checks that a plan is well formed.

use std::{collections::HashSet, ops::Range};

use crate::{AttentionMask, CacheKind, Op, Weight};

/// An activation tensor, which one op writes and later ops read. It indexes [`Plan::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// Which rows of a batch a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// One per token.
    All,
    /// One per token whose logits are computed.
    Output,
    /// One per [input embedding](crate::Batch::add_input_embeds).
    InputEmbeds,
}

/// The shape of a [`Value`]. Values are row-major f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueShape {
    /// Which rows it has.
    pub rows: Rows,
    /// The length of a row.
    pub width: usize,
}

/// The shape of one layer's KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCacheShape {
    /// The number of KV heads. With GQA, that is fewer than the query heads.
    pub heads: usize,
    /// The number of elements in a head (`head_dim`).
    pub head_size: usize,
    /// Set for the compressed cache of multi-head latent attention (MLA), which stores no values. A value is the first
    /// so many elements of its key, and an op gives the key in place of the value too.
    pub latent_size: Option<usize>,
    /// The sliding window, if there is one: how many positions a query attends to, including its own.
    pub window: Option<usize>,
    /// Set for a cross-attention cache, which holds this many rows of an encoder's output instead of the sequence's own
    /// positions.
    pub encoder_rows: Option<usize>,
    /// Whether a device may quantize keys and values to 8 bits. Otherwise it stores them in 16.
    pub is_q8: bool,
}

impl KvCacheShape {
    /// A 16-bit cache for full attention.
    pub fn new(heads: usize, head_size: usize) -> Self {
        Self { heads, head_size, latent_size: None, window: None, encoder_rows: None, is_q8: false }
    }

    /// The number of elements in a value.
    pub fn value_size(&self) -> usize {
        self.latent_size.unwrap_or(self.head_size)
    }

    /// The size of an element.
    pub fn element_bytes(&self) -> usize {
        if self.is_q8 { 1 } else { 2 }
    }

    /// The pool that this cache's memory comes from.
    pub fn kind(&self) -> CacheKind {
        match self {
            Self { encoder_rows: Some(_), .. } => CacheKind::Slots,
            Self { window: Some(_), .. } => CacheKind::Windows,
            _ => CacheKind::Pages,
        }
    }
}

/// One part of a model: the embeddings, one layer, or the output head. A stage reads only its own values, the first
/// stage's values, and the previous stage's output.
#[derive(Clone, Debug)]
pub struct Stage {
    /// The ops in order, each with the name under which it is profiled.
    pub ops: Vec<(&'static str, Op)>,
    /// The value passed to the next stage. The last stage's output is the logits, or an encoder's hidden states.
    pub output: Value,
}

/// A multi-token prediction (MTP) head for speculative decoding.
///
/// Its few layers predict the token after the next one, from the next token and the model's hidden state. They run
/// between steps, and use the model's own KV caches.
#[derive(Clone, Debug)]
pub struct DraftHead {
    /// The head's ops, which read none of the model's values. Their output is the draft logits.
    pub stage: Stage,
    /// The model's hidden state at the output rows, which is the head's input for the first draft token.
    pub hidden: Value,
    /// The head's own hidden state, which is its input for each later draft token.
    pub next_hidden: Value,
    /// Whether each draft token advances the position. Otherwise all are computed at the position of the first.
    pub advances_position: bool,
}

/// Everything that a device needs to run a model.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The shape of each [`Value`].
    pub values: Vec<ValueShape>,
    /// The shape of each KV cache.
    pub caches: Vec<KvCacheShape>,
    /// The stages in order.
    pub stages: Vec<Stage>,
    /// The head for speculative decoding, if any. It runs on the segment that has the last stage.
    pub draft_head: Option<DraftHead>,
    /// The sequence length above which [LongRoPE's long frequencies](crate::SeqState::longrope) apply, if the model has
    /// them.
    pub longrope_threshold: Option<usize>,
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

    /// The draft head, if there is one and `stages` include the last stage.
    pub fn draft_head_of(&self, stages: &Range<usize>) -> Option<&DraftHead> {
        self.draft_head.as_ref().filter(|_| stages.end == self.stages.len())
    }

    /// The ops of the [draft head of these stages](Self::draft_head_of), or none.
    pub fn draft_ops(&self, stages: &Range<usize>) -> &[(&'static str, Op)] {
        self.draft_head_of(stages).map_or(&[], |head| &head.stage.ops)
    }

    /// The value that enters a stage from the one before it.
    pub fn input_of(&self, stage: usize) -> Option<Value> {
        stage.checked_sub(1).map(|before| self.stages[before].output)
    }

    /// Every distinct matrix, embedding tables included.
    pub fn weights(&self) -> Vec<&Weight> {
        self.weights_of(0..self.stages.len())
    }

    /// The same for some stages, with any [draft head that they have](Self::draft_head_of).
    pub fn weights_of(&self, stages: Range<usize>) -> Vec<&Weight> {
        let mut weights = Vec::new();
        for (_, op) in self.ops(stages.clone()).chain(self.draft_ops(&stages)) {
            weights.extend(op.linear_weights().into_iter().map(|linear| &linear.weight));
            if let Op::Embed { table, .. } = op {
                weights.push(table);
            }
        }
        let mut seen = HashSet::new();
        weights.retain(|weight| seen.insert(weight.identity()));
        weights
    }

    /// The bytes of cache of one kind, summed over all layers: per position for pages, and per sequence for slots.
    pub fn cache_bytes(&self, kind: CacheKind) -> usize {
        let mut bytes = 0;
        for cache in self.caches.iter().filter(|cache| cache.kind() == kind) {
            let rows = cache.encoder_rows.unwrap_or(1);
            let vectors = if cache.latent_size.is_some() { 1 } else { 2 };
            bytes += vectors * rows * cache.heads * cache.head_size * cache.element_bytes();
        }
        for (_, op) in self.ops(0..self.stages.len()) {
            bytes += match (kind, op) {
                (CacheKind::Slots, _) => self.recurrent_state_len(op) * size_of::<f32>(),
                (CacheKind::Pages, Op::Indexer { key, block_len, .. }) => {
                    (self.shape(*key).width * size_of::<f32>()).div_ceil(*block_len)
                }
                _ => 0,
            };
        }
        bytes
    }

    /// The lengths of a sequence past which the model computes differently. A short test would reveal none of them.
    pub fn length_thresholds(&self) -> impl Iterator<Item = usize> {
        let of_ops = self.ops(0..self.stages.len()).filter_map(|(_, op)| match op {
            Op::Rope { rope_config, .. } => Some(rope_config.llama4_scaling?.original_context),
            Op::Indexer { block_len, output, .. } => Some(block_len * self.shape(*output).width),
            _ => None,
        });
        self.caches.iter().filter_map(|cache| cache.window).chain(self.longrope_threshold).chain(of_ops)
    }

    /// Whether a token depends on earlier ones only through dense, causal attention. Only then can a step verify a
    /// [tree](crate::TreeShape) of draft tokens.
    pub fn allows_trees(&self) -> bool {
        self.ops(0..self.stages.len()).all(|(_, op)| match op {
            Op::Attention { attention_mask, .. } => {
                matches!(attention_mask, AttentionMask::Causal | AttentionMask::CausalOutsideImages)
            }
            Op::Indexer { .. } => false,
            _ => self.recurrent_state_len(op) == 0,
        })
    }

    /// The number of floats that an op keeps in each sequence's slot.
    fn recurrent_state_len(&self, op: &Op) -> usize {
        match op {
            Op::CausalConv1d { input, conv, .. } => conv.taps.len().saturating_sub(self.shape(*input).width),
            Op::TokenShift { input, .. } => self.shape(*input).width,
            Op::GatedDeltaNet { delta_net, output, .. } => delta_net.key_size * self.shape(*output).width,
            Op::Mamba2 { mamba, output, .. } => mamba.state_size * self.shape(*output).width,
            _ => 0,
        }
    }

    /// How many positions, including its own, any query reaches back over in a sliding-window cache. It is 0 if there
    /// is no such cache.
    pub fn window(&self) -> usize {
        let Some(widest) = self.caches.iter().filter_map(|cache| cache.window).max() else { return 0 };
        let attends_earlier = |op: &Op| matches!(op, Op::Attention { attention_mask: AttentionMask::Earlier, .. });
        let draft_ops = self.draft_ops(&(0..self.stages.len()));
        // That mask's window ends one position earlier and is one position wider.
        if draft_ops.iter().any(|(_, op)| attends_earlier(op)) { widest + 2 } else { widest }
    }
}
