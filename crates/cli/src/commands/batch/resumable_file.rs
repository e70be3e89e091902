//! A regular output file, which a later run can resume. One process locks it, and appends each record in one write.

use std::{
    cmp::Ordering,
    collections::{HashMap, hash_map},
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    mem,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use same_file::Handle;
use tokenmill::Error;
use tokenmill_core::os::remedy_for_open_files;
use tokenmill_core::{ensure, error};
use tokenmill_models::strip_utf8_bom;
use tokenmill_server::MAX_BODY_BYTES;
use xxhash_rust::xxh3::Xxh3;

use super::{
    fingerprint::hash_all,
    record::{self, StoredRecord},
    request::RecordKey,
};
use crate::{
    failure::{Failure, Outcome},
    output::note,
    permissions::{self, Readers},
};

/// The time between syncs, and so about the most work that a power failure can lose.
const SYNC_EVERY: Duration = Duration::from_secs(5);

/// How long to wait for the lock. A killed process holds it until its memory has been freed, and whatever killed it may
/// start the next run before that.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// What earlier runs wrote.
#[derive(Default)]
pub struct StoredRecords {
    pub by_key: HashMap<RecordKey, StoredRecord>,
    /// The lines that duplicate an earlier one, as when overlapping outputs were concatenated.
    pub repeated: Vec<u64>,
}

pub struct ResumableFile {
    path: PathBuf,
    pub file: File,
    /// Where the last whole record ends.
    len: u64,
    /// The checksum of the first `len` bytes.
    checksum: Box<Xxh3>,
    /// The length of a half-written line after that.
    torn_len: u64,
    lacks_line_feed: bool,
    /// Whether this run created the file, and has not begun its work.
    is_unused: bool,
    synced: Instant,
}

/// On Unix the file is opened to append, so a write leaves no hole even if another program has truncated it. On Windows
/// the lock keeps other programs out, and a file that is opened to append could not be repaired.
fn open_options(readers: Readers) -> OpenOptions {
    let mut options = readers.file_options();
    options.read(true).write(true).append(cfg!(unix));
    options
}

impl ResumableFile {
    /// Creates the file for these readers if there is none, and changes nothing in one that exists.
    pub fn open(path: &Path, readers: Readers) -> Outcome<(Self, StoredRecords)> {
        let mut resumable = Self::open_unread(path, readers)?;
        let records = resumable.read()?;
        Ok((resumable, records))
    }

    /// The same for a file in another format, whose reader must then call [`Self::keep`].
    pub fn open_unread(path: &Path, readers: Readers) -> Outcome<Self> {
        let name = path.display();
        let was_absent = path.symlink_metadata().is_err();
        let file =
            open_options(readers).create(true).truncate(false).open(path).map_err(|cause| cannot_open(path, &cause))?;
        let mut resumable = Self {
            path: path.into(),
            file,
            len: 0,
            checksum: Box::default(),
            torn_len: 0,
            lacks_line_feed: false,
            is_unused: false,
            synced: Instant::now(),
        };
        let started = Instant::now();
        let pause = || {
            thread::sleep(LOCK_TIMEOUT / 100);
            started.elapsed() < LOCK_TIMEOUT
        };
        let is_free = match lock(&resumable.file, pause) {
            // The previous holder of the lock may have replaced the file since it was opened here.
            Ok(()) => {
                resumable.is_unused = was_absent;
                resumable.is_in_place().map_err(|cause| cannot_open(path, &cause))?
            }
            Err(TryLockError::WouldBlock) => false,
            // Where files cannot be locked, a second writer is noticed by what it appends.
            Err(TryLockError::Error(_)) => true,
        };
        ensure!(is_free, Io, "another process is writing to {name}; wait for it, or give each its own --output");
        resumable.is_unused = was_absent;
        if was_absent {
            // Nobody else may open it while the models load. `OutputFile::repair` does this again, and reports a failure.
            let _ = readers.restrict(&resumable.file);
        }
        Ok(resumable)
    }

    /// Takes the first `len` bytes for whole records, and any others for a half-written one.
    pub fn keep(&mut self, len: u64) -> Outcome {
        let mut read = || -> io::Result<()> {
            self.file.rewind()?;
            self.checksum.reset();
            self.len = io::copy(&mut (&self.file).take(len), &mut *self.checksum)?;
            self.torn_len = self.file.metadata()?.len().saturating_sub(self.len);
            Ok(())
        };
        read().map_err(|cause| Error::io("read", &self.path, &cause).into())
    }

    /// Removes a half-written last line, and the lines with these numbers, which must be in order.
    pub fn repair(&mut self, stale: &[u64]) -> Outcome {
        self.is_unused = false;
        self.check_len()?;
        if !stale.is_empty() {
            // Lines are removed by their numbers, so they must be the lines that were read.
            self.check_contents()?;
        }
        self.remove_lines(stale).map_err(|cause| self.failure(&cause))
    }

    pub fn append(&mut self, line: &str) -> Outcome {
        self.check_len()?;
        self.write(line).map_err(|cause| self.failure(&cause))?;
        if self.synced.elapsed() < SYNC_EVERY { Ok(()) } else { self.sync() }
    }

    /// Makes sure that the file holds every record, and nothing else.
    pub fn finish(&mut self) -> Outcome {
        self.sync()?;
        self.check_len()?;
        self.check_contents()
    }

    /// Syncs the file. Some file systems report a full disk only at this point.
    fn sync(&mut self) -> Outcome {
        self.file.sync_data().map_err(|cause| self.failure(&cause))?;
        self.synced = Instant::now();
        let name = self.path.display();
        let is_in_place = self.is_in_place().map_err(|cause| self.failure(&cause))?;
        ensure!(is_in_place, Io, "{name} was moved, replaced or deleted during the run; run it again");
        Ok(())
    }

    fn check_len(&self) -> Outcome {
        let found = self.file.metadata().map_err(|cause| self.failure(&cause))?.len();
        match found.cmp(&(self.len + self.torn_len)) {
            Ordering::Less => Err(self.interference("truncated")),
            Ordering::Greater => Err(self.interference("written to")),
            Ordering::Equal => Ok(()),
        }
    }

    fn check_contents(&mut self) -> Outcome {
        let found = self.file.rewind().and_then(|()| hash_all((&self.file).take(self.len)));
        let found = found.map_err(|cause| Error::io("read", &self.path, &cause))?;
        if found == self.checksum.digest128() { Ok(()) } else { Err(self.interference("changed")) }
    }

    fn interference(&self, verb: &str) -> Failure {
        let name = self.path.display();
        error!(Io, "{name} was {verb} by another program during the run; run the same command again to finish it")
            .into()
    }

    /// Whether the path still leads to the file that is open.
    fn is_in_place(&self) -> io::Result<bool> {
        let own = self.file.try_clone().and_then(Handle::from_file)?;
        match Handle::from_path(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            named => Ok(named? == own),
        }
    }

    fn failure(&self, cause: &io::Error) -> Failure {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        let remedy = match cause.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => "make room",
            _ => remedy_for_open_files(cause).unwrap_or("mend that"),
        };
        let name = self.path.display();
        error!(Io, "cannot write to {name}: {cause}; its records are safe, so {remedy} and run the same command again")
            .into()
    }

    fn read(&mut self) -> Outcome<StoredRecords> {
        let mut reader = BufReader::new(&self.file);
        let mut records = StoredRecords::default();
        let mut bytes = Vec::new();
        for line in 1.. {
            if !next_line(&mut reader, &mut bytes).map_err(|cause| Error::io("read", &self.path, &cause))? {
                break;
            }
            let text = strip_utf8_bom(&bytes);
            let is_ended = bytes.ends_with(b"\n");
            let name = self.path.display();
            let follows_record = !records.by_key.is_empty();
            let is_last = reader.fill_buf().is_ok_and(<[u8]>::is_empty);
            match record::recognize(text, line).filter(|_| is_ended || is_last) {
                Some((key, stored)) => match records.by_key.entry(key) {
                    hash_map::Entry::Vacant(place) => drop(place.insert(stored)),
                    hash_map::Entry::Occupied(_) => records.repeated.push(line),
                },
                None if (is_ended || is_last) && text.trim_ascii().is_empty() => {}
                None if is_last && record::is_torn(text, follows_record) => {
                    self.torn_len = bytes.len() as u64;
                    break;
                }
                None if follows_record => {
                    let remedy = "delete that line, or give another --output";
                    return Err(
                        error!(Io, "line {line} of {name} is not a record of `tokenmill batch`; {remedy}").into()
                    );
                }
                None => {
                    let problem = "exists, and is not the output of `tokenmill batch`";
                    return Err(error!(Io, "{name} {problem}; it was left as it is, so give another --output").into());
                }
            }
            self.len += bytes.len() as u64;
            self.checksum.update(&bytes);
            self.lacks_line_feed = !is_ended;
        }
        Ok(records)
    }

    fn remove_lines(&mut self, stale: &[u64]) -> io::Result<()> {
        if self.torn_len > 0 {
            self.file.set_len(self.len)?;
            self.torn_len = 0;
            note!("Removed a half-written last line from {}.", self.path.display());
        }
        self.file.seek(SeekFrom::Start(self.len))?;
        if self.lacks_line_feed {
            self.write("\n")?;
        }
        if stale.is_empty() { Ok(()) } else { self.replace_without(stale) }
    }

    /// Rewrites the file without the `stale` lines. The copy replaces it only once the copy is complete, synced and locked.
    fn replace_without(&mut self, stale: &[u64]) -> io::Result<()> {
        let target = fs::canonicalize(&self.path)?;
        let folder = target.parent().unwrap_or(&target);
        let create = |path: &Path| open_options(Readers::Owner).create_new(true).open(path);
        let copy = tempfile::Builder::new().prefix(".tokenmill-").make_in(folder, create)?;
        permissions::inherit(copy.as_file(), &self.file.metadata()?)?;
        self.file.rewind()?;
        self.checksum.reset();
        let mut writer = BufWriter::new(copy.as_file());
        let mut stale = stale.iter().peekable();
        for (bytes, line) in BufReader::new(&self.file).split(b'\n').zip(1..) {
            let mut bytes = bytes?;
            if stale.next_if_eq(&&line).is_none() {
                bytes.push(b'\n');
                writer.write_all(&bytes)?;
                self.checksum.update(&bytes);
            }
        }
        writer.into_inner()?.sync_data()?;
        // This fails only where no file can be locked.
        let _ = copy.as_file().try_lock();
        let (copy, place) = copy.into_parts();
        let old = mem::replace(&mut self.file, copy);
        // The old file stays locked until it is gone, except where an open file cannot be replaced, as on FAT under Windows.
        fs::rename(&place, &target).or_else(|_| {
            drop(old);
            fs::rename(&place, &target)
        })?;
        self.len = self.file.stream_position()?;
        Ok(())
    }

    fn write(&mut self, line: &str) -> io::Result<()> {
        // A partial write is truncated away. If that fails too, the next run removes it.
        self.file.write_all(line.as_bytes()).inspect_err(|_| drop(self.file.set_len(self.len)))?;
        self.len += line.len() as u64;
        self.checksum.update(line.as_bytes());
        Ok(())
    }
}

