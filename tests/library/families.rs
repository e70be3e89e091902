//! Every family against Transformers, and against itself in other batches and caches.

use std::thread;

use serde_json::json;
use tokenmill::{Chat, LoadOptions, Logprobs, Message, Prompt, Quant};
use tokenmill_core::{Batch, Limits, PlanRunner, ReferenceDevice, Runner, SeqState};
use tokenmill_cpu::CpuDevice;
use tokenmill_models::Source;

use crate::*;

/// The largest error that has been measured is 0.0045, of which the 16 bits of the stored logits make up to 0.004.
const TOLERANCE: f32 = 0.01;

/// Those that are small enough are here in both formats.
pub fn models() -> Vec<PathBuf> {
    let writes_text = |path: &PathBuf| !["bert", "qwen3_asr", "whisper"].iter().any(|name| path.ends_with(name));
    let folders = tiny("").read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(writes_text);
    let models: Vec<_> =
        folders.flat_map(|path| [path.join("model.gguf"), path]).filter(|path| path.exists()).collect();
    assert_eq!(models.len(), 17);
    models
}

pub fn golden(model: &Path) -> Value {
    let lost_window = model.with_file_name("golden_no_window.json");
    read_json(if model.is_dir() {
        model.join("golden.json")
    } else if lost_window.exists() {
        lost_window
    } else {
        model.with_file_name("golden.json")
    })
}

pub fn assert_matches_transformers(path: &Path) {
    let golden = golden(path);
    for kernels in CpuDevice::kernel_names() {
        let model = Model::load_with(path, &with(|o: &mut LoadOptions| o.kernels = Some(kernels.into()))).unwrap();
        let prompt = Prompt::from(golden["messages"][0]["content"].as_str().unwrap());
        assert_eq!(model.tokenizer().render(&prompt).unwrap(), golden["prompt_text"]);
        // After a control token, llama.cpp puts a space that Mistral's own tokenizer does not.
        if !path.ends_with("mistral/model.gguf") {
            assert_eq!(model.tokenizer().encode_prompt(&prompt).unwrap(), ids(&golden["prompt_ids"]), "{path:?}");
        }
        let prompt =
            if path.ends_with("mistral/model.gguf") { Prompt::Ids(ids(&golden["prompt_ids"])) } else { prompt };
        // This path trades accuracy for speed, which can overturn the choice of an expert. It is never the default.
        if kernels.ends_with("bf16") && path.to_string_lossy().contains("moe") {
            continue;
        }
        let gap = steps::largest_error(&model, path);
        if kernels.ends_with("bf16") {
            let first = largest_gap(&model.logits(prompt).unwrap(), &floats(&golden["last_logits"]));
            assert!(first < 0.15 && gap < 0.25, "{path:?} on {kernels}: {first} and {gap}");
            continue;
        }
        assert!(gap < TOLERANCE, "{path:?} on {kernels}: {gap}");

        // The fixtures were drawn to have no near ties.
        let expected = ids(&golden["greedy_ids"]);
        let reply = model.generate(prompt, &greedy(expected.len())).unwrap().finish().unwrap();
        assert_eq!(reply.output_ids, expected, "{path:?} on {kernels}");
        // Where bytes are tokens of their own, Transformers replaces a whole run of them if any is not UTF-8.
        let falls_back = ["gemma", "mistral"].iter().any(|name| model.info().path.to_string_lossy().contains(name));
        if !falls_back {
            assert_eq!(reply.text, golden["greedy_text"], "{path:?}");
        }
    }
}

#[test]
fn tiny_models_match_transformers_on_every_kernel_path() {
    models().iter().for_each(|path| assert_matches_transformers(path));
}

/// The logits at every position of a short prompt, with nothing rounded.
pub fn scalar_logits(path: &Path, prompt: &[u32]) -> Vec<Vec<f32>> {
    let model = Source::open(path).unwrap().architecture(None).unwrap();
    let (vocabulary, window) = (model.sizes.vocabulary, model.plan.window());
    let limits = Limits { rows: 128, output_rows: 128, sequences: 1, context: 128, pages: 2, ..Limits::default() };
    let limits = Limits { vocabulary, window, seq_states: 1, input_embed_width: model.sizes.width, ..limits };
    let (mut batch, seq_state) =
        (Batch::default(), SeqState { windows: &[0, 1][..2.min(window)], ..SeqState::default() });
    batch.push_with_state(0, prompt, &[1, 0], prompt.len(), seq_state);
    let mut runner = PlanRunner::on(&ReferenceDevice::default(), &model.plan, limits).unwrap();
    runner.step(&batch).unwrap().chunks(vocabulary).map(<[f32]>::to_vec).collect()
}

