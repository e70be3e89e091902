//! Downloads from the hub into the cache. A file gets its name only when it is whole, so none is ever left broken.
//!
//! The hub's own Rust client starts an interrupted file again from its first byte, so this speaks HTTP itself.

mod failure;
mod listing;
mod lock;
mod preflight;
mod proxy;
mod redirect;
mod request;
mod transfer;

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use tokenmill_core::{Result, error, os};
use tokenmill_models::sidecars;
use ureq::{Agent, Body, http::Response};

use crate::{
    Options,
    cache::{Repository, entry_path},
    environment::{self, Environment, Token},
    name::HubName,
    select::{Scope, select},
};
use failure::{Failure, header, write_error};
use lock::Locks;
use transfer::ResponseLimit;

const BUFFER_BYTES: usize = 1 << 18;

/// The checksum and size of the file that a response leads to.
const LINKED_HEADERS: [&str; 2] = ["x-linked-etag", "x-linked-size"];

/// What the hub says of a file.
struct RemoteFile {
    url: String,
    /// The SHA-256 of a large file, or the Git object id of a small one.
    etag: String,
    size: u64,
}

pub(super) struct Client<'a> {
    agent: Agent,
    environment: &'a Environment,
    /// Reads a proxy variable.
    variable: fn(&str) -> Option<String>,
    token: Option<Token>,
    /// Whether the hub has rejected the token, which is then no longer sent.
    is_token_stale: Cell<bool>,
    name: &'a HubName,
    repository: Repository,
    locks: Locks<'a>,
    /// Whether files that are already in the cache are checked by more than their size.
    verify: bool,
    response_limit: ResponseLimit,
    options: &'a Options<'a>,
}

impl<'a> Client<'a> {
    pub fn new(environment: &'a Environment, name: &'a HubName, verify: bool, options: &'a Options<'a>) -> Self {
        let repository = Repository::new(&environment.cache, &name.repository);
        let locks = Locks {
            folder: repository.locks(),
            blobs: repository.folder.join("blobs"),
            stall_timeout: lock::STALL_TIMEOUT,
            on_warning: options.on_warning,
            is_cancelled: options.is_cancelled,
        };
        Self {
            agent: request::agent(),
            environment,
            variable: environment::text,
            token: environment.token(),
            is_token_stale: Cell::new(false),
            name,
            repository,
            locks,
            verify,
            response_limit: ResponseLimit::CDN,
            options,
        }
    }

    /// Fetches the model's files at the name's revision, and returns the path to open.
    pub fn download(&self, scope: Scope) -> Result<PathBuf> {
        let (commit, files) = self.retry(|| 0, || self.listing())?;
        let selection = select(&files, self.name, scope)?;
        let snapshot = self.repository.folder.join("snapshots").join(&commit);
        let fetched = self.preflight(&commit, &files, &selection, scope, &snapshot)?;
        let fetch = |file: &String| self.fetch(&commit, file, &snapshot);
        selection.files.iter().filter(|file| !fetched.contains(file)).try_for_each(fetch)?;
        selection.referenced_files(&snapshot, &files, scope)?.iter().try_for_each(fetch)?;
        if selection.has_sidecars() {
            for sidecar in sidecars(&snapshot, true) {
                if !files.contains(&sidecar.name) {
                    write_marker(&self.repository.no_exist_marker(&snapshot, &sidecar.name))?;
                } else if !selection.files.contains(&sidecar.name) {
                    fetch(&sidecar.name)?;
                }
            }
        }
        if self.name.revision.is_none() {
            let _ = fs::remove_file(self.repository.not_main_marker(&snapshot));
        }
        if self.name.revision() != commit {
            self.write_ref(&commit)?;
        }
        if let Some(origin) = self.stale_token() {
            (self.options.on_warning)(&format!(
                "the token in {origin} is stale, so {} was fetched without it",
                self.name
            ));
        }
        Ok(entry_path(&snapshot, &selection.entry))
    }

    fn write_ref(&self, commit: &str) -> Result<()> {
        let path = self.repository.folder.join("refs").join(self.name.revision());
        // Other clients take every file in `refs` for a branch, so the temporary file is kept elsewhere.
        let lock = self.locks.take("refs", &self.name.repository)?;
        let written = create_parent(&path)
            .and(create_parent(&lock.partial))
            .and_then(|()| fs::write(&lock.partial, commit))
            .and_then(|()| fs::rename(&lock.partial, &path));
        written.map_err(|cause| write_error(&path, &cause))
    }

    fn retry<T>(&self, progress: impl Fn() -> u64, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let what = format!("{} from {}", self.name, self.environment.endpoint);
        failure::retry(&what, self.options.is_cancelled, progress, attempt)
    }

