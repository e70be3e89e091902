//! Settings of the encoders and speech models that must be refused, and neither ignored nor obeyed at any cost.

use std::{
    fs,
    path::{Path, PathBuf},
};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tokenmill_models::{Source, read_json};

/// A copy of a tiny model's settings and weights.
struct Tiny(PathBuf);

impl Tiny {
    fn copy(model: &str, test: &str) -> Self {
        let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny").join(model);
        let to = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{test}-{}", std::process::id()));
        fs::create_dir_all(&to).unwrap();
        for file in ["config.json", "model.safetensors"] {
            fs::copy(from.join(file), to.join(file)).unwrap();
        }
        Self(to)
    }

    /// Dots in `key` lead into objects.
    fn set(self, key: &str, value: Value) -> Self {
        let path = self.0.join("config.json");
        let mut config = read_json(&path).unwrap();
        *key.split('.').fold(&mut config, |object, key| &mut object[key]) = value;
        fs::write(path, config.to_string()).unwrap();
        self
    }

    /// It is empty if the model loads.
    fn refusal(&self) -> String {
        Source::open(&self.0).unwrap().architecture(None).err().map(|error| error.to_string()).unwrap_or_default()
    }
}

impl Drop for Tiny {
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
        let [at, past] = [4096, 4097].map(|count| Tiny::copy(model, "layers").set(key, json!(count)).refusal());
        assert!(at.contains("is missing") && past.contains("4097 layers, over the limit"), "{at}\n{past}");
    }
}

#[test]
fn an_untied_whisper_needs_its_output_matrix() {
    let refusal = |is_tied: bool| Tiny::copy("whisper", "tied").set("tie_word_embeddings", json!(is_tied)).refusal();
    assert_eq!(refusal(true), "");
    assert!(refusal(false).contains("`proj_out.weight` is missing"));
}

#[test]
fn embeddings_that_should_be_shortened_are_not_given_whole() {
    let tiny = Tiny::copy("bert", "shortened");
    let refusal = |len: Value| {
        fs::write(tiny.0.join("config_sentence_transformers.json"), json!({"truncate_dim": len}).to_string()).unwrap();
        tiny.refusal()
    };
    assert_eq!([Value::Null, json!(64)].map(refusal), ["", ""]);
    assert!(refusal(json!(63)).contains("`truncate_dim` is 63"));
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
    let set = |tiny: Tiny, (key, size): (&str, usize)| tiny.set(&format!("audio_config.{key}"), json!(size));
    let tiny = sizes.into_iter().fold(Tiny::copy("qwen3_asr", "positions"), set);
    let path = tiny.0.join("model.safetensors");
    let (bytes, zeros) = (fs::read(&path).unwrap(), vec![0; WIDTH * 16 * 2]);
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let widened = tensors.iter_mut().find(|(name, _)| name.ends_with("conv_out.weight")).unwrap();
    widened.1 = TensorView::new(Dtype::BF16, vec![WIDTH, 16], &zeros).unwrap();
    fs::write(&path, safetensors::serialize(tensors, None).unwrap()).unwrap();
    let refusal = tiny.refusal();
    assert!(refusal.contains("linear_1.weight` has shape [64, 64]"), "{refusal}");
}
