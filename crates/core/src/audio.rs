//! An audio encoder: two plans that turn a spectrogram into the rows that a decoder is given.

use crate::{Batch, Device, Limits, OpTime, PAGE_SIZE, Plan, Result, Segment, ensure};

/// How spectrograms, which have 100 frames to a second, map to an encoder's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AudioShape {
    /// The values in a frame.
    pub bins: usize,
    /// The frames that are convolved together. The last chunk is filled up with zeros.
    pub chunk_frames: usize,
    /// The frames from one row of a chunk to the next.
    pub stride: usize,
    /// The most frames in a clip.
    pub most_frames: usize,
    /// The values in a row.
    pub width: usize,
}

impl AudioShape {
    /// The rows that so many frames give.
    pub fn rows(&self, frames: usize) -> usize {
        frames / self.chunk_frames * self.chunk_frames.div_ceil(self.stride)
            + (frames % self.chunk_frames).div_ceil(self.stride)
    }
}

/// An encoder as data.
pub struct AudioPlans {
    /// What it takes and gives.
    pub shape: AudioShape,
    /// It is given a chunk to a row, and its result is that chunk's rows side by side.
    pub stem: Plan,
    /// It is given the rows of the stem, and each of its sequences is a block of them.
    pub layers: Plan,
    /// The rows that attend to each other.
    pub block_rows: usize,
}

/// An encoder on a device.
pub struct AudioEncoder {
    shape: AudioShape,
    block_rows: usize,
    stem: Box<dyn Segment>,
    layers: Box<dyn Segment>,
    /// The length of a row between the two.
    inner_width: usize,
    batch: Batch,
}

impl AudioPlans {
    /// The stem and the layers, each with what it must be ready for.
    pub fn parts(&self) -> [(&Plan, Limits); 2] {
        let Self { shape, block_rows, ref stem, ref layers } = *self;
        let limits = |rows: usize, context: usize, input_embed_width: usize| {
            let sequences = rows.div_ceil(context);
            let (output_rows, input_embed_rows, pages) = (rows, rows, sequences * context.div_ceil(PAGE_SIZE));
            let sizes = Limits {
                rows,
                output_rows,
                input_embed_rows,
                input_embed_width,
                sequences,
                context,
                pages,
                ..Limits::default()
            };
            Limits { vocabulary: 1, non_causal: true, ..sizes }
        };
        let chunk_width = stem.stages.last().map_or(0, |stage| stem.shape(stage.output).width);
        let inner_width = chunk_width / shape.rows(shape.chunk_frames);
        [
            (stem, limits(1, 1, shape.chunk_frames * shape.bins)),
            (layers, limits(shape.rows(shape.most_frames), block_rows, inner_width)),
        ]
    }

    /// Prepares each of the [parts](Self::parts) on its device.
    pub fn compile(&self, devices: [&dyn Device; 2]) -> Result<AudioEncoder> {
        let parts = self.parts();
        let compile = |part: usize| devices[part].compile(parts[part].0, 0..parts[part].0.stages.len(), &parts[part].1);
        Ok(AudioEncoder {
            shape: self.shape,
            block_rows: self.block_rows,
            stem: compile(0)?,
            layers: compile(1)?,
            inner_width: parts[1].1.input_embed_width,
            batch: Batch::default(),
        })
    }
}

impl AudioEncoder {
    /// The spectrogram has one frame after another.
    pub fn encode(&mut self, mel: &[f32]) -> Result<Vec<f32>> {
        let (AudioShape { bins, chunk_frames, most_frames, .. }, width) = (self.shape, self.inner_width);
        ensure!((bins..=most_frames * bins).contains(&mel.len()), Runtime, "a clip does not fit the encoder");
        let (mut rows, mut chunk) = (Vec::new(), Vec::new());
        for frames in mel.chunks(chunk_frames * bins) {
            frames.clone_into(&mut chunk);
            chunk.resize(chunk_frames * bins, 0.0);
            self.batch.clear();
            self.batch.push(0, &[0], &[0], 1);
            self.batch.add_input_embeds(&chunk, chunk.len(), None);
            rows.extend_from_slice(self.stem.run(&self.batch, &[])?);
        }
        rows.truncate(self.shape.rows(mel.len() / bins) * width);
        self.batch.clear();
        let (pages, tokens) = (self.block_rows.div_ceil(PAGE_SIZE) as u32, vec![0; self.block_rows]);
        for (index, block) in (0..).zip(rows.chunks(self.block_rows * width)) {
            let (len, pages) = (block.len() / width, Vec::from_iter(index * pages..(index + 1) * pages));
            self.batch.push(0, &tokens[..len], &pages, len);
            self.batch.add_input_embeds(block, width, None);
        }
        Ok(self.layers.run(&self.batch, &[])?.to_vec())
    }

    /// The time spent in each kind of op so far.
    pub fn profile(&self) -> Vec<OpTime> {
        [self.stem.profile(), self.layers.profile()].concat()
    }
}
