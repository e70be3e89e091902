//! Turns the input items of `/v1/responses` into messages.

use serde_json::{Value, json};

use crate::{
    error::Result,
    json::JsonField,
    protocols::common::{self, OfferedTools},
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
            message["content"] = common::content(item.get("output").parts(&TEXT_PARTS)?);
        }
        _ => {
            let parts = item.get("content").parts(&TEXT_PARTS)?;
            // The earlier text is not copied, since thousands of items may be added to it.
            let mut earlier = match message["content"].take() {
                Value::String(text) => text,
                list => item.at(&list, item.path.clone()).parts(&["text"])?.join("\n"),
            };
            message["content"] = if earlier.is_empty() {
                common::content(parts)
            } else {
                earlier.extend(["\n\n", &parts.join("\n")]);
                earlier.into()
            };
        }
    }
    messages.push(message);
    Ok(())
}
