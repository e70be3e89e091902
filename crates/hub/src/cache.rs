//! The layout of the Hugging Face cache.
//!
//! A repository's folder has `blobs/ETAG` for contents, `snapshots/COMMIT/NAME` as links to them, and `refs/main`.
//! `.no_exist/COMMIT/NAME` and `trees/COMMIT.json` tell which files a commit has, where a client has recorded that.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, Result};
use tokenmill_coreml::META;
use tokenmill_models::{read_optional_json, sidecars};

use super::{
    HubName,
    select::{Scope, gguf_models, quant_of, select},
};

pub(super) struct Repository {
    pub name: String,
    pub folder: PathBuf,
}

/// A model whose weights and vocabulary are in the cache.
pub(super) struct Cached {
    pub path: PathBuf,
    pub bytes: u64,
    /// A [file that it lacks](Repository::missing_sidecar), without which it must not run.
    pub missing: Option<String>,
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Self {
        Self { name: name.to_owned(), folder: cache.join(format!("models--{}", name.replace('/', "--"))) }
    }

    /// The repository that a folder is a snapshot of, if it is one.
    pub fn of_snapshot(snapshot: &Path) -> Option<Self> {
        let folder = snapshot.parent().filter(|parent| parent.ends_with("snapshots"))?.parent()?;
        Some(Self { name: name_of(folder)?, folder: folder.to_owned() })
    }

    pub fn all(cache: &Path) -> Result<Vec<Self>> {
        Ok(list(cache)?.iter().filter_map(|path| name_of(path)).map(|name| Self::new(cache, &name)).collect())
    }

    /// The snapshot of `main`, then the others, newest first. A file fetched earlier may be only in an old snapshot.
    fn snapshots(&self) -> Result<Vec<PathBuf>> {
        let main = fs::read_to_string(self.folder.join("refs/main")).unwrap_or_default();
        let mut paths = list(&self.folder.join("snapshots"))?;
        paths.sort_by_cached_key(|path| {
            let is_main = path.file_name().is_some_and(|name| name == main.trim());
            let modified = path.metadata().and_then(|metadata| metadata.modified()).ok();
            (is_main, modified)
        });
        paths.reverse();
        Ok(paths)
    }

    /// The hub names, with and without `:QUANT`, that its cached files might satisfy.
    pub fn names(&self) -> Result<Vec<HubName>> {
        let mut quants = Vec::new();
        for snapshot in self.snapshots()? {
            let files = files_in(&snapshot, "")?;
            let models = gguf_models(&files);
            quants.extend(models.keys().map(|stem| Some(quant_of(stem, &models).to_owned())));
            let is_other_model = |file: &String| {
                file.ends_with(".safetensors")
                    || file.ends_with(".apr")
                    || file == META
                    || file.starts_with("encoder.ml")
            };
            if files.iter().any(is_other_model) {
                quants.push(None);
            }
        }
        quants.sort();
        quants.dedup();
        Ok(quants.into_iter().map(|quant| HubName { repository: self.name.clone(), quant }).collect())
    }

    /// The empty file that records that a snapshot's commit has no such file.
    pub fn no_exist_marker(&self, snapshot: &Path, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(snapshot.file_name().unwrap_or_default()).join(file)
    }

    /// A file that changes the model's results, that a snapshot lacks, and that its commit has or probably has.
    ///
    /// Other tools fetch only what they read. Transformers' `AutoModel`, for one, leaves an encoder without its
    /// pooling.
    pub fn missing_sidecar(&self, snapshot: &Path, scope: Scope) -> Option<String> {
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy();
        let tree = read_optional_json(&self.folder.join(format!("trees/{commit}.json"))).unwrap_or_default();
        let listed = tree["files"].as_object().filter(|_| tree["format_version"] == 1);
        let missing = sidecars(snapshot, scope.has_weights()).into_iter().find(|sidecar| {
            let is_expected = listed.map_or(sidecar.is_usual, |listed| listed.contains_key(&sidecar.name));
            is_expected
                && !snapshot.join(&sidecar.name).exists()
                && !self.no_exist_marker(snapshot, &sidecar.name).exists()
        });
        missing.map(|sidecar| sidecar.name)
    }

    /// The model in the first snapshot that has all of it, or else in the first that lacks only sidecars.
    pub fn find(&self, name: &HubName, scope: Scope) -> Result<Option<Cached>> {
        let mut incomplete = None;
        let mut unreadable = None;
        for snapshot in self.snapshots()? {
            match files_in(&snapshot, "").map(|present| self.find_in(&snapshot, &present, name, scope)) {
                Ok(Some(cached)) if cached.missing.is_none() => return Ok(Some(cached)),
                Ok(cached) => incomplete = incomplete.or(cached),
                Err(error) => unreadable = unreadable.or(Some(error)),
            }
        }
        match (incomplete, unreadable) {
            (None, Some(error)) => Err(error),
            (incomplete, _) => Ok(incomplete),
        }
    }

    fn find_in(&self, snapshot: &Path, present: &[String], name: &HubName, scope: Scope) -> Option<Cached> {
        let mut selection = select(present, name, scope).ok()?;
        selection.files.extend(selection.referenced_files(snapshot, present, scope).ok()?);
        let sizes = selection.files.iter().map(|file| Some(snapshot.join(file).metadata().ok()?.len()));
        Some(Cached {
            path: entry_path(snapshot, &selection.entry),
            bytes: sizes.sum::<Option<u64>>()?,
            missing: if selection.has_sidecars() { self.missing_sidecar(snapshot, scope) } else { None },
        })
    }
}

/// The `owner/name` of a repository's folder.
fn name_of(folder: &Path) -> Option<String> {
    Some(folder.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/"))
}

/// The path of a selection's entry.
pub(super) fn entry_path(snapshot: &Path, entry: &str) -> PathBuf {
    if entry.is_empty() { snapshot.to_owned() } else { snapshot.join(entry) }
}

/// The files under a folder, by their names in the repository. Broken symlinks are left out.
fn files_in(folder: &Path, prefix: &str) -> Result<Vec<String>> {
    let mut files = Vec::new();
    for path in list(folder)? {
        let name = format!("{prefix}{}", path.file_name().unwrap_or_default().to_string_lossy());
        if path.is_file() {
            files.push(name);
        } else if path.is_dir() && !path.is_symlink() {
            files.extend(files_in(&path, &format!("{name}/"))?);
        }
    }
    Ok(files)
}

/// What a folder holds. One that is absent holds nothing, but one that cannot be read is an error.
fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    match folder.read_dir() {
        Ok(entries) => Ok(entries.flatten().map(|entry| entry.path()).collect()),
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(Vec::new()),
        Err(cause) => Err(Error::io("list", folder, &cause)),
    }
}
