//! Picks a GPU and its kernels, and offloads as many of a model's last layers to it as are asked for or as fit.
//!
//! `fit` shares out the GPU's memory. `trial` compares it with the CPU on a few of the model's layers, `verdict` draws the
//! conclusions, and `verdict_cache` remembers them.

mod fit;
mod probe;
#[cfg(test)]
mod tests;
mod trial;
mod verdict;
mod verdict_cache;

use tokenmill_core::{OptionName, Plan, Result, error};
use tokenmill_gpu::{Adapter, Features, GpuDevice, Kind, missing_kernel};
use tokenmill_models::Architecture;

use self::{
    fit::{Fit, split_plan},
    trial::Trial,
    verdict::{KernelResult, Verdict},
    verdict_cache::VerdictCache,
};
use super::offload::{GPU_FAILED, GpuChoice, GpuShare, Offload, OpenedGpu, Trials};
use crate::{Device, Gpu, LoadOptions, load::resolve::Architectures};

/// A model with fewer bytes of weights has answered on the CPU before a GPU's driver is ready.
const MIN_WEIGHT_BYTES: usize = 128 << 20;

pub(super) fn list() -> Vec<Gpu> {
    Adapter::all().iter().map(|adapter| describe(adapter, adapter.features)).collect()
}

fn describe(adapter: &Adapter, features: Features) -> Gpu {
    let &Adapter { api, kind, free_memory, .. } = adapter;
    Gpu {
        name: adapter.name.clone(),
        api,
        kind: kind.name(),
        free_memory,
        kernels: features.to_string(),
        is_batch_invariant: features.is_batch_invariant(),
    }
}

/// Decides whether a model runs on a GPU, and how much of it.
pub(super) fn choose(
    architectures: Architectures,
    max_context: usize,
    options: &LoadOptions,
    trials: Trials,
) -> Result<GpuChoice> {
    if let Some(reason) = reason_to_load_no_driver(architectures.model, options) {
        return Ok(GpuChoice::cpu(reason));
    }
    let cache = VerdictCache::of_user();
    Chooser { architectures, max_context, options, trials, cache: &cache }.choose_among(Adapter::all())
}

fn reason_to_load_no_driver(model: &Architecture, options: &LoadOptions) -> Option<&'static str> {
    if options.needs_gpu() {
        None
    } else if options.device != Device::Auto || options.gpu_layers.is_some() {
        Some("it was asked for")
    } else if options.memory.is_some() || options.kernels.is_some() {
        Some("a memory budget and named kernels are for the CPU")
    } else if !Adapter::may_be_real() {
        Some("this machine has no GPU")
    } else if weight_bytes(model) < MIN_WEIGHT_BYTES {
        Some("the model is too small to gain from a GPU")
    } else {
        None
    }
}

struct Chooser<'a> {
    architectures: Architectures<'a>,
    max_context: usize,
    options: &'a LoadOptions,
    trials: Trials,
    cache: &'a VerdictCache,
}

