//! Spreads the ops that keep their state in slots over the threads.

use std::{array, ops::Range, sync::Arc};

use tokenmill_core::{Batch, GatedDeltaNet, MAX_TAPS};

use crate::{
    kernels::{Kernels, PANEL_ROWS, SharedSlice},
    runtime::{
        kv_cache::PagedCache,
        pool::{MIN_TASK_FLOATS, ThreadPool},
    },
    simd::prefetch,
};

/// The tokens that go through a panel of a matrix at a time. Their queries and keys stay in the L1 cache beside it.
const RUN: usize = 16;

/// What such an op computes.
pub(crate) enum RecurrentOp {
    TokenShift,
    CausalConv1d(Arc<[f32]>),
    Delta(Arc<GatedDeltaNet>),
}

/// Each head's matrix lies panel by panel, and the last panel is padded.
fn matrix_len(delta_net: &GatedDeltaNet) -> usize {
    delta_net.key_size * delta_net.value_size.next_multiple_of(PANEL_ROWS)
}

impl RecurrentOp {
    /// The length of its state, given that of its output.
    pub fn state_len(&self, width: usize) -> usize {
        match self {
            Self::TokenShift => width,
            Self::CausalConv1d(taps) => taps.len() - width,
            Self::Delta(delta_net) => delta_net.key_heads.len() * matrix_len(delta_net),
        }
    }

    /// The scratch memory that a thread needs.
    pub fn scratch_len(&self) -> usize {
        if let Self::Delta(delta_net) = self { 2 * RUN * delta_net.key_size + matrix_len(delta_net) } else { 0 }
    }
}

/// One such op in one step. No two spans of a batch have the same slot.
pub(crate) struct RecurrentStep<'a> {
    pub kernels: &'static dyn Kernels,
    pub batch: &'a Batch,
    pub slots: &'a mut PagedCache,
    /// Where its state lies in every slot.
    pub place: Range<usize>,
}

impl RecurrentStep<'_> {
    /// Only a delta rule has more than one input.
    pub fn run(self, pool: &mut ThreadPool, rule: &RecurrentOp, inputs: [&[f32]; 5], output: &mut [f32]) {
        match rule {
            RecurrentOp::TokenShift => self.look_back(pool, inputs[0], None, output),
            RecurrentOp::CausalConv1d(taps) => self.look_back(pool, inputs[0], Some(taps), output),
            RecurrentOp::Delta(delta_net) => self.delta_rule(pool, inputs, delta_net, output),
        }
    }

    /// A convolution, or without taps a delay. The state is the rows before the span, the oldest first.
    fn look_back(self, pool: &mut ThreadPool, input: &[f32], taps: Option<&[f32]>, output: &mut [f32]) {
        let Self { kernels, batch, slots, place } = self;
        let width = input.len() / batch.tokens().len();
        let earlier = place.len() / width;
        for span in batch.spans().iter().filter(|span| span.start == 0) {
            slots.floats_mut(span.slot, place.clone()).fill(0.0);
        }
        pool.run_pieces(output, MIN_TASK_FLOATS.next_multiple_of(width), |start, output, _| {
            for (row, output) in (start / width..).zip(output.chunks_mut(width)) {
                let span = batch.span_of(row);
                let (past, own) = (slots.floats(span.slot, place.clone()), row - span.rows.start);
                let rows: [_; MAX_TAPS] = array::from_fn(|tap| match own + tap.min(earlier) {
                    at if at < earlier => &past[at * width..],
                    at => &input[(span.rows.start + at - earlier) * width..],
                });
                match taps {
                    Some(taps) => kernels.causal_conv1d(&rows[..=earlier], taps, output),
                    None => output.copy_from_slice(&rows[0][..width]),
                }
            }
        });
        for span in batch.spans() {
            let [committed, _] = span.committed_and_speculative();
            let (past, fresh) = (slots.floats_mut(span.slot, place.clone()), committed.len().min(earlier) * width);
            past.copy_within(fresh.., 0);
            past[place.len() - fresh..].copy_from_slice(&input[committed.end * width - fresh..][..fresh]);
        }
    }

    fn delta_rule(self, pool: &mut ThreadPool, inputs: [&[f32]; 5], delta_net: &GatedDeltaNet, output: &mut [f32]) {
        let ([queries, keys, values, decays, betas], Self { kernels, batch, slots, place }) = (inputs, self);
        let &GatedDeltaNet { key_size, value_size, ref key_heads, ref rates, ref biases } = delta_net;
        let (heads, key_width, output) = (key_heads.len(), keys.len() / batch.tokens().len(), SharedSlice::new(output));
        let head_len = place.len() / heads;
        // Heads come first, so that each thread's run of tasks has its share of a long span.
        pool.run(heads * batch.spans().len(), |task, scratch| {
            let (head, span) = (task / batch.spans().len(), &batch.spans()[task % batch.spans().len()]);
            let start = place.start + head * head_len;
            // SAFETY: each task has a different head or a different slot, and nothing else is using the slots.
            let matrix = unsafe { slots.floats_shared(span.slot, start..start + head_len) };
            if span.start == 0 {
                matrix.fill(0.0);
            }
            let ((vectors, copy), [committed, speculative]) =
                (scratch.split_at_mut(2 * RUN * key_size), span.committed_and_speculative());
            let runs =
                |rows: Range<usize>| rows.clone().step_by(RUN).map(move |first| first..rows.end.min(first + RUN));
            for rows in runs(committed).chain(runs(speculative.clone())) {
                if rows.start == speculative.start {
                    copy[..head_len].copy_from_slice(matrix);
                }
                let matrix = if rows.start < speculative.start { &mut *matrix } else { &mut copy[..head_len] };
                let mut factors = [[0.0; 2]; RUN];
                for ((row, pair), factors) in rows.clone().zip(vectors.chunks_mut(2 * key_size)).zip(&mut factors) {
                    for (own, all) in pair.chunks_mut(key_size).zip([queries, keys]) {
                        own.copy_from_slice(&all[row * key_width + key_heads[head] * key_size..][..key_size]);
                    }
                    let at = row * heads + head;
                    *factors = [decay_factor(rates[head], decays[at] + biases[head]), 1.0 / (1.0 + (-betas[at]).exp())];
                }
                for (panel, columns) in matrix.as_chunks_mut().0.chunks_mut(key_size).enumerate() {
                    let len = PANEL_ROWS.min(value_size - panel * PANEL_ROWS);
                    let part = |row: usize| (row * heads + head) * value_size + panel * PANEL_ROWS;
                    let results = &mut [[0.0; PANEL_ROWS]; RUN][..rows.len()];
                    for (row, result) in rows.clone().zip(&mut *results) {
                        result[..len].copy_from_slice(&values[part(row)..][..len]);
                        for line in [0, PANEL_ROWS / 2] {
                            prefetch(values.as_ptr().wrapping_add(part(row + RUN) + line));
                            prefetch(output.start().wrapping_add(part(row) + line));
                        }
                    }
                    kernels.delta_rule(vectors, &factors, columns, results);
                    for (row, result) in rows.clone().zip(results) {
                        // SAFETY: each task has a different head or different rows.
                        unsafe { output.part(part(row)..part(row) + len) }.copy_from_slice(&result[..len]);
                    }
                }
            }
        });
    }
}

/// `exp(rate × softplus(decay))`. Where next to nothing is kept, nothing is, since subnormal products are slow.
fn decay_factor(rate: f32, decay: f32) -> f32 {
    let exponent = rate * if decay > 20.0 { decay } else { decay.exp().ln_1p() };
    if exponent < -50.0 { 0.0 } else { exponent.exp() }
}
