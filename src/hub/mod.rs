//! Hub names: finds them in the standard Hugging Face cache, and downloads what is missing.

mod cache;
#[cfg(feature = "hub")]
mod client;
mod environment;
#[cfg(feature = "hub")]
mod failure;
#[cfg(feature = "hub")]
mod listing;
#[cfg(feature = "hub")]
mod lock;
mod name;
#[cfg(feature = "hub")]
mod redirect;
mod select;

use std::{
    io,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, Result, ensure, error};
use tokenmill_models::refuse_adapter;

use crate::{Device, LoadOptions, found::Found};
use cache::Repository;
use environment::Environment;
use name::HubName;
pub(crate) use select::Need;
use select::WEIGHT_FILES;

const DOWNLOADS_ARE_OFF: &str = "downloads are off (--offline, HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE)";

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
    let Err(cause) = model.symlink_metadata() else {
        check_snapshot(model, need)?;
        return Ok(model.to_owned());
    };
    let remedy = "give a model's file or folder, or a hub name like owner/name";
    let name = model.to_str().and_then(HubName::parse).ok_or_else(|| match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::InvalidFilename => {
            error!(Io, "{} does not exist; {remedy}", model.display())
        }
        _ => Error::io("read", model, &cause),
    })?;
    find_or_download(&Environment::read()?, &name, need, options)
}

fn find_or_download(environment: &Environment, name: &HubName, need: Need, options: &LoadOptions) -> Result<PathBuf> {
    let Some(cached) = Repository::new(&environment.cache, &name.repository).find(name, need)? else {
        return download(environment, name, need, false, options);
    };
    let Some(missing) = cached.missing else { return Ok(cached.path) };
    let problem = format!("the cached copy of {name} lacks {missing}, which can change its results");
    let remedy = format!("run `tokenmill pull {name}` while online");
    ensure!(!options.offline && !environment.offline, Download, "{problem}, and {DOWNLOADS_ARE_OFF}; {remedy}");
    download(environment, name, need, false, options)
        .map_err(|cause| Error::new(cause.kind(), format!("{problem} ({cause}); {remedy}")))
}

/// Refuses a safetensors model that is given by its path in a cache, if it would be incomplete under its hub name.
fn check_snapshot(model: &Path, need: Need) -> Result<()> {
    let is_weight_file = model.extension().is_some_and(|extension| extension == "safetensors");
    let folder = if is_weight_file { model.with_file_name(".") } else { model.to_owned() };
    let Ok(snapshot) = folder.canonicalize() else { return Ok(()) };
    if WEIGHT_FILES.iter().any(|file| snapshot.join(file).exists())
        && let Some(repository) = Repository::of_snapshot(&snapshot)
        && let Some(missing) = repository.missing_sidecar(&snapshot, need)
    {
        return Err(error!(
            Model,
            "the snapshot {} lacks {missing}, which can change its results; run `tokenmill pull {}` and give the path \
             that it prints, or copy the folder out of the cache if the model has no such file",
            snapshot.display(),
            repository.name
        ));
    }
    Ok(())
}

/// Downloads the current version of `owner/name[:QUANT]` into the cache, and returns its path.
///
/// Files that are already there are kept if they pass their checksum, and an interrupted download resumes.
pub fn pull(name: &str, options: &LoadOptions) -> Result<PathBuf> {
    let parsed = HubName::parse(name);
    let parsed = parsed
        .ok_or_else(|| error!(InvalidInput, "`{name}` is not a hub name; write owner/name or owner/name:QUANT"))?;
    let environment = Environment::read()?;
    let path = if options.offline || environment.offline {
        find_or_download(&environment, &parsed, Need::Weights, options)?
    } else {
        download(&environment, &parsed, Need::Weights, true, options)?
    };
    refuse_adapter(&path)?;
    Ok(path)
}

/// The complete models in the cache that Tokenmill can run, in order of name.
pub fn cached_models() -> Result<Vec<CachedModel>> {
    let mut models = Vec::new();
    for repository in Repository::all(&Environment::read()?.cache)? {
        for name in repository.names().unwrap_or_default() {
            let found = repository.find(&name, Need::Weights).ok().flatten();
            let Some(found) = found.filter(|found| found.missing.is_none()) else { continue };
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
        "{name} is not in the cache at {}, and {DOWNLOADS_ARE_OFF}; pull it while online",
        environment.cache.display()
    );
    #[cfg(feature = "hub")]
    return client::Client::new(environment, name, verify, options).download(need);
    #[cfg(not(feature = "hub"))]
    {
        let _ = (need, verify);
        Err(error!(
            Download,
            "{name} is not in the cache, and this build lacks the `hub` feature that downloads models"
        ))
    }
}
