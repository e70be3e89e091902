//! Samples several replies in one batch, and cancels one: `cargo run --release --example batch [MODEL]`.

use tokenmill::{DEFAULT_MODEL, Model, Settings};

fn main() -> tokenmill::Result<()> {
    let model = Model::load(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL))?;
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
        println!("[{}] {}", reply.stop_reason, reply.text);
    }
    Ok(())
}
