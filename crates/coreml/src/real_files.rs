//! Gives Core ML's compiler real files. It refuses a package of symbolic links, which is what the hub's cache holds.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, Result, ensure};
use tokenmill_models::safe_join;

/// A package is four levels deep. The limit ends a circle of links.
const MAX_DEPTH: usize = 8;

/// Returns the package itself if it has no links. Otherwise it makes `copy` of real files, and returns that.
///
/// On APFS the files are clones, which take no time or space.
pub(crate) fn without_links(package: &Path, copy: &Path) -> Result<PathBuf> {
    let mut names = Vec::new();
    list(package, "", &mut names)?;
    if !names.iter().any(|name| package.join(name).is_symlink()) {
        return Ok(package.to_owned());
    }
    fs::create_dir_all(copy).map_err(|cause| Error::io("write", copy, &cause))?;
    for name in names {
        let source = package.join(&name);
        let target = copy.join(&name);
        let copied = if source.is_dir() { fs::create_dir(&target) } else { fs::copy(&source, &target).map(drop) };
        copied.map_err(|cause| Error::io("copy", &source, &cause))?;
    }
    Ok(copy.to_owned())
}

/// Adds the names under `prefix`, each folder before what it holds. A link that leaves the model is refused.
fn list(package: &Path, prefix: &str, names: &mut Vec<String>) -> Result<()> {
    let folder = package.join(prefix);
    let is_shallow = prefix.matches('/').count() <= MAX_DEPTH;
    ensure!(is_shallow, Model, "{} is over {MAX_DEPTH} folders deep; remove any circle of links", folder.display());
    let unreadable = |cause| Error::io("list", &folder, &cause);
    for entry in folder.read_dir().map_err(unreadable)? {
        let name = format!("{prefix}{}", entry.map_err(unreadable)?.file_name().to_string_lossy());
        names.push(name.clone());
        if safe_join(package, &name)?.is_dir() {
            list(package, &format!("{name}/"), names)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_package_of_links_is_copied_and_one_of_real_files_is_not() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        fs::create_dir_all(path("m.mlpackage/Data/weights")).unwrap();
        fs::create_dir(path("blobs")).unwrap();
        for file in ["m.mlpackage/Manifest.json", "blobs/abc", "private"] {
            fs::write(path(file), file).unwrap();
        }
        let prepare = |copy: &str| without_links(&path("m.mlpackage"), &path(copy));
        assert_eq!(prepare("unused").unwrap(), path("m.mlpackage"));

        symlink("../../../blobs/abc", path("m.mlpackage/Data/weights/weight.bin")).unwrap();
        assert_eq!(prepare("copy").unwrap(), path("copy"));
        assert!(!path("copy/Data/weights/weight.bin").is_symlink() && path("copy/Manifest.json").is_file());
        assert_eq!(fs::read(path("copy/Data/weights/weight.bin")).unwrap(), b"blobs/abc");

        for (target, cause) in [("../private", "leaves the model's folder"), (".", "circle of links")] {
            symlink(target, path("m.mlpackage/link")).unwrap();
            assert!(prepare("refused").unwrap_err().to_string().contains(cause), "{target}");
            fs::remove_file(path("m.mlpackage/link")).unwrap();
        }
    }
}
