//! Repairs the JSON that Python writes for an infinite number, as in Mamba-2's `time_step_limit`.

use std::borrow::Cow;

const WORD: &str = "Infinity";

/// Replaces each bare `Infinity`, which serde_json refuses, with the object that newer releases of Transformers write.
pub(super) fn tag_infinities(json: &str) -> Cow<'_, str> {
    if !json.contains(WORD) {
        return json.into();
    }
    let mut strings = StringTracker::default();
    let mut tagged = String::new();
    for piece in json.split_inclusive(WORD) {
        let ends_in_string = piece.bytes().fold(false, |_, byte| strings.is_inside(byte));
        match piece.strip_suffix(WORD).filter(|_| !ends_in_string) {
            Some(before) => tagged.extend([before, r#"{"__float__": "Infinity"}"#]),
            None => tagged.push_str(piece),
        }
    }
    tagged.into()
}

/// Follows a JSON text byte by byte, to tell its strings from the rest.
#[derive(Default)]
pub(super) struct StringTracker {
    in_string: bool,
    is_escaped: bool,
}

impl StringTracker {
    /// Takes the next byte, and says whether a string is open after it.
    pub fn is_inside(&mut self, byte: u8) -> bool {
        self.in_string ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        self.in_string
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bare_word_is_replaced() {
        let json = r#"{"Infinity \" Infinity": [0.0, Infinity]}"#;
        assert_eq!(tag_infinities(json), r#"{"Infinity \" Infinity": [0.0, {"__float__": "Infinity"}]}"#);
    }
}
