//! What goes into a model and comes out of it is what was said, on every protocol.

use std::fs;

use serde_json::json;
use tempfile::TempDir;
use tokenmill_testing::ScriptedModel;

use crate::{
    serve::{Answer, CHAT, Server},
    *,
};

const LONG_NUMBER: &str = "123456789012345678901";

/// A server that also has a model named `scripted`.
fn with_script(folder: &TempDir, model: &ScriptedModel) -> Server {
    let path = folder.path().join("scripted");
    model.write(&path);
    Server::start(&["-m", path.to_str().unwrap()])
}

fn tagged_template() -> String {
    fs::read_to_string(tiny("../templates/tagged.jinja")).unwrap()
}

#[test]
fn a_long_number_in_a_call_keeps_its_digits() {
    let call = format!("\n{{\"name\": \"pay\", \"arguments\": {{\"id\": {LONG_NUMBER}}}}}\n");
    let folder = TempDir::new().unwrap();
    let template = tagged_template();
    let pieces = ["<tool_call>", &call, "</tool_call>"];
    let server = with_script(&folder, &ScriptedModel { pieces: &pieces, special: &[], template: Some(&template) });
    let schema = json!({"type": "object", "properties": {"id": {"type": "integer"}}});
    for (path, tool) in [
        (CHAT, json!({"type": "function", "function": {"name": "pay", "parameters": schema}})),
        ("/api/chat", json!({"type": "function", "function": {"name": "pay", "parameters": schema}})),
        ("/v1/responses", json!({"type": "function", "name": "pay", "parameters": schema})),
        ("/v1/messages", json!({"name": "pay", "input_schema": schema})),
    ] {
        for stream in [false, true] {
            let messages = [json!({"role": "user", "content": "Pay."})];
            let body = json!({"model": "scripted", "messages": messages, "input": messages, "max_tokens": 9, "tools": [tool], "stream": stream});
            let answer = server.post(path, &body).body;
            assert!(answer.contains(&format!("\": {LONG_NUMBER}}}")), "{path}: {answer}");
        }
    }
}

#[test]
fn every_protocol_gives_the_template_the_same_parts_results_and_digits() {
    // This template refuses every chat, and so shows the client what it was given.
    let template = "{% set all = namespace(text='') %}{% for m in messages %}{% set all.text = all.text + m.content + '|' %}\
                    {% endfor %}{{ raise_exception(all.text | replace('\\n', '/')) }}";
    let folder = TempDir::new().unwrap();
    let server = with_script(&folder, &ScriptedModel { pieces: &[], special: &[], template: Some(template) });
    let parts = |kind: &str| json!([{"type": kind, "text": "12"}, {"type": kind, "text": "30"}]);
    let arguments = json!({"n": "NUMBER"});
    let call = |id: &str, name: &str| json!({"id": id, "function": {"name": name, "arguments": arguments}});
    let chat = json!([
        {"role": "user", "content": parts("text")},
        {"role": "assistant", "tool_calls": [call("a", "f"), call("b", "g")]},
        {"role": "tool", "tool_call_id": "b", "content": "Rome"},
        {"role": "tool", "tool_call_id": "a", "content": "Oslo"},
    ]);
    let ollama = json!([
        {"role": "user", "content": "12\n30"},
        {"role": "assistant", "tool_calls": [call("", "f"), call("", "g")]},
        {"role": "tool", "tool_name": "g", "tool_call_id": "", "content": "Rome"},
        {"role": "tool", "tool_name": "f", "tool_call_id": "", "content": "Oslo"},
    ]);
    let responses = json!([
        {"role": "user", "content": parts("input_text")},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments},
        {"type": "function_call", "call_id": "b", "name": "g", "arguments": arguments},
        {"type": "function_call_output", "call_id": "b", "output": "Rome"},
        {"type": "function_call_output", "call_id": "a", "output": "Oslo"},
    ]);
    let tool_use = |id: &str, name: &str| json!({"type": "tool_use", "id": id, "name": name, "input": arguments});
    let tool_result = |id: &str, text: &str| json!({"type": "tool_result", "tool_use_id": id, "content": text});
    let anthropic = json!([
        {"role": "user", "content": parts("text")},
        {"role": "assistant", "content": [tool_use("a", "f"), tool_use("b", "g")]},
        {"role": "user", "content": [tool_result("b", "Rome"), tool_result("a", "Oslo")]},
    ]);
    for (path, messages) in
        [(CHAT, chat), ("/api/chat", ollama), ("/v1/responses", responses), ("/v1/messages", anthropic)]
    {
        let body = json!({"model": "scripted", "messages": messages, "input": messages, "max_tokens": 1});
        let body = body.to_string().replace("\"NUMBER\"", LONG_NUMBER);
        let shown = Answer::read(server.send(&format!("POST {path}"), &[], body.as_bytes())).body;
        let places = ["12/30|", "Oslo", "Rome"].map(|word| shown.find(word).expect(&shown));
        assert!(places.is_sorted() && !shown.contains("e+20"), "{path}: {shown}");
    }
}

