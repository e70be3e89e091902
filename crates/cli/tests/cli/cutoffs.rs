//! JSON or a tool call that is cut off is a failure, in `run`, `chat` and `batch`.

use serde_json::json;
use tokenmill_testing::ScriptedModel;

use crate::{batch::*, *};

const OBJECT: [&str; 3] = ["{\"city\": ", "\"Oslo", " and Rome\"}"];
const CALL: [&str; 5] =
    ["<tool_call>", "\n{\"name\": \"re", "ad\", \"arguments\": {\"path\": ", "\"a.txt\"}}\n", "</tool_call>"];

fn tools() -> Value {
    let parameters = json!({"type": "object", "properties": {"path": {"type": "string"}}});
    json!([{"type": "function", "function": {"name": "read", "parameters": parameters}}])
}

/// A folder with the model `m`, a schema and tools.
fn scripted(pieces: &[&str]) -> Job {
    let job = Job::new("");
    ScriptedModel { pieces, ..ScriptedModel::default() }.write(&job.path("m"));
    job.write("schema.json", r#"{"type": "object"}"#);
    job.write("tools.json", tools().to_string());
    job
}

fn ask(job: &Job, args: &[&str], more: &[&str]) -> Ran {
    let mut command = tokenmill(&[args, more, &["-m", "m", "--no-think", "--threads", "1"]].concat());
    command.current_dir(job.path(""));
    feed(command, "Go")
}

#[track_caller]
fn assert_cut(ran: &Ran, cause: &str) {
    let last = ran.stderr.lines().last().unwrap_or_default();
    assert!(ran.code == Some(1) && last.starts_with("error: ") && last.contains(cause), "{}", ran.stderr);
}

#[test]
fn json_that_is_cut_short_fails_run_and_chat() {
    let job = scripted(&OBJECT);
    for command in ["run", "chat"] {
        let args = [command, "--json-schema", "schema.json"];
        let whole = ask(&job, &args, &["--json", "--max-tokens", "3"]).json();
        assert_eq!(whole["text"], OBJECT.concat());
        let context = (whole["prompt_ids"].as_array().unwrap().len() + 2).to_string();
        assert_cut(&ask(&job, &args, &["--context", &context]), "raise --context");
        assert_cut(&ask(&job, &args, &["--stop", "Rome"]), "\"Rome\"");

        let cut = ask(&job, &args, &["--json", "--max-tokens", "2"]);
        assert_cut(&cut, "--max-tokens");
        assert_eq!(serde_json::from_str::<Value>(&cut.stdout).unwrap()["stop_reason"], "length");
    }
    assert_eq!(ask(&job, &["run"], &["--max-tokens", "2"]).text(), "{\"city\": \"Oslo\n");
}

#[test]
fn a_number_that_is_cut_short_fails_though_it_parses() {
    let job = scripted(&["9871", "6543"]);
    job.write("schema.json", r#"{"type": "integer"}"#);
    let args = ["run", "--json-schema", "schema.json"];
    assert_eq!(ask(&job, &args, &[]).text(), "98716543\n");
    assert_cut(&ask(&job, &args, &["--max-tokens", "1"]), "JSON");
}

#[test]
fn a_call_that_is_cut_short_fails_and_is_not_printed() {
    let job = scripted(&CALL);
    for choice in ["auto", "required"] {
        let args = ["run", "--tools", "tools.json", "--tool-choice", choice];
        // A stop string concerns the answer, and cuts no call.
        for stop in ["</tool_call>", ".txt"] {
            assert_eq!(ask(&job, &args, &["--stop", stop]).json()["function"]["arguments"], r#"{"path": "a.txt"}"#);
        }
        for ending in [["--max-tokens", "2"], ["--max-tokens", "3"]] {
            let ran = ask(&job, &args, &ending);
            assert_cut(&ran, "tool call");
            assert_eq!(ran.stdout, "");
        }
    }
}

#[test]
fn a_batch_records_a_cut_reply_as_an_error() {
    let messages = json!([{"role": "user", "content": "Go"}]);
    let json_chat =
        |limit: usize| json!({"messages": messages, "response_format": {"type": "json_object"}, "max_tokens": limit});
    let response = json!({"input": "Go", "text": {"format": {"type": "json_object"}}, "max_output_tokens": 2});
    let forced = json!({"messages": messages, "tools": tools(), "tool_choice": "required", "max_tokens": 1});
    let others = [
        line("b", CHAT, json_chat(3)),
        line("c", CHAT, json!({"messages": messages, "max_tokens": 2})),
        line("d", "/v1/responses", response),
        line("e", CHAT, forced),
    ];
    let job = scripted(&OBJECT);
    let codes = |limit: usize| {
        job.write("in.jsonl", line("a", CHAT, json_chat(limit)) + &others.concat());
        job.finish(&["-m", "m"]).iter().map(|record| record["error"]["code"].clone()).collect::<Value>()
    };
    let cut = "incomplete_reply";
    assert_eq!(codes(2), json!([cut, null, null, cut, cut]));
    assert_eq!(codes(9), json!([null, null, null, cut, cut]));
}
