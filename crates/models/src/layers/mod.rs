//! The building blocks that families share. They take tensors from a checkpoint and append ops to a plan.

pub(crate) mod attention;
pub(crate) mod builder;
pub(crate) mod convolution;
pub(crate) mod decoder;
pub(crate) mod decoder_config;
pub(crate) mod decoder_pooling;
pub(crate) mod delta_net;
pub(crate) mod encoder;
pub(crate) mod experts;
pub(crate) mod heads;
pub(crate) mod hyper_connections;
pub(crate) mod indexer;
pub(crate) mod latent_attention;
pub(crate) mod limits;
pub(crate) mod loader;
pub(crate) mod mamba2;
pub(crate) mod mlp;
pub(crate) mod moe_config;
pub(crate) mod rope;
pub(crate) mod speech;
pub(crate) mod unsupported;
