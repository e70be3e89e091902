//! Spreads matrix products over the threads, and applies their biases, gates and residuals.

use std::ops::Range;

use tokenmill_core::{Activation, RowSlice};

use crate::{
    kernels::{Epilogue, GemmArgs, GemmInput, Kernels, PANEL_ROWS, Panel, PanelOutputs, SharedSlice, UNPACKED_FLOATS},
    runtime::pool::ThreadPool,
    simd::prefetch,
    weights::{
        pack::PackedLinear,
        streaming::{self, Streamer},
    },
};

/// The most rows in a task. It is a whole number of tiles for every instruction set.
pub(crate) const TASK_ROWS: usize = 264;

/// Tasks split rows in multiples of this, which is also a whole number of tiles.
pub(crate) const ROW_STEP: usize = 12;

/// The scratch memory that a thread needs.
pub(crate) const MATMUL_SCRATCH: usize = UNPACKED_FLOATS + 2 * TASK_ROWS * PANEL_ROWS;

/// The most projections that share one parallel region.
pub(crate) const MAX_TARGETS: usize = 6;

/// One result of an op: `map(x)`, times `activation(gate(x))` if there is a gate, plus the residual if there is one.
pub(crate) struct MatMulTarget<'a> {
    pub linear: &'a PackedLinear,
    pub gate: Option<(&'a PackedLinear, Activation)>,
    pub residual: Option<&'a [f32]>,
    pub output: SharedSlice<'a, f32>,
}

/// The products of one input.
pub(crate) struct MatMul<'a> {
    pub kernels: &'static dyn Kernels,
    pub arena: &'a [u8],
    pub input: GemmInput<'a>,
}

