//! Puts text into a rendered prompt that the template cannot be trusted to write, or that has control tokens.

use std::hash::{BuildHasher, RandomState};

use crate::tools::CallPiece;

/// Edits to make to the prompt after rendering. A random placeholder marks their places in the messages, so no message
/// can forge one.
pub(super) struct Splices {
    placeholder: String,
    splices: Vec<Splice>,
}

#[derive(Default)]
struct Splice {
    pieces: Vec<CallPiece>,
    /// The pieces go before the last occurrence of this text. Without one, they go where their placeholder is.
    anchor: Option<String>,
}

impl Splices {
    pub fn new() -> Self {
        Self { placeholder: format!("mark{:016x}", RandomState::new().hash_one(())), splices: Vec::new() }
    }

    /// A text for a message, which these pieces will replace.
    pub fn in_place(&mut self, pieces: Vec<CallPiece>) -> String {
        self.add(Splice { pieces, anchor: None })
    }

    /// A text for a message, which will be removed. The pieces will go before the last `anchor` that precedes it.
    pub fn before(&mut self, anchor: &str, pieces: Vec<CallPiece>) -> String {
        self.add(Splice { pieces, anchor: Some(anchor.to_owned()) })
    }

    fn add(&mut self, splice: Splice) -> String {
        self.splices.push(splice);
        format!("{0}{1}{0}", self.placeholder, self.splices.len() - 1)
    }

    /// Makes each edit at its first placeholder, and removes them all. Text that is not a marker goes through
    /// `escape_special`.
    pub fn apply(mut self, text: String, escape_special: impl Fn(&str) -> String) -> String {
        if self.splices.is_empty() {
            return text;
        }
        let mut result = String::new();
        for (place, part) in text.split(&self.placeholder).enumerate() {
            if place % 2 == 0 {
                result += part;
            } else if let Some(splice) = part.parse().ok().and_then(|index: usize| self.splices.get_mut(index)) {
                let Splice { pieces, anchor } = std::mem::take(splice);
                let written = pieces.into_iter().map(|piece| match piece {
                    CallPiece::Marker(marker) => marker,
                    CallPiece::Text(text) => escape_special(&text),
                });
                let at = anchor.and_then(|anchor| result.rfind(&anchor)).unwrap_or(result.len());
                result.insert_str(at, &String::from_iter(written));
            }
        }
        result
    }
}
