//! Steers replies with a grammar and with a logits hook: `cargo run --release --example steering [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{DEFAULT_MODEL, Grammar, LoadOptions, Model, Settings};

fn main() -> Result<(), Box<dyn Error>> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL), &mut stdout())
}

fn run(model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load_with(model, &LoadOptions::default().with_context(256).with_threads(2))?;
    let settings = Settings::default().with_temperature(0.0).with_max_tokens(20);

    let grammar = settings.clone().with_grammar(Grammar::new(r#"root ::= ("Yes" | "No") ".""#)?);
    writeln!(out, "{}", model.generate("Is water wet?", &grammar)?.finish()?.text)?;

    let never_twice = settings.with_logits_hook(|tokens, logits| {
        for &token in tokens {
            logits[token as usize] = f32::NEG_INFINITY;
        }
    });
    let reply = model.generate("Say the word mill ten times.", &never_twice)?.finish()?;
    writeln!(out, "{:?}\n{}", reply.output_ids, reply.text)?;
    Ok(())
}

#[test]
fn the_grammar_holds_and_no_token_repeats() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let lines = Vec::from_iter(out.lines());
    let ids: Vec<u32> = serde_json::from_str(lines[1]).unwrap();
    assert!(["Yes.", "No."].contains(&lines[0]), "{out}");
    assert_eq!(std::collections::BTreeSet::from_iter(&ids).len(), 20);
}
