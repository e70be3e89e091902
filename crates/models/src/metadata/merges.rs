//! A vocabulary in the older form of `vocab.json` and `merges.txt`, in which Qwen3-ASR and many Whispers were released.

use std::path::Path;

use serde_json::Value;
use tokenmill_core::{Result, error};

use super::{
    vocabulary::{GgufVocabulary, TokenKind},
    whisper_tokens::{END_OF_TEXT, START_OF_TRANSCRIPT, special_tokens},
};
use crate::files::read::{read_json, read_member, read_optional_json};

struct VocabEntry {
    id: usize,
    token: String,
    kind: TokenKind,
}

/// These files do not say how text is split, so only a folder that names Qwen's tokenizer or has a Whisper is read.
pub(crate) fn vocabulary_with_merges(folder: &Path) -> Result<Option<GgufVocabulary>> {
    let path = folder.join("vocab.json");
    if !path.exists() {
        return Ok(None);
    }
    let config = read_optional_json(&folder.join("config.json"))?;
    let tokenizer_config = read_optional_json(&folder.join("tokenizer_config.json"))?;
    let is_qwen = tokenizer_config["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("Qwen2Tokenizer"));
    let is_whisper = config["model_type"] == "whisper";
    if !is_qwen && !is_whisper {
        return Ok(None);
    }
    let mut entries = entries(&read_json(&path)?, &tokenizer_config["added_tokens_decoder"]);
    if is_whisper {
        let added = read_optional_json(&folder.join("added_tokens.json"))?;
        entries = entries.and_then(|entries| with_whisper_tokens(entries, &added, &config["vocab_size"]));
    }
    // The highest id decides how much is allocated.
    let entries = entries.filter(|all| all.iter().all(|entry| entry.id < 2 * all.len())).ok_or_else(|| {
        error!(Model, "{} or the added tokens beside it are malformed; download them again", path.display())
    })?;

    let len = entries.iter().map(|entry| entry.id + 1).max().unwrap_or(0);
    let mut tokens: Vec<_> = (0..len).map(|id| format!("[PAD{id}]")).collect();
    let mut kinds = vec![TokenKind::Unused; len];
    for VocabEntry { id, token, kind } in entries {
        tokens[id] = token;
        kinds[id] = kind;
    }

    let merges = read_member(&folder.join("merges.txt"))?;
    let merges = merges.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("#version"));
    Ok(Some(GgufVocabulary {
        model: "gpt2".into(),
        pre_tokenizer: Some(if is_whisper { "gpt-2" } else { "qwen2" }.into()),
        merges: merges.map(str::to_owned).collect(),
        scores: vec![0.0; len],
        tokens,
        kinds,
        ..GgufVocabulary::default()
    }))
}

/// The tokens of `vocab.json`, then the added ones. It is `None` if any is malformed.
fn entries(vocab: &Value, added_tokens: &Value) -> Option<Vec<VocabEntry>> {
    let mut entries = Vec::new();
    for (token, id) in vocab.as_object().into_iter().flatten() {
        entries.push(VocabEntry { id: id.as_u64()? as usize, token: token.clone(), kind: TokenKind::Text });
    }
    for (id, token) in added_tokens.as_object().into_iter().flatten() {
        let kind = if token["special"] == true { TokenKind::Control } else { TokenKind::Added };
        entries.push(VocabEntry { id: id.parse().ok()?, token: token["content"].as_str()?.into(), kind });
    }
    Some(entries)
}

/// Adds the tokens of `added_tokens.json`, or Whisper's usual ones if no file has them.
fn with_whisper_tokens(mut all: Vec<VocabEntry>, added_tokens: &Value, vocab_size: &Value) -> Option<Vec<VocabEntry>> {
    all.extend(entries(added_tokens, &Value::Null)?);
    if all.iter().all(|entry| entry.token != START_OF_TRANSCRIPT) {
        all.retain(|entry| entry.token != END_OF_TEXT);
        let special = special_tokens(all.len(), vocab_size.as_u64()? as usize)?;
        all.extend((all.len()..).zip(special).map(|(id, token)| VocabEntry { id, token, kind: TokenKind::Control }));
    }
    for entry in all.iter_mut().filter(|entry| entry.token.starts_with("<|") && entry.token.ends_with("|>")) {
        entry.kind = TokenKind::Control;
    }
    Some(all)
}
