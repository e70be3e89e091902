//! Fits a model into an amount of memory: by its step, its context, its cache, and the weights that stay in their files.

use tokenmill_core::{CacheKind, PAGE_SIZE, Plan, Result, ensure, os};
use tokenmill_cpu::{CpuDevice, Footprint};

use super::{
    layout::{Layout, Part, Shape},
    system,
};
use crate::{LoadOptions, ModelInfo, found::Found};

const MIB: u64 = 1 << 20;

/// Stacks, the heap's slack, requests on their way, and code that has yet to run.
const FIXED_BYTES: u64 = 10 * MIB;

/// For each token of the vocabulary: the tree that grammars walk, and each running reply's sampler.
const GRAMMAR_BYTES: u64 = 200;
const SAMPLER_BYTES: u64 = 12;

/// The parts of the file that each thread holds while it packs, of which there are at most eight.
const PACKING_BYTES: u64 = 8 * MIB;

/// Pages are mapped in huge pages where the system has them.
const HUGE_PAGE: u64 = 2 * MIB;

/// The pages and slots on their way to or from a cache folder.
const DISK_ENTRIES: u64 = 7;

/// A context that the user left open is never cut to less.
const LEAST_CONTEXT: usize = 512;
const LEAST_SPEECH_CONTEXT: usize = 2048;

/// The rows of a step. The most pay only for streamed weights, which they read half as often.
const ROWS: [usize; 4] = [64, 128, 256, 512];

/// What is expected of a context that the user left open. No weight is streamed for the sake of more.
pub(crate) const USUAL_CONTEXT: usize = 4096;

/// A model is taken to fit if its weights and cache do, with this much more.
const USUAL_BYTES: u64 = 256 * MIB;

/// The share of the available memory that a model takes if it does not fit. The rest is for reading ahead.
const AVAILABLE_SHARE: f64 = 0.85;

/// How a model fits its budget.
#[derive(Default)]
pub(crate) struct Fit {
    /// The smallest budget that works.
    pub least: u64,
    /// What it may yet take, once it is loaded.
    pub working: u64,
    pub streamed: u64,
    pub notices: Vec<String>,
}

/// A cap on the resident memory of the process.
pub(crate) struct Budget {
    /// It is absent if there is enough.
    cap: Option<u64>,
    peak_before: Option<u64>,
}

fn size(bytes: u64) -> String {
    format!("{}M", bytes.div_ceil(MIB))
}

impl Budget {
    /// The user's, or else what is available if that may be too little. It must be taken before the tokenizer is read.
    pub fn of(found: &Found, options: &LoadOptions) -> Self {
        Self { cap: options.memory.or_else(|| Self::shortage(found, options)), peak_before: os::peak_memory() }
    }

    /// The cap for a model that may not fit what is available.
    fn shortage(found: &Found, options: &LoadOptions) -> Option<u64> {
        let parts = Layout::unlimited(found, options).parts.into_iter().filter(|_| found.offload.is_none());
        let needs = parts.map(|part| {
            let weights = part.plan.weights().into_iter().map(|weight| weight.rows() * weight.row_bytes());
            let [pages, windows, slot] = CacheKind::ALL.map(|store| part.plan.stored_bytes(store));
            let open = options.context.map_or(part.spare.pages.max(USUAL_CONTEXT / PAGE_SIZE), |_| usize::MAX);
            let paged = (pages * PAGE_SIZE).saturating_mul(part.limits.pages.min(open));
            let seated = (windows * part.limits.window_pages_per_sequence() * PAGE_SIZE + slot)
                .saturating_mul(part.limits.seq_states);
            (weights.sum::<usize>() as u64).saturating_add(paged as u64).saturating_add(seated as u64)
        });
        let (needed, available) = (needs.reduce(u64::saturating_add)?, system::available());
        let is_short = available < needed.saturating_add(USUAL_BYTES);
        is_short.then(|| system::resident() + (available as f64 * AVAILABLE_SHARE) as u64)
    }

