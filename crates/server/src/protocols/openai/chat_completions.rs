//! OpenAI's chat completions: `POST /v1/chat/completions`.

use serde_json::{Value, json};
use tokenmill::{Logprobs, Reply, Settings, Token};

use super::{
    output::{Envelope, logprobs, tool_call_json},
    params::{choices, read_chat_options, schema, settings},
};
use crate::{
    error::Result,
    inference::{
        GenerateRequest, InferenceRequest, ProtocolWriter, ServedModel, ended_with_tool_calls, response_budget,
        was_cut_short,
    },
    json::{JsonField, JsonList, JsonText, RawJson, merged},
    protocols::common,
};

const CHUNK: &str = "chat.completion.chunk";

pub fn chat_completions(body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    body.unsupported(&["audio", "web_search_options"], "leave it out")?;
    body.unsupported(&["functions", "function_call"], "use `tools` and `tool_choice`")?;
    body.get("modalities").only(json!(["text"]))?;
    body.get("verbosity").only("medium".into())?;
    body.get("echo").only(false.into())?;
    let list = body.get("messages");
    common::check_chat_size(body, &list)?;
    let mut chat = common::chat(&list, list.objects()?.iter().map(message).collect::<Result<_>>()?)?;
    read_chat_options(&mut chat, body, &body.get("reasoning_effort"), served)?;
    chat.continues = body.get("continue_final_message").is_on()?;
    if !chat.continues {
        body.get("add_generation_prompt").only(true.into())?;
    }

    let mut settings = settings(body, &["max_completion_tokens", "max_tokens"], served)?;
    settings.json_schema = schema(&body.get("response_format"), Some("json_schema"))?;
    settings.log_probabilities = common::top_logprobs_wanted(body)?;
    let choices = choices(body, 1, &settings)?;
    let is_streaming = body.get("stream").is_on()?;
    let envelope = Envelope::new(body, "chatcmpl-", choices, served)?;
    if !is_streaming && min_logprobs_bytes(&settings, served).saturating_mul(choices) > response_budget::MAX_BYTES {
        return Err(response_budget::too_large());
    }
    let logprobs = vec![JsonList::default(); if settings.log_probabilities.is_some() { choices } else { 0 }];
    let writer = Box::new(ChatWriter { envelope, logprobs, raw: RawJson::default() });
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts: vec![chat.into()],
        settings,
        choices,
        is_streaming,
        writer,
        prompt_field: "messages",
        schema_field: "response_format",
    })))
}

/// A lower bound on the size of one reply's logprobs. It is 0 unless the reply's length is known in advance.
fn min_logprobs_bytes(settings: &Settings, served: &ServedModel) -> usize {
    const SHORTEST_ENTRY: &str = r#"{"token":"a","logprob":-1.0,"bytes":[97]}"#;
    let has_fixed_length = settings.ignore_eos && settings.stop.is_empty() && settings.json_schema.is_none();
    let tokens = settings.max_tokens.filter(|_| has_fixed_length).unwrap_or(0).min(served.model.info().context);
    settings.log_probabilities.map_or(0, |top| tokens * (top + 1) * SHORTEST_ENTRY.len())
}

fn message(message: &JsonField) -> Result<Value> {
    message.unsupported(&["audio", "function_call"], "send text and `tool_calls` only")?;
    let role = message.get("role").required_word(&["system", "developer", "user", "assistant", "tool"])?;
    let content = message.any(&["content", "refusal"]);
    if !content.is_set() && role != "assistant" {
        return Err(content.must_be("a string or a list of text parts"));
    }
    Ok(json!({
        "role": if role == "developer" { "system" } else { role },
        "content": common::content(content.parts(&["text"])?),
        "name": message.get("name").text()?,
        "reasoning_content": message.any(&["reasoning_content", "reasoning"]).text()?,
        "tool_calls": common::history_tool_calls(&message.get("tool_calls"))?,
        "tool_call_id": message.get("tool_call_id").text()?,
    }))
}

struct ChatWriter {
    envelope: Envelope,
    /// The logprobs of each choice, if they were asked for.
    logprobs: Vec<JsonList>,
    raw: RawJson,
}

/// An item of `choices`. `key` is `message` or `delta`, and `logprobs` is a list.
fn choice(index: usize, key: &str, content: Value, logprobs: Option<Value>, ended: Option<&Reply>) -> Value {
    let reason = ended.map(finish_reason);
    let mut choice = json!({"index": index, key: content, "logprobs": null, "finish_reason": reason});
    if let Some(list) = logprobs {
        choice["logprobs"] = Value::from_iter([("content", list), ("refusal", Value::Null)]);
    }
    choice
}

fn finish_reason(reply: &Reply) -> &'static str {
    if ended_with_tool_calls(reply) {
        "tool_calls"
    } else if was_cut_short(reply) {
        "length"
    } else {
        "stop"
    }
}

impl ChatWriter {
    fn chunk(&self, index: usize, delta: Value, entry: Option<&Logprobs>, ended: Option<&Reply>) -> Value {
        let logprobs = entry.map(|entry| Value::Array(vec![logprobs(entry)]));
        self.envelope.wrap(CHUNK, vec![choice(index, "delta", delta, logprobs, ended)])
    }
}

impl ProtocolWriter for ChatWriter {
    fn begin(&mut self, replies: &[&Reply]) -> Vec<Value> {
        (0..replies.len())
            .map(|index| self.chunk(index, json!({"role": "assistant", "content": ""}), None, None))
            .collect()
    }

    fn token(&mut self, choice: usize, token: &Token) -> Vec<Value> {
        let calls = token.tool_calls.iter().map(|(index, call)| merged(json!({"index": index}), tool_call_json(call)));
        let fields = [
            ("reasoning_content", json!(token.reasoning)),
            ("content", json!(token.text)),
            ("tool_calls", calls.collect()),
        ];
        let delta: Value = fields.into_iter().filter(|(_, value)| *value != "" && *value != json!([])).collect();
        let has_output = delta != json!({}) || token.logprobs.is_some();
        if has_output { vec![self.chunk(choice, delta, token.logprobs.as_ref(), None)] } else { Vec::new() }
    }

    fn finish(&mut self, choice: usize, reply: &Reply) -> Vec<Value> {
        vec![self.chunk(choice, json!({}), None, Some(reply))]
    }

    fn end(&mut self, replies: &[&Reply]) -> Vec<Value> {
        self.envelope.last_chunks(CHUNK, replies)
    }

    fn full_response(&mut self, replies: &[&Reply]) -> Value {
        let choices = replies.iter().enumerate().map(|(index, reply)| {
            let content = Some(&reply.text).filter(|text| !text.is_empty() || reply.tool_calls.is_empty());
            let mut message = json!({"role": "assistant", "content": content, "refusal": null});
            if let Some(reasoning) = &reply.reasoning {
                message["reasoning_content"] = reasoning.as_str().into();
            }
            if !reply.tool_calls.is_empty() {
                message["tool_calls"] = reply.tool_calls.iter().map(tool_call_json).collect();
            }
            let logprobs = self.logprobs.get(index).map(|list| self.raw.hold(list.text()));
            choice(index, "message", message, logprobs, Some(reply))
        });
        self.envelope.with_usage("chat.completion", choices.collect(), replies)
    }

    fn keep_logprobs(&mut self, choice: usize, entry: &Logprobs) {
        self.logprobs[choice].push(&logprobs(entry));
    }

    fn kept_bytes(&self) -> usize {
        self.logprobs.iter().map(JsonList::bytes).sum()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }
}
