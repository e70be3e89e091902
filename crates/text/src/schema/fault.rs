//! Why a schema cannot be enforced, and the error that tells a user so.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tokenmill_core::{Error, error};

use super::{keywords::constraint_named, visit};
use crate::quoting::brief;

/// Why a schema cannot be enforced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SchemaFault {
    /// In our own words, which name the keyword at fault if there is one. A string converts to this.
    Described(String),
    /// In the words of llguidance or `referencing`, which seldom name the keyword.
    Foreign(String),
}

impl From<String> for SchemaFault {
    fn from(text: String) -> Self {
        Self::Described(text)
    }
}

impl From<&str> for SchemaFault {
    fn from(text: &str) -> Self {
        Self::Described(text.to_owned())
    }
}

/// The keywords that a request's schemas have, and that are not enforced everywhere.
#[derive(Clone, Debug, Default)]
pub(crate) struct Unenforced(BTreeSet<&'static str>);

impl Unenforced {
    /// Anything but a keyword is left out, so no text of a request reaches a warning.
    pub fn add(&mut self, key: &str) {
        self.0.extend(constraint_named(key));
    }

    pub fn add_all(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Adds the keywords that occur less often in `relaxed` than in `original`.
    pub fn add_lost(&mut self, original: &mut Value, relaxed: &mut Value) {
        let mut balances = BTreeMap::<&str, isize>::new();
        for (schema, weight) in [(original, 1), (relaxed, -1)] {
            _ = visit(schema, 0, &mut |fields| {
                for keyword in fields.keys().filter_map(|key| constraint_named(key)) {
                    *balances.entry(keyword).or_default() += weight;
                }
                Ok(())
            });
        }
        self.0.extend(balances.into_iter().filter(|&(_, balance)| balance > 0).map(|(keyword, _)| keyword));
    }

    pub fn warning(&self) -> Option<String> {
        let keywords = Vec::from_iter(self.0.iter().map(|keyword| format!("`{keyword}`")));
        (!keywords.is_empty()).then(|| format!("in a schema, these could not be enforced: {}", keywords.join(", ")))
    }
}

/// The error for a schema that cannot be enforced. `label` names the schema.
pub(crate) fn refusal(label: &str, fault: &SchemaFault) -> Error {
    let cause = match fault {
        SchemaFault::Described(text) => brief(text),
        SchemaFault::Foreign(text) => with_keyword(brief(text)),
    };
    error!(InvalidInput, "{label} cannot be enforced ({cause}); change or remove that part of it")
}

/// Adds the keyword at fault to another library's error. Those arrive as text, so they are told apart by their wording.
fn with_keyword(cause: String) -> String {
    match cause {
        _ if cause.starts_with("oneOf") => "the forms of a `oneOf` overlap, so use `anyOf`".to_owned(),
        _ if cause.starts_with("patternProperty") => format!("`patternProperties`: {cause}"),
        _ if cause.contains("regex for") && cause.contains(" range") => format!("`minimum` or `maximum`: {cause}"),
        _ if cause.contains("regex") => format!("`pattern`: {cause}"),
        _ if cause.contains("Pointer") || cause.contains("Resource") => format!("`$ref`: {cause}"),
        _ => cause,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_foreign_error_gets_a_keyword_from_its_wording() {
        let text = r#"a schema in it has "regex" but no keyword"#;
        assert!(!refusal("it", &text.into()).to_string().contains("`pattern`"));
        assert!(refusal("it", &SchemaFault::Foreign("bad regex".into())).to_string().contains("`pattern`: bad regex"));
    }
}
