//! The constraints that can be enforced on a bare string: one without quotes or escapes, which ends at a marker.

use regex_syntax::hir::Hir;
use serde_json::Value;

use crate::{bnf::Grammar, schema::pattern_of};

pub(super) const TEXT_KEYWORDS: [&str; 3] = ["minLength", "maxLength", "format"];

/// The limit on the sum of `minLength` over a request. The grammar needs terminals for each required character.
pub(super) const MAX_MIN_LENGTH: u64 = 512;

const MAX_MAX_LENGTH: u64 = 100_000;

pub(crate) enum BareString {
    /// The minimum and maximum number of characters.
    Counted(u64, Option<u64>),
    /// A regular expression. It matches neither `<` nor `>`, one of which every marker has.
    Formatted(String),
    /// The regular expression of a grammar, which may match anything.
    Matching(Hir),
}

impl BareString {
    /// The strings that follow a grammar, or `None` if it is not a regular one.
    pub fn of_grammar(grammar: &Value) -> Option<Self> {
        Grammar::from_json(grammar).ok()?.as_regex().map(Self::Matching)
    }

    /// A schema's constraints on a string, or `None` if a grammar could not enforce them.
    pub fn of(schema: &Value) -> Option<Self> {
        let [min_count, max_count] =
            ["minLength", "maxLength"].map(|key| schema.get(key).map(|len| len.as_u64().unwrap_or(u64::MAX)));
        let min_count = min_count.unwrap_or(0);
        match schema.get("format") {
            Some(format) => pattern_of(format).filter(|_| min_count <= 1 && max_count.is_none()).map(Self::Formatted),
            None => (min_count <= MAX_MIN_LENGTH
                && max_count.is_none_or(|max_count| (min_count..=MAX_MAX_LENGTH).contains(&max_count)))
            .then_some(Self::Counted(min_count, max_count)),
        }
    }
}
