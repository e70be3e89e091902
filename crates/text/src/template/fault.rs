//! The error for a template that cannot be used, in either language.

use tokenmill_core::{Error, OptionName, error};

/// `problem` completes the sentence "the chat template ...".
pub(super) fn unusable(problem: &str, origin: &str) -> Error {
    // The origin is a path, so it comes after the public part.
    error!(Model, "the chat template {problem}")
        .public()
        .remedy("give another ({})", &[OptionName::ChatTemplate])
        .append(&format!(" in place of {origin}"))
}
