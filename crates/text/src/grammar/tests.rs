//! Feeds scripted replies through a grammar and the detokenizer, as if a model had written them.

mod generated_schemas;
mod harmony;
mod known_syntaxes;
mod sizes;
mod spellings;
mod triggers;
mod user_grammars;

use std::path::PathBuf;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use super::*;
use crate::{
    AnswerFormat, Chat, Detokenizer, Grammar, Message, PreparedPrompt, Prompt, ReplyStart, TextProcessor, Tool,
    ToolCall, ToolChoice, reply_message,
    tools::{CallSyntax, ToolCallFormat},
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");

/// The id of the stop token. It is past the vocabulary of every tiny model.
const STOP: u32 = 512;

/// A request that has yet to be compiled, and the model's text processing.
struct Fixture {
    tokenizer: TextProcessor,
    compiler: GrammarCompiler,
    chat: Chat,
    schema: Option<Value>,
    grammar: Option<Grammar>,
}

/// A complete reply, with the arguments of its calls parsed.
#[derive(Debug, PartialEq)]
struct Parsed {
    reasoning: String,
    text: String,
    /// Each call's name and arguments.
    calls: Vec<(String, Value)>,
}

fn parsed_as(reasoning: &str, text: &str, calls: &[(&str, Value)]) -> Option<Parsed> {
    let calls = calls.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect();
    Some(Parsed { reasoning: reasoning.into(), text: text.into(), calls })
}

impl Fixture {
    fn new(template: Option<&str>) -> Self {
        Self::of("qwen3", template.map(|name| format!("{FIXTURES}/templates/{name}.jinja").into()))
    }

    fn of(model: &str, chat_template: Option<PathBuf>) -> Self {
        Self::from_tokenizer(TextProcessor::open(format!("{FIXTURES}/tiny/{model}"), chat_template.as_deref()).unwrap())
    }

    /// A model with these control tokens, and a template with this source.
    fn with_tokens(tokens: &[&str], template: &str) -> Self {
        let folder = tempfile::TempDir::new().unwrap();
        tokenmill_testing::write_with_tokens(folder.path(), tokens, template);
        Self::from_tokenizer(TextProcessor::open(folder.path(), None).unwrap())
    }

    fn from_tokenizer(tokenizer: TextProcessor) -> Self {
        let compiler = GrammarCompiler::new((0..512).map(|id| tokenizer.reply_bytes(id, true)).collect()).unwrap();
        Self { tokenizer, compiler, chat: Chat::new(vec![Message::user("Go")]), schema: None, grammar: None }
    }

    fn with_tools(template: Option<&str>) -> Self {
        let properties = json!({
            "port": {"type": "string"},
            "days": {"type": "array", "items": {"type": "integer"}},
            "unit": {"type": "string", "enum": ["m", "ft"]},
        });
        let tide = Tool::new("tide", "", json!({"type": "object", "properties": properties, "required": ["port"]}));
        let mut fixture = Self::new(template);
        fixture.chat.set_tools(vec![tide.unwrap(), Tool::new("tides", "", Value::Null).unwrap()]);
        fixture
    }

    fn compile(&self) -> Result<Compiled> {
        let prompt = Prompt::from(self.chat.clone());
        let answer = if self.schema.is_some() { AnswerFormat::Json } else { AnswerFormat::Text };
        let PreparedPrompt { reply_start, may_think, call_format, .. } =
            self.tokenizer.prepare(&prompt, answer, None)?;
        let constraints = ReplyConstraints {
            reply_start,
            may_think,
            tags: self.tokenizer.reasoning_tags(),
            schema: self.schema.as_ref(),
            is_lenient: false,
            grammar: self.grammar.as_ref(),
            call_format: call_format.as_ref(),
        };
        let matcher = self.compiler.compile(&constraints, &[STOP])?;
        Ok(Compiled { tokenizer: self.tokenizer.clone(), matcher, reply_start, call_format })
    }

    fn parse(&self, reply: &str) -> Option<Parsed> {
        self.compile().unwrap().parse(reply)
    }
}

/// A request with its grammar compiled.
struct Compiled {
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

impl Streamed {
    fn parsed(self) -> Parsed {
        let calls = self.calls.into_iter().map(|(name, text)| (name, serde_json::from_str(&text).expect(&text)));
        Parsed { reasoning: self.reasoning, text: self.text, calls: calls.collect() }
    }
}

impl Compiled {
    /// Decodes the tokens that `next` picks, up to the stop token. Returns `None` if the grammar forbids one.
    fn decode_with(&self, mut next: impl FnMut(&GrammarMatcher) -> u32) -> Option<Streamed> {
        let mut matcher = self.matcher.clone();
        let mut detokenizer =
            Detokenizer::new(&self.tokenizer, Vec::new(), self.reply_start).constrained(self.call_format.clone());
        let mut reply = Streamed::default();
        loop {
            let id = next(&matcher);
            if !matcher.allows(id) {
                return None;
            }
            let token = detokenizer.push(id, id != STOP, id == STOP);
            reply.reasoning += &token.reasoning;
            reply.text += &token.text;
            for (index, part) in token.tool_calls {
                let is_new = index == reply.calls.len();
                // Only the first delta of a call has its id and name.
                assert_eq!(part.id.len() == 9, is_new);
                assert_eq!(!part.name.is_empty(), is_new);
                if is_new {
                    reply.calls.push((part.name, String::new()));
                }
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
        self.decode_with(|_| ids.next().unwrap_or(STOP))
    }

    fn accepts(&self, reply: &str) -> bool {
        self.read(self.tokenizer.encode_raw(reply).unwrap()).is_some()
    }

    /// Parses a reply, or returns `None` if the grammar rejects it. The result must be the same whether the reply is
    /// tokenized as usual or one character at a time.
    fn parse(&self, reply: &str) -> Option<Parsed> {
        let encode = |text: &str| self.tokenizer.encode_raw(text).unwrap();
        let usual = self.read(encode(reply));
        let by_character = self.read(reply.chars().flat_map(|letter| encode(&letter.to_string())).collect());
        assert_eq!(usual, by_character, "{reply}");
        usual.map(Streamed::parsed)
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
        let mut fixture = Fixture::with_tools(template);
        assert_eq!(fixture.parse(reply), parsed_as("", "", &calls), "{template:?}");
        assert_eq!(
            fixture.parse(&format!("<think>Hmm.</think>\n\nI < 2.\n\n{reply}")),
            parsed_as("Hmm.", "I < 2.", &calls)
        );
        assert_eq!(fixture.parse("No <tool needed \n"), parsed_as("", "No <tool needed \n", &[]));
        assert_eq!(fixture.parse(&reply.replace("tides", "tidy")), None);
        assert_eq!(fixture.parse(&reply.replace("-20", "2.5")), None);
        assert_eq!(fixture.parse(&reply[..reply.len() - 1]), None);
        fixture.chat.single_tool_call = true;
        assert_eq!(fixture.parse(reply), None);
    }
}

#[test]
fn gemma_4_thinks_and_calls_in_its_own_notation() {
    let mut fixture = Fixture::of("gemma4", Some(format!("{FIXTURES}/templates/terse.jinja").into()));
    let stop = json!({
        "type": "object",
        "properties": {
            "port": {"type": "string", "minLength": 1, "maxLength": 9},
            "hours": {"type": ["number", "null"], "minimum": 0},
        },
        "required": ["port"],
    });
    let properties = json!({
        "stops": {"type": "array", "items": stop, "minItems": 1, "maxItems": 2},
        "Notes": {"type": "object"},
        "by": {"enum": ["sea", 1]},
    });
    fixture.chat.set_tools(vec![
        Tool::new("plan", "", json!({"properties": properties, "required": ["stops"]})).unwrap(),
        Tool::new("rest", "", Value::Null).unwrap(),
    ]);
    let call = "<|tool_call>call:plan{by:'sea',Notes:{a:[true,{},'<|'],b-c:null},stops:[{hours:1.5,port:'B:\",}\né'},{port:'x'}]}<tool_call|>";
    let parse = |reply: &str| fixture.parse(&reply.replace('\'', "<|\"|>"));
    let plan = json!({
        "by": "sea",
        "Notes": {"a": [true, {}, "<|"], "b-c": null},
        "stops": [{"hours": 1.5, "port": "B:\",}\né"}, {"port": "x"}],
    });
    assert_eq!(
        parse(&format!("<|channel>thought\nHmm.<channel|>Well.{call}<|tool_call>call:rest{{}}<tool_call|>")),
        parsed_as("Hmm.", "Well.", &[("plan", plan), ("rest", json!({}))])
    );
    for (valid, invalid) in [
        ("'sea'", "'air'"),
        ("1.5", "-1"),
        ("'x'", "''"),
        ("'x'", "'0123456789'"),
        ("{port:'x'}", "{}"),
        ("}]", "},{port:'y'}]"),
    ] {
        assert_eq!(parse(&call.replace(valid, invalid)), None, "{invalid}");
    }
}

#[test]
fn a_model_may_write_its_own_ids() {
    let reply = r#"[TOOL_CALLS][{"name": "tides", "arguments": {}, "id": "abc123XYZ"}, {"name": "tide", "arguments": {"port": "A"}, "id": "987654321"}]"#;
    let fixture = Fixture::with_tools(Some("listed"));
    assert_eq!(fixture.parse(reply), parsed_as("", "", &[("tides", json!({})), ("tide", json!({"port": "A"}))]));
    assert_eq!(fixture.parse(&reply.replace("XYZ", "X")), None);
}

#[test]
fn a_bare_call_counts_only_at_the_start() {
    let fixture = Fixture::with_tools(Some("bare"));
    let call = r#"{"name": "tide", "parameters": {"port": "Brest"}}"#;
    assert_eq!(fixture.parse(call), parsed_as("", "", &[("tide", json!({"port": "Brest"}))]));
    for text in [&format!("Write {call}"), r#"{"nation": 1}"#, "{"] {
        assert_eq!(fixture.parse(text), parsed_as("", text, &[]));
    }
    assert_eq!(fixture.parse(&call.repeat(2)), None);
}

#[test]
fn each_tool_choice_is_enforced() {
    let mut fixture = Fixture::with_tools(None);
    let call = tagged("tides", "{}");
    let two_calls = format!("{call}\n{call}");
    let cases: [(ToolChoice, &[&str]); 4] = [
        (ToolChoice::None, &["Hello", ""]),
        (ToolChoice::Required, &[&call, &two_calls]),
        (ToolChoice::Named("tides".into()), &[&call]),
        (ToolChoice::Named("tide".into()), &[]),
    ];
    for (choice, allowed) in cases {
        fixture.chat.tool_choice = choice;
        for reply in ["Hello", "", &call, &two_calls] {
            assert_eq!(
                fixture.parse(reply).is_some(),
                allowed.contains(&reply),
                "{:?}: {reply}",
                fixture.chat.tool_choice
            );
        }
    }
}

#[test]
fn a_schema_and_tools_leave_the_choice_to_the_model() {
    for template in [None, Some("bare")] {
        let mut fixture = Fixture::with_tools(template);
        let answer = r#"{"name": "<tool_call>"}"#;
        fixture.schema = Some(json!({"type": "object"}));
        assert_eq!(fixture.parse(answer), parsed_as("", answer, &[]));
        assert_eq!(fixture.parse(&tagged("tides", "{}")), parsed_as("", "", &[("tides", json!({}))]));
        assert_eq!(fixture.parse("Hello"), None);
    }
}

#[test]
fn reasoning_is_unconstrained_and_the_schema_starts_after_it() {
    let mut fixture = Fixture::new(None);
    fixture.schema = Some(json!({"enum": [1, 22]}));
    assert_eq!(fixture.parse("<think>\nNot { JSON\n</think>\n\n22"), parsed_as("Not { JSON", "22", &[]));
    assert_eq!(fixture.parse("1"), parsed_as("", "1", &[]));
    assert_eq!(fixture.parse("<think>no answer"), None);
    assert_eq!(fixture.parse("<think></think>3"), None);
    fixture.chat.think = Some(true);
    assert_eq!(fixture.parse("3</think>1"), parsed_as("3", "1", &[]));
    assert_eq!(fixture.parse("1"), None);
    fixture.chat.think = Some(false);
    assert_eq!(fixture.parse("<think></think>1"), None);
}

#[test]
fn looking_ahead_agrees_with_the_masks_and_suggests_what_is_forced() {
    let mut fixture = Fixture::new(None);
    fixture.schema =
        Some(json!({"type": "object", "properties": {"weather": {"type": "string"}}, "required": ["weather"]}));
    let Compiled { tokenizer, mut matcher, .. } = fixture.compile().unwrap();
    let reply = tokenizer.encode_raw(r#"{"weather": "a dry day"}"#).unwrap();
    let (mut suggestions, mut refusals) = (0, 0);
    for (done, &id) in reply.iter().enumerate() {
        // Longer drafts come first, so that the parser is rolled back too.
        for draft in (done..reply.len().min(done + 3)).rev().map(|end| &reply[done..end]) {
            let mut ahead = matcher.clone();
            draft.iter().for_each(|&id| assert!(!ahead.accept(id).unwrap()));
            let mut candidates = Vec::from_iter((done as u32..STOP).step_by(9));
            let allowed = Vec::from_iter(candidates.iter().copied().filter(|&id| ahead.allows(id)));
            let offered = candidates.len();
            let forced = matcher.constrain_draft(draft, &mut candidates);
            assert!(forced.iter().all(|&id| ahead.allows(id)));
            // On a busy machine, it may have run out of time and removed nothing.
            assert!(candidates == allowed || (forced.is_empty() && allowed.iter().all(|id| candidates.contains(id))));
            refusals += usize::from(!draft.is_empty() && forced.is_empty() && candidates.len() < offered);
            suggestions += usize::from(!draft.is_empty() && forced.len() == 1);
        }
        matcher.accept(id).unwrap();
    }
    assert!(suggestions > 0 && refusals > 0);
}

#[test]
fn white_space_is_bounded_and_objects_gain_no_keys() {
    let mut fixture = Fixture::new(None);
    fixture.schema = Some(json!({"type": "object", "properties": {"a": {"type": "array"}}}));
    assert!(fixture.parse("{\n    \"a\": [\n        1\n    ]\n}").is_some());
    for reply in ["{\n\n}", "{  }", &format!("{{\n{}}}", " ".repeat(25)), "\n\n\n\n{}", "{}\n\n", r#"{"b": 1}"#] {
        assert_eq!(fixture.parse(reply), None, "{reply:?}");
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_by_keyword() {
    let chain = |len: usize| {
        (0..len)
            .map(|at| (format!("d{at}"), json!({"items": {"$ref": format!("#/$defs/d{}", (at + 1) % len)}})))
            .collect::<Value>()
    };
    let mut fixture = Fixture::new(None);
    for (schema, keyword) in [
        (json!({"properties": {"a": {"type": "array", "contains": {"type": "null"}}}}), "contains"),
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
        fixture.schema = Some(schema);
        let error = fixture.compile().err().expect(keyword);
        assert!(error.kind() == tokenmill_core::ErrorKind::InvalidInput, "{keyword}: {error}");
        assert!(error.to_string().contains(keyword), "{keyword}: {error}");
    }
    for schema in [
        json!({"$ref": "#/$defs/d0", "$defs": chain(1023)}),
        json!({"type": "array", "maxItems": i32::MAX, "uniqueItems": false, "deprecated": true, "items": null}),
        json!({"properties": {"not": {"enum": [{"if": 1}]}}}),
    ] {
        fixture.schema = Some(schema);
        assert_eq!(fixture.parse("[]"), parsed_as("", "[]", &[]));
    }
}

#[test]
fn a_wrapped_schema_is_unwrapped_and_an_example_is_refused() {
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
    let named = json!({"name": "t", "description": "", "strict": true, "schema": schema});
    let format = json!({"type": "json_schema", "json_schema": named});
    let flat = json!({"type": "json_schema", "name": "t", "schema": schema});
    let mut fixture = Fixture::new(None);
    for wrapped in [json!({"response_format": format}), json!({"format": flat}), format, flat, named.clone()] {
        assert_eq!(Tool::new("f", "", wrapped.clone()).unwrap().parameters(), &schema);
        fixture.schema = Some(wrapped);
        let compiled = fixture.compile().unwrap();
        assert!(compiled.accepts(r#"{"a": 1}"#));
        assert!(!compiled.accepts("{}"));
    }
    assert_eq!(Tool::from_json(named).unwrap().parameters(), &schema);

    for example in [
        json!({"category": "string"}),
        json!({"title": "string", "category": null}),
        json!({"category": {"type": "string"}}),
        json!({"name": "t", "schema": {"category": "string"}}),
    ] {
        assert!(Tool::new("f", "", example.clone()).is_err_and(|error| error.to_string().contains("\"category\"")));
        fixture.schema = Some(example);
        assert!(fixture.compile().is_err_and(|error| error.to_string().contains("\"category\" is no keyword")));
    }
    fixture.schema = Some(json!({"properties": {"a": {"category": "string"}}}));
    assert!(fixture.compile().is_err_and(|error| error.to_string().contains("\"category\" but no keyword")));
    for any in [json!({}), json!({"description": "Any"}), json!({"properties": {"schema": {"nullable": true}}})] {
        fixture.schema = Some(any);
        assert!(fixture.compile().unwrap().accepts(r#"{"schema": 1}"#));
    }
}

#[test]
fn a_tool_is_held_to_all_of_its_schema_if_it_is_strict_or_must_be_called() {
    let refused = |strict: Value, choice: ToolChoice| {
        let mut fixture = Fixture::new(None);
        let parameters = json!({"properties": {"a": {"type": "array", "contains": {"type": "null"}}}});
        fixture.chat.set_tools(vec![
            Tool::from_json(json!({"name": "f", "parameters": parameters, "strict": strict})).unwrap(),
        ]);
        fixture.chat.tool_choice = choice;
        fixture
            .compile()
            .is_err_and(|error| error.to_string().contains("`tools[0]` (f) cannot be enforced (the keyword `contains`"))
    };
    assert!(refused(true.into(), ToolChoice::Auto));
    assert!(refused(Value::Null, ToolChoice::Required));
    assert!(!refused(Value::Null, ToolChoice::Auto));
    assert!(!refused(false.into(), ToolChoice::Required));
}

/// A request with one tool, `f`, whose required argument `a` has this schema.
fn with_argument_schema(template: Option<&str>, schema: Value) -> Fixture {
    let mut fixture = Fixture::new(template);
    fixture.chat.set_tools(vec![Tool::new("f", "", json!({"properties": {"a": schema}, "required": ["a"]})).unwrap()]);
    fixture
}

impl Compiled {
    /// Writes a call in the syntax of `template` with `value` as its argument `a`, and returns the parsed argument.
    fn argument(&self, template: Option<&str>, value: &str) -> Option<Value> {
        let reply = match template {
            Some("keyed") => {
                format!("<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>")
            }
            Some("terse") => format!("<|tool_call>call:f{{a:<|\"|>{value}<|\"|>}}<tool_call|>"),
            _ => tagged("f", &format!("{{\"a\": {value}}}")),
        };
        Some(self.parse(&reply)?.calls.first()?.1["a"].clone())
    }
}

#[test]
fn a_bare_string_has_the_length_that_is_asked_for() {
    for (template, end) in [(Some("keyed"), "\n</parameter>"), (Some("terse"), "<|\"|>")] {
        for (min_count, max_count) in
            [(0, Some(3)), (0, Some(100_000)), (1, None), (1, Some(5000)), (3, Some(4)), (1, Some(1)), (150, Some(200))]
        {
            let fixture = with_argument_schema(
                template,
                json!({"type": "string", "minLength": min_count, "maxLength": max_count}),
            )
            .compile()
            .unwrap();
            for len in [0, 1, 2, 3, 4, 5, 6, 7, 149, 150, 151, 200, 201] {
                let text = String::from_iter("<é\n</".chars().cycle().take(len));
                let fits = (min_count..=max_count.unwrap_or(len)).contains(&len);
                assert_eq!(
                    fixture.argument(template, &text),
                    fits.then(|| text.into()),
                    "{template:?} {min_count} {len}"
                );
            }
            // A string cannot reach its length by holding the marker.
            assert_eq!(fixture.argument(template, &format!("{}{end}b", "a".repeat(min_count.max(1) - 1))), None);
        }
        let fixture = with_argument_schema(template, json!({"type": "string", "minLength": 600})).compile().unwrap();
        let short = Value::from("a".repeat(599));
        let long = Value::from("a".repeat(600));
        assert_eq!(fixture.argument(None, &short.to_string()), None);
        assert_eq!(fixture.argument(None, &long.to_string()), Some(long));
    }
}

/// A list of lists, and so on, of integers. `kind` is the type of each list.
fn lists(depth: u64, kind: &Value) -> Value {
    (0..depth).fold(json!({"type": "integer"}), |items, _| json!({"type": kind, "items": items}))
}

#[test]
fn a_schema_may_be_nested_128_deep() {
    let prepare = |depth| schema::prepare(&lists(depth, &"array".into()), "it", false);
    assert!(prepare(128).is_ok());
    assert!(prepare(129).is_err_and(|error| error.to_string().contains("more than 128 deep")));
}

#[test]
fn past_the_limits_of_its_own_syntax_a_model_gets_the_built_in_one() {
    let check = |template, limit: u64, schema: &dyn Fn(u64) -> Value| {
        let is_built_in = [limit, limit + 1].map(|number| {
            let Fixture { tokenizer, chat, .. } = with_argument_schema(Some(template), schema(number));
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
        let Fixture { tokenizer, chat, .. } = with_argument_schema(Some("terse"), lists(3, &kind));
        let PreparedPrompt { reply_start, may_think, call_format, .. } =
            tokenizer.prepare(&chat.into(), AnswerFormat::Text, None).unwrap();
        let constraints = ReplyConstraints {
            reply_start,
            may_think,
            tags: tokenizer.reasoning_tags(),
            schema: None,
            is_lenient: false,
            grammar: None,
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
        let mut fixture = Fixture::new(Some(template));
        fixture.chat.set_tools(properties.chunks(32).enumerate().map(tool).collect());
        fixture.chat.tool_choice = ToolChoice::Required;
        fixture.compile().unwrap();
    }
}

#[test]
fn a_bare_string_has_the_format_that_is_asked_for() {
    for (format, valid, invalid) in [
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
            let fixture =
                with_argument_schema(template, json!({"type": "string", "format": format})).compile().unwrap();
            assert_eq!(fixture.argument(template, valid), Some(valid.into()), "{format}");
            assert_eq!(fixture.argument(template, invalid), None, "{format}");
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
        let fixture = with_argument_schema(keyed, schema).compile().unwrap();
        for (text, value) in cases.as_object().unwrap() {
            assert_eq!(fixture.argument(keyed, text).as_ref(), value.get(0), "{text}");
        }
    }
    // Only JSON tells these apart.
    let fixture = with_argument_schema(keyed, json!({"type": "string, integer"})).compile().unwrap();
    assert_eq!(fixture.argument(None, "7"), Some(7.into()));
    assert_eq!(fixture.argument(None, "\"7\""), Some("7".into()));
    assert_eq!(fixture.argument(None, "true"), None);
}

#[test]
#[ignore = "reads outside files"]
fn null_is_read_as_qwen_3_5_writes_it() {
    let template = PathBuf::from(std::env::var_os("TOKENMILL_FIXTURES").unwrap()).join("templates/Qwen3.5-4B.jinja");
    for kind in ["string", "integer"] {
        let mut fixture = Fixture::of("qwen3", Some(template.clone()));
        fixture.chat = with_argument_schema(None, json!({"type": [kind, "null"]})).chat;
        fixture.chat.think = Some(false);
        for text in ["None", "null"] {
            assert_eq!(fixture.compile().unwrap().argument(Some("keyed"), text), Some(Value::Null), "{text}");
        }
    }
}

#[test]
fn additional_properties_can_be_allowed() {
    for template in ["keyed", "terse"] {
        let mut fixture = Fixture::new(Some(template));
        let parameters = json!({"properties": {"a": {"type": "integer"}}, "additionalProperties": {"type": "boolean"}});
        fixture.chat.set_tools(vec![Tool::new("f", "", parameters).unwrap()]);
        fixture.chat.tool_choice = ToolChoice::Required;
        assert_eq!(
            fixture.parse(&tagged("f", r#"{"a": 1, "b": true}"#)),
            parsed_as("", "", &[("f", json!({"a": 1, "b": true}))])
        );
        assert_eq!(fixture.parse(&tagged("f", r#"{"a": 1, "b": 2}"#)), None);
    }
}

#[test]
fn a_lenient_tool_loses_only_what_cannot_be_enforced() {
    let overlapping = json!({"^a": {"type": "string"}, "^ab": {"type": "string"}});
    for (schema, valid, invalid) in [
        (json!({"type": "string", "pattern": "(?<!a)y", "maxLength": 2}), r#""x""#, r#""xyz""#),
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
        let mut fixture = with_argument_schema(None, schema.clone());
        let compiled = fixture.compile().unwrap();
        assert_eq!(compiled.argument(None, valid), valid.parse().ok(), "{schema}");
        assert_eq!(compiled.argument(None, invalid), None, "{schema}");
        for template in ["keyed", "terse"] {
            with_argument_schema(Some(template), schema.clone()).compile().unwrap();
        }
        fixture.chat.tool_choice = ToolChoice::Required;
        assert!(fixture.compile().is_err_and(|error| error.to_string().contains("`tools[0]`")), "{schema}");
    }
    let fixture =
        with_argument_schema(Some("keyed"), json!({"type": "STRING", "format": "path", "enum": []})).compile().unwrap();
    assert_eq!(fixture.argument(Some("keyed"), "x"), Some("x".into()));
    Tool::new("f", "", json!({"type": "OBJECT"})).unwrap();
}

#[test]
fn the_widest_bounds_are_enforced() {
    let mut fixture = Fixture::new(None);
    for (schema, valid, invalid) in [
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
        fixture.schema = Some(schema);
        assert_eq!(fixture.parse(valid), parsed_as("", valid, &[]));
        assert_eq!(fixture.parse(invalid), None);
    }
    fixture.schema = Some(json!({"type": "integer", "minimum": 1e19, "maximum": 1e20}));
    assert!(fixture.compile().is_err_and(|error| error.to_string().contains("`minimum` is beyond")));
}

proptest! {
    #![proptest_config(Config {
        cases: 8,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn any_allowed_tokens_make_valid_calls(mut picks in prop::collection::vec(0..512u32, 64)) {
        for template in [None, Some("bare"), Some("marked"), Some("keyed"), Some("terse")] {
            let mut fixture = Fixture::new(template);
            let properties = json!({
                "a": {"type": "integer", "minimum": -9, "maximum": 99},
                "ab": {"type": "string", "enum": ["x", "xy"]},
                "b": {"type": "boolean"},
            });
            fixture.chat.set_tools(vec![
                Tool::new("f", "", json!({"properties": properties, "required": ["ab"]})).unwrap(),
                Tool::new("fg", "", json!({})).unwrap(),
            ]);
            fixture.chat.tool_choice = ToolChoice::Required;
            fixture.chat.think = Some(false);
            let Streamed { text, calls, .. } = fixture.compile().unwrap().decode_with(|matcher| {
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
                let fits = if name == "f" {
                    arguments.get("ab").is_some() && arguments.as_object().unwrap().iter().all(is_valid)
                } else {
                    arguments == json!({})
                };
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
        let mut fixture = Fixture::of("llama", Some(folder.join(name)));
        fixture.chat.set_tools(Tool::list(expected["conversations"]["tool_result"]["tools"].clone()).unwrap());
        fixture.chat.think = Some(false);
        let prompt = fixture.chat.clone().into();
        assert!(fixture.tokenizer.render_for(&prompt, AnswerFormat::Text).expect(name).contains("High tide"), "{name}");
        let syntax = fixture.tokenizer.prepare(&prompt, AnswerFormat::Text, None).unwrap().call_format.unwrap().syntax;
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
        assert_eq!(fixture.parse(&call), parsed_as("", "", &[("tide", json!({"port": "Brest"}))]), "{name}: {call}");
    }
    assert_eq!(native, 23);
}
