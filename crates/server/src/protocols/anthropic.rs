//! Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`.

use serde_json::{Value, json};
use tokenmill::{Chat, Reply, Settings, StopReason, Token, ToolChoice};
use tokenmill_models::has_long_numbers;

use super::common::{self, ContentPart, SamplingFields};
use crate::{
    error::Result,
    ids::new_id,
    inference::{
        Caller, GenerateRequest, InferenceRequest, OutputPart, ProtocolWriter, ServedModel, arguments_object,
        ended_with_tool_calls,
    },
    json::{JsonField, JsonText, RawJson, merged},
};

pub fn messages(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let fields = SamplingFields::at_top(body);
    let mut settings = common::sampling(&fields, served)?;
    let limit = fields.limit("max_tokens");
    settings.max_tokens = Some(common::max_tokens(&limit)?.ok_or_else(|| limit.must_be("a whole number"))?);
    let mut prompts = vec![chat(body, &mut settings, served)?.into()];
    common::read_extensions(body, &mut settings)?;
    let schema = settings.json_schema.take().map(Into::into);
    let schema_field = common::read_structure(body, schema, "output_config.format", &mut settings)?;
    common::truncate_prompts(body, &mut prompts, &settings, served, caller)?;
    let hides_reasoning = body.get("thinking").get("display").word(&["summarized", "omitted"])? == Some("omitted");
    let message = json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "model": served.name});
    let message = common::mark_truncated(body, message);
    let arguments = RawJson::default();
    let writer = Box::new(MessageWriter { message, hides_reasoning, open: None, blocks: 0, arguments });
    let is_streaming = body.get("stream").is_on()?;
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts,
        settings,
        choices: 1,
        is_streaming,
        writer,
        prompt_field: "messages",
        schema_field,
    })))
}

pub fn count_tokens(body: &JsonField, served: &ServedModel, _caller: &Caller) -> Result<InferenceRequest> {
    let mut settings = Settings::default();
    let prompt = chat(body, &mut settings, served)?.into();
    let ids = served.model.tokenizer().encode_prompt_with(&prompt, &settings);
    let ids = ids.map_err(|error| body.get("messages").wrap_error(error))?;
    Ok(InferenceRequest::ready(&json!({"input_tokens": ids.len()})))
}

/// Parses the chat, and fills in the settings that affect its prompt.
fn chat(body: &JsonField, settings: &mut Settings, served: &ServedModel) -> Result<Chat> {
    let list = body.get("messages");
    common::check_chat_size(body, &list)?;
    let mut messages = Vec::new();
    for message in list.objects()? {
        add_message(&message, &mut messages)?;
    }
    let system = body.get("system").parts(&["text"])?;
    if system.iter().any(|part| !part.is_empty()) && !messages.is_empty() {
        messages.insert(
            0,
            json!({"role": "system", "content": common::content(system.into_iter().map(ContentPart::Text).collect())}),
        );
    }
    let mut chat = common::chat(&list, messages, served)?;
    chat.continues = chat.messages.last().is_some_and(|last| last.role() == "assistant");

    let tool = |tool: &JsonField| {
        tool.get("input_schema").map()?.ok_or_else(|| tool.get("input_schema").must_be("a JSON Schema"))?;
        let fields = ["name", "description", "input_schema", "strict"].map(|key| (key, tool.value[key].clone()));
        tokenmill::Tool::from_json(fields.into_iter().filter(|(_, value)| !value.is_null()).collect())
            .map_err(|error| tool.wrap_error(error))
    };
    // The other types are Anthropic's own tools, whose schemas only its models know.
    let is_function = |tool: &JsonField| tool.value["type"].as_str().is_none_or(|kind| kind == "custom");
    let (functions, hosted): (Vec<_>, Vec<_>) = body.get("tools").objects()?.into_iter().partition(is_function);
    hosted.iter().for_each(common::ignore_hosted);
    chat.set_tools(functions.iter().map(tool).collect::<Result<_>>()?);
    let choice = body.object("tool_choice")?;
    chat.single_tool_call = choice.get("disable_parallel_tool_use").is_on()?;
    let kind = choice.is_set().then(|| choice.get("type").required_word(&["auto", "any", "tool", "none"]));
    chat.tool_choice = match kind.transpose()? {
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.get("name").required_text()?.into()),
        Some("none") => ToolChoice::None,
        _ => ToolChoice::Auto,
    };

    // In this protocol, a model thinks only if it is asked to.
    let thinking = body.object("thinking")?;
    let output = body.object("output_config")?;
    let kind = thinking
        .is_set()
        .then(|| thinking.get("type").required_word(&["enabled", "disabled", "adaptive"]))
        .transpose()?;
    let is_on = kind == Some("enabled") || (kind == Some("adaptive") && !chat.continues);
    let effort = output.get("effort");
    common::set_thinking(&mut chat, &thinking, is_on, effort.text()?, served);
    if effort.is_set() && chat.think == Some(false) {
        effort.ignore();
    }
    common::read_template_variables(&mut chat, body, &thinking, served)?;
    settings.max_thinking_tokens = thinking.get("budget_tokens").count(1..=i64::MAX)?;
    let format = if output.get("format").is_set() { output.object("format")? } else { body.object("output_format")? };
    if format.is_set() {
        format.get("type").required_word(&["json_schema"])?;
        let schema = format.get("schema");
        settings.json_schema = Some(schema.map()?.ok_or_else(|| schema.must_be("a JSON Schema"))?.clone().into());
    }
    Ok(chat)
}