#[test]
fn the_scalar_device_matches_transformers_at_every_position() {
    for path in models() {
        let golden = golden(&path);
        let rows = scalar_logits(&path, &ids(&golden["prompt_ids"]));
        assert!(largest_gap(&rows[rows.len() - 1], &floats(&golden["last_logits"])) < TOLERANCE, "{path:?}");
        for (row, best) in rows.iter().zip(ids(&golden["argmax"])) {
            assert!(row.iter().all(|&logit| logit < row[best as usize] + TOLERANCE), "{path:?}");
        }
    }
}

#[test]
fn other_settings_and_long_prompts_match_transformers() {
    for variant in read_json(fixture("variants.json")).as_array().unwrap() {
        let (name, changes) = (variant["model"].as_str().unwrap(), variant["config"].as_object().unwrap());
        let copy =
            changes.iter().fold(Copy::of(name), |copy, (key, value)| copy.set("config.json", key, value.clone()));
        let logits = copy.load().unwrap().logits(Prompt::Ids(ids(&variant["prompt_ids"]))).unwrap();
        let gap = largest_gap(&logits, &floats(&variant["last_logits"]));
        assert!(gap < TOLERANCE, "{name} with {changes:?}: {gap}");
    }
}

/// Compares a model with the entry of `variants.json` that has this name and these changes to its config.
#[track_caller]
fn assert_matches_variant(model: tokenmill::Result<Model>, name: &str, changes: &Value) {
    let variants = read_json(fixture("variants.json"));
    let is_wanted = |variant: &&Value| variant["model"] == name && variant["config"] == *changes;
    let variant = variants.as_array().unwrap().iter().find(is_wanted).unwrap();
    let logits = model.unwrap().logits(Prompt::Ids(ids(&variant["prompt_ids"]))).unwrap();
    let gap = largest_gap(&logits, &floats(&variant["last_logits"]));
    assert!(gap < TOLERANCE, "{name} with {changes}: {gap}");
}

/// The changes to a config that give it YaRN, with some more settings.
fn yarn(more: Value) -> Value {
    let mut scaling = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128});
    scaling.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json!({"rope_scaling": scaling})
}

fn gguf_with_yarn() -> gguf::File {
    let mut file = gguf::File::read(&tiny("qwen3/model.gguf"));
    file.set_text("qwen3.rope.scaling.type", "yarn");
    file.set_number("qwen3.rope.scaling.factor", 4);
    file.set_number("qwen3.rope.scaling.original_context_length", 128);
    file.set_number("qwen3.context_length", 128);
    file
}

#[test]
fn yarn_in_gguf_agrees_with_the_folder_and_stretches_the_context() {
    assert_eq!(gguf_with_yarn().load().unwrap().info().context, 512);
    assert_matches_variant(gguf_with_yarn().load(), "qwen3", &yarn(json!({})));

    // The first are llama.cpp's names, and the second Ollama's.
    let expected = yarn(json!({"attention_factor": 1.4, "beta_fast": 8, "beta_slow": 2, "truncate": false}));
    for prefix in ["qwen3.rope.scaling.yarn_", "qwen3.rope.scaling."] {
        let mut file = gguf_with_yarn();
        file.set_float("qwen3.rope.scaling.yarn_attn_factor", 1.4);
        file.set_flag("qwen3.rope.scaling.yarn_truncate", false);
        file.set_float(&format!("{prefix}beta_fast"), 8.0);
        file.set_float(&format!("{prefix}beta_slow"), 2.0);
        assert_matches_variant(file.load(), "qwen3", &expected);
    }
}

#[test]
fn attn_factor_multiplies_the_attention_factor_of_yarn_in_both_formats() {
    let cancelling = 1.0 / (1.0 + 0.1 * 4f32.ln());
    for (multiplier, expected) in [(1.0, json!({})), (cancelling, json!({"attention_factor": 1.0}))] {
        let scaling = yarn(json!({"attn_factor": multiplier}))["rope_scaling"].take();
        let folder = Copy::of("qwen3").set("config.json", "rope_scaling", scaling);
        let mut file = gguf_with_yarn();
        file.set_float("qwen3.rope.scaling.yarn_attn_factor", multiplier);
        for model in [folder.load(), file.load()] {
            assert_matches_variant(model, "qwen3", &yarn(expected.clone()));
        }
    }
}

