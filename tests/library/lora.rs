//! LoRA adapters. `tools/make_lora_fixtures.py` made them, and got the expected logits from PEFT.

use safetensors::Dtype;
use serde_json::json;
use tokenmill::{Draft, LoadOptions, Lora, Prompt, Quant, Reply};

use crate::*;

/// The largest error that has been measured is 0.004.
const TOLERANCE: f32 = 0.01;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const QUERY: &str = "base_model.model.model.layers.0.self_attn.q_proj";

pub fn adapter(name: &str) -> PathBuf {
    fixture("lora").join(name)
}

fn load(base: &str, lora: impl Into<Lora>) -> tokenmill::Result<Model> {
    Model::load_with(tiny(base), &LoadOptions::default().with_lora(lora))
}

pub fn with_both() -> LoadOptions {
    LoadOptions::default().with_lora(adapter("plain")).with_lora(adapter("patterns"))
}

fn prompt() -> Prompt {
    Prompt::Ids(ids(&read_json(tiny("llama/golden.json"))["prompt_ids"]))
}

/// The largest distance from PEFT's logits for the case with this name.
pub fn error_of(model: &Model, case: &str) -> f32 {
    let expected = floats(&read_json(adapter("logits.json"))[case]);
    largest_gap(&model.logits(prompt()).unwrap()[..expected.len()], &expected)
}

fn copy() -> Copy {
    Copy::of_folder(&adapter("plain"))
}

fn edit_weights(change: impl FnOnce(&mut Tensors)) -> Copy {
    copy().edit_tensors_in(WEIGHTS, change)
}

fn long_reply(model: &Model) -> tokenmill::Stream {
    let settings = greedy(12).with_ignore_eos(true).with_log_probabilities(2);
    model.generate(Prompt::Ids((0..150).map(|at| at * 7 % 400).collect()), &settings).unwrap()
}

#[test]
fn each_format_of_adapter_matches_peft_on_each_format_of_base() {
    for base in ["llama", "llama/model.gguf"] {
        for (name, case) in [
            ("plain", "plain"),
            ("plain/adapter_config.json", "plain"),
            ("plain/adapter_model.safetensors", "plain"),
            ("plain.gguf", "plain"),
            ("patterns", "patterns"),
        ] {
            let error = error_of(&load(base, adapter(name)).unwrap(), case);
            assert!(error < TOLERANCE, "{name} on {base}: {error}");
        }
    }
}

#[test]
fn a_scale_and_two_adapters_at_once_match_peft() {
    let half = load("llama", Lora::new(adapter("plain")).with_scale(0.5)).unwrap();
    assert!(error_of(&half, "half of plain") < TOLERANCE);

    let model = Model::load_with(tiny("llama"), &with_both()).unwrap();
    assert_eq!(model.info().adapters, ["plain", "patterns"]);
    assert!(error_of(&model, "plain+patterns") < TOLERANCE);
    for name in ["plain", "patterns"] {
        let one = model.with_adapters(&[name]).unwrap();
        assert!(one.applied_adapters() == [name] && error_of(&one, name) < TOLERANCE, "{name}");
    }
    let base = Model::load(tiny("llama")).unwrap().logits(prompt()).unwrap();
    assert_eq!(model.with_adapters(&[]).unwrap().logits(prompt()).unwrap(), base);
    assert_refused(model.with_adapters(&["plane"]), &["\"plane\"", "plain, patterns"]);
}

#[test]
fn a_quantized_base_keeps_its_weights() {
    let q8 = LoadOptions::default().with_quant(Quant::Q8);
    let model = Model::load_with(tiny("llama"), &q8.clone().with_lora(adapter("plain"))).unwrap();
    let base = Model::load_with(tiny("llama"), &q8).unwrap();
    assert_eq!(model.with_adapters(&[]).unwrap().logits(prompt()).unwrap(), base.logits(prompt()).unwrap());
    assert!(error_of(&model, "plain") < 0.2 && error_of(&base, "plain") > 1.0);
}