/// Adds a message. The tool results in a user's message become `tool` messages of their own, before it.
fn add_message(message: &JsonField, messages: &mut Vec<Value>) -> Result<()> {
    message.unsupported(&["images"], "put each image in `content`, as this API does")?;
    let role = message.get("role").required_word(&["user", "assistant", "system"])?;
    let content = message.get("content");
    let mut parts = Vec::new();
    let mut reasoning_parts = Vec::new();
    let mut calls = Vec::new();
    let mut has_results = false;
    let blocks = match content.value {
        Value::Array(_) => content.objects()?,
        Value::String(plain) => {
            parts.push(ContentPart::Text(plain.clone()));
            Vec::new()
        }
        _ => return Err(content.must_be("a string or a list of blocks")),
    };
    for block in blocks {
        match (block.get("type").required_text()?, role) {
            ("text", _) => parts.push(ContentPart::Text(block.get("text").required_text()?.to_owned())),
            ("image", "user") => parts.push(common::anthropic_image(&block)?),
            ("document", "user") if block.value["source"]["type"] == "text" => {
                for part in [block.get("title"), block.get("context"), block.get("source").get("data")] {
                    parts.extend(part.text()?.map(|text| ContentPart::Text(text.to_owned())));
                }
            }
            ("thinking", "assistant") => reasoning_parts.push(block.get("thinking").required_text()?),
            // It is encrypted, and only the service that wrote it can read it.
            ("redacted_thinking", "assistant") => {}
            ("tool_use", "assistant") => calls.push(common::history_tool_call(
                block.get("id").text()?,
                block.get("name").required_text()?,
                &input(&block)?,
            )?),
            ("tool_result", "user") => {
                let mut result = tool_result(&block.get("content"))?;
                if block.get("is_error").is_on()? {
                    match result.first_mut() {
                        Some(ContentPart::Text(text)) => text.insert_str(0, "Error: "),
                        _ => result.insert(0, ContentPart::Text("Error: ".into())),
                    }
                }
                let id = block.get("tool_use_id").required_text()?;
                messages.push(json!({"role": "tool", "content": common::content(result), "tool_call_id": id}));
                has_results = true;
            }
            ("image" | "thinking" | "tool_use" | "tool_result", _) => {
                return Err(block.invalid(&format!("cannot be in a message of the {role}")));
            }
            _ => return Err(block.not_text()),
        }
    }
    if !has_results || !parts.iter().all(ContentPart::is_empty) {
        let reasoning = (!reasoning_parts.is_empty()).then(|| reasoning_parts.join("\n"));
        let content = common::content(parts);
        messages.push(json!({"role": role, "content": content, "reasoning_content": reasoning, "tool_calls": calls}));
    }
    Ok(())
}

/// The texts and images of a tool's result. Claude Code's search for tools answers with references to them.
fn tool_result(content: &JsonField) -> Result<Vec<ContentPart>> {
    if !content.value.is_array() {
        return Ok(content.parts(&[])?.into_iter().map(ContentPart::Text).collect());
    }
    let part = |block: &JsonField| match block.get("type").required_text()? {
        "text" => Ok(ContentPart::Text(block.get("text").required_text()?.to_owned())),
        "image" => common::anthropic_image(block),
        "tool_reference" => {
            Ok(ContentPart::Text(format!("The tool {} is available.", block.get("tool_name").required_text()?)))
        }
        _ => Err(block.not_text()),
    };
    content.objects()?.iter().map(part).collect()
}

