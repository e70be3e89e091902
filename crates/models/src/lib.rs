//! Reads published models and turns them into plans. It knows nothing of any device.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod apr;
mod checkpoint;
mod config;
mod families;
mod files;
mod folder;
mod gguf;
mod members;
mod merges;
mod pooling;
mod source;
mod text;

pub use families::{Architecture, Quant, Sizes};
pub use files::{
    check_json_size, decode_text, json_fits, parse_object, read_json, read_member, read_optional_json, read_text,
    recognize,
};
pub use folder::shard_names;
pub use gguf::split_name;
pub use members::{is_plain_name, member, stays_inside};
pub use pooling::{Pool, Pooling};
pub use source::Source;
pub use text::{GgufVocabulary, SamplingDefaults, TextConfig, TokenKind, Vocabulary};
