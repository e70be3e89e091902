//! Normalizes a JSON Schema for constrained decoding, and refuses the keywords that a grammar would silently ignore.

use serde_json::{Map, Value, json};
use tokenmill_core::{Result, ensure, error};

use super::{
    Lookaheads, SchemaFault, Unenforced, allowed_types,
    formats::{is_free_format, is_unenforced_format},
    keywords::{UNENFORCED, is_annotation, is_constraint},
    pattern_of, refusal, side_of, visit,
};
use crate::quoting::brief;

const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_REFERENCES: usize = 1024;

/// The most items that a list may be required to have.
const MAX_ITEMS: u64 = 10_000;

/// llguidance reads the bounds of a number as floats, and then as 64-bit integers. This is the largest that is both.
pub(crate) const MAX_BOUND: i64 = i64::MAX - 1023;

/// The keys under which requests to OpenAI and Anthropic hold a schema, from the outside in.
const WRAPPERS: [&str; 4] = ["response_format", "format", "json_schema", "schema"];

/// Takes a schema out of the wrappers of a request, such as `{"name": ..., "schema": ...}`. It refuses what looks like
/// an example of the value, since as a schema that would allow anything.
pub(crate) fn read_wrapped(mut schema: &Value, label: &str) -> Result<Value> {
    while let Some(inner) = unwrap(schema) {
        schema = inner;
    }
    if *schema == json!({"type": "json_object"}) {
        return Ok(json!({"type": "object"}));
    }
    let fields = schema.as_object().filter(|fields| !fields.keys().any(|key| is_constraint(key)));
    if let Some((key, _)) = fields.into_iter().flatten().find(|(key, value)| !is_annotation(key, value)) {
        return Err(error!(InvalidInput, "{label} constrains nothing, since {}", no_keyword(key)));
    }
    Ok(schema.clone())
}

fn unwrap(wrapper: &Value) -> Option<&Value> {
    let is_schema = |key: &&str| wrapper[key].is_object() || wrapper[key] == true;
    let inner = WRAPPERS.into_iter().find(is_schema)?;
    let belongs = |(key, value): (&String, &Value)| match key.as_str() {
        "type" => value == "json_schema" || value == "json_object" || (value == "object" && inner != "format"),
        "name" | "title" | "description" | "strict" => !value.is_object(),
        key => key == inner,
    };
    wrapper.as_object()?.iter().all(belongs).then(|| &wrapper[inner])
}

fn no_keyword(key: &str) -> String {
    let key = Value::from(brief(&key));
    format!(
        r#"{key} is no keyword of JSON Schema; write {{"type": "object", "properties": {{{key}: {{"type": ...}}}}}}"#
    )
}

/// Whether a keyword with this value can be dropped without effect.
fn is_no_op(key: &str, value: &Value) -> bool {
    // Some clients write the keywords that they do not use as null.
    matches!(key, "deprecated" | "x-guidance")
        || (key == "uniqueItems" && *value == false)
        || (key == "propertyNames" && [json!(true), json!({}), json!({"type": "string"})].contains(value))
        || (key == "format" && is_free_format(value))
        || (value.is_null() && key != "const")
}

/// Whether a bound allows none of the numbers that llguidance can count.
fn is_out_of_reach(key: &str, bound: &Value) -> bool {
    side_of(key).zip(bound.as_f64()).is_some_and(|(side, bound)| bound * (side as f64) < -(MAX_BOUND as f64))
}

/// Normalizes the types and formats in a schema. If it is `lenient`, the keywords that plainly cannot be enforced are
/// dropped. What is dropped is added to `unenforced`.
pub(crate) fn normalize(schema: &mut Value, lenient: bool, unenforced: &mut Unenforced) {
    // What is nested too deep is refused by `prepare`.
    _ = visit(schema, 0, &mut |fields| {
        if let Some(kind) = fields.get_mut("type") {
            normalize_type(kind);
        }
        normalize_format(fields, unenforced);
        normalize_never(fields);
        require_discriminator(fields);
        let is_unenforceable = |key: &str, value: &Value| match key {
            "type" => allowed_types(&json!({"type": value})).is_none(),
            "enum" => value.as_array().is_none_or(Vec::is_empty),
            "format" => pattern_of(value).is_none(),
            "minItems" => value.as_f64() > Some(MAX_ITEMS as f64),
            _ => UNENFORCED.contains(&key) || is_out_of_reach(key, value),
        };
        fields.retain(|key, value| !is_no_op(key, value));
        fields.retain(|key, value| {
            let is_dropped = lenient && is_unenforceable(key, value);
            if is_dropped {
                unenforced.add(key);
            }
            !is_dropped
        });
        Ok(())
    });
}

/// zod spells out most formats in a `pattern` beside them, and then one of the two is enough.
fn normalize_format(fields: &mut Map<String, Value>, unenforced: &mut Unenforced) {
    let Some(format) = fields.get("format").filter(|format| format.is_string()) else { return };
    let is_enforced = pattern_of(format).is_some();
    let dropped = match fields.get("pattern").and_then(Value::as_str) {
        Some(pattern) if is_enforced && Lookaheads::split(pattern).looks_around() => {
            unenforced.add("pattern");
            "pattern"
        }
        // zod's times have no time zone, which the format requires.
        Some(_) if !is_enforced || format == "time" => "format",
        // zod puts several patterns in an `allOf`.
        None if !is_enforced && fields.get("allOf").is_some_and(|parts| parts[0]["pattern"].is_string()) => "format",
        None if is_unenforced_format(format) => {
            unenforced.add("format");
            "format"
        }
        _ => return,
    };
    fields.shift_remove(dropped);
}

