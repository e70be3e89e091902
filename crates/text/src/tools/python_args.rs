//! Python's notation for tool call arguments, as in `(port="Brest", days=[1, 2], exact=True)`.

use serde_json::Value;

use super::{is_name_character, syntax::has_only};

/// Python's constants, each with its spelling in JSON. Models write either.
pub(crate) const LITERALS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];

/// Writes arguments as the model would, with their parentheses.
pub(super) fn write(arguments: &Value) -> String {
    let Some(fields) = arguments.as_object() else { return format!("({})", write_value(arguments, &LITERALS)) };
    let fields = fields.iter().map(|(key, value)| format!("{key}={}", write_value(value, &LITERALS)));
    format!("({})", Vec::from_iter(fields).join(", "))
}

/// Writes JSON with the spaces of Python's `json.dumps`, and with these spellings of its constants.
pub(super) fn write_value(value: &Value, literals: &[(&str, &str)]) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| write_value(item, literals))).join(", "))
        }
        Value::Object(fields) => {
            let field =
                |(key, value): (&String, _)| format!("{}: {}", Value::from(&**key), write_value(value, literals));
            format!("{{{}}}", Vec::from_iter(fields.iter().map(field)).join(", "))
        }
        other => {
            let json = other.to_string();
            literals.iter().find(|(_, literal)| *literal == json).map_or(json, |&(python, _)| python.to_owned())
        }
    }
}

/// Whether each argument of a tool with this schema can be written as `key=value`.
pub(super) fn can_express(schema: &Value) -> bool {
    let declared = schema["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str());
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let keywords = ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];
    // The arguments as a whole have a notation of their own, so no value may refer to their schema.
    has_only(schema, &keywords)
        && !schema.to_string().contains(r##""$ref":"#""##)
        && declared.chain(required).all(|key| !key.is_empty() && key.chars().all(is_name_character))
}
