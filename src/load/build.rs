//! The last stage of loading: reads the tokenizer and the weights, compiles the plans, and starts the engine.

use std::{panic::resume_unwind, sync::Arc, thread};

use tokenmill_core::{Device, MappedFile, PlanRunner, Result, Runner, Weight, error};
use tokenmill_engine::{
    DiskCache, DiskCacheConfig, DraftHead, DraftModel, DraftNetwork, Engine, EngineConfig, IdleCacheBudget,
    PrefillBudget, Retrieval, Speculator, WatchedRunner,
};
use tokenmill_models::{Architecture, Pooling};

use super::{
    describe::{describe, with_tokenizer},
    drafts::Drafts,
    place::{Layout, Offload, Placement, fit_beside_gpu, uncapped_layout},
    reload::Reloader,
    resolve::{Architectures, Backend, ResolvedModel},
};
use crate::{
    LoadOptions, ModelInfo, Tokenizer, info::CurrentInfo, lora::LoadedAdapter, session::EmbedInput,
    speech::SpeechParts, vision::ImageEncoder,
};

const DEFAULT_CACHE_DIR_BYTES: u64 = 10 << 30;

/// A model whose engine is running.
pub(crate) struct LoadedModel {
    pub info: Arc<CurrentInfo>,
    pub tokenizer: Tokenizer,
    pub engine: Engine,
    /// Only the ids below this are sampled. A Core ML bundle's LM head may be padded past its tokenizer.
    pub sampled_ids: usize,
    /// It is set for an embedding model.
    pub pooling: Option<Pooling>,
    /// It is set for a speech model.
    pub speech: Option<SpeechParts>,
    /// It is set for a model that may see.
    pub image_encoder: Option<ImageEncoder>,
    pub adapters: Vec<LoadedAdapter>,
    /// It is set for a model whose tokens can be replaced by embeddings.
    pub embed_input: Option<EmbedInput>,
}

/// The most memory for what drafting keeps between requests. Under a memory budget it gets less, out of the heap's slack.
const HISTORY_BYTES: usize = 32 << 20;
const SMALL_HISTORY_BYTES: usize = 1 << 20;

/// A model that is compiled for its devices, and ready for an engine.
pub(super) struct EngineParts {
    pub runner: Box<dyn Runner>,
    pub config: EngineConfig,
    /// It is set for a model on a GPU, and fails once that is lost.
    pub check_gpu: Option<Box<dyn Fn() -> Result<()> + Send>>,
}

pub(super) fn build(model: ResolvedModel, mut placement: Placement, options: &LoadOptions) -> Result<LoadedModel> {
    let mut info = describe(&model, &placement, options);
    let speech = model.backend.audio().map(|shape| {
        let architecture = model.architectures().map(|architectures| architectures.model);
        SpeechParts {
            shape,
            alignment_heads: architecture.and_then(|it| it.alignment_heads.clone()),
            generation_config: architecture.and_then(|it| it.generation_config.clone()),
            cpu: model.cpu.clone(),
        }
    });
    let pooling = model.architectures().and_then(|architectures| architectures.model.pooling.clone());
    let image_input = model.architectures().and_then(|architectures| architectures.model.images);
    let image_encoder = image_input
        .map(|input| ImageEncoder::new(model.vision.clone(), input, model.cpu.clone(), options.quant.is_some()));
    let adapters = model.architectures().map_or_else(Vec::new, |it| model.adapters.loaded(&it.model.plan));
    let embed_input = EmbedInput::of(&model.backend.description());
    let is_text_bundle = matches!(model.backend, Backend::Bundle(_));
    let context = placement.context;

    let read_bundle_tokenizer = || Tokenizer::from_files(&model.files, options);
    let mut reloadable = None;
    let (tokenizer, parts) = match model.backend {
        Backend::Bundle(bundle) => {
            let files = bundle.files();
            in_parallel(read_bundle_tokenizer, || Ok(bundle_parts(bundle.load(context)?, files, options)))?
        }
        Backend::SpeechBundle(bundle) => {
            let files = bundle.files();
            in_parallel(read_bundle_tokenizer, || Ok(bundle_parts(bundle.load(context)?, files, options)))?
        }
        Backend::Plan(_) => {
            let model = &*reloadable.insert(Arc::new(model));
            let tokenizer = placement.tokenizer.take();
            let mut compile = || compile(model, &placement, options, &mut info);
            match tokenizer {
                Some(tokenizer) => (tokenizer, compile()?),
                None => in_parallel(|| model.tokenizer(options), compile)?,
            }
        }
    };

    let info = Arc::new(CurrentInfo::new(with_tokenizer(info, &tokenizer)?));
    let (runner, config) = match reloadable {
        Some(model) => {
            Reloader { model, options: options.clone(), tokenizer: tokenizer.clone(), info: info.clone() }.attach(parts)
        }
        None => (parts.runner, parts.config),
    };
    let engine = Engine::start(runner, config)?;
    let sampled_ids =
        if is_text_bundle && info.gives_logits { tokenizer.text().used_ids(info.vocabulary) } else { info.vocabulary };
    Ok(LoadedModel { info, tokenizer, engine, sampled_ids, pooling, speech, image_encoder, adapters, embed_input })
}

