//! Continues a conversation on its cache, then resets it: `cargo run --release --example conversation [MODEL]`.

use tokenmill::{Chat, DEFAULT_MODEL, Message, Model, Settings};

fn main() -> tokenmill::Result<()> {
    let model = Model::load(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL))?;
    let mut settings = Settings::default();
    settings.max_tokens = Some(60);

    let mut conversation = model.conversation(Chat::new(vec![Message::system("Answer in one sentence.")]));
    for question in ["What is the capital of France?", "Which river runs through it?"] {
        let reply = conversation.send(question, &settings)?.finish()?;
        println!("> {question}\n{} [{} tokens were cached]", reply.text, reply.timings.cached_tokens);
    }
    conversation.reset();
    println!("After a reset: {}", conversation.send("Which city did I ask about?", &settings)?.finish()?.text);
    Ok(())
}
