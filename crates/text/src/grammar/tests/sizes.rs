//! Large schemas and long replies: the work grows with their size, and what was accepted holds to the end.

use tokenmill_testing::rng;

use super::*;

const SYNTAXES: [&str; 6] = ["tagged", "bare", "marked", "listed", "keyed", "terse"];

fn answering(schema: Value) -> Result<Started> {
    let mut script = Script::new(None);
    (script.schema, script.chat.think) = (Some(schema), Some(false));
    script.start()
}

fn calling(template: &str, parameters: Value) -> Result<Started> {
    let mut script = Script::new(Some(template));
    script.chat.set_tools(vec![Tool::new("f", "", parameters)?]);
    (script.chat.tool_choice, script.chat.think) = (ToolChoice::Required, Some(false));
    script.start()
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

impl Started {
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
    let start = || answering(json!({"type": "string", "maxLength": 400})).unwrap();
    let started = start();
    let fresh = start().after("\"a");
    let begun = Started { matcher: started.after("\"a"), ..start() };
    started.after(&format!("\"{}", "b".repeat(300)));
    begun.after(&"b".repeat(300));
    for matcher in [&started.after("\"a"), &begun.matcher] {
        assert_eq!((allowed(matcher), lexer_bytes(matcher)), (allowed(&fresh), lexer_bytes(&fresh)));
    }
}

#[test]
fn ten_times_the_optional_properties_open_few_more_rules() {
    let items = |count: usize| {
        let matcher = answering(integers(count)).unwrap().after(&ones([0, 7, count - 1].map(key)));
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
    let started = answering(schema).unwrap();
    for (keys, fits) in [
        (&[0, 1, 255, 256, 399, 400, 401, 599][..], true),
        (&[400], true),
        (&[1, 0, 400], false),
        (&[1, 1, 400], false),
        (&[256, 255, 400], false),
        (&[399], false),
        (&[401, 400], false),
    ] {
        assert_eq!(started.passes(&ones(keys.iter().copied().map(key))), fits, "{keys:?}");
    }
    // A key that is not listed may start as one that is, in any spelling.
    let with_null = |other: &str| started.passes(&format!(r#"{{"{}": 1, "{other}": null}}"#, key(400)));
    for other in ["", "a", "aa", "aa_", "aa_00", r"\u0061a_", "é", "zz9"] {
        assert!(with_null(other), "{other}");
    }
    assert!(!with_null("aa_0") && !with_null(r"\u0061a_0") && !with_null(&key(599)));
}

#[test]
fn the_keys_of_one_alternative_do_not_hide_those_of_another() {
    let small = json!({"properties": {"aa_": {"type": "null"}, "aa_0": {"type": "null"}}});
    let free = json!({"type": "object", "additionalProperties": {"type": "boolean"}});
    let started = answering(json!({"anyOf": [integers(300), small, free]})).unwrap();
    let replies = [r#"{"aa_0": 1}"#, r#"{"aa_": null, "aa_0": null}"#, r#"{"aa_0": true, "a": true}"#, r#"{"aa_": 1}"#];
    assert_eq!(replies.map(|reply| started.passes(reply)), [true, true, true, false]);
}

#[test]
fn a_large_object_is_checked_like_a_small_one() {
    for (last, keyword) in [(json!({"oneOf": [{}, {}]}), "oneOf"), (json!({"minLength": "2"}), "minLength")] {
        let mut schema = integers(100);
        schema["properties"]["last"] = last;
        assert!(answering(schema).is_err_and(|error| error.to_string().contains(keyword)));
    }
    let mut schema = integers(100);
    schema["properties"]["last"] = json!({"$ref": format!("#/properties/{}", key(80))});
    let started = answering(schema).unwrap();
    assert_eq!([r#"{"last": 1}"#, r#"{"last": null}"#].map(|reply| started.passes(reply)), [true, false]);
}

#[test]
fn members_are_counted_in_an_object_of_any_size() {
    for (min_count, max_count, is_open) in
        [(3, 3, false), (2, 4, false), (4, 5, true), (4, 0, true), (0, 0, true), (0, 2, true)]
    {
        let mut schema = integers(70);
        schema["required"] = json!([key(1), key(60)]);
        (schema["minProperties"], schema["maxProperties"]) =
            (min_count.into(), (max_count > 0).then_some(max_count).into());
        schema["additionalProperties"] = is_open.into();
        let answer = answering(schema.clone()).unwrap();
        let arguments = calling("tagged", schema).unwrap();
        for (listed, unlisted) in [0, 1, 2, 4].into_iter().flat_map(|listed| [(listed, 0), (listed, 2)]) {
            let mut indices = [&[1, 60], &[69, 0, 2, 40][..listed]].concat();
            indices.sort();
            let mut keys = Vec::from_iter(indices.into_iter().chain(100..100 + unlisted).map(key));
            let fits =
                keys.len() >= min_count && (max_count == 0 || keys.len() <= max_count) && (is_open || unlisted == 0);
            assert_eq!(answer.passes(&ones(&keys)), fits, "{min_count} {max_count} {keys:?}");
            keys.reverse();
            assert_eq!(arguments.passes(&call("tagged", "f", &keys)), fits, "{min_count} {max_count} {keys:?}");
        }
    }
}

#[test]
fn any_allowed_tokens_make_a_valid_large_object() {
    let mut dice = rng(3);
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
        let started = template.map_or_else(|| answering(schema.clone()), |template| calling(template, schema.clone()));
        let reply = started.unwrap().follow(|matcher| {
            let allowed = allowed(matcher);
            if matcher.allows(STOP) { STOP } else { allowed[dice.random_range(0..allowed.len())] }
        });
        let Streamed { text, calls, .. } = reply.unwrap();
        let json = calls.first().map_or(&text, |(_, arguments)| arguments);
        let object: serde_json::Map<String, Value> = serde_json::from_str(json).unwrap();
        let places = Vec::from_iter(object.keys().map(|key| keys.iter().position(|own| own == key).unwrap()));
        assert!(places.len() == json.matches(':').count() && (min_count..=max_count).contains(&places.len()), "{json}");
        assert!(required.iter().all(|&key| object.contains_key(key)), "{json}");
        assert!(template.is_some() || places.is_sorted(), "{json}");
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
    let started = answering(json!({"type": "object", "properties": properties})).unwrap();
    assert!(started.passes(&format!(r#"{{"{}": {{"{}": null}}}}"#, key(299), key(0))));

    // Written for each use, these would be over the limit on terms.
    let optional = json!({"anyOf": [{"$ref": "#/$defs/it"}, {"type": "null"}]});
    let properties = Value::from_iter((0..1000).map(|at| (key(at), optional.clone())));
    let shared = json!({"enum": Vec::from_iter((0..2000).map(key))});
    let started = answering(json!({"properties": properties, "$defs": {"it": shared}})).unwrap();
    let values = [r#""aa_0""#, "null", r#""aa_1""#];
    assert_eq!(values.map(|value| started.passes(&format!(r#"{{"aa_0": {value}}}"#))), [true, true, false]);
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

fn assert_the_last_can_be_called(mut script: Script, template: &str, count: usize, strict: bool) {
    script.chat.set_tools(many_tools(count, strict));
    let started = script.start().unwrap();
    let name = format!("tool_{}", count - 1);
    let first = 20 * (count - 1);
    let keys = [first + 2, first].map(key);
    let reply = started.read(started.tokenizer.encode_raw(&call(template, &name, &keys)).unwrap());
    assert_eq!(reply.unwrap().calls, [(name.clone(), ones(&keys))], "{template}");
    assert!(!started.passes(&call(template, &name, &[first, 0].map(key))), "{template}");
}

#[test]
fn many_tools_with_a_tag_for_each_argument_can_be_called() {
    assert_the_last_can_be_called(Script::new(Some("keyed")), "keyed", 128, false);
}

#[test]
#[ignore = "reads outside files"]
fn the_most_tools_can_be_called_in_every_syntax() {
    for (template, strict) in SYNTAXES.into_iter().zip([false, true].into_iter().cycle()) {
        assert_the_last_can_be_called(Script::new(Some(template)), template, 512, strict);
    }
    let template = PathBuf::from(std::env::var_os("TOKENMILL_FIXTURES").unwrap()).join("templates/Qwen3.5-4B.jinja");
    let mut script = Script::of("qwen3", Some(template));
    script.chat.think = Some(false);
    assert_the_last_can_be_called(script, "keyed", 512, true);
}

#[test]
fn a_grammar_that_is_too_large_is_refused() {
    let compiler = Script::new(None).compiler;
    let refusal = compiler.start(&format!("start: {}", r#""a" "#.repeat(MAX_SYMBOLS + 100)), &[]).err();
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
    assert!(answering(long).is_err_and(|error| error.to_string().contains("depths of its references")));
    assert!(answering(tuple).is_err_and(|error| error.to_string().contains("too long a chain")));
    let write = || value::write(&mut LarkWriter::default(), combined, Notation::Answer);
    let written = compile_thread::run(0, || Ok(write())).unwrap();
    assert!(matches!(written, Err(SchemaFault::Described(text)) if text.contains("too long a chain")));
}

#[test]
fn a_string_keeps_its_length_while_the_lexer_is_renewed() {
    let mut started = answering(json!({"type": "string", "minLength": 1999, "maxLength": 2000})).unwrap();
    let text = |len: usize| format!("\"{}", String::from_iter("aé b".chars().cycle().take(len)));
    let kept = started.after(&text(2000));
    started.matcher.lexer_slack = 0;
    let renewed = started.after(&text(2000));
    assert!(2 * lexer_bytes(&renewed) < lexer_bytes(&kept));
    assert_eq!(allowed(&renewed), allowed(&kept));
    assert_eq!([1998, 1999, 2001].map(|len| started.passes(&(text(len) + "\""))), [false, true, false]);
}

#[test]
fn a_string_of_100_000_characters_holds_to_its_end() {
    let started = answering(json!({"type": "string", "maxLength": 100_000})).unwrap();
    let matcher = started.after(&format!("\"{}", " the".repeat(25_000)));
    assert_eq!(allowed(&matcher), started.tokenizer.encode_raw("\"").unwrap());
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
        let refusal = answering(schema).err().expect(keyword).to_string();
        assert!(refusal.contains(keyword), "{refusal}");
    }
    let counted =
        json!({"properties": {"a": {}}, "required": ["a"], "additionalProperties": true, "maxProperties": 1026});
    assert!(calling("tagged", counted).is_err_and(|error| error.to_string().contains("`maxProperties`")));

    for (schema, right, wrong) in [
        (text(r"^\p{L}{1,2000}:.{1,50000}$"), r#""é::""#, r#""é:""#),
        (text("x[a-z]{2,50000}"), r#""1xab1""#, r#""1xa1""#),
        (limited("^[a-z]*$"), r#""ab""#, r#""a1""#),
        (json!({"type": "integer", "multipleOf": 1_000_000, "maximum": 5e6}), "-7000000", "7000000"),
        (json!({"type": "number", "multipleOf": 1_000_000}), "2000000.0", "200000"),
    ] {
        let started = answering(schema.clone()).unwrap();
        assert_eq!([right, wrong].map(|reply| started.passes(reply)), [true, false], "{schema}");
    }
}

#[test]
fn a_message_quotes_little_and_never_a_panic() {
    let long = "é".repeat(100_000);
    let mut script = Script::with_tools(None);
    script.chat.tool_choice = ToolChoice::Named(long.clone());
    let mut errors = vec![script.start().err(), Tool::from_json(json!({"type": long})).err()];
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
        errors.push(answering(schema).err());
    }
    for message in errors.into_iter().map(|error| error.unwrap().to_string()) {
        assert!(message.chars().count() < 800 && !message.contains("panic"), "{message}");
    }
}
