//! Fits a model into a memory budget, by trading its batch size, its context and its KV cache against the weights that
//! are streamed from disk.

use tokenmill_core::{CacheKind, PAGE_SIZE, Plan, Result, ensure, os};
use tokenmill_cpu::{CpuDevice, Footprint};

use super::{
    layout::{Capacity, Component, Layout},
    system,
};
use crate::{LoadOptions, load::resolve::Architectures};

const MIB: u64 = 1 << 20;

/// Stacks, the heap's slack, requests in flight, and code that has yet to be paged in.
const FIXED_BYTES: u64 = 10 * MIB;

/// For each token of the vocabulary: the trie for grammars, and each running request's sampler.
const GRAMMAR_BYTES: u64 = 200;
const SAMPLER_BYTES: u64 = 12;

/// The part of the file that each thread keeps mapped while it repacks weights.
const PACKING_BYTES: u64 = 8 * MIB;
const MAX_PACKING_THREADS: usize = 8;

/// The KV cache is mapped in huge pages where the system has them.
const HUGE_PAGE: u64 = 2 * MIB;

/// The entries that may be on their way to or from the disk cache.
const DISK_ENTRIES: u64 = 7;

/// A context that the user did not set is never cut to less.
const MIN_CONTEXT: usize = 512;
const MIN_SPEECH_CONTEXT: usize = 2048;

/// The choices for the number of tokens in a step.
const ROWS: [usize; 4] = [MIN_ROWS, 128, USUAL_ROWS, STREAMING_ROWS];
const MIN_ROWS: usize = 64;
const USUAL_ROWS: usize = 256;

/// Steps this large pay only for streamed weights, which they read half as often.
const STREAMING_ROWS: usize = 512;

/// If memory allows, a step has this many tokens for each thread, so that every op has enough tasks.
const ROWS_PER_THREAD: usize = 32;
const MAX_ROWS: usize = 1024;

/// How much of a context that the user did not set is expected to be used. No weight is streamed for the sake of more.
pub(super) const USUAL_CONTEXT: usize = 4096;

/// A model is taken to fit if its weights and KV cache do, with this much more.
const HEADROOM_BYTES: u64 = 256 * MIB;

/// The share of the available memory that a model takes if it does not fit. The rest is for reading ahead.
const AVAILABLE_SHARE: f64 = 0.85;

/// How a model fits its budget.
pub(crate) struct MemoryFit {
    pub layout: Layout,
    pub context: usize,
    /// The smallest budget that works.
    pub least_bytes: u64,
    /// What it may take beside its weights, once it is loaded.
    pub working_bytes: u64,
    /// The weights that stay in their files.
    pub streamed_bytes: u64,
    pub warnings: Vec<String>,
}

/// A cap on the resident memory of the process. It must be made before the tokenizer is read.
pub(super) struct Budget {
    /// It is `None` if there is enough memory.
    cap: Option<u64>,
    peak_before: Option<u64>,
}

fn mebibytes(bytes: u64) -> String {
    format!("{}M", bytes.div_ceil(MIB))
}

impl Budget {
    /// The user's budget, or else the available memory if that may be too little.
    pub fn new(architectures: Architectures, context: usize, options: &LoadOptions) -> Self {
        let cap = options.memory.or_else(|| cap_if_short(architectures, context, options));
        Self { cap, peak_before: os::peak_memory() }
    }

    pub fn unlimited() -> Self {
        Self { cap: None, peak_before: os::peak_memory() }
    }

    pub fn is_limited(&self) -> bool {
        self.cap.is_some()
    }

