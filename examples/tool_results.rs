//! Gives a conversation the results of its tool calls: `cargo run --release --example tool_results [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use serde_json::json;
use tokenmill::{Chat, DEFAULT_MODEL, Model, Settings, Tool, ToolChoice};

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(model)?;
    let settings = Settings::default().with_max_tokens(200);
    let city = json!({"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"], "additionalProperties": false});
    let mut chat = Chat::default();
    chat.set_tools(vec![Tool::new("weather", "The weather", city)?]);
    // An agent would leave the choice to the model, and go on until no call is pending.
    chat.tool_choice = ToolChoice::Required;
    chat.single_tool_call = true;

    let mut conversation = model.conversation(chat);
    conversation.send("Rain in Oslo?", &settings)?.finish()?;
    let results = Vec::from_iter(conversation.pending_calls().iter().map(|call| format!("The {} is wet", call.name)));
    conversation.send_tool_results(&results, &settings)?.finish()?;
    for message in conversation.messages() {
        writeln!(out, "{message:?}")?;
    }
    Ok(())
}

#[test]
fn the_result_stands_between_the_two_answers() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    assert_eq!(Vec::from_iter(out.lines().map(|line| line.contains("is wet"))), [false, false, true, false], "{out}");
}
