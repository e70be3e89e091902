//! The models that a request may name: those in the config file, and those on the machine.
//!
//! The stores are searched again each time, so a model that any tool adds or removes counts at once.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use tokenmill::{DEFAULT_MODEL, Device, Draft, ErrorKind, LoadOptions, ModelInfo, ModelPaths, Tokenizer};
use tokenmill_hub::{LocalModel, Store, find_by_name, local_models, suggest_hub_name};

use super::{KeepAlive, ListedModel, ModelDetails, ModelSpec, Status, load::load_error, spec::Files};
use crate::{
    error::{ApiError, Result},
    flags::message_with_flags,
    inference::{ModelKind, RequestDefaults, aliases, model_not_found, name_matches},
    logger::{LogLevel, Logger},
};

/// The weight types that `--quant` can start from.
const FLOAT_TYPES: [&str; 3] = ["F32", "F16", "BF16"];

/// The models that a server loads on request.
pub struct Catalog {
    configured: Vec<ModelSpec>,
    /// Whether the other models on the machine are served too.
    discovers: bool,
    /// The options that were given for all models.
    options: LoadOptions,
    keep_alive: KeepAlive,
    logger: &'static dyn Logger,
    /// What has been read of each model, by its name.
    descriptions: Mutex<HashMap<String, Description>>,
    /// It is set once the download of the default model has been tried.
    default_download: OnceLock<()>,
}

struct Description {
    files: Files,
    listed: ListedModel,
}

/// Options with which a model's metadata is read. They load no GPU driver and download nothing.
fn for_reading(options: &LoadOptions) -> LoadOptions {
    let mut plain = LoadOptions::default();
    plain.device = Device::Cpu;
    plain.draft = Draft::None;
    plain.offline = true;
    plain.models_dirs.clone_from(&options.models_dirs);
    plain.tokenizer.clone_from(&options.tokenizer);
    plain.mmproj.clone_from(&options.mmproj);
    plain.chat_template.clone_from(&options.chat_template);
    plain
}

/// Fails if a model's options are wrong. A fault in the model itself is left for its requests to hear of.
fn check_options(spec: &ModelSpec, fits_memory: bool) -> tokenmill::Result<()> {
    let ModelSpec { files: Files { path, .. }, options, .. } = spec;
    let read = if fits_memory { ModelInfo::read(path, options) } else { ModelInfo::read_metadata(path, options) };
    let has_own_text = options.chat_template.is_some() || options.tokenizer.is_some();
    let checked = read.and_then(|_| has_own_text.then(|| Tokenizer::load(path, options)).transpose());
    checked.map(drop).or_else(|cause| if cause.kind() == ErrorKind::Model { Ok(()) } else { Err(cause) })
}

impl Catalog {
    /// Finds the files of the `configured` models, and downloads those that are missing. If it `discovers` the other
    /// models on the machine, they get `options` and `keep_alive`.
    pub fn new(
        configured: Vec<ModelSpec>,
        discovers: bool,
        options: LoadOptions,
        keep_alive: KeepAlive,
        logger: &'static dyn Logger,
    ) -> tokenmill::Result<Self> {
        // A folder that cannot be read is reported now, and not at each request.
        local_models(&options.models_dirs, &|cause| logger.message(LogLevel::Warn, &message_with_flags(cause)))?;
        for spec in &configured {
            if let Err(cause) = ModelPaths::find(&spec.model, &spec.options) {
                logger.message(LogLevel::Warn, &format!("{} cannot run: {}", spec.name, message_with_flags(&cause)));
            }
        }
        let descriptions = Mutex::default();
        Ok(Self { configured, discovers, options, keep_alive, logger, descriptions, default_download: OnceLock::new() })
    }