/// A job that is rejected at the start leaves no empty output behind.
impl Drop for ResumableFile {
    fn drop(&mut self) {
        let is_empty = |metadata: io::Result<fs::Metadata>| metadata.is_ok_and(|metadata| metadata.len() == 0);
        // If the files cannot be compared, as when too many are open, it is enough that the one at the path is empty too.
        let is_ours = || self.is_in_place().unwrap_or_else(|_| is_empty(self.path.metadata()));
        if self.is_unused && is_empty(self.file.metadata()) && is_ours() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub fn cannot_open(path: &Path, cause: &io::Error) -> Error {
    let remedy = remedy_for_open_files(cause).unwrap_or("give another --output");
    error!(Io, "cannot open {}: {cause}; {remedy}", path.display())
}

/// Locks a file. While another process holds the lock, `pause` waits and returns whether to try again.
fn lock(file: &File, mut pause: impl FnMut() -> bool) -> Result<(), TryLockError> {
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if pause() => {}
            outcome => return outcome,
        }
    }
}

/// A record can have any length, but a file that is something else must not be read into memory whole.
fn next_line(reader: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<bool> {
    bytes.clear();
    reader.take(MAX_BODY_BYTES as u64).read_until(b'\n', bytes)?;
    if !bytes.ends_with(b"\n") && record::begins_as_record(bytes) {
        reader.read_until(b'\n', bytes)?;
    }
    Ok(!bytes.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_counts_towards_the_length_that_is_kept() {
        let named = tempfile::NamedTempFile::new().unwrap();
        fs::write(named.path(), "\u{feff}\n").unwrap();
        let Ok((mut file, _)) = ResumableFile::open(named.path(), Readers::Owner) else { panic!("it was refused") };
        assert_eq!(file.len, 4);
        assert!(file.finish().is_ok());
    }

    #[test]
    fn a_lock_is_taken_once_its_holder_has_gone() {
        let named = tempfile::NamedTempFile::new().unwrap();
        let [holder, file] = [(); 2].map(|()| named.reopen().unwrap());
        holder.lock().unwrap();
        assert!(matches!(lock(&file, || false), Err(TryLockError::WouldBlock)));
        assert!(lock(&file, || holder.unlock().is_ok()).is_ok());
    }
}
