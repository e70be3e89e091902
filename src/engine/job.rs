//! What a request does with its logits, and when it is over.

use std::time::Instant;

use tokenmill_core::{Error, error};

use super::{
    Event, Sampler,
    handle::Outbox,
    sampler::{largest_finite, log_probability},
    scheduler::Sequence,
};
use crate::{StopReason, Timings, text::Detokenizer};

/// Tokens that are known to fit the context and the vocabulary, and what to do with them.
pub(crate) struct Request {
    pub tokens: Vec<u32>,
    pub task: Task,
    /// Whether its pages join the prefix cache.
    pub keep: bool,
}

pub(crate) enum Task {
    Generate(Box<Generation>),
    /// Returns the logits of the last position.
    Logits,
    /// Returns the log-probabilities of these tokens, which are those that follow each of the last positions.
    Score(Vec<u32>),
}

impl Task {
    /// How many positions at the end of the prompt it needs logits for.
    pub(super) fn wanted_rows(&self) -> usize {
        if let Task::Score(targets) = self { targets.len() } else { 1 }
    }
}

pub(crate) struct Generation {
    pub sampler: Sampler,
    pub detokenizer: Detokenizer,
    pub stop_ids: Vec<u32>,
    pub max_tokens: usize,
}

pub(super) struct Job {
    task: Task,
    outbox: Outbox,
    /// The rows of logits that it has used.
    used: usize,
    started: Option<Instant>,
    timings: Timings,
    over: bool,
}

impl Job {
    pub fn new(task: Task, outbox: Outbox) -> Self {
        Self { task, outbox, used: 0, started: None, timings: Timings::default(), over: false }
    }

    pub fn is_over(&self) -> bool {
        self.over
    }

    /// Takes note of what the reader has done.
    pub fn poll(sequence: &mut Sequence<Self>) {
        sequence.paused = sequence.job.outbox.is_full();
        if !sequence.job.over && sequence.job.outbox.is_cancelled() {
            sequence.job.end(StopReason::Cancelled);
        }
    }

    pub fn fail(sequence: &mut Sequence<Self>, error: Error) {
        // Its pages may not hold what its tokens say.
        sequence.keep = false;
        sequence.job.over = true;
        sequence.job.outbox.send(Err(error));
    }

    fn end(&mut self, reason: StopReason) {
        self.over = true;
        self.outbox.send(Ok(Event::Done(reason, self.timings)));
    }

    /// Follows a step that began at `started`, computed `rows` tokens of the sequence, and gave these logits for it.
    pub fn advance<'a>(
        sequence: &mut Sequence<Self>,
        rows: usize,
        started: Instant,
        logits: impl Iterator<Item = &'a [f32]>,
        context: usize,
    ) {
        let computed = sequence.computed();
        let job = &mut sequence.job;
        if job.started.is_none() {
            job.timings.cached_tokens = computed - rows;
        }
        let elapsed = job.started.get_or_insert(started).elapsed();
        if job.used == 0 {
            (job.timings.prefill_tokens, job.timings.prefill) = (job.timings.prefill_tokens + rows, elapsed);
        } else {
            job.timings.decode = elapsed - job.timings.prefill;
        }
        // The iterator is shared with the next sequence, so every row must be taken even after a failure.
        for logits in logits {
            match largest_finite(logits) {
                _ if sequence.job.over => {}
                Some(largest) => Self::take(sequence, logits, largest, context),
                None => {
                    let remedy = "its weights are probably damaged, so download it again";
                    Self::fail(sequence, error!(Model, "the model gave NaN or infinite logits; {remedy}"));
                }
            }
        }
    }

    fn take(sequence: &mut Sequence<Self>, logits: &[f32], largest: f32, context: usize) {
        let position = sequence.len();
        let job = &mut sequence.job;
        job.used += 1;
        let (event, reason) = match &mut job.task {
            Task::Logits => (Event::Numbers(logits.to_vec()), Some(StopReason::Length)),
            Task::Score(targets) => {
                let score = log_probability(logits, largest, targets[job.used - 1]);
                (Event::Numbers(vec![score]), (job.used == targets.len()).then_some(StopReason::Length))
            }
            Task::Generate(generation) => {
                let id = generation.sampler.sample(logits, largest, position);
                let is_stop = generation.stop_ids.contains(&id);
                let reason = [
                    (is_stop, StopReason::Stop),
                    (job.used >= generation.max_tokens, StopReason::Length),
                    (position + 1 >= context, StopReason::Context),
                ];
                let reason = reason.into_iter().find_map(|(holds, reason)| holds.then_some(reason));
                let (token, found_stop) = generation.detokenizer.push(id, !is_stop, reason.is_some());
                job.timings.decode_tokens = job.used - 1;
                (Event::Token(token), if found_stop { Some(StopReason::Stop) } else { reason })
            }
        };
        let generated = if let Event::Token(token) = &event { Some(token.id) } else { None };
        job.outbox.send(Ok(event));
        match (reason, generated) {
            (Some(reason), _) => job.end(reason),
            (None, Some(id)) => sequence.push(id),
            (None, None) => {}
        }
    }
}
