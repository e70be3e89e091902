//! Ollama's routes under `/api`.

mod embed;
mod generate;
mod models;
mod writer;

pub use embed::{embed, embed_one};
pub use generate::{chat, generate, is_empty};
pub use models::{digest, running, show, tags, unloaded, version};
