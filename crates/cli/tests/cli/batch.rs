//! What `tokenmill batch` makes of its input. `batch_resume` has what it makes of an output that exists.

use std::{collections::BTreeMap, fs};

use serde_json::json;
use tempfile::TempDir;

use crate::*;

pub const CHAT: &str = "/v1/chat/completions";

/// A folder with `in.jsonl` and `out.jsonl`.
pub struct Job(TempDir);

impl Job {
    pub fn new(input: impl AsRef<[u8]>) -> Self {
        let job = Self(TempDir::new().unwrap());
        job.write("in.jsonl", input);
        job
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn write(&self, file: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(file), bytes).unwrap();
    }

    /// Copies one of the tiny models, with its subfolders.
    pub fn copy_model(&self, model: &str, folder: &str) {
        fs::create_dir_all(self.path(folder)).unwrap();
        for entry in fs::read_dir(tiny(model)).unwrap() {
            let entry = entry.unwrap();
            let name = entry.file_name().into_string().unwrap();
            if entry.path().is_dir() {
                self.copy_model(&format!("{model}/{name}"), &format!("{folder}/{name}"));
            } else {
                self.write(&format!("{folder}/{name}"), fs::read(entry.path()).unwrap());
            }
        }
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.path("out.jsonl")).unwrap()
    }

    /// The model is the tiny Llama, unless `options` name one.
    pub fn command(&self, options: &[&str]) -> Command {
        let mut command = tokenmill(&["batch", "in.jsonl", "--output", "out.jsonl", "--threads", "1"]);
        if !options.contains(&"-m") {
            command.args(["-m", &tiny("llama")]);
        }
        command.args(options).current_dir(self.0.path());
        command
    }

    pub fn run(&self, options: &[&str]) -> Ran {
        feed(self.command(options), "")
    }

    #[track_caller]
    pub fn finish(&self, options: &[&str]) -> Vec<Value> {
        assert_eq!(self.run(options).text(), "");
        records(&self.output())
    }
}

/// In the order of their ids, and without their time stamps.
pub fn records(output: &str) -> Vec<Value> {
    let mut records: Vec<Value> = output.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    for body in records.iter_mut().filter_map(|record| record.pointer_mut("/response/body")?.as_object_mut()) {
        body.retain(|key, _| !key.starts_with("created"));
    }
    records.sort_by_key(|record| (record["custom_id"].to_string(), record["error"]["line"].as_u64()));
    records
}

pub fn line(id: &str, url: &str, body: Value) -> String {
    json!({"custom_id": id, "method": "POST", "url": url, "body": body}).to_string() + "\n"
}

/// The same sampled request each time, with no seed.
pub fn chats(ids: std::ops::Range<usize>, tokens: usize) -> String {
    let body = json!({"messages": [{"role": "user", "content": "mill"}], "max_tokens": tokens, "temperature": 1, "ignore_eos": true});
    ids.map(|id| line(&format!("chat-{id}"), CHAT, body.clone())).collect()
}

fn body(record: &Value) -> &Value {
    assert_eq!((&record["error"], &record["response"]["status_code"]), (&Value::Null, &json!(200)));
    &record["response"]["body"]
}

#[test]
fn each_route_answers_as_run_does() {
    let greedy =
        |key: &str, prompt: Value, limit: &str| json!({key: prompt, limit: 9, "temperature": 0, "model": "llama"});
    let input = [
        line("a", CHAT, greedy("messages", json!([{"role": "user", "content": "mill"}]), "max_tokens")),
        line("b", "/v1/completions", greedy("prompt", "mill".into(), "max_tokens")),
        line("c", "/v1/responses", greedy("input", "mill".into(), "max_output_tokens")),
        line("d", "/v1/embeddings", json!({"input": ["mill", "river"]})),
        line("e", "/v1/embeddings", json!({"input": "river"})),
    ];
    let found = Job::new(input.concat()).finish(&["-m", &tiny("llama"), "-m", &tiny("bert")]);
    let run = |more: &[&str]| {
        let mut command =
            tokenmill(&["run", "mill", "--json", "--max-tokens", "9", "--temperature", "0", "-m", &tiny("llama")]);
        command.args(more);
        feed(command, "").json()["text"].take()
    };
    assert_eq!(body(&found[0])["choices"][0]["message"]["content"], run(&[]));
    assert_eq!(body(&found[1])["choices"][0]["text"], run(&["--raw"]));
    assert_eq!(body(&found[2])["output"][0]["content"][0]["text"], run(&[]));
    let vector = |record: usize, text: usize| body(&found[record])["data"][text]["embedding"].as_array().unwrap();
    assert!(vector(3, 1) == vector(4, 0) && vector(3, 0) != vector(4, 0));
}