    fn check_cancelled(&self) -> Result<()> {
        failure::check_cancelled(&self.name.to_string(), self.options.is_cancelled)
    }

    fn malformed(&self, what: &str) -> Failure {
        let endpoint = &self.environment.endpoint;
        let name = self.name;
        error!(Download, "{endpoint} gave no valid {what} for {name}; check HF_ENDPOINT and any proxy").into()
    }

    /// The commit that the name's revision points to, and its files.
    fn listing(&self) -> Result<(String, Vec<String>), Failure> {
        let revision = self.name.revision().replace('/', "%2F");
        let url = format!("{}/api/models/{}/revision/{revision}", self.environment.endpoint, self.name.repository);
        let body = self.get(&url, 0, None, &self.name.with_quant(None).to_string())?.into_body();
        let listed = listing::read(body.into_reader(), &self.name.repository)?;
        listed.filter(|(commit, _)| is_id(commit)).ok_or_else(|| self.malformed("list of files"))
    }

    /// Gets a file's ETag and size with a HEAD request.
    fn describe(&self, commit: &str, file: &str) -> Result<RemoteFile, Failure> {
        let encode = |b: u8| {
            if b.is_ascii_alphanumeric() || b"-_./".contains(&b) { char::from(b).into() } else { format!("%{b:02X}") }
        };
        let endpoint = &self.environment.endpoint;
        let path: String = file.bytes().map(encode).collect();
        let url = format!("{endpoint}/{}/resolve/{commit}/{path}", self.name.repository);
        let what = format!("{file} of {}", self.name.repository);
        // The hub describes a large file on its redirect to a CDN, and the CDN's own ETag is no checksum.
        // Other redirects may come first, as for a repository that was renamed.
        let mut etag: Option<String> = None;
        let mut size: Option<u64> = None;
        let mut read = |response: &Response<Body>, [etag_header, size_header]: [&str; 2]| {
            etag = etag.take().or_else(|| header(response, etag_header).map(str::to_owned));
            size = size.or_else(|| header(response, size_header)?.parse().ok());
            etag.is_some() && size.is_some()
        };
        let last = self.follow(&url, &what, |url| self.agent.head(url), |redirect| read(redirect, LINKED_HEADERS))?;
        read(&last, LINKED_HEADERS);
        read(&last, ["etag", "content-length"]);
        let etag = etag.as_deref().map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        match (etag.filter(|etag| is_id(etag)), size) {
            (Some(etag), Some(size)) => Ok(RemoteFile { url, etag: etag.to_owned(), size }),
            _ => Err(self.malformed(&format!("ETag and size of {file}"))),
        }
    }

    /// Makes sure that a snapshot has a file, and downloads its blob if that is missing.
    fn fetch(&self, commit: &str, file: &str, snapshot: &Path) -> Result<()> {
        let remote = self.retry(|| 0, || self.describe(commit, file))?;
        let link = snapshot.join(file);
        let blob = self.repository.folder.join("blobs").join(&remote.etag);
        let is_complete = |path: &Path| -> Result<bool> {
            let has_size = path.metadata().is_ok_and(|metadata| metadata.len() == remote.size);
            if !has_size || !self.verify {
                return Ok(has_size);
            }
            let digest = File::open(path).and_then(|mut file| self.digest_of(&mut file));
            self.check_cancelled()?;
            Ok(digest.is_ok_and(|digest| remote.matches(digest)))
        };
        if is_complete(&link)? {
            return Ok(());
        }
        let lock = self.locks.take(&remote.etag, &format!("{file} of {}", self.name.repository))?;
        // Another process may have fetched it meanwhile.
        if is_complete(&link)? {
            return Ok(());
        }
        if !is_complete(&blob)? {
            self.transfer(file, &remote, &lock.partial)?;
            fs::rename(&lock.partial, &blob).map_err(|cause| write_error(&blob, &cause))?;
        }
        if self.name.revision.is_some() && !snapshot.exists() {
            write_marker(&self.repository.not_main_marker(snapshot))?;
        }
        let relative = Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(&remote.etag);
        create_parent(&link)
            .and_then(|()| link_blob(&blob, &relative, &link))
            .map_err(|cause| write_error(&link, &cause))
    }
}

/// Whether a commit or ETag is safe to use as a file name.
fn is_id(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
}

fn write_marker(marker: &Path) -> Result<()> {
    create_parent(marker).and_then(|()| fs::write(marker, "")).map_err(|cause| write_error(marker, &cause))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Puts a blob in a snapshot: as a link where the system has them, and otherwise as the file itself.
fn link_blob(blob: &Path, relative: &Path, link: &Path) -> io::Result<()> {
    let _ = fs::remove_file(link);
    os::symlink(relative, link).or_else(|_| fs::rename(blob, link))
}
