//! Runs a mixture of experts. Rows are grouped by expert, so each chosen expert is read once and no other is read.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{Activation, DType, Result};

use super::{
    inputs::InputBuffers,
    matmul::{MatMul, MatMulTarget, TASK_ROWS},
};
use crate::{
    kernels::{Kernels, SharedSlice},
    runtime::{
        buffer::Buffer,
        pool::{MIN_TASK_FLOATS, ThreadPool},
    },
    weights::{expert_cache::ExpertCache, pack::PackedLinear, streaming::Streamer},
};

/// A [`tokenmill_core::Moe`] whose weights are packed.
pub(crate) struct PackedMoe {
    /// The gate, up and down of each expert.
    pub experts: Vec<[PackedLinear; 3]>,
    /// The types of the gates and ups, and those of the downs.
    pub dtypes: [Vec<DType>; 2],
    /// The number of its shelf, if its experts are streamed.
    pub expert_cache: Option<usize>,
    pub top_k: usize,
    pub norm_topk_prob: bool,
    pub scales: Arc<[f32]>,
    pub activation: Activation,
}

/// One of the experts of one row.
#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its row among those that are sorted by expert.
    place: usize,
}

/// The most that any mixture in a segment needs.
#[derive(Default)]
pub(crate) struct MoeSizes {
    pub choices: usize,
    pub experts: usize,
    pub width: usize,
    pub hidden: usize,
}

impl MoeSizes {
    pub fn bytes(&self) -> usize {
        self.choices * (4 * (self.width + self.hidden) + size_of::<(Choice, usize)>())
    }
}

/// The memory that mixtures share.
pub(crate) struct MoeWorkspace {
    /// Row by row, from the highest score down.
    choices: Vec<Choice>,
    /// The row of the batch that each sorted row stands for.
    sources: Vec<usize>,
    ends: Vec<usize>,
    /// Runs of sorted rows, and the expert of each.
    groups: Vec<Range<usize>>,
    owners: Vec<usize>,
    /// The sorted inputs, and later the sorted results.
    outer: Buffer<f32>,
    hidden: Buffer<f32>,
}

impl MoeWorkspace {
    pub fn new(&MoeSizes { choices, experts, width, hidden }: &MoeSizes) -> Result<Self> {
        let groups = experts + choices / TASK_ROWS;
        let (outer, hidden) = (Buffer::new(choices * width)?, Buffer::new(choices * hidden)?);
        Ok(Self {
            choices: vec![Choice::default(); choices],
            sources: vec![0; choices],
            ends: Vec::with_capacity(experts),
            groups: Vec::with_capacity(groups),
            owners: Vec::with_capacity(groups),
            outer,
            hidden,
        })
    }

    /// Sorts the first `count` choices by expert.
    fn sort(&mut self, moe: &PackedMoe, count: usize) {
        let Self { choices, sources, ends, groups, owners, .. } = self;
        ends.clear();
        ends.resize(moe.experts.len(), 0);
        choices[..count].iter().for_each(|choice| ends[choice.expert] += 1);
        groups.clear();
        owners.clear();
        let mut next = 0;
        for (expert, end) in ends.iter_mut().enumerate() {
            (*end, next) = (next, next + *end);
            groups.extend((*end..next).step_by(TASK_ROWS).map(|first| first..next.min(first + TASK_ROWS)));
            owners.resize(groups.len(), expert);
        }
        for (index, choice) in choices[..count].iter_mut().enumerate() {
            choice.place = ends[choice.expert];
            sources[choice.place] = index / moe.top_k;
            ends[choice.expert] += 1;
        }
    }
}

/// One mixture in one step.
pub(crate) struct MoeStep<'a> {
    pub kernels: &'static dyn Kernels,
    pub arena: &'a [u8],
    pub streamer: &'a Streamer,
    pub expert_cache: Option<&'a mut ExpertCache>,
    pub moe: &'a PackedMoe,
    pub input: &'a [f32],
    pub scores: &'a [f32],
    pub residual: Option<&'a [f32]>,
}

