//! Streams one answer: `cargo run --release --example stream [MODEL]`.

use std::io::Write;

use tokenmill::{DEFAULT_MODEL, Model, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::load(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL))?;
    let info = model.info();
    eprintln!("{} with {} parameters, on {} kernels", info.family, info.parameters, info.kernels);

    let mut stream = model.generate("Why is the sky blue?", &Settings::default())?;
    for token in &mut stream {
        print!("{}", token?.text);
        std::io::stdout().flush()?;
    }
    let reply = stream.finish()?;
    println!("\n[{}, {:.1} tokens/s]", reply.stop_reason, reply.timings.decode_tokens_per_second());
    Ok(())
}
