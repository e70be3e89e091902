//! Lists the files that a model is loaded from, so that they can be fingerprinted and kept from being overwritten.

use std::path::{Path, PathBuf};

use tokenmill_core::{Error, Result};
use tokenmill_coreml::SpeechBundle;
use tokenmill_models::{ADAPTER_CONFIG, Adapter, QUANTIZATION_CONFIGS, Source, dense_files};

use crate::files::Files;

/// The files beside the weights that are read if they exist. Batch outputs store a digest of them with these names.
const SETTINGS: [&str; 13] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

/// These are read only in a folder that has no `tokenizer.json`.
const SLOW_TOKENIZER: [&str; 2] = ["vocab.json", "merges.txt"];

/// Where these exist, they decide which of a folder's weights are loaded.
const ENTRY_POINTS: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

/// The files of one model.
#[derive(Default)]
pub struct ModelFiles {
    /// The files of weights, in the order in which they are loaded. A GGUF file has its settings in it too.
    pub weights: Vec<PathBuf>,
    /// The config, tokenizer and templates. Those that do not exist are listed too, since they would be read.
    pub settings: Vec<SettingsFile>,
    /// The files, existing or not, that only choose among the weights or say how they are packed.
    pub entry_points: Vec<PathBuf>,
    /// The model's folder, unless the model is a file by itself.
    pub folder: Option<PathBuf>,
    /// The draft model or head, if it has files of its own.
    pub draft: Option<Box<ModelFiles>>,
    /// Each LoRA adapter that it is loaded with.
    pub adapters: Vec<ModelFiles>,
}

/// A config, tokenizer or template file.
pub struct SettingsFile {
    /// Its usual name within a model's folder.
    pub name: String,
    /// Where it is looked for.
    pub path: PathBuf,
}

impl ModelFiles {
    /// Lists the files of a model, of its drafter and of a tokenizer that replaces its own. Each is given by its file or
    /// folder.
    pub fn new(model: &Path, draft: Option<&Path>, tokenizer: Option<&Path>) -> Result<Self> {
        let mut listed = Self::list(&Files::open(model)?)?;
        if let Some(draft) = draft {
            listed.draft = Some(Box::new(Self::list(&Files::open(draft)?)?));
        }
        if let Some(tokenizer) = tokenizer {
            listed.add_tokenizer(tokenizer)?;
        }
        Ok(listed)
    }

    /// Lists the files of a LoRA adapter.
    pub fn of_adapter(path: &Path) -> Result<Self> {
        let (weights, config) = Adapter::files(path)?;
        let settings = Vec::from_iter(config.map(|path| SettingsFile { name: ADAPTER_CONFIG.into(), path }));
        Ok(Self { weights: vec![weights], settings, ..Self::default() })
    }

    fn add_tokenizer(&mut self, path: &Path) -> Result<()> {
        let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let settings = settings_in(folder, "").into_iter();
        self.settings.extend(settings.map(|file| SettingsFile { name: format!("--tokenizer {}", file.name), ..file }));
        if path.is_file() {
            self.settings.push(SettingsFile { name: "--tokenizer tokenizer.json".into(), path: path.to_owned() });
        } else if let Ok(source) = Source::open(path)
            && source.format() == "gguf"
        {
            self.weights.extend(source.weight_files()?);
        }
        Ok(())
    }

    fn list(files: &Files) -> Result<Self> {
        match files {
            Files::Weights(source) => Self::of_source(source),
            Files::Bundle(bundle) => {
                let folder = bundle.path();
                let meta = bundle.meta();
                let mut listed = Self::of_parts(folder, &meta.parts(|name| folder.join(name).exists())?)?;
                listed.settings.push(SettingsFile { name: "meta.yaml".into(), path: meta.path().to_owned() });
                let tokenizer_folder = meta.tokenizer_folder()?;
                if !tokenizer_folder.is_empty() {
                    listed.settings.extend(settings_in(folder, &tokenizer_folder));
                }
                Ok(listed)
            }
            Files::SpeechBundle(folder) => {
                let parts = SpeechBundle::parts(|name| folder.join(name).exists());
                Self::of_parts(folder, &parts.map_err(|error| error.in_file(folder))?)
            }
        }
    }

    fn of_source(source: &Source) -> Result<Self> {
        let path = source.path();
        let mut listed = Self { weights: source.weight_files()?, ..Self::default() };
        match source.format() {
            "gguf" if listed.weights.iter().any(|file| file == path) => {}
            // An Ollama manifest has the digests of the template, the system prompt and the parameters.
            "gguf" => listed.settings = vec![SettingsFile { name: "manifest".into(), path: path.to_owned() }],
            "ggml" => {}
            "apr" => listed.settings = settings_in(path.parent().unwrap_or(path), ""),
            _ => {
                listed.settings = settings_in(path, "");
                let [settings, weights] = dense_files(path);
                listed.settings.extend(settings.into_iter().map(|name| SettingsFile { path: path.join(&name), name }));
                listed.weights.extend(weights.iter().map(|name| path.join(name)));
                listed.entry_points =
                    ENTRY_POINTS.iter().chain(&QUANTIZATION_CONFIGS).map(|name| path.join(name)).collect();
                listed.folder = Some(path.to_owned());
            }
        }
        Ok(listed)
    }

    /// A Core ML bundle, each of whose parts is a folder or a zip archive.
    fn of_parts(folder: &Path, parts: &[String]) -> Result<Self> {
        let mut weights = Vec::new();
        for part in parts {
            let path = folder.join(part);
            weights.extend(if path.is_dir() { files_under(&path)? } else { vec![path] });
        }
        Ok(Self { weights, settings: settings_in(folder, ""), folder: Some(folder.to_owned()), ..Self::default() })
    }

    /// The paths that its answers depend on. A draft never changes an answer.
    pub fn loaded(&self) -> impl Iterator<Item = &PathBuf> {
        let models = [self].into_iter().chain(&self.adapters);
        models.flat_map(|files| files.weights.iter().chain(files.settings.iter().map(|file| &file.path)))
    }

    /// This model, and then its draft model.
    pub fn with_draft(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.draft.as_deref())
    }
}

/// `subfolder` is empty, or ends with a slash.
fn settings_in(folder: &Path, subfolder: &str) -> Vec<SettingsFile> {
    let mut names = SETTINGS.to_vec();
    if !folder.join(subfolder).join("tokenizer.json").exists() {
        names.extend(SLOW_TOKENIZER);
    }
    let names = names.into_iter().map(|name| format!("{subfolder}{name}"));
    names.map(|name| SettingsFile { path: folder.join(&name), name }).collect()
}

/// The files in a folder and its subfolders, in order of name. Hidden files are left out, since a file manager's come
/// and go. So are links to folders, which could lead in a circle.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let failed = |cause| Error::io("list", folder, &cause);
    let mut paths = Vec::new();
    for entry in folder.read_dir().map_err(failed)? {
        let entry = entry.map_err(failed)?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            paths.push(entry.path());
        }
    }
    paths.sort();

    let mut files = Vec::new();
    for path in paths {
        if path.is_file() {
            files.push(path);
        } else if path.is_dir() && !path.is_symlink() {
            files.extend(files_under(&path)?);
        }
    }
    Ok(files)
}
