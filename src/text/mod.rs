//! Between text and tokens: vocabularies, chat templates, and the streaming of a reply.

mod detokenizer;
mod gguf;
mod python;
mod template;
mod tokenizer;
mod vocabulary;

pub(crate) use detokenizer::{Detokenizer, Opening};
pub use tokenizer::Tokenizer;
pub use vocabulary::is_reading_tokenizer;

const THINK_START: &str = "<think>";
const THINK_END: &str = "</think>";

/// A noncharacter that is put inside the spelling of a control token to keep it text. In text it is written twice.
const SHIELD: char = '\u{fdd0}';
