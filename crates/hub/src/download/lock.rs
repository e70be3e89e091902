//! File locks, so that only one process downloads a blob, and none waits forever on a process that is frozen.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use tokenmill_core::{Result, error};

use super::failure::{POLL_INTERVAL, check_cancelled, write_error};

/// How long another process may hold a lock without writing anything.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// A shorter wait gets no warning.
const QUIET_WAIT: Duration = Duration::from_secs(1);

/// The locks of one repository. They are the ones that the hub's other clients take.
pub(super) struct Locks<'a> {
    pub folder: PathBuf,
    pub blobs: PathBuf,
    pub stall_timeout: Duration,
    pub on_warning: &'a dyn Fn(&str),
    pub is_cancelled: &'a dyn Fn() -> bool,
}

/// A lock that is held. It ends with the process, however that ends.
pub(super) struct Lock {
    _file: File,
    /// The file that only the holder may write. It is renamed once it is whole.
    pub partial: PathBuf,
}

impl Locks<'_> {
    /// Locks the blob `name`, which messages call `what`.
    ///
    /// If the holder has stalled, this takes `NAME.1` instead, and so on. Each has its own partial file, so the holder
    /// damages nothing if it goes on later.
    pub fn take(&self, name: &str, what: &str) -> Result<Lock> {
        let mut stem = name.to_owned();
        let mut stalled = 0;
        loop {
            let path = self.folder.join(format!("{stem}.lock"));
            let file = fs::create_dir_all(&self.folder).and_then(|()| File::create(&path));
            let file = file.map_err(|cause| write_error(&path, &cause))?;
            if self.wait(&file, &path, name, what)? {
                return Ok(Lock { _file: file, partial: self.blobs.join(format!("{stem}.incomplete")) });
            }
            (self.on_warning)(&format!(
                "the process that holds {} has written nothing for {} s; no longer waiting for it",
                path.display(),
                self.stall_timeout.as_secs()
            ));
            stalled += 1;
            stem = format!("{name}.{stalled}");
        }
    }

    /// Waits for as long as the download goes on. Returns whether it got the lock.
    fn wait(&self, file: &File, path: &Path, name: &str, what: &str) -> Result<bool> {
        let started = Instant::now();
        let mut written = 0;
        let mut changed = started;
        let mut has_warned = false;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(true),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(cause)) => {
                    let remedy = "set HF_HOME to a folder on a file system that has locks";
                    return Err(error!(Io, "cannot lock {}: {cause}; {remedy}", path.display()));
                }
            }
            check_cancelled(what, self.is_cancelled)?;
            let now_written = self.written(name);
            if now_written != written {
                written = now_written;
                changed = Instant::now();
            } else if changed.elapsed() >= self.stall_timeout {
                return Ok(false);
            }
            if !has_warned && started.elapsed() >= QUIET_WAIT {
                (self.on_warning)(&format!("waiting for another process that is downloading {what}"));
                has_warned = true;
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// The size of a blob's partial files. Clients name them in different ways, but all start with the blob's name.
    fn written(&self, name: &str) -> u64 {
        let entries = self.blobs.read_dir().into_iter().flatten().flatten();
        let partial = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(name));
        partial.filter_map(|entry| Some(entry.path().metadata().ok()?.len())).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stalled_holder_is_passed_with_a_warning_and_keeps_its_own_partial_file() {
        let folder = tempfile::tempdir().unwrap();
        let (sender, said) = mpsc::channel();
        let on_warning = move |warning: &str| sender.send(warning.to_owned()).unwrap();
        let path = folder.path();
        let locks = Locks {
            folder: path.join("locks"),
            blobs: path.into(),
            stall_timeout: POLL_INTERVAL,
            on_warning: &on_warning,
            is_cancelled: &|| false,
        };
        let take = || locks.take("abc", "weights").unwrap();

        let frozen = take();
        let second = take();
        assert_eq!([&frozen.partial, &second.partial], [&path.join("abc.incomplete"), &path.join("abc.1.incomplete")]);
        assert!(said.try_iter().any(|warning| warning.contains("abc.lock has written nothing")));
        let cancelled = Locks { folder: path.join("locks"), blobs: path.into(), is_cancelled: &|| true, ..locks };
        assert!(cancelled.take("abc", "weights").is_err_and(|error| error.to_string().contains("was cancelled")));
        drop(frozen);
        assert_eq!(take().partial, path.join("abc.incomplete"));

        for (name, len) in [("abc.incomplete", 1), ("abc.1f2e3d4c.incomplete", 20), ("def.incomplete", 300)] {
            fs::write(path.join(name), vec![0; len]).unwrap();
        }
        assert_eq!(locks.written("abc"), 21);
    }
}
