//! Writes a reply as the output items of `/v1/responses`, and as the events that build them.

use serde_json::{Value, json};
use tokenmill::{Logprobs, Reply, Token, ToolCall};

use super::{output::logprobs, stored_responses::PendingStore};
use crate::{
    error::ApiError,
    ids::new_id,
    inference::{OutputPart, ProtocolWriter, was_cut_short},
    json::{JsonList, JsonText, MAX_BODY_BYTES, RawJson, merged},
    protocols::common::{OfferedTools, custom_input},
};

/// The item that is being written.
struct OpenItem {
    item: Value,
    /// What its events are named after, such as `output_text`.
    kind: &'static str,
    text: String,
}

#[derive(Default)]
pub(super) struct ResponsesWriter {
    response: Value,
    tools: OfferedTools,
    store: Option<PendingStore>,
    items: Vec<Value>,
    open: Option<OpenItem>,
    /// The logprobs of the whole reply, which the last events repeat.
    logprobs: JsonList,
    /// The logprobs that will be streamed with the next text delta.
    unsent: Vec<Value>,
    raw: RawJson,
    /// The size of what is repeated from the request.
    repeated_bytes: usize,
    events: Vec<Value>,
    /// The `sequence_number` of the next event.
    sequence: usize,
}

const REASONING: &str = "reasoning_text";
const TEXT: &str = "output_text";
const ARGUMENTS: &str = "function_call_arguments";
const CUSTOM_INPUT: &str = "custom_tool_call_input";

impl OpenItem {
    fn is_call(&self) -> bool {
        matches!(self.kind, ARGUMENTS | CUSTOM_INPUT)
    }
}

impl ResponsesWriter {
    pub fn new(response: Value, tools: OfferedTools, store: Option<PendingStore>) -> Self {
        Self { response, tools, store, ..Self::default() }
    }

    /// Adds a field of the request to the response.
    pub fn repeat(&mut self, key: &str, value: &Value) {
        let text = JsonText::of(value);
        self.repeated_bytes += text.len();
        self.response[key] = self.raw.hold(text);
    }

    fn emit(&mut self, name: &str, fields: Value) {
        self.events.push(merged(json!({"type": format!("response.{name}"), "sequence_number": self.sequence}), fields));
        self.sequence += 1;
    }

    /// Emits an event about the open item, with that item's id and indices.
    fn emit_within(&mut self, open: &OpenItem, name: &str, fields: Value) {
        let mut position = json!({"item_id": open.item["id"], "output_index": self.items.len()});
        if !open.is_call() {
            position["content_index"] = 0.into();
        }
        self.emit(name, merged(position, fields));
    }

    fn content(kind: &str, text: &str, logprobs: &Value) -> Value {
        merged(
            json!({"type": kind, "text": text}),
            if kind == TEXT { json!({"annotations": [], "logprobs": logprobs}) } else { Value::Null },
        )
    }

    /// Appends a part to the open item, or starts a new item if the part is of another kind.
    fn add(&mut self, part: OutputPart) {
        let (kind, text) = match part {
            OutputPart::Reasoning(text) => (REASONING, text),
            OutputPart::Text(text) => (TEXT, text),
            OutputPart::Call(call) => {
                (if self.tools.called(&call.name).is_custom { CUSTOM_INPUT } else { ARGUMENTS }, "")
            }
            OutputPart::Arguments(text) => (self.open.as_ref().map_or(ARGUMENTS, |open| open.kind), text),
        };
        let continued = self.open.take_if(|open| open.kind == kind && !matches!(part, OutputPart::Call(_)));
        let mut open = continued.unwrap_or_else(|| self.start(part, kind));
        open.text += text;
        // The input of a custom tool is sent whole, when its call ends.
        if !text.is_empty() && kind != CUSTOM_INPUT {
            let mut delta = json!({"delta": text});
            if kind == TEXT {
                delta["logprobs"] = std::mem::take(&mut self.unsent).into();
            }
            self.emit_within(&open, &format!("{kind}.delta"), delta);
        }
        self.open = Some(open);
    }

