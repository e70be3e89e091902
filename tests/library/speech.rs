//! Transcripts against Transformers', and what becomes of awkward audio.

use serde_json::json;
use tokenmill::{Audio, ErrorKind, LoadOptions, Quant, SpeechSettings, Transcript};

use crate::*;

pub fn clip() -> Audio {
    Audio::open(tiny("qwen3_asr/audio.wav")).unwrap()
}

/// The samples of a mono WAV of 16 bits at 16 kHz.
pub fn samples(path: PathBuf) -> Vec<f32> {
    let bytes = fs::read(path).unwrap();
    let start = bytes.windows(4).position(|name| name == b"data").unwrap() + 8;
    bytes[start..].as_chunks().0.iter().map(|&bytes| f32::from(i16::from_le_bytes(bytes)) / 32768.0).collect()
}

pub fn short(change: impl FnOnce(&mut SpeechSettings)) -> SpeechSettings {
    with(|settings: &mut SpeechSettings| {
        (settings.max_tokens, settings.no_fallback) = (Some(24), true);
        change(settings);
    })
}

pub fn transcribe(model: &Model, audio: Audio, settings: &SpeechSettings) -> Transcript {
    model.transcribe(audio, settings).unwrap().finish().unwrap()
}

#[test]
fn qwen3_asr_gives_the_ids_of_transformers_in_every_form() {
    let golden = read_json(tiny("qwen3_asr/golden.json"));
    for path in [tiny("qwen3_asr"), tiny("qwen3_asr/thinker"), fixture("coreml/qwen3_asr")] {
        let model =
            Model::load_with(path, &with(|options: &mut LoadOptions| options.device = tokenmill::Device::Cpu)).unwrap();
        // The second utterance finds nothing left of the first.
        for _ in 0..2 {
            assert_eq!(transcribe(&model, clip(), &short(|_| ())).output_ids, ids(&golden["greedy_ids"]));
        }
    }
}

#[test]
fn a_bundle_that_reports_fewer_rows_gets_as_many_placeholders() {
    // This makes the encoder's `output_length` 3 lower.
    let lower = |text: &mut Vec<u8>| {
        let constant = r#"string("add_0_y_0"), val = int32("#;
        *text = String::from_utf8_lossy(text).replace(&format!("{constant}7"), &format!("{constant}-17")).into();
    };
    let copy = Copy(TempDir::new().unwrap())
        .add(&fixture("coreml/qwen3_asr"), Path::new(""), &|_| true)
        .edit("encoder.mlmodelc/model.mil", lower);
    let ids_of = |path| {
        let options = with(|options: &mut LoadOptions| options.device = tokenmill::Device::Cpu);
        transcribe(&Model::load_with(path, &options).unwrap(), clip(), &short(|_| ())).output_ids
    };
    let (found, usual) = (ids_of(copy.path("")), ids_of(fixture("coreml/qwen3_asr")));
    assert!(found.len() == usual.len() && found != usual, "{found:?}");
}

