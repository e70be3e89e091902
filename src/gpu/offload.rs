//! Picks a GPU, and fits as many of a model's last layers on it as are asked for or as its memory allows.

use tokenmill_core::{Device, Op, Plan, Result, ensure, error};
use tokenmill_gpu::{Adapter, Features, GpuDevice, Kind};
use tokenmill_models::Architecture;

use crate::{
    Gpu, LoadOptions, ModelInfo,
    found::{Found, Network},
    memory::{self, Layout, USUAL_CONTEXT, largest},
};

/// A model with fewer bytes of weights has answered on the CPU before a GPU's driver is ready.
const LEAST_WEIGHT_BYTES: usize = 128 << 20;

/// The share of a GPU's free memory that a model may take, after so much for the driver and the shaders.
const FREE_SHARE: f64 = 0.95;
const DRIVER_BYTES: u64 = 256 << 20;

/// The rows of a step. The most fill a large card. Systems reset a GPU whose work takes a few seconds, so a step has no more
/// multiplications than a fast GPU, or any other, should do in one.
const STEP_ROWS: [usize; 4] = [512, 256, 128, 64];
const STEP_PRODUCTS: [usize; 2] = [4_400_000_000_000, 500_000_000_000];

pub(super) fn gpus() -> Vec<Gpu> {
    Adapter::all().iter().map(|adapter| describe(adapter, adapter.features)).collect()
}

fn describe(adapter: &Adapter, features: Features) -> Gpu {
    let &Adapter { api, kind, free_memory, .. } = adapter;
    Gpu { name: adapter.name.clone(), api, kind: kind.name(), free_memory, kernels: features.to_string() }
}

/// The part of a model that runs on a GPU. A draft model or an audio encoder always goes there whole.
pub(crate) struct Offload {
    adapter: Adapter,
    features: Features,
    layers: usize,
    rows: usize,
    /// The plans of the CPU and of the GPU, unless it has every layer.
    split: Option<[Plan; 2]>,
}

impl Offload {
    /// Gives a model its offload, if it is to have one, and the context that fits then.
    pub fn choose(found: &mut Found, options: &LoadOptions) -> Result<()> {
        let Network::Plan(model) = &found.network else { return Ok(()) };
        let is_worth_a_look =
            || options.allows_gpu() && weight_bytes(model) >= LEAST_WEIGHT_BYTES && Adapter::may_be_real();
        if options.needs_gpu() || is_worth_a_look() {
            Self::choose_among(Adapter::all(), found, options)
        } else {
            Ok(())
        }
    }

    fn choose_among(adapters: Vec<Adapter>, found: &mut Found, options: &LoadOptions) -> Result<()> {
        let fitted = match options.needs_gpu() {
            true => Some(Self::fit(demand(adapters, options)?, found, options)?),
            false => adapters.into_iter().next().filter(|it| it.kind.is_fast()).and_then(|adapter| {
                let fitted = Self::fit(adapter, found, options);
                fitted.map_err(|cause| found.notices.push(format!("this runs on the CPU, since {cause}"))).ok()
            }),
        };
        let Some((offload, context)) = fitted else { return Ok(()) };
        let (name, layers, all) = (&offload.adapter.name, offload.layers, found.network.sizes().layers);
        if layers < all && options.gpu_layers.is_none() {
            found
                .notices
                .push(format!("only {layers} of the {all} layers fit on {name}, so the others run on the CPU"));
        }
        if context < found.context {
            found
                .notices
                .push(format!("the context is {context} tokens, to fit the GPU's memory; set it to have another"));
        }
        ensure!(
            layers < all || options.kernels.is_none(),
            InvalidInput,
            "the CPU's kernels are not used when every layer is on the GPU; drop --kernels, or give --gpu-kernels"
        );
        (found.offload, found.context) = (Some(offload), context);
        Ok(())
    }

