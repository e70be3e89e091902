//! Adapts a chat's history to a template, so that the template accepts it and drops nothing. What a template needs is
//! found by probing.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenmill_core::{Result, ensure, error};
use tokenmill_models::Placeholders;

use crate::{
    quoting::quoted,
    reasoning::ReasoningTags,
    tools::{CALL_ID, MAX_NAME_BYTES, probes_in},
};

/// Renders some messages with the template. It returns `None` if the template refuses them.
pub(super) type Render<'a> = &'a dyn Fn(Vec<Value>) -> Option<String>;

pub(super) fn new_message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

pub(super) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub(super) fn is_turn(message: &Value) -> bool {
    ["user", "assistant", "tool"].iter().any(|&role| message["role"] == role)
}

/// An assistant message with some text and one call, whose argument is `probe_value`.
pub(super) fn probe_call(id: &str, text: &str) -> Value {
    let call = json!({"id": id, "type": "function", "function": {"name": "f", "arguments": {"a": "probe_value"}}});
    json!({"role": "assistant", "content": text, "tool_calls": [call]})
}

/// Whether the template renders messages of these roles, and shows them all.
pub(super) fn shows(roles: &[&str], render: Render) -> bool {
    let probes = roles.iter().enumerate().map(|(index, role)| new_message(role, &format!("probe_{index}_")));
    render(probes.collect()).is_some_and(|text| probes_in(&text).len() == roles.len())
}

/// Renames, merges and moves system messages, only as far as is needed for the template to render them all.
///
/// Agents add instructions as they go. Moving those to the start would change the cached prefix each time, so in a chat
/// that `uses_tools`, those after the first answer stay where they are, as the user's words.
pub(super) fn adapt_system_messages(messages: &mut Vec<Value>, uses_tools: bool, render: Render) -> Result<()> {
    let are_shown = |messages: &[Value]| coverage(messages, render) == Coverage::RendersAll;
    if messages.iter().all(is_turn) || are_shown(messages) {
        return Ok(());
    }
    for message in messages.iter_mut().filter(|message| message["role"] == "developer") {
        message["role"] = "system".into();
    }
    if are_shown(messages) {
        return Ok(());
    }
    if uses_tools {
        let later = messages.iter_mut().skip_while(|message| message["role"] != "assistant");
        for message in later.filter(|message| message["role"] == "system") {
            message["role"] = "user".into();
        }
    }
    let mut instructions = Vec::from_iter(messages.extract_if(.., |message| message["role"] == "system"));
    let text = Vec::from_iter(instructions.iter().map(content).filter(|text| !text.is_empty())).join("\n\n");
    if let Some(first) = instructions.first_mut() {
        first["content"] = text.as_str().into();
        messages.insert(0, first.take());
        let refuses_system = || !shows(&["system", "user"], render) && shows(&["user"], render);
        if coverage(messages, render) == Coverage::Drops(0) || refuses_system() {
            messages.remove(0);
            match messages.first_mut().filter(|first| first["role"] == "user") {
                Some(first) => first["content"] = format!("{text}\n\n{}", content(first)).into(),
                None => messages.insert(0, new_message("user", &text)),
            }
        }
    }
    if let Coverage::Drops(index) = coverage(messages, render) {
        let role = quoted(messages[index]["role"].as_str().unwrap_or_default());
        return Err(error!(
            InvalidInput,
            "the chat template has no place for a message with the role {role:?}; use another role"
        ));
    }
    Ok(())
}

/// What a template does with the messages that are not turns, such as system messages.
#[derive(PartialEq)]
enum Coverage {
    RendersAll,
    /// It drops the message with this index, and perhaps later ones.
    Drops(usize),
    /// It fails to render.
    Refuses,
}

fn coverage(messages: &[Value], render: Render) -> Coverage {
    let probes = messages
        .iter()
        .enumerate()
        .filter(|(_, message)| message["role"] != "tool" && message["tool_calls"].is_null())
        .map(|(index, message)| json!({"role": message["role"], "content": format!("probe_{index}_")}));
    let Some(text) = render(probes.collect()) else { return Coverage::Refuses };
    let shown = probes_in(&text);
    let dropped = (0..messages.len()).find(|index| !is_turn(&messages[*index]) && !shown.contains(index));
    dropped.map_or(Coverage::RendersAll, Coverage::Drops)
}

fn reasoning_of(message: &Value) -> Option<&str> {
    let reasoning = ["reasoning_content", "reasoning"].iter().find_map(|&key| message[key].as_str());
    reasoning.filter(|reasoning| message["role"] == "assistant" && !reasoning.is_empty())
}

