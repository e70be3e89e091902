//! JSON Schema, as both tools and grammars need it. Nothing here knows of either.

mod fault;
mod formats;
mod keywords;
mod patterns;
mod prepare;
mod walk;

pub(crate) use fault::{SchemaFault, Unenforced, refusal};
pub(crate) use formats::pattern_of;
pub(crate) use keywords::{APPLICATORS, ASSERTIONS, GRAMMAR_KEYWORD, allowed_types, enum_values, side_of};
pub(crate) use patterns::{Lookaheads, escape_for_rust, in_rust_syntax};
pub(crate) use prepare::{MAX_BOUND, normalize, prepare, read_wrapped};
pub(crate) use walk::{all_within, visit, with_depths};
