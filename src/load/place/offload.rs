//! The result of choosing a GPU, in terms that exist with or without the `gpu` feature.

use tokenmill_core::{Device, Error, Plan, Result};

use super::layout::{Capacity, Layout};
use crate::{Gpu, LoadOptions, load::resolve::Architectures};

/// The reason for running on the CPU that goes with a GPU's error.
pub(super) const GPU_FAILED: &str = "the GPU could not run it";

/// Opens a GPU, given the number of CPU threads that may prepare its weights.
type Opener = dyn Fn(usize, &LoadOptions) -> Result<OpenedGpu>;

/// Whether a GPU's trial is run if there is no verdict yet. Only a load does that, since it reads weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trials {
    Run,
    Remembered,
}

#[derive(Default)]
pub(super) struct GpuChoice {
    pub offload: Option<Offload>,
    /// Why the model has this device.
    pub reason: String,
    /// The GPU that lost its trial against the CPU, if one did.
    pub slower_gpu: Option<Gpu>,
    /// Why a GPU that would have been used cannot be.
    pub error: Option<Error>,
    pub warnings: Vec<String>,
}

impl GpuChoice {
    pub fn cpu(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), ..Self::default() }
    }
}

/// What a model gets of a GPU's memory.
#[derive(Clone, Copy)]
pub(crate) struct GpuShare {
    /// How many of the last layers run there.
    pub layers: usize,
    /// The most sequences in a batch.
    pub parallel: usize,
    pub(super) capacity: Capacity,
}

impl GpuShare {
    pub fn layout(&self, architectures: Architectures, options: &LoadOptions) -> Layout {
        Layout::new(architectures, self.capacity, &LoadOptions { parallel: Some(self.parallel), ..options.clone() })
    }
}

/// GPU offload: the last layers of a model that run on a GPU. A draft model or an audio encoder goes there whole.
pub(crate) struct Offload {
    pub gpu: Gpu,
    pub share: GpuShare,
    /// Whether a step with draft tokens gives each of them the bits of a plain decode step.
    pub has_exact_drafts: bool,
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
    /// It fails once the device is lost.
    pub check: Box<dyn Fn() -> Result<()> + Send>,
}
