//! Parses a line of the input, and derives the keys by which a later run finds its record.

use serde_json::Value;
use sha2::{Digest, Sha256};
use tokenmill_server::{
    ApiError, JsonField, JsonRoute, MAX_BODY_BYTES, ModelKind, StatusCode, offline, parse_json_line,
};

use crate::input_file::Line;

/// The first half of a SHA-256. It is bytes because a `u128` would pad each table that holds it.
pub type RecordKey = [u8; 16];

/// Hashes the parts, each preceded by its length.
pub fn digest(parts: &[&[u8]]) -> RecordKey {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    let hash = hasher.finalize();
    std::array::from_fn(|index| hash[index])
}

pub struct BatchRequest {
    pub route: &'static JsonRoute,
    pub body: Value,
}

impl BatchRequest {
    /// The model that it names, if any.
    pub fn model(&self) -> Option<&str> {
        self.body["model"].as_str().filter(|name| !name.is_empty())
    }

    pub fn target(&self) -> ModelTarget {
        let kind = self.route.model_kind;
        let may_truncate =
            self.body["truncate"] == true || (kind == ModelKind::Rerank && self.body["truncation"] == true);
        let truncates = kind != ModelKind::Text && may_truncate;
        let has_images = has_images(&self.body["messages"]) || has_images(&self.body["input"]);
        ModelTarget { name: self.model().map(str::to_owned), kind, truncates, has_images }
    }
}

fn has_images(messages: &Value) -> bool {
    match messages {
        Value::Array(items) => items.iter().any(has_images),
        Value::Object(_) => {
            let is_image = matches!(messages["type"].as_str(), Some("image_url" | "input_image"));
            is_image || has_images(&messages["content"]) || has_images(&messages["output"])
        }
        _ => false,
    }
}

/// The parts of a request that decide the fingerprint of its answer.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct ModelTarget {
    pub name: Option<String>,
    pub kind: ModelKind,
    /// Whether its texts are truncated to the context. The context then affects the vectors, with no sign of it in them.
    pub truncates: bool,
    pub has_images: bool,
}

pub struct ParsedLine {
    pub line_id: LineId,
    pub request: Result<BatchRequest, ApiError>,
}

/// How a record identifies its line of the input.
pub struct LineId {
    pub line: u64,
    /// A string or a number, as the line has it.
    pub custom_id: Option<Value>,
    /// The key of the line's answer. It depends on the request, and not on the line's position or spacing.
    pub key: RecordKey,
    /// The earlier line that has the same `custom_id`.
    pub repeats: Option<u64>,
}

impl LineId {
    /// The key of the line's error. An error quotes line numbers, so it is valid only while they stay the same.
    pub fn error_key(&self) -> RecordKey {
        digest(&[&self.key, &self.line.to_le_bytes(), &self.repeats.unwrap_or(0).to_le_bytes()])
    }
}

impl ParsedLine {
    /// `earlier` returns the number of an earlier line with the given `custom_id`, if there is one.
    pub fn read(line: &Line, earlier: impl FnOnce(&str) -> Option<u64>) -> Self {
        let json = parse(line);
        let id_text = json.as_ref().ok().and_then(|json| id_text(&json["custom_id"]));
        let custom_id = json.as_ref().ok().filter(|_| id_text.is_some()).map(|json| json["custom_id"].clone());
        let repeats = id_text.as_deref().and_then(earlier);
        let request = json.and_then(|json| request(json, repeats));
        let key = match (&request, &id_text) {
            (Ok(BatchRequest { route, body }), Some(id)) => {
                digest(&[id, route.path, &body.to_string()].map(str::as_bytes))
            }
            _ => digest(&[line.text.as_deref().unwrap_or_default()]),
        };
        Self { line_id: LineId { line: line.number, custom_id, key, repeats }, request }
    }
}

/// A `custom_id` as text. A number counts only if none of its digits was lost in parsing.
pub fn id_text(custom_id: &Value) -> Option<String> {
    match custom_id {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => (!number.is_f64() || number.as_f64()?.abs() < 1e15).then(|| number.to_string()),
        _ => None,
    }
}

fn parse(line: &Line) -> Result<Value, ApiError> {
    let Some(text) = &line.text else {
        let message = format!("the line is over the limit of {} MiB; shorten it", MAX_BODY_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code("line_too_long"));
    };
    let invalid = |message| ApiError::new(StatusCode::BAD_REQUEST, message).with_code("invalid_json_line");
    match parse_json_line(text) {
        Ok(json) if json.is_object() => Ok(json),
        Ok(_) => Err(invalid("the line must be a JSON object with `custom_id`, `url` and `body`".into())),
        Err(api_error) => Err(invalid(api_error.message)),
    }
}

fn request(mut json: Value, repeats: Option<u64>) -> Result<BatchRequest, ApiError> {
    let line = JsonField::body(&json)?;
    let id = line.get("custom_id");
    if json["custom_id"].is_number() && id_text(&json["custom_id"]).is_none() {
        return Err(id.invalid("has too many digits for a number; put it in quotes"));
    }
    let text = id_text(&json["custom_id"]).map_or_else(|| id.required_text().map(str::to_owned), Ok)?;
    let shown: String = text.chars().take(100).collect();
    if let Some(first) = repeats {
        let api_error = id.invalid(&format!("{shown:?} repeats that of line {first}; give each line its own"));
        return Err(api_error.with_code("duplicate_custom_id"));
    }
    line.get("method").word(&["POST"])?;
    let route = offline::route(&line.get("url"))?;
    let body = line.get("body");
    body.map()?.ok_or_else(|| body.must_be("an object"))?;
    Ok(BatchRequest { route, body: json["body"].take() })
}
