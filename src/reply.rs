//! The caller's end of a request: a stream of tokens, then the whole reply.

use std::{fmt, time::Duration};

use tokenmill_core::{Error, Result};

pub use crate::engine::Canceller;
use crate::engine::{Event, Handle};

/// One generated token, and the text that it made final.
///
/// Text is held back while it may be part of a character, a stop string or a thinking tag, so both strings can be
/// empty. Joined, they equal those of the [`Reply`]. What is being held back when a reply is cancelled is dropped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The token's id.
    pub id: u32,
    /// More of the answer.
    pub text: String,
    /// More of the model's thinking.
    pub reasoning: String,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// The model gave a stop token, or a stop string appeared.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// The context is full.
    Context,
    /// It was cancelled.
    Cancelled,
}

impl fmt::Display for StopReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            StopReason::Stop => "stop",
            StopReason::Length => "length",
            StopReason::Context => "context",
            StopReason::Cancelled => "cancelled",
        })
    }
}

/// Where the time of a reply went.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timings {
    /// The prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// The prompt tokens that were computed.
    pub prefill_tokens: usize,
    /// The time from the start of work on the prompt to the first token.
    pub prefill: Duration,
    /// The tokens after the first.
    pub decode_tokens: usize,
    /// The time from the first token to the last.
    pub decode: Duration,
}

impl Timings {
    /// The rate at which the prompt was read, or 0 if none of it was.
    pub fn prefill_tokens_per_second(&self) -> f64 {
        rate(self.prefill_tokens, self.prefill)
    }

    /// The rate at which tokens followed the first, or 0 if none did.
    pub fn decode_tokens_per_second(&self) -> f64 {
        rate(self.decode_tokens, self.decode)
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

/// A finished reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The answer.
    pub text: String,
    /// What the model thought first, if anything.
    pub reasoning: Option<String>,
    /// The tokens of the prompt.
    pub prompt_ids: Vec<u32>,
    /// The generated tokens, with any final stop token.
    pub output_ids: Vec<u32>,
    /// Why it ended.
    pub stop_reason: StopReason,
    /// How long it took.
    pub timings: Timings,
}

/// The tokens of a reply as they are generated. Dropping it cancels the request.
///
/// Generation runs a little ahead of the reader, then waits for it, without holding up other requests.
pub struct Stream {
    handle: Handle,
    reply: Reply,
    outcome: Option<Result<()>>,
}

impl Stream {
    pub(crate) fn new(handle: Handle, prompt_ids: Vec<u32>) -> Self {
        let (stop_reason, timings) = (StopReason::Cancelled, Timings::default());
        let reply =
            Reply { text: String::new(), reasoning: None, prompt_ids, output_ids: Vec::new(), stop_reason, timings };
        Self { handle, reply, outcome: None }
    }

    /// Something that cancels this request from any thread. The stream then ends with [`StopReason::Cancelled`].
    pub fn canceller(&self) -> Canceller {
        self.handle.canceller()
    }

    /// Waits for the rest, and returns the whole reply, with the tokens that were already read.
    pub fn finish(mut self) -> Result<Reply> {
        self.drain()?;
        Ok(self.reply)
    }

    pub(crate) fn drain(&mut self) -> Result<()> {
        self.for_each(drop);
        self.failure().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        self.outcome.as_ref()?.as_ref().err()
    }

    /// The reply as far as it has been read.
    pub(crate) fn so_far(&self) -> &Reply {
        &self.reply
    }
}

impl Iterator for Stream {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        while self.outcome.is_none() {
            match self.handle.next() {
                Ok(Event::Token(token)) => {
                    self.reply.output_ids.push(token.id);
                    self.reply.text += &token.text;
                    if !token.reasoning.is_empty() {
                        *self.reply.reasoning.get_or_insert_default() += &token.reasoning;
                    }
                    return Some(Ok(token));
                }
                Ok(Event::Numbers(_)) => {}
                Ok(Event::Done(stop_reason, timings)) => {
                    (self.reply.stop_reason, self.reply.timings) = (stop_reason, timings);
                    self.outcome = Some(Ok(()));
                }
                Err(error) => {
                    self.outcome = Some(Err(error.clone()));
                    return Some(Err(error));
                }
            }
        }
        None
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Stream").field("output_ids", &self.reply.output_ids).finish_non_exhaustive()
    }
}
