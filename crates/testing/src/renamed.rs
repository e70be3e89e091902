//! A tiny model with the control tokens of another family.

use std::{fs, path::Path};

/// The added tokens of the tiny Qwen3 that its template and its reasoning do without.
const SPARE_TOKENS: [&str; 7] =
    ["<|endoftext|>", "<|audio_start|>", "<|audio_end|>", "<|audio_pad|>", "<tool_call>", "</tool_call>", "<asr_text>"];

/// Writes the tiny Qwen3 with this chat template, and with up to seven `tokens` in place of those that it can spare.
/// The first is one of its EOS tokens. The first four are marked special, and the others are not.
pub fn write_with_tokens(folder: &Path, tokens: &[&str], template: &str) {
    assert!(tokens.len() <= SPARE_TOKENS.len());
    let tiny = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny/qwen3");
    for file in ["config.json", "generation_config.json", "model.safetensors"] {
        fs::copy(tiny.join(file), folder.join(file)).unwrap();
    }
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        let mut text = fs::read_to_string(tiny.join(file)).unwrap();
        for (spare, token) in SPARE_TOKENS.iter().zip(tokens) {
            text = text.replace(spare, token);
        }
        fs::write(folder.join(file), text).unwrap();
    }
    fs::write(folder.join("chat_template.jinja"), template).unwrap();
}

/// Harmony's tokens. As in some GGUF files, `<|end|>` is listed as EOS, and some of the others are not special.
pub const HARMONY_TOKENS: [&str; 7] =
    ["<|end|>", "<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"];
