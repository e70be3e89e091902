//! llama.cpp's own routes, which editors and front ends use.

mod completion;
mod props;
mod tokens;
mod writer;

pub use completion::{completion, infill};
pub use props::props;
pub use tokens::{apply_template, detokenize, tokenize};