#[test]
fn gguf_keys_for_windows_and_for_layers_without_rope_are_honoured() {
    let mut file = gguf::File::read(&tiny("smollm3/model.gguf"));
    file.set_flags("smollm3.attention.rope_pattern", &[false, true, false, true]);
    assert_matches_variant(file.load(), "smollm3", &json!({"no_rope_layers": [0, 1, 0, 1]}));

    // Mistral is Llama with a window.
    let mut file = gguf::File::read(&tiny("llama/model.gguf"));
    file.set_number("llama.attention.sliding_window", 16);
    let folder = Copy::of("llama").set("config.json", "model_type", json!("mistral"));
    let folder = folder.set("config.json", "sliding_window", json!(16));
    let [found, expected] =
        [file.load(), folder.load()].map(|model| model.unwrap().logits(Prompt::Ids((10..70).collect())).unwrap());
    assert!(largest_gap(&found, &expected) < TOLERANCE);
}

#[test]
fn gguf_keys_that_a_family_does_not_implement_are_refused_unless_they_change_nothing() {
    let plain = gguf::File::read(&tiny("qwen3/model.gguf"));
    for (key, harmless, harmful) in [
        ("qwen3.logit_scale", 1.0, 0.5),
        ("qwen3.residual_scale", 0.0, 0.2),
        ("qwen3.embedding_scale", 1.0, 12.0),
        ("qwen3.attention.scale", 32f32.sqrt().recip(), 1.0),
        ("qwen3.attention.clamp_kqv", 0.0, 8.0),
        ("qwen3.attention.max_alibi_bias", 0.0, 8.0),
    ] {
        let mut file = plain.clone();
        file.set_float(key, harmless);
        file.load().unwrap();
        file.set_float(key, harmful);
        assert_refused(file.load(), &[key]);
    }
    let mut file = plain.clone();
    file.set_number("qwen3.attention.sliding_window", 512);
    file.load().unwrap();
    file.set_number("qwen3.attention.sliding_window", 511);
    assert_refused(file.load(), &["qwen3.attention.sliding_window"]);

    let mut file = plain.clone();
    file.set_flags("qwen3.attention.rope_pattern", &[true, false]);
    assert_refused(file.load(), &["qwen3.attention.rope_pattern"]);

    let mut file = plain;
    file.set_number("prism.hadamard.version", 1);
    assert_refused(file.load(), &["prism.hadamard.version"]);
}

#[test]
fn a_seed_gives_the_same_bits_cold_cached_and_in_a_crowd() {
    // Some prompts continue others, and some part from them.
    let prompt = |seed: u32| Prompt::Ids((0..30 + seed * 55).map(|i| (i * i + seed % 2 * (i / 150)) % 490).collect());
    let reply = |model: &Model, seed: u32| -> Vec<Logprobs> {
        let settings = with(|s: &mut Settings| {
            (s.temperature, s.seed, s.max_tokens) = (Some(1.0), Some(seed.into()), Some(25));
            (s.ignore_eos, s.log_probabilities) = (true, Some(2));
        });
        model.generate(prompt(seed), &settings).unwrap().finish().unwrap().logprobs
    };
    for name in ["qwen3", "mistral", "phi3", "qwen3_5_moe", "gemma4", "gemma4_moe"] {
        let load = |threads| {
            let options = with(|o: &mut LoadOptions| {
                (o.threads, o.quant, o.context) = (Some(threads), Some(Quant::Q8), Some(400))
            });
            Model::load_with(tiny(name), &options).unwrap()
        };
        let alone: Vec<_> = (0..6).map(|seed| reply(&load(1), seed)).collect();
        assert_ne!(alone[0], alone[1]);
        let shared = &load(3);
        for seeds in [vec![0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0], vec![3], vec![5, 2]] {
            thread::scope(|scope| {
                for seed in seeds {
                    let expected = &alone[seed as usize];
                    scope.spawn(move || assert!(reply(shared, seed) == *expected, "{name}"));
                }
            });
        }
    }
}

#[test]
fn a_second_turn_reuses_the_first_whatever_the_layers() {
    for (name, think) in [("qwen3_5", None), ("qwen3_5", Some(true)), ("gemma3", None), ("mistral", None)] {
        let (model, mut chat) =
            (Model::load(tiny(name)).unwrap(), Chat::new(vec![Message::user("The old mill. ".repeat(20))]));
        chat.think = think;
        let first = model.generate(chat.clone(), &greedy(150)).unwrap().finish().unwrap();
        // The history has neither the thought that the prompt opened, nor the reply's own tokens.
        chat.messages.extend([Message::assistant("Yes."), Message::user("And the river?")]);
        let [second, cold] = [&model, &Model::load(tiny(name)).unwrap()]
            .map(|model| model.generate(chat.clone(), &greedy(5)).unwrap().finish().unwrap());
        assert!(second.timings.cached_tokens + 2 >= first.prompt_ids.len(), "{name}: {:?}", second.timings);
        assert_eq!(second.output_ids, cold.output_ids);

        // A prompt that does go on from a reply pays only for that reply's last token.
        let onward = [&second.prompt_ids[..], &second.output_ids, &[7]].concat();
        let third = model.generate(Prompt::Ids(onward.clone()), &greedy(1)).unwrap().finish().unwrap();
        assert_eq!(third.timings.cached_tokens, onward.len() - 2, "{name}");
    }
}

