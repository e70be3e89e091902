//! Parses chat messages and tools into the form that chat templates take.

use serde_json::{Value, json};
use tokenmill::{Chat, Message, Tool};
use tokenmill_text::ChatSize;

use crate::{error::Result, inference::ServedModel, json::JsonField};

/// A message's content as templates take it: one text, or a list of several.
pub fn content(parts: Vec<String>) -> Value {
    match &parts[..] {
        [] => "".into(),
        [text] => text.as_str().into(),
        _ => parts.into_iter().map(|text| json!({"type": "text", "text": text})).collect(),
    }
}

pub fn tools(list: &JsonField) -> Result<Vec<Tool>> {
    list.items()?.map(|tool| Tool::from_json(tool.value.clone()).map_err(|error| tool.wrap_error(error))).collect()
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
    for field in [list.clone(), body.get("system"), body.get("tools"), body.get("chat_template_kwargs")] {
        if field.is_set() {
            size.add(field.value).map_err(|error| field.wrap_error(error))?;
        }
    }
    Ok(())
}

/// Makes a chat of the messages that were read from `source`. Fields of theirs that are null are dropped.
pub fn chat(source: &JsonField, messages: Vec<Value>) -> Result<Chat> {
    if messages.is_empty() {
        return Err(source.must_be("a list of at least one message"));
    }
    let read = |mut message: Value| {
        if let Some(fields) = message.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        Message::from_json(message).map_err(|error| source.wrap_error(error))
    };
    Ok(Chat::new(messages.into_iter().map(read).collect::<Result<_>>()?))
}

/// Switches thinking on or off as `field` asks. A `level` is passed to the template as `reasoning_effort`.
pub fn set_thinking(
    chat: &mut Chat,
    field: &JsonField,
    is_on: bool,
    level: Option<&str>,
    served: &ServedModel,
) -> Result<()> {
    if is_on && !served.model.info().can_think {
        return Err(field.invalid("asks for thinking, which this model cannot do; leave it out"));
    }
    chat.think = Some(is_on);
    chat.variables.extend(level.filter(|_| is_on).map(|level| ("reasoning_effort".into(), level.into())));
    Ok(())
}