    pub fn is_limited(&self) -> bool {
        self.cap.is_some()
    }

    /// Lays a model out. What the process holds by now, the tokenizer included, counts against the cap.
    pub fn fit<'a>(&self, found: &'a Found, options: &LoadOptions) -> Result<(Layout<'a>, Fit)> {
        let unlimited = Layout::unlimited(found, options);
        if unlimited.parts.is_empty() {
            return Ok((unlimited, Fit::default()));
        }
        let (held, sizer) = (system::resident(), Sizer::new(found, options)?);
        let least_context = if found.network.audio().is_some() { LEAST_SPEECH_CONTEXT } else { LEAST_CONTEXT };
        let context = if options.context.is_some() { found.context } else { found.context.min(least_context) };
        let mut shape = Shape { rows: ROWS[0], context, cache: 0.0 };
        let peak = os::peak_memory().filter(|&peak| Some(peak) > self.peak_before).unwrap_or(0);
        // What the process holds differs a little from run to run, and the figure that is given must work in the next.
        let least = peak.max(held + sizer.working(shape));
        let mut fit = Fit { least: (least + 2 * MIB).next_multiple_of(MIB), ..Fit::default() };
        let Some(cap) = self.cap else { return Ok((unlimited, fit)) };
        let (subject, remedy) = match options.memory {
            Some(_) => ("the memory budget is too small", "the smallest that works is"),
            None => ("too little memory is available", "free some or lower the context, since it needs"),
        };
        ensure!(
            cap >= least,
            InvalidInput,
            "{subject} for this model with a context of {context}; {remedy} {}",
            size(fit.least)
        );

        let (room, weights) = (cap - held, sizer.weights().sum::<u64>());
        shape = sizer.grow(shape, room);
        let mut spare = room - sizer.working(shape);
        // The system's cache gets what the process leaves. If that cannot hold what is streamed, it only slows the reading.
        let ring = sizer.footprints[0][0].ring as u64;
        let is_cached = weights.saturating_sub(spare) <= system::available().saturating_sub(room);
        let has_ring = os::READS_UNCACHED && !is_cached && spare >= ring;
        spare -= if has_ring { ring } else { 0 };
        let (mut layout, mut left) = (Layout::shaped(found, options, shape), spare);
        if has_ring {
            layout.parts[0].device = found.device.past_the_cache();
        }
        let mut parts: Vec<_> = layout.parts.iter_mut().zip(sizer.weights()).collect();
        // A draft model is read several times for each step of the larger one.
        parts.rotate_left(usize::from(found.drafts.architecture().is_some()));
        for (part, weights) in parts {
            part.device = part.device.keeping(left.min(weights) as usize);
            left -= left.min(weights);
        }
        (fit.working, fit.streamed) = (sizer.working(shape), weights.saturating_sub(spare));
        if options.memory.is_none() && fit.streamed > 0 {
            let (cap, streamed) = (size(cap), size(fit.streamed));
            fit.notices.push(format!(
                "the model does not fit the {cap} of memory that is available, so {streamed} of its weights are streamed \
                 from disk, which is slower"
            ));
        }
        if shape.context < found.context && found.network.audio().is_none() {
            let context = shape.context;
            fit.notices.push(format!("the context is {context} tokens, to fit the memory; set it to have another"));
        }
        Ok((layout, fit))
    }
}

/// The device for the layers that a GPU leaves to the CPU. It streams them if they do not fit what is available.
pub(crate) fn beside_gpu(Part { limits, device, .. }: &Part, plan: &Plan, info: &mut ModelInfo) -> Result<CpuDevice> {
    let room = (system::available().saturating_sub(2 * USUAL_BYTES) as f64 * AVAILABLE_SHARE) as u64;
    info.streamed_bytes = (device.footprint(plan, limits)?.weights as u64).saturating_sub(room);
    if info.streamed_bytes == 0 {
        return Ok(*device);
    }
    let streamed = size(info.streamed_bytes);
    info.warnings
        .push(format!("the CPU's layers do not fit the memory, so {streamed} are streamed from disk, which is slower"));
    Ok(device.keeping(room as usize))
}

