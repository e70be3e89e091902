//! Fits the order of a chat's turns to a template that wants a user to speak first, or the roles to alternate.

use serde_json::{Value, json};

use super::history::{Render, content, is_turn, new_message, probe_call, shows};
use crate::tools::CALL_ID;

/// Changes the messages only where the template would refuse them or drop some. No word is lost.
pub(super) fn adapt_turns(messages: &mut Vec<Value>, render: Render) {
    let is_silent = |message: &Value| {
        message["role"] == "assistant" && content(message).is_empty() && message.get("tool_calls").is_none()
    };
    let takes_silence =
        || render(vec![new_message("user", "Go"), new_message("assistant", ""), new_message("user", "Go")]).is_some();
    if messages.iter().any(is_silent) && !takes_silence() {
        for message in messages.iter_mut().filter(|message| is_silent(message)) {
            message["content"] = " ".into();
        }
    }
    adopt_stray_results(messages, render);
    add_missing_user(messages, render);
    merge_repeats(messages, "user", &["user", "user"], render);
    merge_repeats(messages, "assistant", &["user", "assistant", "assistant", "user"], render);
}

/// A client that trims its own history may leave a result without its call. If the template would drop that, it becomes
/// the user's words.
fn adopt_stray_results(messages: &mut [Value], render: Render) {
    let first_call = messages.iter().position(|message| message.get("tool_calls").is_some()).unwrap_or(messages.len());
    let strays = Vec::from_iter(messages[..first_call].iter_mut().filter(|message| message["role"] == "tool"));
    if !strays.is_empty() && !shows(&["user", "tool", "user"], render) {
        for stray in strays {
            *stray = new_message("user", content(stray));
        }
    }
}

fn add_missing_user(messages: &mut Vec<Value>, render: Render) {
    let has_user = messages.iter().any(|message| message["role"] == "user");
    let Some(first_turn) = messages.iter().position(is_turn) else {
        // The instructions are all that there is to answer.
        if let Some(last) = messages.last_mut().filter(|_| !shows(&["system"], render) && shows(&["user"], render)) {
            last["role"] = "user".into();
        }
        return;
    };
    let opening: &[&str] = if has_user { &["assistant", "user"] } else { &["assistant"] };
    // With tools, Llama 3's template takes any first message for the user's, and shows only its text.
    let shows_opening = || {
        shows(opening, render)
            && (messages[first_turn].get("tool_calls").is_none()
                || render(vec![probe_call(CALL_ID, "")]).is_some_and(|text| text.contains("probe_value")))
    };
    if messages[first_turn]["role"] != "user" && !shows_opening() && shows(&["user", "assistant", "user"], render) {
        messages.insert(first_turn, new_message("user", ""));
    }
}

/// Joins consecutive messages of one role, unless the template shows all of `example`.
fn merge_repeats(messages: &mut Vec<Value>, role: &str, example: &[&str], render: Render) {
    let is_repeat = |earlier: &Value, later: &Value| {
        earlier["role"] == role
            && later["role"] == role
            && earlier.get("tool_calls").is_none()
            && later.get("tool_calls").is_none()
    };
    if !messages.windows(2).any(|pair| is_repeat(&pair[0], &pair[1])) || shows(example, render) {
        return;
    }
    messages.dedup_by(|later, earlier| {
        let is_merged = is_repeat(earlier, later);
        if is_merged {
            for key in ["content", "reasoning_content"] {
                append(earlier, key, later[key].as_str().unwrap_or_default());
            }
        }
        is_merged
    });
}

/// Adds text to a field of a message, after a blank line.
fn append(message: &mut Value, key: &str, more: &str) {
    match message.get_mut(key) {
        _ if more.is_empty() => {}
        Some(Value::String(text)) if !text.is_empty() => text.extend(["\n\n", more]),
        _ => message[key] = json!(more),
    }
}
