//! The mixture-of-experts (MoE) op: top-k routing, then a grouped GEMM.
//!
//! Rows are sorted by expert, so each chosen expert's weights are read once and no other expert's are read.

use std::ops::Range;

use tokenmill_core::{Activation, DType, Result};

use super::{
    inputs::{GroupedInputs, InputBuffers},
    matmul::{MatMul, MatMulTarget},
    routing::{Choice, Router, Routing},
    rowwise::reorder,
};
use crate::{
    kernels::{Kernels, SharedSlice},
    runtime::{
        buffer::Buffer,
        pool::{MIN_TASK_FLOATS, ThreadPool},
    },
    weights::{
        expert_cache::ExpertCache,
        pack::{PackedExpert, PackedLinear},
        streaming::Streamer,
    },
};

/// The rows that one task routes.
const ROUTING_ROWS: usize = 4;

/// A [`tokenmill_core::Moe`] whose weights are packed.
pub(crate) struct PackedMoe {
    pub experts: Vec<PackedExpert>,
    /// The distinct types of the gate and up projections.
    pub up_dtypes: Vec<DType>,
    /// The distinct types of the down projections.
    pub down_dtypes: Vec<DType>,
    /// Whether each expert's gate and up projections take their input in the same order.
    pub shares_inputs: bool,
    /// The index of its [`ExpertCache`], if its experts are streamed.
    pub expert_cache: Option<usize>,
    pub router: Router,
    pub activation: Activation,
}

/// The largest sizes of any MoE layer in a segment.
#[derive(Clone, Copy, Default)]
pub(crate) struct MoeSizes {
    /// Rows times `top_k`.
    pub choices: usize,
    pub experts: usize,
    /// The width of the layer's input and output.
    pub width: usize,
    /// The width of an expert's hidden layer.
    pub hidden: usize,
    /// The same, if any weights have a column order, and otherwise 0.
    pub reordered: usize,
}

impl MoeSizes {
    /// Grows to cover another layer.
    pub fn include(&mut self, other: Self) {
        self.choices = self.choices.max(other.choices);
        self.experts = self.experts.max(other.experts);
        self.width = self.width.max(other.width);
        self.hidden = self.hidden.max(other.hidden);
        self.reordered = self.reordered.max(other.reordered);
    }

    /// The memory that a workspace of these sizes takes.
    pub fn bytes(&self) -> usize {
        self.choices * (4 * (self.width + self.hidden + self.reordered) + size_of::<(Choice, usize)>())
    }
}

/// The memory that all MoE layers share.
pub(crate) struct MoeWorkspace {
    routing: Routing,
    /// The sorted inputs of the experts, and later their sorted outputs.
    sorted: Buffer<f32>,
    /// The experts' hidden activations, in the same order.
    hidden: Buffer<f32>,
    /// For weights with a column order: the gates, and later the hidden activations in that order.
    reordered: Buffer<f32>,
}

impl MoeWorkspace {
    pub fn new(&MoeSizes { choices, experts, width, hidden, reordered }: &MoeSizes) -> Result<Self> {
        let sorted = Buffer::new(choices * width)?;
        let hidden = Buffer::new(choices * hidden)?;
        let reordered = Buffer::new(choices * reordered)?;
        Ok(Self { routing: Routing::new(choices, experts), sorted, hidden, reordered })
    }
}

/// The matmuls of an expert. The first does the work of the next two, if those have the same input.
#[derive(Clone, Copy)]
enum Phase {
    GateAndUp,
    Gate,
    Up,
    Down,
}

impl Phase {
    fn linear(self, expert: &PackedExpert) -> &PackedLinear {
        match self {
            Self::Gate => expert.gate.as_ref().unwrap_or(&expert.up),
            Self::GateAndUp | Self::Up => &expert.up,
            Self::Down => &expert.down,
        }
    }
}

/// One MoE layer, for one batch.
pub(crate) struct MoeStep<'a> {
    pub kernels: &'static dyn Kernels,
    pub arena: &'a [u8],
    pub streamer: &'a Streamer,
    pub expert_cache: Option<&'a mut ExpertCache>,
    pub moe: &'a PackedMoe,
    pub input: &'a [f32],
    /// The router's logits.
    pub scores: &'a [f32],
    pub residual: Option<&'a [f32]>,
}

