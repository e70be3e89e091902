//! Downloads from the hub into the cache. A file gets its name only when it is whole, so none is ever left broken.
//!
//! The hub's own Rust client starts an interrupted file again from its first byte, so this speaks HTTP itself.

mod failure;
mod listing;
mod lock;
mod redirect;

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use sha2::{Digest, Sha256};
use tokenmill_core::{Result, error, os};
use tokenmill_models::{check_quantization, sidecars};
use ureq::{
    Agent, Body, RequestBuilder,
    http::Response,
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use crate::{
    Options,
    cache::{Repository, entry_path},
    environment::Environment,
    name::HubName,
    select::{Scope, WEIGHT_FILES, select},
};
use failure::{Failure, header, write_error};
use lock::Locks;
use redirect::MAX_REDIRECTS;

/// How long a server may stay silent. A mirror can take minutes to begin a file that it has yet to fetch itself.
const READ_TIMEOUT: Duration = Duration::from_secs(300);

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

impl RemoteFile {
    /// Whether the digest matches the ETag. An ETag that is not a SHA-256 cannot be checked, and passes.
    fn matches(&self, digest: Sha256) -> bool {
        let sum: String = digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        self.etag.len() != sum.len() || self.etag.eq_ignore_ascii_case(&sum)
    }
}

/// Hashes a file from its current position to its end.
fn digest_of(file: &mut File) -> io::Result<Sha256> {
    let mut digest = Sha256::new();
    let mut buffer = vec![0; BUFFER_BYTES];
    while let len @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..len]);
    }
    Ok(digest)
}

pub(super) struct Client<'a> {
    agent: Agent,
    environment: &'a Environment,
    token: Option<String>,
    name: &'a HubName,
    repository: Repository,
    locks: Locks<'a>,
    /// Whether files that are already in the cache are checked by more than their size.
    verify: bool,
    on_progress: &'a dyn Fn(&str, u64, u64),
}

impl<'a> Client<'a> {
    pub fn new(environment: &'a Environment, name: &'a HubName, verify: bool, options: &Options<'a>) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("tokenmill/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(READ_TIMEOUT));
        let repository = Repository::new(&environment.cache, &name.repository);
        let locks = Locks {
            folder: environment.cache.join(".locks").join(repository.folder.file_name().unwrap_or_default()),
            blobs: repository.folder.join("blobs"),
            stall_timeout: lock::STALL_TIMEOUT,
            on_warning: options.on_warning,
        };
        Self {
            agent: config.build().into(),
            environment,
            token: environment.token(),
            name,
            repository,
            locks,
            verify,
            on_progress: options.on_progress,
        }
    }

    /// Fetches the model's files at the head of `main`, and returns the path to open.
    pub fn download(&self, scope: Scope) -> Result<PathBuf> {
        let (commit, files) = self.retry(|| 0, || self.listing())?;
        let selection = select(&files, self.name, scope)?;
        let snapshot = self.repository.folder.join("snapshots").join(&commit);
        let fetch = |files: &[String]| files.iter().try_for_each(|file| self.fetch(&commit, file, &snapshot));
        let first_weights = selection.files.iter().position(|file| WEIGHT_FILES.contains(&file.as_str()));
        let (settings, weights) = selection.files.split_at(first_weights.unwrap_or(selection.files.len()));
        fetch(settings)?;
        if !weights.is_empty() {
            check_quantization(&snapshot)?;
        }
        fetch(weights)?;
        fetch(&selection.referenced_files(&snapshot, &files, scope)?)?;
        if selection.has_sidecars() {
            for sidecar in sidecars(&snapshot, true) {
                if !files.contains(&sidecar.name) {
                    self.mark_absent(&snapshot, &sidecar.name)?;
                } else if !selection.files.contains(&sidecar.name) {
                    self.fetch(&commit, &sidecar.name, &snapshot)?;
                }
            }
        }
        self.write_main_ref(&commit)?;
        Ok(entry_path(&snapshot, &selection.entry))
    }

    fn write_main_ref(&self, commit: &str) -> Result<()> {
        let main = self.repository.folder.join("refs/main");
        // Other clients take every file in `refs` for a branch, so the temporary file is kept elsewhere.
        let lock = self.locks.take("refs", &self.name.repository)?;
        let written = create_parent(&main)
            .and(create_parent(&lock.partial))
            .and_then(|()| fs::write(&lock.partial, commit))
            .and_then(|()| fs::rename(&lock.partial, &main));
        written.map_err(|cause| write_error(&main, &cause))
    }

    fn mark_absent(&self, snapshot: &Path, file: &str) -> Result<()> {
        let marker = self.repository.no_exist_marker(snapshot, file);
        create_parent(&marker).and_then(|()| fs::write(&marker, "")).map_err(|cause| write_error(&marker, &cause))
    }

    fn retry<T>(&self, progress: impl Fn() -> u64, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        failure::retry(&format!("{} from {}", self.name, self.environment.endpoint), progress, attempt)
    }

    /// Makes one request, and follows no redirect. Only the endpoint gets the token.
    fn send(&self, mut request: RequestBuilder<WithoutBody>, url: &str, what: &str) -> Result<Response<Body>, Failure> {
        let endpoint = &self.environment.endpoint;
        if let Some(token) = self.token.as_ref().filter(|_| redirect::is_on_endpoint(url, endpoint)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|cause| Failure::from_transport(&cause, endpoint))?;
        match response.status().as_u16() {
            // 416 means that the server refuses the range. The caller that asked for one then starts from byte 0.
            ..=399 | 416 => Ok(response),
            _ => Err(Failure::from_status(&response, what, self.environment, self.name, self.token.is_some())),
        }
    }

