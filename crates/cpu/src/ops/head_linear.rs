//! Applies a linear layer of its own to each head of a row, as a grouped GEMM with a group for each head.

use std::ops::Range;

use tokenmill_core::DType;

use super::{
    context::CpuContext,
    matmul::{MatMul, MatMulTarget, TASK_ROWS},
    rowwise::reorder,
};
use crate::{kernels::SharedSlice, weights::pack::PackedLinear};

/// An [`Op::HeadLinear`](tokenmill_core::Op::HeadLinear) whose weights are packed.
pub(crate) struct PackedHeads {
    pub linears: Vec<PackedLinear>,
    /// Their distinct types.
    pub dtypes: Vec<DType>,
    /// The inputs of each.
    pub columns: usize,
}

impl PackedHeads {
    /// The most groups that a batch of so many rows makes.
    pub fn group_count(&self, rows: usize) -> usize {
        self.linears.len() * rows.div_ceil(TASK_ROWS)
    }
}

impl CpuContext {
    /// `input` is the index of the input's buffer. `sorted` has room for the input, to be ordered head by head.
    pub fn run_head_linear(&mut self, heads: &PackedHeads, input: usize, sorted: &mut [f32], output: &mut [f32]) {
        let Self { kernels, pool, arena, buffers, inputs, streamer, head_groups: groups, .. } = self;
        let PackedHeads { linears, dtypes, columns } = heads;
        let shape = &linears[0].matrix;
        let output_stride = linears.len() * shape.rows;
        let rows = output.len() / output_stride;
        groups.clear();
        for start in (0..linears.len()).map(|head| head * rows) {
            groups.extend((0..rows).step_by(TASK_ROWS).map(|first| start + first..start + rows.min(first + TASK_ROWS)));
        }
        let head_and_first_row = |group: &Range<usize>| (group.start / rows, group.start % rows);

        let sorted = SharedSlice::new(sorted);
        let grouped = inputs.prepare_groups(*kernels, pool, groups, *columns, dtypes, |group| {
            let group = &groups[group];
            let (head, first_row) = head_and_first_row(group);
            // SAFETY: each group has different rows, and is asked for once.
            let gathered = unsafe { sorted.part(group.start * columns..group.end * columns) };
            for (row, target) in (first_row..).zip(gathered.chunks_mut(*columns)) {
                let values = &buffers[input][(row * linears.len() + head) * columns..][..*columns];
                match &linears[head].column_order {
                    Some(order) => reorder(values, order, target),
                    None => target.copy_from_slice(values),
                }
            }
            gathered
        });

        let output = SharedSlice::new(output);
        let panels = shape.panels();
        pool.run("GEMM", groups.len() * panels, |task, scratch| {
            let group = &groups[task / panels];
            let (head, first_row) = head_and_first_row(group);
            let output = output.after(first_row * output_stride + head * shape.rows);
            let target = MatMulTarget {
                linear: &linears[head],
                gate: None,
                has_gelu: false,
                residual: None,
                output,
                output_stride,
            };
            let matmul = MatMul { kernels: *kernels, arena, input: grouped.of(group), lora: None };
            // SAFETY: each task has a different head, panel or rows.
            unsafe { matmul.run_panel(streamer, &target, task % panels, [None; 2], scratch) };
        });
        linears.iter().for_each(PackedLinear::release);
    }
}
