//! What a line of the input asks for, and the keys by which its record is known in a later run.

use axum::http::StatusCode;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::input::Line;
use crate::server::{Field, MAX_BYTES, Need, Refusal, Route, direct, parse_json};

/// The first half of a SHA-256. It is bytes because a `u128` would pad each table that holds it.
pub type Key = [u8; 16];

pub fn digest(parts: &[&[u8]]) -> Key {
    let framed = |hash: Sha256, part: &&[u8]| hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part);
    let hash = parts.iter().fold(Sha256::new(), framed).finalize();
    std::array::from_fn(|place| hash[place])
}

pub struct Request {
    pub route: &'static Route,
    pub body: Value,
}

impl Request {
    /// The model that it names, if any.
    pub fn model(&self) -> Option<&str> {
        self.body["model"].as_str().filter(|name| !name.is_empty())
    }

    pub fn target(&self) -> Target {
        let is_embedding = self.route.need == Need::Embeddings;
        let truncates = is_embedding && self.body["truncate"] == true;
        Target { name: self.model().map(str::to_owned), is_embedding, truncates }
    }
}

/// What of a request decides the fingerprint of its answer.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Target {
    pub name: Option<String>,
    pub is_embedding: bool,
    /// Whether its texts are cut to the context, of which their vectors show nothing.
    pub truncates: bool,
}

pub struct Entry {
    pub label: Label,
    pub request: Result<Request, Refusal>,
}

/// What a record says of its line.
pub struct Label {
    pub line: u64,
    pub custom_id: Option<String>,
    /// It follows what is asked, wherever the line stands and however it is spaced. An answer is known by this.
    pub key: Key,
    /// The earlier line that has the same `custom_id`.
    pub repeats: Option<u64>,
}

impl Label {
    /// An error gives line numbers, so it holds only while they do.
    pub fn error_key(&self) -> Key {
        digest(&[&self.key, &self.line.to_le_bytes(), &self.repeats.unwrap_or(0).to_le_bytes()])
    }
}

impl Entry {
    /// `earlier` gives the line that already has a `custom_id`, if one does.
    pub fn read(line: &Line, earlier: impl FnOnce(&str) -> Option<u64>) -> Self {
        let json = parse(line);
        let custom_id = json.as_ref().ok().and_then(|json| json["custom_id"].as_str()).map(str::to_owned);
        let repeats = custom_id.as_deref().and_then(earlier);
        let request = json.and_then(|json| request(json, repeats));
        let key = match (&request, &custom_id) {
            (Ok(Request { route, body }), Some(id)) => digest(&[id, route.path, &body.to_string()].map(str::as_bytes)),
            _ => digest(&[line.text.as_deref().unwrap_or_default()]),
        };
        Self { label: Label { line: line.number, custom_id, key, repeats }, request }
    }
}

fn parse(line: &Line) -> Result<Value, Refusal> {
    let Some(text) = &line.text else {
        let message = format!("the line is over the limit of {} MiB; shorten it", MAX_BYTES >> 20);
        return Err(Refusal { code: Some("line_too_long"), ..Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message) });
    };
    let invalid =
        |message| Refusal { code: Some("invalid_json_line"), ..Refusal::new(StatusCode::BAD_REQUEST, message) };
    match parse_json(text, "the line") {
        Ok(json) if json.is_object() => Ok(json),
        Ok(_) => Err(invalid("the line must be a JSON object with `custom_id`, `url` and `body`".into())),
        Err(refusal) => Err(invalid(refusal.message.replace(" at line 1 column ", " at column "))),
    }
}

fn request(mut json: Value, repeats: Option<u64>) -> Result<Request, Refusal> {
    let line = Field::body(&json)?;
    let id = line.get("custom_id");
    let shown: String = id.required_text()?.chars().take(100).collect();
    if let Some(first) = repeats {
        let refusal = id.refuse(&format!("{shown:?} repeats that of line {first}; give each line its own"));
        return Err(Refusal { code: Some("duplicate_custom_id"), ..refusal });
    }
    line.get("method").word(&["POST"])?;
    let (route, body) = (direct::route(&line.get("url"))?, line.get("body"));
    body.map()?.ok_or_else(|| body.wrong("an object"))?;
    Ok(Request { route, body: json["body"].take() })
}
