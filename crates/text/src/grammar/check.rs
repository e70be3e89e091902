//! Validates a schema with llguidance's own JSON Schema compiler, which finds what is malformed and the overlaps that
//! no grammar can tell apart.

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
    schema::{SchemaFault, all_within, side_of, visit, with_depths},
};

/// llguidance reads an object in quadratic time, so larger objects are validated in parts of this size.
const MAX_PROPERTIES: usize = 64;

/// llguidance follows references by recursion, so the levels of JSON above each one add up on its stack.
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
            // It fails on bounds near the ends of a 64-bit integer, and they are enforced without it.
            fields.retain(|key, bound| side_of(key).is_none() || bound.as_f64().is_none_or(|bound| bound.abs() < 1e18));
            for some in dependencies.take_independent(fields).chunks(MAX_PROPERTIES) {
                let mut part = json!({"type": "object", "properties": Map::from_iter(some.to_vec())});
                for key in ["$schema", "x-guidance"].into_iter().filter(|&key| schema.get(key).is_some()) {
                    part[key] = schema[key].clone();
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

/// How deep a chain of references could lead. It follows each at most once.
fn chained_levels(schema: &Value) -> usize {
    let references = with_depths(schema).filter_map(|(value, depth)| Some((value["$ref"].as_str()?, depth)));
    // Under another `$id`, the same text is another reference.
    if all_within(schema).skip(1).any(|value| value["$id"].is_string() || value["id"].is_string()) {
        return references.map(|(_, depth)| depth).sum();
    }
    let mut deepest = HashMap::new();
    for (reference, depth) in references {
        deepest.entry(reference).and_modify(|known| *known = depth.max(*known)).or_insert(depth);
    }
    deepest.values().sum()
}

/// The properties that other parts of a schema depend on, which must be read in their place.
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
        let mut combines = false;
        for value in all_within(schema) {
            if let Some(reference) = value["$ref"].as_str() {
                dependencies.keys.extend(reference.split('/'));
                dependencies.has_escapes |= reference.contains(['%', '~']) && reference.contains("properties");
            }
            required.extend(value["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
            patterns += usize::from(value.get("patternProperties").is_some());
            let has = |keys: &[&str]| keys.iter().any(|&key| value.get(key).is_some());
            combines |= has(&["allOf", "oneOf"]) || (has(&["anyOf", "$ref"]) && has(&["properties", "required"]));
        }
        if combines {
            // A required property may be what tells the forms of a `oneOf` apart.
            dependencies.keys.extend(required);
            // The patterns of two schemas for one property must not overlap.
            if patterns > 1 {
                let listed = all_within(schema).filter_map(|value| value["properties"].as_object());
                dependencies.keys.extend(listed.flat_map(Map::keys).map(String::as_str));
            }
        }
        dependencies
    }

    /// Removes from a large object the properties that can be validated on their own, and returns them.
    fn take_independent(&self, fields: &mut Map<String, Value>) -> Vec<(String, Value)> {
        let listed = fields.get_mut("properties").and_then(Value::as_object_mut);
        let Some(listed) = listed.filter(|listed| listed.len() > MAX_PROPERTIES && !self.has_escapes) else {
            return Vec::new();
        };
        let refers = |value: &Value| ["$ref", "$id", "$anchor"].iter().any(|&key| value.get(key).is_some());
        let is_needed = |(key, schema): &(String, Value)| self.keys.contains(&**key) || all_within(schema).any(refers);
        let (kept, taken): (Vec<_>, Vec<_>) = mem::take(listed).into_iter().partition(is_needed);
        listed.extend(kept);
        let gone = HashSet::<&str>::from_iter(taken.iter().map(|(key, _)| key.as_str()));
        if let Some(Value::Array(required)) = fields.get_mut("required") {
            required.retain(|key| !key.as_str().is_some_and(|key| gone.contains(key)));
        }
        // What is left could not meet these, and they are enforced without llguidance.
        fields.retain(|key, count| !(matches!(&**key, "minProperties" | "maxProperties") && count.is_u64()));
        taken
    }
}