    /// Layers come first. A context that the user left open gets the memory that they leave.
    fn fit(adapter: Adapter, found: &Found, options: &LoadOptions) -> Result<(Self, usize)> {
        adapter.check()?;
        let features = options.gpu_kernels.as_deref().map_or(Ok(adapter.features), str::parse)?;
        adapter.check_features(features)?;
        let free = adapter.free_memory.unwrap_or_else(memory::available);
        // Apple's figure is a fixed share of the memory, whatever other programs hold.
        let free = if adapter.kind == Kind::Unified { free.min(memory::available()) } else { free };
        let (room, all) =
            ((free.saturating_sub(DRIVER_BYTES) as f64 * FREE_SHARE) as u64, found.network.sizes().layers);
        let plan = Layout::unlimited(found, options).parts[0].plan;
        let (rows, split) =
            (step_rows(plan, adapter.kind), |layers: usize| (layers < all).then(|| plan.split(1 + all - layers)));
        let needs = |layers: usize, context: usize| {
            let (parts, halves) = (Layout::for_gpu(found, options, rows, context).parts, split(layers));
            let each = parts.iter().enumerate().map(|(index, part)| match halves.as_ref().filter(|_| index == 0) {
                Some([_, back]) => adapter.footprint(features, back, 1..2, &part.limits),
                None => adapter.footprint(features, part.plan, 0..part.plan.stages.len(), &part.limits),
            });
            each.sum::<Result<u64>>()
        };
        let fits = |layers, context| needs(layers, context).is_ok_and(|bytes| bytes <= room);

        let least = if options.context.is_some() { found.context } else { found.context.min(USUAL_CONTEXT) };
        let wanted = options.gpu_layers.unwrap_or(all).min(all);
        let layers = if fits(wanted, least) { wanted } else { largest(0, wanted - 1, |layers| fits(layers, least)) };
        if layers == 0 || (layers < wanted && options.needs_gpu()) {
            let (name, needed) = (&adapter.name, needs(wanted, least)? >> 20);
            let remedy =
                if layers == 0 { "use --device cpu".to_owned() } else { format!("give --gpu-layers {layers}") };
            return Err(error!(
                Runtime,
                "{name} has room for {}M, and {wanted} layers with a context of {least} need {needed}M; lower --context or \
                 --parallel, or {remedy}",
                room >> 20
            ));
        }
        let context = if fits(layers, found.context) {
            found.context
        } else {
            largest(least, found.context, |len| fits(layers, len))
        };
        Ok((Self { adapter, features, layers, rows, split: split(layers) }, context))
    }

