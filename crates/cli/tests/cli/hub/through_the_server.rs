//! Ollama's `/api/pull` and `/api/delete`.

use super::*;
use crate::{
    serve::{Answer, CHAT, Server, hello},
    serve_on_request::loaded,
    stores::Home,
};

const MODEL: &str = "hf.co/org/tiny";

fn start(hub: &Hub, home: &Home, options: &[&str]) -> Server {
    let mut command = home.command(&["serve", "--port", "0"]);
    command.args(options).env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &hub.address).env("HF_HOME", hub.home.path());
    Server::of(command, TempDir::new().unwrap())
}

fn with_own_model() -> Home {
    let home = Home::new();
    home.add_gguf("models/own.gguf", "llama");
    home
}

fn call(server: &Server, line: &str, headers: &[&str], model: &str) -> Answer {
    Answer::read(server.send(line, headers, json!({"model": model}).to_string().as_bytes()))
}

#[test]
fn a_client_pulls_a_model_with_progress_and_deletes_it() {
    let (hub, home) = (Hub::new(&[]), with_own_model());
    let server = start(&hub, &home, &[]);
    assert_eq!(server.post(CHAT, &hello(json!({"model": MODEL}))).status, 404);
    assert!(hub.state.lock().unwrap().gets.is_empty());

    let pulled = call(&server, "POST /api/pull", &[], MODEL);
    let lines = Vec::from_iter(pulled.body.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let size = hub.weights().unwrap().len();
    assert!(lines.iter().any(|line| line["completed"] == size && line["total"] == size), "{}", pulled.body);
    assert_eq!(lines.last().unwrap()["status"], "success");
    assert_eq!(server.post(CHAT, &hello(json!({"model": MODEL}))).ok()["model"], "org/tiny");

    assert!(call(&server, "POST /api/pull", &[], "gemma3:1b").body.contains("gemma-3-1b-it-GGUF"));
    assert_eq!(call(&server, "POST /api/pull", &[], "own").ok()["status"], "success");
    assert_eq!(call(&server, "DELETE /api/delete", &[], "own").status, 403);
    assert_eq!(call(&server, "DELETE /api/delete", &[], MODEL).status, 200);
    assert!(hub.weights().is_none() && loaded(&server).is_empty() && home.path("models/own.gguf").exists());
    assert_eq!(call(&server, "DELETE /api/delete", &[], MODEL).status, 404);
}

#[test]
fn a_server_that_others_can_reach_manages_models_only_with_a_key() {
    let (hub, home) = (Hub::new(&[]), with_own_model());
    hub.run(&["pull", "org/tiny"]).text();
    let requests = hub.state.lock().unwrap().gets.len();
    for options in
        [&["--host", "0.0.0.0", "--no-key"][..], &["--allow-origin", "*"], &["--allow-host", "proxy.example"]]
    {
        let server = start(&hub, &home, options);
        assert_eq!(call(&server, "POST /api/pull", &[], "org/other").status, 403, "{options:?}");
        assert_eq!(call(&server, "DELETE /api/delete", &[], MODEL).status, 403, "{options:?}");
        // A client may still make sure of a model.
        assert_eq!(call(&server, "POST /api/pull", &[], MODEL).ok()["status"], "success");
    }
    assert_eq!(hub.state.lock().unwrap().gets.len(), requests);

    let server = start(&hub, &home, &["--host", "0.0.0.0", "--api-key", "sesame"]);
    assert_eq!(call(&server, "DELETE /api/delete", &[], MODEL).status, 401);
    assert!(hub.weights().is_some());
    assert_eq!(call(&server, "DELETE /api/delete", &["x-api-key: sesame"], MODEL).status, 200);
    assert!(hub.weights().is_none());
}
