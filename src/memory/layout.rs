//! The plans that make up a model, and what each must be ready for.

use tokenmill_core::{CacheKind, Limits, PAGE_SIZE, Plan};
use tokenmill_cpu::CpuDevice;
use tokenmill_models::Architecture;

use crate::{
    Draft, LoadOptions,
    engine::{MAX_DRAFT, Spare, seats_for},
    found::{Found, Network},
};

/// The most tokens in a step. More would speed up long prompts very little, and make other requests wait longer.
const STEP_ROWS: usize = 256;

/// Scoring wants logits for many rows of a step, and each is the size of the vocabulary.
const SCORED_ROWS: usize = 32;

/// Finished requests may always leave this much in the prefix cache.
const IDLE_CACHE_BYTES: u64 = 64 << 20;

/// The most texts in one step of an encoder.
const ENCODED_TEXTS: usize = 32;

/// What can give way when memory is short.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub rows: usize,
    pub context: usize,
    /// The share that is kept of the pages and seats beyond those that one step needs.
    pub cache: f64,
}

pub(crate) struct Part<'a> {
    pub plan: &'a Plan,
    pub limits: Limits,
    pub spare: Spare,
    pub device: CpuDevice,
}

pub(crate) struct Layout<'a> {
    pub context: usize,
    /// The model, then any draft model or the two parts of an audio encoder. A Core ML bundle has none.
    pub parts: Vec<Part<'a>>,
}

impl<'a> Layout<'a> {
    pub fn unlimited(found: &'a Found, options: &LoadOptions) -> Self {
        Self::shaped(found, options, Shape { rows: STEP_ROWS, context: found.context, cache: 1.0 })
    }

    pub fn for_gpu(found: &'a Found, options: &LoadOptions, rows: usize, context: usize) -> Self {
        Self::shaped(found, options, Shape { rows, context, cache: 1.0 })
    }

    pub(super) fn shaped(found: &'a Found, options: &LoadOptions, Shape { rows, context, cache }: Shape) -> Self {
        let (Network::Plan(model), device) = (&found.network, found.device) else {
            return Self { context, parts: Vec::new() };
        };
        let decoders = [&**model].into_iter().chain(found.drafts.architecture()).map(|architecture| {
            let (mut limits, spare) = limits(architecture, rows, context.min(architecture.sizes.context), options);
            if !limits.non_causal {
                let cut = |all: usize, least: usize| all - (all.saturating_sub(least) as f64 * (1.0 - cache)) as usize;
                limits.pages = cut(limits.pages, limits.context.div_ceil(PAGE_SIZE) + 1);
                limits.seq_states = cut(limits.seq_states, limits.sequences + 1);
            }
            Part { plan: &architecture.plan, limits, spare, device }
        });
        let encoder = model.audio.iter().flat_map(|audio| audio.parts());
        let encoder = encoder.map(|(plan, limits)| Part { plan, limits, spare: Spare::default(), device });
        Self { context, parts: decoders.chain(encoder).collect() }
    }
}

/// What the runner must be ready for, and what finished requests may leave in the cache.
fn limits(architecture: &Architecture, rows: usize, context: usize, options: &LoadOptions) -> (Limits, Spare) {
    let (parallel, Architecture { plan, sizes, pooling, audio, .. }) = (options.parallel(), architecture);
    let mut limits = Limits { context, vocabulary: sizes.vocabulary, ..Limits::default() };
    if pooling.is_some() {
        let (rows, sequences) = (STEP_ROWS.max(context), ENCODED_TEXTS);
        let pages = sequences + 2 * rows.div_ceil(PAGE_SIZE);
        return (Limits { rows, output_rows: rows, sequences, pages, non_causal: true, ..limits }, Spare::default());
    }
    let [token_bytes, window_bytes, slot_bytes] = CacheKind::ALL.map(|store| plan.stored_bytes(store));
    (limits.rows, limits.output_rows, limits.sequences) = (rows.max(parallel), SCORED_ROWS.max(parallel), parallel);
    (limits.window, limits.is_recurrent, limits.short_context) = (plan.window(), slot_bytes > 0, plan.short_context);

    if let Some(audio) = audio {
        // A decoder that attends to its audio is given all of it at once. Nothing is ever cached.
        limits.input_embed_rows = plan.caches.iter().find_map(|cache| cache.encoder_rows).unwrap_or(limits.rows);
        (limits.input_embed_width, limits.pages) = (audio.shape.width, parallel * context.div_ceil(PAGE_SIZE));
        limits.seq_states = if slot_bytes > 0 { seats_for(parallel, 0) } else { 0 };
        return (limits, Spare::default());
    }

    limits.speculative_rows = if options.draft == Draft::None { 0 } else { 2 * MAX_DRAFT };
    if plan.draft_head.is_some() {
        (limits.input_embed_rows, limits.input_embed_width) = (parallel, sizes.width);
    }

    // Pages and seats get half of the memory each, in a model that has both.
    let seat_bytes = limits.window_pages_per_sequence() * PAGE_SIZE * window_bytes + slot_bytes;
    let page_bytes = PAGE_SIZE * if token_bytes > 0 { token_bytes } else { window_bytes.max(1) };
    let spare_in = |bytes: u64| {
        let count =
            |each: usize| (bytes / if seat_bytes > 0 { 2 } else { 1 } / each.max(1) as u64).min(1 << 24) as usize;
        Spare { pages: count(page_bytes), seq_states: count(seat_bytes) }
    };
    // The extra page takes the copy of a cached page that a prompt shares only in part.
    let one_context = context.div_ceil(PAGE_SIZE) + 1;
    // A context that the user chose sizes the cache. The model's own can be far more than they would want filled.
    let spare = match (options.cache_memory, options.context) {
        (Some(bytes), _) => spare_in(bytes),
        (None, Some(_)) => Spare { pages: parallel * one_context, seq_states: 2 * parallel + 1 },
        (None, None) => spare_in(IDLE_CACHE_BYTES),
    };
    let is_sized = options.cache_memory.is_some() || options.context.is_some();
    limits.pages = if is_sized { spare.pages.max(one_context) } else { one_context };
    limits.seq_states = if seat_bytes > 0 { seats_for(parallel, spare.seq_states) } else { 0 };
    (limits, spare)
}
