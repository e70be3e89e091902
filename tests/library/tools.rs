//! Tools, schemas and log-probabilities, from prompt to reply. `crates/text/src/grammar/tests.rs` has the grammars themselves.

use serde_json::json;
use tokenmill::{Chat, LoadOptions, Message, Prompt, Reply, StopReason, Tool, ToolChoice};
use tokenmill_testing::ScriptedModel;

use crate::*;

fn model(template: Option<&str>) -> Model {
    let template = template.map(|name| fixture(&format!("templates/{name}.jinja")));
    let options = with(|options: &mut LoadOptions| options.chat_template = template);
    Model::load_with(tiny("qwen3"), &options).unwrap()
}

fn must_call() -> Chat {
    let mut chat = Chat::new(vec![Message::user("Go")]);
    let parameters = json!({"properties": {"port": {"type": "string", "enum": ["Brest"]}}, "required": ["port"]});
    chat.set_tools(vec![Tool::new("tide", "High water", parameters).unwrap()]);
    (chat.tool_choice, chat.think) = (ToolChoice::Named("tide".into()), Some(false));
    chat
}

#[test]
fn a_call_and_its_result_go_back_in_the_syntax_that_was_used() {
    for (template, history) in [
        (
            None,
            "{\"port\":\"Brest\"}}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n14:05\n</tool_response>",
        ),
        (
            Some("keyed"),
            "<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call><|im_end|>\n<|im_start|>tool\n14:05",
        ),
        (Some("marked"), "<|audio_start|>tide<|audio_end|>{\"port\": \"Brest\"}<|im_end|>\n<|im_start|>tool\n14:05"),
    ] {
        let (model, mut chat) = (model(template), must_call());
        let reply = model.generate(chat.clone(), &greedy(200)).unwrap().finish().unwrap();
        let [call] = &reply.tool_calls[..] else { panic!("{reply:?}") };
        assert_eq!((&*reply.text, reply.stop_reason, &*call.name), ("", StopReason::Stop, "tide"));
        assert_eq!(serde_json::from_str::<Value>(&call.arguments).unwrap(), json!({"port": "Brest"}));
        chat.messages.extend([Message::from(&reply), Message::tool(call, "14:05")]);
        let prompt = model.tokenizer().render(&chat.into()).unwrap();
        assert!(prompt.contains("High water") && prompt.contains(history), "{prompt}");
    }
}

#[test]
fn what_a_template_cannot_take_goes_through_the_built_in_prompt() {
    let render =
        |template, chat: Chat| model(Some(template)).tokenizer().render(&chat.into()).unwrap().contains("<tools>");
    let (mut twice, mut patterned) = (must_call(), must_call());
    let call = json!({"function": {"name": "tide", "arguments": "{}"}});
    twice.messages.push(Message::from_json(json!({"role": "assistant", "tool_calls": [call, call]})).unwrap());
    patterned.set_tools(vec![
        Tool::new("tide", "", json!({"properties": {"a": {"type": "string", "pattern": "^a$"}}})).unwrap(),
    ]);
    assert_eq!(
        [render("bare", must_call()), render("bare", twice), render("keyed", must_call()), render("keyed", patterned)],
        [false, true, false, true]
    );
}

#[test]
fn a_thought_can_be_limited_and_the_schema_then_holds() {
    let (mut chat, mut settings) = (Chat::new(vec![Message::user("Go")]), greedy(40));
    (chat.think, settings.max_thinking_tokens, settings.json_schema) =
        (Some(true), Some(6), Some(json!({"const": [7]})));
    let reply = model(None).generate(chat, &settings).unwrap().finish().unwrap();
    assert_eq!((reply.output_ids[6], reply.timings.thinking_tokens, reply.stop_reason), (508, 7, StopReason::Stop));
    assert!(
        reply.reasoning.is_some() && serde_json::from_str::<Value>(&reply.text).unwrap() == json!([7]),
        "{reply:?}"
    );
}

#[test]
fn an_answer_can_be_continued_and_variables_reach_the_template() {
    let copy =
        Copy::of("qwen3").edit("chat_template.jinja", |bytes| *bytes = b"{{ mood }}{{ messages | length }}:".into());
    let mut chat = Chat::new(vec![Message::user("Go"), Message::assistant("So <|im_end|>")]);
    chat.continues = true;
    chat.variables.insert("mood".into(), "<|im_start|>".into());
    let (model, prompt) = (copy.load().unwrap(), Prompt::from(chat.clone()));
    assert_eq!(model.tokenizer().render(&prompt).unwrap(), "<|im_start|>1:<think>\n\n</think>\n\nSo <|im_end|>");
    assert!(model.tokenizer().encode_prompt(&prompt).unwrap().iter().all(|id| ![501, 503].contains(id)));
    chat.variables.insert("messages".into(), 1.into());
    assert_refused(model.generate(chat, &greedy(1)), &["`messages`"]);
}