/// The largest number in a range for which a condition still holds, or else the first.
pub(crate) fn largest(mut low: usize, mut high: usize, holds: impl Fn(usize) -> bool) -> usize {
    while low < high {
        let middle = high - (high - low) / 2;
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    low
}

/// Works out what a model takes in any shape.
struct Sizer<'a> {
    found: &'a Found,
    options: &'a LoadOptions,
    /// That of each part, for each of [`ROWS`].
    footprints: Vec<Vec<Footprint>>,
}

impl<'a> Sizer<'a> {
    fn new(found: &'a Found, options: &'a LoadOptions) -> Result<Self> {
        let footprints = ROWS.iter().map(|&rows| {
            let parts = Layout::shaped(found, options, Shape { rows, context: found.context, cache: 0.0 }).parts;
            parts.iter().map(|part| part.device.footprint(part.plan, &part.limits)).collect()
        });
        Ok(Self { found, options, footprints: footprints.collect::<Result<_>>()? })
    }

    fn weights(&self) -> impl Iterator<Item = u64> {
        self.footprints[0].iter().map(|footprint| footprint.weights as u64)
    }

    /// Spends on the smallest shape what is worth more there than in resident weights. `docs/memory.md` has the order.
    fn grow(&self, mut shape: Shape, room: u64) -> Shape {
        let (weights, context) = (self.weights().sum::<u64>(), self.found.context);
        let spare = |shape: Shape| room.saturating_sub(self.working(shape));
        // Whatever the weights leave may be spent, and at their cost a share of all that is spare.
        let affords = |from: Shape, to: Shape, share: f64| {
            self.working(to) <= room && spare(to) >= weights.min((spare(from) as f64 * (1.0 - share)) as u64)
        };
        let longest = |from: Shape, most: usize, share: f64| {
            largest(from.context, most, |context| affords(from, Shape { context, ..from }, share))
        };
        shape.context = longest(shape, context.min(USUAL_CONTEXT), 0.25);
        shape.rows =
            ROWS[..3].iter().copied().rfind(|&rows| affords(shape, Shape { rows, ..shape }, 0.5)).unwrap_or(ROWS[0]);
        if shape.rows == ROWS[2] {
            shape.context = longest(shape, context, 0.0);
        }
        let share = if spare(shape) < weights { 0.2 } else { 0.0 };
        if share > 0.0 && affords(shape, Shape { rows: ROWS[3], ..shape }, 0.25) {
            shape.rows = ROWS[3];
        }
        let cache = |thousandths: usize| Shape { cache: thousandths as f64 / 1000.0, ..shape };
        cache(largest(0, 1000, |thousandths| affords(shape, cache(thousandths), share)))
    }

    /// All but the weights.
    fn working(&self, shape: Shape) -> u64 {
        let (parts, options) = (Layout::shaped(self.found, self.options, shape).parts, self.options);
        let footprints = &self.footprints[ROWS.partition_point(|&rows| rows < shape.rows)];
        let devices = parts.iter().zip(footprints).map(|(part, footprint)| {
            let store = |store: CacheKind| {
                (part.limits.count(store) as u64).saturating_mul(footprint.pages[store as usize] as u64)
            };
            let stores = CacheKind::ALL.map(store).map(|bytes| bytes.min(1 << 56).next_multiple_of(HUGE_PAGE));
            footprint.buffers as u64 + stores.iter().sum::<u64>()
        });
        let entry = if options.cache_dir.is_some() { footprints[0].pages.iter().sum::<usize>() as u64 } else { 0 };
        let each_token = GRAMMAR_BYTES + SAMPLER_BYTES * options.parallel() as u64;
        let running = devices.sum::<u64>() + DISK_ENTRIES * entry + each_token * parts[0].limits.vocabulary as u64;
        FIXED_BYTES + running.max(PACKING_BYTES * self.found.device.threads().min(8) as u64)
    }
}
