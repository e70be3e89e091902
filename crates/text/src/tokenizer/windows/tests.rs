use std::{cell::Cell, fs, path::Path};

use proptest::{collection::vec, prelude::*, sample::select, strategy::ValueTree, test_runner::TestRunner};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::*;
use crate::{TextProcessor, tokenizer::Vocabulary};

/// Texts are made of runs of these.
const PIECES: [&str; 34] = [
    "a",
    "e",
    "the",
    "A",
    "Mill",
    " mill",
    "the wheel turns. ",
    "'s",
    "1",
    "1234567890",
    " ",
    " ",
    "\n",
    "\r\n",
    " \n",
    "\t",
    "!",
    "-",
    ".\n",
    "日",
    "日本語。",
    "🙂",
    "é",
    "\u{301}",
    "\u{323}",
    "\u{4}",
    "▁",
    "\u{fdd0}",
    "<",
    "<s>",
    "[SEP]",
    "<|im_end|>",
    "<|eot_id|>",
    "<bos>",
];

fn tiny(name: &str) -> Value {
    let path = format!("{}/../../tests/fixtures/tiny/{name}/tokenizer.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn changed(name: &str, change: impl FnOnce(&mut Value)) -> Value {
    let mut json = tiny(name);
    change(&mut json);
    json
}

fn load(json: &Value) -> Vocabulary {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, json.to_string()).unwrap();
    Vocabulary::new(tokenmill_models::Vocabulary::Json(file.path().into()), &[], Default::default(), file.path())
        .unwrap()
}

/// Llama 2's kind, which puts a space before every text. Its runs of `a` merge, so that this space shifts them all.
fn prefixing() -> Value {
    let tokens = ["▁", "a", "aa", "▁a", "aaaa", "▁▁", "<unk>"];
    changed("gemma3", |json| {
        json["normalizer"] =
            json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, json["normalizer"]]});
        json["model"] = json!({
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": Value::from_iter(tokens.into_iter().zip(100..)),
            "merges": [["▁", "a"], ["a", "a"], ["aa", "aa"], ["▁", "▁"]],
        });
    })
}

fn unigram() -> Value {
    changed("mistral", |json| {
        let pieces = json["model"]["vocab"].as_object().unwrap().keys().zip(0..);
        let pieces = Value::from_iter(pieces.map(|(piece, rank)| json!([piece, -1.0 - f64::from(rank).sqrt()])));
        json["model"] = json!({"type": "Unigram", "unk_id": 0, "vocab": pieces});
        (json["pre_tokenizer"]["split"], json["pre_tokenizer"]["prepend_scheme"]) = (true.into(), "always".into());
    })
}

/// A byte-level vocabulary that is split by these patterns in turn, as its `tokenizer.json` would have it.
fn split_by(patterns: &[&str]) -> Value {
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    let steps = Value::from_iter(patterns.iter().map(split).chain([bytes]));
    changed("llama", |json| json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps}))
}

const O200K: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const DEEPSEEK: [&str; 3] = [
    r"\p{N}{1,3}",
    "[一-龥\u{3040}-ゟ゠-ヿ]+",
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"##,
];

fn stripping(name: &str) -> Value {
    changed(name, |json| {
        for token in json["added_tokens"].as_array_mut().unwrap() {
            (token["lstrip"], token["rstrip"]) = (true.into(), true.into());
        }
    })
}

/// The ids, and the lengths of the largest window and of them all.
fn measure(vocabulary: &Vocabulary, text: &str, step: usize, most: usize) -> (Result<Vec<u32>>, usize, usize) {
    let largest = Cell::new(0);
    let all = Cell::new(0);
    let ids = Windows { step, ..vocabulary.windows }.encode(text, most, &|bytes| {
        largest.set(largest.get().max(bytes.len()));
        all.set(all.get() + bytes.len());
        vocabulary.spans(text, bytes)
    });
    (ids, largest.get(), all.get())
}

fn whole(vocabulary: &Vocabulary, text: &str) -> Vec<u32> {
    vocabulary.spans(text, 0..text.len()).unwrap().iter().map(|token| token.id).collect()
}

fn assert_windows_change_nothing(name: &str, vocabulary: &Vocabulary, texts: usize) {
    let run = (select(&PIECES[..]), prop_oneof![12 => 1..3usize, 3 => 3..40usize, 1 => 200..900usize]);
    let runs = vec(run, 60);
    let mut runner = TestRunner::deterministic();
    for number in 0..texts {
        let runs = runs.new_tree(&mut runner).unwrap().current();
        let text: String = runs.iter().map(|(piece, count)| piece.repeat(*count)).collect();
        let text = if number % 2 == 0 { Vocabulary::escape_raw(&text) } else { vocabulary.escape_special(&text) };
        let ids = measure(vocabulary, &text, 300 + number % 200, usize::MAX).0.unwrap();
        assert!(ids == whole(vocabulary, &text), "{name}, text {number}: {runs:?}");
    }
}

