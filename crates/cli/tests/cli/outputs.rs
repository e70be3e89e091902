//! The files that commands write: none replaces what is read, and none has more readers than its input.

use std::fs::{self, File};

use crate::{batch::*, *};

fn dump(job: &Job, output: &str, options: &[&str]) -> Command {
    let mut command = tokenmill(&[&["run", "--threads", "1", "--dump-logits", output], options].concat());
    command.current_dir(job.path(""));
    command
}

/// For a command whose stdin or stdout is a file.
fn finish(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[track_caller]
fn assert_kept(job: &Job, file: &str, mut command: Command, cause: &str) {
    let before = fs::read(job.path(file)).ok();
    finish(&mut command).refused(2, cause);
    assert!(fs::read(job.path(file)).ok() == before, "{file} was changed");
}

#[test]
fn logits_never_replace_a_models_file() {
    let job = Job::new("");
    job.copy_model("llama", "m");
    job.copy_model("llama", "draft");
    job.write("m/README.md", "A model");
    fs::copy(job.path("m/model.gguf"), job.path("other.gguf")).unwrap();
    fs::hard_link(job.path("m/config.json"), job.path("hard")).unwrap();
    // The last does not exist, and would be read as the template if it did.
    for file in ["m/model.safetensors", "m/tokenizer.json", "m/README.md", "hard", "m/chat_template.jinja"] {
        assert_kept(&job, file, dump(&job, file, &["x", "-m", "m"]), "a file of the model");
    }
    let gguf = "m/model.gguf";
    assert_kept(&job, gguf, dump(&job, gguf, &["x", "-m", gguf]), "a file of the model");
    assert_kept(&job, "other.gguf", dump(&job, "other.gguf", &["x", "-m", gguf]), "is a model");
    let draft = "draft/config.json";
    assert_kept(&job, draft, dump(&job, draft, &["x", "-m", "m", "--draft", "draft"]), "the draft model");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(gguf, job.path("soft")).unwrap();
        assert_kept(&job, gguf, dump(&job, "soft", &["x", "-m", gguf]), "a file of the model");
        assert_kept(&job, gguf, dump(&job, gguf, &["x", "-m", "soft"]), "a file of the model");
    }

    job.write("longer", [1; 5000]);
    for file in ["m/logits.bin", "m/logits.bin", "longer"] {
        finish(&mut dump(&job, file, &["x", "-m", "m"])).text();
        assert_eq!(job.path(file).metadata().unwrap().len(), 4 * 512);
    }
}

#[test]
fn logits_never_replace_an_input() {
    let job = Job::new("");
    let model = tiny("qwen3");
    for (option, text) in [
        ("--messages", r#"{"messages": [{"role": "user", "content": "x"}]}"#),
        ("--tools", r#"[{"name": "f"}]"#),
        ("--json-schema", r#"{"type": "object"}"#),
        ("--chat-template", "{{ messages[0].content }}"),
    ] {
        job.write("file", text);
        let mut command = dump(&job, "./file", &["-m", &model, option, "file"]);
        command.args((option != "--messages").then_some("x"));
        assert_kept(&job, "file", command, option);
    }
    let mut command = dump(&job, "file", &["-m", &model]);
    command.stdin(File::open(job.path("file")).unwrap());
    assert_kept(&job, "file", command, "is the input");
}

#[test]
fn a_batch_never_writes_to_what_it_reads() {
    let job = Job::new(chats(0..1, 1));
    job.copy_model("llama", "m");
    job.write("empty.jinja", "");
    let batch = |args: &[&str]| {
        let mut command = tokenmill(&[&["batch", "-m", "m", "--threads", "1"], args].concat());
        command.current_dir(job.path(""));
        command
    };
    for file in ["m/model.safetensors", "m/chat_template.jinja"] {
        assert_kept(&job, file, batch(&["in.jsonl", "-o", file]), "a file of the model");
    }
    let template = ["in.jsonl", "-o", "empty.jinja", "--chat-template", "empty.jinja"];
    assert_kept(&job, "empty.jinja", batch(&template), "--chat-template");

    let mut from_stdin = batch(&["-", "-o", "in.jsonl"]);
    from_stdin.stdin(File::open(job.path("in.jsonl")).unwrap());
    assert_kept(&job, "in.jsonl", from_stdin, "is the input");
    let mut to_stdout = batch(&["in.jsonl"]);
    to_stdout.stdout(File::options().append(true).open(job.path("in.jsonl")).unwrap());
    assert_kept(&job, "in.jsonl", to_stdout, "stdout is the input");

    for _ in 0..2 {
        finish(&mut batch(&["in.jsonl", "-o", "m/out.json"])).text();
    }
}

#[cfg(unix)]
mod modes {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn set_mode(job: &Job, file: &str, mode: u32) {
        fs::set_permissions(job.path(file), PermissionsExt::from_mode(mode)).unwrap();
    }

    fn mode(job: &Job, file: &str) -> u32 {
        job.path(file).metadata().unwrap().permissions().mode() & 0o777
    }

    #[test]
    fn the_output_of_a_batch_is_as_private_as_its_input() {
        let job = Job::new(chats(0..1, 1) + "bad\n");
        let usual = mode(&job, "in.jsonl");
        set_mode(&job, "in.jsonl", 0o644);
        job.finish(&[]);
        assert_eq!(mode(&job, "out.jsonl"), usual);

        // The stale error has the output rewritten.
        job.write("in.jsonl", chats(0..2, 1));
        set_mode(&job, "out.jsonl", 0o644);
        for input_mode in [0o640, 0o600] {
            set_mode(&job, "in.jsonl", input_mode);
            job.finish(&[]);
            assert_eq!(mode(&job, "out.jsonl"), input_mode);
        }
        fs::remove_file(job.path("out.jsonl")).unwrap();
        job.finish(&[]);
        assert_eq!(mode(&job, "out.jsonl"), 0o600);
    }

    #[test]
    fn redirected_and_piped_inputs_stay_private() {
        let job = Job::new(chats(0..1, 1));
        set_mode(&job, "in.jsonl", 0o600);
        let batch = || tokenmill(&["batch", "-", "-m", &tiny("llama"), "--threads", "1"]);
        let stdout = File::create(job.path("stdout")).unwrap();
        set_mode(&job, "stdout", 0o644);
        finish(batch().stdin(File::open(job.path("in.jsonl")).unwrap()).stdout(stdout)).text();
        assert_eq!(mode(&job, "stdout"), 0o600);

        let mut piped = batch();
        piped.arg("--output").arg(job.path("out.jsonl"));
        feed(piped, chats(0..1, 1)).text();
        assert_eq!(mode(&job, "out.jsonl"), 0o600);
    }

    #[test]
    fn logits_are_as_private_as_their_prompt() {
        let job = Job::new(r#"{"messages": [{"role": "user", "content": "x"}]}"#);
        set_mode(&job, "in.jsonl", 0o600);
        finish(&mut dump(&job, "new", &["-m", &tiny("llama"), "--messages", "in.jsonl"])).text();
        job.write("old", "");
        set_mode(&job, "old", 0o644);
        finish(dump(&job, "old", &["-m", &tiny("llama")]).stdin(File::open(job.path("in.jsonl")).unwrap())).text();
        assert_eq!([mode(&job, "new"), mode(&job, "old")], [0o600; 2]);
    }
}
