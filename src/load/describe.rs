//! Fills in a [`ModelInfo`] from the results of the stages of loading.

use std::{cmp::Reverse, collections::BTreeMap, path::Path};

use tokenmill_core::{CacheKind, Result};
use tokenmill_coreml::{Summary, units_name};
use tokenmill_models::{Architecture, SamplingDefaults, Sizes};

use super::{
    drafts::Drafts,
    place::{Placement, Trials, place_and_measure},
    resolve::{Description, ResolvedModel},
    resolve_to_fit,
};
use crate::{CoreMlInfo, CoreMlUnits, LoadOptions, ModelInfo, Tokenizer};

impl ModelInfo {
    /// Describes a model without loading its weights. A hub name is downloaded if it is not in the cache. A GPU that has yet
    /// to have its trial is assumed to pass it.
    pub fn read(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let mut model = resolve_to_fit(model.as_ref(), options)?;
        let (placement, tokenizer) = place_and_measure(&model, options)?;
        let mut info = describe(&model, &placement, options);
        // Under a budget, the model would go without a head that it has by default.
        if info.least_memory.is_some() && matches!(model.drafts, Drafts::Auto { has_head: true }) {
            model.drop_default_head(options)?;
            info.least_memory = placement.least_memory(&model, options)?;
        }
        with_tokenizer(info, &tokenizer)
    }

    /// As [`ModelInfo::read`], and far quicker, since it neither reads the tokenizer nor fits the model to the memory.
    ///
    /// So `stop_tokens`, `has_chat_template`, `can_think`, `can_infill`, `default_sampling`, `default_repeat_window`,
    /// `least_memory`, `working_memory` and `streamed_bytes` are left empty, and [`LoadOptions::memory`] does not
    /// shorten `context`.
    pub fn read_metadata(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let model = resolve_to_fit(model.as_ref(), options)?;
        let placement = Placement::choose_devices(&model, options, Trials::Remembered)?;
        Ok(describe(&model, &placement, options))
    }
}

/// All but what comes from the tokenizer.
pub(super) fn describe(model: &ResolvedModel, placement: &Placement, options: &LoadOptions) -> ModelInfo {
    let Sizes { layers, width, heads, kv_heads, head_size, vocabulary, context } = model.backend.sizes();
    let mut info = ModelInfo {
        path: model.files.path().to_owned(),
        format: model.files.format(),
        family: model.backend.family(),
        parameters: 0,
        layers,
        width,
        heads,
        kv_heads,
        head_size,
        vocabulary,
        context: placement.context,
        parallel: options.parallel(),
        trained_context: context,
        weight_types: Vec::new(),
        cache_bytes_per_token: 0,
        cache_bytes_per_sequence: 0,
        draft: placement.drafts(model, options).name(),
        adapters: model.adapters.names(),
        coreml: None,
        streamed_bytes: 0,
        least_memory: None,
        working_memory: 0,
        warnings: Vec::new(),
        stop_tokens: Vec::new(),
        has_chat_template: false,
        can_think: false,
        can_infill: false,
        can_see: model.vision.can_see(),
        default_sampling: Vec::new(),
        default_repeat_window: None,
        gives_logits: true,
        transcribes: model.backend.audio().is_some(),
        pooling: None,
        dimensions: 0,
        prompt_names: Vec::new(),
        reranks: false,
        rerank_instruction: None,
        device: "cpu",
        kernels: model.cpu.kernels(),
        device_reason: placement.reason.clone(),
        gpu: None,
        slower_gpu: placement.slower_gpu.clone(),
        gpu_layers: 0,
        gpu_error: placement.gpu_error.clone(),
        threads: model.cpu.threads(),
    };
    match model.backend.description() {
        Description::Plan(architecture) => add_plans(&mut info, architecture, model.drafts.architecture()),
        Description::Bundle(summary) => add_bundle(&mut info, summary, model.coreml_units),
    }
    info.weight_types.sort_by_key(|&(_, bytes)| Reverse(bytes));

    if let Some(units) = model.coreml_units {
        info.device = "coreml";
        info.kernels = units_name(units);
        info.threads = 1;
    }
    if let Some(offload) = &placement.offload {
        info.device = "gpu";
        info.kernels = offload.gpu.api;
        info.gpu = Some(offload.gpu.clone());
        info.parallel = offload.share.parallel;
        info.gpu_layers = offload.share.layers;
    }
    info.warnings.extend_from_slice(&model.adapters.warnings);
    info.warnings.extend(model.vision.warning.clone());
    info.warnings.extend_from_slice(&placement.warnings);
    if let Some(cause) = &placement.gpu_error {
        info.warnings.push(format!("this runs on the CPU, since {cause}"));
    }
    if let Some(memory) = &placement.memory {
        info.context = memory.context;
        info.least_memory = Some(memory.least_bytes);
        info.working_memory = memory.working_bytes;
        info.streamed_bytes = memory.streamed_bytes;
        info.warnings.extend_from_slice(&memory.warnings);
    }
    info
}

