//! A value that fits its schema passes unchanged, in any order of keys and any spelling.

use proptest::test_runner::TestRng;
use tokenmill_testing::rng;

use super::*;

/// A seeded source of choices.
struct Random(TestRng);

impl Random {
    fn below(&mut self, count: usize) -> usize {
        self.0.random_range(0..count)
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        for index in 1..items.len() {
            items.swap(index, self.below(index + 1));
        }
    }
}

/// A JSON value that keeps the order of its keys and the spelling of its numbers.
#[derive(Clone)]
enum Sample {
    Text(String),
    Literal(&'static str),
    List(Vec<Sample>),
    Object(Vec<(String, Sample)>),
}

const LETTERS: [char; 16] =
    ['a', 'Z', '7', ' ', '"', '\\', '/', '\n', '\t', '\x08', '\x01', '\x7f', 'ö', '东', '\u{ffff}', '😀'];

fn text(random: &mut Random, len: usize) -> String {
    (0..len).map(|_| random.pick(&LETTERS)).collect()
}

/// A schema and a value that fits it. Without `is_json`, it uses only what a syntax with bare strings can express.
fn sample(random: &mut Random, depth: usize, is_json: bool) -> (Value, Sample) {
    let word = |random: &mut Random, words: &[&'static str]| Sample::Literal(random.pick(words));
    match random.below(if depth == 0 { 11 } else { 16 }) {
        0 => (json!({"type": "string"}), Sample::Text(text(random, 5))),
        1 => (json!({"type": "string", "minLength": 3, "maxLength": 3}), Sample::Text(text(random, 3))),
        2 => {
            let choices = [1, 2, 3].map(|len| text(random, len));
            (json!({"enum": choices}), Sample::Text(random.pick(&choices)))
        }
        3 if is_json => {
            let schema = json!({"type": "string", "pattern": "^[a-zö]+/\\d.|😀$", "maxLength": 6});
            (schema, Sample::Text(random.pick(&["aö/7东", "z/1\"\n", "\\😀"]).into()))
        }
        3 | 4 => (json!({"type": "string", "format": "uri"}), Sample::Text("http://[::ffff:1.2.3.4]/a?b".into())),
        5 => {
            let words = ["0", "-0", "40", "40.0", "4e1", "-1.00E+2", "123456789012345678901"];
            (json!({"type": "integer"}), word(random, &words))
        }
        6 => {
            let words = ["-0.0", "1.50", "15e-1", "0.1E+007", "0.1234567890123456789012345678901"];
            (json!({"type": "number"}), word(random, &words))
        }
        7 => {
            let schema = json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5});
            (schema, word(random, &["0.50", "3e-4", "5E-01", "0.25e-1", "1e-300"]))
        }
        8 => (json!({"enum": [100, 0.25, true]}), word(random, &["100", "100.0", "1e2", "0.250", "2.5e-1", "true"])),
        9 => (json!({"type": "integer", "multipleOf": 15}), word(random, &["45", "-30", "45.0"])),
        10 => (json!({"type": ["boolean", "null"]}), word(random, &["true", "false", "null"])),
        11 => {
            let (one, first) = sample(random, depth - 1, is_json);
            let (other, second) = sample(random, depth - 1, is_json);
            let schema = json!({"type": "array", "items": {"anyOf": [one, other]}, "maxItems": 3});
            (schema, Sample::List(vec![second.clone(), first, second]))
        }
        12 => {
            let keys = ["my key", "città", "a\"b", "<c:d>"];
            let fields = keys.map(|key| (key.to_owned(), sample(random, depth - 1, is_json).1));
            (json!({"type": "object"}), Sample::Object(fields.into()))
        }
        13 if is_json => {
            let (one, Sample::Object(mut fields)) = object(random, depth - 1, is_json) else { unreachable!() };
            let constant =
                Sample::Object(vec![("y".into(), Sample::Literal("2.0")), ("x".into(), Sample::Text("é".into()))]);
            fields.extend([
                ("fixed".into(), constant),
                ("x-1".into(), Sample::Literal("7")),
                ("other".into(), Sample::Literal("null")),
            ]);
            random.shuffle(&mut fields);
            let other = json!({
                "properties": {"fixed": {"const": {"x": "é", "y": 2}}},
                "patternProperties": {"^x-": {"type": "integer"}},
            });
            (json!({"allOf": [one, other]}), Sample::Object(fields))
        }
        _ => object(random, depth - 1, is_json),
    }
}

