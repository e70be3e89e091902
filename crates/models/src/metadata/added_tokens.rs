//! Gathers the added tokens that a folder lists outside its `tokenizer.json`, as Transformers does.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use serde_json::Value;
use tokenmill_core::{Result, error};

use crate::files::read::read_optional_json;

/// A token that is matched whole. The flags are those of the `tokenizers` library.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct AddedToken {
    pub content: String,
    pub special: bool,
    pub normalized: bool,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    /// Whether its flags replace those in `tokenizer.json`, if that has it too.
    pub overrides: bool,
}

impl AddedToken {
    /// Reads a string, or an object with `content` and flags.
    fn read(value: &Value, is_special: bool, overrides: bool) -> Option<Self> {
        let content = value.as_str().or(value["content"].as_str())?.to_owned();
        let special = is_special || value["special"] == true;
        Some(Self {
            content,
            special,
            normalized: value["normalized"].as_bool().unwrap_or(!special),
            single_word: value["single_word"] == true,
            lstrip: value["lstrip"] == true,
            rstrip: value["rstrip"] == true,
            overrides,
        })
    }
}

/// The added tokens, in order. Those that the vocabulary lacks get the next ids in that order.
///
/// `special_map` is the folder's `special_tokens_map.json`.
pub(crate) fn added_tokens(folder: &Path, tokenizer_config: &Value, special_map: &Value) -> Result<Vec<AddedToken>> {
    let malformed = |file: &str| {
        error!(Model, "the added tokens in {} are malformed; download it again", folder.join(file).display())
    };
    // `special_tokens_map.json` and `added_tokens.json` count only if `added_tokens_decoder` is missing.
    let decoder = tokenizer_config["added_tokens_decoder"].as_object();
    let special_map = if decoder.is_some() { &Value::Null } else { special_map };
    let named = named_tokens(tokenizer_config, special_map);
    let extra = extra_tokens(tokenizer_config, special_map);
    let named_contents: HashSet<&str> = named.iter().map(|token| &*token.content).collect();

    let mut by_id = BTreeMap::new();
    if let Some(decoder) = decoder {
        for (id, value) in decoder {
            let is_named = value["content"].as_str().is_some_and(|content| named_contents.contains(content));
            let entry = id.parse::<u64>().ok().zip(AddedToken::read(value, is_named, true));
            let (id, token) = entry.ok_or_else(|| malformed("tokenizer_config.json"))?;
            by_id.insert(id, token);
        }
    } else if let Value::Object(ids) = read_optional_json(&folder.join("added_tokens.json"))? {
        let special: HashSet<&str> = named.iter().chain(&extra).map(|token| &*token.content).collect();
        for (content, id) in ids {
            let is_special = special.contains(&*content);
            let entry = id.as_u64().zip(AddedToken::read(&content.into(), is_special, false));
            let (id, token) = entry.ok_or_else(|| malformed("added_tokens.json"))?;
            by_id.insert(id, token);
        }
    }
    Ok(by_id.into_values().chain(named).chain(extra).filter(|token| !token.content.is_empty()).collect())
}

/// The tokens with a role, such as `eos_token` or `image_token`.
fn named_tokens(tokenizer_config: &Value, special_map: &Value) -> Vec<AddedToken> {
    const STANDARD: [&str; 7] =
        ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
    let standard = STANDARD.map(|name| special_map.get(name).unwrap_or(&tokenizer_config[name]));
    let others = tokenizer_config.as_object().into_iter().flatten();
    let others = others.filter(|(name, _)| name.ends_with("_token") && !STANDARD.contains(&name.as_str()));
    let others = others.chain(tokenizer_config["extra_special_tokens"].as_object().into_iter().flatten());
    let values = standard.into_iter().chain(others.map(|(_, value)| value));
    values.filter_map(|value| AddedToken::read(value, true, false)).collect()
}

/// The special tokens without a role.
fn extra_tokens(tokenizer_config: &Value, special_map: &Value) -> Vec<AddedToken> {
    let lists = [tokenizer_config, special_map].into_iter().flat_map(|values| {
        ["extra_special_tokens", "additional_special_tokens"].into_iter().filter_map(|key| values[key].as_array())
    });
    lists.flatten().filter_map(|value| AddedToken::read(value, true, false)).collect()
}
