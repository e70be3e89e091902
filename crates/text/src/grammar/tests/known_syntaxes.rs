//! The call syntaxes that are not learned by probing. The calls are written as the models' own cards show them.

use super::*;

const LFM2: [&str; 2] = ["<|tool_call_start|>", "<|tool_call_end|>"];
const DEEPSEEK: [&str; 5] = [
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
];
const KIMI: [&str; 5] = [
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
];
const GRANITE: [&str; 1] = ["<|tool_call|>"];

const DEEPSEEK_V3_CALLS: &str = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n\
    {\"port\": \"Brest\", \"days\": [1, 2]}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>tides\n```json\n\
    {}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>";
const DEEPSEEK_V3_1_CALLS: &str = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>\
    {\"port\": \"Brest\", \"days\": [1, 2]}<｜tool▁call▁end｜><｜tool▁call▁begin｜>tides<｜tool▁sep｜>{}<｜tool▁call▁end｜>\
    <｜tool▁calls▁end｜>";
const KIMI_CALLS: &str = "<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>\
    {\"port\": \"Brest\", \"days\": [1, 2]}<|tool_call_end|><|tool_call_begin|>functions.tides:1\
    <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>";
const GRANITE_CALLS: &str = r#"<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest", "days": [1, 2]}}, {"name": "tides", "arguments": {}}]"#;
const LFM2_CALLS: &str = r#"<|tool_call_start|>[tide(port="Brest", days=[1, 2]), tides()]<|tool_call_end|>"#;

/// A model with these tokens, whose template has these words in a comment. It shows no tools and no calls.
fn fixture(tokens: &[&str], words: &str) -> Fixture {
    let messages = "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}:{{ m.content }}{% endfor %}";
    with_tools(tokens, &format!("{{# {words} #}}{messages}"))
}

fn with_tools(tokens: &[&str], template: &str) -> Fixture {
    Fixture { chat: Fixture::with_tools(None).chat, ..Fixture::with_tokens(tokens, template) }
}

fn two_calls() -> [(&'static str, Value); 2] {
    [("tide", json!({"port": "Brest", "days": [1, 2]})), ("tides", json!({}))]
}

/// Adds the two calls and their results to the chat, and returns its prompt.
fn render_after_calls(fixture: &mut Fixture) -> String {
    let call = |(name, arguments): (&str, Value)| ToolCall {
        id: name.into(),
        name: name.into(),
        arguments: arguments.to_string(),
    };
    let calls = two_calls().map(call);
    fixture.chat.messages.push(reply_message("Well.", None, &calls));
    fixture.chat.messages.extend(calls.iter().map(|call| Message::tool(call, "14:05")));
    fixture.tokenizer.render_for(&fixture.chat.clone().into(), AnswerFormat::Text).unwrap()
}

#[test]
fn calls_are_read_and_written_back() {
    for (tokens, words, reply) in [
        (&DEEPSEEK[..], "<｜tool▁calls▁begin｜> ```json", DEEPSEEK_V3_CALLS),
        (&DEEPSEEK, "<｜tool▁calls▁begin｜>", DEEPSEEK_V3_1_CALLS),
        (&KIMI, "<|tool_calls_section_begin|>", KIMI_CALLS),
        (&GRANITE, "<|tool_call|> available_tools", GRANITE_CALLS),
        (&LFM2, "List of tools: ", LFM2_CALLS),
    ] {
        let mut fixture = fixture(tokens, words);
        assert_eq!(fixture.parse(reply), parsed_as("", "", &two_calls()), "{reply}");
        assert_eq!(
            fixture.parse(&format!("<think>Hmm.</think>Well.{reply}")),
            parsed_as("Hmm.", "Well.", &two_calls())
        );
        for (valid, invalid) in [("tides", "tidy"), ("2]", "2.5]"), ("port", "part")] {
            assert_eq!(fixture.parse(&reply.replace(valid, invalid)), None, "{reply} {invalid}");
        }
        let prompt = render_after_calls(&mut fixture);
        assert!(
            prompt.contains("### tides") && prompt.contains(&format!("assistant:Well.{reply}<|im_start|>")),
            "{prompt}"
        );
    }
}

#[test]
fn a_list_of_calls_may_start_with_white_space() {
    let reply = GRANITE_CALLS.replace("[{", "[\n    {");
    assert_eq!(fixture(&GRANITE, "<|tool_call|> available_tools").parse(&reply), parsed_as("", "", &two_calls()));
}

#[test]
fn without_its_tokens_a_model_gets_the_built_in_syntax() {
    let fixture = fixture(&[], "<｜tool▁calls▁begin｜>");
    assert_eq!(fixture.parse(&tagged("tides", "{}")), parsed_as("", "", &[("tides", json!({}))]));
}

#[test]
fn only_the_markers_of_a_past_call_are_control_tokens() {
    let mut fixture = fixture(&LFM2, "List of tools: ");
    let call = ToolCall { id: "a".into(), name: LFM2[1].into(), arguments: json!({LFM2[1]: LFM2[1]}).to_string() };
    fixture
        .chat
        .messages
        .extend([reply_message(LFM2[1], None, std::slice::from_ref(&call)), Message::tool(&call, LFM2[1])]);
    fixture.chat.set_tools(Vec::new());
    let tokens = fixture.tokenizer.prepare(&fixture.chat.into(), AnswerFormat::Text, None).unwrap().tokens;
    let end = fixture.tokenizer.control_id(LFM2[1]).unwrap();
    assert_eq!(tokens.iter().filter(|&&id| id == end).count(), 1);
}

#[test]
fn kimi_counts_its_calls_through_the_chat() {
    let template = "{{ tools | tojson }}{% for m in messages %}[{{ m.tool_call_id }}]{{ m.content }}\
        {% for call in m.tool_calls %}{{ '<|tool_calls_section_begin|>' if loop.first }}({{ call.id }})\
        {{ call.function.arguments | tojson }}{% endfor %}{% endfor %}";
    let mut fixture = with_tools(&KIMI, template);
    assert!(fixture.parse(&KIMI_CALLS.replace(":1", ":104")).is_some());
    assert_eq!(fixture.parse(&KIMI_CALLS.replace(":1", ":")), None);
    render_after_calls(&mut fixture);
    let prompt = render_after_calls(&mut fixture);
    assert!(prompt.ends_with("(functions.tides:3){}[functions.tide:2]14:05[functions.tides:3]14:05"), "{prompt}");
}

fn python_fixture() -> Fixture {
    let stop = json!({"type": "object", "properties": {"it's": {"type": ["boolean", "null"]}}, "required": ["it's"]});
    let properties = json!({
        "text": {"type": "string", "maxLength": 12},
        "unit": {"enum": ["m", "o'clock"]},
        "code": {"type": "string", "pattern": "^[a-z]$"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 3},
        "notes": {"type": "object", "maxProperties": 2, "additionalProperties": {"type": "integer"}},
    });
    let mut fixture = fixture(&LFM2, "List of tools: ");
    fixture.chat.set_tools(vec![
        Tool::new("plan", "", json!({"properties": properties, "$defs": {"stop": stop}})).unwrap(),
        Tool::new(
            "any.thing",
            "",
            json!({"additionalProperties": {"type": "boolean"}, "properties": {"a": {"const": 1}}}),
        )
        .unwrap(),
    ]);
    fixture
}

/// The expected values are those of Python's `ast.literal_eval`, but for JSON's constants and a line break in a string.
#[test]
fn python_values_are_read_in_either_spelling() {
    let compiled = python_fixture().compile().unwrap();
    let parse = |call: &str| compiled.parse(&format!("<|tool_call_start|>[{call}]<|tool_call_end|>"));
    for (arguments, expected) in [
        (r#"text="a'\")\n\u00e9""#, json!({"text": "a'\")\né"})),
        (r#"text='a\'"), \\',code='x'"#, json!({"text": "a'\"), \\", "code": "x"})),
        ("text='None\n\tTrue'", json!({"text": "None\n\tTrue"})),
        (r"unit='o\'clock'", json!({"unit": "o'clock"})),
        (
            r#"stops=[{"it's": True}, {'it\'s': None}, {"it's": false}], notes={'a=': 1, "b": -2}"#,
            json!({"stops": [{"it's": true}, {"it's": null}, {"it's": false}], "notes": {"a=": 1, "b": -2}}),
        ),
    ] {
        assert_eq!(parse(&format!("plan({arguments})")), parsed_as("", "", &[("plan", expected)]), "{arguments}");
    }
    assert_eq!(
        parse("any.thing(True=False, a=1)"),
        parsed_as("", "", &[("any.thing", json!({"True": false, "a": 1}))])
    );
    for invalid in ["text='a\"", "code='7'", "unit='ft'", "text='a', text='b'", "stops=[{}]", "'a'", "other=1"] {
        assert_eq!(parse(&format!("plan({invalid})")), None, "{invalid}");
    }
    assert_eq!(parse("any.thing(a=True)"), None);
}

#[test]
fn any_allowed_tokens_make_a_python_call_that_is_json() {
    let mut fixture = python_fixture();
    fixture.chat.tool_choice = ToolChoice::Named("plan".into());
    fixture.chat.think = Some(false);
    let compiled = fixture.compile().unwrap();
    let quotes = ["'", "\""].map(|quote| fixture.tokenizer.encode(quote).unwrap()[0]);
    let mut rng = tokenmill_testing::rng(3);
    for _ in 0..20 {
        let reply = compiled.decode_with(|matcher| {
            // A string without a limit would seldom end by chance.
            let allowed = Vec::from_iter((0..=STOP).chain(quotes.repeat(30)).filter(|&id| matcher.allows(id)));
            allowed[rng.random_range(0..allowed.len())]
        });
        let [(_, arguments)] = &reply.unwrap().calls[..] else { panic!("not one call") };
        // JSON allows larger numbers than `Value` does.
        let error = serde_json::from_str::<Value>(arguments).err();
        assert!(error.is_none_or(|error| error.to_string().contains("out of range")), "{arguments}");
    }
}

#[test]
#[ignore = "reads outside files"]
fn published_templates_get_their_own_syntax() {
    let folder = PathBuf::from(std::env::var_os("TOKENMILL_FIXTURES").unwrap()).join("templates");
    let nemotron = GRANITE_CALLS.replace("<|tool_call|>", "<TOOLCALL>") + "</TOOLCALL>";
    let glm = "<tool_call>tide<arg_key>port</arg_key><arg_value>Brest</arg_value><arg_key>days</arg_key>\
        <arg_value>[1, 2]</arg_value></tool_call><tool_call>tides</tool_call>";
    for (name, tokens, reply) in [
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", &DEEPSEEK[..], DEEPSEEK_V3_CALLS),
        ("deepseek-ai-DeepSeek-V3.1", &DEEPSEEK, DEEPSEEK_V3_1_CALLS),
        ("moonshotai-Kimi-K2", &KIMI, KIMI_CALLS),
        ("ibm-granite-granite-3.3-2B-Instruct", &GRANITE, GRANITE_CALLS),
        ("LFM2-8B-A1B", &LFM2, LFM2_CALLS),
        ("LFM2.5-Instruct", &LFM2, LFM2_CALLS),
        ("LFM2.5-8B-A1B", &LFM2, &LFM2_CALLS.replace('"', "'")),
        ("NVIDIA-Nemotron-Nano-v2", &[], &nemotron),
        ("GLM-4.7-Flash", &[], glm),
    ] {
        let mut fixture = with_tools(tokens, &std::fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap());
        fixture.chat.think = Some(false);
        assert_eq!(fixture.parse(reply), parsed_as("", "", &two_calls()), "{name}");
        let prompt = render_after_calls(&mut fixture);
        assert!(prompt.contains(reply) && prompt.contains("Well."), "{name}: {prompt}");
        assert_eq!(prompt.matches("14:05").count(), 2, "{name}: {prompt}");
    }
}
