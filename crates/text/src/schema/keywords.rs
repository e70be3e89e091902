//! Classifies the keywords of JSON Schema, and reads `type`, `enum` and `const`.

use serde_json::Value;

/// Keywords that say what other schemas or constants a value must fit.
pub(crate) const APPLICATORS: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"];

/// Our own keyword, which holds a string to a [`Grammar`](crate::Grammar). The input of a custom tool has it.
pub(crate) const GRAMMAR_KEYWORD: &str = "x-grammar";

/// The other keywords that are enforced.
pub(crate) const ASSERTIONS: [&str; 24] = [
    "type",
    "items",
    "additionalItems",
    "prefixItems",
    "minItems",
    "maxItems",
    "uniqueItems",
    "properties",
    "additionalProperties",
    "patternProperties",
    "propertyNames",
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
    GRAMMAR_KEYWORD,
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

/// Keywords that llguidance refuses or ignores, depending on the draft that a schema names.
pub(crate) const UNENFORCED: [&str; 14] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// The keyword that this key spells, if it is one that constrains a value.
pub(crate) fn constraint_named(key: &str) -> Option<&'static str> {
    APPLICATORS.into_iter().chain(ASSERTIONS).chain(UNENFORCED).find(|&keyword| keyword == key)
}

pub(crate) fn is_constraint(key: &str) -> bool {
    constraint_named(key).is_some()
}

pub(crate) fn is_annotation(key: &str, value: &Value) -> bool {
    match key {
        "title" | "description" => !value.is_object(),
        _ => key.starts_with('$') || key.starts_with("x-") || ANNOTATIONS.contains(&key),
    }
}

/// -1 for a lower bound on a number, and 1 for an upper bound.
pub(crate) fn side_of(key: &str) -> Option<i64> {
    match key {
        "minimum" | "exclusiveMinimum" => Some(-1),
        "maximum" | "exclusiveMaximum" => Some(1),
        _ => None,
    }
}

/// The types that a schema allows, or `None` if it names an unknown one. Duplicates are removed, or a grammar would
/// repeat the nested rules at every level.
pub(crate) fn allowed_types(schema: &Value) -> Option<Vec<&'static str>> {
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

/// The values of an `enum` or a `const` that are of the schema's type.
pub(crate) fn enum_values(schema: &Value) -> Option<Vec<&Value>> {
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
    let kinds = allowed_types(schema).unwrap_or_default();
    let fits = |value: &&Value| {
        schema.get("const").is_none_or(|only| only == *value) && kinds.iter().any(|kind| has_kind(value, kind))
    };
    Some(all.iter().filter(fits).collect())
}
