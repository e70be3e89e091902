//! Models as people have them: split, sharded, resaved, damaged or foreign.

use safetensors::SafeTensors;
use serde_json::json;
use tokenmill::{LoadOptions, Prompt, Quant};

use crate::{gguf::File, *};

fn logits(model: tokenmill::Result<Model>) -> Vec<f32> {
    model.unwrap().logits("The old mill").unwrap()
}

fn llama_gguf(change: impl FnOnce(&mut File)) -> Vec<u8> {
    let mut file = File::read(&tiny("llama/model.gguf"));
    change(&mut file);
    file.bytes()
}

fn load_bytes(bytes: &[u8]) -> tokenmill::Result<Model> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("weights.bin"), bytes).unwrap();
    Model::load(folder.path().join("weights.bin"))
}

#[test]
fn any_part_of_a_split_file_loads_all_and_a_missing_one_is_named() {
    let (whole, folder) = (File::read(&tiny("llama/model.gguf")), TempDir::new().unwrap());
    let path = |part: usize| folder.path().join(format!("m-{:05}-of-00003.gguf", part + 1));
    for (part, tensors) in whole.tensors.chunks(whole.tensors.len().div_ceil(3)).enumerate() {
        let mut file =
            File { metadata: if part == 0 { whole.metadata.clone() } else { Vec::new() }, tensors: tensors.to_vec() };
        file.set_number("split.no", part as u32);
        file.set_number("split.count", 3);
        fs::write(path(part), file.bytes()).unwrap();
    }
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    for given in [path(0), path(1), path(2), folder.path().to_owned()] {
        assert_eq!(logits(Model::load(given)), logits(Model::load(tiny("llama/model.gguf"))));
    }
    fs::rename(path(2), folder.path().join("renamed.gguf")).unwrap();
    assert_refused(Model::load(path(1)), &["m-00003-of-00003.gguf", "missing"]);
    assert_refused(Model::load(folder.path().join("renamed.gguf")), &["one of 3 parts"]);
}

#[test]
fn an_adapter_is_refused_and_its_base_does_not_run_in_its_place() {
    let copy = Copy::of("llama").edit("adapter_config.json", |bytes| *bytes = br#"{"peft_type": "LORA"}"#.into());
    let words = ["adapter_config.json", "merge"];
    assert_refused(copy.load(), &words);
    assert_refused(Model::load(copy.path("model.safetensors")), &words);

    // This leaves what PEFT saves.
    fs::rename(copy.path("model.safetensors"), copy.path("adapter_model.safetensors")).unwrap();
    fs::remove_file(copy.path("config.json")).unwrap();
    assert_refused(copy.load(), &words);

    // A GGUF file is whole by itself, so it runs if it is named.
    fs::remove_file(copy.path("adapter_model.safetensors")).unwrap();
    let copy = copy.edit("m.gguf", |bytes| *bytes = llama_gguf(|_| {}));
    assert_refused(copy.load(), &words);
    assert_eq!(logits(Model::load(copy.path("m.gguf"))), logits(Model::load(tiny("llama/model.gguf"))));

    assert_refused(
        load_bytes(&llama_gguf(|file| file.set_text("general.type", "adapter"))),
        &["LoRA adapter", "`lora`"],
    );
}

#[test]
fn a_sharded_folder_loads_and_a_missing_shard_is_named() {
    let (copy, bytes) = (Copy::of("qwen2"), fs::read(tiny("qwen2/model.safetensors")).unwrap());
    fs::remove_file(copy.path("model.safetensors")).unwrap();
    let mut index = json!({"weight_map": {}});
    for (shard, tensors) in SafeTensors::deserialize(&bytes).unwrap().tensors().chunks(15).enumerate() {
        let name = format!("part{shard}.safetensors");
        tensors.iter().for_each(|(tensor, _)| index["weight_map"][tensor] = json!(name));
        fs::write(copy.path(&name), safetensors::serialize(tensors.to_vec(), None).unwrap()).unwrap();
    }
    let copy = copy.edit("model.safetensors.index.json", |bytes| *bytes = index.to_string().into());
    assert_eq!(logits(copy.load()), logits(Model::load(tiny("qwen2"))));
    assert_eq!(logits(Model::load(copy.path("part1.safetensors"))), logits(copy.load()));
    fs::remove_file(copy.path("part1.safetensors")).unwrap();
    assert_refused(copy.load(), &["part1.safetensors", "missing"]);
    assert_refused(
        copy.set("model.safetensors.index.json", "weight_map", json!({"a": "../x"})).load(),
        &["weight_map"],
    );
}

#[test]
fn resaved_text_files_change_nothing() {
    let mut copy = Copy::of("llama");
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        copy = copy.edit(file, |bytes| {
            let text = format!("\u{feff}\r\n{}\r\n", String::from_utf8_lossy(bytes).replace('\n', "\r\n"));
            *bytes = if file == "config.json" {
                text.encode_utf16().flat_map(u16::to_le_bytes).collect()
            } else {
                text.into()
            };
        });
    }
    assert_eq!(logits(copy.load()), logits(Model::load(tiny("llama"))));
}

