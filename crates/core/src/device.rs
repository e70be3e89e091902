//! The two seams: a [`Device`] compiles plans, and the engine drives a [`Runner`].

use std::{ops::Range, time::Duration};

use crate::{AudioEncoder, Batch, CacheKind, Limits, Plan, Result, error};

/// A change to the stored state, made between steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateEdit {
    /// Makes one page or slot a copy of another, so that a second sequence can continue from it.
    Copy {
        /// Where both are.
        kind: CacheKind,
        /// The one to read.
        from: u32,
        /// The one to overwrite.
        to: u32,
    },
    /// Moves a slot on by the first of the rows that were [tentative](Batch::mark_speculative) in the latest step.
    Keep {
        /// That of a span in the step.
        slot: u32,
        /// How many.
        rows: usize,
    },
}

/// The entry of a profile that has a GPU's submissions, the bytes that were sent and read back, and the time that no op has.
pub const TRANSFERS: &str = "to the GPU and back";

/// The time spent in all the ops of one name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpTime {
    /// The name, such as `attention`.
    pub name: &'static str,
    /// How often such an op ran.
    pub calls: u64,
    /// Their total time.
    pub time: Duration,
    /// How many of the calls were dispatches on a GPU.
    pub dispatches: u64,
    /// On a GPU, the bytes of weights and caches that they read, or that were sent to it and back. Elsewhere it is 0.
    pub bytes: u64,
}

impl OpTime {
    /// One that has not run yet.
    pub fn new(name: &'static str) -> Self {
        Self { name, calls: 0, time: Duration::ZERO, dispatches: 0, bytes: 0 }
    }
}

/// Hardware that can run plans.
pub trait Device {
    /// Prepares some consecutive stages of a plan, and sizes every buffer that they need.
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>>;
}

/// Consecutive stages of a plan on one device, with the keys and values of their layers.
pub trait Segment: Send {
    /// Runs a batch. `input` is the output of the segment before, and the result is that of the last stage.
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]>;

    /// Changes the stored state.
    fn edit(&mut self, edit: StateEdit) -> Result<()>;

    /// See [`Runner::hidden`].
    fn hidden(&self, row: usize) -> Option<&[f32]>;

    /// See [`Runner::draft`].
    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]>;

    /// Appends the bytes of a page or slot, in the device's own layout.
    fn save(&self, _store: CacheKind, _id: u32, _bytes: &mut Vec<u8>) -> Result<()> {
        Err(cannot_store())
    }

    /// Fills a page or slot from the start of `bytes`, which [`Self::save`] gave on such a device. Returns the rest.
    fn load<'a>(&mut self, _store: CacheKind, _id: u32, _bytes: &'a [u8]) -> Result<&'a [u8]> {
        Err(cannot_store())
    }

    /// The time spent in each kind of op so far, if the device measures it.
    fn profile(&self) -> Vec<OpTime> {
        Vec::new()
    }
}

fn cannot_store() -> crate::Error {
    error!(InvalidInput, "this device cannot keep its cache on disk; drop the cache folder")
}

/// The error for a draft from a plan that has no head for that.
pub fn cannot_draft() -> crate::Error {
    error!(Runtime, "this model was loaded without a head that drafts")
}

fn cannot_hear() -> crate::Error {
    error!(InvalidInput, "this model takes no audio; use a speech model")
}

/// A whole model, ready to step. The engine owns the page numbers; the runner owns the bytes.
pub trait Runner: Send {
    /// What a batch may ask for.
    fn limits(&self) -> &Limits;

    /// Runs a batch, and returns a row of logits, or an encoder's hidden state, for each wanted row.
    fn step(&mut self, batch: &Batch) -> Result<&[f32]>;

    /// Changes the stored state.
    fn edit(&mut self, edit: StateEdit) -> Result<()>;

    /// Appends the bytes of a page or slot, which are equally many for all in a store.
    fn save(&self, _store: CacheKind, _id: u32, _bytes: &mut Vec<u8>) -> Result<()> {
        Err(cannot_store())
    }

    /// Fills a page or slot with what [`Self::save`] gave for the same model and device.
    fn load(&mut self, _store: CacheKind, _id: u32, _bytes: &[u8]) -> Result<()> {
        Err(cannot_store())
    }

    /// What a [head that drafts](crate::DraftHead) needs of one of the wanted rows of the latest step.
    fn hidden(&self, _row: usize) -> Option<&[f32]> {
        None
    }

    /// Runs that head on spans of one token, none at position 0, each of which is given the hidden state before it.
    /// Returns the logits for the tokens after those, and the hidden states to go on from.
    fn draft(&mut self, _batch: &Batch) -> Result<[&[f32]; 2]> {
        Err(cannot_draft())
    }

    /// Turns a spectrogram, one frame after another, into the rows that a speech model is [given](Batch::add_input_embeds).
    fn encode(&mut self, _mel: &[f32]) -> Result<Vec<f32>> {
        Err(cannot_hear())
    }

    /// The time spent in each kind of op so far.
    fn profile(&self) -> Vec<OpTime> {
        Vec::new()
    }
}

/// The [`Runner`] of a plan: its segments, one after another.
pub struct Chain {
    segments: Vec<Box<dyn Segment>>,
    limits: Limits,
    encoder: Option<AudioEncoder>,
}

impl Chain {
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
        Ok(Self::new(vec![device.compile(plan, 0..plan.stages.len(), &limits)?], limits))
    }
}

impl Runner for Chain {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn step(&mut self, batch: &Batch) -> Result<&[f32]> {
        self.segments.iter_mut().try_fold(&[][..], |input, segment| segment.run(batch, input))
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        self.segments.iter_mut().try_for_each(|segment| segment.edit(edit))
    }

    fn save(&self, kind: CacheKind, id: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.segments.iter().try_for_each(|segment| segment.save(kind, id, bytes))
    }

    fn load(&mut self, kind: CacheKind, id: u32, bytes: &[u8]) -> Result<()> {
        self.segments.iter_mut().try_fold(bytes, |rest, segment| segment.load(kind, id, rest)).map(drop)
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        self.segments.last()?.hidden(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        self.segments.last_mut().ok_or_else(cannot_draft)?.draft(batch)
    }

    fn encode(&mut self, mel: &[f32]) -> Result<Vec<f32>> {
        self.encoder.as_mut().ok_or_else(cannot_hear)?.encode(mel)
    }

    fn profile(&self) -> Vec<OpTime> {
        let all = self
            .segments
            .iter()
            .map(|segment| segment.profile())
            .chain(self.encoder.as_ref().map(AudioEncoder::profile));
        let mut sums: Vec<OpTime> = Vec::new();
        for op in all.flatten() {
            match sums.iter_mut().find(|sum| sum.name == op.name) {
                Some(sum) => {
                    (sum.calls, sum.time) = (sum.calls + op.calls, sum.time + op.time);
                    (sum.dispatches, sum.bytes) = (sum.dispatches + op.dispatches, sum.bytes + op.bytes);
                }
                None => sums.push(op),
            }
        }
        sums
    }
}
