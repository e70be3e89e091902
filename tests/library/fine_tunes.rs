//! Folders as training scripts leave them.

use serde_json::json;
use tokenmill::LoadOptions;

use crate::*;

fn logits(model: tokenmill::Result<Model>) -> Vec<f32> {
    model.unwrap().logits("What turns the mill?").unwrap()
}

#[test]
fn a_tied_model_may_keep_only_its_lm_head() {
    let rename = |tensors: &mut Tensors| {
        let table = tensors.remove("model.embed_tokens.weight").unwrap();
        tensors.insert("lm_head.weight".into(), table);
    };
    for name in ["qwen3", "smollm3"] {
        assert_eq!(logits(Copy::of(name).edit_tensors(rename).load()), logits(Model::load(tiny(name))));
    }
    let untied = Copy::of("qwen3").edit_tensors(rename).set("config.json", "tie_word_embeddings", json!(false));
    assert_refused(untied.load(), &["embed_tokens"]);
}

#[test]
fn spare_tensors_give_a_warning_unless_they_are_inside_a_layer() {
    let with_tensor = |name: &str| {
        let add = |tensors: &mut Tensors| drop(tensors.insert(name.into(), tensors["model.norm.weight"].clone()));
        Copy::of("llama").edit_tensors(add).load()
    };
    for name in ["v_head.summary.weight", "score.weight", "model.layers.1.self_attn.rotary_emb.cos_cached"] {
        let model = with_tensor(name);
        assert!(model.as_ref().unwrap().info().warnings.concat().contains(name));
        assert_eq!(logits(model), logits(Model::load(tiny("llama"))));
    }
    for name in
        ["lm_head.weight_scale", "model.layers.0.self_attn.q_norm.weight", "model.layers.2.input_layernorm.weight"]
    {
        assert_refused(with_tensor(name), &[name]);
    }
}

#[test]
fn a_checkpoint_takes_the_tokenizer_and_template_of_another_model() {
    let checkpoint = Copy::of("llama");
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(checkpoint.path(file)).unwrap();
    }
    assert_refused(checkpoint.load(), &["tokenizer.json", "`tokenizer`"]);
    let load = |tokenizer: &str| {
        Model::load_with(checkpoint.0.path(), &with(|o: &mut LoadOptions| o.tokenizer = Some(tiny(tokenizer))))
    };
    for tokenizer in ["llama", "llama/tokenizer.json", "llama/model.gguf"] {
        assert_eq!(logits(load(tokenizer)), logits(Model::load(tiny("llama"))), "{tokenizer}");
    }
    assert_refused(load("llama/absent.json"), &["tokenizer", "absent.json"]);
}

#[test]
fn a_run_folder_names_its_checkpoints() {
    let run = TempDir::new().unwrap();
    for name in ["checkpoint-1000", "checkpoint-500", "runs"] {
        fs::create_dir(run.path().join(name)).unwrap();
    }
    let latest = run.path().join("checkpoint-1000").display().to_string();
    assert_refused(Model::load(run.path()), &["checkpoint-500, checkpoint-1000", &latest]);
    fs::copy(tiny("llama/config.json"), run.path().join("config.json")).unwrap();
    assert_refused(Model::load(run.path()), &[&latest]);
}

#[test]
fn a_pytorch_file_gets_the_command_that_converts_it() {
    let copy = Copy::of("llama").edit("pytorch_model.bin", |bytes| *bytes = b"PK\x03\x04".into());
    fs::remove_file(copy.path("model.safetensors")).unwrap();
    for path in [copy.0.path(), &copy.path("pytorch_model.bin")] {
        assert_refused(Model::load(path), &["python -c", "LlamaForCausalLM", "save_pretrained"]);
    }
}
