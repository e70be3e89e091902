//! Prompts that are too large are refused early, and a refusal tells a client nothing of the server.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::{
    serve::{Answer, CHAT, Server},
    *,
};

/// Each route that takes a chat, and its field for the messages.
const CHAT_ROUTES: [(&str, &str); 6] = [
    (CHAT, "messages"),
    ("/v1/chat/completions/render", "messages"),
    ("/v1/responses", "input"),
    ("/v1/messages", "messages"),
    ("/v1/messages/count_tokens", "messages"),
    ("/api/chat", "messages"),
];

#[track_caller]
fn assert_refused(answer: &Answer, words: &[&str]) {
    let Answer { status, body, .. } = answer;
    assert!(
        *status == 400 && body.len() < 1500 && words.iter().all(|word| body.contains(word)),
        "{status} {body:.2000}"
    );
}

#[test]
fn a_chat_is_counted_before_it_is_read() {
    let server = Server::start(&[]);
    // Reading would find that these are no messages and no parts.
    let messages = json!(vec![0; 32_769]);
    let parts = json!([{"role": "user", "content": vec![0; 1 << 18]}]);
    for (route, field) in CHAT_ROUTES {
        assert_refused(&server.post(route, &json!({field: messages, "max_tokens": 1})), &[field, "32768"]);
        assert_refused(&server.post(route, &json!({field: parts, "max_tokens": 1})), &[field, "262144"]);
    }
    let hello = json!([{"role": "user", "content": "Hi"}]);
    let body = json!({"messages": hello, "chat_template_kwargs": {"a": vec![0; 1 << 18]}});
    assert_refused(&server.post(CHAT, &body), &["chat_template_kwargs", "262144"]);
}

#[test]
fn only_a_count_goes_past_the_context() {
    let server = Server::start(&["-m", &tiny("qwen3")]);
    let chat = |digits: usize| json!({"model": "qwen3", "messages": [{"role": "user", "content": "7".repeat(digits)}]});
    let count =
        |digits| server.post("/v1/messages/count_tokens", &chat(digits)).json()["input_tokens"].as_u64().unwrap();
    assert_eq!(count(40_001) - count(1), 40_000);
    let answer = server.post("/v1/chat/completions/render", &chat(600));
    assert_refused(&answer, &["context_length_exceeded", "the context holds 512"]);
}

#[test]
fn the_ids_of_all_rendered_prompts_are_limited() {
    // A control token is the quickest to find.
    let prompts = vec!["<|eot_id|>".repeat(524_289); 2];
    let answer = Server::start(&[]).post("/v1/completions/render", &json!({"prompt": prompts}));
    assert_refused(&answer, &["`prompt`", "1048576 tokens in all"]);
}

#[test]
fn a_refusal_has_no_path_no_flag_and_no_long_quotation() {
    let folder = TempDir::new().unwrap();
    let template = folder.path().join("secret; template.jinja");
    let source = "{% set text = messages[0].content %}\
        {% if text == 'fail' %}{{ text | lacking }}\
        {% elif text == 'grow' %}{{ text * 99999999 }}\
        {% elif text != 'vanish' %}{{ raise_exception('No: ' ~ text) }}{% endif %}";
    fs::write(&template, source).unwrap();
    let server = Server::start(&["--chat-template", template.to_str().unwrap()]);
    let long = "x".repeat(9999);
    for (route, field) in CHAT_ROUTES {
        for (text, cause) in [("fail", "line 1"), ("grow", "the chat template "), ("vanish", "empty"), (&long, "No: x")]
        {
            let answer = server.post(route, &json!({field: [{"role": "user", "content": text}], "max_tokens": 1}));
            assert_refused(&answer, &[cause]);
            assert!(!answer.body.contains("secret") && !answer.body.contains("--"), "{}", answer.body);
        }
    }
    let hello = json!([{"role": "user", "content": "Hi"}]);
    let choice = json!({"type": "function", "function": {"name": long}});
    assert_refused(&server.post(CHAT, &json!({"messages": hello, "tool_choice": choice})), &["not among the `tools`"]);
    let hosted = Server::start(&[]).post(CHAT, &json!({"messages": hello, "max_tokens": 1, "tools": [{"type": long}]}));
    assert!((20..200).contains(&hosted.warning().len()), "{}", hosted.headers);
}

#[test]
fn the_items_of_one_answer_are_joined() {
    let server = Server::start(&[]);
    let said = |role: &str, text: &str| json!({"role": role, "content": text});
    let ids = |input: Value| server.post("/v1/responses/render", &json!({"input": input})).json()["token_ids"].take();
    let apart = json!([said("user", "Go"), said("assistant", "a"), said("assistant", "b"), said("user", "On")]);
    let joined = ids(json!([said("user", "Go"), said("assistant", "a\n\nb"), said("user", "On")]));
    assert!(joined.is_array() && ids(apart) == joined);
}
