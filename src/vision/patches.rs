//! Turns an image into the input of a tower: resizes it, cuts out a tile, and normalizes the pixels of each patch.

use tokenmill_core::{Batch, Result};
use tokenmill_image::{Image, Pixels, Size};
use tokenmill_models::{ImageLayout, ImageProcessor, VisionTower};

use super::tower::{input_width, start_batch};

/// Keeps an image that is split into tiles from one tile to the next.
#[derive(Default)]
pub(super) struct TileCutter {
    resized: Option<(Image, Pixels)>,
}

impl TileCutter {
    /// The batch for the tile with this `index`.
    pub fn patches(
        &mut self,
        image: &Image,
        layout: &ImageLayout,
        index: usize,
        processor: &ImageProcessor,
        tower: &VisionTower,
    ) -> Result<Batch> {
        let resize = |pixels: Pixels, size: &Size| pixels.resize(*size, processor.filter);
        let pixels = match self.resized.take().filter(|(kept, _)| kept == image) {
            Some((_, pixels)) => pixels,
            None => layout.resizes.iter().try_fold(Pixels::decode(image)?, resize)?,
        };
        let size = layout.tile_size;
        match layout.grid.filter(|grid| index < grid.area()) {
            Some(grid) => {
                let tile = Tile {
                    pixels: &pixels,
                    left: index % grid.width * size.width,
                    top: index / grid.width * size.height,
                };
                let batch = tile.to_batch(layout, processor, tower);
                self.resized = Some((image.clone(), pixels));
                Ok(batch)
            }
            None => Ok(Tile { pixels: &resize(pixels, &size)?, left: 0, top: 0 }.to_batch(layout, processor, tower)),
        }
    }
}

/// The part of an image from a corner on.
struct Tile<'a> {
    pixels: &'a Pixels,
    left: usize,
    top: usize,
}

impl Tile<'_> {
    /// Has a row for each patch, as [`VisionTower::encoder`] takes them.
    fn to_batch(&self, layout: &ImageLayout, processor: &ImageProcessor, tower: &VisionTower) -> Batch {
        let ImageProcessor { patch_size, merge_size, scale, shift, .. } = *processor;
        let grid = layout.tile_size.divided_by(patch_size);
        let row_and_column = |patch: usize| {
            let token = patch / merge_size.pow(2);
            let row = token / layout.tokens.width * merge_size + patch / merge_size % merge_size;
            let column = token % layout.tokens.width * merge_size + patch % merge_size;
            (row, column)
        };

        let mut batch = start_batch(grid.area());
        let mut input = vec![0.0; input_width(&tower.encoder)];
        for patch in 0..grid.area() {
            let (row, column) = row_and_column(patch);
            let (pixels, position) = input.split_at_mut(3 * patch_size.pow(2));
            for (y, line) in pixels.as_chunks_mut::<3>().0.chunks_mut(patch_size).enumerate() {
                let source = &self.pixels.row(self.top + row * patch_size + y)[self.left + column * patch_size..];
                for (values, rgb) in line.iter_mut().zip(source) {
                    *values = [0, 1, 2].map(|channel| f32::from(rgb[channel]) * scale[channel] + shift[channel]);
                }
            }
            position.fill(0.0);
            tower.positions.add_to(grid, row, column, position);
            batch.add_input_embeds(&input, input.len(), None);
        }
        batch.set_rope_positions(|patch| {
            let (row, column) = row_and_column(patch);
            [0, row, column]
        });
        batch
    }
}
