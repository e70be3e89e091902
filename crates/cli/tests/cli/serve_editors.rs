//! What editors and front ends use: fill in the middle, llama.cpp's own routes, and Ollama's `context`.

use serde_json::json;

use crate::{serve::*, *};

#[test]
fn three_routes_fill_in_the_middle() {
    let pieces = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "a + b", "\n}", "<|fim_pad|>"];
    let server = Server::saying(&pieces, &["-m", &tiny("llama")]);
    for (path, mut body, text) in [
        ("/v1/completions", json!({"prompt": "return ", "suffix": ";"}), "/choices/0/text"),
        ("/api/generate", json!({"prompt": "return ", "suffix": ";", "stream": false}), "/response"),
        ("/infill", json!({"input_prefix": "ret", "prompt": "urn ", "input_suffix": ";"}), "/content"),
    ] {
        assert_eq!(server.post(path, &body).ok().pointer(text).unwrap(), "a + b\n}", "{path}");
        body["model"] = "llama".into();
        let refused = server.post(path, &body);
        assert!(refused.status == 400 && refused.body.contains("FIM"), "{}", refused.body);
    }
    // These are the fields that llama.vim sends.
    let body = json!({
        "input_prefix": "ret",
        "prompt": "urn ",
        "input_suffix": ";",
        "input_extra": [],
        "n_indent": 2,
        "samplers": ["top_k", "top_p", "infill"],
        "top_k": 1,
        "t_max_predict_ms": 100_000,
        "response_fields": ["content", "prompt", "timings/predicted_n"],
    });
    let answer = server.post("/infill", &body).ok();
    let prompt = "<|fim_prefix|>return <|fim_suffix|>;<|fim_middle|>";
    assert_eq!(answer, json!({"content": "a + b\n", "prompt": prompt, "timings/predicted_n": 2}));
}

#[test]
fn llama_cpps_routes_agree_with_transformers() {
    let server = Server::start(&[]);
    let golden: Value = serde_json::from_slice(&std::fs::read(tiny("llama/golden.json")).unwrap()).unwrap();
    let mut body = json!({"prompt": golden["prompt_ids"], "n_predict": 4, "temperature": 0, "return_tokens": true});
    let whole = server.post("/completion", &body).ok();
    assert_eq!(whole["tokens"], json!(golden["greedy_ids"].as_array().unwrap()[..4]));
    assert_eq!(whole["stop_type"], "limit");
    body["stream"] = true.into();
    let events = server.post("/completion", &body).events();
    assert_eq!(String::from_iter(events.iter().map(|event| event["content"].as_str().unwrap())), whole["content"]);
    assert_eq!(events.last().unwrap()["stop"], true);

    let tokens = &server.post("/tokenize", &json!({"content": "The mill é"})).ok()["tokens"];
    assert_eq!(*tokens, feed(tokenmill(&["tokenize", "-m", &tiny("llama"), "The mill é"]), "").json());
    assert_eq!(server.post("/detokenize", &json!({"tokens": tokens})).ok()["content"], "The mill é");
    assert_eq!(server.post("/detokenize", &json!({"tokens": [512]})).json()["error"]["code"], 400);
    let props = server.get("/props", &[]).ok();
    assert!(props["default_generation_settings"]["n_ctx"].as_u64() > Some(0) && props["chat_template"] != "");
    assert!(server.get("/openapi.json", &[]).ok()["paths"]["/infill"].is_object());
}

#[test]
fn ollamas_context_continues_a_conversation() {
    let server = Server::saying(&["Done."], &[]);
    let ask = |text: &str, context: &Value| {
        let body = json!({"prompt": text, "system": "Be exact.", "context": context, "stream": false});
        server.post("/api/generate", &body).ok()["context"].clone()
    };
    let context = ask("Second", &ask("First", &json!([])));
    let turns = [("system", "Be exact."), ("user", "First"), ("assistant", "Done."), ("user", "Second")];
    let messages: Value = turns.iter().map(|(role, text)| json!({"role": role, "content": text})).collect();
    let expected = &server.post("/apply-template", &json!({"messages": messages})).ok()["prompt"];
    assert_eq!(
        server.post("/detokenize", &json!({"tokens": context})).ok()["content"],
        format!("{}Done.<|im_end|>", expected.as_str().unwrap())
    );
}

#[test]
fn ollamas_context_is_truncated_by_whole_turns() {
    let server = Server::saying(&["Done."], &["--context", "256", "--truncate"]);
    let mut context = json!([]);
    for turn in 0..20 {
        let body =
            json!({"prompt": format!("Question {turn}"), "system": "Be exact.", "context": context, "stream": false});
        context = server.post("/api/generate", &body).ok()["context"].take();
    }
    let text = server.post("/detokenize", &json!({"tokens": context})).ok()["content"].as_str().unwrap().to_owned();
    assert!(text.starts_with("<|im_start|>system\nBe exact.<|im_end|>\n<|im_start|>user\nQuestion 1"), "{text}");
    assert!(text.contains("Question 19") && !text.contains("Question 9"), "{text}");
}

#[test]
fn the_ollama_command_finds_the_fields_that_it_shows() {
    let server = Server::saying(&["Done."], &[]);
    assert_eq!(server.get("/api/tags", &[]).ok()["models"][0]["name"], "mill:latest");
    let running = &server.get("/api/ps", &[]).ok()["models"][0];
    assert!(running["expires_at"].is_string() && running["context_length"] == 4096, "{running}");
    let shown = server.post("/api/show", &json!({"model": "", "name": "mill:latest"})).ok();
    assert!(shown["template"].as_str().unwrap().contains("<|im_start|>"));
    // Codex reads only whole lines.
    assert_eq!(server.post("/api/pull", &json!({"model": "mill"})).body, "{\"status\":\"success\"}\n");
    let version = server.get("/api/version", &[]).ok();
    let numbers =
        Vec::from_iter(version["version"].as_str().unwrap().split('.').map(|part| part.parse::<u32>().unwrap()));
    // Codex refuses a lower one.
    assert!(numbers >= vec![0, 13, 4]);
}