#[test]
fn qwen3_asr_reads_the_older_tokenizer_files() {
    let tokenizer = read_json(tiny("qwen3_asr/tokenizer.json"));
    let pair = |pair: &Value| format!("{} {}\r\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    let merges = String::from_iter(tokenizer["model"]["merges"].as_array().unwrap().iter().map(pair));
    let added =
        tokenizer["added_tokens"].as_array().unwrap().iter().map(|token| (token["id"].to_string(), token.clone()));
    let copy = Copy::of("qwen3_asr")
        .edit("vocab.json", |bytes| *bytes = tokenizer["model"]["vocab"].to_string().into())
        .edit("merges.txt", |bytes| *bytes = format!("#version: 0.2\r\n{merges}").into())
        .set("tokenizer_config.json", "tokenizer_class", "Qwen2Tokenizer".into())
        .set("tokenizer_config.json", "added_tokens_decoder", Value::Object(added.collect()));
    fs::remove_file(copy.path("tokenizer.json")).unwrap();
    let golden = read_json(tiny("qwen3_asr/golden.json"));
    assert_eq!(transcribe(&copy.load().unwrap(), clip(), &short(|_| ())).output_ids, ids(&golden["greedy_ids"]));
}

#[test]
fn a_core_ml_bundle_cannot_end_before_its_first_token() {
    // This makes <|im_end|> the likeliest token at every step.
    let bias = Vec::from_iter((0..512).map(|id| if id == 501 { "0x1p+6" } else { "0x0p+0" })).join(", ");
    let biased = format!(
        "tensor<fp16, [512]> bias = const()[name = string(\"bias\"), val = tensor<fp16, [512]>([{bias}])];\n\
         tensor<fp16, [1, 1, 512]> logits = linear(bias = bias,"
    );
    let edit = |text: &mut Vec<u8>| {
        let usual = "tensor<fp16, [1, 1, 512]> logits = linear(bias = linear_7_bias_0,";
        *text = String::from_utf8_lossy(text).replace(usual, &biased).into();
    };
    let copy = Copy(TempDir::new().unwrap())
        .add(&fixture("coreml/qwen3_asr"), Path::new(""), &|_| true)
        .edit("decoder_part2.mlmodelc/model.mil", edit);
    let model = Model::load_with(copy.0.path(), &LoadOptions::default().with_device(tokenmill::Device::Cpu)).unwrap();
    let first = ids(&read_json(tiny("qwen3_asr/golden.json"))["greedy_ids"])[0];
    assert_eq!(transcribe(&model, clip(), &short(|_| ())).output_ids, [first, 501]);
    let silence = Audio::from_samples(vec![0.0; 32000], 16000).unwrap();
    assert_eq!(transcribe(&model, silence, &short(|_| ())).text, "");
}

#[test]
fn whisper_reads_the_older_tokenizer_files_with_or_without_its_special_tokens() {
    let tokenizer = read_json(tiny("whisper/tokenizer.json"));
    let pair = |pair: &Value| format!("{} {}\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    let merges = String::from_iter(tokenizer["model"]["merges"].as_array().unwrap().iter().map(pair));
    let added = tokenizer["added_tokens"].as_array().unwrap().iter();
    let added = Value::from_iter(added.map(|token| (token["content"].as_str().unwrap(), token["id"].clone())));
    let settings = short(|settings| settings.prompt = Some("the miller and the river".into()));
    let expected = transcribe(&Model::load(tiny("whisper")).unwrap(), clip(), &settings);

    let copy = Copy::of("whisper")
        .edit("vocab.json", |bytes| *bytes = tokenizer["model"]["vocab"].to_string().into())
        .edit("merges.txt", |bytes| *bytes = merges.into())
        .edit("added_tokens.json", |bytes| *bytes = added.to_string().into());
    for file in ["tokenizer.json", "tokenizer_config.json", "added_tokens.json"] {
        fs::remove_file(copy.path(file)).unwrap();
        assert_eq!(transcribe(&copy.load().unwrap(), clip(), &settings), expected, "without {file}");
    }
}

#[test]
fn a_file_of_whisper_cpp_gives_the_text_of_its_folder() {
    let file = fixture("whisper_cpp/ggml-model.bin");
    // The file has no config, and only OpenAI's vocabularies have known symbols to suppress.
    let folder = configured("whisper", &json!({"suppress_tokens": [321, 326, 327, 328, 329, 330]}));
    let settings =
        short(|settings| (settings.language, settings.prompt) = (Some("en".into()), Some("the miller".into())));
    let model = Model::load(&file).unwrap();
    assert_eq!(model.info().format, "ggml");
    assert_eq!(transcribe(&model, clip(), &settings), transcribe(&folder.load().unwrap(), clip(), &settings));

    let bytes = fs::read(file).unwrap();
    for len in [60, 66_000, 70_000, bytes.len() - 1] {
        let cut = Copy(TempDir::new().unwrap()).edit("ggml-cut.bin", |own| *own = bytes[..len].into());
        assert_refused(Model::load(cut.path("ggml-cut.bin")), &["ggml-cut.bin", "download it again"]);
    }
}

#[test]
fn whisper_gives_the_ids_of_transformers() {
    let (golden, model) = (read_json(tiny("whisper/golden.json")), Model::load(tiny("whisper")).unwrap());
    for (index, case) in golden["cases"].as_array().unwrap().iter().enumerate() {
        let settings = short(|settings| {
            settings.language = case["language"].as_str().filter(|_| index > 0).map(Into::into);
            (settings.prompt, settings.translate) =
                (case["prompt"].as_str().map(Into::into), case["task"] == "translate");
        });
        let transcript = transcribe(&model, clip(), &settings);
        assert_eq!((transcript.output_ids, transcript.language), (ids(&case["greedy_ids"]), case["language"].as_str()));
        assert!(transcript.warnings[0].contains("cut off at 24 tokens"));
    }
}

/// A copy of a tiny model with these keys added to its `generation_config.json`.
pub fn configured(name: &str, keys: &Value) -> Copy {
    let set = |copy: Copy, (key, value): (&String, &Value)| copy.set("generation_config.json", key, value.clone());
    keys.as_object().unwrap().iter().fold(Copy::of(name), set)
}

fn eight_tokens(copy: &Copy, change: impl FnOnce(&mut SpeechSettings)) -> Transcript {
    let settings = short(|settings| {
        settings.max_tokens = Some(8);
        change(settings);
    });
    transcribe(&copy.load().unwrap(), clip(), &settings)
}

/// What Transformers 5.27 generates for the clip with the tiny Whisper, for each task.
const TRANSCRIBED: [u32; 8] = [340, 274, 1291, 1363, 274, 149, 48, 21];
const TRANSLATED: [u32; 8] = [340, 274, 950, 1282, 274, 149, 48, 21];

#[test]
fn whisper_takes_its_language_and_task_from_its_config() {
    let forced = json!({"forced_decoder_ids": [[1, 323], [2, 326], [3, 331]]});
    let named = json!({"language": "<|es|>", "task": "translate"});
    for (keys, asked, language, expected) in [
        (&json!({"language": "german"}), None, "de", TRANSCRIBED),
        (&json!({"language": "german"}), Some("auto"), "fr", TRANSCRIBED),
        (&json!({"lang_to_id": {"<|de|>": 323, "<|en|>": 322}}), None, "en", TRANSCRIBED),
        (&named, None, "es", TRANSLATED),
        (&named, Some("de"), "de", TRANSLATED),
        (&forced, None, "de", TRANSLATED),
        (&forced, Some("de"), "de", TRANSCRIBED),
    ] {
        let transcript =
            eight_tokens(&configured("whisper", keys), |settings| settings.language = asked.map(Into::into));
        assert_eq!((transcript.language, &*transcript.output_ids), (Some(language), &expected[..]), "{keys}");
        assert_eq!(transcript.is_translation, expected == TRANSLATED);
    }
}

/// The ids are those of Transformers 5.27 with the same keys.
#[test]
fn whisper_honours_the_logits_processors_in_its_config() {
    for (keys, expected) in [
        (json!({"repetition_penalty": 1.5}), &[340, 274, 1291, 1363, 282, 307, 48, 1744][..]),
        (json!({"no_repeat_ngram_size": 1}), &[340, 274, 1291, 1363, 282, 307, 48, 1744]),
        (json!({"bad_words_ids": [[274, 1291]]}), &[340, 274, 950, 1282, 274, 149, 48, 21]),
        (json!({"suppress_tokens": [274]}), &[340, 80, 950, 1282, 59, 149, 48, 21]),
        (json!({"begin_suppress_tokens": [340]}), &[343, 274, 1291, 1363, 274, 149, 48, 21]),
        (json!({"max_initial_timestamp_index": 2}), &[333, 274, 1291, 1363, 274, 149, 48, 21]),
        (json!({"eos_token_id": [320, 1291]}), &[340, 274, 1291]),
    ] {
        assert_eq!(eight_tokens(&configured("whisper", &keys), |_| ()).output_ids, expected, "{keys}");
    }
}

#[test]
fn qwen3_asr_honours_its_config() {
    let golden = ids(&read_json(tiny("qwen3_asr/golden.json"))["greedy_ids"]);
    let generate = |keys: Value| eight_tokens(&configured("qwen3_asr", &keys), |it| it.max_tokens = None).output_ids;
    assert_eq!(generate(json!({"max_new_tokens": 3, "num_beams": 1, "use_cache": false})), golden[..3]);
    assert_eq!(generate(json!({"eos_token_id": golden[0]})), golden[..1]);
    assert!(!generate(json!({"max_new_tokens": 3, "suppress_tokens": [golden[0]]})).contains(&golden[0]));
}

#[test]
fn a_config_that_cannot_be_honoured_is_refused() {
    for (name, key, value) in [
        ("whisper", "num_beams", json!(5)),
        ("whisper", "condition_on_prev_tokens", json!(true)),
        ("whisper", "language", json!("japanese")),
        ("whisper", "task", json!("summarize")),
        ("whisper", "forced_decoder_ids", json!([[1, 322], [2, 327], [3, 100]])),
        ("whisper", "forced_decoder_ids", json!([[2, 327]])),
        ("whisper", "decoder_start_token_id", json!(5000)),
        ("whisper", "suppress_tokens", json!("none")),
        ("qwen3_asr", "sequence_bias", json!([[[5], 2.0]])),
        ("qwen3_asr", "do_sample", json!(true)),
    ] {
        assert_refused(configured(name, &json!({key: value})).load(), &["generation_config.json", key]);
    }
}

#[test]
fn a_transcript_does_not_depend_on_threads_or_company() {
    let long = || Audio::from_samples(samples(tiny("qwen3_asr/audio.wav")).repeat(4), 16000).unwrap();
    for (name, quant) in [("whisper", None), ("whisper", Some(Quant::Q8)), ("qwen3_asr", Some(Quant::Q8))] {
        let [alone, shared] = [1, 3].map(|count| {
            let options = with(|options: &mut LoadOptions| {
                (options.threads, options.parallel, options.quant) = (Some(count), Some(count), quant)
            });
            Model::load_with(tiny(name), &options).unwrap()
        });
        let expected = transcribe(&alone, long(), &short(|_| ()));
        assert!(expected.output_ids.len() == 48 && (expected.seconds - 37.5).abs() < 0.1);
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| assert_eq!(transcribe(&shared, long(), &short(|_| ())), expected));
            }
        });
    }
}

