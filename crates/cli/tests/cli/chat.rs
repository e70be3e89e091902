//! The commands of `chat`, and the habits of Ollama's and llama.cpp's users.

use serde_json::json;
use tokenmill_testing::ScriptedModel;

use crate::{batch::Job, *};

/// A folder with the model `m`, which always says the same.
fn folder() -> Job {
    let job = Job::new("");
    ScriptedModel { pieces: &["Yes", " indeed"], ..ScriptedModel::default() }.write(&job.path("m"));
    job
}

fn run_in(job: &Job, args: &[&str], stdin: &str) -> Ran {
    let mut command = tokenmill(args);
    command.current_dir(job.path(""));
    feed(command, stdin)
}

/// The roles and texts of a saved conversation.
fn saved(job: &Job, file: &str) -> Vec<String> {
    let json: Value = serde_json::from_slice(&std::fs::read(job.path(file)).unwrap()).unwrap();
    let line = |message: &Value| ["role", "content"].map(|key| message[key].as_str().unwrap()).join(": ");
    json["messages"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn commands_change_the_conversation_and_never_reach_the_model() {
    let job = folder();
    let script = "/help\nForgotten\n/system Be exact.\n/clear\n\"\"\"\n/one\n\n  two\n\"\"\"\nUndone\n/undo\n\
                  /set parameter num_predict 1\n/usr/bin\n/save a.json\n/bye\nUnread\n";
    let expected =
        ["system: Be exact.", "user: /one\n\n  two", "assistant: Yes indeed", "user: /usr/bin", "assistant: Yes"];
    for script in [script.to_owned(), format!("\u{feff}{}", script.replace('\n', "\r\n"))] {
        let ran = run_in(&job, &["chat", "m"], &script);
        assert_eq!(ran.text(), "Yes indeed\nYes indeed\nYes indeed\nYes\n");
        assert!(ran.stderr.contains("/undo"));
        assert_eq!(saved(&job, "a.json"), expected);
    }
    run_in(&job, &["chat", "m"], "/load a.json\n/set system \"\"\"Be\nkind.\"\"\"\nMore\n/save b.json").text();
    assert_eq!(
        saved(&job, "b.json"),
        [&["system: Be\nkind."], &expected[1..], &["user: More", "assistant: Yes indeed"]].concat()
    );
}

#[test]
fn pasted_python_stays_one_message_and_a_stop_string_may_have_spaces() {
    let job = folder();
    let code = "def f():\n    \"\"\"One.\"\"\"\n    \"\"\"\n    Two.\n    \"\"\"\n    pass";
    let script = format!("/set parameter stop \"s ind\" \"\\n\"\nReview this: \"\"\"\n{code}\n\"\"\"\n/save a.json\n");
    run_in(&job, &["chat", "m"], &script).text();
    assert_eq!(saved(&job, "a.json"), [format!("user: Review this:\n{code}"), "assistant: Ye".into()]);
}

#[test]
fn a_bad_command_is_an_error_and_no_other_file_is_replaced() {
    let job = folder();
    job.write("notes.txt", "Mine");
    for (line, cause) in [
        ("/sav a", "/help"),
        ("/set top_p 7", "from 0 to 1"),
        ("/system a\n/save notes.txt", "exists"),
        ("/save a.json", "empty"),
        ("\"\"\"Open", "quotes"),
    ] {
        let ran = run_in(&job, &["chat", "m"], line);
        assert!(ran.code == Some(2) && ran.stderr.contains(cause), "{}", ran.stderr);
    }
    assert_eq!(std::fs::read(job.path("notes.txt")).unwrap(), b"Mine");
}

#[test]
fn a_full_context_drops_the_oldest_turns_only_on_request() {
    let job = folder();
    let script = String::from_iter((0..12).map(|turn| format!("Question {turn}\n")));
    let refused = run_in(&job, &["chat", "m", "-c", "128"], &script);
    assert!(refused.code == Some(1) && refused.stderr.contains("--truncate"), "{}", refused.stderr);
    let ran = run_in(&job, &["chat", "m", "-c", "128", "--truncate"], &script);
    assert_eq!(ran.text(), "Yes indeed\n".repeat(12));
    assert!(ran.stderr.matches("\"Question 0\"").count() == 1 && !ran.stderr.contains("Question 11"), "{}", ran.stderr);
}

#[test]
fn a_raw_chat_continues_its_own_text() {
    let job = folder();
    let ran = run_in(&job, &["chat", "m", "--raw", "--json", "--show-tokens", "--profile"], "a\nb\n");
    let second: Value = serde_json::from_str(ran.text().lines().last().unwrap()).unwrap();
    assert_eq!(
        second["prompt_ids"],
        run_in(&job, &["run", "-m", "m", "--raw", "--json", "aYes indeedb"], "").json()["prompt_ids"]
    );
    assert!(ran.stderr.contains(" indeed") && ran.stderr.contains("ms per token"), "{}", ran.stderr);
}

#[test]
fn the_habits_of_llama_cpp_and_ollama_work_or_get_a_hint() {
    let job = folder();
    let flags = ["run", "-m", "m", "-n", "1", "-c", "0", "-t", "1", "-ngl", "0", "--temp", "0", "-p", "-ngl"];
    assert_eq!(run_in(&job, &flags, "").text(), "Yes\n");
    assert_eq!(
        run_in(&job, &["run", "-m", "m", "-n", "-1", "-t", "-1", "-ngl", "auto", "Go"], "").text(),
        "Yes indeed\n"
    );
    for model in ["model.gguf", "m", "qwen3:4b", "llama3.2"] {
        run_in(&job, &["run", model], "").refused(2, &format!("-m {model}"));
    }
    assert!(run_in(&job, &["chat", "m", "-ctk", "q8_0"], "").stderr.contains("use --kv"));
    assert!(run_in(&job, &["serve", "m", "--temp", "1"], "").stderr.contains("`temperature`"));

    job.write("answer.gbnf", "\u{feff}root ::= \"Yes\" mark\r\nmark ::= \"!\"\r\n");
    for grammar in ["answer.gbnf", "start: \"Yes!\""] {
        assert_eq!(
            run_in(&job, &["run", "-m", "m", "--json", "--grammar", grammar, "Go"], "").json()["text"],
            json!("Yes!")
        );
    }
}
