//! The threaded kernels for callers that have no plan, such as an executor of tensor programs.
//!
//! As on the device, a row's results do not depend on the other rows or on the number of threads.

use std::ops::Range;

use half::f16;
use tokenmill_core::{Activation, Result, Weight};

use crate::{
    CpuDevice,
    buffer::{Buffer, Shared},
    inputs::Inputs,
    kernels::{Kernels, RUN, TILE_WIDTH},
    linear::{Map, Products, SCRATCH, Target},
    pack::{Matrix, pack},
    pool::Pool,
};

/// The rows of a palettized matrix in one task.
const PALETTIZED_ROWS: usize = 64;

/// The rows of a left matrix in one task.
const LEFT_ROWS: usize = 16;

/// Numbers of either width.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
}

impl<'a> Floats<'a> {
    /// One of them.
    #[inline(always)]
    pub fn get(self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            Self::F16(values) => values[index].to_f32(),
        }
    }

    /// Those from `start` on.
    pub fn from(self, start: usize) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[start..]),
            Self::F16(values) => Self::F16(&values[start..]),
        }
    }

    pub(crate) fn bytes(self) -> &'a [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::F16(values) => bytemuck::cast_slice(values),
        }
    }
}

/// A matrix whose rows need not touch.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    /// From its first value on.
    pub values: Floats<'a>,
    /// At least 1.
    pub rows: usize,
    /// The values in a row, at least 1.
    pub len: usize,
    /// The distance between rows.
    pub stride: usize,
}

impl Strided<'_> {
    /// The index after its last value.
    pub(crate) fn end(&self) -> usize {
        (self.rows - 1).strict_mul(self.stride).strict_add(self.len)
    }
}

/// A matrix of indices into palettes.
#[derive(Clone, Copy)]
pub struct Palettized<'a> {
    /// One stream of bits, row after row, least significant first.
    pub indices: &'a [u8],
    /// The width of an index, from 1 to 8.
    pub bits: usize,
    /// The number of rows.
    pub rows: usize,
    /// The values in a row.
    pub columns: usize,
    /// The palettes, with an entry for every index.
    pub palettes: Floats<'a>,
    /// How many consecutive rows share one.
    pub group: usize,
}

/// Float matrices in the order that the kernels read.
pub struct Packed {
    arena: Buffer<u8>,
    matrices: Vec<(Map, usize)>,
}

/// The kernels with their threads. Outputs are overwritten, and no size may be 0.
pub struct Algebra {
    kernels: &'static dyn Kernels,
    pool: Pool,
    inputs: Inputs,
    capacity: usize,
}

impl Algebra {
    /// Starts the device's threads.
    pub fn new(device: CpuDevice) -> Result<Self> {
        let (pool, inputs) = (Pool::new(device.threads, SCRATCH)?, Inputs::new(0)?);
        Ok(Self { kernels: device.kernels, pool, inputs, capacity: 0 })
    }

    /// Packs matrices, and releases the pages that they came from.
    pub fn pack(&self, weights: &[Weight]) -> Result<Packed> {
        let (mut placed, mut len) = (Vec::new(), 0);
        for weight in weights {
            let matrix = Matrix::new(weight, len);
            len = matrix.end();
            placed.push((weight, matrix));
        }
        let matrices =
            placed.iter().map(|&(weight, matrix)| (Map { matrix, bias: None, file: None }, weight.columns()));
        Ok(Packed { matrices: matrices.collect(), arena: pack(self.pool.threads(), &placed, len)? })
    }

    /// Multiplies each row of `input` by each row of one of the packed matrices.
    pub fn linear(&mut self, packed: &Packed, index: usize, input: &[f32], output: &mut [f32]) -> Result<()> {
        let (map, columns) = &packed.matrices[index];
        let padded = input.len() / columns * columns.next_multiple_of(32);
        if padded > self.capacity {
            (self.inputs, self.capacity) = (Inputs::new(padded)?, padded);
        }
        let input = self.inputs.prepare(self.kernels, &mut self.pool, input, *columns, [map.matrix.dtype].into_iter());
        let target = Target { map, gate: None, residual: None, output: Shared::new(output) };
        Products { kernels: self.kernels, arena: &packed.arena, input }.run(&mut self.pool, &[Some(target)]);
        Ok(())
    }

    /// The same for a palettized matrix, which is expanded a few rows at a time.
    pub fn palettized_linear(&mut self, matrix: &Palettized, input: &[f32], output: &mut [f32]) {
        let (kernels, output) = (self.kernels, Shared::new(output));
        let (len, stride) = (matrix.columns, matrix.columns.next_multiple_of(RUN));
        self.pool.run(matrix.rows.div_ceil(PALETTIZED_ROWS), |task, _| {
            let Range { start, end } = task * PALETTIZED_ROWS..matrix.rows.min((task + 1) * PALETTIZED_ROWS);
            let mut expanded = vec![0.0; TILE_WIDTH * stride];
            let mut results = vec![0.0; input.len() / len * (end - start)];
            for first in (start..end).step_by(TILE_WIDTH) {
                let rows = TILE_WIDTH.min(end - first);
                kernels.expand(matrix, first..first + rows, &mut expanded);
                let right = Strided { values: Floats::F32(&expanded), rows, len, stride };
                kernels.dots(input, right, &mut results[first - start..], end - start);
            }
            for (row, results) in results.chunks_exact(end - start).enumerate() {
                // SAFETY: each task has different columns.
                unsafe { output.part(row * matrix.rows + start..row * matrix.rows + end) }.copy_from_slice(results);
            }
        });
    }

    /// Cuts `left` into as many equal groups of rows as there are `rights`, and multiplies each group by its matrix, or
    /// by the transpose of that. The matrices have one shape.
    pub fn matmul(&mut self, left: &[f32], rights: &[Strided], transposed: bool, output: &mut [f32]) {
        let (depth, width) = if transposed { (rights[0].len, rights[0].rows) } else { (rights[0].rows, rights[0].len) };
        let (kernels, output, rows) = (self.kernels, Shared::new(output), left.len() / depth / rights.len());
        let tasks = rows.div_ceil(LEFT_ROWS);
        self.pool.run(rights.len() * tasks, |task, _| {
            let (group, first) = (task / tasks, task % tasks * LEFT_ROWS);
            let (start, end) = (group * rows + first, group * rows + rows.min(first + LEFT_ROWS));
            // SAFETY: each task has different rows.
            let (left, output) =
                (&left[start * depth..end * depth], unsafe { output.part(start * width..end * width) });
            match transposed {
                true => kernels.dots(left, rights[group], output, width),
                false => kernels.blend(left, rights[group], output),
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
