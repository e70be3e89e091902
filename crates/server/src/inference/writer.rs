//! The interface through which a protocol turns tokens and replies into its own JSON.

use serde::de::IgnoredAny;
use serde_json::Value;
use tokenmill::{Logprobs, Reply, StopReason, Token, ToolCall};

use crate::{
    error::ApiError,
    json::{JsonText, RawJson},
};

/// Turns replies into a protocol's JSON. A streamed response calls the first four methods, each of which returns the
/// events to send.
pub trait ProtocolWriter: Send {
    /// Called once, before any token.
    fn begin(&mut self, _replies: &[&Reply]) -> Vec<Value> {
        Vec::new()
    }

    /// `reply` is the reply so far, with this token.
    fn token(&mut self, choice: usize, token: &Token, reply: &Reply) -> Vec<Value>;

    /// Called when one of the replies has ended.
    fn finish(&mut self, choice: usize, reply: &Reply) -> Vec<Value>;

    /// Called once all replies have ended.
    fn end(&mut self, _replies: &[&Reply]) -> Vec<Value> {
        Vec::new()
    }

    /// Stores a token's logprobs for a response that is not streamed.
    fn keep_logprobs(&mut self, _choice: usize, _logprobs: &Logprobs, _reply: &Reply) {}

    /// The bytes of text that it holds for the response, or for events that are still to come.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// The response to a request that is not streamed.
    fn full_response(&mut self, replies: &[&Reply]) -> Value;

    /// The event that ends a failed stream. `None` means the protocol's usual error body.
    fn failure(&mut self, _error: &ApiError) -> Option<Value> {
        None
    }

    /// Serializes an event or a response that this writer made, filling in its placeholders.
    fn serialize(&self, value: &Value) -> JsonText;
}

/// A placeholder for a tool call's arguments exactly as the model wrote them, for protocols in which they are an object.
/// Returns `None` for a call that was cut short.
pub fn arguments_object(arguments: &str, raw: &mut RawJson) -> Option<Value> {
    serde_json::from_str::<IgnoredAny>(arguments).ok()?;
    // In valid JSON a line break can only be whitespace, and in a stream it would end the event.
    Some(raw.hold(arguments.replace(['\n', '\r'], " ").as_str().into()))
}

/// A piece of output of one kind, for the protocols that list output as content blocks or items.
#[derive(Clone, Copy)]
pub enum OutputPart<'a> {
    Reasoning(&'a str),
    Text(&'a str),
    /// The start of a call.
    Call(&'a ToolCall),
    Arguments(&'a str),
}

impl<'a> OutputPart<'a> {
    fn list(
        reasoning: &'a str,
        text: &'a str,
        calls: impl Iterator<Item = &'a ToolCall>,
    ) -> impl Iterator<Item = Self> {
        let calls = calls.flat_map(|call| [Self::Call(call), Self::Arguments(&call.arguments)]);
        [Self::Reasoning(reasoning), Self::Text(text)].into_iter().chain(calls).filter(|part| match part {
            Self::Reasoning(text) | Self::Text(text) | Self::Arguments(text) => !text.is_empty(),
            Self::Call(call) => !call.id.is_empty(),
        })
    }

    pub fn of_token(token: &'a Token) -> impl Iterator<Item = Self> {
        Self::list(&token.reasoning, &token.text, token.tool_calls.iter().map(|(_, call)| call))
    }

    pub fn of_reply(reply: &'a Reply) -> impl Iterator<Item = Self> {
        Self::list(reply.reasoning.as_deref().unwrap_or_default(), &reply.text, reply.tool_calls.iter())
    }
}

pub fn was_cut_short(reply: &Reply) -> bool {
    reply.stop_reason != StopReason::Stop
}

/// Whether a reply ended because it had made its tool calls, and now awaits their results.
pub fn ended_with_tool_calls(reply: &Reply) -> bool {
    !reply.tool_calls.is_empty() && !was_cut_short(reply) && reply.stop_string.is_none()
}
