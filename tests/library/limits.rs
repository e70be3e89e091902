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
    let half = ",".repeat(1 << 19);
    render("f", &[half.clone(), half.clone()]).unwrap();
    assert_refused(render("f", &[half.clone(), half + ","]), &["`tool_calls`", "1048576"]);
}
