//! Restores the tokenizer's settings that Ollama's engine takes from the architecture, and so leaves out of its files.

use crate::{
    formats::gguf::header::Header,
    metadata::vocabulary::{GgufVocabulary, TokenKind},
};

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const ADD_SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";

pub(super) fn repair(header: &mut Header) {
    let architecture = header.values["general.architecture"].as_str().unwrap_or_default().to_owned();
    let lacks_pattern =
        header.values[MODEL] == "gpt2" && header.values[PRE].as_str().is_none_or(|pre| pre == "default");
    if lacks_pattern && let Some(pre) = published_pre_tokenizer(&architecture, header) {
        header.values[PRE] = pre.into();
        // Nemotron has Mistral's pattern, but not its BOS.
        if pre == "pixtral" && header.values[ADD_BOS].is_null() {
            header.values[ADD_BOS] = false.into();
        }
    }

    let values = &mut header.values;
    if values[MODEL] == "llama" && values[PRE] == "gemma4" {
        values[MODEL] = "gemma4".into();
    }
    if architecture.starts_with("gemma") && values[ADD_SPACE_PREFIX].is_null() {
        values[ADD_SPACE_PREFIX] = false.into();
    }
}

/// Gemma's SentencePiece model does not mark the tokens around a turn as control tokens, and not every converter does.
pub(in crate::formats::gguf) fn mark_turn_tokens(architecture: &str, vocabulary: &mut GgufVocabulary) {
    if !matches!(architecture, "gemma2" | "gemma3" | "gemma-embedding") {
        return;
    }
    for (token, kind) in vocabulary.tokens.iter().zip(&mut vocabulary.kinds) {
        if token == "<start_of_turn>" || token == "<end_of_turn>" {
            *kind = TokenKind::Control;
        }
    }
}

/// The pre-tokenizer that the releases of an architecture have, if they agree on one.
fn published_pre_tokenizer(architecture: &str, header: &Header) -> Option<&'static str> {
    let has_token = |wanted: &str| {
        let tokens = header.arrays.get("tokenizer.ggml.tokens").and_then(|array| array.strings());
        tokens.is_some_and(|tokens| tokens.iter().any(|token| token == wanted))
    };
    Some(match architecture {
        "qwen2" | "qwen3" | "qwen3vl" | "qwen3moe" | "qwen3next" => "qwen2",
        "qwen35" | "qwen35moe" => "qwen35",
        "gpt-oss" => "gpt-4o",
        "mistral3" => "tekken",
        "nemotron_h" | "nemotron_h_moe" => "pixtral",
        "lfm2" | "lfm2moe" => "lfm2",
        "deepseek2" if has_token("[gMASK]") => "glm4",
        "llama" if has_token("<|eot_id|>") => "llama-bpe",
        "llama" if has_token("[INST]") => "tekken",
        _ => return None,
    })
}
