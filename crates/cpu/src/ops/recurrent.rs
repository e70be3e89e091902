//! The recurrent ops of hybrid models: token shift, causal convolution, the gated delta rule and Mamba-2.
//!
//! Each keeps its state in the sequence's slot. Speculative rows produce outputs but leave that state unchanged.

use std::{array, ops::Range, sync::Arc};

use tokenmill_core::{Batch, CausalConv, GatedDeltaNet, MAX_TAPS, Mamba2};

use crate::{
    kernels::{Kernels, PANEL_ROWS, PanelOutputs, SharedSlice, StateGates},
    runtime::{
        kv_cache::PagedCache,
        pool::{MIN_TASK_FLOATS, ThreadPool},
    },
    simd::prefetch,
};

/// The tokens that go through a panel of a state matrix at a time. Their queries and keys stay in the L1 cache with it.
const RUN: usize = 16;

/// What a recurrent op computes.
pub(crate) enum RecurrentOp {
    TokenShift,
    CausalConv1d(Arc<CausalConv>),
    DeltaRule(Arc<GatedDeltaNet>),
    Mamba2(Arc<Mamba2>),
}

/// The shape of an op that keeps a state matrix for each head. Mamba-2's `C`, `B` and `x` are its query, key and value.
#[derive(Clone, Copy)]
struct MatrixShape {
    heads: usize,
    key_size: usize,
    value_size: usize,
}

impl MatrixShape {
    fn of_delta_net(delta_net: &GatedDeltaNet) -> Self {
        Self { heads: delta_net.key_heads.len(), key_size: delta_net.key_size, value_size: delta_net.value_size }
    }

    fn of_mamba(mamba: &Mamba2) -> Self {
        Self { heads: mamba.rates.len(), key_size: mamba.state_size, value_size: mamba.head_size }
    }

    /// The floats in one head's matrix. It is stored in panels of columns, and the last panel is padded.
    fn head_len(self) -> usize {
        self.key_size * self.value_size.next_multiple_of(PANEL_ROWS)
    }
}

impl RecurrentOp {
    fn matrix_shape(&self) -> Option<MatrixShape> {
        match self {
            Self::TokenShift | Self::CausalConv1d(_) => None,
            Self::DeltaRule(delta_net) => Some(MatrixShape::of_delta_net(delta_net)),
            Self::Mamba2(mamba) => Some(MatrixShape::of_mamba(mamba)),
        }
    }

    /// The floats in its state, given the width of its output.
    pub fn state_len(&self, width: usize) -> usize {
        match (self, self.matrix_shape()) {
            (_, Some(shape)) => shape.heads * shape.head_len(),
            (Self::CausalConv1d(conv), _) => conv.taps.len() - width,
            _ => width,
        }
    }

    /// The scratch memory that a thread needs.
    pub fn scratch_len(&self) -> usize {
        self.matrix_shape().map_or(0, |shape| 2 * RUN * shape.key_size + shape.head_len())
    }
}

/// Advances a panel of one head's matrix, with the further arguments of [`Kernels::delta_rule`].
type ScanKernel<'a> = dyn Fn(usize, &[f32], &[StateGates], &mut [PanelOutputs], &mut [PanelOutputs]) + Sync + 'a;

/// A recurrence over state matrices.
struct Scan<'a> {
    shape: MatrixShape,
    /// The queries, keys and values.
    inputs: [&'a [f32]; 3],
    key_head_of: &'a (dyn Fn(usize) -> usize + Sync),
    /// The gates of a row and a head.
    gates_of: &'a (dyn Fn(usize, usize) -> StateGates + Sync),
    kernel: &'a ScanKernel<'a>,
}

/// One recurrent op, for one batch. No two spans of a batch have the same slot.
pub(crate) struct RecurrentStep<'a> {
    pub kernels: &'static dyn Kernels,
    pub batch: &'a Batch,
    pub slots: &'a mut PagedCache,
    /// Where its state lies in every slot.
    pub state: Range<usize>,
}