impl MatMul<'_> {
    /// The maps must be resident.
    pub fn run(&self, pool: &mut ThreadPool, targets: &[Option<MatMulTarget>]) {
        let rows = self.input.layout.rows;
        let panels: usize = targets.iter().flatten().map(|target| target.linear.matrix.panels()).sum();
        // Rows are split only when there are too few panels to keep every thread busy.
        let parts = (4 * pool.threads()).div_ceil(panels.max(1));
        let task_rows = rows.div_ceil(parts).next_multiple_of(ROW_STEP).clamp(ROW_STEP, TASK_ROWS);
        pool.run(panels * rows.div_ceil(task_rows), |task, scratch| {
            let (mut panel, first) = (task % panels, task / panels * task_rows);
            for target in targets.iter().flatten() {
                match panel.checked_sub(target.linear.matrix.panels()) {
                    Some(later) => panel = later,
                    None => {
                        let maps = [target.linear, target.gate.map_or(target.linear, |(gate, _)| gate)];
                        let (weights, end) = (maps.map(|map| map.matrix.panel(self.arena, panel)), first + task_rows);
                        // SAFETY: each task has a different panel or different rows.
                        return unsafe { self.multiply(target, panel, weights, first..rows.min(end), scratch) };
                    }
                }
            }
        });
    }

    /// Computes a target with streamed weights, whose chunks are in the read schedule from `first_chunk` on.
    pub fn run_streamed(
        &self,
        pool: &mut ThreadPool,
        streamer: &mut Streamer,
        target: &MatMulTarget,
        first_chunk: usize,
    ) {
        let matrix = &target.linear.matrix;
        let linears = [Some(target.linear), target.gate.map(|(gate, _)| gate)];
        for (chunk, panels) in (first_chunk..).zip(streaming::chunks(matrix, pool.threads())) {
            let filled = streamer.advance_to(chunk);
            let parts = filled.as_ref().map_or([None; 2], |filled| filled.parts());
            let rows = matrix.rows_of(panels.clone());
            let loaded = [0, 1].map(|part| linears[part]?.file.as_ref()?.row_slice(rows.clone(), parts[part]?));
            // SAFETY: each task has a different panel.
            pool.run(panels.len(), |task, scratch| unsafe {
                self.run_panel(streamer, target, panels.start + task, loaded, scratch);
            });
            if let Some(filled) = filled {
                streamer.give_back(filled);
            }
        }
    }

    /// Computes every row of one panel of a target, whose weights may be resident or streamed.
    ///
    /// # Safety
    /// No other thread may be writing this panel of the output.
    pub unsafe fn run_panel(
        &self,
        streamer: &Streamer,
        target: &MatMulTarget,
        panel: usize,
        loaded: [Option<RowSlice>; 2],
        scratch: &mut [f32],
    ) {
        let (scratch, for_weights) = scratch.split_at_mut(MATMUL_SCRATCH);
        let for_weights = bytemuck::cast_slice_mut(for_weights);
        let gate = target.gate.map(|(gate, _)| gate);
        let Some(weights) = streamer.fetch_panels(self.arena, target.linear, gate, panel, loaded, for_weights) else {
            return;
        };
        let rows = self.input.layout.rows;
        for first in (0..rows).step_by(TASK_ROWS) {
            // SAFETY: the caller has this panel to itself.
            unsafe { self.multiply(target, panel, weights, first..rows.min(first + TASK_ROWS), scratch) };
        }
    }

    /// Computes up to [`TASK_ROWS`] rows of a panel, given its weights and those of any gate.
    ///
    /// # Safety
    /// No other thread may be writing these rows of this panel of the output.
    pub unsafe fn multiply(
        &self,
        target: &MatMulTarget,
        panel: usize,
        weights: [Panel; 2],
        rows: Range<usize>,
        scratch: &mut [f32],
    ) {
        let (unpacked, scratch) = scratch.split_at_mut(UNPACKED_FLOATS);
        let (outputs, gates) = scratch.as_chunks_mut().0[..2 * rows.len()].split_at_mut(rows.len());
        let mut multiply =
            |map: &PackedLinear, weights: Panel, outputs: &mut [PanelOutputs], epilogue: &mut Epilogue| {
                let epilogue = &mut |index: usize, results: &mut [PanelOutputs]| {
                    if let Some(bias) = &map.bias {
                        results.iter_mut().for_each(|results| add(results, &bias[panel * PANEL_ROWS..]));
                    }
                    epilogue(index, results);
                };
                let job = GemmArgs {
                    panel: weights,
                    input: &self.input,
                    first: rows.start,
                    outputs,
                    scratch: unpacked,
                    epilogue,
                };
                self.kernels.gemm(map.matrix.dtype, job);
            };
        if let Some((gate, _)) = target.gate {
            multiply(gate, weights[1], gates, &mut |_, _| ());
        }
        let width = target.linear.matrix.rows;
        let len = PANEL_ROWS.min(width - panel * PANEL_ROWS);
        multiply(target.linear, weights[0], outputs, &mut |index, results| {
            if let Some((_, activation)) = target.gate {
                self.kernels.gate(activation, gates[index..].as_flattened(), results.as_flattened_mut());
            }
            let (first, height) = (rows.start + index, results.len());
            for (row, results) in (first..).zip(results) {
                let start = row * width + panel * PANEL_ROWS;
                if row + height < rows.end {
                    // Rows are too far apart for the CPU to see the next tile's coming.
                    for values in [target.output.start()].into_iter().chain(target.residual.map(<[f32]>::as_ptr)) {
                        for line in (0..PANEL_ROWS).step_by(16) {
                            prefetch(values.wrapping_add(start + height * width + line));
                        }
                    }
                }
                if let Some(residual) = target.residual {
                    add(results, &residual[start..start + len]);
                }
                // SAFETY: the caller has this part to itself.
                let output = unsafe { target.output.part(start..start + len) };
                match output.first_chunk_mut() {
                    Some(whole) => *whole = *results,
                    None => output.copy_from_slice(&results[..len]),
                }
            }
        });
    }
}

fn add(results: &mut PanelOutputs, addends: &[f32]) {
    results.iter_mut().zip(addends).for_each(|(result, addend)| *result += addend);
}
