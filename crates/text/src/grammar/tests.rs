//! Feeds scripted replies through a grammar and the detokenizer, as if a model had written them.

mod sizes;
mod spellings;
mod triggers;

use std::path::PathBuf;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use super::*;
use crate::{
    AnswerFormat, Chat, Detokenizer, Message, PreparedPrompt, Prompt, ReplyStart, TextProcessor, Tool, ToolChoice,
    tools::{CallSyntax, ToolCallFormat},
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");
/// It stands for the stop token, and is past the vocabulary of every tiny model.
const STOP: u32 = 512;

struct Script {
    tokenizer: TextProcessor,
    compiler: GrammarCompiler,
    chat: Chat,
    schema: Option<Value>,
}

/// The reasoning, the text, and each call's name and arguments.
type Parsed = (String, String, Vec<(String, Value)>);

fn parsed_as(reasoning: &str, text: &str, calls: &[(&str, Value)]) -> Option<Parsed> {
    Some((reasoning.into(), text.into(), calls.iter().map(|(name, value)| (name.to_string(), value.clone())).collect()))
}

impl Script {
    fn new(template: Option<&str>) -> Self {
        Self::of("qwen3", template.map(|name| format!("{FIXTURES}/templates/{name}.jinja").into()))
    }

    fn of(model: &str, chat_template: Option<PathBuf>) -> Self {
        let tokenizer = TextProcessor::open(format!("{FIXTURES}/tiny/{model}"), chat_template.as_deref()).unwrap();
        let compiler = GrammarCompiler::new((0..512).map(|id| tokenizer.reply_bytes(id, true)).collect()).unwrap();
        Self { tokenizer, compiler, chat: Chat::new(vec![Message::user("Go")]), schema: None }
    }

    fn with_tools(template: Option<&str>) -> Self {
        let properties = json!({"port": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}, "unit": {"type": "string", "enum": ["m", "ft"]}});
        let tide = Tool::new("tide", "", json!({"type": "object", "properties": properties, "required": ["port"]}));
        let mut script = Self::new(template);
        script.chat.set_tools(vec![tide.unwrap(), Tool::new("tides", "", Value::Null).unwrap()]);
        script
    }

    fn start(&self) -> Result<Started> {
        let prompt = Prompt::from(self.chat.clone());
        let answer = if self.schema.is_some() { AnswerFormat::Json } else { AnswerFormat::Text };
        let PreparedPrompt { reply_start, may_think, call_format, .. } =
            self.tokenizer.prepare(&prompt, answer, None)?;
        let constraints = ReplyConstraints {
            reply_start,
            may_think,
            tags: self.tokenizer.reasoning_tags(),
            schema: self.schema.as_ref(),
            call_format: call_format.as_ref(),
        };
        let matcher = self.compiler.compile(&constraints, &[STOP])?;
        Ok(Started { tokenizer: self.tokenizer.clone(), matcher, reply_start, call_format })
    }

    fn say(&self, reply: &str) -> Option<Parsed> {
        self.start().unwrap().say(reply)
    }
}

/// A request with its grammar compiled.
struct Started {
    tokenizer: TextProcessor,
    matcher: GrammarMatcher,
    reply_start: ReplyStart,
    call_format: Option<ToolCallFormat>,
}

#[derive(Debug, Default, PartialEq)]
struct Streamed {
    reasoning: String,
    text: String,
    /// Each call's name and arguments.
    calls: Vec<(String, String)>,
}

impl Started {
    /// `next` picks each token, until it gives the stop token. There is no result if one is not allowed.
    fn follow(&self, mut next: impl FnMut(&GrammarMatcher) -> u32) -> Option<Streamed> {
        let mut matcher = self.matcher.clone();
        let mut detokenizer =
            Detokenizer::new(&self.tokenizer, Vec::new(), self.reply_start).constrained(self.call_format.clone());
        let mut reply = Streamed::default();
        loop {
            let id = Some(next(&matcher)).filter(|&id| matcher.allows(id))?;
            let token = detokenizer.push(id, id != STOP, id == STOP);
            reply.reasoning += &token.reasoning;
            reply.text += &token.text;
            for (index, part) in token.tool_calls {
                let is_new = index == reply.calls.len();
                assert_eq!((is_new, is_new), (part.id.len() == 9, !part.name.is_empty()));
                reply.calls.extend(is_new.then(|| (part.name, String::new())));
                reply.calls[index].1 += &part.arguments;
            }
            if id == STOP {
                return Some(reply);
            }
            matcher.accept(id).unwrap_or_else(|error| panic!("{error} after {reply:?}"));
        }
    }

