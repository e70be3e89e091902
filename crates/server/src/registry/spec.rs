//! How to load and serve one model, and where its files are now.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use tokenmill::LoadOptions;
use tokenmill_hub::Scope;

use super::KeepAlive;
use crate::inference::RequestDefaults;

/// How to load and serve one model.
#[derive(Clone)]
pub struct ModelSpec {
    /// What requests call it.
    pub name: String,
    /// Anything that `--model` takes. A hub name leads to other files after an update.
    pub(crate) model: PathBuf,
    pub(crate) files: Files,
    pub(crate) options: LoadOptions,
    pub(crate) defaults: RequestDefaults,
    /// How long it stays loaded, unless a request says.
    pub(crate) keep_alive: KeepAlive,
}

/// A model's file or folder, with what shows that it has been replaced.
#[derive(Clone, PartialEq)]
pub(crate) struct Files {
    pub path: PathBuf,
    pub modified: Timestamp,
    len: u64,
}

impl Files {
    pub fn at(path: &Path) -> Self {
        let metadata = path.metadata().ok();
        let modified = metadata.as_ref().and_then(|metadata| metadata.modified().ok()?.try_into().ok());
        Self {
            path: path.to_owned(),
            modified: modified.unwrap_or_default(),
            len: metadata.map_or(0, |metadata| metadata.len()),
        }
    }
}

impl ModelSpec {
    /// `model` is anything that `--model` takes.
    pub fn new(
        name: String,
        model: PathBuf,
        options: LoadOptions,
        defaults: RequestDefaults,
        keep_alive: KeepAlive,
    ) -> Self {
        Self { name, files: Files::at(&model), model, options, defaults, keep_alive }
    }

    /// Where its files are now, if they are on this machine.
    pub(super) fn locate(&self) -> Option<Files> {
        let offline = tokenmill_hub::Options {
            offline: true,
            on_progress: &|_, _, _| {},
            on_warning: &|_| {},
            is_cancelled: &|| false,
        };
        let scope = if self.options.tokenizer.is_some() { Scope::WeightsWithoutTokenizer } else { Scope::Weights };
        let model = tokenmill_hub::resolve_name(&self.model, &self.options.models_dirs).ok()?;
        let path = tokenmill_hub::locate(&model, scope, &offline).ok()?;
        Some(Files::at(&std::path::absolute(path).ok()?))
    }

    /// With its files looked for again.
    pub(super) fn located(&self) -> Self {
        Self { files: self.locate().unwrap_or_else(|| Files::at(&self.model)), ..self.clone() }
    }
}
