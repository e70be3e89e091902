//! Gemma 4's notation for tool call arguments: JSON with unquoted keys, no spaces, and unescaped strings between two
//! markers.

use serde_json::Value;

use super::{
    BareString,
    bare_string::TEXT_KEYWORDS,
    is_name_character,
    syntax::{has_only, is_open},
};
use crate::schema::{allowed_types, enum_values};

/// The grammar of a value has a rule for each level, so deeper schemas get the built-in syntax.
const MAX_DEPTH: usize = 16;

/// The highest `minItems` or `maxItems` that is supported.
const MAX_ITEMS: u64 = 1000;

/// Writes a value as the model would.
pub(super) fn write(value: &Value, quote: &str) -> String {
    match value {
        Value::String(text) => format!("{quote}{text}{quote}"),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(|item| write(item, quote))).join(",")),
        Value::Object(fields) => {
            let fields = in_order(fields).into_iter().map(|(key, value)| format!("{key}:{}", write(value, quote)));
            format!("{{{}}}", Vec::from_iter(fields).join(","))
        }
        other => other.to_string(),
    }
}

/// The template sorts keys.
fn in_order(fields: &serde_json::Map<String, Value>) -> Vec<(&String, &Value)> {
    let mut fields = Vec::from_iter(fields);
    fields.sort_by_cached_key(|(key, _)| key.to_lowercase());
    fields
}

/// Whether a grammar of this notation can enforce all that a schema says.
pub(super) fn can_express(schema: &Value, quote: &str, depth: usize) -> bool {
    let inner = |schema: &Value| schema.is_null() || *schema == true || can_express(schema, quote, depth + 1);
    let is_plain = |value: &Value| {
        !value.is_object() && !value.is_array() && !value.as_str().is_some_and(|text| text.contains(quote))
    };
    if depth > MAX_DEPTH || !schema.is_object() {
        return false;
    }
    if let Some(forms) = schema.get("anyOf") {
        return has_only(schema, &["anyOf"])
            && forms.as_array().is_some_and(|forms| !forms.is_empty() && forms.iter().all(inner));
    }
    if let Some(choices) = enum_values(schema) {
        return has_only(schema, &["type", "enum", "const"])
            && !choices.is_empty()
            && choices.into_iter().all(is_plain);
    }
    let numbers = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
    let containers =
        ["type", "items", "minItems", "maxItems", "uniqueItems", "properties", "required", "additionalProperties"];
    let properties = &schema["properties"];
    let more = &schema["additionalProperties"];
    let mut required = schema["required"].as_array().into_iter().flatten();
    let [min_count, max_count] =
        ["minItems", "maxItems"].map(|key| schema.get(key).map(|count| count.as_u64().unwrap_or(u64::MAX)));
    has_only(schema, &[&numbers[..], &containers, &TEXT_KEYWORDS].concat())
        && allowed_types(schema).is_some_and(|kinds| !kinds.contains(&"string") || BareString::of(schema).is_some())
        && min_count.unwrap_or(0) <= max_count.unwrap_or(MAX_ITEMS)
        && max_count.is_none_or(|max_count| max_count <= MAX_ITEMS)
        && inner(&schema["items"])
        && (*more == false || inner(more))
        && (properties.is_null() || properties.as_object().is_some_and(|listed| listed.is_empty() || !is_open(schema)))
        && (properties.as_object().into_iter().flatten())
            .all(|(key, schema)| !key.is_empty() && key.chars().all(is_name_character) && inner(schema))
        && required.all(|key| key.as_str().is_some_and(|key| properties.get(key).is_some()))
}
