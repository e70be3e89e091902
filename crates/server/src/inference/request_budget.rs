//! Estimates the memory that a request holds while it waits and runs, so that a full queue cannot exhaust the machine.

use serde_json::Value;
use tokenmill::Prompt;

use super::request::GenerateRequest;

/// The limit for all the requests of one model together.
pub const ALL_BYTES: usize = 384 << 20;

/// A schema and its compiled grammar were measured to take 600 to 900 bytes for each of its JSON values.
const BYTES_PER_SCHEMA_VALUE: usize = 1024;

/// A text in a schema is kept as it is, and may be spelled out in the grammar.
const BYTES_PER_SCHEMA_BYTE: usize = 8;

/// Each choice has its prompt in its sequence, in its reply, and in the window of its repeat penalty.
const BYTES_PER_PROMPT_TOKEN: usize = 16;

/// A prompt's logprobs take this for each token and each alternative: in the reply, and then as JSON.
const BYTES_PER_PROMPT_LOGPROB: usize = 128;

/// A compiled grammar is counted as this much, which is more than an ordinary one takes.
const GRAMMAR_BYTES: usize = 1 << 20;

/// What the schema, the grammar and the tools take. The choices share them.
pub fn grammar_bytes(request: &GenerateRequest) -> usize {
    let mut bytes = request.settings.json_schema.as_ref().map_or(0, schema_bytes);
    bytes += if request.settings.grammar.is_some() { GRAMMAR_BYTES } else { 0 };
    for prompt in &request.prompts {
        if let Prompt::Chat(chat) = prompt {
            bytes += chat.tools().iter().map(|tool| schema_bytes(tokenmill_text::tool_json(tool))).sum::<usize>();
        }
    }
    bytes
}

fn schema_bytes(schema: &Value) -> usize {
    let within: usize = match schema {
        Value::String(text) => text.len() * BYTES_PER_SCHEMA_BYTE,
        Value::Array(items) => items.iter().map(schema_bytes).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| key.len() * BYTES_PER_SCHEMA_BYTE + schema_bytes(value)).sum()
        }
        _ => 0,
    };
    BYTES_PER_SCHEMA_VALUE + within
}

/// What the choices take that each has a copy of, for `prompts` prompts with `prompt_tokens` tokens in all.
pub fn choices_bytes(request: &GenerateRequest, prompts: usize, prompt_tokens: usize) -> usize {
    let settings = &request.settings;
    let stop_bytes: usize =
        settings.stop.iter().chain(settings.dry_sequence_breakers.iter().flatten()).map(String::len).sum();
    let settings_bytes = size_of_val(settings.logit_bias.as_slice()) + stop_bytes;
    request.choices * (prompt_tokens * BYTES_PER_PROMPT_TOKEN + prompts * settings_bytes)
        + prompt_logprobs_bytes(request, prompt_tokens)
}

pub fn prompt_logprobs_bytes(request: &GenerateRequest, prompt_tokens: usize) -> usize {
    let per_token = request.settings.prompt_logprobs.map_or(0, |top| (top + 1) * BYTES_PER_PROMPT_LOGPROB);
    request.choices * prompt_tokens * per_token
}
