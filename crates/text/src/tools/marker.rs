//! The fixed text of a call syntax, as models write it: not always with the template's white space.

use super::{CALL_ID, is_name_character};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MarkerPart {
    Text(String),
    /// Any white space or none. The template writes this.
    Gap(String),
    /// A call's id, of the model's own choosing.
    Id,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Marker(Vec<MarkerPart>);

/// Where a mark is in a text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MarkerMatch {
    /// Which of the marks it is.
    pub index: usize,
    pub start: usize,
    /// There is none if the text ends in what may yet become the mark.
    pub end: Option<usize>,
}

enum Match {
    /// The mark is there, and takes this many bytes.
    Whole(usize),
    /// The text ends before the mark does.
    Partial,
    None,
}

impl Marker {
    /// It has a gap where the text has white space, and inside braces.
    pub fn new(text: &str) -> Self {
        let mut mark = Self::default();
        let mut rest = text;
        while let Some(next) = rest.chars().next() {
            if let Some(after) = rest.strip_prefix(CALL_ID) {
                mark.0.push(MarkerPart::Id);
                rest = after;
            } else if next.is_whitespace() {
                let before = &text[..text.len() - rest.len()];
                let (space, after) = rest.split_at(rest.len() - rest.trim_start().len());
                // A tool's name may adjoin the mark, and words must stay apart.
                let neighbours = [before.chars().next_back(), after.chars().next()];
                if neighbours.into_iter().all(|neighbour| neighbour.is_none_or(is_name_character)) {
                    mark.push(MarkerPart::Text(space.into()));
                } else {
                    mark.push(MarkerPart::Gap(space.into()));
                }
                rest = after;
            } else {
                if next == '}' {
                    mark.push(MarkerPart::Gap(String::new()));
                }
                mark.push(MarkerPart::Text(next.into()));
                if next == '{' {
                    mark.push(MarkerPart::Gap(String::new()));
                }
                rest = &rest[next.len_utf8()..];
            }
        }
        mark
    }

    fn push(&mut self, piece: MarkerPart) {
        match (self.0.last_mut(), piece) {
            (Some(MarkerPart::Text(last)), MarkerPart::Text(more))
            | (Some(MarkerPart::Gap(last)), MarkerPart::Gap(more)) => *last += &more,
            (_, piece) => self.0.push(piece),
        }
    }

    /// This mark and then more pieces.
    pub(super) fn then(mut self, pieces: &[MarkerPart]) -> Self {
        for piece in pieces {
            self.push(piece.clone());
        }
        self
    }

    pub fn pieces(&self) -> &[MarkerPart] {
        &self.0
    }

    /// The first place where one of `marks` is or may yet be.
    pub fn find(marks: &[Self], text: &str) -> Option<MarkerMatch> {
        text.char_indices().find_map(|(start, _)| {
            let found = Self::at_start(marks, &text[start..])?;
            Some(MarkerMatch { start, end: found.end.map(|len| start + len), ..found })
        })
    }

    /// As [`Marker::find`], but only at the start of the text.
    pub fn at_start(marks: &[Self], text: &str) -> Option<MarkerMatch> {
        let mut partial = None;
        for (index, mark) in marks.iter().enumerate() {
            match mark.match_start(text) {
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
