//! Reads parts of a file without mapping them, and notices when the file is overwritten.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use crate::{Error, Result, ensure, error, os};

/// Direct I/O, which bypasses the page cache, must start and end at multiples of this.
pub(crate) const DIRECT_IO_ALIGNMENT: usize = 4096;

pub(crate) struct OpenFile {
    file: File,
    path: PathBuf,
    /// The same file, opened for direct I/O on first use.
    direct: OnceLock<Option<File>>,
    /// The file's size and modification time when it was opened.
    stamp: Stamp,
    has_changed: AtomicBool,
}

/// The metadata by which a write to a file is noticed. Renaming or deleting the file changes neither field, and is
/// harmless.
#[derive(PartialEq, Eq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { len: metadata.len(), modified: metadata.modified().ok() })
    }
}

impl OpenFile {
    pub fn new(file: File, path: &Path) -> io::Result<Self> {
        let stamp = Stamp::of(&file)?;
        Ok(Self { file, path: path.to_owned(), direct: OnceLock::new(), stamp, has_changed: AtomicBool::new(false) })
    }

    /// Fails if the file has changed since it was opened, or if `is_lost` says that a read through its mapping failed.
    pub fn check_unchanged(&self, is_lost: bool) -> Result<()> {
        let stamp = Stamp::of(&self.file).map_err(|cause| Error::io("read", &self.path, &cause))?;
        if stamp != self.stamp {
            self.has_changed.store(true, Ordering::Relaxed);
        }
        let change = if stamp.len < self.stamp.len { "cut short" } else { "changed" };
        ensure!(
            !self.has_changed.load(Ordering::Relaxed),
            Io,
            "{} was {change} while in use; load the model again, and in future replace it by renaming a new file over it",
            self.path.display()
        );
        ensure!(
            !is_lost,
            Io,
            "{} could not be read while in use; check its disk, and load the model again",
            self.path.display()
        );
        Ok(())
    }

    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let path = self.path.display();
        os::read_exact_at(&self.file, offset as u64, buffer).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => error!(Io, "cannot read {path}: it was cut short while in use; restore it"),
            _ => error!(Io, "cannot read {path}: {cause}; check its disk, and try again"),
        })
    }

    pub fn is_cached(&self, offset: usize) -> bool {
        os::is_cached(&self.file, offset as u64)
    }

    /// Reads with direct I/O. Returns the number of bytes read, which falls short at the end of the file.
    pub fn read_uncached(&self, offset: usize, buffer: &mut [u8]) -> Option<usize> {
        let direct = self.direct.get_or_init(|| os::reopen_uncached(&self.file)).as_ref()?;
        os::read_at(direct, offset as u64, buffer).ok()
    }
}
