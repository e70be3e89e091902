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

use tokenmill_core::{Error, Result, error};

use crate::{CacheEntry, cache_entries, canonical_name};
pub use names::find_by_name;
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
    fn cached(entry: CacheEntry, store: Store) -> Self {
        let aliases = names::quant_aliases(&entry.name, &entry.path);
        Self { name: entry.name, aliases, path: entry.path, bytes: entry.bytes, store }
    }
}

/// Every model in `models_dirs` and in the stores, in order of name. Of two with one name, the one in the earlier
/// [`Store`] is kept.
pub fn local_models(models_dirs: &[PathBuf]) -> Result<Vec<LocalModel>> {
    let mut models = in_folders(models_dirs)?;
    models.extend(cache_entries()?.into_iter().map(|entry| LocalModel::cached(entry, Store::HuggingFace)));
    models.extend(of_other_tools());
    Ok(without_duplicates(models))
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
    models.retain(|model| seen.insert(model.name.to_lowercase()));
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
            return Ok(given.to_owned());
        }
    }
    let models = local_models(models_dirs)?;
    match (find_by_name(&models, name)?, suggest_hub_name(name)) {
        (Some(model), _) if model.store == Store::HuggingFace => Ok(model.name.clone().into()),
        (Some(model), _) => Ok(model.path.clone()),
        (None, Some(advice)) if !is_hub_name => Err(error!(Io, "{name} is not on this machine; {advice}")),
        (None, _) => Ok(given.to_owned()),
    }
}
