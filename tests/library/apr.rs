//! APR files. A small writer makes them from the tiny models; those that aprender wrote are outside files.

use safetensors::SafeTensors;
use serde_json::json;
use tokenmill::{Prompt, Tokenizer};

use crate::*;

struct File {
    flags: u16,
    metadata: Value,
    /// Each has its name, type, shape and bytes.
    tensors: Vec<(String, u8, Vec<usize>, Vec<u8>)>,
}

impl File {
    /// What `apr import` makes of a tiny model.
    fn import(name: &str) -> Self {
        Self::import_folder(&tiny(name), name)
    }

    fn import_folder(folder: &Path, architecture: &str) -> Self {
        let config = read_json(folder.join("config.json"));
        let tokenizer = read_json(folder.join("tokenizer.json"));
        let mut tokens = vec![json!("<unk>"); config["vocab_size"].as_u64().unwrap() as usize];
        for (token, id) in tokenizer["model"]["vocab"].as_object().unwrap() {
            tokens[id.as_u64().unwrap() as usize] = json!(token);
        }
        for token in tokenizer["added_tokens"].as_array().unwrap() {
            tokens[token["id"].as_u64().unwrap() as usize] = token["content"].clone();
        }
        let merges = tokenizer["model"]["merges"].as_array().unwrap().iter();
        let spell = |pair: &Value| match pair.as_str() {
            Some(merge) => merge.to_owned(),
            None => format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap()),
        };
        let merges: Value = merges.map(spell).collect();
        let mut metadata = json!({
            "model_type": "Auto", "architecture": architecture, "rope_type": 0, "num_layers": config["num_hidden_layers"],
            "num_heads": config["num_attention_heads"], "num_kv_heads": config["num_key_value_heads"],
            "tokenizer.model_type": "BPE", "tokenizer.vocabulary": tokens, "tokenizer.merges": merges,
            "tokenizer.bos_token_id": config["bos_token_id"], "tokenizer.eos_token_id": config["eos_token_id"],
        });
        for key in ["hidden_size", "intermediate_size", "max_position_embeddings", "rope_theta", "rms_norm_eps"] {
            metadata[key] = config[key].clone();
        }
        let bytes = fs::read(folder.join("model.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        Self {
            flags: 0x400,
            metadata,
            tensors: tensors.map(|(name, it)| (name, 30, it.shape().to_vec(), it.data().to_vec())).collect(),
        }
    }

    fn bytes(&self) -> Vec<u8> {
        let (metadata, mut index, mut data) = (self.metadata.to_string().into_bytes(), Vec::new(), Vec::new());
        for (name, kind, shape, bytes) in &self.tensors {
            index.extend([&(name.len() as u16).to_le_bytes(), name.as_bytes(), &[*kind, shape.len() as u8]].concat());
            index.extend(
                shape.iter().chain(&[data.len(), bytes.len()]).flat_map(|&number| (number as u64).to_le_bytes()),
            );
            data.extend(bytes);
        }
        let index_at = 64 + metadata.len();
        let mut file = b"APR\0\x02\0".to_vec();
        for (number, len) in [
            (self.flags.into(), 2),
            (self.tensors.len(), 4),
            (64, 8),
            (metadata.len(), 4),
            (index_at, 8),
            (index_at + index.len(), 8),
        ] {
            file.extend(&(number as u64).to_le_bytes()[..len]);
        }
        file.extend(crc32fast::hash(&[&file[..], &[0; 20]].concat()).to_le_bytes());
        file.extend([vec![0; 20], metadata, index, data].concat());
        file.extend(crc32fast::hash(&file).to_le_bytes());
        file
    }
}

/// A folder with the file as `m.bin`, and these files of a tiny model.
fn beside(bytes: &[u8], name: &str, files: &[&str]) -> Copy {
    let copy = Copy(TempDir::new().unwrap()).edit("m.bin", |file| *file = bytes.into());
    files.iter().fold(copy, |copy, file| copy.edit(file, |bytes| *bytes = fs::read(tiny(name).join(file)).unwrap()))
}

fn alone(bytes: &[u8]) -> tokenmill::Result<Model> {
    Model::load(beside(bytes, "", &[]).path("m.bin"))
}

