//! Reads LoRA adapters: a folder that PEFT saved, or a GGUF file from llama.cpp's converter.

mod gguf;
mod peft;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use tokenmill_core::{Bytes, Result, Weight, ensure, error};

use super::safetensors::files_with_extension;
use crate::{checkpoint::adapter::Adapter, files::read::recognize, metadata::sidecars::ADAPTER_CONFIG};
pub use peft::ADAPTER_WEIGHTS;

/// Where an adapter is stored.
enum Stored {
    Gguf(PathBuf),
    Peft { config: PathBuf, weights: PathBuf },
}

impl Stored {
    /// `path` is a folder, or any file of an adapter.
    fn find(path: &Path) -> Result<Self> {
        if path.is_dir() {
            if path.join(ADAPTER_CONFIG).exists() {
                return Ok(Self::Peft { config: path.join(ADAPTER_CONFIG), weights: peft::weights_in(path)? });
            }
            return match &files_with_extension(path, "gguf")?[..] {
                [only] => Ok(Self::Gguf(only.clone())),
                _ => Err(error!(
                    Model,
                    "{} has no {ADAPTER_CONFIG}; give the folder that PEFT saved, or a GGUF adapter",
                    path.display()
                )),
            };
        }
        let file = Bytes::map(path)?;
        if file.starts_with(b"GGUF") {
            return Ok(Self::Gguf(path.to_owned()));
        }
        let config = path.with_file_name(ADAPTER_CONFIG);
        let foreign = "is no GGUF file, and has no adapter_config.json beside it; give the folder that PEFT saved";
        ensure!(config.exists(), Model, "{} {}", path.display(), recognize(&file).unwrap_or(foreign));
        let is_weights = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"));
        let weights = if is_weights { path.to_owned() } else { peft::weights_in(&path.with_file_name("."))? };
        Ok(Self::Peft { config, weights })
    }
}

impl Adapter {
    /// Opens a PEFT folder, a file in one, or a GGUF adapter. Its updates are multiplied by `scale`.
    pub fn open(path: &Path, scale: f32) -> Result<Self> {
        let adapter = match Stored::find(path)? {
            Stored::Gguf(file) => gguf::read(&file).map_err(|error| error.in_file(&file))?,
            Stored::Peft { config, weights } => peft::read(&config, &weights)?,
        };
        Ok(Self { path: path.to_owned(), scale, ..adapter })
    }

    /// The file of its weights, and that of its config if it has one.
    pub fn files(path: &Path) -> Result<(PathBuf, Option<PathBuf>)> {
        Ok(match Stored::find(path)? {
            Stored::Gguf(file) => (file, None),
            Stored::Peft { config, weights } => (weights, Some(config)),
        })
    }
}

/// Gathers the matrices A and B of each module.
#[derive(Default)]
struct Halves(BTreeMap<String, [Option<Weight>; 2]>);

impl Halves {
    /// `half` is 0 for A, and 1 for B.
    fn add(&mut self, module: &str, half: usize, matrix: Weight) {
        self.0.entry(module.to_owned()).or_default()[half] = Some(matrix);
    }

    fn into_pairs(self) -> impl Iterator<Item = Result<(String, Weight, Weight)>> {
        self.0.into_iter().map(|(module, halves)| match halves {
            [Some(a), Some(b)] => Ok((module, a, b)),
            _ => Err(error!(Model, "`{module}` has only one of LoRA's two matrices; save the adapter again")),
        })
    }
}
