//! The parts of a response that several of OpenAI's routes share: tool calls, logprobs, the envelope and the usage.

use serde_json::{Value, json};
use tokenmill::{Logprobs, Reply, TokenLogprob, ToolCall};

use crate::{
    error::Result,
    ids::new_id,
    inference::ServedModel,
    json::{JsonField, merged, short_float},
    protocols::common,
};

/// A tool call as OpenAI writes it, whole or as a streamed delta. Only the first delta has an id and a name.
pub fn tool_call_json(ToolCall { id, name, arguments, .. }: &ToolCall) -> Value {
    if id.is_empty() {
        json!({"function": {"arguments": arguments}})
    } else {
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
    }
}

pub fn logprobs(logprobs: &Logprobs) -> Value {
    let top: Value = logprobs.top_logprobs.iter().map(token_logprob).collect();
    merged(token_logprob(&logprobs.chosen), json!({"top_logprobs": top}))
}

fn token_logprob(TokenLogprob { bytes, log_probability, .. }: &TokenLogprob) -> Value {
    json!({"token": String::from_utf8_lossy(bytes), "logprob": short_float(*log_probability), "bytes": bytes})
}

/// What surrounds the choices of a completion, whole or in chunks.
pub struct Envelope {
    head: Value,
    /// The number of replies to each prompt.
    pub choices: usize,
    streams_usage: bool,
    /// Whether the response has the ids of the prompt and the replies, as in vLLM.
    pub returns_token_ids: bool,
}

impl Envelope {
    pub fn new(body: &JsonField, prefix: &str, choices: usize, served: &ServedModel) -> Result<Self> {
        let created = jiff::Timestamp::now().as_second();
        let head = json!({"id": new_id(prefix), "object": null, "created": created, "model": served.name});
        Ok(Self {
            head: common::mark_truncated(body, head),
            choices,
            streams_usage: body.object("stream_options")?.get("include_usage").is_on()?,
            returns_token_ids: body.get("return_token_ids").is_on()?,
        })
    }

    pub fn wrap(&self, object: &str, choices: Vec<Value>) -> Value {
        merged(self.head.clone(), Value::from_iter([("object", Value::from(object)), ("choices", choices.into())]))
    }

    /// A prompt is counted once, however many replies it has.
    pub fn with_usage(&self, object: &str, choices: Vec<Value>, replies: &[&Reply]) -> Value {
        let one_per_prompt = || replies.iter().step_by(self.choices);
        let prompt: usize = one_per_prompt().map(|reply| reply.prompt_ids.len()).sum();
        let cached: usize = one_per_prompt().map(|reply| reply.timings.cached_tokens).sum();
        let completion: usize = replies.iter().map(|reply| reply.output_ids.len()).sum();
        let reasoning: usize = replies.iter().map(|reply| reply.timings.thinking_tokens).sum();
        let usage = json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        });
        merged(self.wrap(object, choices), json!({"usage": usage}))
    }

    /// The chunk with the usage, if the stream asked for it.
    pub fn last_chunks(&self, object: &str, replies: &[&Reply]) -> Vec<Value> {
        if self.streams_usage { vec![self.with_usage(object, Vec::new(), replies)] } else { Vec::new() }
    }
}
