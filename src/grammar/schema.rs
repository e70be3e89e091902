//! Readies a JSON Schema for its grammar, and refuses what that would pass over in silence.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use tokenmill_core::{Error, Result, ensure, error};

use super::{
    brief,
    check::check,
    lark::Writer,
    value::{self, Notation},
};
use crate::tools::{pattern_of, terse::kinds};

const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 128;
const MAX_REFERENCES: usize = 1024;

/// The most items that a list may be required to have.
const MAX_ITEMS: u64 = 10_000;

/// llguidance reads the bounds of a number as floats, and then as 64-bit integers. This is the largest that is both.
pub(super) const MAX_BOUND: i64 = i64::MAX - 1023;

/// Keywords that say what other schemas or constants a value must fit.
pub(super) const APPLICATORS: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"];

/// The other keywords that are enforced.
pub(super) const ASSERTIONS: [&str; 21] = [
    "type",
    "items",
    "additionalItems",
    "prefixItems",
    "minItems",
    "maxItems",
    "properties",
    "additionalProperties",
    "patternProperties",
    "required",
    "minProperties",
    "maxProperties",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

/// Keywords of JSON Schema and of OpenAPI that constrain nothing, apart from those that start with `$` or `x-`.
const ANNOTATIONS: [&str; 13] = [
    "title",
    "description",
    "default",
    "example",
    "examples",
    "deprecated",
    "nullable",
    "readOnly",
    "writeOnly",
    "definitions",
    "contentEncoding",
    "contentMediaType",
    "contentSchema",
];

/// The keys under which requests to OpenAI and Anthropic hold a schema, from the outside in.
const WRAPPERS: [&str; 4] = ["response_format", "format", "json_schema", "schema"];

/// Keywords that llguidance refuses or ignores, depending on the draft that a schema names.
const UNENFORCED: [&str; 16] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// Takes out of a lenient schema what cannot be enforced.
pub(super) type Loosen<'a> = &'a mut dyn FnMut(Value) -> Value;

/// A prepared schema that must be enforced in full.
pub(super) struct Strict {
    /// What messages call it.
    pub place: String,
    pub schema: Value,
    pub is_answer: bool,
}

/// The schemas of one attempt at a grammar.
pub(super) struct Schemas<'a> {
    loosen: Loosen<'a>,
    pub strict: Vec<Strict>,
    /// Whether the attempt failed on a schema that may be loosened further.
    pub has_lenient_failure: bool,
    /// The rule for each schema that has been written, by its text and by whether it is an answer's.
    rules: HashMap<(String, bool), String>,
}

impl<'a> Schemas<'a> {
    pub fn new(loosen: Loosen<'a>) -> Self {
        Self { loosen, strict: Vec::new(), has_lenient_failure: false, rules: HashMap::new() }
    }

    /// Writes the rules for a schema, and returns the name of the first. `place` is what messages call the schema.
    pub fn write(
        &mut self,
        writer: &mut Writer,
        schema: &Value,
        notation: Notation,
        place: &str,
        is_lenient: bool,
    ) -> Result<String> {
        let mut schema = prepare(schema, place, is_lenient)?;
        let is_answer = notation == Notation::Answer;
        let key = (schema.to_string(), is_answer);
        if let Some(rule) = self.rules.get(&key) {
            return Ok(rule.clone());
        }
        if is_lenient {
            schema = (self.loosen)(schema);
        } else {
            self.strict.push(Strict { place: place.into(), schema: schema.clone(), is_answer });
        }
        let rule = check(&schema).and_then(|()| value::write(writer, schema, notation));
        self.has_lenient_failure = is_lenient && rule.is_err();
        let rule = rule.map_err(|cause| refusal(place, &cause))?;
        self.rules.insert(key, rule.clone());
        Ok(rule)
    }
}

