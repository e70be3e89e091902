//! The last stage of loading: reads the tokenizer and the weights, compiles the plans, and starts the engine.

use std::{panic::resume_unwind, thread};

use tokenmill_core::{AudioShape, Device, MappedFile, PlanRunner, Result, Runner, Weight};
use tokenmill_engine::{
    DiskCache, DiskCacheConfig, DraftModel, Drafter, Engine, EngineConfig, IdleCacheBudget, PrefillBudget, Speculator,
    WatchedRunner,
};
use tokenmill_models::{Architecture, Pooling};

use super::{
    describe::{describe, with_tokenizer},
    drafts::Drafts,
    place::{Layout, Offload, Placement, fit_beside_gpu, uncapped_layout},
    resolve::{Architectures, Backend, ResolvedModel},
};
use crate::{LoadOptions, ModelInfo, Tokenizer};

const DEFAULT_CACHE_DIR_BYTES: u64 = 10 << 30;

/// A model whose engine is running.
pub(crate) struct LoadedModel {
    pub info: ModelInfo,
    pub tokenizer: Tokenizer,
    pub engine: Engine,
    /// Only the ids below this are sampled. A Core ML bundle's LM head may be padded past its tokenizer.
    pub sampled_ids: usize,
    /// It is set for an embedding model.
    pub pooling: Option<Pooling>,
    /// It is set for a speech model.
    pub audio: Option<AudioShape>,
}

pub(super) fn build(model: ResolvedModel, mut placement: Placement, options: &LoadOptions) -> Result<LoadedModel> {
    let mut info = describe(&model, &placement, options);
    let audio = model.backend.audio();
    let pooling = model.architectures().and_then(|architectures| architectures.model.pooling.clone());
    let is_text_bundle = matches!(model.backend, Backend::Bundle(_));
    let context = placement.context;

    let read_bundle_tokenizer = || Tokenizer::from_files(&model.files, options);
    let (tokenizer, engine) = match model.backend {
        Backend::Bundle(bundle) => {
            let files = bundle.files();
            in_parallel(read_bundle_tokenizer, || start_bundle(bundle.load(context)?, files, options))?
        }
        Backend::SpeechBundle(bundle) => {
            let files = bundle.files();
            in_parallel(read_bundle_tokenizer, || start_bundle(bundle.load(context)?, files, options))?
        }
        Backend::Plan(ref architecture) => {
            let tokenizer = placement.tokenizer.take();
            let builder = EngineBuilder {
                architectures: Architectures {
                    model: architecture,
                    draft_model: model.drafts.architecture(),
                    cpu: &model.cpu,
                },
                drafts: placement.drafts(&model, options),
                placement: &placement,
                options,
            };
            match tokenizer {
                Some(tokenizer) => (tokenizer, builder.start(&mut info)?),
                None => in_parallel(|| model.tokenizer(options), || builder.start(&mut info))?,
            }
        }
    };

    info.warnings.extend(engine.activity().disk_failure.as_ref().map(DiskCache::warning));
    let info = with_tokenizer(info, &tokenizer)?;
    let sampled_ids =
        if is_text_bundle && info.gives_logits { tokenizer.text().used_ids(info.vocabulary) } else { info.vocabulary };
    Ok(LoadedModel { info, tokenizer, engine, sampled_ids, pooling, audio })
}

/// Reads the tokenizer on another thread while the engine starts. If both fail, the tokenizer's error is returned.
fn in_parallel(
    read_tokenizer: impl Fn() -> Result<Tokenizer> + Sync,
    start_engine: impl FnOnce() -> Result<Engine>,
) -> Result<(Tokenizer, Engine)> {
    thread::scope(|scope| {
        let reader = thread::Builder::new().spawn_scoped(scope, &read_tokenizer);
        let engine = start_engine();
        let tokenizer = match reader {
            Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Err(_) => read_tokenizer(),
        };
        Ok((tokenizer?, engine?))
    })
}

fn prefill_budget(options: &LoadOptions) -> PrefillBudget {
    if options.throughput_mode { PrefillBudget::UNLIMITED } else { PrefillBudget::default() }
}