    /// Fits a model with a context of at most `max_context`. What the process holds by now counts against the cap.
    pub fn fit(&self, architectures: Architectures, max_context: usize, options: &LoadOptions) -> Result<MemoryFit> {
        let resident = system::resident();
        let estimator = Estimator::new(architectures, max_context, options)?;
        let is_speech = architectures.model.audio.is_some();
        let min_context = match options.context {
            Some(_) => max_context,
            None if is_speech => max_context.min(MIN_SPEECH_CONTEXT),
            None => max_context.min(MIN_CONTEXT),
        };
        let smallest = Capacity { rows: MIN_ROWS, context: min_context, cache_share: 0.0 };
        let peak = os::peak_memory().filter(|&peak| Some(peak) > self.peak_before).unwrap_or(0);
        let needed = peak.max(resident + estimator.working_bytes(smallest));
        // What the process holds differs a little from run to run, and the figure that is given must work in the next.
        let least_bytes = (needed + 2 * MIB).next_multiple_of(MIB);

        let Some(cap) = self.cap else {
            return Ok(MemoryFit {
                layout: Layout::unlimited(architectures, max_context, options),
                context: max_context,
                least_bytes,
                working_bytes: 0,
                streamed_bytes: 0,
                warnings: Vec::new(),
            });
        };
        let (subject, remedy) = match options.memory {
            Some(_) => ("the memory budget is too small", "the smallest that works is"),
            None => ("too little memory is available", "free some or lower the context, since it needs"),
        };
        ensure!(
            cap >= needed,
            InvalidInput,
            "{subject} for this model with a context of {min_context}; {remedy} {}",
            mebibytes(least_bytes)
        );

        let room = cap - resident;
        let capacity = estimator.grow(smallest, room);
        let working_bytes = estimator.working_bytes(capacity);
        let mut layout = Layout::new(architectures, capacity, options);
        let streamed_bytes = estimator.assign_weights(&mut layout, room, working_bytes);

        let mut warnings = Vec::new();
        if options.memory.is_none() && streamed_bytes > 0 {
            let cap = mebibytes(cap);
            let streamed = mebibytes(streamed_bytes);
            warnings.push(format!(
                "the model does not fit the {cap} of memory that is available, so {streamed} of its weights are streamed \
                 from disk, which is slower"
            ));
        }
        let context = capacity.context;
        if context < max_context && !is_speech {
            warnings.push(format!("the context is {context} tokens, to fit the memory; set it to have another"));
        }
        Ok(MemoryFit { layout, context, least_bytes, working_bytes, streamed_bytes, warnings })
    }
}

/// The layout for a model that has no cap. Many threads get larger steps, unless memory is too short for those.
pub(crate) fn uncapped_layout(architectures: Architectures, context: usize, options: &LoadOptions) -> Result<Layout> {
    let rows = (ROWS_PER_THREAD * architectures.cpu.threads()).min(MAX_ROWS);
    if rows > USUAL_ROWS {
        let layout = Layout::with_rows(architectures, rows, context, options);
        let mut needed = needed_bytes(&layout, architectures, options);
        for (component, plan) in layout.components(architectures) {
            needed = needed.saturating_add(component.cpu.footprint(plan, &component.limits)?.buffers as u64);
        }
        if needed <= system::available() {
            return Ok(layout);
        }
    }
    Ok(Layout::unlimited(architectures, context, options))
}

/// The memory in which a model is taken to fit.
fn needed_bytes(layout: &Layout, architectures: Architectures, options: &LoadOptions) -> u64 {
    let components = layout.components(architectures).into_iter();
    let needs = components.map(|(component, plan)| expected_bytes(component, plan, options));
    needs.fold(HEADROOM_BYTES, u64::saturating_add)
}

/// The cap for a model that may not fit the available memory.
fn cap_if_short(architectures: Architectures, context: usize, options: &LoadOptions) -> Option<u64> {
    let needed = needed_bytes(&Layout::unlimited(architectures, context, options), architectures, options);
    let available = system::available();
    (available < needed).then(|| system::resident() + (available as f64 * AVAILABLE_SHARE) as u64)
}

