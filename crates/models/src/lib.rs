//! Reads published models and turns them into plans. It knows nothing of any device.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod added_tokens;
mod apr;
mod checkpoint;
mod config;
mod exact_json;
mod families;
mod files;
mod folder;
mod generation;
mod gguf;
mod members;
mod merges;
mod pooling;
mod sidecars;
mod source;
mod text;

pub use added_tokens::AddedToken;
pub use exact_json::{Placeholders, has_long_numbers, keep_digits_of_calls};
pub use families::{Architecture, Quant, Sizes};
pub use files::{
    check_json_size, decode_text, json_fits, parse_object, read_json, read_member, read_optional_json, read_text,
    recognize,
};
pub use folder::shard_names;
pub use generation::{GenerationConfig, SamplingDefaults, TokenRules};
pub use gguf::split_name;
pub use members::{is_plain_name, member, stays_inside};
pub use pooling::{Pool, Pooling};
pub use sidecars::{ADAPTER_CONFIG, Sidecar, refuse_adapter, sidecars};
pub use source::Source;
pub use text::{GgufVocabulary, TextConfig, TokenKind, Vocabulary};
