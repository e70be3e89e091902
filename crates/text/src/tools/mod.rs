//! Tool definitions, and the syntax in which each model writes tool calls.

mod bare_string;
mod builtin;
pub(crate) mod gemma4_args;
mod known;
mod marker;
mod native;
mod probe;
pub(crate) mod python_args;
mod syntax;
mod trigger;

use std::{path::Path, sync::Arc};

use serde_json::{Value, json};
use tokenmill_core::{Result, ensure, error};
use tokenmill_models::{check_json_size, read_text};

pub(crate) use bare_string::BareString;
pub(crate) use builtin::{add_instructions, inline_tools};
pub(crate) use known::known_syntax;
pub(crate) use marker::{CALL_INDEX, Marker, MarkerMatch, MarkerPart};
pub(crate) use native::NativeTools;
pub(crate) use probe::{CALL_ID, asks_for_built_in, probes_in, samples, shows_parameters};
pub(crate) use syntax::{ArgumentKinds, Arguments, CallPiece, CallSyntax, Delimiters, Keyed};
pub(crate) use trigger::{AfterTrigger, Trigger};

use crate::{
    quoting::brief,
    schema::{Unenforced, normalize, read_wrapped},
};

pub(crate) const MAX_NAME_BYTES: usize = 128;

/// What Anthropic, MCP and OpenAI's response formats call a tool's `parameters`.
const OTHER_SCHEMA_KEYS: [&str; 3] = ["input_schema", "inputSchema", "schema"];

/// A function that a model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool(pub(crate) Value);

impl Tool {
    /// A tool whose arguments follow the JSON Schema in `parameters`. Its name may have letters, digits, `_`, `-` and
    /// `.`.
    pub fn new(name: &str, description: &str, parameters: Value) -> Result<Self> {
        Self::from_json(json!({"name": name, "description": description, "parameters": parameters}))
    }

    /// Reads `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ..., "strict": ...}}`,
    /// or the inner object alone. `parameters` with keys but no keyword, such as `{"path": "string"}`, are refused.
    pub fn from_json(mut json: Value) -> Result<Self> {
        ensure!(json.is_object(), InvalidInput, "a tool must be an object with `name` and `parameters`");
        let kind = &json["type"];
        ensure!(
            kind.is_null() || kind == "function",
            InvalidInput,
            "`type` is {}, but only functions can be tools",
            brief(kind)
        );
        if let Some(fields) = json.as_object_mut().filter(|fields| !fields.contains_key("function")) {
            fields.shift_remove("type");
            json = json!({"type": "function", "function": fields});
        }
        if let Some(function) = json["function"].as_object_mut() {
            let other = OTHER_SCHEMA_KEYS.into_iter().find(|&key| function.contains_key(key));
            if let Some(other) = other.filter(|_| !function.contains_key("parameters")) {
                let rename = |(key, value)| (if key == other { "parameters".into() } else { key }, value);
                *function = std::mem::take(function).into_iter().map(rename).collect();
            }
            if let Some(parameters) = function.get_mut("parameters") {
                *parameters = read_wrapped(parameters, "`parameters`")?;
            }
        }
        let function = &json["function"];
        let is_name = |name: &str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_character);
        ensure!(
            function["name"].as_str().is_some_and(is_name),
            InvalidInput,
            "`name` must be 1 to {MAX_NAME_BYTES} letters, digits, underscores, hyphens or dots"
        );
        let parameters = &function["parameters"];
        let kind = &function["parameters"]["type"];
        let is_object = kind.is_null() || kind.as_str().is_some_and(|kind| kind.eq_ignore_ascii_case("object"));
        ensure!(
            parameters.is_null() || (parameters.is_object() && is_object),
            InvalidInput,
            "`parameters` must be a JSON Schema of type object"
        );
        ensure!(
            matches!(function["description"], Value::Null | Value::String(_)),
            InvalidInput,
            "`description` must be text"
        );
        ensure!(
            matches!(function["strict"], Value::Null | Value::Bool(_)),
            InvalidInput,
            "`strict` must be true or false"
        );
        Ok(Self(json))
    }

    /// Reads a JSON file that holds a list of tools, an object with such a list in `tools`, or one tool.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref();
        let text = read_text(path)?;
        check_json_size(text.as_bytes())
            .map_err(|problem| error!(InvalidInput, "{} {problem}; offer fewer tools", path.display()))?;
        let json = serde_json::from_str(&text).map_err(|cause| {
            error!(InvalidInput, "{} is not valid JSON ({cause}); write it as a list of tools", path.display())
        })?;
        let list = match json {
            Value::Object(mut fields) => fields.remove("tools").unwrap_or_else(|| json!([fields])),
            other => other,
        };
        Self::list(list).map_err(|error| error.in_file(path))
    }

    pub(crate) fn list(json: Value) -> Result<Vec<Self>> {
        let Value::Array(tools) = json else { return Err(error!(InvalidInput, "`tools` must be a list of objects")) };
        let read =
            |(index, tool)| Self::from_json(tool).map_err(|cause| error!(InvalidInput, "`tools[{index}]`: {cause}"));
        tools.into_iter().enumerate().map(read).collect()
    }

    /// The function's name.
    pub fn name(&self) -> &str {
        self.0["function"]["name"].as_str().unwrap_or_default()
    }

    pub(crate) fn parameters(&self) -> &Value {
        &self.0["function"]["parameters"]
    }

    /// Its parameters, as the schema of an object.
    pub(crate) fn schema(&self) -> Value {
        let mut fields = self.parameters().as_object().cloned().unwrap_or_default();
        if fields.is_empty() {
            fields.insert("properties".into(), json!({}));
        }
        fields.insert("type".into(), "object".into());
        fields.into()
    }

    /// Whether the parts of its schema that cannot be enforced are ignored, not refused. Clients offer many tools whose
    /// schemas were not written for constrained decoding, and unless a call is `forced` the model may call none of
    /// them.
    pub(crate) fn is_lenient(&self, forced: bool) -> bool {
        !self.0["function"]["strict"].as_bool().unwrap_or(forced)
    }

    /// The tool with its schema normalized for a grammar. The model is shown the original.
    pub(crate) fn as_enforced(&self, forced: bool, unenforced: &mut Unenforced) -> Self {
        let mut tool = self.clone();
        normalize(&mut tool.0["function"]["parameters"], self.is_lenient(forced), unenforced);
        tool
    }
}

pub(crate) fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-' | '.')
}

/// Whether a reply calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model answers or calls, as it sees fit.
    #[default]
    Auto,
    /// It answers, and is not told of the tools.
    None,
    /// It calls at least one tool, and does not answer.
    Required,
    /// It calls the tool of this name, once.
    Named(String),
}

impl ToolChoice {
    pub(crate) fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

/// A call that a model made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// Nine random letters and digits, which is the strictest form that a template asks for.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object. Its numbers have the digits that the model wrote. It is incomplete if a limit ended the reply
    /// inside it.
    pub arguments: String,
}

/// The tool calls that one reply may make, and their syntax.
#[derive(Clone)]
pub struct ToolCallFormat {
    pub(crate) syntax: Arc<CallSyntax>,
    /// The tools that may be called, each with its index in the request. All the choices of a request share them.
    pub(crate) tools: Arc<[(usize, Tool)]>,
    /// Whether the reply must consist of calls.
    pub(crate) forced: bool,
    /// Whether there may be at most one call.
    pub(crate) single: bool,
    /// Whether free text may come first.
    pub(crate) follows_text: bool,
}

/// A tool as the JSON that a chat template gets.
pub fn tool_json(tool: &Tool) -> &Value {
    &tool.0
}
