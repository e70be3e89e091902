//! Removes models from the cache. This decides which files a name stands for, and `sweep` deletes them.

mod sweep;
#[cfg(all(test, unix))]
mod tests;

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
};

use tokenmill_core::{Result, ensure, error};

use crate::{
    cache::{Repository, commit_of, files_in, list},
    environment::Environment,
    name::{HubName, weights_stem},
    quants::{Quants, is_gguf},
};
use sweep::Sweep;

/// Deletes a model from the cache, and returns the bytes that this freed. It need not be complete or supported.
///
/// A name that [`crate::cache_entries`] lists deletes that model alone. Otherwise `owner/name` deletes the whole
/// repository, and `owner/name@revision` that revision. Blobs that another model uses stay.
pub fn remove(name: &str) -> Result<u64> {
    remove_from(&Environment::read()?.cache, name)
}

fn remove_from(cache: &Path, text: &str) -> Result<u64> {
    let name = HubName::require(text)?;
    let repository = Repository::new(cache, &name.repository);
    let absent = format!("{name} is not in the cache at {}", cache.display());
    ensure!(repository.folder.symlink_metadata().is_ok(), InvalidInput, "{absent}; check the name");
    ensure!(!is_downloading(&repository)?, Io, "{} is being downloaded; stop that first", repository.name);

    let listed = Vec::from_iter(repository.models().into_iter().map(|(name, _)| name));
    let is_one_of_several = listed.contains(&name) && listed.len() > 1;
    let mut sweep = Sweep::new(cache, &repository)?;
    // `@main` and `:latest` are dropped from a name, but they do not ask for the other revisions to go.
    let is_bare = name.revision.is_none() && name.quant.is_none() && !has_default_tag(text);
    if is_bare && !is_one_of_several {
        sweep.delete_repository()?;
        return sweep.finish();
    }

    let snapshots = repository.snapshots(name.revision.as_deref())?;
    let doomed = match &name.quant {
        Some(quant) => files_of_quant(&snapshots, quant)?,
        None if is_one_of_several
            && listed.iter().any(|other| other.quant.is_some() && other.revision == name.revision) =>
        {
            files_where(&snapshots, |file| !is_gguf(file))?
        }
        None => revision_paths(&repository, &name, snapshots)?,
    };
    if doomed.is_empty() {
        let others = Vec::from_iter(listed.iter().map(HubName::to_string)).join(", ");
        let offer = if others.is_empty() { others } else { format!("name one of {others}, or ") };
        let whole = &repository.name;
        return Err(error!(InvalidInput, "{absent}; {offer}give {whole} to delete all its files, unfinished ones too"));
    }
    doomed.iter().try_for_each(|path| sweep.delete(path))?;
    tidy(&repository, &mut sweep)?;
    sweep.finish()
}

fn has_default_tag(text: &str) -> bool {
    let text = text.to_lowercase();
    ["@main", "/tree/main", "/blob/main/", "/resolve/main/", ":latest"].iter().any(|tag| text.contains(tag))
}

fn is_downloading(repository: &Repository) -> Result<bool> {
    let is_held = |path: &PathBuf| {
        path.is_file()
            && File::open(path).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    };
    Ok(list(&repository.locks())?.iter().any(is_held))
}

/// The parts that are there of the file that `quant` picks, in each of these snapshots.
fn files_of_quant(snapshots: &[PathBuf], quant: &str) -> Result<Vec<PathBuf>> {
    for snapshot in snapshots {
        let files = files_in(snapshot, "")?;
        for quants in [Quants::gguf(&files), Quants::apr(&files)] {
            // A fragment such as the `0` of `Q8_0` would pick a file too, but is no name to delete by.
            let is_fragment = |stem: &str| stem.to_lowercase().ends_with(&format!("_{}", quant.to_lowercase()));
            if let Some(choice) = quants.pick(quant).filter(|choice| !is_fragment(choice.stem)) {
                return files_where(snapshots, |file| weights_stem(file) == Some(choice.stem));
            }
        }
    }
    Ok(Vec::new())
}

fn files_where(snapshots: &[PathBuf], is_wanted: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for snapshot in snapshots {
        paths.extend(files_in(snapshot, "")?.iter().filter(|file| is_wanted(file)).map(|file| snapshot.join(file)));
    }
    Ok(paths)
}

/// A revision's ref and snapshots. A snapshot stays if another branch or tag points to it too.
fn revision_paths(repository: &Repository, name: &HubName, mut snapshots: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    let mut refs = repository.refs()?;
    if refs.remove(name.revision()).is_some() {
        snapshots.retain(|snapshot| !refs.values().any(|commit| *commit == commit_of(snapshot)));
        snapshots.push(repository.folder.join("refs").join(name.revision()));
    }
    Ok(snapshots)
}

/// Deletes the snapshots that are now empty, and the records of those that are gone.
///
/// huggingface_hub takes a repository for corrupt if a ref leads to no snapshot.
fn tidy(repository: &Repository, sweep: &mut Sweep) -> Result<()> {
    let folder = &repository.folder;
    let mut kept = Vec::new();
    for snapshot in list(&folder.join("snapshots"))? {
        if files_in(&snapshot, "")?.is_empty() { sweep.delete(&snapshot)? } else { kept.push(commit_of(&snapshot)) }
    }
    for (name, _) in repository.refs()?.iter().filter(|(_, commit)| !kept.contains(commit)) {
        sweep.delete(&folder.join("refs").join(name))?;
    }
    for records in [".no_exist", ".not_main", "trees"] {
        for record in list(&folder.join(records))? {
            if !kept.iter().any(|commit| record.file_stem().is_some_and(|stem| stem == commit.as_str())) {
                sweep.delete(&record)?;
            }
        }
    }
    sweep.delete_unused_blobs()?;
    // Any blob that is left belongs to an unfinished download.
    if kept.is_empty() && list(&folder.join("blobs"))?.is_empty() {
        sweep.delete_repository()?;
    }
    Ok(())
}