/// With an embedding of zeros all logits are equal, so that a greedy attempt loops on one token.
fn looping(name: &str, embedding: &str) -> Copy {
    Copy::of(name).edit("model.safetensors", |bytes| {
        let (header, tensors) = safetensors::SafeTensors::read_metadata(bytes).unwrap();
        let (start, end) = tensors.info(embedding).unwrap().data_offsets;
        bytes[8 + header..][start..end].fill(0);
    })
}

#[test]
fn qwen3_asr_ends_a_piece_at_512_tokens() {
    let mut text = read_json(tiny("qwen3_asr/config.json"))["text_config"].take();
    text["max_position_embeddings"] = 1024.into();
    let copy = looping("qwen3_asr", "model.language_model.embed_tokens.weight").set("config.json", "text_config", text);
    let transcript = transcribe(&copy.load().unwrap(), clip(), &SpeechSettings::default());
    assert_eq!(transcript.output_ids.len(), 512);
    assert!(transcript.warnings[0].contains("cut off at 512 tokens"));
}

#[test]
fn the_prompt_of_qwen3_asr_is_held_to_1_mib_and_leaves_room_for_a_second() {
    let model = Model::load(tiny("qwen3_asr")).unwrap();
    let start = |len: usize, translate| {
        let settings = short(|settings| (settings.prompt, settings.translate) = (Some("~".repeat(len)), translate));
        model.transcribe(clip(), &settings)
    };
    // The next check refuses the first, and spares tokenizing it.
    assert_refused(start(1 << 20, true), &["cannot translate"]);
    assert_refused(start((1 << 20) + 1, true), &["1 MiB"]);
    // Each `~` is a token. Of 512 positions, a second of audio takes 13, and its text 14.
    let frame = "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n<|audio_start|><|audio_end|><|im_end|>\n<|im_start|>assistant\n";
    let frame = model.tokenizer().encode_raw(frame).unwrap().len();
    start(485 - frame, false).unwrap();
    assert_refused(start(486 - frame, false), &["takes 486 of 512"]);
}

