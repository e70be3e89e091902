//! Keeps a model's files from leading outside its folder, by path traversal or by a symlink.
//!
//! A model that was cloned or unpacked brings its own names and links. These checks apply to files that are reached
//! through a model's folder or index, and not to those that the user named.

use std::path::{Component, Path, PathBuf};

use tokenmill_core::{Bytes, Error, Result, ensure, error};

/// Extensions that only the parts of a model have.
const MODEL_EXTENSIONS: [&str; 10] =
    ["safetensors", "gguf", "apr", "jinja", "bin", "mil", "mlmodel", "mlmodelc", "mlpackage", "zip"];

/// Extensions that many other files have too.
const GENERIC_EXTENSIONS: [&str; 4] = ["json", "txt", "yaml", "yml"];

/// Whether a relative path from a model's file stays inside its folder, on every operating system.
pub fn stays_inside(name: &str) -> bool {
    let goes_down = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    !name.contains(|it: char| it == '\\' || it.is_control()) && Path::new(name).components().all(goes_down)
}

/// Whether a name [stays inside](stays_inside) and is also normalized, so that its slashes count its folders.
pub fn is_plain_name(name: &str) -> bool {
    stays_inside(name) && name.split('/').all(|part| !matches!(part, "" | "."))
}

/// Joins a folder and a name that [stays inside](stays_inside), and refuses symlinks that lead out. It need not exist.
pub fn safe_join(folder: &Path, name: &str) -> Result<PathBuf> {
    let path = folder.join(name);
    if let Some(Ok(parent)) = path.parent().map(Path::canonicalize)
        && let Ok(root) = folder.canonicalize()
        && !parent.starts_with(root)
        && Path::new(name).file_name().is_some()
    {
        return Err(escape_error(&path, &parent));
    }
    check_link(&path)?;
    Ok(path)
}

/// Memory-maps a model's file, unless [`check_link`] refuses it.
pub(crate) fn safe_map(path: &Path) -> Result<Bytes> {
    check_link(path)?;
    Bytes::map(path)
}

/// Refuses a file that is an unsafe symlink, or something that could block or never end, such as a pipe.
pub(crate) fn check_file(path: &Path) -> Result<()> {
    check_link(path)?;
    let metadata = path.metadata().map_err(|cause| Error::io("read", path, &cause))?;
    ensure!(metadata.is_file(), Io, "{} is not a regular file; download it again", path.display());
    Ok(())
}

/// Caches are made of links, and people link large files from other disks. So a link may leave its folder, but only to
/// reach a blob store or another model file of the same kind.
fn check_link(path: &Path) -> Result<()> {
    if !path.is_symlink() {
        return Ok(());
    }
    let Ok(target) = path.canonicalize() else { return Ok(()) };
    let lower = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().to_lowercase();
    let name = lower(path.file_name());
    let extension = lower(path.extension());
    let target_name = lower(target.file_name());
    let is_inside = path.with_file_name(".").canonicalize().is_ok_and(|folder| target.starts_with(folder));
    let is_blob = lower(target.parent().and_then(Path::file_name)) == "blobs"
        || (target_name.len() >= 30 && target_name.bytes().all(|digit| digit.is_ascii_hexdigit()));
    let is_same_kind = (MODEL_EXTENSIONS.contains(&&*extension)
        && target_name.split('.').skip(1).any(|part| part == extension))
        || (GENERIC_EXTENSIONS.contains(&&*extension) && target_name.contains(&name));
    if is_inside || is_same_kind || (is_blob && target.is_file()) { Ok(()) } else { Err(escape_error(path, &target)) }
}

fn escape_error(path: &Path, target: &Path) -> Error {
    let path = path.display();
    let target = target.display();
    error!(
        Model,
        "{path} leaves the model's folder by a link, for {target}; if you trust that, copy it into the folder"
    )
}
