//! The folders that hold a user's caches and line history. They follow XDG on every system, as the Hugging Face cache
//! does.

use std::{env, path::PathBuf};

use crate::{Error, Result, error, os};

/// The folder for what can be made again.
pub fn cache() -> Result<PathBuf> {
    own_folder("XDG_CACHE_HOME", ".cache")
}

/// The folder for what should outlast a cleaning of the caches.
pub fn state() -> Result<PathBuf> {
    own_folder("XDG_STATE_HOME", ".local/state")
}

/// Creates the folder if it is missing, for its owner alone.
fn own_folder(variable: &str, under_home: &str) -> Result<PathBuf> {
    let given = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let parent = given.or_else(|| Some(env::home_dir()?.join(under_home)));
    let folder = parent.ok_or_else(|| error!(Io, "there is no home folder; set {variable}"))?.join("tokenmill");
    os::private_folder(&folder).map_err(|cause| Error::io("create", &folder, &cause))?;
    Ok(folder)
}
