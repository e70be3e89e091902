//! Ollama's routes under `/api`.

mod embed;
mod generate;
mod models;
mod writer;

pub use embed::{embed, embed_one};
pub use generate::{chat, generate};
pub use models::{pull, running, show, tags, version};
