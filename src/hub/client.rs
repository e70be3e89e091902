//! Downloads from the hub into the cache. A file gets its name only when it is whole, so none is ever left broken.
//!
//! The hub's own Rust client starts an interrupted file again from its first byte, so this speaks HTTP itself.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use sha2::{Digest, Sha256};
use tokenmill_core::{Result, error, os};
use tokenmill_models::sidecars;
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::Response,
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use super::{
    Environment, HubName,
    cache::{Repository, within},
    failure::{self, Failure, header, unwritten},
    listing,
    select::{Need, select},
};
use crate::options::Progress;

/// How long a server may stay silent. A mirror can take minutes to begin a file that it has yet to fetch itself.
const PATIENCE: Duration = Duration::from_secs(300);

const BUFFER_BYTES: usize = 1 << 18;

/// What the hub says of a file.
struct Remote {
    url: String,
    /// The SHA-256 of a large file, or the Git object id of a small one.
    etag: String,
    size: u64,
}

impl Remote {
    /// Whether the digest is right, as far as the ETag can tell.
    fn matches(&self, digest: Sha256) -> bool {
        let sum: String = digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        self.etag.len() != sum.len() || self.etag.eq_ignore_ascii_case(&sum)
    }
}

/// Reads a file to its end.
fn digest_of(file: &mut File) -> io::Result<Sha256> {
    let (mut digest, mut buffer) = (Sha256::new(), vec![0; BUFFER_BYTES]);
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
    /// Whether files that are already in the cache are checked by more than their size.
    verify: bool,
    progress: &'a Progress,
}

impl<'a> Client<'a> {
    pub fn new(environment: &'a Environment, name: &'a HubName, verify: bool, progress: &'a Progress) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("tokenmill/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(PATIENCE));
        let repository = Repository::new(&environment.cache, &name.repository);
        Self {
            agent: config.build().into(),
            environment,
            token: environment.token(),
            name,
            repository,
            verify,
            progress,
        }
    }

    /// Fetches the model's files at the head of `main`, and returns the path to open.
    pub fn download(&self, need: Need) -> Result<PathBuf> {
        let (commit, files) = self.retry(|| 0, || self.listing())?;
        let selection = select(&files, self.name, need)?;
        let snapshot = self.repository.folder.join("snapshots").join(&commit);
        let fetch = |files: &[String]| files.iter().try_for_each(|file| self.fetch(&commit, file, &snapshot));
        fetch(&selection.files)?;
        fetch(&selection.listed(&snapshot, &files, need)?)?;
        if selection.has_sidecars() {
            for sidecar in sidecars(&snapshot, true) {
                if !files.contains(&sidecar.name) {
                    self.mark_absent(&snapshot, &sidecar.name)?;
                } else if !selection.files.contains(&sidecar.name) {
                    self.fetch(&commit, &sidecar.name, &snapshot)?;
                }
            }
        }
        let main = self.repository.folder.join("refs/main");
        // Other clients take every file in `refs` for a branch, so the draft is kept elsewhere.
        let (_locked, draft) = (self.lock("refs")?, self.repository.folder.join("blobs/refs.incomplete"));
        let written = create_parent(&main)
            .and(create_parent(&draft))
            .and_then(|()| fs::write(&draft, &commit))
            .and_then(|()| fs::rename(&draft, &main));
        written.map_err(|cause| unwritten(&main, &cause))?;
        Ok(within(&snapshot, &selection.entry))
    }

    fn mark_absent(&self, snapshot: &Path, file: &str) -> Result<()> {
        let mark = self.repository.absence_mark(snapshot, file);
        create_parent(&mark).and_then(|()| fs::write(&mark, "")).map_err(|cause| unwritten(&mark, &cause))
    }

