//! The matmul op: splits a GEMM into tasks by panel and by rows, and fuses bias, LoRA, gate and residual into its epilogue.
//!
//! A panel is the packed weights of 32 neighbouring outputs. The quantized inner loop is in `kernels/block_dot.rs`.

use std::ops::Range;

use tokenmill_core::{Activation, RowSlice};

use super::lora::LoraInputs;
use crate::{
    kernels::{Epilogue, GEMM_SCRATCH, GemmArgs, GemmInput, Kernels, PANEL_ROWS, Panel, PanelOutputs, SharedSlice},
    runtime::pool::ThreadPool,
    simd::prefetch,
    weights::{
        pack::{Integers, PackedLinear},
        streaming::{self, Streamer},
    },
};

/// The most rows in a task. It is a whole number of tiles for every instruction set.
pub(crate) const TASK_ROWS: usize = 264;

/// Tasks split rows in multiples of this, which is also a whole number of tiles.
pub(crate) const ROW_STEP: usize = 12;

/// The scratch floats that a thread needs: the kernel's own, then a task's outputs and those of its gate.
pub(crate) const MATMUL_SCRATCH: usize = GEMM_SCRATCH + 2 * TASK_ROWS * PANEL_ROWS;

/// The most projections that share one parallel region.
pub(crate) const MAX_TARGETS: usize = 6;

/// One output of a matmul: `linear(x)`, times `activation(gate(x))` if there is a gate, plus any residual.
pub(crate) struct MatMulTarget<'a> {
    pub linear: &'a PackedLinear,
    pub gate: Option<(&'a PackedLinear, Activation)>,
    /// Whether the result goes through GELU before any residual is added.
    pub has_gelu: bool,
    pub residual: Option<&'a [f32]>,
    pub output: SharedSlice<'a, f32>,
    /// The distance between the rows of the output, and of the residual.
    pub output_stride: usize,
}

impl MatMulTarget<'_> {
    /// See [`PackedLinear::release`].
    pub fn release(&self) {
        self.linear.release();
        if let Some((gate, _)) = self.gate {
            gate.release();
        }
    }
}

/// One prepared input, to be multiplied by one or more weight matrices.
pub(crate) struct MatMul<'a> {
    pub kernels: &'static dyn Kernels,
    pub arena: &'a [u8],
    pub input: GemmInput<'a>,
    /// It is set if any row uses an adapter that changes these weights.
    pub lora: Option<LoraInputs<'a>>,
}

