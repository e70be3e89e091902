//! Drafts change no token, and the heads that draft match Transformers.

use std::thread;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;
use tokenmill::{Chat, Draft, Kv, LoadOptions, Message, Prompt, Reply, Tool, ToolChoice};
use tokenmill_core::{Batch, Device, Limits, PlanRunner, ReferenceDevice, Runner, SeqState};
use tokenmill_cpu::CpuDevice;
use tokenmill_models::{DraftVocabulary, Source};

use crate::*;

const TOLERANCE: f32 = 0.08;

fn drafting(draft: Draft, length: Option<usize>) -> LoadOptions {
    with(|options: &mut LoadOptions| {
        options.draft = draft;
        options.draft_tokens = length;
    })
}

fn load(path: &Path, draft: Draft, length: Option<usize>) -> tokenmill::Result<Model> {
    Model::load_with(path, &drafting(draft, length))
}

fn argmax(logits: &[f32]) -> u32 {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32
}

/// A model with its head, on the scalar device and on the CPU.
fn runners(model: &Path, head: Option<&Path>) -> [PlanRunner; 2] {
    let devices: [&dyn Device; 2] = [&ReferenceDevice::default(), &CpuDevice::new(None, Some(2)).unwrap()];
    devices.map(|device| runner(device, model, head, DraftVocabulary::Whole))
}

fn runner(device: &dyn Device, model: &Path, head: Option<&Path>, vocabulary: DraftVocabulary) -> PlanRunner {
    let head = head.map(|path| Source::open(path).unwrap());
    let model = Source::open(model).unwrap().with_draft_head(None, head.as_ref(), vocabulary).unwrap();
    let limits = Limits { rows: 128, output_rows: 1, sequences: 1, context: 192, pages: 3, ..Limits::default() };
    let limits = Limits {
        vocabulary: model.sizes.vocabulary,
        window: model.plan.window(),
        seq_states: 1,
        is_recurrent: true,
        ..limits
    };
    let limits = Limits { input_embed_rows: 1, input_embed_width: model.sizes.width, ..limits };
    PlanRunner::on(device, &model.plan, limits).unwrap()
}

fn span(runner: &PlanRunner, start: usize, tokens: &[u32]) -> Batch {
    let (mut batch, windows) = (Batch::default(), &[0, 1][..2.min(runner.limits().window)]);
    batch.push_with_state(start, tokens, &[2, 0], 1, SeqState { windows, ..SeqState::default() });
    batch
}

fn draft(runner: &mut PlanRunner, position: usize, token: u32, hidden: &[f32]) -> [Vec<f32>; 2] {
    let mut batch = span(runner, position, &[token]);
    batch.add_input_embeds(hidden, hidden.len(), None);
    runner.draft(&batch).unwrap().map(<[f32]>::to_vec)
}

fn assert_own_head_matches(model: &Path) {
    let golden = read_json(tiny("qwen3_5/golden_mtp.json"));
    let (tokens, expected) = (ids(&golden["ids"]), ids(&golden["argmax"]));
    for mut runner in runners(model, None) {
        let (mut done, mut logits) = (0, Vec::new());
        // Chunks of several sizes, with a draft after each.
        for len in [1, 1, 2, 7].into_iter().cycle() {
            let end = (done + len).min(tokens.len() - 1);
            if end == done {
                break;
            }
            runner.step(&span(&runner, done, &tokens[done..end])).unwrap();
            let hidden = runner.hidden(0).unwrap().to_vec();
            ([logits, _], done) = (draft(&mut runner, end, tokens[end], &hidden), end);
            let gap = logits[argmax(&logits) as usize] - logits[expected[end - 1] as usize];
            assert!(gap < TOLERANCE, "{model:?} at {end}: {gap}");
        }
        assert!(largest_gap(&logits, &floats(&golden["last_logits"])) < TOLERANCE, "{model:?}");
    }
}

