//! Gives a chat to a Go template, in the types and the order that Ollama uses.

use serde_json::{Map, Value as Json};

use super::{
    Outcome,
    interpreter::Interpreter,
    parser::Program,
    value::{Field, Value},
};
use crate::template::{effort, thinking::ENABLE_THINKING};

/// A message, with the texts of those after it that have the same role.
struct Turn<'a> {
    role: &'a str,
    content: String,
    message: &'a Json,
}

/// `variables` are those that Transformers would give to a Jinja template.
pub(super) fn render(program: &Program, variables: &Map<String, Json>) -> Outcome<String> {
    let variable = |name: &str| variables.get(name).unwrap_or(&Json::Null);
    let mut turns = collate(items(variable("messages")))?;
    if program.uses("Thinking") {
        drop_earlier_thoughts(&mut turns);
    }

    // Ollama turns thinking on by default where the template has a place for it.
    let level = variable(effort::VARIABLE).as_str();
    let think = variable(ENABLE_THINKING).as_bool().or((level.is_some() || program.uses("Thinking")).then_some(true));
    let level = if think == Some(true) { level.unwrap_or("medium") } else { "" };
    let data = |fields: Vec<(&str, Value)>| {
        let thinking = [
            ("Think", Value::Bool(think == Some(true))),
            ("IsThinkSet", Value::Bool(think.is_some())),
            ("ThinkLevel", level.into()),
        ];
        Value::map(fields.into_iter().chain(thinking))
    };

    let mut interpreter = Interpreter::new(program);
    if program.uses("Messages") {
        let system = Vec::from_iter(turns.iter().filter(|turn| turn.role == "system").map(|turn| &*turn.content));
        let fields = vec![
            ("System", system.join("\n\n").as_str().into()),
            ("Messages", Value::list(turns.iter().map(message))),
            ("Tools", Value::list(items(variable("tools")).iter().map(tool)).printed_as_json()),
            ("Response", "".into()),
        ];
        interpreter.run(&data(fields), false)?;
        return Ok(interpreter.output);
    }

    // An older template describes one exchange, and runs once for each.
    let exchanges = exchanges(&turns);
    for (index, &[system, prompt, response]) in exchanges.iter().enumerate() {
        let fields = vec![("System", system.into()), ("Prompt", prompt.into()), ("Response", response.into())];
        interpreter.run(&data(fields), index + 1 == exchanges.len())?;
        if !program.uses("Response") {
            interpreter.output += response;
        }
    }
    Ok(interpreter.output)
}

/// Joins messages of one role in a row, except for tool results and messages with calls.
fn collate(messages: &[Json]) -> Outcome<Vec<Turn<'_>>> {
    let mut turns: Vec<Turn> = Vec::new();
    for message in messages {
        if message["content"].is_array() {
            return Err("takes a message's content only as a text".into());
        }
        let role = text(&message["role"]);
        let content = text(&message["content"]);
        match turns.last_mut() {
            Some(last) if last.role == role && role != "tool" && message["tool_calls"].is_null() => {
                last.content.extend(["\n\n", content]);
            }
            _ => turns.push(Turn { role, content: content.to_owned(), message }),
        }
    }
    Ok(turns)
}

/// A client may send an answer back with the reasoning in its text. Ollama drops that once the user has spoken again.
fn drop_earlier_thoughts(turns: &mut [Turn]) {
    let last_question = turns.iter().rposition(|turn| turn.role == "user").unwrap_or(0);
    for turn in turns[..last_question].iter_mut().filter(|turn| turn.role == "assistant") {
        let thought = turn.content.trim_start().strip_prefix("<think>");
        if let Some((_, answer)) = thought.and_then(|thought| thought.split_once("</think>")) {
            turn.content = answer.trim_start().to_owned();
        }
    }
}

