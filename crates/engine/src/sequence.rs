//! One sequence as the scheduler sees it: its tokens, its status and its share of the KV cache.

use std::{collections::BTreeSet, iter, ops::Range, sync::Arc};

use tokenmill_core::{Batch, Limits, PAGE_SIZE, Result, SeqState, ensure};

use crate::{
    kv::SeqKv,
    request::{EncoderInput, Request},
};

/// Where a sequence is in its life. Preemption takes it from `Restoring` or `Running` back to `Waiting`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    /// Its encoder input has yet to be encoded.
    WaitingForEncoder,
    /// It has no KV pages.
    Waiting,
    /// It has its pages, but sits out this step because more of its prompt may be in the disk cache.
    Restoring,
    /// It has its pages, and is in prefill or decode.
    Running,
    /// It has stopped, failed or been cancelled, and is removed before the next step.
    Finished,
}

/// `J` is what the scheduler's owner keeps with each sequence.
pub(crate) struct Sequence<J> {
    /// The prompt, and the tokens generated so far.
    pub tokens: Vec<u32>,
    pub status: Status,
    /// Backpressure: in any status, it is neither admitted nor scheduled while its reader is behind.
    pub is_paused: bool,
    /// The first position whose logits it still needs. Only earlier positions can come from the prefix cache.
    pub next_output: usize,
    pub kv: SeqKv,
    /// Whether its pages join the prefix cache.
    pub cacheable: bool,
    /// The positions at which a state checkpoint is still to be saved.
    pub checkpoints: BTreeSet<usize>,
    encoder_input: Option<Arc<EncoderInput>>,
    pub job: J,
}

/// Rows of encoder output that go into a step with a sequence's tokens.
pub(crate) struct InputEmbeds<'a> {
    pub rows: &'a [f32],
    /// The position from which they replace token embeddings. It is `None` if they are for cross-attention.
    pub replace_from: Option<usize>,
}

impl<J> Sequence<J> {
    /// `output_rows` is the number of the prompt's last positions whose logits are needed.
    pub fn new(request: Request, output_rows: usize, job: J) -> Self {
        let Request { tokens, encoder_input, cacheable, scope, checkpoints } = request;
        Self {
            status: if encoder_input.is_some() { Status::WaitingForEncoder } else { Status::Waiting },
            is_paused: false,
            next_output: tokens.len() - output_rows,
            tokens,
            kv: SeqKv::new(scope),
            cacheable,
            checkpoints: checkpoints.into_iter().collect(),
            encoder_input,
            job,
        }
    }

    /// Whether it has been given its pages, and has not finished.
    pub fn is_admitted(&self) -> bool {
        matches!(self.status, Status::Restoring | Status::Running)
    }

    /// Whether it can be part of the next step.
    pub fn is_runnable(&self) -> bool {
        self.status == Status::Running && !self.is_paused
    }

    pub fn is_finished(&self) -> bool {
        self.status == Status::Finished
    }

    /// The number of tokens that are not in the KV cache yet: 1 in decode, and more in prefill.
    pub fn uncomputed(&self) -> usize {
        self.tokens.len() - self.kv.computed
    }

    /// The indices of the pages that it will fill next and could restore instead, since it needs no logits from them.
    pub fn restorable_pages(&self) -> Range<usize> {
        self.kv.computed / PAGE_SIZE..self.next_output / PAGE_SIZE
    }

    /// The input that the encoder must process before the sequence can be admitted.
    pub fn pending_input(&self) -> Option<Arc<EncoderInput>> {
        if self.status == Status::WaitingForEncoder { self.encoder_input.clone() } else { None }
    }

    /// Makes the sequence ready for admission once its input is encoded. Only then is the exact number of output rows
    /// known, so the run of placeholder tokens is resized to match.
    pub fn finish_encoding(&mut self, limits: &Limits) -> Result<()> {
        if let Some(input) = &self.encoder_input
            && let Some(placeholders) = input.placeholders()
            && let Some(output) = input.output.get()
        {
            let placeholder = self.tokens[placeholders.start];
            let rows = output.len() / limits.input_embed_width;
            self.tokens.splice(placeholders, iter::repeat_n(placeholder, rows));
            self.next_output = self.tokens.len() - 1;
        }
        self.status = Status::Waiting;
        ensure!(self.tokens.len() < limits.context, Model, "the encoder gave more rows than the context holds");
        Ok(())
    }

    /// The encoder output, in rows of `width`, that a step over these positions needs.
    pub fn input_embeds(&self, positions: Range<usize>, width: usize) -> Option<InputEmbeds<'_>> {
        let input = self.encoder_input.as_ref()?;
        let output = input.output.get()?;
        let Some(placeholders) = input.placeholders() else {
            // Cross-attention takes the whole output in the first step.
            return (positions.start == 0).then_some(InputEmbeds { rows: output, replace_from: None });
        };
        let first = placeholders.start;
        let start = positions.start.max(first);
        let end = positions.end.min(first + output.len() / width);
        if start >= end {
            return None;
        }
        let rows = &output[(start - first) * width..(end - first) * width];
        Some(InputEmbeds { rows, replace_from: Some(start) })
    }

    /// Adds `tokens` to a batch at position `start`, with logits for the last `output_rows`. Their pages must exist.
    pub fn add_to_batch(&self, batch: &mut Batch, start: usize, tokens: &[u32], output_rows: usize) {
        let SeqKv { pages, state, scope, .. } = &self.kv;
        let seq_state = SeqState { windows: &state.windows, slot: state.slot.unwrap_or(0), longrope: scope.longrope };
        let pages = &pages[..(start + tokens.len()).div_ceil(PAGE_SIZE)];
        batch.push_with_state(start, tokens, pages, output_rows, seq_state);
    }
}
