//! The types that all of Tokenmill shares.
//!
//! A model is described as a [`Plan`] of [`Op`]s over [`Weight`]s. A [`Device`] compiles the plan, and the engine
//! drives the resulting [`Runner`] with one [`Batch`] per step. [`ReferenceDevice`] is the scalar implementation that
//! the other devices are tested against.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod audio;
mod batch;
pub mod codebooks;
mod dequantize;
mod device;
mod dtype;
mod error;
mod mapping;
mod op;
mod opened;
pub mod os;
mod plan;
mod profile;
mod quantize;
mod reference;
mod split;
pub mod transcode;
mod tree;
pub mod user_folders;
mod validate;
mod weight;

pub use audio::{AudioEncoder, AudioPlans, AudioShape};
pub use batch::{Batch, CacheKind, Limits, PAGE_SIZE, SeqState, Span};
pub use dequantize::{IQ2_MAGNITUDES, IQ3_S_MAGNITUDES, IQ3_XXS_MAGNITUDES, IQ4_VALUES, MXFP4_VALUES};
pub use device::{Device, PageOffset, PlanRunner, Progress, Runner, Segment, StateEdit, cannot_draft};
pub use dtype::{Affine, DType, ScaleType};
pub use error::{Error, ErrorKind, Field, OptionName, Result};
pub use mapping::{Bytes, MappedFile, handle_sigbus, physical_footprint};
pub use op::{
    Activation, AdapterSet, AttentionMask, AttentionOptions, CausalConv, Conv2dShape, Expert, GatedDeltaNet,
    LinearWeights, Llama4Scaling, Lora, MAX_ADAPTERS, MAX_TAPS, Mamba2, Moe, Op, Projection, RelativeBias, RopeConfig,
    RopePosition, SPARSE_BLOCK_LENS, SelectedBlocks, SigmoidRouting, VarlenAttention,
};
pub use plan::{DraftHead, KvCacheShape, Plan, Rows, Stage, Value, ValueShape};
pub use profile::{OpTime, RegionTime, TRANSFERS, merge_profiles};
pub use reference::ReferenceDevice;
pub use tree::{MAX_TREE_TOKENS, TreeShape};
pub use weight::{RowSlice, Weight, WeightId};
