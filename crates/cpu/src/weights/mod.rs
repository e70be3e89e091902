//! Where weights live: packed in memory, or streamed from their files when they do not all fit.

pub(crate) mod expert_cache;
pub(crate) mod lora;
pub(crate) mod pack;
pub(crate) mod reader;
pub(crate) mod residency;
mod split_codes;
pub(crate) mod streaming;
