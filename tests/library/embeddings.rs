//! Encoders, against sentence-transformers.

use serde_json::json;

use crate::*;

const POOLING: &str = "1_Pooling/config.json";

fn texts(golden: &Value) -> Vec<String> {
    serde_json::from_value(golden["texts"].clone()).unwrap()
}

fn assert_close(model: &Model, texts: &[String], expected: &Value, tolerance: f32) {
    let expected: Vec<Vec<f32>> = serde_json::from_value(expected.clone()).unwrap();
    let found = model.embed(&texts[..expected.len()]).unwrap();
    let gap = largest_gap(&found.concat(), &expected.concat());
    assert!(gap <= tolerance, "{gap}");
}

fn with_pooling(settings: Value) -> Copy {
    Copy::of("bert").edit(POOLING, |bytes| *bytes = settings.to_string().into())
}

#[test]
fn the_tiny_encoder_matches_in_both_formats() {
    let golden = read_json(tiny("bert/golden.json"));
    for name in ["bert", "bert/model.gguf"] {
        assert_close(&Model::load(tiny(name)).unwrap(), &texts(&golden), &golden["as_saved"], 2e-4);
    }
}

#[test]
fn pooling_and_normalizing_are_read_from_the_model() {
    let golden = read_json(tiny("bert/golden.json"));
    for (name, settings) in [
        ("cls", json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false})),
        ("lasttoken", json!({"pooling_mode": "lasttoken"})),
        ("max", json!({"pooling_mode_max_tokens": true})),
        ("mean_sqrt_len_tokens", json!({"pooling_mode": ["mean_sqrt_len_tokens"]})),
    ] {
        let modules =
            json!([{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "1_Pooling"}]);
        let copy = with_pooling(settings).edit("modules.json", |bytes| *bytes = modules.to_string().into());
        assert_eq!(copy.load().unwrap().info().pooling, Some(name));
        assert_close(&copy.load().unwrap(), &texts(&golden), &golden[name], 2e-3);
    }
    let bare = Copy::of("bert");
    assert_refused(bare.load(), &[POOLING]);
    fs::remove_file(bare.path("modules.json")).unwrap();
    assert_close(&bare.load().unwrap(), &texts(&golden), &golden["mean"], 2e-3);

    assert_refused(with_pooling(json!({"pooling_mode_weightedmean_tokens": true})).load(), &["weightedmean"]);
    let other = Copy::of("bert").edit("modules.json", |bytes| *bytes = br#"[{"type": "models.LSTM"}]"#.into());
    assert_refused(other.load(), &["modules.json", "LSTM"]);
}

#[test]
fn a_gguf_file_from_ollama_says_whether_to_normalize() {
    let golden = read_json(tiny("bert/golden.json"));
    let mut file = gguf::File::read(&tiny("bert/model.gguf"));
    file.set_flag("bert.normalize_embeddings", false);
    assert_close(&file.load().unwrap(), &texts(&golden), &golden["mean"], 2e-3);
}

#[test]
fn a_decoder_whose_gguf_file_names_a_pooling_is_an_embedding_model() {
    let mut file = gguf::File::read(&tiny("qwen3/model.gguf"));
    let generator = file.load().unwrap();
    file.set_number("qwen3.pooling_type", 3);
    file.set_flag("tokenizer.ggml.add_eos_token", true);
    let embedder = file.load().unwrap();
    assert_eq!(embedder.info().pooling, Some("lasttoken"));
    assert_refused(embedder.generate("a", &greedy(1)), &["embedding model"]);

    // The output head makes the logits from the same hidden state, so the two differ only by a factor.
    let halves = file.tensor("token_embd.weight").data.as_chunks().0.iter();
    let head = Vec::from_iter(halves.map(|&bytes| half::f16::from_le_bytes(bytes).to_f32()));
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    for text in ["the mill", &"the mill turns ".repeat(40)] {
        let ids = embedder.prepare_embedding(text, &Default::default()).unwrap().ids().to_vec();
        assert_eq!(ids.last(), Some(&501));
        let embedding = embedder.embed(&[text]).unwrap().remove(0);
        assert!((dot(&embedding, &embedding) - 1.0).abs() < 1e-5);
        let found = Vec::from_iter(head.chunks(embedding.len()).map(|row| dot(row, &embedding)));
        let logits = generator.logits(tokenmill::Prompt::Ids(ids)).unwrap();
        let cosine = dot(&found, &logits) / (dot(&found, &found) * dot(&logits, &logits)).sqrt();
        assert!(cosine > 0.9999, "{cosine}");
    }

    // This pooling makes a reranker, which needs a classifier.
    file.set_number("qwen3.pooling_type", 4);
    assert_refused(file.load(), &["cls.output.weight"]);
}

#[test]
fn an_embedding_has_the_same_bits_alone_and_in_a_crowd() {
    let model = Model::load(tiny("bert")).unwrap();
    let crowd: Vec<String> = (0..150).map(|count| "the mill ".repeat(count * 37 % 149)).collect();
    let alone: Vec<_> = crowd.iter().map(|text| model.embed(&[text]).unwrap().remove(0)).collect();
    assert!(model.embed(&crowd).unwrap() == alone);
}

#[test]
fn each_kind_of_model_refuses_the_work_of_the_other() {
    let encoder = Model::load(tiny("bert")).unwrap();
    assert_refused(encoder.embed(&["a", &"the ".repeat(299)]), &["text 1", "301", "300"]);
    assert_refused(encoder.generate("a", &greedy(1)), &["embedding model"]);
    assert_refused(Model::load(tiny("llama")).unwrap().embed(&["a"]), &["no embeddings"]);
    assert_eq!(encoder.embed(&["[SEP]"]).unwrap(), encoder.embed(&["[ sep ]"]).unwrap());
}

#[test]
#[ignore = "downloads a model"]
fn all_minilm_matches_sentence_transformers() {
    let (golden, model) =
        (read_json(fixture("all-minilm-l6-v2.json")), Model::load("sentence-transformers/all-MiniLM-L6-v2").unwrap());
    for (found, expected) in model.embed(&texts(&golden)).unwrap().iter().zip(golden["vectors"].as_array().unwrap()) {
        // Both have a length of 1.
        let cosine: f32 = found.iter().zip(floats(expected)).map(|(a, b)| a * b).sum();
        assert!((cosine - 1.0).abs() < 1e-5, "{cosine}");
    }
}
