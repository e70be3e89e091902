//! Replies in the Harmony format. The forms of their headers are those of OpenAI's guide to it.

use tokenmill_testing::HARMONY_TOKENS;

use super::*;

const ANALYSIS: &str = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant";
const PREAMBLE: &str = "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";
const CALL: &str = r#"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Brest"}"#;

fn fixture() -> Fixture {
    Fixture::with_tokens(
        &HARMONY_TOKENS,
        &std::fs::read_to_string(format!("{FIXTURES}/templates/harmony.jinja")).unwrap(),
    )
}

fn with_tools() -> Fixture {
    Fixture { chat: Fixture::with_tools(None).chat, ..fixture() }
}

/// The reply that these parts make, or `None` if the grammar rejects it.
fn read(fixture: &Fixture, parts: &[&str]) -> Option<Parsed> {
    let ids = fixture.tokenizer.encode_raw(&parts.concat()).unwrap();
    fixture.compile().unwrap().read(ids).map(Streamed::parsed)
}

/// The reasoning and the answer of a reply that follows no grammar, and whether a stop string has ended it.
fn read_freely(ids: &[u32], stops: &[&str]) -> (String, String, bool) {
    let stops = Vec::from_iter(stops.iter().map(|&stop| stop.to_owned()));
    let mut detokenizer = Detokenizer::new(&fixture().tokenizer, stops, ReplyStart::HarmonyHeader);
    let mut reasoning = String::new();
    let mut text = String::new();
    for (index, &id) in ids.iter().enumerate() {
        let is_stop = detokenizer.stops_at(id);
        let token = detokenizer.push(id, !is_stop, is_stop || index + 1 == ids.len());
        assert!(token.tool_calls.is_empty());
        reasoning += &token.reasoning;
        text += &token.text;
        if detokenizer.has_stopped() {
            break;
        }
    }
    (reasoning, text, detokenizer.has_stopped())
}

fn tide(reasoning: &str, text: &str) -> Option<Parsed> {
    parsed_as(reasoning, text, &[("tide", json!({"port": "Brest"}))])
}

#[test]
fn channels_part_the_reasoning_from_the_answer() {
    let tokenizer = fixture().tokenizer;
    for (parts, reasoning, text) in [
        (&[ANALYSIS, FINAL, "日本 🙂"][..], "Hmm.", "日本 🙂"),
        (&[ANALYSIS, PREAMBLE, ANALYSIS, FINAL, "Yes."], "Hmm.\n\nHmm.", "I will look.\n\nYes."),
        (&["<|channel|>final <|constrain|>json<|message|>7"], "", "7"),
        (&["<|channel|>commentary to=assistant", ANALYSIS, FINAL, "Yes."], "Hmm.", "Yes."),
        (&["<|channel|>analysis<|message|>Hmm.", FINAL, "Yes."], "Hmm.", "Yes."),
        (&[" to=python<|channel|>commentary<|message|>print(1)"], "print(1)", ""),
        (&[FINAL, "Yes.<|end|><|start|>user<|message|>Thanks"], "Thanks", "Yes."),
        (&["tomorrow, without a header"], "", "tomorrow, without a header"),
    ] {
        let ids = tokenizer.encode_raw(&parts.concat()).unwrap();
        assert_eq!(read_freely(&ids, &[]), (reasoning.into(), text.into(), false));
    }
}

#[test]
fn a_reply_that_is_cut_anywhere_shows_nothing_of_a_header() {
    let ids = fixture().tokenizer.encode_raw(&[ANALYSIS, " to=assistant", FINAL, "Yes."].concat()).unwrap();
    for len in 0..ids.len() {
        let (reasoning, text, _) = read_freely(&ids[..len], &[]);
        assert!("Hmm.".starts_with(&reasoning) && "Yes.".starts_with(&text), "{reasoning} {text}");
    }
}

#[test]
fn text_that_spells_a_marker_is_text() {
    let fixture = with_tools();
    let spelled = format!("It ends with <|end|><|start|>assistant{CALL}");
    let ids = [fixture.tokenizer.encode_raw(FINAL).unwrap(), fixture.tokenizer.encode(&spelled).unwrap()].concat();
    assert_eq!(read_freely(&ids, &[]).1, spelled);
    assert_eq!(fixture.compile().unwrap().read(ids).map(Streamed::parsed), parsed_as("", &spelled, &[]));
    assert_eq!(fixture.compile().unwrap().read(fixture.tokenizer.encode(FINAL).unwrap()), None);
}

