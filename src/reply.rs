//! The caller's end of a request: a stream of tokens, then the whole reply.

use std::{
    fmt,
    task::{Context, Poll},
    time::Duration,
};

use tokenmill_core::{Error, Result};
pub use tokenmill_text::{Logprobs, Token, TokenLogprob};

pub use crate::engine::Canceller;
use crate::{
    ToolCall,
    engine::{Event, Handle},
};

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// The model gave a stop token, a stop string appeared in the answer, or a schema or a call was completed.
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
    /// The tokens that went into a thought.
    pub thinking_tokens: usize,
    /// The tokens that were [drafted](crate::Draft). Their number follows the clock, so it differs from run to run.
    pub drafted_tokens: usize,
    /// Those of them that saved a step.
    pub accepted_tokens: usize,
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
    /// The calls that it made.
    pub tool_calls: Vec<ToolCall>,
    /// The logprobs of the answer's tokens, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// The tokens of the prompt.
    pub prompt_ids: Vec<u32>,
    /// The generated tokens, with any final stop token.
    pub output_ids: Vec<u32>,
    /// Why it ended.
    pub stop_reason: StopReason,
    /// The stop string that ended it, if one did.
    pub stop_string: Option<String>,
    /// How long it took.
    pub timings: Timings,
    /// What is suspect in it, a sentence each. Show these to the user.
    pub warnings: Vec<String>,
    pub(crate) ends_inside_call: bool,
}

/// The tokens of a reply as they are generated. Dropping it cancels the request.
///
/// Generation runs a little ahead of the reader, then waits for it, without holding up other requests.
pub struct Stream {
    handle: Handle,
    reply: Reply,
    outcome: Option<Result<()>>,
    keeps_logprobs: bool,
}

impl Stream {
    pub(crate) fn new(handle: Handle, prompt_ids: Vec<u32>) -> Self {
        let (text, reasoning, tool_calls, logprobs, output_ids, stop_string, timings) = Default::default();
        let stop_reason = StopReason::Cancelled;
        let reply = Reply {
            text,
            reasoning,
            tool_calls,
            logprobs,
            prompt_ids,
            output_ids,
            stop_reason,
            stop_string,
            timings,
            warnings: Vec::new(),
            ends_inside_call: false,
        };
        Self { handle, reply, outcome: None, keeps_logprobs: true }
    }

    /// Leaves the logprobs out of the reply, for a reader that takes them from the tokens.
    pub(crate) fn without_logprobs(self) -> Self {
        Self { keeps_logprobs: false, ..self }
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

    /// As [`Iterator::next`], for async code under any runtime: it never blocks, and wakes the task when there is more.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Token>>> {
        if self.outcome.is_some() {
            return Poll::Ready(None);
        }
        self.handle.poll(context.waker()).map(|event| self.take_in(event))
    }

    fn take_in(&mut self, event: Result<Event>) -> Option<Result<Token>> {
        let reply = &mut self.reply;
        match event {
            Ok(Event::Token(token)) => {
                reply.output_ids.push(token.id);
                reply.text += &token.text;
                reply.ends_inside_call = token.ends_inside_call;
                if token.is_unknown && reply.warnings.is_empty() {
                    reply.warnings.push(format!(
                        "the model gave the id {}, which its tokenizer lacks, so U+FFFD stands in its place; the \
                         tokenizer may be another model's",
                        token.id
                    ));
                }
                if !token.reasoning.is_empty() {
                    *reply.reasoning.get_or_insert_default() += &token.reasoning;
                }
                for (index, part) in &token.tool_calls {
                    match reply.tool_calls.get_mut(*index) {
                        Some(call) => call.arguments += &part.arguments,
                        None => reply.tool_calls.push(part.clone()),
                    }
                }
                if self.keeps_logprobs {
                    reply.logprobs.extend(token.logprobs.clone());
                }
                Some(Ok(token))
            }
            Ok(last) => {
                if let Event::Done(reason, stop_string, timings) = last {
                    (reply.stop_reason, reply.stop_string, reply.timings) = (reason, stop_string, timings);
                }
                self.outcome = Some(Ok(()));
                None
            }
            Err(error) => {
                self.outcome = Some(Err(error.clone()));
                Some(Err(error))
            }
        }
    }

    pub(crate) fn drain(&mut self) -> Result<()> {
        self.for_each(drop);
        self.failure().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        self.outcome.as_ref()?.as_ref().err()
    }

    /// The reply as far as it has been read.
    pub fn so_far(&self) -> &Reply {
        &self.reply
    }
}

impl Iterator for Stream {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        self.outcome.is_none().then(|| self.handle.next()).and_then(|event| self.take_in(event))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Stream").field("output_ids", &self.reply.output_ids).finish_non_exhaustive()
    }
}
