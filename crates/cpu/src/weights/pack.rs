//! Weight packing: reorders a matrix so that one vector load gives the same field of many outputs.
//!
//! A matrix is cut into panels of [`PANEL_ROWS`] rows, and stored as [`PLANES`] planes that each hold a quarter of
//! every panel. Nothing is widened, and only the [`Integers`] are rounded.
//!
//! - For a quantized type, each plane has eight rows of a panel. A field of `w` bytes at offset `o` of row `r` is
//!   at `8o + rw`.
//! - For a float type, each plane has every fourth field of all the rows.
//!
//! [`split_codes`] then moves bits within the blocks of a few types.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{DType, Op, Result, RowSlice, Weight};
use wide::{u16x8, u32x4};

use super::split_codes;
use crate::{
    kernels::{
        HeadRole, INT8_GROUP, INT16_GROUP, InputFormat, Kernels, PANEL_ROWS, PLANE_ROWS, PLANES, Panel, SharedSlice,
    },
    runtime::{buffer::Buffer, pool::ThreadPool, workers::Workers},
    weights::lora::PackedLora,
};

/// Keeps the same place in different planes off the same cache set.
const PLANE_GAP: usize = 17 * 64;

/// A thread releases the file's pages after packing about this many bytes, so that two copies are never resident.
const PACKING_BYTES: usize = 2 << 20;

/// The most threads that pack. Each holds a few MiB of the file at a time, and more would only wait for memory.
const PACKING_THREADS: usize = 8;

/// The formats of our own into which packing can quantize floats. Such a matrix cannot be unpacked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Integers {
    /// For [`Kernels::gemm_int16`].
    Int16,
    /// For [`Kernels::gemm_int8`].
    Int8,
}

impl Integers {
    /// The bytes of a value, and the columns that share a scale.
    fn sizes(self) -> (usize, usize) {
        if self == Self::Int16 { (2, INT16_GROUP) } else { (1, INT8_GROUP) }
    }
}

/// Which of those formats a device uses.
#[derive(Clone, Copy, Default)]
pub(crate) struct IntegerGemms {
    pub int16: bool,
    pub int8: bool,
}

/// Where a packed weight lies in the segment's arena.
#[derive(Clone, Copy)]
pub(crate) struct PackedMatrix {
    pub dtype: DType,
    /// What its floats become, if they are quantized as they are packed.
    pub integers: Option<Integers>,
    pub rows: usize,
    row_bytes: usize,
    /// Float rows are padded with zeros to a multiple of 32 values, as inputs are.
    padded_bytes: usize,
    start: usize,
    plane_stride: usize,
}

/// The weights of a linear layer: a packed matrix and an optional bias.
pub(crate) struct PackedLinear {
    pub matrix: PackedMatrix,
    /// See [`Weight::scale`].
    pub scale: f32,
    /// See [`Weight::column_order`].
    pub column_order: Option<Arc<[u32]>>,
    pub bias: Option<Arc<[f32]>>,
    pub loras: Vec<PackedLora>,
    /// Set if the matrix is in no arena, and must be streamed from this file.
    pub file: Option<Weight>,
}

impl PackedLinear {
    /// A layer with no bias, whose weight is packed as `matrix`.
    pub fn resident(weight: &Weight, matrix: PackedMatrix) -> Self {
        let column_order = weight.column_order().cloned();
        Self { matrix, scale: weight.scale(), column_order, bias: None, loras: Vec::new(), file: None }
    }

    /// Releases the pages of the file that streaming it has mapped, if it is one of the weights that are read that way.
    pub fn release(&self) {
        if let Some(file) = self.file.as_ref().filter(|file| file.is_column_major()) {
            file.release(0..file.rows());
        }
    }
}

/// The weights of one expert of a MoE layer.
pub(crate) struct PackedExpert {
    pub gate: Option<PackedLinear>,
    pub up: PackedLinear,
    pub down: PackedLinear,
}