fn assert_drafter_matches(model: &Path, drafter: &Path) {
    let golden = read_json(tiny("gemma4/drafter/golden.json"));
    let prompt = ids(&golden["prompt_ids"]);
    for mut runner in runners(model, Some(drafter)) {
        let mut token = argmax(runner.step(&span(&runner, 0, &prompt)).unwrap());
        assert_eq!(token, golden["first_id"]);
        let mut hidden = runner.hidden(0).unwrap().to_vec();
        for (id, expected) in ids(&golden["draft_ids"]).into_iter().zip(golden["draft_logits"].as_array().unwrap()) {
            let logits;
            [logits, hidden] = draft(&mut runner, prompt.len(), token, &hidden);
            token = argmax(&logits);
            assert!(token == id && largest_gap(&logits, &floats(expected)) < TOLERANCE, "{drafter:?}");
        }
    }
}

#[test]
fn the_heads_draft_what_transformers_does() {
    assert_own_head_matches(&tiny("qwen3_5"));
    assert_drafter_matches(&tiny("gemma4"), &tiny("gemma4/drafter"));
}

#[test]
#[ignore = "needs the outside files"]
fn so_do_they_in_gguf_and_either_format_drafts_for_the_other() {
    assert_own_head_matches(&outside("tiny/qwen3_5/model.gguf"));
    assert_drafter_matches(&outside("tiny/gemma4/model.gguf"), &outside("tiny/gemma4/drafter/model.gguf"));
    for name in ["llama", "mistral", "qwen2", "qwen3", "qwen3_5", "gemma3", "gemma4"] {
        let folder = outside("tiny").join(name);
        load(&folder.join("model.gguf"), Draft::Model(folder), None).unwrap();
    }
    assert_eq!(load(&outside("tiny/gemma4/model.gguf"), Draft::Mtp, None).unwrap().info().draft, "mtp");
}

#[test]
#[ignore = "needs the outside files"]
fn an_mtp_file_is_found_beside_the_model_among_others_that_do_not_fit() {
    let folder = TempDir::new().unwrap();
    let copy =
        |from: &str, to: &str| fs::copy(outside(&format!("tiny/{from}/model.gguf")), folder.path().join(to)).unwrap();
    let drafter = |name: &str, draft: Draft| load(&folder.path().join(name), draft, None).map(|it| it.info().draft);
    for (from, to) in [("gemma4", "dense.gguf"), ("gemma4_moe", "moe.gguf"), ("llama", "mtp-a.gguf")] {
        copy(from, to);
    }
    assert_eq!(drafter("dense.gguf", Draft::Auto).unwrap(), "auto");
    copy("gemma4/drafter", "MTP-b.GGUF");
    copy("llama", "MTP-a.gguf");
    assert_eq!(drafter("dense.gguf", Draft::Auto).unwrap(), "auto+mtp");
    assert_eq!(drafter("dense.gguf", Draft::Mtp).unwrap(), "mtp");
    assert_eq!(drafter("moe.gguf", Draft::Auto).unwrap(), "auto");
}

#[test]
fn the_default_takes_a_head_unless_that_could_cost_the_user_something() {
    let cache = TempDir::new().unwrap();
    for name in ["qwen3_5", "gemma4"] {
        let drafter =
            |change: &dyn Fn(&mut LoadOptions)| Model::load_with(tiny(name), &with(change)).unwrap().info().draft;
        assert_eq!(drafter(&|_| ()), "auto+mtp");
        assert_eq!(drafter(&|options| options.memory = Some(1 << 34)), "auto");
        assert_eq!(drafter(&|options| options.cache_dir = Some(cache.path().into())), "auto");
    }
    let damaged = Copy::of("gemma4").edit("drafter/config.json", |bytes| bytes.push(b'{'));
    assert_eq!(damaged.load().unwrap().info().draft, "auto");
    assert_eq!(Model::load(tiny("qwen3_5_moe")).unwrap().info().draft, "auto");
}