/// A Core ML bundle's KV cache is not paged. Its pages are only bookkeeping, so all may stay in the prefix cache.
fn start_bundle(runner: Box<dyn Runner>, files: Vec<MappedFile>, options: &LoadOptions) -> Result<Engine> {
    let runner = WatchedRunner::around(runner, files.clone());
    let config = EngineConfig {
        idle_cache: IdleCacheBudget { pages: usize::MAX, seq_states: 0 },
        prefill_budget: prefill_budget(options),
        files,
        ..EngineConfig::default()
    };
    Engine::start(runner, config)
}

/// Starts the engine of a model that runs from a plan.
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
    /// What shows only when a GPU is opened is added to `info`.
    fn start(&self, info: &mut ModelInfo) -> Result<Engine> {
        match (&self.placement.offload, &self.placement.memory) {
            (Some(offload), _) => self.start_on_gpu(offload, info),
            (None, Some(memory)) => self.start_on_cpu(&memory.layout),
            (None, None) => {
                self.start_on_cpu(&uncapped_layout(self.architectures, self.placement.context, self.options)?)
            }
        }
    }

    fn start_on_cpu(&self, layout: &Layout) -> Result<Engine> {
        let cpu = &layout.model.cpu;
        let chain = PlanRunner::on(cpu, &self.architectures.model.plan, layout.model.limits)?;
        self.start_compiled(layout, Compiled { chain, gpu: None, kernels: cpu.arithmetic().to_owned() })
    }

    fn start_on_gpu(&self, offload: &Offload, info: &mut ModelInfo) -> Result<Engine> {
        let cpu = self.architectures.cpu;
        let opened = (offload.open)(cpu.threads(), self.options)?;
        let adapter = [opened.gpu.api, &opened.gpu.name, &opened.gpu.kernels].join(" ");
        let kernels = format!("{} and {} layers on {adapter}", cpu.arithmetic(), offload.layers);
        info.gpu = Some(opened.gpu);
        info.warnings.extend(opened.warning);

        let gpu = &*opened.device;
        let layout = Layout::with_rows(self.architectures, offload.rows, offload.context, self.options);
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
        self.start_compiled(&layout, Compiled { chain, gpu: Some(gpu), kernels })
    }

    /// Adds the audio encoder, the drafter and the disk cache, as far as the model has them.
    fn start_compiled(&self, layout: &Layout, compiled: Compiled) -> Result<Engine> {
        let Compiled { chain, gpu, kernels } = compiled;
        let Architectures { model, draft_model, .. } = self.architectures;
        let mut encoder = None;
        if let (Some(audio), Some(components)) = (&model.audio, &layout.audio_encoder) {
            let devices = [gpu.unwrap_or(&components.stem.cpu), gpu.unwrap_or(&components.layers.cpu)];
            encoder = Some(audio.compile(devices)?);
        }
        let mut runner = WatchedRunner::around(Box::new(chain.with_encoder(encoder)), weight_files(model));
        let drafter = self.drafter(layout, gpu)?;
        let config = EngineConfig {
            idle_cache: layout.model.idle_cache,
            prefill_budget: prefill_budget(self.options),
            disk_cache: self.disk_cache(&kernels, &mut *runner)?,
            speculator: drafter.map(|drafter| Speculator::new(drafter, self.options.draft_tokens)),
            files: [model].into_iter().chain(draft_model).flat_map(weight_files).collect(),
            cpu: Some(self.architectures.cpu.clone()),
        };
        Engine::start(runner, config)
    }

    fn drafter(&self, layout: &Layout, gpu: Option<&dyn Device>) -> Result<Option<Drafter>> {
        let Architectures { model, draft_model, .. } = self.architectures;
        if let (Some(draft_model), Some(component)) = (draft_model, &layout.draft_model) {
            let chain = PlanRunner::on(gpu.unwrap_or(&component.cpu), &draft_model.plan, component.limits)?;
            let runner = WatchedRunner::around(Box::new(chain), weight_files(draft_model));
            let draft_model = DraftModel::new(runner, component.idle_cache, model.sizes.vocabulary);
            return Ok(Some(Drafter::Model(Box::new(draft_model))));
        }
        Ok(match (self.drafts, &model.plan.draft_head) {
            (Drafts::Ngrams, _) => Some(Drafter::Ngrams),
            (Drafts::Head, Some(head)) => Some(Drafter::Head { advances_position: head.advances_position }),
            _ => None,
        })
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