impl Chooser<'_> {
    fn choose_among(&self, adapters: Vec<Adapter>) -> Result<GpuChoice> {
        if self.options.needs_gpu() {
            return self.offload_to(requested_adapter(adapters, self.options)?);
        }
        Ok(match adapters.into_iter().next() {
            None => GpuChoice::cpu("no driver offers a GPU"),
            Some(adapter) if adapter.kind == Kind::Software => {
                GpuChoice::cpu(format!("{} is no real GPU", adapter.name))
            }
            Some(adapter) => self
                .offload_to(adapter)
                .unwrap_or_else(|cause| GpuChoice { error: Some(cause), ..GpuChoice::cpu(GPU_FAILED) }),
        })
    }

    fn offload_to(&self, adapter: Adapter) -> Result<GpuChoice> {
        let Self { architectures, options, .. } = *self;
        let all = architectures.model.sizes.layers;
        let (wanted, mut warnings) = self.wanted_layers();
        if wanted == 0 {
            return Ok(GpuChoice { warnings, ..GpuChoice::cpu("the GPU lacks kernels for this model") });
        }
        if wanted >= all && options.kernels.is_some() {
            let error = error!(InvalidInput, "the CPU's kernels are not used when every layer is on the GPU");
            return Err(error.remedy("drop {}, or give {}", &[OptionName::Kernels, OptionName::GpuKernels]));
        }

        adapter.check()?;
        let candidates = self.candidates(&adapter)?;
        let fit = |features| Fit::new(&adapter, features, architectures, options).share(wanted, self.max_context);
        // A model that does not fit needs no trial.
        let mut share = fit(candidates[0])?;
        let verdict = self.verdict(&adapter, &candidates, wanted, share.layers)?;
        let kernels = match &verdict {
            Some(verdict) => verdict
                .best_kernels(&adapter.name, options.batch_invariant)
                .map_err(|error| error.append(&self.cache.how_to_repeat()))?,
            None => KernelResult::untried(candidates[0]),
        };
        if kernels.features != candidates[0] {
            share = fit(kernels.features)?;
        }
        let gpu = Gpu { is_batch_invariant: kernels.is_batch_invariant, ..describe(&adapter, kernels.features) };

        let reason = match verdict.as_ref().map(|verdict| verdict.speedup(&kernels, share.layers)) {
            _ if options.needs_gpu() => "it was asked for".to_owned(),
            None => "it has yet to be compared with the CPU, which the first load does".to_owned(),
            Some(speedup) if speedup.is_faster() => format!("in a trial it was right, and had {speedup}"),
            Some(speedup) => {
                let reason = format!("in a trial, {} had only {speedup}", adapter.name);
                return Ok(GpuChoice { slower_gpu: Some(gpu), ..GpuChoice::cpu(reason) });
            }
        };
        if verdict.is_some_and(|verdict| verdict.has_wrong_kernels) {
            let remedy = self.cache.how_to_repeat();
            warnings.push(format!("some kernels failed their trial on {}, so {} run{remedy}", gpu.name, gpu.kernels));
        }
        warnings.extend(self.shortfalls(&share, wanted, &gpu.name));

        let open = Box::new(move |threads: usize, options: &LoadOptions| {
            let device = GpuDevice::open(&adapter, kernels.features, threads, options.profile)?;
            Ok(OpenedGpu { device: Box::new(device.clone()), check: Box::new(move || device.check()) })
        });
        let split = split_plan(architectures.model, share.layers);
        let offload = Offload { gpu, share, has_exact_drafts: kernels.has_exact_drafts, split, open };
        Ok(GpuChoice { offload: Some(offload), reason, warnings, ..GpuChoice::default() })
    }

    /// How many layers should go to the GPU if they fit, with a warning if it lacks the kernels for more.
    fn wanted_layers(&self) -> (usize, Vec<String>) {
        let all = self.architectures.model.sizes.layers;
        let wanted = self.options.gpu_layers.unwrap_or(usize::MAX).min(all);
        let Some((runnable, missing)) = runnable_layers(self.architectures).filter(|&(runnable, _)| runnable < wanted)
        else {
            return (wanted, Vec::new());
        };
        let rest = match all - runnable {
            _ if runnable == 0 => format!("all {all} layers run"),
            1 => format!("the first of the {all} layers runs"),
            count => format!("the first {count} of the {all} layers run"),
        };
        (runnable, vec![format!("the GPU has no kernels for {missing}, so {rest} on the CPU")])
    }

    /// The sets of kernels to choose among. There is at least one.
    fn candidates(&self, adapter: &Adapter) -> Result<Vec<Features>> {
        let Some(names) = &self.options.gpu_kernels else {
            let mut candidates = adapter.candidates();
            if self.options.batch_invariant {
                candidates.truncate(1);
            }
            return Ok(candidates);
        };
        let features: Features = names.parse()?;
        adapter.check_features(features)?;
        if self.options.batch_invariant && !features.is_batch_invariant() {
            let error = error!(InvalidInput, "the GPU kernels f16 and matrices are not batch-invariant");
            return Err(
                error.remedy("drop them from {}, or drop {}", &[OptionName::GpuKernels, OptionName::BatchInvariant])
            );
        }
        Ok(vec![features])
    }

    /// The result of the trial on the last `wanted` layers, of which `fitting` fit the GPU at once. It is `None` if no trial
    /// is needed, or if this is not the time for one.
    fn verdict(
        &self,
        adapter: &Adapter,
        candidates: &[Features],
        wanted: usize,
        fitting: usize,
    ) -> Result<Option<Verdict>> {
        let options = self.options;
        let are_named = options.gpu_kernels.is_some();
        if (are_named || adapter.kind == Kind::Software) && !options.batch_invariant {
            return Ok(None);
        }
        let trial = Trial::new(self.architectures, wanted, fitting);
        let key = trial.key(adapter, candidates);
        let remembered = self.cache.get(&key);
        if remembered.is_some() || self.trials == Trials::Remembered {
            return Ok(remembered);
        }

        options.warnings.report(&format!("{} is being tried on this kind of model, which is done once", adapter.name));
        let threads = self.architectures.cpu.threads();
        let open = |features| Ok(Box::new(GpuDevice::open(adapter, features, threads, false)?) as _);
        let fallback = Some(Features::default()).filter(|plain| !are_named && !candidates.contains(plain));
        self.cache.run(&key, |attempts| trial.run(open, candidates, fallback, attempts)).map(Some)
    }

    /// A warning for each thing that the model has less of than it would with more GPU memory.
    fn shortfalls(&self, share: &GpuShare, wanted: usize, gpu: &str) -> Vec<String> {
        let GpuShare { layers, parallel, capacity } = *share;
        let all = self.architectures.model.sizes.layers;
        let mut warnings = Vec::new();
        if layers < wanted {
            warnings.push(format!("only {layers} of the {all} layers fit on {gpu}, so the others run on the CPU"));
        }
        if capacity.context < self.max_context {
            let context = capacity.context;
            warnings.push(format!("the context is {context} tokens, to fit the GPU's memory; set it to have another"));
        }
        if parallel < self.options.parallel() {
            warnings.push(format!(
                "the batch holds {parallel} of {} requests, to fit the GPU's memory; put fewer layers there to have more",
                self.options.parallel()
            ));
        }
        warnings
    }
}

