//! Samples several replies in one batch, and cancels one: `cargo run --release --example batch [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{DEFAULT_MODEL, Model, Settings};

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(model)?;
    let mut settings = Settings::default();
    (settings.temperature, settings.max_tokens) = (Some(0.8), Some(40));

    // Requests run from the moment they are made. Each gets the tokens that its seed would give it alone.
    let mut streams = Vec::new();
    for seed in 0..4 {
        settings.seed = Some(seed);
        streams.push(model.generate("Suggest a name for a bakery.", &settings)?);
    }
    streams[3].canceller().cancel();
    for stream in streams {
        let reply = stream.finish()?;
        writeln!(out, "[{}] {}", reply.stop_reason, reply.text)?;
    }
    Ok(())
}

#[test]
fn three_replies_finish() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    assert!(out.matches("[length] ").count() + out.matches("[stop] ").count() >= 3, "{out}");
}