#[test]
fn an_adapter_is_applied_to_weights_that_are_streamed_from_disk() {
    let model = Model::load_with(tiny("llama/model.gguf"), &with_both().with_memory(1 << 30)).unwrap();
    assert!(error_of(&model, "plain+patterns") < TOLERANCE);
}

/// Requests for each choice of adapters, all at once, give what each gives on a model that has only those.
pub fn assert_a_mixed_batch_changes_no_bit(options: LoadOptions) {
    let choices = [&["plain"][..], &[], &["patterns"], &["plain", "patterns"]];
    let load = |names: &[&str]| {
        let options =
            names.iter().fold(options.clone().with_context(256), |options, name| options.with_lora(adapter(name)));
        Model::load_with(tiny("llama"), &options).unwrap()
    };
    let model = load(choices[3]);
    let streams = choices.map(|names| long_reply(&model.with_adapters(names).unwrap()));
    let replies = streams.map(|stream| stream.finish().unwrap());
    for (names, reply) in choices.iter().zip(&replies) {
        assert_eq!(reply.timings.cached_tokens, 0, "{names:?}");
        assert_eq!(reply.logprobs, long_reply(&load(names)).finish().unwrap().logprobs, "{names:?}");
        let again = long_reply(&model.with_adapters(names).unwrap()).finish().unwrap();
        assert!(again.timings.cached_tokens >= 128, "{names:?}");
        assert_eq!(again.logprobs, reply.logprobs, "{names:?}");
    }
    assert_ne!(replies[0].logprobs, replies[1].logprobs);
}

#[test]
fn requests_for_different_adapters_share_a_batch_but_no_prefix() {
    assert_a_mixed_batch_changes_no_bit(LoadOptions::default());
}

#[test]
fn speculative_decoding_changes_no_bit_of_an_adapted_reply() {
    let logprobs = |draft: Draft| {
        let model = Model::load_with(tiny("llama"), &with_both().with_draft(draft)).unwrap();
        long_reply(&model).finish().unwrap().logprobs
    };
    assert_eq!(logprobs(Draft::Model(tiny("llama/model.gguf"))), logprobs(Draft::None));
}

#[test]
fn the_weights_and_the_scale_are_part_of_the_key_on_disk() {
    let folder = TempDir::new().unwrap();
    let run = |loras: &[Lora]| -> Reply {
        let mut options = LoadOptions::default().with_cache_dir(folder.path());
        options.lora = loras.to_vec();
        long_reply(&Model::load_with(tiny("llama"), &options).unwrap()).finish().unwrap()
    };
    let plain = Lora::new(adapter("plain"));
    let retrained = edit_weights(|tensors| tensors.get_mut(&format!("{QUERY}.lora_B.weight")).unwrap().2[2] ^= 0x40);
    let cases = [
        vec![plain.clone()],
        vec![],
        vec![plain.clone().with_scale(0.5)],
        vec![Lora::new(retrained.0.path()).with_name("plain")],
    ];
    let cold = cases.each_ref().map(|loras| run(loras));
    for (loras, cold) in cases.iter().zip(&cold) {
        let warm = run(loras);
        assert_eq!((cold.timings.cached_tokens, warm.timings.cached_tokens), (0, 128), "{loras:?}");
        assert_eq!(warm.logprobs, cold.logprobs, "{loras:?}");
    }
    assert_eq!(run(&[Lora::new(copy().0.path())]).timings.cached_tokens, 128);
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (key, value, word) in [
        ("use_dora", json!(true), "DoRA"),
        ("modules_to_save", json!(["lm_head"]), "trained whole"),
        ("lora_bias", json!(true), "bias"),
        ("peft_type", json!("IA3"), "IA3"),
        ("init_lora_weights", json!("pissa_niter_4"), "plain LoRA"),
        ("alora_invocation_tokens", json!([4, 5]), "aLoRA"),
        ("alpha_pattern", json!({"(": 3}), "cannot be used"),
        ("lora_alpha", json!("8"), "number"),
    ] {
        assert_refused(load("llama", copy().set(CONFIG, key, value).0.path()), &[CONFIG, key, word]);
    }
    assert_refused(load("llama", copy().set(CONFIG, "r", json!(8)).0.path()), &[CONFIG, "rank 8", "rank 4"]);

    for (name, word) in [
        (format!("{QUERY}.lora_magnitude_vector"), "DoRA"),
        (format!("{QUERY}.base_layer.bias"), "trained whole"),
        ("base_model.model.model.embed_tokens.lora_embedding_A".into(), "embedding table"),
        ("base_model.model.lm_head.weight".into(), "not the model's"),
    ] {
        let tensor = (Dtype::F32, vec![512, 64], vec![0; 512 * 64 * 4]);
        let copy = edit_weights(|tensors| drop(tensors.insert(name, tensor)));
        assert_refused(load("llama", copy.0.path()), &[word, "merge"]);
    }
    let bundle = Model::load_with(fixture("coreml/chunked"), &with_both());
    assert_refused(bundle, &["Core ML"]);
    assert_refused(load("whisper", adapter("plain")), &["speech"]);
}

