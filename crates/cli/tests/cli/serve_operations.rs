//! What an operator relies on: variables, keys, signals, the health check and the log.

use std::{fs, net::TcpListener};

use serde_json::json;
use tempfile::TempDir;

use crate::{
    serve::{Answer, CHAT, Server, hello},
    *,
};

fn chat_with(server: &Server, key: &str) -> u16 {
    let header = format!("Authorization: Bearer {key}");
    Answer::read(server.send(&format!("POST {CHAT}"), &[&header], hello(json!({})).to_string().as_bytes())).status
}

#[test]
fn every_option_has_a_variable() {
    let help = feed(tokenmill(&["serve", "--help"]), "").text().split_whitespace().collect::<Vec<_>>().join(" ");
    let listed = feed(tokenmill(&["serve", "-h"]), "");
    let options = listed.text().lines().filter(|line| line.starts_with("      --") || line.starts_with("  -m"));
    let options =
        Vec::from_iter(options.map(|line| line.split("--").nth(1).unwrap().split([' ', '[']).next().unwrap()));
    assert!(options.len() > 25);
    for option in options {
        assert!(help.contains(&format!("[env: TOKENMILL_{}]", option.replace('-', "_").to_uppercase())), "{option}");
    }

    let models = format!("{},{}", tiny("qwen2"), tiny("bert"));
    let variables = [
        ("TOKENMILL_MODEL", &*models),
        ("TOKENMILL_NAME", "a \"b\"\\,second"),
        ("TOKENMILL_CONTEXT", "60"),
        ("TOKENMILL_API_KEY", " one,key\n"),
        ("TOKENMILL_NO_KEY", "0"),
        ("TOKENMILL_OFFLINE", "yes"),
        ("TOKENMILL_CACHE_DIR", ""),
        ("TOKENMILL_THREADS", "the option wins"),
    ];
    let mut command = tokenmill(&["serve", "--port", "0", "--threads", "1"]);
    command.envs(variables);
    let server = Server::of(command, TempDir::new().unwrap());
    let key = ["x-api-key: one,key"];
    let listed = server.get("/v1/models", &key).json();
    assert_eq!([&listed["data"][0]["max_model_len"], &listed["last_id"]], [&json!(60), &json!("second")]);
    assert!(server.get("/metrics", &key).body.contains(r#"vllm:num_requests_running{model_name="a \"b\"\\"} 0"#));

    let refused = |name: &str, value: &str, cause: &str| {
        let mut command = tokenmill(&["serve", "-m", &tiny("llama"), "--queue", "1", "--host", "0.0.0.0"]);
        command.env("TOKENMILL_PORT", "0").env(name, value);
        feed(command, "").refused(2, cause);
    };
    refused("TOKENMILL_PARALLEL", "many", "TOKENMILL_PARALLEL");
    refused("TOKENMILL_API_KEY", "", "TOKENMILL_API_KEY");
    refused("TOKENMILL_API_KEY", "\n", "blank");
}

#[test]
#[cfg(unix)]
fn sighup_reads_the_keys_again_and_their_names_are_logged() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("keys");
    fs::write(&path, "\u{feff}# Who may chat\r\napp  secret-1 \r\nold secret-2\r\n").unwrap();
    let server = Server::start(&["--api-key-file", path.to_str().unwrap()]);
    let statuses = || ["secret-1", "secret-2", "secret-3", "app", ""].map(|key| chat_with(&server, key));
    assert_eq!(statuses(), [200, 200, 401, 401, 401]);
    let metrics = server.get("/metrics", &["x-api-key: secret-1"]).body;
    assert!(metrics.contains("tokenmill:key_generation_tokens_total{model_name=\"mill\",key=\"old\"} 3"), "{metrics}");
    for (text, logged, expected) in [
        ("app secret-1\nnew secret-3", "there are 2", [200, 401, 200, 401, 401]),
        ("new secret-3\napp", "stay as they were", [200, 401, 200, 401, 401]),
        ("", "holds no key", [401; 5]),
    ] {
        fs::write(&path, text).unwrap();
        server.signal("HUP");
        server.wait_for_log(logged);
        assert_eq!(statuses(), expected);
    }
    assert!(server.log().contains(" key=\"new\" model=\"mill\" ") && !server.log().contains("secret"));
    let options = ["serve", "--port", "0", "-m", &tiny("llama"), "--api-key-file", path.to_str().unwrap()];
    feed(tokenmill(&options), "").refused(2, "holds no key");
}

#[test]
#[cfg(unix)]
fn the_port_answers_while_models_load() {
    let folder = TempDir::new().unwrap();
    // The load waits for as long as nobody writes to this.
    let template = folder.path().join("template");
    assert!(Command::new("mkfifo").arg(&template).status().unwrap().success());
    for is_stopped in [true, false] {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = tokenmill(&["serve", "--port", &address.port().to_string(), "-m", &tiny("llama")]);
        command.arg("--chat-template").arg(&template);
        let mut server = Server::spawn(command, TempDir::new().unwrap(), address.to_string());
        server.wait_until(|_| std::net::TcpStream::connect(address).is_ok());
        let health = server.get("/health", &[]);
        let chat = server.post(CHAT, &hello(json!({})));
        assert_eq!((health.status, chat.status, server.get("/metrics", &[]).status), (503, 503, 200));
        assert!(chat.json()["error"]["code"] == "model_loading" && chat.headers.contains("retry-after"));
        if is_stopped {
            server.signal("TERM");
            assert!(server.child.wait().unwrap().success());
        } else {
            fs::write(&template, "{{ messages[0].content }}").unwrap();
            server.wait_until(|server| server.get("/health", &[]).status == 200);
        }
    }
}

#[test]
#[cfg(unix)]
fn a_truncated_model_is_logged_once_and_fails_the_health_check() {
    let server = Server::start(&[]);
    let endless = server.begin(CHAT, &hello(json!({"max_tokens": null, "ignore_eos": true})));
    server.wait_for(1.0, 0.0);
    let weights = server.folder.path().join("mill/model.safetensors");
    fs::File::options().write(true).open(weights).unwrap().set_len(100).unwrap();
    let later = [server.get("/health", &[]), server.post(CHAT, &hello(json!({"stream": true})))];
    for answer in later.into_iter().chain([Answer::read(endless)]) {
        assert!(answer.status == 503 && !answer.body.contains("safetensors"), "{}", answer.body);
    }
    server.wait_for_log("code=model_unavailable ended=error");
    assert_eq!(server.log().matches("model.safetensors was cut short").count(), 1);
}

#[test]
fn a_line_has_the_request_id_and_the_cause() {
    let server = Server::start(&[]);
    let id =
        |answer: &Answer| answer.headers.split("x-request-id: ").nth(1).unwrap().lines().next().unwrap().to_owned();
    let missing = id(&server.get("/v1/ch\"at?secret", &["x-request-id: not plain"]));
    server.wait_for_log(" GET /v1/ch\\\"at 404 ");
    server.wait_for_log(&format!("s request_id={missing} code=not_found_error\n"));
    let refused = id(&server.post(CHAT, &hello(json!({"temperature": "secret"}))));
    server.wait_for_log(&format!(
        "s request_id={refused} model=\"mill\" code=invalid_request_error param=\"temperature\"\n"
    ));
    assert!(missing.starts_with("req_") && missing != refused && !server.log().contains("secret"));
    assert_eq!(id(&server.get("/health", &["X-Request-Id: proxy-7"])), "proxy-7");
    assert_eq!(server.metric("tokenmill:http_requests_total{route=\"(unknown)\""), 1.0);
}

#[test]
fn every_line_is_json_on_request_and_levels_filter_them() {
    for (level, expected) in [("debug", &["info", "info", "debug", "info", "debug", "warn"][..]), ("WARN", &["warn"])] {
        let server = Server::start(&["--log-format", "json", "--log-level", level]);
        server.post(CHAT, &hello(json!({})));
        server.post(CHAT, &hello(json!({"model": "other"})));
        server.wait_for_log("model_not_found");
        let lines = Vec::from_iter(server.log().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["level"])), expected);
        let last = lines.last().unwrap();
        assert!(
            last["status"] == 404 && last["route"] == CHAT && last["duration"].is_f64() && last["time"].is_string()
        );
        assert!(lines.get(3).is_none_or(|line| line["output_tokens"] == 3 && line["ended"] == "length"));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn sigterm_is_seen_while_no_connection_can_be_accepted() {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -n 32 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_tokenmill")]);
    command.args(["serve", "--port", "0", "--device", "cpu", "--client-timeout", "600", "-m", &tiny("llama")]);
    command.stdout(Stdio::piped());
    let server = Server::of(command, TempDir::new().unwrap());
    let _crowd = Vec::from_iter((0..40).map(|_| server.open(b"")));
    server.wait_until(|server| fs::symlink_metadata(format!("/proc/{}/fd/31", server.child.id())).is_ok());
    server.signal("TERM");
    server.wait_for_log("Stopping");
}