const CONFIGS: [&str; 4] = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
const TEXT: &str = "Count 1234 sacks at the café, it's\n\n  late <|im_end|>";

#[test]
fn the_files_beside_it_make_it_exact() {
    for name in ["llama", "mistral", "gemma3", "phi3", "qwen3_5_moe"] {
        let model = Model::load(beside(&File::import(name).bytes(), name, &CONFIGS).path("m.bin")).unwrap();
        assert_eq!(model.logits(TEXT).unwrap(), Model::load(tiny(name)).unwrap().logits(TEXT).unwrap(), "{name}");
        assert_eq!((model.info().format, &model.info().warnings[..]), ("apr", &[][..]));
    }
}

#[test]
fn alone_it_runs_only_if_no_setting_was_lost() {
    let model = alone(&File::import("qwen3").bytes()).unwrap();
    assert_eq!(model.logits(TEXT).unwrap(), Model::load(tiny("qwen3")).unwrap().logits(TEXT).unwrap());

    for name in ["llama", "mistral", "gemma3", "phi3", "smollm3"] {
        assert_refused(alone(&File::import(name).bytes()), &["m.bin", "does not keep", "config.json"]);
    }
    for (key, value, cause) in [
        ("rope_theta", Value::Null, "lacks `rope_theta`"),
        ("rms_norm_eps", Value::Null, "lacks `rms_norm_eps`"),
        ("rope_theta", json!(10_000.0), "importer's default"),
        ("max_position_embeddings", json!(131_072), "YaRN"),
    ] {
        let mut file = File::import("qwen3");
        file.metadata[key] = value;
        assert_refused(alone(&file.bytes()), &[cause, "config.json"]);
    }
}

#[test]
#[ignore = "downloads a model"]
fn a_published_release_runs_alone() {
    let folder = tokenmill::pull("HuggingFaceTB/SmolLM2-135M-Instruct", &Default::default()).unwrap();
    let model = alone(&File::import_folder(&folder, "llama").bytes()).unwrap();
    let expected = Model::load(folder).unwrap();
    let prompt = expected.tokenizer().encode(TEXT).unwrap();
    assert_eq!(model.tokenizer().encode(TEXT).unwrap(), prompt);
    assert_eq!(model.logits(Prompt::Ids(prompt.clone())).unwrap(), expected.logits(Prompt::Ids(prompt)).unwrap());
}

#[test]
fn without_its_tokenizer_it_says_what_it_assumed() {
    for (name, words) in [
        ("llama", &["`llama-bpe`", "Llama 3's format", "<|end_of_text|> as another stop token"][..]),
        ("qwen3", &["`qwen2`", "ChatML", "control tokens by their spelling"]),
        ("mistral", &["<s> at the start", "Mistral's format"]),
        ("gemma3", &["no space before text", "Gemma's format"]),
    ] {
        let model = Model::load(beside(&File::import(name).bytes(), name, &["config.json"]).path("m.bin")).unwrap();
        let folder = Model::load(tiny(name)).unwrap();
        let warnings = model.info().warnings.join("\n");
        assert!(words.iter().all(|word| warnings.contains(word)), "{warnings}");
        assert_eq!(model.tokenizer().encode(TEXT).unwrap(), folder.tokenizer().encode(TEXT).unwrap(), "{name}");
        assert_eq!(model.info().stop_tokens, folder.info().stop_tokens);
        if name != "mistral" {
            let [found, expected] =
                [&model, &folder].map(|model| model.tokenizer().encode_prompt(&TEXT.into()).unwrap());
            assert_eq!(found, expected, "{name}");
        }
    }
    // This is a Llama whose vocabulary is neither Llama 3's nor SmolLM's.
    let mut file = File::import("llama");
    file.metadata["tokenizer.vocabulary"][507] = json!("<|other|>");
    assert_refused(Model::load(beside(&file.bytes(), "llama", &["config.json"]).path("m.bin")), &["tokenizer.json"]);
}