    /// Follows redirects, up to one for which `is_enough` holds.
    fn follow(
        &self,
        url: &str,
        what: &str,
        request: impl Fn(&str) -> RequestBuilder<WithoutBody>,
        mut is_enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(request(&url), &url, what)?;
            if !response.status().is_redirection() || is_enough(&response) {
                return Ok(response);
            }
            url = redirect::target(&url, &response).ok_or_else(|| self.malformed("redirect"))?;
            // A connection is used again only if its response was read to the end.
            let _ = io::copy(&mut response.into_body().into_reader().take(BUFFER_BYTES as u64), &mut io::sink());
        }
        Err(error!(Download, "{what} is redirected over {MAX_REDIRECTS} times; check HF_ENDPOINT and any proxy").into())
    }

    /// Asks for the bytes from `start` on.
    fn get(&self, url: &str, start: u64, what: &str) -> Result<Response<Body>, Failure> {
        let request = |url: &str| match start {
            0 => self.agent.get(url),
            _ => self.agent.get(url).header("Range", format!("bytes={start}-")),
        };
        self.follow(url, what, request, |_| false)
    }

    fn malformed(&self, what: &str) -> Failure {
        let endpoint = &self.environment.endpoint;
        let name = self.name;
        error!(Download, "{endpoint} gave no valid {what} for {name}; check HF_ENDPOINT and any proxy").into()
    }

    /// The commit at the head of `main`, and its files.
    fn listing(&self) -> Result<(String, Vec<String>), Failure> {
        let url = format!("{}/api/models/{}/revision/main", self.environment.endpoint, self.name.repository);
        let body = self.get(&url, 0, &self.name.repository)?.into_body();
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
        let is_complete = |path: &Path| {
            let passes_checksum =
                || File::open(path).and_then(|mut file| digest_of(&mut file)).is_ok_and(|sum| remote.matches(sum));
            path.metadata().is_ok_and(|metadata| metadata.len() == remote.size) && (!self.verify || passes_checksum())
        };
        if is_complete(&link) {
            return Ok(());
        }
        let lock = self.locks.take(&remote.etag, &format!("{file} of {}", self.name.repository))?;
        // Another process may have fetched it meanwhile.
        if is_complete(&link) {
            return Ok(());
        }
        if !is_complete(&blob) {
            let len = || lock.partial.metadata().map_or(0, |metadata| metadata.len());
            self.retry(len, || self.transfer(file, &remote, &lock.partial))?;
            fs::rename(&lock.partial, &blob).map_err(|cause| write_error(&blob, &cause))?;
        }
        let relative = Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(&remote.etag);
        create_parent(&link)
            .and_then(|()| link_blob(&blob, &relative, &link))
            .map_err(|cause| write_error(&link, &cause))
    }

    /// Downloads the rest of a file into `partial`, and verifies its checksum.
    fn transfer(&self, file: &str, remote: &RemoteFile, partial: &Path) -> Result<(), Failure> {
        let disk = |cause: io::Error| write_error(partial, &cause);
        let open = || File::options().read(true).write(true).create(true).truncate(false).open(partial);
        let mut output = create_parent(partial).and_then(|()| open()).map_err(disk)?;
        let on_disk = output.metadata().map_err(disk)?.len();
        let mut done = if on_disk <= remote.size { on_disk } else { 0 };
        let mut body: Box<dyn Read> = Box::new(io::empty());
        if done < remote.size {
            let response = self.get(&remote.url, done, &format!("{file} of {}", self.name.repository))?;
            let start =
                header(&response, "content-range").and_then(|range| range.split([' ', '-']).nth(1)?.parse().ok());
            if response.status() == 416 || (response.status() == 206 && start.is_some_and(|start: u64| start != done)) {
                output.set_len(0).map_err(disk)?;
                return Err(Failure::Transient(format!("{file} was not sent from byte {done}"), None));
            }
            // A server that ignores the range sends the whole file.
            if response.status() != 206 {
                done = 0;
            }
            body = Box::new(response.into_body().into_reader());
        }
        output.set_len(done).and_then(|()| output.rewind()).map_err(disk)?;

        (self.on_progress)(file, done, remote.size);
        let resumed_from = done;
        let mut digest = digest_of(&mut output).map_err(disk)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        while done <= remote.size
            && let len @ 1.. =
                body.read(&mut buffer).map_err(|cause| Failure::Transient(format!("{file}: {cause}"), None))?
        {
            output.write_all(&buffer[..len]).map_err(disk)?;
            digest.update(&buffer[..len]);
            done += len as u64;
            (self.on_progress)(file, done.min(remote.size), remote.size);
        }
        if done < remote.size {
            return Err(Failure::Transient(format!("{file} ended at byte {done} of {}", remote.size), None));
        }
        if done > remote.size || !remote.matches(digest) {
            drop(output);
            fs::remove_file(partial).map_err(disk)?;
            let problem = format!("{file} of {} does not match its checksum", self.name.repository);
            // If some of it came from an earlier attempt, that part may be the bad one.
            return Err(match resumed_from {
                0 => error!(Download, "{problem}, and was discarded; try again, and check any proxy or mirror").into(),
                _ => Failure::Transient(problem, None),
            });
        }
        Ok(output.sync_all().map_err(disk)?)
    }
}

/// Whether a commit or ETag is safe to use as a file name.
fn is_id(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Puts a blob in a snapshot: as a link where the system has them, and otherwise as the file itself.
fn link_blob(blob: &Path, relative: &Path, link: &Path) -> io::Result<()> {
    let _ = fs::remove_file(link);
    os::symlink(relative, link).or_else(|_| fs::rename(blob, link))
}