impl MatMul<'_> {
    /// Computes targets whose weights are all resident, in one parallel region.
    pub fn run(&self, pool: &mut ThreadPool, targets: &[Option<MatMulTarget>]) {
        let rows = self.input.layout.rows;
        let panels: usize = targets.iter().flatten().map(|target| target.linear.matrix.panels()).sum();
        let task_rows = rows_per_task(rows, panels, pool.threads());
        pool.run("GEMM", panels * rows.div_ceil(task_rows), |task, scratch| {
            let first = task / panels * task_rows;
            // Panels are numbered through all the targets.
            let mut panel = task % panels;
            for target in targets.iter().flatten() {
                if panel >= target.linear.matrix.panels() {
                    panel -= target.linear.matrix.panels();
                    continue;
                }
                let gate = target.gate.map_or(target.linear, |(gate, _)| gate);
                let weights = [target.linear, gate].map(|linear| linear.matrix.panel(self.arena, panel));
                // SAFETY: each task has a different panel or different rows.
                unsafe { self.multiply(target, panel, weights, first..rows.min(first + task_rows), scratch) };
                return;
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
            pool.run("GEMM", panels.len(), |task, scratch| unsafe {
                self.run_panel(streamer, target, panels.start + task, loaded, scratch);
            });
            if let Some(filled) = filled {
                streamer.give_back(filled);
            }
        }
        target.release();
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

    /// Computes up to [`TASK_ROWS`] rows of one panel. `gate_weights` is ignored if the target has no gate.
    ///
    /// # Safety
    /// No other thread may be writing these rows of this panel of the output.
    unsafe fn multiply(
        &self,
        target: &MatMulTarget,
        panel: usize,
        [weights, gate_weights]: [Panel; 2],
        rows: Range<usize>,
        scratch: &mut [f32],
    ) {
        let (kernel_scratch, scratch) = scratch.split_at_mut(GEMM_SCRATCH);
        let (outputs, gates) = scratch.as_chunks_mut().0[..2 * rows.len()].split_at_mut(rows.len());
        let mut gemm =
            |linear: &PackedLinear, weights: Panel, outputs: &mut [PanelOutputs], after_bias: &mut Epilogue| {
                if let Some(lora) = &self.lora {
                    lora.prefetch(&linear.loras, panel);
                }
                let epilogue = &mut |index: usize, results: &mut [PanelOutputs]| {
                    if linear.scale != 1.0 {
                        for result in results.as_flattened_mut() {
                            *result *= linear.scale;
                        }
                    }
                    if let Some(bias) = &linear.bias {
                        self.kernels.add_bias(&bias[panel * PANEL_ROWS..], results);
                    }
                    if let Some(lora) = &self.lora {
                        lora.expand(&linear.loras, panel, rows.start + index, results);
                    }
                    after_bias(index, results);
                };
                let args = GemmArgs {
                    panel: weights,
                    input: &self.input,
                    first: rows.start,
                    outputs,
                    scratch: kernel_scratch,
                    epilogue,
                };
                match linear.matrix.integers {
                    Some(Integers::Int16) => self.kernels.gemm_int16(args),
                    Some(Integers::Int8) => self.kernels.gemm_int8(args),
                    None => self.kernels.gemm(linear.matrix.dtype, args),
                }
            };
        if let Some((gate, _)) = target.gate {
            gemm(gate, gate_weights, gates, &mut |_, _| ());
        }
        let width = target.output_stride;
        let len = PANEL_ROWS.min(target.linear.matrix.rows - panel * PANEL_ROWS);
        gemm(target.linear, weights, outputs, &mut |index, results| {
            if let Some((_, activation)) = target.gate {
                self.kernels.gate(activation, gates[index..].as_flattened(), results.as_flattened_mut());
            }
            if target.has_gelu {
                self.kernels.gelu(results.as_flattened_mut());
            }
            let first = rows.start + index;
            let height = results.len();
            for (row, results) in (first..).zip(results) {
                let start = row * width + panel * PANEL_ROWS;
                if row + height < rows.end {
                    // Prefetch the next tile's rows. They are too far apart for the hardware prefetcher.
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

/// Chooses how finely to cut the rows. More tasks keep many threads evenly busy, but each unpacks its panel again.
fn rows_per_task(rows: usize, panels: usize, threads: usize) -> usize {
    /// Reading and unpacking a panel takes about as long as multiplying this many rows by it.
    const UNPACKING_ROWS: usize = 12;
    if rows <= ROW_STEP {
        return ROW_STEP;
    }
    let time = |task_rows: &usize| {
        let rounds = (panels * rows.div_ceil(*task_rows)).div_ceil(threads);
        // Threads never run in step, so on average they wait for half a task more.
        (2 * rounds + 1) * (rows.min(*task_rows) + UNPACKING_ROWS)
    };
    let parts = rows.div_ceil(TASK_ROWS)..=rows.div_ceil(ROW_STEP);
    parts.map(|parts| rows.div_ceil(parts).next_multiple_of(ROW_STEP)).min_by_key(time).unwrap_or(ROW_STEP)
}

#[inline(always)]
fn add(results: &mut PanelOutputs, addends: &[f32]) {
    match addends.first_chunk::<PANEL_ROWS>() {
        // With a constant length, there is no loop.
        Some(whole) => *results = std::array::from_fn(|index| results[index] + whole[index]),
        None => results.iter_mut().zip(addends).for_each(|(result, addend)| *result += addend),
    }
}
