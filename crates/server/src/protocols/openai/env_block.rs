//! Moves opencode's `<env>` block out of the system prompt, for a request that sets `move_env_block`.
//!
//! The block has the date and the working folder, and most templates put the tools after it. So each new day or folder
//! would have the tools' thousands of tokens computed again.

use serde_json::Value;

/// Moves the block, with the line that introduces it, to the start of the user's first message.
pub fn move_env_block(messages: &mut [Value]) {
    let Some(user) = messages.iter().position(|message| message["role"] == "user") else { return };
    let Some(block) = messages[..user].iter_mut().find_map(|message| take_block(&mut message["content"])) else {
        return;
    };
    match &mut messages[user]["content"] {
        Value::String(text) => text.insert_str(0, &format!("{block}\n\n")),
        Value::Array(parts) => parts.insert(0, serde_json::json!({"type": "text", "text": block})),
        _ => {}
    }
}

fn take_block(content: &mut Value) -> Option<String> {
    match content {
        Value::Array(parts) => parts.iter_mut().find_map(|part| take_block(part.get_mut("text")?)),
        Value::String(text) => {
            let opening = text.find("\n<env>\n")?;
            let end = opening + text[opening..].find("</env>")? + "</env>".len();
            let introduction = text[..opening].rfind('\n').filter(|_| text[..opening].ends_with(':'));
            let block: String = text.drain(introduction.unwrap_or(opening)..end).collect();
            Some(block.trim_start().to_owned())
        }
        _ => None,
    }
}
