//! Finds a model's files on disk: its weights, those of its drafter, and its tokenizer.

use std::path::{Path, PathBuf};

use tokenmill_core::{Error, OptionName, Result, error};
use tokenmill_hub::Files;
use tokenmill_models::TextConfig;

use super::{adapters, drafts};
use crate::{LoadOptions, hub};

/// The Core ML bundle of Qwen3-ASR has no tokenizer, so it takes this model's.
const SPEECH_TOKENIZER: &str = "Qwen/Qwen3-ASR-0.6B";

/// Where a model is on disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelPaths {
    /// Its file or folder.
    pub model: PathBuf,
    /// That of the [drafter](LoadOptions::draft), if it has files of its own.
    pub draft: Option<PathBuf>,
    /// That of the [tokenizer](LoadOptions::tokenizer), if another was given.
    pub tokenizer: Option<PathBuf>,
    /// That of each [LoRA adapter](LoadOptions::lora).
    pub adapters: Vec<PathBuf>,
}

impl ModelPaths {
    /// Finds what loading with these options would read. A hub name is downloaded if it is not in the cache.
    pub fn find(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        options.choose_device()?;
        let name = model.as_ref();
        let model = hub::locate_model(name, options)?;
        let draft = match Files::open(&model)? {
            Files::Weights(source) => drafts::path(name, &source, options)?,
            Files::Bundle(_) | Files::SpeechBundle(_) => None,
        };
        Ok(Self { model, draft, tokenizer: other_tokenizer(options)?, adapters: adapters::paths(options)? })
    }
}

fn other_tokenizer(options: &LoadOptions) -> Result<Option<PathBuf>> {
    let Some(name) = &options.tokenizer else { return Ok(None) };
    hub::locate(name, hub::Scope::Text, options)
        .map(Some)
        .map_err(|cause| cause.prepend("the tokenizer cannot be used: "))
}

/// Reads a model's tokenizer, chat templates and generation settings.
pub(crate) fn text_config(files: &Files, options: &LoadOptions) -> Result<TextConfig> {
    if let Some(tokenizer) = other_tokenizer(options)? {
        let Files::Weights(source) = files else {
            let error = error!(InvalidInput, "a Core ML bundle has its own tokenizer");
            return Err(error.remedy("drop {}", &[OptionName::Tokenizer]));
        };
        return source.text_with_tokenizer(&tokenizer);
    }
    match files {
        Files::Weights(source) => source.text(),
        Files::Bundle(folder) => folder.text(),
        Files::SpeechBundle(path) if ["tokenizer.json", "vocab.json"].iter().any(|file| path.join(file).exists()) => {
            TextConfig::from_folder(path)
        }
        Files::SpeechBundle(path) => {
            let advise = |cause: Error| {
                let lacks =
                    format!("{} has no tokenizer, and that of {SPEECH_TOKENIZER} cannot be had", path.display());
                cause.prepend(&format!("{lacks} (")).append("); or copy its tokenizer files into that folder")
            };
            TextConfig::from_folder(
                &hub::locate(Path::new(SPEECH_TOKENIZER), hub::Scope::Text, options).map_err(advise)?,
            )
        }
    }
}
