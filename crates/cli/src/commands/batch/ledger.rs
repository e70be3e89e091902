//! The output file. One process holds it at a time, and each record is appended in one write.

use std::{
    collections::{HashMap, hash_map},
    fs::{self, File, TryLockError},
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    mem,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use same_file::Handle;
use tokenmill::Error;
use tokenmill_core::{ensure, error};

use super::{
    input::BOM,
    record::{self, Held},
    request::Key,
};
use crate::{
    Failure, Outcome,
    output::{self, note},
    server::MAX_BYTES,
};

/// About as much work as a loss of power can undo.
const SYNC_EVERY: Duration = Duration::from_secs(5);

/// A process that was killed holds its lock until its memory has been freed, and not every killer waits for that.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// What earlier runs wrote.
#[derive(Default)]
pub struct Records {
    pub by_key: HashMap<Key, Held>,
    /// The lines that repeat an earlier one, as when outputs that overlap were joined.
    pub repeated: Vec<u64>,
}

pub struct Ledger {
    pub name: String,
    sink: Sink,
}

enum Sink {
    Stdout,
    /// A pipe or a device, which cannot be read back.
    Stream(File),
    File(Kept),
}

struct Kept {
    path: PathBuf,
    file: File,
    /// Where the last whole record ends.
    len: u64,
    lacks_line_feed: bool,
    synced: Instant,
}

impl Ledger {
    /// Creates the file if there is none, and changes nothing in one that exists.
    pub fn open(path: Option<&Path>) -> Outcome<(Self, Records)> {
        let Some(path) = path else {
            return Ok((Self { name: "stdout".into(), sink: Sink::Stdout }, Records::default()));
        };
        let name = path.display().to_string();
        let failed = |cause| error!(Io, "cannot open {name}: {cause}; give another --output");
        if fs::metadata(path).is_ok_and(|about| !about.is_file()) {
            let sink = Sink::Stream(File::options().write(true).open(path).map_err(failed)?);
            return Ok((Self { name, sink }, Records::default()));
        }
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path).map_err(failed)?;
        let mut kept = Kept { path: path.into(), file, len: 0, lacks_line_feed: false, synced: Instant::now() };
        let started = Instant::now();
        let pause = || {
            thread::sleep(LOCK_PATIENCE / 100);
            started.elapsed() < LOCK_PATIENCE
        };
        let is_free = match lock(&kept.file, pause) {
            // The process that held it may have put another file in its place since it was opened.
            Ok(()) => kept.is_in_place(),
            Err(TryLockError::WouldBlock) => false,
            Err(TryLockError::Error(cause)) => {
                note!("warning: cannot lock {name} ({cause}); make sure that no other process writes to it");
                true
            }
        };
        ensure!(is_free, Io, "another process is writing to {name}; wait for it, or give each its own --output");
        let records = kept.read()?;
        Ok((Self { name, sink: Sink::File(kept) }, records))
    }

    /// Removes a half-written last line, and the lines with these numbers, which must be in order.
    pub fn repair(&mut self, stale: &[u64]) -> Outcome {
        let Sink::File(kept) = &mut self.sink else { return Ok(()) };
        kept.repair(stale).map_err(|cause| kept.failure(&cause))
    }

    pub fn append(&mut self, line: &str) -> Outcome {
        match &mut self.sink {
            Sink::Stdout => output::print(line),
            Sink::Stream(stream) => stream.write_all(line.as_bytes()).map_err(|cause| match cause.kind() {
                io::ErrorKind::BrokenPipe => Failure::Output(cause),
                _ => error!(Io, "cannot write to {}: {cause}; give another --output", self.name).into(),
            }),
            Sink::File(kept) => {
                kept.append(line).map_err(|cause| kept.failure(&cause))?;
                if kept.synced.elapsed() < SYNC_EVERY { Ok(()) } else { self.sync() }
            }
        }
    }

    /// Some file systems report a full disk only here.
    pub fn sync(&mut self) -> Outcome {
        let Sink::File(kept) = &mut self.sink else { return Ok(()) };
        kept.file.sync_data().map_err(|cause| kept.failure(&cause))?;
        kept.synced = Instant::now();
        ensure!(kept.is_in_place(), Io, "{} was moved, replaced or deleted during the run; run it again", self.name);
        Ok(())
    }
}

