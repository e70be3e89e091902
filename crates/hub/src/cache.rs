//! The layout of the Hugging Face cache.
//!
//! A repository's folder has `blobs/ETAG` for contents, `snapshots/COMMIT/NAME` as links to them, and `refs/REVISION` with
//! the commit of each branch or tag.
//! `.no_exist/COMMIT/NAME` and `trees/COMMIT.json` tell which files a commit has, where a client has recorded that.
//! `.not_main/COMMIT` is our own mark on a snapshot that was fetched for another revision than `main`.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, Result};
use tokenmill_coreml::META;
use tokenmill_models::{read_optional_json, sidecars};

use crate::{
    name::{HubName, MAIN, is_words},
    quants::Quants,
    select::{Scope, select},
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

    /// The folder of its download locks.
    pub fn locks(&self) -> PathBuf {
        self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default())
    }

    /// The commit of each branch and tag.
    pub fn refs(&self) -> Result<BTreeMap<String, String>> {
        let folder = self.folder.join("refs");
        let read = |name: String| {
            let commit = fs::read_to_string(folder.join(&name)).ok()?;
            Some((name, commit.trim().to_owned()))
        };
        Ok(files_in(&folder, "")?.into_iter().filter_map(read).collect())
    }

    /// Every snapshot with the revision that it is listed under, which is `None` for `main` and its past commits.
    ///
    /// The head of `main` comes first, and then the newest.
    fn all_snapshots(&self) -> Result<Vec<(PathBuf, Option<String>)>> {
        let refs = self.refs()?;
        let is_head = |path: &Path| refs.get(MAIN) == Some(&commit_of(path));
        let mut paths = list(&self.folder.join("snapshots"))?;
        paths.sort_by_cached_key(|path| (is_head(path), path.metadata().and_then(|metadata| metadata.modified()).ok()));
        let revision_of = |path: &Path| {
            let commit = commit_of(path);
            match refs.iter().find(|(_, target)| **target == commit) {
                _ if is_head(path) => None,
                Some((name, _)) if is_words(name) => Some(name.clone()),
                Some(_) => Some(commit),
                None => self.not_main_marker(path).exists().then_some(commit),
            }
        };
        Ok(paths.iter().rev().map(|path| (path.clone(), revision_of(path))).collect())
    }

    /// The snapshots that may hold a revision's files. A quant of `main` that was fetched earlier may be only in an
    /// old one.
    pub fn snapshots(&self, revision: Option<&str>) -> Result<Vec<PathBuf>> {
        let refs = self.refs()?;
        let commit = revision.map(|revision| refs.get(revision).map_or(revision, String::as_str));
        let mut snapshots = self.all_snapshots()?;
        snapshots.retain(|(path, listed_under)| commit.map_or(listed_under.is_none(), |it| it == commit_of(path)));
        Ok(snapshots.into_iter().map(|(path, _)| path).collect())
    }

    /// The hub names that its cached files might satisfy.
    fn names(&self) -> Result<Vec<HubName>> {
        let mut names = Vec::new();
        for (snapshot, revision) in self.all_snapshots()? {
            let name = HubName { repository: self.name.clone(), revision, quant: None };
            let files = files_in(&snapshot, "")?;
            let ggufs = Quants::gguf(&files);
            names.extend(ggufs.possible_models().map(|model| name.with_quant(Some(ggufs.quant_of(model)))));
            let is_other_model = |file: &String| {
                file.ends_with(".safetensors")
                    || file.ends_with(".apr")
                    || file == META
                    || file.starts_with("encoder.ml")
            };
            if files.iter().any(is_other_model) {
                names.push(name);
            }
        }
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// Its complete models. One that cannot be read is left out.
    pub fn models(&self) -> Vec<(HubName, Cached)> {
        let complete = |name: HubName| {
            let cached = self.find(&name, Scope::Weights).ok()??;
            cached.missing.is_none().then_some((name, cached))
        };
        self.names().unwrap_or_default().into_iter().filter_map(complete).collect()
    }

    /// The empty file that keeps a snapshot from being taken for a past commit of `main`. A commit has no ref to tell.
    pub fn not_main_marker(&self, snapshot: &Path) -> PathBuf {
        self.folder.join(".not_main").join(commit_of(snapshot))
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
        let commit = commit_of(snapshot);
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
        for snapshot in self.snapshots(name.revision.as_deref())? {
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

pub(super) fn commit_of(snapshot: &Path) -> String {
    snapshot.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The path of a selection's entry.
pub(super) fn entry_path(snapshot: &Path, entry: &str) -> PathBuf {
    if entry.is_empty() { snapshot.to_owned() } else { snapshot.join(entry) }
}

/// The files under a folder, by their names in the repository. Broken symlinks are left out.
pub(super) fn files_in(folder: &Path, prefix: &str) -> Result<Vec<String>> {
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
pub(super) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    match folder.read_dir() {
        Ok(entries) => Ok(entries.flatten().map(|entry| entry.path()).collect()),
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(Vec::new()),
        Err(cause) => Err(Error::io("list", folder, &cause)),
    }
}
