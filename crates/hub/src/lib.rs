//! Resolves Hugging Face hub names: finds them in the standard cache on disk, and downloads what is missing. It also
//! finds the models in other tools' stores, tells the format of a model on disk, and lists its files.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod cache;
#[cfg(feature = "download")]
mod download;
mod environment;
mod files;
mod model_files;
mod name;
mod quants;
mod removal;
mod select;
mod stores;

use std::{
    io,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, Field, OptionName, Result, error};
use tokenmill_models::{Source, refuse_adapter};

use cache::Repository;
use environment::Environment;
pub use files::Files;
pub use model_files::{ModelFiles, SettingsFile, files_under};
use name::HubName;
pub use name::{canonical_name, short_name};
use quants::MMPROJ;
pub use removal::remove;
pub use select::Scope;
use select::WEIGHT_FILES;
pub use stores::{
    LocalModel, Store, find_by_name, find_unambiguous, local_models, remove_by_name, resolve_name, suggest_hub_name,
};

/// Whether to download, and where to report on it.
pub struct Options<'a> {
    /// Looks in the cache only. The environment can ask for that too.
    pub offline: bool,
    /// Gets a file's name, its bytes on disk so far, and its size.
    pub on_progress: &'a dyn Fn(&str, u64, u64),
    /// Gets warnings, as of a long wait for another process or of a stale token.
    pub on_warning: &'a dyn Fn(&str),
    /// Is asked between chunks and during waits. Once it says yes, the download fails, and a later one resumes it.
    pub is_cancelled: &'a dyn Fn() -> bool,
}

impl Options<'_> {
    fn may_download(&self, environment: &Environment) -> bool {
        !self.offline && !environment.offline
    }
}

/// A model that has all its files in the cache. It may be of an architecture that cannot be loaded.
pub struct CacheEntry {
    /// Its hub name.
    pub name: String,
    /// Its file or folder.
    pub path: PathBuf,
    /// The size of its files.
    pub bytes: u64,
}

/// Finds the file or folder that a user means: a path that exists, or else a hub name in the cache, or else a download.
pub fn locate(model: &Path, scope: Scope, options: &Options) -> Result<PathBuf> {
    let Err(cause) = model.symlink_metadata() else {
        check_snapshot(model, scope)?;
        return Ok(model.to_owned());
    };
    let remedy = "give a model's file or folder, or a hub name like owner/name";
    let name = model.to_str().and_then(HubName::parse).ok_or_else(|| match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::InvalidFilename => {
            error!(Io, "{} does not exist; {remedy}", model.display())
        }
        _ => Error::io("read", model, &cause),
    })?;
    find_or_download(&Environment::read()?, &name, scope, options)
}

/// Downloads the current version of `owner/name[@revision][:QUANT]` into the cache, and returns its path.
///
/// Files that are already there are kept if they pass their checksum, and an interrupted download resumes.
/// A model that could not be loaded is an error.
pub fn pull(name: &str, options: &Options) -> Result<PathBuf> {
    let parsed = HubName::require(name)?;
    let environment = Environment::read()?;
    let fetch = |scope| {
        if options.may_download(&environment) {
            download(&environment, &parsed, scope, true, options)
        } else {
            find_or_download(&environment, &parsed, scope, options)
        }
    };
    let path = fetch(Scope::Weights)?;
    if let Err(refusal) = refuse_adapter(&path) {
        // A repository that has a model's config too was most likely meant as a model.
        return if path.join("config.json").exists() { Err(refusal) } else { fetch(Scope::Adapter) };
    }
    if parsed.quant.as_ref().is_some_and(|quant| quant.to_lowercase().contains(MMPROJ)) {
        return Ok(path);
    }
    check_loads(&path).map_err(|error| error.prepend(&format!("{parsed} is in the cache, but cannot run: ")))?;
    if options.may_download(&environment) && Source::open(&path).is_ok_and(|source| source.may_have_mmproj()) {
        pull_mmproj(&environment, &parsed, options);
    }
    Ok(path)
}

