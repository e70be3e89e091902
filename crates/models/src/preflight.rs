//! Refuses a model from its `config.json` or its GGUF header, so that its weights need not be downloaded first.
//!
//! What passes here may still be refused at load. What is refused here would be refused there.

use std::path::Path;

use tokenmill_core::{Result, ensure, error};

use crate::{
    checkpoint::config::{Config, Format},
    families,
    files::read::recognize,
    formats::{
        gguf::{header::Header, mmproj, ollama},
        safetensors::{check_quantization, read_config},
    },
    metadata::sidecars::not_a_model,
};

/// How the names of the text model's tensors start. Others, such as a vision tower's, may have any type.
const TEXT_TENSORS: [&str; 4] = ["blk.", "token_embd.", "per_layer_", "output."];

/// Refuses a folder whose config files name a family or a quantization that is not supported.
pub fn check_config(folder: &Path) -> Result<()> {
    let (config, _) = read_config(&folder.join("config.json"))?;
    check_family(&config)?;
    check_quantization(folder)
}

/// Refuses a GGUF file, or any part of a split one, whose family or weight types are not supported.
///
/// `start` is the file's first bytes. Returns false if the header goes on past them. `check_tokenizer` gets the names
/// of its tokenizer and its pre-tokenizer.
pub fn check_gguf_start(start: &[u8], check_tokenizer: impl Fn(&str, Option<&str>) -> Result<()>) -> Result<bool> {
    let foreign = || recognize(start).unwrap_or("is not a GGUF file; use another release of the model");
    ensure!(start.starts_with(b"GGUF"), Model, "it {}", foreign());
    let Some(mut header) = Header::parse_start(&start.to_vec().into())? else { return Ok(false) };
    ollama::translate_header(&mut header);
    if header.is_adapter() {
        return Err(not_a_model("it is"));
    }
    let is_rotated = !header.values["prism.hadamard.version"].is_null();
    ensure!(!is_rotated, Model, "it has `prism.hadamard.version`, which is not supported; use another quant");
    // Only the first part of a split file has the metadata.
    if let Some(architecture) = header.values["general.architecture"].as_str() {
        check_family(&Config::new(Format::Gguf, architecture, header.settings()?))?;
    }
    if let Some(model) = header.values["tokenizer.ggml.model"].as_str() {
        check_tokenizer(model, header.values["tokenizer.ggml.pre"].as_str())?;
    }
    let is_needed = |name: &str| TEXT_TENSORS.iter().any(|start| name.starts_with(start)) && !name.contains(".nextn.");
    match header.unsupported_types().find(|(name, _)| is_needed(name)) {
        Some((name, kind)) => {
            Err(error!(Model, "tensor `{name}` has weight type {kind}, which is not supported; use another quant"))
        }
        None => Ok(true),
    }
}

/// A draft head or a vision tower has no family of its own, and is fetched as any model is.
fn check_family(config: &Config) -> Result<()> {
    if config.is_assistant() || config.architecture == mmproj::ARCHITECTURE {
        Ok(())
    } else {
        families::check_supported(config)
    }
}
