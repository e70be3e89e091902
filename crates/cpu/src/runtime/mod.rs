//! The threads and memory that ops run on.

pub(crate) mod buffer;
pub(crate) mod kv_cache;
pub(crate) mod lending;
pub(crate) mod pool;
pub(crate) mod replay_log;
pub(crate) mod topology;
pub(crate) mod workers;
