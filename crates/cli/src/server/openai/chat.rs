//! `/v1/chat/completions`.

use serde_json::{Value, json};
use tokenmill::{Odds, Reply, Token};

use super::{Envelope, choices, frame, odds, schema, settings};
use crate::commands::reply::call_json;
use crate::server::{
    Field, Result, Served,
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
    let mut chat = work::chat(&list, list.objects()?.iter().map(message).collect::<Result<_>>()?)?;
    frame(&mut chat, body, &body.get("reasoning_effort"), served)?;
    chat.continues = body.get("continue_final_message").is_on()?;
    if !chat.continues {
        body.get("add_generation_prompt").only(true.into())?;
    }

    let mut settings = settings(body, &["max_completion_tokens", "max_tokens"], served)?;
    settings.json_schema = schema(&body.get("response_format"), Some("json_schema"))?;
    settings.log_probabilities = work::odds_wanted(body)?;
    let (choices, streams) = (choices(body, 1, &settings)?, body.get("stream").is_on()?);
    let envelope = Envelope::new(body, "chatcmpl-", choices, served)?;
    let writer = Box::new(ChatWriter { envelope, has_odds: settings.log_probabilities.is_some() });
    let (prompts, prompt_field, schema_field) = (vec![chat.into()], "messages", "response_format");
    Ok(Work::Generate(Box::new(Job { prompts, settings, choices, streams, writer, prompt_field, schema_field })))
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
    has_odds: bool,
}

impl ChatWriter {
    fn choice(&self, index: usize, (key, content): (&str, Value), entries: &[Odds], ended: Option<&Reply>) -> Value {
        let reason = ended.map(|reply| match (awaits_results(reply), was_cut_short(reply)) {
            (true, _) => "tool_calls",
            (_, true) => "length",
            _ => "stop",
        });
        let mut choice = json!({"index": index, key: content, "logprobs": null, "finish_reason": reason});
        if self.has_odds && (key == "message" || !entries.is_empty()) {
            choice["logprobs"] =
                Value::from_iter([("content", entries.iter().map(odds).collect()), ("refusal", Value::Null)]);
        }
        choice
    }

    fn chunk(&self, index: usize, delta: Value, entries: &[Odds], ended: Option<&Reply>) -> Value {
        self.envelope.wrap(CHUNK, vec![self.choice(index, ("delta", delta), entries, ended)])
    }
}

impl Writer for ChatWriter {
    fn begin(&mut self, replies: &[&Reply]) -> Vec<Value> {
        (0..replies.len())
            .map(|index| self.chunk(index, json!({"role": "assistant", "content": ""}), &[], None))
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
        let has_news = delta != json!({}) || token.odds.is_some();
        has_news.then(|| self.chunk(choice, delta, token.odds.as_slice(), None)).into_iter().collect()
    }

    fn finish(&mut self, choice: usize, reply: &Reply) -> Vec<Value> {
        vec![self.chunk(choice, json!({}), &[], Some(reply))]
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
            self.choice(index, ("message", message), &reply.odds, Some(reply))
        });
        self.envelope.with_usage("chat.completion", choices.collect(), replies)
    }
}
