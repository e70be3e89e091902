//! The models that `serve` and `batch` answer with: their options, their names, and their shares of the memory.

use std::path::{Path, PathBuf};

use clap::{Args, Command, FromArgMatches, builder::NonEmptyStringValueParser};
use tokenmill::{DEFAULT_MODEL, Device, Draft, LoadOptions, Model, ModelInfo};
use tokenmill_core::{ensure, error};
use tokenmill_hub::{ModelFiles, short_name};
use tokenmill_server::ServedModel;

use crate::{
    failure::Outcome,
    log::ServerLogger,
    options::{self, CacheArgs, RuntimeArgs, SourceArgs},
    output::{self, note},
    overwrite::model_files,
};

/// The default memory for the prefix cache, which applies unless the user sets `--cache-memory` or `--context`.
pub const CACHE_MEMORY: u64 = 512 << 20;

/// How much the memory that models need may differ from run to run.
const JITTER: u64 = 2 << 20;

const MODEL_HELP: &str =
    "A file, a folder, a listed name or a hub name; may be repeated, as for a language model and an embedding model";

#[derive(clap::Args, PartialEq)]
pub struct ModelListArgs {
    #[arg(short, long, help = options::with_default_model(MODEL_HELP), help_heading = "Model")]
    pub model: Vec<PathBuf>,
    /// What requests call the model; give one for each [default: the hub name, or that of the file or folder]
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), help_heading = "Model")]
    name: Vec<String>,
    #[command(flatten)]
    source: SourceArgs,
    /// A Jinja file to use in place of the models' chat templates
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    pub running: RuntimeArgs,
    #[command(flatten)]
    cache: CacheArgs,
    /// Memory for each model's cached prefixes [default: 512M, or with --context, --parallel full contexts]
    #[arg(long, value_name = "SIZE", value_parser = options::size, help_heading = "Cache")]
    cache_memory: Option<u64>,
}

impl ModelListArgs {
    fn paths(&self) -> Vec<PathBuf> {
        if self.model.is_empty() { vec![DEFAULT_MODEL.into()] } else { self.model.clone() }
    }

    /// Whether any option was given that says how to load a model, and not only which.
    pub fn has_loading_options(&self) -> bool {
        let defaults = Self::augment_args(Command::new(""))
            .try_get_matches_from([""])
            .and_then(|none| Self::from_arg_matches(&none));
        !defaults
            .is_ok_and(|defaults| *self == Self { model: self.model.clone(), source: self.source.clone(), ..defaults })
    }

    /// Whether a model was named, or an option was given that suits only one. Without `--model`, that is the default.
    pub fn names_a_model(&self) -> bool {
        let options = self.options(1);
        let has_companion = options.tokenizer.is_some() || options.mmproj.is_some() || !options.lora.is_empty();
        !self.model.is_empty() || !self.name.is_empty() || self.chat_template.is_some() || has_companion
    }

    /// The options for a server that generates `parallel` replies at once.
    pub fn server_options(&self, parallel: usize) -> LoadOptions {
        self.server_options_with(&self.running, parallel)
    }

    /// The same for a model that has `running` in place of the arguments for all.
    pub fn server_options_with(&self, running: &RuntimeArgs, parallel: usize) -> LoadOptions {
        let mut options = self.options_with(running, parallel);
        options.cache_memory = options.cache_memory.or(options.context.is_none().then_some(CACHE_MEMORY));
        options.private_prompts = true;
        options
    }

    /// The name by which requests call each model, and then each adapter.
    pub fn names(&self) -> Outcome<Vec<String>> {
        let paths = self.paths();
        let models = paths.len();
        let given = self.name.len();
        ensure!(
            given == 0 || given == models,
            InvalidInput,
            "there are {models} models and {given} of --name; give one for each"
        );
        let short: Vec<String> = paths.iter().map(|path| short_name(path)).collect();
        let is_shared =
            |names: &[String], name: &str| names.iter().filter(|other| other.eq_ignore_ascii_case(name)).count() > 1;
        // Files of one name in different folders go by their paths.
        let apart = short
            .iter()
            .zip(&paths)
            .map(|(name, path)| if is_shared(&short, name) { path.display().to_string() } else { name.clone() });
        let mut names = if given > 0 { self.name.clone() } else { apart.collect() };
        ensure!(
            models == 1 || self.running.lora.is_empty(),
            InvalidInput,
            "--lora is for one model, and there are {models}; serve them with --config, where each can have its own"
        );
        names.extend(self.running.lora.iter().map(|lora| lora.name.clone()));
        match names.iter().find(|name| is_shared(&names, name)) {
            Some(name) => Err(error!(
                InvalidInput,
                "two models would both be called {name}; tell them apart with --name, or with --lora NAME=PATH"
            )
            .into()),
            None => Ok(names),
        }
    }

