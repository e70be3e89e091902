//! The ops of a plan. Each splits its work into tasks for the thread pool, and calls the kernels on them.

pub(crate) mod attention;
pub(crate) mod context;
pub(crate) mod head_linear;
pub(crate) mod inputs;
pub(crate) mod kv_write;
pub(crate) mod lora;
pub(crate) mod matmul;
pub(crate) mod moe;
pub(crate) mod recurrent;
pub(crate) mod routing;
pub(crate) mod rowwise;
pub(crate) mod sparse;
pub(crate) mod varlen_attention;
