//! Parses what an answer is held to: a route's own JSON Schema, or one of the schemas and grammars of llama.cpp and vLLM.

use serde_json::{Value, json};
use tokenmill::{Grammar, Settings};

use crate::{
    error::Result,
    json::{JsonField, parse_json},
};

/// The JSON Schema in a route's own field.
pub struct AnswerSchema {
    pub schema: Value,
    /// Whether `strict` is false.
    pub is_lenient: bool,
}

impl From<Value> for AnswerSchema {
    fn from(schema: Value) -> Self {
        Self { schema, is_lenient: false }
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Schema,
    AnyObject,
    Grammar,
    Regex,
    Choice,
}

const EXTENSIONS: [(&str, Kind); 11] = [
    ("grammar", Kind::Grammar),
    ("json_schema", Kind::Schema),
    ("guided_json", Kind::Schema),
    ("guided_grammar", Kind::Grammar),
    ("guided_regex", Kind::Regex),
    ("guided_choice", Kind::Choice),
    ("structured_outputs.json", Kind::Schema),
    ("structured_outputs.json_object", Kind::AnyObject),
    ("structured_outputs.grammar", Kind::Grammar),
    ("structured_outputs.regex", Kind::Regex),
    ("structured_outputs.choice", Kind::Choice),
];

/// Fills in the schema or the grammar, and returns the name of the field that gave it. `own` is from the route's field
/// `own_field`.
pub fn read_structure(
    body: &JsonField,
    own: Option<AnswerSchema>,
    own_field: &'static str,
    settings: &mut Settings,
) -> Result<&'static str> {
    let mut given = own.is_some().then_some(own_field);
    if let Some(AnswerSchema { schema, is_lenient }) = own {
        settings.json_schema = Some(schema);
        settings.lenient_schema = is_lenient;
    }
    for (path, kind) in EXTENSIONS {
        let field = match path.split_once('.') {
            Some((outer, inner)) => body.object(outer)?.get(inner),
            None => body.get(path),
        };
        if !field.is_set() || *field.value == "" || *field.value == false {
            continue;
        }
        if let Some(earlier) = given.replace(path) {
            return Err(field.invalid(&format!("and `{earlier}` both constrain the answer; drop one")));
        }
        let grammar = |grammar: tokenmill::Result<Grammar>| grammar.map(Some).map_err(|error| field.wrap_error(error));
        match kind {
            Kind::Schema => settings.json_schema = Some(schema(&field)?),
            Kind::AnyObject => settings.json_schema = field.is_on()?.then(|| json!({"type": "object"})),
            Kind::Grammar => settings.grammar = grammar(Grammar::new(field.required_text()?))?,
            Kind::Regex => settings.grammar = grammar(Grammar::regex(field.required_text()?))?,
            Kind::Choice => settings.grammar = grammar(Grammar::choice(&field.texts()?.unwrap_or_default()))?,
        }
    }
    Ok(given.unwrap_or(own_field))
}

/// vLLM also takes a schema as a string of JSON.
fn schema(field: &JsonField) -> Result<Value> {
    let parsed = field.value.as_str().map(|text| parse_json(text.as_bytes(), "").ok());
    let schema = parsed.unwrap_or_else(|| Some(field.value.clone()));
    schema.filter(Value::is_object).ok_or_else(|| field.must_be("a JSON Schema"))
}
