//! Anthropic's `/v1/messages`, and its count of tokens.

use serde_json::{Value, json};
use tokenmill::{Chat, Reply, Settings, StopReason, Token, ToolChoice, internal};
use tokenmill_models::has_long_numbers;

use super::{
    Field, JsonText, Result, Served,
    json_text::RawJson,
    work::{self, Job, Part, Work, Writer, awaits_results, merged, new_id},
};

pub fn messages(body: &Field, served: &Served) -> Result<Work> {
    let (mut settings, limit) = (work::sampling(body, &body.get("stop_sequences"))?, body.get("max_tokens"));
    settings.max_tokens = Some(limit.count(1..=i64::MAX)?.ok_or_else(|| limit.wrong("a whole number, 1 or more"))?);
    work::read_extensions(body, &mut settings)?;
    let prompts = vec![chat(body, &mut settings, served)?.into()];
    let hides_thought = body.get("thinking").get("display").word(&["summarized", "omitted"])? == Some("omitted");
    let message = json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "model": served.name});
    let arguments = RawJson::default();
    let writer = Box::new(MessageWriter { message, hides_thought, open: None, blocks: 0, arguments });
    let streams = body.get("stream").is_on()?;
    let (prompt_field, schema_field) = ("messages", "output_config.format");
    Ok(Work::Generate(Box::new(Job { prompts, settings, choices: 1, streams, writer, prompt_field, schema_field })))
}

pub fn count_tokens(body: &Field, served: &Served) -> Result<Work> {
    let mut settings = Settings::default();
    let prompt = internal::for_settings(chat(body, &mut settings, served)?.into(), &settings);
    let ids = served.model.tokenizer().encode_prompt(&prompt).map_err(|error| body.get("messages").blame(error))?;
    Ok(Work::done(&json!({"input_tokens": ids.len()})))
}

/// Also fills the settings that bear on the prompt.
fn chat(body: &Field, settings: &mut Settings, served: &Served) -> Result<Chat> {
    body.unsupported(&["container", "mcp_servers"], "offer functions in `tools`")?;
    let (list, mut messages) = (body.get("messages"), Vec::new());
    work::check_chat_size(body, &list)?;
    list.objects()?.iter().try_for_each(|message| add_message(message, &mut messages))?;
    let system = body.get("system").parts(&["text"])?;
    if system.iter().any(|part| !part.is_empty()) && !messages.is_empty() {
        messages.insert(0, json!({"role": "system", "content": work::content(system)}));
    }
    let mut chat = work::chat(&list, messages)?;
    chat.continues = chat.messages.last().is_some_and(|last| last.role() == "assistant");

    let tool = |tool: &Field| {
        tool.get("type").only("custom".into())?;
        tool.get("input_schema").map()?.ok_or_else(|| tool.get("input_schema").wrong("a JSON Schema"))?;
        let fields = ["name", "description", "input_schema", "strict"].map(|key| (key, tool.value[key].clone()));
        tokenmill::Tool::from_json(fields.into_iter().filter(|(_, value)| !value.is_null()).collect())
            .map_err(|error| tool.blame(error))
    };
    chat.set_tools(body.get("tools").objects()?.iter().map(tool).collect::<Result<_>>()?);
    let choice = body.object("tool_choice")?;
    chat.single_tool_call = choice.get("disable_parallel_tool_use").is_on()?;
    chat.tool_choice = match choice
        .is_set()
        .then(|| choice.get("type").required_word(&["auto", "any", "tool", "none"]))
        .transpose()?
    {
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.get("name").required_text()?.into()),
        Some("none") => ToolChoice::None,
        _ => ToolChoice::Auto,
    };

    // In this protocol, a model thinks only if it is asked to.
    let (thinking, output) = (body.object("thinking")?, body.object("output_config")?);
    let kind = thinking
        .is_set()
        .then(|| thinking.get("type").required_word(&["enabled", "disabled", "adaptive"]))
        .transpose()?;
    let is_on =
        kind == Some("enabled") || (kind == Some("adaptive") && served.model.info().can_think && !chat.continues);
    work::set_thinking(&mut chat, &thinking, is_on, output.get("effort").text()?, served)?;
    settings.max_thinking_tokens = thinking.get("budget_tokens").count(1..=i64::MAX)?;
    let format = if output.get("format").is_set() { output.object("format")? } else { body.object("output_format")? };
    if format.is_set() {
        format.get("type").required_word(&["json_schema"])?;
        settings.json_schema = Some(
            format.get("schema").map()?.ok_or_else(|| format.get("schema").wrong("a JSON Schema"))?.clone().into(),
        );
    }
    Ok(chat)
}

