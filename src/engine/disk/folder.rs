//! The cache folder, which several models and processes may share. It holds one file per page or slot, named by its key.
//!
//! An entry is `TMKV`, the format's version (u32), the key (32 bytes), the XXH3-128 of the page, and the page. Numbers
//! are little-endian. A file's modification time is when it was last used. Files with other names are left alone.
//! Pages tell what was said, so only their owner may read them.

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
pub(super) const LEDGER: &str = "tokenmill.lock";
pub(super) const PARTIAL: &str = "tokenmill.partial";

/// How long to wait for the lock. A writer holds it for one entry, which takes milliseconds.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(1);

pub(super) struct Folder {
    path: PathBuf,
    limit: u64,
    /// Whether the last wait for the lock was in vain. If so, the lock is only tried until it is found free.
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
    /// A path that cannot be a cache is an error. A failure that may pass, such as a full disk, comes with the folder.
    pub fn open(path: &Path, limit: u64, largest: usize) -> Result<(Self, Option<Error>)> {
        let folder = Self { path: path.to_owned(), limit, is_locked_out: false.into() };
        ensure!(
            entry_bytes(largest) <= limit,
            InvalidInput,
            "a cache size of {limit} bytes is less than one entry of this model, which takes {}; raise it",
            entry_bytes(largest)
        );
        let count = folder.lock().and_then(|mut ledger| record(&mut ledger, folder.evict(limit, None)?));
        let Err(cause) = count else { return Ok((folder, None)) };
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
        let partial = self.path.join(PARTIAL);
        let write = || {
            let (mut ledger, mut count) = (self.lock()?, [0; 8]);
            let mut total = ledger.read_exact(&mut count).map_or(u64::MAX, |()| u64::from_le_bytes(count));
            let room = self.limit - entry_bytes(page.len());
            if total > room {
                // Some more is freed than is needed, so that the next few writes need no listing.
                total = self.evict(room - room / 32, Some(time))?;
            }
            if total > room {
                return record(&mut ledger, total);
            }
            // A crash from here on leaves the ledger too high, which only brings the next listing forward.
            record(&mut ledger, total + entry_bytes(page.len()))?;
            let _ = fs::remove_file(&partial);
            let mut file = os::private_file().create_new(true).open(&partial)?;
            let written = file.write_all(&header(key, page)).and_then(|()| file.write_all(page));
            let written =
                written.and_then(|()| file.set_modified(time)).and_then(|()| fs::rename(&partial, self.entry(key)));
            written.inspect_err(|_| drop(fs::remove_file(&partial)))
        };
        write().map_err(|cause| Error::io("write to the cache in", &self.path, &cause))
    }

    fn lock(&self) -> io::Result<File> {
        os::private_folder(&self.path)?;
        let path = self.path.join(LEDGER);
        // Writing through a link would damage another file, and reading a pipe would block.
        if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            let problem = format!("its {LEDGER} is not a regular file; remove that");
            return Err(io::Error::new(ErrorKind::AlreadyExists, problem));
        }
        let ledger = os::private_file().create(true).open(path)?;
        self.wait_for_lock(&ledger, || thread::sleep(LOCK_POLL)).map(|()| ledger)
    }

    fn wait_for_lock(&self, ledger: &File, mut pause: impl FnMut()) -> io::Result<()> {
        let (started, may_wait) = (Instant::now(), !self.is_locked_out.load(Ordering::Relaxed));
        let mut outcome = ledger.try_lock();
        while matches!(outcome, Err(TryLockError::WouldBlock)) && may_wait && started.elapsed() < LOCK_PATIENCE {
            pause();
            outcome = ledger.try_lock();
        }
        self.is_locked_out.store(outcome.is_err(), Ordering::Relaxed);
        outcome.map_err(|cause| match cause {
            TryLockError::WouldBlock => {
                io::Error::other(format!("another process has held its {LEDGER} for over {LOCK_PATIENCE:?}"))
            }
            TryLockError::Error(cause) => io::Error::other(format!("its {LEDGER} cannot be locked: {cause}")),
        })
    }

    /// Removes the longest unused entries, but none used since `spare`, until the rest fit. Returns their size.
    fn evict(&self, room: u64, spare: Option<SystemTime>) -> io::Result<u64> {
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
            if total > room && (spare.is_none() || used < spare) && fs::remove_file(path).is_ok() {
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

fn record(ledger: &mut File, total: u64) -> io::Result<()> {
    ledger.rewind()?;
    ledger.write_all(&total.to_le_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lock_is_waited_for_once_and_again_only_after_it_was_free() {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, _) = Folder::open(scratch.path(), 1000, 10).unwrap();
        let [holder, ledger] = [(); 2].map(|()| File::open(scratch.path().join(LEDGER)).unwrap());
        holder.lock().unwrap();
        let failure = folder.write(&[1; 32], SystemTime::now(), b"page").unwrap_err();
        assert!(failure.to_string().contains("another process has held its tokenmill.lock"));
        assert!(folder.wait_for_lock(&ledger, || panic!("it waited again")).is_err());

        holder.unlock().unwrap();
        folder.write(&[1; 32], SystemTime::now(), b"page").unwrap();
        holder.lock().unwrap();
        folder.wait_for_lock(&ledger, || holder.unlock().unwrap()).unwrap();
    }
}