/// The arguments of an earlier tool call. They are an object, unless the JSON parser has kept them as a string to
/// preserve the digits of long numbers.
fn input<'a>(call: &JsonField<'a>) -> Result<JsonField<'a>> {
    let input = call.get("input");
    if input.value.as_str().is_some_and(has_long_numbers) { Ok(input) } else { call.object("input") }
}

struct MessageWriter {
    message: Value,
    hides_reasoning: bool,
    /// The content block that is being streamed, as it began.
    open: Option<Value>,
    /// How many blocks have begun.
    blocks: usize,
    arguments: RawJson,
}

fn stop_fields(reply: &Reply) -> Value {
    let reason = match reply.stop_reason {
        _ if ended_with_tool_calls(reply) => "tool_use",
        _ if reply.stop_string.is_some() => "stop_sequence",
        StopReason::Stop => "end_turn",
        StopReason::Context => "model_context_window_exceeded",
        _ => "max_tokens",
    };
    json!({"stop_reason": reason, "stop_sequence": reply.stop_string})
}

/// In this protocol, tokens from the cache do not count as input.
fn usage(reply: &Reply) -> Value {
    let cached = reply.timings.cached_tokens;
    json!({
        "input_tokens": reply.prompt_ids.len() - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": reply.output_ids.len(),
    })
}

impl MessageWriter {
    fn block(&self, part: OutputPart) -> Option<Value> {
        Some(match part {
            OutputPart::Reasoning(text) => {
                json!({"type": "thinking", "thinking": if self.hides_reasoning { "" } else { text }, "signature": ""})
            }
            OutputPart::Text(text) => json!({"type": "text", "text": text}),
            OutputPart::Call(call) => json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}),
            OutputPart::Arguments(_) => return None,
        })
    }

    fn close(&mut self) -> Option<Value> {
        self.open.take().map(|_| json!({"type": "content_block_stop", "index": self.blocks - 1}))
    }
}

impl ProtocolWriter for MessageWriter {
    fn begin(&mut self, replies: &[&Reply]) -> Vec<Value> {
        let rest = json!({"content": [], "stop_reason": null, "stop_sequence": null, "usage": usage(replies[0])});
        vec![json!({"type": "message_start", "message": merged(self.message.clone(), rest)})]
    }

    fn token(&mut self, _choice: usize, token: &Token, _reply: &Reply) -> Vec<Value> {
        let mut events = Vec::new();
        for part in OutputPart::of_token(token) {
            let (empty, delta) = match part {
                OutputPart::Reasoning(_) if self.hides_reasoning => (part, None),
                OutputPart::Reasoning(text) => {
                    (OutputPart::Reasoning(""), Some(json!({"type": "thinking_delta", "thinking": text})))
                }
                OutputPart::Text(text) => (OutputPart::Text(""), Some(json!({"type": "text_delta", "text": text}))),
                OutputPart::Call(_) => (part, None),
                OutputPart::Arguments(text) => (part, Some(json!({"type": "input_json_delta", "partial_json": text}))),
            };
            if let Some(block) = self.block(empty).filter(|block| Some(block) != self.open.as_ref()) {
                events.extend(self.close());
                events.push(json!({"type": "content_block_start", "index": self.blocks, "content_block": block}));
                self.open = Some(block);
                self.blocks += 1;
            }
            if let Some(delta) = delta {
                events.push(json!({"type": "content_block_delta", "index": self.blocks - 1, "delta": delta}));
            }
        }
        events
    }

    fn finish(&mut self, _choice: usize, reply: &Reply) -> Vec<Value> {
        let last = [
            json!({"type": "message_delta", "delta": stop_fields(reply), "usage": usage(reply)}),
            json!({"type": "message_stop"}),
        ];
        self.close().into_iter().chain(last).collect()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.arguments.serialize(value)
    }

    fn full_response(&mut self, replies: &[&Reply]) -> Value {
        let mut content: Vec<Value> = Vec::new();
        for part in OutputPart::of_reply(replies[0]) {
            match (part, content.last_mut()) {
                // A call that was cut short keeps its empty input.
                (OutputPart::Arguments(text), Some(call)) => {
                    call["input"] = arguments_object(text, &mut self.arguments).unwrap_or(json!({}))
                }
                _ => content.extend(self.block(part)),
            }
        }
        let message = merged(self.message.clone(), json!({"content": content, "usage": usage(replies[0])}));
        merged(message, stop_fields(replies[0]))
    }
}
