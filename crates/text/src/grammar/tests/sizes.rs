//! Tests large schemas and long replies: the work scales with their size, and a schema that compiles never fails
//! midway.

use tokenmill_testing::rng;

use super::*;

const SYNTAXES: [&str; 6] = ["tagged", "bare", "marked", "listed", "keyed", "terse"];

fn compile_answer(schema: Value) -> Result<Compiled> {
    let mut fixture = Fixture::new(None);
    fixture.schema = Some(schema);
    fixture.chat.think = Some(false);
    fixture.compile()
}

fn compile_tool(template: &str, parameters: Value) -> Result<Compiled> {
    let mut fixture = Fixture::new(Some(template));
    fixture.chat.set_tools(vec![Tool::new("f", "", parameters)?]);
    fixture.chat.tool_choice = ToolChoice::Required;
    fixture.chat.think = Some(false);
    fixture.compile()
}

/// Keys that differ from their first letters on, and are not in alphabetical order.
fn key(index: usize) -> String {
    let letter = |step: usize| char::from(b'a' + (index * step / 3 % 26) as u8);
    format!("{}{}_{index}", letter(22), letter(7))
}

fn integers(count: usize) -> Value {
    json!({"type": "object", "properties": Value::from_iter((0..count).map(|at| (key(at), json!({"type": "integer"}))))})
}

/// An object with these keys, each of which is 1.
fn ones<K: AsRef<str>>(keys: impl IntoIterator<Item = K>) -> String {
    format!("{{{}}}", Vec::from_iter(keys.into_iter().map(|key| format!("\"{}\": 1", key.as_ref()))).join(", "))
}

