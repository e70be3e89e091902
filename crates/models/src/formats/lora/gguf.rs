//! LoRA adapters as llama.cpp's `convert_lora_to_gguf.py` and Ollama write them.

use std::{collections::BTreeMap, path::Path};

use tokenmill_core::{Result, ensure, error};

use super::Halves;
use crate::{
    checkpoint::{
        adapter::{Adapter, LoraPair},
        config::Format,
    },
    formats::gguf::header::Header,
};

const SUFFIXES: [&str; 2] = [".lora_a", ".lora_b"];

pub(super) fn read(path: &Path) -> Result<Adapter> {
    let header = Header::read(path)?;
    let values = &header.values;
    ensure!(header.is_adapter(), Model, "it is a model and no adapter; give a file from convert_lora_to_gguf.py");
    let kind = &values["adapter.type"];
    ensure!(kind.is_null() || kind == "lora", Model, "`adapter.type` is {kind}, and only LoRA is supported");
    let is_activated = header.entries.iter().any(|(key, _)| key.starts_with("adapter.alora."));
    ensure!(!is_activated, Model, "it is an activated LoRA (aLoRA), which is not supported; use a plain one");
    let alpha = &values["adapter.lora.alpha"];
    let alpha = if alpha.is_null() { Some(0.0) } else { alpha.as_f64() };
    let alpha = alpha.ok_or_else(|| error!(Model, "`adapter.lora.alpha` is no number; convert the adapter again"))?;

    let mut halves = Halves::default();
    for (name, tensor) in header.tensors()? {
        let half = SUFFIXES.iter().enumerate().find_map(|(half, suffix)| Some((name.strip_suffix(suffix)?, half)));
        let Some((weight, half)) = half else {
            return Err(error!(Model, "it replaces the model's `{name}`, which is not supported; merge the adapter"));
        };
        ensure!(
            tensor.shape.len() <= 2 && !weight.starts_with("token_embd."),
            Model,
            "`{weight}` adapts the experts of an MoE layer or an embedding table, which is not supported; merge the adapter"
        );
        // Whether the converter reorders these rows depends on the version of Transformers beside it, and the file does not say.
        ensure!(
            values["general.architecture"] != "granitehybrid"
                || !(weight.contains(".attn_q.") || weight.contains(".attn_k.")),
            Model,
            "llama.cpp's converter may have put the rows of `{weight}` in either order for Granite 4; give the PEFT folder"
        );
        halves.add(weight, half, tensor.to_matrix(&name)?);
    }
    let mut pairs = BTreeMap::new();
    for pair in halves.into_pairs() {
        let (weight, a, b) = pair?;
        // As in llama.cpp, an alpha of 0 leaves the update unscaled.
        let scale = if alpha == 0.0 { 1.0 } else { alpha as f32 / a.rows() as f32 };
        let pair = LoraPair::new(&weight, a, b, scale)?;
        pairs.insert(weight, pair);
    }
    let repository = values["general.base_model.0.repo_url"].as_str();
    Ok(Adapter {
        path: path.to_owned(),
        scale: 1.0,
        base_name: repository.and_then(|url| url.strip_prefix("https://huggingface.co/")).map(str::to_owned),
        base_architecture: values["general.architecture"].as_str().map(str::to_owned),
        warnings: Vec::new(),
        format: Format::Gguf,
        pairs,
        copies: BTreeMap::new(),
        covers_all_layers: false,
    })
}
