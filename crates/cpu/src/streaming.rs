//! Multiplies by weights that stay in their file.
//!
//! The thread that needs a strip copies it from the system's cache, or finds it in the [`Reader`]'s ring. It then packs it and
//! multiplies by it while it is in its own second-level cache.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use tokenmill_core::{Bytes, Error, Result, RowSlice, Weight};

use crate::{
    linear::{Map, Products, SCRATCH, TASK_ROWS, Target},
    pack::{Matrix, PLANE_ROWS, PLANES, STRIP, Strip},
    pool::Pool,
    reader::{Chunk, Load, Reader, buffer_len},
};

/// About how much of a matrix is multiplied between two words to the reader.
const CHUNK_BYTES: usize = 2 << 20;

/// The scratch bytes that a thread needs for any strip that is streamed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Room {
    packed: usize,
    reading: usize,
}

impl Room {
    pub fn include(&mut self, weight: &Weight) {
        let matrix = Matrix::new(weight, 0);
        let row_slices = (0..matrix.strips()).map(|strip| weight.row_slice_len(matrix.rows_of(strip..strip + 1)));
        self.packed = self.packed.max(matrix.single_strip().end());
        self.reading = self.reading.max(PLANE_ROWS * matrix.scratch_per_row() + row_slices.max().unwrap_or(0));
    }

    /// The floats of a thread's scratch memory, for a product and for the strips of a map and its gate.
    pub fn scratch_len(&self) -> usize {
        SCRATCH + (2 * self.packed + self.reading).div_ceil(4)
    }
}

/// The parts of the files that a step reads, in order.
#[derive(Default)]
pub(crate) struct Route(Vec<Chunk>);

impl Route {
    /// Adds a map and any gate, and returns the number of their first chunk, unless both are resident.
    pub fn add(&mut self, map: &Map, gate: Option<&Map>, threads: usize) -> Option<usize> {
        let (first, files) = (self.0.len(), [Some(map), gate].map(|map| map?.file.as_ref()));
        files.iter().flatten().next()?;
        let chunk = |strips: Range<usize>| files.map(|file| Some(file?.around(map.matrix.rows_of(strips.clone()))));
        self.0.extend(chunks(&map.matrix, threads).map(chunk));
        Some(first)
    }

    /// The length of each buffer in a ring for it.
    pub fn buffer_len(&self) -> usize {
        self.0.iter().map(buffer_len).max().unwrap_or(0)
    }
}

/// The runs of strips in which a matrix is streamed.
fn chunks(matrix: &Matrix, threads: usize) -> impl Iterator<Item = Range<usize>> {
    let strips = matrix.strips();
    let count = (strips * STRIP * matrix.scratch_per_row() / CHUNK_BYTES).min(strips / (8 * threads)).max(1);
    (0..count).map(move |index| index * strips / count..(index + 1) * strips / count)
}

/// The first error that any thread met in a step.
#[derive(Default)]
pub(crate) struct Failure(Mutex<Option<Error>>);

impl Failure {
    pub fn note<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error)).ok()
    }

    pub fn take(&mut self) -> Result<()> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

pub(crate) struct Streamer {
    pub failure: Failure,
    room: Room,
    route: Route,
    reader: Option<Reader>,
}

impl Streamer {
    pub fn new(room: Room, route: Route, has_ring: bool) -> Result<Self> {
        let reader = (room.packed > 0).then(|| Reader::start(has_ring.then(|| route.buffer_len()))).transpose()?;
        Ok(Self { failure: Failure::default(), room, route, reader })
    }

    pub fn read_ahead(&self, bytes: &Bytes) {
        self.reader.as_ref().inspect(|reader| reader.advise(bytes));
    }

    /// Computes a target whose chunks are in the route from `first` on.
    pub fn run(&mut self, pool: &mut Pool, products: &Products, target: &Target, first: usize) {
        let maps = [Some(target.map), target.gate.map(|(gate, _)| gate)];
        for (chunk, strips) in (first..).zip(chunks(&target.map.matrix, pool.threads())) {
            let load = self.reader.as_mut().and_then(|reader| reader.reach(&self.route.0, chunk));
            let (parts, rows) =
                (load.as_ref().map_or([None; 2], Load::parts), target.map.matrix.rows_of(strips.clone()));
            let loaded = [0, 1].map(|part| maps[part]?.file.as_ref()?.row_slice(rows.clone(), parts[part]?));
            // SAFETY: each task has a different strip.
            pool.run(strips.len(), |task, scratch| unsafe {
                self.run_strip(products, target, strips.start + task, loaded, scratch);
            });
            self.reader.as_mut().zip(load).into_iter().for_each(|(reader, load)| reader.give_back(load));
        }
    }

    /// Computes all the rows of one strip of a target, whose map and gate may each be resident, `loaded` or neither.
    ///
    /// # Safety
    /// No other thread may be writing this strip of the output.
    pub unsafe fn run_strip(
        &self,
        products: &Products,
        target: &Target,
        strip: usize,
        loaded: [Option<RowSlice>; 2],
        scratch: &mut [f32],
    ) {
        let (scratch, bytes) = scratch.split_at_mut(SCRATCH);
        let (packed, reading) = bytemuck::cast_slice_mut(bytes).split_at_mut(2 * self.room.packed);
        let (for_map, for_gate) = packed.split_at_mut(self.room.packed);
        let Some(own) = self.fetch(products.arena, target.map, strip, loaded[0], for_map, reading) else { return };
        let gate = target
            .gate
            .map_or(Some(own), |(gate, _)| self.fetch(products.arena, gate, strip, loaded[1], for_gate, reading));
        let (Some(gate), rows) = (gate, products.input.layout.rows) else { return };
        for first in (0..rows).step_by(TASK_ROWS) {
            // SAFETY: the caller's promise is the one that is needed.
            unsafe { products.multiply(target, strip, [own, gate], first..rows.min(first + TASK_ROWS), scratch) };
        }
    }

    fn fetch<'a>(
        &self,
        arena: &'a [u8],
        map: &Map,
        strip: usize,
        loaded: Option<RowSlice>,
        packed: &'a mut [u8],
        reading: &mut [u8],
    ) -> Option<Strip<'a>> {
        let Some(file) = &map.file else { return Some(map.matrix.strip(arena, strip)) };
        let single = map.matrix.single_strip();
        match loaded {
            Some(row_slice) => map.matrix.pack_strip(row_slice, strip, single.planes(packed), reading),
            None => self.read(file, &map.matrix, strip, single.planes(packed), reading)?,
        }
        Some(single.strip(packed, 0))
    }

    /// Reads a strip of a weight, and packs it. `scratch` is any thread's, or the reading part of that.
    pub fn read(
        &self,
        file: &Weight,
        matrix: &Matrix,
        strip: usize,
        planes: [&mut [u8]; PLANES],
        scratch: &mut [u8],
    ) -> Option<()> {
        let (buffer, converted) = scratch.split_at_mut(scratch.len() - PLANE_ROWS * matrix.scratch_per_row());
        let row_slice = self.failure.note(file.read(matrix.rows_of(strip..strip + 1), buffer))?;
        matrix.pack_strip(row_slice, strip, planes, converted);
        Some(())
    }
}
