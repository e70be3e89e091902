//! Relaxes a lenient schema: finds by trial the parts that llguidance refuses, and removes them.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::schema::visit;

/// After this many failed trials, schemas keep only their type. A failed trial may have run up to llguidance's limits.
const MAX_FAILURES: usize = 256;

/// They also do after trials of this total size. Trials repeat parts of their schema, so their total can be quadratic
/// in its size.
const MAX_TRIED_BYTES: usize = 32 << 20;

pub(super) struct SchemaRelaxer<'a> {
    compiles: &'a dyn Fn(Value) -> bool,
    tried: HashMap<String, bool>,
    failures: usize,
    tried_bytes: usize,
}

impl<'a> SchemaRelaxer<'a> {
    pub fn new(compiles: &'a dyn Fn(Value) -> bool) -> Self {
        Self { compiles, tried: HashMap::new(), failures: 0, tried_bytes: 0 }
    }

    fn is_spent(&self) -> bool {
        self.failures >= MAX_FAILURES || self.tried_bytes >= MAX_TRIED_BYTES
    }

    fn passes(&mut self, schema: &Value) -> bool {
        let text = schema.to_string();
        let is_spent = self.is_spent();
        self.tried_bytes += text.len();
        if is_spent {
            return self.tried.get(&text) == Some(&true);
        }
        *self.tried.entry(text).or_insert_with(|| {
            let passes = (self.compiles)(schema.clone());
            self.failures += usize::from(!passes);
            passes
        })
    }

    /// Removes more and more of a prepared schema, until what is left compiles.
    pub fn relax_schema(&mut self, mut schema: Value) -> Value {
        let whole = schema.clone();
        for step in [Self::drop_keywords, Self::drop_references, Self::free_properties] {
            if self.passes(&schema) {
                return schema;
            } else if self.is_spent() {
                break;
            }
            step(self, &mut schema);
        }
        if !self.is_spent() && self.passes(&schema) { schema } else { keep_only_type(whole) }
    }

    /// Drops each keyword that fails together with the earlier ones. Subschemas are ignored in this test.
    fn drop_keywords(&mut self, schema: &mut Value) {
        let options = schema["x-guidance"].clone();
        _ = visit(schema, 0, &mut |fields| {
            let mut own = fields.clone();
            own.retain(|key, _| !key.starts_with('$') && !matches!(&**key, "definitions" | "description" | "title"));
            for (keyword, value) in &mut own {
                clear_subschemas(keyword, value);
            }
            own.insert("x-guidance".into(), options.clone());
            if self.passes(&own.clone().into()) {
                return Ok(());
            }
            let mut kept = json!({"x-guidance": options});
            let kind = own.shift_remove_entry("type");
            for (keyword, value) in kind.into_iter().chain(own) {
                if self.is_spent() {
                    return Err("it is too complex to relax".into());
                }
                let mut more = kept.clone();
                more[&keyword] = value;
                if self.passes(&more) {
                    kept = more;
                } else if fields.shift_remove(&keyword).is_some() && keyword == "patternProperties" {
                    // It would now apply to the keys that the patterns allowed.
                    fields.shift_remove("additionalProperties");
                }
            }
            Ok(())
        });
    }

    /// Drops each `$ref` that is not a JSON pointer to a schema.
    fn drop_references(&mut self, schema: &mut Value) {
        let whole = schema.clone();
        let is_sound = |target: &Value| {
            let found = target.as_str().and_then(|target| whole.pointer(target.strip_prefix('#')?));
            found.is_some_and(|found| found.is_object() || found.is_boolean())
        };
        _ = visit(schema, 0, &mut |fields| {
            fields.retain(|key, value| (key != "$ref" || is_sound(value)) && key != "$schema" && key != "$id");
            Ok(())
        });
    }

    /// Lets a property that still fails be any value.
    fn free_properties(&mut self, schema: &mut Value) {
        let shared = ["$defs", "definitions", "x-guidance"].map(|key| Some((key.to_owned(), schema.get(key)?.clone())));
        let shared = Map::from_iter(shared.into_iter().flatten());
        for property in
            schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut)
        {
            if self.is_spent() {
                return;
            }
            let mut alone = Value::from(shared.clone());
            alone["allOf"] = json!([property]);
            if !self.passes(&alone) {
                *property = true.into();
            }
        }
    }
}

/// Replaces the subschemas of a keyword by `true`.
fn clear_subschemas(keyword: &str, value: &mut Value) {
    let clear = |schema: &mut Value| *schema = if schema.is_object() { true.into() } else { schema.take() };
    match (keyword, value) {
        ("properties" | "patternProperties", Value::Object(named)) => named.values_mut().for_each(clear),
        ("items" | "prefixItems" | "anyOf" | "oneOf" | "allOf", Value::Array(list)) => list.iter_mut().for_each(clear),
        ("items" | "additionalItems" | "additionalProperties", inner) => clear(inner),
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
            assert!((0..failures).all(|number| !relaxer.passes(&json!({"bad": number}))));
            relaxer.relax_schema(schema.clone())
        };
        assert_eq!([after(255), after(256)], [schema, json!({"type": "object"})]);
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
        assert_eq!([relaxed(10), relaxed(1000)], [11, 1]);
    }
}
