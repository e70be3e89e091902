//! Recognises a bundle's folder, and reads its tokenizer, chat template and generation settings.

use std::path::{Path, PathBuf};

use tokenmill_core::{Result, ensure};
use tokenmill_models::{TextConfig, safe_join};

use super::Meta;

/// A bundle's `config.json` may be a stub, so these end a reply wherever the vocabulary has them.
const STOP_TOKENS: [&str; 4] = ["<|endoftext|>", "<|eot_id|>", "<end_of_turn>", "<turn|>"];

/// A bundle's folder, before its parts are opened.
pub struct Folder {
    pub(super) path: PathBuf,
    pub(super) meta: Meta,
}

fn has_extension(name: &str, extensions: &[&str]) -> bool {
    extensions.iter().any(|extension| name.to_lowercase().ends_with(extension))
}

fn is_part(name: &str) -> bool {
    has_extension(name, &[".mlmodelc", ".mlpackage", ".mlmodel", ".mlmodelc.zip", ".mlpackage.zip"])
}

fn is_meta(name: &str) -> bool {
    ["meta.yaml", "meta.yml"].iter().any(|meta| name.eq_ignore_ascii_case(meta))
}

impl Folder {
    /// Opens a bundle's folder or its `meta.yaml`. Returns `None` if the path has nothing to do with Core ML.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let shown = path.display();
        if is_meta(&name) && path.is_file() {
            let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
            return Ok(Some(Self { path: folder.to_owned(), meta: Meta::read(path)? }));
        }
        let entries = path.read_dir().into_iter().flatten().flatten();
        let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()));
        names.sort_by_key(|name| (name != super::META, name.clone()));
        let has_parts = names.iter().any(|name| is_part(name));
        let has_weights = names.iter().any(|name| has_extension(name, &[".safetensors", ".gguf", ".apr"]));
        if let Some(meta) = names.iter().find(|name| is_meta(name)).filter(|_| has_parts || !has_weights) {
            return Ok(Some(Self { path: path.to_owned(), meta: Meta::read(&path.join(meta))? }));
        }
        let is_single = is_part(&name) || names.iter().any(|name| ["model.mil", "coremldata.bin"].contains(&&**name));
        let remedy = "give the folder of an ANEMLL bundle, which holds meta.yaml";
        ensure!(!is_single, Model, "{shown} is a single Core ML model, not a bundle; {remedy}");
        ensure!(has_weights || !has_parts, Model, "{shown} holds Core ML models, but no meta.yaml; {remedy}");
        Ok(None)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its `meta.yaml`.
    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    /// Reads the vocabulary, chat template, stop tokens and sampling defaults.
    pub fn text(&self) -> Result<TextConfig> {
        let inner = self.meta.tokenizer_folder()?;
        safe_join(&self.path, &format!("{inner}tokenizer.json"))?;
        let mut text = TextConfig::from_folder(&self.path.join(&inner))?;
        if !inner.is_empty() {
            text.add_stops_of(&self.path)?;
        }
        text.stop_names.extend(STOP_TOKENS.map(str::to_owned));
        text.generation.sampling = self.meta.sampling()?.unwrap_or(text.generation.sampling);
        Ok(text)
    }
}
