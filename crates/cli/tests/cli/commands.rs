//! The commands on local models.

use std::fs;

use serde_json::json;

use crate::*;

fn on_llama(args: &[&str], stdin: impl AsRef<[u8]>) -> Ran {
    feed(tokenmill(&[args, &["-m", &tiny("llama")]].concat()), stdin)
}

fn golden() -> Value {
    serde_json::from_slice(&fs::read(tiny("llama/golden.json")).unwrap()).unwrap()
}

#[test]
fn run_streams_the_text_that_its_json_holds() {
    let golden = golden();
    let args = ["run", golden["messages"][0]["content"].as_str().unwrap(), "--max-tokens", "3", "--device", "cpu"];
    let reply = on_llama(&[&args[..], &["--json"]].concat(), "").json();
    assert_eq!(reply["prompt_ids"], golden["prompt_ids"]);
    assert_eq!(reply["output_ids"].as_array().unwrap()[..], golden["greedy_ids"].as_array().unwrap()[..3]);
    let fields = ["text", "reasoning", "tool_calls", "stop_reason", "device"].map(|field| &reply[field]);
    assert_eq!(json!(fields), json!(["_ abo\u{fffd}", null, [], "length", "cpu"]));
    for timing in ["load_seconds", "prefill_tokens_per_second", "decode_tokens_per_second"] {
        assert!(reply["timings"][timing].as_f64().unwrap() > 0.0);
    }
    let streamed = on_llama(&[&args[..], &["--profile", "--show-tokens"]].concat(), "");
    assert_eq!(streamed.text(), "_ abo\u{fffd}\n");
    assert!(["attention", "447  \" abo\"", "ended: length"].iter().all(|part| streamed.stderr.contains(part)));
}

#[test]
fn stdin_is_the_prompt_or_follows_it() {
    let content = |args: &[&str], stdin: &[u8]| {
        let ran = on_llama(&[&["run", "--print-prompt"], args].concat(), stdin);
        ran.text().split_once("\n\n").unwrap().1.split("<|eot_id|>").next().unwrap().to_owned()
    };
    assert_eq!(content(&[], b"\xef\xbb\xbfa\r\nb\r\n\r\n"), "a\nb");
    assert_eq!(content(&[], b"\xff\xfea\0\r\0\n\0"), "a");
    assert_eq!(content(&["-p", "-x"], b"b\n"), "-x\n\nb");
    assert_eq!(content(&["a"], b""), "a");
    assert_eq!(on_llama(&["run", "--print-prompt", "--raw"], "a \n").text(), "a \n");
    assert_eq!(
        on_llama(&["run", "--prompt-ids", "5, 6", "--max-tokens", "1", "--json"], "x").json()["prompt_ids"],
        json!([5, 6])
    );
}

#[test]
fn the_text_side_needs_no_weights() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(tiny(&format!("llama/{file}")), folder.path().join(file)).unwrap();
    }
    let golden = golden();
    let messages = folder.path().join("messages.json");
    fs::write(&messages, json!({"messages": golden["messages"]}).to_string()).unwrap();
    let run =
        |args: &[&str], stdin: &str| feed(tokenmill(&[args, &["-m", folder.path().to_str().unwrap()]].concat()), stdin);
    assert_eq!(
        run(&["run", "--print-prompt", "--messages", messages.to_str().unwrap()], "").text(),
        golden["prompt_text"]
    );
    assert_eq!(run(&["tokenize", "--raw"], golden["prompt_text"].as_str().unwrap()).json(), golden["prompt_ids"]);
    assert_eq!(run(&["tokenize", "!\n"], "").json(), json!([0, 198]));
}

