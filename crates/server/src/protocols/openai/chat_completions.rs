//! OpenAI's chat completions: `POST /v1/chat/completions`.

use serde_json::{Value, json};
use tokenmill::{Chat, Logprobs, Reply, Settings, Token, ToolCall};

use super::{
    env_block::move_env_block,
    output::{Envelope, logprobs, tool_call_json},
    params::{choices, offer_tools, read_thinking, schema, settings},
};
use crate::{
    error::Result,
    inference::{
        Caller, GenerateRequest, InferenceRequest, ProtocolWriter, ServedModel, ended_with_tool_calls, response_budget,
        was_cut_short,
    },
    json::{JsonField, JsonList, JsonText, RawJson, merged},
    protocols::common::{self, OfferedTools},
};

const CHUNK: &str = "chat.completion.chunk";

pub fn chat_completions(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let (chat, tools) = read_chat(body, served)?;
    let mut settings = settings(body, "max_completion_tokens", served)?;
    let schema = schema(&body.get("response_format"), Some("json_schema"))?;
    let schema_field = common::read_structure(body, schema, "response_format", &mut settings)?;
    settings.log_probabilities = common::top_logprobs_wanted(body)?;
    let choices = choices(body, 1, &settings)?;
    let is_streaming = body.get("stream").is_on()?;
    if !is_streaming && min_logprobs_bytes(&settings, served).saturating_mul(choices) > response_budget::MAX_BYTES {
        return Err(response_budget::too_large());
    }
    let mut prompts = vec![chat.into()];
    common::truncate_prompts(body, &mut prompts, &settings, served, caller)?;

    let envelope = Envelope::new(body, "chatcmpl-", choices, served)?;
    let logprobs = vec![JsonList::default(); if settings.log_probabilities.is_some() { choices } else { 0 }];
    let writer = Box::new(ChatWriter { envelope, tools, logprobs, raw: RawJson::default() });
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts,
        settings,
        choices,
        is_streaming,
        writer,
        prompt_field: "messages",
        schema_field,
    })))
}

/// Reads the messages, the tools and the switches of the template.
pub fn read_chat(body: &JsonField, served: &ServedModel) -> Result<(Chat, OfferedTools)> {
    let list = body.get("messages");
    common::check_chat_size(body, &list)?;
    let mut messages = list.objects()?.iter().map(message).collect::<Result<Vec<_>>>()?;
    if body.get("move_env_block").is_on()? {
        move_env_block(&mut messages);
    }
    let mut chat = common::chat(&list, messages, served)?;
    let (offered, tools) = OfferedTools::read(&[body.get("tools")])?;
    offer_tools(&mut chat, body, &offered, tools)?;
    read_thinking(&mut chat, body, served)?;
    chat.continues = body.get("continue_final_message").is_on()?;
    let generation_prompt = body.get("add_generation_prompt");
    if !chat.continues {
        generation_prompt.only(true.into())?;
    }
    Ok((chat, offered))
}

/// A lower bound on the size of one reply's logprobs. It is 0 unless the reply's length is known in advance.
fn min_logprobs_bytes(settings: &Settings, served: &ServedModel) -> usize {
    const SHORTEST_ENTRY: &str = r#"{"token":"a","logprob":-1.0,"bytes":[97]}"#;
    let has_stops = !settings.stop.is_empty()
        || !settings.stop_token_ids.is_empty()
        || settings.min_indent > 0
        || settings.time_limit.is_some();
    let has_fixed_length =
        settings.ignore_eos && !has_stops && settings.json_schema.is_none() && settings.grammar.is_none();
    let tokens = settings.max_tokens.filter(|_| has_fixed_length).unwrap_or(0).min(served.model.info().context);
    settings.log_probabilities.map_or(0, |top| tokens * (top + 1) * SHORTEST_ENTRY.len())
}

