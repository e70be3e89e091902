//! The interfaces between the engine and the back ends: a [`Device`] compiles a plan into [`Segment`]s, and the engine
//! drives a [`Runner`].

use std::{ops::Range, time::Instant};

use crate::{AudioEncoder, Batch, CacheKind, Limits, OpTime, PAGE_SIZE, Plan, Result, error, merge_profiles};

/// A change to the KV cache or to recurrent state, made between steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateEdit {
    /// Copies one page or slot to another, so that a second sequence can continue from it.
    Copy {
        /// The pool that both belong to.
        kind: CacheKind,
        /// The one to read.
        from: u32,
        /// The one to overwrite.
        to: u32,
    },
    /// Accepts draft tokens: advances a slot's state by the first few of its [speculative](Batch::mark_speculative)
    /// rows in the latest step.
    Accept {
        /// The slot of one of that step's spans.
        slot: u32,
        /// The number of accepted rows.
        rows: usize,
    },
    /// Copies the key and value of one token in every layer. It puts an accepted token of a [tree](crate::TreeShape) at
    /// its position.
    Move {
        /// The pool that both pages belong to.
        kind: CacheKind,
        /// Where the step stored it.
        from: PageOffset,
        /// Where it belongs.
        to: PageOffset,
    },
}

/// The place of one token in the KV cache (vLLM's slot).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageOffset {
    /// The page's id.
    pub page: u32,
    /// The position within the page.
    pub offset: usize,
}

impl PageOffset {
    /// Translates a position through a sequence's block table.
    pub fn of(block_table: &[u32], position: usize) -> Self {
        Self { page: block_table[position / PAGE_SIZE], offset: position % PAGE_SIZE }
    }
}

/// Hardware that can run plans.
pub trait Device {
    /// Prepares some consecutive stages of a plan, and sizes every buffer that they need.
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>>;
}

/// How far [`Segment::run_until`] has come.
pub enum Progress<'a> {
    /// The time ran out. It goes on from this point, which means something only to the segment.
    Paused(usize),
    /// The output of the last stage.
    Done(&'a [f32]),
}

/// Consecutive stages of a plan, compiled for one device. It owns the KV cache of their layers.
pub trait Segment: Send {
    /// Runs a batch. `input` is the previous segment's output, and the result is the output of this one's last stage.
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]>;

    /// Runs a batch through stages that start a plan, and may pause after an op that ends past the `deadline`.
    ///
    /// `from` is 0, or else the point at which the latest call paused with this same batch.
    fn run_until(&mut self, batch: &Batch, _from: usize, _deadline: Instant) -> Result<Progress<'_>> {
        self.run(batch, &[]).map(Progress::Done)
    }

    /// Changes the KV cache or the recurrent state.
    fn edit(&mut self, edit: StateEdit) -> Result<()>;

    /// See [`Runner::verifies_trees`].
    fn verifies_trees(&self) -> bool {
        false
    }

    /// See [`Runner::hidden`].
    fn hidden(&self, row: usize) -> Option<&[f32]>;

    /// See [`Runner::draft`].
    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]>;

    /// Appends the bytes of a page or slot, in the device's own layout.
    fn save(&self, _kind: CacheKind, _id: u32, _bytes: &mut Vec<u8>) -> Result<()> {
        Err(cannot_save())
    }

    /// Fills a page or slot from the start of `bytes`, which [`Self::save`] wrote on the same kind of device. Returns
    /// the remaining bytes.
    fn load<'a>(&mut self, _kind: CacheKind, _id: u32, _bytes: &'a [u8]) -> Result<&'a [u8]> {
        Err(cannot_save())
    }

    /// The time spent in each kind of op so far, if the device measures it.
    fn profile(&self) -> Vec<OpTime> {
        Vec::new()
    }
}

fn cannot_save() -> crate::Error {
    error!(InvalidInput, "this device cannot keep its cache on disk; drop the cache folder")
}

/// The error for a draft step on a plan that has no draft head.
pub fn cannot_draft() -> crate::Error {
    error!(Runtime, "this model was loaded without a head that drafts")
}

fn cannot_encode() -> crate::Error {
    error!(InvalidInput, "this model takes no audio; use a speech model")
}

/// A whole model, ready to run forward passes (vLLM's model runner). The engine allocates page ids, and the runner owns
/// the memory behind them.
pub trait Runner: Send {
    /// The limits that every batch must stay within.
    fn limits(&self) -> &Limits;

