//! Helpers for building JSON responses.

use axum::{
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use serde_json::Value;

use super::text::{JsonList, JsonText, RawJson};

pub fn json_response(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

/// Serializes an object with one long list added under `key`.
pub fn with_list(mut object: Value, key: &str, list: &JsonList) -> JsonText {
    let mut raw = RawJson::default();
    object[key] = raw.hold(list.text());
    raw.serialize(&object)
}

/// A float with the digits that it needs as an f32, and no more.
pub fn short_float(number: f32) -> Value {
    number.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}

/// Adds the fields of one object to another, or replaces them.
pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}
