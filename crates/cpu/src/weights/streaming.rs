//! Multiplies by weights that stay in their file.
//!
//! The thread that needs a panel copies it from the system's cache, or finds it in the [`Reader`]'s ring. It then packs it and
//! multiplies by it while it is in its own second-level cache.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use tokenmill_core::{Bytes, Error, Result, RowSlice, Weight};

use super::{
    pack::{PackedLinear, PackedMatrix},
    reader::{FilledBuffer, ReadChunk, Reader, buffer_len},
};
use crate::kernels::{PANEL_ROWS, PLANE_ROWS, PLANES, Panel};

/// About how much of a matrix is multiplied between two words to the reader.
const CHUNK_BYTES: usize = 2 << 20;

/// The scratch bytes that a thread needs for any panel that is streamed.
#[derive(Clone, Copy, Default)]
pub(crate) struct ScratchSize {
    packed: usize,
    reading: usize,
}

impl ScratchSize {
    pub fn include(&mut self, weight: &Weight) {
        let matrix = PackedMatrix::new(weight, 0);
        let row_slices = (0..matrix.panels()).map(|panel| weight.row_slice_len(matrix.rows_of(panel..panel + 1)));
        self.packed = self.packed.max(matrix.single_panel().end());
        self.reading = self.reading.max(PLANE_ROWS * matrix.scratch_per_row() + row_slices.max().unwrap_or(0));
    }

    /// The floats that a thread needs to fetch a panel of a linear layer and a panel of its gate.
    pub fn floats(&self) -> usize {
        (2 * self.packed + self.reading).div_ceil(4)
    }
}

/// The parts of the files that a step reads, in order.
#[derive(Default)]
pub(crate) struct ReadSchedule(Vec<ReadChunk>);

impl ReadSchedule {
    /// Adds a map and any gate, and returns the number of their first chunk, unless both are resident.
    pub fn add(&mut self, map: &PackedLinear, gate: Option<&PackedLinear>, threads: usize) -> Option<usize> {
        let (first, files) = (self.0.len(), [Some(map), gate].map(|map| map?.file.as_ref()));
        files.iter().flatten().next()?;
        let chunk = |panels: Range<usize>| files.map(|file| Some(file?.around(map.matrix.rows_of(panels.clone()))));
        self.0.extend(chunks(&map.matrix, threads).map(chunk));
        Some(first)
    }

    /// The length of each buffer in a ring for it.
    pub fn buffer_len(&self) -> usize {
        self.0.iter().map(buffer_len).max().unwrap_or(0)
    }
}

/// The runs of panels in which a matrix is streamed.
pub(crate) fn chunks(matrix: &PackedMatrix, threads: usize) -> impl Iterator<Item = Range<usize>> {
    let panels = matrix.panels();
    let count = (panels * PANEL_ROWS * matrix.scratch_per_row() / CHUNK_BYTES).min(panels / (8 * threads)).max(1);
    (0..count).map(move |index| index * panels / count..(index + 1) * panels / count)
}

/// The first error that any thread met in a step.
#[derive(Default)]
pub(crate) struct FirstError(Mutex<Option<Error>>);

impl FirstError {
    pub fn note<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error)).ok()
    }

    pub fn take(&mut self) -> Result<()> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

pub(crate) struct Streamer {
    pub first_error: FirstError,
    scratch_size: ScratchSize,
    schedule: ReadSchedule,
    reader: Option<Reader>,
}

impl Streamer {
    pub fn new(scratch_size: ScratchSize, schedule: ReadSchedule, has_ring: bool) -> Result<Self> {
        let reader =
            (scratch_size.packed > 0).then(|| Reader::start(has_ring.then(|| schedule.buffer_len()))).transpose()?;
        Ok(Self { first_error: FirstError::default(), scratch_size, schedule, reader })
    }

    pub fn read_ahead(&self, bytes: &Bytes) {
        self.reader.as_ref().inspect(|reader| reader.advise(bytes));
    }

    /// Moves the read-ahead on to a chunk of the schedule. With a ring, this returns the chunk's buffer, which must be
    /// [given back](Self::give_back).
    pub fn advance_to(&mut self, chunk: usize) -> Option<FilledBuffer> {
        self.reader.as_mut()?.advance_to(&self.schedule.0, chunk)
    }

    pub fn give_back(&mut self, filled: FilledBuffer) {
        if let Some(reader) = &mut self.reader {
            reader.give_back(filled);
        }
    }

    /// Returns one packed panel of a linear layer and the same panel of its gate. Without a gate, both are the layer's.
    ///
    /// Each may be resident in `arena`, already `loaded` into the ring, or read now. Returns `None` after recording a
    /// failed read.
    pub fn fetch_panels<'a>(
        &self,
        arena: &'a [u8],
        linear: &PackedLinear,
        gate: Option<&PackedLinear>,
        panel: usize,
        loaded: [Option<RowSlice>; 2],
        scratch: &'a mut [u8],
    ) -> Option<[Panel<'a>; 2]> {
        let (for_linear, scratch) = scratch.split_at_mut(self.scratch_size.packed);
        let (for_gate, reading) = scratch.split_at_mut(self.scratch_size.packed);
        let own = self.fetch(arena, linear, panel, loaded[0], for_linear, reading)?;
        let gate = match gate {
            Some(gate) => self.fetch(arena, gate, panel, loaded[1], for_gate, reading)?,
            None => own,
        };
        Some([own, gate])
    }

    fn fetch<'a>(
        &self,
        arena: &'a [u8],
        map: &PackedLinear,
        panel: usize,
        loaded: Option<RowSlice>,
        packed: &'a mut [u8],
        reading: &mut [u8],
    ) -> Option<Panel<'a>> {
        let Some(file) = &map.file else { return Some(map.matrix.panel(arena, panel)) };
        let single = map.matrix.single_panel();
        match loaded {
            Some(row_slice) => map.matrix.pack_panel(row_slice, panel, single.planes(packed), reading),
            None => self.read(file, &map.matrix, panel, single.planes(packed), reading)?,
        }
        Some(single.panel(packed, 0))
    }

    /// Reads a panel of a weight, and packs it. `scratch` is any thread's, or the reading part of that.
    pub fn read(
        &self,
        file: &Weight,
        matrix: &PackedMatrix,
        panel: usize,
        planes: [&mut [u8]; PLANES],
        scratch: &mut [u8],
    ) -> Option<()> {
        let (buffer, converted) = scratch.split_at_mut(scratch.len() - PLANE_ROWS * matrix.scratch_per_row());
        let row_slice = self.first_error.note(file.read(matrix.rows_of(panel..panel + 1), buffer))?;
        matrix.pack_panel(row_slice, panel, planes, converted);
        Some(())
    }
}
