//! The members of an object, as [`in_order`](super::in_order) and [`any_order`](super::any_order) take them.
//!
//! Both write parametric rules, which carry 64 bits of state.

/// The bits of the parameter that count the members that are not required.
pub(super) const OPTIONAL: &str = "[48:64]";
const MAX_COUNT: u64 = u16::MAX as u64;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Member {
    /// The rules for the lexemes of its key.
    pub key: Vec<String>,
    /// A rule body for everything after its key.
    pub value: String,
    pub is_required: bool,
}

impl Member {
    /// A rule body for the member, without the first `skipped` lexemes of its key.
    pub fn body(&self, skipped: usize) -> String {
        format!("{} {}", self.key[skipped..].join(" "), self.value)
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Members {
    /// The members whose keys the schema names.
    pub declared: Vec<Member>,
    /// The rule for a member with any other key, if such members are allowed.
    pub additional: Option<String>,
    /// The schema's `minProperties`.
    pub min_count: u64,
    /// The schema's `maxProperties`.
    pub max_count: Option<u64>,
    pub punctuation: Punctuation,
}

/// The rules for what goes around the members.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Punctuation {
    /// What comes before the first member.
    pub first: String,
    /// What comes before each later member.
    pub next: String,
    /// What follows the last member.
    pub last: String,
    /// A whole object with no members.
    pub empty: String,
}

/// A condition on the number of members so far that are not required.
pub(super) fn optional_count_is(comparison: &str, count: u64) -> String {
    format!("{comparison}({OPTIONAL}, {})", count.min(MAX_COUNT))
}

impl Members {
    pub fn required(&self) -> u64 {
        self.declared.iter().filter(|member| member.is_required).count() as u64
    }

    /// Whether any object can satisfy the limits on the number of members.
    pub fn is_satisfiable(&self) -> bool {
        let mut max_count = self.max_count.unwrap_or(MAX_COUNT).min(MAX_COUNT);
        if self.additional.is_none() {
            max_count = max_count.min(self.declared.len() as u64);
        }
        self.min_count.max(self.required()) <= max_count
    }

    /// The minimum and maximum number of optional members. A maximum that cannot be exceeded anyway is left out.
    pub fn optional_limits(&self) -> (u64, Option<u64>) {
        let required = self.required();
        let max_count =
            self.max_count.filter(|&max_count| self.additional.is_some() || max_count < self.declared.len() as u64);
        (self.min_count.saturating_sub(required), max_count.map(|max_count| max_count - required))
    }

    pub fn may_be_empty(&self) -> bool {
        self.min_count == 0 && self.required() == 0
    }
}
