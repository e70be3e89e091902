//! `tokenmill quantize`. `tools/check_llama_cpp.py` checks that llama.cpp runs its files.

use std::{fs, path::Path};

use serde_json::json;
use tempfile::TempDir;

use crate::*;

fn run(args: &[&str]) -> Ran {
    feed(tokenmill(args), "")
}

fn path_in(folder: &TempDir, name: &str) -> String {
    folder.path().join(name).to_str().unwrap().to_owned()
}

/// A copy of a tiny model's folder, with some settings of one of its files changed.
fn changed(name: &str, file: &str, settings: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in Path::new(&tiny(name)).read_dir().unwrap().flatten().filter(|entry| entry.path().is_file()) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let mut values: Value = serde_json::from_slice(&fs::read(folder.path().join(file)).unwrap()).unwrap();
    values.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write(folder.path().join(file), values.to_string()).unwrap();
    folder
}

/// Asserts that the saved file gives the logits of the model that is quantized while it loads.
fn assert_saved_faithfully(model: &str, quant: &str, tolerance: f32) {
    let folder = TempDir::new().unwrap();
    let [saved, dump] = ["m.gguf", "logits"].map(|name| path_in(&folder, name));
    run(&["quantize", model, &saved, quant]).text();
    let [found, expected] = [&["-m", &saved][..], &["-m", model, "--quant", quant]].map(|args| {
        let prompt = "What makes the old mill turn so slowly in winter? Count 1234 sacks at the café, please!";
        // After a control token, GGUF puts a space that Mistral's own tokenizer does not.
        let raw = if model.ends_with("mistral") { &["--raw"][..] } else { &[] };
        run(&[&["run", prompt, "--dump-logits", &dump], raw, args].concat()).text();
        Vec::from_iter(fs::read(&dump).unwrap().as_chunks().0.iter().copied().map(f32::from_le_bytes))
    });
    let gap = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(found.len() == expected.len() && gap <= tolerance, "{model}: {gap}");
}

#[test]
fn a_saved_model_gives_the_logits_of_one_that_is_quantized_while_loading() {
    for name in ["mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "gemma4_moe", "smollm3", "llama/model.gguf"] {
        assert_saved_faithfully(&tiny(name), "q4_k", 0.0);
    }
    for name in ["llama", "phi3", "gemma4"] {
        assert_saved_faithfully(&tiny(name), "q8", 0.0);
    }
    // GGUF reorders the columns of one matrix, so it is rounded in other blocks. Rounding moves these logits by up to 0.9.
    for name in ["qwen3_5", "qwen3_5_moe"] {
        assert_saved_faithfully(&tiny(name), "q8", 0.6);
    }
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4});
    let scaled = changed("qwen3", "config.json", json!({"rope_parameters": yarn}));
    assert_saved_faithfully(scaled.path().to_str().unwrap(), "q8", 0.0);
}

#[test]
fn the_saved_file_keeps_the_mtp_head_and_the_sampling_defaults() {
    let settings = json!({"do_sample": true, "temperature": 0.7, "top_k": 5, "max_new_tokens": 12});
    let folder = changed("qwen3_5", "generation_config.json", settings);
    let saved = path_in(&folder, "saved.gguf");
    let ran = run(&["quantize", "-m", folder.path().to_str().unwrap(), "--quant", "Q5_K_M", "-o", &saved]);
    assert!(ran.text().is_empty() && ran.stderr.contains("left out: `max_new_tokens`"), "{}", ran.stderr);
    let reply = |args: &[&str]| {
        run(&[&["run", "mill", "-m", &saved, "-n", "12", "--seed", "3"], args].concat()).text().to_owned()
    };
    assert_eq!(reply(&["--draft", "mtp"]), reply(&["--temperature", "0.7", "--top-k", "5"]));
    assert_ne!(reply(&[]), reply(&["--temperature", "0"]));
}

#[test]
fn nothing_is_overwritten_or_left_behind() {
    let folder = TempDir::new().unwrap();
    let [source, saved] = ["source.gguf", "saved.gguf"].map(|name| path_in(&folder, name));
    let mut bytes = fs::read(tiny("llama/model.gguf")).unwrap();
    fs::write(&source, &bytes).unwrap();
    fs::write(&saved, "mine").unwrap();
    run(&["quantize", &source, &saved]).refused(2, "--force");
    run(&["quantize", &source, &source, "--force"]).refused(2, "is a file of the model");

    let end = bytes.len();
    bytes[end - 4..].fill(0xff);
    fs::write(&source, &bytes).unwrap();
    run(&["quantize", &source, &saved, "--force"]).refused(1, "NaN");
    assert_eq!(fs::read(&saved).unwrap(), b"mine");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);

    run(&["quantize", &tiny("llama"), &saved, "--force"]).text();
    run(&["quantize", &saved, &path_in(&folder, "again.gguf")]).refused(2, "already quantized");
}

#[test]
fn what_gguf_cannot_express_is_refused() {
    let output = TempDir::new().unwrap();
    let saved = path_in(&output, "saved.gguf");
    let refused = |name, file, settings, cause| {
        run(&["quantize", changed(name, file, settings).path().to_str().unwrap(), &saved]).refused(2, cause);
    };
    refused("gemma3", "config.json", json!({"query_pre_attn_scalar": 7}), "query_pre_attn_scalar");
    let lowercase = json!({"normalizer": {"type": "Lowercase"}});
    refused("qwen3", "tokenizer.json", lowercase, "cannot express this tokenizer");
    run(&["quantize", &tiny("whisper"), &saved]).refused(2, "only language models");
    run(&["quantize", &tiny("llama"), &saved, "q3_k"]).refused(2, "no type q3_k");
    run(&["quantize", &tiny("llama"), "Q8_0"]).refused(2, "Q8_0 is a type");
    run(&["quantize", &tiny("llama")]).refused(2, "the file to write");
    assert_eq!(output.path().read_dir().unwrap().count(), 0);
}
