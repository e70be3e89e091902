//! The arithmetic of Transformers' image processors: the size that an image gets, its tiles, and its text in a prompt.

use serde_json::Value;
use tokenmill_core::{OptionName, Result, ensure, error};
use tokenmill_image::{Filter, Size};

use crate::checkpoint::config::{Config, Name, name};

/// The longest side that a processor may give a tile, or an image that is to be split.
const MAX_SIDE: usize = 4096;

/// The longest side of the square of pixels that makes one token.
const MAX_TOKEN_SIDE: usize = 128;

/// The most patches in one pass of a tower.
const MAX_PATCHES: usize = 1 << 17;

/// How many times as long as wide an image may be, where its shape is kept.
const MAX_ASPECT_RATIO: usize = 200;

/// Prepares images for one model.
#[derive(Clone)]
pub struct ImageProcessor {
    pub(super) sizing: Sizing,
    /// The filter for resizing.
    pub filter: Filter,
    /// For each channel, the value that the tower gets for a byte is `byte × scale + shift`.
    pub scale: [f32; 3],
    /// See [`Self::scale`].
    pub shift: [f32; 3],
    /// The side of a patch, in pixels.
    pub patch_size: usize,
    /// The side of the square of patches that becomes one token.
    pub merge_size: usize,
    /// How an image is written into a prompt.
    pub markup: ImageMarkup,
    /// The user's limit on the tokens of one image.
    pub max_tokens: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Sizing {
    /// Every image is stretched to a square.
    Square { side: usize },
    /// An image is scaled to a longest edge, stretched to whole tiles, and split. A small copy of it follows the tiles.
    Tiled { side: usize, longest_edge: usize, splits: bool },
    /// An image keeps about its size, within these limits. That is Qwen's `smart_resize`.
    Bounded { min_pixels: usize, max_pixels: usize },
    /// An image keeps its shape, and is scaled to as many tokens as it may have.
    Filled { max_tokens: usize },
}

/// The tokens with which a family writes an image.
#[derive(Clone, Copy)]
pub struct ImageMarkup {
    /// What the chat template writes for an image, and the processor then replaces.
    pub template_token: &'static str,
    /// What the chat template writes before and after that.
    pub template_affixes: [&'static str; 2],
    /// The token that stands for each row of the tower's output.
    pub placeholder: &'static str,
    /// What the processor writes before and after the placeholders of a whole image.
    pub affixes: [&'static str; 2],
    /// Tokens that the vocabulary of a model with this markup has.
    pub required_tokens: &'static [&'static str],
}

/// What becomes of one image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageLayout {
    /// The sizes that it is resized to, one after another.
    pub resizes: Vec<Size>,
    /// The size of each pass of the tower, in pixels.
    pub tile_size: Size,
    /// The grid of tiles, if the image is split. The tiles come row by row, and then the whole image in one more.
    pub grid: Option<Size>,
    /// The grid of a tile's tokens.
    pub tokens: Size,
}

impl ImageLayout {
    /// The number of passes of the tower.
    pub fn tiles(&self) -> usize {
        self.grid.map_or(0, Size::area) + 1
    }

