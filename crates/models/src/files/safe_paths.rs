//! Decides which files a model may lead us to. A model that was cloned or unpacked brings its own names and links.

use std::path::{Component, Path, PathBuf};

use tokenmill_core::{Bytes, Error, Result, ensure, error};

/// Extensions that only the parts of a model have.
const OWN_KINDS: [&str; 10] =
    ["safetensors", "gguf", "apr", "jinja", "bin", "mil", "mlmodel", "mlmodelc", "mlpackage", "zip"];

/// Extensions that much else has too.
const COMMON_KINDS: [&str; 4] = ["json", "txt", "yaml", "yml"];

/// Whether a name from a file leads only further down, on any system.
pub fn stays_inside(name: &str) -> bool {
    let goes_down = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    !name.contains(|it: char| it == '\\' || it.is_control()) && Path::new(name).components().all(goes_down)
}

/// Whether it also is the one way to spell its path, so that its slashes count its folders.
pub fn is_plain_name(name: &str) -> bool {
    stays_inside(name) && name.split('/').all(|part| !matches!(part, "" | "."))
}

/// The path of a name that [stays inside](stays_inside), unless a link leads out on the way. It need not exist.
pub fn member(folder: &Path, name: &str) -> Result<PathBuf> {
    let path = folder.join(name);
    if let (Some(Ok(parent)), Ok(root)) = (path.parent().map(Path::canonicalize), folder.canonicalize())
        && !parent.starts_with(root)
        && Path::new(name).file_name().is_some()
    {
        return Err(leaves(&path, &parent));
    }
    check_link(&path).map(|()| path)
}

/// Maps a file that was found beside another, and that the user did not name.
pub(crate) fn map_member(path: &Path) -> Result<Bytes> {
    check_link(path).and_then(|()| Bytes::map(path))
}

/// Refuses such a file if it is a stray link, or something that could block or never end, such as a pipe.
pub(crate) fn check_file(path: &Path) -> Result<()> {
    check_link(path)?;
    let metadata = path.metadata().map_err(|cause| Error::io("read", path, &cause))?;
    ensure!(metadata.is_file(), Io, "{} is not a regular file; download it again", path.display());
    Ok(())
}

/// Caches are made of links, and people link large files from other disks. So a link may leave its folder, but only for
/// a store of blobs or for another model file of its kind.
fn check_link(path: &Path) -> Result<()> {
    let Some(target) = path.is_symlink().then(|| path.canonicalize().ok()).flatten() else { return Ok(()) };
    let lower = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().to_lowercase();
    let [name, kind, found] = [path.file_name(), path.extension(), target.file_name()].map(lower);
    let is_inside = path.with_file_name(".").canonicalize().is_ok_and(|folder| target.starts_with(folder));
    let is_blob = lower(target.parent().and_then(Path::file_name)) == "blobs"
        || (found.len() >= 30 && found.bytes().all(|digit| digit.is_ascii_hexdigit()));
    let is_alike = (OWN_KINDS.contains(&&*kind) && found.split('.').skip(1).any(|part| part == kind))
        || (COMMON_KINDS.contains(&&*kind) && found.contains(&name));
    if is_inside || is_alike || (is_blob && target.is_file()) { Ok(()) } else { Err(leaves(path, &target)) }
}

fn leaves(path: &Path, target: &Path) -> Error {
    let (path, target) = (path.display(), target.display());
    error!(
        Model,
        "{path} leaves the model's folder by a link, for {target}; if you trust that, copy it into the folder"
    )
}
