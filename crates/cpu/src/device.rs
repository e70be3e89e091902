//! [`CpuDevice`]: the choice of kernels, the number of threads and the memory budget for weights.

use std::sync::Arc;

use tokenmill_core::{DType, Result, ensure, error};

use crate::{
    kernels::{self, InputFormat, Kernels},
    runtime::{pool::ThreadPool, topology, workers::Workers},
    simd::Portable,
    weights::pack::IntegerGemms,
};

/// The most threads that a device may be given.
const MAX_THREADS: usize = 1024;

/// This machine's CPU, with one set of kernels. Devices with the same number of threads share them. They start when the
/// first plan is compiled.
#[derive(Clone)]
pub struct CpuDevice {
    pub(crate) kernels: &'static dyn Kernels,
    pub(crate) threads: usize,
    workers: Arc<Workers>,
    is_profiling: bool,
    /// The most bytes of weights that a segment keeps in memory, if that is limited.
    pub(crate) weight_budget: Option<usize>,
    /// Whether streamed weights bypass the OS page cache, and are read into a ring of buffers.
    pub(crate) has_ring: bool,
    pub(crate) integer_gemms: IntegerGemms,
}

impl CpuDevice {
    /// Uses the named kernels, or the default; and the given number of threads, or one for each physical core
    /// that is not very slow.
    pub fn new(kernels: Option<&str>, threads: Option<usize>) -> Result<Self> {
        let chosen = kernels.map_or_else(|| kernels::supported().first().copied(), kernels::named);
        let kernels = chosen.ok_or_else(|| {
            let name = kernels.unwrap_or_default();
            let known = Self::kernel_names().join(", ");
            error!(InvalidInput, "this CPU has no kernels named `{name}`; choose one of: {known}")
        })?;
        let threads = threads.unwrap_or_else(default_threads);
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            InvalidInput,
            "threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        let workers = Workers::shared(threads);
        Ok(Self {
            kernels,
            threads,
            workers,
            is_profiling: false,
            weight_budget: None,
            has_ring: false,
            integer_gemms: IntegerGemms::default(),
        })
    }

    /// Times every task of every parallel region, which slows the device down a little.
    ///
    /// Work is still cut for all its threads, but no more of them run than there are cores. A task's time would
    /// otherwise include its waits for a core.
    pub fn profiling(&self) -> Self {
        let workers = Arc::new(Workers::new(self.threads.min(default_threads())));
        Self { workers, is_profiling: true, ..self.clone() }
    }

    /// The device's threads, with this many floats of scratch memory for each.
    pub(crate) fn thread_pool(&self, scratch: usize) -> Result<ThreadPool> {
        let mut pool = ThreadPool::new(self.workers.clone(), scratch)?;
        if self.is_profiling {
            pool.profile_for(self.threads);
        }
        Ok(pool)
    }

    /// Calls `task` once for each index below `count`, on those of the device's threads that have been started. It is
    /// for work between steps, such as sampling. A task must not use the device.
    pub fn parallel_for(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.workers.run(count, &|index, _| task(index));
    }

    /// Limits each segment to `bytes` of resident weights. The rest are streamed from their files as they are needed.
    pub fn keeping(&self, bytes: usize) -> Self {
        Self { weight_budget: Some(bytes), ..self.clone() }
    }

    /// Streams dense weights with direct I/O. That is faster if the OS page cache could not hold them anyway.
    pub fn past_the_cache(&self) -> Self {
        Self { has_ring: true, ..self.clone() }
    }

    /// Quantizes float weights and their inputs to 16-bit integers, except in grouped GEMMs. On x86, that makes
    /// a GEMM of many rows nearly twice as fast, with about the error of F16.
    pub fn with_int16_gemm(&self) -> Self {
        Self { integer_gemms: IntegerGemms { int16: true, ..self.integer_gemms }, ..self.clone() }
    }

    /// Where float weights were to become Q8_0, rotates them and their inputs, and gives them a scale for each 128 columns.
    /// For an encoder, that is both faster and more exact.
    pub fn with_int8_gemm(&self) -> Self {
        Self { integer_gemms: IntegerGemms { int8: true, ..self.integer_gemms }, ..self.clone() }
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

    /// Names the arithmetic of the kernels in use. Kernels that give the same bits, on any CPU, share one name.
    pub fn arithmetic(&self) -> &'static str {
        if self.kernels.is_reproducible() { "cpu" } else { self.kernels.name() }
    }

    /// Whether it rounds the inputs of BF16 weights to BF16.
    pub fn rounds_to_bf16(&self) -> bool {
        self.kernels.input_format(DType::BF16) == InputFormat::Pairs
    }

    /// For tests on a machine without AVX-512: slow kernels with its lanes and tiles, alone, with its BF16 product and
    /// with AMX.
    // Being inline, they are compiled only into a program that calls this.
    #[inline]
    pub fn wide_stand_ins(&self) -> [Self; 3] {
        Portable::wide().map(|kernels| Self { kernels, ..self.clone() })
    }

    /// Multiplies in registers for a moment, and returns the number of operations. Benchmarks time this to find the
    /// machine's limit.
    pub fn spin(&self, peak: crate::Peak) -> usize {
        self.kernels.spin(peak)
    }
}

fn default_threads() -> usize {
    topology::useful_cores().clamp(1, MAX_THREADS)
}
