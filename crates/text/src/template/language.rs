//! A chat template in either language. Both take the variables that Transformers gives to Jinja.

use serde_json::{Map, Value};
use tokenmill_core::Result;
use tokenmill_models::OllamaTemplate;

use super::{fault::unusable, go::GoTemplate, jinja::JinjaTemplate};
use crate::quoting::quoted;

pub(crate) struct Template(Language);

enum Language {
    Jinja(Box<JinjaTemplate>),
    Go(GoTemplate),
    /// One of Ollama's renderers that has no template here. Every chat is refused, but raw prompts still work.
    UnknownRenderer {
        name: String,
        origin: String,
    },
}

impl Template {
    /// A Jinja template. `origin` is what error messages call it.
    pub fn new(source: &str, origin: String) -> Self {
        Self(Language::Jinja(Box::new(JinjaTemplate::new(source, origin))))
    }

    pub fn of_ollama(template: OllamaTemplate, origin: String) -> Self {
        Self(match template {
            OllamaTemplate::Go(source) => Language::Go(GoTemplate::new(source, origin)),
            OllamaTemplate::UnknownRenderer(name) => Language::UnknownRenderer { name, origin },
        })
    }

    pub fn is_go(&self) -> bool {
        matches!(self.0, Language::Go(_))
    }

    pub fn source(&self) -> &str {
        match &self.0 {
            Language::Jinja(template) => template.source(),
            Language::Go(template) => template.source(),
            Language::UnknownRenderer { .. } => "",
        }
    }

    pub fn contains(&self, text: &str) -> bool {
        self.source().contains(text)
    }

    /// Whether the template mentions a variable.
    pub fn reads(&self, variable: &str) -> bool {
        match &self.0 {
            Language::Jinja(template) => template.reads(variable),
            Language::Go(template) => template.reads(variable),
            Language::UnknownRenderer { .. } => false,
        }
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        match &self.0 {
            Language::Jinja(template) => template.render(variables),
            Language::Go(template) => template.render(variables),
            Language::UnknownRenderer { name, origin } => {
                Err(unusable(&format!("is Ollama's renderer {:?}, which is not supported", quoted(name)), origin))
            }
        }
    }
}
