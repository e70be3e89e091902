//! Joins `tokenmill-hub` to the rest of the library: passes it the load options, and asks the loader what can run.

use std::path::{Path, PathBuf};

use tokenmill_core::Result;
pub(crate) use tokenmill_hub::Scope;

use crate::{Device, LoadOptions, load::resolve};

/// A model in the cache that can be run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// The hub name that loads it.
    pub name: String,
    /// Its file or folder.
    pub path: PathBuf,
    /// Its family.
    pub family: &'static str,
    /// The size of its files.
    pub bytes: u64,
}

/// Finds the file or folder that a user means: a path that exists, or else a model on this machine, or else a download.
pub(crate) fn locate(model: &Path, scope: Scope, options: &LoadOptions) -> Result<PathBuf> {
    let model = tokenmill_hub::resolve_name(model, &options.models_dirs)?;
    with_hub_options(options, |options| tokenmill_hub::locate(&model, scope, options))
}

/// The same for the model that is to run. It need not have a tokenizer if the options give one.
pub(crate) fn locate_model(model: &Path, options: &LoadOptions) -> Result<PathBuf> {
    locate(model, if options.tokenizer.is_some() { Scope::WeightsWithoutTokenizer } else { Scope::Weights }, options)
}

/// The same for a LoRA adapter, which no other tool's store has under a name.
pub(crate) fn locate_adapter(adapter: &Path, options: &LoadOptions) -> Result<PathBuf> {
    with_hub_options(options, |options| tokenmill_hub::locate(adapter, Scope::Adapter, options))
}

/// Downloads the current version of `owner/name[:QUANT]` into the cache, and returns its path.
///
/// Files that are already there are kept if they pass their checksum, and an interrupted download resumes.
pub fn pull(name: &str, options: &LoadOptions) -> Result<PathBuf> {
    with_hub_options(options, |options| tokenmill_hub::pull(name, options))
}

/// The complete models in the cache that Tokenmill can run, in order of name.
pub fn cached_models() -> Result<Vec<CachedModel>> {
    let options = LoadOptions { device: Device::Cpu, ..Default::default() };
    let mut models = Vec::new();
    for entry in tokenmill_hub::cache_entries()? {
        if let Ok(model) = resolve(&entry.path, &options) {
            let family = model.backend.family();
            models.push(CachedModel { name: entry.name, path: entry.path, family, bytes: entry.bytes });
        }
    }
    Ok(models)
}

fn with_hub_options<T>(options: &LoadOptions, run: impl FnOnce(&tokenmill_hub::Options) -> T) -> T {
    run(&tokenmill_hub::Options {
        offline: options.offline,
        on_progress: &|file, done, total| options.progress.report(file, done, total),
        on_warning: &|warning| options.warnings.report(warning),
        is_cancelled: &|| options.cancellation.is_requested(),
    })
}
