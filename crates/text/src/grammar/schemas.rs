//! Writes the rules for each of a request's schemas once, and records which of them are strict.

use std::collections::HashMap;

use serde_json::Value;
use tokenmill_core::Result;

use super::{
    check::check,
    lark::LarkWriter,
    value::{self, Notation},
};
use crate::schema::{Unenforced, prepare, refusal};

/// Removes from a lenient schema what cannot be enforced.
pub(super) type Relax<'a> = &'a mut dyn FnMut(Value) -> Value;

/// A prepared schema that must be enforced in full.
pub(super) struct StrictSchema {
    /// The schema's name in error messages.
    pub label: String,
    pub schema: Value,
    pub is_answer: bool,
}

/// The schemas of one attempt at a grammar.
pub(super) struct Schemas<'a> {
    relax_schema: Relax<'a>,
    pub strict: Vec<StrictSchema>,
    /// Whether the attempt failed on a schema that may be relaxed further.
    pub has_lenient_failure: bool,
    /// The keywords that this attempt does not enforce.
    pub unenforced: Unenforced,
    /// The rule for each schema that has been written, by its text and by whether it is an answer's.
    rules: HashMap<(String, bool), String>,
}

impl<'a> Schemas<'a> {
    pub fn new(relax_schema: Relax<'a>) -> Self {
        Self {
            relax_schema,
            strict: Vec::new(),
            has_lenient_failure: false,
            unenforced: Unenforced::default(),
            rules: HashMap::new(),
        }
    }

    /// Writes the rules for a schema, and returns the name of the first. `label` names the schema in errors.
    pub fn write(
        &mut self,
        writer: &mut LarkWriter,
        schema: &Value,
        notation: Notation,
        label: &str,
        is_lenient: bool,
    ) -> Result<String> {
        let mut schema = prepare(schema, label, is_lenient)?;
        let is_answer = notation == Notation::Answer;
        let key = (schema.to_string(), is_answer);
        if let Some(rule) = self.rules.get(&key) {
            return Ok(rule.clone());
        }
        if is_lenient {
            let mut original = schema.clone();
            schema = (self.relax_schema)(schema);
            self.unenforced.add_lost(&mut original, &mut schema);
        } else {
            self.strict.push(StrictSchema { label: label.into(), schema: schema.clone(), is_answer });
        }
        let rule = check(&schema).and_then(|()| value::write(writer, schema, notation));
        self.has_lenient_failure = is_lenient && rule.is_err();
        let rule = rule.map_err(|cause| refusal(label, &cause))?;
        self.unenforced.add_all(std::mem::take(&mut writer.unenforced));
        self.rules.insert(key, rule.clone());
        Ok(rule)
    }
}
