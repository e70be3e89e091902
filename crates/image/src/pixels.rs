//! A decoded image in 8-bit RGB, and its resizing.

use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer, images::Image as Buffer};
use tokenmill_core::{Result, error};

use crate::Image;

/// The size of an image in pixels, or of a grid in cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    /// A size with two equal sides.
    pub fn square(side: usize) -> Self {
        Self { width: side, height: side }
    }

    /// The size of an image.
    pub fn of(image: &Image) -> Self {
        Self { width: image.width(), height: image.height() }
    }

    /// The width times the height.
    pub fn area(self) -> usize {
        self.width * self.height
    }

    /// The grid of the whole squares with this side that fit in it.
    pub fn divided_by(self, side: usize) -> Self {
        Self { width: self.width / side, height: self.height / side }
    }
}

/// Pillow's resampling filters. All of them antialias when they shrink an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// The pixels of an image, row by row. Each has a fourth byte, which only aligns it.
pub struct Pixels(Buffer<'static>);

impl Pixels {
    /// Decodes an image, turns it upright, and puts white behind what is transparent.
    pub fn decode(image: &Image) -> Result<Self> {
        let rgba = image.decode()?.into_rgba8();
        let (width, height) = rgba.dimensions();
        let mut bytes = rgba.into_raw();
        for [colors @ .., alpha] in bytes.as_chunks_mut::<4>().0.iter_mut().filter(|pixel| pixel[3] != u8::MAX) {
            let alpha = u32::from(*alpha);
            *colors = colors.map(|color| ((u32::from(color) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
        }
        let buffer = Buffer::from_vec_u8(width, height, bytes, PixelType::U8x4);
        buffer.map(Self).map_err(|cause| error!(Runtime, "cannot hold the image's pixels: {cause}"))
    }

    /// The size of the image.
    pub fn size(&self) -> Size {
        Size { width: self.0.width() as usize, height: self.0.height() as usize }
    }

    /// One row of pixels. Each has its red, green and blue, and a fourth byte that means nothing.
    pub fn row(&self, y: usize) -> &[[u8; 4]] {
        let width = self.0.width() as usize;
        &self.0.buffer().as_chunks().0[y * width..][..width]
    }

    /// Stretches the image to another size.
    ///
    /// Like Pillow, it changes the width first and rounds to 8 bits. The other order gives other pixels at sharp edges.
    pub fn resize(self, size: Size, filter: Filter) -> Result<Self> {
        let with_new_width = Size { height: self.size().height, ..size };
        // For a very tall strip, that order would take more memory than either the image or the result.
        let is_strip = with_new_width.area() > 4 * size.area().max(self.size().area());
        let between = if is_strip { Size { width: self.size().width, ..size } } else { with_new_width };
        self.convolve(between, filter)?.convolve(size, filter)
    }

    fn convolve(self, size: Size, filter: Filter) -> Result<Self> {
        if size == self.size() {
            return Ok(self);
        }
        let filter = match filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
            Filter::Lanczos => FilterType::Lanczos3,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
        let mut resized = Buffer::new(size.width as u32, size.height as u32, PixelType::U8x4);
        let outcome = Resizer::new().resize(&self.0, &mut resized, &options);
        outcome.map(|()| Self(resized)).map_err(|cause| error!(Runtime, "cannot resize the image: {cause}"))
    }
}
