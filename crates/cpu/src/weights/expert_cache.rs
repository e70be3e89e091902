//! [`ExpertCache`]: keeps the most used experts of a MoE layer in memory, when they do not all fit.
//!
//! Eviction is by frequency of use, with exponential decay.

use std::sync::atomic::{AtomicBool, Ordering};

use tokenmill_core::Result;

use super::{
    pack::{PackedExpert, PackedLinear},
    streaming::Streamer,
};
use crate::{
    kernels::SharedSlice,
    runtime::{buffer::Buffer, pool::ThreadPool},
};

/// Each step multiplies every expert's use count by this.
const USE_DECAY: f32 = 0.998;

/// An expert evicts another only if it was used this many times as much, so that near equals do not keep swapping.
const EVICTION_MARGIN: f32 = 1.25;

pub(crate) struct ExpertCache {
    arena: Buffer<u8>,
    /// The bytes of the arena that each entry has.
    entry_len: usize,
    /// The expert in each entry.
    entries: Vec<Option<usize>>,
    /// For each expert, its weights in the arena, if it is cached.
    resident: Vec<Option<PackedExpert>>,
    /// For each expert, the decayed count of the rows that were routed to it.
    uses: Vec<f32>,
}

/// Lays out an expert's matrices one after another from `start`.
fn placed(expert: &PackedExpert, mut start: usize) -> PackedExpert {
    let mut place = |linear: &PackedLinear| {
        let matrix = linear.matrix.at(start);
        start = matrix.end();
        let (column_order, bias) = (linear.column_order.clone(), linear.bias.clone());
        PackedLinear { matrix, scale: linear.scale, column_order, bias, loras: Vec::new(), file: None }
    };
    PackedExpert { gate: expert.gate.as_ref().map(&mut place), up: place(&expert.up), down: place(&expert.down) }
}

/// The bytes of a cache entry that can hold any of these experts.
pub(crate) fn entry_len(experts: &[PackedExpert]) -> usize {
    experts.iter().map(|expert| placed(expert, 0).down.matrix.end()).max().unwrap_or(1)
}

impl ExpertCache {
    /// An empty cache with room for `capacity` of the experts.
    pub fn new(experts: &[PackedExpert], capacity: usize) -> Result<Self> {
        let entry_len = entry_len(experts);
        Ok(Self {
            arena: Buffer::resident(capacity * entry_len)?,
            entry_len,
            entries: vec![None; capacity],
            resident: experts.iter().map(|_| None).collect(),
            uses: vec![0.0; experts.len()],
        })
    }

    /// A cached expert, with the arena that its matrices refer to.
    pub fn get(&self, expert: usize) -> Option<(&[u8], &PackedExpert)> {
        Some((&self.arena, self.resident[expert].as_ref()?))
    }

    /// Counts a step's routing, given as pairs of an expert and a number of rows. It starts reading the chosen experts
    /// that are not cached, and caches those that are now used more than the least used entry.
    pub fn update(
        &mut self,
        pool: &mut ThreadPool,
        streamer: &Streamer,
        experts: &[PackedExpert],
        chosen: impl Iterator<Item = (usize, usize)> + Clone,
    ) {
        for uses in &mut self.uses {
            *uses = (*uses * USE_DECAY).max(1e-6);
        }
        for (expert, rows) in chosen.clone() {
            self.uses[expert] += rows as f32;
            if self.resident[expert].is_none() {
                for file in experts[expert].linears().filter_map(|linear| linear.file.as_ref()) {
                    streamer.read_ahead(&file.covering_bytes(0..file.rows()));
                    for bytes in file.side_bytes(0..file.rows()) {
                        streamer.read_ahead(&bytes);
                    }
                }
            }
        }
        for (expert, _) in chosen {
            if self.resident[expert].is_some() {
                continue;
            }
            let Some(entry) = self.victim_for(expert) else { continue };
            if let Some(evicted) = self.entries[entry].take() {
                self.resident[evicted] = None;
            }
            if let Some(loaded) = self.load(pool, streamer, &experts[expert], entry) {
                self.resident[expert] = Some(loaded);
                self.entries[entry] = Some(expert);
            }
        }
    }

    /// The least used entry, if `expert` is used enough to replace it.
    fn victim_for(&self, expert: usize) -> Option<usize> {
        let threshold = |entry: usize| self.entries[entry].map_or(0.0, |owner| EVICTION_MARGIN * self.uses[owner]);
        let victim = (0..self.entries.len()).min_by(|&a, &b| threshold(a).total_cmp(&threshold(b)))?;
        (threshold(victim) < self.uses[expert]).then_some(victim)
    }

    /// Reads an expert from its file, and packs it into an entry. Returns `None` if a read fails.
    fn load(
        &mut self,
        pool: &mut ThreadPool,
        streamer: &Streamer,
        expert: &PackedExpert,
        entry: usize,
    ) -> Option<PackedExpert> {
        let loaded = placed(expert, entry * self.entry_len);
        let arena = SharedSlice::new(&mut self.arena);
        let has_failed = AtomicBool::new(false);
        for (target, source) in loaded.linears().zip(expert.linears()) {
            let matrix = &target.matrix;
            let file = source.file.as_ref()?;
            pool.run("loading", matrix.panels(), |panel, scratch| {
                // SAFETY: each task has a different panel.
                let planes = unsafe { matrix.shared_planes(&arena, panel) };
                if streamer.read(file, matrix, panel, planes, bytemuck::cast_slice_mut(scratch)).is_none() {
                    has_failed.store(true, Ordering::Relaxed);
                }
            });
            source.release();
        }
        (!has_failed.into_inner()).then_some(loaded)
    }
}
