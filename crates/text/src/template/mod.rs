//! Chat templates: applying one to a chat inside a sandbox, as Transformers does for Jinja and Ollama for Go's.

mod abort;
mod apply;
mod content_parts;
mod declarations;
mod effort;
mod fault;
mod go;
mod history;
mod images;
mod jinja;
mod language;
mod limits;
mod past_calls;
mod python;
mod sandbox;
mod splices;
mod thinking;
mod tool_results;
mod turns;

pub(crate) use apply::{ChatTemplates, RenderedChat};
pub(crate) use images::Piece;
pub(crate) use language::Template;