#[test]
fn special_tokens_are_shown_on_request() {
    let folder = TempDir::new().unwrap();
    let model = ScriptedModel { pieces: &["<|label|>", "spam"], special: &["<|label|>"], template: None };
    let server = with_script(&folder, &model);
    let text = |skips: bool| {
        let body = json!({"model": "scripted", "prompt": "a", "skip_special_tokens": skips});
        server.post("/v1/completions", &body).json()["choices"][0]["text"].clone()
    };
    assert_eq!([text(true), text(false)], ["spam", "<|label|>spam"]);
    let path = folder.path().join("scripted");
    let ran = feed(tokenmill(&["run", "-m", path.to_str().unwrap(), "--keep-special-tokens", "Go"]), "");
    assert_eq!(ran.text(), "<|label|>spam\n");
}

#[test]
fn an_id_that_the_tokenizer_lacks_is_reported() {
    let folder = TempDir::new().unwrap();
    ScriptedModel { pieces: &["Lost"], ..ScriptedModel::default() }.write(folder.path());
    fs::copy(tiny("qwen3/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    let path = folder.path().to_str().unwrap();
    for more in [&[][..], &["--json"]] {
        let ran = feed(tokenmill(&[&["run", "-m", path, "Go"], more].concat()), "");
        assert!(ran.text().contains('\u{fffd}') && ran.stderr.contains("another model's"), "{}", ran.stderr);
    }
    let server = Server::start(&["-m", path]);
    let answer = server.post("/v1/completions", &json!({"model": path, "prompt": "a"})).json();
    assert_eq!(answer["choices"][0]["text"], "\u{fffd}");
    server.wait_for_log("another model's");
}

#[test]
fn only_a_models_own_ids_are_embedded_and_ollamas_vectors_have_length_one() {
    let folder = TempDir::new().unwrap();
    let bare = folder.path().join("bare");
    fs::create_dir(&bare).unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(tiny(&format!("bert/{file}")), bare.join(file)).unwrap();
    }
    fs::create_dir(bare.join("1_Pooling")).unwrap();
    fs::write(bare.join("1_Pooling/config.json"), r#"{"pooling_mode_mean_tokens": true}"#).unwrap();
    let modules = json!([
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]);
    fs::write(bare.join("modules.json"), modules.to_string()).unwrap();
    let server = Server::start(&["-m", bare.to_str().unwrap()]);

    let embed = |input: Value| server.post("/v1/embeddings", &json!({"input": input})).json();
    let own = embed("mill".into())["data"][0]["embedding"].clone();
    let ids = feed(tokenmill(&["tokenize", "-m", bare.to_str().unwrap(), "mill"]), "").json();
    let tokenizer: Value = serde_json::from_slice(&fs::read(bare.join("tokenizer.json")).unwrap()).unwrap();
    let vocabulary = &tokenizer["model"]["vocab"];
    let framed =
        [&[vocabulary["[CLS]"].clone()], &ids.as_array().unwrap()[..], &[vocabulary["[SEP]"].clone()]].concat();
    assert_eq!(embed(json!([framed]))["data"][0]["embedding"], own);
    for foreign in [json!([[79, 84, 13]]), json!([79, 84, 13]), json!([[791, 98415]]), json!([vec![79; 9000]])] {
        let message = embed(foreign)["error"]["message"].to_string();
        assert!(message.contains("check_embedding_ctx_length=False"), "{message}");
    }

    let length =
        |vector: &Value| vector.as_array().unwrap().iter().map(|x| x.as_f64().unwrap().powi(2)).sum::<f64>().sqrt();
    let ollamas = server.post("/api/embed", &json!({"input": "mill"})).json();
    assert!(length(&own) > 2.0 && (length(&ollamas["embeddings"][0]) - 1.0).abs() < 1e-6);

    let shown = server.post("/api/show", &json!({"model": "", "name": "bare"})).json();
    assert_eq!(shown["details"]["family"], "bert");
}
