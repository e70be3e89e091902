//! Memory for weights, values and pages, and a way for threads to write different parts of it.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut, Range},
};

use bytemuck::Pod;
use memmap2::MmapMut;
use tokenmill_core::{Result, error, os};

/// Zeroed, page-aligned memory that becomes resident as it is touched. Failing to get it is an error, not an abort.
pub(crate) struct Buffer<T> {
    /// Absent when the buffer is empty, since nothing cannot be mapped.
    mapping: Option<MmapMut>,
    items: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let mapping = (bytes > 0).then(|| MmapMut::map_anon(bytes)).transpose().map_err(|cause| {
            let size = bytes.div_ceil(1 << 20);
            error!(Runtime, "cannot get {size} MiB of memory ({cause}); use a smaller model, quantization or context")
        })?;
        Ok(Self { mapping, items: PhantomData })
    }

    /// For memory that will all be used.
    pub fn dense(len: usize) -> Result<Self> {
        let buffer = Self::new(len)?;
        buffer.mapping.iter().for_each(os::prefer_huge_pages);
        Ok(buffer)
    }
}

impl Buffer<u8> {
    /// For memory that fills slowly. A model that is loaded meanwhile must not count it as free.
    pub fn resident(len: usize) -> Result<Self> {
        let mut buffer = Self::dense(len)?;
        buffer.iter_mut().step_by(4096).for_each(|byte| *byte = 0);
        Ok(buffer)
    }
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { mapping: None, items: PhantomData }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.mapping.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.mapping.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}

/// A mutable slice that several threads write at once, each in its own part.
pub(crate) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut [T]`, and `part` makes its callers keep their parts apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub fn start(&self) -> *const T {
        self.start
    }

    /// The items from `start` on. Parts of it are parts of this one too.
    pub fn after(&self, start: usize) -> Self {
        assert!(start <= self.len);
        Self { start: self.start.wrapping_add(start), len: self.len - start, borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps `range` may be in use while the result is.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
