//! Applies LoRA adapters to a matmul, with other adapters for each row if need be.
//!
//! The inputs are shrunk in a parallel region before the GEMM. Its epilogue then expands them into each finished tile.

use std::ops::Range;

use half::f16;
use tokenmill_core::{AdapterSet, Batch, Result, ValueShape};

use crate::{
    kernels::{Kernels, LORA_PREFETCH_DISTANCE, LORA_RANK, PanelOutputs, SharedSlice},
    runtime::{buffer::Buffer, pool::ThreadPool},
    simd::prefetch,
    weights::lora::{LoraLayout, PackedLora},
};

/// A's columns are cut into this many parts, so that several threads can read it for a single row. They are cut for any
/// number of rows, which keeps the order of the sums the same.
const PARTS: usize = 4;

/// The most rows in a task.
const TASK_ROWS: usize = 32;

type Shrunk = [f32; LORA_RANK];

/// The adapters' weights, and the memory for the shrunk inputs of one op.
pub(crate) struct LoraWorkspace {
    arena: Buffer<f16>,
    /// By slice, part and row. The first part ends up with the scaled sum of all.
    shrunk: Buffer<Shrunk>,
    row_adapters: Vec<AdapterSet>,
    /// The slices that any row uses.
    active: Vec<PackedLora>,
}

/// The shrunk inputs of one op.
#[derive(Clone, Copy)]
pub(crate) struct LoraInputs<'a> {
    kernels: &'a dyn Kernels,
    arena: &'a [f16],
    shrunk: &'a [Shrunk],
    row_adapters: &'a [AdapterSet],
    /// The adapters that any row uses.
    adapters: AdapterSet,
}

impl LoraWorkspace {
    /// `rows` is the most rows in a step.
    pub fn new(layout: &LoraLayout, rows: usize) -> Result<Self> {
        Ok(Self {
            arena: layout.pack()?,
            shrunk: Buffer::new(layout.most_slices * PARTS * rows)?,
            row_adapters: Vec::with_capacity(rows),
            active: Vec::with_capacity(layout.most_slices),
        })
    }

    /// The memory that it takes. While a model loads, its plan holds a second copy of the weights.
    pub fn bytes(layout: &LoraLayout, rows: usize) -> usize {
        2 * layout.bytes() + layout.most_slices * PARTS * rows * size_of::<Shrunk>()
    }

    /// Multiplies each row of `input` by A, for those of `loras` that it uses. Returns `None` if no row uses any.
    pub fn shrink<'a, 'l>(
        &'a mut self,
        kernels: &'a dyn Kernels,
        pool: &mut ThreadPool,
        batch: &Batch,
        loras: impl Iterator<Item = &'l PackedLora>,
        input: &[f32],
        shape: ValueShape,
    ) -> Option<LoraInputs<'a>> {
        let Self { arena, shrunk, row_adapters, active } = self;
        let adapters = batch.adapters();
        active.clear();
        active.extend(loras.filter(|lora| adapters.contains(lora.adapter)));
        if active.is_empty() {
            return None;
        }
        row_adapters.clear();
        row_adapters.extend(batch.adapters_by_row(shape.rows));

        let rows = row_adapters.len();
        let columns = shape.width;
        let tasks_per_group = active.len() * PARTS;
        let sums = SharedSlice::new(shrunk);
        pool.run("LoRA", rows.div_ceil(TASK_ROWS) * tasks_per_group, |task, _| {
            let first_row = task / tasks_per_group * TASK_ROWS;
            let lora = &active[task % tasks_per_group / PARTS];
            let part = task % PARTS;
            let first_column = part * columns / PARTS;
            let a = &lora.a(arena)[first_column..(part + 1) * columns / PARTS];
            let start = (lora.index * PARTS + part) * rows;
            for run in runs_of(row_adapters, lora.adapter, first_row..rows.min(first_row + TASK_ROWS)) {
                prefetch_start(a);
                // SAFETY: each task has a different slice, a different part or different rows.
                let sums = unsafe { sums.part(start + run.start..start + run.end) };
                sums.fill([0.0; LORA_RANK]);
                kernels.lora_shrink(&input[run.start * columns + first_column..], columns, a, sums);
            }
        });

        for lora in active.iter() {
            let (totals, others) = shrunk[lora.index * PARTS * rows..][..PARTS * rows].split_at_mut(rows);
            for row in runs_of(row_adapters, lora.adapter, 0..rows).flatten() {
                let parts = others[row..].iter().step_by(rows);
                let total = parts.fold(totals[row], |total, part| std::array::from_fn(|rank| total[rank] + part[rank]));
                totals[row] = total.map(|sum| sum * lora.scale);
            }
        }
        Some(LoraInputs { kernels, arena, shrunk, row_adapters, adapters })
    }
}

impl LoraInputs<'_> {
    /// Starts to fetch what [`Self::expand`] will read for a panel.
    pub fn prefetch(&self, loras: &[PackedLora], panel: usize) {
        for lora in loras.iter().filter(|lora| self.adapters.contains(lora.adapter)) {
            prefetch_start(lora.b(self.arena, panel));
        }
    }

    /// Adds the updates of a layer's `loras` to one panel of the rows from `first_row` on.
    pub fn expand(&self, loras: &[PackedLora], panel: usize, first_row: usize, results: &mut [PanelOutputs]) {
        for lora in loras.iter().filter(|lora| self.adapters.contains(lora.adapter)) {
            let shrunk = &self.shrunk[lora.index * PARTS * self.row_adapters.len()..];
            for run in runs_of(self.row_adapters, lora.adapter, first_row..first_row + results.len()) {
                let results = &mut results[run.start - first_row..run.end - first_row];
                self.kernels.lora_expand(&shrunk[run], lora.b(self.arena, panel), results);
            }
        }
    }
}

/// The runs of consecutive rows that use an adapter, among these rows.
fn runs_of(row_adapters: &[AdapterSet], adapter: usize, mut rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = rows.find(|&row| row_adapters[row].contains(adapter))?;
        let end = rows.find(|&row| !row_adapters[row].contains(adapter)).unwrap_or(rows.end);
        Some(start..end)
    })
}

fn prefetch_start<T>(weights: &[T]) {
    for offset in (0..LORA_PREFETCH_DISTANCE.min(size_of_val(weights))).step_by(64) {
        prefetch(weights.as_ptr().wrapping_byte_add(offset));
    }
}
