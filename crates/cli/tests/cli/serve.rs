//! The server's guards, limits and endings, over plain sockets. `tests/server` has the official clients.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    net::{Shutdown, TcpStream},
    path::Path,
    process::Child,
    thread,
    time::{Duration, Instant},
};

use serde_json::json;
use tempfile::TempDir;
use tokenmill_testing::ScriptedModel;

use crate::*;

pub const CHAT: &str = "/v1/chat/completions";

pub struct Server {
    pub child: Child,
    pub address: String,
    /// It holds the log, and a tiny model whose context is so long that a reply never ends by itself.
    pub folder: TempDir,
}

pub struct Answer {
    pub status: u16,
    pub headers: String,
    pub body: String,
}

impl Answer {
    pub fn read(mut socket: TcpStream) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (headers, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: headers[9..12].parse().unwrap(), headers: headers.to_lowercase(), body: body.into() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).expect(&self.body)
    }

    /// The body of an answer that must be a success.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        self.json()
    }

    /// The JSON of each server-sent event.
    pub fn events(&self) -> Vec<Value> {
        self.body.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
    }

    /// The text of the warning header, in lower case.
    pub fn warning(&self) -> &str {
        self.headers.lines().find_map(|line| line.strip_prefix("x-tokenmill-warning: ")).unwrap_or_default()
    }
}

pub fn hello(more: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": "secret words"}], "max_tokens": 3});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn endless(streams: bool) -> Value {
    hello(json!({"max_tokens": null, "ignore_eos": true, "stream": streams}))
}

