//! Traverses a schema and its subschemas.

use serde_json::{Map, Value};

use super::SchemaFault;

const MAX_DEPTH: usize = 128;

pub(crate) type Visitor<'a> = dyn FnMut(&mut Map<String, Value>) -> Result<(), SchemaFault> + 'a;

/// Calls `visitor` on a schema and on every schema inside it, but not on data such as an `enum`'s.
pub(crate) fn visit(schema: &mut Value, depth: usize, visitor: &mut Visitor) -> Result<(), SchemaFault> {
    let fields = match schema {
        _ if depth > MAX_DEPTH => return Err(format!("it is nested more than {MAX_DEPTH} deep").into()),
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(|schema| visit(schema, depth + 1, visitor)),
        Value::Object(fields) => fields,
        _ => return Ok(()),
    };
    visitor(fields)?;
    fields.iter_mut().try_for_each(|(keyword, value)| match (&**keyword, value) {
        ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
            named.values_mut().try_for_each(|schema| visit(schema, depth + 1, visitor))
        }
        (
            "items"
            | "prefixItems"
            | "additionalItems"
            | "additionalProperties"
            | "propertyNames"
            | "anyOf"
            | "oneOf"
            | "allOf",
            inner,
        ) => visit(inner, depth + 1, visitor),
        _ => Ok(()),
    })
}

/// A JSON value and all that is inside it, each with its depth. Unlike [`visit`], it finds all that a `$ref` can lead
/// to.
pub(crate) fn with_depths(value: &Value) -> impl Iterator<Item = (&Value, usize)> {
    let mut pending = vec![(value, 0)];
    std::iter::from_fn(move || {
        let (value, depth) = pending.pop()?;
        let fields = value.as_object().into_iter().flat_map(Map::values);
        pending.extend(fields.chain(value.as_array().into_iter().flatten()).map(|inner| (inner, depth + 1)));
        Some((value, depth))
    })
}

/// A JSON value and every value inside it.
pub(crate) fn all_within(value: &Value) -> impl Iterator<Item = &Value> {
    with_depths(value).map(|(value, _)| value)
}