impl PackedExpert {
    pub fn linears(&self) -> impl Iterator<Item = &PackedLinear> {
        self.gate.iter().chain([&self.up, &self.down])
    }
}

impl PackedMatrix {
    pub fn new(weight: &Weight, start: usize) -> Self {
        let dtype = weight.dtype();
        let rows = weight.rows();
        let row_bytes = weight.row_bytes();
        let padded_bytes = row_bytes.next_multiple_of(if dtype.is_float() { 32 * dtype.block_bytes() } else { 1 });
        Self {
            dtype,
            integers: None,
            rows,
            row_bytes,
            padded_bytes,
            start,
            plane_stride: plane_stride(rows, padded_bytes),
        }
    }

    /// The layout of one of an op's weights, at the start of an arena. A grouped GEMM has no kernel for [`Integers`].
    pub fn of_op(op: &Op, weight: &Weight, gemms: IntegerGemms) -> Self {
        let columns = weight.columns();
        let floats = weight.unquantized();
        let is_q8 = weight.dtype() == DType::Q8_0 && floats.dtype().is_float();
        let integers = match op {
            Op::Moe { .. } | Op::HeadLinear { .. } => return Self::new(weight, 0),
            _ if gemms.int16 && weight.dtype().is_float() => Integers::Int16,
            _ if gemms.int8 && is_q8 && columns.is_multiple_of(INT8_GROUP) => Integers::Int8,
            _ => return Self::new(weight, 0),
        };
        let (value_bytes, group) = integers.sizes();
        let padded_bytes =
            value_bytes * columns.next_multiple_of(32) + (4 * columns.div_ceil(group)).next_multiple_of(64);
        let plane_stride = plane_stride(weight.rows(), padded_bytes);
        Self { integers: Some(integers), padded_bytes, plane_stride, ..Self::new(&floats, 0) }
    }

    /// The weight as packing reads it. [`Integers`] are made from the floats in the file, so they are rounded only once.
    pub fn source(&self, weight: &Weight) -> Weight {
        if self.integers.is_some() { weight.unquantized() } else { weight.clone() }
    }

    pub fn input_format(&self, kernels: &dyn Kernels) -> InputFormat {
        match self.integers {
            Some(Integers::Int16) => InputFormat::Shorts,
            Some(Integers::Int8) => InputFormat::Int8Groups,
            None => kernels.input_format(self.dtype),
        }
    }

    /// The same matrix in another place.
    pub fn at(&self, start: usize) -> Self {
        Self { start, ..*self }
    }

    /// The layout of one of its panels alone, at the start of an arena.
    pub fn single_panel(&self) -> Self {
        Self { rows: PANEL_ROWS, start: 0, plane_stride: plane_stride(PANEL_ROWS, self.padded_bytes), ..*self }
    }

    pub fn rows_of(&self, panels: Range<usize>) -> Range<usize> {
        panels.start * PANEL_ROWS..self.rows.min(panels.end * PANEL_ROWS)
    }

    pub fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    /// Where the next matrix may start.
    pub fn end(&self) -> usize {
        self.start + PLANES * self.plane_stride
    }

    /// The part of the arena that holds one plane of a panel.
    fn part(&self, panel: usize, plane: usize) -> Range<usize> {
        let start = self.start + plane * self.plane_stride + panel * PLANE_ROWS * self.padded_bytes;
        start..start + PLANE_ROWS * self.padded_bytes
    }

