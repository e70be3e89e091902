//! The front end and the encoders against Transformers. Whole transcripts are tested through the public API.

use std::{fs, path::PathBuf};

use safetensors::SafeTensors;
use serde_json::Value;
use tokenmill_core::{Batch, Device, Limits, PlanRunner, ReferenceDevice, Runner};
use tokenmill_coreml::{SpeechBundle, Target};
use tokenmill_cpu::CpuDevice;
use tokenmill_models::Source;

use super::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn golden(model: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(&format!("tiny/{model}/golden.json"))).unwrap()).unwrap()
}

fn list<T: Copy>(value: &Value, convert: fn(f64) -> T) -> Vec<T> {
    value.as_array().unwrap().iter().map(|number| convert(number.as_f64().unwrap())).collect()
}

fn tensor(name: &str) -> Vec<f32> {
    let bytes = fs::read(fixture("tiny/qwen3_asr/golden.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    tensors.tensor(name).unwrap().data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

fn mel(bins: usize, least: usize) -> Vec<f32> {
    let (mut decoder, mut samples) = (Decoder::open(&fixture("tiny/qwen3_asr/audio.wav")).unwrap(), Vec::new());
    while decoder.read(&mut samples).unwrap() {}
    MelExtractor::new(bins).log_mel(&samples, least)
}

fn by_bin(mel: &[f32], bins: usize) -> impl Iterator<Item = f32> {
    (0..bins).flat_map(move |bin| mel.iter().copied().skip(bin).step_by(bins))
}

#[track_caller]
fn assert_within(tolerance: f32, found: &[f32], expected: &[f32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let gap = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
    assert!(gap <= tolerance, "{what}: {gap}");
}

#[test]
fn spectrograms_match_transformers() {
    assert_within(1e-3, &Vec::from_iter(by_bin(&mel(128, 8000), 128)), &tensor("mel"), "Qwen3-ASR");
    let sample = Vec::from_iter(by_bin(&mel(80, 480_000), 80).step_by(37));
    assert_within(1e-3, &sample, &list(&golden("whisper")["mel_sample"], |x| x as f32), "Whisper");
}

/// Runs the encoder with a pause after every op.
fn encode(runner: &mut dyn Runner, mel: &[f32]) -> Vec<f32> {
    (0..).find_map(|call| runner.encode(mel, call > 0, std::time::Instant::now()).unwrap()).unwrap()
}

fn planned(model: &str, device: &dyn Device) -> Box<dyn Runner> {
    let architecture = Source::open(&fixture(model)).unwrap().architecture(None).unwrap();
    let (audio, vocabulary) = (architecture.audio.as_ref().unwrap(), architecture.sizes.vocabulary);
    let context = architecture.sizes.context.min(192);
    let limits = Limits { rows: 16, output_rows: 1, sequences: 1, context, pages: 3, vocabulary, ..Limits::default() };
    let limits = Limits { input_embed_rows: audio.shape.rows(3000), input_embed_width: audio.shape.width, ..limits };
    let limits = Limits { is_recurrent: model.ends_with("whisper"), seq_states: 1, ..limits };
    let chain = PlanRunner::on(device, &architecture.plan, limits).unwrap();
    Box::new(chain.with_encoder(Some(audio.compile([device; 2]).unwrap())))
}

#[test]
fn qwen3_asr_matches_transformers_in_every_form() {
    let (golden, cpu) = (golden("qwen3_asr"), CpuDevice::new(None, None).unwrap());
    let bundle = SpeechBundle::open(&fixture("coreml/qwen3_asr"), Target::Portable(cpu.clone())).unwrap();
    let runners = [
        ("scalar", planned("tiny/qwen3_asr", &ReferenceDevice::default())),
        ("folder", planned("tiny/qwen3_asr", &cpu)),
        ("thinker", planned("tiny/qwen3_asr/thinker", &cpu)),
        ("bundle", bundle.load(192).unwrap()),
    ];
    let ids = list(&golden["prompt_ids"], |x| x as u32);
    let pads = Vec::from_iter((0..ids.len()).filter(|&at| ids[at] == ids[ids.len() / 2]));
    for (name, mut runner) in runners {
        let (rows, mut logits) = (encode(&mut *runner, &mel(128, 8000)), Vec::new());
        assert_within(0.02, &rows, &tensor("audio_embeds"), name);
        for (start, tokens) in (0..).step_by(16).zip(ids.chunks(16)) {
            let mut batch = Batch::default();
            batch.push(start, tokens, &[0, 1, 2][..(start + tokens.len()).div_ceil(64)], 1);
            let [first, end] = [start, start + tokens.len()].map(|at| pads.partition_point(|&pad| pad < at));
            if first < end {
                batch.add_input_embeds(&rows[first * 64..end * 64], 64, Some(pads[first]));
            }
            logits = runner.step(&batch).unwrap().to_vec();
        }
        assert_within(0.03, &logits, &list(&golden["last_logits"], |x| x as f32), name);
    }
}

#[test]
fn whisper_on_the_cpu_matches_the_scalar_device() {
    let (cpu, scalar) = (CpuDevice::new(None, None).unwrap(), ReferenceDevice::default());
    let rows = encode(&mut *planned("tiny/whisper", &cpu), &mel(80, 480_000));
    let [found, expected] = [&cpu as &dyn Device, &scalar].map(|device| {
        let (mut runner, mut batch) = (planned("tiny/whisper", device), Batch::default());
        batch.push(0, &[321, 325], &[0], 1);
        batch.add_input_embeds(&rows, 32, None);
        runner.step(&batch).unwrap();
        batch.clear();
        batch.push(2, &[327], &[0], 1);
        runner.step(&batch).unwrap().to_vec()
    });
    assert_within(0.01, &found, &expected, "logits");
}
