//! The media items of a prompt, which are images and audio clips. An encoder's output rows stand for their placeholder tokens.
//!
//! An item is encoded only when prefill is about to reach it, so one that lies in a cached prefix never is.
//!
//! - `prompt_media` says what a sequence's items mean for its steps.
//! - `encoder` encodes items between steps, and caches their rows.

mod encoder;
mod prompt_media;

use std::{ops::Range, sync::Arc, time::Instant};

use tokenmill_core::{Result, Runner};

pub(crate) use encoder::MediaEncoder;
pub(crate) use prompt_media::PromptMedia;

/// Items with the same hash have the same rows.
pub type MediaHash = [u8; 32];

/// How the decoder reads an item's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MediaRole {
    /// They replace the embeddings of the placeholders.
    Causal,
    /// Likewise, but the placeholders attend to each other in both directions. They must be computed in one step.
    Bidirectional,
    /// Through cross-attention, as in Whisper. All of them go into a step with the item's one position, which is 0.
    CrossAttention,
}

/// An image, one tile of an image, or an audio clip in a prompt.
pub struct MediaItem {
    /// It stands for the item in cache keys.
    pub hash: MediaHash,
    /// The positions of its tokens. There is at least one.
    pub placeholders: Range<usize>,
    /// In a model with M-RoPE, the width of the grid that its tokens fill, row by row.
    pub mrope_columns: Option<usize>,
    /// How the decoder reads its rows.
    pub role: MediaRole,
    /// Where its rows come from.
    pub source: Arc<dyn MediaSource>,
}

/// Something that an encoder can turn into input embeddings.
pub trait MediaSource: Send + Sync {
    /// Starts that work. An engine has one encoding at a time.
    fn start_encoding(self: Arc<Self>) -> Result<Box<dyn Encoding>>;
}

/// The encoding of one item. Dropping it abandons the work.
pub trait Encoding: Send {
    /// Works until about the `deadline`. Returns the item's rows once it is done.
    ///
    /// A speech model's encoder is part of its `runner`, while a vision tower is loaded later and on its own.
    fn advance(&mut self, runner: &mut dyn Runner, deadline: Instant) -> Result<Option<Arc<[f32]>>>;
}
