//! Entry points for the targets in `fuzz/`.

pub use crate::{engine::disk_cache, tools::fuzzing::tool_calls};
