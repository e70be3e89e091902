//! The vision side of multimodal models: an image processor, and a tower that turns pixels into input embeddings.
//!
//! - `processor` says how an image is resized and tiled, and how it is written into a prompt.
//! - `tower` has the plans of a tower, and what the families share to build them.
//! - `siglip`, `qwen` and `gemma4` are the families.

mod gemma4;
mod processor;
mod qwen;
mod siglip;
mod tower;

use std::path::PathBuf;

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use crate::{
    architecture::ImageInput,
    checkpoint::{
        Checkpoint, VISION_MODULES,
        config::{Config, Format, name},
        tensors::Tensors,
    },
};
pub(crate) use gemma4::DEFAULT_MAX_TOKENS;
pub use processor::{ImageLayout, ImageMarkup, ImageProcessor};
use tower::TowerLoader;
pub use tower::{AveragePool, PositionEmbeddings, VisionTower};

/// One kind of tower.
pub(crate) struct TowerFamily {
    /// What an `mmproj` file calls it.
    projector_type: &'static str,
    /// What the name of its patch embedding has in a Hugging Face folder.
    patch_module: &'static str,
    /// Reads the model's config and that of its image processor. In GGUF they are the same.
    read_processor: fn(&Config, &Config) -> Result<ImageProcessor>,
    build: fn(TowerLoader) -> Result<VisionTower>,
}

impl TowerFamily {
    /// The tower that a family of text models may have.
    pub fn of(text_family: &str) -> Option<&'static Self> {
        Some(match text_family {
            "qwen3_5" | "qwen3_5_moe" | "qwen3_vl" => &qwen::QWEN3_VL,
            "gemma3" => &siglip::GEMMA3,
            "gemma4" => &gemma4::GEMMA4,
            "llama" => &siglip::IDEFICS3,
            _ => return None,
        })
    }

    /// Whether the tensors of a Hugging Face folder include such a tower.
    pub fn is_among(&self, tensors: &Tensors) -> bool {
        tensors.keys().any(|tensor| tensor.contains(self.patch_module))
    }

    /// Checks that an `mmproj` file with these settings is for a text model of this family and this `hidden_size`.
    pub fn check_mmproj(&self, mmproj: &Config, hidden_size: usize) -> Result<()> {
        let keys = [name("", "vision.projector_type"), name("", "projector_type")];
        let found = mmproj.get(mmproj.first_present(&keys)).unwrap_or(&Value::Null);
        let remedy = "use the mmproj file that was published with the model";
        let own = self.projector_type;
        ensure!(found == own, Model, "its projector is {found}, but only {own:?} works with this model; {remedy}");
        let width = mmproj.count(&name("", "vision.projection_dim"), Some(hidden_size))?;
        ensure!(width == hidden_size, Model, "it is for a model of width {width}, and not {hidden_size}; {remedy}");
        Ok(())
    }
}

/// A model's vision side. Its files are mapped, but none of its weights has been read.
pub struct VisionModel {
    /// How images are prepared for it.
    pub processor: ImageProcessor,
    /// The file that it came from, if that is not the model's own.
    pub mmproj: Option<PathBuf>,
    family: &'static TowerFamily,
    config: Config,
    tensors: Tensors,
}

impl VisionModel {
    /// `tensors` may include those of the text model, and of other towers.
    pub(crate) fn new(
        family: &'static TowerFamily,
        config: Config,
        processor_config: &Config,
        mut tensors: Tensors,
    ) -> Result<Self> {
        tensors.retain(|tensor, _| match config.format {
            Format::Gguf => tensor.starts_with("v.") || (tensor.starts_with("mm.") && !tensor.starts_with("mm.a.")),
            Format::HuggingFace => {
                let module = tensor.trim_start_matches("model.").split('.').next();
                module.is_some_and(|module| VISION_MODULES.contains(&module))
            }
        });
        Ok(Self {
            processor: (family.read_processor)(&config, processor_config)?,
            mmproj: None,
            family,
            config,
            tensors,
        })
    }

    /// Fails if a file of its weights has been overwritten.
    pub fn check_unchanged(&self) -> Result<()> {
        let mut files = Vec::from_iter(self.tensors.values().filter_map(|tensor| tensor.bytes()?.file()));
        files.dedup();
        files.iter().try_for_each(|file| file.check_unchanged())
    }

    /// Builds the tower's plans for a text model. With `quantizes`, its float matrices become Q8_0.
    pub fn tower(&self, text: ImageInput, quantizes: bool) -> Result<VisionTower> {
        let checkpoint = Checkpoint::new(self.config.clone(), self.config.format, self.tensors.clone());
        let tower = (self.family.build)(TowerLoader::new(&checkpoint, &self.processor, text, quantizes))?;
        checkpoint.check_unused()?;
        if tower.output_width() != text.embed_width() {
            return Err(error!(
                Model,
                "its DeepStack layers are not those of the text model; use the model's own tower"
            ));
        }
        Ok(tower)
    }
}
