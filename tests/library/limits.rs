//! Limits at their values and just past them. `tools/try_limits.py` tries more, through the binary.

use serde_json::json;
use tokenmill::{Chat, LoadOptions, Message, Prompt, Tokenizer};

use crate::*;

#[test]
fn the_request_after_the_last_place_is_refused() {
    // A reply pauses after 256 tokens that nobody has read, so none of these ends.
    let (model, mut settings) = (Model::load(tiny("llama")).unwrap(), greedy(400));
    settings.ignore_eos = true;
    let start = || model.generate(Prompt::Ids(vec![1]), &settings);
    let mut waiting = Vec::from_iter((0..4096).map(|_| start().unwrap()));
    assert_refused(start().and_then(|stream| stream.finish()), &["4096 requests"]);
    let last = waiting.pop().unwrap();
    drop(waiting);
    assert_eq!(last.finish().unwrap().output_ids.len(), 400);
}

#[test]
fn a_tokenizer_cannot_lengthen_text_without_bound() {
    let load = |copy: Copy| Tokenizer::load(copy.path(""), &LoadOptions::default());
    let changed = |key, value| Copy::of("llama").set("tokenizer.json", key, value);
    let replace = |len| json!({"type": "Replace", "pattern": {"String": "a"}, "content": "a".repeat(len)});
    // Its pre-tokenizer counts for 4.
    load(changed("normalizer", replace(1024))).unwrap();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let mut added = read_json(tiny("llama/tokenizer.json"))["added_tokens"].take();
    (added[0]["content"], added[0]["normalized"]) = ("a".into(), true.into());
    let doubling = json!({"type": "Sequence", "normalizers": vec![replace(2); 13]});
    for copy in [
        changed("normalizer", replace(1025)),
        changed("normalizer", json!({"type": "Prepend", "prepend": "a".repeat(1024)})),
        changed("normalizer", doubling).set("tokenizer.json", "added_tokens", added),
        changed("pre_tokenizer", json!({"type": "Sequence", "pretokenizers": vec![bytes; 7]})),
    ] {
        assert_refused(load(copy), &["tokenizer.json", "4096 times as long"]);
    }
}

#[test]
fn earlier_calls_cannot_outgrow_their_messages() {
    let tokenizer = Tokenizer::load(tiny("qwen3"), &LoadOptions::default()).unwrap();
    let render = |name: &str, arguments: &[String]| {
        let calls =
            Value::from_iter(arguments.iter().map(|text| json!({"function": {"name": name, "arguments": text}})));
        let rest = [json!({"role": "assistant", "tool_calls": calls}), json!({"role": "tool", "content": "Hail"})];
        let messages = [Message::user("Go")].into_iter().chain(rest.map(|json| Message::from_json(json).unwrap()));
        tokenizer.render(&Chat::new(messages.collect()).into()).map(drop)
    };
    render(&"f".repeat(128), &["{}".into()]).unwrap();
    assert_refused(render(&"f".repeat(129), &["{}".into()]), &["`tool_calls`", "128 bytes"]);
    let list = format!("[0{}]", ",0".repeat(130_000));
    render("f", &[list.clone(), list.clone(), format!("{list:?}")]).unwrap();
    assert_refused(render("f", &[list.clone(), list.clone(), list]), &["calls", "262144"]);
    let nested = |depth: usize| ["[".repeat(depth) + &"0,".repeat(30_000) + &"]".repeat(depth)];
    render("f", &nested(60)).unwrap();
    assert_refused(render("f", &nested(70)), &["depths", "2097152"]);
}

#[test]
fn a_chat_has_at_most_32768_messages() {
    let validate = |count| Prompt::from(Chat::new(vec![Message::user("Hi"); count])).validate();
    validate(32_768).unwrap();
    assert_refused(validate(32_769), &["32769 messages", "32768"]);
}

#[test]
fn a_long_prompt_is_not_tokenized_to_its_end() {
    let model = Copy::of("qwen3").set("config.json", "max_position_embeddings", 40_000.into()).load().unwrap();
    let message = model.generate(Prompt::Raw("7".repeat(300_000)), &greedy(1)).unwrap_err().to_string();
    let counted = message.strip_prefix("the prompt has at least ").and_then(|rest| rest.split(' ').next());
    assert!((40_001..60_000).contains(&counted.expect(&message).parse().unwrap()), "{message}");
}
