//! Finds the models under a folder: GGUF and APR files, Hugging Face folders, and Core ML bundles.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use tokenmill_coreml::{META, SpeechBundle};

use super::{LocalModel, Store};
use crate::{files_under, quants::Quants};

/// How many folders down a model may be.
const MAX_DEPTH: usize = 4;

/// The most folders that are searched, in case the root is a whole disk.
const MAX_FOLDERS: usize = 10_000;

pub(super) struct FoundModel {
    /// The folders between the root and the model, with `/` between them. A model that is a folder is the last.
    pub folder: String,
    /// If the model is a file, its name without any part number or extension.
    pub stem: Option<String>,
    /// For a GGUF file, the end of that name which tells it from the others in its folder.
    pub quant: Option<String>,
    pub path: PathBuf,
    pub bytes: u64,
}

impl FoundModel {
    /// As in llama.cpp's `--models-dir`, a file in a subfolder also goes by the name of that folder.
    pub fn named_by_path(self, store: Store) -> LocalModel {
        let Self { folder, stem, quant, path, bytes } = self;
        let (name, aliases) = match stem {
            None if folder.is_empty() => (file_name(&path), Vec::new()),
            None => (folder, Vec::new()),
            Some(stem) if folder.is_empty() => (stem, vec![file_name(&path)]),
            Some(stem) => {
                let tagged = quant.map(|quant| format!("{folder}:{quant}"));
                (format!("{folder}/{stem}"), [folder].into_iter().chain(tagged).collect())
            }
        };
        LocalModel { name, aliases, path, bytes, store }
    }
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The names in a folder, sorted. Hidden ones are left out, and so are those that could not be shown or typed.
pub(super) fn entries(folder: &Path) -> Vec<String> {
    let names = folder.read_dir().into_iter().flatten().flatten().filter_map(|it| it.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(|name| !name.starts_with('.') && !name.contains(char::is_control)));
    names.sort();
    names
}

pub(super) fn models_under(root: &Path) -> Vec<FoundModel> {
    let mut models = Vec::new();
    let mut folders = vec![(String::new(), 0)];
    let mut next = 0;
    let mut visited = HashSet::new();
    while let Some((folder, depth)) = folders.get(next).filter(|_| next < MAX_FOLDERS).cloned() {
        next += 1;
        let path = if folder.is_empty() { root.to_owned() } else { root.join(&folder) };
        // Links may lead to a folder twice.
        if !path.canonicalize().is_ok_and(|real| real.is_dir() && visited.insert(real)) {
            continue;
        }
        let (files, others): (Vec<_>, Vec<_>) = entries(&path).into_iter().partition(|name| path.join(name).is_file());
        models.extend(single_files(&path, &folder, &files, &others));
        if is_model_folder(&path, &files) {
            let bytes = total_size(files_under(&path).unwrap_or_default().into_iter().filter(|it| !is_single_file(it)));
            models.push(FoundModel { folder, stem: None, quant: None, path, bytes });
        } else if depth < MAX_DEPTH {
            let inside = |name: String| if folder.is_empty() { name } else { format!("{folder}/{name}") };
            folders.extend(others.into_iter().map(|name| (inside(name), depth + 1)));
        }
    }
    models
}

fn has_extension(path: impl AsRef<Path>, wanted: &str) -> bool {
    path.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn is_single_file(path: &Path) -> bool {
    has_extension(path, "gguf") || has_extension(path, "apr")
}

fn is_model_folder(path: &Path, files: &[String]) -> bool {
    let has = |wanted: &str| files.iter().any(|file| file == wanted);
    (has("config.json") && files.iter().any(|file| has_extension(file, "safetensors")))
        || has(META)
        || SpeechBundle::is_among(|name| path.join(name).exists())
}

fn single_files(path: &Path, folder: &str, files: &[String], subfolders: &[String]) -> Vec<FoundModel> {
    let found = |stem: &str, quant: Option<&str>, parts: Vec<String>| FoundModel {
        folder: folder.to_owned(),
        stem: Some(stem.to_owned()),
        quant: quant.map(str::to_owned),
        path: path.join(&parts[0]),
        bytes: total_size(parts.iter().map(|part| path.join(part))),
    };
    let (ggufs, aprs) = (Quants::gguf(files), Quants::apr(files));
    let mut models =
        Vec::from_iter(ggufs.possible_models().map(|it| found(it.stem, Some(ggufs.quant_of(it)), it.parts())));
    models.extend(aprs.possible_models().map(|apr| found(apr.stem, None, apr.parts())));

    // A file keeps its extension if a subfolder or a GGUF file would have the same name.
    let mut taken = HashSet::<String>::from_iter(subfolders.iter().map(|name| name.to_lowercase()));
    for model in &mut models {
        if !taken.insert(model.stem.as_deref().unwrap_or_default().to_lowercase()) {
            model.stem = Some(file_name(&model.path));
        }
    }
    models
}

fn total_size(files: impl Iterator<Item = PathBuf>) -> u64 {
    files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}
