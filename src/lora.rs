//! LoRA adapters: how one is named for loading, and which of a model's a request uses.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use sha2::{Digest, Sha256};
use tokenmill_core::{AdapterSet, Result, error};

use crate::Model;

/// A LoRA adapter to load with a model, for [`LoadOptions::lora`](crate::LoadOptions::lora).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// A folder that PEFT saved, a GGUF adapter, or a hub name.
    pub path: PathBuf,
    /// The factor on its updates. The default is 1.
    pub scale: f32,
    /// What [`Model::with_adapters`] calls it. The default is the hub name, or that of the folder or file.
    pub name: String,
}

impl Lora {
    /// The adapter with this path or hub name, at its full strength.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { name: tokenmill_hub::short_name(&path), path, scale: 1.0 }
    }

    /// Sets [`Lora::scale`].
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Sets [`Lora::name`].
    pub fn with_name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }
}

impl<P: AsRef<Path>> From<P> for Lora {
    fn from(path: P) -> Self {
        Self::new(path.as_ref())
    }
}

/// One of the adapters that a model was loaded with.
#[derive(Clone)]
pub(crate) struct LoadedAdapter {
    /// It is `None` for an adapter that is part of the model, and so is always applied.
    pub name: Option<String>,
    /// The hash of its weights and its scale.
    pub digest: [u8; 32],
}

/// A model's adapters, and those of them that one [`Model`] value applies.
#[derive(Clone)]
pub(crate) struct Adapters {
    loaded: Arc<[LoadedAdapter]>,
    pub applied: AdapterSet,
    /// What stands for the applied adapters in cache keys.
    pub digest: [u8; 32],
}

impl Adapters {
    /// Applies those for whose name `is_chosen` holds.
    pub fn new(loaded: Arc<[LoadedAdapter]>, is_chosen: impl Fn(&str) -> bool) -> Self {
        let chosen = loaded.iter().enumerate().filter(|(_, adapter)| adapter.name.as_deref().is_none_or(&is_chosen));
        let digest = chosen.clone().fold(Sha256::new(), |hash, (_, adapter)| hash.chain_update(adapter.digest));
        Self { applied: chosen.map(|(index, _)| index).collect(), digest: digest.finalize().into(), loaded }
    }
}

impl Model {
    /// The same model with only these of its [adapters](crate::ModelInfo::adapters) applied, or with none. A model that has
    /// just been loaded applies them all.
    ///
    /// It is as cheap as a clone. Requests with different adapters share one batch, but no cached prefix.
    pub fn with_adapters(&self, names: &[&str]) -> Result<Self> {
        let known = &self.info().adapters;
        if let Some(name) = names.iter().find(|&name| !known.iter().any(|known| known == name)) {
            let remedy =
                if known.is_empty() { "load it with one".into() } else { format!("use one of: {}", known.join(", ")) };
            return Err(error!(InvalidInput, "the model has no adapter named {name:?}; {remedy}"));
        }
        let mut model = self.clone();
        model.adapters = Adapters::new(self.adapters.loaded.clone(), |name| names.contains(&name));
        Ok(model)
    }

    /// The names of the adapters that its requests use.
    pub fn applied_adapters(&self) -> Vec<&str> {
        let applied =
            self.adapters.loaded.iter().enumerate().filter(|&(index, _)| self.adapters.applied.contains(index));
        applied.filter_map(|(_, adapter)| adapter.name.as_deref()).collect()
    }
}
