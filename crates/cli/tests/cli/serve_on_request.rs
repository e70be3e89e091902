//! `serve` without `-m`, which loads each model at its first request.

use std::{fs, thread};

use serde_json::json;
use tempfile::TempDir;

use crate::{
    serve::{Answer, CHAT, Server, hello},
    stores::Home,
    *,
};

fn start(home: &Home, options: &[&str]) -> Server {
    let mut command = home.command(&["serve", "--port", "0", "--threads", "2"]);
    command.args(options);
    Server::of(command, TempDir::new().unwrap())
}

/// It has the models `a`, `b` and `c`, whose replies can go on for ever, and an embedding model.
fn with_long_contexts() -> Home {
    let home = Home::new();
    for name in ["a", "b", "c"] {
        home.add_folder(&format!("models/{name}"), "llama");
        let path = home.path(&format!("models/{name}/config.json"));
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config["max_position_embeddings"] = 1_000_000.into();
        fs::write(path, config.to_string()).unwrap();
    }
    home.add_gguf("models/vectors.gguf", "bert");
    home
}

pub fn loaded(server: &Server) -> Vec<String> {
    let models = server.get("/api/ps", &[]).ok();
    let name = |model: &Value| model["name"].as_str().unwrap().replace(":latest", "");
    let mut names = Vec::from_iter(models["models"].as_array().unwrap().iter().map(name));
    names.sort();
    names
}

fn ask(server: &Server, model: &str, more: Value) -> Answer {
    let mut body = hello(more);
    body["model"] = model.into();
    server.post(CHAT, &body)
}

fn endless(model: &str, more: Value) -> Value {
    let mut body = hello(more);
    body["model"] = model.into();
    body["max_tokens"] = Value::Null;
    body["ignore_eos"] = true.into();
    body
}

/// Runs `ps` or `stop`.
fn control(server: &Server, args: &[&str]) -> Ran {
    let mut command = tokenmill(args);
    command.args(["--port", server.address.rsplit(':').next().unwrap()]);
    feed(command, "")
}

#[test]
fn ten_requests_at_once_cause_one_load_and_listing_causes_none() {
    let home = with_long_contexts();
    let server = start(&home, &[]);
    let listed = server.get("/v1/models", &[]).ok();
    let row = |model: &Value| format!("{} {} {}", model["id"], model["status"]["value"], model["features"][0]);
    assert_eq!(row(&listed["data"][1]), r#""b" "unloaded" "completion""#);
    assert_eq!(row(&listed["data"][3]), r#""vectors" "unloaded" "embedding""#);
    assert_eq!(server.post("/api/show", &json!({"model": "b"})).ok()["capabilities"], json!(["completion", "tools"]));
    assert_eq!(server.get("/props?model=b", &[]).ok()["model_alias"], "b");
    assert_eq!(ask(&server, "vectors", json!({})).status, 400);
    assert!(loaded(&server).is_empty());

    thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| assert_eq!(ask(&server, "B:latest", json!({})).ok()["model"], "b"));
        }
    });
    // A request without a model gets the first that suits it.
    assert_eq!(server.post("/v1/embeddings", &json!({"input": "mill"})).ok()["model"], "vectors");
    server.wait_for_log("Loaded vectors");
    assert_eq!(server.log().matches("Loaded b").count(), 1);
    assert_eq!(loaded(&server), ["b", "vectors"]);
    assert_eq!(server.get("/v1/models/b", &[]).ok()["status"]["value"], "loaded");

    home.add_folder("hf/hub/models--HuggingFaceTB--SmolLM2-360M-Instruct/snapshots/c0ffee", "qwen3");
    for file in ["generation_config.json", "chat_template.jinja"] {
        home.write(&format!("hf/hub/models--HuggingFaceTB--SmolLM2-360M-Instruct/.no_exist/c0ffee/{file}"), "");
    }
    let answer = server.post("/v1/completions", &json!({"prompt": "The mill"}));
    assert_eq!(answer.ok()["model"], "HuggingFaceTB/SmolLM2-360M-Instruct");
}

