//! Limits on the size and depth of the values that a template builds.

pub(super) mod namespace;
pub(super) mod sizes;

use minijinja::Error;

use super::abort::Abort;

/// The error for an exceeded limit. `problem` completes the sentence "the chat template ...".
pub(super) fn exceeded(problem: &str) -> Error {
    Abort::Exceeded.into_error(problem.to_owned())
}
