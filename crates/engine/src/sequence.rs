//! One sequence as the scheduler sees it: its tokens, its status and its share of the KV cache.

use std::{collections::BTreeSet, ops::Range};

use tokenmill_core::{Batch, Limits, PAGE_SIZE, SeqState};

use crate::{kv::SeqKv, media::PromptMedia, request::Request};

/// Where a sequence is in its life. Preemption takes it from `Restoring` or `Running` back to `Waiting`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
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
    /// Backpressure: in any status, it is neither admitted nor scheduled while its reader is behind or owes it input.
    pub is_paused: bool,
    /// The first position whose logits it still needs. Only earlier positions can come from the prefix cache.
    pub next_output: usize,
    pub kv: SeqKv,
    /// Whether its pages join the prefix cache.
    pub cacheable: bool,
    /// The positions at which a state checkpoint is still to be saved.
    pub checkpoints: BTreeSet<usize>,
    pub media: PromptMedia,
    /// See [`Request::second_text`].
    second_text: Option<usize>,
    pub job: J,
}

impl<J> Sequence<J> {
    /// `output_rows` is the number of the prompt's last positions whose logits are needed.
    pub fn new(request: Request, output_rows: usize, job: J) -> Self {
        let Request { tokens, media, cacheable, scope, checkpoints, second_text } = request;
        Self {
            status: Status::Waiting,
            is_paused: false,
            next_output: tokens.len() - output_rows,
            tokens,
            kv: SeqKv::new(scope.with_media(&media)),
            cacheable,
            checkpoints: checkpoints.into_iter().collect(),
            media: PromptMedia::new(media),
            second_text,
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
        self.kv.computed / PAGE_SIZE..self.next_output.min(self.media.text_prefix_len()) / PAGE_SIZE
    }

    /// The index of a media item that its next step could reach, and that has to be encoded first.
    pub fn awaited_item(&self, limits: &Limits) -> Option<usize> {
        self.media.first_unencoded(self.kv.computed..self.kv.computed + limits.rows)
    }

    /// Adds `tokens` to a batch at position `start`, with logits for the last `output_rows`. Their pages must exist.
    pub fn add_to_batch(&self, batch: &mut Batch, start: usize, tokens: &[u32], output_rows: usize) {
        let SeqKv { pages, state, scope, .. } = &self.kv;
        let seq_state = SeqState { windows: &state.windows, slot: state.slot.unwrap_or(0), longrope: scope.longrope };
        let pages = &pages[..(start + tokens.len()).div_ceil(PAGE_SIZE)];
        batch.push_with_state(start, tokens, pages, output_rows, seq_state);
        batch.set_adapters(scope.adapters);
        if let Some(position) = self.second_text {
            batch.mark_second_text(position);
        }
        self.media.add_to_batch(batch, start..start + tokens.len());
    }
}
