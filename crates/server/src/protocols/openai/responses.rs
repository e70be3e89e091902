//! Reads a request to `/v1/responses`.

use serde_json::{Value, json};
use tokenmill::Chat;

use super::{
    params::{offer_tools, read_thinking, schema, settings},
    responses_input::{MORE_TOOLS, add_item},
    responses_output::ResponsesWriter,
    stored_responses::{PendingStore, earlier_items, own_items},
};
use crate::{
    error::Result,
    ids::new_id,
    inference::{Caller, GenerateRequest, InferenceRequest, ServedModel},
    json::JsonField,
    protocols::common::{self, OfferedTools},
};

const LOGPROBS: &str = "message.output_text.logprobs";

pub fn responses(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    body.unsupported(&["prompt"], "this server keeps no prompt templates, so send `instructions`")?;
    let input = body.get("input");
    common::check_chat_size(body, &input)?;
    let previous = body.get("previous_response_id");
    let earlier = earlier_items(&previous, caller)?;
    let own = own_items(&input, caller)?;
    let lists = [body.at(&earlier, previous.path), body.at(&own, input.path)];
    let (chat, tools) = read_chat(body, &lists, served)?;

    let mut settings = settings(body, "max_output_tokens", served)?;
    let schema = schema(&body.object("text")?.get("format"), None)?;
    let schema_field = common::read_structure(body, schema, "text.format", &mut settings)?;
    settings.log_probabilities = top_logprobs_wanted(body)?;
    let parallel_tool_calls = !chat.single_tool_call;
    let mut prompts = vec![chat.into()];
    common::truncate_prompts(body, &mut prompts, &settings, served, caller)?;

    let store = PendingStore::new(&body.get("store"), [earlier, own], caller)?;
    let response = json!({
        "id": new_id("resp_"),
        "object": "response",
        "created_at": jiff::Timestamp::now().as_second(),
        "model": served.name,
        "error": null,
        "incomplete_details": null,
        "store": store.is_some(),
        "parallel_tool_calls": parallel_tool_calls,
    });
    let mut writer = Box::new(ResponsesWriter::new(common::mark_truncated(body, response), tools, store));
    repeat_fields(body, &mut writer);
    let is_streaming = body.get("stream").is_on()?;
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts,
        settings,
        choices: 1,
        is_streaming,
        writer,
        prompt_field: "input",
        schema_field,
    })))
}

/// `lists` has the items of earlier responses, and then the request's own.
fn read_chat(body: &JsonField, [earlier, own]: &[JsonField; 2], served: &ServedModel) -> Result<(Chat, OfferedTools)> {
    let items = [earlier.objects()?, own.objects()?].concat();
    let more_tools = items.iter().filter(|item| item.value["type"] == MORE_TOOLS).map(|item| item.get("tools"));
    let (offered, tools) = OfferedTools::read(&Vec::from_iter([body.get("tools")].into_iter().chain(more_tools)))?;

    // As at OpenAI, the instructions of an earlier response do not carry over.
    let instructions = body.get("instructions").text()?;
    let mut messages = Vec::from_iter(instructions.map(|content| json!({"role": "system", "content": content})));
    for item in &items {
        add_item(item, &offered, &mut messages)?;
    }
    let mut chat = common::chat(own, messages, served)?;
    offer_tools(&mut chat, body, &offered, tools)?;
    body.object("reasoning")?;
    read_thinking(&mut chat, body, served)?;
    Ok((chat, offered))
}

/// Reads `top_logprobs` and `include`. All else that can be included comes from hosted tools or encrypted reasoning.
fn top_logprobs_wanted(body: &JsonField) -> Result<Option<usize>> {
    let top = body.get("top_logprobs").count(0..=20)?;
    let (logprobs, others): (Vec<_>, Vec<_>) = body.get("include").items()?.partition(|item| *item.value == LOGPROBS);
    others.iter().for_each(JsonField::ignore);
    let is_on = body.get("logprobs").is_on()?;
    Ok((is_on || !logprobs.is_empty() || top > Some(0)).then(|| top.unwrap_or(0)))
}

/// The response repeats some fields of the request.
fn repeat_fields(body: &JsonField, writer: &mut ResponsesWriter) {
    let defaults = [
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("text", json!({"format": {"type": "text"}})),
        ("metadata", json!({})),
        ("truncation", json!("disabled")),
    ];
    let others = ["instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "previous_response_id"];
    for (key, default) in defaults.into_iter().chain(others.map(|key| (key, Value::Null))) {
        writer.repeat(key, Some(body.get(key)).filter(JsonField::is_set).map_or(&default, |field| field.value));
    }
}