impl Server {
    pub fn start(options: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let model = folder.path().join("mill");
        fs::create_dir(&model).unwrap();
        for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
            fs::copy(tiny(&format!("llama/{file}")), model.join(file)).unwrap();
        }
        let mut config: Value = serde_json::from_slice(&fs::read(model.join("config.json")).unwrap()).unwrap();
        config["max_position_embeddings"] = 1_000_000.into();
        fs::write(model.join("config.json"), config.to_string()).unwrap();
        Self::serving(&model, options, folder)
    }

    /// Serves a model that answers every prompt with these tokens.
    pub fn saying(pieces: &[&str], options: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let model = folder.path().join("mill");
        ScriptedModel { pieces, ..ScriptedModel::default() }.write(&model);
        Self::serving(&model, options, folder)
    }

    fn serving(model: &Path, options: &[&str], folder: TempDir) -> Self {
        let mut command = tokenmill(&["serve", "--port", "0", "--threads", "1", "-m", model.to_str().unwrap()]);
        command.args(options);
        Self::of(command, folder)
    }

    /// Waits until it is ready.
    pub fn of(command: Command, folder: TempDir) -> Self {
        let mut server = Self::spawn(command, folder, String::new());
        let line = BufReader::new(server.child.stdout.take().unwrap()).lines().next();
        let line = line.unwrap_or_else(|| panic!("{}", server.log())).unwrap();
        server.address = line.strip_prefix("http://").unwrap().replace("0.0.0.0", "127.0.0.1");
        server
    }

    pub fn spawn(mut command: Command, folder: TempDir, address: String) -> Self {
        let child = command.stderr(fs::File::create(folder.path().join("log")).unwrap()).spawn().unwrap();
        Self { child, address, folder }
    }

    pub fn open(&self, bytes: &[u8]) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    }

    /// HTTP/1.0 has the body sent as it is, and the connection closed after it.
    pub fn send(&self, line: &str, headers: &[&str], body: &[u8]) -> TcpStream {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.open(
            &[format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat(),
        )
    }

    pub fn begin(&self, path: &str, body: &Value) -> TcpStream {
        self.send(&format!("POST {path}"), &[], body.to_string().as_bytes())
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        Answer::read(self.begin(path, body))
    }

    pub fn get(&self, path: &str, headers: &[&str]) -> Answer {
        Answer::read(self.send(&format!("GET {path}"), headers, b""))
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics", &[]).body;
        text.lines()
            .filter(|line| line.starts_with(name))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    #[track_caller]
    pub fn wait_until(&self, condition: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        while !condition(self) {
            assert!(started.elapsed() < Duration::from_secs(120), "{}", self.log());
            thread::sleep(Duration::from_millis(5));
        }
    }

    #[track_caller]
    pub fn wait_for(&self, running: f64, waiting: f64) {
        let now = || [self.metric("vllm:num_requests_running"), self.metric("vllm:num_requests_waiting")];
        self.wait_until(|_| now() == [running, waiting]);
    }

    #[cfg(unix)]
    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap().success()
        );
    }

    /// A number from the system's account of the process.
    #[cfg(target_os = "linux")]
    pub fn status(&self, name: &str) -> usize {
        let text = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        text.lines().find(|line| line.starts_with(name)).unwrap().split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// The log is written by a thread of its own.
    #[track_caller]
    pub fn wait_for_log(&self, words: &str) {
        self.wait_until(|server| server.log().contains(words));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[test]
fn a_bad_request_is_refused_in_its_protocols_shape_and_by_its_field() {
    let server = Server::start(&["-m", &tiny("bert")]);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    let negated = json!({"type": "json_schema", "json_schema": {"schema": {"not": {"type": "null"}}}});
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for (path, field, more) in [
        (CHAT, "messages[0].content[0]", json!({"messages": image})),
        (CHAT, "messages[0].role", json!({"messages": [{"role": "root", "content": "a"}]})),
        (CHAT, "messages[0].tool_calls[0]", json!({"messages": [{"role": "assistant", "tool_calls": [1]}]})),
        (CHAT, "temperature", json!({"temperature": -1})),
        (CHAT, "n", json!({"n": 1e9})),
        (CHAT, "stop[1]", json!({"stop": ["a", 1]})),
        (CHAT, "logit_bias", json!({"logit_bias": {"512": 1}})),
        (CHAT, "logit_bias", json!({"logit_bias": {"5": 100, "05": 100}})),
        (CHAT, "top_logprobs", json!({"top_logprobs": 2})),
        (CHAT, "response_format", json!({"response_format": negated})),
        (CHAT, "tools[0].custom.name", json!({"tools": [{"type": "custom", "custom": {}}]})),
        (CHAT, "tool_choice", json!({"tool_choice": "required"})),
        (CHAT, "tool_choice", json!({"tools": tools, "tool_choice": {"type": "function", "function": {"name": "g"}}})),
        (CHAT, "chat_template_kwargs", json!({"chat_template_kwargs": {"messages": []}})),
        (CHAT, "modalities", json!({"modalities": ["audio"]})),
        (CHAT, "model", json!({"model": "bert"})),
        (CHAT, "messages[0].images", json!({"messages": [{"role": "user", "content": "a", "images": ["AA=="]}]})),
        ("/v1/embeddings", "prompt_name", json!({"input": "a", "prompt_name": "query"})),
        ("/v1/rerank", "model", json!({"query": "a", "documents": ["b"]})),
        ("/v1/completions", "prompt[1]", json!({"prompt": [1, 512]})),
        ("/v1/completions", "suffix", json!({"prompt": "a", "suffix": "b"})),
        ("/v1/responses", "background", json!({"input": "a", "background": true})),
        ("/v1/embeddings", "dimensions", json!({"input": "a", "dimensions": 65})),
        ("/v1/embeddings", "model", json!({"input": "a", "model": "mill"})),
        ("/v1/messages", "max_tokens", json!({"max_tokens": null})),
        ("/api/chat", "options.mirostat", json!({"options": {"mirostat": 2}})),
        ("/api/chat", "options.num_ctx", json!({"options": {"num_ctx": 4}})),
        ("/api/generate", "format", json!({"prompt": "a", "format": "yaml"})),
    ] {
        let answer = server.post(path, &hello(more));
        let body = answer.json();
        let error = answer.json()["error"].clone();
        let (message, has_shape) = match path {
            _ if path.starts_with("/api") => (&error, true),
            _ if path.starts_with("/v1/messages") => (&error["message"], body["type"] == "error"),
            _ => (&error["message"], error["param"] == field && error["type"] == "invalid_request_error"),
        };
        assert!(
            answer.status == 400 && has_shape && message.as_str().unwrap().contains(&format!("`{field}`")),
            "{field}: {body}"
        );
    }
    let unknown = hello(
        json!({"model": "MILL:latest", "frobnicate": {"a": 1}, "min_tokens": 0, "stop": null, "max_tokens": 3.0}),
    );
    let with_mark =
        Answer::read(server.send(&format!("POST {CHAT}"), &[], format!("\u{feff}{unknown}\r\n").as_bytes()));
    assert_eq!(with_mark.json()["usage"]["completion_tokens"], 3);
    for name in [tiny("qwen2"), "owner/name".into()] {
        assert_eq!(server.post(CHAT, &hello(json!({"model": name}))).json()["error"]["code"], "model_not_found");
    }
    assert!(server.get("/api/pull", &[]).json()["error"].is_string() && server.get(CHAT, &[]).status == 405);
}

#[test]
fn large_deep_and_slow_requests_are_cut_off() {
    let server = Server::start(&["--client-timeout", "1"]);
    let status = |body: &[u8]| Answer::read(server.send(&format!("POST {CHAT}"), &[], body)).status;
    assert_eq!(
        [status(&vec![b' '; 17 << 20]), status(&b"[0,".repeat(1 << 20)), status(&[b'['; 200]), status(b"\xff")],
        [413, 413, 400, 400]
    );
    assert_eq!(Answer::read(server.open(b"POST /api/chat HTTP/1.0\r\nContent-Length: 9\r\n\r\n{")).status, 408);
    assert_eq!(server.open(b"POST /api/chat HTTP/1.1\r\n").read(&mut [0]).unwrap(), 0);
    // A client that never reads is dropped once the buffers between have filled, and holds up nobody meanwhile.
    let _deaf = server.begin(CHAT, &json!({"n": 6, "stream": true, "ignore_eos": true, "logprobs": true, "top_logprobs": 20, "messages": hello(json!({}))["messages"]}));
    server.wait_for(6.0, 0.0);
    assert_eq!(server.post(CHAT, &hello(json!({}))).status, 200);
    server.wait_for(0.0, 0.0);
}

#[test]
fn a_client_that_leaves_frees_its_place_and_a_full_queue_refuses() {
    let server = Server::start(&["--parallel", "1", "--queue", "1"]);
    let long_prompt = json!({"prompt": vec![7; 900_000], "stream": true});
    for (path, first) in [(CHAT, endless(false)), (CHAT, endless(true)), ("/v1/completions", long_prompt)] {
        let running = server.begin(path, &first);
        // A stream that is not read would pause, and give its place to the next.
        let mut reading = running.try_clone().unwrap();
        let reader = thread::spawn(move || drop(std::io::copy(&mut reading, &mut std::io::sink())));
        server.wait_for(1.0, 0.0);
        let queued = server.begin(CHAT, &endless(first["stream"] == true));
        if path == CHAT {
            // The tiny model can decode faster than a debug build writes, which also pauses a reply and lets the next start.
            server.wait_until(|server| server.metric("vllm:num_requests_") == 2.0);
        } else {
            server.wait_for(1.0, 1.0);
        }
        let refused = server.post("/v1/messages", &hello(json!({})));
        assert!(refused.status == 429 && refused.headers.contains("retry-after: 1"), "{}", refused.body);
        drop(queued);
        server.wait_for(1.0, 0.0);
        running.shutdown(Shutdown::Both).unwrap();
        reader.join().unwrap();
        drop(running);
        server.wait_for(0.0, 0.0);
    }
    assert_eq!(server.metric("vllm:kv_cache_usage_perc"), 0.0);
    assert_eq!(server.metric("vllm:request_success_total{model_name=\"mill\",finished_reason=\"abort\"}"), 6.0);
}

#[test]
fn more_live_tokens_than_the_cache_holds_change_no_reply() {
    let server = Server::start(&["--context", "256", "--cache-memory", "0"]);
    let request = |seed: u32| json!({"prompt": vec![seed; 90], "max_tokens": 150, "temperature": 1, "seed": seed, "ignore_eos": true, "logprobs": 1});
    let crowd: Vec<_> = (0..6).map(|seed| server.begin("/v1/completions", &request(seed))).collect();
    for (seed, answer) in (0..).zip(crowd.into_iter().map(Answer::read).collect::<Vec<_>>()) {
        assert_eq!(answer.json()["usage"]["completion_tokens"], 150);
        assert_eq!(answer.json()["choices"], server.post("/v1/completions", &request(seed)).json()["choices"]);
    }
    assert!(server.get("/metrics", &[]).body.contains("block_size=\"64\",num_gpu_blocks=\"5\""));
}

#[test]
fn drafts_are_counted() {
    let server = Server::start(&["--draft", "ngram"]);
    server.post("/v1/completions", &json!({"prompt": [9, 9, 9], "max_tokens": 60, "logit_bias": {"9": 100}})).json();
    let [drafted, accepted] =
        ["draft", "accepted"].map(|kind| server.metric(&format!("vllm:spec_decode_num_{kind}_tokens")));
    assert!(accepted > 0.0 && accepted == drafted, "{accepted} of {drafted}");
}

#[test]
fn hosts_origins_and_keys_are_checked() {
    let server = Server::start(&[
        "--api-key",
        "sesame",
        "--allow-origin",
        "https://app.invalid/",
        "--allow-host",
        "mill.invalid",
    ]);
    let key = "Authorization: bearer sesame";
    let app = "Origin: https://app.invalid";
    for (headers, status) in [
        (&[][..], 401),
        (&["Authorization: Bearer sesam"], 401),
        (&["Authorization: Bearer wrong", "x-api-key: sesame", "Host: [::1]:80"], 200),
        (&[key, "Host: LocalHost:80", "Origin: http://localhost:80"], 200),
        (&[key, "Host: localhost:80", "Origin: http://localhost:81"], 403),
        (&[key, "Host: localhost", "Origin: null"], 403),
        (&[key, "Host: localhost.other.invalid", "Origin: http://localhost.other.invalid"], 403),
        (&[key, "Host: mill.invalid:443", app], 200),
    ] {
        let answer = server.get("/v1/models", headers);
        assert_eq!(
            (answer.status, answer.headers.contains("allow-origin: https://app.invalid")),
            (status, headers.contains(&app)),
            "{headers:?}"
        );
    }
    assert_eq!(
        ["/health", "/", "/metrics", "/api/tags"].map(|path| server.get(path, &[]).status),
        [200, 200, 401, 401]
    );
    let asked =
        Answer::read(server.send(&format!("OPTIONS {CHAT}"), &[app, "Access-Control-Request-Headers: x-api-key"], b""));
    assert!(asked.status == 204 && asked.headers.contains("allow-headers: x-api-key"));
    assert!(server.address.starts_with("127.0.0.1:") && !server.log().contains("warning"));

    for host in ["0.0.0.0", "0"] {
        feed(tokenmill(&["serve", "--host", host, "--port", "0", "-m", &tiny("llama")]), "").refused(2, "--no-key");
    }
    let open = Server::start(&["--host", "0.0.0.0", "--no-key"]);
    assert_eq!(open.get("/v1/models", &["Host: any.invalid"]).status, 200);
    let port = open.address.rsplit(':').next().unwrap();
    feed(tokenmill(&["serve", "--port", port, "-m", &tiny("llama")]), "").refused(1, "--port");
}

#[test]
#[cfg(unix)]
fn sigterm_finishes_what_has_arrived_and_the_log_holds_no_text() {
    let mut server = Server::start(&["--parallel", "1"]);
    server.get("/missing?secret", &[]);
    let _idle = server.open(b"");
    // A request in prefill never pauses, so it keeps its place.
    let blocker = server.begin("/v1/completions", &json!({"prompt": vec![7; 400_000]}));
    server.wait_for(1.0, 0.0);
    let queued = server.begin(CHAT, &hello(json!({"stream": true})));
    server.wait_for(1.0, 1.0);
    server.signal("TERM");
    while TcpStream::connect(&server.address).is_ok() {
        thread::yield_now();
    }
    // This is well past the moment that idle connections are given.
    thread::sleep(Duration::from_millis(500));
    drop(blocker);
    assert!(Answer::read(queued).body.ends_with("data: [DONE]\n\n"));
    assert!(server.child.wait().unwrap().success());
    let log = server.log();
    let endings: Vec<_> =
        log.lines().filter(|line| line.contains(" POST ")).map(|line| line.rsplit('=').next().unwrap()).collect();
    assert!(endings == ["cancelled", "length"] && !log.contains("secret"), "{log}");
}
