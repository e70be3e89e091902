//! The models on this machine, whichever tool put them there. The stores of other tools are only ever read.

mod folder;
mod llama_cpp;
mod lm_studio;
mod names;
mod ollama;
mod suggestions;

use std::{
    collections::HashSet,
    fmt,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, ErrorKind, Result, ensure, error};

use crate::{CacheEntry, cache::Repository, cache_entries, canonical_name, environment::Environment, name::HubName};
use names::name_key;
pub use names::{find_by_name, find_unambiguous};
pub use suggestions::suggest_hub_name;

/// Where a model is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// A folder that the user gave.
    Folder,
    /// The Hugging Face cache, which is the only store that is written to.
    HuggingFace,
    /// Ollama's manifests and blobs.
    Ollama,
    /// LM Studio's folder.
    LmStudio,
    /// llama.cpp's cache.
    LlamaCpp,
}

impl Store {
    /// How to delete a model from a store that is only read.
    pub fn how_to_delete(self) -> Option<&'static str> {
        match self {
            Self::HuggingFace => None,
            Self::Folder => Some("it is in a folder of models, which is never changed; delete its files yourself"),
            Self::Ollama => Some("it is in Ollama's store, which is never changed; delete it through Ollama's server"),
            Self::LmStudio => Some("it is in LM Studio's folder, which is never changed; delete it in LM Studio"),
            Self::LlamaCpp => Some("it is in llama.cpp's cache, which is never changed; delete its files yourself"),
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Folder => "models-dir",
            Self::HuggingFace => "huggingface",
            Self::Ollama => "ollama",
            Self::LmStudio => "lmstudio",
            Self::LlamaCpp => "llama.cpp",
        })
    }
}

/// A model on this machine. It may be of an architecture that cannot be loaded.
#[derive(Clone, Debug)]
pub struct LocalModel {
    /// The name under which it is listed.
    pub name: String,
    /// Its other names, such as that of its file.
    pub aliases: Vec<String>,
    /// Its file or folder, or its Ollama manifest.
    pub path: PathBuf,
    /// The size of its files.
    pub bytes: u64,
    /// Where it is kept.
    pub store: Store,
}

impl LocalModel {
    fn is_from_hub(&self) -> bool {
        match self.store {
            Store::Folder => false,
            Store::Ollama => ["hf.co/", "huggingface.co/"].iter().any(|host| self.name.starts_with(host)),
            Store::HuggingFace | Store::LmStudio | Store::LlamaCpp => true,
        }
    }

    fn cached(entry: CacheEntry, store: Store) -> Self {
        let aliases = names::quant_aliases(&entry.name, &entry.path);
        Self { name: entry.name, aliases, path: entry.path, bytes: entry.bytes, store }
    }
}

/// Every model in `models_dirs` and in the stores, in order of name. Of two with one name, the one in the earlier
/// [`Store`] is kept.
///
/// If the Hugging Face cache cannot be read, the other stores are still listed, and `on_skipped` is told why.
pub fn local_models(models_dirs: &[PathBuf], on_skipped: &dyn Fn(&Error)) -> Result<Vec<LocalModel>> {
    let (in_folders, of_other_tools) = (in_folders(models_dirs)?, of_other_tools());
    let cached = match cache_entries() {
        Err(cause) if !(in_folders.is_empty() && of_other_tools.is_empty()) => {
            on_skipped(&cause);
            Vec::new()
        }
        cached => cached?,
    };
    let cached = cached.into_iter().map(|entry| LocalModel::cached(entry, Store::HuggingFace)).collect();
    Ok(without_duplicates([in_folders, cached, of_other_tools].concat()))
}

fn in_folders(models_dirs: &[PathBuf]) -> Result<Vec<LocalModel>> {
    let mut models = Vec::new();
    for dir in models_dirs {
        // The user has named it, so it must be there. Another tool may well not be installed.
        let root = dir.read_dir().and_then(|_| std::path::absolute(dir));
        let root = root.map_err(|cause| Error::io("list the folder of models", dir, &cause))?;
        models.extend(folder::models_under(&root).into_iter().map(|found| found.named_by_path(Store::Folder)));
    }
    Ok(models)
}