/// A component's weights, and as much of its KV cache as is likely to be used.
fn expected_bytes(component: &Component, plan: &Plan, options: &LoadOptions) -> u64 {
    let Component { limits, idle_cache, .. } = component;
    let weights: usize = plan.weights().into_iter().map(|weight| weight.rows() * weight.row_bytes()).sum();
    let used_pages = match options.context {
        Some(_) => limits.pages,
        None => limits.pages.min(idle_cache.pages.max(USUAL_CONTEXT / PAGE_SIZE)),
    };
    let pages = (plan.cache_bytes(CacheKind::Pages) * PAGE_SIZE).saturating_mul(used_pages);
    let windows = plan.cache_bytes(CacheKind::Windows) * limits.window_pages_per_sequence() * PAGE_SIZE;
    let states = (windows + plan.cache_bytes(CacheKind::Slots)).saturating_mul(limits.seq_states);
    (weights as u64).saturating_add(pages as u64).saturating_add(states as u64)
}

/// The CPU's side of a model that is partly on a GPU.
pub(crate) struct CpuShare {
    pub cpu: CpuDevice,
    pub streamed_bytes: u64,
    pub warning: Option<String>,
}

/// Sets up the CPU for the layers that a GPU leaves to it. It streams them if they do not fit the available memory.
pub(crate) fn fit_beside_gpu(component: &Component, plan: &Plan) -> Result<CpuShare> {
    let Component { limits, cpu, .. } = component;
    let room = (system::available().saturating_sub(2 * HEADROOM_BYTES) as f64 * AVAILABLE_SHARE) as u64;
    let streamed_bytes = (cpu.footprint(plan, limits)?.weights as u64).saturating_sub(room);
    if streamed_bytes == 0 {
        return Ok(CpuShare { cpu: cpu.clone(), streamed_bytes, warning: None });
    }
    let streamed = mebibytes(streamed_bytes);
    let warning =
        format!("the CPU's layers do not fit the memory, so {streamed} are streamed from disk, which is slower");
    Ok(CpuShare { cpu: cpu.keeping(room as usize), streamed_bytes, warning: Some(warning) })
}

/// Bisects for the largest number from `low` to `high` for which a condition holds. It is `low` if there is none.
pub(super) fn largest_where(mut low: usize, mut high: usize, holds: impl Fn(usize) -> bool) -> usize {
    while low < high {
        let middle = high - (high - low) / 2;
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    low
}

/// What a model's components take with one number of tokens in a step.
struct Footprints {
    model: Footprint,
    /// The others, in the order of [`Layout::components`].
    others: Vec<Footprint>,
}

impl Footprints {
    fn iter(&self) -> impl Iterator<Item = &Footprint> {
        [&self.model].into_iter().chain(&self.others)
    }
}

/// Estimates the memory that a model takes at any capacity.
struct Estimator<'a> {
    architectures: Architectures<'a>,
    max_context: usize,
    options: &'a LoadOptions,
    /// One for each of [`ROWS`].
    footprints: Vec<Footprints>,
}

impl<'a> Estimator<'a> {
    fn new(architectures: Architectures<'a>, max_context: usize, options: &'a LoadOptions) -> Result<Self> {
        let mut footprints = Vec::new();
        for rows in ROWS {
            let layout = Layout::new(architectures, Capacity { rows, context: max_context, cache_share: 0.0 }, options);
            let mut all = Vec::new();
            for (component, plan) in layout.components(architectures) {
                all.push(component.cpu.footprint(plan, &component.limits)?);
            }
            footprints.push(Footprints { model: all.remove(0), others: all });
        }
        Ok(Self { architectures, max_context, options, footprints })
    }

    fn footprints(&self, rows: usize) -> &Footprints {
        &self.footprints[ROWS.partition_point(|&choice| choice < rows)]
    }

    /// The bytes of each component's weights.
    fn weight_bytes(&self) -> impl Iterator<Item = u64> {
        self.footprints(MIN_ROWS).iter().map(|footprint| footprint.weights as u64)
    }

