//! Ollama's chat templates, which are written for Go's `text/template`.
//!
//! The interpreter is our own. The `gtmpl` crate lacks assignment, `break` and `continue`, which Ollama's templates use,
//! and has no limits on time or memory.

mod chat;
mod functions;
mod interpreter;
mod lexer;
mod parser;
#[cfg(test)]
mod tests;
mod value;

use serde_json::{Map, Value};
use tokenmill_core::Result;

use super::{effort, fault::unusable, thinking::ENABLE_THINKING};
use crate::quoting::relayed;
use parser::Program;

/// An error completes the sentence "the chat template ...".
type Outcome<T> = Result<T, String>;

pub(super) struct GoTemplate {
    source: String,
    /// What error messages call it.
    origin: String,
    /// A fault shows only on rendering, so that a model with a broken template still takes raw prompts.
    program: Outcome<Program>,
}

impl GoTemplate {
    pub fn new(source: String, origin: String) -> Self {
        Self { program: parser::parse(&source), source, origin }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether it uses the field that one of Transformers' variables becomes.
    pub fn reads(&self, variable: &str) -> bool {
        let field = match variable {
            "tools" => "Tools",
            ENABLE_THINKING => "Think",
            effort::VARIABLE => "ThinkLevel",
            _ => return false,
        };
        self.program.as_ref().is_ok_and(|program| program.uses(field))
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let program = self.program.as_ref().map_err(Clone::clone);
        program
            .and_then(|program| chat::render(program, variables))
            .map_err(|problem| unusable(&relayed(&problem), &self.origin))
    }
}