#[test]
fn the_text_model_of_a_multimodal_release_loads_and_says_so() {
    // Gemma 3's leave out what Transformers has defaults for, and nest their tensors in a way of their own.
    let mut text = read_json(tiny("gemma3/config.json"));
    text.as_object_mut()
        .unwrap()
        .retain(|key, _| !["rope_theta", "rope_local_base_freq", "sliding_window_pattern"].contains(&&**key));
    let config = json!({"model_type": "gemma3", "text_config": text, "vision_config": {}});
    let copy = Copy::of("gemma3").edit("config.json", |bytes| *bytes = config.to_string().into()).edit(
        "model.safetensors",
        |bytes| {
            let tensors = safetensors::SafeTensors::deserialize(bytes).unwrap().tensors();
            let more = ("vision_tower.patches.weight".to_owned(), tensors[0].1.clone());
            let nested = tensors.into_iter().map(|(name, tensor)| (format!("language_model.{name}"), tensor));
            *bytes = safetensors::serialize(nested.chain([more]), None).unwrap();
        },
    );
    let (model, plain) = (copy.load().unwrap(), Model::load(tiny("gemma3")).unwrap());
    assert_eq!(model.logits("The old mill by the river").unwrap(), plain.logits("The old mill by the river").unwrap());
    assert!(model.info().warnings[0].contains("images") && plain.info().warnings.is_empty());
}

#[test]
fn newer_gemma_4_configs_give_the_heads_layer_by_layer() {
    let copy = Copy::of("gemma4_moe").set("config.json", "global_head_dim", Value::Null).set(
        "config.json",
        "num_global_key_value_heads",
        Value::Null,
    );
    let copy = copy.set("config.json", "per_layer_config", json!({"01": {"head_dim": 64, "num_key_value_heads": 1}}));
    assert_eq!(
        copy.load().unwrap().logits("mill").unwrap(),
        Model::load(tiny("gemma4_moe")).unwrap().logits("mill").unwrap()
    );
}

#[test]
fn unified_gemma_4_has_defaults_of_its_own_and_no_input_for_each_layer() {
    let mut text = read_json(tiny("gemma4/config.json"))["text_config"].take();
    let defaults = ["max_position_embeddings", "tie_word_embeddings", "sliding_window"];
    text.as_object_mut().unwrap().retain(|key, _| !key.contains("per_layer") && !defaults.contains(&&**key));
    text["model_type"] = "gemma4_unified_text".into();
    for config in [json!({"model_type": "gemma4_unified", "text_config": text}), text] {
        let copy = Copy::of("gemma4").edit("config.json", |bytes| *bytes = config.to_string().into());
        let copy = copy.edit("model.safetensors", |bytes| {
            let mut tensors = safetensors::SafeTensors::deserialize(bytes).unwrap().tensors();
            tensors.retain(|(name, _)| !name.contains("per_layer"));
            let eye = ("model.vision_embedder.pos_embedding".to_owned(), tensors[0].1.clone());
            tensors.extend(config.get("text_config").map(|_| eye));
            *bytes = safetensors::serialize(tensors, None).unwrap();
        });
        // These are Transformers' first logits. The prompt is longer than the window of the other Gemma 4.
        let expected = [-4.8765, -0.8326, -0.4535, -2.5171, -0.1425, 1.3449, -0.7746, -0.0926];
        let logits = copy.load().unwrap().logits(Prompt::Ids((0..600).map(|at| 20 + at % 400).collect())).unwrap();
        assert!(largest_gap(&logits[..8], &expected) < TOLERANCE, "{:?}", &logits[..8]);
    }
}

