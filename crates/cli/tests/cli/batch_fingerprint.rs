//! Which models may finish the output of a job, and the outputs that users have stored.

use std::fs;

use serde_json::json;

use crate::{batch::*, *};

impl Job {
    /// Asserts that the job is refused while a file has these bytes.
    #[track_caller]
    fn is_refused_with(&self, file: &str, bytes: impl AsRef<[u8]>, options: &[&str]) {
        let before = fs::read(self.path(file));
        self.write(file, bytes);
        self.is_refused(options, "another model");
        match before {
            Ok(bytes) => self.write(file, bytes),
            Err(_) => fs::remove_file(self.path(file)).unwrap(),
        }
    }

    fn edited_json(&self, file: &str, key: &str, value: Value) -> String {
        let mut json: Value = serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap();
        json[key] = value;
        json.to_string()
    }

    /// The file with one bit changed near its end.
    fn retrained(&self, file: &str) -> Vec<u8> {
        let mut bytes = fs::read(self.path(file)).unwrap();
        let at = bytes.len() - 100;
        bytes[at] ^= 1;
        bytes
    }
}

#[test]
fn every_file_that_was_loaded_counts() {
    let job = Job::new(chats(0..1, 1));
    job.copy_model("llama", "m");
    let options = ["-m", "m"];
    let expected = job.finish(&options);
    job.is_refused_with("m/model.safetensors", job.retrained("m/model.safetensors"), &options);
    job.is_refused_with("m/chat_template.jinja", "{{ messages[0].content }}", &options);
    for (file, key, value) in [
        ("m/config.json", "rope_theta", json!(10000)),
        ("m/generation_config.json", "repetition_penalty", json!(1.5)),
        ("m/tokenizer_config.json", "chat_template", json!("{{ messages[0].content }}")),
        ("m/tokenizer.json", "normalizer", json!({"type": "Lowercase"})),
    ] {
        job.is_refused_with(file, job.edited_json(file, key, value), &options);
    }
    assert_eq!(job.finish(&options), expected);
}

#[test]
fn names_places_and_other_files_do_not_count() {
    let job = Job::new(chats(0..1, 1));
    let expected = job.finish(&[]);
    job.copy_model("llama", "copy");
    job.write("copy/config.json", job.edited_json("copy/config.json", "_name_or_path", json!("/elsewhere")));
    job.write("copy/README.md", "A model");
    job.write("copy/other.safetensors", job.retrained("copy/model.safetensors"));
    assert_eq!(job.finish(&["-m", "copy", "--draft", "none", "--kernels", "portable"]), expected);
    assert_eq!(job.finish(&["-m", "copy/model.safetensors", "--name", "new"]), expected);
    job.is_refused(&["-m", "copy/other.safetensors"], "another model");
}

#[test]
fn each_line_stays_with_its_own_model() {
    let job = Job::new(chats(0..1, 1));
    let expected = job.finish(&[]);
    assert_eq!(job.finish(&["-m", &tiny("llama"), "-m", &tiny("qwen2")]), expected);
    job.is_refused(&["-m", &tiny("qwen2"), "-m", &tiny("llama")], "another model");
}

#[test]
fn an_embedding_model_is_known_by_its_pooling_too() {
    let job = Job::new(line("a", "/v1/embeddings", json!({"input": "mill"})));
    job.copy_model("bert", "m");
    job.finish(&["-m", "m"]);
    job.is_refused_with("m/1_Pooling/config.json", r#"{"pooling_mode": "max"}"#, &["-m", "m"]);
}

#[test]
fn the_context_counts_where_it_truncates_texts() {
    let model = tiny("bert");
    let job = Job::new(line("a", "/v1/embeddings", json!({"input": "mill ".repeat(20), "truncate": true})));
    let expected = job.finish(&["-m", &model, "--context", "8"]);
    job.is_refused(&["-m", &model], "another model");
    assert_eq!(job.finish(&["-m", &model, "--context", "8"]), expected);
}

#[test]
#[cfg(unix)]
fn a_template_counts_as_it_was_read_from_a_pipe() {
    let job = Job::new(chats(0..1, 1));
    let run = |template: &str| feed(job.command(&["--chat-template", "/dev/stdin"]), template).code;
    assert_eq!(["a", "b", "a"].map(run), [Some(0), Some(1), Some(0)]);
}

#[test]
fn a_core_ml_bundle_is_known_by_its_weights() {
    let job = Job::new(chats(0..1, 2));
    job.copy_model("../coreml/chunked", "copy");
    let expected = job.finish(&["-m", &tiny("../coreml/chunked"), "--device", "cpu"]);
    let options = ["-m", "copy", "--device", "cpu"];
    assert_eq!(job.finish(&options), expected);
    let file = "copy/llama_lm_head.mlpackage/Data/com.apple.CoreML/weights/weight.bin";
    job.is_refused_with(file, job.retrained(file), &options);
}

/// Runs `stored`'s job with one more line, and asserts that only that line is added.
#[track_caller]
fn assert_finished(input: &str, stored: &str, options: &[&str]) {
    let job = Job::new(input.to_owned() + &chats(0..1, 2));
    job.write("t.jinja", "{{ messages[0].content }}\n");
    job.write("out.jsonl", stored);
    for _ in 0..2 {
        assert_eq!(job.finish(options).len(), stored.lines().count() + 1);
        assert!(job.output().starts_with(stored));
    }
    job.is_refused(&["-m", &tiny("qwen2")], "another model");
}

// The fixtures below stand for what users have stored, and must never be made again.

#[test]
fn an_output_of_the_first_format_is_finished() {
    let input = include_str!("../fixtures/batch-1-input.jsonl");
    assert_finished(input, include_str!("../fixtures/batch-1-output.jsonl"), &["--quant", "q8"]);
}

/// The input names `gpt-4o`, and spells its numbers in several ways.
#[test]
fn outputs_of_both_formats_are_finished_with_any_options() {
    let input = include_str!("../fixtures/batch-options-input.jsonl");
    let folder_options = ["--quant", "q4", "--kv", "q8", "--chat-template", "t.jinja"];
    for stored in [
        include_str!("../fixtures/batch-1-options-output.jsonl"),
        include_str!("../fixtures/batch-2-options-output.jsonl"),
    ] {
        assert_finished(input, stored, &folder_options);
    }
    for stored in
        [include_str!("../fixtures/batch-1-gguf-output.jsonl"), include_str!("../fixtures/batch-2-gguf-output.jsonl")]
    {
        assert_finished(input, stored, &["-m", &tiny("llama/model.gguf")]);
    }
}
