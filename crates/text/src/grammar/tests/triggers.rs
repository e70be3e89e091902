//! Tests lazy grammar triggers: text and reasoning are unconstrained until a tool call has really begun.

use super::*;

struct Syntax {
    template: &'static str,
    /// The text that opens a call.
    tag: &'static str,
    /// A call of `tide`.
    call: &'static str,
}

const TAGGED: Syntax = Syntax {
    template: "tagged",
    tag: "<tool_call>",
    call: "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"A\"}}\n</tool_call>",
};

const KEYED: Syntax = Syntax {
    template: "keyed",
    tag: "<tool_call>",
    call: "<tool_call>\n<function=tide>\n<parameter=port>\nA\n</parameter>\n</function>\n</tool_call>",
};

const SYNTAXES: [Syntax; 6] = [
    TAGGED,
    KEYED,
    Syntax { template: "terse", tag: "<|tool_call>", call: "<|tool_call>call:tide{port:<|\"|>A<|\"|>}<tool_call|>" },
    Syntax { template: "marked", tag: "<|audio_start|>", call: "<|audio_start|>tide<|audio_end|>{\"port\": \"A\"}" },
    Syntax {
        template: "listed",
        tag: "[TOOL_CALLS]",
        call: r#"[TOOL_CALLS][{"name": "tide", "arguments": {"port": "A"}, "id": "abc123XYZ"}]"#,
    },
    Syntax { template: "bare", tag: "{\"name\": \"", call: r#"{"name": "tide", "parameters": {"port": "A"}}"# },
];

fn one_call(reasoning: &str, text: &str) -> Option<Parsed> {
    parsed_as(reasoning, text, &[("tide", json!({"port": "A"}))])
}

#[test]
fn a_tag_that_is_only_mentioned_is_text_or_reasoning() {
    for Syntax { template, tag, call } in SYNTAXES {
        let compiled = Fixture::with_tools(Some(template)).compile().unwrap();
        for text in [format!("A `{tag}` tag."), format!("{tag}\nis it"), format!("Use {tag}")] {
            assert_eq!(compiled.parse(&text), parsed_as("", &text, &[]), "{template}");
            assert_eq!(compiled.parse(&format!("<think>{text}</think>{call}")), one_call(&text, ""), "{template}");
        }
        if template != "bare" {
            assert_eq!(compiled.parse(&format!("{tag} it is:\n{call}")), one_call("", &format!("{tag} it is:")));
        }
        let example = call.replace("tide", "NAME");
        assert_eq!(
            compiled.parse(&format!("<think>{example}</think>No.")),
            parsed_as(&example, "No.", &[]),
            "{template}"
        );
    }
    let compiled = Fixture::with_tools(Some("bare")).compile().unwrap();
    for text in [r#"{"name": "Ada", "age": 36}"#, r#"{"name": "tide", "height": 2}"#] {
        assert_eq!(compiled.parse(text), parsed_as("", text, &[]));
    }
}

#[test]
fn a_call_ends_the_reasoning() {
    for Syntax { template, call, .. } in SYNTAXES {
        let mut fixture = Fixture::with_tools(Some(template));
        for (choice, think, start) in [
            (ToolChoice::Auto, None, "<think>"),
            (ToolChoice::Auto, Some(true), ""),
            (ToolChoice::Required, None, "<think>"),
            (ToolChoice::Required, Some(true), ""),
        ] {
            fixture.chat.tool_choice = choice;
            fixture.chat.think = think;
            let compiled = fixture.compile().unwrap();
            assert_eq!(compiled.parse(&format!("{start}Hmm.\n{call}")), one_call("Hmm.", ""), "{template}");
            assert!(!compiled.accepts(&format!("{start}{}</think>", call.replace("port", "pier"))), "{template}");
        }
    }
    let mut fixture = Fixture::with_tools(None);
    assert_eq!(fixture.parse("<think>No more"), parsed_as("No more", "", &[]));
    fixture.schema = Some(json!({"type": "object"}));
    assert_eq!(fixture.parse(&format!("<think>Hmm.{}", TAGGED.call)), one_call("Hmm.", ""));
}

#[test]
fn a_call_need_not_have_the_white_space_or_the_order_of_the_template() {
    let mut fixture = Fixture::with_tools(None);
    let reversed = r#"<tool_call>{"arguments": {"port": "A"}, "name": "tide"}</tool_call>"#;
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        fixture.chat.tool_choice = choice;
        let compiled = fixture.compile().unwrap();
        for call in [
            r#"<tool_call>{"name":"tide","arguments":{"port":"A"}}</tool_call>"#,
            &format!("{}\n", TAGGED.call),
            reversed,
        ] {
            assert_eq!(compiled.parse(call), one_call("", ""), "{call}");
        }
        let tide = ("tide", json!({"port": "A"}));
        let three = format!("{reversed}{}\n{reversed}", tagged("tides", "{}"));
        assert_eq!(compiled.parse(&three), parsed_as("", "", &[tide.clone(), ("tides", json!({})), tide]));
        assert!(!compiled.accepts(&reversed.replace("tide", "tides")));
    }
    let indented = TAGGED.call.replacen('{', " {\n  ", 1);
    assert_eq!(Fixture::with_tools(None).parse(&indented), one_call("", ""));
    let Syntax { template, call, .. } = KEYED;
    assert_eq!(Fixture::with_tools(Some(template)).parse(&(call.replacen('\n', "", 1) + "\n")), one_call("", ""));
}

#[test]
fn the_tag_may_be_mentioned_where_no_tool_may_be_called() {
    let mut fixture = Fixture::with_tools(None);
    fixture.chat.tool_choice = ToolChoice::None;
    assert_eq!(fixture.parse("A <tool_call> tag."), parsed_as("", "A <tool_call> tag.", &[]));
    assert_eq!(fixture.parse(&format!("Well.\n{}", TAGGED.call)), None);
}
