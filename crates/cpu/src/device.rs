//! [`CpuDevice`]: the choice of kernels, the number of threads and the memory budget for weights.

use std::num::NonZero;

use tokenmill_core::{DType, Result, ensure, error};

use crate::{
    kernels::{self, InputFormat, Kernels},
    simd::Portable,
};

/// The most threads that a device may be given.
const MAX_THREADS: usize = 1024;

/// This machine's CPU, with one set of kernels.
#[derive(Clone, Copy)]
pub struct CpuDevice {
    pub(crate) kernels: &'static dyn Kernels,
    pub(crate) threads: usize,
    /// The most bytes of weights that a segment keeps in memory, if that is limited.
    pub(crate) weight_budget: Option<usize>,
    /// Whether streamed weights bypass the OS page cache, and are read into a ring of buffers.
    pub(crate) has_ring: bool,
}

impl CpuDevice {
    /// Uses the named kernels, or the default; and the given number of threads, or one per physical core that the
    /// process may use.
    pub fn new(kernels: Option<&str>, threads: Option<usize>) -> Result<Self> {
        let chosen = kernels::supported().into_iter().find(|path| kernels.is_none_or(|name| path.name() == name));
        let kernels = chosen.ok_or_else(|| {
            let name = kernels.unwrap_or_default();
            let known = Self::kernel_names().join(", ");
            error!(InvalidInput, "this CPU has no kernels named `{name}`; choose one of: {known}")
        })?;
        // The standard library's figure respects affinity masks and cgroup quotas, but counts hyperthreads.
        let allowed = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = threads.unwrap_or_else(|| allowed().min(num_cpus::get_physical()).clamp(1, MAX_THREADS));
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            InvalidInput,
            "threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        Ok(Self { kernels, threads, weight_budget: None, has_ring: false })
    }

    /// Limits each segment to `bytes` of resident weights. The rest are streamed from their files as they are needed.
    pub fn keeping(self, bytes: usize) -> Self {
        Self { weight_budget: Some(bytes), ..self }
    }

    /// Streams dense weights with direct I/O. That is faster if the OS page cache could not hold them anyway.
    pub fn past_the_cache(self) -> Self {
        Self { has_ring: true, ..self }
    }

    /// The kernels that this CPU can run. The first is the default.
    pub fn kernel_names() -> Vec<&'static str> {
        kernels::supported().iter().map(|path| path.name()).collect()
    }

    /// The name of the kernels in use.
    pub fn kernels(&self) -> &'static str {
        self.kernels.name()
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Whether it rounds the inputs of BF16 weights to BF16.
    pub fn rounds_to_bf16(&self) -> bool {
        self.kernels.input_format(DType::BF16) == InputFormat::Pairs
    }

    /// For tests on a machine without AVX-512: slow kernels with its lanes and tiles, without and with its BF16
    /// product.
    // Being inline, they are compiled only into a program that calls this.
    #[inline]
    pub fn wide_stand_ins(self) -> [Self; 2] {
        let paths: [&dyn Kernels; 2] = [&Portable::<16> { bf16: false }, &Portable::<16> { bf16: true }];
        paths.map(|kernels| Self { kernels, ..self })
    }

    /// Multiplies bytes or floats in registers for a moment, and returns the number of operations. Benchmarks time this
    /// to find the machine's limit.
    pub fn spin(&self, bytes: bool) -> usize {
        self.kernels.spin(bytes)
    }
}
