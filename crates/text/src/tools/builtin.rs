//! The built-in tool prompt, for templates without tool support. It writes definitions, calls and results into ordinary
//! messages.

use serde_json::{Value, json};

use super::{Arguments, CallSyntax, Tool};

/// Rewrites a chat to use only ordinary messages, and describes the tools in the first.
pub(crate) fn inline_tools(messages: Vec<Value>, tools: &[Tool], has_system: bool) -> Vec<Value> {
    let mut plain: Vec<Value> = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        let content = message["content"].as_str().unwrap_or_default().to_owned();
        let is_result = message["role"] == "tool";
        if is_result {
            message = json!({"role": "user", "content": format!("<tool_response>\n{content}\n</tool_response>")});
        } else if let Some(Value::Array(calls)) =
            message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"))
        {
            let calls = calls.iter().map(|call| &call["function"]);
            let calls = calls
                .map(|call| format_call(call["name"].as_str().unwrap_or_default(), &call["arguments"].to_string()));
            let lines = Vec::from_iter([content].into_iter().filter(|text| !text.is_empty()).chain(calls));
            message["content"] = lines.join("\n").into();
        }
        // Results share one turn with each other and with the user's next words, since many templates want roles to
        // alternate.
        match plain.last_mut() {
            Some(last) if follows_result && message["role"] == "user" => {
                append(last, "\n", message["content"].as_str().unwrap_or_default())
            }
            _ => plain.push(message),
        }
        follows_result = is_result;
    }
    if !tools.is_empty() {
        add_instructions(&mut plain, &instructions(tools), has_system);
    }
    plain
}

/// Adds text to the system message if the template `has_system`, and otherwise to the user's first message.
pub(crate) fn add_instructions(messages: &mut Vec<Value>, instructions: &str, has_system: bool) {
    match messages.first_mut() {
        Some(first) if first["role"] == "system" || first["role"] == "developer" => append(first, "\n\n", instructions),
        Some(first) if !has_system && first["role"] == "user" => {
            first["content"] = format!("{instructions}\n\n{}", first["content"].as_str().unwrap_or_default()).into();
        }
        _ => messages.insert(0, json!({"role": if has_system { "system" } else { "user" }, "content": instructions})),
    }
}

fn append(message: &mut Value, gap: &str, more: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([gap, more]);
    }
}

fn format_call(name: &str, arguments: &str) -> String {
    let CallSyntax { open, arguments: form, close, .. } = CallSyntax::built_in();
    let lead = if let Arguments::Json(lead) = &form { lead } else { "" };
    format!("{open}{name}{lead}{arguments}{close}")
}

fn instructions(tools: &[Tool]) -> String {
    let list: String = tools.iter().map(|tool| format!("{}\n", tool.0["function"])).collect();
    format!(
        "You have these tools:\n<tools>\n{list}</tools>\n\nWhen one of them can help, call it in this form, and wait for \
         its result, which comes inside <tool_response> tags:\n{}",
        format_call("NAME", "{\"PARAMETER\": VALUE}")
    )
}
