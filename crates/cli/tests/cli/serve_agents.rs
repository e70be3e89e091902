//! Requests in the shapes that coding agents send. `tests/clients` runs the agents themselves.

use serde_json::json;

use crate::{serve::*, *};

const RESPONSES: &str = "/v1/responses";

/// The prompt of a request, as text.
fn prompt(server: &Server, path: &str, body: &Value) -> String {
    let ids = &server.post(&format!("{path}/render"), body).ok()["token_ids"];
    server.post("/detokenize", &json!({"tokens": ids})).ok()["content"].as_str().unwrap().to_owned()
}

fn codex_request(more_input: &[Value]) -> Value {
    let message = |role, text| json!({"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]});
    let input = [message("developer", "Be exact."), message("user", "<cwd>/src</cwd>"), message("user", "Fix it.")];
    let function = json!({"type": "function", "name": "close", "strict": false, "parameters": {"type": "object", "properties": {}}});
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: \"BEGIN\" LF /.+/ LF \"END\"\n%import common.LF"});
    json!({
        "model": "mill",
        "stream": true,
        "input": ([&input, more_input].concat()),
        "tools": [
            {"type": "custom", "name": "patch", "description": "Edits files.", "format": grammar},
            {"type": "namespace", "name": "helpers", "description": "Other agents.", "tools": [function]},
            {"type": "web_search", "external_web_access": false},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": true,
        "reasoning": {"summary": "auto"},
        "store": false,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "1"},
    })
}

/// The items of a streamed response, which is how Codex reads it.
fn streamed_items(answer: &Answer) -> Vec<Value> {
    let events = answer.events();
    assert_eq!(events.last().expect(&answer.body)["type"], "response.completed", "{}", answer.body);
    events
        .iter()
        .filter(|event| event["type"] == "response.output_item.done")
        .map(|event| event["item"].clone())
        .collect()
}

#[test]
fn codex_calls_a_custom_tool_under_its_grammar() {
    let pieces = [
        "<tool_call>",
        "\n{\"name\": \"patch\", \"arguments\": {\"input\": \"",
        "Forbidden",
        "BEGIN\\n\\\"a\\\"\\nEND\"}}\n",
        "</tool_call>",
    ];
    let server = Server::saying(&pieces, &[]);
    let answer = server.post(RESPONSES, &codex_request(&[]));
    let call = streamed_items(&answer).remove(0);
    assert_eq!([&call["type"], &call["name"], &call["input"]], ["custom_tool_call", "patch", "BEGIN\n\"a\"\nEND"]);
    assert!(answer.warning().contains("web_search"), "{}", answer.headers);

    let result = json!({"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Patched."});
    let next = prompt(&server, RESPONSES, &codex_request(&[call, result]));
    let places =
        ["Be exact.", "Fix it.", r#"BEGIN\n\"a\"\nEND"}}"#, "Patched."].map(|text| next.find(text).expect(&next));
    assert!(places.is_sorted());
}

#[test]
fn codex_gets_the_namespace_of_a_call() {
    let server = Server::saying(&["<tool_call>", "\n{\"name\": \"close\", \"arguments\": {}}\n", "</tool_call>"], &[]);
    let call = streamed_items(&server.post(RESPONSES, &codex_request(&[]))).remove(0);
    assert_eq!([&call["type"], &call["namespace"], &call["name"]], ["function_call", "helpers", "close"]);

    let mut limited = codex_request(&[json!({"type": "web_search_call", "id": "ws_1", "status": "completed"})]);
    limited["tool_choice"] =
        json!({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "helpers"}]});
    let offered = prompt(&server, RESPONSES, &limited);
    assert!(offered.contains("close") && !offered.contains("patch"), "{offered}");
}