    /// Checks the options against the models, and returns the number of models. If none writes text, it first downloads
    /// the default one, so that a new user has something to try.
    pub fn prepare(&self) -> tokenmill::Result<usize> {
        if !self.list().iter().any(|listed| ModelKind::Text.is_met_by(&listed.info)) {
            self.download_default();
        }
        let runnable = self.specs().into_iter().filter_map(|spec| self.fit(spec).ok());
        let (configured, others): (Vec<_>, Vec<_>) = runnable.partition(|it| self.configured_as(&it.name).is_some());
        for spec in &configured {
            check_options(spec, false).map_err(|cause| cause.prepend(&format!("model `{}`: ", spec.name)))?;
        }
        // The options for all are wrong only if they suit no model.
        let mut checks = others.iter().map(|spec| check_options(spec, spec.options.memory.is_some()));
        if let Some(Err(cause)) = checks.next()
            && checks.all(|check| check.is_err())
        {
            return Err(cause);
        }
        Ok(configured.len() + others.len())
    }

    fn download_default(&self) {
        let download = || {
            let mut options = self.options.clone();
            options.draft = Draft::None;
            if let Err(cause) = ModelPaths::find(DEFAULT_MODEL, &options) {
                let cause = message_with_flags(&cause);
                self.logger.message(LogLevel::Warn, &format!("the default model is not served: {cause}"));
            }
        };
        if self.discovers {
            self.default_download.get_or_init(download);
        }
    }

    pub(crate) fn discovers(&self) -> bool {
        self.discovers
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.options.offline
    }

    /// The models in the stores. One that has the name of a configured model is hidden by that.
    pub(crate) fn on_machine(&self) -> Vec<LocalModel> {
        if !self.discovers {
            return Vec::new();
        }
        // One folder that has gone, such as a disk that was unplugged, must not take the others with it.
        let present = Vec::from_iter(self.options.models_dirs.iter().filter(|dir| dir.is_dir()).cloned());
        let mut models = local_models(&present, &|_| {}).unwrap_or_else(|cause| {
            self.logger.message(LogLevel::Error, &message_with_flags(&cause));
            Vec::new()
        });
        models.retain(|model| self.configured_as(&model.name).is_none());
        models
    }

    pub(crate) fn configured_as(&self, name: &str) -> Option<&ModelSpec> {
        self.configured.iter().find(|spec| name_matches(&spec.name, name))
    }

    fn spec_of(&self, model: &LocalModel) -> ModelSpec {
        let given = if model.store == Store::HuggingFace { model.name.clone().into() } else { model.path.clone() };
        let defaults = RequestDefaults::default();
        let spec = ModelSpec::new(model.name.clone(), given, self.options.clone(), defaults, self.keep_alive);
        ModelSpec { files: Files::at(&model.path), ..spec }
    }

    /// The configured model whose files are those of a model on the machine.
    pub(crate) fn configured_on(&self, model: &LocalModel) -> Option<&ModelSpec> {
        self.configured.iter().find(|spec| spec.locate().is_some_and(|files| files.path == model.path))
    }

    /// The configured models come first, and then the default model.
    fn specs(&self) -> Vec<ModelSpec> {
        let mut on_machine = self.on_machine();
        on_machine.sort_by_key(|model| model.name != DEFAULT_MODEL);
        self.configured
            .iter()
            .map(ModelSpec::located)
            .chain(on_machine.iter().map(|model| self.spec_of(model)))
            .collect()
    }

    /// The models that can run, as far as their metadata shows.
    pub(super) fn list(&self) -> Vec<ListedModel> {
        self.specs().iter().filter_map(|spec| self.describe(spec).ok()).collect()
    }

    /// The model with this name. A path is never taken for one.
    pub(crate) fn find(&self, name: &str) -> Result<Arc<ModelSpec>> {
        if let Some(spec) = self.configured_as(name) {
            return self.fit(spec.located());
        }
        let search = || {
            let models = self.on_machine();
            let found = find_by_name(&models, name).map_err(|cause| ApiError::with_param(&cause, "model"))?;
            Ok(found.map(|model| self.spec_of(model)))
        };
        let mut found = search()?;
        if found.is_none() && aliases(DEFAULT_MODEL).iter().any(|known| name_matches(known, name)) {
            self.download_default();
            found = search()?;
        }
        found.map_or_else(|| Err(self.not_found(name)), |spec| self.fit(spec))
    }

