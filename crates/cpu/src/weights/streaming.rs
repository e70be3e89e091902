//! Weight streaming: fetches the weights that stay in their files, one panel at a time.
//!
//! The thread that needs a panel copies it from the OS page cache, or finds it in the [`Reader`]'s ring. It packs the
//! panel into its own scratch memory, and multiplies by it while it is still in that core's L2 cache.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use tokenmill_core::{Bytes, Error, Result, RowSlice, Weight};

use super::{
    pack::{PackedLinear, PackedMatrix},
    reader::{FilledBuffer, ReadChunk, Reader, buffer_len},
};
use crate::kernels::{Kernels, PANEL_ROWS, PLANE_ROWS, PLANES, Panel};

/// The approximate bytes of weights per read-ahead request.
const CHUNK_BYTES: usize = 2 << 20;

/// The scratch bytes that a thread needs for any panel that is streamed.
#[derive(Clone, Copy, Default)]
pub(crate) struct ScratchSize {
    /// For one packed panel.
    packed: usize,
    /// For the rows as they are read from the file, and for converting them.
    reading: usize,
}

impl ScratchSize {
    /// Grows to cover another streamed weight.
    pub fn include(&mut self, weight: &Weight, matrix: &PackedMatrix) {
        let row_slices = (0..matrix.panels()).map(|panel| weight.row_slice_len(matrix.rows_of(panel..panel + 1)));
        self.packed = self.packed.max(matrix.single_panel().end());
        self.reading = self.reading.max(PLANE_ROWS * matrix.scratch_per_row() + row_slices.max().unwrap_or(0));
    }

    /// The floats that a thread needs to fetch a panel of a linear layer and a panel of its gate.
    pub fn floats(&self) -> usize {
        (2 * self.packed + self.reading).div_ceil(4)
    }
}

/// The most bytes of its file that are resident while a weight is read.
pub(crate) fn mapped_bytes(weight: &Weight) -> usize {
    /// The system may map this much more at each end of a tensor.
    const LARGEST_PAGE: usize = 2 << 20;
    if !weight.is_column_major() {
        return 0;
    }
    let rows = 0..weight.rows();
    weight
        .side_bytes(rows.clone())
        .chain([weight.covering_bytes(rows)])
        .map(|bytes| bytes.len() + 2 * LARGEST_PAGE)
        .sum()
}

/// The chunks of dense weights that a forward pass streams, in order.
#[derive(Default)]
pub(crate) struct ReadSchedule {
    chunks: Vec<ReadChunk>,
    /// A buffer of the ring holds only one tensor of a weight, so weights of several come through the page cache.
    has_side_tensors: bool,
}

impl ReadSchedule {
    /// Appends the chunks of a linear layer and its gate. Returns the index of the first, or `None` if both are
    /// resident.
    pub fn add(&mut self, linear: &PackedLinear, gate: Option<&PackedLinear>, threads: usize) -> Option<usize> {
        let files = [linear.file.as_ref(), gate.and_then(|gate| gate.file.as_ref())];
        if files.iter().all(Option::is_none) {
            return None;
        }
        self.has_side_tensors |= files.iter().flatten().any(|file| file.has_side_tensors());
        let first = self.chunks.len();
        for panels in chunks(&linear.matrix, threads) {
            let rows = linear.matrix.rows_of(panels);
            self.chunks.push(files.map(|file| Some(file?.covering_bytes(rows.clone()))));
        }
        Some(first)
    }

    /// The length of a ring buffer that can hold any chunk, unless a ring cannot be used.
    pub fn buffer_len(&self) -> Option<usize> {
        (!self.has_side_tensors).then(|| self.chunks.iter().map(buffer_len).max().unwrap_or(0))
    }
}

/// Cuts a matrix's panels into the chunks in which it is streamed. Where possible, a chunk has eight for each thread.
pub(crate) fn chunks(matrix: &PackedMatrix, threads: usize) -> impl Iterator<Item = Range<usize>> {
    let panels = matrix.panels();
    let count = (panels * PANEL_ROWS * matrix.scratch_per_row() / CHUNK_BYTES).min(panels / (8 * threads)).max(1);
    (0..count).map(move |index| index * panels / count..(index + 1) * panels / count)
}

/// The first error that any thread met in a step.
#[derive(Default)]
pub(crate) struct FirstError(Mutex<Option<Error>>);

impl FirstError {
    /// Returns the value of a result, or else records its error.
    pub fn record<T>(&self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
                None
            }
        }
    }

    pub fn take(&mut self) -> Result<()> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

/// The source of a segment's streamed weights.
pub(crate) struct Streamer {
    pub first_error: FirstError,
    kernels: &'static dyn Kernels,
    scratch_size: ScratchSize,
    schedule: ReadSchedule,
    /// Absent if no weight is streamed.
    reader: Option<Reader>,
}

impl Streamer {
    pub fn new(
        kernels: &'static dyn Kernels,
        scratch_size: ScratchSize,
        schedule: ReadSchedule,
        has_ring: bool,
    ) -> Result<Self> {
        let ring_buffer_len = schedule.buffer_len().filter(|_| has_ring);
        let reader = if scratch_size.packed > 0 { Some(Reader::start(ring_buffer_len)?) } else { None };
        Ok(Self { first_error: FirstError::default(), kernels, scratch_size, schedule, reader })
    }

    pub fn read_ahead(&self, bytes: &Bytes) {
        if let Some(reader) = &self.reader {
            reader.advise(bytes);
        }
    }

    /// Moves the read-ahead on to a chunk of the schedule. With a ring, this returns the chunk's buffer, which must be
    /// [given back](Self::give_back).
    pub fn advance_to(&mut self, chunk: usize) -> Option<FilledBuffer> {
        self.reader.as_mut()?.advance_to(&self.schedule.chunks, chunk)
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
        linear: &PackedLinear,
        panel: usize,
        loaded: Option<RowSlice>,
        packed: &'a mut [u8],
        reading: &mut [u8],
    ) -> Option<Panel<'a>> {
        let Some(file) = &linear.file else { return Some(linear.matrix.panel(arena, panel)) };
        let single = linear.matrix.single_panel();
        match loaded {
            Some(row_slice) => linear.matrix.pack_panel(self.kernels, row_slice, panel, single.planes(packed), reading),
            None => self.read(file, &linear.matrix, panel, single.planes(packed), reading)?,
        }
        Some(single.panel(packed, 0))
    }

    /// Reads one panel of a weight from its file, and packs it into `planes`. Returns `None` after recording a failed
    /// read. `scratch` must hold [`ScratchSize::reading`] bytes, as every thread's scratch memory does.
    pub fn read(
        &self,
        file: &Weight,
        matrix: &PackedMatrix,
        panel: usize,
        planes: [&mut [u8]; PLANES],
        scratch: &mut [u8],
    ) -> Option<()> {
        let (buffer, converted) = scratch.split_at_mut(scratch.len() - PLANE_ROWS * matrix.scratch_per_row());
        let row_slice = self.first_error.record(file.read(matrix.rows_of(panel..panel + 1), buffer))?;
        matrix.pack_panel(self.kernels, row_slice, panel, planes, converted);
        Some(())
    }
}