fn message(message: &JsonField) -> Result<Value> {
    message.unsupported(&["audio", "function_call"], "send text and `tool_calls` only")?;
    message.unsupported(&["images"], "put each image in `content`, as this API does")?;
    let role = common::role(&message.get("role"))?;
    let content = message.any(&["content", "refusal"]);
    if !content.is_set() && role != "assistant" && role != "tool" {
        return Err(content.must_be("a string or a list of text parts"));
    }
    Ok(json!({
        "role": role,
        "content": common::content(common::openai_parts(&content, &["text"])?),
        "name": message.get("name").text()?,
        "reasoning_content": message.any(&["reasoning_content", "reasoning"]).text()?,
        "tool_calls": common::history_tool_calls(&message.get("tool_calls"))?,
        "tool_call_id": message.get("tool_call_id").text()?,
    }))
}

struct ChatWriter {
    envelope: Envelope,
    tools: OfferedTools,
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

    fn is_custom(&self, call: &ToolCall) -> bool {
        self.tools.called(&call.name).is_custom
    }

    /// A whole call.
    fn call_json(&self, call: &ToolCall) -> Value {
        if !self.is_custom(call) {
            return tool_call_json(call);
        }
        json!({"id": call.id, "type": "custom", "custom": {"name": call.name, "input": common::custom_input(&call.arguments)}})
    }

    fn add_prompt_ids(&mut self, response: &mut Value, reply: &Reply) {
        if self.envelope.returns_token_ids {
            response["prompt_token_ids"] = self.raw.hold(JsonText::of(&reply.prompt_ids));
        }
    }
}

impl ProtocolWriter for ChatWriter {
    fn begin(&mut self, replies: &[&Reply]) -> Vec<Value> {
        let opening = |index| self.chunk(index, json!({"role": "assistant", "content": ""}), None, None);
        let mut chunks = Vec::from_iter((0..replies.len()).map(opening));
        self.add_prompt_ids(&mut chunks[0], replies[0]);
        chunks
    }

    fn token(&mut self, choice: usize, token: &Token, reply: &Reply) -> Vec<Value> {
        // The input of a custom tool is sent whole, at the end.
        let calls = token.tool_calls.iter().filter(|(index, _)| !self.is_custom(&reply.tool_calls[*index]));
        let calls = calls.map(|(index, call)| merged(json!({"index": index}), tool_call_json(call)));
        let fields = [
            ("reasoning_content", json!(token.reasoning)),
            ("content", json!(token.text)),
            ("tool_calls", calls.collect()),
        ];
        let delta: Value = fields.into_iter().filter(|(_, value)| *value != "" && *value != json!([])).collect();
        if delta == json!({}) && token.logprobs.is_none() && !self.envelope.returns_token_ids {
            return Vec::new();
        }
        let mut chunk = self.chunk(choice, delta, token.logprobs.as_ref(), None);
        if self.envelope.returns_token_ids {
            chunk["choices"][0]["token_ids"] = json!([token.id]);
        }
        vec![chunk]
    }

    fn finish(&mut self, choice: usize, reply: &Reply) -> Vec<Value> {
        let custom = reply.tool_calls.iter().enumerate().filter(|(_, call)| self.is_custom(call));
        let deltas =
            custom.map(|(index, call)| json!({"tool_calls": [merged(json!({"index": index}), self.call_json(call))]}));
        let mut chunks = Vec::from_iter(deltas.map(|delta| self.chunk(choice, delta, None, None)));
        chunks.push(self.chunk(choice, json!({}), None, Some(reply)));
        chunks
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
                message["tool_calls"] = reply.tool_calls.iter().map(|call| self.call_json(call)).collect();
            }
            let logprobs = self.logprobs.get(index).map(|list| self.raw.hold(list.text()));
            let mut choice = choice(index, "message", message, logprobs, Some(reply));
            if self.envelope.returns_token_ids {
                choice["token_ids"] = self.raw.hold(JsonText::of(&reply.output_ids));
            }
            choice
        });
        let choices = choices.collect();
        let mut response = self.envelope.with_usage("chat.completion", choices, replies);
        self.add_prompt_ids(&mut response, replies[0]);
        response
    }

    fn keep_logprobs(&mut self, choice: usize, entry: &Logprobs, _reply: &Reply) {
        self.logprobs[choice].push(&logprobs(entry));
    }

    fn kept_bytes(&self) -> usize {
        self.logprobs.iter().map(JsonList::bytes).sum()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }
}