/// A copy of a tiny model whose vocabulary is padded with rows of the old one.
fn with_vocabulary(name: &str, size: usize) -> Copy {
    let config = fs::read_to_string(tiny(name).join("config.json")).unwrap();
    let config = ["\"vocab_size\": ", "\"vocab_size_per_layer_input\": "]
        .iter()
        .fold(config, |config, key| config.replace(&format!("{key}512"), &format!("{key}{size}")));
    Copy::of(name).edit("config.json", |bytes| *bytes = config.into()).edit_tensors(|tensors| {
        let tables = tensors.iter_mut().filter(|(name, _)| name.contains("embed_tokens") || name.contains("lm_head"));
        for (_, (_, shape, data)) in tables {
            let rows = Vec::from_iter(data.chunks(data.len() / 512));
            *data = Vec::from_iter((0..size).map(|id| rows[(id + id / 512) % 512])).concat();
            shape[0] = size;
        }
    })
}

/// With a short vocabulary, a head must give the logits that the whole one has for those ids.
pub fn assert_short_vocabularies_match(device: &dyn Device, tolerance: f32) {
    let gemma = ["gemma4", "gemma4/drafter"].map(|name| with_vocabulary(name, 239_104));
    let qwen = with_vocabulary("qwen3_5", 66_048);
    for (model, head, characters) in [(&qwen, None, 0..0), (&gemma[0], Some(gemma[1].0.path()), 236_743..238_791)] {
        let [whole, short] = [DraftVocabulary::Whole, DraftVocabulary::Short].map(|vocabulary| {
            let mut runner = runner(device, model.0.path(), head, vocabulary);
            runner.step(&span(&runner, 0, &[5, 6, 7])).unwrap();
            let hidden = runner.hidden(0).unwrap().to_vec();
            draft(&mut runner, 3, 8, &hidden)
        });
        let expected = [&whole[0][..65_536], &whole[0][characters]].concat();
        assert_eq!(short[0].len(), expected.len());
        assert!(largest_gap(&short[0], &expected) <= tolerance && largest_gap(&short[1], &whole[1]) <= tolerance);
    }
}

#[test]
fn a_short_vocabulary_leaves_out_only_logits() {
    assert_short_vocabularies_match(&CpuDevice::new(None, Some(2)).unwrap(), 0.0);
}

#[test]
fn drafts_come_from_an_earlier_reply_only_under_its_salt_and_unless_it_was_to_be_forgotten() {
    let model = load(&tiny("llama"), Draft::Auto, Some(4)).unwrap();
    let accepted = |salt: Option<&str>, forget: bool| {
        let mut settings = greedy(61);
        (settings.temperature, settings.seed, settings.ignore_eos) = (Some(3.0), Some(1), true);
        (settings.cache_salt, settings.forget) = (salt.map(String::from), forget);
        model.generate("mill", &settings).unwrap().finish().unwrap().timings.accepted_tokens
    };
    let when_new = accepted(None, true);
    for salt in [None, Some("a"), Some("b")] {
        assert_eq!([accepted(salt, true), accepted(salt, false)], [when_new; 2]);
        assert!(accepted(salt, false) > when_new + 30);
    }
}

#[test]
fn what_a_schema_forces_is_drafted() {
    let mut settings = greedy(200);
    settings.json_schema = Some(json!({"const": "0a1b2c3d4e5f6g7h8i9j-A.B,C;D:E!F?G(H)I[J]K"}));
    let accepted = [Draft::Ngram, Draft::Auto].map(|draft| {
        let model = load(&tiny("llama"), draft, Some(3)).unwrap();
        model.generate("mill", &settings).unwrap().finish().unwrap().timings.accepted_tokens
    });
    assert!(accepted[1] > 20 + accepted[0], "{accepted:?}");
}

