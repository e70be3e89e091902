//! What a model's own files say about decoding: its generation config, its added tokens and its stop tokens.

use serde_json::json;
use tokenmill::{LoadOptions, Prompt, Reply, StopReason, Tokenizer};
use tokenmill_testing::ScriptedModel;

use crate::{gguf::File, *};

fn scripted(pieces: &[&str], special: &[&str]) -> Copy {
    let copy = Copy(TempDir::new().unwrap());
    ScriptedModel { pieces, special, template: None }.write(copy.0.path());
    copy
}

fn answer(copy: &Copy, settings: &Settings) -> Reply {
    copy.load().unwrap().generate("Go", settings).unwrap().finish().unwrap()
}

fn with_generation_config(copy: Copy, config: &Value) -> Copy {
    copy.edit("generation_config.json", |bytes| *bytes = config.to_string().into())
}

#[test]
fn the_generation_config_is_honoured_as_in_transformers() {
    let references = read_json(fixture("decoding.json"));
    for case in references["generation"].as_array().unwrap() {
        let model = with_generation_config(Copy::of("llama"), &case["config"]).load().unwrap();
        let mut settings = Settings::default();
        settings.max_tokens = case["config"]["max_new_tokens"].is_null().then_some(8);
        let reply = model.generate(Prompt::Ids(ids(&references["prompt"])), &settings).unwrap().finish().unwrap();
        assert_eq!(reply.output_ids, ids(&case["ids"]), "{}", case["config"]);
    }
}