/// Puts earlier reasoning where the template reads it.
pub(super) fn adapt_reasoning(messages: &mut [Value], tags: &ReasoningTags, render: Render) {
    if messages.iter().any(|message| reasoning_of(message).is_some()) {
        copy_reasoning_to_field(messages, render);
        move_reasoning_to_blocks(messages, tags, render);
    }
}

/// Harmony's template and LFM2.5's read a message's `thinking`.
fn copy_reasoning_to_field(messages: &mut [Value], render: Render) {
    let reads = |field: &str| {
        let mut message = probe_call(CALL_ID, "");
        message[field] = "probe_thought".into();
        render(vec![new_message("user", "Go"), message]).is_some_and(|text| text.contains("probe_thought"))
    };
    if reads("thinking") && !reads("reasoning_content") {
        for message in messages {
            if let Some(reasoning) = reasoning_of(message) {
                message["thinking"] = reasoning.into();
            }
        }
    }
}

/// Ministral's template reads only the `thinking` blocks of a message's content.
fn move_reasoning_to_blocks(messages: &mut [Value], tags: &ReasoningTags, render: Render) {
    let in_blocks = |message: &Value| {
        let reasoning = reasoning_of(message)?;
        let mut message = message.clone();
        message["content"] =
            json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content(&message)}]);
        Some(message)
    };
    let is_shown = |message: Value| {
        let text = render(vec![new_message("user", "Go"), message]).unwrap_or_default();
        text.split_once("probe_thought").is_some_and(|(_, rest)| rest.trim_start().starts_with(tags.end))
    };
    let probe = json!({"role": "assistant", "content": "probe_answer", "reasoning_content": "probe_thought"});
    if in_blocks(&probe).is_some_and(is_shown) && !is_shown(probe) {
        for message in messages {
            if let Some(adapted) = in_blocks(message) {
                *message = adapted;
            }
        }
    }
}

/// Templates want arguments as objects, an id on each call, and the tool's name and that id on each result.
///
/// Numbers in the arguments that would lose digits are replaced by placeholders.
pub(super) fn normalize_calls(messages: &mut [Value], long_numbers: &mut Placeholders) -> Result<()> {
    check_calls(messages)?;
    let mut names = HashMap::new();
    let mut unanswered = Vec::new();
    for message in messages {
        if let Some(calls) = message.get_mut("tool_calls").and_then(Value::as_array_mut) {
            unanswered.clear();
            for call in calls {
                let arguments = &mut call["function"]["arguments"];
                match arguments.as_str().map(str::trim) {
                    Some(text) if !text.is_empty() => *arguments = long_numbers.parse(text).unwrap_or(text.into()),
                    None if !arguments.is_null() => {}
                    _ => *arguments = json!({}),
                }
                let id = given_id(&call["id"]).unwrap_or_else(|| format!("call{:05}", names.len() + 1));
                call["id"] = id.as_str().into();
                call["type"] = "function".into();
                names.insert(id.clone(), call["function"]["name"].clone());
                unanswered.push(id);
            }
            unanswered.reverse();
        } else if message["role"] == "tool" {
            let next = unanswered.pop();
            let Some(id) = given_id(&message["tool_call_id"]).or(next) else { continue };
            if let Some(name) = names.get(&id).filter(|_| message["name"].as_str().is_none_or(str::is_empty)) {
                message["name"] = name.clone();
            }
            message["tool_call_id"] = id.into();
        }
    }
    Ok(())
}

/// An empty id counts as none.
fn given_id(id: &Value) -> Option<String> {
    id.as_str().filter(|id| !id.is_empty()).map(str::to_owned)
}

/// For messages that are rendered verbatim: parses the arguments that were kept as text only to preserve long numbers.
pub(super) fn parse_exact_arguments(messages: &mut [Value], long_numbers: &mut Placeholders) {
    let calls = messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut()).flatten();
    for arguments in calls.filter_map(|call| call["function"].get_mut("arguments")) {
        if let Some(text) = arguments.as_str().filter(|text| tokenmill_models::has_long_numbers(text))
            && let Ok(parsed) = long_numbers.parse(text)
        {
            *arguments = parsed;
        }
    }
}

/// Refuses long tool names, since normalizing copies a name into any number of results.
fn check_calls(messages: &[Value]) -> Result<()> {
    for call in messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten() {
        let name = call["function"]["name"].as_str().unwrap_or_default();
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            InvalidInput,
            "a name in `tool_calls` is over the limit of {MAX_NAME_BYTES} bytes; give that of the tool"
        );
    }
    Ok(())
}
