//! Brings the bytes of one file into its partial file, from where that ends, and verifies its checksum.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::Path,
};

use sha2::{Digest, Sha256};
use tokenmill_core::{Result, error};
use ureq::{Body, http::Response};

use super::{
    BUFFER_BYTES, Client, RemoteFile, create_parent,
    failure::{Failure, header, write_error},
};

/// The largest file that comes in one response, and the size of the ranges in which a larger one is fetched.
#[derive(Clone, Copy)]
pub(super) struct ResponseLimit {
    file_bytes: u64,
    range_bytes: u64,
}

impl ResponseLimit {
    /// The hub's CDN may answer 400 to a request for over 50 GB, but serves such a file in ranges.
    pub const CDN: Self = Self { file_bytes: 50_000_000_000, range_bytes: 1 << 30 };

    /// Where the request that starts at `start` must end, unless it may go to the end of the file.
    fn end(self, start: u64, size: u64) -> Option<u64> {
        (size > self.file_bytes).then(|| size.min(start.saturating_add(self.range_bytes)))
    }
}

impl RemoteFile {
    /// Whether the digest matches the ETag. An ETag that is not a SHA-256 cannot be checked, and passes.
    pub(super) fn matches(&self, digest: Sha256) -> bool {
        let sum: String = digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        self.etag.len() != sum.len() || self.etag.eq_ignore_ascii_case(&sum)
    }
}

/// What has come of a file so far. It outlives a failed attempt, so that nothing is hashed twice.
struct Partial {
    file: File,
    len: u64,
    digest: Sha256,
}

impl Partial {
    fn clear(&mut self) -> io::Result<()> {
        self.len = 0;
        self.digest = Sha256::new();
        self.file.set_len(0).and_then(|()| self.file.rewind())
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.digest.update(bytes);
        self.len += bytes.len() as u64;
        Ok(())
    }
}

/// The byte of the file at which a response to a request from `asked` starts. It is `None` if that is of no use.
pub(super) fn start_of(response: &Response<Body>, asked: u64) -> Option<u64> {
    let given = header(response, "content-range").and_then(|range| range.split([' ', '-']).nth(1)?.parse().ok());
    match response.status().as_u16() {
        416 => None,
        206 => given.is_none_or(|given: u64| given == asked).then_some(asked),
        // A server that ignores the range sends the whole file.
        _ => Some(0),
    }
}