fn object(random: &mut Random, depth: usize, is_json: bool) -> (Value, Sample) {
    let keys = if is_json { ["path", "paths", "ö/😀", "a\"\n"] } else { ["path", "paths", "Offset", "a.b-c"] };
    let mut schema = json!({"type": "object", "properties": {}});
    let mut required = Vec::new();
    let mut fields = Vec::new();
    for key in keys {
        let (inner, value) = sample(random, depth, is_json);
        schema["properties"][key] = inner;
        if random.below(4) > 0 {
            if random.below(2) == 0 {
                required.push(key);
            }
            fields.push((key.to_owned(), value));
        }
    }
    schema["required"] = required.into();
    random.shuffle(&mut fields);
    (schema, Sample::Object(fields))
}

fn json_string(random: &mut Random, text: &str) -> String {
    let mut spelled = String::new();
    for letter in text.chars() {
        let usual = Value::from(letter.to_string()).to_string();
        let units = letter.encode_utf16(&mut [0; 2]).to_vec();
        spelled += &match random.below(4) {
            0 => units.iter().map(|unit| format!("\\u{unit:04x}")).collect(),
            1 => units.iter().map(|unit| format!("\\u{unit:04X}")).collect(),
            2 if letter == '/' => "\\/".into(),
            _ => usual[1..usual.len() - 1].to_owned(),
        };
    }
    format!("\"{spelled}\"")
}

