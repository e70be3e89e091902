//! Recognizes the format of a model on disk, and finds its tokenizer and chat template.

use std::path::{Path, PathBuf};

use tokenmill_core::{Error, Result};
use tokenmill_coreml::{Folder, SpeechBundle};
use tokenmill_models::{Source, TextConfig};

use crate::{LoadOptions, hub};

/// The Core ML bundle of Qwen3-ASR has no tokenizer, so it takes this model's.
const SPEECH_TOKENIZER: &str = "Qwen/Qwen3-ASR-0.6B";

/// A model on disk, of which only enough has been read to tell its format.
pub(crate) enum Files {
    Weights(Source),
    Bundle(Folder),
    SpeechBundle(PathBuf),
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        if SpeechBundle::is_among(|name| path.join(name).exists()) {
            return Ok(Self::SpeechBundle(path.to_owned()));
        }
        match Folder::find(path)? {
            Some(folder) => Ok(Self::Bundle(folder)),
            None => Source::open(path).map(Self::Weights),
        }
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Weights(source) => source.path(),
            Self::Bundle(folder) => folder.path(),
            Self::SpeechBundle(path) => path,
        }
    }

    pub fn format(&self) -> &'static str {
        match self {
            Self::Weights(source) => source.format(),
            Self::Bundle(_) => "anemll",
            Self::SpeechBundle(_) => "coreml",
        }
    }

    pub fn text(&self, options: &LoadOptions) -> Result<TextConfig> {
        match self {
            Self::Weights(source) => source.text(),
            Self::Bundle(folder) => folder.text(),
            Self::SpeechBundle(path)
                if ["tokenizer.json", "vocab.json"].iter().any(|file| path.join(file).exists()) =>
            {
                TextConfig::from_folder(path)
            }
            Self::SpeechBundle(path) => {
                let advise = |cause: Error| {
                    let lacks =
                        format!("{} has no tokenizer, and that of {SPEECH_TOKENIZER} cannot be had", path.display());
                    cause.prepend(&format!("{lacks} (")).append("); or copy its tokenizer files into that folder")
                };
                TextConfig::from_folder(
                    &hub::locate(Path::new(SPEECH_TOKENIZER), hub::Need::Text, options).map_err(advise)?,
                )
            }
        }
    }
}