impl RecurrentStep<'_> {
    /// The inputs are in the order of the plan's op. Those that it does not have are empty.
    pub fn run(self, pool: &mut ThreadPool, op: &RecurrentOp, inputs: [&[f32]; 5], output: &mut [f32]) {
        match op {
            RecurrentOp::TokenShift => self.convolve_or_shift(pool, inputs[0], None, output),
            RecurrentOp::CausalConv1d(conv) => self.convolve_or_shift(pool, inputs[0], Some(conv), output),
            RecurrentOp::DeltaRule(delta_net) => self.delta_rule(pool, inputs, delta_net, output),
            RecurrentOp::Mamba2(mamba) => self.selective_scan(pool, inputs, mamba, output),
        }
    }

    /// A causal convolution, or a token shift if there is none. The state is the rows before the span, oldest
    /// first.
    fn convolve_or_shift(self, pool: &mut ThreadPool, input: &[f32], conv: Option<&CausalConv>, output: &mut [f32]) {
        let Self { kernels, batch, slots, state } = self;
        let width = input.len() / batch.tokens().len();
        let past_rows = state.len() / width;
        for span in batch.spans().iter().filter(|span| span.start == 0) {
            slots.floats_mut(span.slot, state.clone()).fill(0.0);
        }
        pool.run_pieces("rows", output, MIN_TASK_FLOATS.next_multiple_of(width), |start, output, _| {
            for (row, output) in (start / width..).zip(output.chunks_mut(width)) {
                let span = batch.span_of(row);
                let past = slots.floats(span.slot, state.clone());
                let window: [_; MAX_TAPS] = array::from_fn(|tap| {
                    // This counts through the past rows, and on into the span.
                    let at = row - span.rows.start + tap.min(past_rows);
                    if at < past_rows {
                        &past[at * width..]
                    } else {
                        &input[(span.rows.start + at - past_rows) * width..]
                    }
                });
                match conv {
                    Some(conv) => kernels.causal_conv1d(&window[..=past_rows], conv, output),
                    None => output.copy_from_slice(&window[0][..width]),
                }
            }
        });
        // Shift the last committed rows into the state.
        for span in batch.spans() {
            let [committed, _] = span.committed_and_speculative();
            let past = slots.floats_mut(span.slot, state.clone());
            let fresh = committed.len().min(past_rows) * width;
            past.copy_within(fresh.., 0);
            past[state.len() - fresh..].copy_from_slice(&input[committed.end * width - fresh..][..fresh]);
        }
    }

    fn delta_rule(self, pool: &mut ThreadPool, inputs: [&[f32]; 5], delta_net: &GatedDeltaNet, output: &mut [f32]) {
        let kernels = self.kernels;
        let [queries, keys, values, decays, betas] = inputs;
        let shape = MatrixShape::of_delta_net(delta_net);
        let gates_of = |row: usize, head: usize| {
            let at = row * shape.heads + head;
            StateGates {
                decay: decay_factor(delta_net.rates[head] * softplus(decays[at] + delta_net.biases[head])),
                strength: 1.0 / (1.0 + libm::expf(-betas[at])),
            }
        };
        let scan = Scan {
            shape,
            inputs: [queries, keys, values],
            key_head_of: &|head| delta_net.key_heads[head],
            gates_of: &gates_of,
            kernel: &|_, vectors, gates, matrix, values| kernels.delta_rule(vectors, gates, matrix, values),
        };
        self.scan(pool, scan, output);
    }

    fn selective_scan(self, pool: &mut ThreadPool, inputs: [&[f32]; 5], mamba: &Mamba2, output: &mut [f32]) {
        let kernels = self.kernels;
        let [x, b, c, dt, _] = inputs;
        let shape = MatrixShape::of_mamba(mamba);
        let groups = b.len() / (self.batch.tokens().len() * shape.key_size);
        let [least, most] = mamba.time_step_limit;
        let gates_of = |row: usize, head: usize| {
            let time_step = softplus(dt[row * shape.heads + head] + mamba.dt_biases[head]).clamp(least, most);
            StateGates { decay: decay_factor(mamba.rates[head] * time_step), strength: time_step }
        };
        let scan = Scan {
            shape,
            inputs: [c, b, x],
            key_head_of: &|head| head / (shape.heads / groups),
            gates_of: &gates_of,
            kernel: &|head, vectors, gates, matrix, values| {
                kernels.selective_scan(vectors, gates, mamba.skips[head], matrix, values)
            },
        };
        self.scan(pool, scan, output);
    }

    /// Takes every row through the state matrices of its sequence.
    fn scan(self, pool: &mut ThreadPool, scan: Scan, output: &mut [f32]) {
        let Self { batch, slots, state, .. } = self;
        let Scan { shape, inputs: [queries, keys, values], key_head_of, gates_of, kernel } = scan;
        let MatrixShape { heads, key_size, value_size } = shape;
        let head_len = shape.head_len();
        let key_width = keys.len() / batch.tokens().len();
        let spans = batch.spans();
        let output = SharedSlice::new(output);

        // Takes up to `RUN` rows through some panels of the state matrix of one head.
        let advance = |head: usize, first_panel: usize, rows: Range<usize>, matrix: &mut [f32], vectors: &mut [f32]| {
            let mut gates = [StateGates::default(); RUN];
            let key_head = key_head_of(head);
            for ((row, pair), gates) in rows.clone().zip(vectors.chunks_mut(2 * key_size)).zip(&mut gates) {
                let start = row * key_width + key_head * key_size;
                let (query, key) = pair.split_at_mut(key_size);
                query.copy_from_slice(&queries[start..][..key_size]);
                key.copy_from_slice(&keys[start..][..key_size]);
                *gates = gates_of(row, head);
            }
            for (panel, columns) in (first_panel..).zip(matrix.as_chunks_mut().0.chunks_mut(key_size)) {
                let len = PANEL_ROWS.min(value_size - panel * PANEL_ROWS);
                let start_of = |row: usize| (row * heads + head) * value_size + panel * PANEL_ROWS;
                let results = &mut [[0.0; PANEL_ROWS]; RUN][..rows.len()];
                for (row, result) in rows.clone().zip(&mut *results) {
                    result[..len].copy_from_slice(&values[start_of(row)..][..len]);
                    for line in [0, PANEL_ROWS / 2] {
                        prefetch(values.as_ptr().wrapping_add(start_of(row + RUN) + line));
                        prefetch(output.start().wrapping_add(start_of(row) + line));
                    }
                }
                kernel(head, vectors, &gates, columns, results);
                for (row, result) in rows.clone().zip(results) {
                    // SAFETY: each task has a different head, different panels or different rows.
                    unsafe { output.part(start_of(row)..start_of(row) + len) }.copy_from_slice(&result[..len]);
                }
            }
        };

        // The columns of a state matrix are independent, so its panels can be shared out if there are too few heads.
        let panels = value_size.div_ceil(PANEL_ROWS);
        let panel_len = head_len / panels;
        let parts = pool.parts_wanted(heads * spans.len()).min(panels);
        // Tasks are ordered by head, so that each thread's consecutive tasks include its share of a long span.
        pool.run("heads", heads * parts * spans.len(), |task, scratch| {
            let span = &spans[task % spans.len()];
            let part = task / spans.len() % parts;
            let head = task / spans.len() / parts;
            let own = part * panels / parts..(part + 1) * panels / parts;
            let start = state.start + head * head_len + own.start * panel_len;
            // SAFETY: each task has a different head, panels or slot, and nothing else is using the slots.
            let matrix = unsafe { slots.floats_shared(span.slot, start..start + own.len() * panel_len) };
            if span.start == 0 {
                matrix.fill(0.0);
            }
            let (vectors, copy) = scratch.split_at_mut(2 * RUN * key_size);
            let [committed, speculative] = span.committed_and_speculative();
            for rows in runs(committed) {
                advance(head, own.start, rows, matrix, vectors);
            }
            if !speculative.is_empty() {
                // These rows may be rejected, so they advance a copy of the state.
                let copy = &mut copy[..matrix.len()];
                copy.copy_from_slice(matrix);
                for rows in runs(speculative) {
                    advance(head, own.start, rows, copy, vectors);
                }
            }
        });
    }
}

/// Cuts rows into runs of at most [`RUN`].
fn runs(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(RUN).map(move |first| first..rows.end.min(first + RUN))
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { libm::log1pf(libm::expf(x)) }
}

/// `exp(exponent)`. A tiny result is flushed to zero, since multiplying subnormal numbers is slow.
fn decay_factor(exponent: f32) -> f32 {
    if exponent < -50.0 { 0.0 } else { libm::expf(exponent) }
}
