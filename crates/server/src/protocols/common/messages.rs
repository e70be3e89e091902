//! Parses chat messages, and the switches of a chat, into the form that chat templates take.

use std::ops::Range;

use serde_json::{Value, json};
use tokenmill::{Chat, Message};
use tokenmill_text::ChatSize;

use super::custom_arguments;
use crate::{error::Result, inference::ServedModel, json::JsonField};

/// A message's role as templates take it.
pub fn role<'a>(field: &JsonField<'a>) -> Result<&'a str> {
    let role = field.required_word(&["system", "developer", "user", "assistant", "tool"])?;
    Ok(if role == "developer" { "system" } else { role })
}

/// A tool call in an earlier assistant message, as templates take it.
pub fn history_tool_call(id: Option<&str>, name: &str, arguments: &JsonField) -> Result<Value> {
    arguments.read("a JSON object, or a string that holds one", |value| {
        (value.is_object() || value.is_string()).then_some(())
    })?;
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments.value}}))
}

/// The `tool_calls` of a message, as OpenAI and Ollama both write them.
pub fn history_tool_calls(list: &JsonField) -> Result<Value> {
    let call = |call: &JsonField| {
        if call.value["type"] == "custom" {
            let custom = call.object("custom")?;
            let arguments = custom_arguments(&custom)?;
            return history_tool_call(
                call.get("id").text()?,
                custom.get("name").required_text()?,
                &call.at(&arguments, custom.path.clone()),
            );
        }
        let function = call.object("function")?;
        history_tool_call(call.get("id").text()?, function.get("name").required_text()?, &function.get("arguments"))
    };
    list.objects()?.iter().map(call).collect()
}

/// Rejects a chat that is too large, before any of it is copied. `list` is the field with its messages.
pub fn check_chat_size(body: &JsonField, list: &JsonField) -> Result<()> {
    let count = list.value.as_array().map_or(0, Vec::len);
    ChatSize::check_messages(count).map_err(|error| list.wrap_error(error))?;
    let mut size = ChatSize::default();
    for field in [list.clone(), body.peek("system"), body.peek("tools"), body.peek("chat_template_kwargs")] {
        if field.is_set() {
            size.add(field.value).map_err(|error| field.wrap_error(error))?;
        }
    }
    Ok(())
}

/// Makes a chat of the messages that were read from `source`. Fields of theirs that are null are dropped.
pub fn chat(source: &JsonField, mut messages: Vec<Value>, served: &ServedModel) -> Result<Chat> {
    messages.retain_mut(|message| message["role"] != "system" || strip_billing_header(&mut message["content"]));
    if messages.is_empty() {
        return Err(source.must_be("a list of at least one message"));
    }
    served.defaults.add_system(&mut messages);
    let read = |mut message: Value| {
        if let Some(fields) = message.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        Message::from_json(message).map_err(|error| source.wrap_error(error))
    };
    Ok(Chat::new(messages.into_iter().map(read).collect::<Result<_>>()?))
}

/// Claude Code starts its system prompt with a line for Anthropic's billing, which changes with each request and would
/// defeat the prefix cache. Returns false if that was all of the content.
fn strip_billing_header(content: &mut Value) -> bool {
    match content {
        Value::Array(parts) => {
            parts.retain_mut(|part| part.get_mut("text").is_none_or(strip_billing_header));
            !parts.is_empty()
        }
        Value::String(text) => {
            let Some(line) = billing_header(text) else { return true };
            text.replace_range(line, "");
            !text.trim().is_empty()
        }
        _ => true,
    }
}

/// Where a text has the billing line, with the white space after it. A proxy may have put its own lines first, or joined the
/// next part to that line, so only its words of the form `key=value;` count.
fn billing_header(text: &str) -> Option<Range<usize>> {
    const NAME: &str = "x-anthropic-billing-header:";
    let start = text
        .find(NAME)
        .filter(|&start| text[..start].trim_end_matches(' ').chars().last().is_none_or(|last| last == '\n'))?;
    let line = text[start + NAME.len()..].lines().next().unwrap_or_default();
    let is_pair = |word: &&str| word.contains(['=', ';']) && !word.trim().contains(char::is_whitespace);
    let pairs: usize = line.split_inclusive(';').take_while(is_pair).map(str::len).sum();
    Some(start..text.len() - text[start + NAME.len() + pairs..].trim_start().len())
}

/// Switches thinking on or off as `field` asks. A `level` is passed to the template as `reasoning_effort`. For a model that
/// cannot think, the field is a hint.
pub fn set_thinking(chat: &mut Chat, field: &JsonField, is_on: bool, level: Option<&str>, served: &ServedModel) {
    let thinks = is_on && served.model.info().can_think;
    if is_on && !thinks {
        field.ignore();
    }
    chat.think = Some(thinks);
    chat.variables.extend(level.filter(|_| thinks).map(|level| ("reasoning_effort".into(), level.into())));
}

/// Reads `chat_template_kwargs`. `effort` is the route's own switch for thinking, which they must not contradict.
pub fn read_template_variables(
    chat: &mut Chat,
    body: &JsonField,
    effort: &JsonField,
    served: &ServedModel,
) -> Result<()> {
    let variables = body.get("chat_template_kwargs");
    chat.variables.extend(variables.map()?.into_iter().flatten().map(|(name, value)| (name.clone(), value.clone())));
    let switch = variables.get("enable_thinking");
    let Some(is_on) = switch.flag()? else { return Ok(()) };
    if effort.is_set() && served.model.info().can_think && chat.think == Some(!is_on) {
        return Err(effort.invalid("contradicts `chat_template_kwargs.enable_thinking`; drop one"));
    }
    set_thinking(chat, &switch, is_on, None, served);
    Ok(())
}
