//! ANEMLL bundles on the portable executor. The expected values are Transformers', or NumPy's for palettized weights.

use proptest::prelude::*;
use serde_json::json;
use tokenmill::{
    Chat, CoreMlPrefill, CoreMlUnits, Device, LoadOptions, Message, ModelInfo, Prompt, Quant, Reply, StopReason, Tool,
    ToolChoice,
};

use crate::*;

/// Each with the tiny model that it was made from.
const BUNDLES: [(&str, &str); 7] = [
    ("chunked", "llama"),
    ("monolithic", "qwen3"),
    ("argmax", "qwen3"),
    ("palettized", ""),
    ("rotating", "gemma3"),
    ("recurrent", "qwen3_5"),
    ("gemma4", "gemma4"),
];

const CHUNK: &str = "llama_FFN_PF_chunk_02of02.mlpackage";
const WEIGHTS: &str = "Data/com.apple.CoreML/weights/weight.bin";
const GRAPH: &str = "qwen_monolithic_full.mlmodelc/model.mil";

fn bundle(name: &str) -> PathBuf {
    fixture("coreml").join(name)
}

fn options(prefill: CoreMlPrefill) -> LoadOptions {
    with(|options: &mut LoadOptions| (options.device, options.coreml_prefill) = (Device::Cpu, prefill))
}

fn load(name: &str, prefill: CoreMlPrefill) -> Model {
    Model::load_with(bundle(name), &options(prefill)).unwrap()
}

fn reply(model: &Model, prompt: &[u32], count: usize) -> Reply {
    let mut settings = greedy(count);
    settings.ignore_eos = true;
    model.generate(Prompt::Ids(prompt.to_vec()), &settings).unwrap().finish().unwrap()
}

fn arbitrary(len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| (at * at + 3 * at) % 480 + 10).collect()
}

fn calls(model: &Model, name: &str) -> u64 {
    model.profile().iter().find(|part| part.name == name).map_or(0, |part| part.calls)
}

impl Copy {
    fn of_bundle(name: &str) -> Self {
        Self(TempDir::new().unwrap()).add(&bundle(name), Path::new(""), &|_| true)
    }

    fn replace(self, file: &str, old: &str, new: &str) -> Self {
        let text = fs::read_to_string(self.path(file)).unwrap();
        assert!(text.contains(old), "{old}");
        self.edit(file, |bytes| *bytes = text.replace(old, new).into())
    }

    fn load_bundle(&self) -> tokenmill::Result<Model> {
        Model::load_with(self.0.path(), &options(CoreMlPrefill::Auto))
    }
}

#[test]
fn every_bundle_matches_its_reference_in_every_prefill_mode() {
    for (name, source) in BUNDLES {
        let expected = read_json(if source.is_empty() {
            bundle(name).join("expected.json")
        } else {
            tiny(source).join("golden.json")
        });
        let prompt = ids(&expected["prompt_ids"]);
        for prefill in [CoreMlPrefill::Auto, CoreMlPrefill::Batch, CoreMlPrefill::Pad, CoreMlPrefill::Single] {
            let model = load(name, prefill);
            assert_eq!(reply(&model, &prompt, 24).output_ids, ids(&expected["greedy_ids"]), "{name} {prefill:?}");
            if model.info().gives_logits {
                let gap =
                    largest_gap(&model.logits(Prompt::Ids(prompt.clone())).unwrap(), &floats(&expected["last_logits"]));
                assert!(gap < 0.03, "{name} {prefill:?}: {gap}");
            }
        }
    }
}

