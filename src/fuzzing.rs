//! Entry points for the targets in `fuzz/`.

pub use tokenmill_engine::fuzzing::disk_cache;
pub use tokenmill_text::fuzzing::tool_calls;
