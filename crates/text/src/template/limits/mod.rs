//! Limits on the size and depth of the values that a template builds.

pub(super) mod namespace;
pub(super) mod sizes;

use minijinja::{Error, ErrorKind};

/// Starts the detail of an error for a limit. The rest completes the sentence "TEMPLATE ...".
pub(super) const EXCEEDED: &str = "exceeded: ";

pub(super) fn exceeded(problem: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("{EXCEEDED}{problem}"))
}