#[test]
fn claude_codes_billing_line_never_reaches_the_prompt() {
    let server = Server::saying(&["Done."], &[]);
    let text = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let ask = |system: Value| {
        let body = json!({
            "system": system,
            "messages": [{"role": "user", "content": [text("Fix it.")]}, {"role": "system", "content": [text("It is Monday.")]}],
            "tools": [{"name": "Read", "input_schema": {"type": "object"}, "defer_loading": true}],
            "metadata": {"user_id": "1"},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        });
        let usage = &server.post("/v1/messages?beta=true", &body).ok()["usage"];
        ["input_tokens", "cache_read_input_tokens"].map(|key| usage[key].as_u64().unwrap())
    };
    let line = |hash| format!("x-anthropic-billing-header: cc_version=2.1.1; cch={hash};");
    let [tokens, _] = ask(json!("Be exact."));
    for system in [json!([text(&line("a1b2c")), text("Be exact.")]), json!(line("d3e4f") + "\nBe exact.")] {
        assert_eq!(ask(system), [1, tokens - 1]);
    }
    let [tokens, _] = ask(json!("A proxy's line.\nBe exact."));
    assert_eq!(ask(json!(format!("A proxy's line.\n{} flag;Be exact.", line("b")))), [1, tokens - 1]);
}

#[test]
fn opencodes_date_comes_after_its_tools() {
    let server = Server::saying(&["Done."], &[]);
    let system = "Be exact.\nAbout this machine:\n<env>\n  Today: Monday\n</env>\nBe kind.";
    let mut body = json!({
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": "Fix it."}],
        "tools": [{"type": "function", "function": {"name": "grep", "parameters": {"type": "object"}}}],
    });
    assert!(prompt(&server, CHAT, &body).contains(system));
    body["move_env_block"] = true.into();
    let moved = prompt(&server, CHAT, &body);
    let places = ["Be exact.\nBe kind.", "grep", "About this machine:", "Monday", "Fix it."]
        .map(|text| moved.find(text).expect(&moved));
    assert!(places.is_sorted(), "{moved}");
}

#[test]
fn a_stored_response_is_continued_read_and_deleted_by_its_owner_alone() {
    let server = Server::saying(&["Done."], &["--api-key", "one", "--api-key", "two"]);
    let call = |key: &str, line: &str, body: Value| {
        Answer::read(server.send(line, &[&format!("x-api-key: {key}")], body.to_string().as_bytes()))
    };
    let first = call("one", "POST /v1/responses", json!({"input": "First", "instructions": "Be exact."})).ok();
    let [get, delete] =
        ["GET", "DELETE"].map(|method| format!("{method} {RESPONSES}/{}", first["id"].as_str().unwrap()));
    assert_eq!(call("one", &get, json!({})).ok(), first);

    let next = json!({"input": "Second", "previous_response_id": first["id"]});
    let [before, after] = ["First", "Second"].map(|text| json!({"role": "user", "content": text}));
    let render = |body: Value| call("one", "POST /v1/responses/render", body).ok();
    let whole = render(json!({"input": [before, {"role": "assistant", "content": "Done."}, after]}));
    assert_eq!(render(next.clone()), whole);
    assert_eq!(
        render(json!({"input": [before, {"type": "item_reference", "id": first["output"][0]["id"]}, after]})),
        whole
    );

    let statuses = |key: &str| {
        [call(key, "POST /v1/responses", next.clone()), call(key, &get, json!({})), call(key, &delete, json!({}))]
            .map(|answer| answer.status)
    };
    assert_eq!([statuses("two"), statuses("one"), statuses("one")], [[400, 404, 404], [200; 3], [400, 404, 404]]);
    let unstored = call("one", "POST /v1/responses", json!({"input": "First", "store": false})).ok();
    assert_eq!(call("one", &format!("GET {RESPONSES}/{}", unstored["id"].as_str().unwrap()), json!({})).status, 404);
}

#[test]
fn a_response_to_instructions_alone_is_continued() {
    let server = Server::saying(&["Done."], &[]);
    let first = server.post(RESPONSES, &json!({"instructions": "Greet me.", "input": []})).ok();
    let render = |body: Value| server.post("/v1/responses/render", &body).ok();
    assert_eq!(
        render(json!({"input": "Next", "previous_response_id": first["id"]})),
        render(json!({"input": [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Next"}]}))
    );
}
