//! Word timestamps, and live transcription. `tools/make_word_references.py` got the expected times from Transformers.

use serde_json::json;
use tokenmill::{Audio, Segment, SpeechSettings};

use crate::{
    speech::{JFK, clip, configured, samples, short, transcribe, words},
    *,
};

const TOLERANCE: f64 = 0.0401;

/// The segments' times are those that Transformers gives the tokens at their two ends.
pub fn assert_times_match_transformers(model: &Model) {
    let expected = &read_json(fixture("words.json"))["random"];
    let (ids, times) = (ids(&expected["ids"]), floats(&expected["times"]));
    let transcript = transcribe(model, clip(), &short(|settings| settings.word_timestamps = true));
    assert_eq!(transcript.output_ids, ids);
    assert!(!transcript.segments.is_empty());
    let mut first = 0;
    for Segment { start, end, text, ids: own, words, .. } in &transcript.segments {
        first += ids[first..].windows(own.len()).position(|window| window == own).unwrap();
        let expected = [times[first - 1], times[first + own.len() - 1]].map(f64::from);
        assert!(
            (start - expected[0]).abs() < TOLERANCE && (end - expected[1]).abs() < TOLERANCE,
            "{start} {end} {expected:?}"
        );
        assert_eq!(String::from_iter(words.iter().map(|word| word.text.as_str())).trim(), text);
        first += own.len();
    }
}

#[test]
fn the_times_of_a_tiny_whisper_match_transformers() {
    assert_times_match_transformers(&Model::load(tiny("whisper")).unwrap());
}

#[test]
fn a_model_without_alignment_heads_refuses_only_the_times() {
    let settings = short(|settings| settings.word_timestamps = true);
    for heads in [json!(null), json!([[2, 0]]), json!("all")] {
        let model = configured("whisper", &json!({"alignment_heads": heads})).load().unwrap();
        assert_refused(model.transcribe(clip(), &settings), &["alignment_heads"]);
        assert_eq!(transcribe(&model, clip(), &short(|_| ())).output_ids.len(), 24);
    }
    let qwen = Model::load(tiny("qwen3_asr")).unwrap();
    assert_refused(qwen.transcribe(clip(), &settings), &["use a Whisper"]);
    assert_refused(qwen.transcribe_live(clip(), &short(|_| ())), &["use a Whisper"]);
}

#[test]
fn a_live_transcription_of_nonsense_ends_and_never_goes_back() {
    let model = Model::load(tiny("whisper")).unwrap();
    let audio = Audio::from_samples(samples(tiny("qwen3_asr/audio.wav")).repeat(4), 16000).unwrap();
    let segments = model.transcribe_live(audio, &SpeechSettings::default().with_max_tokens(12)).unwrap();
    let times =
        Vec::from_iter(segments.flat_map(|segment| segment.unwrap().words).flat_map(|word| [word.start, word.end]));
    assert!(times.is_sorted() && times.last().is_some_and(|&last| last < 37.6), "{times:?}");

    let silence = Audio::from_samples(vec![0.0; 70 * 16000], 16000).unwrap();
    assert_eq!(model.transcribe_live(silence, &SpeechSettings::default()).unwrap().count(), 0);
    let cut = fs::read(tiny("qwen3_asr/audio.wav")).unwrap()[..60_044].to_vec();
    let last = model.transcribe_live(Audio::from_bytes(cut, "cut").unwrap(), &short(|_| ())).unwrap().last();
    assert_refused(last.unwrap(), &["truncated"]);
}

#[test]
#[ignore = "needs the hub and outside files"]
fn real_whispers_time_each_word_as_transformers_does() {
    for (name, expected) in read_json(fixture("words.json"))["real"].as_object().unwrap() {
        let expected: Vec<(String, f64, f64)> = serde_json::from_value(expected.clone()).unwrap();
        let model = Model::load(format!("openai/whisper-{name}")).unwrap();
        let settings = SpeechSettings::default().with_word_timestamps(true);
        let transcript = transcribe(&model, Audio::open(outside("jfk/plain.wav")).unwrap(), &settings);
        let found = Vec::from_iter(transcript.segments.into_iter().flat_map(|segment| segment.words));
        assert_eq!(found.len(), expected.len(), "{name}");
        for (word, (text, start, end)) in found.iter().zip(expected) {
            let is_close = (word.start - start).abs() < TOLERANCE && (word.end - end).abs() < TOLERANCE;
            assert!(word.text == text && is_close, "{name}: {word:?} against {text:?} from {start} to {end}");
        }
    }
}

#[test]
#[ignore = "needs the hub and outside files"]
fn so_does_whisper_base_for_95_percent_of_the_words_past_one_window() {
    let expected: Vec<(String, f64, f64)> =
        serde_json::from_value(read_json(fixture("words.json"))["long"].clone()).unwrap();
    let audio = Audio::from_samples(samples(outside("jfk/plain.wav")).repeat(4), 16000).unwrap();
    let settings = SpeechSettings::default().with_word_timestamps(true);
    let transcript = transcribe(&Model::load("openai/whisper-base").unwrap(), audio, &settings);
    let found = Vec::from_iter(transcript.segments.into_iter().flat_map(|segment| segment.words));
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().flat_map(|word| [word.start, word.end]).is_sorted(), "{found:?}");
    let close = found
        .iter()
        .zip(&expected)
        .filter(|(word, (_, start, end))| (word.start - start).abs() < TOLERANCE && (word.end - end).abs() < TOLERANCE);
    assert!(close.count() * 100 >= expected.len() * 95, "{found:?}");
}

#[test]
#[ignore = "needs the hub and outside files"]
fn a_live_transcription_has_every_word_once_across_windows_pauses_and_repeats() {
    let speech = samples(outside("jfk/plain.wav"));
    let audio = [&speech[..], &vec![0.0; 40 * 16000], &speech, &speech].concat();
    let model = Model::load("openai/whisper-base").unwrap();
    let segments =
        model.transcribe_live(Audio::from_samples(audio, 16000).unwrap(), &SpeechSettings::default()).unwrap();
    let found = Vec::from_iter(segments.flat_map(|segment| segment.unwrap().words));
    // With little audio after it, the model may hear the first "ask" in either way.
    let text = words(&String::from_iter(found.iter().map(|word| word.text.as_str()))).replace("asked", "ask");
    assert_eq!(text, format!(" {JFK} {JFK} {JFK}"));
    assert!((51.0..53.0).contains(&found[23].start), "{found:?}");
}