impl Sample {
    /// Writes it with these spellings of a string and of a key with its colon.
    fn write(&self, string: &mut dyn FnMut(&str, bool) -> String, comma: &str) -> String {
        match self {
            Self::Text(text) => string(text, false),
            Self::Literal(word) => word.to_string(),
            Self::List(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| item.write(string, comma))).join(comma))
            }
            Self::Object(fields) => {
                let fields = fields.iter().map(|(key, value)| string(key, true) + &value.write(string, comma));
                format!("{{{}}}", Vec::from_iter(fields).join(comma))
            }
        }
    }

    fn in_any_json(&self, random: &mut Random) -> String {
        let comma = random.pick(&[",", ", ", " ,\n\t"]);
        let colon = random.pick(&[":", ": ", " : "]);
        self.write(&mut |text, is_key| json_string(random, text) + if is_key { colon } else { "" }, comma)
    }

    fn in_usual_json(&self) -> String {
        self.write(&mut |text, is_key| Value::from(text).to_string() + if is_key { ": " } else { "" }, ", ")
    }

    fn in_gemma_4(&self) -> String {
        let mut string = |text: &str, is_key: bool| {
            if !is_key {
                format!("<|\"|>{text}<|\"|>")
            } else if text.contains(':') {
                format!("<|\"|>{text}<|\"|>:")
            } else {
                format!("{text}:")
            }
        };
        self.write(&mut string, ",")
    }

    /// A call of `f` with these arguments, and the JSON that it must be read as.
    fn call(&self, random: &mut Random, template: &str) -> (String, String) {
        match (template, self) {
            ("terse", _) => (format!("<|tool_call>call:f{}<tool_call|>", self.in_gemma_4()), self.in_usual_json()),
            ("keyed", Self::Object(fields)) => {
                let mut call = String::from("<tool_call>\n<function=f>\n");
                let mut read = Vec::new();
                for (key, value) in fields {
                    let json =
                        if let Self::Text(_) = value { value.in_usual_json() } else { value.in_any_json(random) };
                    let written = if let Self::Text(text) = value { text } else { &json };
                    call += &format!("<parameter={key}>\n{written}\n</parameter>\n");
                    read.push(format!("\"{key}\": {json}"));
                }
                (call + "</function>\n</tool_call>", format!("{{{}}}", read.join(", ")))
            }
            _ => {
                let json = self.in_any_json(random);
                let call = match template {
                    "bare" => format!(r#"{{"name": "f", "parameters": {json}}}"#),
                    "marked" => format!("<|audio_start|>f<|audio_end|>{json}"),
                    "listed" => format!(r#"[TOOL_CALLS][{{"name": "f", "arguments": {json}, "id": "abc123XYZ"}}]"#),
                    _ => tagged("f", &json),
                };
                (call, json)
            }
        }
    }
}

fn compile_strict_tool(template: Option<&str>, parameters: Value) -> Compiled {
    let mut fixture = Fixture::new(template);
    fixture
        .chat
        .set_tools(vec![Tool::from_json(json!({"name": "f", "parameters": parameters, "strict": true})).unwrap()]);
    fixture.compile().unwrap()
}

#[test]
fn any_arguments_that_fit_pass_unchanged_in_every_syntax() {
    let mut random = Random(rng(15));
    for (template, cases) in [("tagged", 6), ("bare", 2), ("marked", 2), ("listed", 2), ("keyed", 8), ("terse", 8)] {
        let mut fixture = Fixture::new(Some(template));
        for _ in 0..cases {
            let (parameters, arguments) = object(&mut random, 2, !matches!(template, "keyed" | "terse"));
            fixture.chat.set_tools(vec![Tool::new("f", "", parameters.clone()).unwrap()]);
            fixture.chat.tool_choice = random.pick(&[ToolChoice::Auto, ToolChoice::Required]);
            let (call, expected) = arguments.call(&mut random, template);
            let compiled = fixture.compile().unwrap();
            let read = compiled.read(compiled.tokenizer.encode_raw(&call).unwrap());
            assert_eq!(read.map(|reply| reply.calls), Some(vec![("f".into(), expected)]), "{call}\n{parameters}");
        }
    }
}

#[test]
fn any_allowed_tokens_lead_to_a_whole_call() {
    let mut random = Random(rng(16));
    for template in ["tagged", "keyed", "terse"] {
        let (parameters, _) = object(&mut random, 1, template == "tagged");
        let mut fixture = Fixture::new(Some(template));
        fixture.chat.set_tools(vec![Tool::new("f", "", parameters).unwrap()]);
        fixture.chat.tool_choice = ToolChoice::Named("f".into());
        fixture.chat.think = Some(false);
        let compiled = fixture.compile().unwrap();
        // An unconstrained string would seldom end by chance, so the closing tokens are preferred inside one.
        let closing = compiled.tokenizer.encode_raw(match template {
            "keyed" => "\n</parameter>",
            "terse" => "<|\"|>:",
            _ => "😀\"",
        });
        let mut closing = closing.unwrap().into_iter().cycle().peekable();
        let reply = compiled.decode_with(|matcher| {
            let allowed = Vec::from_iter((0..=STOP).filter(|&id| matcher.allows(id)));
            let next = closing.next_if(|&id| allowed.len() > 50 && matcher.allows(id));
            next.unwrap_or_else(|| random.pick(&allowed))
        });
        let [(_, arguments)] = &reply.unwrap().calls[..] else { panic!("not one call") };
        // JSON allows larger numbers than `Value` does.
        let error = serde_json::from_str::<Value>(arguments).err();
        assert!(error.is_none_or(|error| error.to_string().contains("out of range")), "{arguments}");
    }
}

#[test]
fn each_argument_comes_once_and_the_required_ones_must() {
    let mut random = Random(rng(0));
    let mut accepts = |compiled: &Compiled, template, keys: &[usize]| {
        let fields = keys.iter().map(|key| (format!("k{key}"), Sample::Literal("1")));
        let (call, _) = Sample::Object(fields.collect()).call(&mut random, template);
        compiled.read(compiled.tokenizer.encode_raw(&call).unwrap()).is_some()
    };
    for template in ["tagged", "keyed", "terse"] {
        // 70 keys need more bits than one rule parameter has.
        for last in [2, 69] {
            let properties = Value::from_iter((0..=last).map(|key| (format!("k{key}"), json!({"type": "integer"}))));
            let compiled = compile_strict_tool(Some(template), json!({"properties": properties, "required": ["k1"]}));
            assert!(accepts(&compiled, template, &[last, 1, 0]), "{template}");
            assert!(accepts(&compiled, template, &[1]), "{template}");
            assert!(!accepts(&compiled, template, &[last, 0]), "{template}");
            assert!(!accepts(&compiled, template, &[last, 1, last]), "{template}");
            assert!(!accepts(&compiled, template, &[1, 0, 1]), "{template}");
        }
    }
    let required = Vec::from_iter((0..50).map(|key| format!("k{key}")));
    let properties = Value::from_iter(required.iter().map(|key| (key, json!({"type": "integer"}))));
    let compiled = compile_strict_tool(Some("terse"), json!({"properties": properties, "required": required}));
    let keys = Vec::from_iter((0..50).rev());
    assert!(accepts(&compiled, "terse", &keys));
    assert!(!accepts(&compiled, "terse", &keys[1..]));
}

/// Checks each text both as an answer and as an argument.
fn assert_fits(schema: Value, valid: &[&str], invalid: &[&str]) {
    let mut fixture = Fixture::new(None);
    fixture.schema = Some(json!({"$defs": {"it": schema}, "$ref": "#/$defs/it"}));
    let answer = fixture.compile().unwrap();
    let call = compile_strict_tool(None, json!({"$defs": {"it": schema}, "properties": {"a": {"$ref": "#/$defs/it"}}}));
    for &text in valid.iter().chain(invalid) {
        let fits = valid.contains(&text);
        assert_eq!(answer.accepts(text), fits, "{text} for {schema}");
        assert_eq!(call.accepts(&tagged("f", &format!("{{\"a\": {text}}}"))), fits, "{text} for {schema}");
    }
}

#[test]
fn every_escape_stands_for_one_character() {
    let valid = [r#"{"\u4e1c\u4eac": "Malm\u00f6 \/ \ud83d\uDE00"}"#];
    assert_fits(json!({"type": "object"}), &valid, &[r#"{"a": "\ud83d"}"#, r#"{"a": "\ude00"}"#, r#"{"a": "\x41"}"#]);
    assert_fits(json!({"maxLength": 1}), &[r#""\ud83d\ude00""#, r#""\u0041""#], &[r#""\u0041\/""#]);
    assert_fits(
        json!({"enum": ["ö/😀", "ö"]}),
        &[r#""\u00F6\/\ud83d\ude00""#],
        &[r#""\u00f7""#, r#""ö/\ud83d\ude01""#],
    );
    assert_fits(
        json!({"pattern": "^\\p{Lu}[^/]$"}),
        &[r#""\ud801\udc000""#, r#""\u00d6\n""#],
        &[r#""\u00f6a""#, r#""A\/""#],
    );
    // An escape does not turn a listed key into another one.
    let open = json!({"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}});
    assert_fits(open, &[r#"{"a": null, "\u0062": 1}"#], &[r#"{"\u0061": 1}"#]);
}

#[test]
fn the_parts_of_a_schema_all_hold() {
    let tree = json!({"properties": {"next": {"$ref": "#/$defs/it"}, "no": false}, "type": "object"});
    assert_fits(tree, &[r#"{"next": {"next": {}}}"#], &[r#"{"next": 1}"#, r#"{"no": 1}"#]);
    let anchored = json!({"items": {"$ref": "#one"}, "$defs": {"a": {"$anchor": "one", "const": 1}}});
    assert_fits(anchored, &["[1, 1]"], &["[2]"]);
    let named = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$id": "https://mill.example/list#",
        "items": [{"$ref": "#/definitions/a%20b"}],
        "additionalItems": false,
        "definitions": {"a b": {"const": 1}},
    });
    let mut fixture = Fixture::new(None);
    fixture.schema = Some(named);
    let compiled = fixture.compile().unwrap();
    assert_eq!(["[1]", "[2]", "[1, 1]"].map(|text| compiled.accepts(text)), [true, false, false]);
    let both =
        json!({"allOf": [{"enum": ["a", "bb", "cc", 3]}, {"type": "string", "minLength": 2, "pattern": "[ab]"}]});
    assert_fits(both, &[r#""bb""#], &[r#""a""#, r#""cc""#, "3"]);
    let tuple =
        json!({"prefixItems": [{"const": 1}, {"const": 2}], "items": {"const": 3}, "minItems": 1, "maxItems": 4});
    assert_fits(tuple, &["[1]", "[1, 2]", "[1, 2, 3, 3]"], &["[]", "[2]", "[1, 3]", "[1, 2, 3, 3, 3]"]);
    assert_fits(json!({"prefixItems": [{}], "items": false}), &["[]", "[1]"], &["[1, 2]"]);
    let one_of_two = json!({
        "properties": {"a": {}, "b": {}, "c": {}},
        "required": ["c"],
        "additionalProperties": false,
        "minProperties": 2,
        "maxProperties": 2,
    });
    assert_fits(
        one_of_two,
        &[r#"{"a": 1, "c": 1}"#, r#"{"b": 1, "c": 1}"#],
        &[r#"{"c": 1}"#, r#"{"a": 1, "b": 1, "c": 1}"#],
    );
    let counted = json!({"required": ["a"], "minProperties": 2, "maxProperties": 3});
    assert_fits(counted, &[r#"{"a": 1, "x": 1, "y": 1}"#], &[r#"{"a": 1}"#, r#"{"a": 1, "x": 1, "y": 1, "z": 1}"#]);
}

#[test]
fn an_answer_keeps_its_order_and_writes_an_integer_as_digits() {
    let mut fixture = Fixture::new(None);
    fixture.schema = Some(json!({"properties": {"a": {"type": "integer"}, "b": {"type": "number", "maximum": 1}}}));
    let compiled = fixture.compile().unwrap();
    let replies = [r#"{"a": 1, "b": 3e-4}"#, r#"{"b": 1}"#, r#"{"b": 1, "a": 1}"#, r#"{"a": 1.0}"#];
    assert_eq!(replies.map(|reply| compiled.accepts(reply)), [true, true, false, false]);
}

#[test]
fn a_number_has_at_most_32_digits() {
    let digits = |count| "7".repeat(count);
    for schema in [json!({"type": "integer"}), json!({"type": "number", "minimum": 1}), json!({})] {
        assert_fits(schema, &[&digits(32)], &[&digits(33)]);
    }
    let [long, longer] = [31, 32].map(|count| format!("-0.{}", digits(count)));
    assert_fits(json!({"type": "number", "minimum": -1}), &[&long], &[&longer]);
    assert_fits(json!({"type": "integer", "multipleOf": 7}), &[&digits(18)], &[&digits(33)]);
}

#[test]
fn bounds_hold_as_floats_compare_in_any_spelling() {
    let magnitudes = [
        "0", "0.0", "0.049", "0.05", "0.0500", "0.051", "5e-2", "4.9E-2", "5.1e-02", "1", "1e-9", "9.99", "1.2e2",
        "120", "120.0", "120.01", "119", "1.21e+2", "1e3", "1e30", "2e30",
    ];
    for schema in [
        json!({"minimum": 0.05, "maximum": 120}),
        json!({"exclusiveMinimum": -120, "exclusiveMaximum": -0.05}),
        json!({"exclusiveMinimum": 0, "maximum": 1e30}),
        json!({"minimum": -1, "maximum": 0}),
    ] {
        let mut fixture = Fixture::new(None);
        fixture.schema = Some(schema.clone());
        let compiled = fixture.compile().unwrap();
        for text in magnitudes.iter().flat_map(|text| [text.to_string(), format!("-{text}")]) {
            let number: f64 = text.parse().unwrap();
            let holds = |(keyword, bound): (&String, &Value)| match (keyword.as_str(), bound.as_f64().unwrap()) {
                ("minimum", bound) => number >= bound,
                ("maximum", bound) => number <= bound,
                ("exclusiveMinimum", bound) => number > bound,
                (_, bound) => number < bound,
            };
            assert_eq!(compiled.accepts(&text), schema.as_object().unwrap().iter().all(holds), "{text} for {schema}");
        }
    }
    assert_fits(json!({"type": "integer", "maximum": u64::MAX}), &["18446744073709551615"], &["18446744073709551616"]);
}

#[test]
fn a_keyed_boolean_may_be_written_as_the_template_does() {
    let template = std::fs::read_to_string(format!("{FIXTURES}/templates/keyed.jinja")).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, template.replace("value is string", "value is string or value is boolean")).unwrap();
    let mut fixture = Fixture::of("qwen3", Some(file.path().into()));
    fixture.chat = with_argument_schema(None, json!({"type": "boolean"})).chat;
    let compiled = fixture.compile().unwrap();
    let read = ["True", "False", "true"].map(|text| compiled.argument(Some("keyed"), text));
    assert_eq!(read, [true, false, true].map(|value| Some(value.into())));
}
