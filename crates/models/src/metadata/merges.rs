//! A vocabulary in the older form of `vocab.json` and `merges.txt`, in which Qwen3-ASR was released.

use std::path::Path;

use tokenmill_core::{Result, error};

use super::vocabulary::{GgufVocabulary, TokenKind};
use crate::files::read::{read_json, read_member, read_optional_json};

/// These files do not say how text is split, so only a folder that names Qwen's tokenizer is read.
pub(crate) fn qwen_vocabulary(folder: &Path) -> Result<Option<GgufVocabulary>> {
    let (path, settings) = (folder.join("vocab.json"), read_optional_json(&folder.join("tokenizer_config.json"))?);
    if !path.exists() || !settings["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("Qwen2Tokenizer"))
    {
        return Ok(None);
    }
    let (plain, added) = (read_json(&path)?, &settings["added_tokens_decoder"]);
    let plain = plain
        .as_object()
        .into_iter()
        .flatten()
        .map(|(token, id)| Some((id.as_u64()? as usize, token.as_str(), TokenKind::Text)));
    let added = added.as_object().into_iter().flatten().map(|(id, token)| {
        Some((
            id.parse().ok()?,
            token["content"].as_str()?,
            if token["special"] == true { TokenKind::Control } else { TokenKind::Added },
        ))
    });
    let entries: Option<Vec<_>> = plain.chain(added).collect();
    let entries = entries.filter(|entries| entries.iter().all(|&(id, ..)| id < 2 * entries.len()));
    let entries = entries.ok_or_else(|| {
        error!(Model, "{} or the added tokens beside it are malformed; download them again", path.display())
    })?;
    let len = entries.iter().map(|&(id, ..)| id + 1).max().unwrap_or(0);
    let (mut tokens, mut kinds) =
        (Vec::from_iter((0..len).map(|id| format!("[PAD{id}]"))), vec![TokenKind::Unused; len]);
    entries.into_iter().for_each(|(id, token, kind)| (tokens[id], kinds[id]) = (token.to_owned(), kind));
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
