//! Turns the input items of `/v1/responses` into messages.

use serde_json::{Value, json};

use crate::{
    error::Result,
    json::JsonField,
    protocols::common::{self, ContentPart, OfferedTools},
};

const TEXT_PARTS: [&str; 3] = ["input_text", "output_text", "text"];

/// The item with which Codex offers tools in the course of a conversation.
pub const MORE_TOOLS: &str = "additional_tools";

const ITEM_TYPES: [&str; 7] = [
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    MORE_TOOLS,
];

/// Adds an input item. Reasoning, text and tool calls are separate items in this API, but one message to a template.
pub fn add_item(item: &JsonField, tools: &OfferedTools, messages: &mut Vec<Value>) -> Result<()> {
    // The record of a hosted search has no results. What was found is in the answer after it.
    if item.value["type"] == "web_search_call" {
        common::ignore_hosted(item);
        return Ok(());
    }
    item.unsupported(&["images"], "put each image in `content`, as this API does")?;
    let kind = item.get("type").word(&ITEM_TYPES)?.unwrap_or("message");
    let role = match kind {
        MORE_TOOLS => return Ok(()),
        "message" => item.get("role").required_word(&["system", "developer", "user", "assistant"])?,
        "function_call_output" | "custom_tool_call_output" => "tool",
        _ => "assistant",
    };
    let role = if role == "developer" { "system" } else { role };
    // Templates take one system message at the start, and `instructions` may have made that already.
    let joins = messages
        .last()
        .is_some_and(|last| last["role"] == role && (role == "assistant" || (role == "system" && messages.len() == 1)));
    let mut message =
        messages.pop_if(|_| joins).unwrap_or_else(|| json!({"role": role, "content": "", "tool_calls": []}));
    match kind {
        "reasoning" => {
            let parts = |key: &str| item.get(key).parts(&["reasoning_text", "summary_text"]);
            let mut reasoning = parts("content")?;
            if reasoning.is_empty() {
                reasoning = parts("summary")?;
            }
            match &mut message["reasoning_content"] {
                Value::String(earlier) => {
                    for part in &reasoning {
                        earlier.extend(["\n", part]);
                    }
                }
                absent => *absent = reasoning.join("\n").into(),
            }
        }
        "function_call" | "custom_tool_call" => {
            let name = tools.model_name(item.get("name").required_text()?, item.get("namespace").text()?);
            let custom = (kind == "custom_tool_call").then(|| common::custom_arguments(item)).transpose()?;
            let arguments =
                custom.as_ref().map_or_else(|| item.get("arguments"), |custom| item.at(custom, item.path.clone()));
            let call = common::history_tool_call(item.get("call_id").text()?, &name, &arguments)?;
            if let Some(calls) = message["tool_calls"].as_array_mut() {
                calls.push(call);
            }
        }
        "function_call_output" | "custom_tool_call_output" => {
            message["tool_call_id"] = item.get("call_id").required_text()?.into();
            message["content"] = common::content(common::openai_parts(&item.get("output"), &TEXT_PARTS)?);
        }
        _ => append_content(&mut message["content"], common::openai_parts(&item.get("content"), &TEXT_PARTS)?),
    }
    messages.push(message);
    Ok(())
}

/// Adds an item's parts to those of earlier items. Texts are joined by a blank line.
///
/// The earlier content is not copied, since thousands of items may be added to it.
fn append_content(content: &mut Value, parts: Vec<ContentPart>) {
    if content == "" {
        *content = common::content(parts);
        return;
    }
    let mut all = match content.take() {
        Value::Array(earlier) => earlier,
        text => {
            let mut part = json!({"type": "text"});
            part["text"] = text;
            vec![part]
        }
    };
    for (index, part) in parts.into_iter().enumerate() {
        match (all.last_mut().and_then(|last| last.get_mut("text")), part) {
            (Some(Value::String(earlier)), ContentPart::Text(text)) => {
                earlier.extend([if index == 0 { "\n\n" } else { "\n" }, &text]);
            }
            (_, part) => all.push(part.into_json()),
        }
    }
    *content = Value::Array(all);
}
