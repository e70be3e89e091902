//! Parses the request parameters that chat completions, completions and responses share.

use std::collections::HashSet;

use serde_json::{Value, json};
use tokenmill::{Chat, Settings, ToolChoice};

use crate::{error::Result, inference::ServedModel, json::JsonField, protocols::common};

/// The most replies to one request. With logprobs, each of the top alternatives counts as another reply.
pub const MAX_CHOICES: usize = 128;

/// Extensions of other servers. They are rejected, since ignoring them would mislead their users.
const FOREIGN: [&str; 14] = [
    "grammar",
    "json_schema",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "min_tokens",
    "stop_token_ids",
    "bad_words",
    "use_beam_search",
    "prompt_logprobs",
    "truncate_prompt_tokens",
    "chat_template",
];

/// Reads the sampling and stopping parameters. `limit` lists the route's names for `max_tokens`.
pub fn settings(body: &JsonField, limit: &[&str], served: &ServedModel) -> Result<Settings> {
    body.unsupported(&FOREIGN, "leave it out, and ask for JSON with a response format")?;
    body.unsupported(&["store", "background"], "this server keeps no requests, so set it to false")?;
    body.unsupported(&["moderation"], "leave it out")?;
    let mut settings = common::sampling(body, &body.get("stop"))?;
    common::read_extensions(body, &mut settings)?;
    settings.max_tokens = body.any(limit).count(1..=i64::MAX)?;
    let bias = body.get("logit_bias");
    let vocabulary = served.model.info().vocabulary;
    let mut biased = HashSet::new();
    for key in bias.map()?.into_iter().flat_map(|map| map.keys()) {
        let id = key.parse().ok().filter(|&id: &u32| (id as usize) < vocabulary);
        let id = id.ok_or_else(|| bias.invalid(&format!("must have token ids below {vocabulary} as its keys")))?;
        if !biased.insert(id) {
            return Err(bias.invalid(&format!("has two keys for the token id {id}; keep one")));
        }
        // A key may have any number of leading zeros, so an error shows the parsed id and not the key.
        let field = JsonField { value: &bias.value[key], path: format!("logit_bias.{id}") };
        settings.logit_bias.extend(field.number(-100.0..=100.0)?.map(|bias| (id, bias)));
    }
    Ok(settings)
}

/// Reads `n`, for a request with this many prompts.
pub fn choices(body: &JsonField, prompts: usize, settings: &Settings) -> Result<usize> {
    let field = body.get("n");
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
pub fn schema(format: &JsonField, wrapper: Option<&str>) -> Result<Option<Value>> {
    if format.map()?.is_none() {
        return Ok(None);
    }
    let schema = wrapper.map_or(Ok(format.clone()), |key| format.object(key))?.get("schema");
    Ok(match format.get("type").required_word(&["text", "json_object", "json_schema"])? {
        "text" => None,
        "json_object" => {
            Some(format.get("schema").map()?.map_or(json!({"type": "object"}), |schema| schema.clone().into()))
        }
        _ => Some(schema.map()?.ok_or_else(|| schema.must_be("a JSON Schema"))?.clone().into()),
    })
}

/// Reads the tools, the reasoning effort and the template's variables, which chat completions and responses share.
pub fn read_chat_options(chat: &mut Chat, body: &JsonField, effort: &JsonField, served: &ServedModel) -> Result<()> {
    read_tools(chat, body)?;
    if let Some(level) = effort.word(&["none", "minimal", "low", "medium", "high", "xhigh", "max"])? {
        common::set_thinking(chat, effort, !matches!(level, "none" | "minimal"), Some(level), served)?;
    }
    let variables = body.get("chat_template_kwargs");
    chat.variables.extend(variables.map()?.into_iter().flatten().map(|(name, value)| (name.clone(), value.clone())));
    match variables.get("enable_thinking").flag()? {
        Some(is_on) if chat.think == Some(!is_on) => {
            Err(effort.invalid("contradicts `chat_template_kwargs.enable_thinking`; drop one"))
        }
        Some(is_on) => common::set_thinking(chat, &variables.get("enable_thinking"), is_on, None, served),
        None => Ok(()),
    }
}

/// Reads `tools`, `tool_choice` and `parallel_tool_calls`.
fn read_tools(chat: &mut Chat, body: &JsonField) -> Result<()> {
    let mut tools = common::tools(&body.get("tools"))?;
    let field = body.get("tool_choice");
    let name_of = |tool: &JsonField| {
        let function = if tool.get("function").is_set() { tool.get("function") } else { tool.clone() };
        function.get("name").required_text().map(str::to_owned)
    };
    let mode = |field: &JsonField| {
        Ok(match field.word(&["auto", "none", "required"])? {
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            _ => ToolChoice::Auto,
        })
    };
    let kind = field.value.is_object().then(|| field.get("type").required_word(&["function", "allowed_tools"]));
    chat.tool_choice = match kind.transpose()? {
        None => mode(&field)?,
        Some("function") => ToolChoice::Named(name_of(&field)?),
        Some(_) => {
            let allowed = Some(field.get("allowed_tools")).filter(JsonField::is_set).unwrap_or(field);
            let names = allowed.get("tools").objects()?.iter().map(name_of).collect::<Result<HashSet<_>>>()?;
            tools.retain(|tool| names.contains(tool.name()));
            mode(&allowed.get("mode"))?
        }
    };
    chat.set_tools(tools);
    chat.single_tool_call = body.get("parallel_tool_calls").flag()? == Some(false);
    Ok(())
}
