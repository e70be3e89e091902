//! What a string can be held to where it is written bare, with only a mark to end it.

use serde_json::Value;

use crate::schema::pattern_of;

pub(super) const TEXT_KEYWORDS: [&str; 3] = ["minLength", "maxLength", "format"];

/// A grammar has terminals for each character that a string must have. This is the limit for a whole request.
pub(super) const MAX_FEWEST: u64 = 512;

const MAX_MOST: u64 = 100_000;

pub(crate) enum Text {
    /// The fewest and the most characters.
    Counted(u64, Option<u64>),
    /// A regular expression. It matches neither `<` nor `>`, one of which every mark has.
    Formatted(String),
}

impl Text {
    /// What a schema asks of a string, unless a grammar could not enforce that.
    pub fn of(schema: &Value) -> Option<Self> {
        let [fewest, most] =
            ["minLength", "maxLength"].map(|key| schema.get(key).map(|len| len.as_u64().unwrap_or(u64::MAX)));
        let fewest = fewest.unwrap_or(0);
        match schema.get("format") {
            Some(format) => pattern_of(format).filter(|_| fewest <= 1 && most.is_none()).map(Self::Formatted),
            None => (fewest <= MAX_FEWEST && most.is_none_or(|most| (fewest..=MAX_MOST).contains(&most)))
                .then_some(Self::Counted(fewest, most)),
        }
    }
}