/// Replies that run together, and then go on from the cache. A bias toward a few tokens makes some drafts hold.
fn replies(model: &Model, seed: u64, temperature: f32) -> Vec<Reply> {
    let reply = |(number, len): (u64, u32)| {
        let settings = with(|settings: &mut Settings| {
            (settings.temperature, settings.seed) = (Some(temperature), Some(seed + number));
            (settings.max_tokens, settings.ignore_eos, settings.log_probabilities) = (Some(40), true, Some(1));
            settings.logit_bias = (0..number as u32).map(|id| (300 + id, 14.0)).collect();
            settings.repeat_penalty = Some(if number == 2 { 1.05 } else { 1.0 });
        });
        let mut prompt = Vec::from_iter((0..len).map(|i| (i * i + seed as u32) % 500));
        let first = model.generate(Prompt::Ids(prompt.clone()), &settings).unwrap().finish().unwrap();
        prompt.extend(first.output_ids.iter().chain(&[7]));
        [first, model.generate(Prompt::Ids(prompt), &settings).unwrap().finish().unwrap()]
    };
    thread::scope(|scope| {
        let threads = [(0, 1), (2, 50), (3, 110)].map(|request| scope.spawn(move || reply(request)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

proptest! {
    #![proptest_config(Config { cases: 4, rng_seed: RngSeed::Fixed(8), failure_persistence: None, max_shrink_iters: 0, ..Config::default() })]

    #[test]
    fn no_drafter_changes_a_token_or_its_odds(seed in 0..1000u64, warmth in 0..3u8, length in prop::option::weighted(0.8, 1..16usize)) {
        let temperature = f32::from(warmth) * 0.6;
        for (name, others) in [
            ("llama", vec![]),
            ("mistral", vec![]),
            ("phi3", vec![]),
            ("qwen3", vec![Draft::Model(tiny("qwen3_5"))]),
            ("qwen3_5", vec![Draft::Mtp, Draft::Model(tiny("qwen3_moe"))]),
            ("gemma3", vec![]),
            ("gemma4", vec![Draft::Mtp, Draft::Model(tiny("gemma4/drafter"))]),
        ] {
            let plain = replies(&load(&tiny(name), Draft::None, None).unwrap(), seed, temperature);
            prop_assert!(plain.iter().all(|reply| reply.timings.drafted_tokens == 0));
            for draft in [Draft::Auto, Draft::Ngram, Draft::Model(tiny(name))].into_iter().chain(others) {
                let drafted = replies(&load(&tiny(name), draft.clone(), length).unwrap(), seed, temperature);
                for (plain, drafted) in plain.iter().zip(&drafted) {
                    prop_assert_eq!((&plain.output_ids, &plain.logprobs), (&drafted.output_ids, &drafted.logprobs), "{} {:?}", name, draft);
                }
                let sum = |count: fn(&Reply) -> usize| drafted.iter().map(count).sum::<usize>();
                let (accepted, all) = (sum(|it| it.timings.accepted_tokens), sum(|it| it.timings.drafted_tokens));
                prop_assert!(length.is_none() || (accepted < all && (accepted > 0 || !matches!(draft, Draft::Ngram | Draft::Auto))));
            }
        }
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_at_any_temperature() {
    for (name, kv, temperature) in
        [("llama", Kv::F16, 0.0), ("qwen3_5", Kv::F16, 1.5), ("gemma4", Kv::F16, 0.7), ("qwen3_5_moe", Kv::Q8, 0.0)]
    {
        let mut options = drafting(Draft::Model(tiny(name)), Some(5));
        options.kv = kv;
        let (model, mut settings) = (Model::load_with(tiny(name), &options).unwrap(), greedy(151));
        (settings.ignore_eos, settings.temperature) = (true, Some(temperature));
        let timings = model.generate("mill", &settings).unwrap().finish().unwrap().timings;
        assert_eq!([timings.drafted_tokens, timings.accepted_tokens], [125; 2], "{name}");
    }
}

#[test]
fn schemas_tools_stop_strings_and_the_context_end_a_draft_where_they_would_a_reply() {
    let models = [Draft::None, Draft::Auto, Draft::Ngram, Draft::Model(tiny("qwen3_5")), Draft::Mtp].map(|draft| {
        let mut options = drafting(draft, Some(9));
        options.context = Some(500);
        Model::load_with(tiny("qwen3_5"), &options).unwrap()
    });
    let free = with(|settings: &mut Settings| (settings.temperature, settings.ignore_eos) = (Some(0.0), true));
    let text = models[0].generate("mill", &free).unwrap().finish().unwrap().reasoning.unwrap_or_default();
    let (mut stopping, mut formed) = (free.clone(), greedy(90));
    stopping.stop = vec![" the".into(), text.chars().skip(30).take(3).collect::<String>() + "!"];
    formed.json_schema = Some(json!({"type": "array", "items": {"enum": ["rye", "oats"]}, "minItems": 9}));
    let mut calling = Chat::new(vec![Message::user("Go")]);
    calling.set_tools(vec![Tool::new("tide", "", json!({"properties": {"a": {"enum": [1]}}})).unwrap()]);
    (calling.tool_choice, calling.think) = (ToolChoice::Named("tide".into()), Some(false));
    let mut answering = Chat::new(vec![Message::user("mill")]);
    answering.think = Some(false);
    for (chat, settings) in [(&answering, free), (&answering, stopping), (&answering, formed), (&calling, greedy(60))] {
        let replies = models.each_ref().map(|model| {
            let reply = model.generate(chat.clone(), &settings).unwrap().finish().unwrap();
            let calls = Vec::from_iter(reply.tool_calls.into_iter().map(|call| call.arguments));
            (reply.output_ids, reply.text, reply.stop_reason, reply.stop_string, calls)
        });
        assert!(replies.iter().all(|reply| *reply == replies[0]), "{replies:?}");
    }
}

#[test]
fn a_drafter_that_does_not_fit_is_refused_at_load() {
    for (name, draft, words) in [
        ("llama", Draft::Model(tiny("qwen3")), &["qwen3", "another vocabulary"][..]),
        ("llama", Draft::Model(tiny("bert")), &["no language model"]),
        ("llama", Draft::Model("ngrams".into()), &["neither auto, none, ngram, mtp", "ngrams"]),
        ("llama", Draft::Model(fixture("coreml/chunked")), &["cannot draft"]),
        ("llama", Draft::Mtp, &["no multi-token head"]),
        ("qwen3_5_moe", Draft::Mtp, &["no multi-token head"]),
        ("gemma3", Draft::Model(tiny("gemma4/drafter")), &["no use for Gemma 4's drafter"]),
        ("gemma4_moe", Draft::Mtp, &["a model of its own", "drafter"]),
        ("gemma4_moe", Draft::Model(tiny("gemma4/drafter")), &["this very model"]),
        ("gemma4/drafter", Draft::Auto, &["only drafts"]),
        ("bert", Draft::Ngram, &["takes no drafts"]),
        ("whisper", Draft::Ngram, &["takes no drafts"]),
        ("../coreml/chunked", Draft::Ngram, &["Core ML", "drop `draft`"]),
    ] {
        assert_refused(load(&tiny(name), draft, None), words);
    }
    for name in ["bert", "whisper", "../coreml/chunked"] {
        for draft in [Draft::Auto, Draft::None] {
            assert_eq!(load(&tiny(name), draft, None).unwrap().info().draft, "none");
        }
    }
}

#[test]
fn a_prompt_that_is_scored_a_row_at_a_time_is_not_changed_by_the_drafts_of_another_request() {
    let [plain, drafting] = [Draft::None, Draft::Ngram].map(|draft| load(&tiny("qwen3_5"), draft, Some(3)).unwrap());
    // The checkpoint before its last token leaves the first alone in a step.
    let score = |model: &Model, first: u32| {
        let mut settings = greedy(2);
        (settings.prompt_logprobs, settings.log_probabilities) = (Some(1), Some(1));
        let reply = model.generate(Prompt::Ids(vec![first, 8]), &settings).unwrap().finish().unwrap();
        (reply.prompt_logprobs, reply.logprobs)
    };
    let mut repeating = greedy(400);
    repeating.logit_bias = [(9, 100.0)].into();
    for first in 20..24 {
        let mut other = drafting.generate(Prompt::Ids(vec![9; 3]), &repeating).unwrap();
        other.next().unwrap().unwrap();
        assert_eq!(score(&drafting, first), score(&plain, first));
    }
}

#[test]
fn a_token_that_a_bias_imposes_is_drafted() {
    let mut settings = greedy(61);
    settings.logit_bias = [(9, 100.0)].into();
    let model = load(&tiny("llama"), Draft::Auto, Some(3)).unwrap();
    assert!(model.generate("mill", &settings).unwrap().finish().unwrap().timings.accepted_tokens > 38);
}