#[test]
fn a_request_can_name_no_path_and_a_broken_model_spares_the_others() {
    let home = with_long_contexts();
    home.add_folder("outside", "llama");
    home.add_folder("models/future", "llama");
    home.write("models/future/config.json", r#"{"model_type": "llama9"}"#);
    home.add_folder("models/mute", "llama");
    home.write("models/mute/tokenizer.json", "{");
    let server = start(&home, &[]);
    let paths = ["outside", "models/a"].map(|name| home.path(name).to_str().unwrap().to_owned());
    for name in [&paths[0], &paths[1], "../outside", "a/../../outside", ".", "org/absent"] {
        assert_eq!(ask(&server, name, json!({})).json()["error"]["code"], "model_not_found", "{name}");
    }
    assert!(ask(&server, "qwen3:4b", json!({})).body.contains("Qwen/Qwen3-4B-GGUF"));

    ask(&server, "a", json!({})).ok();
    for (name, cause) in [("future", "`llama9` is not supported"), ("mute", "tokenizer.json")] {
        let answer = ask(&server, name, json!({}));
        let has_path = answer.body.contains(home.path("").to_str().unwrap());
        assert!(answer.status == 500 && answer.body.contains(cause) && !has_path, "{}", answer.body);
    }
    assert_eq!(loaded(&server), ["a"]);
    server.get("/health", &[]).ok();

    // A model that is repaired or replaced needs no restart.
    home.add_folder("models/mute", "llama");
    let reply = || ask(&server, "mute", json!({"temperature": 0})).ok()["choices"].take();
    let first = reply();
    home.add_folder("models/mute", "phi3");
    let second = reply();
    assert_ne!(second, first);
    home.add_folder("new", "llama");
    fs::rename(home.path("models/mute"), home.path("old")).unwrap();
    fs::rename(home.path("new"), home.path("models/mute")).unwrap();
    assert_eq!(reply(), first);
}

#[test]
fn a_model_is_unloaded_after_its_keep_alive_but_never_under_a_request() {
    let home = with_long_contexts();
    let server = start(&home, &["--keep-alive", "50ms"]);
    assert_eq!(ask(&server, "b", json!({"keep_alive": -1})).warning(), "");
    ask(&server, "c", json!({})).ok();
    server.wait_for_log("Unloaded c");
    assert_eq!(ask(&server, "c", json!({"keep_alive": "soon"})).json()["error"]["param"], "keep_alive");

    let running = server.begin(CHAT, &endless("a", json!({"keep_alive": 0})));
    server.wait_for(1.0, 0.0);
    control(&server, &["stop", "a"]).text();
    let tokens = server.metric("vllm:generation_tokens");
    server.wait_until(|server| server.metric("vllm:generation_tokens") > tokens + 200.0);
    assert_eq!(loaded(&server), ["a", "b"]);
    drop(running);
    server.wait_for_log("Unloaded a");

    assert!(
        control(&server, &["ps"]).text().starts_with("b  ")
            && control(&server, &["ps"]).text().contains("stays loaded")
    );
    server.post("/api/embed", &json!({"model": "vectors", "input": "mill", "keep_alive": "1h"})).ok();
    assert!(control(&server, &["ps"]).text().contains("unloads in"));
    #[cfg(unix)]
    fs::remove_file(home.path("models/vectors.gguf")).unwrap();
    control(&server, &["stop", "b", "vectors", "c"]).text();
    assert_eq!(control(&server, &["ps", "--json"]).json(), json!([]));
    control(&server, &["stop", "absent"]).refused(1, "not found");
}

#[test]
fn a_fixed_model_cannot_be_stopped_or_deleted() {
    let server = Server::start(&[]);
    control(&server, &["stop", "mill"]).refused(1, "started with it");
    assert_eq!(Answer::read(server.send("DELETE /api/delete", &[], br#"{"model": "mill"}"#)).status, 403);
    feed(tokenmill(&["serve", "-m", &tiny("llama"), "--keep-alive", "1m"]), "").refused(2, "--keep-alive");
}

#[test]
fn the_least_recently_used_idle_model_makes_room() {
    let home = with_long_contexts();
    // Each model may take a little over 100 MiB for its KV cache, so two fit.
    let server = start(&home, &["--context", "400000", "--parallel", "1", "--memory", "330M"]);
    for name in ["a", "b", "a", "c"] {
        ask(&server, name, json!({})).ok();
    }
    assert_eq!(loaded(&server), ["a", "c"], "{}", server.log());

    // The model that has been used longest ago is spared while it is busy.
    let first = server.begin(CHAT, &endless("a", json!({})));
    server.wait_for(1.0, 0.0);
    for name in ["c", "b"] {
        ask(&server, name, json!({})).ok();
    }
    assert_eq!(loaded(&server), ["a", "b"]);

    // With both busy, the third waits for one of them.
    let _second = server.begin(CHAT, &endless("b", json!({})));
    server.wait_for(2.0, 0.0);
    let waiting = server.begin(CHAT, &hello(json!({"model": "c"})));
    server.wait_until(|server| server.get("/v1/models", &[]).ok()["data"][2]["status"]["value"] == "loading");
    assert_eq!(loaded(&server), ["a", "b"]);
    drop(first);
    Answer::read(waiting).ok();
    assert_eq!(loaded(&server), ["b", "c"]);
}

#[test]
fn a_model_that_cannot_fit_is_refused_and_the_others_go_on() {
    let home = with_long_contexts();
    home.write("serve.toml", "[models.huge]\nmodel = 'a'\ncontext = 1_000_000");
    let config = home.path("serve.toml");
    let server = start(&home, &["--context", "4096", "--memory", "150M", "--config", config.to_str().unwrap()]);
    ask(&server, "b", json!({})).ok();
    let answer = ask(&server, "huge", json!({}));
    assert!(answer.status == 500 && answer.body.contains("memory budget is too small"), "{}", answer.body);
    assert_eq!(loaded(&server), ["b"]);
}

#[test]
fn a_config_file_gives_each_model_its_options_and_defaults() {
    let home = Home::new();
    home.add_folder("float", "llama");
    home.add_gguf("models/other.gguf", "qwen3");
    home.run(&["quantize", &tiny("llama"), home.path("models/small.gguf").to_str().unwrap(), "q4"]).text();
    let text = "\u{feff}[models.pirate]\r\nmodel = 'float'\r\nquant = 'q8'\r\ncontext = 300\r\nsystem = 'Say arr.'\r\n\
        temperature = 1\r\nseed = 7\r\nmax_tokens = 6\r\nkeep_alive = -1\r\nbatch_invariant = true\r\n\r\n[models.\"plain.v2\"]\r\nmodel = 'other'\r\n";
    home.write("serve.toml", text);
    let config = home.path("serve.toml");
    let server = start(&home, &["--config", config.to_str().unwrap(), "--quant", "q4", "--context", "9999"]);

    let user = json!({"role": "user", "content": "Hi"});
    let flags = ["--quant", "q8", "--system", "Say arr.", "--temperature", "1", "--seed", "7", "-n", "6", "--json"];
    let expected = home.run(&[&["run", "Hi", "-m", &tiny("llama")][..], &flags].concat()).json();
    let answer = server.post(CHAT, &json!({"messages": [user], "return_token_ids": true})).ok();
    assert_eq!(answer["model"], "pirate");
    assert_eq!(answer["prompt_token_ids"], expected["prompt_ids"]);
    assert_eq!(answer["choices"][0]["token_ids"], expected["output_ids"]);
    let generated = server.post("/api/generate", &json!({"model": "pirate", "prompt": "Hi", "stream": false})).ok();
    assert_eq!(generated["prompt_eval_count"], expected["prompt_ids"].as_array().unwrap().len());
    assert_eq!(generated["eval_count"], 6);

    // A request's own settings come first.
    let own = json!({"model": "pirate", "messages": [{"role": "system", "content": "No."}, user], "max_tokens": 2});
    assert_eq!(server.post(CHAT, &own).ok()["usage"]["completion_tokens"], 2);
    let prompt = server.post("/apply-template", &own).ok()["prompt"].to_string();
    assert!(prompt.contains("No.") && !prompt.contains("arr"), "{prompt}");
    let shown = server.post("/api/show", &json!({"model": "pirate"})).ok();
    assert!(shown["parameters"].as_str().unwrap().contains("seed 7\nnum_predict 6") && shown["system"] == "Say arr.");
    assert_eq!(server.get("/v1/models/pirate", &[]).ok()["max_model_len"], 300);

    // The options for all apply where they can.
    for name in ["plain.v2", "small"] {
        ask(&server, name, json!({})).ok();
    }
    assert_eq!(server.post("/api/show", &json!({"model": "plain.v2"})).ok()["details"]["quantization_level"], "Q4_0");

    home.write("serve.toml", "discover = false\n[models.other]");
    let server = start(&home, &["--config", config.to_str().unwrap()]);
    assert_eq!([ask(&server, "other", json!({})).status, ask(&server, "small", json!({})).status], [200, 404]);
}

#[test]
fn an_update_of_a_hub_model_is_served_at_once_and_a_configured_one_is_not_deleted() {
    let home = Home::new();
    let publish = |commit: &str, family: &str| {
        home.add_gguf(&format!("hf/hub/models--org--m/snapshots/{commit}/m-Q8_0.gguf"), family);
        home.write("hf/hub/models--org--m/refs/main", commit);
    };
    publish("aa", "llama");
    home.write("serve.toml", "[models.coder]\nmodel = 'org/m'");
    let server = start(&home, &["--config", home.path("serve.toml").to_str().unwrap()]);
    for (commit, family) in [("aa", "llama"), ("bb", "qwen3")] {
        publish(commit, family);
        for name in ["coder", "org/m:Q8_0"] {
            ask(&server, name, json!({})).ok();
        }
        let running = server.get("/api/ps", &[]).ok();
        let families = running["models"].as_array().unwrap().iter().map(|model| &model["details"]["family"]);
        assert_eq!(Vec::from_iter(families), [family; 2]);
    }
    assert_eq!(Answer::read(server.send("DELETE /api/delete", &[], br#"{"model": "org/m:Q8_0"}"#)).status, 403);
}

#[test]
fn options_that_suit_no_model_stop_the_start() {
    let home = with_long_contexts();
    let file = home.path("models/vectors.gguf");
    fs::rename(&file, home.path("file")).unwrap();
    let serve = |options: &[&str]| home.run(&[&["serve", "--port", "0"], options].concat());
    serve(&["--parallel", "0"]).refused(2, "parallel");
    serve(&["--memory", "1M"]).refused(2, "too small");
    serve(&["--draft", "absent.gguf"]).refused(1, "absent.gguf");
    serve(&["--cache-dir", home.path("file/cache").to_str().unwrap()]).refused(1, "--cache-dir");
    for (key, cause) in [("context = 99999999", "trained"), ("chat_template = 'absent'", "absent")] {
        home.write("serve.toml", format!("[models.a]\n{key}"));
        let ran = serve(&["--config", home.path("serve.toml").to_str().unwrap()]);
        assert!(ran.code != Some(0) && ran.stderr.contains("`a`") && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

#[test]
fn a_mistake_in_the_config_file_is_named() {
    let home = Home::new();
    for (text, cause) in [
        ("\n[models.a]\nmodel = oops", "line 3"),
        ("[model.a]", "`model` is not understood"),
        ("[models.a]\ntemprature = 1", "model `a`: `temprature` is unknown"),
        ("[models.a]\nquant = 'q9'", "q9"),
        ("[models.a]\ntop_p = 7", "top"),
        ("[models.a]\ncontext = [1, 2]", "context"),
        ("[models.a]\nsystem = true", "`system` is a boolean"),
        ("[models.a]\nthreads = 2", "--threads"),
        ("[models.qwen2.5]\ncontext = 9", "quotes"),
        ("[models.a]\n[models.A]", "two models"),
    ] {
        home.write("serve.toml", text);
        let ran = home.run(&["serve", "--port", "0", "--config", home.path("serve.toml").to_str().unwrap()]);
        ran.refused(2, cause);
        assert!(ran.stderr.contains("serve.toml"), "{}", ran.stderr);
    }
}
