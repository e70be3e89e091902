//! Reads parts of a file without mapping them.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use crate::{Result, error, os};

/// A read past the system's cache starts and ends at multiples of this.
pub(crate) const BLOCK: usize = 4096;

pub(crate) struct Opened {
    file: File,
    path: PathBuf,
    /// The same file, opened at first use for reads past the cache.
    direct: OnceLock<Option<File>>,
}

impl Opened {
    pub fn new(file: File, path: &Path) -> Self {
        Self { file, path: path.to_owned(), direct: OnceLock::new() }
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

    /// Returns how much it read, which is less at the end of the file.
    pub fn read_uncached(&self, offset: usize, buffer: &mut [u8]) -> Option<usize> {
        let direct = self.direct.get_or_init(|| os::reopen_uncached(&self.file)).as_ref()?;
        os::read_at(direct, offset as u64, buffer).ok()
    }
}
