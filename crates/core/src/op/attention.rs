//! The parameters of attention and of rotary position embeddings.

use std::{iter, ops::Range, sync::Arc};

use crate::{Batch, Span, Value};

/// A token's position on each axis of multimodal RoPE (M-RoPE): time, height and width. Text has the same on all three.
pub type RopePosition = [usize; 3];

/// Rotary position embedding (RoPE) in the NeoX, or `rotate_half`, layout.
///
/// With `n` frequencies, elements `i` and `i + n` of a head are rotated by the angle `position × frequencies[i]`. The
/// rotary dimension is therefore `2n`.
#[derive(Clone, Debug)]
pub struct RopeConfig {
    /// The angle per position of each pair (`inv_freq` in Transformers).
    pub frequencies: Vec<f32>,
    /// The frequencies that replace them, at every position, in a [LongRoPE](crate::SeqState::longrope) sequence.
    pub long_frequencies: Vec<f32>,
    /// The factor on the rotated elements (`attention_scaling` in Transformers).
    pub attention_scaling: f32,
    /// Another factor on them, which grows with the position. Only queries have it.
    pub llama4_scaling: Option<Llama4Scaling>,
    /// Each row is rotated as if it were this many positions earlier.
    pub position_lag: usize,
    /// For each frequency, the axis of the [`RopePosition`] that it multiplies. If this is empty, it is always the first.
    pub axes: Vec<u8>,
}

/// The factor `1 + beta × ln(1 + ⌊position / original_context⌋)`, which sharpens attention in long contexts.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Llama4Scaling {
    pub beta: f32,
    pub original_context: usize,
}

impl RopeConfig {
    /// RoPE with these frequencies and no scaling.
    pub fn new(frequencies: Vec<f32>) -> Self {
        let long_frequencies = frequencies.clone();
        Self {
            frequencies,
            long_frequencies,
            attention_scaling: 1.0,
            llama4_scaling: None,
            position_lag: 0,
            axes: Vec::new(),
        }
    }

    /// The angle by which each pair is rotated, for the token in a row of a batch.
    pub fn angles(&self, batch: &Batch, row: usize) -> impl Iterator<Item = f32> {
        let position = batch.rope_position(row).map(|position| position.saturating_sub(self.position_lag) as f32);
        let frequencies = if batch.span_of(row).longrope { &self.long_frequencies } else { &self.frequencies };
        let axes = self.axes.iter().copied().chain(iter::repeat(0));
        frequencies.iter().zip(axes).map(move |(frequency, axis)| position[usize::from(axis)] * frequency)
    }

    /// The whole factor on the rotated elements at a position.
    pub fn scaling_at(&self, position: usize) -> f32 {
        let Some(Llama4Scaling { beta, original_context }) = self.llama4_scaling else { return self.attention_scaling };
        self.attention_scaling * (1.0 + beta * libm::log1pf((position / original_context) as f32))
    }
}

/// Which positions of the KV cache a query attends to. A sliding window narrows this further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionMask {
    /// Every position up to and including its own.
    Causal,
    /// Like [`Self::Causal`], but the tokens of [an image](Span::is_image) also see the later ones of that image, as in
    /// Gemma. A sliding window limits only how far back they see.
    CausalOutsideImages,
    /// Every position up to the end of its span or, in cross-attention, every encoder row.
    Bidirectional,
    /// Like [`Self::Causal`], but without position 0.
    SkipsFirst,
    /// Only the positions before its own. A sliding window is then one position wider, as it is for Gemma 4's draft
    /// model in Transformers.
    Earlier,
}

impl AttentionMask {
    /// Whether every query of a span sees up to the span's end.
    pub fn is_bidirectional_in(self, span: &Span) -> bool {
        self == Self::Bidirectional || (self == Self::CausalOutsideImages && span.is_image)
    }

    /// The positions that the query in `row` attends to, in a cache that is filled up to `end`.
    pub(crate) fn visible_positions(self, span: &Span, row: usize, end: usize, window: Option<usize>) -> Range<usize> {
        let lag = usize::from(self == Self::Earlier);
        let causal_end = span.position(row) + 1 - lag;
        let oldest = window.map_or(0, |window| causal_end.saturating_sub(window + lag));
        oldest.max(usize::from(self == Self::SkipsFirst))..if self.is_bidirectional_in(span) { end } else { causal_end }
    }
}

/// What only some families do in attention.
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions {
    /// Each score becomes `cap × tanh(score / cap)`, as in Gemma 2.
    pub softcap: Option<f32>,
    /// Attention sinks, as in gpt-oss: for each query head, one more score in the softmax, whose value is zero.
    pub sinks: Option<Arc<[f32]>>,
    /// Makes the attention sparse. The mask must be causal, and the cache must have no window.
    pub selected_blocks: Option<SelectedBlocks>,
    /// It is set for a text encoder. The mask must be bidirectional, and there may be no other option.
    pub varlen: Option<VarlenAttention>,
}

/// Attention within each text of a packed batch, as in FlashAttention's `varlen` kernels. Only this op reads its keys
/// and values, so a device need not write them to the KV cache.
#[derive(Clone, Debug, Default)]
pub struct VarlenAttention {
    /// A sliding window in both directions: a query sees only the keys that are at most this far from it.
    pub radius: Option<usize>,
    /// What is added to the scores.
    pub relative_bias: Option<RelativeBias>,
}

/// A relative position bias, as in T5 and MPNet.
#[derive(Clone, Debug)]
pub struct RelativeBias {
    /// Keys that are further than this from their query have the bias of this distance.
    pub max_distance: usize,
    /// For each query head, the bias of each key from `max_distance` before the query to as far after it.
    pub table: Arc<[f32]>,
}

impl VarlenAttention {
    /// What is added to a head's score of a key that is `offset` positions after its query. That is minus infinity
    /// outside the window.
    pub fn bias(&self, head: usize, offset: isize) -> f32 {
        if self.radius.is_some_and(|radius| offset.unsigned_abs() > radius) {
            return f32::NEG_INFINITY;
        }
        let Some(RelativeBias { max_distance, table }) = &self.relative_bias else { return 0.0 };
        let index = max_distance.saturating_add_signed(offset).min(2 * max_distance);
        table[head * (2 * max_distance + 1) + index]
    }

    /// Whether it has neither a window nor a bias.
    pub fn is_plain(&self) -> bool {
        self.radius.is_none() && self.relative_bias.is_none()
    }
}

/// The numbers of positions that a block of sparse attention may have. A page holds whole blocks, and a block whole
/// pairs of positions.
pub const SPARSE_BLOCK_LENS: [usize; 4] = [2, 4, 8, 16];

/// The blocks of positions that each query of sparse attention sees. It also sees its own block, if that is not
/// complete yet.
#[derive(Clone, Copy, Debug)]
pub struct SelectedBlocks {
    /// The output of an [`Op::Indexer`](crate::Op::Indexer).
    pub indices: Value,
    /// The positions in a block.
    pub block_len: usize,
}
