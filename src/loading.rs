//! Reads the tokenizer and the weights of a model that has been found, and starts its engine.

use std::{panic::resume_unwind, thread};

use tokenmill_core::{Chain, Device, MappedFile, Result, Weight};
use tokenmill_models::Architecture;

use crate::{
    LoadOptions, ModelInfo, Tokenizer,
    drafts::Drafts,
    engine::{DiskCache, Drafter, Drafting, Engine, Follower, Spare, WatchedRunner},
    found::{Found, Network},
    gpu::Offload,
    memory::{Budget, Layout, Part, beside_gpu},
};

const CACHE_DIR_BYTES: u64 = 10 << 30;

pub(crate) fn load(found: Found, options: &LoadOptions) -> Result<(ModelInfo, Tokenizer, Engine)> {
    let (mut info, read) = (ModelInfo::of_network(&found), || Tokenizer::from_files(&found.files, options));
    let unpaged = |runner, files: Vec<MappedFile>| {
        let spare = Spare { pages: usize::MAX, seq_states: 0 };
        let runner = WatchedRunner::around(runner, files.clone());
        Engine::start(runner, spare, options.pace(), None, None).map(|engine| engine.reading(files))
    };
    let (tokenizer, engine) = match found.network {
        Network::Bundle(bundle) => {
            let files = bundle.files();
            together(read, || unpaged(bundle.load(found.context)?, files))?
        }
        Network::SpeechBundle(bundle) => {
            let files = bundle.files();
            together(read, || unpaged(bundle.load(found.context)?, files))?
        }
        Network::Plan(ref model) => match (&found.offload, Budget::of(&found, options)) {
            (Some(offload), _) => {
                together(|| found.tokenizer(options), || start_on_gpu(model, &found, offload, options, &mut info))?
            }
            (None, budget) if budget.is_limited() => {
                // What the tokenizer takes is known only once it has been read.
                let (tokenizer, (layout, fit)) = (found.tokenizer(options)?, budget.fit(&found, options)?);
                info.fit(layout.context, fit);
                (tokenizer, start_on_cpu(model, &found.drafts, &layout.parts, options, true)?)
            }
            _ => {
                let parts = Layout::unlimited(&found, options).parts;
                together(|| found.tokenizer(options), || start_on_cpu(model, &found.drafts, &parts, options, false))?
            }
        },
    };
    info.warnings.extend(engine.activity().disk_failure.as_ref().map(DiskCache::warning));
    Ok((info.with_text(&tokenizer)?, tokenizer, engine))
}

/// Reads the tokenizer on another thread. Its error comes first.
fn together(
    read: impl Fn() -> Result<Tokenizer> + Sync,
    start: impl FnOnce() -> Result<Engine>,
) -> Result<(Tokenizer, Engine)> {
    thread::scope(|scope| {
        let (reading, engine) = (thread::Builder::new().spawn_scoped(scope, &read), start());
        let tokenizer =
            reading.map_or_else(|_| read(), |thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        Ok((tokenizer?, engine?))
    })
}

/// A model's own plan on its devices, and the device of each of its parts.
struct Compiled<'a> {
    chain: Chain,
    parts: Vec<(&'a Part<'a>, &'a dyn Device)>,
    /// What tells its pages from those of other devices.
    kernels: String,
}

fn start_on_cpu(
    model: &Architecture,
    drafts: &Drafts,
    parts: &[Part],
    options: &LoadOptions,
    is_frugal: bool,
) -> Result<Engine> {
    let Part { plan, limits, device, .. } = &parts[0];
    let parts = parts.iter().map(|part| (part, &part.device as &dyn Device)).collect();
    let compiled = Compiled { chain: Chain::on(device, plan, *limits)?, parts, kernels: device.kernels().to_owned() };
    start(model, drafts, compiled, options, is_frugal)
}

fn start_on_gpu(
    model: &Architecture,
    found: &Found,
    offload: &Offload,
    options: &LoadOptions,
    info: &mut ModelInfo,
) -> Result<Engine> {
    let (gpu, parts) =
        (offload.open(options, info)?, Layout::for_gpu(found, options, offload.rows(), found.context).parts);
    let Part { plan, limits, device, .. } = &parts[0];
    let chain = match offload.split() {
        None => Chain::on(&*gpu, plan, *limits)?,
        Some([front, back]) => {
            let back = gpu.compile(back, 1..2, limits)?;
            Chain::new(vec![beside_gpu(&parts[0], front, info)?.compile(front, 0..1, limits)?, back], *limits)
        }
    };
    let adapter = info.gpu.as_ref().map(|gpu| [gpu.api, &gpu.name, &gpu.kernels].join(" ")).unwrap_or_default();
    let kernels = format!("{} and {} layers on {adapter}", device.kernels(), info.gpu_layers);
    start(
        model,
        &found.drafts,
        Compiled { chain, parts: parts.iter().map(|part| (part, &*gpu)).collect(), kernels },
        options,
        false,
    )
}

fn start(
    model: &Architecture,
    drafts: &Drafts,
    compiled: Compiled,
    options: &LoadOptions,
    is_frugal: bool,
) -> Result<Engine> {
    let Compiled { chain, parts, kernels } = compiled;
    let encoder = model.audio.as_ref().map(|audio| audio.compile([parts[1].1, parts[2].1])).transpose()?;
    let mut runner = WatchedRunner::around(Box::new(chain.with_encoder(encoder)), files_of(model));
    let drafter = match drafts {
        Drafts::None => None,
        Drafts::Ngrams => Some(Drafter::Ngrams),
        Drafts::Head => model.plan.draft_head.as_ref().map(|head| Drafter::Head { moves: head.advances_position }),
        Drafts::Model(_) => {
            let (&Part { plan, limits, spare, .. }, device) = parts[1];
            let files = drafts.architecture().into_iter().flat_map(files_of);
            let runner = WatchedRunner::around(Box::new(Chain::on(device, plan, limits)?), files);
            let follower = Follower::new(runner, spare, model.sizes.vocabulary);
            Some(Drafter::Model(Box::new(follower)))
        }
    };
    // An encoder has no prefixes to keep, since each of its tokens depends on the whole text. Nor has audio.
    let disk = options.cache_dir.as_ref().filter(|_| model.writes_text()).map(|folder| {
        let size = options.cache_dir_size.unwrap_or(CACHE_DIR_BYTES);
        DiskCache::open(folder, size, &model.plan, &kernels, &mut *runner, is_frugal, options.warnings.clone())
    });
    let drafting = drafter.map(|drafter| Drafting::new(drafter, options.draft_length));
    let files = [model].into_iter().chain(drafts.architecture()).flat_map(files_of);
    Ok(Engine::start(runner, parts[0].0.spare, options.pace(), disk.transpose()?, drafting)?.reading(files))
}

/// The file of each of a model's weights.
fn files_of(model: &Architecture) -> impl Iterator<Item = MappedFile> {
    let encoder = model.audio.iter().flat_map(|audio| [&audio.stem, &audio.layers]);
    encoder.chain([&model.plan]).flat_map(|plan| plan.weights()).filter_map(Weight::file)
}
