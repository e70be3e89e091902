//! The cache folder, which several models and processes may share. It holds one file per page or slot, named by its
//! key.
//!
//! An entry is `TMKV`, the format's version (u32), the key (32 bytes), the XXH3-128 of the page, and the page. Numbers
//! are little-endian. A file's modification time is when it was last used. Files with other names are left alone.
//! Prompts can be recovered from KV pages, so only their owner may read the files.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant, SystemTime},
};

use tokenmill_core::{Error, Result, ensure, os};
use xxhash_rust::xxh3::xxh3_128;

pub(super) type Key = [u8; 32];

const VERSION: u32 = 1;
const HEADER_BYTES: usize = 56;

/// Writers lock this file. It holds the size of all the entries as a u64, which saves listing them for each write.
pub(super) const LOCK_FILE: &str = "tokenmill.lock";

/// An entry is written under this name, and then renamed.
pub(super) const PARTIAL_FILE: &str = "tokenmill.partial";

/// How long to wait for the lock. A writer holds it for one entry, which takes milliseconds.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(1);

pub(super) struct Folder {
    path: PathBuf,
    limit: u64,
    /// Whether the last wait for the lock timed out. If so, writers try it without waiting, until it is found free.
    is_locked_out: AtomicBool,
}

fn entry_bytes(page_bytes: usize) -> u64 {
    (HEADER_BYTES + page_bytes) as u64
}

fn header(key: &Key, page: &[u8]) -> Vec<u8> {
    [b"TMKV", &VERSION.to_le_bytes()[..], key, &xxh3_128(page).to_le_bytes()].concat()
}

impl Folder {
    /// `largest` is the size of the largest page that will be written.
    ///
    /// A path that cannot be a cache is an error. A transient failure, such as a full disk, is returned with the
    /// folder.
    pub fn open(path: &Path, limit: u64, largest: usize) -> Result<(Self, Option<Error>)> {
        let folder = Self { path: path.to_owned(), limit, is_locked_out: false.into() };
        ensure!(
            entry_bytes(largest) <= limit,
            InvalidInput,
            "a cache size of {limit} bytes is less than one entry of this model, which takes {}; raise it",
            entry_bytes(largest)
        );
        let counted = folder.lock().and_then(|mut lock_file| write_total(&mut lock_file, folder.evict(limit, None)?));
        let Err(cause) = counted else { return Ok((folder, None)) };
        let failure = Error::io("keep a cache in", path, &cause);
        if is_wrong_path(&cause) { Err(failure) } else { Ok((folder, Some(failure))) }
    }

    pub fn entry(&self, key: &Key) -> PathBuf {
        self.path.join(key.iter().map(|byte| format!("{byte:02x}")).collect::<String>() + ".kv")
    }

    /// Opens an entry, unless it has the wrong size, or is something that would block, such as a pipe.
    pub fn open_entry(&self, key: &Key, len: usize) -> Option<File> {
        let path = self.entry(key);
        path.symlink_metadata().ok().filter(|found| found.is_file() && found.len() == entry_bytes(len))?;
        os::private_file().open(path).ok()
    }

