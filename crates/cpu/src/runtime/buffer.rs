//! [`Buffer`]: the memory for weights, activations and the KV cache.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use tokenmill_core::{Result, error};

use self::memory::Memory;

#[cfg(not(sanitized))]
mod memory {
    pub use memmap2::MmapMut as Memory;
    pub use tokenmill_core::os::prefer_huge_pages;

    pub(super) use crate::runtime::topology::interleave;

    pub fn allocate(bytes: usize) -> std::io::Result<Memory> {
        Memory::map_anon(bytes)
    }
}

/// AddressSanitizer knows the bounds of heap allocations, but not those of mappings. It aligns each to 8 bytes.
#[cfg(sanitized)]
mod memory {
    pub type Memory = Vec<u8>;

    pub fn allocate(bytes: usize) -> std::io::Result<Memory> {
        Ok(vec![0; bytes])
    }

    pub fn prefer_huge_pages(_: &Memory) {}

    pub fn interleave(_: &[u8]) {}
}

/// Zeroed, page-aligned memory that becomes resident as it is touched. Failing to get it is an error, not an abort.
pub(crate) struct Buffer<T> {
    /// Absent when the buffer is empty, since a mapping cannot have length 0.
    mapping: Option<Memory>,
    items: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let mapping = (bytes > 0).then(|| memory::allocate(bytes)).transpose().map_err(|cause| {
            let size = bytes.div_ceil(1 << 20);
            error!(Runtime, "cannot get {size} MiB of memory ({cause}); use a smaller model, quantization or context")
                .public()
        })?;
        Ok(Self { mapping, items: PhantomData })
    }

    /// A buffer that will all be used, by all threads. It asks for huge pages, spread over the NUMA nodes.
    pub fn dense(len: usize) -> Result<Self> {
        let buffer = Self::new(len)?;
        if let Some(mapping) = &buffer.mapping {
            memory::prefer_huge_pages(mapping);
            memory::interleave(mapping);
        }
        Ok(buffer)
    }
}

impl Buffer<u8> {
    /// A buffer that is resident from the start. It is for memory that fills slowly, which a model that is loaded in
    /// the meantime must not count as free.
    pub fn resident(len: usize) -> Result<Self> {
        let mut buffer = Self::dense(len)?;
        for byte in buffer.iter_mut().step_by(4096) {
            *byte = 0;
        }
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