/// A call whose arguments are all 1.
fn call(template: &str, name: &str, keys: &[String]) -> String {
    let json = ones(keys);
    match template {
        "bare" => format!(r#"{{"name": "{name}", "parameters": {json}}}"#),
        "marked" => format!("<|audio_start|>{name}<|audio_end|>{json}"),
        "listed" => format!(r#"[TOOL_CALLS][{{"name": "{name}", "arguments": {json}, "id": "abc123XYZ"}}]"#),
        "terse" => format!("<|tool_call>call:{name}{}<tool_call|>", json.replace(['"', ' '], "")),
        "keyed" => {
            let arguments = String::from_iter(keys.iter().map(|key| format!("<parameter={key}>\n1\n</parameter>\n")));
            format!("<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>")
        }
        _ => tagged(name, &json),
    }
}

impl Compiled {
    /// The matcher after a text that it must allow.
    fn after(&self, text: &str) -> GrammarMatcher {
        let mut matcher = self.matcher.clone();
        for id in self.tokenizer.encode_raw(text).unwrap() {
            assert!(matcher.allows(id));
            matcher.accept(id).unwrap();
        }
        matcher
    }
}

fn allowed(matcher: &GrammarMatcher) -> Vec<u32> {
    (0..=STOP).filter(|&id| matcher.allows(id)).collect()
}

fn lexer_bytes(matcher: &GrammarMatcher) -> usize {
    matcher.parser().parser.lexer_stats().num_bytes
}

#[test]
fn a_clone_shares_nothing_that_changes() {
    let start = || compile_answer(json!({"type": "string", "maxLength": 400})).unwrap();
    let compiled = start();
    let fresh = start().after("\"a");
    let begun = Compiled { matcher: compiled.after("\"a"), ..start() };
    compiled.after(&format!("\"{}", "b".repeat(300)));
    begun.after(&"b".repeat(300));
    for matcher in [&compiled.after("\"a"), &begun.matcher] {
        assert_eq!(allowed(matcher), allowed(&fresh));
        assert_eq!(lexer_bytes(matcher), lexer_bytes(&fresh));
    }
}

#[test]
fn ten_times_the_optional_properties_open_few_more_rules() {
    let items = |count: usize| {
        let matcher = compile_answer(integers(count)).unwrap().after(&ones([0, 7, count - 1].map(key)));
        matcher.parser().parser_stats().all_items
    };
    let few = items(200);
    let many = items(2000);
    assert!(many < 3 * few, "{few} {many}");
}

#[test]
fn many_properties_keep_their_order_and_their_types() {
    let mut schema = integers(600);
    schema["required"] = json!([key(400)]);
    schema["additionalProperties"] = json!({"type": "null"});
    let compiled = compile_answer(schema).unwrap();
    for (keys, fits) in [
        (&[0, 1, 255, 256, 399, 400, 401, 599][..], true),
        (&[400], true),
        (&[1, 0, 400], false),
        (&[1, 1, 400], false),
        (&[256, 255, 400], false),
        (&[399], false),
        (&[401, 400], false),
    ] {
        assert_eq!(compiled.accepts(&ones(keys.iter().copied().map(key))), fits, "{keys:?}");
    }
    // An additional key may share a prefix with a declared one, in any spelling.
    let with_null = |other: &str| compiled.accepts(&format!(r#"{{"{}": 1, "{other}": null}}"#, key(400)));
    for other in ["", "a", "aa", "aa_", "aa_00", r"\u0061a_", "é", "zz9"] {
        assert!(with_null(other), "{other}");
    }
    for declared_key in ["aa_0", r"\u0061a_0", &key(599)] {
        assert!(!with_null(declared_key), "{declared_key}");
    }
}

#[test]
fn the_keys_of_one_alternative_do_not_hide_those_of_another() {
    let small = json!({"properties": {"aa_": {"type": "null"}, "aa_0": {"type": "null"}}});
    let free = json!({"type": "object", "additionalProperties": {"type": "boolean"}});
    let compiled = compile_answer(json!({"anyOf": [integers(300), small, free]})).unwrap();
    let replies = [r#"{"aa_0": 1}"#, r#"{"aa_": null, "aa_0": null}"#, r#"{"aa_0": true, "a": true}"#, r#"{"aa_": 1}"#];
    assert_eq!(replies.map(|reply| compiled.accepts(reply)), [true, true, true, false]);
}

#[test]
fn a_large_object_is_checked_like_a_small_one() {
    for (last, keyword) in [(json!({"oneOf": [{}, {}]}), "oneOf"), (json!({"minLength": "2"}), "minLength")] {
        let mut schema = integers(100);
        schema["properties"]["last"] = last;
        assert!(compile_answer(schema).is_err_and(|error| error.to_string().contains(keyword)));
    }
    let mut schema = integers(100);
    schema["properties"]["last"] = json!({"$ref": format!("#/properties/{}", key(80))});
    let compiled = compile_answer(schema).unwrap();
    assert_eq!([r#"{"last": 1}"#, r#"{"last": null}"#].map(|reply| compiled.accepts(reply)), [true, false]);
}

#[test]
fn members_are_counted_in_an_object_of_any_size() {
    for (min_count, max_count, is_open) in
        [(3, 3, false), (2, 4, false), (4, 5, true), (4, 0, true), (0, 0, true), (0, 2, true)]
    {
        let mut schema = integers(70);
        schema["required"] = json!([key(1), key(60)]);
        schema["minProperties"] = min_count.into();
        schema["maxProperties"] = (max_count > 0).then_some(max_count).into();
        schema["additionalProperties"] = is_open.into();
        let answer = compile_answer(schema.clone()).unwrap();
        let arguments = compile_tool("tagged", schema).unwrap();
        for (declared, additional) in [0, 1, 2, 4].into_iter().flat_map(|declared| [(declared, 0), (declared, 2)]) {
            let mut indices = [&[1, 60], &[69, 0, 2, 40][..declared]].concat();
            indices.sort();
            let mut keys = Vec::from_iter(indices.into_iter().chain(100..100 + additional).map(key));
            let fits =
                keys.len() >= min_count && (max_count == 0 || keys.len() <= max_count) && (is_open || additional == 0);
            assert_eq!(answer.accepts(&ones(&keys)), fits, "{min_count} {max_count} {keys:?}");
            keys.reverse();
            assert_eq!(arguments.accepts(&call("tagged", "f", &keys)), fits, "{min_count} {max_count} {keys:?}");
        }
    }
}

#[test]
fn any_allowed_tokens_make_a_valid_large_object() {
    let mut rng = rng(3);
    let limits = [(0, 999), (4, 999), (0, 4), (6, 9)];
    for (template, (min_count, max_count)) in
        [None, Some("keyed"), Some("terse")].into_iter().cycle().zip(limits.repeat(3))
    {
        let keys = Vec::from_iter((0..140).map(key));
        let required = [&keys[50], &keys[51], &keys[130]];
        let schema = json!({
            "type": "object",
            "properties": Value::from_iter(keys.iter().map(|key| (key, json!({"type": "boolean"})))),
            "required": required,
            "additionalProperties": false,
            "minProperties": (min_count > 0).then_some(min_count),
            "maxProperties": (max_count < 999).then_some(max_count),
        });
        let compiled =
            template.map_or_else(|| compile_answer(schema.clone()), |template| compile_tool(template, schema.clone()));
        let reply = compiled.unwrap().decode_with(|matcher| {
            let allowed = allowed(matcher);
            if matcher.allows(STOP) { STOP } else { allowed[rng.random_range(0..allowed.len())] }
        });
        let Streamed { text, calls, .. } = reply.unwrap();
        let json = calls.first().map_or(&text, |(_, arguments)| arguments);
        let object: serde_json::Map<String, Value> = serde_json::from_str(json).unwrap();
        let indices = Vec::from_iter(object.keys().map(|key| keys.iter().position(|own| own == key).unwrap()));
        assert_eq!(indices.len(), json.matches(':').count(), "a key is repeated: {json}");
        assert!((min_count..=max_count).contains(&indices.len()), "{json}");
        assert!(required.iter().all(|&key| object.contains_key(key)), "{json}");
        assert!(template.is_some() || indices.is_sorted(), "{json}");
    }
}

#[test]
fn the_grammar_of_arguments_grows_with_their_number() {
    let len = |count: usize| {
        let mut writer = LarkWriter::default();
        let schema = schema::prepare(&integers(count), "it", false).unwrap();
        let rule = value::write(&mut writer, schema, Notation::Arguments).unwrap();
        writer.finish(&rule).len()
    };
    assert!(len(1000) < 11 * len(100));
}

#[test]
fn a_definition_is_written_once_for_all_its_uses() {
    let optional = json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]});
    let properties = Value::from_iter((0..300).map(|at| (key(at), optional.clone())));
    let compiled = compile_answer(json!({"type": "object", "properties": properties})).unwrap();
    assert!(compiled.accepts(&format!(r#"{{"{}": {{"{}": null}}}}"#, key(299), key(0))));

    // Written for each use, these would be over the limit on terms.
    let optional = json!({"anyOf": [{"$ref": "#/$defs/it"}, {"type": "null"}]});
    let properties = Value::from_iter((0..1000).map(|at| (key(at), optional.clone())));
    let shared = json!({"enum": Vec::from_iter((0..2000).map(key))});
    let compiled = compile_answer(json!({"properties": properties, "$defs": {"it": shared}})).unwrap();
    let values = [r#""aa_0""#, "null", r#""aa_1""#];
    assert_eq!(values.map(|value| compiled.accepts(&format!(r#"{{"aa_0": {value}}}"#))), [true, true, false]);
}

/// Tools of 20 arguments, no two of which have the same key.
fn many_tools(count: usize, strict: bool) -> Vec<Tool> {
    let argument = |at: usize| match at % 20 {
        0..4 => json!({"type": "integer", "description": format!("Number {at}")}),
        4 => json!({"type": "string", "enum": ["low", format!("level {at}")]}),
        5 => json!({"type": "array", "items": {"type": "string"}}),
        6 | 7 => json!({"type": ["boolean", "null"]}),
        _ => json!({"type": "string", "description": format!("Text {at}")}),
    };
    let tool = |index: usize| {
        let properties = Value::from_iter((20 * index..20 * index + 20).map(|at| (key(at), argument(at))));
        let parameters = json!({"properties": properties, "required": [key(20 * index)]});
        Tool::from_json(json!({"name": format!("tool_{index}"), "parameters": parameters, "strict": strict})).unwrap()
    };
    (0..count).map(tool).collect()
}

fn assert_the_last_can_be_called(mut fixture: Fixture, template: &str, count: usize, strict: bool) {
    fixture.chat.set_tools(many_tools(count, strict));
    let compiled = fixture.compile().unwrap();
    let name = format!("tool_{}", count - 1);
    let first = 20 * (count - 1);
    let keys = [first + 2, first].map(key);
    let reply = compiled.read(compiled.tokenizer.encode_raw(&call(template, &name, &keys)).unwrap());
    assert_eq!(reply.unwrap().calls, [(name.clone(), ones(&keys))], "{template}");
    assert!(!compiled.accepts(&call(template, &name, &[first, 0].map(key))), "{template}");
}

#[test]
fn many_tools_with_a_tag_for_each_argument_can_be_called() {
    assert_the_last_can_be_called(Fixture::new(Some("keyed")), "keyed", 128, false);
}

#[test]
#[ignore = "reads outside files"]
fn the_most_tools_can_be_called_in_every_syntax() {
    for (template, strict) in SYNTAXES.into_iter().zip([false, true].into_iter().cycle()) {
        assert_the_last_can_be_called(Fixture::new(Some(template)), template, 512, strict);
    }
    let template = PathBuf::from(std::env::var_os("TOKENMILL_FIXTURES").unwrap()).join("templates/Qwen3.5-4B.jinja");
    let mut fixture = Fixture::of("qwen3", Some(template));
    fixture.chat.think = Some(false);
    assert_the_last_can_be_called(fixture, "keyed", 512, true);
}

#[test]
fn a_grammar_that_is_too_large_is_refused() {
    let compiler = Fixture::new(None).compiler;
    let refusal = compiler.create_matcher(&format!("start: {}", r#""a" "#.repeat(MAX_SYMBOLS + 100)), &[], false).err();
    assert_eq!(refusal, Some(TOO_LARGE.into()));

    let alternatives = Vec::from_iter((0..17).map(|at| json!({"required": [key(at)]})));
    let mut wide = integers(1000);
    wide["anyOf"] = alternatives.into();
    let refusal = value::write(&mut LarkWriter::default(), wide, Notation::Arguments).unwrap_err();
    assert!(matches!(&refusal, SchemaFault::Described(text) if text.contains("at one place")), "{refusal:?}");
}

#[test]
fn a_chain_that_would_overflow_the_stack_is_refused() {
    // Each definition is `levels` of lists around the next, and the last leads back to the first.
    let cycle = |name: &'static str, len: usize, levels: usize| {
        (0..len).map(move |at| {
            let next = json!({"$ref": format!("#/$defs/{name}{}", (at + 1) % len)});
            (format!("{name}{at}"), (0..levels).fold(next, |items, _| json!({"type": "array", "items": items})))
        })
    };
    let long = json!({"$ref": "#/$defs/a0", "$defs": Value::from_iter(cycle("a", 150, 100))});
    let both = json!([{"$ref": "#/$defs/a0"}, {"$ref": "#/$defs/b0"}]);
    let combined = json!({"allOf": both, "$defs": Value::from_iter(cycle("a", 127, 1).chain(cycle("b", 128, 1)))});
    let tuple = json!({"type": "array", "prefixItems": vec![true; 20_000]});
    assert!(compile_answer(long).is_err_and(|error| error.to_string().contains("depths of its references")));
    assert!(compile_answer(tuple).is_err_and(|error| error.to_string().contains("too long a chain")));
    let write = || value::write(&mut LarkWriter::default(), combined, Notation::Answer);
    let written = compile_thread::run(0, || Ok(write())).unwrap();
    assert!(matches!(written, Err(SchemaFault::Described(text)) if text.contains("too long a chain")));
}

#[test]
fn a_string_keeps_its_length_while_the_lexer_is_rebuilt() {
    let mut compiled = compile_answer(json!({"type": "string", "minLength": 1999, "maxLength": 2000})).unwrap();
    let text = |len: usize| format!("\"{}", String::from_iter("aé b".chars().cycle().take(len)));
    let kept = compiled.after(&text(2000));
    compiled.matcher.lexer_slack = 0;
    let rebuilt = compiled.after(&text(2000));
    assert!(2 * lexer_bytes(&rebuilt) < lexer_bytes(&kept));
    assert_eq!(allowed(&rebuilt), allowed(&kept));
    assert_eq!([1998, 1999, 2001].map(|len| compiled.accepts(&(text(len) + "\""))), [false, true, false]);
}

#[test]
fn a_string_of_100_000_characters_holds_to_its_end() {
    let compiled = compile_answer(json!({"type": "string", "maxLength": 100_000})).unwrap();
    let matcher = compiled.after(&format!("\"{}", " the".repeat(25_000)));
    assert_eq!(allowed(&matcher), compiled.tokenizer.encode_raw("\"").unwrap());
}

#[test]
fn what_could_fail_in_the_middle_of_a_reply_is_refused_at_the_start() {
    let text = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let limited = |pattern: &str| json!({"type": "string", "pattern": pattern, "maxLength": 1_000_000});
    for (schema, keyword) in [
        (text("a.{1025}$"), "several places"),
        (text("^(a{1,40}b?){1,40}$"), "several places"),
        (limited("^(x.{200000})?$"), "too complex"),
        (json!({"type": "integer", "multipleOf": 100_001}), "`multipleOf`"),
    ] {
        let refusal = compile_answer(schema).err().expect(keyword).to_string();
        assert!(refusal.contains(keyword), "{refusal}");
    }
    let counted =
        json!({"properties": {"a": {}}, "required": ["a"], "additionalProperties": true, "maxProperties": 1026});
    assert!(compile_tool("tagged", counted).is_err_and(|error| error.to_string().contains("`maxProperties`")));

    for (schema, valid, invalid) in [
        (text(r"^\p{L}{1,2000}:.{1,50000}$"), r#""é::""#, r#""é:""#),
        (text("x[a-z]{2,50000}"), r#""1xab1""#, r#""1xa1""#),
        (limited("^[a-z]*$"), r#""ab""#, r#""a1""#),
        (json!({"type": "integer", "multipleOf": 1_000_000, "maximum": 5e6}), "-7000000", "7000000"),
        (json!({"type": "number", "multipleOf": 1_000_000}), "2000000.0", "200000"),
    ] {
        let compiled = compile_answer(schema.clone()).unwrap();
        assert!(compiled.accepts(valid), "{schema}");
        assert!(!compiled.accepts(invalid), "{schema}");
    }
}

#[test]
fn error_messages_are_short_and_never_mention_a_panic() {
    let long = "é".repeat(100_000);
    let mut fixture = Fixture::with_tools(None);
    fixture.chat.tool_choice = ToolChoice::Named(long.clone());
    let mut errors = vec![fixture.compile().err(), Tool::from_json(json!({"type": long})).err()];
    for schema in [
        json!({&long: 1}),
        json!({"items": {&long: 1}}),
        json!({"type": long}),
        json!({"format": long}),
        json!({"minLength": long}),
        json!({"pattern": format!("({long}")}),
        json!({"$ref": long}),
        json!({"$id": long, "type": "null"}),
        json!({"type": "object", "properties": {&long: false}, "required": [long]}),
    ] {
        errors.push(compile_answer(schema).err());
    }
    for message in errors.into_iter().map(|error| error.unwrap().to_string()) {
        assert!(message.chars().count() < 800 && !message.contains("panic"), "{message}");
    }
}
