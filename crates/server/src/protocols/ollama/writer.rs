//! Writes a reply as Ollama's lines of JSON.

use std::time::Instant;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokenmill::{Logprobs, Reply, Token};

use crate::{
    inference::{InferenceRequest, ProtocolWriter, ServedModel, arguments_object, was_cut_short},
    json::{JsonField, JsonList, JsonText, RawJson, merged},
    protocols::{common, openai},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Chat,
    Generate {
        /// Whether the last line has `context`: the tokens of the prompt and the reply, for the next request to go on from.
        returns_context: bool,
    },
}

pub(super) struct OllamaWriter {
    route: Route,
    /// The fields that every line starts with.
    head: Value,
    started: Instant,
    logprobs: JsonList,
    raw: RawJson,
}

impl OllamaWriter {
    pub fn new(route: Route, body: &JsonField, served: &ServedModel) -> Self {
        Self {
            route,
            head: common::mark_truncated(body, json!({"model": served.name})),
            started: Instant::now(),
            logprobs: JsonList::default(),
            raw: RawJson::default(),
        }
    }

    /// Clients send an empty request to have a model loaded.
    pub fn loaded(&self) -> InferenceRequest {
        InferenceRequest::ready_line(&merged(
            self.line("", "", &[], Vec::new()),
            json!({"done": true, "done_reason": "load"}),
        ))
    }

    fn line(&self, text: &str, reasoning: &str, logprobs: &[Logprobs], calls: Vec<Value>) -> Value {
        let is_chat = self.route == Route::Chat;
        let mut output =
            if is_chat { json!({"role": "assistant", "content": text}) } else { json!({"response": text}) };
        if !reasoning.is_empty() {
            output["thinking"] = reasoning.into();
        }
        if !calls.is_empty() {
            output["tool_calls"] = calls.into();
        }
        let head = merged(self.head.clone(), json!({"created_at": Timestamp::now().to_string(), "done": false}));
        let mut line = merged(head, if is_chat { json!({"message": output}) } else { output });
        if !logprobs.is_empty() {
            line["logprobs"] = logprobs.iter().map(openai::logprobs).collect();
        }
        line
    }

    /// Marks a line as the last, and adds the counts and timings.
    fn last(&mut self, mut line: Value, reply: &Reply) -> Value {
        if self.route == (Route::Generate { returns_context: true }) {
            line["context"] = self.raw.hold(JsonText::of(&[&reply.prompt_ids[..], &reply.output_ids].concat()));
        }
        let totals = json!({
            "done": true,
            "done_reason": if was_cut_short(reply) { "length" } else { "stop" },
            "total_duration": self.started.elapsed().as_nanos() as u64,
            "load_duration": 0,
            "prompt_eval_count": reply.prompt_ids.len(),
            "prompt_eval_duration": reply.timings.prefill.as_nanos() as u64,
            "eval_count": reply.output_ids.len(),
            // Clients divide by it.
            "eval_duration": reply.timings.decode.as_nanos().max(1) as u64,
        });
        merged(line, totals)
    }
}

/// Arguments are objects in this protocol, so calls are sent whole, and one that was cut short is not sent.
fn calls(reply: &Reply, raw: &mut RawJson) -> Vec<Value> {
    let calls = reply.tool_calls.iter().enumerate().filter_map(|(index, call)| {
        let arguments = arguments_object(&call.arguments, raw)?;
        Some(json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}))
    });
    calls.collect()
}

impl ProtocolWriter for OllamaWriter {
    fn token(&mut self, _choice: usize, token: &Token, _reply: &Reply) -> Vec<Value> {
        let has_output = !token.text.is_empty() || !token.reasoning.is_empty() || token.logprobs.is_some();
        if !has_output {
            return Vec::new();
        }
        vec![self.line(&token.text, &token.reasoning, token.logprobs.as_slice(), Vec::new())]
    }

    fn finish(&mut self, _choice: usize, reply: &Reply) -> Vec<Value> {
        let calls = calls(reply, &mut self.raw);
        let mut lines = Vec::new();
        if !calls.is_empty() {
            lines.push(self.line("", "", &[], calls));
        }
        lines.push(self.last(self.line("", "", &[], Vec::new()), reply));
        lines
    }

    fn full_response(&mut self, replies: &[&Reply]) -> Value {
        let reply = replies[0];
        let calls = calls(reply, &mut self.raw);
        let mut line = self.line(&reply.text, reply.reasoning.as_deref().unwrap_or_default(), &[], calls);
        if self.logprobs.bytes() > 0 {
            line["logprobs"] = self.raw.hold(self.logprobs.text());
        }
        self.last(line, reply)
    }

    fn keep_logprobs(&mut self, _choice: usize, logprobs: &Logprobs, _reply: &Reply) {
        self.logprobs.push(&openai::logprobs(logprobs));
    }

    fn kept_bytes(&self) -> usize {
        self.logprobs.bytes()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }
}