#[test]
fn a_config_that_contradicts_the_header_is_an_error() {
    let bytes = File::import("qwen3").bytes();
    let load_with = |key: &str, value: Value| {
        Model::load(beside(&bytes, "qwen3", &CONFIGS).set("config.json", key, value).path("m.bin"))
    };
    for (key, value) in [
        ("model_type", json!("llama")),
        ("rope_theta", json!(1e4)),
        ("rms_norm_eps", json!(1e-5)),
        ("max_position_embeddings", json!(256)),
        ("num_hidden_layers", json!(1)),
        ("num_attention_heads", json!(2)),
    ] {
        assert_refused(load_with(key, value), &["m.bin", "config.json", key]);
    }
    assert_refused(load_with("rope_parameters", json!({"rope_theta": 1e4})), &["m.bin", "rope_theta"]);

    // A setting may be spelled in another way, or left to the header.
    let expected = Model::load(tiny("qwen3")).unwrap().logits(TEXT).unwrap();
    assert_eq!(load_with("rope_theta", json!(1_000_000)).unwrap().logits(TEXT).unwrap(), expected);
    assert_eq!(load_with("rope_theta", Value::Null).unwrap().logits(TEXT).unwrap(), expected);
}

#[test]
fn another_models_tokenizer_and_an_adapter_are_refused() {
    let bytes = File::import("qwen3").bytes();
    let copy = beside(&bytes, "mistral", &["tokenizer.json"]);
    assert_refused(Model::load(copy.path("m.bin")), &["tokenizer.json", "another model's"]);
    let copy = beside(&bytes, "qwen3", &CONFIGS).edit("adapter_config.json", |bytes| *bytes = b"{}".into());
    assert_refused(Model::load(copy.path("m.bin")), &["adapter_config.json"]);
}

#[test]
fn its_own_types_give_the_values_that_they_stand_for() {
    let code = |at: usize| (at * at / 3 % 16) as u8;
    // Each has the bytes of a tensor of so many rows and columns, and the value at each place. All scales are 1/64.
    type Case = (u8, fn(&dyn Fn(usize) -> u8, usize, usize) -> Vec<u8>, fn(u8) -> f32);
    let cases: [Case; 3] = [
        (
            128,
            |code, rows, columns| {
                (0..rows * columns / 32)
                    .flat_map(|block| {
                        [0, 0x24]
                            .into_iter()
                            .chain((0..16).map(move |i| code(32 * block + 2 * i) | code(32 * block + 2 * i + 1) << 4))
                    })
                    .collect()
            },
            |code| f32::from(code) - 8.0,
        ),
        (
            129,
            |code, rows, columns| {
                (1.0f32 / 64.0)
                    .to_le_bytes()
                    .into_iter()
                    .chain((0..rows * columns).map(|at| code(at).wrapping_sub(8)))
                    .collect()
            },
            |code| f32::from(code) - 8.0,
        ),
        (
            12,
            |code, rows, columns| {
                (0..rows)
                    .flat_map(|row| {
                        let at = move |column: usize| if column < columns { code(row * columns + column) } else { 0 };
                        let codes =
                            (0..128).map(move |i| at(i / 32 * 64 + i % 32) | at(i / 32 * 64 + 32 + i % 32) << 4);
                        [0, 0x24, 0, 0x24, 1, 1, 1, 1, 7, 7, 7, 7, 0, 0, 0, 0].into_iter().chain(codes)
                    })
                    .collect()
            },
            |code| f32::from(code) - 7.0,
        ),
    ];
    for (kind, encode, value) in cases {
        let [mut packed, mut plain] = ["qwen3"; 2].map(File::import);
        let place = |file: &File| {
            file.tensors.iter().position(|tensor| tensor.0 == "model.layers.1.mlp.down_proj.weight").unwrap()
        };
        let (at, other) = (place(&packed), place(&plain));
        (packed.tensors[at].1, packed.tensors[at].3) = (kind, encode(&code, 64, 96));
        (plain.tensors[other].1, plain.tensors[other].3) =
            (3, (0..64 * 96).flat_map(|at| (f64::from(value(code(at))) / 64.0).to_le_bytes()).collect());
        let [packed, plain] = [packed, plain].map(|file| alone(&file.bytes()).unwrap().logits(TEXT).unwrap());
        assert!(largest_gap(&packed, &plain) < 0.08, "type {kind}: {}", largest_gap(&packed, &plain));
    }
}