    fn retry<T>(&self, progress: impl Fn() -> u64, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        failure::retry(&format!("{} from {}", self.name, self.environment.endpoint), progress, attempt)
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>, what: &str) -> Result<Response<Body>, Failure> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|cause| Failure::Passing(cause.to_string(), None))?;
        match response.status().as_u16() {
            // The last is for a range that a server will not give, and the caller that asked for one starts afresh.
            ..=399 | 416 => Ok(response),
            _ => Err(Failure::of(&response, what, self.environment, self.name, self.token.is_some())),
        }
    }

    /// This is the lock that the hub's other clients take for a blob. It ends with the process, however that ends.
    fn lock(&self, name: &str) -> Result<File> {
        let folder = self.repository.folder.file_name().unwrap_or_default();
        let lock = self.environment.cache.join(".locks").join(folder).join(format!("{name}.lock"));
        let locked =
            create_parent(&lock).and_then(|()| File::create(&lock)).and_then(|file| file.lock().map(|()| file));
        locked.map_err(|cause| unwritten(&lock, &cause))
    }

    fn malformed(&self, what: &str) -> Failure {
        let (endpoint, name) = (&self.environment.endpoint, self.name);
        error!(Download, "{endpoint} gave no valid {what} for {name}; check HF_ENDPOINT and any proxy").into()
    }

    /// The commit at the head of `main`, and its files.
    fn listing(&self) -> Result<(String, Vec<String>), Failure> {
        let url = format!("{}/api/models/{}/revision/main", self.environment.endpoint, self.name.repository);
        let body = self.send(self.agent.get(url), &self.name.repository)?.into_body();
        let listed = listing::read(body.into_reader(), &self.name.repository)?;
        listed.filter(|(commit, _)| is_id(commit)).ok_or_else(|| self.malformed("list of files"))
    }

    fn describe(&self, commit: &str, file: &str) -> Result<Remote, Failure> {
        let encode = |b: u8| {
            if b.is_ascii_alphanumeric() || b"-_./".contains(&b) { char::from(b).into() } else { format!("%{b:02X}") }
        };
        let (endpoint, path) = (&self.environment.endpoint, file.bytes().map(encode).collect::<String>());
        let url = format!("{endpoint}/{}/resolve/{commit}/{path}", self.name.repository);
        let what = format!("{file} of {}", self.name.repository);
        // A large file is described by the redirect to its store, and a small one at the end of any redirects.
        let mut response = self.send(self.agent.head(&url).config().max_redirects(0).build(), &what)?;
        if response.status().is_redirection() && header(&response, "x-linked-size").is_none() {
            response = self.send(self.agent.head(&url), &what)?;
        }
        let either = |linked, plain| header(&response, linked).or_else(|| header(&response, plain));
        let etag = either("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        match (
            etag.filter(|etag| is_id(etag)),
            either("x-linked-size", "content-length").and_then(|size| size.parse().ok()),
        ) {
            (Some(etag), Some(size)) => Ok(Remote { url, etag: etag.to_owned(), size }),
            _ => Err(self.malformed(&format!("ETag and size of {file}"))),
        }
    }

    fn fetch(&self, commit: &str, file: &str, snapshot: &Path) -> Result<()> {
        let remote = self.retry(|| 0, || self.describe(commit, file))?;
        let (link, blob) = (snapshot.join(file), self.repository.folder.join("blobs").join(&remote.etag));
        let is_whole = |path: &Path| {
            let is_sound =
                || File::open(path).and_then(|mut file| digest_of(&mut file)).is_ok_and(|sum| remote.matches(sum));
            path.metadata().is_ok_and(|metadata| metadata.len() == remote.size) && (!self.verify || is_sound())
        };
        let _locked = self.lock(&remote.etag)?;
        if is_whole(&link) {
            return Ok(());
        }
        if !is_whole(&blob) {
            let partial = blob.with_extension("incomplete");
            let len = || partial.metadata().map_or(0, |metadata| metadata.len());
            self.retry(len, || self.transfer(file, &remote, &partial))?;
            fs::rename(&partial, &blob).map_err(|cause| unwritten(&blob, &cause))?;
        }
        let relative = Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(&remote.etag);
        create_parent(&link).and_then(|()| place(&blob, &relative, &link)).map_err(|cause| unwritten(&link, &cause))
    }

    /// Brings `partial` up to the whole file, and checks it.
    fn transfer(&self, file: &str, remote: &Remote, partial: &Path) -> Result<(), Failure> {
        let disk = |cause: io::Error| unwritten(partial, &cause);
        let open = || File::options().read(true).write(true).create(true).truncate(false).open(partial);
        let mut output = create_parent(partial).and_then(|()| open()).map_err(disk)?;
        let mut done = Some(output.metadata().map_err(disk)?.len()).filter(|&len| len <= remote.size).unwrap_or(0);
        let mut body: Box<dyn Read> = Box::new(io::empty());
        if done < remote.size {
            let request = self.agent.get(&remote.url);
            let request = if done > 0 { request.header("Range", format!("bytes={done}-")) } else { request };
            let response = self.send(request, &format!("{file} of {}", self.name.repository))?;
            let start =
                header(&response, "content-range").and_then(|range| range.split([' ', '-']).nth(1)?.parse().ok());
            if response.status() == 416 || (response.status() == 206 && start.is_some_and(|start: u64| start != done)) {
                output.set_len(0).map_err(disk)?;
                return Err(Failure::Passing(format!("{file} was not sent from byte {done}"), None));
            }
            // A server that ignores the range sends the whole file.
            done = if response.status() == 206 { done } else { 0 };
            body = Box::new(response.into_body().into_reader());
        }
        output.set_len(done).and_then(|()| output.rewind()).map_err(disk)?;

        self.progress.report(file, done, remote.size);
        let (mut digest, mut buffer, kept) = (digest_of(&mut output).map_err(disk)?, vec![0; BUFFER_BYTES], done);
        while done <= remote.size
            && let len @ 1.. =
                body.read(&mut buffer).map_err(|cause| Failure::Passing(format!("{file}: {cause}"), None))?
        {
            output.write_all(&buffer[..len]).map_err(disk)?;
            digest.update(&buffer[..len]);
            done += len as u64;
            self.progress.report(file, done.min(remote.size), remote.size);
        }
        if done < remote.size {
            return Err(Failure::Passing(format!("{file} ended at byte {done} of {}", remote.size), None));
        }
        if done > remote.size || !remote.matches(digest) {
            drop(output);
            fs::remove_file(partial).map_err(disk)?;
            let problem = format!("{file} of {} does not match its checksum", self.name.repository);
            // If some of it came from an earlier attempt, that part may be the bad one.
            return Err(match kept {
                0 => error!(Download, "{problem}, and was discarded; try again, and check any proxy or mirror").into(),
                _ => Failure::Passing(problem, None),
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
fn place(blob: &Path, relative: &Path, link: &Path) -> io::Result<()> {
    let _ = fs::remove_file(link);
    os::symlink(relative, link).or_else(|_| fs::rename(blob, link))
}