    pub fn panel<'a>(&self, arena: &'a [u8], panel: usize) -> Panel<'a> {
        Panel::new(&arena[self.part(panel, 0).start..self.part(panel, PLANES - 1).end], self.plane_stride)
    }

    /// Restores one row to the file's layout, so that a tied embedding needs no second copy of the table. `bytes` must
    /// be at least [`Self::scratch_per_row`] long.
    pub fn unpack_row<'a>(&self, arena: &[u8], row: usize, bytes: &'a mut [u8]) -> &'a [u8] {
        let planes: [_; PLANES] = std::array::from_fn(|plane| &arena[self.part(row / PANEL_ROWS, plane)]);
        for (range, width) in fields(self.dtype, self.padded_bytes) {
            for at in range.step_by(width) {
                let (plane, offset) = place(self.dtype.is_float(), row % PANEL_ROWS, at, width);
                bytes[at..at + width].copy_from_slice(&planes[plane][offset..offset + width]);
            }
        }
        split_codes::restore(self.dtype, 1, &mut bytes[..self.row_bytes]);
        &bytes[..self.row_bytes]
    }

    /// The scratch bytes that it takes to pack or restore a row.
    pub fn scratch_per_row(&self) -> usize {
        if self.integers.is_some() { self.padded_bytes + self.row_bytes.next_multiple_of(4) } else { self.padded_bytes }
    }

    /// The planes of a [single panel](Self::single_panel).
    pub fn planes<'a>(&self, arena: &'a mut [u8]) -> [&'a mut [u8]; PLANES] {
        let mut planes = arena.chunks_mut(self.plane_stride).map(|plane| &mut plane[self.part(0, 0)]);
        std::array::from_fn(|_| planes.next().unwrap_or_default())
    }

    /// # Safety
    /// No other thread may be using this panel of the arena while the result is in use.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn shared_planes<'a>(&self, arena: &'a SharedSlice<u8>, panel: usize) -> [&'a mut [u8]; PLANES] {
        // SAFETY: planes do not overlap, and the caller has the panel to itself.
        std::array::from_fn(|plane| unsafe { arena.part(self.part(panel, plane)) })
    }

    /// Fills the planes of a panel from its rows. `scratch` must hold [`PLANE_ROWS`] rows.
    pub fn pack_panel(
        &self,
        kernels: &dyn Kernels,
        source: RowSlice,
        panel: usize,
        mut planes: [&mut [u8]; PLANES],
        scratch: &mut [u8],
    ) {
        if let Some(integers) = self.integers {
            return self.quantize_panel(kernels, integers, source, panel, planes, scratch);
        }
        for lane in (0..PANEL_ROWS).step_by(PLANE_ROWS) {
            let rows = self.padded_rows(source, panel * PANEL_ROWS + lane, scratch);
            let plane = lane / PLANE_ROWS;
            macro_rules! by_type {
                ($($name:ident)+) => {
                    match self.dtype {
                        DType::F16 => pack_floats::<2>(&rows, lane, &mut planes),
                        DType::F32 | DType::BF16 => pack_floats::<4>(&rows, lane, &mut planes),
                        // Streaming does this for every token, so common types get code in which all offsets are constants.
                        $(DType::$name => pack_blocks(|| DType::$name, &rows, planes[plane]),)+
                        dtype => pack_blocks(|| dtype, &rows, planes[plane]),
                    }
                };
            }
            by_type!(Q8_0 Q4_0 Q5_0 Q4_K Q5_K Q6_K IQ4_XS MXFP4);
        }
        for plane in planes {
            split_codes::rearrange(self.dtype, PLANE_ROWS, plane);
        }
    }

    /// As [`Self::pack_panel`], for floats that become `integers`.
    fn quantize_panel(
        &self,
        kernels: &dyn Kernels,
        integers: Integers,
        source: RowSlice,
        panel: usize,
        mut planes: [&mut [u8]; PLANES],
        scratch: &mut [u8],
    ) {
        let float_bytes = self.dtype.block_bytes();
        let (value_bytes, group_len) = integers.sizes();
        let (quantized, converted) = scratch.split_at_mut(PLANE_ROWS * self.padded_bytes);
        let mut floats = [0.0; INT16_GROUP];
        for lane in (0..PANEL_ROWS).step_by(PLANE_ROWS) {
            quantized.fill(0);
            for (row, target) in (panel * PANEL_ROWS + lane..self.rows).zip(quantized.chunks_mut(self.padded_bytes)) {
                let (values, scales) =
                    target.split_at_mut(value_bytes * (self.row_bytes / float_bytes).next_multiple_of(32));
                let groups = source.row(row, converted).chunks(group_len * float_bytes);
                let targets = values.chunks_mut(value_bytes * group_len).zip(scales.as_chunks_mut().0);
                for (group, (values, scale)) in groups.zip(targets) {
                    let floats = &mut floats[..group.len() / float_bytes];
                    self.dtype.dequantize(group, floats);
                    let found = match integers {
                        Integers::Int16 => {
                            kernels.quantize_head(HeadRole::Key, false, floats, bytemuck::cast_slice_mut(values))
                        }
                        Integers::Int8 => kernels.quantize_int8_weights(&floats.as_chunks().0[0], values),
                    };
                    *scale = found.to_le_bytes();
                }
            }
            let rows = std::array::from_fn(|index| &quantized[index * self.padded_bytes..][..self.padded_bytes]);
            pack_floats::<4>(&rows, lane, &mut planes);
        }
    }

    /// Eight rows from `first` on, with zeros past the end of a row or of the matrix.
    fn padded_rows<'a>(&self, source: RowSlice<'a>, first: usize, scratch: &'a mut [u8]) -> [&'a [u8]; PLANE_ROWS] {
        let count = self.rows.saturating_sub(first).min(PLANE_ROWS);
        let is_whole = count == PLANE_ROWS && self.padded_bytes == self.row_bytes;
        if is_whole && !source.converts() {
            return std::array::from_fn(|index| source.row(first + index, &mut []));
        }
        let scratch = &mut scratch[..PLANE_ROWS * self.padded_bytes];
        if is_whole {
            source.copy_rows(first..first + PLANE_ROWS, scratch);
        } else {
            scratch.fill(0);
            for (row, padded) in (first..first + count).zip(scratch.chunks_mut(self.padded_bytes)) {
                source.copy_rows(row..row + 1, padded);
            }
        }
        std::array::from_fn(|index| &scratch[index * self.padded_bytes..][..self.padded_bytes])
    }
}

