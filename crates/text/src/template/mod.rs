//! Jinja chat templates: applying one to a chat, as Transformers does, inside a sandbox.

mod abort;
mod apply;
mod content_parts;
mod effort;
mod history;
mod jinja;
mod limits;
mod python;
mod sandbox;
mod tool_results;
mod turns;

pub(crate) use apply::{ChatTemplates, RenderedChat};
pub(crate) use jinja::Template;