    pub fn describe(&self, info: &mut ModelInfo) {
        (info.device, info.kernels) = ("gpu", self.adapter.api);
        (info.gpu, info.gpu_layers) = (Some(describe(&self.adapter, self.features)), self.layers);
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn split(&self) -> Option<&[Plan; 2]> {
        self.split.as_ref()
    }

    /// Kernels that the user did not name are tried first, and those that a real GPU's driver gets wrong are given up.
    pub fn open(&self, options: &LoadOptions, info: &mut ModelInfo) -> Result<Box<dyn Device>> {
        let Self { adapter, features, .. } = self;
        let open = |features| GpuDevice::open(adapter, features, info.threads, options.times_gpu_ops);
        if options.gpu_kernels.is_some() {
            return Ok(Box::new(open(*features)?));
        }
        let attempt = |features| match open(features)? {
            device if adapter.kind == Kind::Software => Ok(device),
            device => device.self_test().map(|()| device),
        };
        let device = attempt(*features)
            .or_else(|_| attempt(Features { matrices: false, ..*features }))
            .or_else(|_| attempt(Features::default()))?;
        if device.features() != *features {
            let (name, others) = (&adapter.name, device.features());
            info.warnings.push(format!("the driver of {name} fails the kernels {features}, so {others} run"));
            info.gpu = Some(describe(adapter, others));
        }
        Ok(Box::new(device))
    }
}

fn weight_bytes(model: &Architecture) -> usize {
    let plans = [&model.plan].into_iter().chain(model.audio.iter().map(|audio| &audio.layers));
    plans.flat_map(Plan::weights).map(|weight| weight.rows() * weight.row_bytes()).sum()
}

fn step_rows(plan: &Plan, kind: Kind) -> usize {
    let products = plan.ops(0..plan.stages.len() - 1).map(|(_, op)| {
        let all: usize = op.linear_weights().iter().map(|map| map.weight.rows() * map.weight.columns()).sum();
        if let Op::Experts { moe, .. } = op { all / moe.experts.len() * moe.top_k } else { all }
    });
    let most = STEP_PRODUCTS[usize::from(!kind.is_fast())] / products.sum::<usize>().max(1);
    STEP_ROWS.into_iter().find(|&rows| rows <= most).unwrap_or(STEP_ROWS[3])
}

/// The adapter for a user who asked for one.
fn demand(adapters: Vec<Adapter>, options: &LoadOptions) -> Result<Adapter> {
    let (count, number) = (adapters.len(), options.gpu_adapter.unwrap_or(0));
    ensure!(
        count > 0,
        Runtime,
        "there is no GPU: no Vulkan, Metal or DirectX 12 driver offers one; install your card's driver, or use --device cpu"
    );
    let adapter = adapters.into_iter().nth(number).ok_or_else(|| {
        error!(
            InvalidInput,
            "there is no GPU {number}; give one from 0 to {}, as `tokenmill inspect` lists them",
            count - 1
        )
    })?;
    ensure!(
        adapter.kind != Kind::Software || options.device == crate::Device::Gpu,
        InvalidInput,
        "{} is no real GPU, and is far slower than the CPU; give --device gpu to use it anyway",
        adapter.name
    );
    Ok(adapter)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// What `tiny/qwen3_5` is given of the first adapter, were that of this kind and had it so much room.
    fn choose(kind: Kind, room: u64, change: fn(&mut LoadOptions)) -> Result<Found> {
        let (mut options, mut adapter) = (LoadOptions::default(), Adapter::all().swap_remove(0));
        let mut found =
            Found::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tiny/qwen3_5"), &options)?;
        (adapter.kind, adapter.free_memory, found.context) = (kind, Some(DRIVER_BYTES + room), 100_000);
        if let Network::Plan(model) = &mut found.network {
            model.sizes.context = found.context;
        }
        change(&mut options);
        Offload::choose_among(vec![adapter], &mut found, &options).map(|()| found)
    }

    fn layers(found: &Found) -> usize {
        found.offload.as_ref().map_or(0, |offload| offload.layers)
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn auto_takes_only_a_fast_gpu_and_says_what_did_not_fit() {
        let kinds = [Kind::Discrete, Kind::Unified, Kind::Integrated, Kind::Software];
        let found = kinds.map(|kind| choose(kind, 1 << 30, |_| ()).unwrap());
        let all = found[0].network.sizes().layers;
        assert_eq!(found.each_ref().map(layers), [all, all, 0, 0]);
        assert!(found.iter().all(|found| found.notices.is_empty() && found.context == 100_000));

        let with = |room: usize| choose(Kind::Discrete, room as u64, |_| ()).unwrap();
        let short = largest(0, 1 << 30, |room| layers(&with(room)) < all);
        let (split, whole) = (with(short), with(short + (1 << 20)));
        assert!((1..all).contains(&layers(&split)) && split.notices[0].contains("the others run on the CPU"));
        assert!((USUAL_CONTEXT + 1..100_000).contains(&whole.context) && whole.notices[0].contains("the context is"));
        assert!(layers(&with(0)) == 0 && with(0).notices[0].contains("runs on the CPU, since"));

        let refusal = choose(Kind::Discrete, short as u64, |options| options.device = crate::Device::Gpu).map(drop);
        assert!(refusal.unwrap_err().to_string().contains(&format!("give --gpu-layers {}", layers(&split))));
        let refusal = choose(Kind::Software, 1 << 34, |options| options.gpu_layers = Some(1)).map(drop);
        assert!(refusal.unwrap_err().to_string().contains("no real GPU"));
        assert_eq!(layers(&choose(Kind::Integrated, 1 << 34, |options| options.gpu_layers = Some(1)).unwrap()), 1);
    }
}
