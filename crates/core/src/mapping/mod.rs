//! Read-only bytes that are shared without copying, usually a mapped file.
#![allow(unsafe_code)]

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
    opened::{BLOCK, Opened},
    os,
};
use sigbus::Registration;
pub use sigbus::handle_sigbus;

enum Storage {
    /// The registration comes first, so that it is dropped before the mapping.
    Mapped(Registration, Mmap, Opened),
    Owned(Vec<u8>),
}

/// A range of a mapped file or of a shared buffer. Clones and slices refer to the same memory.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

/// A file that is mapped. Two are equal if they are the same mapping.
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
        let opened = Opened::new(file, path).map_err(fail)?;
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

    /// Fills `buffer` with the bytes from `start` on, which must be there. Unlike a look through the mapping, this makes
    /// none of the file resident, and reports a failing disk or a shortened file as an error.
    pub fn read(&self, start: usize, buffer: &mut [u8]) -> Result<()> {
        match &*self.storage {
            Storage::Mapped(.., file) => file.read(self.range.start + start, buffer),
            Storage::Owned(_) => {
                buffer.copy_from_slice(&self[start..start + buffer.len()]);
                Ok(())
            }
        }
    }

    /// The buffer that it takes to [read them past the cache](Self::read_uncached), which is whole blocks.
    pub fn uncached_len(&self) -> usize {
        (self.range.start % BLOCK + self.len()).next_multiple_of(BLOCK)
    }

    /// Reads them all straight from the disk, into a buffer that starts at a page, and returns where in that they start.
    /// It gives nothing if that fails, or if the system cannot do it.
    pub fn read_uncached(&self, buffer: &mut [u8]) -> Option<usize> {
        let (Storage::Mapped(.., file), offset) = (&*self.storage, self.range.start % BLOCK) else { return None };
        (file.read_uncached(self.range.start - offset, buffer)? >= offset + self.len()).then_some(offset)
    }

    /// Whether the system has these bytes in its own cache, to judge by the last. Only Linux can tell.
    pub fn seems_cached(&self) -> bool {
        match &*self.storage {
            Storage::Mapped(.., file) => file.is_cached(self.range.end.saturating_sub(1)),
            Storage::Owned(_) => true,
        }
    }

    /// Has the system bring these bytes into its own cache. That may wait for the disk's queue, but not for the bytes.
    pub fn advise(&self) {
        if let Storage::Mapped(_, mapping, _) = &*self.storage {
            os::prefetch(mapping, self.range.clone());
        }
    }

    /// Consecutive pieces, each of which is released when the next is taken, so that a large tensor can be gone through
    /// in little memory.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        const LEN: usize = 4 << 20;
        (0..=self.len().div_ceil(LEN)).map_while(move |index| {
            let piece = |index: usize| (index * LEN).min(self.len())..((index + 1) * LEN).min(self.len());
            let before = index.checked_sub(1).map(piece).and_then(|before| self.slice(before.start, before.len()));
            before.inspect(Self::release);
            Some(&self[piece(index)]).filter(|piece| !piece.is_empty())
        })
    }

    /// Takes these bytes and their neighbours out of resident memory. They stay readable, and return when next read.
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
