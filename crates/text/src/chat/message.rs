//! One message of a chat, held as the JSON object that chat templates take.

use serde_json::{Value, json};
use tokenmill_core::{Result, ensure, error};

use crate::tools::ToolCall;

/// The field that holds the text parts of a message until it goes to the template. `content` holds their joined text.
pub(crate) const PARTS: &str = "content_parts";

/// One text from several parts, with a line feed between them.
pub(crate) fn join_parts(parts: &[String]) -> String {
    parts.join("\n")
}

/// The assistant's message for a finished reply.
pub fn reply_message(text: &str, reasoning: Option<&str>, tool_calls: &[ToolCall]) -> Message {
    let mut message = Message::assistant(text);
    if !tool_calls.is_empty() {
        let calls = tool_calls.iter().map(|ToolCall { id, name, arguments }| {
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            });
        message.0["tool_calls"] = calls.collect();
        if let Some(reasoning) = reasoning {
            message.0["reasoning_content"] = reasoning.into();
        }
    }
    message
}

/// A message as the JSON that [`Message::from_json`] reads. Its text parts are joined.
pub fn message_json(message: &Message) -> Value {
    let fields = message.0.as_object().into_iter().flatten();
    fields.filter(|(key, _)| *key != PARTS).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// One message of a [`Chat`](super::Chat).
#[derive(Clone, Debug, PartialEq)]
pub struct Message(pub(crate) Value);

impl Message {
    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content.into())
    }

    /// A message from the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content.into())
    }

    /// An earlier answer of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content.into())
    }

    /// The result of a call, which follows the message made from the `Reply` that had it.
    pub fn tool(call: &ToolCall, content: impl Into<String>) -> Self {
        Self(json!({"role": "tool", "content": content.into(), "tool_call_id": call.id, "name": call.name}))
    }

    /// Reads an object with `role` and `content`, as chat templates take it. Its other fields go to the template too.
    ///
    /// `content` may be a list of text parts. A template that does not take such a list gets a line feed between them.
    pub fn from_json(json: Value) -> Result<Self> {
        Self::read(json, "")
    }

    fn new(role: &str, content: String) -> Self {
        Self(json!({"role": role, "content": content}))
    }

    /// Who speaks, such as `user`.
    pub fn role(&self) -> &str {
        self.0["role"].as_str().unwrap_or_default()
    }

    /// What is said.
    pub fn content(&self) -> &str {
        self.0["content"].as_str().unwrap_or_default()
    }

    /// Validates and normalizes a message. Errors put the prefix `place` before the names of its fields.
    pub(super) fn read(mut json: Value, place: &str) -> Result<Self> {
        // Templates write the role between control tokens, so it must be a plain word.
        let is_word = |role: &str| !role.is_empty() && role.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        ensure!(
            json["role"].as_str().is_some_and(is_word),
            InvalidInput,
            "`{place}role` must be a word such as system, user, assistant or tool"
        );
        json["role"] = json["role"].as_str().map(str::to_ascii_lowercase).into();
        let parts: Option<Vec<String>> = match &json["content"] {
            Value::String(text) => Some(vec![text.clone()]),
            Value::Null if json["tool_calls"].is_array() => Some(Vec::new()),
            Value::Array(parts) => {
                let text = |part: &Value| part["text"].as_str().filter(|_| part["type"] == "text").map(str::to_owned);
                parts.iter().map(text).collect()
            }
            _ => None,
        };
        let wrong = || error!(InvalidInput, "`{place}content` must be text, or a list of parts of type text");
        let mut parts = parts.ok_or_else(wrong)?;
        parts.retain(|part| !part.is_empty());
        json["content"] = join_parts(&parts).into();
        if parts.len() > 1 {
            json[PARTS] = parts.into();
        }
        let is_call = |call: &Value| call["function"]["name"].is_string();
        let has_calls = match &json["tool_calls"] {
            Value::Null => false,
            Value::Array(calls) if calls.iter().all(is_call) => !calls.is_empty(),
            _ => {
                return Err(error!(InvalidInput, "`{place}tool_calls` must be a list of objects with `function.name`"));
            }
        };
        // Templates test whether the field is there, not whether it holds anything.
        if !has_calls && let Some(fields) = json.as_object_mut() {
            fields.shift_remove("tool_calls");
        }
        Ok(Self(json))
    }
}
