//! The CPU device: weight packing, SIMD kernels chosen at run time, and their thread pool.
//!
//! Results are bit-identical for any batch and thread count, because lanes and threads only ever hold different
//! outputs, and each output is one chain of operations in a fixed order. `docs/architecture.md` has the rules.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.
#![allow(unsafe_code)]

mod algebra;
mod attention;
mod buffer;
mod compile;
mod experts;
mod inputs;
mod journal;
mod kernels;
mod lending;
mod linear;
pub mod logits;
mod pack;
mod pages;
mod pool;
mod reader;
mod recurrent;
mod residency;
mod rowwise;
mod segment;
mod shelf;
mod simd;
mod streaming;

use std::{num::NonZero, ops::Range};

use tokenmill_core::{DType, Device, Limits, Plan, Result, Segment, ensure, error};

pub use algebra::{Algebra, Floats, Packed, Palettized, Strided};
use kernels::{Form, Kernels};

/// The most threads that a device may be given.
const MAX_THREADS: usize = 1024;

/// This machine's CPU, with one set of kernels.
#[derive(Clone, Copy)]
pub struct CpuDevice {
    kernels: &'static dyn Kernels,
    threads: usize,
    /// The most bytes of weights that a segment keeps in memory, if that is limited.
    room: Option<usize>,
    has_ring: bool,
}

/// The memory, in bytes, that a plan takes on a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// All its matrices, were they resident.
    pub weights: usize,
    /// The most that its buffers come to.
    pub buffers: usize,
    /// What it takes to stream [past the cache](CpuDevice::past_the_cache).
    pub ring: usize,
    /// One page or slot of each [`CacheKind`](tokenmill_core::CacheKind).
    pub pages: [usize; 3],
}

impl CpuDevice {
    /// Uses the named kernels, or the default; and the given number of threads, or one per physical core that the
    /// process may use.
    pub fn new(kernels: Option<&str>, threads: Option<usize>) -> Result<Self> {
        let chosen = simd::supported().into_iter().find(|path| kernels.is_none_or(|name| path.name() == name));
        let kernels = chosen.ok_or_else(|| {
            let (name, known) = (kernels.unwrap_or_default(), Self::kernel_names().join(", "));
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
        Ok(Self { kernels, threads, room: None, has_ring: false })
    }

    /// Has each segment keep at most so many bytes of weights, and read the others from their files as they are needed.
    pub fn keeping(self, bytes: usize) -> Self {
        Self { room: Some(bytes), ..self }
    }

    /// Streams dense weights straight from the disk. That is faster if the system's cache could not hold them anyway.
    pub fn past_the_cache(self) -> Self {
        Self { has_ring: true, ..self }
    }

    /// What a whole plan would take on a device that [keeps](Self::keeping) only some of its weights.
    pub fn footprint(&self, plan: &Plan, limits: &Limits) -> Result<Footprint> {
        compile::footprint(self.keeping(0), plan, limits)
    }

    /// The kernels that this CPU can run. The first is the default.
    pub fn kernel_names() -> Vec<&'static str> {
        simd::supported().iter().map(|path| path.name()).collect()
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
        self.kernels.form_for(DType::BF16) == Form::Pairs
    }

    /// For tests on a machine without AVX-512: slow kernels with its lanes and tiles, without and with its BF16 product.
    // Being inline, they are compiled only into a program that calls this.
    #[inline]
    pub fn wide_stand_ins(self) -> [Self; 2] {
        let paths: [&dyn Kernels; 2] = [&simd::Portable::<16> { bf16: false }, &simd::Portable::<16> { bf16: true }];
        paths.map(|kernels| Self { kernels, ..self })
    }

    /// Multiplies bytes or floats in registers for a moment, and returns the number of operations. Benchmarks time this
    /// to find the machine's limit.
    pub fn spin(&self, bytes: bool) -> usize {
        self.kernels.spin(bytes)
    }
}

impl Device for CpuDevice {
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>> {
        Ok(Box::new(compile::compile(*self, plan, stages, limits)?))
    }
}
