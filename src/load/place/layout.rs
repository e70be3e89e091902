//! The components of a model, and the limits that each is compiled for: its batch size and the size of its KV cache.

use tokenmill_core::{CacheKind, Limits, PAGE_SIZE, Plan};
use tokenmill_cpu::CpuDevice;
use tokenmill_engine::{IdleCacheBudget, MAX_DRAFT, seq_states_for};
use tokenmill_models::Architecture;

use crate::{Draft, LoadOptions, load::resolve::Architectures};

/// The most tokens in a step, with few threads. More would speed up long prompts very little, and make other requests
/// wait longer.
const STEP_ROWS: usize = 256;

/// The most rows of logits in a step. Scoring wants many, but each is the size of the vocabulary.
const SCORED_ROWS: usize = 32;

/// The default size of the prefix cache when idle.
const IDLE_CACHE_BYTES: u64 = 64 << 20;

/// The most texts in one step of an embedding model.
const EMBEDDED_TEXTS: usize = 32;

/// The sizes that can shrink when memory is short.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    /// The most tokens in a step.
    pub rows: usize,
    pub context: usize,
    /// How much of the KV cache is kept beyond the least that works, from 0 to 1.
    pub cache_share: f64,
}

/// A part of a model that has a plan and a runner of its own.
pub(crate) struct Component {
    pub limits: Limits,
    pub idle_cache: IdleCacheBudget,
    /// The CPU, set up with this component's share of the resident weights.
    pub cpu: CpuDevice,
}

pub(crate) struct EncoderComponents {
    /// The convolutions.
    pub stem: Component,
    /// The transformer layers.
    pub layers: Component,
}

/// All the components of a model.
pub(crate) struct Layout {
    pub model: Component,
    pub draft_model: Option<Component>,
    pub audio_encoder: Option<EncoderComponents>,
}

impl Layout {
    /// The layout when there is enough memory.
    pub fn unlimited(architectures: Architectures, context: usize, options: &LoadOptions) -> Self {
        Self::with_rows(architectures, STEP_ROWS, context, options)
    }

    /// The same with another number of tokens in a step.
    pub fn with_rows(architectures: Architectures, rows: usize, context: usize, options: &LoadOptions) -> Self {
        Self::new(architectures, Capacity { rows, context, cache_share: 1.0 }, options)
    }

    pub(super) fn new(architectures: Architectures, capacity: Capacity, options: &LoadOptions) -> Self {
        let Architectures { model, draft_model, cpu } = architectures;
        let audio_encoder = model.audio.as_ref().map(|audio| {
            let [stem, layers] = audio.parts().map(|(_, limits)| Component {
                limits,
                idle_cache: IdleCacheBudget::default(),
                cpu: cpu.clone(),
            });
            EncoderComponents { stem, layers }
        });
        Self {
            model: Component::new(model, capacity, cpu, options),
            draft_model: draft_model.map(|draft_model| Component::new(draft_model, capacity, cpu, options)),
            audio_encoder,
        }
    }

    /// Each component with its plan, the model's own first.
    pub(super) fn components<'a>(&'a self, architectures: Architectures<'a>) -> Vec<(&'a Component, &'a Plan)> {
        let mut components = vec![(&self.model, &architectures.model.plan)];
        if let (Some(component), Some(draft_model)) = (&self.draft_model, architectures.draft_model) {
            components.push((component, &draft_model.plan));
        }
        if let (Some(encoder), Some(audio)) = (&self.audio_encoder, &architectures.model.audio) {
            components.push((&encoder.stem, &audio.stem));
            components.push((&encoder.layers, &audio.layers));
        }
        components
    }

    /// The components in the order of [`Self::components`].
    pub(super) fn components_mut(&mut self) -> Vec<&mut Component> {
        let mut components = vec![&mut self.model];
        components.extend(&mut self.draft_model);
        if let Some(EncoderComponents { stem, layers }) = &mut self.audio_encoder {
            components.extend([stem, layers]);
        }
        components
    }
}

