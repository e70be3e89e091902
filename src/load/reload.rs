//! Loads a model again after its GPU was lost. It goes to the CPU, unless the user asked for the GPU.

use std::sync::Arc;

use tokenmill_core::{Error, Result, Runner};
use tokenmill_engine::{EngineConfig, Recovery};

use super::{
    build::{EngineParts, compile},
    describe::{describe, with_tokenizer},
    place::{place, place_after_failure},
    resolve::ResolvedModel,
};
use crate::{LoadOptions, Tokenizer, info::CurrentInfo};

/// All that it takes to load a model again. It holds the model's files open, so a later file of the same name is not taken.
#[derive(Clone)]
pub(super) struct Reloader {
    pub model: Arc<ResolvedModel>,
    pub options: LoadOptions,
    pub tokenizer: Tokenizer,
    pub info: Arc<CurrentInfo>,
}

impl Reloader {
    /// Has an engine recover from the loss of its GPU, if it has one.
    pub fn attach(self, parts: EngineParts) -> (Box<dyn Runner>, EngineConfig) {
        let reload = Box::new(move |cause: &Error| self.reload(cause));
        let recovery = parts.check_gpu.map(|check_device| Recovery { check_device, reload });
        (parts.runner, EngineConfig { recovery, ..parts.config })
    }

    fn reload(&self, cause: &Error) -> Result<(Box<dyn Runner>, EngineConfig)> {
        let Self { model, options, .. } = self;
        let placement = if options.needs_gpu() {
            place(model, options)?
        } else {
            place_after_failure(model, options, cause.clone())?
        };
        let mut info = describe(model, &placement, options);
        let parts = compile(model, &placement, options, &mut info)?;
        let info = with_tokenizer(info, &self.tokenizer)?;
        options.warnings.report(&format!(
            "{} lost its GPU, and was loaded again on the {} with a context of {} tokens",
            info.path.display(),
            info.device.to_uppercase(),
            info.context
        ));
        self.info.replace(info);
        Ok(self.clone().attach(parts))
    }
}
