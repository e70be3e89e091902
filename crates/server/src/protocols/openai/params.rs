//! Parses the request parameters that chat completions, completions and responses share.

use std::collections::HashSet;

use serde_json::json;
use tokenmill::{Chat, Settings, Tool, ToolChoice};

use crate::{
    error::Result,
    inference::ServedModel,
    json::JsonField,
    protocols::common::{self, AnswerSchema, OfferedTools},
};

/// The most replies to one request. With logprobs, each of the top alternatives counts as another reply.
pub const MAX_CHOICES: usize = 128;

/// Reads the sampling and stopping parameters. `limit` is the route's field for `max_tokens`.
pub fn settings(body: &JsonField, limit: &JsonField, served: &ServedModel) -> Result<Settings> {
    let mut settings = common::sampling(body, &body.get("stop"), served)?;
    common::read_extensions(body, &mut settings)?;
    settings.max_tokens = common::max_tokens(limit)?;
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

/// Reads the reasoning effort and the template's variables, which chat completions and responses share.
pub fn read_thinking(chat: &mut Chat, body: &JsonField, effort: &JsonField, served: &ServedModel) -> Result<()> {
    if let Some(level) = effort.word(&["none", "minimal", "low", "medium", "high", "xhigh", "max"])? {
        common::set_thinking(chat, effort, !matches!(level, "none" | "minimal"), Some(level), served);
    }
    common::read_template_variables(chat, body, effort, served)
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
            tools.retain(|tool| names.contains(tool.name()));
            mode(&allowed.get("mode"))?
        }
        Some(_) => ToolChoice::Named(name_of(&field)?),
    };
    chat.set_tools(tools);
    chat.single_tool_call = body.get("parallel_tool_calls").flag()? == Some(false);
    Ok(())
}