impl Component {
    fn new(architecture: &Architecture, capacity: Capacity, cpu: &CpuDevice, options: &LoadOptions) -> Self {
        let cpu = cpu.clone();
        let context = capacity.context.min(architecture.sizes.context);
        let mut idle_cache = IdleCacheBudget::default();
        if architecture.pooling.as_ref().is_some_and(|pooling| !pooling.is_causal) {
            return Self { limits: embedding_limits(architecture, context), idle_cache, cpu };
        }

        let plan = &architecture.plan;
        let parallel = options.parallel();
        let mut limits = Limits {
            rows: capacity.rows.max(parallel),
            output_rows: SCORED_ROWS.max(parallel),
            sequences: parallel,
            context,
            vocabulary: architecture.sizes.vocabulary,
            window: plan.window(),
            is_recurrent: plan.cache_bytes(CacheKind::Slots) > 0,
            longrope_threshold: plan.longrope_threshold,
            ..Limits::default()
        };
        if let Some(audio) = &architecture.audio {
            // A decoder with cross-attention gets the whole encoder output at once. Speech has no prefix cache.
            limits.input_embed_rows = plan.caches.iter().find_map(|cache| cache.encoder_rows).unwrap_or(limits.rows);
            limits.input_embed_width = audio.shape.width;
            limits.pages = parallel * context.div_ceil(PAGE_SIZE);
            limits.seq_states = if limits.is_recurrent { seq_states_for(parallel, 0) } else { 0 };
        } else {
            limits.speculative_rows = if options.draft == Draft::None { 0 } else { 2 * MAX_DRAFT };
            limits.input_embed_width = architecture.sizes.width;
            if let Some(images) = &architecture.images {
                // Where memory allows, a step has room for a whole image beside the sequences that decode.
                if capacity.rows >= STEP_ROWS && images.is_bidirectional {
                    limits.rows = limits.rows.max(images.max_bidirectional_tokens + parallel);
                }
                limits.input_embed_width = images.embed_width();
            }
            limits.input_embed_rows = limits.rows;
            idle_cache = size_kv_cache(plan, &mut limits, options);
        }

        let shrink = |all: usize, least: usize| {
            let given_up = all.saturating_sub(least) as f64 * (1.0 - capacity.cache_share);
            all - given_up as usize
        };
        limits.pages = shrink(limits.pages, pages_for_one_context(context));
        limits.seq_states = shrink(limits.seq_states, limits.sequences + 1);
        Self { limits, idle_cache, cpu }
    }
}

/// An encoder is bidirectional, so each text goes through in one step, and all its rows are output.
fn embedding_limits(architecture: &Architecture, context: usize) -> Limits {
    let rows = STEP_ROWS.max(context);
    Limits {
        rows,
        output_rows: rows,
        sequences: EMBEDDED_TEXTS,
        context,
        pages: EMBEDDED_TEXTS + 2 * rows.div_ceil(PAGE_SIZE),
        vocabulary: architecture.sizes.vocabulary,
        non_causal: true,
        ..Limits::default()
    }
}

/// The extra page takes the copy of a cached page that a prompt shares only in part.
fn pages_for_one_context(context: usize) -> usize {
    context.div_ceil(PAGE_SIZE) + 1
}

/// Sets a language model's numbers of pages and sequence states, and returns how many the prefix cache may keep when
/// idle.
fn size_kv_cache(plan: &Plan, limits: &mut Limits, options: &LoadOptions) -> IdleCacheBudget {
    let token_bytes = plan.cache_bytes(CacheKind::Pages);
    let window_token_bytes = plan.cache_bytes(CacheKind::Windows);
    let page_bytes = PAGE_SIZE * if token_bytes > 0 { token_bytes } else { window_token_bytes.max(1) };
    let state_bytes =
        limits.window_pages_per_sequence() * PAGE_SIZE * window_token_bytes + plan.cache_bytes(CacheKind::Slots);
    let budget_of = |bytes: u64| {
        // Pages and sequence states get half of the memory each, in a model that has both.
        let bytes = if state_bytes > 0 { bytes / 2 } else { bytes };
        let count = |each: usize| (bytes / each.max(1) as u64).min(1 << 24) as usize;
        IdleCacheBudget { pages: count(page_bytes), seq_states: count(state_bytes) }
    };

    let parallel = limits.sequences;
    let one_context = pages_for_one_context(limits.context);
    // A context that the user chose sizes the cache. The model's own can be far more than they would want filled.
    let idle_cache = match (options.cache_memory, options.context) {
        (Some(bytes), _) => budget_of(bytes),
        (None, Some(_)) => IdleCacheBudget { pages: parallel * one_context, seq_states: 2 * parallel + 1 },
        (None, None) => budget_of(IDLE_CACHE_BYTES),
    };
    let is_sized_by_user = options.cache_memory.is_some() || options.context.is_some();
    limits.pages = if is_sized_by_user { idle_cache.pages.max(one_context) } else { one_context };
    limits.seq_states = if state_bytes > 0 { seq_states_for(parallel, idle_cache.seq_states) } else { 0 };
    idle_cache
}