impl MoeStep<'_> {
    pub fn run(
        mut self,
        pool: &mut ThreadPool,
        inputs: &mut InputBuffers,
        workspace: &mut MoeWorkspace,
        output: &mut [f32],
    ) {
        let Self { kernels, moe, input, .. } = self;
        let MoeWorkspace { routing, sorted, hidden, reordered } = workspace;
        let width = moe.experts[0].down.matrix.rows;
        let hidden_width = moe.experts[0].up.matrix.rows;

        self.route(pool, routing);
        if let Some(cache) = &mut self.expert_cache {
            let uses = routing.group_experts.iter().copied().zip(routing.groups.iter().map(Range::len));
            cache.update(pool, self.streamer, &moe.experts, uses);
        }

        let column_order = |phase: Phase, group: usize| {
            phase.linear(&moe.experts[routing.group_experts[group]]).column_order.as_deref()
        };
        let shared_sorted = SharedSlice::new(sorted);
        let mut project = |pool: &mut ThreadPool, phase: Phase, output: &mut [f32]| {
            let grouped = inputs.prepare_groups(kernels, pool, &routing.groups, width, &moe.up_dtypes, |group| {
                let rows = routing.groups[group].clone();
                // SAFETY: each group has different rows, and is asked for once, while nothing else uses them.
                let gathered = unsafe { shared_sorted.part(rows.start * width..rows.end * width) };
                for (target, row) in gathered.chunks_mut(width).zip(&routing.source_rows[rows]) {
                    let row = &input[row * width..][..width];
                    match column_order(phase, group) {
                        Some(order) => reorder(row, order, target),
                        None => target.copy_from_slice(row),
                    }
                }
                gathered
            });
            self.grouped_gemm(pool, phase, routing, &grouped, &SharedSlice::new(output));
        };
        let hidden_len = input.len() / width * moe.router.top_k * hidden_width;
        if moe.experts[0].gate.is_none() {
            project(pool, Phase::Up, hidden);
            pool.run_pieces("rows", &mut hidden[..hidden_len], MIN_TASK_FLOATS, |_, values, scratch| {
                scratch[..values.len()].copy_from_slice(values);
                kernels.gate(moe.activation, scratch, values);
            });
        } else if moe.shares_inputs {
            project(pool, Phase::GateAndUp, hidden);
        } else {
            project(pool, Phase::Gate, reordered);
            project(pool, Phase::Up, hidden);
            pool.run_pieces("rows", &mut hidden[..hidden_len], MIN_TASK_FLOATS, |start, values, _| {
                kernels.gate(moe.activation, &reordered[start..][..values.len()], values);
            });
        }

        let shared_reordered = SharedSlice::new(reordered);
        let grouped = inputs.prepare_groups(kernels, pool, &routing.groups, hidden_width, &moe.down_dtypes, |group| {
            let rows = &routing.groups[group];
            let range = rows.start * hidden_width..rows.end * hidden_width;
            let Some(order) = column_order(Phase::Down, group) else { return &hidden[range] };
            // SAFETY: as above.
            let targets = unsafe { shared_reordered.part(range.clone()) };
            for (target, row) in targets.chunks_mut(hidden_width).zip(hidden[range].chunks(hidden_width)) {
                reorder(row, order, target);
            }
            targets
        });
        self.grouped_gemm(pool, Phase::Down, routing, &grouped, &shared_sorted);

        self.combine(pool, routing, sorted, width, output);
    }

    /// Chooses the experts of each row, and groups the rows by expert.
    fn route(&self, pool: &mut ThreadPool, routing: &mut Routing) {
        let &Self { kernels, moe, scores, .. } = self;
        let experts = moe.experts.len();
        let top_k = moe.router.top_k;
        let count = scores.len() / experts * top_k;
        pool.run_pieces("routing", &mut routing.choices[..count], ROUTING_ROWS * top_k, |start, choices, scratch| {
            for (choices, logits) in choices.chunks_mut(top_k).zip(scores.chunks(experts).skip(start / top_k)) {
                moe.router.choose(kernels, logits, choices, scratch);
            }
        });
        routing.sort(&moe.router, count);
    }

    /// Multiplies each group of rows by the weights of its expert.
    fn grouped_gemm(
        &self,
        pool: &mut ThreadPool,
        phase: Phase,
        routing: &Routing,
        inputs: &GroupedInputs,
        output: &SharedSlice<f32>,
    ) {
        let &Self { kernels, streamer, moe, .. } = self;
        let shape = &phase.linear(&moe.experts[0]).matrix;
        let panels = shape.panels();
        // A group's weights, with the arena that they refer to.
        let target_of = |group: usize| {
            let index = routing.group_experts[group];
            let cached = self.expert_cache.as_ref().and_then(|cache| cache.get(index));
            let (arena, expert) = cached.unwrap_or((self.arena, &moe.experts[index]));
            let gate = expert.gate.as_ref().filter(|_| matches!(phase, Phase::GateAndUp));
            let gate = gate.map(|gate| (gate, moe.activation));
            let output = output.after(routing.groups[group].start * shape.rows);
            (
                arena,
                MatMulTarget {
                    linear: phase.linear(expert),
                    gate,
                    has_gelu: false,
                    residual: None,
                    output,
                    output_stride: shape.rows,
                },
            )
        };
        pool.run("GEMM", routing.groups.len() * panels, |task, scratch| {
            let (group, panel) = (task / panels, task % panels);
            let (arena, target) = target_of(group);
            let matmul = MatMul { kernels, arena, input: inputs.of(&routing.groups[group]), lora: None };
            // SAFETY: each task has a different panel or different rows.
            unsafe { matmul.run_panel(streamer, &target, panel, [None; 2], scratch) };
            if panel + 1 == panels {
                target.release();
            }
        });
        // Another thread may still have been reading an expert when its last panel was done.
        if self.expert_cache.is_some() {
            for group in 0..routing.groups.len() {
                target_of(group).1.release();
            }
        }
    }

    /// Sets each output row to the weighted sum of its experts' results, plus the residual.
    fn combine(&self, pool: &mut ThreadPool, routing: &Routing, results: &[f32], width: usize, output: &mut [f32]) {
        let &Self { kernels, residual, .. } = self;
        let top_k = self.moe.router.top_k;
        let piece_len = (MIN_TASK_FLOATS / top_k).max(1).next_multiple_of(width);
        pool.run_pieces("combine", output, piece_len, |start, output, _| {
            for (row, sums) in (start / width..).zip(output.chunks_mut(width)) {
                sums.fill(0.0);
                for choice in &routing.choices[row * top_k..][..top_k] {
                    kernels.accumulate(&results[choice.sorted_row * width..], choice.weight, sums);
                }
                if let Some(residual) = residual {
                    kernels.accumulate(&residual[row * width..], 1.0, sums);
                }
            }
        });
    }
}
