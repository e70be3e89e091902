//! Text and reasoning stay what they are until a call has really begun.

use super::*;

/// Each template, what opens its calls, and a call of `tide`.
const SYNTAXES: [(&str, &str, &str); 6] = [
    ("tagged", "<tool_call>", "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"A\"}}\n</tool_call>"),
    (
        "keyed",
        "<tool_call>",
        "<tool_call>\n<function=tide>\n<parameter=port>\nA\n</parameter>\n</function>\n</tool_call>",
    ),
    ("terse", "<|tool_call>", "<|tool_call>call:tide{port:<|\"|>A<|\"|>}<tool_call|>"),
    ("marked", "<|audio_start|>", "<|audio_start|>tide<|audio_end|>{\"port\": \"A\"}"),
    ("listed", "[TOOL_CALLS]", r#"[TOOL_CALLS][{"name": "tide", "arguments": {"port": "A"}, "id": "abc123XYZ"}]"#),
    ("bare", "{\"name\": \"", r#"{"name": "tide", "parameters": {"port": "A"}}"#),
];

fn one_call(reasoning: &str, text: &str) -> Option<Parsed> {
    parsed_as(reasoning, text, &[("tide", json!({"port": "A"}))])
}

#[test]
fn a_tag_that_is_only_mentioned_is_text_or_thought() {
    for (template, tag, call) in SYNTAXES {
        let started = Script::with_tools(Some(template)).start().unwrap();
        for text in [format!("A `{tag}` tag."), format!("{tag}\nis it"), format!("Use {tag}")] {
            assert_eq!(started.say(&text), parsed_as("", &text, &[]), "{template}");
            assert_eq!(started.say(&format!("<think>{text}</think>{call}")), one_call(&text, ""), "{template}");
        }
        if template != "bare" {
            assert_eq!(started.say(&format!("{tag} it is:\n{call}")), one_call("", &format!("{tag} it is:")));
        }
        let example = call.replace("tide", "NAME");
        assert_eq!(started.say(&format!("<think>{example}</think>No.")), parsed_as(&example, "No.", &[]), "{template}");
    }
    let started = Script::with_tools(Some("bare")).start().unwrap();
    for text in [r#"{"name": "Ada", "age": 36}"#, r#"{"name": "tide", "height": 2}"#] {
        assert_eq!(started.say(text), parsed_as("", text, &[]));
    }
}

#[test]
fn a_call_ends_the_thought() {
    for (template, _, call) in SYNTAXES {
        let mut script = Script::with_tools(Some(template));
        for (choice, think, start) in [
            (ToolChoice::Auto, None, "<think>"),
            (ToolChoice::Auto, Some(true), ""),
            (ToolChoice::Required, None, "<think>"),
            (ToolChoice::Required, Some(true), ""),
        ] {
            script.chat.tool_choice = choice;
            script.chat.think = think;
            let started = script.start().unwrap();
            assert_eq!(started.say(&format!("{start}Hmm.\n{call}")), one_call("Hmm.", ""), "{template}");
            assert!(!started.passes(&format!("{start}{}</think>", call.replace("port", "pier"))), "{template}");
        }
    }
    let mut script = Script::with_tools(None);
    assert_eq!(script.say("<think>No more"), parsed_as("No more", "", &[]));
    script.schema = Some(json!({"type": "object"}));
    assert_eq!(script.say(&format!("<think>Hmm.{}", SYNTAXES[0].2)), one_call("Hmm.", ""));
}

#[test]
fn a_call_need_not_have_the_white_space_or_the_order_of_the_template() {
    let mut script = Script::with_tools(None);
    let reversed = r#"<tool_call>{"arguments": {"port": "A"}, "name": "tide"}</tool_call>"#;
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        script.chat.tool_choice = choice;
        let started = script.start().unwrap();
        for call in [
            r#"<tool_call>{"name":"tide","arguments":{"port":"A"}}</tool_call>"#,
            &format!("{}\n", SYNTAXES[0].2),
            reversed,
        ] {
            assert_eq!(started.say(call), one_call("", ""), "{call}");
        }
        let tide = ("tide", json!({"port": "A"}));
        let three = format!("{reversed}{}\n{reversed}", tagged("tides", "{}"));
        assert_eq!(started.say(&three), parsed_as("", "", &[tide.clone(), ("tides", json!({})), tide]));
        assert!(!started.passes(&reversed.replace("tide", "tides")));
    }
    let indented = SYNTAXES[0].2.replacen('{', " {\n  ", 1);
    assert_eq!(Script::with_tools(None).say(&indented), one_call("", ""));
    let (template, _, call) = SYNTAXES[1];
    assert_eq!(Script::with_tools(Some(template)).say(&(call.replacen('\n', "", 1) + "\n")), one_call("", ""));
}

#[test]
fn the_tag_may_be_mentioned_where_no_tool_may_be_called() {
    let mut script = Script::with_tools(None);
    script.chat.tool_choice = ToolChoice::None;
    assert_eq!(script.say("A <tool_call> tag."), parsed_as("", "A <tool_call> tag.", &[]));
    assert_eq!(script.say(&format!("Well.\n{}", SYNTAXES[0].2)), None);
}
