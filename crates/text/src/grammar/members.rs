//! The members of an object, as [`in_order`](super::in_order) and [`any_order`](super::any_order) take them.
//!
//! Both write parametric rules, which carry 64 bits of state.

/// The bits of the parameter that count the members that are not required.
pub(super) const OPTIONAL: &str = "[48:64]";
const MAX_COUNT: u64 = u16::MAX as u64;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Member {
    /// The rules for the pieces of its key.
    pub key: Vec<String>,
    /// All that follows its key, as part of a rule.
    pub value: String,
    pub is_required: bool,
}

impl Member {
    /// The member as part of a rule, without the first `skipped` pieces of its key.
    pub fn body(&self, skipped: usize) -> String {
        format!("{} {}", self.key[skipped..].join(" "), self.value)
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Members {
    pub listed: Vec<Member>,
    /// The rule for a member with any other key, if there may be some.
    pub unlisted: Option<String>,
    pub min_count: u64,
    pub max_count: Option<u64>,
    pub punctuation: Punctuation,
}

/// The rules for what goes around the members.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Punctuation {
    /// What comes before the first member, and before a later one.
    pub first: String,
    pub next: String,
    /// What follows the last member, and what stands alone if there is none.
    pub last: String,
    pub empty: String,
}

/// A condition on the number of members so far that are not required.
pub(super) fn optional_count_is(comparison: &str, count: u64) -> String {
    format!("{comparison}({OPTIONAL}, {})", count.min(MAX_COUNT))
}

impl Members {
    pub fn required(&self) -> u64 {
        self.listed.iter().filter(|member| member.is_required).count() as u64
    }

    /// Whether some object has as many members as are asked for.
    pub fn is_satisfiable(&self) -> bool {
        let listed = self.unlisted.is_none().then_some(self.listed.len() as u64);
        listed
            .into_iter()
            .chain(self.max_count)
            .chain([MAX_COUNT])
            .all(|max_count| self.min_count.max(self.required()) <= max_count)
    }

    /// The fewest and the most members that there may be beside the required ones.
    pub fn optional_limits(&self) -> (u64, Option<u64>) {
        let required = self.required();
        let max_count =
            self.max_count.filter(|&max_count| self.unlisted.is_some() || max_count < self.listed.len() as u64);
        (self.min_count.saturating_sub(required), max_count.map(|max_count| max_count - required))
    }

    pub fn may_be_empty(&self) -> bool {
        self.min_count == 0 && self.required() == 0
    }
}
