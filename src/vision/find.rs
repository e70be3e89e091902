//! Finds the vision side of a model. One that is on the hub is downloaded at the first image.

use std::{
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock, PoisonError},
};

use tokenmill_core::{Error, ErrorKind, OptionName, Result, ensure, error};
use tokenmill_hub::Files;
use tokenmill_models::{ImageProcessor, Source, VisionModel};
use tokenmill_text::{ImageSupport, cannot_see};

use crate::{LoadOptions, hub};

/// A model's vision side, or why it has none.
pub(crate) struct Vision {
    model: OnceLock<VisionModel>,
    missing: Missing,
    /// It is set for a tower that was found but cannot be used.
    pub warning: Option<String>,
}

/// What an image leads to while there is no vision side.
enum Missing {
    Refusal(Error),
    /// It is locked, so that one request downloads the file and the others wait.
    Download(Box<Mutex<HubMmproj>>),
}

/// The `mmproj` file of a GGUF model that was given by its hub name.
struct HubMmproj {
    name: String,
    text_model: PathBuf,
    options: LoadOptions,
}

impl HubMmproj {
    fn of(name: &Path, source: &Source, options: &LoadOptions) -> Option<Self> {
        let hub_name = name.to_str().filter(|_| !name.exists() && source.may_have_mmproj())?;
        Some(Self {
            name: tokenmill_hub::mmproj_name(hub_name)?,
            text_model: source.path().to_owned(),
            options: options.clone(),
        })
    }

    fn open(&self, options: &LoadOptions) -> Result<VisionModel> {
        let path = hub::locate(Path::new(&self.name), hub::Scope::Weights, options)?;
        Ok(with_limit(Source::open(&self.text_model)?.open_mmproj(&path)?, options))
    }
}

fn with_limit(mut model: VisionModel, options: &LoadOptions) -> VisionModel {
    model.processor.max_tokens = options.image_tokens;
    model
}

impl Vision {
    /// Looks for the vision side of the model with this `name`, and has its plans take images if there may be one.
    pub fn find(name: &Path, files: &mut Files, options: &LoadOptions) -> Result<Self> {
        let Files::Weights(source) = files else {
            if options.mmproj.is_some() {
                return Err(
                    error!(InvalidInput, "a Core ML bundle takes no images").remedy("drop {}", &[OptionName::Mmproj])
                );
            }
            return Ok(Self::refusing(cannot_see()));
        };
        let mut vision = Self::of_source(name, source, options)?;
        if vision.may_see() && options.memory.is_some() {
            let refusal = error!(InvalidInput, "a memory budget has no room for images");
            let refusal = refusal.remedy("drop {}", &[OptionName::Memory]);
            ensure!(
                options.mmproj.is_none(),
                InvalidInput,
                "a memory budget has no room for a tower; drop one of them"
            );
            vision = Self::refusing(refusal);
        }
        if vision.may_see() {
            source.take_images(vision.model.get());
        }
        Ok(vision)
    }

    fn of_source(name: &Path, source: &Source, options: &LoadOptions) -> Result<Self> {
        let found = match &options.mmproj {
            Some(mmproj)
                if !mmproj.exists() && mmproj.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) =>
            {
                return Err(error!(Io, "there is no file {}; check the path of the mmproj file", mmproj.display()));
            }
            Some(mmproj) => Ok(Some(source.open_mmproj(&hub::locate(mmproj, hub::Scope::Weights, options)?)?)),
            None => source.find_vision(),
        };
        Ok(match (found, HubMmproj::of(name, source, options)) {
            (Ok(Some(model)), _) => Self { model: with_limit(model, options).into(), ..Self::refusing(cannot_see()) },
            (Ok(None), Some(mmproj)) => {
                let cached = mmproj.open(&LoadOptions { offline: true, ..options.clone() });
                let model = cached.map_or_else(|_| OnceLock::new(), OnceLock::from);
                Self { model, missing: Missing::Download(Box::new(mmproj.into())), warning: None }
            }
            (Ok(None), None) if source.may_have_mmproj() => {
                let refusal = error!(InvalidInput, "this model cannot see images without its mmproj file");
                Self::refusing(refusal.remedy("put that beside it, or give {}", &[OptionName::Mmproj]))
            }
            (Ok(None), None) => Self::refusing(cannot_see()),
            // Text does not need the tower, so the model still loads.
            (Err(cause), _) => {
                let refusal = cause.prepend("this model cannot see images: ").with_kind(ErrorKind::InvalidInput);
                Self { warning: Some(refusal.to_string()), ..Self::refusing(refusal) }
            }
        })
    }

    fn refusing(refusal: Error) -> Self {
        Self { model: OnceLock::new(), missing: Missing::Refusal(refusal), warning: None }
    }

    /// Whether its tower is on this machine.
    pub fn can_see(&self) -> bool {
        self.model.get().is_some()
    }

    fn may_see(&self) -> bool {
        self.can_see() || matches!(self.missing, Missing::Download(_))
    }

    pub fn model(&self) -> Result<&VisionModel> {
        let mmproj = match (self.model.get(), &self.missing) {
            (Some(model), _) => return Ok(model),
            (None, Missing::Refusal(refusal)) => return Err(refusal.clone()),
            (None, Missing::Download(mmproj)) => mmproj.lock().unwrap_or_else(PoisonError::into_inner),
        };
        if let Some(model) = self.model.get() {
            return Ok(model);
        }
        let model = mmproj.open(&mmproj.options).map_err(|cause| {
            error!(InvalidInput, "this model cannot see images without its mmproj file").append(&format!(": {cause}"))
        })?;
        Ok(self.model.get_or_init(|| model))
    }
}

impl ImageSupport for Vision {
    fn processor(&self) -> Result<&ImageProcessor> {
        Ok(&self.model()?.processor)
    }
}
