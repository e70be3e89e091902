//! Stands in for `gpu.rs` in a build without the `gpu` feature.

use tokenmill_core::{Result, ensure};

use super::offload::GpuChoice;
use crate::{Gpu, LoadOptions, load::resolve::ResolvedModel};

pub(super) fn list() -> Vec<Gpu> {
    Vec::new()
}

pub(super) fn choose(_: &ResolvedModel, options: &LoadOptions) -> Result<GpuChoice> {
    ensure!(!options.needs_gpu(), InvalidInput, "this build has no GPU support; build it with the `gpu` feature");
    Ok(GpuChoice::default())
}
