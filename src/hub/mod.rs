//! Hub names: finds them in the standard Hugging Face cache, and downloads what is missing.

mod cache;
#[cfg(feature = "hub")]
mod client;
mod environment;
#[cfg(feature = "hub")]
mod failure;
#[cfg(feature = "hub")]
mod listing;
mod name;
mod select;

use std::path::{Path, PathBuf};

use tokenmill_core::{Result, ensure, error};

use crate::{Device, LoadOptions, found::Found};
use cache::Repository;
use environment::Environment;
use name::HubName;
pub(crate) use select::Need;

/// A model in the cache that can be run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// The hub name that loads it.
    pub name: String,
    /// Its file or folder.
    pub path: PathBuf,
    /// Its family.
    pub family: &'static str,
    /// The size of its files.
    pub bytes: u64,
}

/// Finds the file or folder that a user means. A path that exists comes before a hub name, and the cache before the hub.
pub(crate) fn locate(model: &Path, need: Need, options: &LoadOptions) -> Result<PathBuf> {
    if model.symlink_metadata().is_ok() {
        return Ok(model.to_owned());
    }
    let name = model.to_str().and_then(HubName::parse).ok_or_else(|| {
        error!(Io, "{} does not exist; give a model's file or folder, or a hub name like owner/name", model.display())
    })?;
    let environment = Environment::read()?;
    match Repository::new(&environment.cache, &name.repository).find(&name, need) {
        Some(found) if found.doubtful => download(&environment, &name, need, false, options).or(Ok(found.path)),
        Some(found) => Ok(found.path),
        None => download(&environment, &name, need, false, options),
    }
}

/// Downloads the current version of `owner/name[:QUANT]` into the cache, and returns its path.
///
/// Files that are already there are kept if they pass their checksum, and an interrupted download resumes.
pub fn pull(name: &str, options: &LoadOptions) -> Result<PathBuf> {
    let parsed = HubName::parse(name);
    let parsed = parsed
        .ok_or_else(|| error!(InvalidInput, "`{name}` is not a hub name; write owner/name or owner/name:QUANT"))?;
    let environment = Environment::read()?;
    let cached = || Repository::new(&environment.cache, &parsed.repository).find(&parsed, Need::Weights);
    match (options.offline || environment.offline).then(cached).flatten() {
        Some(found) => Ok(found.path),
        None => download(&environment, &parsed, Need::Weights, true, options),
    }
}

/// The complete models in the cache that Tokenmill can run, in order of name.
pub fn cached_models() -> Result<Vec<CachedModel>> {
    let mut models = Vec::new();
    for repository in Repository::all(&Environment::read()?.cache)? {
        for name in repository.names() {
            let Some(found) = repository.find(&name, Need::Weights) else { continue };
            if let Ok(Found { network, .. }) =
                Found::open(&found.path, &LoadOptions { device: Device::Cpu, ..Default::default() })
            {
                models.push(CachedModel {
                    name: name.to_string(),
                    path: found.path,
                    family: network.family(),
                    bytes: found.bytes,
                });
            }
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(models)
}

fn download(
    environment: &Environment,
    name: &HubName,
    need: Need,
    verify: bool,
    options: &LoadOptions,
) -> Result<PathBuf> {
    ensure!(
        !options.offline && !environment.offline,
        Download,
        "{name} is not in the cache at {}, and downloads are off (--offline or HF_HUB_OFFLINE); pull it while online",
        environment.cache.display()
    );
    #[cfg(feature = "hub")]
    return client::Client::new(environment, name, verify, &options.progress).download(need);
    #[cfg(not(feature = "hub"))]
    {
        let _ = (need, verify);
        Err(error!(
            Download,
            "{name} is not in the cache, and this build lacks the `hub` feature that downloads models"
        ))
    }
}
