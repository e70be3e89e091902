//! The layout of the Hugging Face cache.
//!
//! A repository's folder has `blobs/ETAG` for contents, `snapshots/COMMIT/NAME` as links to them, and `refs/main`.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, Result};
use tokenmill_coreml::META;

use super::{
    HubName,
    select::{Need, gguf_models, quant_of, select},
};

pub(super) const USUAL_FILES: [&str; 2] = ["generation_config.json", "tokenizer_config.json"];

pub(super) struct Repository {
    name: String,
    pub folder: PathBuf,
}

/// A model that is wholly in the cache.
pub(super) struct Cached {
    pub path: PathBuf,
    pub bytes: u64,
    /// Whether it lacks a file that models usually have, and that the hub has not been asked for. Another tool's
    /// filtered download leaves a folder like that, which would run with the wrong stop tokens or no template.
    pub doubtful: bool,
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Self {
        Self { name: name.to_owned(), folder: cache.join(format!("models--{}", name.replace('/', "--"))) }
    }

    pub fn all(cache: &Path) -> Result<Vec<Self>> {
        let entries = match cache.read_dir() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.map_err(|cause| Error::io("list", cache, &cause))?,
        };
        let name = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_prefix("models--")?.replace("--", "/"));
        Ok(entries.flatten().filter_map(name).map(|name| Self::new(cache, &name)).collect())
    }

    /// The snapshot of `main`, then the others, newest first. A file that was fetched earlier may be only in an old one.
    fn snapshots(&self) -> Vec<PathBuf> {
        let main = fs::read_to_string(self.folder.join("refs/main")).unwrap_or_default();
        let mut entries: Vec<_> = self.folder.join("snapshots").read_dir().into_iter().flatten().flatten().collect();
        entries
            .sort_by_key(|entry| (entry.file_name() == main.trim(), entry.metadata().and_then(|m| m.modified()).ok()));
        entries.iter().rev().map(fs::DirEntry::path).collect()
    }

    /// The names under which its files might load.
    pub fn names(&self) -> Vec<HubName> {
        let mut quants = Vec::new();
        for files in self.snapshots().iter().map(|snapshot| files_in(snapshot, "")) {
            let models = gguf_models(&files);
            quants.extend(models.keys().map(|stem| Some(quant_of(stem, &models).to_owned())));
            quants.extend(
                files
                    .iter()
                    .any(|file| {
                        file.ends_with(".safetensors")
                            || file.ends_with(".apr")
                            || file == META
                            || file.starts_with("encoder.ml")
                    })
                    .then_some(None),
            );
        }
        quants.sort();
        quants.dedup();
        quants.into_iter().map(|quant| HubName { repository: self.name.clone(), quant }).collect()
    }

    /// The empty file that records that a snapshot's commit has no such file.
    pub fn absence_mark(&self, snapshot: &Path, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(snapshot.file_name().unwrap_or_default()).join(file)
    }

    pub fn find(&self, name: &HubName, need: Need) -> Option<Cached> {
        self.snapshots().into_iter().find_map(|snapshot| {
            let present = files_in(&snapshot, "");
            let mut selection = select(&present, name, need).ok()?;
            selection.files.extend(selection.listed(&snapshot, &present, need).ok()?);
            let sizes = selection.files.iter().map(|file| Some(snapshot.join(file).metadata().ok()?.len()));
            let is_settled = |file: &&str| snapshot.join(file).exists() || self.absence_mark(&snapshot, file).exists();
            let doubtful = selection.entry.is_empty() && !USUAL_FILES.iter().all(is_settled);
            Some(Cached { doubtful, bytes: sizes.sum::<Option<u64>>()?, path: within(&snapshot, &selection.entry) })
        })
    }
}

/// The path of a selection's entry.
pub(super) fn within(snapshot: &Path, entry: &str) -> PathBuf {
    if entry.is_empty() { snapshot.to_owned() } else { snapshot.join(entry) }
}

/// The files under a folder whose contents exist, by their names in the repository.
fn files_in(folder: &Path, prefix: &str) -> Vec<String> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_in(&entry.path(), &format!("{name}/")));
        } else if entry.path().is_file() {
            files.push(name);
        }
    }
    files
}
