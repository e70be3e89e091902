//! A line of the output: how it is written, and how it is recognized.

use axum::http::StatusCode;
use serde_json::{Value, json};
use tokenmill_models::Placeholders;

use super::request::{Key, Label};
use crate::server::{Protocol, Refusal};

/// What tells these records from those of other programs.
const ID_PREFIX: &str = "batch_req_tokenmill_";

/// JSON is read to 127 levels, and a record puts two around its answer.
const MAX_ANSWER_DEPTH: usize = 125;

/// A digest of the models and options that a record depends on.
pub type Fingerprint = u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Answer,
    /// The line is at fault, and would be refused again.
    Refusal,
    /// The engine is at fault, so the next run tries again.
    Failure,
}

pub enum Content {
    /// The text of its JSON.
    Answer(String),
    /// As the server would give it.
    Error(Refusal),
    /// The line was no request, so there is no response.
    BadLine(Refusal),
}

pub struct Record {
    pub label: Label,
    pub content: Content,
    pub fingerprint: Fingerprint,
}

/// What a later run needs to know of a record.
#[derive(Clone, Copy)]
pub struct Held {
    /// In the output.
    pub line: u64,
    pub kind: Kind,
    pub fingerprint: Fingerprint,
}

impl Record {
    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.content {
            Content::Answer(_) => None,
            Content::Error(refusal) | Content::BadLine(refusal) => Some(refusal),
        }
    }

    pub fn kind(&self) -> Kind {
        self.refusal().map_or(Kind::Answer, |refusal| kind_of_error(refusal.status.as_u16().into()))
    }

    pub fn to_line(&self) -> String {
        let Label { line, custom_id, key, .. } = &self.label;
        let key = format!("{:032x}", u128::from_be_bytes(self.refusal().map_or(*key, |_| self.label.error_key())));
        let response = |status: u16, body: &Value| json!({"status_code": status, "request_id": format!("req_{key}"), "body": body});
        let mut raw = Placeholders::default();
        let response = match &self.content {
            Content::Answer(body) => response(200, &raw.hold(body.clone())),
            Content::Error(refusal) => response(refusal.status.as_u16(), &refusal.json(Protocol::OpenAi)),
            Content::BadLine(_) => Value::Null,
        };
        let error = self.refusal().map(|Refusal { message, param, code, .. }| {
            let code = code.unwrap_or(if self.kind() == Kind::Failure { "server_error" } else { "invalid_request" });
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

/// Refuses an answer whose record the next run could not read. That of `/v1/responses` repeats parts of its request.
pub fn readable(answer: String) -> Result<String, Refusal> {
    if depth(&answer) <= MAX_ANSWER_DEPTH {
        return Ok(answer);
    }
    let message = format!("the answer would be nested more than {MAX_ANSWER_DEPTH} deep; flatten the body");
    Err(Refusal::new(StatusCode::BAD_REQUEST, message))
}

fn depth(json: &str) -> usize {
    let mut bytes = json.bytes();
    let mut in_string = false;
    let (mut level, mut deepest) = (0, 0);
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

fn kind_of_error(status: u64) -> Kind {
    if status >= 500 { Kind::Failure } else { Kind::Refusal }
}

/// JSON allows some characters in strings that terminals obey, or at which some readers split lines.
fn escaped(json: &str) -> String {
    let mut safe = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        match character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
            true => safe += &format!("\\u{:04x}", u32::from(character)),
            false => safe.push(character),
        }
    }
    safe
}

/// Reads a whole record, even one that another tool has spaced or ordered differently.
pub fn recognize(text: &[u8], line: u64) -> Option<(Key, Held)> {
    let json: Value = serde_json::from_slice(text).ok()?;
    let key = u128::from_str_radix(json["id"].as_str()?.strip_prefix(ID_PREFIX)?, 16).ok()?;
    let fingerprint = u64::from_str_radix(json["fingerprint"].as_str()?, 16).ok()?;
    let kind = match json.get("error")? {
        Value::Null => Kind::Answer,
        _ => kind_of_error(json["response"]["status_code"].as_u64().unwrap_or(0)),
    };
    Some((key.to_be_bytes(), Held { line, kind, fingerprint }))
}

/// Whether the text begins as records are written, as far as it goes.
pub fn begins_as_record(text: &[u8]) -> bool {
    !text.is_empty() && br#"{"id":""#.iter().chain(ID_PREFIX.as_bytes()).zip(text).all(|(ours, found)| ours == found)
}

/// Whether a last line is what an interrupted write left. With no record before it to show whose file this is, it must
/// show that itself.
pub fn is_torn(text: &[u8], follows_record: bool) -> bool {
    // After a loss of power, a file can have its new length and zeros for its data. An editor may have ended the line.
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
        let label =
            Label { line: 3, custom_id: Some("é\u{1b}\u{9b}\u{85}\u{2028}🙂".into()), key: [7; 16], repeats: None };
        let content = Content::Answer(json!({"numbers": [-1.5e-30, 10], "flags": [true, false, null]}).to_string());
        let line = Record { label, content, fingerprint: 9 }.to_line();
        assert!(line.contains(r#""é\u001b\u009b\u0085\u2028🙂""#), "{line}");
        let text = line.trim_end().as_bytes();
        assert!(recognize(text, 1).is_some_and(|(key, held)| key == [7; 16] && held.fingerprint == 9));
        for len in 1..text.len() {
            assert!(recognize(&text[..len], 1).is_none() && is_torn(&text[..len], false), "{len}");
        }
    }
}
