//! A vocabulary in the older form of `vocab.json` and `merges.txt`, in which Qwen3-ASR was released.

use std::path::Path;

use serde_json::Value;
use tokenmill_core::{Result, error};

use super::vocabulary::{GgufVocabulary, TokenKind};
use crate::files::read::{read_json, read_member, read_optional_json};

struct VocabEntry<'a> {
    id: usize,
    token: &'a str,
    kind: TokenKind,
}

/// These files do not say how text is split, so only a folder that names Qwen's tokenizer is read.
pub(crate) fn qwen_vocabulary(folder: &Path) -> Result<Option<GgufVocabulary>> {
    let path = folder.join("vocab.json");
    let tokenizer_config = read_optional_json(&folder.join("tokenizer_config.json"))?;
    let is_qwen = tokenizer_config["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("Qwen2Tokenizer"));
    if !path.exists() || !is_qwen {
        return Ok(None);
    }
    let vocab = read_json(&path)?;
    let entries = entries(&vocab, &tokenizer_config["added_tokens_decoder"]).ok_or_else(|| {
        error!(Model, "{} or the added tokens beside it are malformed; download them again", path.display())
    })?;

    let len = entries.iter().map(|entry| entry.id + 1).max().unwrap_or(0);
    let mut tokens: Vec<_> = (0..len).map(|id| format!("[PAD{id}]")).collect();
    let mut kinds = vec![TokenKind::Unused; len];
    for VocabEntry { id, token, kind } in entries {
        tokens[id] = token.to_owned();
        kinds[id] = kind;
    }

    let merges = read_member(&folder.join("merges.txt"))?;
    let merges = merges.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("#version"));
    Ok(Some(GgufVocabulary {
        model: "gpt2".into(),
        pre_tokenizer: Some("qwen2".into()),
        merges: merges.map(str::to_owned).collect(),
        scores: vec![0.0; len],
        tokens,
        kinds,
        ..GgufVocabulary::default()
    }))
}

/// The tokens of `vocab.json`, then the added ones. It is `None` if any is malformed.
fn entries<'a>(vocab: &'a Value, added_tokens: &'a Value) -> Option<Vec<VocabEntry<'a>>> {
    let mut entries = Vec::new();
    for (token, id) in vocab.as_object().into_iter().flatten() {
        entries.push(VocabEntry { id: id.as_u64()? as usize, token, kind: TokenKind::Text });
    }
    for (id, token) in added_tokens.as_object().into_iter().flatten() {
        let kind = if token["special"] == true { TokenKind::Control } else { TokenKind::Added };
        entries.push(VocabEntry { id: id.parse().ok()?, token: token["content"].as_str()?, kind });
    }
    // The highest id decides how much is allocated.
    entries.iter().all(|entry| entry.id < 2 * entries.len()).then_some(entries)
}
