//! Recognizes the format of a model on disk.

use std::path::{Path, PathBuf};

use tokenmill_core::Result;
use tokenmill_coreml::{Folder, SpeechBundle};
use tokenmill_models::Source;

/// A model on disk, of which only enough has been read to tell its format.
pub enum Files {
    /// GGUF, safetensors or APR.
    Weights(Source),
    /// An ANEMLL bundle.
    Bundle(Folder),
    /// The Core ML bundle of Qwen3-ASR.
    SpeechBundle(PathBuf),
}

impl Files {
    /// Detects the format of a file or folder.
    pub fn open(path: &Path) -> Result<Self> {
        if SpeechBundle::is_among(|name| path.join(name).exists()) {
            return Ok(Self::SpeechBundle(path.to_owned()));
        }
        match Folder::find(path)? {
            Some(folder) => Ok(Self::Bundle(folder)),
            None => Source::open(path).map(Self::Weights),
        }
    }

    /// The model's file or folder.
    pub fn path(&self) -> &Path {
        match self {
            Self::Weights(source) => source.path(),
            Self::Bundle(folder) => folder.path(),
            Self::SpeechBundle(path) => path,
        }
    }

    /// The name of the format.
    pub fn format(&self) -> &'static str {
        match self {
            Self::Weights(source) => source.format(),
            Self::Bundle(_) => "anemll",
            Self::SpeechBundle(_) => "coreml",
        }
    }
}
