//! Memory for weights, values and pages, and a way for threads to write different parts of it.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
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
