//! Parses the tools that a request offers. A model knows only functions, so the other kinds are turned into those.
//!
//! - A custom tool takes free text, which may have to follow a grammar. It becomes a function with one argument, `input`.
//! - The tools of a namespace keep their own names, unless another tool has the same.
//! - A hosted tool, such as `web_search`, would run on the server. It is only an offer, so it is left out with a warning.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenmill::{Grammar, Tool};

use crate::{error::Result, json::JsonField};

/// A tool as the client knows it.
#[derive(Clone)]
pub struct ClientTool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// The client's tools, by the names that the model sees.
#[derive(Default)]
pub struct OfferedTools(HashMap<String, ClientTool>);

/// A tool's declaration, and that of its namespace.
struct Declaration<'a> {
    tool: JsonField<'a>,
    namespace: Option<JsonField<'a>>,
    /// Whether it is the first of its namespace, and so carries that one's description.
    is_first: bool,
}

impl<'a> Declaration<'a> {
    fn is_custom(&self) -> bool {
        self.tool.value["type"] == "custom"
    }

    /// The object with the name. Chat completions nest it under the tool's type, and responses do not.
    fn fields(&self) -> JsonField<'a> {
        let nested = self.tool.get(if self.is_custom() { "custom" } else { "function" });
        if nested.is_set() { nested } else { self.tool.clone() }
    }

    fn name(&self) -> &'a str {
        self.fields().value["name"].as_str().unwrap_or_default()
    }

    fn namespace_name(&self) -> Option<&'a str> {
        self.namespace.as_ref().and_then(|namespace| namespace.value["name"].as_str())
    }

    /// The function that the model is offered under `name`.
    fn function(&self, name: &str) -> Result<Tool> {
        let mut json = if self.is_custom() {
            custom_function(&self.fields())?
        } else if self.namespace.is_some() {
            self.fields().value.clone()
        } else {
            self.tool.value.clone()
        };
        if let Some(namespace) = self.namespace.as_ref().filter(|_| json.is_object()) {
            let label = format!("[{}]", namespace.get("name").required_text()?);
            let shared = namespace.get("description").text()?.filter(|_| self.is_first);
            let parts = [Some(label.as_str()), shared, self.fields().get("description").text()?];
            json["description"] = Vec::from_iter(parts.into_iter().flatten()).join(" ").into();
            json["name"] = name.into();
        }
        Tool::from_json(json).map_err(|error| self.tool.wrap_error(error))
    }
}

impl OfferedTools {
    /// Reads lists of tools as OpenAI and Ollama write them.
    pub fn read(lists: &[JsonField]) -> Result<(Self, Vec<Tool>)> {
        let mut declarations = Vec::new();
        for tool in lists.iter().map(JsonField::items).collect::<Result<Vec<_>>>()?.into_iter().flatten() {
            if tool.value["type"] == "namespace" {
                let members = tool.get("tools").items()?.enumerate();
                declarations.extend(members.map(|(index, member)| Declaration {
                    tool: member,
                    namespace: Some(tool.clone()),
                    is_first: index == 0,
                }));
            } else {
                declarations.push(Declaration { tool, namespace: None, is_first: false });
            }
        }
        let is_hosted = |declaration: &mut Declaration| {
            declaration.tool.value["type"].as_str().is_some_and(|kind| !matches!(kind, "function" | "custom"))
        };
        for hosted in declarations.extract_if(.., is_hosted) {
            ignore_hosted(&hosted.tool);
        }

        let mut uses = HashMap::<&str, usize>::new();
        for declaration in &declarations {
            *uses.entry(declaration.name()).or_default() += 1;
        }
        let mut offered = Self::default();
        let mut tools = Vec::new();
        for declaration in &declarations {
            let name = declaration.name();
            let namespace = declaration.namespace_name();
            let tool = declaration.function(&qualified(name, namespace.filter(|_| uses[name] > 1)))?;
            let origin = ClientTool {
                name: name.into(),
                namespace: namespace.map(str::to_owned),
                is_custom: declaration.is_custom(),
            };
            offered.0.insert(tool.name().to_owned(), origin);
            tools.push(tool);
        }
        Ok((offered, tools))
    }

    /// The name that the model knows for a tool that the client names.
    pub fn model_name(&self, name: &str, namespace: Option<&str>) -> String {
        Some(qualified(name, namespace)).filter(|name| self.0.contains_key(name)).unwrap_or_else(|| name.to_owned())
    }

    /// The tool that the model has called.
    pub fn called(&self, name: &str) -> ClientTool {
        self.0.get(name).cloned().unwrap_or_else(|| ClientTool { name: name.into(), namespace: None, is_custom: false })
    }
}

/// Has the warning name a hosted tool, with its type.
pub fn ignore_hosted(tool: &JsonField) {
    tool.at(tool.value, format!("{} ({})", tool.path, tool.value["type"].as_str().unwrap_or_default())).ignore();
}

fn qualified(name: &str, namespace: Option<&str>) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}"))
}

fn custom_function(tool: &JsonField) -> Result<Value> {
    let mut input = json!({"type": "string"});
    let format = tool.object("format")?;
    if format.get("type").word(&["text", "grammar"])? == Some("grammar") {
        let grammar = Some(format.object("grammar")?).filter(JsonField::is_set).unwrap_or(format);
        let syntax = grammar.get("syntax").required_word(&["lark", "regex"])?;
        let field = grammar.get("definition");
        let definition = field.required_text()?;
        let parsed = if syntax == "lark" { Grammar::new(definition) } else { Grammar::regex(definition) };
        parsed.map_err(|error| field.wrap_error(error))?;
        input["x-grammar"] = json!({"syntax": syntax, "definition": definition});
    }
    Ok(json!({
        "name": tool.get("name").required_text()?,
        "description": tool.get("description").text()?.unwrap_or_default(),
        "parameters": {"type": "object", "properties": {"input": input}, "required": ["input"]},
        "strict": true,
    }))
}

/// The arguments for an earlier call of a custom tool.
pub fn custom_arguments(call: &JsonField) -> Result<Value> {
    Ok(json!({"input": call.get("input").required_text()?}))
}

/// The text in the arguments that the model wrote for a custom tool. They may have been cut short anywhere.
pub fn custom_input(arguments: &str) -> String {
    const LONGEST_ESCAPE: usize = r"\ud83d\ude42".len();
    let ends = (arguments.len().saturating_sub(LONGEST_ESCAPE)..=arguments.len()).rev();
    let mut completions = ends
        .filter_map(|end| arguments.get(..end))
        .flat_map(|start| ["", "}", "\"}"].map(|rest| format!("{start}{rest}")));
    let input =
        completions.find_map(|json| Some(serde_json::from_str::<Value>(&json).ok()?["input"].as_str()?.to_owned()));
    input.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custom_input_that_was_cut_short_keeps_its_whole_characters() {
        let arguments = r#"{"input": "a\né\ud83d\ude42"}"#;
        let mut inputs = Vec::from_iter((0..=arguments.len()).filter_map(|end| arguments.get(..end)).map(custom_input));
        inputs.dedup();
        assert_eq!(inputs, ["", "a", "a\n", "a\né", "a\né🙂"]);
    }
}