    fn read(&self, ids: Vec<u32>) -> Option<Streamed> {
        let mut ids = ids.into_iter();
        self.follow(|_| ids.next().unwrap_or(STOP))
    }

    fn passes(&self, reply: &str) -> bool {
        self.read(self.tokenizer.encode_raw(reply).unwrap()).is_some()
    }

    /// The reply is tried in its usual tokens and a character at a time, which must agree.
    fn say(&self, reply: &str) -> Option<Parsed> {
        let encode = |text: &str| self.tokenizer.encode_raw(text).unwrap();
        let usual = self.read(encode(reply));
        assert_eq!(usual, self.read(reply.chars().flat_map(|letter| encode(&letter.to_string())).collect()), "{reply}");
        let Streamed { reasoning, text, calls } = usual?;
        let calls = calls.into_iter().map(|(name, text)| (name, serde_json::from_str(&text).expect(&text)));
        Some((reasoning, text, calls.collect()))
    }
}

fn tagged(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn two_calls_are_read_in_every_syntax() {
    let arguments = r#"{"port": "a}\"</tool_call>é", "days": [1, -20]}"#;
    let text = "a}\"</tool_call>é";
    let keyed = format!(
        "<tool_call>\n<function=tide>\n<parameter=port>\n{text}\n</parameter>\n<parameter=days>\n[1, -20]\n</parameter>\n\
         </function>\n</tool_call>\n<tool_call>\n<function=tides>\n</function>\n</tool_call>"
    );
    let both = format!("{}\n{}", tagged("tide", arguments), tagged("tides", "{}"));
    let marked = format!("<|audio_start|>tide<|audio_end|>{arguments}<|audio_start|>tides<|audio_end|>{{}}");
    let calls = [("tide", json!({"port": text, "days": [1, -20]})), ("tides", json!({}))];
    for (template, reply) in
        [(None, &both), (Some("tagged"), &both), (Some("keyed"), &keyed), (Some("marked"), &marked)]
    {
        let mut script = Script::with_tools(template);
        assert_eq!(script.say(reply), parsed_as("", "", &calls), "{template:?}");
        assert_eq!(
            script.say(&format!("<think>Hmm.</think>\n\nI < 2.\n\n{reply}")),
            parsed_as("Hmm.", "I < 2.", &calls)
        );
        assert_eq!(script.say("No <tool needed \n"), parsed_as("", "No <tool needed \n", &[]));
        assert_eq!(script.say(&reply.replace("tides", "tidy")), None);
        assert_eq!(script.say(&reply.replace("-20", "2.5")), None);
        assert_eq!(script.say(&reply[..reply.len() - 1]), None);
        script.chat.single_tool_call = true;
        assert_eq!(script.say(reply), None);
    }
}

#[test]
fn gemma_4_thinks_and_calls_in_its_own_notation() {
    let mut script = Script::of("gemma4", Some(format!("{FIXTURES}/templates/terse.jinja").into()));
    let stop = json!({"type": "object", "properties": {"port": {"type": "string", "minLength": 1, "maxLength": 9}, "hours": {"type": ["number", "null"], "minimum": 0}}, "required": ["port"]});
    let properties = json!({"stops": {"type": "array", "items": stop, "minItems": 1, "maxItems": 2}, "Notes": {"type": "object"}, "by": {"enum": ["sea", 1]}});
    script.chat.set_tools(vec![
        Tool::new("plan", "", json!({"properties": properties, "required": ["stops"]})).unwrap(),
        Tool::new("rest", "", Value::Null).unwrap(),
    ]);
    let call = "<|tool_call>call:plan{by:'sea',Notes:{a:[true,{},'<|'],b-c:null},stops:[{hours:1.5,port:'B:\",}\né'},{port:'x'}]}<tool_call|>";
    let say = |reply: &str| script.say(&reply.replace('\'', "<|\"|>"));
    let plan = json!({"by": "sea", "Notes": {"a": [true, {}, "<|"], "b-c": null}, "stops": [{"hours": 1.5, "port": "B:\",}\né"}, {"port": "x"}]});
    assert_eq!(
        say(&format!("<|channel>thought\nHmm.<channel|>Well.{call}<|tool_call>call:rest{{}}<tool_call|>")),
        parsed_as("Hmm.", "Well.", &[("plan", plan), ("rest", json!({}))])
    );
    for (right, wrong) in [
        ("'sea'", "'air'"),
        ("1.5", "-1"),
        ("'x'", "''"),
        ("'x'", "'0123456789'"),
        ("{port:'x'}", "{}"),
        ("}]", "},{port:'y'}]"),
    ] {
        assert_eq!(say(&call.replace(right, wrong)), None, "{wrong}");
    }
}

#[test]
fn a_model_may_write_its_own_ids() {
    let reply = r#"[TOOL_CALLS][{"name": "tides", "arguments": {}, "id": "abc123XYZ"}, {"name": "tide", "arguments": {"port": "A"}, "id": "987654321"}]"#;
    let script = Script::with_tools(Some("listed"));
    assert_eq!(script.say(reply), parsed_as("", "", &[("tides", json!({})), ("tide", json!({"port": "A"}))]));
    assert_eq!(script.say(&reply.replace("XYZ", "X")), None);
}

#[test]
fn a_bare_call_counts_only_at_the_start() {
    let script = Script::with_tools(Some("bare"));
    let call = r#"{"name": "tide", "parameters": {"port": "Brest"}}"#;
    assert_eq!(script.say(call), parsed_as("", "", &[("tide", json!({"port": "Brest"}))]));
    for text in [&format!("Write {call}"), r#"{"nation": 1}"#, "{"] {
        assert_eq!(script.say(text), parsed_as("", text, &[]));
    }
    assert_eq!(script.say(&call.repeat(2)), None);
}

#[test]
fn each_choice_is_enforced() {
    let mut script = Script::with_tools(None);
    let call = tagged("tides", "{}");
    let choices =
        [ToolChoice::None, ToolChoice::Required, ToolChoice::Named("tides".into()), ToolChoice::Named("tide".into())];
    let allowed = choices.map(|choice| {
        script.chat.tool_choice = choice;
        ["Hello", "", &call, &format!("{call}\n{call}")].map(|reply| u8::from(script.say(reply).is_some()))
    });
    assert_eq!(allowed, [[1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0]]);
}

#[test]
fn a_schema_and_tools_leave_the_choice_to_the_model() {
    for template in [None, Some("bare")] {
        let mut script = Script::with_tools(template);
        let answer = r#"{"name": "<tool_call>"}"#;
        script.schema = Some(json!({"type": "object"}));
        assert_eq!(script.say(answer), parsed_as("", answer, &[]));
        assert_eq!(script.say(&tagged("tides", "{}")), parsed_as("", "", &[("tides", json!({}))]));
        assert_eq!(script.say("Hello"), None);
    }
}

#[test]
fn the_thought_is_free_and_the_schema_starts_after_it() {
    let mut script = Script::new(None);
    script.schema = Some(json!({"enum": [1, 22]}));
    assert_eq!(script.say("<think>\nNot { JSON\n</think>\n\n22"), parsed_as("Not { JSON", "22", &[]));
    assert_eq!(script.say("1"), parsed_as("", "1", &[]));
    assert_eq!([script.say("<think>no answer"), script.say("<think></think>3")], [None, None]);
    script.chat.think = Some(true);
    assert_eq!([script.say("3</think>1"), script.say("1")], [parsed_as("3", "1", &[]), None]);
    script.chat.think = Some(false);
    assert_eq!(script.say("<think></think>1"), None);
}

#[test]
fn white_space_is_bounded_and_objects_gain_no_keys() {
    let mut script = Script::new(None);
    script.schema = Some(json!({"type": "object", "properties": {"a": {"type": "array"}}}));
    assert!(script.say("{\n    \"a\": [\n        1\n    ]\n}").is_some());
    for reply in ["{\n\n}", "{  }", &format!("{{\n{}}}", " ".repeat(25)), "\n\n\n\n{}", "{}\n\n", r#"{"b": 1}"#] {
        assert_eq!(script.say(reply), None, "{reply:?}");
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_by_keyword() {
    let chain = |len: usize| {
        (0..len)
            .map(|at| (format!("d{at}"), json!({"items": {"$ref": format!("#/$defs/d{}", (at + 1) % len)}})))
            .collect::<Value>()
    };
    let mut script = Script::new(None);
    for (schema, keyword) in [
        (json!({"properties": {"a": {"type": "array", "uniqueItems": true}}}), "uniqueItems"),
        (json!({"not": {"type": "string"}, "x-guidance": {"lenient": true}}), "`not`"),
        (json!({"dependencies": {"a": ["b"]}}), "dependencies"),
        (json!({"oneOf": [{"type": "integer"}, {"minimum": 2}]}), "oneOf"),
        (json!({"type": "string", "pattern": "(?=a)b"}), "pattern"),
        (json!({"type": "string", "format": "colour"}), "format"),
        (json!({"type": "object", "patternProperties": {"^a": {}, "^ab": {}}}), "`patternProperties`"),
        (json!({"$ref": "#/$defs/gone"}), "$ref"),
        (json!({"$ref": "other.json"}), "$ref"),
        (json!({"type": "integer", "minimum": 3, "maximum": 2}), "minimum"),
        (json!({"type": "array", "minItems": 1e9}), "minItems"),
        (json!({"type": "text"}), "type"),
        (json!({"enum": "é".repeat(99)}), "enum"),
        (json!({"$ref": "#/$defs/d0", "$defs": chain(1024)}), "$ref"),
    ] {
        script.schema = Some(schema);
        let refusal = script.start().err().expect(keyword);
        assert!(
            refusal.kind() == tokenmill_core::ErrorKind::InvalidInput && refusal.to_string().contains(keyword),
            "{keyword}: {refusal}"
        );
    }
    for schema in [
        json!({"$ref": "#/$defs/d0", "$defs": chain(1023)}),
        json!({"type": "array", "maxItems": i32::MAX, "uniqueItems": false, "deprecated": true, "items": null}),
        json!({"properties": {"not": {"enum": [{"if": 1}]}}}),
    ] {
        script.schema = Some(schema);
        assert_eq!(script.say("[]"), parsed_as("", "[]", &[]));
    }
}

#[test]
fn a_wrapped_schema_is_unwrapped_and_an_example_is_refused() {
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
    let named = json!({"name": "t", "description": "", "strict": true, "schema": schema});
    let format = json!({"type": "json_schema", "json_schema": named});
    let flat = json!({"type": "json_schema", "name": "t", "schema": schema});
    let mut script = Script::new(None);
    for wrapped in [json!({"response_format": format}), json!({"format": flat}), format, flat, named.clone()] {
        assert_eq!(Tool::new("f", "", wrapped.clone()).unwrap().parameters(), &schema);
        script.schema = Some(wrapped);
        let started = script.start().unwrap();
        assert_eq!([r#"{"a": 1}"#, "{}"].map(|reply| started.passes(reply)), [true, false]);
    }
    assert_eq!(Tool::from_json(named).unwrap().parameters(), &schema);

    for example in [
        json!({"category": "string"}),
        json!({"title": "string", "category": null}),
        json!({"category": {"type": "string"}}),
        json!({"name": "t", "schema": {"category": "string"}}),
    ] {
        assert!(Tool::new("f", "", example.clone()).is_err_and(|error| error.to_string().contains("\"category\"")));
        script.schema = Some(example);
        assert!(script.start().is_err_and(|error| error.to_string().contains("\"category\" is no keyword")));
    }
    script.schema = Some(json!({"properties": {"a": {"category": "string"}}}));
    assert!(script.start().is_err_and(|error| error.to_string().contains("\"category\" but no keyword")));
    for any in [json!({}), json!({"description": "Any"}), json!({"properties": {"schema": {"nullable": true}}})] {
        script.schema = Some(any);
        assert!(script.start().unwrap().passes(r#"{"schema": 1}"#));
    }
}

#[test]
fn a_tool_is_held_to_all_of_its_schema_if_it_is_strict_or_must_be_called() {
    let refused = |strict: Value, choice: ToolChoice| {
        let mut script = Script::new(None);
        let parameters = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
        script.chat.set_tools(vec![
            Tool::from_json(json!({"name": "f", "parameters": parameters, "strict": strict})).unwrap(),
        ]);
        script.chat.tool_choice = choice;
        script.start().is_err_and(|error| {
            error.to_string().contains("`tools[0]` (f) cannot be enforced (the keyword `uniqueItems`")
        })
    };
    assert!(refused(true.into(), ToolChoice::Auto) && refused(Value::Null, ToolChoice::Required));
    assert!(!refused(Value::Null, ToolChoice::Auto) && !refused(false.into(), ToolChoice::Required));
}

/// One tool, `f`, which must be given an `a` of this schema.
fn taking(template: Option<&str>, schema: Value) -> Script {
    let mut script = Script::new(template);
    script.chat.set_tools(vec![Tool::new("f", "", json!({"properties": {"a": schema}, "required": ["a"]})).unwrap()]);
    script
}

impl Started {
    /// The `a` of a call in the syntax of `template`, in which it is spelled as `value`.
    fn argument(&self, template: Option<&str>, value: &str) -> Option<Value> {
        let reply = match template {
            Some("keyed") => {
                format!("<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>")
            }
            Some("terse") => format!("<|tool_call>call:f{{a:<|\"|>{value}<|\"|>}}<tool_call|>"),
            _ => tagged("f", &format!("{{\"a\": {value}}}")),
        };
        Some(self.say(&reply)?.2.first()?.1["a"].clone())
    }
}

#[test]
fn a_bare_string_has_the_length_that_is_asked_for() {
    for (template, end) in [(Some("keyed"), "\n</parameter>"), (Some("terse"), "<|\"|>")] {
        for (min_count, max_count) in
            [(0, Some(3)), (0, Some(100_000)), (1, None), (1, Some(5000)), (3, Some(4)), (1, Some(1)), (150, Some(200))]
        {
            let script = taking(template, json!({"type": "string", "minLength": min_count, "maxLength": max_count}))
                .start()
                .unwrap();
            for len in [0, 1, 2, 3, 4, 5, 6, 7, 149, 150, 151, 200, 201] {
                let text = String::from_iter("<é\n</".chars().cycle().take(len));
                let fits = (min_count..=max_count.unwrap_or(len)).contains(&len);
                assert_eq!(
                    script.argument(template, &text),
                    fits.then(|| text.into()),
                    "{template:?} {min_count} {len}"
                );
            }
            // A string cannot reach its length by holding the marker.
            assert_eq!(script.argument(template, &format!("{}{end}b", "a".repeat(min_count.max(1) - 1))), None);
        }
        let script = taking(template, json!({"type": "string", "minLength": 600})).start().unwrap();
        let [short, long] = [599, 600].map(|len| Value::from("a".repeat(len)));
        assert_eq!([&short, &long].map(|text| script.argument(None, &text.to_string())), [None, Some(long)]);
    }
}

/// A list of lists, and so on, of integers. `kind` is the type of each list.
fn lists(depth: u64, kind: &Value) -> Value {
    (0..depth).fold(json!({"type": "integer"}), |items, _| json!({"type": kind, "items": items}))
}

#[test]
fn a_schema_may_be_nested_128_deep() {
    let [deepest, deeper] = [128, 129].map(|depth| schema::prepare(&lists(depth, &"array".into()), "it", false));
    assert!(deepest.is_ok() && deeper.is_err_and(|error| error.to_string().contains("more than 128 deep")));
}

#[test]
fn past_the_limits_of_its_own_syntax_a_model_gets_the_built_in_one() {
    let check = |template, limit: u64, schema: &dyn Fn(u64) -> Value| {
        let is_built_in = [limit, limit + 1].map(|number| {
            let Script { tokenizer, chat, .. } = taking(Some(template), schema(number));
            *tokenizer.prepare(&chat.into(), AnswerFormat::Text, None).unwrap().call_format.unwrap().syntax
                == CallSyntax::built_in()
        });
        assert_eq!(is_built_in, [false, true], "{template}: {}", schema(limit));
    };
    let text =
        |min_count: u64, max_count: u64| json!({"type": "string", "minLength": min_count, "maxLength": max_count});
    for template in ["keyed", "terse"] {
        check(template, 512, &|len| text(len, 999));
        check(template, 512, &|len| json!({"anyOf": [text(300, 999), text(len - 300, 999)]}));
        check(template, 100_000, &|len| text(0, len));
    }
    check("terse", 1000, &|len| json!({"type": "array", "minItems": len}));
    check("terse", 1000, &|len| json!({"type": "array", "maxItems": len}));
    check("terse", 16, &|levels| lists(levels - 1, &"array".into()));
}

#[test]
fn a_type_that_is_listed_twice_counts_once() {
    let grammar = |kind: Value| {
        let Script { tokenizer, chat, .. } = taking(Some("terse"), lists(3, &kind));
        let PreparedPrompt { reply_start, may_think, call_format, .. } =
            tokenizer.prepare(&chat.into(), AnswerFormat::Text, None).unwrap();
        let constraints = ReplyConstraints {
            reply_start,
            may_think,
            tags: tokenizer.reasoning_tags(),
            schema: None,
            call_format: call_format.as_ref(),
        };
        constraints.write(&mut Schemas::new(&mut |schema| schema)).unwrap()
    };
    assert_eq!(grammar(json!(["array", "array"])), grammar("array".into()));
}

#[test]
fn many_lengths_can_be_asked_for_at_once() {
    for (template, count, min_count) in
        [("keyed", 1, 512), ("keyed", 512, 1), ("terse", 16, 32), ("keyed", 99, 32), ("keyed", 99, 0)]
    {
        let text = |at| json!({"type": "string", "minLength": min_count, "maxLength": 3000 + at});
        let properties = Vec::from_iter((0..count).map(|at| (format!("a{at}"), text(at))));
        let tool = |(index, some): (usize, &[(String, Value)])| {
            Tool::new(&format!("f{index}"), "", json!({"properties": Value::from_iter(some.to_vec())})).unwrap()
        };
        let mut script = Script::new(Some(template));
        script.chat.set_tools(properties.chunks(32).enumerate().map(tool).collect());
        script.chat.tool_choice = ToolChoice::Required;
        script.start().unwrap();
    }
}

#[test]
fn a_bare_string_has_the_format_that_is_asked_for() {
    for (format, right, wrong) in [
        ("date", "2024-12-31", "2024-11-31"),
        ("time", "23:59:60.5+01:00", "24:00:00Z"),
        ("date-time", "2024-02-29T08:15:00Z", "2024-02-30T08:15:00Z"),
        ("duration", "P1Y2MT3H", "P1H"),
        ("email", "a.b+c/d@mill.example", "a..b@mill.example"),
        ("hostname", "old-mill.example", "-mill.example"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "2001::db8::1"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://me@mill.example:8/a%20b/?c=/d#e", "mill.example/a b"),
    ] {
        for template in [Some("keyed"), Some("terse")] {
            let script = taking(template, json!({"type": "string", "format": format})).start().unwrap();
            assert_eq!(
                [right, wrong].map(|text| script.argument(template, text)),
                [Some(right.into()), None],
                "{format}"
            );
        }
    }
}

#[test]
fn a_keyed_argument_can_be_each_of_its_types() {
    let keyed = Some("keyed");
    let none = json!({"type": "null"});
    for (schema, cases) in [
        (json!({"type": ["string", "null"]}), json!({"null": [null], "nullify": ["nullify"], "nu": ["nu"], "": [""]})),
        (json!({"type": "string"}), json!({"null": ["null"]})),
        (json!({"type": ["string", "null"], "enum": ["n", null]}), json!({"null": [null], "n": ["n"], "m": []})),
        (
            json!({"anyOf": [{"type": "string", "minLength": 5}, none]}),
            json!({"null": [null], "nulls": ["nulls"], "nul": []}),
        ),
        (json!({"anyOf": [{"type": "integer"}, none], "default": null}), json!({"null": [null], "7": [7], "x": []})),
        (json!({"type": ["array", "boolean"]}), json!({"[1]": [[1]], "true": [true], "null": []})),
    ] {
        let script = taking(keyed, schema).start().unwrap();
        for (text, value) in cases.as_object().unwrap() {
            assert_eq!(script.argument(keyed, text).as_ref(), value.get(0), "{text}");
        }
    }
    // Only JSON tells these apart.
    let script = taking(keyed, json!({"type": "string, integer"})).start().unwrap();
    assert_eq!(
        ["7", "\"7\"", "true"].map(|text| script.argument(None, text)),
        [Some(7.into()), Some("7".into()), None]
    );
}

#[test]
#[ignore = "reads outside files"]
fn null_is_read_as_qwen_3_5_writes_it() {
    let template = PathBuf::from(std::env::var_os("TOKENMILL_FIXTURES").unwrap()).join("templates/Qwen3.5-4B.jinja");
    for kind in ["string", "integer"] {
        let mut script = Script::of("qwen3", Some(template.clone()));
        (script.chat, script.chat.think) = (taking(None, json!({"type": [kind, "null"]})).chat, Some(false));
        assert_eq!(
            ["None", "null"].map(|text| script.start().unwrap().argument(Some("keyed"), text)),
            [Some(Value::Null), Some(Value::Null)]
        );
    }
}

#[test]
fn properties_that_are_not_listed_can_be_asked_for() {
    for template in ["keyed", "terse"] {
        let mut script = Script::new(Some(template));
        let parameters = json!({"properties": {"a": {"type": "integer"}}, "additionalProperties": {"type": "boolean"}});
        script.chat.set_tools(vec![Tool::new("f", "", parameters).unwrap()]);
        script.chat.tool_choice = ToolChoice::Required;
        assert_eq!(
            script.say(&tagged("f", r#"{"a": 1, "b": true}"#)),
            parsed_as("", "", &[("f", json!({"a": 1, "b": true}))])
        );
        assert_eq!(script.say(&tagged("f", r#"{"a": 1, "b": 2}"#)), None);
    }
}

#[test]
fn a_lenient_tool_loses_only_what_cannot_be_enforced() {
    let overlapping = json!({"^a": {"type": "string"}, "^ab": {"type": "string"}});
    for (schema, right, wrong) in [
        (json!({"type": "string", "pattern": "^(?!x)", "maxLength": 2}), r#""x""#, r#""xyz""#),
        (json!({"type": "array", "items": {"pattern": "\\bx", "type": "string"}}), r#"["y"]"#, "[1]"),
        (json!({"type": "array", "items": {"$ref": "other.json#/x"}}), "[1]", "1"),
        (json!({"type": "array", "items": {"$ref": "#/$defs/gone"}}), "[1]", "1"),
        (
            json!({"type": "object", "patternProperties": overlapping, "additionalProperties": false}),
            r#"{"ab": "c"}"#,
            "1",
        ),
        (json!({"type": "string", "enum": []}), r#""x""#, "1"),
        (json!({"type": "text", "enum": ["x"]}), r#""x""#, "1"),
        (json!({"type": "integer", "minimum": 3, "maximum": 2}), "4", "1"),
        (json!({"type": "integer", "minimum": 1e30}), "4", "1.5"),
        (json!({"type": "array", "minItems": 1e9, "required": true}), "[]", "1"),
        (json!({"allOf": [{"type": "integer"}, {"type": "string"}]}), "1", "x"),
    ] {
        let mut script = taking(None, schema.clone());
        let started = script.start().unwrap();
        assert_eq!([right, wrong].map(|text| started.argument(None, text)), [right.parse().ok(), None], "{schema}");
        for template in ["keyed", "terse"] {
            taking(Some(template), schema.clone()).start().unwrap();
        }
        script.chat.tool_choice = ToolChoice::Required;
        assert!(script.start().is_err_and(|error| error.to_string().contains("`tools[0]`")), "{schema}");
    }
    let script = taking(Some("keyed"), json!({"type": "STRING", "format": "path", "enum": []})).start().unwrap();
    assert_eq!(script.argument(Some("keyed"), "x"), Some("x".into()));
    Tool::new("f", "", json!({"type": "OBJECT"})).unwrap();
}

#[test]
fn the_widest_bounds_are_enforced() {
    let mut script = Script::new(None);
    for (schema, right, wrong) in [
        (
            json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
            "-9000000000000000000",
            "9223372036854775808",
        ),
        (json!({"type": "integer", "minimum": i64::MIN}), "7", "-9223372036854775809"),
        (json!({"type": "integer", "minimum": 0, "maximum": u64::MAX}), "1700000000000000000", "-1"),
        (json!({"type": "number", "maximum": f64::MAX}), "-2.5", "1e999"),
        (json!({"type": "number", "exclusiveMinimum": f64::MIN, "maximum": 1}), "-2.5", "2"),
    ] {
        script.schema = Some(schema);
        assert_eq!([script.say(right), script.say(wrong)], [parsed_as("", right, &[]), None]);
    }
    script.schema = Some(json!({"type": "integer", "minimum": 1e19, "maximum": 1e20}));
    assert!(script.start().is_err_and(|error| error.to_string().contains("`minimum` is beyond")));
}

proptest! {
    #![proptest_config(Config { cases: 8, rng_seed: RngSeed::Fixed(5), failure_persistence: None, max_shrink_iters: 0, ..Config::default() })]

    #[test]
    fn any_allowed_tokens_make_valid_calls(mut picks in prop::collection::vec(0..512u32, 64)) {
        for template in [None, Some("bare"), Some("marked"), Some("keyed"), Some("terse")] {
            let mut script = Script::new(template);
            let properties = json!({"a": {"type": "integer", "minimum": -9, "maximum": 99}, "ab": {"type": "string", "enum": ["x", "xy"]}, "b": {"type": "boolean"}});
            script.chat.set_tools(vec![Tool::new("f", "", json!({"properties": properties, "required": ["ab"]})).unwrap(), Tool::new("fg", "", json!({})).unwrap()]);
            (script.chat.tool_choice, script.chat.think) = (ToolChoice::Required, Some(false));
            let Streamed { text, calls, .. } = script.start().unwrap().follow(|matcher| {
                let allowed: Vec<u32> = (0..=STOP).filter(|&id| matcher.allows(id)).collect();
                picks.rotate_left(1);
                picks[0] += 1;
                allowed[picks[0] as usize % allowed.len()]
            }).unwrap();
            prop_assert!(text.is_empty() && !calls.is_empty());
            for (name, arguments) in calls {
                let arguments: Value = serde_json::from_str(&arguments).unwrap();
                let is_valid = |(key, value): (&String, &Value)| match &**key {
                    "a" => value.as_f64().is_some_and(|number| number.fract() == 0.0 && (-9.0..100.0).contains(&number)),
                    "ab" => value == "x" || value == "xy",
                    other => other == "b" && value.is_boolean(),
                };
                let fits = if name == "f" { arguments.get("ab").is_some() && arguments.as_object().unwrap().iter().all(is_valid) } else { arguments == json!({}) };
                prop_assert!(fits, "{name} {arguments}");
            }
        }
    }
}

#[test]
#[ignore = "reads outside files"]
fn calls_are_read_as_published_templates_write_them() {
    // These show the model no tools, no calls or no results, or delimit a call differently from an answer.
    let built_in =
        ["Cohere", "SmolLM3", "K2-Thinking", "LFM2", "Miro", "R1-Distill", "gemma-2", "rwkv", "functionary", "Phi"];
    let folder = PathBuf::from(std::env::var_os("TOKENMILL_FIXTURES").unwrap()).join("templates");
    let expected: Value = serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let mut native = 0;
    for (name, prompts) in expected["prompts"].as_object().unwrap() {
        let mut script = Script::of("llama", Some(folder.join(name)));
        script.chat.set_tools(Tool::list(expected["conversations"]["tool_result"]["tools"].clone()).unwrap());
        script.chat.think = Some(false);
        let prompt = script.chat.clone().into();
        assert!(script.tokenizer.render_for(&prompt, AnswerFormat::Text).expect(name).contains("High tide"), "{name}");
        let syntax = script.tokenizer.prepare(&prompt, AnswerFormat::Text, None).unwrap().call_format.unwrap().syntax;
        let call = match prompts["tool_result"].as_str() {
            _ if built_in.iter().any(|known| name.contains(known)) => tagged("tide", r#"{"port": "Brest"}"#),
            None => continue,
            // The call is cut out of what Transformers rendered.
            Some(rendered) => {
                let turn = rendered.rsplit_once("Tide in Brest?").unwrap().1;
                let turn = &turn[turn.find(&syntax.open).expect(name)..];
                let value_end = turn.find("Brest\"}").map_or(0, |at| at + "Brest\"}".len());
                native += 1;
                turn[..value_end + turn[value_end..].find(&syntax.close).expect(name) + syntax.close.len()].to_owned()
            }
        };
        assert_eq!(script.say(&call), parsed_as("", "", &[("tide", json!({"port": "Brest"}))]), "{name}: {call}");
    }
    assert_eq!(native, 23);
}
