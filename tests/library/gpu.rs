//! Whole models on a GPU, and split between it and the CPU. The tests that are ignored need an adapter, such as lavapipe.

use std::thread;

use tokenmill::{Audio, Device, Draft, Kv, LoadOptions, Prompt, Quant, Reply, SpeechSettings};
use tokenmill_core::{Batch, Device as _, Limits, PlanRunner, Runner, SeqState};
use tokenmill_cpu::CpuDevice;
use tokenmill_models::{DraftVocabulary, Source};

use crate::*;

/// The largest error that has been measured is 0.023, on a software driver.
const TOLERANCE: f32 = 0.06;

fn load(path: impl AsRef<Path>, change: impl FnOnce(&mut LoadOptions)) -> Model {
    let options = with(|options: &mut LoadOptions| {
        options.device = Device::Gpu;
        change(options);
    });
    let model = Model::load_with(path, &options).unwrap();
    assert_eq!(model.info().device, "gpu");
    model
}

#[test]
fn a_plan_that_is_split_at_any_layer_gives_the_same_bits() {
    let drafter = Source::open(&tiny("gemma4/drafter")).unwrap();
    let cpu = CpuDevice::new(None, Some(1)).unwrap();
    for (name, head) in [("gemma4", Some(&drafter)), ("qwen3_5", None)] {
        let model = Source::open(&tiny(name)).unwrap().with_draft_head(None, head, DraftVocabulary::Whole).unwrap();
        let limits = Limits { rows: 64, output_rows: 1, sequences: 1, context: 128, pages: 2, ..Limits::default() };
        let limits =
            Limits { vocabulary: 512, window: model.plan.window(), seq_states: 1, is_recurrent: true, ..limits };
        let limits = Limits { input_embed_rows: 1, input_embed_width: model.sizes.width, ..limits };
        let results = |mut runner: PlanRunner| {
            let span = |start: usize, len: u32| {
                let (mut batch, windows) = (Batch::default(), &[0, 1][..2.min(limits.window)]);
                batch.push_with_state(
                    start,
                    &Vec::from_iter(7..7 + len),
                    &[1, 0],
                    1,
                    SeqState { windows, ..SeqState::default() },
                );
                batch
            };
            let mut all = [span(0, 60), span(60, 9)].map(|batch| runner.step(&batch).unwrap().to_vec()).concat();
            let mut batch = span(69, 1);
            batch.add_input_embeds(runner.hidden(0).unwrap(), model.sizes.width, None);
            all.extend(runner.draft(&batch).unwrap().concat());
            all
        };
        let expected = results(PlanRunner::on(&cpu, &model.plan, limits).unwrap());
        for at in 1..=model.sizes.layers {
            let [front, back] = model.plan.split(at);
            let segments =
                vec![cpu.compile(&front, 0..1, &limits).unwrap(), cpu.compile(&back, 1..2, &limits).unwrap()];
            assert!(results(PlanRunner::new(segments, limits)) == expected, "{name} at {at}");
        }
    }
}