#[test]
fn bad_files_are_refused_by_cause() {
    let changed = |change: fn(&mut File)| {
        let mut file = File::import("qwen3");
        change(&mut file);
        file.bytes()
    };
    let sound = changed(|_| {});
    let flipped = |at: usize| (0..).zip(&sound).map(|(place, byte)| byte ^ u8::from(place == at)).collect::<Vec<_>>();
    for (bytes, cause) in [
        (b"APRN and so on".to_vec(), "version 1"),
        (sound[..40].to_vec(), "truncated"),
        (sound[..sound.len() / 2].to_vec(), "truncated"),
        (flipped(4), "version 3"),
        (flipped(9), "header fails its checksum"),
        (flipped(sound.len() - 99), "checksum"),
        (changed(|file| file.flags |= 2), "zstd"),
        (changed(|file| file.flags |= 0x800), "column-major"),
        (changed(|file| file.flags = 0x20), "--preserve-q4k"),
        (changed(|file| file.tensors[0].1 = 6), "I8"),
        (changed(|file| file.tensors[0].1 = 128), "does not fit its shape"),
        (changed(|file| file.tensors[0].2 = vec![usize::MAX, 2]), "does not fit its shape"),
        (changed(|file| file.metadata["num_kv_heads"] = 0.into()), "0 KV heads"),
        (changed(|file| file.metadata["architecture"] = "gemma4".into()), "config.json"),
        (changed(|file| file.metadata["architecture"] = "whisper".into()), "`whisper`"),
        (changed(|file| file.metadata["tokenizer.vocabulary"] = Value::Null), "tokenizer.json"),
    ] {
        assert_refused(alone(&bytes), &["m.bin", cause]);
    }
}

#[test]
#[ignore = "needs outside files"]
fn aprenders_own_files_match_transformers_or_are_refused() {
    let references = read_json(fixture("apr.json"));
    assert_eq!(references.as_object().unwrap().len(), 12);
    for (file, expected) in references.as_object().unwrap() {
        let (name, bytes) = (file.split('.').next().unwrap(), fs::read(outside("apr").join(file)).unwrap());
        let golden = read_json(tiny(name).join("golden.json"));
        for (case, files) in [("beside", &CONFIGS[..]), ("alone", &[])] {
            let copy = beside(&bytes, name, files);
            let tokenizer = Tokenizer::load(copy.path("m.bin"), &Default::default()).unwrap();
            let prompt = Prompt::from(golden["messages"][0]["content"].as_str().unwrap());
            assert_eq!(tokenizer.encode_prompt(&prompt).unwrap(), ids(&golden["prompt_ids"]), "{file}");
            // A Llama that did not come from GGUF has lost its RoPE scaling.
            if case == "alone" && name == "llama" && !file.contains("gguf") {
                assert_refused(Model::load(copy.path("m.bin")), &["config.json"]);
                continue;
            }
            let model = Model::load(copy.path("m.bin")).unwrap();
            let expected = floats(expected);
            let exact = families::scalar_logits(&copy.path("m.bin"), &ids(&golden["prompt_ids"])).pop().unwrap();
            // Padded Q4_K has its scales rounded to f16, which moves Transformers' own logits by 0.037.
            let tolerance = if file.ends_with("q4k.apr") { 0.05 } else { 0.02 };
            assert!(largest_gap(&exact, &expected) < tolerance, "{file} {case}: {}", largest_gap(&exact, &expected));
            let gap = largest_gap(&model.logits(prompt).unwrap(), &expected);
            // The inputs of quantized products are rounded to 8 bits, and the reference's are not.
            let is_quantized = model.info().weight_types.iter().any(|(kind, _)| kind.starts_with('Q'));
            assert!(gap < if is_quantized { 0.4 } else { 0.08 }, "{file} {case}: {gap}");
        }
    }
}

#[test]
fn tensors_cannot_claim_the_same_bytes_over_and_over() {
    // Each of these would be decoded into memory of its own.
    let tensors = (0..9).map(|at| (at.to_string(), 3, vec![4096], vec![1; 8 * 4096])).collect();
    let mut bytes = File { flags: 0x400, metadata: json!({}), tensors }.bytes();
    // The index has 29 bytes for each, of which the offset is at 13.
    (0..9).for_each(|at| bytes[66 + 29 * at + 13..][..8].fill(0));
    bytes.truncate(bytes.len() - 8 * 8 * 4096);
    assert_refused(alone(&bytes), &["m.bin", "overlap"]);
}