/// The results in a user's message become messages of their own, before it.
fn add_message(message: &Field, messages: &mut Vec<Value>) -> Result<()> {
    let (role, content) =
        (message.get("role").required_word(&["user", "assistant", "system"])?, message.get("content"));
    let mut texts = Vec::new();
    let mut thoughts = Vec::new();
    let mut calls = Vec::new();
    let mut has_results = false;
    let blocks = match content.value {
        Value::Array(_) => content.objects()?,
        Value::String(plain) => {
            texts.push(plain.clone());
            Vec::new()
        }
        _ => return Err(content.wrong("a string or a list of blocks")),
    };
    for block in blocks {
        match (block.get("type").required_text()?, role) {
            ("text", _) => texts.push(block.get("text").required_text()?.to_owned()),
            ("thinking", "assistant") => thoughts.push(block.get("thinking").required_text()?),
            // Only the service that sealed it could read it.
            ("redacted_thinking", "assistant") => {}
            ("tool_use", "assistant") => calls.push(work::past_call(
                block.get("id").text()?,
                block.get("name").required_text()?,
                &input(&block)?,
            )?),
            ("tool_result", "user") => {
                let mut result = block.get("content").parts(&["text"])?;
                if block.get("is_error").is_on()? {
                    result = vec![format!("Error: {}", result.join("\n"))];
                }
                let id = block.get("tool_use_id").required_text()?;
                messages.push(json!({"role": "tool", "content": work::content(result), "tool_call_id": id}));
                has_results = true;
            }
            ("thinking" | "tool_use" | "tool_result", _) => {
                return Err(block.refuse(&format!("cannot be in a message of the {role}")));
            }
            _ => return Err(block.not_text()),
        }
    }
    if !has_results || texts.iter().any(|text| !text.is_empty()) {
        let thought = (!thoughts.is_empty()).then(|| thoughts.join("\n"));
        let content = work::content(texts);
        messages.push(json!({"role": role, "content": content, "reasoning_content": thought, "tool_calls": calls}));
    }
    Ok(())
}

/// The arguments of a past call. They are an object, unless parsing the body has kept them as text for their digits.
fn input<'a>(call: &Field<'a>) -> Result<Field<'a>> {
    let input = call.get("input");
    if input.value.as_str().is_some_and(has_long_numbers) { Ok(input) } else { call.object("input") }
}

struct MessageWriter {
    message: Value,
    hides_thought: bool,
    /// The block that is being streamed, as it began, and how many have begun.
    open: Option<Value>,
    blocks: usize,
    arguments: RawJson,
}

fn ending(reply: &Reply) -> Value {
    let reason = match reply.stop_reason {
        _ if awaits_results(reply) => "tool_use",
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
    fn block(&self, part: Part) -> Option<Value> {
        Some(match part {
            Part::Thought(text) => {
                json!({"type": "thinking", "thinking": if self.hides_thought { "" } else { text }, "signature": ""})
            }
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Call(call) => json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}),
            Part::Arguments(_) => return None,
        })
    }

    fn close(&mut self) -> Option<Value> {
        self.open.take().map(|_| json!({"type": "content_block_stop", "index": self.blocks - 1}))
    }
}

impl Writer for MessageWriter {
    fn begin(&mut self, replies: &[&Reply]) -> Vec<Value> {
        let rest = json!({"content": [], "stop_reason": null, "stop_sequence": null, "usage": usage(replies[0])});
        vec![json!({"type": "message_start", "message": merged(self.message.clone(), rest)})]
    }

    fn token(&mut self, _choice: usize, token: &Token) -> Vec<Value> {
        let mut events = Vec::new();
        for part in Part::of_token(token) {
            let (empty, delta) = match part {
                Part::Thought(_) if self.hides_thought => (part, None),
                Part::Thought(text) => (Part::Thought(""), Some(json!({"type": "thinking_delta", "thinking": text}))),
                Part::Text(text) => (Part::Text(""), Some(json!({"type": "text_delta", "text": text}))),
                Part::Call(_) => (part, None),
                Part::Arguments(text) => (part, Some(json!({"type": "input_json_delta", "partial_json": text}))),
            };
            if let Some(block) = self.block(empty).filter(|block| Some(block) != self.open.as_ref()) {
                events.extend(self.close());
                events.push(json!({"type": "content_block_start", "index": self.blocks, "content_block": block}));
                (self.open, self.blocks) = (Some(block), self.blocks + 1);
            }
            events.extend(
                delta.map(|delta| json!({"type": "content_block_delta", "index": self.blocks - 1, "delta": delta})),
            );
        }
        events
    }

    fn finish(&mut self, _choice: usize, reply: &Reply) -> Vec<Value> {
        let last = [
            json!({"type": "message_delta", "delta": ending(reply), "usage": usage(reply)}),
            json!({"type": "message_stop"}),
        ];
        self.close().into_iter().chain(last).collect()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.arguments.serialize(value)
    }

    fn whole(&mut self, replies: &[&Reply]) -> Value {
        let mut content: Vec<Value> = Vec::new();
        for part in Part::of_reply(replies[0]) {
            match (part, content.last_mut()) {
                // A call that was cut short keeps its empty input.
                (Part::Arguments(text), Some(call)) => {
                    call["input"] = work::arguments_object(text, &mut self.arguments).unwrap_or(json!({}))
                }
                _ => content.extend(self.block(part)),
            }
        }
        merged(
            merged(self.message.clone(), json!({"content": content, "usage": usage(replies[0])})),
            ending(replies[0]),
        )
    }
}
