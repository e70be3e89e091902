//! Jinja chat templates: applying one to a chat, as Transformers does, inside a sandbox.

mod abort;
mod apply;
mod content_parts;
mod declarations;
mod effort;
mod history;
mod jinja;
mod limits;
mod past_calls;
mod python;
mod sandbox;
mod splices;
mod thinking;
mod tool_results;
mod turns;

pub(crate) use apply::{ChatTemplates, RenderedChat};
pub(crate) use jinja::Template;
