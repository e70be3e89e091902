//! Feeds embeddings in place of tokens: `cargo run --release --example soft_prompt [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{DEFAULT_MODEL, Model};

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(model)?;
    let text = model.tokenizer().encode("The capital of France is")?;
    let mut session = model.session()?;
    for value in [0.0, 0.1] {
        // Real rows would come from prompt tuning, or from an encoder of your own.
        let four_rows = Vec::from_iter((0..4 * model.info().width).map(|at| value * (at as f32).sin()));
        session.reset();
        session.feed_embeddings(&four_rows)?;
        session.feed(&text)?;
        writeln!(out, "{:?}", &session.logits()?[..4])?;
    }
    Ok(())
}

#[test]
fn other_embeddings_give_other_logits() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let lines = Vec::from_iter(out.lines());
    assert_ne!(lines[0], lines[1]);
}
