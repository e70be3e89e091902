//! Reads requests to `/api/chat` and `/api/generate`.

use serde_json::{Value, json};
use tokenmill::{Chat, Infill, Message, Prompt, Settings};
use tokenmill_text::follow_tokens;

use super::writer::{OllamaWriter, Route};
use crate::{
    error::{Overflow, Result},
    inference::{Caller, GenerateRequest, InferenceRequest, ServedModel},
    json::JsonField,
    protocols::{
        common::{self, ContentPart, OfferedTools, SamplingFields},
        openai,
    },
};

/// How far back Ollama's repeat penalty looks, unless the request or the model says.
const REPEAT_WINDOW: usize = 64;

/// Whether a request to either route has nothing to answer, and so only asks for its model to be loaded or unloaded.
pub fn is_empty(body: &JsonField) -> bool {
    ["messages", "prompt", "suffix"].iter().all(|key| !body.peek(key).is_used())
}

/// `/api/chat`.
pub fn chat(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let list = body.get("messages");
    common::check_chat_size(body, &list)?;
    let messages = list.objects()?.iter().map(message).collect::<Result<Vec<_>>>()?;
    if messages.is_empty() {
        return Ok(OllamaWriter::new(Route::Chat, body, served).loaded());
    }
    let mut chat = common::chat(&list, messages, served)?;
    chat.continues = chat.messages.len() > 1
        && chat.messages.last().is_some_and(|last| last.role() == "assistant" && !last.content().is_empty());
    let (offered, tools) = OfferedTools::read(&[body.get("tools")])?;
    openai::offer_tools(&mut chat, body, &offered, tools)?;
    generate_request(body, thinking(chat, body, served)?, Route::Chat, served, caller)
}

fn message(message: &JsonField) -> Result<Value> {
    let images = common::ollama_images(&message.get("images"))?.into_iter().map(ContentPart::Image);
    let text = ContentPart::Text(message.get("content").text()?.unwrap_or_default().to_owned());
    // Ollama takes a role in any letter case.
    let field = message.get("role");
    let lower_case = field.text()?.map(str::to_lowercase).into();
    let role = common::role(&field.at(&lower_case, field.path.clone()))?;
    Ok(json!({
        "role": role,
        "content": common::content(images.chain([text]).collect()),
        "reasoning_content": message.get("thinking").text()?.filter(|reasoning| !reasoning.is_empty()),
        "tool_calls": common::history_tool_calls(&message.get("tool_calls"))?,
        "name": message.get("tool_name").text()?,
        "tool_call_id": message.get("tool_call_id").text()?,
    }))
}

/// `/api/generate`.
pub fn generate(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    body.unsupported(&["width", "height", "steps"], "images can be read, but not made")?;
    let has_images = body.get("images").is_used();
    let text = body.get("prompt").text()?.unwrap_or_default();
    let is_raw = body.get("raw").is_on()?;
    // Token ids cannot carry an image, so a request that went on from them would be answered without it.
    let route = Route::Generate { returns_context: !is_raw && !has_images };
    let suffix = body.get("suffix");
    let prompt = if is_raw && (!text.is_empty() || suffix.is_used() || has_images) {
        body.unsupported(&["system", "suffix", "context", "images"], "a raw prompt has no template to put it in")?;
        Prompt::Raw(text.into())
    } else if suffix.is_used() {
        common::check_can_infill(&suffix, served)?;
        body.unsupported(&["system", "context", "images"], "leave it out when there is a `suffix`")?;
        Prompt::Infill(Infill::new(text, suffix.required_text()?))
    } else if text.is_empty() && !has_images {
        return Ok(OllamaWriter::new(route, body, served).loaded());
    } else {
        next_turn(body, text, served)?
    };
    generate_request(body, prompt, route, served, caller)
}