    /// Reads a page into `buffer`. An entry that is damaged, or is not what its name says, is removed.
    pub fn read<'a>(&self, key: &Key, len: usize, buffer: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        buffer.resize(HEADER_BYTES + len, 0);
        let is_whole = self.open_entry(key, len)?.read_exact(buffer).is_ok();
        let (found, page) = buffer.split_at(HEADER_BYTES);
        if is_whole && found == header(key, page) {
            return Some(page);
        }
        let _ = fs::remove_file(self.entry(key));
        None
    }

    /// Marks an entry as used at `time`, and returns whether there is one.
    pub fn refresh(&self, key: &Key, len: usize, time: SystemTime) -> bool {
        let Some(file) = self.open_entry(key, len) else { return false };
        if file.metadata().and_then(|found| found.modified()).is_ok_and(|used| used < time) {
            let _ = file.set_modified(time);
        }
        true
    }

    /// Adds an entry that was last used at `time`, unless the folder is full of newer ones.
    pub fn write(&self, key: &Key, time: SystemTime, page: &[u8]) -> Result<()> {
        self.write_locked(key, time, page).map_err(|cause| Error::io("write to the cache in", &self.path, &cause))
    }

    fn write_locked(&self, key: &Key, time: SystemTime, page: &[u8]) -> io::Result<()> {
        let mut lock_file = self.lock()?;
        // If the total is unknown, the entries are listed.
        let mut total = read_total(&mut lock_file).unwrap_or(u64::MAX);
        let room = self.limit - entry_bytes(page.len());
        if total > room {
            // Some more is freed than is needed, so that the next few writes need no listing.
            total = self.evict(room - room / 32, Some(time))?;
        }
        if total > room {
            return write_total(&mut lock_file, total);
        }
        // A crash from here on leaves the total too high, which only brings the next listing forward.
        write_total(&mut lock_file, total + entry_bytes(page.len()))?;

        let partial = self.path.join(PARTIAL_FILE);
        let _ = fs::remove_file(&partial);
        let mut file = os::private_file().create_new(true).open(&partial)?;
        let mut write_and_rename = || {
            file.write_all(&header(key, page))?;
            file.write_all(page)?;
            file.set_modified(time)?;
            fs::rename(&partial, self.entry(key))
        };
        write_and_rename().inspect_err(|_| drop(fs::remove_file(&partial)))
    }

    fn lock(&self) -> io::Result<File> {
        os::private_folder(&self.path)?;
        let path = self.path.join(LOCK_FILE);
        // Writing through a link would damage another file, and reading a pipe would block.
        if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            let problem = format!("its {LOCK_FILE} is not a regular file; remove that");
            return Err(io::Error::new(ErrorKind::AlreadyExists, problem));
        }
        let lock_file = os::private_file().create(true).open(path)?;
        self.wait_for_lock(&lock_file, || thread::sleep(LOCK_POLL)).map(|()| lock_file)
    }

    fn wait_for_lock(&self, lock_file: &File, mut pause: impl FnMut()) -> io::Result<()> {
        let started = Instant::now();
        let may_wait = !self.is_locked_out.load(Ordering::Relaxed);
        let mut outcome = lock_file.try_lock();
        while matches!(outcome, Err(TryLockError::WouldBlock)) && may_wait && started.elapsed() < LOCK_TIMEOUT {
            pause();
            outcome = lock_file.try_lock();
        }
        self.is_locked_out.store(outcome.is_err(), Ordering::Relaxed);
        outcome.map_err(|cause| match cause {
            TryLockError::WouldBlock => {
                io::Error::other(format!("another process has held its {LOCK_FILE} for over {LOCK_TIMEOUT:?}"))
            }
            TryLockError::Error(cause) => io::Error::other(format!("its {LOCK_FILE} cannot be locked: {cause}")),
        })
    }

    /// Removes the least recently used entries until the rest fit `room`, and returns the size of the rest. Entries
    /// that were used at or after `keep_since` stay.
    fn evict(&self, room: u64, keep_since: Option<SystemTime>) -> io::Result<u64> {
        let is_ours = |name: &str| {
            name.strip_suffix(".kv")
                .is_some_and(|key| key.len() == 64 && key.bytes().all(|digit| digit.is_ascii_hexdigit()))
        };
        let describe = |entry: fs::DirEntry| {
            let found = entry.metadata().ok().filter(|_| entry.file_name().to_str().is_some_and(is_ours))?;
            // A time in the future comes from a clock that was wrong, and must not protect an entry for ever.
            let used = found.modified().ok().filter(|&used| used <= SystemTime::now());
            Some((used, found.len(), entry.path()))
        };
        let mut entries: Vec<_> = self.path.read_dir()?.flatten().filter_map(describe).collect();
        entries.sort();
        let mut total = entries.iter().map(|(_, len, _)| len).sum();
        for (used, len, path) in entries {
            if total > room && (keep_since.is_none() || used < keep_since) && fs::remove_file(path).is_ok() {
                total -= len;
            }
        }
        Ok(total)
    }
}

/// Whether the user must name another folder, or change this one.
fn is_wrong_path(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::AlreadyExists
            | ErrorKind::InvalidFilename
            | ErrorKind::InvalidInput
            | ErrorKind::NotADirectory
            | ErrorKind::NotFound
            | ErrorKind::PermissionDenied
            | ErrorKind::ReadOnlyFilesystem
    )
}

fn read_total(lock_file: &mut File) -> io::Result<u64> {
    let mut bytes = [0; 8];
    lock_file.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

fn write_total(lock_file: &mut File, total: u64) -> io::Result<()> {
    lock_file.rewind()?;
    lock_file.write_all(&total.to_le_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lock_is_waited_for_once_and_again_only_after_it_was_free() {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, _) = Folder::open(scratch.path(), 1000, 10).unwrap();
        let holder = File::open(scratch.path().join(LOCK_FILE)).unwrap();
        let lock_file = File::open(scratch.path().join(LOCK_FILE)).unwrap();
        holder.lock().unwrap();
        let failure = folder.write(&[1; 32], SystemTime::now(), b"page").unwrap_err();
        assert!(failure.to_string().contains("another process has held its tokenmill.lock"));
        assert!(folder.wait_for_lock(&lock_file, || panic!("it waited again")).is_err());

        holder.unlock().unwrap();
        folder.write(&[1; 32], SystemTime::now(), b"page").unwrap();
        holder.lock().unwrap();
        folder.wait_for_lock(&lock_file, || holder.unlock().unwrap()).unwrap();
    }
}
