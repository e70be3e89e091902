//! Picks each token itself, then forks and rewinds: `cargo run --release --example session [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{DEFAULT_MODEL, Model, Session};

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

/// Feeds the likeliest token eight times, and returns those tokens.
fn continue_greedily(session: &mut Session) -> tokenmill::Result<Vec<u32>> {
    let mut ids = Vec::new();
    for _ in 0..8 {
        let logits = session.logits()?;
        let (id, _) = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).unwrap_or((0, &0.0));
        session.feed(&[id])?;
        ids.push(id);
    }
    Ok(ids)
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(model)?;
    let tokenizer = model.tokenizer();
    let mut session = model.session()?;
    session.feed(&tokenizer.encode("The capital of France is")?)?;
    let after_prompt = session.position();

    let mut fork = session.fork();
    fork.feed(&tokenizer.encode_raw(" not")?)?;
    writeln!(out, "{:?}", tokenizer.decode(&continue_greedily(&mut session)?)?)?;
    writeln!(out, "{:?}", tokenizer.decode(&continue_greedily(&mut fork)?)?)?;

    session.rewind(after_prompt)?;
    writeln!(out, "{:?}", tokenizer.decode(&continue_greedily(&mut session)?)?)?;
    Ok(())
}

#[test]
fn the_fork_differs_and_the_rewind_repeats() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let lines = Vec::from_iter(out.lines());
    assert!(lines[0] != lines[1] && lines[0] == lines[2], "{out}");
}
