//! The images of a tokenized prompt, and how a text processor learns what its model does with them.

use std::ops::Range;

use tokenmill_core::{Error, Result, error};
use tokenmill_image::Image;
use tokenmill_models::{ImageLayout, ImageProcessor};

/// The vision side of a model. It is asked only for a prompt that has an image, so it may load when it is first asked.
pub trait ImageSupport: Send + Sync {
    /// The model's image processor, or why it has none.
    fn processor(&self) -> Result<&ImageProcessor>;
}

/// The error for an image that is given to a model with no vision side.
pub fn cannot_see() -> Error {
    error!(InvalidInput, "this model cannot see images; use one that can, such as Qwen3.5, Gemma 3 or 4, or SmolVLM")
}

/// An image in a tokenized prompt.
pub struct PromptImage {
    /// The image.
    pub image: Image,
    /// Its size and tiles for the model.
    pub layout: ImageLayout,
    /// The positions of each tile's placeholder tokens.
    pub tiles: Vec<Range<usize>>,
}
