//! The CPU device: weight packing, SIMD kernels chosen at run time, and their thread pool.
//!
//! Each folder imports only from those listed before it:
//!
//! | Folder | Holds |
//! | --- | --- |
//! | `simd` | The vector operations of each instruction set |
//! | `kernels` | Single-threaded GEMM, flash attention, norms, RoPE and recurrences, on plain operands |
//! | `runtime` | The thread pool, the machine's topology, buffers and the paged KV cache |
//! | `weights` | Weight packing, and streaming from disk when the weights do not fit in memory |
//! | `ops` | The ops of a plan, each split into tasks for the thread pool |
//!
//! Above them, `compile` turns a plan into steps, with the help of `row_pruning`, and `segment` runs those on a batch.
//!
//! Results are bit-identical for any batch and thread count, because lanes and threads only ever hold different
//! outputs, and each output is one chain of operations in a fixed order. `docs/architecture.md` has the rules.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.
#![allow(unsafe_code)]

mod compile;
mod device;
mod kernels;
pub mod logits;
mod ops;
mod row_pruning;
mod runtime;
mod segment;
mod simd;
mod tensor_ops;
mod weights;

pub use compile::Footprint;
pub use device::CpuDevice;
pub use kernels::{Floats, Palettized, Peak, Strided};
pub use runtime::workers::STACK_BYTES;
pub use tensor_ops::{Packed, TensorOps};
