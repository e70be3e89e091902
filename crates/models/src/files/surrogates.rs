//! Repairs the JSON that JavaScript writes for a string that was cut between the halves of a surrogate pair.

use std::borrow::Cow;

const ESCAPE_LEN: usize = br"\ufffd".len();

/// Replaces each escape of an unpaired UTF-16 surrogate with that of U+FFFD. serde_json refuses such an escape.
pub fn replace_lone_surrogates(json: &str) -> Cow<'_, str> {
    let code_unit_at = |at: usize| u16::from_str_radix(json.get(at..at + ESCAPE_LEN)?.strip_prefix(r"\u")?, 16).ok();
    let mut repaired = Cow::Borrowed(json);
    let mut next_escape = 0;
    for (at, _) in json.match_indices('\\') {
        if at < next_escape {
            continue;
        }
        next_escape = at + 2;
        match code_unit_at(at) {
            Some(0xd800..=0xdbff) if matches!(code_unit_at(at + ESCAPE_LEN), Some(0xdc00..=0xdfff)) => {
                next_escape = at + 2 * ESCAPE_LEN;
            }
            Some(0xd800..=0xdfff) => repaired.to_mut().replace_range(at..at + ESCAPE_LEN, r"\ufffd"),
            _ => {}
        }
    }
    repaired
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unpaired_halves_are_replaced() {
        let json = r#""\ud83d \uD83D\uDE42 \ude42\ud83d\ud83d\ude42 \\ud83d \u00e9\ud83d""#;
        let text: String = serde_json::from_str(&replace_lone_surrogates(json)).unwrap();
        assert_eq!(text, "\u{fffd} 🙂 \u{fffd}\u{fffd}🙂 \\ud83d é\u{fffd}");
    }
}
