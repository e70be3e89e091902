//! Between text and tokens: vocabularies, chat templates, and the streaming of a reply.

mod chat;
pub(crate) mod content_parts;
mod detokenizer;
mod gguf;
mod growth;
mod history;
mod python;
mod sandbox;
mod template;
mod thought;
mod tokenizer;
mod tool_results;
mod uncached;
mod vocabulary;
mod windows;

pub(crate) use chat::RESERVED_VARIABLES;
pub(crate) use detokenizer::{Detokenizer, Opening, start_of_partial};
pub(crate) use thought::ThoughtTags;
pub(crate) use tokenizer::Prepared;
pub use tokenizer::Tokenizer;
pub use vocabulary::is_reading_tokenizer;

/// A noncharacter that is put inside the spelling of a control token to keep it text. In text it is written twice.
const SHIELD: char = '\u{fdd0}';