/// The user's text as a turn, after the tokens in `context` if there are any.
fn next_turn(body: &JsonField, text: &str, served: &ServedModel) -> Result<Prompt> {
    let tokenizer = served.model.tokenizer();
    let context = body.get("context");
    let earlier = common::token_ids(&context, served)?;
    if !served.model.info().has_chat_template {
        body.unsupported(&["system", "images"], "this model has no template to put it in")?;
        if earlier.is_empty() {
            return Ok(Prompt::Raw(text.into()));
        }
        let ids = tokenizer.encode_raw(text).map_err(|error| body.get("prompt").wrap_error(error))?;
        return Ok(Prompt::Ids([earlier, ids].concat()));
    }

    let default_system = served.defaults.system.as_deref().filter(|_| earlier.is_empty());
    let images = common::ollama_images(&body.get("images"))?;
    let user = |text: &str| images.iter().cloned().fold(Message::user(text), Message::with_image);
    let messages = match body.get("system").text()?.filter(|system| !system.is_empty()).or(default_system) {
        None => vec![user(text)],
        Some(system) if earlier.is_empty() => vec![Message::system(system), user(text)],
        Some(system) => {
            // Clients repeat the system prompt with each turn. A new one can no longer go to the start.
            let history = tokenizer.render(&Prompt::Ids(earlier.clone())).map_err(|error| context.wrap_error(error))?;
            vec![if history.contains(system.trim()) { user(text) } else { user(&format!("{system}\n\n{text}")) }]
        }
    };
    let mut chat = Chat::new(messages);
    follow_tokens(&mut chat, earlier);
    thinking(chat, body, served)
}

fn thinking(mut chat: Chat, body: &JsonField, served: &ServedModel) -> Result<Prompt> {
    let think = body.get("think");
    let is_level =
        |value: &Value| ["low", "medium", "high", "xhigh", "max"].iter().any(|level| value == level).then_some(true);
    if let Some(is_on) =
        think.read("true, false, low, medium, high, xhigh or max", |value| value.as_bool().or(is_level(value)))?
    {
        common::set_thinking(&mut chat, &think, is_on, think.value.as_str(), served);
    }
    common::read_template_variables(&mut chat, body, &think, served)?;
    Ok(chat.into())
}

/// Reads what `/api/chat` and `/api/generate` share: the options, the format and the streaming.
fn generate_request(
    body: &JsonField,
    mut prompt: Prompt,
    route: Route,
    served: &ServedModel,
    caller: &Caller,
) -> Result<InferenceRequest> {
    let fields = SamplingFields::in_options(body)?;
    let mut settings = common::sampling(&fields, served)?;
    let limit = fields.limit("num_predict");
    settings.max_tokens = common::max_tokens(&limit)?.or(served.defaults.settings.max_tokens);
    // Ollama's versions disagree on what 0 means.
    if settings.max_tokens == Some(0) {
        return Err(limit.must_be("1 or more, or -1 for no limit"));
    }
    settings.repeat_window =
        settings.repeat_window.or(served.model.info().default_repeat_window).or(Some(REPEAT_WINDOW));
    common::read_extensions(body, &mut settings)?;
    settings.log_probabilities = common::top_logprobs_wanted(body)?;
    let schema = body.get("format").read("\"json\" or a JSON Schema", |format| match format {
        Value::Object(_) => Some(Some(format.clone())),
        _ if format == "json" => Some(Some(json!({"type": "object"}))),
        _ => (format == "").then_some(None),
    })?;
    let schema_field = common::read_structure(body, schema.flatten().map(Into::into), "format", &mut settings)?;

    let prompt_field = if route == Route::Chat { "messages" } else { "prompt" };
    let window = body.object("options")?.get("num_ctx");
    let full_context = served.model.info().context;
    let context = window.count(0..=i64::MAX)?.filter(|&context| context > 0).unwrap_or(full_context);
    if context > full_context {
        window.ignore();
    }
    common::truncate_to(context, body, &mut prompt, &settings, served, caller)?;
    if context < full_context {
        let ids =
            served.model.encode_prompt(&prompt, &settings).map_err(|error| body.get(prompt_field).wrap_error(error))?;
        limit_to_context(&window, Overflow { tokens: ids.len(), context }, &mut settings)?;
    }

    let writer = Box::new(OllamaWriter::new(route, body, served));
    let is_streaming = body.get("stream").flag()?.unwrap_or(true);
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts: vec![prompt],
        settings,
        choices: 1,
        is_streaming,
        writer,
        prompt_field,
        schema_field,
    })))
}

/// Holds a request to the `num_ctx` in `window`, which is shorter than the model's context.
fn limit_to_context(window: &JsonField, lengths: Overflow, settings: &mut Settings) -> Result<()> {
    let Overflow { tokens, context } = lengths;
    if tokens >= context {
        let error = window
            .invalid(&format!("is {context}, but the prompt has {tokens} tokens; raise it, or shorten the prompt"));
        return Err(error.overflowing(lengths));
    }
    settings.max_tokens = Some(settings.max_tokens.unwrap_or(usize::MAX).min(context - tokens));
    Ok(())
}
