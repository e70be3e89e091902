//! Detects structured output (JSON, a grammar's text or tool calls) that was cut off before its end.

use serde_json::Value;
use tokenmill::{Prompt, Reply, Settings, StopReason, ToolChoice};

/// The structured output that a request requires.
#[derive(Clone, Copy)]
pub struct RequiredOutput {
    json: bool,
    grammar: bool,
    call: bool,
}

/// How a reply was cut off.
pub struct Cutoff {
    /// What it left unfinished: "JSON", "text" or "tool call".
    pub part: &'static str,
    /// What ended the reply.
    pub cause: CutoffCause,
}

/// What ended a reply too early.
pub enum CutoffCause {
    /// The request's limit on tokens.
    MaxTokens,
    /// The context was full.
    Context,
    /// This stop string appeared.
    StopString(String),
}

impl RequiredOutput {
    /// What this prompt and these settings require.
    pub fn by(prompt: &Prompt, settings: &Settings) -> Self {
        let call = match prompt {
            Prompt::Chat(chat) => matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_)),
            _ => false,
        };
        Self { call, ..Self::by_settings(settings) }
    }

    /// For a prompt that forces no call.
    pub fn by_settings(settings: &Settings) -> Self {
        Self { json: settings.json_schema.is_some(), grammar: settings.grammar.is_some(), call: false }
    }

    /// How the reply was cut off, if it was. Plain text is usable however it ends, so it never counts as cut off, and
    /// neither does a reply that the user cancelled.
    pub fn cutoff(self, reply: &Reply) -> Option<Cutoff> {
        let cause = match (reply.stop_reason, &reply.stop_string) {
            (StopReason::Length, _) => CutoffCause::MaxTokens,
            (StopReason::Context, _) => CutoffCause::Context,
            (StopReason::Stop, Some(text)) => CutoffCause::StopString(text.clone()),
            // The grammar allows a stop token only after a whole value or call.
            _ => return None,
        };
        let part = if reply.ends_inside_call {
            "tool call"
        } else if !reply.tool_calls.is_empty() {
            // After a whole call, a limit may still have cut off the next one.
            if matches!(cause, CutoffCause::StopString(_)) {
                return None;
            }
            "tool call"
        } else if self.call {
            "tool call"
        } else if self.json && !is_whole_json(&reply.text) {
            "JSON"
        } else if self.grammar {
            "text"
        } else {
            return None;
        };
        Some(Cutoff { part, cause })
    }
}

/// A number that was cut still parses, but as another number.
fn is_whole_json(text: &str) -> bool {
    serde_json::from_str::<Value>(text).is_ok_and(|value| !value.is_number())
}
