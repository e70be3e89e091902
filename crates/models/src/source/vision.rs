//! Finds the vision side of a model: in its own files, or in an `mmproj` file.

use std::path::Path;

use tokenmill_core::{OptionName, Result, error};

use super::{Reader, Source};
use crate::{
    checkpoint::{
        config::{Config, Format, name},
        tensors::Tensors,
    },
    families,
    formats::{
        gguf::{Gguf, mmproj, ollama::vision},
        safetensors,
    },
    layers::decoder_pooling::is_bidirectional,
    metadata::{modules::pooling_file, pooling::pooling_type},
    vision::{DEFAULT_MAX_TOKENS, TowerFamily, VisionModel},
};

impl Source {
    /// Has the plans that are built from now on take the output of a vision tower. That may be one which has yet to be
    /// downloaded.
    pub fn take_images(&mut self, tower: Option<&VisionModel>) {
        let tokens = tower.and_then(|tower| tower.processor.max_tile_tokens());
        self.image_tokens = Some(tokens.unwrap_or(DEFAULT_MAX_TOKENS));
    }

    /// The settings of its text model. Its weights need not be there.
    fn text_config(&self) -> Option<Config> {
        match &self.reader {
            Reader::Gguf(gguf) => {
                let architecture = gguf.first.values["general.architecture"].as_str()?;
                Some(Config::new(Format::Gguf, architecture, gguf.first.settings().ok()?))
            }
            Reader::Safetensors { .. } => Some(safetensors::read_config(&self.path.join("config.json")).ok()?.0),
            Reader::Apr(_) | Reader::WhisperCpp(_) => None,
        }
    }

    /// The kind of tower that a language model of its family may have, and its settings.
    fn tower_family(&self) -> Option<(&'static TowerFamily, Config)> {
        let config = self.text_config()?;
        let family = TowerFamily::of(families::name_of(&config.architecture)?)?;
        let is_pooled = !matches!(config.optional_count(&pooling_type()), Ok(None))
            || is_bidirectional(&config)
            || pooling_file(&self.path).is_some();
        (!is_pooled).then_some((family, config))
    }

    /// Whether it is a GGUF file that may have been published with an `mmproj` file.
    pub fn may_have_mmproj(&self) -> bool {
        let Reader::Gguf(gguf) = &self.reader else { return false };
        // Few models of Llama's family see, and their templates show it.
        let template = gguf.first.values["tokenizer.chat_template"].as_str().unwrap_or_default();
        let is_plain_llama = gguf.first.values["general.architecture"] == "llama" && !template.contains("<image>");
        self.ollama.is_none() && !is_plain_llama && self.tower_family().is_some()
    }

    /// Opens an `mmproj` file as its vision side.
    pub fn open_mmproj(&self, path: &Path) -> Result<VisionModel> {
        let Some((family, config)) = self.tower_family() else {
            let error = error!(InvalidInput, "no vision tower is supported for {}", self.path.display());
            return Err(error.remedy("drop {}", &[OptionName::Mmproj]));
        };
        let mut model = mmproj::open(path, family, hidden_size(&config)?)?;
        model.mmproj = Some(path.to_owned());
        Ok(model)
    }

    /// Its vision side, if it has one of a kind that is supported.
    pub fn find_vision(&self) -> Result<Option<VisionModel>> {
        let Some((family, config)) = self.tower_family() else { return Ok(None) };
        match &self.reader {
            Reader::Gguf(gguf) => self.vision_of_gguf(gguf, family, &config),
            _ if config.get(&name("vision_config", "")).is_none() => Ok(None),
            _ => self.vision_of_folder(family, config).map_err(|error| error.in_file(&self.path)),
        }
    }

    fn vision_of_gguf(
        &self,
        gguf: &Gguf,
        family: &'static TowerFamily,
        config: &Config,
    ) -> Result<Option<VisionModel>> {
        if config.get(&name("", "vision.block_count")).is_some() {
            let checkpoint = gguf.checkpoint()?;
            if vision::has_tower(checkpoint.tensors()) {
                let tensors = vision::translate_tower(config, checkpoint.tensors());
                let model = VisionModel::new(family, config.clone(), config, tensors);
                return model.map(Some).map_err(|error| error.in_file(&self.path));
            }
        }
        let path = match &self.ollama {
            Some(ollama) => ollama.projector.clone().transpose()?,
            None if self.may_have_mmproj() => mmproj::find_beside(&self.path, family, hidden_size(config)?)?,
            None => None,
        };
        path.map(|path| self.open_mmproj(&path)).transpose()
    }

    fn vision_of_folder(&self, family: &'static TowerFamily, config: Config) -> Result<Option<VisionModel>> {
        // A folder that was downloaded only for its tokenizer has no weights, and can still prepare prompts.
        let mut tensors = Tensors::new();
        if self.weight_files().is_ok() {
            tensors = self.checkpoint()?.tensors().clone();
            if !family.is_among(&tensors) {
                return Ok(None);
            }
        }
        VisionModel::new(family, config, &safetensors::image_processor_config(&self.path)?, tensors).map(Some)
    }
}

/// Gemma's configs leave out what is the default.
fn hidden_size(config: &Config) -> Result<usize> {
    config.count(&name("hidden_size", "embedding_length"), Some(2304))
}