#[test]
fn both_spellings_of_rope_agree() {
    let mut parameters = read_json(tiny("llama/config.json"))["rope_scaling"].clone();
    parameters["rope_theta"] = json!(500_000);
    let copy =
        Copy::of("llama").set("config.json", "rope_scaling", Value::Null).set("config.json", "rope_theta", Value::Null);
    assert_ne!(logits(copy.load()), logits(Model::load(tiny("llama"))));
    assert_eq!(
        logits(copy.set("config.json", "rope_parameters", parameters).load()),
        logits(Model::load(tiny("llama")))
    );
}

#[test]
fn a_missing_output_matrix_means_a_tied_embedding() {
    let tied = llama_gguf(|file| file.tensors.retain(|tensor| tensor.name != "output.weight"));
    let copied = llama_gguf(|file| file.tensor("output.weight").data = file.tensor("token_embd.weight").data.clone());
    assert_eq!(logits(load_bytes(&tied)), logits(load_bytes(&copied)));
}

#[test]
fn nan_weights_give_an_error_that_says_so() {
    for name in ["output_norm.weight", "blk.0.ffn_down.weight", "blk.1.attn_k.weight"] {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("m.gguf"), llama_gguf(|file| file.tensor(name).data[..8].fill(0xff))).unwrap();
        for quant in [None, Some(Quant::Q8), Some(Quant::Q4), Some(Quant::Q4K), Some(Quant::Q5K)] {
            let model = Model::load_with(folder.path(), &with(|o: &mut LoadOptions| o.quant = quant)).unwrap();
            assert_refused(model.generate(Prompt::Ids(vec![1, 2]), &greedy(3)).unwrap().finish(), &["NaN"]);
        }
    }
}

#[test]
fn bad_gguf_files_are_refused_by_cause() {
    let sound = llama_gguf(|_| {});
    let half_zeros = [&sound[..sound.len() / 2], &vec![0; sound.len().div_ceil(2)]].concat();
    let cases: [(&[u8], &str); 14] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\x89PNG and so on", "neither GGUF nor safetensors"),
        (&sound[..1000], "truncated"),
        (&sound[..sound.len() - 1], "truncated"),
        (&half_zeros, "only zeros"),
        (&llama_gguf(|file| file.set_text("general.architecture", "mamba")), "`mamba`"),
        (&llama_gguf(|file| file.set_text("tokenizer.ggml.pre", "novel")), "`novel`"),
        (&llama_gguf(|file| file.set_number("llama.block_count", 1)), "blk.1."),
        (&llama_gguf(|file| file.set_number("llama.attention.head_count", 0)), "head_count"),
        (&llama_gguf(|file| file.set_number("tokenizer.ggml.eos_token_id", 512)), "eos_token_id"),
        (&llama_gguf(|file| file.tensor("blk.0.ffn_up.weight").kind = 31), "Q4_0_4_4"),
        (&llama_gguf(|file| file.tensor("blk.0.ffn_up.weight").shape.reverse()), "shape"),
    ];
    for (bytes, cause) in cases {
        assert_refused(load_bytes(bytes), &["weights.bin", cause]);
    }
    assert_refused(Model::load("no/such/model.gguf"), &["no/such/model.gguf", "does not exist"]);
}

