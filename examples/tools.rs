//! Has a model call a tool, and then answer in JSON: `cargo run --release --example tools [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use serde_json::json;
use tokenmill::{Chat, DEFAULT_MODEL, Message, Model, Settings, Tool, ToolChoice};

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(model)?;
    let mut settings = Settings::default();
    settings.max_tokens = Some(200);

    let mut chat = Chat::new(vec![Message::user("Is it raining in Oslo?")]);
    let city = json!({"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"], "additionalProperties": false});
    chat.set_tools(vec![Tool::new("weather", "Today's weather in a city", city)?]);
    chat.tool_choice = ToolChoice::Required;
    chat.single_tool_call = true;
    let reply = model.generate(chat.clone(), &settings)?.finish()?;
    chat.messages.push(Message::from(&reply));
    for call in &reply.tool_calls {
        writeln!(out, "{}({})", call.name, call.arguments)?;
        chat.messages.push(Message::tool(call, "Heavy rain, 7 degrees"));
    }

    chat.tool_choice = ToolChoice::None;
    let fields = json!({"raining": {"type": "boolean"}});
    settings.json_schema =
        Some(json!({"type": "object", "properties": fields, "required": ["raining"], "additionalProperties": false}));
    writeln!(out, "{}", model.generate(chat, &settings)?.finish()?.text)?;
    Ok(())
}

#[test]
fn it_calls_the_tool_and_answers_in_json() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let (call, answer) = out.split_once(")\n").unwrap();
    let parse = |text| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert!(parse(call.strip_prefix("weather(").unwrap())["city"].is_string(), "{out}");
    assert!(parse(answer)["raining"].is_boolean(), "{out}");
}
