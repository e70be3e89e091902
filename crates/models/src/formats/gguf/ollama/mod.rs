//! Translates the GGUF files of Ollama's converter into llama.cpp's, which are what the families read.
//!
//! Only names and metadata change, and only in memory. A file that needs no translation is left as it is.

mod architectures;
pub(super) mod mxfp4;
mod settings;
mod tensors;
mod tokenizer;
pub(crate) mod vision;

use serde_json::Value;

use super::header::Header;
use crate::checkpoint::tensors::Tensors;
pub(super) use tensors::skip_other_parts;
pub(super) use tokenizer::mark_turn_tokens;

/// Translates what both the tokenizer and the weights depend on.
pub(crate) fn translate_header(header: &mut Header) {
    architectures::rename(header);
    tokenizer::repair(header);
}

/// Translates the tensors' names, and the settings in `values`.
pub(super) fn translate_checkpoint(architecture: &str, tensors: &mut Tensors, values: &mut Value) {
    tensors::rename(architecture, tensors);
    settings::translate(architecture, tensors, values);
}
