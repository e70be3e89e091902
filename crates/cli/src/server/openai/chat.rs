//! `/v1/chat/completions`.

use serde_json::{Value, json};
use tokenmill::{Logprobs, Reply, Settings, Token};

use super::{Envelope, choices, frame, logprobs, schema, settings};
use crate::commands::reply::call_json;
use crate::server::{
    Field, JsonText, Result, Served, answer,
    json_text::{JsonList, RawJson},
    work::{self, Job, Work, Writer, awaits_results, was_cut_short},
};

const CHUNK: &str = "chat.completion.chunk";

pub fn chat(body: &Field, served: &Served) -> Result<Work> {
    body.unsupported(&["audio", "web_search_options"], "leave it out")?;
    body.unsupported(&["functions", "function_call"], "use `tools` and `tool_choice`")?;
    body.get("modalities").only(json!(["text"]))?;
    body.get("verbosity").only("medium".into())?;
    body.get("echo").only(false.into())?;
    let list = body.get("messages");
    work::check_chat_size(body, &list)?;
    let mut chat = work::chat(&list, list.objects()?.iter().map(message).collect::<Result<_>>()?)?;
    frame(&mut chat, body, &body.get("reasoning_effort"), served)?;
    chat.continues = body.get("continue_final_message").is_on()?;
    if !chat.continues {
        body.get("add_generation_prompt").only(true.into())?;
    }

    let mut settings = settings(body, &["max_completion_tokens", "max_tokens"], served)?;
    settings.json_schema = schema(&body.get("response_format"), Some("json_schema"))?;
    settings.log_probabilities = work::top_logprobs_wanted(body)?;
    let (choices, streams) = (choices(body, 1, &settings)?, body.get("stream").is_on()?);
    let envelope = Envelope::new(body, "chatcmpl-", choices, served)?;
    if !streams && least_bytes(&settings, served).saturating_mul(choices) > answer::MAX_BYTES {
        return Err(answer::too_large());
    }
    let logprobs = vec![JsonList::default(); if settings.log_probabilities.is_some() { choices } else { 0 }];
    let writer = Box::new(ChatWriter { envelope, logprobs, raw: RawJson::default() });
    let (prompts, prompt_field, schema_field) = (vec![chat.into()], "messages", "response_format");
    Ok(Work::Generate(Box::new(Job { prompts, settings, choices, streams, writer, prompt_field, schema_field })))
}

/// The least that the logprobs of one reply will take, if its length is known in advance.
fn least_bytes(settings: &Settings, served: &Served) -> usize {
    const SHORTEST_ENTRY: &str = r#"{"token":"a","logprob":-1.0,"bytes":[97]}"#;
    let has_fixed_length = settings.ignore_eos && settings.stop.is_empty() && settings.json_schema.is_none();
    let tokens = settings.max_tokens.filter(|_| has_fixed_length).unwrap_or(0).min(served.model.info().context);
    settings.log_probabilities.map_or(0, |top| tokens * (top + 1) * SHORTEST_ENTRY.len())
}

fn message(message: &Field) -> Result<Value> {
    message.unsupported(&["audio", "function_call"], "send text and `tool_calls` only")?;
    let role = message.get("role").required_word(&["system", "developer", "user", "assistant", "tool"])?;
    let content = message.any(&["content", "refusal"]);
    if !content.is_set() && role != "assistant" {
        return Err(content.wrong("a string or a list of text parts"));
    }
    Ok(json!({
        "role": if role == "developer" { "system" } else { role },
        "content": work::content(content.parts(&["text"])?),
        "name": message.get("name").text()?,
        "reasoning_content": message.any(&["reasoning_content", "reasoning"]).text()?,
        "tool_calls": work::past_calls(&message.get("tool_calls"))?,
        "tool_call_id": message.get("tool_call_id").text()?,
    }))
}

struct ChatWriter {
    envelope: Envelope,
    /// Those of each choice, if they were asked for.
    logprobs: Vec<JsonList>,
    raw: RawJson,
}

/// `logprobs` is a list.
fn choice(index: usize, (key, content): (&str, Value), logprobs: Option<Value>, ended: Option<&Reply>) -> Value {
    let reason = ended.map(|reply| match (awaits_results(reply), was_cut_short(reply)) {
        (true, _) => "tool_calls",
        (_, true) => "length",
        _ => "stop",
    });
    let mut choice = json!({"index": index, key: content, "logprobs": null, "finish_reason": reason});
    if let Some(list) = logprobs {
        choice["logprobs"] = Value::from_iter([("content", list), ("refusal", Value::Null)]);
    }
    choice
}

impl ChatWriter {
    fn chunk(&self, index: usize, delta: Value, entry: Option<&Logprobs>, ended: Option<&Reply>) -> Value {
        let logprobs = entry.map(|entry| Value::Array(vec![logprobs(entry)]));
        self.envelope.wrap(CHUNK, vec![choice(index, ("delta", delta), logprobs, ended)])
    }
}

impl Writer for ChatWriter {
    fn begin(&mut self, replies: &[&Reply]) -> Vec<Value> {
        (0..replies.len())
            .map(|index| self.chunk(index, json!({"role": "assistant", "content": ""}), None, None))
            .collect()
    }

    fn token(&mut self, choice: usize, token: &Token) -> Vec<Value> {
        let calls = token.tool_calls.iter().map(|(index, call)| work::merged(json!({"index": index}), call_json(call)));
        let fields = [
            ("reasoning_content", json!(token.reasoning)),
            ("content", json!(token.text)),
            ("tool_calls", calls.collect()),
        ];
        let delta: Value = fields.into_iter().filter(|(_, value)| *value != "" && *value != json!([])).collect();
        let has_news = delta != json!({}) || token.logprobs.is_some();
        has_news.then(|| self.chunk(choice, delta, token.logprobs.as_ref(), None)).into_iter().collect()
    }

    fn finish(&mut self, choice: usize, reply: &Reply) -> Vec<Value> {
        vec![self.chunk(choice, json!({}), None, Some(reply))]
    }

    fn end(&mut self, replies: &[&Reply]) -> Vec<Value> {
        self.envelope.last_chunks(CHUNK, replies)
    }

    fn whole(&mut self, replies: &[&Reply]) -> Value {
        let choices = replies.iter().enumerate().map(|(index, reply)| {
            let content = Some(&reply.text).filter(|text| !text.is_empty() || reply.tool_calls.is_empty());
            let mut message = json!({"role": "assistant", "content": content, "refusal": null});
            if let Some(reasoning) = &reply.reasoning {
                message["reasoning_content"] = reasoning.as_str().into();
            }
            if !reply.tool_calls.is_empty() {
                message["tool_calls"] = reply.tool_calls.iter().map(call_json).collect();
            }
            let logprobs = self.logprobs.get(index).map(|list| self.raw.hold(list.text()));
            choice(index, ("message", message), logprobs, Some(reply))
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
