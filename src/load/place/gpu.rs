//! Picks a GPU, and offloads as many of a model's last layers to it as are asked for or as its memory allows.

use tokenmill_core::{Op, OptionName, Plan, Result, error};
use tokenmill_gpu::{Adapter, Features, GpuDevice, Kind, missing_kernel};
use tokenmill_models::Architecture;

use super::{
    budget::{USUAL_CONTEXT, largest_where},
    layout::Layout,
    offload::{GpuChoice, Offload, OpenedGpu, SplitPlan},
    system,
};
use crate::{
    Gpu, LoadOptions,
    load::resolve::{Architectures, ResolvedModel},
};

/// A model with fewer bytes of weights has answered on the CPU before a GPU's driver is ready.
const MIN_WEIGHT_BYTES: usize = 128 << 20;

/// The memory that is left to the driver and the shaders.
const DRIVER_BYTES: u64 = 256 << 20;

/// The share of the rest of a GPU's free memory that a model may take.
const FREE_SHARE: f64 = 0.95;

/// The choices for the number of tokens in a step. The largest fills a large card.
const STEP_ROWS: [usize; 4] = [512, 256, 128, MIN_STEP_ROWS];
const MIN_STEP_ROWS: usize = 64;

/// The most multiply-adds in a step. Systems reset a GPU whose work takes a few seconds, so these are what a fast GPU,
/// and any other, should do in one second.
const FAST_STEP_MULTIPLIES: usize = 4_400_000_000_000;
const SLOW_STEP_MULTIPLIES: usize = 500_000_000_000;

pub(super) fn list() -> Vec<Gpu> {
    Adapter::all().iter().map(|adapter| describe(adapter, adapter.features)).collect()
}

fn describe(adapter: &Adapter, features: Features) -> Gpu {
    let &Adapter { api, kind, free_memory, .. } = adapter;
    Gpu { name: adapter.name.clone(), api, kind: kind.name(), free_memory, kernels: features.to_string() }
}

/// Decides whether a model runs on a GPU, and how much of it.
pub(super) fn choose(model: &ResolvedModel, options: &LoadOptions) -> Result<GpuChoice> {
    let Some(architectures) = model.architectures() else { return Ok(GpuChoice::default()) };
    let may_pay =
        || options.allows_gpu() && weight_bytes(architectures.model) >= MIN_WEIGHT_BYTES && Adapter::may_be_real();
    if options.needs_gpu() || may_pay() {
        choose_among(Adapter::all(), architectures, model.context, options)
    } else {
        Ok(GpuChoice::default())
    }
}

