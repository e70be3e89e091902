//! Published templates and vocabularies, and models that are too large to include. `TOKENMILL_FIXTURES` names their folder.

use tokenmill::{LoadOptions, Prompt, Tokenizer};

use crate::*;

/// For each published template, what Transformers renders for each conversation.
pub fn published_prompts() -> serde_json::Map<String, Value> {
    let read = |file| read_json(outside("templates").join(file))["prompts"].as_object().unwrap().clone();
    ["expected.json", "expected_more.json"].into_iter().flat_map(read).collect()
}

#[test]
#[ignore = "needs outside files"]
fn every_family_matches_transformers_as_gguf() {
    for name in ["qwen2", "mistral", "qwen3_moe", "qwen3_5", "gemma3", "gemma4", "gemma4_moe"] {
        families::assert_matches_transformers(&outside("tiny").join(name).join("model.gguf"));
    }
}

#[test]
#[ignore = "needs outside files"]
fn gemma_3_as_ollama_writes_it_matches_transformers() {
    let mut file = gguf::File::read(&outside("tiny/gemma3/model.gguf"));
    file.metadata.retain(|(key, _)| !key.starts_with("gemma3.rope."));
    file.set_float("gemma3.rope.global.freq_base", 1e6);
    file.set_float("gemma3.rope.local.freq_base", 1e4);
    file.set_float("gemma3.final_logit_softcapping", 30.0);
    // The tiny model scales RoPE as the releases with this context do.
    file.set_number("gemma3.context_length", 131_072);
    let golden = read_json(outside("tiny/gemma3/golden.json"));
    let logits = file.load().unwrap().logits(Prompt::Ids(ids(&golden["prompt_ids"]))).unwrap();
    let gap = largest_gap(&logits, &floats(&golden["last_logits"]));
    assert!(gap < 0.08, "{gap}");
}

#[test]
#[ignore = "needs outside files"]
fn gguf_vocabularies_give_the_ids_of_llama_cpp() {
    let larger = ["llama-bpe", "qwen2", "qwen35", "gemma-4", "phi-3", "mpt"].map(|name| ("llama.cpp/models", name));
    for (folder, name) in ["gpt-2", "starcoder", "llama-spm"].map(|name| ("vocab", name)).into_iter().chain(larger) {
        let path = |end: &str| outside(&format!("{folder}/ggml-vocab-{name}.gguf{end}"));
        let tokenizer = Tokenizer::load(path(""), &LoadOptions::default()).unwrap();
        let (texts, expected) = (fs::read_to_string(path(".inp")).unwrap(), fs::read_to_string(path(".out")).unwrap());
        assert!(expected.lines().count() > 40);
        for (text, line) in texts.split("\n__ggml_vocab_test__\n").zip(expected.lines()) {
            let ids: Vec<u32> = line.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text).unwrap(), ids, "{name}: {text:?}");
        }
    }
}

/// Llama 3's vocabulary stands in for each model's own.
#[test]
#[ignore = "needs outside files"]
fn gguf_pre_tokenizers_give_the_ids_of_llama_cpp() {
    let expected = read_json(fixture("pre_tokenizers.json"));
    let saved = tempfile::NamedTempFile::new().unwrap();
    // The file has no tensors, and lacks the padding that comes before them.
    let mut bytes = fs::read(outside("llama.cpp/models/ggml-vocab-llama-bpe.gguf")).unwrap();
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    fs::write(&saved, bytes).unwrap();
    let mut file = gguf::File::read(saved.path());
    for (name, results) in expected["pre_tokenizers"].as_object().unwrap() {
        file.set_text("tokenizer.ggml.pre", name);
        fs::write(&saved, file.bytes()).unwrap();
        let tokenizer = Tokenizer::load(saved.path(), &LoadOptions::default()).unwrap();
        let has_bos = tokenizer.encode_prompt(&Prompt::Raw("a".into())).unwrap().len() == 2;
        assert_eq!(has_bos, results["adds_bos"], "{name}");
        for (text, expected) in expected["texts"].as_array().unwrap().iter().zip(results["ids"].as_array().unwrap()) {
            assert_eq!(tokenizer.encode(text.as_str().unwrap()).unwrap(), ids(expected), "{name}: {text}");
        }
    }
}

#[test]
#[ignore = "needs outside files"]
fn published_templates_render_as_in_transformers() {
    let expected = read_json(outside("templates/expected.json"));
    let copy = Copy::of("qwen2").set("tokenizer_config.json", "bos_token", "<|im_start|>".into());
    // Some templates write today's date.
    let undated = |text: &str| {
        let labels = ["Today Date:", "The current date is", "Current date:", "Today's Date:"];
        let lines = text.lines().filter(|line| !labels.iter().any(|label| line.contains(label)));
        lines.collect::<Vec<_>>().join("\n") + if text.ends_with('\n') { "\n" } else { "" }
    };
    let (mut count, mut wrong) = (0, Vec::new());
    for (file, prompts) in &published_prompts() {
        let options = with(|o: &mut LoadOptions| o.chat_template = Some(outside("templates").join(file)));
        let tokenizer = Tokenizer::load(copy.path(""), &options).unwrap();
        for (name, prompt) in prompts.as_object().unwrap() {
            let found = tokenizer.render(&prompts::chat(&expected["conversations"][name]).unwrap().into());
            count += 1;
            if !found.as_ref().is_ok_and(|found| undated(found) == undated(prompt.as_str().unwrap())) {
                wrong.push(format!("{file}, {name}:\n  found {found:?}\n  wanted {prompt}"));
            }
        }
    }
    assert!(count >= 125 && wrong.is_empty(), "{}", wrong.join("\n"));
}