fn of_other_tools() -> Vec<LocalModel> {
    [ollama::models(), lm_studio::models(), llama_cpp::models()].concat()
}

fn without_duplicates(mut models: Vec<LocalModel>) -> Vec<LocalModel> {
    let mut seen = HashSet::new();
    models.retain(|model| seen.insert(name_key(&model.name)));
    models.sort_by_cached_key(|model| model.name.to_lowercase());
    models
}

/// Turns the name of a model on this machine into what [`locate`](crate::locate) takes: a path or a hub name. Anything
/// else is returned as it is.
pub fn resolve_name(given: &Path, models_dirs: &[PathBuf]) -> Result<PathBuf> {
    let Some(name) = given.to_str().filter(|_| given.symlink_metadata().is_err()) else { return Ok(given.to_owned()) };
    let is_hub_name = canonical_name(name).is_some();
    if is_hub_name {
        // This spares the usual case a search of the whole cache.
        let elsewhere = [in_folders(models_dirs)?, of_other_tools()].concat();
        if matches!(find_by_name(&elsewhere, name), Ok(None)) {
            return Ok(as_cached(name).into());
        }
    }
    let models = local_models(models_dirs, &|_| {})?;
    match (find_by_name(&models, name)?, suggest_hub_name(name)) {
        (Some(model), _) if model.store == Store::HuggingFace => Ok(model.name.clone().into()),
        (Some(model), _) => Ok(model.path.clone()),
        (None, Some(advice)) if !is_hub_name => Err(error!(Io, "{name} is not on this machine; {advice}")),
        (None, _) => Ok(as_cached(name).into()),
    }
}

/// Spells the repository in a hub name as the cache does. The hub itself takes any letter case.
fn as_cached(name: &str) -> String {
    let respelled = || {
        let typed = HubName::parse(name)?.repository;
        let repositories = Repository::all(&Environment::read().ok()?.cache).ok()?;
        let same = repositories.iter().filter(|repository| repository.name.eq_ignore_ascii_case(&typed));
        Some(name.replacen(&typed, &same.min_by_key(|repository| repository.name != typed)?.name, 1))
    };
    respelled().unwrap_or_else(|| name.to_owned())
}

/// Deletes a model from the Hugging Face cache, by any of its names. Returns its hub name and the bytes that this freed.
///
/// A hub name that is not listed is still looked for, since it may be a whole repository or an unfinished download.
pub fn remove_by_name(name: &str, models_dirs: &[PathBuf]) -> Result<(String, u64)> {
    let (cached, others): (Vec<_>, Vec<_>) =
        local_models(models_dirs, &|_| {})?.into_iter().partition(|model| model.store == Store::HuggingFace);
    let explain_absence = |otherwise: Error| {
        let elsewhere = find_by_name(&others, name).ok().flatten();
        let refusal = elsewhere.and_then(|model| Some((&model.name, model.store.how_to_delete()?)));
        refusal.map_or(otherwise, |(name, reason)| error!(Io, "{name} is not deleted: {reason}"))
    };
    let hub_name = if canonical_name(name).is_some() {
        as_cached(name)
    } else if others.iter().any(|model| name_key(&model.name) == name_key(name)) {
        return Err(explain_absence(error!(Io, "{name} is not in the Hugging Face cache")));
    } else {
        let missing = || error!(Io, "{name} is not on this machine; `tokenmill list` has the names");
        find_unambiguous(&cached, name)?.ok_or_else(|| explain_absence(missing()))?.name.clone()
    };
    let is_other_file = ["/blob/", "/resolve/"].iter().any(|view| name.contains(view))
        && HubName::parse(name).is_some_and(|parsed| parsed.quant.is_none());
    ensure!(!is_other_file, InvalidInput, "{name} is one file of a model; give the model's name");
    match crate::remove(&hub_name) {
        Err(cause) if cause.kind() == ErrorKind::InvalidInput => Err(explain_absence(cause)),
        removed => Ok((hub_name, removed?)),
    }
}
