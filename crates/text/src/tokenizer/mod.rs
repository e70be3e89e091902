//! Text to token ids and ids to bytes, for a vocabulary from `tokenizer.json` or from a GGUF file.

pub(crate) mod fim_markers;
mod gguf;
mod normalizer_limits;
mod options;
mod pre_tokenizers;
mod to_gguf;
mod uncached;
mod vocabulary;
mod windows;

pub use gguf::check_gguf_tokenizer;
pub(crate) use vocabulary::Vocabulary;
pub use vocabulary::{PairTemplate, is_reading_tokenizer};

/// A Unicode noncharacter that is inserted into the text of a control token, so that it is tokenized as plain text.
/// Where the input itself has this character, it is doubled.
pub(crate) const ESCAPE: char = '\u{fdd0}';
