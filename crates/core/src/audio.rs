//! The audio encoder of a speech model: a convolutional stem and transformer layers, which turn a mel spectrogram into
//! input embeddings for the decoder.

use std::time::Instant;

use crate::{Batch, Device, Limits, OpTime, PAGE_SIZE, Plan, Progress, Result, Segment, ensure};

/// How the frames of a spectrogram, at 100 per second, map to the encoder's output rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AudioShape {
    /// The number of mel bins in a frame.
    pub bins: usize,
    /// The number of frames that the stem convolves at once. The last chunk is padded with zeros.
    pub chunk_frames: usize,
    /// The stem's downsampling factor: the number of frames per output row.
    pub stride: usize,
    /// The most frames in a clip.
    pub max_frames: usize,
    /// The width of an output row.
    pub width: usize,
}

impl AudioShape {
    /// The number of output rows for a clip of `frames` frames.
    pub fn rows(&self, frames: usize) -> usize {
        let whole_chunks = frames / self.chunk_frames;
        let leftover_frames = frames % self.chunk_frames;
        whole_chunks * self.chunk_frames.div_ceil(self.stride) + leftover_frames.div_ceil(self.stride)
    }
}

/// The plans of an audio encoder, before they are compiled.
pub struct AudioPlans {
    /// The shape of the input and the output.
    pub shape: AudioShape,
    /// The convolutional stem. It takes one chunk as a single input embedding, and returns the chunk's rows
    /// concatenated.
    pub stem: Plan,
    /// The transformer layers. They take the stem's rows as input embeddings, with each attention block as a sequence.
    pub layers: Plan,
    /// The size of an attention block. A row attends only to the rows of its own block.
    pub block_rows: usize,
}

/// An audio encoder that is compiled and ready to run.
pub struct AudioEncoder {
    shape: AudioShape,
    block_rows: usize,
    stem: Box<dyn Segment>,
    layers: Box<dyn Segment>,
    /// The width of the rows that the stem passes to the layers.
    inner_width: usize,
    batch: Batch,
    /// Where the layers have paused.
    paused_at: usize,
}

impl AudioPlans {
    /// The stem and the layers, each with the limits to compile it for.
    pub fn parts(&self) -> [(&Plan, Limits); 2] {
        let Self { shape, block_rows, ref stem, ref layers } = *self;
        let chunk_width = stem.stages.last().map_or(0, |stage| stem.shape(stage.output).width);
        let inner_width = chunk_width / shape.rows(shape.chunk_frames);
        [
            (stem, Limits::of_encoder(1, 1, shape.chunk_frames * shape.bins)),
            (layers, Limits::of_encoder(shape.rows(shape.max_frames), block_rows, inner_width)),
        ]
    }

    /// Prepares each of the [parts](Self::parts) on its device.
    pub fn compile(&self, devices: [&dyn Device; 2]) -> Result<AudioEncoder> {
        let [(stem, stem_limits), (layers, layer_limits)] = self.parts();
        let [stem_device, layer_device] = devices;
        Ok(AudioEncoder {
            shape: self.shape,
            block_rows: self.block_rows,
            stem: stem_device.compile(stem, 0..stem.stages.len(), &stem_limits)?,
            layers: layer_device.compile(layers, 0..layers.stages.len(), &layer_limits)?,
            inner_width: layer_limits.input_embed_width,
            batch: Batch::default(),
            paused_at: 0,
        })
    }
}

impl AudioEncoder {
    /// See [`Runner::encode`](crate::Runner::encode).
    pub fn encode(&mut self, mel: &[f32], resumes: bool, deadline: Instant) -> Result<Option<Vec<f32>>> {
        if !resumes {
            self.run_stem(mel)?;
            self.paused_at = 0;
        }
        match self.layers.run_until(&self.batch, self.paused_at, deadline)? {
            Progress::Done(rows) => Ok(Some(rows.to_vec())),
            Progress::Paused(point) => {
                self.paused_at = point;
                Ok(None)
            }
        }
    }

    /// Leaves the input of the layers in the batch.
    fn run_stem(&mut self, mel: &[f32]) -> Result<()> {
        let AudioShape { bins, chunk_frames, max_frames, .. } = self.shape;
        let width = self.inner_width;
        ensure!((bins..=max_frames * bins).contains(&mel.len()), Runtime, "a clip does not fit the encoder");

        let mut rows = Vec::new();
        let mut chunk = Vec::new();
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
        let pages_per_block = self.block_rows.div_ceil(PAGE_SIZE) as u32;
        let tokens = vec![0; self.block_rows];
        for (index, block) in (0..).zip(rows.chunks(self.block_rows * width)) {
            let len = block.len() / width;
            let pages: Vec<u32> = (index * pages_per_block..(index + 1) * pages_per_block).collect();
            self.batch.push(0, &tokens[..len], &pages, len);
            self.batch.add_input_embeds(block, width, None);
        }
        Ok(())
    }

    /// The time spent in each kind of op so far.
    pub fn profile(&self) -> Vec<OpTime> {
        [self.stem.profile(), self.layers.profile()].concat()
    }
}