#[test]
fn windows_change_no_id() {
    let plain = ["llama", "qwen3", "phi3", "whisper", "gemma3", "mistral", "bert"].map(|name| (name, tiny(name)));
    let others = [
        ("prefixing", prefixing()),
        ("unigram", unigram()),
        ("gpt-oss", split_by(&[O200K])),
        ("DeepSeek", split_by(&DEEPSEEK)),
        ("stripping bytes", stripping("qwen3")),
        ("stripping pieces", stripping("mistral")),
        ("space before bytes", changed("whisper", |json| json["pre_tokenizer"]["add_prefix_space"] = true.into())),
    ];
    for (name, json) in plain.into_iter().chain(others) {
        assert_windows_change_nothing(name, &load(&json), 6);
    }
}

#[test]
#[ignore = "needs outside files"]
fn windows_change_no_id_of_a_published_vocabulary() {
    let folder = std::env::var("TOKENMILL_FIXTURES").expect("TOKENMILL_FIXTURES is not set");
    let larger = ["llama-bpe", "qwen35", "gemma-4", "phi-3", "bert-bge"].map(|name| ("llama.cpp/models", name));
    for (place, name) in ["starcoder", "llama-spm"].map(|name| ("vocab", name)).into_iter().chain(larger) {
        let path = Path::new(&folder).join(format!("{place}/ggml-vocab-{name}.gguf"));
        let tokenizer = TextProcessor::open(path, None).unwrap();
        assert_windows_change_nothing(name, tokenizer.vocabulary(), 30);
    }
}

#[test]
fn the_patterns_of_gpt_oss_and_deepseek_have_names_in_gguf() {
    let name = |patterns| load(&split_by(patterns)).to_gguf(512, false).unwrap().pre_tokenizer.unwrap();
    assert_eq!([name(&[O200K]), name(&DEEPSEEK)], ["gpt-4o", "deepseek-v3"]);
}

#[test]
fn a_cut_waits_for_the_text_that_could_move_it() {
    let joined = changed("qwen3", |json| {
        json["model"] = json!({"type": "BPE", "vocab": {"Ċ": 0, "Ġ": 1, "ĊĠ": 2, "1": 3}, "merges": [["Ċ", "Ġ"]]});
    });
    let digits = "1".repeat(500);
    let spaces = " ".repeat(3000);
    for (json, text) in [
        // The last line feed makes one word of all the white space.
        (joined, format!("{digits}\n{spaces}\n")),
        // The token takes the spaces before it.
        (stripping("mistral"), format!("{digits}{spaces}<s>")),
        // The last accent is sorted before the others, and joins the letter.
        (tiny("qwen3"), format!("{digits}e{}\u{323}", "\u{301}".repeat(1500))),
    ] {
        let vocabulary = load(&json);
        assert_eq!(measure(&vocabulary, &text, 1000, usize::MAX).0.unwrap(), whole(&vocabulary, &text));
    }
}

#[test]
fn windows_stay_small_without_spaces() {
    for (json, piece) in [
        (tiny("qwen3"), "1234567890"),
        (tiny("llama"), "1234567890"),
        (tiny("qwen3"), "<|im_end|>"),
        (tiny("qwen3"), "日本語。"),
        (tiny("gemma3"), "日"),
        (tiny("mistral"), "the"),
        (prefixing(), "a"),
        (tiny("bert"), "日"),
    ] {
        let vocabulary = load(&json);
        let text = piece.repeat(12_000 / piece.len());
        for text in [Vocabulary::escape_raw(&text), vocabulary.escape_special(&text)] {
            let (ids, largest, all) = measure(&vocabulary, &text, 2000, usize::MAX);
            assert!(largest < 3000 && all < 3 * text.len(), "{piece}: {largest}, {all}");
            assert!(ids.unwrap() == whole(&vocabulary, &text), "{piece}");
        }
    }
}

#[test]
fn the_rest_is_left_once_there_are_enough_tokens() {
    let vocabulary = load(&tiny("qwen3"));
    let text = "1234567890".repeat(100_000);
    let (ids, _, all) = measure(&vocabulary, &text, STEP_BYTES, 100);
    assert_eq!(ids.unwrap()[..101], whole(&vocabulary, &text[..101]));
    assert!(all < 3 * LEAST_STEP_BYTES, "{all}");
}

#[test]
fn a_word_may_fill_the_largest_window() {
    let windows = Windows { step: STEP_BYTES, end_margin: MARGIN_BYTES, cuts_words: false };
    let all = Cell::new(0);
    let encode = |len: usize| {
        windows.encode(&"a".repeat(len), usize::MAX, &|bytes| {
            all.set(all.get() + bytes.len());
            Ok(vec![TokenSpan { id: 7, bytes, starts_word: true }])
        })
    };
    assert!(encode(16 << 20).unwrap_err().to_string().contains("512 KiB"));
    assert!(all.get() < 4 * MAX_WINDOW_BYTES);
    assert_eq!(encode(MAX_WINDOW_BYTES).unwrap(), [7]);
    encode(MAX_WINDOW_BYTES + 1).unwrap_err();
}