fn add_plans(info: &mut ModelInfo, model: &Architecture, draft_model: Option<&Architecture>) {
    info.parameters = model.parameters;
    info.warnings.clone_from(&model.warnings);
    info.gives_logits = model.pooling.is_none();
    info.rerank_instruction.clone_from(&model.rerank_instruction);
    if let Some(pooling) = &model.pooling {
        info.pooling = Some(pooling.pool.name());
        info.dimensions = pooling.dimensions(info.width);
        info.prompt_names = pooling.prompts.keys().cloned().collect();
        info.reranks = pooling.reranks;
    }

    let encoder = model.audio.iter().flat_map(|audio| [&audio.stem, &audio.layers]);
    let decoders = [model].into_iter().chain(draft_model).map(|architecture| &architecture.plan);
    let mut bytes_by_type = BTreeMap::new();
    for weight in encoder.chain(decoders.clone()).flat_map(|plan| plan.weights()) {
        *bytes_by_type.entry(weight.dtype().to_string()).or_default() += (weight.rows() * weight.row_bytes()) as u64;
    }
    info.weight_types = Vec::from_iter(bytes_by_type);

    for plan in decoders {
        let bytes = |kind| plan.cache_bytes(kind) as u64;
        let window = plan.window().min(info.context) as u64;
        info.cache_bytes_per_token += bytes(CacheKind::Pages);
        info.cache_bytes_per_sequence += bytes(CacheKind::Windows) * window + bytes(CacheKind::Slots);
    }
}

fn add_bundle(info: &mut ModelInfo, summary: &Summary, compute_units: Option<CoreMlUnits>) {
    let Summary { batch_size, chunks, sizes: Sizes { context, .. }, .. } = *summary;
    info.coreml = Some(CoreMlInfo { context, batch_size, chunks, compute_units });
    info.parameters = summary.parameters;
    info.warnings.clone_from(&summary.warnings);
    info.parallel = 1;
    info.gives_logits = !summary.is_argmax;
    info.weight_types = Vec::from_iter(summary.weight_types.clone());
    info.cache_bytes_per_sequence = summary.state_bytes;
}

pub(super) fn with_tokenizer(mut info: ModelInfo, tokenizer: &Tokenizer) -> Result<ModelInfo> {
    let tokenizer = tokenizer.text();
    let stop_ids = tokenizer.stop_ids(info.vocabulary)?;
    info.stop_tokens = stop_ids.into_iter().map(|id| (id, tokenizer.spelling(id).unwrap_or_default())).collect();
    info.warnings.extend_from_slice(tokenizer.warnings());
    info.has_chat_template = tokenizer.has_chat_template();
    info.can_think = tokenizer.can_think();
    info.can_infill = tokenizer.can_infill();
    let sampling = &tokenizer.generation_config().sampling;
    info.default_sampling = describe_sampling(sampling);
    info.default_repeat_window = sampling.repeat_window;
    Ok(info)
}

fn describe_sampling(defaults: &SamplingDefaults) -> Vec<(&'static str, f32)> {
    let temperature = defaults.default_temperature();
    let if_sampled = |value: Option<f32>| value.filter(|_| temperature > 0.0);
    let settings = [
        ("temperature", Some(temperature)),
        ("top_k", if_sampled(defaults.top_k.map(|top_k| top_k as f32))),
        ("top_p", if_sampled(defaults.top_p)),
        ("min_p", if_sampled(defaults.min_p)),
        ("repeat_penalty", defaults.repeat_penalty),
        ("presence_penalty", defaults.presence_penalty),
        ("frequency_penalty", defaults.frequency_penalty),
    ];
    settings.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}
