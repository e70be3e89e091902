//! The APIs. Each parses its requests into an `InferenceRequest`, and writes replies back as its own JSON.

pub mod anthropic;
mod common;
pub mod llama_cpp;
pub mod ollama;
pub mod openai;

pub use common::check_unread_fields;
