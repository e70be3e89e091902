//! Groups Whisper's tokens into words, at the places where Transformers and OpenAI's implementation do.

use std::ops::Range;

/// The languages that are written without spaces, in which each character or token is a word.
const UNSPACED_LANGUAGES: [&str; 6] = ["ja", "lo", "my", "th", "yue", "zh"];

/// Marks that belong to the word after them, if a space comes before them.
const OPENING_MARKS: &str = "\"'“¡¿([{-";

/// Marks that belong to the word before them.
const CLOSING_MARKS: &str = "\"'.。,，!！?？:：”)]}、";

/// The text of a word, and the indices of its tokens.
#[derive(Debug, PartialEq)]
pub(super) struct WordSpan {
    pub text: String,
    pub tokens: Range<usize>,
}

/// `tokens` has the bytes of each token, and `language` is the code of the text's.
pub(super) fn group(tokens: impl Iterator<Item = Vec<u8>>, language: Option<&str>) -> Vec<WordSpan> {
    let pieces = whole_characters(tokens);
    let is_unspaced = language.is_some_and(|code| UNSPACED_LANGUAGES.contains(&code));
    let words = join(pieces, |_, next| !is_unspaced && !next.starts_with(' ') && !is_ascii_mark(next.trim()));
    let is_opening = |word: &str| word.starts_with(' ') && word.trim().chars().all(|it| OPENING_MARKS.contains(it));
    let words = join(words, |word, _| is_opening(word));
    join(words, |word, next| !word.ends_with(' ') && CLOSING_MARKS.contains(next))
}

fn is_ascii_mark(text: &str) -> bool {
    matches!(text.as_bytes(), [] | [_]) && text.bytes().all(|byte| byte.is_ascii_punctuation())
}

/// Joins the tokens that have parts of one character.
fn whole_characters(tokens: impl Iterator<Item = Vec<u8>>) -> Vec<WordSpan> {
    let mut pieces = Vec::new();
    let mut bytes = Vec::new();
    let mut first = 0;
    let mut tokens = tokens.enumerate().peekable();
    while let Some((index, token)) = tokens.next() {
        bytes.extend(token);
        let is_cut = str::from_utf8(&bytes).is_err_and(|cause| cause.error_len().is_none());
        if !is_cut || tokens.peek().is_none() {
            pieces.push(WordSpan { text: String::from_utf8_lossy(&bytes).into_owned(), tokens: first..index + 1 });
            bytes.clear();
            first = index + 1;
        }
    }
    pieces
}

/// Joins each span to the one before it wherever `belong_together` holds for their texts.
fn join(mut spans: Vec<WordSpan>, belong_together: impl Fn(&str, &str) -> bool) -> Vec<WordSpan> {
    spans.dedup_by(|next, word| {
        let is_joined = belong_together(&word.text, &next.text);
        if is_joined {
            word.text += &next.text;
            word.tokens.end = next.tokens.end;
        }
        is_joined
    });
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(tokens: &[&[u8]], language: &str) -> Vec<(String, Range<usize>)> {
        let spans = group(tokens.iter().map(|token| token.to_vec()), Some(language));
        spans.into_iter().map(|span| (span.text, span.tokens)).collect()
    }

    #[test]
    fn marks_go_with_their_words_and_no_character_is_split() {
        let tokens = [" So", ",", " \"", "the", " mill", "'s", " twenty", "-", "five", "...", " old", ".", "\""];
        let expected = [
            (" So,", 0..2),
            (" \"the", 2..4),
            (" mill's", 4..6),
            (" twenty", 6..7),
            ("-five...", 7..10),
            (" old.\"", 10..13),
        ];
        assert_eq!(words(&tokens.map(str::as_bytes), "en"), expected.map(|(text, range)| (text.into(), range)));

        let tokens = ["水".as_bytes(), b"\xe8\xbb", b"\x8a", "。".as_bytes(), b"\xe8"];
        let expected = [("水", 0..1), ("車。", 1..4), ("\u{fffd}", 4..5)];
        assert_eq!(words(&tokens, "ja"), expected.map(|(text, range)| (text.into(), range)));
    }
}
