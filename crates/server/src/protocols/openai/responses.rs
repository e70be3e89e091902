//! Reads a request to `/v1/responses`. Nothing is stored, so each one brings its whole conversation.

use serde_json::{Value, json};

use super::{
    params::{read_chat_options, schema, settings},
    responses_output::ResponsesWriter,
};
use crate::{
    error::Result,
    ids::new_id,
    inference::{GenerateRequest, InferenceRequest, ServedModel},
    json::JsonField,
    protocols::common,
};

const TEXT_PARTS: [&str; 3] = ["input_text", "output_text", "text"];
const LOGPROBS: &str = "message.output_text.logprobs";

pub fn responses(body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    let remedy = "this server stores nothing, so send the whole conversation in `input`";
    body.unsupported(&["previous_response_id", "conversation", "prompt", "context_management"], remedy)?;
    let input = body.get("input");
    let text = body.object("text")?;
    let instructions = body.get("instructions").text()?;
    text.get("verbosity").only("medium".into())?;
    body.get("truncation").only("disabled".into())?;
    common::check_chat_size(body, &input)?;

    let mut messages = Vec::from_iter(instructions.map(|content| json!({"role": "system", "content": content})));
    match input.value {
        Value::String(content) => messages.push(json!({"role": "user", "content": content})),
        Value::Array(items) if !items.is_empty() => {
            for item in input.objects()? {
                add_item(&item, &mut messages)?;
            }
        }
        _ => return Err(input.must_be("a string, or a list of at least one item")),
    }
    let mut chat = common::chat(&input, messages)?;
    read_chat_options(&mut chat, body, &body.object("reasoning")?.get("effort"), served)?;

    let mut settings = settings(body, &["max_output_tokens"], served)?;
    settings.json_schema = schema(&text.get("format"), None)?;
    let top = body.get("top_logprobs").count(0..=20)?;
    let wants_logprobs = body.get("include").items()?.any(|item| *item.value == LOGPROBS) || top > Some(0);
    settings.log_probabilities = wants_logprobs.then(|| top.unwrap_or(0));

    let response = json!({
        "id": new_id("resp_"),
        "object": "response",
        "created_at": jiff::Timestamp::now().as_second(),
        "model": served.name,
        "error": null,
        "incomplete_details": null,
        "store": false,
        "parallel_tool_calls": !chat.single_tool_call,
    });
    // The response repeats these fields of the request.
    let defaults = [
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("text", json!({"format": {"type": "text"}})),
        ("metadata", json!({})),
    ];
    let others =
        ["instructions", "max_output_tokens", "temperature", "top_p", "reasoning"].map(|key| (key, Value::Null));
    let mut writer = Box::new(ResponsesWriter::new(response));
    for (key, default) in defaults.iter().chain(&others) {
        writer.repeat(key, Some(&body.value[key]).filter(|value| !value.is_null()).unwrap_or(default));
    }
    let is_streaming = body.get("stream").is_on()?;
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts: vec![chat.into()],
        settings,
        choices: 1,
        is_streaming,
        writer,
        prompt_field: "input",
        schema_field: "text.format",
    })))
}

/// Adds an input item. Reasoning, text and tool calls are separate items in this API, but one message to a template.
fn add_item(item: &JsonField, messages: &mut Vec<Value>) -> Result<()> {
    let kind =
        item.get("type").word(&["message", "reasoning", "function_call", "function_call_output"])?.unwrap_or("message");
    let role = match kind {
        "message" => item.get("role").required_word(&["system", "developer", "user", "assistant"])?,
        "function_call_output" => "tool",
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
        "function_call" => {
            let call = common::history_tool_call(
                item.get("call_id").text()?,
                item.get("name").required_text()?,
                &item.get("arguments"),
            )?;
            if let Some(calls) = message["tool_calls"].as_array_mut() {
                calls.push(call);
            }
        }
        "function_call_output" => {
            message["tool_call_id"] = item.get("call_id").required_text()?.into();
            message["content"] = common::content(item.get("output").parts(&TEXT_PARTS)?);
        }
        _ => {
            let parts = item.get("content").parts(&TEXT_PARTS)?;
            // The earlier text is not copied, since thousands of items may be added to it.
            let mut earlier = match message["content"].take() {
                Value::String(text) => text,
                list => JsonField { value: &list, path: item.path.clone() }.parts(&["text"])?.join("\n"),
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