#[test]
fn logits_are_dumped_as_little_endian_floats() {
    let golden = golden();
    let file = tempfile::NamedTempFile::new().unwrap();
    let ran = on_llama(
        &["run", "--prompt-ids", &golden["prompt_ids"].to_string(), "--dump-logits", file.path().to_str().unwrap()],
        "",
    );
    assert_eq!((ran.text(), ran.stderr.lines().count()), ("", 10));
    let bytes = fs::read(&file).unwrap();
    assert_eq!(bytes.len(), 4 * 512);
    for (found, expected) in bytes.as_chunks().0.iter().zip(golden["last_logits"].as_array().unwrap()) {
        assert!((f64::from(f32::from_le_bytes(*found)) - expected.as_f64().unwrap()).abs() < 0.08);
    }
}

#[test]
fn chat_takes_piped_turns_and_leaves_cleanly() {
    assert_eq!(on_llama(&["chat"], "").text(), "");
    let ran = on_llama(&["chat", "--json", "--max-tokens", "2"], "\u{feff}mill\r\n\r\nriver\n/reset\nmill");
    let turns: Vec<Value> = ran.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((turns.len(), &turns[0]["prompt_ids"]), (3, &turns[2]["prompt_ids"]));
    assert!(
        turns[1]["timings"]["cached_tokens"].as_u64().unwrap()
            >= turns[0]["prompt_ids"].as_array().unwrap().len() as u64
    );
}

#[test]
fn bench_reports_both_rates() {
    for extra in [
        &[][..],
        &["--prompt-tokens", "1", "--new-tokens", "1"],
        &["--depth", "100", "--parallel", "3", "--prompt-tokens", "70", "--new-tokens", "300"],
    ] {
        let report = on_llama(&[&["bench", "--json"], extra].concat(), "").json();
        assert!(
            ["prefill", "decode"]
                .iter()
                .all(|phase| report[format!("{phase}_tokens_per_second")].as_f64().unwrap() > 0.0)
        );
    }
}

#[test]
fn perplexity_scores_the_second_half_of_each_window() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let measure = |text: String| {
        fs::write(&file, text).unwrap();
        on_llama(&["perplexity", file.path().to_str().unwrap(), "--context", "16", "--json"], "")
    };
    // With BOS that is 40 tokens, so two whole windows.
    let report = measure("x\n".repeat(20)).json();
    assert_eq!((&report["windows"], &report["scored_tokens"]), (&json!(2), &json!(14)));
    assert_eq!(measure("\u{feff}".to_owned() + &"x\r\n".repeat(20)).json(), report);
    measure("x".into()).refused(1, "a window takes 16");
}

#[test]
fn inspect_describes_the_model() {
    let info = feed(tokenmill(&["inspect", "--json", &tiny("qwen3/model.gguf")]), "").json();
    let fields = ["family", "format", "head_size", "context", "device"].map(|field| &info[field]);
    assert_eq!(json!(fields), json!(["qwen3", "gguf", 32, 512, "cpu"]));
    assert_eq!(info["memory"]["cache_bytes_per_token"], 2 * 2 * 2 * 32 * 2);
    assert!(on_llama(&["inspect"], "").text().contains("508 \"<|eot_id|>\""));
}

#[test]
fn a_mistake_gets_one_line_and_the_right_code() {
    let wrong_calls: [(&[&str], &str); 15] = [
        (&[], "empty"),
        (&[" "], "empty"),
        (&["x", "--temperature", "-1"], "temperature"),
        (&["x", "--temperature", "nan"], "temperature"),
        (&["x", "--top-p", "1.5"], "top-p"),
        (&["x", "--top-k", "-3"], "--top-k"),
        (&["x", "--max-tokens", "0"], "max-tokens"),
        (&["x", "--stop", ""], "stop string"),
        (&["x", "--threads", "0"], "threads"),
        (&["x", "--context", "-1"], "--context"),
        (&["x", "--kernels", "z80"], "portable"),
        (&["x", "--device", "tpu"], "--device"),
        (&["x", "--raw", "--system", "y"], "--system"),
        (&["x", "--prompt-ids", "1"], "--prompt-ids"),
        (&["--prompt-ids", "1,x"], "`x`"),
    ];
    for (args, cause) in wrong_calls {
        on_llama(&[&["run"], args].concat(), "").refused(2, cause);
    }
    on_llama(&["run", "--context", "4", "--prompt-ids", "1,2,3,4,5"], "")
        .refused(1, "has 5 tokens, and the context holds 4");
    on_llama(&["run"], b"\x80").refused(1, "UTF-8");
    feed(tokenmill(&["run", "x", "-m", "models/absent.gguf"]), "").refused(1, "models/absent.gguf does not exist");
    feed(tokenmill(&["run", "x"]), "").refused(1, "not in the cache");
}