/// The schema that a user meant. It is taken out of a request's wrappers, such as `{"name": ..., "schema": ...}`, and
/// refused if it looks like an example of the value, which as a schema would allow anything.
pub(crate) fn read_wrapped(mut schema: &Value, place: &str) -> Result<Value> {
    while let Some(inner) = unwrap(schema) {
        schema = inner;
    }
    if *schema == json!({"type": "json_object"}) {
        return Ok(json!({"type": "object"}));
    }
    let fields = schema.as_object().filter(|fields| !fields.keys().any(|key| is_constraint(key)));
    if let Some((key, _)) = fields.into_iter().flatten().find(|(key, value)| !is_annotation(key, value)) {
        return Err(error!(InvalidInput, "{place} constrains nothing, since {}", no_keyword(key)));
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

fn is_constraint(key: &str) -> bool {
    [&APPLICATORS[..], &ASSERTIONS, &UNENFORCED].iter().any(|keywords| keywords.contains(&key))
}

fn is_annotation(key: &str, value: &Value) -> bool {
    match key {
        "title" | "description" => !value.is_object(),
        _ => key.starts_with('$') || key.starts_with("x-") || ANNOTATIONS.contains(&key),
    }
}

fn no_keyword(key: &str) -> String {
    let key = Value::from(brief(&key));
    format!(
        r#"{key} is no keyword of JSON Schema; write {{"type": "object", "properties": {{{key}: {{"type": ...}}}}}}"#
    )
}

pub(super) fn refusal(place: &str, cause: &str) -> Error {
    let cause = &*brief(&cause);
    let cause = match cause {
        _ if cause.starts_with('`') => cause.to_owned(),
        _ if cause.starts_with("oneOf") => "the forms of a `oneOf` overlap, so use `anyOf`".to_owned(),
        _ if cause.starts_with("patternProperty") => format!("`patternProperties`: {cause}"),
        _ if cause.contains("regex for") && cause.contains(" range") => format!("`minimum` or `maximum`: {cause}"),
        _ if cause.contains("regex") => format!("`pattern`: {cause}"),
        _ if cause.contains("Pointer") || cause.contains("Resource") => format!("`$ref`: {cause}"),
        _ => cause.to_owned(),
    };
    error!(InvalidInput, "{place} cannot be enforced ({cause}); change or remove that part of it")
}

fn is_idle(key: &str, value: &Value) -> bool {
    // Some clients write the keywords that they do not use as null.
    matches!(key, "deprecated" | "x-guidance")
        || (key == "uniqueItems" && *value == false)
        || (value.is_null() && key != "const")
}

/// The sign of the numbers that a bound keeps out.
pub(super) fn side_of(key: &str) -> Option<i64> {
    match key {
        "minimum" | "exclusiveMinimum" => Some(-1),
        "maximum" | "exclusiveMaximum" => Some(1),
        _ => None,
    }
}

/// Whether a bound allows none of the numbers that llguidance can count.
fn is_out_of_reach(key: &str, bound: &Value) -> bool {
    side_of(key).zip(bound.as_f64()).is_some_and(|(side, bound)| bound * (side as f64) < -(MAX_BOUND as f64))
}

/// Puts a tool's schema in the standard spelling. If it is `lenient`, keywords that plainly cannot be enforced are dropped.
pub(crate) fn tidy(schema: &mut Value, lenient: bool) {
    // What is nested too deep is refused by `prepare`.
    _ = visit(schema, 0, &mut |fields| {
        if let Some(kind) = fields.get_mut("type") {
            respell_type(kind);
        }
        let is_unenforced = |key: &str, value: &Value| match key {
            "type" => kinds(&json!({"type": value})).is_none(),
            "enum" => value.as_array().is_none_or(Vec::is_empty),
            "format" => pattern_of(value).is_none(),
            "minItems" => value.as_f64() > Some(MAX_ITEMS as f64),
            _ => UNENFORCED.contains(&key) || is_out_of_reach(key, value),
        };
        fields.retain(|key, value| !(is_idle(key, value) || (lenient && is_unenforced(key, value))));
        Ok(())
    });
}

/// Gemini's clients write types in capitals, and Ollama's write a list of them as one string with commas.
fn respell_type(kind: &mut Value) {
    let given = kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice);
    let Some(given) = given.iter().map(Value::as_str).collect::<Option<Vec<_>>>() else { return };
    let names =
        Vec::from_iter(given.iter().flat_map(|names| names.split(',')).map(|name| name.trim().to_ascii_lowercase()));
    *kind = if let [name] = &names[..] { name.as_str().into() } else { names.into() };
}

/// `place` is what messages call the schema. One that is `lenient` has been through [`tidy`].
pub(super) fn prepare(schema: &Value, place: &str, lenient: bool) -> Result<Value> {
    let mut schema = if *schema == true { json!({}) } else { schema.clone() };
    ensure!(schema.is_object(), InvalidInput, "{place} must be a JSON object");
    let (mut references, mut composes) = (0, false);
    visit(&mut schema, 0, &mut |fields| {
        let has_keyword = fields.iter().any(|(key, value)| is_constraint(key) || is_annotation(key, value));
        if let Some(key) = fields.keys().next().filter(|_| !has_keyword && !lenient) {
            return Err(format!("a schema in it has {} but no keyword", Value::from(brief(key))));
        }
        fields.retain(|key, value| !is_idle(key, value));
        if let Some(keyword) = UNENFORCED.iter().find(|&&keyword| fields.contains_key(keyword)) {
            return Err(format!("the keyword `{keyword}` is not supported"));
        }
        if fields.get("minItems").and_then(Value::as_f64).is_some_and(|count| count > MAX_ITEMS as f64) {
            return Err(format!("`minItems` is over the limit of {MAX_ITEMS}"));
        }
        if let Some((key, _)) = fields.iter().find(|(key, bound)| is_out_of_reach(key, bound)) {
            return Err(format!("`{key}` is beyond the range of a 64-bit integer"));
        }
        let has = |keys: [&str; 2]| keys.iter().any(|&key| fields.contains_key(key));
        composes |= has(["allOf", "oneOf"]) || (has(["anyOf", "$ref"]) && has(["properties", "required"]));
        references += usize::from(fields.contains_key("$ref"));
        if references > MAX_REFERENCES { Err(format!("it has over {MAX_REFERENCES} of `$ref`")) } else { Ok(()) }
    })
    .and_then(|()| if composes { Ok(()) } else { visit(&mut schema, 0, &mut close_object) })
    .map_err(|cause| refusal(place, &cause))?;
    ensure!(schema.to_string().len() <= MAX_SCHEMA_BYTES, InvalidInput, "{place} is over the limit of 1 MiB");
    // Without their prose, many arguments have the same schema, which is then compiled once.
    _ = visit(&mut schema, 0, &mut |fields| {
        fields.retain(|key, value| !(matches!(&**key, "title" | "description") && value.is_string()));
        Ok(())
    });
    schema["x-guidance"] = json!({"lenient": lenient, "coerce_one_of": lenient});
    Ok(schema)
}

/// An object that lists its properties gets no others unless it asks for them, since small models invent them without
/// end. That only narrows a schema, as long as no two of its parts describe one object.
fn close_object(fields: &mut Map<String, Value>) -> Result<(), String> {
    let Some(listed) = fields.get("properties").and_then(Value::as_object) else { return Ok(()) };
    let mut required = fields.get("required").and_then(Value::as_array).into_iter().flatten();
    let wants_more =
        ["additionalProperties", "patternProperties", "minProperties"].iter().any(|&key| fields.contains_key(key));
    if !wants_more && required.all(|key| key.as_str().is_some_and(|key| listed.contains_key(key))) {
        fields.insert("additionalProperties".into(), false.into());
    }
    Ok(())
}

pub(crate) type Visitor<'a> = dyn FnMut(&mut Map<String, Value>) -> Result<(), String> + 'a;

/// Calls `visitor` on a schema and on every schema inside it, but not on data such as an `enum`'s.
pub(crate) fn visit(schema: &mut Value, depth: usize, visitor: &mut Visitor) -> Result<(), String> {
    let fields = match schema {
        _ if depth > MAX_DEPTH => return Err(format!("it is nested more than {MAX_DEPTH} deep")),
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(|schema| visit(schema, depth + 1, visitor)),
        Value::Object(fields) => fields,
        _ => return Ok(()),
    };
    visitor(fields)?;
    fields.iter_mut().try_for_each(|(keyword, value)| match (&**keyword, value) {
        ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
            named.values_mut().try_for_each(|schema| visit(schema, depth + 1, visitor))
        }
        ("items" | "prefixItems" | "additionalItems" | "additionalProperties" | "anyOf" | "oneOf" | "allOf", inner) => {
            visit(inner, depth + 1, visitor)
        }
        _ => Ok(()),
    })
}

/// A JSON value and all that is inside it, each with its depth. Unlike [`visit`], it finds all that a `$ref` can lead to.
pub(super) fn with_depths(value: &Value) -> impl Iterator<Item = (&Value, usize)> {
    let mut pending = vec![(value, 0)];
    std::iter::from_fn(move || {
        let (value, depth) = pending.pop()?;
        let fields = value.as_object().into_iter().flat_map(Map::values);
        pending.extend(fields.chain(value.as_array().into_iter().flatten()).map(|inner| (inner, depth + 1)));
        Some((value, depth))
    })
}

pub(super) fn all_within(value: &Value) -> impl Iterator<Item = &Value> {
    with_depths(value).map(|(value, _)| value)
}
