//! Writes the library's results as JSON, with the fields of the classes in `tokenmill.results`.

use pyo3::{prelude::*, types::PyByteArray};
use serde_json::{Value, json};
use tokenmill::{Logprobs, ModelInfo, RankedDocument, Reply, Segment, Token, TokenLogprob, ToolCall, Transcript};

/// An object with these fields of a struct.
macro_rules! fields {
    ($source:expr, $($field:ident),+) => { json!({$(stringify!($field): $source.$field),+}) };
}

/// The bytes of an array, which NumPy takes over without another copy.
pub fn floats<'py>(py: Python<'py>, values: &[f32]) -> Bound<'py, PyByteArray> {
    PyByteArray::new(py, bytemuck::cast_slice(values))
}

fn token_logprob(token: &TokenLogprob) -> Value {
    json!([token.id, token.bytes, token.log_probability])
}

fn logprobs(logprobs: &Logprobs) -> Value {
    json!([token_logprob(&logprobs.chosen), Value::from_iter(logprobs.top_logprobs.iter().map(token_logprob))])
}

fn tool_call(call: &ToolCall) -> Value {
    fields!(call, id, name, arguments)
}

pub fn token(token: &Token) -> String {
    let mut json = fields!(token, id, text, reasoning);
    json["tool_calls"] = token.tool_calls.iter().map(|(index, call)| json!([index, tool_call(call)])).collect();
    json["logprobs"] = token.logprobs.as_ref().map(logprobs).into();
    json.to_string()
}

pub fn reply(reply: &Reply) -> String {
    let mut json = fields!(reply, text, reasoning, prompt_ids, output_ids, stop_string, warnings, ends_inside_call);
    json["stop_reason"] = reply.stop_reason.to_string().into();
    json["tool_calls"] = reply.tool_calls.iter().map(tool_call).collect();
    json["logprobs"] = reply.logprobs.iter().map(logprobs).collect();
    json["prompt_logprobs"] = reply.prompt_logprobs.iter().map(logprobs).collect();
    let timings = reply.timings;
    json["timings"] = fields!(
        timings,
        cached_tokens,
        prefill_tokens,
        decode_tokens,
        thinking_tokens,
        drafted_tokens,
        accepted_tokens
    );
    json["timings"]["prefill_seconds"] = timings.prefill.as_secs_f64().into();
    json["timings"]["decode_seconds"] = timings.decode.as_secs_f64().into();
    json.to_string()
}

pub fn ranking(documents: &[RankedDocument]) -> String {
    Value::from_iter(documents.iter().map(|document| fields!(document, index, score, tokens, was_truncated)))
        .to_string()
}

fn segment(segment: &Segment) -> Value {
    let mut json = fields!(segment, start, end, text, language, log_probability, no_speech_probability);
    json["words"] = segment.words.iter().map(|word| fields!(word, text, start, end)).collect();
    json
}

pub fn transcript(transcript: &Transcript) -> String {
    let mut json = fields!(transcript, text, language, seconds, warnings);
    json["segments"] = transcript.segments.iter().map(segment).collect();
    json.to_string()
}

pub fn info(info: &ModelInfo) -> String {
    let mut json = fields!(
        info,
        format,
        family,
        parameters,
        layers,
        width,
        vocabulary,
        context,
        parallel,
        dimensions,
        adapters,
        has_chat_template,
        can_think,
        can_see,
        transcribes,
        device,
        kernels,
        threads,
        warnings
    );
    json["path"] = info.path.to_string_lossy().into();
    json["stop_token_ids"] = info.stop_tokens.iter().map(|&(id, _)| id).collect();
    json.to_string()
}
