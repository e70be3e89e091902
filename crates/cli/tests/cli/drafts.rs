//! `--draft`, `--memory` and `--kv`.

use crate::*;

fn run(command: &str, name: &str, args: &[&str]) -> Ran {
    feed(tokenmill(&[&[command, "-m", &tiny(name)], args].concat()), "")
}

#[test]
fn drafts_and_budgets_give_the_same_reply_and_are_counted() {
    let reply = |args: &[&str]| run("run", "qwen3_5", &[&["--json", "--max-tokens", "20", "mill"], args].concat());
    let plain = reply(&["--draft", "none"]).json();
    assert_eq!(plain["timings"]["drafted_tokens"], 0);
    let refusal = reply(&["--memory", "1M"]);
    refusal.refused(2, "the smallest that works is");
    let least = refusal.stderr.split_whitespace().last().unwrap();
    for args in [["--draft", "auto"], ["--draft", "NGRAM"], ["--draft", "mtp"], ["--memory", least]] {
        assert_eq!(reply(&args).json()["output_ids"], plain["output_ids"]);
    }
    let drafted = reply(&["--draft", &tiny("qwen3_5")]).json();
    assert!(drafted["output_ids"] == plain["output_ids"] && drafted["timings"]["accepted_tokens"].as_u64() > Some(0));
}

#[test]
fn inspect_shows_what_each_option_needs() {
    let [plain, narrow, drafting] = [["--kv", "f16"], ["--kv", "q8"], ["--draft", "mtp"]]
        .map(|[flag, value]| run("inspect", "qwen3_5", &["--json", flag, value]).json());
    let bytes = |report: &Value, name: &str| report["memory"][name].as_u64().unwrap();
    assert_eq!(bytes(&plain, "cache_bytes_per_token"), 2 * bytes(&narrow, "cache_bytes_per_token"));
    assert_eq!(bytes(&plain, "with_kv_q8_bytes"), bytes(&narrow, "full_context_bytes"));
    assert_eq!(bytes(&plain, "with_mtp_bytes"), bytes(&drafting, "full_context_bytes"));
    let headless = run("inspect", "qwen3_5", &["--json", "--draft", "ngram"]).json();
    assert!(bytes(&plain, "weight_bytes") > bytes(&headless, "weight_bytes") && plain["draft"] == "auto+mtp");
    assert!(run("inspect", "llama", &[]).text().contains("with --memory"));
}

#[test]
fn what_cannot_use_an_option_refuses_it() {
    run("bench", "llama", &["--draft", "ngram"]).refused(2, "plain decoding");
    for (flag, value) in [("--draft", "ngram"), ("--memory", "1G"), ("--kv", "q8")] {
        run("run", "../coreml/chunked", &[flag, value, "mill"]).refused(2, flag);
    }
    run("serve", "bert", &["--port", "0", "-m", &tiny("whisper"), "--draft", "ngram"]).refused(2, "takes drafts");
    run("serve", "bert", &["--port", "0", "-m", &tiny("llama"), "--memory", "1M"]).refused(2, "smallest that works");
}