    /// The number of placeholder tokens in all the tiles.
    pub fn token_count(&self) -> usize {
        self.tiles() * self.tokens.area()
    }
}

/// What a family's processor has where its config says nothing.
pub(super) struct ProcessorDefaults {
    pub filter: Filter,
    /// The mean and the standard deviation of every channel.
    pub normalization: [f32; 2],
    pub markup: ImageMarkup,
}

/// Reads the side of a tile or of a whole image.
pub(super) fn read_side(config: &Config, setting: &Name, default: Option<usize>) -> Result<usize> {
    let side = config.count(setting, default)?;
    ensure!(side <= MAX_SIDE, Model, "{} is {side}, over the limit of {MAX_SIDE}", config.describe(setting));
    Ok(side)
}

fn read_channels(config: &Config, setting: &Name, default: f32) -> Result<[f32; 3]> {
    let Some(value) = config.get(setting) else { return Ok([default; 3]) };
    let channel = |index: usize| value.get(index).unwrap_or(value).as_f64().map(|number| number as f32);
    match [0, 1, 2].map(channel) {
        [Some(red), Some(green), Some(blue)] => Ok([red, green, blue]),
        _ => Err(error!(Model, "{} must be three numbers; repair the model", config.describe(setting))),
    }
}

impl ImageProcessor {
    /// Reads the settings that every processor spells alike.
    pub(super) fn read(
        config: &Config,
        defaults: ProcessorDefaults,
        sizing: Sizing,
        patch_size: usize,
        merge_size: usize,
    ) -> Result<Self> {
        let token_side = patch_size * merge_size;
        let has_whole_tokens = match sizing {
            Sizing::Square { side } | Sizing::Tiled { side, .. } => {
                side >= token_side && (side / patch_size).is_multiple_of(merge_size)
            }
            Sizing::Bounded { .. } | Sizing::Filled { .. } => true,
        };
        ensure!(
            has_whole_tokens && (1..=MAX_TOKEN_SIDE).contains(&token_side),
            Model,
            "the sizes of its images, patches and tokens do not suit each other; download the model again"
        );
        for key in ["do_resize", "do_rescale"] {
            config.allow_only(&name(key, ""), &[true.into()])?;
        }
        let resample = name("resample", "");
        config.allow_only(&resample, &[1, 2, 3].map(Into::into))?;
        let filter = match config.get(&resample).and_then(Value::as_u64) {
            Some(1) => Filter::Lanczos,
            Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            _ => defaults.filter,
        };

        let rescale_factor = config.number(&name("rescale_factor", ""), Some(1.0 / 255.0))? as f32;
        let mut scale = [rescale_factor; 3];
        let mut shift = [0.0; 3];
        if config.flag(&name("do_normalize", ""), true)? {
            let [default_mean, default_std] = defaults.normalization;
            let mean = read_channels(config, &name("image_mean", "vision.image_mean"), default_mean)?;
            let std = read_channels(config, &name("image_std", "vision.image_std"), default_std)?;
            ensure!(std.iter().all(|&std| std > 0.0), Model, "its `image_std` must be positive; repair the model");
            scale = std.map(|std| rescale_factor / std);
            shift = [0, 1, 2].map(|channel| -mean[channel] / std[channel]);
        }
        Ok(Self { sizing, filter, scale, shift, patch_size, merge_size, markup: defaults.markup, max_tokens: None })
    }

    /// The side of the square of pixels that makes one token.
    fn token_side(&self) -> usize {
        self.patch_size * self.merge_size
    }

    /// The most tokens in a tile, unless that grows with the image.
    pub fn max_tile_tokens(&self) -> Option<usize> {
        match self.sizing {
            Sizing::Square { side } | Sizing::Tiled { side, .. } => Some((side / self.token_side()).pow(2)),
            Sizing::Filled { max_tokens } => Some(max_tokens.min(self.max_tokens.unwrap_or(usize::MAX))),
            Sizing::Bounded { .. } => None,
        }
    }

    /// What becomes of an image of this size.
    pub fn layout(&self, image: Size) -> Result<ImageLayout> {
        let limit = self.max_tokens.unwrap_or(usize::MAX);
        let layout = match self.sizing {
            Sizing::Square { side } => self.untiled(Size::square(side)),
            Sizing::Tiled { side, longest_edge, splits } => {
                // Under a limit, the image is scaled to the most tiles that it allows.
                let shorter_edges = (1..longest_edge.div_ceil(side)).rev().map(|tiles| tiles * side);
                let mut layout = self.tiled(image, side, longest_edge, splits);
                for edge in shorter_edges {
                    if layout.token_count() > limit {
                        layout = self.tiled(image, side, edge, splits);
                    }
                }
                layout
            }
            Sizing::Bounded { min_pixels, max_pixels } => self.untiled(self.bounded(image, min_pixels, max_pixels)?),
            Sizing::Filled { max_tokens } => self.untiled(self.filled(image, max_tokens.min(limit))),
        };
        let tokens = layout.token_count();
        if tokens > limit {
            let error = error!(InvalidInput, "this model takes at least {tokens} tokens for an image");
            return Err(error.remedy("raise {}", &[OptionName::ImageTokens]));
        }
        if layout.tile_size.divided_by(self.patch_size).area() > MAX_PATCHES {
            let error = error!(InvalidInput, "the image would have over {MAX_PATCHES} patches");
            return Err(error.remedy("scale it down, or set {}", &[OptionName::ImageTokens]));
        }
        Ok(layout)
    }

