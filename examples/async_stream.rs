//! Reads two replies at once in async code: `cargo run --release --features futures --example async_stream [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use futures_util::{StreamExt, future::try_join};
use tokenmill::{DEFAULT_MODEL, Model, Settings};

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

async fn answer(model: &Model, question: &str) -> tokenmill::Result<String> {
    let settings = Settings::default().with_temperature(0.0).with_max_tokens(30);
    let mut stream = model.generate(question, &settings)?.into_async();
    let mut text = String::new();
    while let Some(token) = stream.next().await {
        text += &token?.text;
    }
    Ok(text)
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(model)?;
    // Any runtime will do in place of this one.
    let (first, second) =
        pollster::block_on(try_join(answer(&model, "Name a city."), answer(&model, "Name a river.")))?;
    writeln!(out, "{first}\n{second}")?;
    Ok(())
}

#[test]
fn it_gives_what_the_blocking_calls_give() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let model = Model::load("tests/fixtures/tiny/llama").unwrap();
    let settings = Settings::default().with_temperature(0.0).with_max_tokens(30);
    let text = |question| model.generate(question, &settings).unwrap().finish().unwrap().text + "\n";
    assert_eq!(out, text("Name a city.") + &text("Name a river."));
}