    /// All the memory that the model takes beside its weights.
    fn working_bytes(&self, capacity: Capacity) -> u64 {
        let layout = Layout::new(self.architectures, capacity, self.options);
        let footprints = self.footprints(capacity.rows);
        let mut running = 0;
        for ((component, _), footprint) in layout.components(self.architectures).into_iter().zip(footprints.iter()) {
            running += footprint.buffers as u64;
            for kind in CacheKind::ALL {
                let bytes = (component.limits.count(kind) as u64).saturating_mul(footprint.pages[kind as usize] as u64);
                running += bytes.min(1 << 56).next_multiple_of(HUGE_PAGE);
            }
        }
        if self.options.cache_dir.is_some() {
            running += DISK_ENTRIES * footprints.model.pages.iter().sum::<usize>() as u64;
        }
        let per_token = GRAMMAR_BYTES + SAMPLER_BYTES * self.options.parallel() as u64;
        running += per_token * layout.model.limits.vocabulary as u64;

        let loading = PACKING_BYTES * self.architectures.cpu.threads().min(MAX_PACKING_THREADS) as u64;
        FIXED_BYTES + running.max(loading)
    }

    /// Grows the smallest capacity with as much of `room` as is worth more there than in resident weights.
    /// `docs/memory.md` has the order.
    fn grow(&self, mut capacity: Capacity, room: u64) -> Capacity {
        let weights: u64 = self.weight_bytes().sum();
        let left_for_weights = |capacity: Capacity| room.saturating_sub(self.working_bytes(capacity));
        // Memory that the weights do not need is free to spend. Beyond that, they may lose `share` of what they have.
        let affords = |from: Capacity, to: Capacity, share: f64| {
            let kept_for_weights = weights.min((left_for_weights(from) as f64 * (1.0 - share)) as u64);
            self.working_bytes(to) <= room && left_for_weights(to) >= kept_for_weights
        };
        let longest_context = |from: Capacity, max_context: usize, share: f64| {
            largest_where(from.context, max_context, |context| affords(from, Capacity { context, ..from }, share))
        };

        capacity.context = longest_context(capacity, self.max_context.min(USUAL_CONTEXT), 0.25);
        let affords_rows = |&rows: &usize| rows <= USUAL_ROWS && affords(capacity, Capacity { rows, ..capacity }, 0.5);
        capacity.rows = ROWS.into_iter().rfind(affords_rows).unwrap_or(MIN_ROWS);
        if capacity.rows == USUAL_ROWS {
            capacity.context = longest_context(capacity, self.max_context, 0.0);
        }
        let is_streaming = left_for_weights(capacity) < weights;
        if is_streaming && affords(capacity, Capacity { rows: STREAMING_ROWS, ..capacity }, 0.25) {
            capacity.rows = STREAMING_ROWS;
        }
        let share = if is_streaming { 0.2 } else { 0.0 };
        let with_cache = |thousandths: usize| Capacity { cache_share: thousandths as f64 / 1000.0, ..capacity };
        with_cache(largest_where(0, 1000, |thousandths| affords(capacity, with_cache(thousandths), share)))
    }

    /// Gives the components what is left of `room` for their resident weights. Returns the bytes that are streamed.
    fn assign_weights(&self, layout: &mut Layout, room: u64, working_bytes: u64) -> u64 {
        let weights: u64 = self.weight_bytes().sum();
        let mut left = room - working_bytes;
        // The system's page cache gets what the process leaves. If it cannot hold the streamed weights, it only slows
        // the reading, so they bypass it through a ring buffer.
        let fits_page_cache = weights.saturating_sub(left) <= system::available().saturating_sub(room);
        let ring_bytes = self.footprints(MIN_ROWS).model.ring as u64;
        if os::READS_UNCACHED && !fits_page_cache && left >= ring_bytes {
            left -= ring_bytes;
            layout.model.cpu = layout.model.cpu.past_the_cache();
        }
        let streamed = weights.saturating_sub(left);

        let has_draft_model = layout.draft_model.is_some();
        let mut components: Vec<_> = layout.components_mut().into_iter().zip(self.weight_bytes()).collect();
        if has_draft_model {
            // The draft model is served first, since it is read several times for each step of the target.
            components.rotate_left(1);
        }
        for (component, weights) in components {
            let resident = left.min(weights);
            component.cpu = component.cpu.keeping(resident as usize);
            left -= resident;
        }
        streamed
    }
}
