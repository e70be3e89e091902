//! aprender's APR files. They lose some of a model's settings, which the files beside them may still have.

mod blocks;
mod container;
mod settings;
mod text;

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenmill_core::{Bytes, Result};

use super::safetensors;
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format},
        tensors::Tensors,
    },
    metadata::sidecars::refuse_adapter,
};
use container::Container;

const LM_HEAD: &str = "lm_head.weight";

pub(crate) struct Apr {
    path: PathBuf,
    container: Container,
    /// The `config.json` beside it, if there is one.
    config: Option<Config>,
}

impl Apr {
    pub fn open(path: &Path, file: Bytes) -> Result<Self> {
        let container = Container::read(file).map_err(|error| error.in_file(path))?;
        let mut apr = Self { path: path.to_owned(), container, config: None };
        let beside = path.with_file_name("config.json");
        if beside.symlink_metadata().is_ok() {
            let (config, _) = safetensors::read_config(&beside)?;
            apr.config = Some(apr.reconcile(config).map_err(|error| error.in_file(path))?);
        }
        Ok(apr)
    }

    fn value(&self, key: &str) -> &Value {
        &self.container.metadata[key]
    }

    /// The value of the first of these keys that holds a string.
    fn first_string(&self, keys: &[&str]) -> Option<&str> {
        keys.iter().find_map(|key| self.value(key).as_str())
    }

    fn architecture(&self) -> &str {
        let own = || self.first_string(&["hf_model_type", "architecture", "model_type"]).unwrap_or_default();
        self.config.as_ref().map_or_else(own, |config| &config.architecture)
    }

    /// Whether it was made by `convert` to Q4_K, which makes up the family, the heads and more.
    fn has_guessed_header(&self) -> bool {
        self.value("quantization")["quant_type"] == "q4_k" && self.value("original_format") == "safetensors"
    }

    /// `rope_type` and `original_format` are often wrong. The kind of tokenizer tells where the tensors came from.
    fn came_from_gguf(&self) -> bool {
        self.value("source_metadata").is_null() && self.tokenizer_kind().is_some_and(|kind| kind != "BPE")
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        refuse_adapter(self.path.parent().unwrap_or(&self.path))?;
        let mut tensors = self.container.tensors().map_err(|error| error.in_file(&self.path))?;
        let naming = if tensors.contains_key("token_embd.weight") { Format::Gguf } else { Format::HuggingFace };
        normalize_lm_head(&mut tensors, naming);

        let is_converted = naming == Format::Gguf || self.came_from_gguf();
        let config = match &self.config {
            Some(config) => config.clone(),
            None => self.settings(&tensors, is_converted).map_err(|error| error.in_file(&self.path))?,
        };
        let is_multimodal =
            tensors.keys().any(|name| ["visual.", "vision_tower."].iter().any(|part| name.contains(part)));
        let mut checkpoint = Checkpoint::new(config, naming, tensors);
        checkpoint.is_converted = is_converted;
        if is_multimodal {
            checkpoint.skip_other_media();
        }
        Ok(checkpoint)
    }

    fn tokenizer_kind(&self) -> Option<&str> {
        self.first_string(&["tokenizer.model", "tokenizer.model_type"])
    }
}

/// Leaves the model's real LM head under the name that `naming` has for it.
fn normalize_lm_head(tensors: &mut Tensors, naming: Format) {
    let stored = tensors.remove(LM_HEAD);
    // Beside GGUF's names, that tensor is a copy of the embedding, even in a model that has a real output matrix.
    if naming == Format::Gguf {
        return;
    }
    // A copy of the embedding is replaced by the embedding itself, so that the two share their memory.
    let tied = match (&stored, tensors.get("model.embed_tokens.weight")) {
        (Some(head), Some(embedding)) if head.has_same_contents(embedding) => Some(embedding.clone()),
        _ => None,
    };
    if let Some(head) = tensors.remove("output.weight").or(tied).or(stored) {
        tensors.insert(LM_HEAD.to_owned(), head);
    }
}