#[test]
fn each_mode_makes_the_calls_that_it_should() {
    use CoreMlPrefill::*;
    // The calls of infer, prefill, infer_rotate and prefill_rotate, and whether there is a warning.
    let cases = [
        ("chunked", Auto, 21, [21, 0, 0, 0], false),
        ("chunked", Batch, 21, [5, 2, 0, 0], true),
        ("chunked", Batch, 16, [1, 2, 0, 0], true),
        ("chunked", Pad, 21, [1, 3, 0, 0], true),
        ("gemma4", Auto, 21, [5, 2, 0, 0], false),
        ("rotating", Pad, 13, [1, 2, 0, 0], false),
        ("rotating", Pad, 29, [0, 2, 5, 1], false),
        ("rotating", Batch, 32, [0, 2, 8, 1], false),
        ("recurrent", Auto, 8, [0, 2, 0, 0], false),
        ("recurrent", Pad, 11, [3, 2, 0, 0], true),
    ];
    for (name, prefill, len, expected, warns) in cases {
        let model = load(name, prefill);
        model.logits(Prompt::Ids(arbitrary(len))).unwrap();
        let found = ["infer", "prefill", "infer_rotate", "prefill_rotate"]
            .map(|function| calls(&model, &format!("chunk 2 {function}")));
        assert_eq!((found, calls(&model, "head")), (expected, 1), "{name} {prefill:?} {len}");
        assert_eq!(!model.info().warnings.is_empty(), warns, "{name} {prefill:?}");
    }
}

