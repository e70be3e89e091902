//! Asks a model with and without a LoRA adapter, in one batch: `cargo run --release --example lora MODEL ADAPTER`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{LoadOptions, Model, Settings};

fn main() -> Result<(), Box<dyn Error>> {
    match &Vec::from_iter(std::env::args())[..] {
        [_, model, adapter] => run(model, adapter, &mut stdout()),
        _ => Err("give a model and an adapter".into()),
    }
}

fn run(model: &str, adapter: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let adapted = Model::load_with(model, &LoadOptions::default().with_lora(adapter))?;
    let base = adapted.with_adapters(&[])?;
    let settings = Settings::default().with_temperature(0.0).with_max_tokens(30);
    for stream in [base.generate("Who are you?", &settings)?, adapted.generate("Who are you?", &settings)?] {
        writeln!(out, "{:?}", stream.finish()?.text)?;
    }
    Ok(())
}

#[test]
fn the_adapter_changes_the_answer() {
    let mut out = Vec::new();
    run("tests/fixtures/tiny/llama", "tests/fixtures/lora/plain", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let lines = Vec::from_iter(out.lines());
    assert_ne!(lines[0], lines[1]);
}
