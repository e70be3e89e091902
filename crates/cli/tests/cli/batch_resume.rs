//! What `tokenmill batch` does with an output that exists: its own, cut short in any way, or anybody else's.

use std::{fs, process::Child, thread, time::Duration};

use serde_json::json;

use crate::{batch::*, *};

impl Job {
    /// Returns while it runs, once the output has grown.
    fn start(&self, options: &[&str]) -> Child {
        let len = || fs::metadata(self.path("out.jsonl")).map_or(0, |about| about.len());
        let before = len();
        let mut child = self.command(options).spawn().unwrap();
        while len() <= before {
            assert!(child.try_wait().unwrap().is_none() || len() > before, "it ended without writing");
            thread::sleep(Duration::from_millis(1));
        }
        child
    }

    /// Asserts that the run fails with `cause`, and leaves the output as it was.
    #[track_caller]
    pub fn is_refused(&self, options: &[&str], cause: &str) {
        let before = fs::read(self.path("out.jsonl")).unwrap();
        let ran = self.run(options);
        assert!(ran.code == Some(1) && ran.stderr.lines().last().unwrap().contains(cause), "{}", ran.stderr);
        assert!(fs::read(self.path("out.jsonl")).unwrap() == before);
    }
}

#[test]
fn a_job_that_is_killed_again_and_again_ends_with_each_answer_once() {
    let input = chats(0..60, 100) + "bad\n";
    let job = Job::new(&input);
    for _ in 0..4 {
        let mut child = job.start(&["--parallel", "2"]);
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let before = job.output();
    let expected = Job::new(&input).finish(&[]);
    assert!(before.lines().count() < 60);
    assert_eq!(job.finish(&[]), expected);
    assert!(job.output().starts_with(&before[..=before.rfind('\n').unwrap()]));

    let finished = job.output();
    assert!(job.run(&[]).stderr.contains("61 of 61") && job.output() == finished);
}

#[test]
fn a_last_line_that_was_cut_is_repaired() {
    let job = Job::new(chats(0..3, 4));
    let expected = job.finish(&[]);
    let whole = job.output();
    let first = whole.find('\n').unwrap();
    let cuts = [1, 30, first - 1, first, first + 2, whole.len() - 1].map(|len| whole[..len].to_owned());
    let tails = ["\0\0\0", "{\"id\":\"b\0\0", "{\"custom_id\": \"cha", "{\"id\":\"batch_req_tokenmill_1\n"];
    for output in cuts.into_iter().chain(tails.map(|tail| whole[..=first].to_owned() + tail)) {
        job.write("out.jsonl", &output);
        assert_eq!(job.finish(&[]), expected, "{output}");
        assert!(job.output().ends_with('\n'));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_stops_the_job_and_loses_nothing() {
    let input = chats(0..20, 4);
    let job = Job::new(&input);
    // A limit on the size of files fails writes part of the way through, as a full disk does.
    let full = feed(under_ulimit("-f 8", &job.command(&[])), "");
    assert!(full.code == Some(1) && full.stderr.contains("make room"));
    assert!((1..20).contains(&records(&job.output()).len()));
    assert_eq!(job.finish(&[]), Job::new(&input).finish(&[]));

    let ran = feed(tokenmill(&["batch", "-", "-m", &tiny("llama"), "--output", "/dev/full"]), input);
    assert!(ran.code == Some(1) && ran.stderr.contains("cannot write to /dev/full: No space"), "{}", ran.stderr);
}

#[test]
#[cfg(target_os = "linux")]
fn a_job_that_runs_out_of_file_descriptors_says_so() {
    let job = Job::new(chats(0..2, 2));
    let attempts = (4..64).map(|limit| feed(under_ulimit(&format!("-n {limit}"), &job.command(&[])), ""));
    let failures = Vec::from_iter(attempts.take_while(|ran| ran.code != Some(0)));
    assert!(!failures.is_empty() && records(&job.output()).len() == 2);
    for ran in failures {
        assert!(ran.code == Some(1) && ran.stderr.contains("Too many open files"), "{}", ran.stderr);
    }
}

#[test]
fn no_other_file_is_written_to() {
    let job = Job::new(chats(0..2, 2));
    let openai = r#"{"id":"batch_req_123","custom_id":"chat-0","response":{"status_code":200,"body":{}},"error":null}"#;
    let foreign = ["notes", "notes\n", "{\"a\": ", "{\n", "\0\0", openai, &format!("{openai}\n"), &chats(0..2, 2)];
    for text in foreign.into_iter().chain([&*"x".repeat(17 << 20)]) {
        job.write("out.jsonl", text);
        job.is_refused(&[], "is not the output of `tokenmill batch`");
    }
    job.write("out.jsonl", "");
    job.finish(&[]);
    let own = job.output();
    for more in ["a note", "{\"a\": 1}", &format!("{{\"id\":\n{own}")] {
        job.write("out.jsonl", own.clone() + more);
        job.is_refused(&[], "line 3 of out.jsonl");
    }
    fs::remove_file(job.path("out.jsonl")).unwrap();
    fs::hard_link(job.path("in.jsonl"), job.path("out.jsonl")).unwrap();
    job.run(&[]).refused(2, "is the input");
}

#[test]
fn answers_to_another_input_shard_or_model_are_never_mixed_in() {
    let job = Job::new(chats(0..4, 2));
    job.finish(&["--shard", "0/2"]);
    // Even a line that would be repaired is left alone.
    job.write("out.jsonl", job.output() + "{\"id");
    job.is_refused(&["--shard", "1/2"], "another shard");
    for options in [["--quant", "q8"], ["--kv", "q8"], ["-m", &tiny("qwen2")]] {
        job.is_refused(&options, "another model");
    }
    job.write("in.jsonl", chats(0..4, 3));
    job.is_refused(&[], "changed in in.jsonl");
    for input in [chats(4..8, 2), chats(0..2, 2), String::new()] {
        job.write("in.jsonl", input);
        job.is_refused(&[], "not in in.jsonl");
    }
}

#[test]
fn errors_give_way_when_their_lines_are_mended_or_the_options_change() {
    let long = line("long", "/v1/completions", json!({"prompt": vec![7; 100], "max_tokens": 1}));
    let job = Job::new(chats(0..2, 2) + "bad\n" + &long + "worse\n");
    job.finish(&["--context", "64"]);
    let before = job.output();
    assert_eq!(before.matches("\"error\":null").count(), 2);

    let mended = chats(2..4, 2) + &long + &chats(0..2, 2) + "worse\n";
    job.write("in.jsonl", &mended);
    assert_eq!(job.finish(&[]), Job::new(&mended).finish(&[]));
    assert!(before.lines().filter(|line| line.contains("\"error\":null")).all(|line| job.output().contains(line)));
    assert_eq!(fs::read_dir(job.path("")).unwrap().count(), 2);
}

#[test]
fn the_joined_outputs_of_shards_can_be_finished_as_one() {
    let input = chats(0..12, 2);
    let parts = ["0/2", "0/3"].map(|shard| {
        let job = Job::new(&input);
        job.finish(&["--shard", shard]);
        job.output()
    });
    let job = Job::new(&input);
    job.write("out.jsonl", parts.concat());
    assert_eq!(job.finish(&[]), Job::new(&input).finish(&[]));
}

#[test]
fn one_process_writes_to_an_output_at_a_time() {
    let job = Job::new("bad\n");
    assert_eq!(job.run(&[]).code, Some(1));
    // The stale error makes the first process replace the file, which must not lose the lock.
    job.write("in.jsonl", chats(0..2000, 400));
    let mut first = job.start(&[]);
    let second = job.run(&[]);
    first.kill().and_then(|()| first.wait()).unwrap();
    second.refused(1, "another process is writing to out.jsonl");
}

#[test]
#[cfg(unix)]
fn files_that_change_during_a_run_are_noticed() {
    let input = chats(0..2000, 40);
    let job = Job::new(&input);
    let child = job.start(&[]);
    job.write("in.jsonl", input.replace("mill", "mall"));
    let ran = child.wait_with_output().unwrap();
    assert!(
        ran.status.code() == Some(1) && String::from_utf8(ran.stderr).unwrap().contains("was changed during the run")
    );

    let job = Job::new(chats(0..40, 100));
    let child = job.start(&["--parallel", "1"]);
    fs::remove_file(job.path("out.jsonl")).unwrap();
    let ran = child.wait_with_output().unwrap();
    assert!(ran.status.code() == Some(1) && String::from_utf8(ran.stderr).unwrap().contains("deleted during the run"));
}

#[test]
#[cfg(unix)]
fn an_output_that_is_truncated_under_a_job_fails_it_and_can_be_finished() {
    let input = chats(0..20, 100);
    let expected = Job::new(&input).finish(&[]);
    for len in [0, 50] {
        let job = Job::new(&input);
        let child = job.start(&["--parallel", "1"]);
        fs::File::options().write(true).open(job.path("out.jsonl")).unwrap().set_len(len).unwrap();
        let ran = child.wait_with_output().unwrap();
        assert!(ran.status.code() == Some(1) && String::from_utf8(ran.stderr).unwrap().contains("was truncated"));
        assert_eq!(job.finish(&[]), expected);
    }
}

#[test]
#[cfg(unix)]
fn a_record_that_is_overwritten_under_a_job_fails_it() {
    let job = Job::new(chats(0..20, 100));
    let child = job.start(&["--parallel", "1"]);
    fs::File::options().write(true).open(job.path("out.jsonl")).unwrap().write_all(b"note").unwrap();
    let ran = child.wait_with_output().unwrap();
    assert!(ran.status.code() == Some(1) && String::from_utf8(ran.stderr).unwrap().contains("was changed"));
}

#[test]
fn lines_on_which_the_model_fails_are_tried_again() {
    let job = Job::new(chats(0..2, 2));
    fs::create_dir(job.path("nan")).unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        let mut bytes = fs::read(tiny(&format!("llama/{file}"))).unwrap();
        let len = bytes.len();
        bytes[if file == "model.safetensors" { len / 2 } else { len }..].fill(0xff);
        job.write(&format!("nan/{file}"), bytes);
    }
    for _ in 0..2 {
        let ran = job.run(&["-m", "nan"]);
        assert!(ran.code == Some(1) && ran.stderr.contains("the model failed on 2 lines"), "{}", ran.stderr);
        assert_eq!(
            Vec::from_iter(records(&job.output()).iter().map(|record| &record["error"]["code"])),
            ["server_error"; 2]
        );
    }
}

#[test]
fn no_record_is_nested_too_deep_to_be_read_again() {
    let ask = |id: &str, levels: usize| {
        let metadata = (0..levels).fold(json!(1), |inner, _| Value::Array(vec![inner]));
        line(id, "/v1/responses", json!({"input": "mill", "max_output_tokens": 1, "metadata": metadata}))
    };
    let job = Job::new(ask("a", 124) + &ask("b", 125));
    let found = job.finish(&[]);
    assert_eq!(Vec::from_iter(found.iter().map(|record| &record["response"]["status_code"])), [200, 400]);
    assert!(found[1]["error"]["message"].as_str().unwrap().contains("more than 125 deep"));
    assert_eq!(job.finish(&[]), found);
}

#[test]
fn redo_answers_changed_and_cut_off_lines_again_and_ids_may_be_numbers() {
    let request = |id: usize, prompt: &str, more: Value| {
        let mut body = json!({"prompt": prompt, "temperature": 0});
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        json!({"custom_id": id, "url": "/v1/completions", "body": body}).to_string() + "\n"
    };
    let short = json!({"guided_choice": ["a"]});
    let endless = request(2, "mill", json!({"ignore_eos": true, "max_tokens": 26}));
    let job = Job::new(request(1, "mill", short.clone()) + &endless + &request(3, "river", short.clone()));
    let tokens = |records: &[Value]| records[1]["response"]["body"]["usage"]["total_tokens"].clone();
    let first = job.finish(&["--context", "20"]);
    assert_eq!((&first[0]["custom_id"], tokens(&first)), (&json!(1), json!(20)));

    let changed = request(1, "another mill", short.clone()) + &endless;
    job.write("in.jsonl", changed.clone() + &request(3, "river", short));
    job.run(&[]).refused(1, "add --redo");
    let redone = job.run(&["--redo", "--context", "30"]);
    assert!(redone.stderr.contains("Found 1 of 3 lines done"), "{}", redone.stderr);
    let second = records(&job.output());
    assert_eq!((second.len(), tokens(&second), &second[2]), (3, json!(29), &first[2]));
    assert_ne!(second[0], first[0]);

    job.write("in.jsonl", changed);
    job.run(&["--redo"]).refused(1, "are not in in.jsonl");
}
