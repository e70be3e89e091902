//! Limits how much of a request or a template an error message quotes.

use std::borrow::Cow;

/// The most characters of a name or a value that a message quotes.
const MAX_QUOTED: usize = 128;

/// The most characters of a sentence that a message passes on, such as a template's.
const MAX_RELAYED: usize = 512;

/// The most characters that [`brief`] keeps.
const MAX_BRIEF: usize = 300;

/// Shortens a name or a value for an error message.
pub(crate) fn quoted(text: &str) -> Cow<'_, str> {
    shorten(text, MAX_QUOTED)
}

/// Shortens a message from elsewhere, such as a template's, for an error message.
pub(crate) fn relayed(text: &str) -> Cow<'_, str> {
    shorten(text, MAX_RELAYED)
}

/// Shortens a text to about `max_chars` characters. It drops the middle, since a message ends with its remedy.
pub fn shorten(text: &str, max_chars: usize) -> Cow<'_, str> {
    if text.chars().nth(max_chars).is_none() {
        return text.into();
    }
    let head: String = text.chars().take(max_chars / 2).collect();
    let tail = text.char_indices().nth_back(max_chars / 2 - 1).map_or(0, |(at, _)| at);
    format!("{head}...{}", &text[tail..]).into()
}

/// The start of a text, on one line.
pub(crate) fn brief(text: &impl std::fmt::Display) -> String {
    let text = text.to_string();
    let mut characters = text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars())).skip(1);
    let start = String::from_iter(characters.by_ref().take(MAX_BRIEF));
    if characters.next().is_some() { start + "..." } else { start }
}
