//! Matches the fixed texts of a tool call syntax. Models do not always write the template's white space, so it is
//! optional.

use super::{CALL_ID, is_name_character};

/// In a fixed text, this stands for the number of a call within the chat.
pub(crate) const CALL_INDEX: &str = "call_index";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MarkerPart {
    Text(String),
    /// Any white space or none. It holds what the template writes.
    Gap(String),
    /// A call's id, of the model's own choosing.
    Id,
    /// A call's number, as the model counts them.
    Index,
}

/// A fixed text of the syntax, as a pattern.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Marker(Vec<MarkerPart>);

/// Where a marker is in a text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MarkerMatch {
    /// Which of the markers it is.
    pub index: usize,
    pub start: usize,
    /// It is `None` if the text ends in a partial match.
    pub end: Option<usize>,
}

enum Match {
    /// The marker is there, and takes this many bytes.
    Whole(usize),
    /// The text ends before the marker does.
    Partial,
    None,
}

impl Marker {
    /// Makes the pattern for a text. It has a gap where the text has white space, just inside braces, and before the
    /// first object of a list.
    pub fn new(text: &str) -> Self {
        let mut marker = Self::default();
        let mut rest = text;
        while let Some(next) = rest.chars().next() {
            if let Some(after) = rest.strip_prefix(CALL_ID) {
                marker.0.push(MarkerPart::Id);
                rest = after;
            } else if let Some(after) = rest.strip_prefix(CALL_INDEX) {
                marker.0.push(MarkerPart::Index);
                rest = after;
            } else if next.is_whitespace() {
                let before = &text[..text.len() - rest.len()];
                let (space, after) = rest.split_at(rest.len() - rest.trim_start().len());
                // A tool's name may adjoin the marker, and words must stay apart.
                let neighbours = [before.chars().next_back(), after.chars().next()];
                if neighbours.into_iter().all(|neighbour| neighbour.is_none_or(is_name_character)) {
                    marker.push(MarkerPart::Text(space.into()));
                } else {
                    marker.push(MarkerPart::Gap(space.into()));
                }
                rest = after;
            } else {
                if next == '}' {
                    marker.push(MarkerPart::Gap(String::new()));
                }
                marker.push(MarkerPart::Text(next.into()));
                if next == '{' || rest.starts_with("[{") {
                    marker.push(MarkerPart::Gap(String::new()));
                }
                rest = &rest[next.len_utf8()..];
            }
        }
        marker
    }

    fn push(&mut self, piece: MarkerPart) {
        match (self.0.last_mut(), piece) {
            (Some(MarkerPart::Text(last)), MarkerPart::Text(more))
            | (Some(MarkerPart::Gap(last)), MarkerPart::Gap(more)) => *last += &more,
            (_, piece) => self.0.push(piece),
        }
    }

    /// This marker and then more pieces.
    pub(super) fn then(mut self, pieces: &[MarkerPart]) -> Self {
        for piece in pieces {
            self.push(piece.clone());
        }
        self
    }

    pub fn pieces(&self) -> &[MarkerPart] {
        &self.0
    }

    /// Finds the first full or partial match of any of `markers`.
    pub fn find(markers: &[Self], text: &str) -> Option<MarkerMatch> {
        text.char_indices().find_map(|(start, _)| {
            let found = Self::at_start(markers, &text[start..])?;
            Some(MarkerMatch { start, end: found.end.map(|len| start + len), ..found })
        })
    }

    /// As [`Marker::find`], but only at the start of the text.
    pub fn at_start(markers: &[Self], text: &str) -> Option<MarkerMatch> {
        let mut partial = None;
        for (index, marker) in markers.iter().enumerate() {
            match marker.match_start(text) {
                Match::Whole(len) => return Some(MarkerMatch { index, start: 0, end: Some(len) }),
                Match::Partial => partial = Some(MarkerMatch { index, start: 0, end: None }),
                Match::None => {}
            }
        }
        partial
    }

    fn match_start(&self, text: &str) -> Match {
        let mut rest = text;
        for piece in &self.0 {
            rest = match piece {
                MarkerPart::Gap(_) => rest.trim_start(),
                MarkerPart::Text(fixed) => match rest.strip_prefix(fixed) {
                    Some(after) => after,
                    None if fixed.starts_with(rest) => return Match::Partial,
                    None => return Match::None,
                },
                MarkerPart::Index => match rest.bytes().take_while(u8::is_ascii_digit).count() {
                    len if len == rest.len() => return Match::Partial,
                    0 => return Match::None,
                    len => &rest[len..],
                },
                MarkerPart::Id => {
                    match rest.bytes().take(CALL_ID.len()).take_while(u8::is_ascii_alphanumeric).count() {
                        len if len == CALL_ID.len() => &rest[len..],
                        len if len == rest.len() => return Match::Partial,
                        _ => return Match::None,
                    }
                }
            };
        }
        Match::Whole(text.len() - rest.len())
    }
}
