//! The schemas that zod and Pydantic write.

use super::*;

#[test]
fn what_zod_and_pydantic_write_is_enforced() {
    let numbers = json!({"type": "number"});
    let pet = |kind: &str| json!({"type": "object", "properties": {"kind": {"const": kind, "default": kind}, "age": numbers}});
    let cases = [
        (
            json!({"discriminator": {"propertyName": "kind"}, "oneOf": [pet("cat"), pet("dog")]}),
            json!({"kind": "dog", "age": 1}),
            json!({"age": 1}),
        ),
        (json!({"anyOf": [{"not": {}}, numbers]}), json!(1), json!("a")),
        (json!({"type": "object", "properties": {"a": {"not": {}}}}), json!({}), json!({"a": 1})),
        (json!({"type": "string", "pattern": r"^{[^[\]]+}$"}), json!("{a}"), json!("{[}")),
        (
            json!({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": numbers}),
            json!({"a": 1}),
            json!({"a": "b"}),
        ),
        (
            json!({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": numbers}),
            json!({"b": 1}),
            json!({"c": 1}),
        ),
        (
            json!({"type": "object", "propertyNames": {"pattern": "^x_"}, "additionalProperties": numbers}),
            json!({"x_a": 1}),
            json!({"y_a": 1}),
        ),
        (json!({"type": "string", "format": "cuid", "pattern": "^c[a-z]{3}$"}), json!("cabc"), json!("dabc")),
        (
            json!({"type": "string", "format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}),
            json!("abz"),
            json!("aby"),
        ),
        (json!({"type": "string", "pattern": r"^(?!\.)(?=.*\d)[a-z.0-9]+$"}), json!("a.1"), json!(".a1")),
        (
            json!({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": true}),
            json!(["a", "b"]),
            json!(["a", "a"]),
        ),
        (json!({"type": "array", "items": numbers, "uniqueItems": true}), json!([1, 2]), json!(["a"])),
        (json!({"type": "string", "format": "path"}), json!("a/b"), json!(1)),
        (json!({"type": "string", "format": "binary"}), json!("ab"), json!(1)),
        (
            json!({"type": "string", "format": "uuid4"}),
            json!("12345678-1234-4234-8234-123456789abc"),
            json!("12345678-1234-1234-8234-123456789abc"),
        ),
    ];
    for (schema, valid, invalid) in cases {
        let whole = json!({"type": "object", "properties": {"value": schema}, "required": ["value"]});
        let answer = Fixture { schema: Some(whole.clone()), ..Fixture::new(None) }.compile().unwrap();
        let mut calling = Fixture::new(None);
        calling.chat.set_tools(vec![Tool::new("f", "", whole).unwrap()]);
        calling.chat.tool_choice = ToolChoice::Required;
        let call = calling.compile().unwrap();
        for (value, is_valid) in [(valid, true), (invalid, false)] {
            let text = json!({"value": value}).to_string();
            assert_eq!([answer.accepts(&text), call.accepts(&tagged("f", &text))], [is_valid; 2], "{schema}: {text}");
        }
    }
}
