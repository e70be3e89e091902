//! Continues a conversation on its cache, then resets it: `cargo run --release --example conversation [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{Chat, DEFAULT_MODEL, Message, Model, Settings};

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(model)?;
    let mut settings = Settings::default();
    settings.max_tokens = Some(60);

    let mut conversation = model.conversation(Chat::new(vec![Message::system("Answer in one sentence.")]));
    for question in ["What is the capital of France?", "Which river runs through it?"] {
        let reply = conversation.send(question, &settings)?.finish()?;
        writeln!(out, "> {question}\n{} [{} tokens were cached]", reply.text, reply.timings.cached_tokens)?;
    }
    conversation.reset();
    writeln!(out, "After a reset: {}", conversation.send("Which city did I ask about?", &settings)?.finish()?.text)?;
    Ok(())
}

#[test]
fn only_the_first_turn_finds_nothing_cached() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    assert_eq!(["were cached]", "[0 tokens", "After a reset"].map(|words| out.matches(words).count()), [2, 1, 1]);
}
