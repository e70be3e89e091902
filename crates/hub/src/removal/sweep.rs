//! Deletes paths of one cached repository, and then the blobs that only they used. It follows no link out of the cache.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    mem,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, Result, ensure};

use crate::cache::{Repository, files_in, list};

/// huggingface_hub 2 keeps large files once for all repositories, in `blobs` at the top of the cache. This file there
/// holds the version of that layout.
const SHARED_STORE_MARKER: &str = ".huggingface-shared-blobs";

pub(super) struct Sweep {
    /// The cache, with any links in its own path resolved.
    cache: PathBuf,
    /// The repository's folder in that.
    folder: PathBuf,
    /// What the deleted links pointed to.
    targets: BTreeSet<PathBuf>,
    freed: u64,
}

impl Sweep {
    pub fn new(cache: &Path, repository: &Repository) -> Result<Self> {
        let cache = cache.canonicalize().map_err(|cause| Error::io("read", cache, &cause))?;
        let folder = Repository::new(&cache, &repository.name).folder;
        Ok(Self { cache, folder, targets: BTreeSet::new(), freed: 0 })
    }

    /// If the repository's folder is a link, only the link goes.
    pub fn delete_repository(&mut self) -> Result<()> {
        self.delete_tree(&self.folder.clone())
    }

    /// Deletes a file, link or folder of the repository. It is refused if a link leads there from outside that.
    pub fn delete(&mut self, path: &Path) -> Result<()> {
        ensure!(
            with_real_parent(path).is_some_and(|path| path.starts_with(&self.folder)),
            Io,
            "{} lies outside the cache, behind a link, so it is not deleted; delete it yourself",
            path.display()
        );
        self.delete_tree(path)
    }

    fn delete_tree(&mut self, path: &Path) -> Result<()> {
        let failed = |cause| Error::io("delete", path, &cause);
        let metadata = path.symlink_metadata().map_err(failed)?;
        if metadata.is_dir() {
            list(path)?.iter().try_for_each(|inner| self.delete_tree(inner))?;
            return fs::remove_dir(path).map_err(failed);
        }
        self.targets.extend(target_of(path));
        // On Windows, a link to a folder is removed as a folder is.
        fs::remove_file(path).or_else(|cause| fs::remove_dir(path).map_err(|_| cause)).map_err(failed)?;
        self.freed += if metadata.is_file() { metadata.len() } else { 0 };
        Ok(())
    }

    /// Deletes the blobs that a deleted link pointed to, unless a snapshot still has them.
    pub fn delete_unused_blobs(&mut self) -> Result<()> {
        let mut used = BTreeSet::new();
        for snapshot in list(&self.folder.join("snapshots"))? {
            used.extend(files_in(&snapshot, "")?.iter().filter_map(|file| snapshot.join(file).canonicalize().ok()));
        }
        let blobs = self.folder.join("blobs");
        for blob in mem::take(&mut self.targets) {
            if blob.parent() == Some(&blobs) && blob.canonicalize().is_ok_and(|content| !used.contains(&content)) {
                self.delete_tree(&blob)?;
            }
        }
        Ok(())
    }

    /// Deletes the shared blobs that a deleted link pointed to, unless a repository still has them. Returns the bytes
    /// that were freed in all.
    pub fn finish(mut self) -> Result<u64> {
        let store = self.cache.join("blobs");
        if !fs::read(store.join(SHARED_STORE_MARKER)).is_ok_and(|version| version == b"1\n") {
            return Ok(self.freed);
        }
        let is_in_store = |blob: &PathBuf| blob.parent().and_then(Path::parent) == Some(&store) && blob.is_file();
        for blob in mem::take(&mut self.targets).into_iter().filter(is_in_store) {
            // huggingface_hub holds this lock while it links to the blob.
            let lock = Some(blob.with_extension("lock")).filter(|path| !path.is_symlink());
            let lock = lock.and_then(|path| File::options().append(true).create(true).open(path).ok());
            if lock.as_ref().is_some_and(|lock| lock.try_lock().is_ok()) && matches!(self.is_linked(&blob), Ok(false)) {
                self.delete_tree(&blob)?;
                let _ = fs::remove_file(blob.with_extension("refs"));
            }
        }
        Ok(self.freed)
    }

    /// Whether any repository in the cache, a dataset included, links to a shared blob.
    fn is_linked(&self, shared: &Path) -> Result<bool> {
        for folder in list(&self.cache)? {
            if list(&folder.join("blobs"))?.iter().any(|blob| target_of(blob).is_some_and(|target| target == shared)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The path with every link resolved but its last part.
fn with_real_parent(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

/// What a link points to, which may be another link.
fn target_of(link: &Path) -> Option<PathBuf> {
    with_real_parent(&link.parent()?.join(link.read_link().ok()?))
}
