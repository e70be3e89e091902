//! Gemma 4's notation for arguments: JSON with bare keys, no spaces, and strings as they are between two marks.

use serde_json::Value;

use super::{
    Text, is_name_character,
    syntax::{has_only, is_open},
    text::TEXT_KEYWORDS,
};
use crate::text::start_of_partial;

/// The grammar of a value has a rule for each level, so deeper schemas get the built-in syntax.
const MAX_DEPTH: usize = 16;

/// The longest list that a schema may ask for or limit itself to.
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
pub(super) fn can_spell(schema: &Value, quote: &str, depth: usize) -> bool {
    let inner = |schema: &Value| schema.is_null() || *schema == true || can_spell(schema, quote, depth + 1);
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
    if let Some(choices) = choices(schema) {
        return has_only(schema, &["type", "enum", "const"])
            && !choices.is_empty()
            && choices.into_iter().all(is_plain);
    }
    let numbers = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
    let containers = ["type", "items", "minItems", "maxItems", "properties", "required", "additionalProperties"];
    let (properties, more) = (&schema["properties"], &schema["additionalProperties"]);
    let mut required = schema["required"].as_array().into_iter().flatten();
    let [fewest, most] =
        ["minItems", "maxItems"].map(|key| schema.get(key).map(|count| count.as_u64().unwrap_or(u64::MAX)));
    has_only(schema, &[&numbers[..], &containers, &TEXT_KEYWORDS].concat())
        && kinds(schema).is_some_and(|kinds| !kinds.contains(&"string") || Text::of(schema).is_some())
        && fewest.unwrap_or(0) <= most.unwrap_or(MAX_ITEMS)
        && most.is_none_or(|most| most <= MAX_ITEMS)
        && inner(&schema["items"])
        && (*more == false || inner(more))
        && (properties.is_null() || properties.as_object().is_some_and(|listed| listed.is_empty() || !is_open(schema)))
        && (properties.as_object().into_iter().flatten())
            .all(|(key, schema)| !key.is_empty() && key.chars().all(is_name_character) && inner(schema))
        && required.all(|key| key.as_str().is_some_and(|key| properties.get(key).is_some()))
}

/// The values of an `enum` or a `const` that are of the schema's type.
pub(super) fn choices(schema: &Value) -> Option<Vec<&Value>> {
    let listed = schema.get("enum").map(|list| list.as_array().map_or(&[][..], Vec::as_slice));
    let all = listed.or(schema.get("const").map(std::slice::from_ref))?;
    let has_kind = |value: &Value, kind: &str| match kind {
        "string" => value.is_string(),
        "number" => value.is_number(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "boolean" => value.is_boolean(),
        "null" => value.is_null(),
        _ => value.is_array() || value.is_object(),
    };
    let kinds = kinds(schema).unwrap_or_default();
    let fits = |value: &&Value| {
        schema.get("const").is_none_or(|only| only == *value) && kinds.iter().any(|kind| has_kind(value, kind))
    };
    Some(all.iter().filter(fits).collect())
}

/// The types that a schema allows, unless it names one that there is not. Each comes once, or a grammar would have the
/// rules for what it holds twice, at every level.
pub(crate) fn kinds(schema: &Value) -> Option<Vec<&'static str>> {
    const ALL: [&str; 7] = ["string", "number", "boolean", "null", "array", "object", "integer"];
    let known = |kind: &Value| ALL.into_iter().find(|known| kind == known);
    match &schema["type"] {
        Value::Null => Some(ALL[..6].to_vec()),
        Value::Array(kinds) if !kinds.is_empty() => kinds.iter().try_fold(Vec::new(), |mut found, kind| {
            found.extend(Some(known(kind)?).filter(|kind| !found.contains(kind)));
            Some(found)
        }),
        kind => known(kind).map(|kind| vec![kind]),
    }
}

/// Turns one object into JSON as it streams.
#[derive(Default)]
pub(super) struct Reader {
    /// For each container that is open, whether it is an object.
    open: Vec<bool>,
    awaits_key: bool,
    in_string: bool,
}

impl Reader {
    /// Takes all of `pending` that is certain. Returns its JSON, and whether the object has ended.
    pub fn read(&mut self, pending: &mut String, quote: &str) -> (String, bool) {
        let (mut json, mut rest, mut has_ended) = (String::new(), pending.as_str(), false);
        while let Some(next) = rest.chars().next().filter(|_| !has_ended) {
            if let Some(after) = rest.strip_prefix(quote) {
                json.push('"');
                self.in_string = !self.in_string;
                self.awaits_key = false;
                rest = after;
            } else if quote.starts_with(rest) {
                break;
            } else if self.in_string {
                let text;
                (text, rest) = rest.split_at(rest.find(quote).unwrap_or_else(|| start_of_partial(rest, quote)));
                let quoted = Value::from(text).to_string();
                json += &quoted[1..quoted.len() - 1];
            } else if self.awaits_key && next != '}' {
                let Some(len) = rest.find(':') else { break };
                json += &Value::from(&rest[..len]).to_string();
                self.awaits_key = false;
                rest = &rest[len..];
            } else {
                match next {
                    '{' | '[' => self.open.push(next == '{'),
                    '}' | ']' => has_ended = self.open.pop().is_none() || self.open.is_empty(),
                    _ => {}
                }
                json.extend([next].into_iter().chain(matches!(next, ':' | ',').then_some(' ')));
                self.awaits_key = matches!(next, '{' | ',') && self.open.last() == Some(&true);
                rest = &rest[next.len_utf8()..];
            }
        }
        *pending = rest.to_owned();
        (json, has_ended)
    }
}