#[test]
fn what_a_family_does_not_implement_is_refused_by_name() {
    for (name, key, value, cause) in [
        ("gemma3", "attn_logit_softcapping", json!(50.0), "attn_logit_softcapping"),
        ("gemma3", "use_bidirectional_attention", json!("all"), "use_bidirectional_attention"),
        ("gemma4", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma3", "hidden_activation", json!("relu"), "hidden_activation"),
        ("gemma3", "layer_types", json!(["full_attention"]), "layer_types"),
        ("mistral", "layer_types", json!(["chunked_attention", "full_attention"]), "chunked_attention"),
        ("mistral", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "dynamic"),
        ("mistral", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("phi3", "rope_scaling", json!({"type": "longrope", "short_factor": [1], "long_factor": [1]}), "short_factor"),
        ("smollm3", "no_rope_layers", json!([1]), "no_rope_layers"),
        ("qwen3_moe", "num_experts_per_tok", json!(9), "9 of 8"),
        ("qwen3_moe", "moe_intermediate_size", json!(64), "experts.0.gate_proj.weight"),
        ("qwen3_moe", "mlp_only_layers", json!([1]), "layers.1.mlp.gate_proj.weight"),
        ("qwen3_5_moe", "attn_output_gate", json!(false), "attn_output_gate"),
        ("qwen3_5_moe", "linear_conv_kernel_dim", json!(3), "conv1d.weight"),
        ("gemma4_moe", "num_kv_shared_layers", json!(1), "num_kv_shared_layers"),
        ("gemma4_moe", "attention_k_eq_v", json!(false), "k_proj.weight"),
        ("gemma4_moe", "per_layer_config", json!({"0": {"hidden_size": 8}}), "per_layer_config.0.hidden_size"),
    ] {
        assert_refused(Copy::of(name).set("config.json", key, value).load(), &[cause]);
    }
}

/// Gives each setting of a folder some odd values, one at a time.
pub fn assert_no_setting_panics(copy: &Copy) {
    let config = read_json(copy.path("config.json"));
    let name = &config["model_type"];
    let mut refused = 0;
    for key in config.as_object().unwrap().keys() {
        for value in [json!(0), json!(1), json!(16_777_216), json!([]), Value::Null] {
            let mut config = config.clone();
            config[key] = value;
            fs::write(copy.path("config.json"), config.to_string()).unwrap();
            let error = copy.load().and_then(|model| model.logits(Prompt::Ids(vec![1, 2]))).err();
            let is_clear = error.as_ref().is_none_or(|error| error.kind() != tokenmill::ErrorKind::Runtime);
            assert!(is_clear, "{key} of {name}: {error:?}");
            refused += usize::from(error.is_some());
        }
    }
    assert!(refused > 40, "{name}: {refused}");
}

#[test]
fn no_value_of_a_setting_causes_a_panic() {
    for name in ["phi3", "qwen3_5_moe", "gemma4_moe"] {
        assert_no_setting_panics(&Copy::of(name));
    }
}

#[test]
fn a_window_that_covers_the_context_is_no_window() {
    let load = |window: Value| Copy::of("phi3").set("config.json", "sliding_window", window).load().unwrap();
    let unwindowed = load(Value::Null);
    for window in [512, 262_144] {
        let model = load(json!(window));
        assert_eq!(model.info().cache_bytes_per_sequence, 0);
        assert_eq!(model.info().cache_bytes_per_token, unwindowed.info().cache_bytes_per_token);
        assert_eq!(model.logits("mill").unwrap(), unwindowed.logits("mill").unwrap());
    }
    assert!(load(json!(511)).info().cache_bytes_per_sequence > 0);
}

#[test]
fn a_gguf_file_may_have_a_tensor_for_each_expert() {
    let mut file = gguf::File::read(&tiny("qwen3_5_moe/model.gguf"));
    let logits = |file: &gguf::File| file.load().unwrap().logits(Prompt::Ids(vec![5, 60, 7])).unwrap();
    let expected = logits(&file);
    let (stacks, others): (Vec<_>, _) = file.tensors.into_iter().partition(|tensor| tensor.name.contains("_exps."));
    assert!(!stacks.is_empty());
    file.tensors = others;
    for stack in stacks {
        for (expert, data) in stack.data.chunks(stack.data.len() / stack.shape[2] as usize).enumerate() {
            let name = stack.name.replace("_exps.", &format!(".{expert}."));
            file.tensors.push(gguf::Tensor {
                name,
                shape: stack.shape[..2].to_vec(),
                kind: stack.kind,
                data: data.to_vec(),
            });
        }
    }
    assert_eq!(logits(&file), expected);
}

#[test]
fn a_folder_with_only_mistrals_own_tokenizer_file_names_the_remedy() {
    let folder = Copy::of("mistral");
    fs::rename(folder.path("tokenizer.json"), folder.path("tekken.json")).unwrap();
    assert_refused(folder.load(), &["tokenizer.json", "GGUF file"]);
}