    fn start(&mut self, part: OutputPart, kind: &'static str) -> OpenItem {
        self.close("completed");
        let item = match part {
            OutputPart::Call(call) => self.call_item(call),
            OutputPart::Reasoning(_) => json!({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}),
            _ => json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}),
        };
        let open = OpenItem { item: merged(item, json!({"status": "in_progress"})), kind, text: String::new() };
        self.emit("output_item.added", json!({"output_index": self.items.len(), "item": open.item}));
        if !open.is_call() {
            self.emit_within(&open, "content_part.added", json!({"part": Self::content(kind, "", &json!([]))}));
        }
        open
    }

    fn call_item(&self, call: &ToolCall) -> Value {
        let tool = self.tools.called(&call.name);
        let (prefix, kind, text_key) =
            if tool.is_custom { ("ctc_", "custom_tool_call", "input") } else { ("fc_", "function_call", "arguments") };
        let mut item = json!({"id": new_id(prefix), "type": kind, "call_id": call.id, "name": tool.name, text_key: ""});
        if let Some(namespace) = tool.namespace {
            item["namespace"] = namespace.into();
        }
        item
    }

    fn close(&mut self, status: &str) {
        let Some(mut open) = self.open.take() else { return };
        let done = format!("{}.done", open.kind);
        if open.kind == ARGUMENTS {
            self.emit_within(&open, &done, json!({"name": open.item["name"], "arguments": open.text}));
            open.item["arguments"] = open.text.into();
        } else if open.kind == CUSTOM_INPUT {
            let input = custom_input(&open.text);
            self.emit_within(&open, &format!("{CUSTOM_INPUT}.delta"), json!({"delta": input}));
            self.emit_within(&open, &done, json!({"input": input}));
            open.item["input"] = input.into();
        } else {
            let logprobs = self.raw.hold(self.logprobs.text());
            let part = Self::content(open.kind, &open.text, &logprobs);
            self.emit_within(&open, &done, json!({"text": open.text, "logprobs": logprobs}));
            self.emit_within(&open, "content_part.done", json!({"part": part}));
            open.item["content"] = json!([part]);
        }
        open.item["status"] = status.into();
        self.emit("output_item.done", json!({"output_index": self.items.len(), "item": open.item}));
        self.items.push(open.item);
    }

    /// Ends the last item, and returns the whole response.
    fn finish_response(&mut self, reply: &Reply) -> Value {
        if self.open.is_none() {
            self.add(OutputPart::Text(""));
        }
        let status = if was_cut_short(reply) { "incomplete" } else { "completed" };
        self.close(status);
        let input = reply.prompt_ids.len();
        let output = reply.output_ids.len();
        let usage = json!({
            "input_tokens": input,
            "input_tokens_details": {"cached_tokens": reply.timings.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reply.timings.thinking_tokens},
            "total_tokens": input + output,
        });
        let details = was_cut_short(reply).then(|| json!({"reason": "max_output_tokens"}));
        let mut response = merged(self.snapshot(status), json!({"usage": usage, "incomplete_details": details}));
        if let Some(store) = self.store.take() {
            let body = self.serialize(&response);
            response["store"] = (body.len() <= MAX_BODY_BYTES && store.commit(&response, body.into_string())).into();
        }
        response
    }

    fn snapshot(&self, status: &str) -> Value {
        merged(self.response.clone(), json!({"status": status, "output": self.items}))
    }
}

impl ProtocolWriter for ResponsesWriter {
    fn begin(&mut self, _replies: &[&Reply]) -> Vec<Value> {
        for name in ["created", "in_progress"] {
            self.emit(name, json!({"response": self.snapshot("in_progress")}));
        }
        std::mem::take(&mut self.events)
    }

    fn token(&mut self, _choice: usize, token: &Token, _reply: &Reply) -> Vec<Value> {
        if let Some(entry) = token.logprobs.as_ref().map(logprobs) {
            self.logprobs.push(&entry);
            self.unsent.push(entry);
        }
        for part in OutputPart::of_token(token) {
            self.add(part);
        }
        std::mem::take(&mut self.events)
    }

    fn finish(&mut self, _choice: usize, reply: &Reply) -> Vec<Value> {
        let response = self.finish_response(reply);
        self.emit(if was_cut_short(reply) { "incomplete" } else { "completed" }, json!({"response": response}));
        std::mem::take(&mut self.events)
    }

    fn full_response(&mut self, replies: &[&Reply]) -> Value {
        for part in OutputPart::of_reply(replies[0]) {
            self.add(part);
        }
        self.finish_response(replies[0])
    }

    fn keep_logprobs(&mut self, _choice: usize, entry: &Logprobs, _reply: &Reply) {
        self.logprobs.push(&logprobs(entry));
    }

    fn kept_bytes(&self) -> usize {
        self.repeated_bytes + self.logprobs.bytes() + self.store.as_ref().map_or(0, PendingStore::bytes)
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }

    fn failure(&mut self, error: &ApiError) -> Option<Value> {
        let error = json!({"error": {"code": "server_error", "message": error.message}});
        self.emit("failed", json!({"response": merged(self.snapshot("failed"), error)}));
        self.events.pop()
    }
}
