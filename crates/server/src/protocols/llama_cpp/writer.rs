//! Writes replies as llama.cpp's `/completion` does.

use std::time::Duration;

use serde_json::{Value, json};
use tokenmill::{Logprobs, Reply, Settings, Token, TokenLogprob, Tokenizer};

use crate::{
    error::Result,
    inference::{ProtocolWriter, ServedModel, was_cut_short},
    json::{JsonField, JsonList, JsonText, RawJson, merged, short_float},
};

/// The most paths in `response_fields`.
const MAX_FIELDS: usize = 64;

pub(super) struct LlamaWriter {
    /// The fields that are the same in the result of every reply.
    shared: Value,
    tokenizer: Tokenizer,
    returns_tokens: bool,
    /// The paths to pick from a result, such as `timings/prompt_n`. Without any, it is sent whole.
    response_fields: Vec<String>,
    /// The logprobs of each reply, if they were asked for.
    logprobs: Vec<JsonList>,
    raw: RawJson,
}

impl LlamaWriter {
    pub fn new(body: &JsonField, settings: &Settings, replies: usize, served: &ServedModel) -> Result<Self> {
        let fields = body.get("response_fields");
        let response_fields = fields.texts()?.unwrap_or_default();
        if response_fields.len() > MAX_FIELDS {
            return Err(fields.must_be(&format!("a list of at most {MAX_FIELDS} paths")));
        }
        let n_predict = settings.max_tokens.and_then(|count| i64::try_from(count).ok()).unwrap_or(-1);
        Ok(Self {
            shared: json!({
                "id_slot": -1,
                "model": served.name,
                "truncated": body.log.was_truncated(),
                "generation_settings": {"n_predict": n_predict, "n_ctx": served.model.info().context},
            }),
            tokenizer: served.model.tokenizer().clone(),
            returns_tokens: body.get("return_tokens").is_on()?,
            response_fields,
            logprobs: vec![JsonList::default(); if settings.log_probabilities.is_some() { replies } else { 0 }],
            raw: RawJson::default(),
        })
    }

    /// The result of a reply. `output` has its `content` and `tokens`, which are empty at the end of a stream.
    fn result(&self, index: usize, reply: &Reply, output: Value) -> Value {
        let stop_type = match reply.stop_string {
            _ if was_cut_short(reply) => "limit",
            Some(_) => "word",
            None => "eos",
        };
        let prompt: Vec<u8> =
            reply.prompt_ids.iter().filter_map(|&id| self.tokenizer.token_bytes(id)).flatten().collect();
        let own = json!({
            "index": index,
            "stop": true,
            "stop_type": stop_type,
            "stopping_word": reply.stop_string.as_deref().unwrap_or_default(),
            "has_new_line": reply.text.contains('\n'),
            "prompt": String::from_utf8_lossy(&prompt),
            "tokens_predicted": reply.output_ids.len(),
            "tokens_evaluated": reply.prompt_ids.len(),
            "tokens_cached": reply.prompt_ids.len() + reply.timings.decode_tokens,
            "timings": timings(reply),
        });
        let whole = merged(merged(output, own), self.shared.clone());
        if self.response_fields.is_empty() {
            return whole;
        }
        let pick = |path: &String| Some((path.clone(), whole.pointer(&format!("/{path}"))?.clone()));
        self.response_fields.iter().filter_map(pick).collect()
    }
}

fn timings(reply: &Reply) -> Value {
    let timings = &reply.timings;
    let milliseconds = |time: Duration| 1e3 * time.as_secs_f64();
    json!({
        "cache_n": timings.cached_tokens,
        "prompt_n": timings.prefill_tokens,
        "prompt_ms": milliseconds(timings.prefill),
        "prompt_per_token_ms": milliseconds(timings.prefill) / timings.prefill_tokens.max(1) as f64,
        "prompt_per_second": timings.prefill_tokens_per_second(),
        "predicted_n": reply.output_ids.len(),
        "predicted_ms": milliseconds(timings.decode),
        "predicted_per_token_ms": milliseconds(timings.decode) / timings.decode_tokens.max(1) as f64,
        "predicted_per_second": timings.decode_tokens_per_second(),
    })
}

fn probabilities(logprobs: &Logprobs) -> Value {
    let entry = |TokenLogprob { id, bytes, log_probability, .. }: &TokenLogprob| json!({"id": id, "token": String::from_utf8_lossy(bytes), "bytes": bytes, "logprob": short_float(*log_probability)});
    merged(entry(&logprobs.chosen), json!({"top_logprobs": logprobs.top_logprobs.iter().map(entry).collect::<Value>()}))
}

impl ProtocolWriter for LlamaWriter {
    fn token(&mut self, index: usize, token: &Token, reply: &Reply) -> Vec<Value> {
        let mut event = json!({
            "index": index,
            "content": token.text,
            "tokens": [token.id],
            "stop": false,
            "id_slot": -1,
            "tokens_predicted": reply.output_ids.len(),
            "tokens_evaluated": reply.prompt_ids.len(),
        });
        if let Some(logprobs) = &token.logprobs {
            event["completion_probabilities"] = json!([probabilities(logprobs)]);
        }
        vec![event]
    }

    fn finish(&mut self, index: usize, reply: &Reply) -> Vec<Value> {
        vec![self.result(index, reply, json!({"content": "", "tokens": []}))]
    }

    fn full_response(&mut self, replies: &[&Reply]) -> Value {
        let mut results = Vec::new();
        for (index, reply) in replies.iter().enumerate() {
            let tokens = if self.returns_tokens { &reply.output_ids[..] } else { &[] };
            let mut output = json!({"content": reply.text, "tokens": self.raw.hold(JsonText::of(&tokens))});
            if let Some(list) = self.logprobs.get(index) {
                output["completion_probabilities"] = self.raw.hold(list.text());
            }
            results.push(self.result(index, reply, output));
        }
        if results.len() == 1 { results.remove(0) } else { results.into() }
    }

    fn keep_logprobs(&mut self, index: usize, logprobs: &Logprobs, _reply: &Reply) {
        self.logprobs[index].push(&probabilities(logprobs));
    }

    fn kept_bytes(&self) -> usize {
        self.logprobs.iter().map(JsonList::bytes).sum()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }
}
