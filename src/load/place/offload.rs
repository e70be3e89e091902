//! The result of choosing a GPU, in terms that exist with or without the `gpu` feature.

use tokenmill_core::{Device, Error, Plan, Result};

use crate::{Gpu, LoadOptions};

/// Opens a GPU, given the number of CPU threads that may prepare its weights.
type Opener = dyn Fn(usize, &LoadOptions) -> Result<OpenedGpu>;

#[derive(Default)]
pub(super) struct GpuChoice {
    pub offload: Option<Offload>,
    /// Why a GPU that would have been used is not.
    pub error: Option<Error>,
    pub warnings: Vec<String>,
}

/// GPU offload: the last layers of a model that run on a GPU. A draft model or an audio encoder goes there whole.
pub(crate) struct Offload {
    pub gpu: Gpu,
    pub layers: usize,
    /// The most tokens in a step.
    pub rows: usize,
    /// The context length that fits.
    pub context: usize,
    /// It is `None` if the GPU has every layer.
    pub split: Option<SplitPlan>,
    pub open: Box<Opener>,
}

/// A model's plan in two parts.
pub(crate) struct SplitPlan {
    pub cpu: Plan,
    pub gpu: Plan,
}

pub(crate) struct OpenedGpu {
    pub device: Box<dyn Device>,
    /// Its description, with the kernels that are really in use.
    pub gpu: Gpu,
    /// It says so if those are not the kernels that were planned.
    pub warning: Option<String>,
}