fn choose_among(
    adapters: Vec<Adapter>,
    architectures: Architectures,
    max_context: usize,
    options: &LoadOptions,
) -> Result<GpuChoice> {
    let adapter = if options.needs_gpu() {
        requested_adapter(adapters, options)?
    } else {
        let Some(adapter) = adapters.into_iter().next().filter(|adapter| adapter.kind.is_fast()) else {
            return Ok(GpuChoice::default());
        };
        adapter
    };

    let all = architectures.model.sizes.layers;
    let mut wanted = options.gpu_layers.unwrap_or(usize::MAX).min(all);
    let mut warnings = Vec::new();
    if let Some((runnable, missing)) = runnable_layers(architectures).filter(|&(runnable, _)| runnable < wanted) {
        let rest = match all - runnable {
            _ if runnable == 0 => format!("all {all} layers run"),
            1 => format!("the first of the {all} layers runs"),
            count => format!("the first {count} of the {all} layers run"),
        };
        warnings.push(format!("the GPU has no kernels for {missing}, so {rest} on the CPU"));
        if runnable == 0 {
            return Ok(GpuChoice { warnings, ..GpuChoice::default() });
        }
        wanted = runnable;
    }
    let offload = match fit(adapter, architectures, wanted, max_context, options) {
        Ok(offload) => offload,
        Err(cause) if options.needs_gpu() => return Err(cause),
        Err(cause) => return Ok(GpuChoice { error: Some(cause), ..GpuChoice::default() }),
    };

    let Offload { layers, context, gpu: Gpu { ref name, .. }, .. } = offload;
    if layers < wanted && options.gpu_layers.is_none() {
        warnings.push(format!("only {layers} of the {all} layers fit on {name}, so the others run on the CPU"));
    }
    if context < max_context {
        warnings.push(format!("the context is {context} tokens, to fit the GPU's memory; set it to have another"));
    }
    if layers >= all && options.kernels.is_some() {
        let error = error!(InvalidInput, "the CPU's kernels are not used when every layer is on the GPU");
        return Err(error.remedy("drop {}, or give {}", &[OptionName::Kernels, OptionName::GpuKernels]));
    }
    Ok(GpuChoice { offload: Some(offload), error: None, warnings })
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

/// Layers come first. A context that the user did not set gets the memory that they leave.
fn fit(
    adapter: Adapter,
    architectures: Architectures,
    wanted: usize,
    max_context: usize,
    options: &LoadOptions,
) -> Result<Offload> {
    adapter.check()?;
    let features = options.gpu_kernels.as_deref().map_or(Ok(adapter.features), str::parse)?;
    adapter.check_features(features)?;
    let room = usable_memory(&adapter);
    let model = architectures.model;
    let rows = step_rows(&model.plan, adapter.kind);
    let needed_bytes = |layers: usize, context: usize| -> Result<u64> {
        let layout = Layout::with_rows(architectures, rows, context, options);
        let mut components = layout.components(architectures).into_iter();
        let mut bytes = 0;
        if let Some(split) = split_plan(model, layers) {
            // Of the first component, which is the model itself, only the last layers count.
            components.next();
            bytes += adapter.footprint(features, &split.gpu, 1..2, &layout.model.limits)?;
        }
        for (component, plan) in components {
            bytes += adapter.footprint(features, plan, 0..plan.stages.len(), &component.limits)?;
        }
        Ok(bytes)
    };
    let fits = |layers, context| needed_bytes(layers, context).is_ok_and(|bytes| bytes <= room);

    let min_context = if options.context.is_some() { max_context } else { max_context.min(USUAL_CONTEXT) };
    let layers = if fits(wanted, min_context) {
        wanted
    } else {
        largest_where(0, wanted - 1, |layers| fits(layers, min_context))
    };
    if layers == 0 || (layers < wanted && options.needs_gpu()) {
        let name = &adapter.name;
        let needed = needed_bytes(wanted, min_context)? >> 20;
        let error = error!(
            Runtime,
            "{name} has room for {}M, and {wanted} layers with a context of {min_context} need {needed}M",
            room >> 20
        );
        let error = error.remedy("lower {} or {}", &[OptionName::Context, OptionName::Parallel]);
        return Err(if layers == 0 {
            error.append_options(", or use {} cpu", &[OptionName::Device])
        } else {
            error.append_options(", or give {}", &[OptionName::GpuLayers]).append(&format!(" {layers}"))
        });
    }
    let context = if fits(layers, max_context) {
        max_context
    } else {
        largest_where(min_context, max_context, |context| fits(layers, context))
    };

    let gpu = describe(&adapter, features);
    let open = Box::new(move |threads: usize, options: &LoadOptions| open(&adapter, features, threads, options));
    Ok(Offload { gpu, layers, rows, context, split: split_plan(model, layers), open })
}

fn usable_memory(adapter: &Adapter) -> u64 {
    let mut free = adapter.free_memory.unwrap_or_else(system::available);
    if adapter.kind == Kind::Unified {
        // Apple's figure is a fixed share of the memory, whatever other programs hold.
        free = free.min(system::available());
    }
    (free.saturating_sub(DRIVER_BYTES) as f64 * FREE_SHARE) as u64
}

/// Splits a model's plan before its last `gpu_layers`, unless those are all.
fn split_plan(model: &Architecture, gpu_layers: usize) -> Option<SplitPlan> {
    let all = model.sizes.layers;
    (gpu_layers < all).then(|| {
        let [cpu, gpu] = model.plan.split(1 + all - gpu_layers);
        SplitPlan { cpu, gpu }
    })
}

/// Kernels that the user did not name must pass a self-test, and those that a driver gets wrong are given up.
fn open(adapter: &Adapter, features: Features, threads: usize, options: &LoadOptions) -> Result<OpenedGpu> {
    let open_with = |features| GpuDevice::open(adapter, features, threads, options.profile);
    if options.gpu_kernels.is_some() {
        return Ok(OpenedGpu {
            device: Box::new(open_with(features)?),
            gpu: describe(adapter, features),
            warning: None,
        });
    }
    let open_and_test = |features| -> Result<GpuDevice> {
        let device = open_with(features)?;
        if adapter.kind != Kind::Software {
            device.self_test()?;
        }
        Ok(device)
    };
    let device = open_and_test(features)
        .or_else(|_| open_and_test(Features { matrices: false, ..features }))
        .or_else(|_| open_and_test(Features::default()))?;
    let working = device.features();
    let warning = (working != features)
        .then(|| format!("the driver of {} fails the kernels {features}, so {working} run", adapter.name));
    Ok(OpenedGpu { device: Box::new(device), gpu: describe(adapter, working), warning })
}

fn weight_bytes(model: &Architecture) -> usize {
    let plans = [&model.plan].into_iter().chain(model.audio.iter().map(|audio| &audio.layers));
    plans.flat_map(Plan::weights).map(|weight| weight.rows() * weight.row_bytes()).sum()
}

/// The most tokens in a step that keep it short enough for this kind of GPU.
fn step_rows(plan: &Plan, kind: Kind) -> usize {
    let per_op = plan.ops(0..plan.stages.len() - 1).map(|(_, op)| {
        let all: usize = op.linear_weights().iter().map(|linear| linear.weight.rows() * linear.weight.columns()).sum();
        if let Op::Moe { moe, .. } = op { all / moe.experts.len() * moe.top_k } else { all }
    });
    let multiplies_per_token = per_op.sum::<usize>().max(1);
    let max_multiplies = if kind.is_fast() { FAST_STEP_MULTIPLIES } else { SLOW_STEP_MULTIPLIES };
    STEP_ROWS.into_iter().find(|&rows| rows <= max_multiplies / multiplies_per_token).unwrap_or(MIN_STEP_ROWS)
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
    if adapter.kind == Kind::Software && options.device != crate::Device::Gpu {
        let error = error!(InvalidInput, "{} is no real GPU, and is far slower than the CPU", adapter.name);
        return Err(error.remedy("give {} gpu to use it anyway", &[OptionName::Device]));
    }
    Ok(adapter)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::load::resolve::{Backend, resolve};

    const CONTEXT: usize = 100_000;

    /// `tiny/qwen3_5`, as if it had been trained for a long context.
    fn model() -> ResolvedModel {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tiny/qwen3_5");
        let mut model = resolve(&folder, &LoadOptions::default()).unwrap();
        if let Backend::Plan(architecture) = &mut model.backend {
            architecture.sizes.context = CONTEXT;
        }
        model
    }

    /// What the model would get of the first adapter, if that were of this kind and had so much room.
    fn choose(kind: Kind, room: u64, change: fn(&mut LoadOptions)) -> Result<GpuChoice> {
        let mut adapter = Adapter::all().swap_remove(0);
        adapter.kind = kind;
        adapter.free_memory = Some(DRIVER_BYTES + room);
        let mut options = LoadOptions::default();
        change(&mut options);
        choose_among(vec![adapter], model().architectures().unwrap(), CONTEXT, &options)
    }

    fn layers(choice: &GpuChoice) -> usize {
        choice.offload.as_ref().map_or(0, |offload| offload.layers)
    }

    fn context(choice: &GpuChoice) -> usize {
        choice.offload.as_ref().map_or(CONTEXT, |offload| offload.context)
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn auto_takes_only_a_fast_gpu_and_says_what_did_not_fit() {
        let kinds = [Kind::Discrete, Kind::Unified, Kind::Integrated, Kind::Software];
        let choices = kinds.map(|kind| choose(kind, 1 << 30, |_| ()).unwrap());
        let all = model().backend.sizes().layers;
        assert_eq!(choices.each_ref().map(layers), [all, all, 0, 0]);
        assert!(choices.iter().all(|choice| choice.warnings.is_empty() && context(choice) == CONTEXT));

        let with = |room: usize| choose(Kind::Discrete, room as u64, |_| ()).unwrap();
        let short = largest_where(0, 1 << 30, |room| layers(&with(room)) < all);
        let split = with(short);
        let whole = with(short + (1 << 20));
        assert!((1..all).contains(&layers(&split)) && split.warnings[0].contains("the others run on the CPU"));
        assert!(
            (USUAL_CONTEXT + 1..CONTEXT).contains(&context(&whole)) && whole.warnings[0].contains("the context is")
        );
        assert!(layers(&with(0)) == 0 && with(0).error.is_some_and(|error| error.to_string().contains("has room for")));

        let refusal = choose(Kind::Discrete, short as u64, |options| options.device = crate::Device::Gpu).map(drop);
        assert!(refusal.unwrap_err().to_string().contains(&format!("give `gpu_layers` {}", layers(&split))));
        let refusal = choose(Kind::Software, 1 << 34, |options| options.gpu_layers = Some(1)).map(drop);
        assert!(refusal.unwrap_err().to_string().contains("no real GPU"));
        assert_eq!(layers(&choose(Kind::Integrated, 1 << 34, |options| options.gpu_layers = Some(1)).unwrap()), 1);
    }
}