#[test]
fn an_unlikely_attempt_is_tried_again_warmer() {
    let copy = looping("whisper", "model.decoder.embed_tokens.weight");
    let model = copy.load().unwrap();
    let [first, kept, again] = [true, false, false].map(|no_fallback| {
        transcribe(&model, clip(), &with(|settings: &mut SpeechSettings| settings.no_fallback = no_fallback))
    });
    assert!(first.output_ids != kept.output_ids && kept == again);
}

#[test]
fn a_cancelled_transcription_reads_no_more_audio() {
    let silence = Audio::from_samples(vec![0.0; 300 * 1000], 1000).unwrap();
    let canceller = silence.canceller();
    let mut transcription = Model::load(tiny("whisper")).unwrap().transcribe(silence, &short(|_| {})).unwrap();
    canceller.cancel();
    assert!(transcription.next().unwrap().unwrap_err().to_string().contains("cancelled"));
    assert_eq!(transcription.so_far().seconds, 0.0);
}

#[test]
fn silence_gives_no_text() {
    for name in ["whisper", "qwen3_asr"] {
        let silence = Audio::from_samples(vec![0.0; 70 * 8000], 8000).unwrap();
        let transcript = transcribe(&Model::load(tiny(name)).unwrap(), silence, &SpeechSettings::default());
        assert_eq!((&*transcript.text, transcript.output_ids.len(), transcript.seconds), ("", 0, 70.0));
    }
}

