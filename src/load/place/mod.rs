//! The second stage of loading: decides which layers run on which device, and how much memory each component gets.

mod budget;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;
mod layout;
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod offload;
mod system;

use tokenmill_core::{Error, Result};

use super::{drafts::Drafts, resolve::ResolvedModel};
use crate::{Device, Draft, Gpu, LoadOptions, Tokenizer};
use budget::Budget;
pub(super) use budget::{MemoryFit, fit_beside_gpu, uncapped_layout};
pub(super) use layout::Layout;
use offload::GpuChoice;
pub(super) use offload::{Offload, Trials};

/// The GPUs of this machine, the best first. It loads their drivers, which can take a moment.
pub fn gpus() -> Vec<Gpu> {
    gpu::list()
}

/// Where a model runs.
pub(super) struct Placement {
    /// The context length, which may have been cut to fit a GPU. A fit to a memory budget may cut it too, and has its
    /// own.
    pub context: usize,
    /// The layers that run on a GPU, if any do.
    pub offload: Option<Offload>,
    /// How the model fits a memory budget, if that was worked out.
    pub memory: Option<MemoryFit>,
    /// The tokenizer, if it had to be read to measure its memory.
    pub tokenizer: Option<Tokenizer>,
    /// Why the model has this device.
    pub reason: String,
    /// The GPU that lost its trial against the CPU, if one did.
    pub slower_gpu: Option<Gpu>,
    /// Why the model is on the CPU, if a GPU failed first.
    pub gpu_error: Option<Error>,
    /// What else the user should know of the choice of device.
    pub warnings: Vec<String>,
}

/// Drops a head that the model got by default, if its memory would be missed or if it could not draft.
pub(super) fn drop_head_unless_it_fits(model: &mut ResolvedModel, options: &LoadOptions) -> Result<()> {
    if !matches!(model.drafts, Drafts::Auto { has_head: true }) {
        return Ok(());
    }
    let fits =
        Placement::choose_devices(model, options, Trials::Remembered).is_ok_and(|placement| match &placement.offload {
            Some(offload) => offload.split.is_none() && offload.has_exact_drafts,
            None => !placement.budget(model, options).is_limited(),
        });
    if fits { Ok(()) } else { model.drop_default_head(options) }
}

/// Chooses the devices, and fits a model that is on the CPU to its memory budget, if it has one.
pub(super) fn place(model: &ResolvedModel, options: &LoadOptions) -> Result<Placement> {
    let placement = Placement::choose_devices(model, options, Trials::Run)?;
    let budget = placement.budget(model, options);
    if !budget.is_limited() {
        return Ok(placement);
    }
    // The tokenizer counts against the budget, and its size is known only once it has been read.
    let tokenizer = Some(model.tokenizer(options)?);
    let memory = placement.fit_to(&budget, model, options)?;
    Ok(Placement { memory, tokenizer, ..placement })
}

/// Places a model on the CPU, after a GPU that the user did not ask for has failed.
pub(super) fn place_after_failure(model: &ResolvedModel, options: &LoadOptions, cause: Error) -> Result<Placement> {
    let placement = place(model, &LoadOptions { device: Device::Cpu, ..options.clone() })?;
    Ok(Placement { reason: offload::GPU_FAILED.into(), gpu_error: Some(cause), ..placement })
}

/// As [`place`], but it runs no trial, and works out the memory that the model needs even if there is enough.
pub(super) fn place_and_measure(model: &ResolvedModel, options: &LoadOptions) -> Result<(Placement, Tokenizer)> {
    let placement = Placement::choose_devices(model, options, Trials::Remembered)?;
    let budget = placement.budget(model, options);
    let tokenizer = model.tokenizer(options)?;
    let memory = placement.fit_to(&budget, model, options)?;
    Ok((Placement { memory, ..placement }, tokenizer))
}

impl Placement {
    /// A placement that takes no account of the CPU's memory.
    pub fn choose_devices(model: &ResolvedModel, options: &LoadOptions, trials: Trials) -> Result<Self> {
        let choice = match model.architectures() {
            Some(architectures) => gpu::choose(architectures, model.context, options, trials)?,
            None => GpuChoice::cpu("it is a Core ML bundle"),
        };
        let GpuChoice { offload, reason, slower_gpu, error, warnings } = choice;
        let context = offload.as_ref().map_or(model.context, |offload| offload.share.capacity.context);
        Ok(Self { context, offload, memory: None, tokenizer: None, reason, slower_gpu, gpu_error: error, warnings })
    }

    /// What drafts for the model here. Where a GPU's driver would let drafts change a result, nothing does unless asked.
    pub fn drafts<'a>(&self, model: &'a ResolvedModel, options: &LoadOptions) -> &'a Drafts {
        let is_inexact = self.offload.as_ref().is_some_and(|offload| !offload.has_exact_drafts);
        if is_inexact && options.draft == Draft::Auto { &Drafts::None } else { &model.drafts }
    }

    /// The smallest memory budget that a model would work with here.
    pub fn least_memory(&self, model: &ResolvedModel, options: &LoadOptions) -> Result<Option<u64>> {
        Ok(self.fit_to(&self.budget(model, options), model, options)?.map(|fit| fit.least_bytes))
    }

    fn budget(&self, model: &ResolvedModel, options: &LoadOptions) -> Budget {
        match model.architectures() {
            Some(architectures) if self.offload.is_none() => Budget::new(architectures, self.context, options),
            _ => Budget::unlimited(),
        }
    }

    /// A Core ML bundle manages its own memory, and has no fit.
    fn fit_to(&self, budget: &Budget, model: &ResolvedModel, options: &LoadOptions) -> Result<Option<MemoryFit>> {
        model.architectures().map(|architectures| budget.fit(architectures, self.context, options)).transpose()
    }
}