#[test]
fn a_state_is_continued_always_and_rewound_only_where_it_can_be() {
    for (name, len, rewinds) in
        [("chunked", 30, true), ("rotating", 10, true), ("rotating", 30, false), ("recurrent", 10, false)]
    {
        let (model, prompt) = (load(name, CoreMlPrefill::Auto), arbitrary(len));
        let continued = [prompt.clone(), reply(&model, &prompt, 3).output_ids, vec![40]].concat();
        // The last sampled token was not fed.
        assert_eq!(reply(&model, &continued, 1).timings.cached_tokens, len + 2, "{name}");
        let changed = [&prompt[..7], &[41, 42]].concat();
        let again = reply(&model, &changed, 8);
        assert_eq!(again.timings.cached_tokens, if rewinds { 7 } else { 0 }, "{name}");
        assert_eq!(again.output_ids, reply(&load(name, CoreMlPrefill::Auto), &changed, 8).output_ids, "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn logits_have_the_same_bits_whatever_the_mode_history_and_threads(
        name in prop::sample::select(&["chunked", "monolithic", "palettized"][..]),
        lens in prop::collection::vec((1..96usize, 0..96usize), 3),
    ) {
        let mut alone = options(CoreMlPrefill::Single);
        alone.threads = Some(1);
        let model = load(name, CoreMlPrefill::Pad);
        for (len, changed) in lens {
            let mut prompt = arbitrary(len);
            prompt[changed % len] = 7;
            let fresh = Model::load_with(bundle(name), &alone).unwrap();
            prop_assert_eq!(model.logits(Prompt::Ids(prompt.clone())).unwrap(), fresh.logits(Prompt::Ids(prompt.clone())).unwrap());
            reply(&model, &prompt, 2);
        }
    }
}

#[test]
fn requests_at_once_take_turns() {
    let model = load("rotating", CoreMlPrefill::Auto);
    let expected = [20, 9, 33].map(|len| reply(&model, &arbitrary(len), 12).output_ids);
    std::thread::scope(|scope| {
        let threads = [20, 9, 33]
            .map(|len| (len, &model))
            .map(|(len, model)| scope.spawn(move || reply(model, &arbitrary(len), 12)));
        assert_eq!(threads.map(|thread| thread.join().unwrap().output_ids), expected);
    });
}

#[test]
fn the_context_is_a_hard_limit() {
    let model = load("monolithic", CoreMlPrefill::Pad);
    let full = reply(&model, &arbitrary(91), 50);
    assert_eq!((full.output_ids.len(), full.stop_reason), (5, StopReason::Context));
    assert_refused(model.generate(Prompt::Ids(arbitrary(97)), &greedy(1)), &["97 tokens", "96"]);
    let mut longer = options(CoreMlPrefill::Auto);
    longer.context = Some(97);
    assert_refused(Model::load_with(bundle("chunked"), &longer), &["97", "96", "converted"]);
}

#[test]
fn an_argmax_bundle_refuses_all_that_needs_logits() {
    let copy = Copy::of_bundle("argmax").set("config.json", "eos_token_id", json!(501));
    let model = copy
        .edit("generation_config.json", |bytes| *bytes = br#"{"temperature": 0.7, "repetition_penalty": 1.2}"#.into())
        .load_bundle()
        .unwrap();
    assert!(model.info().warnings[0].contains("greedy"));
    let run = |change: fn(&mut Settings)| {
        let mut settings = with(change);
        settings.max_tokens = Some(6);
        model.generate("mill", &settings).and_then(|stream| stream.finish()).map(|reply| reply.output_ids)
    };
    assert_eq!(
        run(|_| ()).unwrap(),
        run(|settings| (settings.temperature, settings.top_p) = (Some(0.0), Some(0.5))).unwrap()
    );
    assert_refused(run(|settings| settings.temperature = Some(0.5)), &["argmax_in_model", "sampling"]);
    assert_refused(run(|settings| settings.top_k = Some(5)), &["sampling"]);
    assert_refused(run(|settings| settings.presence_penalty = Some(0.5)), &["penalty"]);
    assert_refused(run(|settings| settings.logit_bias = vec![(3, 1.0)]), &["bias"]);
    assert_refused(run(|settings| settings.log_probabilities = Some(0)), &["log-probabilities"]);
    assert_refused(run(|settings| settings.json_schema = Some(json!({"type": "object"}))), &["schema"]);
    assert_refused(model.generate(calling(), &greedy(4)), &["tools"]);
    assert_refused(model.logits("mill"), &["argmax_in_model", "logits"]);
    assert_refused(model.log_probabilities(&[1, 2, 3], 1), &["scoring"]);
}

fn calling() -> Chat {
    let mut chat = Chat::new(vec![Message::user("mill")]);
    chat.set_tools(vec![Tool::new("grind", "", json!({"type": "object", "properties": {}})).unwrap()]);
    chat.tool_choice = ToolChoice::Required;
    chat
}

#[test]
fn schemas_scores_and_sampling_defaults_work() {
    let model = load("monolithic", CoreMlPrefill::Auto);
    let mut settings = greedy(20);
    settings.json_schema = Some(json!({"enum": ["rye", "barley"]}));
    assert!(
        ["\"rye\"", "\"barley\""].contains(&model.generate("mill", &settings).unwrap().finish().unwrap().text.trim())
    );

    let scores = [model.clone(), Model::load(tiny("qwen3")).unwrap()]
        .map(|model| model.log_probabilities(&arbitrary(60), 20).unwrap());
    assert!(largest_gap(&scores[0], &scores[1]) < 0.03);

    let sampled = |change: fn(&mut Settings)| {
        let mut settings = with(change);
        (settings.seed, settings.max_tokens, settings.ignore_eos) = (Some(1), Some(30), true);
        model.generate("mill", &settings).unwrap().finish().unwrap().output_ids
    };
    assert_eq!(sampled(|_| ()), sampled(|settings| (settings.temperature, settings.top_k) = (Some(0.7), Some(20))));
    assert_ne!(sampled(|_| ()), sampled(|settings| settings.temperature = Some(0.0)));
}

#[test]
fn ids_past_the_tokenizer_are_never_sampled() {
    let mut tokens = read_json(bundle("monolithic").join("tokenizer.json"))["added_tokens"].take();
    assert_eq!(tokens.as_array_mut().unwrap().pop().unwrap()["id"], 511);
    let model = Copy::of_bundle("monolithic").set("tokenizer.json", "added_tokens", tokens).load_bundle().unwrap();
    let mut settings = greedy(3);
    settings.logit_bias = vec![(511, 100.0)];
    assert!(!model.generate("mill", &settings).unwrap().finish().unwrap().output_ids.contains(&511));
}

#[test]
fn a_bundle_is_described_from_its_graphs() {
    let copy = Copy::of_bundle("chunked").set("config.json", "eos_token_id", json!([20, 21]));
    let info = ModelInfo::read(copy.path("meta.yaml"), &options(CoreMlPrefill::Auto)).unwrap();
    assert_eq!((info.format, info.family, info.context, info.vocabulary), ("anemll", "llama", 96, 512));
    assert_eq!([info.layers, info.width, info.heads, info.kv_heads, info.head_size], [2, 64, 4, 2, 16]);
    let stops = Vec::from_iter(info.stop_tokens.iter().map(|(_, spelling)| spelling.as_str()));
    assert!(info.stop_tokens[0].0 == 20 && stops.contains(&"<|eot_id|>"), "{stops:?}");
    let types = load("palettized", CoreMlPrefill::Auto).info().weight_types.clone();
    assert!(["LUT4", "LUT6", "LUT8"].iter().all(|kind| types.iter().any(|(own, _)| own == kind)), "{types:?}");
}

#[test]
fn meta_is_read_as_people_save_it() {
    let expected = reply(&load("monolithic", CoreMlPrefill::Auto), &arbitrary(9), 4).output_ids;
    let copy = Copy::of_bundle("monolithic").replace(
        "meta.yaml",
        "batch_size: 8",
        "batch_size: \"8\"  # rows\n    tokenizer_path: ./text/",
    );
    let copy =
        copy.replace("meta.yaml", "\n", "\r\n\r\n").replace("meta.yaml", "true", "True").replace(GRAPH, "\n", "\r\n");
    let copy = copy.edit("meta.yaml", |bytes| drop(bytes.splice(..0, *b"\xef\xbb\xbf")));
    fs::rename(copy.path("meta.yaml"), copy.path("Meta.YML")).unwrap();
    fs::create_dir(copy.path("text")).unwrap();
    ["tokenizer.json", "tokenizer_config.json"]
        .iter()
        .for_each(|file| fs::rename(copy.path(file), copy.path("text").join(file)).unwrap());
    assert_eq!(reply(&copy.load_bundle().unwrap(), &arbitrary(9), 4).output_ids, expected);
}

#[test]
fn meta_that_disagrees_with_the_graph_is_refused_with_both_values() {
    let cases = [
        ("chunked", "context_length: 96", "context_length: 128", ["`context_length` is 128", "96 positions"]),
        ("chunked", "context_length: 96", "context_length: 64", ["`context_length` is 64", "96 positions"]),
        ("chunked", "batch_size: 8", "batch_size: 16", ["`batch_size` is 16", "batches of 8"]),
        ("chunked", "batch_size: 8", "batch_size: -8", ["`batch_size` is -8", "whole number"]),
        ("chunked", "split_lm_head: 11", "split_lm_head: 8", ["`split_lm_head` is 8", "11 slices"]),
        ("chunked", "num_chunks: 2", "num_chunks: 1", ["chunk_01of01", "missing"]),
        (
            "chunked",
            "num_chunks: 2",
            "num_chunks: 2\n    argmax_in_model: true",
            ["`argmax_in_model` is true", "gives logits"],
        ),
        ("chunked", "llama_lm_head", "../llama_lm_head", ["`lm_head`", "leave"]),
        ("chunked", "llama_lm_head", "/llama_lm_head", ["`lm_head`", "leave"]),
        ("chunked", "parameters:", "parameters: [", ["YAML", "line"]),
        ("gemma4", "num_chunks: 2", "num_chunks: 3", ["`num_chunks` is 3", "one of 2"]),
        ("monolithic", "vocab_size: 512", "vocab_size: 500", ["`vocab_size` is 500", "512 tokens"]),
        ("argmax", "[100, 37,", "[37, 100,", ["`lm_head_chunk_sizes` is [37, 100", "[100, 37"]),
        ("argmax", "argmax_in_model: true", "argmax_in_model: false", ["`argmax_in_model` is false", "no logits"]),
        ("rotating", "sliding_window: 16", "sliding_window: 32", ["`sliding_window` is 32", "cache of 16"]),
    ];
    for (name, old, new, [own, other]) in cases {
        assert_refused(Copy::of_bundle(name).replace("meta.yaml", old, new).load_bundle(), &["meta.yaml", own, other]);
    }
}

#[test]
fn damaged_and_foreign_parts_are_refused_with_the_file() {
    let halve = |bytes: &mut Vec<u8>| bytes.truncate(bytes.len() / 2);
    let chunked = || Copy::of_bundle("chunked");
    let in_chunk = |file: &str| format!("{CHUNK}{}{file}", std::path::MAIN_SEPARATOR);
    let (weights, graph) = (in_chunk(WEIGHTS), in_chunk("Data/com.apple.CoreML/model.mlmodel"));
    assert_refused(chunked().edit(&weights, halve).load_bundle(), &[&weights, "truncated"]);
    assert_refused(chunked().edit(&weights, |bytes| bytes[64] ^= 1).load_bundle(), &[&weights, "no record"]);
    assert_refused(
        chunked().edit(&weights, |bytes| *bytes = b"version https://git-lfs".into()).load_bundle(),
        &[&weights, "LFS"],
    );
    assert_refused(chunked().edit(&graph, halve).load_bundle(), &[&graph, "truncated"]);
    // A version, and an empty neural network.
    assert_refused(
        chunked().edit(&graph, |bytes| *bytes = vec![8, 4, 0xa2, 0x1f, 0]).load_bundle(),
        &[CHUNK, "not an ML Program"],
    );
    let manifest = in_chunk("Manifest.json");
    assert_refused(
        chunked().replace(&manifest, "com.apple.CoreML/model", "../../model").load_bundle(),
        &[&manifest, "leaves the bundle"],
    );

    let copy = chunked();
    fs::remove_dir_all(copy.path(CHUNK)).unwrap();
    assert_refused(copy.load_bundle(), &["chunk_02of02", "missing"]);
    let copy = copy.add(&bundle("ios16.mlpackage"), Path::new(CHUNK), &|_| true);
    assert_refused(copy.load_bundle(), &["chunk_02of02", "ANEMLL"]);
    assert_refused(Model::load(copy.path(CHUNK)), &[CHUNK, "single Core ML model"]);
    fs::remove_file(copy.path("meta.yaml")).unwrap();
    assert_refused(copy.load_bundle(), &["no meta.yaml"]);

    let (copy, rotate) = (Copy::of_bundle("rotating"), "gemma3_FFN_PF_chunk_02of02_rot.mlmodelc.zip");
    let copy = copy.edit(rotate, halve);
    assert_refused(copy.load_bundle(), &[rotate, "truncated"]);
    fs::remove_file(copy.path(rotate)).unwrap();
    assert_refused(copy.load_bundle(), &["02of02_rot", "missing"]);

    let monolithic = |old, new| Copy::of_bundle("monolithic").replace(GRAPH, old, new);
    let graph = GRAPH.replace('/', std::path::MAIN_SEPARATOR_STR);
    assert_refused(monolithic("@model_path/", "@model_path/../../").load_bundle(), &[&graph, "leaves the bundle"]);
    assert_refused(
        monolithic("= silu(", "= swish(").replace(GRAPH, "= tile(", "= lstm(").load_bundle(),
        &["lstm, swish", "qwen_monolithic"],
    );
    assert_refused(monolithic("position_ids", "ages").load_bundle(), &["`ages`", "no earlier part"]);
    assert_refused(Copy::of_bundle("monolithic").edit(GRAPH, halve).load_bundle(), &[&graph, "line"]);
}

#[test]
fn a_window_that_cannot_rotate_shortens_the_context() {
    let copy = Copy::of_bundle("rotating").replace("meta.yaml", "split_rotate: true", "").replace(
        "meta.yaml",
        "pf: ",
        "old: ",
    );
    (1..=2).for_each(|chunk| {
        fs::remove_file(copy.path(&format!("gemma3_FFN_PF_chunk_0{chunk}of02_rot.mlmodelc.zip"))).unwrap()
    });
    let model = copy.load_bundle().unwrap();
    assert!(model.info().context == 16 && model.info().warnings[0].contains("rotate"));
}

#[test]
fn an_older_gemma_bundle_refuses_batches() {
    let copy = Copy::of_bundle("rotating").edit("meta.yaml", |meta| {
        let lines = str::from_utf8(meta).unwrap().lines().filter(|line| !line.contains("prefill_dynamic_slice"));
        *meta = Vec::from_iter(lines.filter(|line| !line.contains("update_mask_prefill"))).join("\n").into();
    });
    assert_refused(Model::load_with(copy.path(""), &options(CoreMlPrefill::Batch)), &["position 0"]);
    assert!(copy.load_bundle().is_ok());
}

#[test]
fn a_changed_weight_file_fails_requests() {
    let copy = Copy::of_bundle("chunked");
    let model = copy.load_bundle().unwrap();
    let weights = fs::File::options().write(true).open(copy.path(CHUNK).join(WEIGHTS)).unwrap();
    weights.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    assert_refused(model.logits(Prompt::Ids(vec![1, 2])), &["weight.bin was changed while in use"]);
}

#[test]
fn options_that_a_model_cannot_honour_are_refused() {
    let load = |path: PathBuf, change: fn(&mut LoadOptions)| {
        let mut options = options(CoreMlPrefill::Auto);
        change(&mut options);
        Model::load_with(path, &options)
    };
    assert_refused(load(bundle("chunked"), |options| options.quant = Some(Quant::Q8)), &["Core ML", "quantiz"]);
    assert_refused(
        load(bundle("chunked"), |options| options.cache_dir = Some("unused".into())),
        &["Core ML", "cache folder"],
    );
    assert_refused(
        load(bundle("chunked"), |options| options.coreml_units = Some(CoreMlUnits::NeuralEngine)),
        &["Core ML units"],
    );
    assert_refused(load(tiny("llama"), |options| options.coreml_prefill = CoreMlPrefill::Pad), &["no Core ML bundle"]);
}

/// Numbers in a graph are changed at random, so that shapes, axes, bounds and offsets all go wrong.
#[test]
fn a_damaged_graph_never_panics() {
    let copy = Copy::of_bundle("monolithic");
    let text = fs::read_to_string(copy.path(GRAPH)).unwrap();
    let is_start = |&at: &usize| text.as_bytes()[at].is_ascii_digit() && b" [(".contains(&text.as_bytes()[at - 1]);
    let (starts, mut failures) = (Vec::from_iter((1..text.len()).filter(is_start)), 0);
    for round in 0..120 {
        let at = starts[round * 7919 % starts.len()];
        let (end, number) = (
            at + text[at..].find(|next: char| !next.is_ascii_digit()).unwrap(),
            ["0", "-1", "3", "2147483647", "-9"][round % 5],
        );
        fs::write(copy.path(GRAPH), [&text[..at], number, &text[end..]].concat()).unwrap();
        if let Err(error) = copy.load_bundle().and_then(|model| model.logits(Prompt::Ids(arbitrary(9)))) {
            assert!(!error.to_string().contains("engine has stopped"), "{}", &text[at - 60..end + 20]);
            failures += 1;
        }
    }
    assert!(failures > 60, "{failures}");
}
