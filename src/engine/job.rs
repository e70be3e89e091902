//! What a request does with its logits, and when it is over.

use std::{sync::atomic::Ordering, time::Instant};

use tokenmill_core::{Error, Result, error};
use tokenmill_cpu::logits::{largest_finite, log_probability};
use tokenmill_models::Pool;

use super::{Event, Generation, Listening, drafts::Guessing, handle::Outbox, scheduler::Sequence};
use crate::{StopReason, Timings, embedding::pool};

/// Tokens that are known to fit the context and the vocabulary, and what to do with them.
pub(crate) struct Request {
    pub tokens: Vec<u32>,
    pub task: Task,
    /// Whether its pages join the prefix cache.
    pub keep: bool,
    /// The positions from which later requests are likely to go on.
    pub bookmarks: Vec<usize>,
}

pub(crate) enum Task {
    Generate(Box<Generation>),
    Listen(Box<Listening>),
    /// Returns the logits of the last position.
    Logits,
    /// Returns the log-probabilities of these tokens, which are those that follow each of the last positions.
    Score(Vec<u32>),
    /// Returns the pooled hidden states of an encoder, normalized if the flag is set.
    Embed(Pool, bool),
}

impl Request {
    /// The first position that it needs the model's output for.
    pub(super) fn first_wanted(&self) -> usize {
        match &self.task {
            Task::Generate(_) | Task::Listen(_) | Task::Logits => self.tokens.len() - 1,
            Task::Score(targets) => self.tokens.len() - targets.len(),
            Task::Embed(..) => 0,
        }
    }
}

pub(super) struct Job {
    task: Task,
    outbox: Outbox,
    /// The rows of logits that it has used.
    used: usize,
    started: Option<Instant>,
    pub timings: Timings,
    pub guessing: Guessing,
    over: bool,
}

impl Job {
    pub fn new(task: Task, outbox: Outbox) -> Self {
        Self {
            task,
            outbox,
            used: 0,
            started: None,
            timings: Timings::default(),
            guessing: Guessing::default(),
            over: false,
        }
    }

    pub fn is_over(&self) -> bool {
        self.over
    }

    /// How many more tokens it may generate as text.
    pub fn tokens_left(&self) -> usize {
        if let Task::Generate(generation) = &self.task { generation.max_tokens - self.used } else { 0 }
    }

    /// Takes note of what the reader has done.
    pub fn poll(sequence: &mut Sequence<Self>) {
        sequence.paused = sequence.job.outbox.is_full();
        let is_cancelled = sequence.job.outbox.is_cancelled()
            || matches!(&sequence.job.task, Task::Listen(listening) if listening.is_cancelled.load(Ordering::Relaxed));
        if !sequence.job.over && is_cancelled {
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
        let stop_string = match &self.task {
            Task::Generate(generation) => generation.detokenizer.stop_string().map(str::to_owned),
            _ => None,
        };
        self.outbox.send(Ok(Event::Done(reason, stop_string, self.timings)));
    }

    /// Starts its clock, unless that is running.
    pub fn begin(sequence: &mut Sequence<Self>) {
        sequence.job.started.get_or_insert_with(Instant::now);
    }

    /// Follows a step that computed `rows` tokens of the sequence, and gave these logits for it.
    pub fn advance<'a>(
        sequence: &mut Sequence<Self>,
        rows: usize,
        logits: impl Iterator<Item = &'a [f32]>,
        context: usize,
    ) {
        let computed = sequence.computed();
        let job = &mut sequence.job;
        if job.timings.prefill_tokens == 0 {
            job.timings.cached_tokens = computed - rows;
        }
        let elapsed = job.started.map(|started| started.elapsed()).unwrap_or_default();
        if job.used == 0 {
            (job.timings.prefill_tokens, job.timings.prefill) = (job.timings.prefill_tokens + rows, elapsed);
        } else {
            job.timings.decode = elapsed - job.timings.prefill;
        }
        let logits: Vec<&[f32]> = logits.collect();
        for row in &logits {
            let outcome = match largest_finite(row) {
                _ if sequence.job.over => return,
                Some(largest) => Self::take(sequence, row, largest, &logits, context),
                None => {
                    let remedy = "its weights are probably damaged, so download it again";
                    Err(error!(Model, "the model gave NaN or infinite logits; {remedy}"))
                }
            };
            outcome.unwrap_or_else(|error| Self::fail(sequence, error));
        }
    }

    /// Uses one of the `rows` that the step gave for the sequence.
    fn take(
        sequence: &mut Sequence<Self>,
        logits: &[f32],
        largest: f32,
        rows: &[&[f32]],
        context: usize,
    ) -> Result<()> {
        let position = sequence.tokens.len();
        let job = &mut sequence.job;
        job.used += 1;
        let (event, reason) = match &mut job.task {
            Task::Logits => (Event::Numbers(logits.to_vec()), Some(StopReason::Length)),
            Task::Score(targets) => {
                let score = log_probability(logits, largest, targets[job.used - 1]);
                (Event::Numbers(vec![score]), (job.used == targets.len()).then_some(StopReason::Length))
            }
            Task::Embed(..) if job.used < rows.len() => return Ok(()),
            &mut Task::Embed(how, normalize) => (Event::Numbers(pool(rows, how, normalize)), Some(StopReason::Length)),
            Task::Listen(listening) => {
                let (id, reason) = listening.next(logits, largest, position, context);
                sequence.tokens.push(id);
                let Some(reason) = reason else { return Ok(()) };
                (Event::Heard(std::mem::take(&mut listening.heard), reason), Some(reason))
            }
            Task::Generate(generation) => {
                let (id, reason) = generation.next(logits, largest, [position, job.used, context])?;
                (job.timings.decode_tokens, job.timings.thinking_tokens) =
                    (job.used - 1, generation.detokenizer.thinking_tokens());
                sequence.tokens.push(id);
                while let Some(token) = generation.release() {
                    job.outbox.send(Ok(Event::Token(token)));
                }
                if let Some(reason) = reason {
                    job.end(reason);
                }
                return Ok(());
            }
        };
        job.outbox.send(Ok(event));
        if let Some(reason) = reason {
            job.end(reason);
        }
        Ok(())
    }
}
