//! A line of the output: how it is written, and how it is recognized.

use serde_json::{Value, json};
use tokenmill_models::Placeholders;
use tokenmill_server::{ApiError, Protocol, StatusCode};

use super::{
    fingerprint::Fingerprint,
    request::{LineId, RecordKey, digest, id_text},
};

/// What tells these records from those of other programs.
const ID_PREFIX: &str = "batch_req_tokenmill_";

/// The parser reads JSON up to 127 levels deep, and a record adds two levels around its answer.
const MAX_ANSWER_DEPTH: usize = 125;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecordKind {
    Answer,
    /// The line is at fault, and would be rejected again.
    ClientError,
    /// The engine is at fault, so the next run tries again.
    ServerError,
}

pub enum RecordContent {
    /// The response's JSON text.
    Answer(String),
    /// The request failed, as it would in the server.
    Error(ApiError),
    /// The line was not a request, so there is no response.
    BadLine(ApiError),
}

pub struct OutputRecord {
    pub line_id: LineId,
    pub content: RecordContent,
    pub fingerprint: Fingerprint,
}

/// What a later run needs to know of a record.
#[derive(Clone, Copy)]
pub struct StoredRecord {
    /// Its line number in the output.
    pub line: u64,
    pub kind: RecordKind,
    pub fingerprint: Fingerprint,
    /// The digest of its `custom_id`.
    pub id: RecordKey,
    /// Whether a limit on tokens or the context ended the reply.
    pub is_cut_off: bool,
}

impl OutputRecord {
    pub fn api_error(&self) -> Option<&ApiError> {
        match &self.content {
            RecordContent::Answer(_) => None,
            RecordContent::Error(api_error) | RecordContent::BadLine(api_error) => Some(api_error),
        }
    }

    pub fn kind(&self) -> RecordKind {
        self.api_error().map_or(RecordKind::Answer, |api_error| kind_of_error(api_error.status.as_u16().into()))
    }

    pub fn to_line(&self) -> String {
        let LineId { line, custom_id, key, .. } = &self.line_id;
        let key = if self.api_error().is_some() { self.line_id.error_key() } else { *key };
        let key = format!("{:032x}", u128::from_be_bytes(key));
        let response = |status: u16, body: &Value| {
            let request_id = format!("req_{key}");
            json!({"status_code": status, "request_id": request_id, "body": body})
        };
        let mut raw = Placeholders::default();
        let response = match &self.content {
            RecordContent::Answer(body) => response(200, &raw.hold(body.clone())),
            RecordContent::Error(api_error) => response(api_error.status.as_u16(), &api_error.json(Protocol::OpenAi)),
            RecordContent::BadLine(_) => Value::Null,
        };
        let error = self.api_error().map(|ApiError { message, param, code, .. }| {
            let code =
                code.unwrap_or(if self.kind() == RecordKind::ServerError { "server_error" } else { "invalid_request" });
            json!({"code": code, "message": format!("line {line}: {message}"), "param": param, "line": line})
        });
        let record = Value::from_iter([
            ("id", format!("{ID_PREFIX}{key}").into()),
            ("custom_id", json!(custom_id)),
            ("response", response),
            ("error", error.into()),
            ("fingerprint", format!("{:016x}", self.fingerprint).into()),
        ]);
        escaped(&raw.restore(record.to_string())) + "\n"
    }
}

/// Rejects an answer that is nested too deeply for the next run to read. That can happen with `/v1/responses`, whose
/// answer repeats parts of the request.
pub fn readable(answer: String) -> Result<String, ApiError> {
    if depth(&answer) <= MAX_ANSWER_DEPTH {
        return Ok(answer);
    }
    let message = format!("the answer would be nested more than {MAX_ANSWER_DEPTH} deep; flatten the body");
    Err(ApiError::new(StatusCode::BAD_REQUEST, message))
}

fn depth(json: &str) -> usize {
    let mut bytes = json.bytes();
    let mut in_string = false;
    let mut level = 0;
    let mut deepest = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => level += 1,
            b']' | b'}' if !in_string => level -= 1,
            _ => {}
        }
        deepest = deepest.max(level);
    }
    deepest
}

fn kind_of_error(status: u64) -> RecordKind {
    if status >= 500 { RecordKind::ServerError } else { RecordKind::ClientError }
}

/// Escapes the characters that JSON allows in strings, but that terminals obey or some readers take for line breaks.
fn escaped(json: &str) -> String {
    let mut safe = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
            safe += &format!("\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Reads a whole record, even one that another tool has spaced or ordered differently.
pub fn recognize(text: &[u8], line: u64) -> Option<(RecordKey, StoredRecord)> {
    let json: Value = serde_json::from_slice(text).ok()?;
    let key = u128::from_str_radix(json["id"].as_str()?.strip_prefix(ID_PREFIX)?, 16).ok()?;
    let fingerprint = u64::from_str_radix(json["fingerprint"].as_str()?, 16).ok()?;
    let kind = match json.get("error")? {
        Value::Null => RecordKind::Answer,
        _ => kind_of_error(json["response"]["status_code"].as_u64().unwrap_or(0)),
    };
    let id = digest(&[id_text(&json["custom_id"]).unwrap_or_default().as_bytes()]);
    let body = &json["response"]["body"];
    let is_cut_off = json["error"]["code"] == "incomplete_reply"
        || body["status"] == "incomplete"
        || body["choices"].as_array().into_iter().flatten().any(|choice| choice["finish_reason"] == "length");
    Some((key.to_be_bytes(), StoredRecord { line, kind, fingerprint, id, is_cut_off }))
}

/// Whether the text matches the start of a record, for as many bytes as it has.
pub fn begins_as_record(text: &[u8]) -> bool {
    !text.is_empty() && br#"{"id":""#.iter().chain(ID_PREFIX.as_bytes()).zip(text).all(|(ours, found)| ours == found)
}

/// Whether a last line is a torn write. If no record precedes it, nothing else shows that the file is ours, so the line
/// must itself begin as a record does.
pub fn is_torn(text: &[u8], follows_record: bool) -> bool {
    // After a power failure, a file can have its new length but zeros for its data. An editor may have added a newline.
    let padding: &[u8] = if follows_record { b"\0\r\n" } else { b"\0" };
    let text = &text[..text.iter().rposition(|byte| !padding.contains(byte)).map_or(0, |last| last + 1)];
    let may_be_ours = begins_as_record(text) || (follows_record && matches!(text, [] | [b'{', ..]));
    may_be_ours && serde_json::from_slice::<Value>(text).is_err_and(|cause| cause.is_eof())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_cut_anywhere_is_torn_and_holds_no_control_character() {
        let line_id =
            LineId { line: 3, custom_id: Some("é\u{1b}\u{9b}\u{85}\u{2028}🙂".into()), key: [7; 16], repeats: None };
        let content =
            RecordContent::Answer(json!({"numbers": [-1.5e-30, 10], "flags": [true, false, null]}).to_string());
        let line = OutputRecord { line_id, content, fingerprint: 9 }.to_line();
        assert!(line.contains(r#""é\u001b\u009b\u0085\u2028🙂""#), "{line}");
        let text = line.trim_end().as_bytes();
        assert!(recognize(text, 1).is_some_and(|(key, stored)| key == [7; 16] && stored.fingerprint == 9));
        for len in 1..text.len() {
            assert!(recognize(&text[..len], 1).is_none() && is_torn(&text[..len], false), "{len}");
        }
    }
}