#[test]
fn stop_strings_concern_the_answer() {
    let reply = [ANALYSIS, FINAL, "Yes. Hmm.<|end|><|start|>assistant", FINAL, "No."].concat();
    let ids = fixture().tokenizer.encode_raw(&reply).unwrap();
    assert_eq!(read_freely(&ids, &["Hmm", "final"]), ("Hmm.".into(), "Yes. ".into(), true));
    assert_eq!(read_freely(&ids, &["<|end|>"]), ("Hmm.".into(), "Yes. Hmm.".into(), true));
}

#[test]
fn a_call_has_its_recipient_before_or_after_its_channel() {
    let fixture = with_tools();
    for header in [
        "<|channel|>commentary to=functions.tide <|constrain|>json",
        "<|channel|>commentary to=functions.tide<|constrain|>json",
        "<|channel|>analysis to=functions.tide",
        " to=functions.tide<|channel|>commentary json",
        " to=functions.tide<|channel|>analysis <|constrain|>json",
    ] {
        let call = format!(r#"{header}<|message|>{{"port": "Brest"}}"#);
        assert_eq!(read(&fixture, &[&call]), tide("", ""), "{header}");
        assert_eq!(read(&fixture, &[ANALYSIS, PREAMBLE, &call]), tide("Hmm.", "I will look."), "{header}");
        for (valid, invalid) in [("tide", "tidy"), ("functions.tide", "python"), ("\"Brest\"", "7"), ("}", "")] {
            assert_eq!(read(&fixture, &[&call.replace(valid, invalid)]), None, "{header} {invalid}");
        }
    }
    let longer_name = "<|channel|>commentary to=functions.tides<|message|>{}";
    assert_eq!(read(&fixture, &[longer_name]), parsed_as("", "", &[("tides", json!({}))]));
    assert_eq!(read(&fixture, &[CALL, "<|end|><|start|>assistant", CALL]), None);
}

#[test]
fn each_tool_choice_is_enforced() {
    let mut fixture = with_tools();
    let answer = &format!("{FINAL}Yes.")[..];
    let preamble_and_call = &format!("{PREAMBLE}{CALL}")[..];
    let cases: [(ToolChoice, &[&str]); 5] = [
        (ToolChoice::Auto, &[answer, CALL, preamble_and_call]),
        (ToolChoice::None, &[answer]),
        (ToolChoice::Required, &[CALL]),
        (ToolChoice::Named("tide".into()), &[CALL]),
        (ToolChoice::Named("tides".into()), &[]),
    ];
    for (choice, allowed) in cases {
        fixture.chat.tool_choice = choice;
        for reply in [answer, CALL, preamble_and_call, ""] {
            let is_allowed = read(&fixture, &[ANALYSIS, reply]).is_some();
            assert_eq!(is_allowed, allowed.contains(&reply), "{:?}: {reply}", fixture.chat.tool_choice);
        }
    }
}

#[test]
fn a_schema_or_a_grammar_holds_in_the_final_channel() {
    let by_schema = Fixture { schema: Some(json!({"enum": [1, 22]})), ..fixture() };
    let by_grammar = Fixture { grammar: Some(Grammar::choice(&["1", "22"]).unwrap()), ..fixture() };
    for mut fixture in [by_schema, by_grammar] {
        assert_eq!(read(&fixture, &[ANALYSIS, FINAL, "22"]), parsed_as("Hmm.", "22", &[]));
        assert_eq!(read(&fixture, &["<|channel|>final <|constrain|>json<|message|>1"]), parsed_as("", "1", &[]));
        for parts in [&["1"][..], &[FINAL, "3"], &[PREAMBLE, FINAL, "1"], &["<|channel|>analysis<|message|>1"]] {
            assert_eq!(read(&fixture, parts), None, "{parts:?}");
        }
        fixture.chat.think = Some(false);
        assert_eq!(read(&fixture, &["22"]), parsed_as("", "22", &[]));
    }
    let both = Fixture { schema: Some(json!({"const": 1})), ..with_tools() };
    assert_eq!(read(&both, &[ANALYSIS, CALL]), tide("Hmm.", ""));
    assert_eq!(read(&both, &[ANALYSIS, FINAL, "1"]), parsed_as("Hmm.", "1", &[]));
}

#[test]
fn without_thinking_the_model_may_still_call() {
    let mut fixture = with_tools();
    fixture.chat.think = Some(false);
    assert_eq!(read(&fixture, &[CALL]), tide("", ""));
    assert_eq!(read(&fixture, &[FINAL, "Yes."]), parsed_as("", "Yes.", &[]));
    assert_eq!(read(&fixture, &[ANALYSIS, CALL]), None);

    fixture.chat.messages.push(Message::assistant("Let me"));
    fixture.chat.continues = true;
    assert_eq!(read(&fixture, &[" see.<|end|><|start|>assistant", CALL]), tide("", " see."));
}
