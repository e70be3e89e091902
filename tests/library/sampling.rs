//! The prompt's logprobs, and the settings that llama.cpp and vLLM have beyond Transformers.

use tokenmill::{Prompt, Reply, StopReason};

use crate::*;

fn generate(model: &Model, prompt: &[u32], change: impl FnOnce(&mut Settings)) -> Reply {
    let mut settings = greedy(8);
    change(&mut settings);
    model.generate(Prompt::Ids(prompt.to_vec()), &settings).unwrap().finish().unwrap()
}

#[test]
fn the_prompts_logprobs_are_those_of_transformers() {
    for name in ["llama", "gemma3", "qwen3_5"] {
        let golden = read_json(tiny(name).join("golden.json"));
        let model = Model::load(tiny(name)).unwrap();
        let prompt = [ids(&golden["prompt_ids"]), vec![7]].concat();
        let logits = floats(&golden["last_logits"]);
        let expected = logits[7] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        // The second time, the prompt is in the prefix cache.
        for max_tokens in [1, 0] {
            let reply = generate(&model, &prompt, |s| (s.max_tokens, s.prompt_logprobs) = (Some(max_tokens), Some(1)));
            let scored = &reply.prompt_logprobs;
            assert_eq!((reply.output_ids.len(), reply.stop_reason), (max_tokens, StopReason::Length));
            assert_eq!(Vec::from_iter(scored.iter().map(|each| each.chosen.id)), prompt[1..]);
            assert_eq!(Vec::from_iter(scored.iter().map(|each| each.top_logprobs[0].id)), ids(&golden["argmax"]));
            let found = scored.last().unwrap().chosen.log_probability;
            assert!((found - expected).abs() < 0.05, "{name}: {found} against {expected}");
        }
    }
}

#[test]
fn stop_ids_a_minimum_length_and_allowed_ids_are_honoured() {
    let golden = read_json(tiny("llama").join("golden.json"));
    let model = Model::load(tiny("llama")).unwrap();
    let [prompt, greedy_ids] = ["prompt_ids", "greedy_ids"].map(|key| ids(&golden[key]));
    let stopped = generate(&model, &prompt, |s| s.stop_token_ids = vec![greedy_ids[2]]);
    assert_eq!((&stopped.output_ids[..], stopped.stop_reason), (&greedy_ids[..3], StopReason::Stop));

    let longer = generate(&model, &prompt, |s| (s.stop_token_ids, s.min_tokens) = (vec![greedy_ids[2]], Some(5)));
    assert_eq!(longer.output_ids[..2], greedy_ids[..2]);
    assert!(!longer.output_ids[..5].contains(&greedy_ids[2]));

    let allowed = generate(&model, &prompt, |s| (s.temperature, s.allowed_token_ids) = (Some(2.0), Some(vec![40, 41])));
    assert!(allowed.output_ids.len() == 8 && allowed.output_ids.iter().all(|id| [40, 41].contains(id)));
}

#[test]
fn dry_breaks_a_loop_and_xtc_drops_the_top_choice() {
    let model = Model::load(tiny("llama")).unwrap();
    let biased = |change: fn(&mut Settings)| {
        let reply = generate(&model, &[5], |settings| {
            settings.logit_bias = vec![(70, 100.0), (71, 70.0)];
            change(settings);
        });
        reply.output_ids
    };
    assert_eq!(biased(|_| {}), [70; 8]);
    // After three of a kind, a fourth would repeat a run of two.
    assert_eq!(biased(|s| s.dry_multiplier = Some(50.0))[..4], [70, 70, 70, 71]);
    let excluding = |s: &mut Settings| {
        (s.temperature, s.xtc_probability, s.xtc_threshold) = (Some(1.0), Some(1.0), Some(1e-20));
    };
    assert_eq!(biased(excluding), [71; 8]);
}

#[test]
fn a_gguf_file_without_sampling_keys_gets_those_of_its_family() {
    let mut file = gguf::File::read(&tiny("qwen3/model.gguf"));
    let sampling = |file: &gguf::File| file.load().unwrap().info().default_sampling.clone();
    assert_eq!(sampling(&file), [("temperature", 0.6), ("top_k", 20.0), ("top_p", 0.95)]);

    // They are used, and not only shown.
    let model = file.load().unwrap();
    let reply = |change: fn(&mut Settings)| {
        let mut settings = with(change);
        settings.seed = Some(1);
        settings.max_tokens = Some(30);
        model.generate("The old mill", &settings).unwrap().finish().unwrap().output_ids
    };
    assert_eq!(reply(|_| ()), reply(|s| (s.temperature, s.top_k, s.top_p) = (Some(0.6), Some(20), Some(0.95))));
    assert_ne!(reply(|_| ()), reply(|s| s.temperature = Some(0.0)));

    file.set_text("general.name", "Qwen3 4B Instruct 2507");
    assert_eq!(sampling(&file), [("temperature", 0.7), ("top_k", 20.0), ("top_p", 0.8)]);
    file.set_float("general.sampling.temp", 0.0);
    assert_eq!(sampling(&file), [("temperature", 0.0)]);

    // GGUF gives other publishers' models the architecture `llama` too.
    let mut file = gguf::File::read(&tiny("llama/model.gguf"));
    file.set_text("general.name", "Mistral-Small-3.2-24B-Instruct-2506");
    assert_eq!(sampling(&file), [("temperature", 0.15)]);
}