#[test]
fn a_faulty_tokenizer_gets_one_line_and_dropout_is_ignored() {
    let tokenize = |part: &str, value: Value| {
        let folder = tempfile::tempdir().unwrap();
        let mut json: Value = serde_json::from_slice(&fs::read(tiny("llama/tokenizer.json")).unwrap()).unwrap();
        *json.pointer_mut(part).unwrap() = value;
        fs::write(folder.path().join("tokenizer.json"), json.to_string()).unwrap();
        feed(tokenmill(&["tokenize", "the mill", "-m", folder.path().to_str().unwrap()]), "")
    };
    tokenize("/pre_tokenizer", json!({"type": "FixedLength", "length": 0})).refused(1, "tokenizer");
    tokenize("/normalizer", json!({"type": "Replace", "pattern": {"String": ""}, "content": "x"}))
        .refused(1, "tokenizer");
    let sound = on_llama(&["tokenize", "the mill"], "").json();
    assert_eq!(tokenize("/model/dropout", json!(1.0)).json(), sound);
    assert_eq!(tokenize("/post_processor/special_tokens", json!({})).json(), sound);
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let mut child = tokenmill(&["run", "-m", &tiny("llama")]).spawn().unwrap();
    drop(child.stdout.take());
    child.stdin.take().unwrap().write_all(b"mill").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[cfg(unix)]
#[test]
fn ctrl_c_exits_with_130() {
    use std::io::{BufRead, BufReader};

    let mut child = tokenmill(&["chat", "-m", &tiny("llama")]).spawn().unwrap();
    // Its answer to this shows that it is up, and waiting for the next line.
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(b"/help\n").unwrap();
    BufReader::new(child.stderr.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn run_follows_schemas_calls_tools_and_keeps_prefixes() {
    let folder = tempfile::TempDir::new().unwrap();
    let file = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), format!("\u{feff}\r\n{text}\r\n")).unwrap();
        folder.path().join(name).display().to_string()
    };
    let run = |args: &[&str]| feed(tokenmill(&[&["run", "-m", &tiny("qwen3"), "--no-think", "Go"], args].concat()), "");
    assert_eq!(run(&["--json-schema", &file("s.txt", r#"{"const": "mill"}"#)]).json(), "mill");
    run(&["--json-schema", &file("s.txt", r#"{"contains": {}}"#)]).refused(2, "`contains`");
    run(&["--json-schema", &file("s.txt", "{")]).refused(2, "s.txt");

    let tools = file("t.json", r#"{"tools": [{"name": "f"}, {"name": "g"}]}"#);
    let cache = folder.path().join("cache");
    let calling = ["--tools", &tools, "--tool-choice", "g", "--cache-dir", cache.to_str().unwrap()];
    assert_eq!(run(&calling).json()["function"]["name"], "g");
    let reply = run(&[&calling[..], &["--json"]].concat()).json();
    assert_eq!((&reply["text"], &reply["tool_calls"][0]["function"]["name"]), (&"".into(), &"g".into()));
    assert!(reply["timings"]["cached_tokens"].as_u64() >= Some(64));
    assert!(run(&["--tools", &tools, "--print-prompt"]).text().contains("<tools>\n{\"name\":\"f\"}"));
    run(&["--tools", &tools, "--tool-choice", "h"]).refused(2, "`h`");
}