    /// The other names by which requests may call them.
    pub fn aliases(&self) -> Vec<String> {
        self.paths().iter().flat_map(|path| tokenmill_server::aliases(&path.to_string_lossy())).collect()
    }

    /// The files of each model. A hub name is downloaded if it is not in the cache.
    pub fn files(&self, options: &LoadOptions) -> Outcome<Vec<ModelFiles>> {
        Ok(self.paths().iter().map(|path| model_files(path, options)).collect::<Result<_, _>>()?)
    }

    pub fn options(&self, parallel: usize) -> LoadOptions {
        self.options_with(&self.running, parallel)
    }

    fn options_with(&self, running: &RuntimeArgs, parallel: usize) -> LoadOptions {
        let mut options = running.options(self.source.options());
        self.cache.apply(&mut options);
        options.cache_memory = self.cache_memory;
        options.parallel = Some(parallel);
        options.chat_template.clone_from(&self.chat_template);
        options
    }

    /// Loads the models, each followed by its adapters. Each admits `capacity` replies at once. `adjust` may change a model's options just before it loads.
    pub fn load(
        &self,
        names: Vec<String>,
        options: LoadOptions,
        capacity: usize,
        adjust: impl Fn(&Path, &mut LoadOptions) -> Outcome,
    ) -> Outcome<Vec<ServedModel>> {
        let paths = self.paths();
        ensure!(
            paths.len() == 1 || options.tokenizer.is_none(),
            InvalidInput,
            "--tokenizer is for one model, and there are {}; copy its files into the folder of the model that needs it",
            paths.len()
        );
        let mut models = Vec::new();
        // The memory that the models loaded so far will still take once they run.
        let mut promised = 0;
        for ((path, name), mut options) in paths.iter().zip(names).zip(options_per_model(&paths, options)?) {
            options.memory = options.memory.map(|bytes| bytes.saturating_sub(promised));
            adjust(path, &mut options)?;
            let model = Model::load_with(path, &options)?;
            let info = model.info();
            promised += info.working_memory;
            output::warn(&output::warnings_of(info));
            let kind = match info.pooling {
                Some(_) if info.reranks => "reranker, ".into(),
                Some(pooling) => format!("embeddings by {pooling} pooling, "),
                None if info.transcribes => "speech, ".into(),
                None => String::new(),
            };
            note!(
                "Loaded {name}: {kind}a context of {} tokens, on {}",
                info.context,
                options::hardware_and_reason(info)
            );
            let base = model.with_adapters(&[])?;
            let mut served = ServedModel::new(name, &path.to_string_lossy(), base, capacity, &ServerLogger);
            served.has_disk_cache = options.cache_dir.is_some();
            let adapters = options.lora.iter().map(|lora| served.with_adapter(lora)).collect::<Result<Vec<_>, _>>()?;
            for adapter in &adapters {
                note!("Loaded the adapter {}", adapter.name);
            }
            models.push(served);
            models.extend(adapters);
        }
        Ok(models)
    }
}

/// The options of each model. `--draft` applies only to those that generate text. Under `--memory`, each model leaves
/// the later ones the least memory that they need.
fn options_per_model(models: &[PathBuf], options: LoadOptions) -> Outcome<Vec<LoadOptions>> {
    let mut each = vec![options.clone(); models.len()];
    if models.len() == 1 || (options.memory.is_none() && matches!(options.draft, Draft::Auto | Draft::None)) {
        return Ok(each);
    }
    // The least memory that the models after the current one need.
    let mut later = 0;
    for (path, own) in models.iter().zip(&mut each).rev() {
        own.memory = None;
        own.draft = Draft::None;
        // With a budget, a model stays off the GPU. It is sized here without one, which must not load a GPU driver.
        if options.memory.is_some() && own.device == Device::Auto {
            own.device = Device::Cpu;
        }
        let mut info = ModelInfo::read(path, own)?;
        if info.pooling.is_none() && !info.transcribes {
            // Under a budget the default takes no head, and so needs what `ngram` does.
            own.draft = if options.draft == Draft::Auto { Draft::Ngram } else { options.draft.clone() };
            if options.memory.is_some() {
                info = ModelInfo::read(path, own)?;
            }
            own.draft = options.draft.clone();
        }
        own.memory = options.memory.map(|bytes| bytes.saturating_sub(later));
        later += info.least_memory.unwrap_or(0);
    }
    let is_used = options.draft == Draft::Auto || each.iter().any(|own| own.draft == options.draft);
    ensure!(is_used, InvalidInput, "none of these is a language model, so none takes drafts; drop --draft");
    ensure!(
        options.memory.is_none_or(|bytes| bytes >= later - later.min(JITTER)),
        InvalidInput,
        "the memory budget is too small for these models; the smallest that works is {}M",
        later.div_ceil(1 << 20)
    );
    Ok(each)
}
