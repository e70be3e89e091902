//! Entry points for the targets in `fuzz/`.

pub use tokenmill_text::fuzzing::tool_calls;

pub use crate::engine::disk_cache;