/// zod writes `{"not": {}}` where no value is allowed, and JSON Schema has `false` for that.
fn normalize_never(fields: &mut Map<String, Value>) {
    let replace = |schema: &mut Value| {
        if schema["not"].as_object().is_some_and(Map::is_empty) {
            *schema = false.into();
        }
    };
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("properties", Value::Object(named)) => named.values_mut().for_each(replace),
            ("anyOf", Value::Array(forms)) => forms.iter_mut().for_each(replace),
            ("additionalProperties" | "items", schema) => replace(schema),
            _ => {}
        }
    }
}

/// Pydantic does not list the tag of a discriminated union as required if it has a default. Yet it cannot read a value
/// without the tag, and only the tag tells the forms apart.
fn require_discriminator(fields: &mut Map<String, Value>) {
    let tag = fields.get("discriminator").map(|discriminator| discriminator["propertyName"].clone());
    if let Some(tag) = tag.filter(|tag| tag.is_string() && fields.contains_key("oneOf")) {
        fields.entry("required").or_insert_with(|| json!([tag]));
    }
}

/// Gemini's clients write types in capitals, and Ollama's write a list of them as one string with commas.
fn normalize_type(kind: &mut Value) {
    let given = kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice);
    let Some(given) = given.iter().map(Value::as_str).collect::<Option<Vec<_>>>() else { return };
    let names =
        Vec::from_iter(given.iter().flat_map(|names| names.split(',')).map(|name| name.trim().to_ascii_lowercase()));
    *kind = if let [name] = &names[..] { name.as_str().into() } else { names.into() };
}

/// Checks a schema against the limits, and returns it in the form that the grammar is written from. `label` names it in
/// errors. It must have been through [`normalize`].
pub(crate) fn prepare(schema: &Value, label: &str, lenient: bool) -> Result<Value> {
    let mut schema = if *schema == true { json!({}) } else { schema.clone() };
    ensure!(schema.is_object(), InvalidInput, "{label} must be a JSON object");
    let mut references = 0;
    let mut composes = false;
    visit(&mut schema, 0, &mut |fields| {
        let has_keyword = fields.iter().any(|(key, value)| is_constraint(key) || is_annotation(key, value));
        if let Some(key) = fields.keys().next().filter(|_| !has_keyword && !lenient) {
            return Err(format!("a schema in it has {} but no keyword", Value::from(brief(key))).into());
        }
        fields.retain(|key, value| !is_no_op(key, value));
        if let Some(keyword) = UNENFORCED.iter().find(|&&keyword| fields.contains_key(keyword)) {
            return Err(format!("the keyword `{keyword}` is not supported").into());
        }
        if fields.get("minItems").and_then(Value::as_f64).is_some_and(|count| count > MAX_ITEMS as f64) {
            return Err(format!("`minItems` is over the limit of {MAX_ITEMS}").into());
        }
        if let Some((key, _)) = fields.iter().find(|(key, bound)| is_out_of_reach(key, bound)) {
            return Err(format!("`{key}` is beyond the range of a 64-bit integer").into());
        }
        let has = |keys: [&str; 2]| keys.iter().any(|&key| fields.contains_key(key));
        composes |= has(["allOf", "oneOf"]) || (has(["anyOf", "$ref"]) && has(["properties", "required"]));
        references += usize::from(fields.contains_key("$ref"));
        if references > MAX_REFERENCES { Err(format!("it has over {MAX_REFERENCES} of `$ref`").into()) } else { Ok(()) }
    })
    .and_then(|()| if composes { Ok(()) } else { visit(&mut schema, 0, &mut close_object) })
    .map_err(|cause| refusal(label, &cause))?;
    ensure!(schema.to_string().len() <= MAX_SCHEMA_BYTES, InvalidInput, "{label} is over the limit of 1 MiB");
    // Without titles and descriptions, many arguments have the same schema, which is then compiled once.
    _ = visit(&mut schema, 0, &mut |fields| {
        fields.retain(|key, value| !(matches!(&**key, "title" | "description") && value.is_string()));
        Ok(())
    });
    schema["x-guidance"] = json!({"lenient": lenient, "coerce_one_of": lenient});
    Ok(schema)
}

/// Defaults `additionalProperties` to false for an object that lists its properties, since small models invent more
/// without end. This only narrows a schema, provided that no two of its parts describe the same object.
fn close_object(fields: &mut Map<String, Value>) -> Result<(), SchemaFault> {
    let Some(listed) = fields.get("properties").and_then(Value::as_object) else { return Ok(()) };
    let mut required = fields.get("required").and_then(Value::as_array).into_iter().flatten();
    let wants_more =
        ["additionalProperties", "patternProperties", "minProperties"].iter().any(|&key| fields.contains_key(key));
    if !wants_more && required.all(|key| key.as_str().is_some_and(|key| listed.contains_key(key))) {
        fields.insert("additionalProperties".into(), false.into());
    }
    Ok(())
}