/// How many of the last layers the GPU has kernels for, and what it lacks for the one before them. It is `None` if the GPU
/// can run everything.
fn runnable_layers(architectures: Architectures) -> Option<(usize, String)> {
    let Architecture { plan, audio, sizes, .. } = architectures.model;
    let encoder = audio.iter().flat_map(|audio| [&audio.stem, &audio.layers]);
    let mut unsplit = encoder.chain(architectures.draft_model.map(|draft| &draft.plan));
    if let Some(missing) = unsplit.find_map(|plan| missing_kernel(plan, 0..plan.stages.len())) {
        return Some((0, missing));
    }
    // The first stage is the embedding, which goes to the same device as the first layer. The last is the head.
    (0..plan.stages.len()).rev().find_map(|stage| {
        let missing = missing_kernel(plan, stage..stage + 1)?;
        Some((sizes.layers.saturating_sub(stage.max(1)), missing))
    })
}

fn weight_bytes(model: &Architecture) -> usize {
    let plans = [&model.plan].into_iter().chain(model.audio.iter().map(|audio| &audio.layers));
    plans.flat_map(Plan::weights).map(|weight| weight.rows() * weight.row_bytes()).sum()
}

/// The adapter for a user who asked for one.
fn requested_adapter(adapters: Vec<Adapter>, options: &LoadOptions) -> Result<Adapter> {
    let count = adapters.len();
    let number = options.gpu_adapter.unwrap_or(0);
    if count == 0 {
        let error = error!(Runtime, "there is no GPU: no Vulkan, Metal or DirectX 12 driver offers one");
        return Err(error.remedy("install your card's driver, or use {} cpu", &[OptionName::Device]));
    }
    let adapter = adapters.into_iter().nth(number).ok_or_else(|| {
        error!(InvalidInput, "there is no GPU {number}; give one from 0 to {}", count - 1)
            .append_options(", as {} lists them", &[OptionName::GpuList])
    })?;
    if adapter.kind == Kind::Software && options.device != Device::Gpu {
        let error = error!(InvalidInput, "{} is no real GPU, and is far slower than the CPU", adapter.name);
        return Err(error.remedy("give {} gpu to use it anyway", &[OptionName::Device]));
    }
    Ok(adapter)
}