    pub(crate) fn not_found(&self, name: &str) -> ApiError {
        let advice = suggest_hub_name(name).filter(|_| self.discovers);
        model_not_found(name, self.list().iter().map(|listed| &*listed.name), advice)
    }

    /// The model for a request that names none.
    pub(super) fn default_for(&self, kind: ModelKind) -> Option<Arc<ModelSpec>> {
        let suits = |spec: &ModelSpec| self.describe(spec).is_ok_and(|listed| kind.has_as_default(&listed.info));
        if matches!(kind, ModelKind::Text | ModelKind::Any)
            && !self.configured.iter().any(|spec| suits(&spec.located()))
        {
            self.download_default();
        }
        self.fit(self.specs().into_iter().find(suits)?).ok()
    }

    /// Drops the options that were given for all models and do not suit this one. Its own are left to be honoured or
    /// refused.
    fn fit(&self, mut spec: ModelSpec) -> Result<Arc<ModelSpec>> {
        let info = self.describe(&spec)?.info;
        let options = &mut spec.options;
        let is_float = info.weight_types.iter().all(|(name, _)| FLOAT_TYPES.contains(&name.as_str()));
        if options.quant == self.options.quant && (!is_float || matches!(info.format, "anemll" | "coreml")) {
            options.quant = None;
        }
        if options.context == self.options.context {
            options.context = options.context.map(|context| context.min(info.trained_context));
        }
        if options.draft == self.options.draft && ModelKind::of(&info) != ModelKind::Text {
            options.draft = Draft::None;
        }
        Ok(Arc::new(spec))
    }

    fn descriptions(&self) -> MutexGuard<'_, HashMap<String, Description>> {
        self.descriptions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads a model's metadata, unless that has been done since its file or folder last changed.
    pub(super) fn describe(&self, spec: &ModelSpec) -> Result<ListedModel> {
        let is_current = |known: &&Description| known.files == spec.files;
        if let Some(known) = self.descriptions().get(&spec.name).filter(is_current) {
            return Ok(known.listed.clone());
        }
        let info = ModelInfo::read_metadata(&spec.files.path, &for_reading(&spec.options));
        Ok(self.remember(spec, info.map_err(|cause| load_error(spec, &cause))?))
    }

    fn remember(&self, spec: &ModelSpec, mut info: ModelInfo) -> ListedModel {
        let modified = spec.files.modified;
        info.context = spec.options.context.map_or(info.context, |context| context.min(info.trained_context));
        let listed = ListedModel {
            name: spec.name.clone(),
            parent: None,
            info,
            modified,
            status: Status::Unloaded,
            expires: None,
        };
        let description = Description { files: spec.files.clone(), listed: listed.clone() };
        self.descriptions().insert(spec.name.clone(), description);
        listed
    }

    /// Reads a model's tokenizer too.
    pub(super) fn details(&self, spec: &ModelSpec) -> Result<ModelDetails> {
        let options = for_reading(&spec.options);
        let failed = |cause| load_error(spec, &cause);
        let mut listed = self.describe(spec)?;
        // Only a description that has been through the tokenizer has sampling defaults.
        if listed.info.default_sampling.is_empty() {
            listed = self.remember(spec, ModelInfo::read(&spec.files.path, &options).map_err(failed)?);
        }
        Ok(ModelDetails {
            listed,
            tokenizer: Tokenizer::load(&spec.files.path, &options).map_err(failed)?,
            defaults: spec.defaults.clone(),
            parallel: spec.options.parallel.unwrap_or(1),
            has_disk_cache: spec.options.cache_dir.is_some(),
        })
    }
}
