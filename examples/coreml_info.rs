//! Prints what a Core ML bundle was converted for: `cargo run --release --example coreml_info BUNDLE`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{CoreMlInfo, Model};

fn main() -> Result<(), Box<dyn Error>> {
    run(&std::env::args().nth(1).ok_or("give the folder of an ANEMLL bundle")?, &mut stdout())
}

fn run(bundle: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let model = Model::load(bundle)?;
    let CoreMlInfo { context, batch_size, chunks, compute_units, .. } = model.info().coreml.ok_or("it is no bundle")?;
    writeln!(out, "context {context}, batch size {batch_size}, {chunks} chunks, compute units {compute_units:?}")?;
    Ok(())
}

#[test]
fn it_prints_what_the_bundle_was_converted_with() {
    let mut out = Vec::new();
    run("tests/fixtures/coreml/chunked", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    assert!(out.starts_with("context 96, batch size 8, 2 chunks"), "{out}");
}
