//! Streams one answer: `cargo run --release --example stream [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{DEFAULT_MODEL, Model, Settings};

const QUESTION: &str = "Why is the sky blue?";

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(model)?;
    let info = model.info();
    writeln!(out, "{} with {} parameters, on {} kernels", info.family, info.parameters, info.kernels)?;

    let mut stream = model.generate(QUESTION, &Settings::default())?;
    for token in &mut stream {
        write!(out, "{}", token?.text)?;
        out.flush()?;
    }
    let reply = stream.finish()?;
    writeln!(out, "\n[{}, {:.1} tokens/s]", reply.stop_reason, reply.timings.decode_tokens_per_second())?;
    Ok(())
}

#[test]
fn it_prints_the_whole_reply() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let reply = Model::load("tests/fixtures/tiny/llama").unwrap().generate(QUESTION, &Settings::default());
    let text = reply.unwrap().finish().unwrap().text;
    assert!(!text.is_empty() && out.contains(&format!("kernels\n{text}\n[")), "{out}");
}