#[test]
fn options_that_contradict_a_gpu_are_refused() {
    let refused = |path: PathBuf, change: fn(&mut LoadOptions), words: &[&str]| {
        assert_refused(Model::load_with(path, &with(change)), words);
    };
    refused(tiny("llama"), |o| (o.device, o.gpu_layers) = (Device::Cpu, Some(1)), &["drop one or the other"]);
    refused(tiny("llama"), |o| (o.gpu_adapter, o.gpu_layers) = (Some(0), Some(0)), &["drop one or the other"]);
    refused(tiny("llama"), |o| (o.device, o.memory) = (Device::Gpu, Some(1 << 30)), &["drop `memory`"]);
    refused(fixture("coreml/qwen3_asr"), |o| (o.device, o.gpu_layers) = (Device::Gpu, Some(1)), &["Core ML"]);
    let options = with(|o: &mut LoadOptions| (o.device, o.gpu_layers) = (Device::Gpu, Some(0)));
    assert_eq!(Model::load_with(tiny("llama"), &options).unwrap().info().device, "cpu");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn every_family_matches_transformers_whole_and_split() {
    for path in families::models() {
        for layers in [None, Some(1)] {
            let model = load(&path, |o| o.gpu_layers = layers);
            assert_eq!(model.info().gpu_layers, layers.unwrap_or(model.info().layers));
            let gap = steps::largest_error(&model, &path);
            assert!(gap < TOLERANCE, "{path:?} with {layers:?}: {gap}");
        }
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_chat_with_images_matches_transformers_whole_and_split() {
    for (name, layers) in [("qwen3_vl", None), ("qwen3_vl", Some(2)), ("gemma3", None), ("gemma4_small", Some(1))] {
        let sighted = vision::Sighted::write(name);
        let model = sighted.load(|options| (options.device, options.gpu_layers) = (Device::Gpu, layers));
        assert_eq!(model.info().gpu_layers, layers.unwrap_or(model.info().layers));
        let gap = sighted.largest_error(&model);
        assert!(gap < TOLERANCE, "{name} with {layers:?}: {gap}");
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_seeded_family_matches_transformers_with_the_layers_that_have_kernels() {
    for (name, gpu_layers, missing) in [
        ("gpt_oss", 2, ""),
        ("ministral3", 2, ""),
        ("gemma2", 2, ""),
        ("lfm2_moe", 3, ""),
        ("nemotron_h", 1, "Mamba-2, so the first 3 of the 4 layers run on the CPU"),
        ("deepseek_v3", 0, "latent attention (MLA), so all 3 layers run on the CPU"),
    ] {
        let seeded = seeded::Seeded::write(name);
        let model = seeded.load(|options| options.device = Device::Gpu);
        assert_eq!(model.info().gpu_layers, gpu_layers, "{name}");
        assert!(model.info().warnings.concat().contains(missing), "{:?}", model.info().warnings);
        let gap = seeded.largest_error(&model);
        assert!(gap < TOLERANCE, "{name}: {gap}");
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn so_do_the_encoders_of_text_and_audio() {
    let golden = read_json(tiny("bert/golden.json"));
    let expected: Vec<Vec<f32>> = serde_json::from_value(golden["as_saved"].clone()).unwrap();
    let texts: Vec<String> = serde_json::from_value(golden["texts"].clone()).unwrap();
    for layers in [None, Some(1)] {
        let found = load(tiny("bert"), |o| o.gpu_layers = layers).embed(&texts[..expected.len()]).unwrap();
        assert!(largest_gap(&found.concat(), &expected.concat()) < 2e-3);
        for (name, case) in [("qwen3_asr", ""), ("whisper", "/cases/0")] {
            let settings = with(|s: &mut SpeechSettings| (s.max_tokens, s.no_fallback) = (Some(24), true));
            let (model, audio) =
                (load(tiny(name), |o| o.gpu_layers = layers), Audio::open(tiny("qwen3_asr/audio.wav")));
            let expected = ids(&read_json(tiny(name).join("golden.json")).pointer(case).unwrap()["greedy_ids"]);
            assert_eq!(model.transcribe(audio.unwrap(), &settings).unwrap().finish().unwrap().output_ids, expected);
        }
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn so_do_the_embedding_models_that_have_no_window_or_bias() {
    for name in ["nomic_bert", "qwen3_embedding"] {
        let (folder, recipe) = encoders::write(name);
        let found = load(folder.path(""), |_| ()).embed(&encoders::texts()).unwrap();
        let expected = Vec::from_iter((0..3).flat_map(|index| floats(&recipe["vectors"][index])));
        assert!(largest_gap(&found.concat(), &expected) < 2e-3, "{name}");
    }
}

fn reply(model: &Model, len: u32) -> Reply {
    let mut settings = greedy(20);
    (settings.ignore_eos, settings.log_probabilities, settings.logit_bias) =
        (true, Some(1), [(5, 30.0), (6, 29.0)].into());
    model.generate(Prompt::Ids((0..len).map(|i| 5 + i * i % 7 % 3).collect()), &settings).unwrap().finish().unwrap()
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_short_vocabulary_leaves_out_only_logits() {
    let adapter = &tokenmill_gpu::Adapter::all()[0];
    let device = tokenmill_gpu::GpuDevice::open(adapter, Default::default(), 2, false).unwrap();
    drafts::assert_short_vocabularies_match(&device, 1e-4);
}

#[test]
#[ignore = "needs a GPU adapter"]
fn drafts_change_no_bit() {
    for (name, draft, layers) in [
        ("qwen3_5", Draft::Mtp, None),
        ("qwen3_5", Draft::Auto, Some(1)),
        ("gemma4", Draft::Mtp, Some(1)),
        ("qwen3", Draft::Model(tiny("qwen3")), None),
    ] {
        let drafting = load(tiny(name), |o| (o.draft, o.gpu_layers, o.draft_tokens) = (draft.clone(), layers, Some(3)));
        let drafted = reply(&drafting, 60);
        assert!(drafted.timings.drafted_tokens > 0 && (drafted.timings.accepted_tokens > 0 || draft != Draft::Auto));
        let expected = reply(&load(tiny(name), |o| (o.draft, o.gpu_layers) = (Draft::None, layers)), 60);
        assert_eq!(drafted.output_ids, expected.output_ids, "{name}");
        assert_eq!(drafted.logprobs, expected.logprobs, "{name} with {draft:?}");
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_seed_gives_one_reply_in_any_batch_and_after_a_cache_hit() {
    for (name, kernels) in [("gemma4", "dot"), ("qwen3_5_moe", "plain")] {
        let load = || {
            load(tiny(name), |o| {
                (o.parallel, o.quant, o.gpu_kernels) = (Some(12), Some(Quant::Q8), Some(kernels.into()))
            })
        };
        let mut settings = greedy(12);
        (settings.temperature, settings.seed, settings.ignore_eos) = (Some(1.0), Some(7), true);
        settings.log_probabilities = Some(3);
        let start = |model: &Model, len: u32| {
            model.generate(Prompt::Ids((0..len).map(|i| i * i % 490).collect()), &settings).unwrap()
        };
        let lens = [2, 5, 9, 30, 64, 65, 70, 100, 130, 131, 200];
        let together = load();
        let crowded = lens.map(|len| start(&together, len)).map(|stream| stream.finish().unwrap());
        let alone = load();
        let mut cached = 0;
        for (len, crowded) in lens.into_iter().zip(crowded) {
            let reply = start(&alone, len).finish().unwrap();
            assert_eq!(reply.logprobs, crowded.logprobs, "{name} after {len} tokens");
            cached += reply.timings.cached_tokens;
        }
        assert!(cached > 0 && alone.info().gpu.as_ref().unwrap().is_batch_invariant);
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn the_kernels_that_are_not_batch_invariant_match_transformers_and_can_be_ruled_out() {
    let kernels = Some(tokenmill::gpus()[0].kernels.clone());
    for path in [tiny("gemma4"), tiny("qwen3_5_moe")] {
        let model = load(&path, |o| o.gpu_kernels.clone_from(&kernels));
        assert!(!model.info().gpu.as_ref().unwrap().is_batch_invariant);
        assert!(steps::largest_error(&model, &path) < TOLERANCE, "{path:?}");
    }
    let options =
        with(|o: &mut LoadOptions| (o.device, o.gpu_kernels, o.batch_invariant) = (Device::Gpu, kernels, true));
    assert_refused(Model::load_with(tiny("llama"), &options), &["not batch-invariant"]);
}

#[test]
#[ignore = "needs a GPU adapter"]
fn crowds_prefixes_and_a_cache_folder_agree_with_the_cpu() {
    let logits = |model: &Model, len: u32| model.logits(Prompt::Ids((0..len).map(|i| i * i % 490).collect())).unwrap();
    for (name, kv, quant) in [("gemma4", Kv::F16, None), ("qwen3_5", Kv::F16, None), ("qwen3", Kv::Q8, Some(Quant::Q8))]
    {
        let (folder, cpu) =
            (TempDir::new().unwrap(), with(|o: &mut LoadOptions| (o.device, o.quant) = (Device::Cpu, quant)));
        let restart = || load(tiny(name), |o| (o.kv, o.quant, o.cache_dir) = (kv, quant, Some(folder.path().into())));
        let (cpu, gpu) = (Model::load_with(tiny(name), &cpu).unwrap(), restart());
        let tolerance = if quant.is_some() { 0.5 } else { TOLERANCE };
        thread::scope(|scope| {
            for len in [3, 70, 75, 200, 290] {
                let (cpu, gpu) = (&cpu, &gpu);
                scope.spawn(move || {
                    assert!(largest_gap(&logits(gpu, len), &logits(cpu, len)) < tolerance, "{name}, {len}")
                });
            }
        });
        let (cold, warm) = (reply(&gpu, 300), reply(&gpu, 300));
        drop(gpu);
        let restored = reply(&restart(), 300);
        assert!(
            cold.timings.cached_tokens < 64
                && warm.timings.cached_tokens >= 256
                && restored.timings.cached_tokens == 256
        );
        assert!(warm.logprobs == cold.logprobs && restored.logprobs == cold.logprobs, "{name}");
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn layers_of_a_type_that_the_gpu_lacks_run_on_the_cpu_with_a_notice() {
    let mut options = quantized::options();
    options.device = Device::Gpu;
    let model = Model::load_with(quantized::folder("gptq-desc_act"), &options).unwrap();
    assert_eq!(model.info().device, "cpu");
    assert!(model.info().warnings.concat().contains("no kernels for INT4 weights with `desc_act`"));

    // Only the first layer has such a matrix, so the second stays on the GPU.
    let mut file = gguf::File::read(&tiny("llama/model.gguf"));
    let matrix = file.tensor("blk.0.ffn_up.weight");
    (matrix.kind, matrix.data) = (40, [&[0x18; 4][..], &[0x1b, 0xe4, 0x61, 0x9a].repeat(8)].concat().repeat(96));
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("m.gguf"), file.bytes()).unwrap();
    let model = Model::load_with(folder.path(), &with(|o: &mut LoadOptions| o.device = Device::Gpu)).unwrap();
    assert_eq!(model.info().gpu_layers, 1);
    assert!(model.info().warnings.concat().contains("no kernels for NVFP4 weights, so the first of the 2 layers"));
    assert!(largest_gap(&model.logits("mill").unwrap(), &file.load().unwrap().logits("mill").unwrap()) < TOLERANCE);
}

#[test]
#[ignore = "needs a GPU adapter"]
fn quantized_folders_run_on_the_gpu() {
    let (prompt, cases) = quantized::golden();
    let is_chosen = |path: &Path| ["mlx-mixed", "awq-moe", "gptq-channel"].iter().any(|name| path.ends_with(name));
    for (path, expected) in cases.into_iter().filter(|(path, _)| is_chosen(path)) {
        let model = load(&path, |options| options.tokenizer = quantized::options().tokenizer);
        let gap = largest_gap(&model.logits(Prompt::Ids(prompt.clone())).unwrap(), &expected);
        assert!(gap < 2.0 * TOLERANCE, "{path:?}: {gap}");
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn adapters_match_peft_and_share_a_batch() {
    for layers in [None, Some(1)] {
        let model = load(tiny("llama/model.gguf"), |o| (o.lora, o.gpu_layers) = (lora::with_both().lora, layers));
        let error = lora::error_of(&model, "plain+patterns");
        assert!(error < TOLERANCE, "{layers:?}: {error}");
    }
    lora::assert_a_mixed_batch_changes_no_bit(
        LoadOptions::default().with_device(Device::Gpu).with_batch_invariant(true),
    );
}

#[test]
#[ignore = "needs a GPU adapter"]
fn word_timestamps_match_transformers_whole_and_split() {
    for layers in [None, Some(1)] {
        words::assert_times_match_transformers(&load(tiny("whisper"), |o| o.gpu_layers = layers));
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_session_takes_tokens_and_embeddings() {
    let [model, other] = [(); 2].map(|()| load(tiny("llama"), |o| o.batch_invariant = true));
    session::assert_steps_change_no_bit(&model, &other, &session::STEPS);
    assert!(session::error_with_embeddings(&model, "llama") < TOLERANCE);
}
