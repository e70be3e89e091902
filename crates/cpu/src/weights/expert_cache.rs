//! Keeps the most used experts of a mixture in memory, when there is no room for them all.

use std::sync::atomic::{AtomicBool, Ordering};

use tokenmill_core::Result;

use super::{pack::PackedLinear, streaming::Streamer};
use crate::{
    kernels::SharedSlice,
    runtime::{buffer::Buffer, pool::ThreadPool},
};

/// What is left of an expert's count of uses after each step.
const USE_DECAY: f32 = 0.998;

/// An expert takes another's place only if it was used this much more, or near equals would keep changing places.
const EVICTION_MARGIN: f32 = 1.25;

pub(crate) struct ExpertCache {
    pub arena: Buffer<u8>,
    place_len: usize,
    /// The expert in each place.
    places: Vec<Option<usize>>,
    /// For each expert, its maps in the arena, if it is there.
    pub resident: Vec<Option<[PackedLinear; 3]>>,
    uses: Vec<f32>,
}

/// An expert's maps, one after another from `start`.
fn placed(expert: &[PackedLinear; 3], mut start: usize) -> [PackedLinear; 3] {
    expert.each_ref().map(|map| {
        let matrix = map.matrix.at(start);
        start = matrix.end();
        PackedLinear { matrix, bias: None, file: None }
    })
}

/// The memory that the largest of some experts takes.
pub(crate) fn place_len(experts: &[[PackedLinear; 3]]) -> usize {
    experts.iter().map(|expert| placed(expert, 0)[2].matrix.end()).max().unwrap_or(1)
}

impl ExpertCache {
    pub fn new(experts: &[[PackedLinear; 3]], places: usize) -> Result<Self> {
        let (place_len, resident) = (place_len(experts), experts.iter().map(|_| None).collect());
        let (arena, uses) = (Buffer::resident(places * place_len)?, vec![0.0; experts.len()]);
        Ok(Self { arena, place_len, places: vec![None; places], resident, uses })
    }

    /// Follows the choices of a step: has the absent experts read ahead, and takes in those that have earned a place.
    pub fn update(
        &mut self,
        pool: &mut ThreadPool,
        streamer: &Streamer,
        experts: &[[PackedLinear; 3]],
        chosen: impl Iterator<Item = (usize, usize)> + Clone,
    ) {
        self.uses.iter_mut().for_each(|uses| *uses = (*uses * USE_DECAY).max(1e-6));
        for (expert, rows) in chosen.clone() {
            self.uses[expert] += rows as f32;
            let files = experts[expert].iter().filter_map(|map| map.file.as_ref());
            let absent = files.filter(|_| self.resident[expert].is_none());
            absent.for_each(|file| streamer.read_ahead(&file.around(0..file.rows())));
        }
        for (expert, _) in chosen {
            let worth = |place: &usize| self.places[*place].map_or(0.0, |owner| EVICTION_MARGIN * self.uses[owner]);
            let places = (0..self.places.len()).filter(|_| self.resident[expert].is_none());
            let weakest = places.min_by(|a, b| worth(a).total_cmp(&worth(b)));
            if let Some(place) = weakest.filter(|place| worth(place) < self.uses[expert]) {
                self.places[place].take().into_iter().for_each(|owner| self.resident[owner] = None);
                self.resident[expert] = self.load(pool, streamer, &experts[expert], place);
                self.places[place] = self.resident[expert].as_ref().map(|_| expert);
            }
        }
    }

    fn load(
        &mut self,
        pool: &mut ThreadPool,
        streamer: &Streamer,
        expert: &[PackedLinear; 3],
        place: usize,
    ) -> Option<[PackedLinear; 3]> {
        let (maps, arena) = (placed(expert, place * self.place_len), SharedSlice::new(&mut self.arena));
        let has_failed = AtomicBool::new(false);
        for (PackedLinear { matrix, .. }, PackedLinear { file, .. }) in maps.iter().zip(expert) {
            let file = file.as_ref()?;
            pool.run(matrix.panels(), |panel, scratch| {
                // SAFETY: each task has a different panel.
                let planes = unsafe { matrix.shared_planes(&arena, panel) };
                if streamer.read(file, matrix, panel, planes, bytemuck::cast_slice_mut(scratch)).is_none() {
                    has_failed.store(true, Ordering::Relaxed);
                }
            });
        }
        (!has_failed.into_inner()).then_some(maps)
    }
}
