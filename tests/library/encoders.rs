//! The embedding models and rerankers that are written from a seed. `tools/make_encoder_references.py` made their
//! recipes, and got the results of sentence-transformers and Transformers for the same weights.

use serde_json::json;
use tokenmill::{EmbedSettings, LoadOptions, Quant, RankedDocument, RerankSettings};

use crate::{seeded::write_weights, *};

const EMBEDDERS: [&str; 7] =
    ["roberta", "xlm_roberta", "mpnet", "nomic_bert", "modernbert", "embedding_gemma", "qwen3_embedding"];
const RERANKERS: [&str; 5] =
    ["bert_reranker", "xlm_roberta_reranker", "modernbert_reranker", "qwen3_classifier", "qwen3_reranker"];

const QUERY: &str = "what turns the wheel?";

pub fn texts() -> [String; 3] {
    let long = "the river turns the wheel, and the wheel turns the stone. ".repeat(9);
    ["a".into(), "the mill grinds grain.".into(), long]
}

pub fn write(name: &str) -> (Copy, Value) {
    let recipe = read_json(fixture("encoders").join(format!("{name}.json")));
    let mut folder = write_weights(&recipe, recipe["tokenizer"].as_str().unwrap());
    for file in ["modules.json", "sentence_bert_config.json", "generation_config.json"] {
        let _ = fs::remove_file(folder.path(file));
    }
    for (file, text) in recipe["files"].as_object().unwrap() {
        folder = folder.edit(file, |bytes| *bytes = text.as_str().unwrap().into());
    }
    for (path, module) in recipe["dense"].as_object().unwrap() {
        let module = write_weights(module, "bert");
        for file in ["config.json", "model.safetensors"] {
            folder = folder.edit(&format!("{path}/{file}"), |bytes| *bytes = fs::read(module.path(file)).unwrap());
        }
    }
    (folder, recipe)
}

fn vectors(value: &Value) -> Vec<Vec<f32>> {
    serde_json::from_value(value.clone()).unwrap()
}

fn embed(model: &Model, text: &str, change: impl FnOnce(&mut EmbedSettings)) -> tokenmill::Result<Vec<f32>> {
    Ok(model.embed_with(&[text], &with(change))?.remove(0).vector)
}

