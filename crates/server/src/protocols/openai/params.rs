//! Parses the request parameters that chat completions, completions and responses share.

use std::collections::HashSet;

use serde_json::json;
use tokenmill::{Chat, Settings, Tool, ToolChoice};

use crate::{
    error::Result,
    inference::ServedModel,
    json::JsonField,
    protocols::common::{self, AnswerSchema, OfferedTools, SamplingFields},
};

/// The most replies to one request. With logprobs, each of the top alternatives counts as another reply.
pub const MAX_CHOICES: usize = 128;

/// Reads the sampling and stopping parameters. `limit` is the route's name for `max_tokens`.
pub fn settings(body: &JsonField, limit: &str, served: &ServedModel) -> Result<Settings> {
    let fields = SamplingFields::at_top(body);
    let mut settings = common::sampling(&fields, served)?;
    common::read_extensions(body, &mut settings)?;
    settings.max_tokens = common::max_tokens(&fields.limit(limit))?.or(served.defaults.settings.max_tokens);
    Ok(settings)
}

/// Reads `n`, for a request with this many prompts.
pub fn choices(body: &JsonField, prompts: usize, settings: &Settings) -> Result<usize> {
    let field = body.any(&["n", "n_cmpl"]);
    let each = settings.log_probabilities.unwrap_or(0) + 1;
    let choices = field.count(1..=MAX_CHOICES as i64)?.unwrap_or(1);
    body.get("best_of").only(choices.into())?;
    if prompts * choices * each > MAX_CHOICES {
        return Err(field.invalid(&format!(
            "times the prompts, and times one more than any top log-probabilities, must be at most {MAX_CHOICES}"
        )));
    }
    Ok(choices)
}

/// Reads a response format as a JSON Schema. Chat completions nest the schema one level down, under `wrapper`.
pub fn schema(format: &JsonField, wrapper: Option<&str>) -> Result<Option<AnswerSchema>> {
    if format.map()?.is_none() {
        return Ok(None);
    }
    let fields = wrapper.map_or(Ok(format.clone()), |key| format.object(key))?;
    let nested = fields.get("schema");
    let schema = match format.get("type").required_word(&["text", "json_object", "json_schema"])? {
        "text" => return Ok(None),
        "json_object" => format.get("schema").map()?.map_or(json!({"type": "object"}), |schema| schema.clone().into()),
        _ => nested.map()?.ok_or_else(|| nested.must_be("a JSON Schema"))?.clone().into(),
    };
    Ok(Some(AnswerSchema { schema, is_lenient: fields.get("strict").flag()? == Some(false) }))
}

/// Reads the reasoning effort and the template's variables, which chat completions and responses share. Clients also
/// switch thinking in the ways of OpenRouter, DeepSeek, Qwen and Ollama.
pub fn read_thinking(chat: &mut Chat, body: &JsonField, served: &ServedModel) -> Result<()> {
    let reasoning = body.peek("reasoning");
    let effort = body.get("reasoning_effort").or(reasoning.get("effort"));
    let level = effort.word(&["none", "minimal", "low", "medium", "high", "xhigh", "max"])?;
    let switch =
        body.any(&["enable_thinking", "think"]).or(reasoning.get("enabled")).or(body.peek("thinking").get("type"));
    let is_on = switch.read("true or false, or enabled or disabled", |value| match value.as_str() {
        Some(word) => matches!(word, "enabled" | "adaptive" | "disabled").then_some(word != "disabled"),
        None => value.as_bool(),
    })?;
    let field = if is_on.is_some() { &switch } else { &effort };
    let is_on_by_level = level.map(|level| !matches!(level, "none" | "minimal"));
    if let Some(is_on) = is_on.or(is_on_by_level) {
        let level_agrees = is_on_by_level.is_none_or(|by_level| by_level == is_on);
        if !level_agrees {
            effort.ignore();
        }
        common::set_thinking(chat, field, is_on, level.filter(|_| level_agrees), served);
    }
    common::read_template_variables(chat, body, field, served)
}

/// Gives a chat its tools, as `tool_choice` and `parallel_tool_calls` say.
pub fn offer_tools(chat: &mut Chat, body: &JsonField, offered: &OfferedTools, mut tools: Vec<Tool>) -> Result<()> {
    let field = body.get("tool_choice");
    let name_of = |tool: &JsonField| {
        let nested = Some(tool.any(&["function", "custom"])).filter(JsonField::is_set);
        let name = nested.as_ref().unwrap_or(tool).get("name").required_text()?;
        Ok(offered.model_name(name, tool.get("namespace").text()?))
    };
    let mode = |field: &JsonField| {
        Ok(match field.word(&["auto", "none", "required"])? {
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            _ => ToolChoice::Auto,
        })
    };
    let kind =
        field.value.is_object().then(|| field.get("type").required_word(&["function", "custom", "allowed_tools"]));
    chat.tool_choice = match kind.transpose()? {
        None => mode(&field)?,
        Some("allowed_tools") => {
            let allowed = Some(field.get("allowed_tools")).filter(JsonField::is_set).unwrap_or(field);
            let listed = allowed.get("tools").objects()?;
            let is_ours = |tool: &&JsonField| matches!(tool.value["type"].as_str(), None | Some("function" | "custom"));
            let names = listed.iter().filter(is_ours).map(name_of).collect::<Result<HashSet<_>>>()?;
            let namespaces = listed.iter().filter(|tool| tool.value["type"] == "namespace");
            let namespaces = namespaces.map(|tool| tool.get("name").required_text()).collect::<Result<HashSet<_>>>()?;
            let is_in_namespace =
                |name: &str| offered.called(name).namespace.is_some_and(|own| namespaces.contains(own.as_str()));
            tools.retain(|tool| names.contains(tool.name()) || is_in_namespace(tool.name()));
            mode(&allowed.get("mode"))?
        }
        Some(_) => ToolChoice::Named(name_of(&field)?),
    };
    chat.set_tools(tools);
    chat.single_tool_call = body.get("parallel_tool_calls").flag()? == Some(false);
    Ok(())
}