#[test]
fn records_do_not_depend_on_how_the_work_is_split() {
    let tool =
        json!({"type": "function", "function": {"name": "grind", "parameters": {"type": "object", "properties": {}}}});
    let call = json!({"messages": [{"role": "user", "content": "mill"}], "tools": [tool], "tool_choice": "required", "parallel_tool_calls": false, "n": 2, "max_tokens": 60});
    let input = [chats(0..9, 12), line("call", CHAT, call), "{\n".into(), chats(2..3, 1)].concat()
        + &line("response", "/v1/responses", json!({"input": "mill", "max_output_tokens": 5}));
    let model = tiny("qwen3");
    let whole = Job::new(&input).finish(&["-m", &model]);
    assert_eq!(whole.len(), 13);
    assert_eq!(body(&whole[0])["choices"][1]["message"]["tool_calls"][0]["function"]["name"], "grind");
    assert_ne!(body(&whole[1])["choices"], body(&whole[2])["choices"], "each line has a seed of its own");

    let shards = ["0/3", "1/3", "2/3"].map(|shard| {
        let job = Job::new(&input);
        assert!((4..=5).contains(&job.finish(&["-m", &model, "--shard", shard, "--parallel", "1"]).len()));
        job.output()
    });
    assert_eq!(records(&shards.concat()), whole);
    assert!(Job::new(&input).finish(&["-m", &model, "--shard", "13/14"]).is_empty());
    for (shard, cause) in [("3/3", "the last is 2/3"), ("0/0", "0/4"), ("1", "0/4"), ("a/b", "0/4")] {
        Job::new("").run(&["--shard", shard]).refused(2, cause);
    }
}

#[test]
fn encodings_line_endings_and_pipes_change_nothing() {
    let plain = chats(0..4, 4).replace("mill", "mühle 🙂");
    let expected = Job::new(&plain).finish(&["--shard", "1/2"]);
    let windows = format!("\u{feff}\r\n{}", plain.replace('\n', "\r\n \t\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let respaced = plain.replace("\":", "\": ").replace('\n', "\n\u{feff}").replace('ü', "\\u00fc");
    let inputs =
        [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), windows.into(), plain.trim_end().into(), respaced.into()];
    for input in inputs {
        assert_eq!(Job::new(&input).finish(&["--shard", "1/2"]), expected);
    }
    let pipes: &[_] = if cfg!(unix) { &["-", "/dev/stdin"] } else { &["-"] };
    for pipe in pipes {
        let ran = feed(tokenmill(&["batch", pipe, "-m", &tiny("llama"), "--shard", "1/2"]), &plain);
        assert_eq!(records(ran.text()), expected);
    }
}