fn scores(mut ranking: Vec<RankedDocument>) -> Vec<f32> {
    assert!(ranking.is_sorted_by(|one, other| one.score >= other.score));
    ranking.sort_by_key(|ranked| ranked.index);
    ranking.iter().map(|ranked| ranked.score).collect()
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

#[test]
fn each_embedding_model_matches_with_the_same_bits_alone_and_in_a_batch() {
    for name in EMBEDDERS {
        let (folder, recipe) = write(name);
        let model = folder.load().unwrap();
        assert_eq!(model.info().warnings, [""; 0], "{name}");
        let mut found = model.embed(&texts()).unwrap();
        assert!(found[1] == embed(&model, &texts()[1], |_| ()).unwrap(), "{name}");
        found.push(embed(&model, QUERY, |it| it.prompt_name = Some("query".into())).unwrap());
        let gap = largest_gap(&found.concat(), &vectors(&recipe["vectors"]).concat());
        assert!(gap < 3e-4, "{name}: {gap}");
    }
}

#[test]
fn each_reranker_matches_with_the_same_bits_alone_and_in_a_batch() {
    let logit = |score: &f32| (score / (1.0 - score)).ln();
    for name in RERANKERS {
        let (folder, recipe) = write(name);
        let model = folder.load().unwrap();
        let found = scores(model.rerank(QUERY, &texts(), &RerankSettings::default()).unwrap());
        let [logits, expected] = [&found, &floats(&recipe["scores"])].map(|it| Vec::from_iter(it.iter().map(logit)));
        assert!(largest_gap(&logits, &expected) < 0.015, "{name}: {logits:?} against {expected:?}");
        assert!(scores(model.rerank(QUERY, &texts()[1..2], &RerankSettings::default()).unwrap()) == found[1..2]);
        assert_refused(model.embed(&["a"]), &["no embeddings"]);
    }
}

#[test]
fn a_prompt_is_chosen_by_its_name_or_by_the_type_of_input() {
    let folder = write("embedding_gemma").0;
    let model = folder.load().unwrap();
    let of_type = |model: &Model, kind: &str| embed(model, "mill", |it| it.input_type = Some(kind.into()));
    assert_eq!(model.info().prompt_names, ["document", "query"]);
    for (kind, text) in [("search_query", "query: mill"), ("Passage", "text: mill"), ("clustering", "mill")] {
        assert!(of_type(&model, kind).unwrap() == embed(&model, text, |_| ()).unwrap(), "{kind}");
    }
    assert_refused(of_type(&model, "poem"), &["input type"]);
    assert_refused(embed(&model, "a", |it| it.prompt_name = Some("title".into())), &["title", "document, query"]);

    let folder = folder.set("config_sentence_transformers.json", "default_prompt_name", json!("query"));
    assert!(folder.load().unwrap().embed(&["mill"]).unwrap()[0] == of_type(&model, "query").unwrap());
    assert!(of_type(&folder.load().unwrap(), "clustering").unwrap() == of_type(&model, "clustering").unwrap());
    assert_refused(
        folder.set("config_sentence_transformers.json", "default_prompt_name", json!("x")).load(),
        &["none of"],
    );
    let folder = write("roberta").0.set("1_Pooling/config.json", "include_prompt", json!(false));
    assert_refused(of_type(&folder.load().unwrap(), "query"), &["include_prompt"]);
}

#[test]
fn fewer_dimensions_are_the_first_ones_normalized_again() {
    let model = write("nomic_bert").0.load().unwrap();
    let whole = embed(&model, "mill", |_| ()).unwrap();
    let length = whole[..9].iter().map(|x| x * x).sum::<f32>().sqrt();
    let expected = Vec::from_iter(whole[..9].iter().map(|x| x / length));
    assert!(largest_gap(&embed(&model, "mill", |it| it.dimensions = Some(9)).unwrap(), &expected) < 1e-6);
    for dimensions in [0, 65] {
        assert_refused(embed(&model, "mill", |it| it.dimensions = Some(dimensions)), &["from 1 to 64"]);
    }
}

#[test]
fn a_text_is_truncated_only_if_that_is_asked_for_and_then_says_so() {
    let the = |count: usize| "the ".repeat(count);
    let model = write("mpnet").0.load().unwrap();
    assert_refused(model.embed(&[the(499)]), &["501", "500"]);
    let found = model.embed_with(&[the(498), the(499)], &with(|it: &mut EmbedSettings| it.truncate = true)).unwrap();
    assert!(found[0].vector == found[1].vector && !found[0].was_truncated && found[1].was_truncated);

    let model = write("bert_reranker").0.load().unwrap();
    assert_refused(model.rerank("the", &["a", &the(600)], &RerankSettings::default()), &["document 1", "604", "512"]);
    let truncating = with(|it: &mut RerankSettings| it.truncate = true);
    for (lens, kept) in [([5, 600], [5, 504]), ([600, 5], [504, 5]), ([300, 400], [254, 255])] {
        let cut = model.prepare_pair(&the(lens[0]), &the(lens[1]), &truncating).unwrap();
        let whole = model.prepare_pair(&the(kept[0]), &the(kept[1]), &truncating).unwrap();
        assert!(cut.ids() == whole.ids() && cut.was_truncated() && !whole.was_truncated(), "{lens:?}");
    }
    let limited = model.prepare_pair("a", &the(9), &with(|it: &mut RerankSettings| it.max_document_tokens = Some(2)));
    assert_eq!(limited.map(|it| (it.ids().len(), it.was_truncated())).unwrap(), (6, true));
}

#[test]
fn a_document_cannot_spell_a_special_token() {
    for (name, mark) in [("bert_reranker", "[SEP]"), ("qwen3_reranker", "<|im_end|>")] {
        let model = write(name).0.load().unwrap();
        let id = model.tokenizer().encode_raw(mark).unwrap()[0];
        let count = |text: &str| {
            let input = model.prepare_pair(text, text, &RerankSettings::default()).unwrap();
            input.ids().iter().filter(|&&other| other == id).count()
        };
        assert_eq!((count("a"), count(mark)), (2, 2), "{name}");
    }
}

#[test]
fn what_would_give_other_results_than_the_models_is_refused() {
    let gemma = write("embedding_gemma").0;
    fs::remove_file(gemma.path("3_Dense/model.safetensors")).unwrap();
    assert_refused(gemma.load(), &["3_Dense", "missing"]);
    assert_refused(gemma.set("2_Dense/config.json", "use_residual", json!(true)).load(), &["2_Dense", "use_residual"]);
    let gemma = write("embedding_gemma").0;
    fs::remove_file(gemma.path("modules.json")).unwrap();
    assert_refused(gemma.load(), &["modules.json", "Dense"]);
    assert_refused(write("roberta").0.set("config.json", "is_causal", json!(true)).load(), &["is_causal"]);
    let qwen = |file, key, value| write("qwen3_embedding").0.set(file, key, value).load();
    assert_refused(qwen("1_Pooling/config.json", "pooling_mode", json!("mean")), &["last token"]);
    assert_refused(qwen("config.json", "auto_map", json!({"AutoModel": "own.Model"})), &["auto_map"]);
    assert_refused(write("nomic_bert").0.set("config.json", "prenorm", json!(true)).load(), &["prenorm"]);

    let reranker = write("bert_reranker").0.load().unwrap();
    let instructed = with(|it: &mut RerankSettings| it.instruction = Some("a".into()));
    assert_refused(reranker.rerank("a", &["b"], &instructed), &["no instruction"]);
    assert_refused(reranker.generate("a", &greedy(1)), &["reranker"]);
    for name in ["bert", "llama"] {
        assert_refused(
            Model::load(tiny(name)).unwrap().rerank("a", &["b"], &RerankSettings::default()),
            &["no reranker"],
        );
    }
}

/// The ids are those of Transformers.
#[test]
fn tokenizer_config_overrides_tokenizer_json() {
    let encode = |name: &str, changes: Value, text: &str| {
        let change =
            |folder: Copy, (key, value): (&String, &Value)| folder.set("tokenizer_config.json", key, value.clone());
        let folder = changes.as_object().unwrap().iter().fold(Copy::of(name), change);
        let _ = fs::remove_file(folder.path("modules.json"));
        folder.load().unwrap().tokenizer().encode(text).unwrap()
    };
    for (changes, expected) in [
        (json!({"do_lower_case": false}), &[1, 110, 1, 1, 1][..]),
        (json!({"strip_accents": false}), &[109, 110, 1, 1, 1]),
        (
            json!({"do_lower_case": false, "tokenizer_class": "PreTrainedTokenizerFast"}),
            &[109, 110, 7, 73, 78, 77, 1, 1],
        ),
    ] {
        assert_eq!(encode("bert", changes, "The mill café 水車"), expected);
    }
    let with_space = json!({"add_prefix_space": true, "tokenizer_class": "RobertaTokenizerFast"});
    assert_eq!(encode("whisper", with_space, "the"), encode("whisper", json!({}), " the"));
}

#[test]
fn a_qwen3_folder_says_whether_and_how_it_reranks() {
    let with_file =
        |folder: Copy, file: &str, value: Value| folder.edit(file, |bytes| *bytes = value.to_string().into());
    let scoring_by = |yes: u32| {
        let folder = with_file(write("qwen3_reranker").0, "modules.json", json!([{"type": "LogitScore", "path": "s"}]));
        with_file(folder, "s/config.json", json!({"true_token_id": yes, "false_token_id": 2152}))
    };
    let settings = json!({"prompts": {"query": "Find mills"}, "default_prompt_name": "query"});
    let model = with_file(scoring_by(9693), "config_sentence_transformers.json", settings).load().unwrap();
    let ids = |settings: &RerankSettings| model.prepare_pair("a", "b", settings).unwrap().ids().to_vec();
    let instructed = |text: &str| ids(&with(|it: &mut RerankSettings| it.instruction = Some(text.into())));
    assert!(ids(&RerankSettings::default()) == instructed("Find mills") && instructed("Find mills") != instructed("x"));

    let own_class = write("qwen3_reranker").0.set("config.json", "architectures", json!(["JinaForRanking"]));
    for folder in [scoring_by(16), own_class] {
        assert_refused(folder.load().unwrap().rerank("a", &["b"], &RerankSettings::default()), &["no reranker"]);
    }
}

#[test]
#[ignore = "downloads models"]
fn published_models_match_sentence_transformers() {
    let golden = read_json(fixture("real-encoders.json"));
    let [texts, documents]: [Vec<String>; 2] =
        ["texts", "documents"].map(|key| serde_json::from_value(golden[key].clone()).unwrap());
    for (name, expected) in golden["vectors"].as_object().unwrap() {
        for (quant, least) in [(None, 0.99999), (Some(Quant::Q8), 0.999)] {
            let model = Model::load_with(name, &with(|options: &mut LoadOptions| options.quant = quant)).unwrap();
            for (found, expected) in model.embed(&texts).unwrap().iter().zip(vectors(expected)) {
                assert!(cosine(found, &expected) > least, "{name} in {quant:?}: {}", cosine(found, &expected));
            }
        }
    }
    let model = Model::load("cross-encoder/ms-marco-MiniLM-L6-v2").unwrap();
    let settings = with(|it: &mut RerankSettings| it.truncate = true);
    let found = scores(model.rerank(golden["query"].as_str().unwrap(), &documents, &settings).unwrap());
    for (found, expected) in found.iter().zip(floats(&golden["scores"])) {
        assert!((found / expected - 1.0).abs() < 0.01, "{found} against {expected}");
    }
}