fn whistle(at: usize) -> f32 {
    0.125 * (at as f64 * 3000.0 / 16000.0 * std::f64::consts::TAU).sin() as f32
}

fn hiss(at: usize) -> f32 {
    let mixed = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 54) as f32 / 512.0 - 1.0
}

/// Scales the speech by `gain`, and adds the noise.
fn under(noise: impl Fn(usize) -> f32, gain: f32, speech: &[f32]) -> Audio {
    Audio::from_samples(speech.iter().enumerate().map(|(at, sample)| gain * sample + noise(at)).collect(), 16000)
        .unwrap()
}

#[test]
fn a_quiet_voice_under_a_loud_tone_reaches_the_model() {
    let speech = samples(tiny("qwen3_asr/audio.wav"));
    for name in ["whisper", "qwen3_asr"] {
        let transcript = transcribe(&Model::load(tiny(name)).unwrap(), under(whistle, 0.05, &speech), &short(|_| ()));
        assert_eq!(transcript.output_ids.len(), 24, "{name}");
    }
}

#[test]
fn text_before_a_truncation_is_kept() {
    let (model, mut bytes) = (Model::load(tiny("qwen3_asr")).unwrap(), fs::read(tiny("qwen3_asr/audio.wav")).unwrap());
    bytes.truncate(160_044);
    let mut transcription = model.transcribe(Audio::from_bytes(bytes, "cut.wav").unwrap(), &short(|_| ())).unwrap();
    assert_eq!(transcription.next().unwrap().unwrap().end, 5.0);
    assert_refused(transcription.next().unwrap(), &["cut.wav", "truncated at 5.00 s"]);
    assert!(transcription.next().is_none() && !transcription.so_far().text.is_empty());
}

