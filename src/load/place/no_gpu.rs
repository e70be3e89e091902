//! Stands in for the `gpu` module in a build without the `gpu` feature.

use tokenmill_core::{Result, ensure};

use super::offload::{GpuChoice, Trials};
use crate::{Gpu, LoadOptions, load::resolve::Architectures};

pub(super) fn list() -> Vec<Gpu> {
    Vec::new()
}

pub(super) fn choose(_: Architectures, _context: usize, options: &LoadOptions, _: Trials) -> Result<GpuChoice> {
    ensure!(!options.needs_gpu(), InvalidInput, "this build has no GPU support; build it with the `gpu` feature");
    Ok(GpuChoice::cpu("this build has no GPU support"))
}
