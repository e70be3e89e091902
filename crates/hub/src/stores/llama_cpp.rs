//! llama.cpp's cache.
//!
//! Older releases keep each download as `OWNER_NAME_FILE`. Newer ones use the Hugging Face cache, and keep its layout
//! in `LLAMA_CACHE` if that is set.

use std::path::{Path, PathBuf};

use super::{
    LocalModel, Store,
    folder::{entries, models_under},
    names::quant_aliases,
};
use crate::{cache_entries_in, environment::path};

fn folder() -> Option<PathBuf> {
    let caches = || match std::env::consts::OS {
        "windows" => path("LOCALAPPDATA"),
        "macos" => Some(std::env::home_dir()?.join("Library/Caches")),
        _ => path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache"))),
    };
    path("LLAMA_CACHE").or_else(|| Some(caches()?.join("llama.cpp")))
}

pub(super) fn models() -> Vec<LocalModel> {
    let Some(folder) = folder() else { return Vec::new() };
    let in_hub_layout = cache_entries_in(&folder).unwrap_or_default().into_iter();
    let mut models = Vec::from_iter(in_hub_layout.map(|entry| LocalModel::cached(entry, Store::LlamaCpp)));
    let repositories = repositories(&folder);
    for found in models_under(&folder).into_iter().filter(|found| found.folder.is_empty()) {
        let stem = found.stem.clone().unwrap_or_default();
        let mut model = found.named_by_path(Store::LlamaCpp);
        if let Some((repository, file)) = split_stem(&stem, &repositories) {
            let quant = file.rsplit(['-', '.']).next().unwrap_or(file);
            let hub_name = format!("{repository}:{quant}");
            let is_taken = models.iter().any(|other| other.name.eq_ignore_ascii_case(&hub_name));
            model.name = if is_taken { format!("{repository}:{file}") } else { hub_name };
            model.aliases.extend([stem.clone(), file.to_owned(), format!("{repository}:{file}")]);
            model.aliases.extend(quant_aliases(&model.name, &model.path));
        }
        models.push(model);
    }
    models
}

/// The repositories that have a file `manifest=OWNER=NAME=TAG.json`.
fn repositories(folder: &Path) -> Vec<String> {
    let repository = |file: &String| match Vec::from_iter(file.split('='))[..] {
        ["manifest", owner, name, _] => Some(format!("{owner}/{name}")),
        _ => None,
    };
    entries(folder).iter().filter_map(repository).collect()
}

/// The repository that a download came from, and its own name there.
fn split_stem<'a>(stem: &'a str, repositories: &[String]) -> Option<(String, &'a str)> {
    let in_manifest = repositories.iter().filter_map(|repository| {
        let file = stem.strip_prefix(&repository.replace('/', "_"))?.strip_prefix('_')?;
        Some((repository.clone(), file))
    });
    in_manifest.max_by_key(|(repository, _)| repository.len()).or_else(|| {
        // Without a manifest, only the usual end of a repository's name shows where the file's name starts.
        let end = stem.to_ascii_lowercase().find("-gguf_")? + "-gguf".len();
        let (owner, name) = stem[..end].split_once('_')?;
        Some((format!("{owner}/{name}"), &stem[end + 1..]))
    })
}