/// Packs whole matrices into an arena of `len` bytes.
pub(crate) fn pack(
    kernels: &dyn Kernels,
    threads: usize,
    matrices: &[(&Weight, PackedMatrix)],
    len: usize,
) -> Result<Buffer<u8>> {
    let mut tasks = Vec::new();
    for (weight, matrix) in matrices {
        let step = PACKING_BYTES.div_ceil(PANEL_ROWS * matrix.row_bytes);
        let runs = (0..matrix.panels()).step_by(step).map(|first| first..matrix.panels().min(first + step));
        tasks.extend(runs.map(|panels| (weight, matrix, panels)));
    }
    let scratch = matrices.iter().map(|(_, matrix)| PLANE_ROWS * matrix.scratch_per_row() / 4).max().unwrap_or(0);
    let mut arena = Buffer::dense(len)?;
    let shared = SharedSlice::new(&mut arena);
    // This uses a temporary pool, so that its large scratch memory is freed afterwards.
    let workers = Arc::new(Workers::new(threads.min(PACKING_THREADS)));
    ThreadPool::new(workers, scratch)?.run("packing", tasks.len(), |task, scratch| {
        let (weight, matrix, panels) = &tasks[task];
        let weight = matrix.source(weight);
        for panel in panels.clone() {
            // SAFETY: each panel of each matrix has its own part of the arena, and belongs to one task.
            let planes = unsafe { matrix.shared_planes(&shared, panel) };
            matrix.pack_panel(kernels, weight.mapped(), panel, planes, bytemuck::cast_slice_mut(scratch));
        }
        weight.release(matrix.rows_of(panels.clone()));
    });
    Ok(arena)
}

