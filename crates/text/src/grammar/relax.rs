//! Relaxes a lenient schema: finds by trial the parts that llguidance refuses, and removes them.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::schema::visit;

/// After this many failed trials, schemas keep only their type. A failed trial may have run up to llguidance's limits.
const MAX_FAILURES: usize = 256;

/// Schemas also keep only their type once the trials add up to this size. Trials repeat parts of their schema, so the
/// total can be quadratic in its size.
const MAX_TRIED_BYTES: usize = 32 << 20;

pub(super) struct SchemaRelaxer<'a> {
    compiles: &'a dyn Fn(Value) -> bool,
    /// Whether each schema that has been tried compiled, by its text.
    results: HashMap<String, bool>,
    failures: usize,
    tried_bytes: usize,
}

impl<'a> SchemaRelaxer<'a> {
    pub fn new(compiles: &'a dyn Fn(Value) -> bool) -> Self {
        Self { compiles, results: HashMap::new(), failures: 0, tried_bytes: 0 }
    }

    fn is_exhausted(&self) -> bool {
        self.failures >= MAX_FAILURES || self.tried_bytes >= MAX_TRIED_BYTES
    }

    /// Whether a schema compiles. Once the budget is exhausted, only earlier results count.
    fn try_compile(&mut self, schema: &Value) -> bool {
        let text = schema.to_string();
        let is_exhausted = self.is_exhausted();
        self.tried_bytes += text.len();
        if is_exhausted {
            return self.results.get(&text) == Some(&true);
        }
        *self.results.entry(text).or_insert_with(|| {
            let compiles = (self.compiles)(schema.clone());
            self.failures += usize::from(!compiles);
            compiles
        })
    }

    /// Removes more and more of a prepared schema, until what is left compiles.
    pub fn relax_schema(&mut self, mut schema: Value) -> Value {
        let original = schema.clone();
        for step in [Self::drop_keywords, Self::drop_references, Self::unconstrain_properties] {
            if self.try_compile(&schema) {
                return schema;
            } else if self.is_exhausted() {
                break;
            }
            step(self, &mut schema);
        }
        if !self.is_exhausted() && self.try_compile(&schema) { schema } else { keep_only_type(original) }
    }

    /// Drops each keyword that fails together with the earlier ones. Subschemas are ignored in this test.
    fn drop_keywords(&mut self, schema: &mut Value) {
        let options = schema["x-guidance"].clone();
        _ = visit(schema, 0, &mut |fields| {
            let mut shallow = fields.clone();
            shallow
                .retain(|key, _| !key.starts_with('$') && !matches!(&**key, "definitions" | "description" | "title"));
            for (keyword, value) in &mut shallow {
                clear_subschemas(keyword, value);
            }
            shallow.insert("x-guidance".into(), options.clone());
            if self.try_compile(&shallow.clone().into()) {
                return Ok(());
            }
            let mut kept = json!({"x-guidance": options});
            let kind = shallow.shift_remove_entry("type");
            for (keyword, value) in kind.into_iter().chain(shallow) {
                if self.is_exhausted() {
                    return Err("it is too complex to relax".into());
                }
                let mut candidate = kept.clone();
                candidate[&keyword] = value;
                if self.try_compile(&candidate) {
                    kept = candidate;
                } else if fields.shift_remove(&keyword).is_some() && keyword == "patternProperties" {
                    // Otherwise `additionalProperties` would now apply to the keys that the patterns allowed.
                    fields.shift_remove("additionalProperties");
                }
            }
            Ok(())
        });
    }

    /// Drops each `$ref` that is not a JSON pointer to a schema.
    fn drop_references(&mut self, schema: &mut Value) {
        let original = schema.clone();
        let is_valid = |target: &Value| {
            let found = target.as_str().and_then(|target| original.pointer(target.strip_prefix('#')?));
            found.is_some_and(|found| found.is_object() || found.is_boolean())
        };
        _ = visit(schema, 0, &mut |fields| {
            fields.retain(|key, value| (key != "$ref" || is_valid(value)) && key != "$schema" && key != "$id");
            Ok(())
        });
    }

    /// Lets a property that still fails be any value.
    fn unconstrain_properties(&mut self, schema: &mut Value) {
        let mut shared = Map::new();
        for key in ["$defs", "definitions", "x-guidance"] {
            if let Some(value) = schema.get(key) {
                shared.insert(key.to_owned(), value.clone());
            }
        }
        let Some(properties) = schema.get_mut("properties").and_then(Value::as_object_mut) else { return };
        for property in properties.values_mut() {
            if self.is_exhausted() {
                return;
            }
            let mut alone = Value::from(shared.clone());
            alone["allOf"] = json!([property]);
            if !self.try_compile(&alone) {
                *property = true.into();
            }
        }
    }
}

/// Replaces the subschemas of a keyword by `true`.
fn clear_subschemas(keyword: &str, value: &mut Value) {
    let clear = |schema: &mut Value| {
        if schema.is_object() {
            *schema = true.into();
        }
    };
    match (keyword, value) {
        ("properties" | "patternProperties", Value::Object(named)) => named.values_mut().for_each(clear),
        ("items" | "prefixItems" | "anyOf" | "oneOf" | "allOf", Value::Array(list)) => list.iter_mut().for_each(clear),
        ("items" | "additionalItems" | "additionalProperties" | "propertyNames", inner) => clear(inner),
        _ => {}
    }
}

/// Reduces a prepared schema to its type.
pub(super) fn keep_only_type(mut schema: Value) -> Value {
    if let Some(fields) = schema.as_object_mut() {
        fields.retain(|key, _| key == "type" || key == "x-guidance");
    }
    schema
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compiles(schema: Value) -> bool {
        schema.get("bad").is_none()
    }

    #[test]
    fn after_256_failures_a_schema_keeps_only_its_type() {
        let schema = json!({"type": "object", "required": ["a"]});
        let after = |failures: usize| {
            let mut relaxer = SchemaRelaxer::new(&compiles);
            assert!((0..failures).all(|number| !relaxer.try_compile(&json!({"bad": number}))));
            relaxer.relax_schema(schema.clone())
        };
        assert_eq!(after(255), schema);
        assert_eq!(after(256), json!({"type": "object"}));
    }

    #[test]
    fn many_keywords_are_not_tried_without_end() {
        let relaxed = |count: usize| {
            let notes = (0..count).map(|number| (format!("x-{number}"), "a".repeat(1000)));
            let mut schema = Value::from_iter(notes);
            schema["type"] = "object".into();
            schema["bad"] = true.into();
            SchemaRelaxer::new(&compiles).relax_schema(schema).as_object().unwrap().len()
        };
        assert_eq!(relaxed(10), 11);
        assert_eq!(relaxed(1000), 1);
    }
}
