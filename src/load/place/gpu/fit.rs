//! Shares out a GPU's memory. Layers and a useful context come first, and idle checkpoints take what is left.

use tokenmill_core::{OptionName, Result, error};
use tokenmill_gpu::{Adapter, Features, Kind};
use tokenmill_models::Architecture;

use crate::{
    LoadOptions,
    load::{
        place::{
            budget::{USUAL_CONTEXT, largest_where},
            layout::Capacity,
            offload::{GpuShare, SplitPlan},
            system,
        },
        resolve::Architectures,
    },
};

/// The memory that is left to the driver and the shaders.
pub(super) const DRIVER_BYTES: u64 = 256 << 20;

/// The share of the rest of a GPU's free memory that a model may take.
const FREE_SHARE: f64 = 0.95;

/// The choices for the number of tokens in a step. The largest fills a large card.
const STEP_ROWS: [usize; 3] = [128, 256, 512];

/// A context that holds a coding agent's prompt, with room to work.
const USEFUL_CONTEXT: usize = 32_768;

pub(super) struct Fit<'a> {
    adapter: &'a Adapter,
    features: Features,
    architectures: Architectures<'a>,
    options: &'a LoadOptions,
    /// The bytes that the model may take.
    room: u64,
}

impl<'a> Fit<'a> {
    pub fn new(
        adapter: &'a Adapter,
        features: Features,
        architectures: Architectures<'a>,
        options: &'a LoadOptions,
    ) -> Self {
        Self { adapter, features, architectures, options, room: usable_memory(adapter) }
    }

    /// What the model gets of up to `wanted` layers, and of a context of up to `max_context`. `docs/gpu.md` has the order.
    pub fn share(&self, wanted: usize, max_context: usize) -> Result<GpuShare> {
        let [least_rows, .., most_rows] = STEP_ROWS;
        let parallel = self.options.parallel();
        let capacity = Capacity { rows: most_rows, context: max_context, cache_share: 1.0 };
        let everything = GpuShare { layers: wanted, parallel, capacity };
        if self.fits(everything) {
            return Ok(everything);
        }

        let is_context_set = self.options.context.is_some();
        let at_most = |context: usize| if is_context_set { max_context } else { context.min(max_context) };
        let capacity = Capacity { rows: least_rows, context: at_most(USUAL_CONTEXT), cache_share: 0.0 };
        let least = GpuShare { layers: wanted, parallel: 1, capacity };
        let mut share = self.grow(least, 0, wanted, |share, layers| share.layers = layers);
        if share.layers == 0 || (share.layers < wanted && self.options.needs_gpu()) {
            return Err(self.refusal(least, share.layers)?);
        }

        let set_context = |share: &mut GpuShare, context| share.capacity.context = context;
        if share.layers < wanted {
            // The model is split anyway, so up to an eighth of the GPU's layers make way for the context.
            let GpuShare { layers, .. } = share;
            set_context(&mut share, at_most(USEFUL_CONTEXT));
            share = self.grow(share, layers - layers / 8, layers, |share, layers| share.layers = layers);
        }
        share = self.grow(share, capacity.context, at_most(USEFUL_CONTEXT), set_context);
        share = self.grow(share, 0, STEP_ROWS.len() - 1, |share, index| share.capacity.rows = STEP_ROWS[index]);
        share = self.grow(share, 1, parallel, |share, parallel| share.parallel = parallel);
        share = self.grow(share, share.capacity.context, max_context, set_context);
        Ok(self.grow(share, 0, 100, |share, percent| share.capacity.cache_share = percent as f64 / 100.0))
    }

    /// Sets one size of a share to the largest value from `low` to `high` that fits, or else to `low`.
    fn grow(&self, share: GpuShare, low: usize, high: usize, set: impl Fn(&mut GpuShare, usize)) -> GpuShare {
        let with = |value| {
            let mut share = share;
            set(&mut share, value);
            share
        };
        with(largest_where(low, high, |value| self.fits(with(value))))
    }

    fn fits(&self, share: GpuShare) -> bool {
        self.needed_bytes(share).is_ok_and(|bytes| bytes <= self.room)
    }

    fn needed_bytes(&self, share: GpuShare) -> Result<u64> {
        let layout = share.layout(self.architectures, self.options);
        let mut components = layout.components(self.architectures).into_iter();
        let mut bytes = 0;
        if let Some(split) = split_plan(self.architectures.model, share.layers) {
            // Of the first component, which is the model itself, only the last layers count.
            components.next();
            bytes += self.adapter.footprint(self.features, &split.gpu, 1..2, &layout.model.limits)?;
        }
        for (component, plan) in components {
            bytes += self.adapter.footprint(self.features, plan, 0..plan.stages.len(), &component.limits)?;
        }
        Ok(bytes)
    }

    /// The error for a share of which only `fitting` layers fit.
    fn refusal(&self, share: GpuShare, fitting: usize) -> Result<tokenmill_core::Error> {
        let error = error!(
            Runtime,
            "{} has room for {}M, and {} layers with a context of {} need {}M",
            self.adapter.name,
            self.room >> 20,
            share.layers,
            share.capacity.context,
            self.needed_bytes(share)? >> 20
        );
        let error = error.remedy("lower {}", &[OptionName::Context]);
        Ok(if fitting == 0 {
            error.append_options(", or use {} cpu", &[OptionName::Device])
        } else {
            error.append_options(", or give {}", &[OptionName::GpuLayers]).append(&format!(" {fitting}"))
        })
    }
}

fn usable_memory(adapter: &Adapter) -> u64 {
    let mut free = adapter.free_memory.unwrap_or_else(system::available);
    if matches!(adapter.kind, Kind::Unified | Kind::Integrated) {
        // Such a GPU's figure is a fixed share of the CPU's memory, whatever other programs hold.
        free = free.min(system::available());
    }
    (free.saturating_sub(DRIVER_BYTES) as f64 * FREE_SHARE) as u64
}

/// Splits a model's plan before its last `gpu_layers`, unless those are all.
pub(super) fn split_plan(model: &Architecture, gpu_layers: usize) -> Option<SplitPlan> {
    let all = model.sizes.layers;
    (gpu_layers < all).then(|| {
        let [cpu, gpu] = model.plan.split(1 + all - gpu_layers);
        SplitPlan { cpu, gpu }
    })
}
