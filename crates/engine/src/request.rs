//! What a caller hands to the engine beside its task: the prompt, any encoder input, and how to cache them.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use crate::kv::CacheScope;

/// A prompt that the caller has checked against the context length and the vocabulary.
pub struct Request {
    /// The prompt. It has at least one token.
    pub tokens: Vec<u32>,
    /// Input that goes through the model's encoder before the prompt is scheduled.
    pub encoder_input: Option<Arc<EncoderInput>>,
    /// Whether its KV pages join the prefix cache.
    pub cacheable: bool,
    /// The requests with which it may share cached prefixes.
    pub scope: CacheScope,
    /// Positions at which later prompts are likely to branch off. A model with sliding-window or recurrent layers saves
    /// a state checkpoint at each.
    pub checkpoints: Vec<usize>,
}

impl Request {
    /// A request that leaves nothing in the prefix cache.
    pub fn uncached(tokens: Vec<u32>) -> Self {
        Self { tokens, encoder_input: None, cacheable: false, scope: CacheScope::default(), checkpoints: Vec::new() }
    }
}

/// The input of a model's encoder. It is encoded once, however many requests share it.
pub struct EncoderInput {
    pub(crate) features: Vec<f32>,
    placeholders: Option<Range<usize>>,
    /// The encoder's output rows, once it has run.
    pub(crate) output: OnceLock<Vec<f32>>,
}

impl EncoderInput {
    /// The encoder's output replaces the embeddings of the prompt's tokens at `placeholders`. Without placeholders, the
    /// decoder reads it through cross-attention.
    pub fn new(features: Vec<f32>, placeholders: Option<Range<usize>>) -> Self {
        Self { features, placeholders, output: OnceLock::new() }
    }

    /// The positions of the prompt's placeholder tokens, if it has any.
    pub fn placeholders(&self) -> Option<Range<usize>> {
        self.placeholders.clone()
    }
}
