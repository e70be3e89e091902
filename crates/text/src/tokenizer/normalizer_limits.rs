//! Limits how much the normalizers and pre-tokenizers of a `tokenizer.json` can expand a text. Sixty steps that each
//! double it would fill any memory.

use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

/// The limit on the product of the worst-case expansions of all steps. That is 12 for Llama 2, and 132 for the
/// multilingual MiniLM.
const MAX_EXPANSION: usize = 4096;

/// Checks the normalizer before the file is parsed, since parsing already normalizes the added tokens.
pub(super) fn check_file(json: &str) -> Result<()> {
    let read = |text| serde_json::Deserializer::from_str(text).into_iter::<NormalizerWrapper>().next()?.ok();
    values_of(json, "normalizer").filter_map(read).try_for_each(|normalizer| check(normalizer_expansion(&normalizer)))
}

/// Checks all the steps together.
pub(super) fn check_tokenizer(tokenizer: &Tokenizer) -> Result<()> {
    let normalized = tokenizer.get_normalizer().map_or(1, normalizer_expansion);
    check(normalized.saturating_mul(tokenizer.get_pre_tokenizer().map_or(1, pre_tokenizer_expansion)))
}

fn check(expansion: usize) -> Result<()> {
    if expansion <= MAX_EXPANSION {
        Ok(())
    } else {
        Err(format!("it could make a text over {MAX_EXPANSION} times as long").into())
    }
}

/// The rest of the text after each such key of the outermost object. Parsing all of it would copy the vocabulary.
fn values_of<'a>(json: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let mut depth = 0isize;
    let mut opened = None;
    let mut is_escaped = false;
    json.bytes().enumerate().filter_map(move |(at, byte)| {
        match (byte, opened) {
            _ if std::mem::take(&mut is_escaped) => {}
            (b'\\', _) => is_escaped = true,
            (b'{' | b'[', None) => depth += 1,
            (b'}' | b']', None) => depth -= 1,
            (b'"', None) => opened = Some(at),
            (b'"', Some(start)) => {
                opened = None;
                if depth == 1 && serde_json::from_str::<String>(&json[start..=at]).is_ok_and(|found| found == key) {
                    return json[at + 1..].trim_start().strip_prefix(':');
                }
            }
            _ => {}
        }
        None
    })
}

/// A normalizer's worst-case expansion, in output bytes per input byte. The figures for the normalization forms are
/// from the Unicode standard.
fn normalizer_expansion(step: &NormalizerWrapper) -> usize {
    use NormalizerWrapper::*;
    // The crate shows some settings only in this way.
    let settings = || serde_json::to_value(step).unwrap_or_default();
    match step {
        Sequence(steps) => steps.as_ref().iter().map(normalizer_expansion).fold(1, usize::saturating_mul),
        Replace(replace) => match settings()["pattern"]["String"].as_str().map_or(0, str::len) {
            // It may match before and after each character.
            0 => 1 + 2 * replace.content.len(),
            len => replace.content.len().div_ceil(len).max(1),
        },
        Prepend(prepend) => 1 + prepend.prepend.len(),
        Precompiled(_) => longest_replacement(settings()["precompiled_charsmap"].as_str().unwrap_or_default()).max(1),
        NFKC(_) | NFKD(_) => 11,
        BertNormalizer(_) => 8,
        NFC(_) | NFD(_) => 3,
        Lowercase(_) | ByteLevel(_) => 2,
        StripNormalizer(_) | StripAccents(_) | Nmt(_) => 1,
    }
}

fn pre_tokenizer_expansion(step: &PreTokenizerWrapper) -> usize {
    match step {
        PreTokenizerWrapper::Sequence(steps) => {
            steps.as_ref().iter().map(pre_tokenizer_expansion).fold(1, usize::saturating_mul)
        }
        PreTokenizerWrapper::Metaspace(step) => 1 + step.get_replacement().len_utf8(),
        // It may put a space before each piece, and then spells a byte with up to two.
        PreTokenizerWrapper::ByteLevel(_) => 4,
        _ => 1,
    }
}

/// SentencePiece's map of characters is the size of a trie (u32), the trie, and the replacements, each ended by a zero.
fn longest_replacement(base64: &str) -> usize {
    const DIGITS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let decode = |digits: &[u8; 4]| {
        let number = digits.iter().fold(0, |number, &digit| number << 6 | DIGITS.find(char::from(digit)).unwrap_or(0));
        [16, 8, 0].map(|shift| (number >> shift) as u8)
    };
    let bytes = Vec::from_iter(base64.as_bytes().as_chunks().0.iter().flat_map(decode));
    let texts =
        bytes.split_first_chunk().and_then(|(&size, rest)| rest.get(u32::from_le_bytes(size) as usize / 4 * 4..));
    texts.unwrap_or_default().split(|&byte| byte == 0).map(<[u8]>::len).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_found_however_it_is_spelled_and_only_at_the_top() {
        let json = r#"{"a": {"key": 1}, "b\\": "key", "c": "\"{", "k\u0065y" : 2, "key":3}"#;
        assert_eq!(Vec::from_iter(values_of(json, "key")), [r#" 2, "key":3}"#, "3}"]);
    }

    #[test]
    fn a_map_of_characters_grows_by_its_longest_replacement() {
        // A trie of eight bytes, then `a`, `bcdef` and `gh`.
        let json = r#"{"type": "Precompiled", "precompiled_charsmap": "CAAAAHh4eHh4eHh4YQBiY2RlZgBnaAA="}"#;
        assert_eq!(normalizer_expansion(&serde_json::from_str(json).unwrap()), 5);
    }
}
