//! The batches of a trial: a prompt, and a tail of a few tokens that can be run in steps of any size.
//!
//! The tail stands deep in the context, where attention has many pages to join. Its block table names the prompt's pages
//! over and over, so that no long prompt has to be computed.

use std::ops::Range;

use tokenmill_core::{Batch, Limits, PAGE_SIZE, Plan, SeqState};

/// The tokens of the tail. In one step they get the prefill kernels.
const TAIL_ROWS: usize = 16;

/// An encoder's tail is a text of its own, which is short enough for the decode kernels.
const SHORT_TEXT_ROWS: usize = 8;

/// The pages before the tail, where the model allows so many. Each split of attention then gets two or more.
const DEEP_PAGES: usize = 130;

/// The pages that the prompt fills whole. Their number is odd, so that the pages of one split differ.
const FULL_PAGES: usize = 3;

/// The page that takes the tail.
const TAIL_PAGE: u32 = 4;

pub(super) struct Probe {
    limits: Limits,
    tail: Range<usize>,
    /// The pages before the tail.
    deep_pages: usize,
    /// The rows of encoder output that a decoder with cross-attention needs.
    encoder_rows: Option<usize>,
}

impl Probe {
    /// The most tokens in the prompt and the tail together.
    pub const ROWS: usize = 256;

    /// `limits` are those of the whole plan, for one sequence of [`Self::ROWS`] tokens.
    pub fn new(plan: &Plan, limits: Limits) -> Self {
        let encoder_rows = plan.caches.iter().find_map(|cache| cache.encoder_rows);
        // The last layer computes only the rows that are asked for, so all are.
        let limits = Limits { output_rows: limits.rows, ..limits };
        if limits.non_causal {
            let rows = limits.context;
            return Self { limits, tail: rows - SHORT_TEXT_ROWS.min(rows / 2)..rows, deep_pages: 0, encoder_rows };
        }
        // A decoder's context cannot be longer than its cross-attention.
        let context = (DEEP_PAGES * PAGE_SIZE + TAIL_ROWS).min(encoder_rows.unwrap_or(usize::MAX));
        let rows = Self::ROWS.min(context);
        let tail = rows - TAIL_ROWS.min(rows / 2)..rows;
        let limits = Limits { context, pages: TAIL_PAGE as usize + 1, ..limits };
        Self { limits, deep_pages: (context - tail.len()) / PAGE_SIZE, tail, encoder_rows }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn rows(&self) -> usize {
        self.tail.end
    }

    pub fn tail(&self) -> Range<usize> {
        self.tail.clone()
    }

    /// The rows and the batch of each step, with the tail in steps of `step_rows`. An encoder takes only whole texts, so it
    /// gets both in one step, or else each in its own.
    pub fn steps(&self, step_rows: usize) -> Vec<(Range<usize>, Batch)> {
        let Range { start, end } = self.tail;
        if self.limits.non_causal && step_rows >= self.tail.len() {
            let mut batch = self.prompt_step();
            batch.push(0, &vec![0; end - start], &[TAIL_PAGE], end - start);
            return vec![(0..end, batch)];
        }
        let mut steps = vec![(0..start, self.prompt_step())];
        if self.limits.non_causal {
            steps.push((self.tail(), self.decode_step()));
            return steps;
        }
        let pages = Vec::from_iter((0..self.deep_pages).map(|index| (index % FULL_PAGES) as u32).chain([TAIL_PAGE]));
        for first in self.tail().step_by(step_rows) {
            let rows = first..end.min(first + step_rows);
            let batch = self.batch(self.deep_pages * PAGE_SIZE + first - start, rows.len(), &pages);
            steps.push((rows, batch));
        }
        steps
    }

    pub fn prompt_step(&self) -> Batch {
        let mut batch = self.batch(0, self.tail.start, &[0, 1, 2, 3]);
        if let Some(len) = self.encoder_rows {
            let width = self.limits.input_embed_width;
            batch.add_input_embeds(&noise(len * width, 1.0), width, None);
        }
        batch
    }

    /// One token after the prompt or, for an encoder, the short text.
    pub fn decode_step(&self) -> Batch {
        if self.limits.non_causal {
            self.batch(0, self.tail.len(), &[TAIL_PAGE])
        } else {
            self.batch(self.tail.start, 1, &[0, 1, 2, 3])
        }
    }

    fn batch(&self, start: usize, len: usize, pages: &[u32]) -> Batch {
        let windows = if self.limits.window > 0 { pages } else { &[] };
        let mut batch = Batch::default();
        batch.push_with_state(start, &vec![0; len], pages, len, SeqState { windows, ..SeqState::default() });
        batch
    }
}

/// The same values of no pattern each time, from `-scale` to `scale`.
pub(super) fn noise(len: usize, scale: f32) -> Vec<f32> {
    let mut state = 1_u32;
    let mut next = || {
        // This is Marsaglia's xorshift generator.
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        scale * (state as i32 as f32 / i32::MAX as f32)
    };
    (0..len).map(|_| next()).collect()
}