    fn untiled(&self, size: Size) -> ImageLayout {
        ImageLayout { resizes: vec![size], tile_size: size, grid: None, tokens: size.divided_by(self.token_side()) }
    }

    fn tiled(&self, image: Size, side: usize, longest_edge: usize, splits: bool) -> ImageLayout {
        let scaled = with_longer_side(image, |_| longest_edge, |shorter| shorter.next_multiple_of(2).max(1));
        let to_whole_tiles = |len: usize| len.max(1).next_multiple_of(side);
        let stretched =
            if splits { with_longer_side(scaled, to_whole_tiles, to_whole_tiles) } else { Size::square(side) };
        let grid = Some(stretched.divided_by(side)).filter(|grid| grid.area() > 1);
        ImageLayout { resizes: vec![scaled, stretched], grid, ..self.untiled(Size::square(side)) }
    }

    fn bounded(&self, image: Size, min_pixels: usize, max_pixels: usize) -> Result<Size> {
        let Size { width, height } = image;
        ensure!(
            width.max(height) <= MAX_ASPECT_RATIO * width.min(height),
            InvalidInput,
            "an image of {width} × {height} pixels is over {MAX_ASPECT_RATIO} times as long as wide; crop it"
        );
        let side = self.token_side();
        let limit = self.max_tokens.unwrap_or(usize::MAX);
        let max_pixels = max_pixels.min(limit.saturating_mul(side * side));
        let min_pixels = min_pixels.min(max_pixels);
        let in_tokens = |count: &dyn Fn(f64) -> f64| {
            let [width, height] = [width, height].map(|len| count(len as f64) as usize);
            Size { width, height }
        };
        let mut tokens = in_tokens(&|len| (len / side as f64).round_ties_even());
        if tokens.area() * side * side > max_pixels {
            let shrinkage = (image.area() as f64 / max_pixels as f64).sqrt();
            tokens = in_tokens(&|len| (len / shrinkage / side as f64).floor().max(1.0));
        } else if tokens.area() * side * side < min_pixels {
            let growth = (min_pixels as f64 / image.area() as f64).sqrt();
            tokens = in_tokens(&|len| (len * growth / side as f64).ceil());
        }
        // Rounding up may pass the model's own limit a little, but never the user's.
        while tokens.area() > limit {
            *if tokens.width > tokens.height { &mut tokens.width } else { &mut tokens.height } -= 1;
        }
        Ok(Size { width: tokens.width * side, height: tokens.height * side })
    }

    fn filled(&self, image: Size, max_tokens: usize) -> Size {
        let side = self.token_side();
        let factor = ((max_tokens * side * side) as f64 / image.area() as f64).sqrt();
        let [width, height] = [image.width, image.height].map(|len| (factor * len as f64 / side as f64) as usize);
        let strip = |longer: usize, shorter: usize| (longer / shorter).clamp(1, max_tokens);
        let [width, height] = match (width, height) {
            (_, 0) => [strip(image.width, image.height), 1],
            (0, _) => [1, strip(image.height, image.width)],
            _ => [width, height],
        };
        Size { width: width * side, height: height * side }
    }

    /// The text before each tile's placeholders, and then the text after the last.
    pub fn texts_around_tiles(&self, layout: &ImageLayout) -> Vec<String> {
        let [before, after] = self.markup.affixes;
        let Some(grid) = layout.grid else { return vec![before.to_owned(), after.to_owned()] };
        // This is how Idefics3 marks tiles, and no other family has any.
        let mut texts = Vec::new();
        for row in 1..=grid.height {
            for column in 1..=grid.width {
                let line_break = if row > 1 && column == 1 { "\n" } else { "" };
                texts.push(format!("{line_break}{after}<row_{row}_col_{column}>"));
            }
        }
        texts.extend([format!("\n\n{before}"), after.to_owned()]);
        texts
    }
}

/// Gives an image's longer side a new length. The other follows the aspect ratio, is rounded down, and is then adjusted.
fn with_longer_side(size: Size, longer: impl Fn(usize) -> usize, adjust: impl Fn(usize) -> usize) -> Size {
    let aspect_ratio = size.width as f64 / size.height as f64;
    if size.width >= size.height {
        let width = longer(size.width);
        Size { width, height: adjust((width as f64 / aspect_ratio) as usize) }
    } else {
        let height = longer(size.height);
        Size { width: adjust((height as f64 * aspect_ratio) as usize), height }
    }
}