/// Downloads the vision tower of a GGUF model, if its repository has one. Text does not need it, so a failure is a warning.
fn pull_mmproj(environment: &Environment, model: &HubName, options: &Options) {
    let outcome = download(environment, &model.with_quant(Some(MMPROJ)), Scope::Weights, true, options);
    if let Some(cause) = outcome.err().filter(|cause| cause.field() != Some(Field::Quant)) {
        (options.on_warning)(&format!("the model cannot see images yet, since its mmproj file is missing: {cause}"));
    }
}

/// The hub name of the `mmproj` file in the repository of a model with this hub name.
pub fn mmproj_name(model: &str) -> Option<String> {
    Some(HubName::parse(model)?.with_quant(Some(MMPROJ)).to_string())
}

/// Builds a model's plan, which finds what its config or header alone did not show. The weights are only mapped.
fn check_loads(path: &Path) -> Result<()> {
    match Files::open(path)? {
        Files::Weights(source) if !source.is_draft_head()? => source.architecture(None).map(drop),
        _ => Ok(()),
    }
}

/// The complete models in the cache, in order of name.
pub fn cache_entries() -> Result<Vec<CacheEntry>> {
    cache_entries_in(&Environment::read()?.cache)
}

fn cache_entries_in(cache: &Path) -> Result<Vec<CacheEntry>> {
    let mut entries = Vec::new();
    for repository in Repository::all(cache)? {
        for (name, cached) in repository.models() {
            entries.push(CacheEntry { name: name.to_string(), path: cached.path, bytes: cached.bytes });
        }
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

fn find_or_download(environment: &Environment, name: &HubName, scope: Scope, options: &Options) -> Result<PathBuf> {
    let Some(cached) = Repository::new(&environment.cache, &name.repository).find(name, scope)? else {
        return download(environment, name, scope, false, options);
    };
    let Some(missing) = cached.missing else { return Ok(cached.path) };
    let problem = format!("the cached copy of {name} lacks {missing}, which can change its results");
    let with_remedy = |error| advise_pull(error, &name.to_string()).append(" while online");
    if !options.may_download(environment) {
        return Err(with_remedy(downloads_are_off(&problem)));
    }
    download(environment, name, scope, false, options)
        .map_err(|cause| with_remedy(cause.prepend(&format!("{problem} (")).append(")")))
}

/// The error for a `problem` that only a download would solve. The caller adds the remedy.
fn downloads_are_off(problem: &str) -> Error {
    error!(Download, "{problem}, and downloads are off")
        .append_options(" ({}, HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE)", &[OptionName::Offline])
}

/// Adds the remedy of pulling a model.
fn advise_pull(error: Error, name: &str) -> Error {
    error.remedy("run `{} ", &[OptionName::Pull]).append(name).append("`")
}

/// Refuses a safetensors model that is given by its path in a cache, if it would be incomplete under its hub name.
fn check_snapshot(model: &Path, scope: Scope) -> Result<()> {
    let is_weight_file = model.extension().is_some_and(|extension| extension == "safetensors");
    let folder = if is_weight_file { model.with_file_name(".") } else { model.to_owned() };
    let Ok(snapshot) = folder.canonicalize() else { return Ok(()) };
    if scope != Scope::Adapter
        && WEIGHT_FILES.iter().any(|file| snapshot.join(file).exists())
        && let Some(repository) = Repository::of_snapshot(&snapshot)
        && let Some(missing) = repository.missing_sidecar(&snapshot, scope)
    {
        let error = error!(Model, "the snapshot {} lacks {missing}, which can change its results", snapshot.display());
        return Err(advise_pull(error, &repository.name).append(
            " and give the path that it prints, or copy the folder out of the cache if the model has no such file",
        ));
    }
    Ok(())
}

/// With `verify`, files that are already in the cache must pass their checksum, and not only have the right size.
fn download(
    environment: &Environment,
    name: &HubName,
    scope: Scope,
    verify: bool,
    options: &Options,
) -> Result<PathBuf> {
    if !options.may_download(environment) {
        let problem = format!("{name} is not in the cache at {}", environment.cache.display());
        return Err(downloads_are_off(&problem).append("; pull it while online"));
    }
    #[cfg(feature = "download")]
    return download::Client::new(environment, name, verify, options).download(scope);
    #[cfg(not(feature = "download"))]
    {
        let _ = (scope, verify);
        Err(error!(
            Download,
            "{name} is not in the cache, and this build lacks the `hub` feature that downloads models"
        ))
    }
}
