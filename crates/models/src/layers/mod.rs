//! The building blocks that families share. They take tensors from a checkpoint and append ops to a plan.

pub(crate) mod attention;
pub(crate) mod builder;
pub(crate) mod decoder;
pub(crate) mod decoder_config;
pub(crate) mod experts;
pub(crate) mod heads;
pub(crate) mod limits;
pub(crate) mod loader;
pub(crate) mod rope;
pub(crate) mod speech;
pub(crate) mod unsupported;
