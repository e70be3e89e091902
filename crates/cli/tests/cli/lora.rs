//! `--lora` in each command. The library's tests compare adapters with PEFT.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::{
    batch::{Job, line},
    serve::{Answer, Server},
    *,
};

const COMPLETIONS: &str = "/v1/completions";

pub fn adapter(name: &str) -> String {
    tiny(&format!("../lora/{name}"))
}

fn run(options: &[&str]) -> Ran {
    let mut command = tokenmill(&["run", "-m", &tiny("llama"), "--raw", "mill", "--json", "--max-tokens", "9"]);
    command.args(["--temperature", "0"]).args(options);
    feed(command, "")
}

fn text(options: &[&str]) -> Value {
    run(options).json()["text"].take()
}

fn request(model: &str) -> Value {
    json!({"model": model, "prompt": "mill", "max_tokens": 9, "temperature": 0})
}

#[test]
fn the_flag_takes_a_scale_and_may_be_repeated() {
    let [plain, patterns] = ["plain", "patterns"].map(adapter);
    let adapted = text(&["--lora", &plain]);
    assert_ne!(adapted, text(&[]));
    assert_eq!(text(&["--lora", &format!("{plain}:0")]), text(&[]));
    assert_eq!(text(&["--lora", &format!("{plain}:1"), "--lora", &format!("{patterns}:0")]), adapted);
    assert_eq!(text(&["--lora", &format!("a={plain}:0.5"), "--lora", &format!("b={plain}:0.5")]), adapted);
    run(&["--lora", &format!("{plain}:nan")]).refused(2, "scale");
    run(&["--lora", &format!("{plain}:much")]).refused(1, "plain:much");

    // A name that only looks as if it had a scale.
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("lr=3:0");
    fs::copy(adapter("plain.gguf"), &file).unwrap();
    assert_eq!(text(&["--lora", file.to_str().unwrap()]), adapted);
}

#[test]
fn on_the_server_each_adapter_is_a_model() {
    let server = Server::start(&["--lora", &adapter("plain"), "--lora", &format!("sql={}:0.5", adapter("patterns"))]);
    let listed = server.get("/v1/models", &[]).ok();
    let listed = listed["data"].as_array().unwrap().iter().map(|model| json!([model["id"], model["parent"]]));
    assert_eq!(Value::from_iter(listed), json!([["mill", null], ["plain", "mill"], ["sql", "mill"]]));

    let expected =
        [text(&[]), text(&["--lora", &adapter("plain")]), text(&["--lora", &(adapter("patterns") + ":0.5")])];
    let names = ["mill", "plain", "sql"];
    let sockets = names.map(|name| server.begin(COMPLETIONS, &request(name)));
    for ((socket, name), expected) in sockets.into_iter().zip(names).zip(expected) {
        let answer = Answer::read(socket).ok();
        assert_eq!((&answer["model"], &answer["choices"][0]["text"]), (&json!(name), &expected));
    }
    assert_eq!(server.post(COMPLETIONS, &request("plane")).status, 404);
}

#[test]
fn a_batch_job_names_its_adapters_and_notices_when_one_changes() {
    let job = Job::new(line("a", COMPLETIONS, request("plain")) + &line("b", COMPLETIONS, request("llama")));
    let records = job.finish(&["--lora", &adapter("plain")]);
    let texts = Vec::from_iter(records.iter().map(|record| record["response"]["body"]["choices"][0]["text"].clone()));
    assert_eq!(texts, [text(&["--lora", &adapter("plain")]), text(&[])]);
    assert_eq!(job.finish(&["--lora", &adapter("plain")]), records);
    for other in [adapter("plain:0.5"), format!("plain={}", adapter("patterns"))] {
        let ran = job.run(&["--lora", &other]);
        assert!(ran.code == Some(1) && ran.stderr.contains("was answered with another"), "{}", ran.stderr);
    }

    let unnamed = Job::new(line("a", COMPLETIONS, json!({"prompt": "mill"})));
    unnamed.run(&["--lora", &adapter("plain")]).refused(2, "llama, plain");
}