/// Reads the weights of a model that runs from a plan. What shows only now is added to `info`.
pub(super) fn compile(
    model: &ResolvedModel,
    placement: &Placement,
    options: &LoadOptions,
    info: &mut ModelInfo,
) -> Result<EngineParts> {
    let architectures = model.architectures().ok_or_else(|| error!(Runtime, "a Core ML bundle has no plan"))?;
    let builder = EngineBuilder { architectures, drafts: placement.drafts(model, options), placement, options };
    let parts = match (&placement.offload, &placement.memory) {
        (Some(offload), _) => builder.on_gpu(offload, info)?,
        (None, Some(memory)) => builder.on_cpu(&memory.layout)?,
        (None, None) => builder.on_cpu(&uncapped_layout(architectures, placement.context, options)?)?,
    };
    info.warnings.extend(parts.config.disk_cache.as_ref().and_then(DiskCache::failure_warning));
    Ok(parts)
}

/// Reads the tokenizer on another thread while the weights load. If both fail, the tokenizer's error is returned.
fn in_parallel(
    read_tokenizer: impl Fn() -> Result<Tokenizer> + Sync,
    load_weights: impl FnOnce() -> Result<EngineParts>,
) -> Result<(Tokenizer, EngineParts)> {
    thread::scope(|scope| {
        let reader = thread::Builder::new().spawn_scoped(scope, &read_tokenizer);
        let parts = load_weights();
        let tokenizer = match reader {
            Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Err(_) => read_tokenizer(),
        };
        Ok((tokenizer?, parts?))
    })
}

fn prefill_budget(options: &LoadOptions) -> PrefillBudget {
    if options.throughput_mode { PrefillBudget::UNLIMITED } else { PrefillBudget::default() }
}

/// A Core ML bundle's KV cache is not paged. Its pages are only bookkeeping, so all may stay in the prefix cache.
fn bundle_parts(runner: Box<dyn Runner>, files: Vec<MappedFile>, options: &LoadOptions) -> EngineParts {
    let runner = WatchedRunner::around(runner, files.clone());
    let config = EngineConfig {
        idle_cache: IdleCacheBudget { pages: usize::MAX, seq_states: 0 },
        prefill_budget: prefill_budget(options),
        files,
        ..EngineConfig::default()
    };
    EngineParts { runner, config, check_gpu: None }
}

/// Makes the parts of the engine of a model that runs from a plan.
struct EngineBuilder<'a> {
    architectures: Architectures<'a>,
    drafts: &'a Drafts,
    placement: &'a Placement,
    options: &'a LoadOptions,
}

/// A model's own plan, compiled for its devices.
struct Compiled<'a> {
    chain: PlanRunner,
    /// If there is one, the other components go there whole.
    gpu: Option<&'a dyn Device>,
    /// Names the devices and their arithmetic, to tell their entries in the disk cache from those of others.
    kernels: String,
}

