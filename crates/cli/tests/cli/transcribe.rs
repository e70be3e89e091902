//! `tokenmill transcribe`, on the tiny models.

use std::fs;

use crate::*;

fn transcribe(args: &[&str], stdin: &[u8]) -> Ran {
    feed(tokenmill(&[&["transcribe", "-m", &tiny("qwen3_asr"), "--max-tokens", "24"], args].concat()), stdin)
}

#[test]
fn a_file_and_a_pipe_give_the_ids_of_transformers() {
    let golden: Value = serde_json::from_slice(&fs::read(tiny("qwen3_asr/golden.json")).unwrap()).unwrap();
    let path = tiny("qwen3_asr/audio.wav");
    let mut piped = fs::read(&path).unwrap();
    piped[40..44].fill(255);
    for ran in [transcribe(&[&path, "--format", "json"], b""), transcribe(&["-", "--json"], &piped)] {
        assert_eq!(ran.json()["output_ids"], golden["greedy_ids"]);
        assert_eq!(ran.json()["segments"][0]["text"], ran.json()["text"]);
    }
}

#[test]
fn subtitles_have_their_headers_and_times() {
    let cues = |format| transcribe(&[&tiny("qwen3_asr/audio.wav"), "--format", format], b"").text().to_owned();
    assert!(cues("srt").starts_with("1\n00:00:00,000 --> 00:00:09,37"));
    assert!(cues("VTT").starts_with("WEBVTT\n\n00:00:00.000 --> 00:00:09.37"));
}

#[test]
fn a_bad_file_is_reported_and_the_rest_are_done() {
    let [good, text] = ["qwen3_asr/audio.wav", "qwen3_asr/config.json"].map(tiny);
    let ran = transcribe(&["--json", "absent.wav", &good, &text, "-", &good], b"");
    assert_eq!((ran.code, ran.stdout.lines().count()), (Some(1), 2));
    for cause in ["cannot read absent.wav", "config.json is text", "stdin is empty"] {
        assert!(ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

#[test]
fn a_truncated_file_keeps_its_text_and_fails() {
    let ran = transcribe(&[], &fs::read(tiny("qwen3_asr/audio.wav")).unwrap()[..160_044]);
    assert!(ran.code == Some(1) && !ran.stdout.is_empty() && ran.stderr.contains("truncated at 5.00 s"));
}

#[test]
fn the_default_track_is_taken_unless_another_is_named() {
    let path = format!("{}/../audio/tests/fixtures/silent-first.mp4", env!("CARGO_MANIFEST_DIR"));
    let ids = |args: &[&str]| transcribe(&[&[&path, "--json"], args].concat(), b"").json()["output_ids"].take();
    assert_eq!(ids(&["--track", "0"]), Value::Array(Vec::new()));
    assert!(ids(&[]) == ids(&["--track", "1"]) && ids(&[]) != ids(&["--track", "0"]));
    transcribe(&[&path, "--track", "2"], b"").refused(2, "no sound track 2");
}

#[cfg(unix)]
#[test]
fn ctrl_c_prints_what_was_done_even_while_the_pipe_is_idle() {
    let mut child =
        tokenmill(&["transcribe", "-m", &tiny("qwen3_asr"), "--max-tokens", "24", "--json"]).spawn().unwrap();
    let mut wav = fs::read(tiny("qwen3_asr/audio.wav")).unwrap();
    wav[40..44].fill(255);
    // The program reads 30 seconds ahead, and a pipe holds two more. So this write ends after the clip is transcribed.
    wav.resize(44 + 36 * 32_000, 0);
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(&wav).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    let printed: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), printed["error"].as_str()), (Some(130), Some("interrupted")));
    assert_eq!(printed["output_ids"].as_array().unwrap().len(), 24);
    assert_eq!(printed["segments"][0]["text"], printed["text"]);
}

#[test]
fn a_wrong_call_is_refused() {
    let path = tiny("qwen3_asr/audio.wav");
    transcribe(&[&path, "--language", "Elvish"], b"").refused(2, "Elvish");
    transcribe(&[&path, "--translate"], b"").refused(2, "cannot translate");
    feed(tokenmill(&["transcribe", "-m", &tiny("llama"), &path]), "").refused(2, "takes no audio");
    for command in [&["run", "Hi"][..], &["bench"], &["chat"]] {
        feed(tokenmill(&[command, &["-m", &tiny("whisper")]].concat()), "Hi").refused(2, "speech model");
    }
}
