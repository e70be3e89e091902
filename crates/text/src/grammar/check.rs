//! Validates a schema with llguidance's own JSON Schema compiler, which detects malformed keywords, and
//! overlapping alternatives that no grammar can tell apart.

use std::{
    collections::{HashMap, HashSet},
    mem,
    panic::AssertUnwindSafe,
};

use llguidance::{GrammarBuilder, JsonCompileOptions, api::ParserLimits, panic_utils::catch_unwind};
use serde_json::{Map, Value, json};

use super::describe;
use crate::{
    cancellation::check_cancelled,
    schema::{Lookaheads, SchemaFault, all_within, escape_for_rust, pattern_of, side_of, visit, with_depths},
};

/// llguidance reads an object in quadratic time, so larger objects are validated in parts of this size.
const MAX_PROPERTIES: usize = 64;

/// llguidance follows references by recursion, so the nesting depths of the references in a chain add up on its stack.
const MAX_CHAINED_LEVELS: usize = 8192;

/// Validates a prepared schema.
pub(super) fn check(schema: &Value) -> Result<(), SchemaFault> {
    if chained_levels(schema) > MAX_CHAINED_LEVELS {
        return Err(format!("`$ref`: the depths of its references add up to over {MAX_CHAINED_LEVELS}").into());
    }
    let dependencies = Dependencies::of(schema);
    let mut pending = vec![schema.clone()];
    while let Some(mut part) = pending.pop() {
        check_cancelled().map_err(|cause| cause.to_string())?;
        visit(&mut part, 0, &mut |fields| {
            // llguidance fails on bounds near the limits of a 64-bit integer. `number.rs` enforces those without it.
            fields.retain(|key, bound| side_of(key).is_none() || bound.as_f64().is_none_or(|bound| bound.abs() < 1e18));
            hide_own_keywords(fields);
            for properties in dependencies.take_independent(fields).chunks(MAX_PROPERTIES) {
                let mut part = json!({"type": "object", "properties": Map::from_iter(properties.to_vec())});
                for key in ["$schema", "x-guidance"] {
                    if let Some(value) = schema.get(key) {
                        part[key] = value.clone();
                    }
                }
                pending.push(part);
            }
            Ok(())
        })?;
        let builder = GrammarBuilder::new(None, ParserLimits::default());
        let read = || JsonCompileOptions::default().json_to_llg_with_overrides(builder, part).map(drop);
        catch_unwind(AssertUnwindSafe(read)).map_err(|cause| describe(&cause))?;
    }
    Ok(())
}

/// Takes out what only our own rules enforce, and what llguidance would refuse. It still gets to validate the schemas
/// and patterns in them.
fn hide_own_keywords(fields: &mut Map<String, Value>) {
    fields.retain(|key, value| match key.as_str() {
        "uniqueItems" => !value.is_boolean(),
        "format" => pattern_of(value).is_none(),
        _ => true,
    });
    if let Some(Value::String(pattern)) = fields.get_mut("pattern") {
        let Lookaheads { required, excluded } = Lookaheads::split(pattern);
        *pattern = Vec::from_iter(required.iter().chain(&excluded).map(|part| escape_for_rust(part))).join("|");
    }
    if let Some(names) = fields.shift_remove("propertyNames")
        && let Value::Object(declared) = fields.entry("properties").or_insert_with(|| json!({}))
    {
        declared.insert("propertyNames of this object".into(), names);
    }
}

/// An upper bound on the total depth of a chain of references, in which each reference occurs at most once.
fn chained_levels(schema: &Value) -> usize {
    let references = with_depths(schema).filter_map(|(value, depth)| Some((value["$ref"].as_str()?, depth)));
    // Under another `$id`, the same text is another reference.
    if all_within(schema).skip(1).any(|value| value["$id"].is_string() || value["id"].is_string()) {
        return references.map(|(_, depth)| depth).sum();
    }
    let mut deepest = HashMap::new();
    for (reference, depth) in references {
        let known = deepest.entry(reference).or_insert(0);
        *known = depth.max(*known);
    }
    deepest.values().sum()
}

/// The properties that other parts of a schema depend on. They cannot be split off and validated on their own.
#[derive(Default)]
struct Dependencies<'a> {
    keys: HashSet<&'a str>,
    /// Whether a `$ref` has escapes, and so may name a key in another spelling.
    has_escapes: bool,
}

impl<'a> Dependencies<'a> {
    fn of(schema: &'a Value) -> Self {
        let mut dependencies = Self::default();
        let mut required = Vec::new();
        let mut patterns = 0;
        let mut combines_schemas = false;
        for value in all_within(schema) {
            if let Some(reference) = value["$ref"].as_str() {
                dependencies.keys.extend(reference.split('/'));
                dependencies.has_escapes |= reference.contains(['%', '~']) && reference.contains("properties");
            }
            required.extend(value["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
            patterns += usize::from(value.get("patternProperties").is_some());
            let has = |keys: &[&str]| keys.iter().any(|&key| value.get(key).is_some());
            combines_schemas |=
                has(&["allOf", "oneOf"]) || (has(&["anyOf", "$ref"]) && has(&["properties", "required"]));
        }
        if combines_schemas {
            // A required property may be what tells the branches of a `oneOf` apart.
            dependencies.keys.extend(required);
            // The patterns of two schemas for one property must not overlap.
            if patterns > 1 {
                let declared = all_within(schema).filter_map(|value| value["properties"].as_object());
                dependencies.keys.extend(declared.flat_map(Map::keys).map(String::as_str));
            }
        }
        dependencies
    }

    /// Removes from a large object the properties that can be validated on their own, and returns them.
    fn take_independent(&self, fields: &mut Map<String, Value>) -> Vec<(String, Value)> {
        let declared = fields.get_mut("properties").and_then(Value::as_object_mut);
        let Some(declared) = declared.filter(|declared| declared.len() > MAX_PROPERTIES && !self.has_escapes) else {
            return Vec::new();
        };
        let uses_references = |value: &Value| ["$ref", "$id", "$anchor"].iter().any(|&key| value.get(key).is_some());
        let is_needed =
            |(key, schema): &(String, Value)| self.keys.contains(&**key) || all_within(schema).any(uses_references);
        let (kept, taken): (Vec<_>, Vec<_>) = mem::take(declared).into_iter().partition(is_needed);
        declared.extend(kept);
        let taken_keys = HashSet::<&str>::from_iter(taken.iter().map(|(key, _)| key.as_str()));
        if let Some(Value::Array(required)) = fields.get_mut("required") {
            required.retain(|key| !key.as_str().is_some_and(|key| taken_keys.contains(key)));
        }
        // The remaining properties might not satisfy these limits, and our own rules enforce them anyway.
        fields.retain(|key, count| !(matches!(&**key, "minProperties" | "maxProperties") && count.is_u64()));
        taken
    }
}
