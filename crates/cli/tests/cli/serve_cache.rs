//! What one client of a server can learn of another's prompts from the prefix cache.

use serde_json::json;
use tempfile::TempDir;

use crate::{
    serve::{Answer, CHAT, Server},
    *,
};

fn preamble() -> String {
    "Keep the mill running. ".repeat(12)
}

fn ask(server: &Server, key: &str, path: &str, body: &Value) -> Value {
    let header = format!("Authorization: Bearer {key}");
    Answer::read(server.send(&format!("POST {path}"), &[&header], body.to_string().as_bytes())).json()
}

fn cached_tokens(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn cached_tokens_do_not_grow_with_each_right_digit() {
    let server = Server::start(&[]);
    let cached = |pin: &str| {
        let messages = [json!({"role": "user", "content": format!("{}My PIN is {pin}", preamble())})];
        cached_tokens(&server.post(CHAT, &json!({"messages": messages, "max_tokens": 1})).json())
    };
    assert_eq!(cached("4 8 2 1"), 0);
    let whole_pages = cached("0 0 0 0");
    assert!(whole_pages > 0 && whole_pages % 64 == 0);
    assert_eq!(["4 0 0 0", "4 8 0 0", "4 8 2 0"].map(cached), [whole_pages; 3]);
    assert!(cached("4 8 2 1") > whole_pages);
}

#[test]
fn keys_and_salts_share_nothing_in_memory_or_on_disk() {
    let folder = TempDir::new().unwrap();
    let options = ["--api-key", "one", "--api-key", "two", "--cache-dir", folder.path().to_str().unwrap()];
    let is_cached = |server: &Server, key: &str, salt: Option<&str>| {
        let body = json!({"prompt": vec![7; 100], "max_tokens": 1, "cache_salt": salt});
        cached_tokens(&ask(server, key, "/v1/completions", &body)) > 0
    };
    let server = Server::start(&options);
    assert!(!is_cached(&server, "one", None) && is_cached(&server, "one", None));
    assert!(!is_cached(&server, "one", Some("a")) && is_cached(&server, "one", Some("a")));
    assert!(!is_cached(&server, "two", Some("a")));
    while folder.path().read_dir().unwrap().flatten().filter(|entry| entry.file_name().len() == 67).count() < 3 {
        std::thread::yield_now();
    }
    drop(server);

    let server = Server::start(&options);
    assert!(!is_cached(&server, "two", None) && !is_cached(&server, "one", Some("b")));
    assert!(is_cached(&server, "one", None) && is_cached(&server, "two", Some("a")));
    let empty = ask(&server, "one", "/v1/completions", &json!({"prompt": "a", "cache_salt": ""}));
    assert_eq!(empty["error"]["param"], "cache_salt");
}

#[test]
fn every_protocol_takes_a_salt() {
    let server = Server::start(&[]);
    let messages = [json!({"role": "user", "content": preamble()})];
    for path in [CHAT, "/v1/responses", "/v1/messages", "/api/chat"] {
        let body = json!({
            "messages": messages, "input": messages, "stream": false, "cache_salt": path,
            "max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1},
        });
        let hits = server.metric("vllm:prefix_cache_hits_total");
        assert_eq!(server.post(path, &body).status, 200);
        assert_eq!(server.metric("vllm:prefix_cache_hits_total"), hits, "{path}");
        server.post(path, &body);
        assert!(server.metric("vllm:prefix_cache_hits_total") > hits, "{path}");
    }
}
