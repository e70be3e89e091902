//! Gives a template the text parts of a message as a list, if it takes one. Other templates get them joined.

use serde_json::{Value, json};

use super::history::Render;
use crate::{
    chat::{PARTS, join_parts},
    tools::probes_in,
};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

fn as_list(parts: &[String]) -> Value {
    parts.iter().map(|text| json!({"type": "text", "text": text})).collect()
}

/// Removes the parts from a message. They are returned only if its content has not been rewritten since.
fn take_parts(message: &mut Value) -> Option<Vec<String>> {
    let parts: Vec<String> = serde_json::from_value(message.as_object_mut()?.shift_remove(PARTS)?).ok()?;
    (message["content"] == join_parts(&parts)).then_some(parts)
}

/// Whether a template shows a user's words only when they are a list of parts, as some multimodal ones do.
pub(super) fn needs_lists(render: Render) -> bool {
    let shows = |content: Value| {
        render(vec![json!({"role": "user", "content": content})]).is_some_and(|text| text.contains("probe_words"))
    };
    !shows("probe_words".into()) && shows(as_list(&["probe_words".into()]))
}

/// Makes each message's text a list of one part.
pub(super) fn wrap_in_lists(messages: &mut [Value]) {
    for message in messages {
        if let Some(text) = message["content"].as_str() {
            message["content"] = as_list(&[text.to_owned()]);
        }
    }
}

/// Gives each message's `content` the form that the template takes.
pub(super) fn adapt_parts(messages: &mut [Value], render: Render) {
    let parts = Vec::from_iter(messages.iter_mut().map(take_parts));
    for role in ROLES {
        let with_parts = (0..messages.len()).filter(|&index| messages[index]["role"] == role && parts[index].is_some());
        let with_parts = Vec::from_iter(with_parts);
        if !with_parts.is_empty() && takes_lists(messages, &with_parts, render) {
            for index in with_parts {
                messages[index]["content"] = as_list(parts[index].as_deref().unwrap_or_default());
            }
        }
    }
}

/// Whether the template shows every part of these messages when they are lists, and does not print the lists
/// themselves.
fn takes_lists(messages: &[Value], indices: &[usize], render: Render) -> bool {
    let outline = |content: &dyn Fn(&[String]) -> Value| {
        let mut messages = messages.to_vec();
        for &index in indices {
            messages[index]["content"] = content(&[2 * index, 2 * index + 1].map(|number| format!("probe_{number}_")));
        }
        let text = render(messages)?;
        Some((probes_in(&text), text.matches("type").count()))
    };
    let as_lists = outline(&as_list);
    as_lists.is_some() && as_lists == outline(&|parts| join_parts(parts).into())
}