impl MoeStep<'_> {
    pub fn run(
        self,
        pool: &mut ThreadPool,
        inputs: &mut InputBuffers,
        workspace: &mut MoeWorkspace,
        output: &mut [f32],
    ) {
        let Self { kernels, arena, streamer, expert_cache, moe, input, scores, residual } = self;
        let (experts, top_k, [_, up, down]) = (moe.experts.len(), moe.top_k, &moe.experts[0]);
        let (count, widths) = (scores.len() / experts * top_k, [down.matrix.rows, up.matrix.rows]);
        pool.run_pieces(&mut workspace.choices[..count], 16 * top_k, |start, choices, _| {
            for (choices, scores) in choices.chunks_mut(top_k).zip(scores.chunks(experts).skip(start / top_k)) {
                moe.choose(scores, choices);
            }
        });
        workspace.sort(moe, count);

        let MoeWorkspace { choices, sources, groups, owners, outer, hidden, .. } = workspace;
        let expert_cache = expert_cache.map(|expert_cache| {
            expert_cache.update(
                pool,
                streamer,
                &moe.experts,
                owners.iter().copied().zip(groups.iter().map(Range::len)),
            );
            &*expert_cache
        });
        let sorted = [SharedSlice::new(outer), SharedSlice::new(hidden)];
        // The first half goes from the outer rows to the hidden ones, and the second comes back.
        for half in 0..2 {
            let (columns, width) = (widths[half], widths[1 - half]);
            let grouped = inputs.prepare_groups(kernels, pool, groups, columns, &moe.dtypes[half], |rows| {
                // SAFETY: each group has different rows, and is asked for once, while nothing else uses them.
                let values = unsafe { sorted[half].part(rows.start * columns..rows.end * columns) };
                for (values, row) in values.chunks_mut(columns).zip(&sources[rows]).filter(|_| half == 0) {
                    values.copy_from_slice(&input[row * columns..][..columns]);
                }
                values
            });
            let panels = [up, down][half].matrix.panels();
            pool.run(groups.len() * panels, |task, scratch| {
                let (rows, expert) = (&groups[task / panels], owners[task / panels]);
                let shelved = expert_cache
                    .and_then(|expert_cache| Some((&expert_cache.arena[..], expert_cache.resident[expert].as_ref()?)));
                let (arena, [gate, up, down]) = shelved.unwrap_or((arena, &moe.experts[expert]));
                let (map, gate) = if half == 0 { (up, Some((gate, moe.activation))) } else { (down, None) };
                let target = MatMulTarget {
                    linear: map,
                    gate,
                    residual: None,
                    output: sorted[1 - half].after(rows.start * width),
                };
                let matmul = MatMul { kernels, arena, input: grouped.of(rows) };
                // SAFETY: each task has a different panel or different rows.
                unsafe { matmul.run_panel(streamer, &target, task % panels, [None; 2], scratch) };
            });
        }

        let width = widths[0];
        pool.run_pieces(output, (MIN_TASK_FLOATS / top_k).max(1).next_multiple_of(width), |start, output, _| {
            for (row, sums) in (start / width..).zip(output.chunks_mut(width)) {
                sums.fill(0.0);
                for choice in &choices[row * top_k..][..top_k] {
                    kernels.accumulate(&outer[choice.place * width..], choice.weight, sums);
                }
                residual.into_iter().for_each(|residual| kernels.accumulate(&residual[row * width..], 1.0, sums));
            }
        });
    }
}

impl PackedMoe {
    fn choose(&self, scores: &[f32], choices: &mut [Choice]) {
        for (expert, &score) in scores.iter().enumerate() {
            // The weights are scores until all have been seen.
            let mut rank = expert.min(choices.len());
            while rank > 0 && score.total_cmp(&choices[rank - 1].weight).is_gt() {
                rank -= 1;
            }
            if let Some(lower) = choices.get_mut(rank..).filter(|lower| !lower.is_empty()) {
                lower.rotate_right(1);
                lower[0] = Choice { expert, weight: score, place: 0 };
            }
        }
        let largest = choices[0].weight;
        choices.iter_mut().for_each(|choice| choice.weight = (choice.weight - largest).exp());
        let total: f32 = match self.norm_topk_prob {
            // A score that is NaN must spoil the result, even if it was not chosen.
            true => choices.iter().map(|choice| choice.weight).sum::<f32>() + 0.0 * scores.iter().sum::<f32>(),
            false => scores.iter().map(|score| (score - largest).exp()).sum(),
        };
        choices.iter_mut().for_each(|choice| choice.weight *= self.scales[choice.expert] / total);
    }
}
