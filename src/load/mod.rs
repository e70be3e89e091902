//! Loads a model in three stages, each of which returns a value:
//!
//! 1. [`resolve()`] finds its files, reads their metadata, and checks the options against them.
//! 2. [`place()`] decides which layers run on which device, and how much memory the weights and the KV cache get.
//! 3. [`build()`] reads the tokenizer and the weights, and starts the engine.

mod adapters;
mod build;
mod describe;
mod drafts;
mod files;
mod place;
mod reload;
mod resolve;

use std::path::Path;

use tokenmill_core::{ErrorKind, Result};

use crate::options::LoadOptions;
pub(crate) use build::LoadedModel;
use build::build;
pub use files::ModelPaths;
pub(crate) use files::text_config;
pub use place::gpus;
use place::{drop_head_unless_it_fits, place, place_after_failure};
use resolve::ResolvedModel;
pub(crate) use resolve::{Description, resolve};

/// If a GPU that the user did not ask for fails, the model is loaded again on the CPU.
pub(crate) fn load(name: &Path, options: &LoadOptions) -> Result<LoadedModel> {
    let model = resolve_to_fit(name, options)?;
    let placement = place(&model, options)?;
    let is_gpu_optional = placement.offload.is_some() && !options.needs_gpu();
    match build(model, placement, options) {
        Err(cause) if is_gpu_optional && cause.kind() == ErrorKind::Runtime => {
            let model = resolve_to_fit(name, options)?;
            let placement = place_after_failure(&model, options, cause)?;
            build(model, placement, options)
        }
        result => result,
    }
}

/// As [`resolve()`], but the model keeps a default draft head only where there is room for it.
fn resolve_to_fit(name: &Path, options: &LoadOptions) -> Result<ResolvedModel> {
    let mut model = resolve(name, options)?;
    drop_head_unless_it_fits(&mut model, options)?;
    Ok(model)
}
