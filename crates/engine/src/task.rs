//! The trait through which a request says which rows of logits it wants, and what it does with them.

use tokenmill_core::Result;

use crate::{
    outbox::Outbox,
    report::{StopReason, Timings},
    sampler::Sampler,
};

/// The purpose of a request, such as generating text or scoring it. Its methods run on the engine's threads, and must
/// not wait for the engine.
pub trait Task: Send + 'static {
    /// What the task sends to the reader of its [`Handle`](crate::Handle).
    type Event: Send + 'static;

    /// For how many of the prompt's last positions the task wants logits.
    fn output_rows(&self, _prompt_len: usize) -> usize {
        1
    }

    /// Consumes the next row of logits. An error fails this request alone.
    fn on_logits(&mut self, row: &LogitsRow, outbox: &Outbox<Self::Event>) -> Result<TaskUpdate>;

    /// Gives the last event of a request that has stopped or was cancelled. It is not called after an error.
    fn finish(&mut self, reason: StopReason, timings: Timings) -> Self::Event;

    /// The most tokens that the task generates, which bounds its drafts. 0 opts out of speculative decoding.
    fn speculation_limit(&self) -> usize {
        0
    }

    /// The sampler of the task's tokens. Drafts that are drawn with its random numbers are accepted more often.
    fn sampler(&self) -> Option<&Sampler> {
        None
    }

    /// Looks ahead in the task's grammar, to where the reply would be after the tokens of `draft`. It removes the
    /// `candidates` that cannot come next. If only a few continuations can, it returns a token for each.
    fn constrain_draft(&mut self, _draft: &[u32], _candidates: &mut Vec<u32>) -> Vec<u32> {
        Vec::new()
    }

    /// Tokens to append, for a task whose caller picks them. It is asked while the sequence has no token left to compute,
    /// which pauses until there are some. The task then gets the logits of the last.
    fn take_input(&mut self) -> Vec<u32> {
        Vec::new()
    }

    /// Whether the task was cancelled by other means than its handle.
    fn is_cancelled(&self) -> bool {
        false
    }
}

/// One output row of the model: logits, or the hidden state of a model that has no LM head.
pub struct LogitsRow<'a> {
    /// The values, none of which is NaN or infinite.
    pub logits: &'a [f32],
    /// The largest of them.
    pub largest: f32,
    /// How many rows the task has consumed before this one.
    pub index: usize,
    /// The position that a token sampled from this row would take.
    pub position: usize,
    /// The context length.
    pub context: usize,
    /// All the rows that this step gave for the sequence, this one included.
    pub step_rows: &'a [&'a [f32]],
}

impl LogitsRow<'_> {
    /// Whether a token sampled from this row takes the last position of the context.
    pub fn fills_context(&self) -> bool {
        self.position + 1 >= self.context
    }

    /// Why a reply ends with the token sampled from this row, if it does. `generated` counts that token too.
    pub fn stop_reason(&self, is_complete: bool, generated: usize, max_tokens: usize) -> Option<StopReason> {
        if is_complete {
            Some(StopReason::Stop)
        } else if generated >= max_tokens {
            Some(StopReason::Length)
        } else if self.fills_context() {
            Some(StopReason::Context)
        } else {
            None
        }
    }
}

/// What becomes of a sequence after a row of logits. By default it waits for the next row of its prompt.
#[derive(Default)]
pub struct TaskUpdate {
    /// A token to append to the sequence.
    pub next_token: Option<u32>,
    /// Why the request ends here, if it does.
    pub stop_reason: Option<StopReason>,
}
