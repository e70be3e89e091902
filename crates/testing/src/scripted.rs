//! A tiny model that says exactly what a test tells it to.

use std::{fs, path::Path};

use serde_json::{Map, Value, json};

const WIDTH: usize = 64;
const END_OF_TURN: &str = "<|im_end|>";

/// A one-layer Qwen3 that, with greedy decoding, answers any prompt with `pieces` and then ends its turn.
///
/// Each piece is one token. If a grammar forbids a piece, the model continues with the next one that is allowed. The
/// pieces must be distinct, and none may already be in the tiny vocabulary, except as an added token.
#[derive(Default)]
pub struct ScriptedModel<'a> {
    pub pieces: &'a [&'a str],
    /// The pieces that are marked as special tokens.
    pub special: &'a [&'a str],
    /// The source of a chat template. The default is plain ChatML.
    pub template: Option<&'a str>,
}

impl ScriptedModel<'_> {
    /// Writes the model as a Hugging Face folder.
    pub fn write(&self, folder: &Path) {
        let mut tokenizer = read_tiny("tokenizer.json");
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        let mut script = Vec::new();
        for piece in self.pieces.iter().chain([&END_OF_TURN]) {
            if !added.iter().any(|token| token["content"] == *piece) {
                let mut token = added.last().unwrap().clone();
                token["id"] = (id_of(&token) + 1).into();
                token["content"] = (*piece).into();
                token["special"] = self.special.contains(piece).into();
                token["normalized"] = false.into();
                added.push(token);
            }
            script.push(id_of(added.iter().find(|token| token["content"] == *piece).unwrap()));
        }
        let vocab_size = id_of(added.last().unwrap()) + 1;

        let mut tokenizer_config = read_tiny("tokenizer_config.json");
        if let Some(template) = self.template {
            tokenizer_config["chat_template"] = template.into();
        }

        let mut config = read_tiny("config.json");
        config["vocab_size"] = vocab_size.into();
        config["intermediate_size"] = WIDTH.into();
        config["num_hidden_layers"] = 1.into();
        config["num_attention_heads"] = 2.into();
        config["max_position_embeddings"] = 4096.into();
        config["tie_word_embeddings"] = false.into();
        config["torch_dtype"] = "float32".into();

        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
        fs::write(folder.join("tokenizer_config.json"), tokenizer_config.to_string()).unwrap();
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
        fs::write(folder.join("model.safetensors"), safetensors(&weights(&script, vocab_size))).unwrap();
    }
}

fn read_tiny(file: &str) -> Value {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny/qwen3").join(file);
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn id_of(token: &Value) -> usize {
    token["id"].as_u64().unwrap() as usize
}

struct Tensor {
    name: String,
    shape: Vec<usize>,
    values: Vec<f32>,
}

/// The layer's weights are all zeros, so the last token's embedding alone encodes the position in the script.
fn weights(script: &[usize], vocab_size: usize) -> Vec<Tensor> {
    let mut embedding = Vec::new();
    let mut lm_head = Vec::new();
    for token in 0..vocab_size {
        let script_position = script.iter().position(|&id| id == token).map_or(0, |index| index + 1);
        for column in 0..WIDTH {
            embedding.push(f32::from(script_position == column));
            // The nearer a piece is ahead in the script, the higher its logit.
            lm_head.push(if script_position > column { 8.0 - (script_position - column) as f32 / 4.0 } else { 0.0 });
        }
    }
    let mut tensors = vec![
        Tensor { name: "model.embed_tokens".into(), shape: vec![vocab_size, WIDTH], values: embedding },
        Tensor { name: "lm_head".into(), shape: vec![vocab_size, WIDTH], values: lm_head },
    ];
    for (name, size) in [
        ("model.norm", WIDTH),
        ("model.layers.0.input_layernorm", WIDTH),
        ("model.layers.0.post_attention_layernorm", WIDTH),
        ("model.layers.0.self_attn.q_norm", WIDTH / 2),
        ("model.layers.0.self_attn.k_norm", WIDTH / 2),
    ] {
        tensors.push(Tensor { name: name.into(), shape: vec![size], values: vec![1.0; size] });
    }
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        let name = format!("model.layers.0.{name}_proj");
        tensors.push(Tensor { name, shape: vec![WIDTH, WIDTH], values: vec![0.0; WIDTH * WIDTH] });
    }
    tensors
}

fn safetensors(tensors: &[Tensor]) -> Vec<u8> {
    let mut entries = Map::new();
    let mut data = Vec::new();
    for Tensor { name, shape, values } in tensors {
        let start = data.len();
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
        entries.insert(format!("{name}.weight"), entry);
    }
    let header = format!("{:4096}", Value::Object(entries).to_string());
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}
