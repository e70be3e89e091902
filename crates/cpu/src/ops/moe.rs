//! The mixture-of-experts (MoE) op: top-k routing, then a grouped GEMM.
//!
//! Rows are sorted by expert, so each chosen expert's weights are read once and no other expert's are read.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{Activation, DType, Result};

use super::{
    inputs::{GroupedInputs, InputBuffers},
    matmul::{MatMul, MatMulTarget, TASK_ROWS},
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
    pub top_k: usize,
    pub norm_topk_prob: bool,
    pub scales: Arc<[f32]>,
    pub activation: Activation,
}

/// One of the experts that a row is routed to.
#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its row once all choices are sorted by expert.
    sorted_row: usize,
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

/// The rows of a batch, grouped by the experts that they are routed to.
struct Routing {
    /// `top_k` for each row, from the highest score down.
    choices: Vec<Choice>,
    /// The row of the batch that each sorted row comes from.
    source_rows: Vec<usize>,
    /// The counting sort's next sorted row for each expert.
    cursors: Vec<usize>,
    /// Runs of at most [`TASK_ROWS`] sorted rows that share an expert.
    groups: Vec<Range<usize>>,
    /// The expert of each group.
    group_experts: Vec<usize>,
}

impl Routing {
    /// Sorts the first `count` choices by expert.
    fn sort(&mut self, moe: &PackedMoe, count: usize) {
        let Self { choices, source_rows, cursors, groups, group_experts } = self;
        let choices = &mut choices[..count];
        cursors.clear();
        cursors.resize(moe.experts.len(), 0);
        for choice in &*choices {
            cursors[choice.expert] += 1;
        }

        // Turn each expert's count into its first sorted row.
        groups.clear();
        group_experts.clear();
        let mut start = 0;
        for (expert, cursor) in cursors.iter_mut().enumerate() {
            let end = start + *cursor;
            *cursor = start;
            groups.extend((start..end).step_by(TASK_ROWS).map(|first| first..end.min(first + TASK_ROWS)));
            group_experts.resize(groups.len(), expert);
            start = end;
        }

        for (index, choice) in choices.iter_mut().enumerate() {
            choice.sorted_row = cursors[choice.expert];
            source_rows[choice.sorted_row] = index / moe.top_k;
            cursors[choice.expert] += 1;
        }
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
        let groups = experts + choices / TASK_ROWS;
        let routing = Routing {
            choices: vec![Choice::default(); choices],
            source_rows: vec![0; choices],
            cursors: Vec::with_capacity(experts),
            groups: Vec::with_capacity(groups),
            group_experts: Vec::with_capacity(groups),
        };
        Ok(Self { routing, sorted, hidden, reordered })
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
            Self::Gate => &expert.gate,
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
        if moe.shares_inputs {
            project(pool, Phase::GateAndUp, hidden);
        } else {
            project(pool, Phase::Gate, reordered);
            project(pool, Phase::Up, hidden);
            let values = &mut hidden[..input.len() / width * moe.top_k * hidden_width];
            pool.run_pieces("rows", values, MIN_TASK_FLOATS, |start, values, _| {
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
        let &Self { moe, scores, .. } = self;
        let experts = moe.experts.len();
        let count = scores.len() / experts * moe.top_k;
        pool.run_pieces("routing", &mut routing.choices[..count], ROUTING_ROWS * moe.top_k, |start, choices, _| {
            let rows = scores.chunks(experts).skip(start / moe.top_k);
            for (choices, scores) in choices.chunks_mut(moe.top_k).zip(rows) {
                moe.choose(scores, choices);
            }
        });
        routing.sort(moe, count);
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
            let gate = matches!(phase, Phase::GateAndUp).then_some((&expert.gate, moe.activation));
            let output = output.after(routing.groups[group].start * shape.rows);
            (arena, MatMulTarget { linear: phase.linear(expert), gate, residual: None, output })
        };
        pool.run("GEMM", routing.groups.len() * panels, |task, scratch| {
            let (group, panel) = (task / panels, task % panels);
            let (arena, target) = target_of(group);
            let matmul = MatMul { kernels, arena, input: inputs.of(&routing.groups[group]) };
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
        let top_k = self.moe.top_k;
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

impl PackedMoe {
    /// Fills `choices` with the experts that have the highest scores, weighted by their softmax.
    fn choose(&self, scores: &[f32], choices: &mut [Choice]) {
        // An insertion sort, during which `weight` holds the raw score.
        for (expert, &score) in scores.iter().enumerate() {
            let mut rank = expert.min(choices.len());
            while rank > 0 && score.total_cmp(&choices[rank - 1].weight).is_gt() {
                rank -= 1;
            }
            if rank < choices.len() {
                choices[rank..].rotate_right(1);
                choices[rank] = Choice { expert, weight: score, sorted_row: 0 };
            }
        }
        let largest = choices[0].weight;
        for choice in &mut *choices {
            choice.weight = libm::expf(choice.weight - largest);
        }
        let total: f32 = if self.norm_topk_prob {
            // The second term makes the result NaN if any score is, even one that was not chosen.
            choices.iter().map(|choice| choice.weight).sum::<f32>() + 0.0 * scores.iter().sum::<f32>()
        } else {
            scores.iter().map(|score| libm::expf(score - largest)).sum()
        };
        for choice in choices {
            choice.weight *= self.scales[choice.expert] / total;
        }
    }
}