#[test]
fn a_bad_line_gets_an_error_with_its_number() {
    let prompt = |id: &str, more: &str| {
        format!(r#"{{"custom_id": "{id}", "url": "/v1/completions", "body": {{"prompt": "a"{more}}}}}"#)
    };
    let cases: [(Vec<u8>, &str); 15] = [
        ("{\"custom_id\": \"cut".into(), "at column 18"),
        (b"{\"custom_id\": \"\xff\"}".into(), "UTF-8"),
        ("[1]".into(), "must be a JSON object"),
        ("[".repeat(500).into(), "nested"),
        (vec![b'x'; 17 << 20], "16 MiB"),
        (r#"{"url": "/v1/completions", "body": {}}"#.into(), "`custom_id` is missing"),
        (r#"{"custom_id": "a", "method": "GET"}"#.into(), "`method`"),
        (r#"{"custom_id": "b", "url": "/v1/files"}"#.into(), "/v1/embeddings"),
        (r#"{"custom_id": "c", "url": "/v1/completions"}"#.into(), "`body` is missing"),
        (prompt("chat-0", "").into(), "\"chat-0\" repeats that of line 1"),
        (prompt("d", r#", "temperature": "hot""#).into(), "`temperature`"),
        (prompt("e", r#", "stream": true"#).into(), "`stream`"),
        (prompt("f", r#", "model": 7"#).into(), "`model`"),
        (line("g", "/v1/completions", json!({"prompt": vec![7; 600]})).into(), "600 tokens"),
        (line("h", "/v1/embeddings", json!({"input": "a"})).into(), "embedding model"),
    ];
    let bad = cases.iter().flat_map(|(bytes, _)| [bytes.trim_ascii_end(), b"\n"].concat());
    let job = Job::new([(chats(0..1, 2) + "\n").into_bytes(), bad.collect(), chats(1..2, 2).into()].concat());
    let ran = job.run(&[]);
    assert!(ran.text().is_empty() && !ran.stderr.contains('\x1b'));
    assert!(
        ran.stderr.contains("line 12: `custom_id`") && ran.stderr.contains("2 answers and 15 errors"),
        "{}",
        ran.stderr
    );

    let found = records(&job.output());
    let errors: BTreeMap<_, _> =
        found.iter().filter_map(|record| Some((record["error"]["line"].as_u64()?, record))).collect();
    assert_eq!((found.len(), errors.len()), (17, 15));
    for (number, (_, cause)) in (3..).zip(cases) {
        let message = errors[&number]["error"]["message"].as_str().unwrap();
        assert!(message.starts_with(&format!("line {number}: ")) && message.contains(cause), "{message}");
    }
    assert_eq!((&errors[&16]["custom_id"], &errors[&16]["response"]["status_code"]), (&json!("g"), &json!(400)));
}

#[test]
fn a_line_for_another_model_is_refused_at_the_start() {
    let ask = |model: &str| line("a", "/v1/completions", json!({"model": model, "prompt": "a", "max_tokens": 1}));
    for (before, number) in [(String::new(), 1), (chats(0..2, 1), 3)] {
        let job = Job::new(before + &ask("Qwen/Qwen3-8B"));
        for options in [&[][..], &["--name", "other"], &["-m", &tiny("llama"), "-m", &tiny("qwen2")]] {
            let ran = job.run(options);
            ran.refused(2, &format!("line {number} of in.jsonl"));
            ran.refused(2, "--name \"Qwen/Qwen3-8B\"");
            assert!(!job.path("out.jsonl").exists());
        }
        assert_eq!(body(&job.finish(&["--name", "Qwen/Qwen3-8B"])[0])["model"], "Qwen/Qwen3-8B");
    }
    for name in ["LLaMA:latest", &tiny("llama"), ""] {
        assert_eq!(body(&Job::new(ask(name)).finish(&[])[0])["model"], "llama");
    }
    assert!(!Job::new(ask("\x1b[2J")).run(&[]).stderr.contains('\x1b'));
}

#[test]
fn a_job_with_only_errors_fails_each_time() {
    let job = Job::new("id,prompt\n1,mill\n");
    for _ in 0..2 {
        let ran = job.run(&[]);
        assert!(ran.code == Some(1) && ran.stderr.contains("error: no line was answered"), "{}", ran.stderr);
        assert_eq!(records(&job.output()).len(), 2);
    }
}

#[test]
fn a_missing_input_leaves_no_output() {
    let job = Job::new("");
    fs::remove_file(job.path("in.jsonl")).unwrap();
    job.run(&[]).refused(1, "cannot read in.jsonl");
    assert!(!job.path("out.jsonl").exists());
}

#[test]
fn even_a_short_job_says_how_long_it_has_left() {
    let ran = Job::new(chats(0..4, 1)).run(&[]);
    assert!(
        ran.stderr.lines().any(|line| line.starts_with("2/4 lines, ") && line.ends_with(" left")),
        "{}",
        ran.stderr
    );
}

#[test]
fn a_batch_may_hold_256_replies() {
    let request = json!({"prompt": [7], "n": 128, "max_tokens": 8, "temperature": 1, "ignore_eos": true});
    let input = ["a", "b"].map(|id| line(id, "/v1/completions", request.clone())).concat();
    let found = Job::new(&input).finish(&["--parallel", "256"]);
    assert_eq!(Vec::from_iter(found.iter().map(|record| &body(record)["usage"]["completion_tokens"])), [1024; 2]);
    assert_eq!(found, Job::new(&input).finish(&[]));
    Job::new(&input).run(&["--parallel", "257"]).refused(2, "from 1 to 256");
}