#[test]
fn what_cannot_be_honoured_is_refused() {
    let [whisper, qwen, llama] = ["whisper", "qwen3_asr", "llama"].map(|name| Model::load(tiny(name)).unwrap());
    let language = |code: &str| short(|settings| settings.language = Some(code.into()));
    let wordy = short(|settings| settings.prompt = Some("mill ".repeat(9000)));
    for (model, settings, words) in [
        (&llama, &short(|_| ()), "takes no audio"),
        (&whisper, &language("Elvish"), "unknown"),
        (&whisper, &language("ja"), "en, de, es, fr"),
        (&qwen, &language("cy"), "Welsh"),
        (&qwen, &short(|settings| settings.translate = true), "cannot translate"),
        (&qwen, &short(|settings| settings.temperature = f32::NAN), "temperature"),
        (&whisper, &wordy, "shorten"),
        (&qwen, &wordy, "shorten"),
    ] {
        assert_eq!(model.transcribe(clip(), settings).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_refused(model.transcribe(clip(), settings), &[words]);
    }
    assert_refused(whisper.generate("Hi", &greedy(1)), &["speech model"]);
    assert_refused(whisper.log_probabilities(&[1, 2, 3], 1), &["speech model"]);
    assert_refused(qwen.logits("Hi"), &["speech model"]);
}

/// What Transformers makes of `jfk.flac` with each of these models.
pub const JFK: &str =
    "and so my fellow americans ask not what your country can do for you ask what you can do for your country";

/// A file that has 8,000 samples a second. In it, resampled by soxr, Transformers' whisper-base hears two words wrong.
const NARROW: &str = "alaw.wav";

pub fn words(text: &str) -> String {
    text.to_lowercase().replace(|letter: char| letter.is_ascii_punctuation(), "")
}

#[test]
#[ignore = "needs the hub and outside files"]
fn real_whispers_transcribe_a_speech_in_every_container() {
    let mut paths = Vec::from_iter(outside("jfk").read_dir().unwrap().map(|entry| entry.unwrap().path()));
    paths.retain(|path| !["ac3", "mute"].contains(&path.file_stem().unwrap().to_str().unwrap()));
    assert!(paths.len() >= 24);
    paths.insert(0, outside("speech/jfk.flac"));
    // One model shows that every container is read. The others take the original, and base a narrow file too.
    paths.insert(1, outside("jfk").join(NARROW));
    for (name, quant, count) in
        [("tiny", None, paths.len()), ("base", None, 2), ("base", Some(Quant::Q8), 1), ("tiny.en", None, 1)]
    {
        let model = Model::load_with(
            format!("openai/whisper-{name}"),
            &with(|options: &mut LoadOptions| options.quant = quant),
        )
        .unwrap();
        for path in &paths[..count] {
            let transcript = transcribe(&model, Audio::open(path).unwrap(), &SpeechSettings::default());
            let is_misheard = name == "base" && path.ends_with(NARROW);
            let expected = if is_misheard { JFK.replace("americans ask", "america asked") } else { JFK.into() };
            assert_eq!((words(&transcript.text), transcript.language), (expected, Some("en")), "{name}: {path:?}");
        }
    }
}

#[test]
#[ignore = "needs the hub and outside files"]
fn the_compression_ratio_leaves_out_timestamps() {
    let model = Model::load("openai/whisper-tiny").unwrap();
    let transcript = transcribe(&model, Audio::open(outside("jfk/plain.wav")).unwrap(), &SpeechSettings::default());
    // Python's zlib compresses these 106 bytes to 79. With the timestamps, the ratio would be 1.29.
    let ratio = transcript.segments[0].compression_ratio;
    assert!((ratio - 106.0 / 79.0).abs() < 0.02, "{ratio}");
}

#[test]
#[ignore = "needs the hub and outside files"]
fn a_long_pause_adds_nothing_and_loses_nothing() {
    let (model, speech) = (Model::load("openai/whisper-tiny").unwrap(), samples(outside("jfk/plain.wav")));
    for level in [0.0, 0.004] {
        let hiss = |at: u64| level * ((at.wrapping_mul(at * 2_654_435_761) >> 13 & 1023) as f32 / 512.0 - 1.0);
        let audio = [&speech[..], &Vec::from_iter((0..75 * 16000).map(hiss)), &speech].concat();
        let transcript = transcribe(&model, Audio::from_samples(audio, 16000).unwrap(), &SpeechSettings::default());
        assert_eq!(words(&transcript.text), format!("{JFK} {JFK}"));
        assert!(transcript.segments.iter().all(|segment| segment.end < 12.0 || segment.start > 85.0));
    }
}

#[test]
#[ignore = "needs the hub and outside files"]
fn quiet_speech_is_heard_and_noise_is_not() {
    let model = Model::load("openai/whisper-tiny").unwrap();
    let speech = samples(outside("jfk/plain.wav"));
    let text = |audio| words(&transcribe(&model, audio, &SpeechSettings::default()).text);
    assert_eq!(text(under(whistle, 0.15, &speech)), JFK);
    assert_eq!(text(under(|_| 0.0, 0.0005, &speech)), JFK);

    let quieter = speech.iter().map(|sample| 0.1 * sample);
    let two_speakers = Vec::from_iter(speech.iter().copied().chain(vec![0.0; 4 * 16000]).chain(quieter));
    let heard = text(under(|at| 0.012 * hiss(at), 1.0, &two_speakers));
    assert_eq!(heard.matches("what you can do for your country").count(), 2, "{heard}");

    let beeps = |at| if at % 16000 < 5000 { whistle(at) } else { 0.0 };
    let surf = |at| 0.08 * hiss(at) * (1.0 + 0.8 * (at as f32 * 6e-4).sin());
    for noise in [&whistle as &dyn Fn(usize) -> f32, &|at| 0.08 * hiss(at), &beeps, &surf] {
        assert_eq!(text(under(noise, 0.0, &speech)), "");
    }
}

#[test]
#[ignore = "needs the hub and outside files"]
fn each_piece_gets_its_language_and_a_short_one_its_neighbours() {
    let model = Model::load("openai/whisper-base").unwrap();
    let english = samples(outside("jfk/plain.wav"));
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/audio/tests/fixtures/spanish.opus");
    let mut decoder = tokenmill_audio::Decoder::open(&path).unwrap();
    let mut spanish = Vec::new();
    while decoder.read(&mut spanish).unwrap() {}
    // The last has only the first word of the greeting.
    for (greeting, pause, language) in [(&spanish[..], 4, "es"), (&spanish, 1, "es"), (&spanish[..10_000], 4, "en")] {
        let audio = Audio::from_samples([greeting, &vec![0.0; pause * 16000], &english].concat(), 16000).unwrap();
        let transcript = transcribe(&model, audio, &SpeechSettings::default());
        let text = words(&transcript.text);
        assert!(text.ends_with(JFK) && text.contains("bienvenidos") == (language == "es"), "{text}");
        assert_eq!((transcript.segments[0].language, transcript.language), (Some(language), Some("en")));
    }
}

#[test]
#[ignore = "needs the hub and outside files"]
fn speech_that_overflows_the_context_is_split_and_not_cut_off() {
    let options = with(|options: &mut LoadOptions| options.context = Some(20));
    let model = Model::load_with("openai/whisper-tiny", &options).unwrap();
    let transcript = transcribe(&model, Audio::open(outside("jfk/plain.wav")).unwrap(), &SpeechSettings::default());
    assert!(transcript.warnings.is_empty(), "{transcript:?}");
    assert!(words(&transcript.text).ends_with("what you can do for your country"), "{transcript:?}");
}