fn plane_stride(rows: usize, padded_bytes: usize) -> usize {
    let plane_len = rows.div_ceil(PANEL_ROWS) * PLANE_ROWS * padded_bytes;
    // A gap would hide a read past the last panel from AddressSanitizer.
    if cfg!(sanitized) { plane_len } else { plane_len.next_multiple_of(4096) + PLANE_GAP }
}

/// Where packing puts the field at byte `at` of row `lane`: its plane, and its offset in that plane's part of the
/// panel.
#[inline(always)]
fn place(is_float: bool, lane: usize, at: usize, width: usize) -> (usize, usize) {
    if is_float {
        (at / width % PLANES, (at / width / PLANES * PANEL_ROWS + lane) * width)
    } else {
        (lane / PLANE_ROWS, at * PLANE_ROWS + lane % PLANE_ROWS * width)
    }
}

/// Describes a block as runs of equally wide fields, each given as its length and the width of its fields, in bytes.
///
/// Codes move four bytes at a time, as the 8-bit dot product takes them. Scales move one at a time. BF16 moves in
/// pairs, which some CPUs multiply directly.
#[inline(always)]
const fn runs(dtype: DType) -> [(usize, usize); 3] {
    const WHOLE_ROW: usize = usize::MAX / 2;
    const NONE: (usize, usize) = (0, 1);
    match dtype {
        DType::F32 | DType::BF16 => [(WHOLE_ROW, 4), NONE, NONE],
        DType::F16 => [(WHOLE_ROW, 2), NONE, NONE],
        DType::Q8_0 | DType::Q4_0 | DType::Q5_0 | DType::Q1_0 | DType::Q2_0 | DType::IQ4_NL | DType::NVFP4 => {
            [(2, 2), (dtype.block_bytes() - 2, 4), NONE]
        }
        DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S | DType::IQ3_XXS | DType::IQ3_S => {
            [(2, 2), (dtype.block_bytes() - 2, 4), NONE]
        }
        DType::Q4_1 | DType::Q5_1 | DType::Q4_K | DType::Q5_K | DType::IQ4_XS => {
            [(4, 2), (dtype.block_bytes() - 4, 4), NONE]
        }
        DType::Q3_K | DType::TQ1_0 | DType::TQ2_0 => [(dtype.block_bytes() - 2, 4), (2, 2), NONE],
        DType::Q2_K => [(80, 4), (4, 2), NONE],
        DType::Q6_K => [(192, 4), (16, 1), (2, 2)],
        DType::MXFP4 => [(1, 1), (16, 4), NONE],
        DType::IQ1_S => [(2, 2), (32, 4), (16, 2)],
        DType::IQ1_M => [(32, 4), (24, 2), NONE],
        DType::Affine(affine) => {
            let scale = affine.scale.bytes();
            [(affine.code_bytes(), 4), (scale, scale), (affine.offset_bytes(), affine.offset_bytes())]
        }
        DType::F8 { group_len } => [(group_len, 2), (4, 4), NONE],
    }
}

/// The [`runs`] in a row, each with the width of its fields.
fn fields(dtype: DType, row_bytes: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    runs(dtype).into_iter().cycle().scan(0, move |at: &mut usize, (len, width)| {
        let start = std::mem::replace(at, *at + len);
        (start < row_bytes).then(|| (start..row_bytes.min(start + len), width))
    })
}

/// Moves eight rows of blocks into their plane. The type comes from a closure, so that each caller gets its own code.
fn pack_blocks(dtype: impl Fn() -> DType, rows: &[&[u8]; PLANE_ROWS], plane: &mut [u8]) {
    let len = dtype().block_bytes();
    let count = plane.len() / (PLANE_ROWS * len);
    let rows = rows.map(|row| &row[..count * len]);
    for (index, target) in plane.chunks_exact_mut(PLANE_ROWS * len).enumerate() {
        let blocks = std::array::from_fn(|row| &rows[row][index * len..][..len]);
        let [first, second, third] = runs(dtype());
        let start = pack_run(&blocks, 0, first, target);
        let start = pack_run(&blocks, start, second, target);
        pack_run(&blocks, start, third, target);
    }
}