impl Kept {
    fn is_in_place(&self) -> bool {
        let own = self.file.try_clone().and_then(Handle::from_file);
        matches!((own, Handle::from_path(&self.path)), (Ok(own), Ok(named)) if own == named)
    }

    fn failure(&self, cause: &io::Error) -> Failure {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        let remedy =
            if matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge) { "make room" } else { "mend that" };
        let name = self.path.display();
        error!(Io, "cannot write to {name}: {cause}; its records are safe, so {remedy} and run the same command again")
            .into()
    }

    fn read(&mut self) -> Outcome<Records> {
        let (mut reader, mut records, mut bytes) = (BufReader::new(&self.file), Records::default(), Vec::new());
        for line in 1.. {
            if !next_line(&mut reader, &mut bytes).map_err(|cause| Error::io("read", &self.path, &cause))? {
                break;
            }
            let (text, is_ended) = (bytes.strip_prefix(BOM).unwrap_or(&bytes), bytes.ends_with(b"\n"));
            let (name, follows_record) = (self.path.display(), !records.by_key.is_empty());
            let is_last = reader.fill_buf().is_ok_and(<[u8]>::is_empty);
            match record::recognize(text, line).filter(|_| is_ended || is_last) {
                Some((key, held)) => match records.by_key.entry(key) {
                    hash_map::Entry::Vacant(place) => drop(place.insert(held)),
                    hash_map::Entry::Occupied(_) => records.repeated.push(line),
                },
                None if (is_ended || is_last) && text.trim_ascii().is_empty() => {}
                None if is_last && record::is_torn(text, follows_record) => break,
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
            (self.len, self.lacks_line_feed) = (self.len + bytes.len() as u64, !is_ended);
        }
        Ok(records)
    }

    fn repair(&mut self, stale: &[u64]) -> io::Result<()> {
        if self.file.metadata()?.len() > self.len {
            self.file.set_len(self.len)?;
            note!("Removed a half-written last line from {}.", self.path.display());
        }
        self.file.seek(SeekFrom::Start(self.len))?;
        if self.lacks_line_feed {
            self.append("\n")?;
        }
        if stale.is_empty() { Ok(()) } else { self.replace_without(stale) }
    }

    /// A copy takes the file's place only once it is whole, on the disk, and locked.
    fn replace_without(&mut self, stale: &[u64]) -> io::Result<()> {
        let target = fs::canonicalize(&self.path)?;
        let folder = target.parent().unwrap_or(&target);
        let copy = tempfile::Builder::new().prefix(".tokenmill-").make_in(folder, |path| File::create_new(path))?;
        copy.as_file().set_permissions(self.file.metadata()?.permissions())?;
        self.file.rewind()?;
        let (mut writer, mut stale) = (BufWriter::new(copy.as_file()), stale.iter().peekable());
        for (bytes, line) in BufReader::new(&self.file).split(b'\n').zip(1..) {
            let bytes = bytes?;
            if stale.next_if_eq(&&line).is_none() {
                writer.write_all(&bytes).and_then(|()| writer.write_all(b"\n"))?;
            }
        }
        writer.into_inner()?.sync_data()?;
        // If files cannot be locked here, that has been said.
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

    fn append(&mut self, line: &str) -> io::Result<()> {
        // If even the cut fails, the next run makes it.
        self.file.write_all(line.as_bytes()).inspect_err(|_| drop(self.file.set_len(self.len)))?;
        self.len += line.len() as u64;
        Ok(())
    }
}

/// While another holds the file, `pause` waits and says whether to try again.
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
    reader.take(MAX_BYTES as u64).read_until(b'\n', bytes)?;
    if !bytes.ends_with(b"\n") && record::begins_as_record(bytes) {
        reader.read_until(b'\n', bytes)?;
    }
    Ok(!bytes.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_is_taken_once_its_holder_has_gone() {
        let named = tempfile::NamedTempFile::new().unwrap();
        let [holder, file] = [(); 2].map(|()| named.reopen().unwrap());
        holder.lock().unwrap();
        assert!(matches!(lock(&file, || false), Err(TryLockError::WouldBlock)));
        assert!(lock(&file, || holder.unlock().is_ok()).is_ok());
    }
}