#[test]
fn no_damage_to_a_gguf_header_causes_a_panic() {
    let mut bytes = llama_gguf(|_| {});
    let data: usize = File::read(&tiny("llama/model.gguf")).tensors.iter().map(|tensor| tensor.data.len()).sum();
    let header = bytes.len() - data;
    let places = (0..1200).step_by(7).chain((1200..header).step_by(251)).chain((header - 1400..header).step_by(11));
    let mut refused = 0;
    for place in places {
        let original = std::mem::replace(&mut bytes[place], [0xff, 0, 3][place % 3]);
        refused += usize::from(load_bytes(&bytes).and_then(|model| model.logits("mill")).is_err());
        bytes[place] = original;
    }
    assert!(refused > 100);
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    let cases = [
        ("model_type", json!("gpt2"), "`gpt2`"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 4.0}), "dynamic"),
        ("use_sliding_window", json!(true), "use_sliding_window"),
        ("quantization_config", json!({"quant_method": "hqq"}), "hqq"),
        ("tie_word_embeddings", json!(false), "lm_head.weight"),
        ("attention_bias", json!(true), "q_proj.bias"),
        ("mlp_bias", json!(true), "gate_proj.bias"),
        ("hidden_size", json!("wide"), "hidden_size"),
        ("num_hidden_layers", json!(3), "model.layers.2."),
        ("eos_token_id", json!([9999]), "9999"),
    ];
    for (key, value, cause) in cases {
        assert_refused(Copy::of("qwen3").set("config.json", key, value).load(), &[cause]);
    }
    let both = Copy::of("qwen3").set("config.json", "rope_parameters", json!({"rope_type": "default"}));
    assert_refused(both.set("config.json", "rope_scaling", json!({"type": "yarn"})).load(), &["factor", "missing"]);
    for file in ["model.safetensors", "tokenizer.json", "config.json"] {
        assert_refused(Copy::of("qwen3").edit(file, |bytes| bytes.truncate(bytes.len() / 2)).load(), &[file, "again"]);
        assert_refused(
            Copy::of("qwen3").edit(file, |bytes| *bytes = b"version https://git-lfs".into()).load(),
            &[file, "LFS"],
        );
    }
}

#[test]
fn a_folder_ties_its_embedding_by_default_only_where_transformers_does() {
    let untold = |name: &str, wrapper: Option<&str>| {
        let config = read_json(tiny(name).join("config.json"));
        let mut text = config.get("text_config").unwrap_or(&config).clone();
        text.as_object_mut().unwrap().shift_remove("tie_word_embeddings");
        let config = wrapper.map_or(text.clone(), |kind| json!({"model_type": kind, "text_config": text}));
        let copy = Copy::of(name).edit("config.json", |bytes| *bytes = config.to_string().into());
        let copy = copy.edit("model.safetensors", |bytes| {
            let tensors = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
            let is_kept = |name: &str| name != "lm_head.weight" && !name.contains("visual") && !name.contains("vision");
            *bytes = safetensors::serialize(tensors.filter(|(name, _)| is_kept(name)), None).unwrap();
        });
        copy.load()
    };
    for name in ["llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"] {
        assert_refused(untold(name, None), &["lm_head.weight", "missing"]);
    }
    for name in ["gemma3", "gemma4", "gemma4_moe", "smollm3"] {
        assert_eq!(logits(untold(name, None)), logits(Model::load(tiny(name))));
    }
    untold("mistral", Some("mistral3")).unwrap();
}

#[test]
fn tensors_cannot_claim_the_same_bytes_over_and_over() {
    let bytes = llama_gguf(|file| {
        // They have no data of their own, so each starts where the file's first real tensor does.
        let copy = file.tensor("token_embd.weight").clone();
        let copies =
            (0..9).map(|at| crate::gguf::Tensor { name: format!("copy{at}"), data: Vec::new(), ..copy.clone() });
        file.tensors.splice(..0, copies);
    });
    assert_refused(load_bytes(&bytes), &["weights.bin", "overlap"]);
}

#[test]
fn a_json_file_of_countless_values_is_refused_unparsed() {
    let commas = "0,".repeat(1 << 22);
    for file in ["config.json", "tokenizer.json"] {
        let copy = Copy::of("llama").edit(file, |bytes| *bytes = format!("{{\"a\": [{commas}0]}}").into());
        assert_refused(copy.load(), &[file, "4194304 JSON values"]);
    }
    Copy::of("llama").set("generation_config.json", "note", format!("\\\"{commas},").into()).load().unwrap();
}