#[test]
fn a_models_stop_strings_are_defaults_and_an_old_config_counts_too() {
    let copy = scripted(&["One. ", "Two. ", "Three."], &[]).set("config.json", "stop_strings", json!(["Two"]));
    assert_eq!(answer(&copy, &Settings::default()).text, "One. ");
    assert_eq!(answer(&copy, &with(|s: &mut Settings| s.stop = vec!["Three".into()])).text, "One. Two. ");
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_where_it_would_matter() {
    let load = |config: Value| with_generation_config(Copy::of("llama"), &config).load();
    for key in ["num_beams", "penalty_alpha", "guidance_scale", "forced_bos_token_id", "encoder_repetition_penalty"] {
        assert_refused(load(json!({key: 4})), &[key, "generation_config.json"]);
    }
    assert_refused(load(json!({"suppress_tokens": "5"})), &["`suppress_tokens`", "generation_config.json"]);
    let neutral = json!({"num_beams": 1, "typical_p": 1.0, "length_penalty": 2, "max_length": 20, "do_sample": true});
    assert!(load(neutral).unwrap().generate("Go", &Settings::default()).is_ok());

    let model = load(json!({"do_sample": true, "typical_p": 0.5})).unwrap();
    assert_refused(model.generate("Go", &Settings::default()), &["`typical_p` is 0.5", "temperature to 0"]);
    assert!(model.generate("Go", &greedy(1)).is_ok());
}

#[test]
fn a_gguf_files_sampling_keys_are_honoured_or_refused() {
    let run = |change: &dyn Fn(&mut File), settings: &Settings| {
        let mut file = File::read(&tiny("llama/model.gguf"));
        change(&mut file);
        let copy = Copy(TempDir::new().unwrap()).edit("m.gguf", |bytes| *bytes = file.bytes());
        let prompt = Prompt::Ids((0..400).collect());
        Ok(Model::load(copy.path("m.gguf"))?.generate(prompt, settings)?.finish()?.output_ids)
    };
    let mut penalized = greedy(8);
    penalized.repeat_penalty = Some(9.0);
    let from_file = run(&|file| file.set_number("general.sampling.penalty_last_n", 2), &penalized).unwrap();
    assert_ne!(run(&|_| {}, &penalized).unwrap(), from_file);
    penalized.repeat_window = Some(2);
    assert_eq!(run(&|_| {}, &penalized).unwrap(), from_file);

    let first = run(&|_| {}, &greedy(1)).unwrap();
    // An array of one 32-bit integer.
    let only_first =
        [&9u32.to_le_bytes()[..], &5u32.to_le_bytes(), &1u64.to_le_bytes(), &first[0].to_le_bytes()].concat();
    let suppress = |file: &mut File| file.metadata.push(("tokenizer.ggml.suppress_tokens".into(), only_first.clone()));
    assert_ne!(run(&suppress, &greedy(1)).unwrap(), first);

    let stop_there = |file: &mut File| file.metadata.push(("tokenizer.ggml.eos_token_ids".into(), only_first.clone()));
    assert_eq!(run(&stop_there, &greedy(5)).unwrap(), first);

    let mut sampled = greedy(1);
    sampled.temperature = Some(0.5);
    sampled.top_k = Some(9);
    sampled.top_p = Some(0.5);
    assert_refused(run(&|file| file.set_number("general.sampling.mirostat", 2), &sampled), &["mirostat"]);
    let in_order = |order: &'static str| run(&|file| file.set_text("general.sampling.sequence", order), &sampled);
    assert!(in_order("dry;top_k;temp;top_p").is_ok());
    assert_refused(in_order("top_k;top_p;temperature"), &["general.sampling.sequence"]);
    assert_refused(in_order("temperature;top_p"), &["general.sampling.sequence"]);
}

#[test]
fn tokens_listed_beside_the_tokenizer_get_the_ids_of_transformers() {
    let references = read_json(fixture("decoding.json"));
    for case in references["tokenizers"].as_array().unwrap() {
        let mut copy = Copy::of("qwen3");
        for (file, keys) in case["edits"].as_object().unwrap() {
            if !copy.path(file).exists() {
                fs::write(copy.path(file), "{}").unwrap();
            }
            for (key, value) in keys.as_object().unwrap() {
                copy = copy.set(file, key, value.clone());
            }
        }
        let tokenizer = Tokenizer::load(copy.path(""), &LoadOptions::default()).unwrap();
        let found = tokenizer.encode_raw(references["text"].as_str().unwrap()).unwrap();
        assert_eq!(found, ids(&case["ids"]), "{}", case["edits"]);
    }
}

#[test]
fn only_special_tokens_are_left_out_of_a_reply() {
    let copy = scripted(&["<|label|>", "spam", "<|score|>", "0.9"], &["<|score|>"]);
    assert_eq!(answer(&copy, &Settings::default()).text, "<|label|>spam0.9");
    let keeping = with(|s: &mut Settings| s.keep_special_tokens = true);
    assert_eq!(answer(&copy, &keeping).text, "<|label|>spam<|score|>0.9");
    // A user still cannot write what looks like a control token.
    assert!(!copy.load().unwrap().tokenizer().encode("<|label|>").unwrap().contains(&512));
}

#[test]
fn an_id_that_the_tokenizer_lacks_is_shown_as_a_replacement_character() {
    let copy = scripted(&["<think>", "</think>", "Lost"], &[]);
    fs::copy(tiny("qwen3/tokenizer.json"), copy.path("tokenizer.json")).unwrap();
    let reply = answer(&copy, &Settings::default());
    assert_eq!(reply.text, "\u{fffd}");
    assert!(reply.warnings.concat().contains("512, which its tokenizer lacks"), "{:?}", reply.warnings);
}

#[test]
fn the_token_that_ends_a_turn_in_the_template_stops_a_reply() {
    let other_eos = |copy: Copy| {
        copy.set("config.json", "eos_token_id", 502.into()).set(
            "tokenizer_config.json",
            "eos_token",
            "<|endoftext|>".into(),
        )
    };
    let reply = answer(&other_eos(scripted(&["Hello."], &[])), &greedy(9));
    assert_eq!((&*reply.text, reply.stop_reason), ("Hello.", StopReason::Stop));

    // This template closes no turn, so the next role's marker ends it.
    let template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}\n{% endfor %}";
    let copy =
        scripted(&["Hello.", "<|user|>", "More."], &[]).set("tokenizer_config.json", "chat_template", template.into());
    assert_eq!(answer(&copy, &greedy(9)).text, "Hello.");
}
