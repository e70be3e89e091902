//! gpt-oss's Harmony format, from messages to a reply. `crates/text/src/grammar/tests/harmony.rs` has its parser and
//! its grammar.

use serde_json::json;
use tokenmill::{Chat, Message, Prompt, StopReason, Tool, ToolChoice};
use tokenmill_testing::{HARMONY_TOKENS, ScriptedModel, write_with_tokens};

use crate::*;

const NEXT: &str = "<|end|><|start|>assistant";

fn template() -> String {
    fs::read_to_string(fixture("templates/harmony.jinja")).unwrap()
}

/// A model with random weights.
fn model_with(template: &str) -> (Model, TempDir) {
    let folder = TempDir::new().unwrap();
    write_with_tokens(folder.path(), &HARMONY_TOKENS, template);
    (Model::load(folder.path()).unwrap(), folder)
}

fn question() -> Chat {
    Chat::new(vec![Message::user("Go")])
}

fn with_tool(parameters: Value) -> Chat {
    let mut chat = question();
    chat.set_tools(vec![Tool::from_json(json!({"name": "tide", "parameters": parameters})).unwrap()]);
    chat
}

fn two_calls() -> Chat {
    let call = |id: &str| json!({"id": id, "function": {"name": "tide", "arguments": {"port": id}}});
    let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "content": format!("At {id}")});
    let calls = [call("A"), call("B")];
    let turn = json!({"role": "assistant", "content": "Well.", "reasoning_content": "Hmm.", "tool_calls": calls});
    let mut chat = with_tool(json!({"properties": {"port": {"type": "string"}}}));
    chat.messages.extend([turn, result("B"), result("A")].map(|message| Message::from_json(message).unwrap()));
    chat
}

fn after_question(model: &Model, chat: Chat) -> String {
    model.tokenizer().render(&chat.into()).unwrap().split_once("Go").unwrap().1.to_owned()
}

#[test]
fn the_end_of_a_message_does_not_stop_the_reply() {
    let (model, _folder) = model_with(&template());
    let stops = Vec::from_iter(model.info().stop_tokens.iter().map(|(_, text)| text));
    assert_eq!(stops, ["<|im_end|>", "<|return|>", "<|call|>"]);
    assert!(model.info().can_think);
}

#[test]
fn thinking_is_switched_off_by_the_end_of_the_prompt() {
    let (model, _folder) = model_with(&template());
    let ending = |mut chat: Chat, think| {
        chat.think = think;
        after_question(&model, chat)
    };
    let mut begun = Chat::new(vec![Message::user("Go"), Message::assistant("So")]);
    begun.continues = true;
    assert_eq!([ending(question(), None), ending(question(), Some(true))], [NEXT, NEXT]);
    assert_eq!(ending(question(), Some(false)), format!("{NEXT}<|channel|>final<|message|>"));
    assert_eq!(ending(with_tool(Value::Null), Some(false)), format!("{NEXT}<|channel|>analysis<|message|>{NEXT}"));
    assert_eq!(ending(begun, None), format!("{NEXT}<|channel|>final<|message|>So"));
}

#[test]
fn the_model_gets_only_the_efforts_and_tools_that_can_work() {
    let (model, _folder) = model_with(&template());
    let render = |name: &str, value: Value| {
        let mut chat = question();
        chat.variables.insert(name.into(), value);
        model.tokenizer().render(&chat.into())
    };
    for (asked, given) in [("minimal", "low"), ("medium", "medium"), ("max", "high")] {
        assert!(render("reasoning_effort", asked.into()).unwrap().contains(&format!("Effort: {given}<")));
    }
    assert_refused(render("builtin_tools", json!(["python"])), &["`builtin_tools`"]);
}

#[test]
fn past_calls_are_shown_one_at_a_time_after_their_reasoning_and_preamble() {
    let (model, _folder) = model_with(&template());
    let round = |port: &str| {
        format!(
            " to=functions.tide<|channel|>commentary json<|message|>{{\"port\": \"{port}\"}}<|call|>\
             <|start|>tool<|message|>At {port}{NEXT}"
        )
    };
    let start = format!("{NEXT}<|channel|>analysis<|message|>Hmm.{NEXT}<|channel|>commentary<|message|>Well.{NEXT}");
    assert_eq!(after_question(&model, two_calls()), [start, round("A"), round("B")].concat());
}

#[test]
fn a_schema_that_the_template_hides_goes_in_the_description() {
    let (model, _folder) = model_with(&template());
    let render = |port: Value| model.tokenizer().render(&with_tool(json!({"properties": {"port": port}})).into());
    assert!(render(json!({"type": "string"})).unwrap().contains(" tide:(port)"));
    assert!(render(json!({"properties": {"quay": {"type": "string"}}})).unwrap().contains("\"quay\""));
}

