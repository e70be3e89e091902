//! The three kinds of fields: what defines the answer, a hint, and a request to drop input.

use serde_json::json;

use crate::{serve::*, *};

const COMPLETIONS: &str = "/v1/completions";
const PIECES: [&str; 4] = ["Alpha", " Beta", " Gamma", " Delta"];

/// The routes that take a chat, each with the place of the answer's text.
const CHAT_ROUTES: [(&str, &str); 4] = [
    (CHAT, "/choices/0/message/content"),
    ("/v1/responses", "/output/0/content/0/text"),
    ("/v1/messages", "/content/0/text"),
    ("/api/chat", "/message/content"),
];

/// A request to one of the [`CHAT_ROUTES`].
fn request(path: &str, messages: Value, more: &Value) -> Value {
    let mut body = match path {
        "/v1/responses" => json!({"input": messages}),
        "/v1/messages" => json!({"messages": messages, "max_tokens": 20}),
        _ => json!({"messages": messages, "stream": false}),
    };
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn go() -> Value {
    json!([{"role": "user", "content": "Go"}])
}

#[test]
fn the_fields_of_llama_cpp_and_vllm_change_the_answer() {
    let server = Server::saying(&PIECES, &[]);
    let ask = |more: Value| server.post(CHAT, &request(CHAT, go(), &more));
    let whole = ask(json!({"return_token_ids": true})).ok();
    let ids = &whole["choices"][0]["token_ids"];
    assert_eq!(whole["prompt_token_ids"].as_array().unwrap().len(), whole["usage"]["prompt_tokens"]);
    for (more, text) in [
        (json!({"n_predict": 2}), "Alpha Beta"),
        (json!({"max_tokens": -1}), "Alpha Beta Gamma Delta"),
        (json!({"stop": " Gam", "include_stop_str_in_output": true}), "Alpha Beta Gam"),
        (json!({"stop_token_ids": [ids[2]]}), "Alpha Beta"),
        (json!({"stop": "Alpha", "min_tokens": 2}), "Alpha Beta Gamma Delta"),
        (json!({"allowed_token_ids": [ids[1], ids[4]]}), " Beta"),
        (json!({"xtc_probability": 1, "xtc_threshold": 0.1, "max_tokens": 1, "top_k": 2}), " Beta"),
        (json!({"guided_choice": ["Alpha Delta", "Omega"]}), "Alpha Delta"),
        (json!({"structured_outputs": {"regex": "Alpha( Gamma)+"}}), "Alpha Gamma"),
        (json!({"guided_json": r#"{"const": 7}"#}), "7"),
    ] {
        let answer = ask(more.clone());
        assert_eq!((&answer.ok()["choices"][0]["message"]["content"], answer.warning()), (&json!(text), ""), "{more}");
    }
}

#[test]
fn every_route_honours_a_grammar_refuses_an_adapter_and_names_a_hint() {
    let server = Server::saying(&PIECES, &[]);
    for (path, text) in CHAT_ROUTES {
        let ask = |more: Value| server.post(path, &request(path, go(), &more));
        let plain = ask(json!({"mirostat": 0, "lora": []}));
        assert_eq!((plain.ok().pointer(text).unwrap(), plain.warning()), (&json!(PIECES.concat()), ""), "{path}");
        assert_eq!(ask(json!({"grammar": "root ::= \"Alpha\" \"!\""})).ok().pointer(text).unwrap(), "Alpha!");
        for (field, value) in
            [("mirostat", json!(2)), ("lora", json!([{"id": 0, "scale": 1}])), ("grammar", json!("a"))]
        {
            let answer = ask(json!({field: value}));
            assert!(answer.status == 400 && answer.body.contains(&format!("`{field}`")), "{path}: {}", answer.body);
        }
        let hinted = ask(json!({"verbosity": "low", "é\r\nSet-Cookie: a": 1, "tools": [{"type": "web_search"}]}));
        assert_eq!(hinted.ok().pointer(text), plain.ok().pointer(text));
        assert!(["`verbosity`", "web_search"].iter().all(|name| hinted.warning().contains(name)), "{}", hinted.headers);
        assert!(!hinted.headers.contains("\nset-cookie"));
    }
    server.wait_for_log("`verbosity`");
}

#[test]
fn the_spellings_of_other_protocols_are_honoured() {
    let server = Server::saying(&PIECES, &[]);
    for (path, text) in CHAT_ROUTES {
        for more in [
            json!({"max_tokens": 2}),
            json!({"max_tokens": null, "options": {"num_predict": 2}}),
            json!({"stop": " Gamma"}),
            json!({"stop_sequences": [" Gamma"]}),
        ] {
            assert_eq!(
                server.post(path, &request(path, go(), &more)).ok().pointer(text).unwrap(),
                "Alpha Beta",
                "{more}"
            );
        }
    }
    let prompt = |more: Value| server.post("/apply-template", &request(CHAT, go(), &more)).ok();
    let off = prompt(json!({"reasoning_effort": "none"}));
    assert_ne!(off, prompt(json!({})));
    for more in [
        json!({"reasoning": {"effort": "none"}}),
        json!({"reasoning": {"enabled": false}}),
        json!({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}),
        json!({"enable_thinking": false}),
    ] {
        assert_eq!(prompt(more), off);
    }
    let unlisted = server.post(CHAT, &hello(json!({"samplers": ["top_k"], "temperature": 0})));
    assert!(unlisted.warning().ends_with("lacks them: temperature"), "{}", unlisted.headers);
    let forced = json!({"tool_choice": "required", "tools": [{"type": "function", "function": {"name": "f"}}], "max_tokens": 99});
    assert!(server.post("/api/chat", &request("/api/chat", go(), &forced)).ok()["message"]["content"] == "");
}

#[test]
fn reasoning_and_a_lenient_schema_are_hints() {
    let server = Server::start(&[]);
    let schema = json!({"strict": false, "schema": {"type": "boolean", "not": {"const": true}}});
    for (path, more, named) in [
        (CHAT, json!({"reasoning_effort": "high"}), "`reasoning_effort`"),
        (CHAT, json!({"store": true}), "`store`"),
        (CHAT, json!({"response_format": {"type": "json_schema", "json_schema": schema}}), "`not`"),
        ("/v1/messages", json!({"thinking": {"type": "enabled", "budget_tokens": 1024}}), "`thinking`"),
        ("/api/chat", json!({"think": true, "options": {"num_predict": 1}, "stream": false}), "`think`"),
    ] {
        let answer = server.post(path, &hello(more));
        assert!(answer.status == 200 && answer.warning().contains(named), "{}\n{}", answer.headers, answer.body);
    }
}

#[test]
fn a_long_chat_is_refused_in_the_protocols_words_unless_it_may_be_truncated() {
    let turn = [json!({"role": "user", "content": "1 2 3 4 5 6"}), json!({"role": "assistant", "content": "7"})];
    let messages: Value = turn.into_iter().cycle().take(61).collect();
    let plain = Server::saying(&PIECES, &["--context", "256"]);
    let truncating = Server::saying(&PIECES, &["--context", "256", "--truncate"]);
    for (path, text) in CHAT_ROUTES {
        let ask = |server: &Server, more: Value| server.post(path, &request(path, messages.clone(), &more));
        let words = match path {
            "/v1/messages" => ["prompt is too long: ", " tokens > 256 maximum"],
            _ => ["This model's maximum context length is 256 tokens", "--truncate"],
        };
        for refused in [ask(&plain, json!({})), ask(&truncating, json!({"truncate": false}))] {
            assert!(
                refused.status == 400 && words.iter().all(|words| refused.body.contains(words)),
                "{}",
                refused.body
            );
        }
        for answer in [
            ask(&plain, json!({"truncate": true})),
            ask(&plain, json!({"truncation": "auto"})),
            ask(&truncating, json!({})),
        ] {
            let body = answer.ok();
            assert_eq!((body.pointer(text).unwrap(), &body["truncated"]), (&json!(PIECES.concat()), &json!(true)));
            assert!(answer.warning().contains("oldest messages"), "{}", answer.headers);
        }
    }
    assert_eq!(truncating.post(CHAT, &hello(json!({}))).ok()["truncated"], Value::Null);
}

#[test]
fn what_javascript_and_its_libraries_send_is_text() {
    let server = Server::start(&["-m", &tiny("bert")]);
    let prompt = |content: &str| {
        let body = format!(r#"{{"messages": [{{"role": "user", "content": "{content}"}}]}}"#);
        Answer::read(server.send("POST /apply-template", &[], body.as_bytes())).ok()
    };
    assert_eq!(
        prompt(r"\ude42 cut \ud83d\ud83d\ude42 \\ud83d \ud83d"),
        prompt("\u{fffd} cut \u{fffd}🙂 \\\\ud83d \u{fffd}")
    );

    let with_result = |content: Value| {
        let call =
            json!({"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]});
        let messages = json!([go()[0], call, {"role": "tool", "tool_call_id": "a", "content": content}]);
        server.post("/apply-template", &json!({"messages": messages})).ok()
    };
    assert_eq!(with_result(Value::Null), with_result("".into()));
    for (path, list) in [("/v1/embeddings", "data"), ("/api/embed", "embeddings")] {
        assert_eq!(server.post(path, &json!({"input": ["a", ""]})).ok()[list].as_array().unwrap().len(), 2);
    }
}

#[test]
fn echo_scores_the_prompt_as_generating_it_did() {
    let server = Server::start(&[]);
    let first = json!({"prompt": [5, 6, 7], "max_tokens": 4, "logprobs": 1, "return_token_ids": true});
    let generated = &server.post(COMPLETIONS, &first).ok()["choices"][0];
    let ids = [&generated["prompt_token_ids"], &generated["token_ids"]].map(|ids| ids.as_array().unwrap().clone());
    let scoring = json!({"prompt": [ids.concat()], "max_tokens": 0, "echo": true, "logprobs": 1});
    let scored = server.post(COMPLETIONS, &scoring).ok();
    let logprobs = scored["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    assert_eq!((&logprobs[0], &scored["usage"]["completion_tokens"]), (&Value::Null, &json!(0)));
    assert_eq!(json!(logprobs[3..]), generated["logprobs"]["token_logprobs"]);
}
