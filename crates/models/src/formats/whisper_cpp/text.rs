//! The tokenizer and the generation settings of a whisper.cpp file, which has only the bytes of each token of text.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::metadata::{
    text::{TextConfig, Vocabulary},
    vocabulary::{GgufVocabulary, TokenKind},
    whisper_tokens::{END_OF_TEXT, START_OF_TRANSCRIPT, TASK_TOKENS, special_tokens},
};

/// No merges are derived for a longer token, since finding them takes time quadratic in its length.
const MAX_MERGED_BYTES: usize = 256;

/// The symbols that OpenAI's releases suppress, such as brackets and notes of music, in each of the two vocabularies.
const ENGLISH_SYMBOLS: &[u32] = &[
    1, 2, 7, 8, 9, 10, 14, 25, 26, 27, 28, 29, 31, 58, 59, 60, 61, 62, 63, 90, 91, 92, 93, 357, 366, 438, 532, 685,
    705, 796, 930, 1058, 1220, 1267, 1279, 1303, 1343, 1377, 1391, 1635, 1782, 1875, 2162, 2361, 2488, 3467, 4008,
    4211, 4600, 4808, 5299, 5855, 6329, 7203, 9609, 9959, 10563, 10786, 11420, 11709, 11907, 13163, 13697, 13700,
    14808, 15306, 16410, 16791, 17992, 19203, 19510, 20724, 22305, 22935, 27007, 30109, 30420, 33409, 34949, 40283,
    40493, 40549, 47282, 49146,
];
const MULTILINGUAL_SYMBOLS: &[u32] = &[
    1, 2, 7, 8, 9, 10, 14, 25, 26, 27, 28, 29, 31, 58, 59, 60, 61, 62, 63, 90, 91, 92, 93, 359, 503, 522, 542, 873,
    893, 902, 918, 922, 931, 1350, 1853, 1982, 2460, 2627, 3246, 3253, 3268, 3536, 3846, 3961, 4183, 4667, 6585, 6647,
    7273, 9061, 9383, 10428, 10929, 11938, 12033, 12331, 12562, 13793, 14157, 14635, 15265, 15618, 16553, 16604, 18362,
    18956, 20075, 21675, 22520, 26130, 26161, 26435, 28279, 29464, 31650, 32302, 32470, 36865, 42863, 47425, 49870,
    50254,
];

/// One converter writes the token that ends a text too.
fn text_tokens(tokens: &[Vec<u8>]) -> &[Vec<u8>] {
    tokens.split(|token| token == END_OF_TEXT.as_bytes()).next().unwrap_or_default()
}

/// The character that stands for each byte in GPT-2's vocabularies: a printable one is itself, and the others count up from 256.
fn byte_characters() -> Vec<char> {
    let mut spare = '\u{100}'..;
    let character = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte),
        _ => spare.next().unwrap_or_default(),
    };
    (0..=u8::MAX).map(character).collect()
}

/// It is `None` if the special tokens do not fit.
pub(super) fn text_config(tokens: &[Vec<u8>], vocab_size: usize) -> Option<TextConfig> {
    let tokens = text_tokens(tokens);
    let special = special_tokens(tokens.len(), vocab_size)?;
    let characters = byte_characters();
    let spell = |bytes: &[u8]| String::from_iter(bytes.iter().map(|&byte| characters[usize::from(byte)]));

    // As in tiktoken, the pair that is joined first is the one whose result has the lowest id.
    let ids: HashMap<&[u8], usize> = tokens.iter().enumerate().rev().map(|(id, token)| (&token[..], id)).collect();
    let mut merges = Vec::new();
    let mut kinds = Vec::new();
    for (id, token) in tokens.iter().enumerate() {
        let is_used = !token.is_empty() && ids[&token[..]] == id;
        kinds.push(if is_used { TokenKind::Text } else { TokenKind::Unused });
        if is_used && token.len() <= MAX_MERGED_BYTES {
            let halves = (1..token.len()).map(|at| token.split_at(at));
            let halves = halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
            merges.extend(halves.map(|(left, right)| format!("{} {}", spell(left), spell(right))));
        }
    }
    kinds.resize(vocab_size, TokenKind::Control);
    Some(TextConfig::new(Vocabulary::Gguf(GgufVocabulary {
        model: "gpt2".into(),
        pre_tokenizer: Some("gpt-2".into()),
        tokens: tokens.iter().map(|token| spell(token)).chain(special).collect(),
        scores: vec![0.0; vocab_size],
        kinds,
        merges,
        ..GgufVocabulary::default()
    })))
}

/// The settings of OpenAI's releases, so that a file gives the text of the folder that it was made from.
pub(super) fn generation_config(tokens: &[Vec<u8>], vocab_size: usize) -> Option<Value> {
    let tokens = text_tokens(tokens);
    let end = tokens.len() as u32;
    let symbols = match end {
        50256 => ENGLISH_SYMBOLS,
        50257 => MULTILINGUAL_SYMBOLS,
        _ => &[],
    };
    let special = (end..).zip(special_tokens(tokens.len(), vocab_size)?);
    let marks = special.filter(|(_, token)| token == START_OF_TRANSCRIPT || TASK_TOKENS.contains(&token.as_str()));
    let space = (0..).zip(tokens).find(|(_, token)| *token == b" ");
    Some(json!({
        "suppress_tokens": Vec::from_iter(symbols.iter().copied().chain(marks.map(|(id, _)| id))),
        "begin_suppress_tokens": Vec::from_iter(space.map(|(id, _)| id).into_iter().chain([end])),
        "max_initial_timestamp_index": 50,
        "task": "transcribe",
    }))
}