impl EngineBuilder<'_> {
    fn on_cpu(&self, layout: &Layout) -> Result<EngineParts> {
        let cpu = &layout.model.cpu;
        let chain = PlanRunner::on(cpu, &self.architectures.model.plan, layout.model.limits)?;
        self.complete(layout, Compiled { chain, gpu: None, kernels: cpu.arithmetic().to_owned() })
    }

    fn on_gpu(&self, offload: &Offload, info: &mut ModelInfo) -> Result<EngineParts> {
        let cpu = self.architectures.cpu;
        let opened = (offload.open)(cpu.threads(), self.options)?;
        let adapter = [offload.gpu.api, &offload.gpu.name, &offload.gpu.kernels].join(" ");
        let kernels = format!("{} and {} layers on {adapter}", cpu.arithmetic(), offload.share.layers);

        let gpu = &*opened.device;
        let layout = offload.share.layout(self.architectures, self.options);
        let limits = layout.model.limits;
        let chain = match &offload.split {
            None => PlanRunner::on(gpu, &self.architectures.model.plan, limits)?,
            Some(split) => {
                let last_layers = gpu.compile(&split.gpu, 1..2, &limits)?;
                let share = fit_beside_gpu(&layout.model, &split.cpu)?;
                info.streamed_bytes = share.streamed_bytes;
                info.warnings.extend(share.warning);
                let first_layers = share.cpu.compile(&split.cpu, 0..1, &limits)?;
                PlanRunner::new(vec![first_layers, last_layers], limits)
            }
        };
        let parts = self.complete(&layout, Compiled { chain, gpu: Some(gpu), kernels })?;
        Ok(EngineParts { check_gpu: Some(opened.check), ..parts })
    }

    /// Adds the audio encoder, the drafter and the disk cache, as far as the model has them.
    fn complete(&self, layout: &Layout, compiled: Compiled) -> Result<EngineParts> {
        let Compiled { chain, gpu, kernels } = compiled;
        let Architectures { model, draft_model, .. } = self.architectures;
        let mut encoder = None;
        if let (Some(audio), Some(components)) = (&model.audio, &layout.audio_encoder) {
            let devices = [gpu.unwrap_or(&components.stem.cpu), gpu.unwrap_or(&components.layers.cpu)];
            encoder = Some(audio.compile(devices)?);
        }
        let mut runner = WatchedRunner::around(Box::new(chain.with_encoder(encoder)), weight_files(model));
        let speculator = self.speculator(layout, gpu)?;
        let config = EngineConfig {
            idle_cache: layout.model.idle_cache,
            prefill_budget: prefill_budget(self.options),
            disk_cache: self.disk_cache(&kernels, &mut *runner)?,
            speculator,
            files: [model].into_iter().chain(draft_model).flat_map(weight_files).collect(),
            cpu: Some(self.architectures.cpu.clone()),
            recovery: None,
        };
        Ok(EngineParts { runner, config, check_gpu: None })
    }

    fn speculator(&self, layout: &Layout, gpu: Option<&dyn Device>) -> Result<Option<Speculator>> {
        let retrieval = match self.drafts {
            Drafts::None => return Ok(None),
            Drafts::Auto { .. } if self.placement.memory.is_some() => {
                Some(Retrieval::All { history_bytes: SMALL_HISTORY_BYTES })
            }
            Drafts::Auto { .. } => Some(Retrieval::All { history_bytes: HISTORY_BYTES }),
            Drafts::Ngrams => Some(Retrieval::PromptLookup),
            Drafts::Head | Drafts::Model { .. } => None,
        };
        Ok(Some(Speculator::new(retrieval, self.draft_network(layout, gpu)?, self.options.draft_tokens)))
    }

    fn draft_network(&self, layout: &Layout, gpu: Option<&dyn Device>) -> Result<Option<DraftNetwork>> {
        let Architectures { model, draft_model, .. } = self.architectures;
        if let (Some(draft_model), Some(component)) = (draft_model, &layout.draft_model) {
            let chain = PlanRunner::on(gpu.unwrap_or(&component.cpu), &draft_model.plan, component.limits)?;
            let runner = WatchedRunner::around(Box::new(chain), weight_files(draft_model));
            let draft_model = DraftModel::new(runner, component.idle_cache, model.sizes.vocabulary);
            return Ok(Some(DraftNetwork::Model(Box::new(draft_model))));
        }
        let head = model.plan.draft_head.as_ref();
        Ok(head.map(|head| DraftNetwork::Head(Box::new(DraftHead::new(head.advances_position, &model.draft_ids)))))
    }

    fn disk_cache(&self, kernels: &str, runner: &mut dyn Runner) -> Result<Option<DiskCache>> {
        let model = self.architectures.model;
        // Embedding and speech models have no prefixes to keep, since each position depends on the whole input.
        let Some(path) = self.options.cache_dir.as_ref().filter(|_| model.writes_text()) else { return Ok(None) };
        let config = DiskCacheConfig {
            path,
            max_bytes: self.options.cache_dir_size.unwrap_or(DEFAULT_CACHE_DIR_BYTES),
            kernels,
            low_memory: self.placement.memory.is_some(),
        };
        let warnings = self.options.warnings.clone();
        DiskCache::open(&config, &model.plan, runner, move |warning| warnings.report(warning)).map(Some)
    }
}

/// The file of each of a model's weights.
fn weight_files(model: &Architecture) -> impl Iterator<Item = MappedFile> {
    let encoder = model.audio.iter().flat_map(|audio| [&audio.stem, &audio.layers]);
    encoder.chain([&model.plan]).flat_map(|plan| plan.weights()).flat_map(Weight::files)
}
