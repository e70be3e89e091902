//! Caches compiled packages and unzipped parts in the user's cache folder. Core ML in turn caches its Neural Engine
//! compilation under the compiled model's path, so a stable path saves minutes on each load.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
};

use objc2_core_ml::MLModel;
use tokenmill_core::{Error, Result, error};
use zip::ZipArchive;

use super::{failed, url};
use crate::{program::Part, real_files::without_links};

/// The path of a part's compiled model. The part is unzipped and compiled first, if needed.
pub(super) fn compiled(part: &Part) -> Result<PathBuf> {
    let source = part.path.canonicalize().map_err(|cause| Error::io("read", &part.path, &cause))?;
    if part.is_compiled && part.root.is_none() {
        return Ok(source);
    }
    let home = std::env::home_dir().ok_or_else(|| error!(Io, "there is no home folder to compile it in; set HOME"))?;
    let mut hasher = DefaultHasher::new();
    fingerprint(&source, 0, &mut hasher).map_err(|cause| Error::io("read", &source, &cause))?;
    let entry = home.join(format!("Library/Caches/tokenmill/coreml/{:016x}.mlmodelc", hasher.finish()));
    if entry.is_dir() {
        return Ok(entry);
    }
    // An entry gets its final name only when it is complete. If another process finishes first, its entry is used.
    static DRAFTS: AtomicUsize = AtomicUsize::new(0);
    let draft = entry.with_extension(format!("{}-{}", std::process::id(), DRAFTS.fetch_add(1, Ordering::Relaxed)));
    let outcome = build(part, &source, &draft)
        .and_then(|built| fs::rename(built, &entry).map_err(|cause| Error::io("write", &entry, &cause)));
    let _ = fs::remove_dir_all(&draft);
    if entry.is_dir() { Ok(entry) } else { outcome.map(|()| entry) }
}

/// Returns the compiled model, which is within `draft`.
fn build(part: &Part, source: &Path, draft: &Path) -> Result<PathBuf> {
    let unwritten = |cause: io::Error| Error::io("write", draft, &cause);
    fs::create_dir_all(draft).map_err(unwritten)?;
    let mut model = source.to_owned();
    if let Some(root) = &part.root {
        let unzipped = draft.join(if part.is_compiled { "part.mlmodelc" } else { "part.mlpackage" });
        File::open(source).and_then(|file| Ok(ZipArchive::new(file)?.extract(&unzipped)?)).map_err(unwritten)?;
        model = unzipped.join(root);
    }
    if part.is_compiled {
        return Ok(model);
    }
    let model = without_links(&model, &draft.join("real.mlpackage"))?;
    // SAFETY: the URL is valid. The call that replaces this one only adds a completion handler.
    #[allow(deprecated)]
    let temporary =
        unsafe { MLModel::compileModelAtURL_error(&*url(&model)?) }.map_err(|cause| failed("compile it", &cause))?;
    let temporary = temporary.to_file_path().ok_or_else(|| error!(Runtime, "Core ML compiled it to no file"))?;
    let built = draft.join("built");
    fs::rename(&temporary, &built)
        .or_else(|_| copy(&temporary, &built).and_then(|()| fs::remove_dir_all(&temporary)))
        .map_err(unwritten)?;
    Ok(built)
}

/// Copies a folder, for when the home folder and the temporary files are on different volumes.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir(to)?;
    from.read_dir()?.try_for_each(|entry| entry.and_then(|entry| copy(&entry.path(), &to.join(entry.file_name()))))
}

/// Hashes the path, size and time of every file, so that a part that was converted again is compiled again.
fn fingerprint(path: &Path, depth: usize, hasher: &mut DefaultHasher) -> io::Result<()> {
    let metadata = path.metadata()?;
    if !metadata.is_dir() || depth > 8 {
        (path, metadata.len(), metadata.modified()?).hash(hasher);
        return Ok(());
    }
    let mut entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| fingerprint(entry, depth + 1, hasher))
}