/// Groups turns as a system prompt, a prompt and a response, any of which may be empty.
fn exchanges<'a>(turns: &'a [Turn]) -> Vec<[&'a str; 3]> {
    let mut exchanges = Vec::new();
    let mut current = [None; 3];
    for turn in turns {
        let Some(slot) = ["system", "user", "assistant"].iter().position(|&role| role == turn.role) else { continue };
        if current[slot..].iter().any(Option::is_some) {
            exchanges.push(std::mem::take(&mut current));
        }
        current[slot] = Some(&*turn.content);
    }
    exchanges.push(current);
    exchanges.into_iter().map(|exchange| exchange.map(Option::unwrap_or_default)).collect()
}

fn items(json: &Json) -> &[Json] {
    json.as_array().map_or(&[], Vec::as_slice)
}

fn text(json: &Json) -> &str {
    json.as_str().unwrap_or_default()
}

fn field(name: &'static str, key: &'static str, value: impl Into<Value>) -> Field {
    Field { name, key, value: value.into(), is_optional: false }
}

fn optional(name: &'static str, key: &'static str, value: impl Into<Value>) -> Field {
    Field { is_optional: true, ..field(name, key, value) }
}

fn structure<const N: usize>(fields: [Field; N]) -> Value {
    Value::Struct(fields.into())
}

fn list(json: &Json) -> Value {
    Value::list(items(json).iter().map(Value::from))
}

fn message(Turn { role, content, message }: &Turn) -> Value {
    let thinking = ["reasoning_content", "reasoning", "thinking"].iter().find_map(|&key| message[key].as_str());
    structure([
        field("Role", "role", *role),
        field("Content", "content", content.as_str()),
        optional("Thinking", "thinking", thinking.unwrap_or_default()),
        optional("Images", "images", Value::list([])),
        optional("ToolCalls", "tool_calls", Value::list(items(&message["tool_calls"]).iter().zip(0..).map(tool_call))),
        optional("ToolName", "tool_name", if *role == "tool" { text(&message["name"]) } else { "" }),
        optional("ToolCallID", "tool_call_id", text(&message["tool_call_id"])),
    ])
}

fn tool_call((call, index): (&Json, i64)) -> Value {
    let function = structure([
        optional("Index", "index", Value::Int(index)),
        field("Name", "name", text(&call["function"]["name"])),
        field("Arguments", "arguments", Value::from(&call["function"]["arguments"]).printed_as_json()),
    ]);
    structure([optional("ID", "id", text(&call["id"])), field("Function", "function", function)])
}

fn tool(tool: &Json) -> Value {
    let schema = &tool["function"]["parameters"];
    let parameters = structure([
        field("Type", "type", text(&schema["type"])),
        optional("Defs", "$defs", &schema["$defs"]),
        optional("Items", "items", &schema["items"]),
        optional("Required", "required", list(&schema["required"])),
        field("Properties", "properties", properties(schema).printed_as_json()),
    ]);
    let function = structure([
        field("Name", "name", text(&tool["function"]["name"])),
        field("Description", "description", text(&tool["function"]["description"])),
        field("Parameters", "parameters", parameters),
    ]);
    structure([field("Type", "type", "function"), field("Function", "function", function)])
}

fn properties(schema: &Json) -> Value {
    let listed = schema["properties"].as_object().into_iter().flatten();
    Value::map(listed.map(|(name, schema)| (name.as_str(), property(schema))))
}

/// Ollama keeps only these keywords of a parameter's schema.
fn property(schema: &Json) -> Value {
    let types =
        if let Some(only) = schema["type"].as_str() { Value::list([only.into()]) } else { list(&schema["type"]) };
    let printed = match types.items() {
        [] => String::new(),
        [only] => only.to_string(),
        _ => types.to_string(),
    };
    structure([
        optional("AnyOf", "anyOf", Value::list(items(&schema["anyOf"]).iter().map(property))),
        optional("Type", "type", types.printed_as(printed)),
        optional("Items", "items", &schema["items"]),
        optional("Description", "description", text(&schema["description"])),
        optional("Enum", "enum", list(&schema["enum"])),
        optional("Properties", "properties", properties(schema)),
        optional("Required", "required", list(&schema["required"])),
    ])
}