#[test]
fn an_adapter_for_another_base_is_refused() {
    for base in ["qwen2", "qwen3/model.gguf", "phi3", "bert"] {
        for name in ["plain", "plain.gguf"] {
            assert_refused(load(base, adapter(name)), &[name, "another base"]);
        }
    }
    let shallow = edit_weights(|tensors| tensors.retain(|name, _| !name.contains("layers.1.")));
    let shallow = shallow.set(CONFIG, "target_modules", json!("all-linear"));
    assert_refused(load("llama", shallow.0.path()), &["layer 1", "another base"]);
    let deep = edit_weights(|tensors| {
        let second = tensors.clone().into_iter().filter(|(name, _)| name.contains("layers.1."));
        tensors.extend(second.map(|(name, tensor)| (name.replace("layers.1.", "layers.2."), tensor)));
    });
    assert_refused(load("llama", deep.0.path()), &["layers.2.", "another base"]);
}

#[test]
fn a_damaged_or_mistaken_adapter_is_named() {
    let b = format!("{QUERY}.lora_B.weight");
    let lacking = edit_weights(|tensors| drop(tensors.remove(&b)));
    assert_refused(load("llama", lacking.0.path()), &[WEIGHTS, "q_proj", "only one"]);
    let diverged = edit_weights(|tensors| tensors.get_mut(&b).unwrap().2[..4].fill(0xff));
    assert_refused(load("llama", diverged.0.path()), &["q_proj", "NaN"]);
    assert_refused(load("llama", copy().edit(WEIGHTS, |bytes| bytes.truncate(9000)).0.path()), &[WEIGHTS]);

    let pickled = copy();
    fs::rename(pickled.path(WEIGHTS), pickled.path("adapter_model.bin")).unwrap();
    assert_refused(load("llama", pickled.0.path()), &["adapter_model.bin", "safe_serialization"]);
    assert_refused(load("llama", tiny("llama/model.gguf")), &["model.gguf", "no adapter"]);
    assert_refused(load("llama", Lora::new(adapter("plain")).with_scale(f32::NAN)), &["scale"]);
    assert_refused(
        Model::load_with(tiny("llama"), &with_both().with_lora(adapter("plain.gguf"))),
        &["plain", "another name"],
    );
}

#[test]
fn a_config_as_an_editor_saves_it_gives_the_same_result() {
    let saved = copy().edit(CONFIG, |bytes| {
        *bytes = format!("\u{feff}{}\r\n", String::from_utf8_lossy(bytes).replace('\n', "\r\n")).into();
    });
    assert!(error_of(&load("llama", saved.0.path()).unwrap(), "plain") < TOLERANCE);
}