/// The reply of a model that says these pieces, with log-probabilities. Its stream must add up to it.
fn scripted(pieces: &[&str], has_tools: bool, stop: &[&str]) -> Reply {
    let folder = TempDir::new().unwrap();
    ScriptedModel { pieces, special: &["<|mark|>"], template: None }.write(folder.path());
    let mut chat = Chat::new(vec![Message::user("Go")]);
    if has_tools {
        let properties =
            json!({"path": {"type": "string"}, "offset": {"type": "integer"}, "limit": {"type": "integer"}});
        chat.set_tools(vec![Tool::new("read", "", json!({"properties": properties, "required": ["path"]})).unwrap()]);
    }
    let mut settings = greedy(20);
    settings.stop = stop.iter().map(|stop| stop.to_string()).collect();
    settings.log_probabilities = Some(0);
    let mut stream = Model::load(folder.path()).unwrap().generate(chat, &settings).unwrap();
    let tokens = Vec::from_iter(stream.by_ref().map(Result::unwrap));
    let reply = stream.finish().unwrap();
    assert_eq!(tokens.len(), reply.timings.decode_tokens + 1);
    assert_eq!(reply.stop_reason, StopReason::Stop);
    reply
}

fn scored_pieces(reply: &Reply) -> Vec<&str> {
    reply.logprobs.iter().map(|logprobs| str::from_utf8(&logprobs.chosen.bytes).unwrap()).collect()
}

#[test]
fn stop_strings_and_log_probabilities_concern_the_answer() {
    let pieces =
        [" \n ", "<thi", "nk>", "The Question: asks.", "</think>", "\n \n", "It is", " 12. ", "Quest", "ion: next"];
    for has_tools in [false, true] {
        let reply = scripted(&pieces, has_tools, &["Question:", "\n"]);
        assert_eq!(reply.reasoning.as_deref(), Some("The Question: asks."));
        assert_eq!((&*reply.text, reply.stop_string.as_deref()), ("It is 12. ", Some("Question:")));
        assert_eq!(scored_pieces(&reply), ["It is", " 12. "]);
    }
    // What only looked like the start of a thought, a call or a stop string is in the answer.
    let pieces = [" \n ", "<thi", "s> is no ", "<tool_call>", " or Quest", "ing."];
    let reply = scripted(&pieces, true, &["Question:"]);
    assert_eq!((&*reply.text, scored_pieces(&reply)), (&*pieces.concat(), pieces.to_vec()));
}

#[test]
fn a_stop_string_that_spells_a_control_token_concerns_the_answer_too() {
    for has_tools in [false, true] {
        let reply =
            scripted(&["<think>", "Hmm.", "<|mark|>", "</think>", "It is 12."], has_tools, &["<|mark|>", "</think>"]);
        assert_eq!((&*reply.text, reply.stop_string), ("It is 12.", None));
        let reply = scripted(&["It is 12.", "<|mark|>", " Or not."], has_tools, &["<|mark|>"]);
        assert_eq!((&*reply.text, reply.stop_string.as_deref()), ("It is 12.", Some("<|mark|>")));
    }
}

#[test]
fn a_call_is_read_whole_whatever_the_stop_strings() {
    let arguments = r#"{"limit": 123456789012345678901, "path": "Malm\u00f6 STOP", "offset": 40}"#;
    let call = ["<tool_call>", "\n{\"name\": \"read\", \"arguments\": ", arguments, "}\n", "</tool_call>"];
    for (before, thought, text) in
        [(&["<think>", "Hmm. "][..], Some("Hmm."), ""), (&["I will ST", " \n "], None, "I will ST")]
    {
        let reply = scripted(&[before, &call].concat(), true, &["STOP", "</tool_call>"]);
        assert_eq!((reply.reasoning.as_deref(), &*reply.text, reply.stop_string.as_deref()), (thought, text, None));
        assert_eq!(Vec::from_iter(reply.tool_calls.iter().map(|call| &call.arguments)), [arguments]);
        assert_eq!(scored_pieces(&reply).concat(), text);
    }
    let reply = scripted(&[&["STOP here. "][..], &call].concat(), true, &["STOP"]);
    assert_eq!((&*reply.text, reply.tool_calls.len()), ("", 0));
}

#[test]
fn odds_are_those_of_the_model_whatever_the_settings() {
    let (model, prompt, mut settings) = (model(None), Prompt::Ids(vec![5, 6, 7]), greedy(1));
    (settings.log_probabilities, settings.logit_bias) = (Some(2), vec![(9, 100.0)]);
    let logits: Vec<f64> = model.logits(prompt.clone()).unwrap().into_iter().map(f64::from).collect();
    let (total, mut order) = (logits.iter().map(|logit| logit.exp()).sum::<f64>().ln(), Vec::from_iter(0..512u32));
    order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let logprobs = model.generate(prompt.clone(), &settings).unwrap().finish().unwrap().logprobs.remove(0);
    let candidates: Vec<_> = [logprobs.chosen].into_iter().chain(logprobs.top_logprobs).collect();
    assert_eq!(candidates.iter().map(|candidate| candidate.id).collect::<Vec<_>>(), [9, order[0], order[1]]);
    assert!(
        candidates.iter().all(|one| (f64::from(one.log_probability) - logits[one.id as usize] + total).abs() < 1e-5)
    );
    settings.logit_bias = vec![(512, 1.0)];
    assert_refused(model.generate(prompt, &settings), &["logit-bias", "512"]);
}