impl Client<'_> {
    /// Downloads the rest of a file into `path`. If that fails its checksum, it is deleted.
    pub(super) fn transfer(&self, file: &str, remote: &RemoteFile, path: &Path) -> Result<()> {
        let disk = |cause: io::Error| write_error(path, &cause);
        let mut kept = None;
        let attempt = || {
            let partial = match &mut kept {
                Some(partial) => partial,
                None => kept.insert(self.open_partial(file, remote, path)?),
            };
            let mut is_resumed = partial.len > 0;
            while partial.len < remote.size {
                is_resumed &= self.receive(file, remote, partial, path)? > 0;
            }
            if partial.len == remote.size && remote.matches(partial.digest.clone()) {
                return Ok(partial.file.sync_all().map_err(disk)?);
            }
            kept = None;
            fs::remove_file(path).map_err(disk)?;
            let problem = format!("{file} of {} does not match its checksum", self.name.repository);
            // If some of it came from an earlier attempt, that part may be the bad one.
            Err(match is_resumed {
                true => Failure::Transient(problem, None),
                false => {
                    error!(Download, "{problem}, and was discarded; try again, and check any proxy or mirror").into()
                }
            })
        };
        self.retry(|| path.metadata().map_or(0, |metadata| metadata.len()), attempt)
    }

    fn open_partial(&self, name: &str, remote: &RemoteFile, path: &Path) -> Result<Partial> {
        let open = || {
            create_parent(path)?;
            let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            let len = Some(file.metadata()?.len()).filter(|&len| len <= remote.size).unwrap_or(0);
            file.set_len(len)?;
            (self.options.on_progress)(name, len, remote.size);
            Ok(Partial { digest: self.digest_of(&mut file)?, file, len })
        };
        let partial = open();
        self.check_cancelled()?;
        partial.map_err(|cause| write_error(path, &cause))
    }

    /// Makes one request, and writes what it brings. Returns the byte at which that started.
    fn receive(&self, file: &str, remote: &RemoteFile, partial: &mut Partial, path: &Path) -> Result<u64, Failure> {
        let disk = |cause: io::Error| write_error(path, &cause);
        let asked = partial.len;
        let end = self.response_limit.end(asked, remote.size);
        let response = self.get(&remote.url, asked, end, &format!("{file} of {}", self.name.repository))?;
        let start = start_of(&response, asked);
        if start != Some(asked) {
            partial.clear().map_err(disk)?;
        }
        let start = start.ok_or_else(|| Failure::Transient(format!("{file} was not sent from byte {asked}"), None))?;
        let end = end.filter(|_| response.status() == 206).unwrap_or(remote.size);

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        while partial.len <= remote.size
            && let len @ 1.. =
                body.read(&mut buffer).map_err(|cause| Failure::Transient(format!("{file}: {cause}"), None))?
        {
            partial.append(&buffer[..len]).map_err(disk)?;
            (self.options.on_progress)(file, partial.len.min(remote.size), remote.size);
            self.check_cancelled()?;
        }
        if partial.len < end {
            return Err(Failure::Transient(format!("{file} ended at byte {} of {}", partial.len, remote.size), None));
        }
        Ok(start)
    }

    /// Hashes a file from its current position to its end. It fails early if the download is cancelled.
    pub(super) fn digest_of(&self, file: &mut File) -> io::Result<Sha256> {
        let mut digest = Sha256::new();
        let mut buffer = vec![0; BUFFER_BYTES];
        while let len @ 1.. = file.read(&mut buffer)? {
            self.check_cancelled().map_err(io::Error::other)?;
            digest.update(&buffer[..len]);
        }
        Ok(digest)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        cell::Cell,
        io::{BufRead, BufReader},
        net::TcpListener,
        sync::mpsc::{self, Receiver},
        thread,
    };

    use super::*;
    use crate::{Options, environment::Environment, name::HubName};

    /// Serves `body` as the hub's CDN does: a request for over `most` bytes gets a 400. Reports where each began.
    fn serve(body: Vec<u8>, most: usize) -> (RemoteFile, Receiver<usize>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let etag = Sha256::digest(&body).iter().map(|byte| format!("{byte:02x}")).collect();
        let url = format!("http://{}/m", listener.local_addr().unwrap());
        let remote = RemoteFile { url, etag, size: body.len() as u64 };
        let (sender, starts) = mpsc::channel();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let lines = Vec::from_iter(lines);
                let range = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
                let (first, last) = range.unwrap_or(("0", ""));
                let first = first.parse().unwrap();
                let part = &body[first..=last.parse().unwrap_or(body.len() - 1)];
                let status = if part.len() > most { 400 } else { range.map_or(200, |_| 206) };
                sender.send(first).unwrap();
                let head =
                    format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", part.len());
                let _ = stream.write_all(&[head.as_bytes(), part].concat());
            }
        });
        (remote, starts)
    }

    /// Downloads into `path`, and cancels once `cancel_at` bytes are there.
    fn transfer(remote: &RemoteFile, path: &Path, response_limit: ResponseLimit, cancel_at: u64) -> Result<()> {
        let done = Cell::new(0);
        let options = Options {
            offline: false,
            on_progress: &|_, bytes, _| done.set(bytes),
            on_warning: &|_| {},
            is_cancelled: &|| done.get() >= cancel_at,
        };
        let environment = Environment::with_endpoint(remote.url.clone(), path.with_file_name("hub"));
        let name = HubName::parse("a/b").unwrap();
        let client = Client { response_limit, variable: |_| None, ..Client::new(&environment, &name, true, &options) };
        client.transfer("m", remote, path)
    }

    fn weights(len: usize) -> Vec<u8> {
        (0..len).map(|index| (index % 251) as u8).collect()
    }

    #[test]
    fn a_file_too_large_for_one_response_comes_in_ranges() {
        let folder = tempfile::tempdir().unwrap();
        let limit = ResponseLimit { file_bytes: 2000, range_bytes: 1000 };
        for (len, expected) in [(2000, &[0][..]), (2001, &[0, 1000, 2000]), (3000, &[0, 1000, 2000])] {
            let (remote, starts) = serve(weights(len), 2000);
            let path = folder.path().join(len.to_string());
            transfer(&remote, &path, limit, u64::MAX).unwrap();
            assert_eq!(Vec::from_iter(starts.try_iter()), expected);
            assert_eq!(fs::read(path).unwrap(), weights(len));
        }
    }

    #[test]
    fn a_cancelled_download_stops_within_a_chunk_and_resumes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("m.incomplete");
        let (remote, starts) = serve(weights(3 * BUFFER_BYTES), usize::MAX);
        let error = transfer(&remote, &path, ResponseLimit::CDN, 1).unwrap_err();
        assert!(error.to_string().contains("was cancelled"), "{error}");
        let kept = path.metadata().unwrap().len() as usize;
        assert!((1..=BUFFER_BYTES).contains(&kept), "{kept}");

        transfer(&remote, &path, ResponseLimit::CDN, u64::MAX).unwrap();
        assert_eq!(Vec::from_iter(starts.try_iter()), [0, kept]);
        assert!(fs::read(path).unwrap() == weights(3 * BUFFER_BYTES));
    }
}
