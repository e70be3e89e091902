//! What a caller hands to the engine beside its task: the prompt, its media items, and how to cache them.

use std::sync::Arc;

use crate::{kv::CacheScope, media::MediaItem};

/// A prompt that the caller has checked against the context length and the vocabulary.
pub struct Request {
    /// The prompt. It has at least one token.
    pub tokens: Vec<u32>,
    /// The images or audio in the prompt, in the order of their positions.
    pub media: Arc<[MediaItem]>,
    /// Whether its KV pages join the prefix cache.
    pub cacheable: bool,
    /// The requests with which it may share cached prefixes.
    pub scope: CacheScope,
    /// Positions at which later prompts are likely to branch off. A model with sliding-window or recurrent layers saves
    /// a state checkpoint at each.
    pub checkpoints: Vec<usize>,
    /// For a cross-encoder's pair of texts, the position at which the second starts.
    pub second_text: Option<usize>,
}

impl Request {
    /// A request that leaves nothing in the prefix cache.
    pub fn uncached(tokens: Vec<u32>) -> Self {
        Self {
            tokens,
            media: Arc::default(),
            cacheable: false,
            scope: CacheScope::default(),
            checkpoints: Vec::new(),
            second_text: None,
        }
    }
}