#[test]
fn no_message_makes_a_control_token() {
    let (model, _folder) = model_with(&template());
    let count_markers = |text: &str| {
        let call = json!({"function": {"name": text, "arguments": {text: text}}});
        let turn = json!({"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]});
        let messages = [turn, json!({"role": "tool", "content": text})].map(|it| Message::from_json(it).unwrap());
        let mut chat = Chat::new([&[Message::user(text)], &messages[..], &[Message::assistant(text)]].concat());
        chat.set_tools(vec![Tool::new("f", text, json!({"properties": {text: {"properties": {text: {}}}}})).unwrap()]);
        chat.continues = true;
        let ids = model.tokenizer().encode_prompt(&Prompt::from(chat)).unwrap();
        Vec::from_iter(ids.into_iter().filter(|&id| id > 500))
    };
    assert_eq!(count_markers(&HARMONY_TOKENS.concat()), count_markers("text"));
}

#[test]
fn a_budget_ends_the_reasoning_and_the_answer_follows() {
    let (model, _folder) = model_with(&template());
    let id = |text: &str| model.tokenizer().encode(text).unwrap()[0];
    let mut settings = greedy(80);
    settings.max_thinking_tokens = Some(6);
    settings.log_probabilities = Some(0);
    // The model would choose the analysis channel each time, and never end a message.
    settings.logit_bias = vec![(id("a"), 100.0), (id("f"), 50.0)];
    let reply = model.generate(question(), &settings).unwrap().finish().unwrap();
    assert_eq!((reply.reasoning.as_deref(), reply.timings.thinking_tokens), (Some("aaaaaa"), 7));
    assert!(reply.text.starts_with("aaa") && reply.text.len() == reply.logprobs.len(), "{reply:?}");

    let mut chat = with_tool(json!({"properties": {"port": {"const": 7}}, "required": ["port"]}));
    chat.tool_choice = ToolChoice::Required;
    settings.max_tokens = Some(200);
    let reply = model.generate(chat, &settings).unwrap().finish().unwrap();
    assert_eq!((&*reply.text, reply.tool_calls.len(), reply.stop_reason), ("", 1, StopReason::Stop), "{reply:?}");
}

#[test]
fn the_second_turn_reuses_the_first_prompt() {
    let folder = TempDir::new().unwrap();
    let script = ["<|channel|>", "final ", "<|message|>", "It is 12.", "<|return|>"];
    let pieces = [&script[..], &["<|start|>", "<|end|>", "<|constrain|>", "<|call|>"]].concat();
    ScriptedModel { pieces: &pieces, special: &HARMONY_TOKENS, template: Some(&template()) }.write(folder.path());
    let model = Model::load(folder.path()).unwrap();
    let mut conversation = model.conversation(Chat::default());
    let first = conversation.send("Go ".repeat(50), &greedy(20)).unwrap().finish().unwrap();
    let second = conversation.send("Again", &greedy(20)).unwrap().finish().unwrap();
    assert_eq!((&*second.text, second.reasoning, second.stop_reason), ("It is 12.", None, StopReason::Stop));
    assert!(second.timings.cached_tokens >= first.prompt_ids.len(), "{:?}", second.timings);
}

#[test]
#[ignore = "needs outside files"]
fn the_published_template_takes_any_tool_and_history() {
    let (model, _folder) = model_with(&fs::read_to_string(outside("templates/openai-gpt-oss-120b.jinja")).unwrap());
    let history = after_question(&model, two_calls());
    let places = ["analysis<|message|>Hmm.", "commentary<|message|>Well.", "\"A\"}", "At A", "\"B\"}", "At B"];
    assert!(places.map(|text| history.find(text).expect(text)).is_sorted(), "{history}");

    let properties = json!({"days": {"type": "integer", "enum": [1, 2], "default": 1}, "at": {"$ref": "#/$defs/at"}});
    let chat = with_tool(json!({"properties": properties, "$defs": {"at": {"properties": {"quay": {}}}}}));
    let prompt = model.tokenizer().render(&chat.into()).unwrap();
    assert!(prompt.contains("days?: number, // default: 1") && prompt.contains("\"quay\""), "{prompt}");

    let unit = json!({"type": "string", "enum": ["celsius", "kelvin"]});
    for (schema, is_hidden) in [(unit.clone(), false), (json!({"anyOf": [unit, {"type": "null"}]}), true)] {
        let prompt = model.tokenizer().render(&with_tool(json!({"properties": {"unit": schema}})).into()).unwrap();
        assert!(prompt.contains("kelvin") && prompt.contains("JSON Schema") == is_hidden, "{prompt}");
    }
}
