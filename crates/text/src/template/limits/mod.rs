//! Limits on the size and depth of the values that a template builds.

pub(super) mod namespace;
pub(super) mod sizes;

use minijinja::{Error, ErrorKind};

/// The prefix of the error detail for an exceeded limit. What follows it completes the sentence "the chat template
/// ...".
pub(super) const EXCEEDED: &str = "exceeded: ";

pub(super) fn exceeded(problem: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("{EXCEEDED}{problem}"))
}
