//! The loop's record of one request: its task, its channel and its timings. It feeds logits to the task, and ends it.

use std::time::Instant;

use tokenmill_core::{Error, Result, error};
use tokenmill_cpu::logits::largest_finite;

use crate::{
    outbox::Outbox,
    report::{StopReason, Timings},
    sampler::Sampler,
    sequence::{Sequence, Status},
    task::{LogitsRow, Task, TaskUpdate},
};

/// A task together with the channel for its events.
pub(crate) struct ConnectedTask<T: Task> {
    pub task: T,
    pub outbox: Outbox<T::Event>,
}

/// A [`ConnectedTask`] with the type of its events erased, so that tasks of all kinds can share a batch.
pub(crate) trait DynTask: Send {
    fn output_rows(&self, prompt_len: usize) -> usize;
    fn speculation_limit(&self) -> usize;
    fn sampler(&self) -> Option<&Sampler>;
    fn constrain_draft(&mut self, draft: &[u32], candidates: &mut Vec<u32>) -> Vec<u32>;
    fn take_input(&mut self) -> Vec<u32>;
    fn is_cancelled(&self) -> bool;
    fn is_reader_behind(&self) -> bool;
    fn on_logits(&mut self, row: &LogitsRow) -> Result<TaskUpdate>;
    fn finish(&mut self, reason: StopReason, timings: Timings);
    fn fail(&self, error: Error);
}

impl<T: Task> DynTask for ConnectedTask<T> {
    fn output_rows(&self, prompt_len: usize) -> usize {
        self.task.output_rows(prompt_len)
    }

    fn speculation_limit(&self) -> usize {
        self.task.speculation_limit()
    }

    fn sampler(&self) -> Option<&Sampler> {
        self.task.sampler()
    }

    fn constrain_draft(&mut self, draft: &[u32], candidates: &mut Vec<u32>) -> Vec<u32> {
        self.task.constrain_draft(draft, candidates)
    }

    fn take_input(&mut self) -> Vec<u32> {
        self.task.take_input()
    }

    fn is_cancelled(&self) -> bool {
        self.outbox.is_cancelled() || self.task.is_cancelled()
    }

    fn is_reader_behind(&self) -> bool {
        self.outbox.is_full()
    }

    fn on_logits(&mut self, row: &LogitsRow) -> Result<TaskUpdate> {
        self.task.on_logits(row, &self.outbox)
    }

    fn finish(&mut self, reason: StopReason, timings: Timings) {
        self.outbox.send(self.task.finish(reason, timings));
    }

    fn fail(&self, error: Error) {
        self.outbox.fail(error);
    }
}

pub(crate) struct Job {
    /// Unique among an engine's requests.
    pub id: u64,
    task: Box<dyn DynTask>,
    /// The rows of logits that the task has consumed.
    rows_consumed: usize,
    /// The tokens that it has generated. Rows of its prompt may come before the first.
    generated: usize,
    started: Option<Instant>,
    pub timings: Timings,
}

impl Job {
    pub fn new(id: u64, task: Box<dyn DynTask>) -> Self {
        Self { id, task, rows_consumed: 0, generated: 0, started: None, timings: Timings::default() }
    }

    /// How many more tokens the task may generate, as far as speculative decoding is concerned.
    pub fn tokens_left(&self) -> usize {
        self.task.speculation_limit().saturating_sub(self.generated)
    }

    /// How many tokens the task has generated.
    pub fn generated(&self) -> usize {
        self.generated
    }

    /// See [`Task::sampler`].
    pub fn sampler(&self) -> Option<&Sampler> {
        self.task.sampler()
    }

    /// See [`Task::constrain_draft`].
    pub fn constrain_draft(&mut self, draft: &[u32], candidates: &mut Vec<u32>) -> Vec<u32> {
        self.task.constrain_draft(draft, candidates)
    }

    /// Starts the request's clock, unless it is running.
    pub fn start_clock(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    /// Whether any work has been done for the request.
    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    /// Accounts for a step that computed `rows` positions, the last of which is just before `end`.
    fn record_step(&mut self, rows: usize, end: usize) {
        if self.timings.prefill_tokens == 0 {
            self.timings.cached_tokens = end - rows;
        }
        let elapsed = self.started.map(|started| started.elapsed()).unwrap_or_default();
        if self.generated == 0 {
            self.timings.prefill_tokens += rows;
            self.timings.prefill = elapsed;
        } else {
            self.timings.decode = elapsed - self.timings.prefill;
        }
    }
}

impl Sequence<Job> {
    /// Pauses the sequence if its reader is behind or owes it input, and ends it if it was cancelled. Returns any input.
    pub fn poll_reader(&mut self) -> Vec<u32> {
        if !self.is_finished() && self.job.task.is_cancelled() {
            self.finish(StopReason::Cancelled);
        }
        let needs_input = !self.is_finished() && self.next_output == self.tokens.len();
        let input = if needs_input { self.job.task.take_input() } else { Vec::new() };
        self.is_paused = self.job.task.is_reader_behind() || (needs_input && input.is_empty());
        input
    }

    /// Hands the task the output rows of a step that computed `rows` positions of the sequence.
    pub fn process_logits(&mut self, rows: usize, step_rows: &[&[f32]], context: usize) {
        self.job.record_step(rows, self.kv.computed);
        for logits in step_rows {
            if self.is_finished() {
                return;
            }
            if let Err(error) = self.process_row(logits, step_rows, context) {
                self.fail(error);
            }
        }
    }

    fn process_row(&mut self, logits: &[f32], step_rows: &[&[f32]], context: usize) -> Result<()> {
        let Some(largest) = largest_finite(logits) else {
            let remedy = "its weights are probably damaged, so download it again";
            return Err(error!(Model, "the model gave NaN or infinite logits; {remedy}").public());
        };
        let index = self.job.rows_consumed;
        self.job.rows_consumed += 1;
        let row = LogitsRow { logits, largest, index, position: self.tokens.len(), context, step_rows };
        let update = self.job.task.on_logits(&row)?;
        if let Some(token) = update.next_token {
            self.tokens.push(token);
            self.job.timings.decode_tokens = self.job.generated;
            self.job.generated += 1;
        }
        if let Some(reason) = update.stop_reason {
            self.finish(reason);
        }
        Ok(())
    }

    fn finish(&mut self, reason: StopReason) {
        self.job.task.finish(reason, self.job.timings);
        self.status = Status::Finished;
    }

    pub fn fail(&mut self, error: Error) {
        // Its pages may not match its tokens, so they must stay out of the prefix cache.
        self.cacheable = false;
        self.status = Status::Finished;
        self.job.task.fail(error);
    }
}
