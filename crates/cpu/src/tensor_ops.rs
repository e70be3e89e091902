//! [`TensorOps`]: the threaded kernels for callers that have no plan, such as the portable executor of Core ML
//! programs.
//!
//! As on the device, a row's results do not depend on the other rows or on the number of threads.

use tokenmill_core::{Activation, Result, Weight};

use crate::{
    device::CpuDevice,
    kernels::{Floats, Kernels, PALETTE_RUN, Palettized, SharedSlice, Strided, TILE_WIDTH},
    ops::{
        inputs::InputBuffers,
        matmul::{MATMUL_SCRATCH, MatMul, MatMulTarget},
    },
    runtime::{buffer::Buffer, pool::ThreadPool},
    weights::pack::{PackedLinear, PackedMatrix, pack},
};

/// The rows of a palettized matrix in one task.
const PALETTIZED_ROWS: usize = 64;

/// The rows of a left matrix in one task.
const LEFT_ROWS: usize = 16;

/// Float matrices in the order that the kernels read.
pub struct Packed {
    arena: Buffer<u8>,
    /// Each with its number of columns.
    matrices: Vec<(PackedLinear, usize)>,
}

/// The kernels with their threads. Outputs are overwritten, and no size may be 0.
pub struct TensorOps {
    kernels: &'static dyn Kernels,
    pool: ThreadPool,
    inputs: InputBuffers,
    /// The most values that `inputs` holds.
    capacity: usize,
}

impl TensorOps {
    /// Starts the device's threads.
    pub fn new(device: &CpuDevice) -> Result<Self> {
        let pool = device.thread_pool(MATMUL_SCRATCH)?;
        let inputs = InputBuffers::new(0)?;
        Ok(Self { kernels: device.kernels, pool, inputs, capacity: 0 })
    }

    /// Packs matrices, and releases the pages that they came from.
    pub fn pack(&self, weights: &[Weight]) -> Result<Packed> {
        let mut placed = Vec::new();
        let mut len = 0;
        for weight in weights {
            let matrix = PackedMatrix::new(weight, len);
            len = matrix.end();
            placed.push((weight, matrix));
        }
        let matrices =
            placed.iter().map(|&(weight, matrix)| (PackedLinear::resident(weight, matrix), weight.columns()));
        Ok(Packed { matrices: matrices.collect(), arena: pack(self.kernels, self.pool.threads(), &placed, len)? })
    }

    /// Multiplies each row of `input` by each row of one of the packed matrices.
    pub fn linear(&mut self, packed: &Packed, index: usize, input: &[f32], output: &mut [f32]) -> Result<()> {
        let (linear, columns) = &packed.matrices[index];
        let padded = input.len() / columns * columns.next_multiple_of(32);
        if padded > self.capacity {
            self.inputs = InputBuffers::new(padded)?;
            self.capacity = padded;
        }
        let input = self.inputs.prepare(
            self.kernels,
            &mut self.pool,
            input,
            *columns,
            [linear.matrix.input_format(self.kernels)].into_iter(),
        );
        let output = SharedSlice::new(output);
        let target = MatMulTarget {
            linear,
            gate: None,
            has_gelu: false,
            residual: None,
            output,
            output_stride: linear.matrix.rows,
        };
        MatMul { kernels: self.kernels, arena: &packed.arena, input, lora: None }.run(&mut self.pool, &[Some(target)]);
        Ok(())
    }

    /// As [`Self::linear`], for a palettized matrix, which is expanded a few rows at a time.
    pub fn palettized_linear(&mut self, matrix: &Palettized, input: &[f32], output: &mut [f32]) {
        let kernels = self.kernels;
        let output = SharedSlice::new(output);
        let len = matrix.columns;
        let stride = len.next_multiple_of(PALETTE_RUN);
        self.pool.run("GEMM", matrix.rows.div_ceil(PALETTIZED_ROWS), |task, _| {
            let start = task * PALETTIZED_ROWS;
            let end = matrix.rows.min(start + PALETTIZED_ROWS);
            let mut expanded = vec![0.0; TILE_WIDTH * stride];
            let mut results = vec![0.0; input.len() / len * (end - start)];
            for first in (start..end).step_by(TILE_WIDTH) {
                let rows = TILE_WIDTH.min(end - first);
                kernels.expand(matrix, first..first + rows, &mut expanded);
                let right = Strided { values: Floats::F32(&expanded), rows, len, stride };
                kernels.gemm_nt(input, right, &mut results[first - start..], end - start);
            }
            for (row, results) in results.chunks_exact(end - start).enumerate() {
                // SAFETY: each task has different columns.
                unsafe { output.part(row * matrix.rows + start..row * matrix.rows + end) }.copy_from_slice(results);
            }
        });
    }

    /// A batched matmul. It cuts `left` into one equal group of rows for each of `rights`, and multiplies each group by
    /// its matrix, or by that matrix transposed. The matrices must all have the same shape.
    pub fn matmul(&mut self, left: &[f32], rights: &[Strided], transposed: bool, output: &mut [f32]) {
        let (depth, width) = if transposed { (rights[0].len, rights[0].rows) } else { (rights[0].rows, rights[0].len) };
        let kernels = self.kernels;
        let output = SharedSlice::new(output);
        let rows = left.len() / depth / rights.len();
        let tasks_per_group = rows.div_ceil(LEFT_ROWS);
        self.pool.run("GEMM", rights.len() * tasks_per_group, |task, _| {
            let group = task / tasks_per_group;
            let first = task % tasks_per_group * LEFT_ROWS;
            let start = group * rows + first;
            let end = group * rows + rows.min(first + LEFT_ROWS);
            let left = &left[start * depth..end * depth];
            // SAFETY: each task has different rows.
            let output = unsafe { output.part(start * width..end * width) };
            if transposed {
                kernels.gemm_nt(left, rights[group], output, width);
            } else {
                kernels.gemm_nn(left, rights[group], output);
            }
        });
    }

    /// Replaces each value by its exponential, which is 0 from -88 down and stays finite.
    pub fn exp(&self, values: &mut [f32]) {
        self.kernels.exponentiate(values);
    }

    /// Replaces each value by its activation.
    pub fn activate(&self, activation: Activation, values: &mut [f32]) {
        for values in values.chunks_mut(256) {
            let mut results = [1.0; 256];
            self.kernels.gate(activation, values, &mut results[..values.len()]);
            values.copy_from_slice(&results[..values.len()]);
        }
    }
}
