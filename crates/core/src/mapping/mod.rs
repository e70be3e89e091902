//! Read-only bytes that are shared without copying, usually a mapped file.
#![allow(unsafe_code)]

mod footprint;
mod sigbus;

use std::{
    fmt,
    fs::File,
    ops::{Deref, Range},
    path::Path,
    sync::Arc,
};

use memmap2::Mmap;

use crate::{
    Error, Result, ensure,
    opened::{DIRECT_IO_ALIGNMENT, OpenFile},
    os,
};
pub use footprint::physical_footprint;
use sigbus::Registration;
pub use sigbus::handle_sigbus;

enum Storage {
    /// The registration comes first, so that it is dropped before the mapping.
    Mapped(Registration, Mmap, OpenFile),
    Owned(Vec<u8>),
}

/// A range of a mapped file or of a shared buffer. Clones and slices refer to the same memory.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

/// A handle to a memory-mapped file. Two handles are equal if they refer to the same mapping.
#[derive(Clone)]
pub struct MappedFile(Arc<Storage>);

impl MappedFile {
    /// Fails if the file's size or modification time has ever been seen to differ from those that it was mapped with,
    /// or if a read through the mapping has failed.
    pub fn check_unchanged(&self) -> Result<()> {
        match &*self.0 {
            Storage::Mapped(registration, _, file) => file.check_unchanged(registration.is_lost()),
            Storage::Owned(_) => Ok(()),
        }
    }
}

impl PartialEq for MappedFile {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Bytes {
    /// Maps a whole file.
    pub fn map(path: &Path) -> Result<Self> {
        let fail = |cause| Error::io("read", path, &cause);
        // Opening a pipe would block, so the kind of file is checked first.
        let metadata = path.metadata().map_err(fail)?;
        ensure!(metadata.is_file(), Io, "{} is not a regular file; give the path of a model file", path.display());
        if metadata.len() == 0 {
            return Ok(Vec::new().into());
        }
        let file = File::open(path).map_err(fail)?;
        // SAFETY: the mapping is read-only, and is sound while no other process rewrites or shortens the file. That
        // cannot be enforced; it is a documented condition of loading a model, and downloads replace files by renaming.
        let mapping = unsafe { Mmap::map(&file) }.map_err(fail)?;
        let opened = OpenFile::new(file, path).map_err(fail)?;
        Ok(Self {
            range: 0..mapping.len(),
            storage: Arc::new(Storage::Mapped(Registration::new(&mapping), mapping, opened)),
        })
    }

    /// The file that these bytes are mapped from, unless they are a buffer.
    pub fn file(&self) -> Option<MappedFile> {
        matches!(*self.storage, Storage::Mapped(..)).then(|| MappedFile(self.storage.clone()))
    }

    /// The `len` bytes from `start`, if they are all there.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.range.len())?;
        Some(Self { storage: self.storage.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// Copies the bytes from `start` on into `buffer`. The range must be in bounds. Unlike a read through the mapping,
    /// this makes none of the file resident, and reports a failing disk or a truncated file as an error.
    pub fn read(&self, start: usize, buffer: &mut [u8]) -> Result<()> {
        match &*self.storage {
            Storage::Mapped(.., file) => file.read(self.range.start + start, buffer),
            Storage::Owned(_) => {
                buffer.copy_from_slice(&self[start..start + buffer.len()]);
                Ok(())
            }
        }
    }

    /// The buffer size that [`Self::read_uncached`] needs, which is rounded out to the alignment of direct I/O.
    pub fn uncached_len(&self) -> usize {
        (self.range.start % DIRECT_IO_ALIGNMENT + self.len()).next_multiple_of(DIRECT_IO_ALIGNMENT)
    }

    /// Reads all these bytes with direct I/O into a page-aligned buffer, and returns the offset at which they start in
    /// it. Returns `None` if the read fails or the system has no direct I/O.
    pub fn read_uncached(&self, buffer: &mut [u8]) -> Option<usize> {
        let Storage::Mapped(.., file) = &*self.storage else { return None };
        let offset = self.range.start % DIRECT_IO_ALIGNMENT;
        let read = file.read_uncached(self.range.start - offset, buffer)?;
        (read >= offset + self.len()).then_some(offset)
    }

    /// Whether these bytes are in the page cache, judging by the last one. Only Linux can tell.
    pub fn seems_cached(&self) -> bool {
        match &*self.storage {
            Storage::Mapped(.., file) => file.is_cached(self.range.end.saturating_sub(1)),
            Storage::Owned(_) => true,
        }
    }

    /// Asks the system to read these bytes ahead into the page cache. The call may wait for room in the disk's queue,
    /// but not for the data.
    pub fn advise(&self) {
        if let Storage::Mapped(_, mapping, _) = &*self.storage {
            os::prefetch(mapping, self.range.clone());
        }
    }

    /// Iterates over the bytes in pieces, and [releases](Self::release) each when the next is taken. A large tensor can
    /// thus be scanned with little resident memory.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        const LEN: usize = 4 << 20;
        (0..=self.len().div_ceil(LEN)).map_while(move |index| {
            let piece = |index: usize| (index * LEN).min(self.len())..((index + 1) * LEN).min(self.len());
            if let Some(previous) = index.checked_sub(1).map(piece)
                && let Some(bytes) = self.slice(previous.start, previous.len())
            {
                bytes.release();
            }
            Some(&self[piece(index)]).filter(|piece| !piece.is_empty())
        })
    }

    /// Drops these bytes and their neighbours from resident memory. They stay readable, and are paged in again on the
    /// next read.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Storage::Mapped(_, mapping, _) = &*self.storage {
            // Reading one byte can map this much of a file, so releasing must reach as far.
            const LARGEST_PAGE: usize = 2 << 20;
            let start = self.range.start / LARGEST_PAGE * LARGEST_PAGE;
            let end = self.range.end.next_multiple_of(LARGEST_PAGE).min(mapping.len());
            // SAFETY: the mapping is a shared, read-only view of a file, so dropped pages come back with the same
            // contents. A refusal only costs memory.
            let _ = unsafe { mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Mapped(_, mapping, _) => &mapping[self.range.clone()],
            Storage::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.range.len())
    }
}
