//! Reads text and JSON that cannot be trusted, and checks the paths that a model's files lead to.

pub(crate) mod exact_json;
mod infinity;
pub(crate) mod read;
pub(crate) mod safe_paths;
pub(crate) mod surrogates;
