//! The folders in which the program keeps a user's caches and line history. They follow XDG on every system, as the
//! Hugging Face cache does.

use std::{
    env,
    fs::DirBuilder,
    path::{Path, PathBuf},
};

use tokenmill::{Error, Result};
use tokenmill_core::error;

pub fn cache() -> Result<PathBuf> {
    own_folder("XDG_CACHE_HOME", ".cache")
}

pub fn state() -> Result<PathBuf> {
    own_folder("XDG_STATE_HOME", ".local/state")
}

/// Creates the folder if it is missing, for its owner alone.
fn own_folder(variable: &str, under_home: impl AsRef<Path>) -> Result<PathBuf> {
    let given = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let parent = given.or_else(|| Some(env::home_dir()?.join(under_home)));
    let folder = parent.ok_or_else(|| error!(Io, "there is no home folder; set {variable}"))?.join("tokenmill");
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(&folder).map_err(|cause| Error::io("create", &folder, &cause))?;
    Ok(folder)
}
