//! Reads the vocabulary, chat templates and special tokens from GGUF metadata.

use serde_json::Value;
use tokenmill_core::{Result, error};

use super::{
    header::{Array, Header},
    ollama,
};
use crate::{
    families,
    metadata::{
        generation::GenerationConfig,
        text::{SPECIAL_NAMES, TextConfig, Vocabulary},
        vocabulary::{GgufVocabulary, TokenKind},
    },
};

impl TextConfig {
    pub(crate) fn from_gguf(header: &Header) -> Result<Self> {
        let values = &header.values;
        let architecture = values["general.architecture"].as_str().unwrap_or_default();
        let mut vocabulary = GgufVocabulary::read(header)?;
        ollama::mark_turn_tokens(architecture, &mut vocabulary);
        let id = |name: &str| token_id(values, name, vocabulary.tokens.len());
        let mut special_tokens = Vec::new();
        for (key, name) in ["bos", "eos", "unknown", "padding"].into_iter().zip(SPECIAL_NAMES) {
            // Some converters write -1 for a missing padding or unknown token, which nothing depends on.
            let found = if matches!(key, "bos" | "eos") { id(key)? } else { id(key).unwrap_or(None) };
            if let Some((id, _)) = found {
                special_tokens.push((name.to_owned(), vocabulary.tokens[id as usize].clone()));
            }
        }
        let templates = values.as_object().into_iter().flatten().filter_map(|(key, value)| {
            let name = key.strip_prefix("tokenizer.chat_template")?.strip_prefix('.').unwrap_or("default");
            Some((name.to_owned(), value.as_str()?.to_owned()))
        });
        let mut stop_ids: Vec<_> = [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().collect();
        stop_ids.extend(ollama_stop_ids(header));
        // Older files have the second name.
        let fim_id = |names: [&str; 2]| names.into_iter().find_map(|name| Some(id(name).ok()??.0 as u32));
        let fim_ids =
            || Some([fim_id(["fim_pre", "prefix"])?, fim_id(["fim_suf", "suffix"])?, fim_id(["fim_mid", "middle"])?]);
        Ok(Self {
            templates: templates.collect(),
            special_tokens,
            add_bos: values["tokenizer.ggml.add_bos_token"].as_bool(),
            add_eos: values["tokenizer.ggml.add_eos_token"] == true,
            stop_ids,
            stop_names: families::stop_tokens(architecture).iter().map(|&name| name.to_owned()).collect(),
            fim_ids: fim_ids(),
            generation: GenerationConfig::from_gguf(header)?,
            ..Self::new(Vocabulary::Gguf(vocabulary))
        })
    }
}

impl GgufVocabulary {
    fn read(header: &Header) -> Result<Self> {
        let value = |name: &str| &header.values[format!("tokenizer.ggml.{name}")];
        let array = |name: &str| header.arrays.get(&format!("tokenizer.ggml.{name}"));
        let bad =
            |name: &str| error!(Model, "`tokenizer.ggml.{name}` is missing or malformed; download the model again");
        let architecture = header.values["general.architecture"].as_str().unwrap_or_default();
        let tokens = array("tokens").and_then(|array| array.strings()).ok_or_else(|| bad("tokens"))?;
        let per_token = |name: &str, default: f64| match array(name) {
            Some(array) => array.numbers().filter(|numbers| numbers.len() == tokens.len()).ok_or_else(|| bad(name)),
            None => Ok(vec![default; tokens.len()]),
        };
        Ok(Self {
            model: value("model").as_str().ok_or_else(|| bad("model"))?.to_owned(),
            pre_tokenizer: value("pre").as_str().map(str::to_owned),
            kinds: per_token("token_type", 1.0)?.into_iter().map(TokenKind::from_gguf_type).collect(),
            scores: per_token("scores", 0.0)?,
            merges: array("merges").map_or(Some(Vec::new()), |array| array.strings()).ok_or_else(|| bad("merges"))?,
            add_space_prefix: value("add_space_prefix").as_bool().unwrap_or(value("model") != "gemma4"),
            strips_after_controls: header.values["general.name"].as_str().is_some_and(is_phi3),
            unknown: value("unknown_token_id").as_u64().and_then(|id| id.try_into().ok()),
            lowercase: value("normalizer.lowercase").as_bool().unwrap_or(true),
            strip_accents: value("normalizer.strip_accents").as_bool(),
            precompiled_charsmap: array("precompiled_charsmap").and_then(Array::bytes).unwrap_or_default().to_vec(),
            is_encoder: architecture.ends_with("bert"),
            is_pooled: header.values[format!("{architecture}.pooling_type")].as_u64() > Some(0),
            tokens,
        })
    }
}

/// The id of a special token such as `eos`, if the file has one, and its key for use in messages.
fn token_id(values: &Value, name: &str, vocab_size: usize) -> Result<Option<(u64, String)>> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    let value = &values[&key];
    if value.is_null() {
        return Ok(None);
    }
    match value.as_u64() {
        Some(id) if id < vocab_size as u64 => Ok(Some((id, format!("`{key}`")))),
        _ => Err(error!(
            Model,
            "`{key}` is {value}, but the vocabulary has {vocab_size} tokens; download the model again"
        )),
    }
}

/// Ollama's converter keeps the whole list of a model's stop tokens.
fn ollama_stop_ids(header: &Header) -> impl Iterator<Item = (u64, String)> {
    const KEY: &str = "tokenizer.ggml.eos_token_ids";
    let ids = header.arrays.get(KEY).and_then(|array| array.numbers()).unwrap_or_default();
    ids.into_iter().filter(|&id| id >= 0.0).map(|id| (id as u64, format!("an id in `{KEY}`")))
}

/// Phi-3's control tokens strip the white space after them. GGUF has no flag for that, so llama.cpp goes by the model's
/// name, as this does.
pub(crate) fn is_phi3(name: &str) -> bool {
    ["phi-3", "phi3"].iter().any(|word| name.to_lowercase().contains(word))
}
