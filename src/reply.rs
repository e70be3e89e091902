//! The caller's end of a request: a stream of tokens, then the whole reply.

use std::{
    fmt, mem,
    task::{Context, Poll, ready},
};

use tokenmill_core::{Error, Result};
use tokenmill_engine::{Handle, StopReason, Timings};
use tokenmill_text::{ends_inside_call, is_unknown};

use crate::{Canceller, Logprobs, Token, ToolCall};

/// A finished reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The answer.
    pub text: String,
    /// The model's reasoning (thinking), if it had any.
    pub reasoning: Option<String>,
    /// The tool calls that it made.
    pub tool_calls: Vec<ToolCall>,
    /// The logprobs of the answer's tokens, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// The logprobs of the prompt's tokens after its first, if they were asked for. They come before the first token.
    pub prompt_logprobs: Vec<Logprobs>,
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
    /// What may be wrong with it, and what of the request had no effect, a sentence each. Show these to the user.
    pub warnings: Vec<String>,
    /// Whether it was cut off in the name or the arguments of a tool call. Do not run such a call. One that was cut off in
    /// its name is not among the `tool_calls`.
    pub ends_inside_call: bool,
}

/// What the engine's thread sends to a [`Stream`].
pub(crate) enum ReplyEvent {
    PromptLogprobs(Vec<Logprobs>),
    Token(Token),
    /// The last event, unless an error is.
    Done {
        stop_reason: StopReason,
        stop_string: Option<String>,
        timings: Timings,
    },
}

/// The tokens of a reply as they are generated. Dropping it cancels the request.
///
/// Generation runs a little ahead of the reader, then waits for it, without holding up other requests.
pub struct Stream {
    handle: Handle<ReplyEvent>,
    reply: Reply,
    outcome: Option<Result<()>>,
    keeps_logprobs: bool,
    has_unknown_token: bool,
}

impl Stream {
    pub(crate) fn new(handle: Handle<ReplyEvent>, prompt_ids: Vec<u32>, warnings: Vec<String>) -> Self {
        let reply = Reply {
            text: String::new(),
            reasoning: None,
            tool_calls: Vec::new(),
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
            prompt_ids,
            output_ids: Vec::new(),
            stop_reason: StopReason::Cancelled,
            stop_string: None,
            timings: Timings::default(),
            warnings,
            ends_inside_call: false,
        };
        Self { handle, reply, outcome: None, keeps_logprobs: true, has_unknown_token: false }
    }

    /// Leaves the logprobs out of the [`Reply`], which saves memory for a reader that takes them from the tokens.
    pub fn without_logprobs(self) -> Self {
        Self { keeps_logprobs: false, ..self }
    }

    /// Something that cancels this request from any thread. The stream then ends with [`StopReason::Cancelled`].
    pub fn canceller(&self) -> Canceller {
        Canceller::of_request(self.handle.canceller())
    }

    /// Waits for the rest, and returns the whole reply, with the tokens that were already read.
    pub fn finish(mut self) -> Result<Reply> {
        self.drain()?;
        Ok(self.reply)
    }

    /// As [`Iterator::next`], for async code under any runtime: it never blocks, and wakes the task when there is more.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Token>>> {
        while self.outcome.is_none() {
            if let Some(item) = self.on_event(ready!(self.handle.poll(context.waker()))) {
                return Poll::Ready(Some(item));
            }
        }
        Poll::Ready(None)
    }

    /// Returns the item that an event gives the reader, if it gives one.
    fn on_event(&mut self, event: Result<ReplyEvent>) -> Option<Result<Token>> {
        match event {
            Ok(ReplyEvent::PromptLogprobs(logprobs)) => {
                self.reply.prompt_logprobs = logprobs;
                None
            }
            Ok(ReplyEvent::Token(token)) => {
                self.accumulate(&token);
                Some(Ok(token))
            }
            Ok(ReplyEvent::Done { stop_reason, stop_string, timings }) => {
                self.reply.stop_reason = stop_reason;
                self.reply.stop_string = stop_string;
                self.reply.timings = timings;
                self.outcome = Some(Ok(()));
                None
            }
            Err(error) => {
                self.outcome = Some(Err(error.clone()));
                Some(Err(error))
            }
        }
    }

    /// Adds a token to the reply so far.
    fn accumulate(&mut self, token: &Token) {
        let reply = &mut self.reply;
        reply.output_ids.push(token.id);
        reply.text += &token.text;
        reply.ends_inside_call = ends_inside_call(token);
        if is_unknown(token) && !mem::replace(&mut self.has_unknown_token, true) {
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
        while self.outcome.is_none() {
            if let Some(item) = self.on_event(self.handle.recv()) {
                return Some(item);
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