/// Moves one of the [`runs`] of eight blocks. Returns where the next starts.
#[inline(always)]
fn pack_run(blocks: &[&[u8]; PLANE_ROWS], start: usize, (len, width): (usize, usize), target: &mut [u8]) -> usize {
    let mut put = |row: usize, at: usize, width: usize, bytes: &[u8]| {
        target[place(false, row, at, width).1..][..bytes.len()].copy_from_slice(bytes);
    };
    match width {
        1 => transpose::<1>(blocks, start..start + len, |row, at, bytes| put(row, at, 1, bytes)),
        2 => transpose::<2>(blocks, start..start + len, |row, at, bytes| put(row, at, 2, bytes)),
        _ => transpose::<4>(blocks, start..start + len, |row, at, bytes| put(row, at, 4, bytes)),
    }
    start + len
}

/// Moves the eight float rows from `lane` on into every plane.
fn pack_floats<const WIDTH: usize>(rows: &[&[u8]; PLANE_ROWS], lane: usize, planes: &mut [&mut [u8]; PLANES]) {
    /// The bytes of a row that move at a time. Rows are padded to a multiple of it.
    const LEN: usize = 64;
    let count = rows[0].len() / LEN;
    let lane = lane % PANEL_ROWS / PLANE_ROWS * PLANE_ROWS;
    let rows = rows.map(|row| &row.as_chunks::<LEN>().0[..count]);
    let mut planes = planes.each_mut().map(|plane| &mut plane.as_chunks_mut::<{ LEN * PLANE_ROWS }>().0[..count]);
    for index in 0..count {
        let targets = planes.each_mut().map(|plane| &mut plane[index]);
        transpose::<WIDTH>(&std::array::from_fn(|row| &rows[row][index][..]), 0..LEN, |row, at, bytes| {
            let (plane, offset) = place(true, lane + row, at, WIDTH);
            targets[plane][offset..][..bytes.len()].copy_from_slice(bytes);
        });
    }
}

/// Transposes a run of fields of eight rows, 16 bytes of each at a time where it can.
///
/// `put(row, at, bytes)` receives the field at offset `at` of `row`, followed by the same field of the next few rows.
#[inline(always)]
fn transpose<const WIDTH: usize>(
    rows: &[&[u8]; PLANE_ROWS],
    fields: Range<usize>,
    mut put: impl FnMut(usize, usize, &[u8]),
) {
    let pieces = if WIDTH > 1 { fields.len() / 16 } else { 0 };
    for start in (0..pieces).map(|piece| fields.start + 16 * piece) {
        let piece = |row: usize| &rows[row][start..start + 16];
        if WIDTH == 2 {
            let fields = u16x8::transpose(std::array::from_fn(|row| bytemuck::pod_read_unaligned(piece(row))));
            (0..8).for_each(|field| put(0, start + 2 * field, bytemuck::bytes_of(&fields[field])));
        } else {
            for first in [0, 4] {
                let fields =
                    u32x4::transpose(std::array::from_fn(|row| bytemuck::pod_read_unaligned(piece(first + row))));
                (0..4).for_each(|field| put(first, start + 4 * field, bytemuck::bytes_of(&fields[field])));
            }
        }
    }
    for start in (16 * pieces / WIDTH..fields.len() / WIDTH).map(|field| fields.start + WIDTH * field) {
        let fields: [[u8; WIDTH]; PLANE_ROWS] =
            std::array::from_fn(|row| std::array::from_fn(|byte| rows[row][start..start + WIDTH][byte]));
        put(0, start, fields.as_flattened());
    }
}