    /// Runs one forward pass. Returns the logits, or an encoder's hidden state, for each output row.
    fn step(&mut self, batch: &Batch) -> Result<&[f32]>;

    /// Changes the KV cache or the recurrent state.
    fn edit(&mut self, edit: StateEdit) -> Result<()>;

    /// Appends the bytes of a page or slot. Their number is the same for all ids of one kind.
    fn save(&self, _kind: CacheKind, _id: u32, _bytes: &mut Vec<u8>) -> Result<()> {
        Err(cannot_save())
    }

    /// Fills a page or slot with what [`Self::save`] gave for the same model and device.
    fn load(&mut self, _kind: CacheKind, _id: u32, _bytes: &[u8]) -> Result<()> {
        Err(cannot_save())
    }

    /// Whether a batch's draft tokens may [branch](Batch::mark_tree).
    fn verifies_trees(&self) -> bool {
        false
    }

    /// The hidden state that the [draft head](crate::DraftHead) needs, for one of the output rows of the latest step.
    fn hidden(&self, _row: usize) -> Option<&[f32]> {
        None
    }

    /// Runs the draft head. Each span has one token, does not start at position 0, and carries the previous hidden
    /// state as its input embedding.
    ///
    /// Returns the logits of the next draft tokens, and the hidden states for the next draft step.
    fn draft(&mut self, _batch: &Batch) -> Result<[&[f32]; 2]> {
        Err(cannot_draft())
    }

    /// Runs a speech model's encoder on a mel spectrogram, stored frame by frame. Returns the decoder's [input
    /// embeddings](Batch::add_input_embeds), or `None` if it paused because the `deadline` had passed.
    ///
    /// With `resumes`, it goes on from where the latest call paused with this same spectrogram.
    fn encode(&mut self, _mel: &[f32], _resumes: bool, _deadline: Instant) -> Result<Option<Vec<f32>>> {
        Err(cannot_encode())
    }

    /// The time spent in each kind of op so far.
    fn profile(&self) -> Vec<OpTime> {
        Vec::new()
    }
}

/// The [`Runner`] of a plan. It runs the plan's segments in order, and feeds each the output of the one before.
pub struct PlanRunner {
    segments: Vec<Box<dyn Segment>>,
    limits: Limits,
    encoder: Option<AudioEncoder>,
}

impl PlanRunner {
    /// Joins segments that cover a plan in order and were compiled for `limits`.
    pub fn new(segments: Vec<Box<dyn Segment>>, limits: Limits) -> Self {
        Self { segments, limits, encoder: None }
    }

    /// Adds a speech model's encoder.
    pub fn with_encoder(self, encoder: Option<AudioEncoder>) -> Self {
        Self { encoder, ..self }
    }

    /// Compiles a whole plan on one device.
    pub fn on(device: &dyn Device, plan: &Plan, limits: Limits) -> Result<Self> {
        let segment = device.compile(plan, 0..plan.stages.len(), &limits)?;
        Ok(Self::new(vec![segment], limits))
    }
}

impl Runner for PlanRunner {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn step(&mut self, batch: &Batch) -> Result<&[f32]> {
        let mut activations: &[f32] = &[];
        for segment in &mut self.segments {
            activations = segment.run(batch, activations)?;
        }
        Ok(activations)
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        self.segments.iter_mut().try_for_each(|segment| segment.edit(edit))
    }

    fn save(&self, kind: CacheKind, id: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.segments.iter().try_for_each(|segment| segment.save(kind, id, bytes))
    }

    fn load(&mut self, kind: CacheKind, id: u32, bytes: &[u8]) -> Result<()> {
        let mut rest = bytes;
        for segment in &mut self.segments {
            rest = segment.load(kind, id, rest)?;
        }
        Ok(())
    }

    fn verifies_trees(&self) -> bool {
        self.segments.iter().all(|segment| segment.verifies_trees())
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        self.segments.last()?.hidden(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        self.segments.last_mut().ok_or_else(cannot_draft)?.draft(batch)
    }

    fn encode(&mut self, mel: &[f32], resumes: bool, deadline: Instant) -> Result<Option<Vec<f32>>> {
        self.encoder.as_mut().ok_or_else(cannot_encode)?.encode(mel, resumes, deadline)
    }

    fn profile(&self) -> Vec<OpTime> {
        let segment_ops = self.segments.iter().flat_map(|segment| segment.profile());
        let encoder_ops = self.encoder.iter().flat_map(AudioEncoder::profile);
        merge_profiles(segment_ops.chain(encoder_ops))
    }
}
