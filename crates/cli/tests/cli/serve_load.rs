//! No request takes the server's memory, or the time of other requests.

use serde_json::json;

use crate::{
    serve::{Answer, CHAT, Server, hello},
    *,
};

/// The lines of a stream that hold JSON.
fn events(answer: &Answer) -> Vec<Value> {
    let lines = answer.body.lines().map(|line| line.strip_prefix("data: ").unwrap_or(line));
    lines.filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[test]
fn a_whole_answer_has_the_logprobs_of_its_stream() {
    let server = Server::start(&[]);
    let common = json!({"seed": 1, "temperature": 1, "ignore_eos": true, "logprobs": true, "top_logprobs": 20});
    let with = |more: Value| {
        let mut body = hello(common.clone());
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        body
    };
    let completion = with(json!({"prompt": "a", "max_tokens": 80, "logprobs": 20}));
    let options = json!({"options": {"num_predict": 80, "seed": 1, "ignore_eos": true}});
    for (path, mut body, in_whole, in_event) in [
        (CHAT, with(json!({"max_tokens": 80})), "/choices/0/logprobs/content", None),
        ("/v1/completions", completion.clone(), "/choices/0/logprobs/top_logprobs", None),
        ("/v1/completions", completion, "/choices/0/logprobs/text_offset", None),
        ("/api/chat", with(options), "/logprobs", None),
        (
            "/v1/responses",
            with(json!({"input": "a", "max_output_tokens": 80})),
            "/output/0/content/0/logprobs",
            Some("/part/logprobs"),
        ),
    ] {
        body["stream"] = false.into();
        let whole = server.post(path, &body).json();
        let whole = whole.pointer(in_whole).unwrap().as_array().unwrap();
        body["stream"] = true.into();
        let events = events(&server.post(path, &body));
        let streamed = events.iter().filter_map(|event| event.pointer(in_event.unwrap_or(in_whole))?.as_array());
        assert!(whole.len() > 70 && whole.iter().eq(streamed.flatten()), "{path}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn an_answer_takes_about_the_memory_of_its_text() {
    let server = Server::start(&[]);
    let ask = |tokens: usize| {
        let body = json!({"n": 6, "max_tokens": tokens, "ignore_eos": true, "logprobs": true, "top_logprobs": 20});
        server.post(CHAT, &hello(body)).body.len()
    };
    ask(10);
    let before = server.status("VmHWM") << 10;
    let len = ask(500);
    let growth = (server.status("VmHWM") << 10) - before;
    assert!(len > 3 << 20 && growth < 2 * len + (4 << 20), "{growth} bytes for an answer of {len}");
}

#[test]
fn an_answer_that_must_be_too_large_is_refused_before_any_work() {
    let server = Server::start(&[]);
    let logprobs = json!({"n": 6, "max_tokens": 32_000, "ignore_eos": true, "logprobs": true, "top_logprobs": 20});
    let echoes = json!({"prompt": "a ".repeat(600_000), "echo": true, "n": 128, "stream": true});
    for (path, body) in [(CHAT, logprobs), ("/v1/completions", echoes)] {
        let answer = server.post(path, &hello(body));
        assert_eq!((answer.status, &answer.json()["error"]["code"]), (400, &json!("answer_too_large")));
    }
    assert_eq!(server.metric("vllm:prompt_tokens_total"), 0.0);
}

#[test]
fn an_answer_that_a_time_limit_may_end_is_not_refused_as_too_large() {
    let server = Server::start(&[]);
    let mut body = json!({"n": 6, "max_tokens": 32_000, "ignore_eos": true, "logprobs": true, "top_logprobs": 20});
    body["t_max_predict_ms"] = 1.into();
    body["seed"] = 1.into();
    assert_eq!(server.post(CHAT, &hello(body)).ok()["choices"].as_array().unwrap().len(), 6);
}

#[test]
fn each_choice_follows_the_schema_and_the_first_is_the_reply_alone() {
    let server = Server::start(&[]);
    let schema = json!({"type": "array", "items": {"enum": ["a", "b", "c", "d"]}, "minItems": 6, "maxItems": 6});
    let ask = |prompt: Value, n: usize| {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        let body = json!({"prompt": prompt, "n": n, "seed": 5, "temperature": 2, "max_tokens": 300, "response_format": format});
        let answer = server.post("/v1/completions", &body).json();
        let texts = answer["choices"].as_array().unwrap().iter().map(|choice| choice["text"].as_str().unwrap());
        Vec::from_iter(texts.map(|text| serde_json::from_str::<[char; 6]>(text).unwrap()))
    };
    let all = ask(json!(["one", "two"]), 3);
    assert_eq!([all[0], all[3]], [ask(json!("one"), 1)[0], ask(json!("two"), 1)[0]]);
    assert!(all.len() == 6 && all[0] != all[1] && all[1] != all[2]);
}

#[test]
fn more_texts_than_an_engine_takes_at_once_all_get_their_vectors() {
    let server = Server::start(&["-m", &tiny("bert")]);
    let body = |texts: usize| json!({"input": vec!["a"; texts], "encoding_format": "base64"});
    let alone = server.post("/v1/embeddings", &body(1)).json()["data"][0]["embedding"].take();
    let crowd = Vec::from_iter((0..70).map(|_| server.begin("/v1/embeddings", &body(70))));
    assert_eq!(server.post(CHAT, &hello(json!({}))).status, 200);
    for answer in crowd.into_iter().map(Answer::read) {
        let data = answer.json()["data"].take();
        assert!(data[69]["index"] == 69 && data.as_array().unwrap().iter().all(|item| item["embedding"] == alone));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn uploads_wait_without_a_thread_and_are_cancelled_with_their_clients() {
    let server = Server::start(&["-m", &tiny("whisper"), "--parallel", "2"]);
    // An hour of silence at 1 kHz, which takes a debug build a minute or so to go through.
    let mut wav =
        b"RIFF\xff\xff\xff\xffWAVEfmt \x10\0\0\0\x01\0\x01\0\xe8\x03\0\0\xe8\x03\0\0\x01\0\x08\0data\xff\xff\xff\xff"
            .to_vec();
    wav.resize(3_600_000, 128);
    let form = [b"--b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n", &wav[..], b"\r\n--b--"].concat();
    let send =
        |_| server.send("POST /v1/audio/transcriptions", &["Content-Type: multipart/form-data; boundary=b"], &form);
    let audio_threads = |server: &Server| {
        let threads = std::fs::read_dir(format!("/proc/{}/task", server.child.id())).unwrap();
        let names = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("comm")).ok());
        names.filter(|name| name.starts_with("tokenmill-audio")).count()
    };
    let crowd = Vec::from_iter((0..6).map(send));
    server.wait_for(0.0, 4.0);
    server.wait_until(|server| audio_threads(server) == 2);
    drop(crowd);
    server.wait_until(|server| audio_threads(server) == 0);
    server.wait_for(0.0, 0.0);
    server.wait_for_log("ended=abort");
}

#[test]
fn queued_requests_share_a_limit_on_their_memory() {
    let server = Server::start(&["--parallel", "1"]);
    // Its choices count 205 MB.
    let heavy = json!({"prompt": vec![7; 100_000], "n": 128});
    let first = server.begin("/v1/completions", &heavy);
    server.wait_for(1.0, 127.0);
    let second = server.post("/v1/completions", &heavy);
    assert!(second.status == 429 && second.body.contains("large requests"), "{}", second.body);
    let _ordinary = server.begin(CHAT, &hello(json!({})));
    server.wait_for(1.0, 128.0);
    drop(first);
    server.wait_for(0.0, 0.0);
    let _third = server.begin("/v1/completions", &heavy);
    server.wait_for(1.0, 127.0);
}

#[test]
#[cfg(target_os = "linux")]
fn the_choices_of_a_request_share_its_tools() {
    let server = Server::start(&[]);
    let properties = Value::from_iter((0..20).map(|index| (format!("a{index}"), json!({"type": "string"}))));
    let tool = |index: usize| json!({"type": "function", "function": {"name": format!("f{index}"), "parameters": {"properties": properties}}});
    let peak_with = |n: usize| {
        let request = server.begin(CHAT, &hello(json!({"tools": Value::from_iter((0..64).map(tool)), "n": n})));
        server.wait_until(|server| server.metric("vllm:num_requests_") == n as f64);
        drop(request);
        server.wait_for(0.0, 0.0);
        server.status("VmHWM") >> 10
    };
    let alone = peak_with(1);
    // A copy for each choice would take 170 MiB.
    assert!(peak_with(128) < alone + 60);
}
