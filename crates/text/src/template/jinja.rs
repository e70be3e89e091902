//! Renders Jinja chat templates as Transformers does.

use std::{sync::OnceLock, time::Duration};

use minijinja::{ErrorKind, value::Serde};
use serde_json::{Map, Value};
use tokenmill_core::{Error, Result, error};

use super::{abort::Abort, fault::unusable, python, sandbox::CompiledTemplate};
use crate::quoting::relayed;

/// The CPU time that one rendering may take. Published templates take milliseconds.
const TIME_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct JinjaTemplate {
    source: String,
    /// What error messages call it.
    origin: String,
    compiled: OnceLock<Result<CompiledTemplate, minijinja::Error>>,
}

impl JinjaTemplate {
    pub fn new(source: &str, origin: String) -> Self {
        // Jinja reads every kind of line ending as a line feed.
        let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        Self { source, origin, compiled: OnceLock::new() }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether the template mentions a variable.
    pub fn reads(&self, variable: &str) -> bool {
        self.source.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == variable)
    }

    /// Renders the template. It is compiled at the first call and no sooner, so that a model with a broken template
    /// still takes raw prompts.
    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let compiled = self.compiled.get_or_init(|| CompiledTemplate::new(&python::with_percent_filters(&self.source)));
        let compiled = compiled.as_ref().map_err(|cause| self.explain(cause))?;
        compiled.render(Serde(variables).into(), TIME_LIMIT).map_err(|cause| self.explain(&cause))
    }

    fn explain(&self, cause: &minijinja::Error) -> Error {
        let detail = cause.detail().unwrap_or_default();
        let abort = Abort::of(cause);
        if abort == Some(Abort::Raised) {
            return error!(InvalidInput, "the chat template refuses these messages: {}", relayed(detail));
        }
        let problem = match (abort, cause.kind()) {
            (Some(Abort::Exceeded), _) => relayed(detail).into_owned(),
            (_, ErrorKind::OutOfFuel) => "runs for too long".to_owned(),
            (_, kind) => format!("fails at line {} ({kind}: {})", cause.line().unwrap_or(1), relayed(detail)),
        };
        unusable(&problem, &self.origin)
    }
}

/// Transformers marks the assistant's text for training with `{% generation %}`. It renders as a block that always
/// runs.
fn without_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut result = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let tag = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || c == '-' || c == '+'));
        result += "{%";
        result += &match tag {
            Some(tag @ "generation") => piece.replacen(tag, "if true", 1),
            Some(tag @ "endgeneration") => piece.replacen(tag, "endif", 1),
            _ => piece.to_owned(),
        };
    }
    result
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str) -> Result<String> {
        let variables = json!({"x": {"b": [1, 2.0, null, true, 1e-7], "a": "é<'\"\n🙂", "e": {}}});
        JinjaTemplate::new(source, "t".into()).render(variables.as_object().unwrap())
    }

    /// The expected strings are what Transformers' Jinja environment renders.
    #[test]
    fn python_features_render_as_in_transformers() {
        let cases: Vec<(String, String)> =
            serde_json::from_str(include_str!("../../../../tests/fixtures/jinja.json")).unwrap();
        assert!(cases.len() > 10);
        for (source, expected) in cases {
            assert_eq!(render(&source).map_err(|error| error.to_string()), Ok(expected), "{source}");
        }
    }

    #[test]
    fn faults_are_explained() {
        let message = |source| render(source).unwrap_err().to_string();
        assert_eq!(message("{{ raise_exception('No role') }}"), "the chat template refuses these messages: No role");
        assert!(message("{{ raise_exception('a' * 9999) }}").len() < 600);
        assert!(message("\n{% if %}").contains("line 2"));
        assert!(
            message("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
                .contains("too long")
        );
    }
}
