//! Prints what is said in a file, as it is ready: `transcribe AUDIO [MODEL]`.

use std::{
    error::Error,
    io::{Write, stdout},
};

use tokenmill::{Audio, DEFAULT_SPEECH_MODEL, Model, SpeechSettings};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let audio = arguments.next().ok_or("give an audio file")?;
    run(&audio, arguments.next().as_deref().unwrap_or(DEFAULT_SPEECH_MODEL), &mut stdout())
}

fn run(audio: &str, model: &str, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let audio = Audio::open(audio)?;
    let mut transcription = Model::load(model)?.transcribe(audio, &SpeechSettings::default())?;
    for segment in &mut transcription {
        let segment = segment?;
        writeln!(out, "{:7.1} s  {}", segment.start, segment.text)?;
    }
    for warning in &transcription.so_far().warnings {
        eprintln!("warning: {warning}");
    }
    Ok(())
}

#[test]
fn it_prints_timed_segments() {
    let mut out = Vec::new();
    run("crates/audio/tests/fixtures/stereo.flac", "tests/fixtures/tiny/whisper", &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    assert!(out.split_once(" s  ").is_some_and(|(start, _)| start.trim().parse::<f64>().is_ok()), "{out}");
}
