//! Adapts a chat's history to a template, so that the template accepts it and drops nothing. What a template needs is
//! found by probing.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
};

use serde_json::{Value, json};
use tokenmill_core::{Result, ensure, error};
use tokenmill_models::Placeholders;

use crate::{
    quoting::quoted,
    reasoning::ReasoningTags,
    tools::{CALL_ID, CallSyntax, MAX_NAME_BYTES, probes_in},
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

/// Moves reasoning into `thinking` blocks of the content, if the template reads it only from there.
pub(super) fn adapt_reasoning(messages: &mut [Value], tags: &ReasoningTags, render: Render) {
    let in_blocks = |message: &Value| {
        let reasoning = ["reasoning_content", "reasoning"].iter().find_map(|&key| message[key].as_str());
        let reasoning = reasoning.filter(|reasoning| message["role"] == "assistant" && !reasoning.is_empty())?;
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
    let has_reasoning = messages.iter().any(|message| in_blocks(message).is_some());
    if has_reasoning && in_blocks(&probe).is_some_and(is_shown) && !is_shown(probe) {
        for message in messages {
            if let Some(adapted) = in_blocks(message) {
                *message = adapted;
            }
        }
    }
}

/// Edits to make to the prompt after rendering. A random placeholder marks their places in the messages, so no message
/// can forge one.
#[derive(Default)]
pub(super) struct Splices {
    placeholder: String,
    /// What starts a call.
    tag: String,
    /// The assistant's texts that precede calls. A placeholder in the name of such a call holds the index of its text.
    leads: Vec<String>,
}

impl Splices {
    /// Removes the placeholders, and inserts the texts after passing them through `escape_special`.
    pub fn apply(self, text: String, escape_special: impl Fn(&str) -> String) -> String {
        if self.placeholder.is_empty() {
            return text;
        }
        let mut result = String::new();
        let mut leads = self.leads;
        for (place, piece) in text.split(&self.placeholder).enumerate() {
            if place % 2 == 0 {
                result += piece;
            } else if let Some(lead) = piece.parse().ok().and_then(|index: usize| leads.get_mut(index))
                && !lead.is_empty()
            {
                result.insert_str(
                    result.rfind(&self.tag).unwrap_or(result.len()),
                    &escape_special(&std::mem::take(lead)),
                );
            }
        }
        result
    }
}

/// Adapts tool calls and results to a template with this native syntax. They must have been through
/// [`normalize_calls`].
pub(super) fn adapt_calls(messages: &mut Vec<Value>, syntax: &CallSyntax, render: Render) -> Splices {
    let render_round_trip = |id: &str, text: &str, more: &[Value]| {
        let result = json!({"role": "tool", "tool_call_id": id, "name": "f", "content": "Done"});
        render([&[new_message("user", "Go"), probe_call(id, text), result], more].concat())
    };
    if render_round_trip("call_of_another_length", "", &[]).is_none() {
        shorten_ids(messages);
    }
    // Some templates drop the text that comes with calls. Gemma 4's puts it after their results, and ends the turn
    // there.
    let keeps_lead = render_round_trip(CALL_ID, "probe_lead", &[])
        .is_some_and(|text| text.split_once("probe_value").is_some_and(|(before, _)| before.contains("probe_lead")));
    // Mistral's want an answer between a result and the user's next words. Without one, Gemma 4's leaves its turn open.
    let answer = new_message("assistant", "probe_answer");
    let next = new_message("user", "probe_next");
    let plain = render(vec![new_message("user", "Go"), answer.clone()]).unwrap_or_default();
    let ending = plain.split_once("probe_answer").map_or("", |(_, ending)| ending.trim());
    let ends_turn = |more: &[Value]| {
        let text = render_round_trip(CALL_ID, "", more).unwrap_or_default();
        let between = text.split_once("probe_value").and_then(|(_, rest)| rest.split_once("probe_next"));
        between.is_some_and(|(between, _)| between.contains(ending))
    };
    let wants_answer = !ends_turn(std::slice::from_ref(&next)) && ends_turn(&[answer, next]);

    let placeholder = format!("mark{:016x}", RandomState::new().hash_one(()));
    let mut leads = Vec::new();
    let mut follows_result = false;
    for mut message in std::mem::take(messages) {
        if wants_answer && follows_result && message["role"] != "tool" && message["role"] != "assistant" {
            // This message ends up empty, but templates refuse one that is empty when it is rendered.
            messages.push(new_message("assistant", &placeholder.repeat(2)));
        }
        follows_result = message["role"] == "tool";
        if !keeps_lead && message["tool_calls"].is_array() {
            let lead = content(&message).trim().to_owned();
            message["content"] = "".into();
            if syntax.tag().is_some() {
                let name = &mut message["tool_calls"][0]["function"]["name"];
                *name =
                    format!("{placeholder}{}{placeholder}{}", leads.len(), name.as_str().unwrap_or_default()).into();
                leads.push(lead);
            } else if !lead.is_empty() {
                // A call without a tag is recognised only at the start of a reply, so the text gets its own message.
                messages.push(new_message("assistant", &lead));
            }
        }
        messages.push(message);
    }
    Splices { placeholder, tag: syntax.trigger().to_owned(), leads }
}

/// Gives every call an id of the form of [`CALL_ID`]. They are numbered, so that a longer chat keeps the same ones.
fn shorten_ids(messages: &mut [Value]) {
    let mut ids = Vec::new();
    for (key, value) in messages.iter_mut().filter_map(Value::as_object_mut).flatten() {
        match (&**key, value) {
            ("tool_calls", Value::Array(calls)) => ids.extend(calls.iter_mut().filter_map(|call| call.get_mut("id"))),
            ("tool_call_id", id) => ids.push(id),
            _ => {}
        }
    }
    let fits = |id: &&str| id.len() == CALL_ID.len() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let kept: HashSet<String> = ids.iter().filter_map(|id| id.as_str().filter(fits).map(str::to_owned)).collect();
    let mut unused = (1..).map(|number| format!("call{number:05}")).filter(|id| !kept.contains(id));
    let mut renamed = HashMap::new();
    for id in ids.into_iter().filter(|id| id.as_str().is_some_and(|id| !kept.contains(id))) {
        *id = renamed.entry(id.to_string()).or_insert_with(|| unused.next()).clone().into();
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
