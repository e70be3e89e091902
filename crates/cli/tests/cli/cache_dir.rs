//! A `--cache-dir` that cannot be written for a while.

use std::fs::File;

use serde_json::json;
use tempfile::TempDir;

use crate::{serve::Server, *};

const LOCKED: &str = "another process has held its tokenmill.lock";

fn hold_lock(folder: &TempDir) -> File {
    let file = File::create(folder.path().join("tokenmill.lock")).unwrap();
    file.lock().unwrap();
    file
}

/// The prompt fills four pages.
fn run(folder: &TempDir) -> Command {
    let ids = ["7"; 300].join(",");
    let folder = folder.path().to_str().unwrap();
    tokenmill(&["run", "-m", &tiny("llama"), "--max-tokens", "4", "--prompt-ids", &ids, "--cache-dir", folder])
}

#[track_caller]
fn assert_one_warning(ran: &Ran, cause: &str) {
    assert_eq!(ran.text(), feed(run(&TempDir::new().unwrap()), "").text());
    let warnings = Vec::from_iter(ran.stderr.lines().filter(|line| line.starts_with("warning: ")));
    assert!(warnings.len() == 1 && warnings[0].contains(cause), "{}", ran.stderr);
}

#[test]
fn a_run_ends_with_one_warning_while_another_process_holds_the_lock() {
    let folder = TempDir::new().unwrap();
    let _lock = hold_lock(&folder);
    assert_one_warning(&feed(run(&folder), ""), LOCKED);
}

#[test]
#[cfg(unix)]
fn a_run_ends_with_one_warning_on_a_full_disk() {
    // The first limit on the size of files fails the start, and the second each page.
    for limit in ["-f 0", "-f 1"] {
        let folder = TempDir::new().unwrap();
        assert_one_warning(&feed(under_ulimit(limit, &run(&folder)), ""), "File too large");
    }
}

#[test]
fn a_server_reports_a_held_lock_and_saves_again_once_it_is_free() {
    let folder = TempDir::new().unwrap();
    let lock = hold_lock(&folder);
    let server = Server::start(&["--cache-dir", folder.path().to_str().unwrap()]);
    let is_failing = || server.metric("tokenmill:cache_dir_failing") == 1.0;
    let ask_until_failing_is = |token: u32, expected: bool| {
        assert_eq!(server.post("/v1/completions", &json!({"prompt": vec![token; 100], "max_tokens": 1})).status, 200);
        let mut polls = (0..2000).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(30)));
        assert!(polls.any(|_| is_failing() == expected));
    };
    assert!(is_failing());
    server.wait_for_log(LOCKED);

    lock.unlock().unwrap();
    ask_until_failing_is(7, false);
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);

    lock.lock().unwrap();
    ask_until_failing_is(8, true);
    server.wait_for_log("cannot write to the cache");
}
