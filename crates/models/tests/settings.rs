//! Tests that encoder and speech models are refused if a setting is unsupported or would take too much memory.

use std::{
    fs,
    path::{Path, PathBuf},
};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tokenmill_models::{Source, read_json};

/// A copy of a tiny model's settings and weights.
struct TinyModel(PathBuf);

impl TinyModel {
    fn copy(model: &str, test: &str) -> Self {
        let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny").join(model);
        let to = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{test}-{}", std::process::id()));
        fs::create_dir_all(&to).unwrap();
        for file in ["config.json", "model.safetensors"] {
            fs::copy(from.join(file), to.join(file)).unwrap();
        }
        Self(to)
    }

    /// Sets a value in `config.json`. `key` is a path with dots between its parts.
    fn set(self, key: &str, value: Value) -> Self {
        let path = self.0.join("config.json");
        let mut config = read_json(&path).unwrap();
        let mut field = &mut config;
        for part in key.split('.') {
            field = &mut field[part];
        }
        *field = value;
        fs::write(path, config.to_string()).unwrap();
        self
    }

    /// The error from loading the model, or an empty string if it loads.
    fn load_error(&self) -> String {
        Source::open(&self.0).unwrap().architecture(None).err().map(|error| error.to_string()).unwrap_or_default()
    }
}

impl Drop for TinyModel {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn encoders_have_the_limit_on_layers_too() {
    for (model, key) in [
        ("bert", "num_hidden_layers"),
        ("whisper", "encoder_layers"),
        ("whisper", "decoder_layers"),
        ("qwen3_asr", "audio_config.encoder_layers"),
    ] {
        let error_with = |layers: usize| TinyModel::copy(model, "layers").set(key, json!(layers)).load_error();
        let at_limit = error_with(4096);
        assert!(at_limit.contains("is missing"), "{at_limit}");
        let past_limit = error_with(4097);
        assert!(past_limit.contains("4097 layers, over the limit"), "{past_limit}");
    }
}

#[test]
fn an_untied_whisper_needs_its_output_matrix() {
    let load_error =
        |is_tied: bool| TinyModel::copy("whisper", "tied").set("tie_word_embeddings", json!(is_tied)).load_error();
    assert_eq!(load_error(true), "");
    assert!(load_error(false).contains("`proj_out.weight` is missing"));
}

#[test]
fn a_truncate_dim_below_the_embedding_size_is_refused() {
    let tiny = TinyModel::copy("bert", "shortened");
    let load_error = |len: Value| {
        fs::write(tiny.0.join("config_sentence_transformers.json"), json!({"truncate_dim": len}).to_string()).unwrap();
        tiny.load_error()
    };
    assert_eq!(load_error(Value::Null), "");
    assert_eq!(load_error(json!(64)), "");
    assert!(load_error(json!(63)).contains("`truncate_dim` is 63"));
}

/// The table of positions would take 8 GiB.
#[test]
fn a_small_file_cannot_ask_for_a_huge_table_of_positions() {
    const WIDTH: usize = 1 << 16;
    let sizes = [
        ("d_model", WIDTH),
        ("encoder_attention_heads", 16),
        ("num_mel_bins", 1),
        ("n_window", 1),
        ("n_window_infer", 1 << 16),
    ];
    let mut tiny = TinyModel::copy("qwen3_asr", "positions");
    for (key, size) in sizes {
        tiny = tiny.set(&format!("audio_config.{key}"), json!(size));
    }
    let path = tiny.0.join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let zeros = vec![0; WIDTH * 16 * 2];
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let (_, conv_out) = tensors.iter_mut().find(|(name, _)| name.ends_with("conv_out.weight")).unwrap();
    *conv_out = TensorView::new(Dtype::BF16, vec![WIDTH, 16], &zeros).unwrap();
    fs::write(&path, safetensors::serialize(tensors, None).unwrap()).unwrap();
    let load_error = tiny.load_error();
    assert!(load_error.contains("linear_1.weight` has shape [64, 64]"), "{load_error}");
}
