//! Prepares the input of a matmul in parallel: interleaves it for float weights, and quantizes it for quantized ones.

use std::ops::Range;

use tokenmill_core::{DType, Result};

use super::matmul::ROW_STEP;
use crate::{
    kernels::{
        GemmInput, INT8_GROUP, InputBound, InputFormat, InputLayout, InputPart, Int8Group, Kernels, Q8Block,
        SharedSlice,
    },
    runtime::{
        buffer::Buffer,
        pool::{MIN_TASK_FLOATS, ThreadPool},
    },
};

/// The memory for each [`InputFormat`]. Only the formats that a model uses become resident.
pub(crate) struct InputBuffers {
    floats: Buffer<f32>,
    pairs: Buffer<f32>,
    shorts: Buffer<f32>,
    short_scales: Buffer<f32>,
    int8_groups: Buffer<Int8Group>,
    blocks: Buffer<Q8Block>,
}

/// The buffers into which threads write one input. A format that none of its weights takes has none.
struct InputWriter<'a> {
    kernels: &'a dyn Kernels,
    floats: Option<SharedSlice<'a, f32>>,
    pairs: Option<SharedSlice<'a, f32>>,
    /// The words, and their scales.
    shorts: Option<[SharedSlice<'a, f32>; 2]>,
    int8_groups: Option<SharedSlice<'a, Int8Group>>,
    blocks: Option<SharedSlice<'a, Q8Block>>,
    layout: InputLayout,
}

/// The inputs of a grouped GEMM, one after another. Each group is multiplied in one piece.
pub(crate) struct GroupedInputs<'a>(GemmInput<'a>);

impl InputBuffers {
    /// `len` is the most values in an input, with each row padded to a multiple of 32.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self {
            floats: Buffer::new(len)?,
            pairs: Buffer::new(len / 2)?,
            shorts: Buffer::new(len / 2)?,
            short_scales: Buffer::new(len / 32)?,
            int8_groups: Buffer::new(len / INT8_GROUP)?,
            blocks: Buffer::new(len / 32)?,
        })
    }

    /// The most memory that such inputs take in these formats.
    pub fn bytes(len: usize, formats: impl Iterator<Item = InputFormat>) -> usize {
        let mut floats = 0;
        let mut pairs = 0;
        let mut groups = 0;
        let mut blocks = 0;
        for format in formats {
            match format {
                InputFormat::Floats => floats = 4 * len,
                InputFormat::Pairs | InputFormat::Shorts => pairs = 2 * len,
                InputFormat::Int8Groups => groups = len / INT8_GROUP * size_of::<Int8Group>(),
                InputFormat::Blocks(_) => blocks = len / 32 * size_of::<Q8Block>(),
            }
        }
        floats + pairs + groups + blocks
    }

    fn writer<'a>(
        &'a mut self,
        kernels: &'a dyn Kernels,
        rows: usize,
        columns: usize,
        formats: impl Iterator<Item = InputFormat> + Clone,
    ) -> InputWriter<'a> {
        let needs = |format: InputFormat| formats.clone().any(|needed| needed == format);
        let bound_of = |format| match format {
            InputFormat::Blocks(bound) => Some(bound),
            _ => None,
        };
        let bound = formats.clone().filter_map(bound_of).max();
        InputWriter {
            kernels,
            floats: needs(InputFormat::Floats).then(|| SharedSlice::new(&mut self.floats)),
            pairs: needs(InputFormat::Pairs).then(|| SharedSlice::new(&mut self.pairs)),
            shorts: needs(InputFormat::Shorts)
                .then(|| [&mut self.shorts, &mut self.short_scales].map(|buffer| SharedSlice::new(buffer))),
            int8_groups: needs(InputFormat::Int8Groups).then(|| SharedSlice::new(&mut self.int8_groups)),
            blocks: bound.is_some().then(|| SharedSlice::new(&mut self.blocks)),
            layout: InputLayout {
                rows,
                columns,
                tile_rows: kernels.tile_rows(),
                bound: bound.unwrap_or(InputBound::Values),
            },
        }
    }

    fn as_input(&self, layout: InputLayout) -> GemmInput<'_> {
        GemmInput {
            floats: &self.floats,
            pairs: &self.pairs,
            shorts: &self.shorts,
            short_scales: &self.short_scales,
            int8_groups: &self.int8_groups,
            blocks: &self.blocks,
            layout,
        }
    }

    /// Puts rows of `columns` values in each of these formats.
    pub fn prepare(
        &mut self,
        kernels: &dyn Kernels,
        pool: &mut ThreadPool,
        values: &[f32],
        columns: usize,
        formats: impl Iterator<Item = InputFormat> + Clone,
    ) -> GemmInput<'_> {
        let rows = values.len() / columns;
        let writer = self.writer(kernels, rows, columns, formats);
        let layout = if rows <= ROW_STEP { in_one_task(writer.layout, rows) } else { writer.layout.with_rows(rows) };
        let is_interleaved = writer.floats.is_some() || writer.pairs.is_some() || writer.shorts.is_some();
        let task_rows = if is_interleaved { ROW_STEP } else { layout.tile_rows };
        let row_parts = rows.div_ceil(task_rows);
        let chunks = layout.chunks();
        let worthwhile_parts = (task_rows.min(rows) * columns / MIN_TASK_FLOATS).clamp(1, chunks);
        let parts = pool.parts_wanted(row_parts).min(worthwhile_parts);
        pool.run("input", row_parts * parts, |task, _| {
            let first = task / parts * task_rows;
            let part = InputPart {
                rows: first..rows.min(first + task_rows),
                chunks: task % parts * chunks / parts..(task % parts + 1) * chunks / parts,
            };
            // SAFETY: each task has different whole tiles or different chunks.
            unsafe { writer.fill(0, values, layout, part) };
        });
        self.as_input(layout)
    }

    /// As [`Self::prepare`], for a grouped GEMM. The groups are consecutive runs of rows, and `values` is called once
    /// with the index of each.
    pub fn prepare_groups<'v>(
        &mut self,
        kernels: &dyn Kernels,
        pool: &mut ThreadPool,
        groups: &[Range<usize>],
        columns: usize,
        dtypes: &[DType],
        values: impl Fn(usize) -> &'v [f32] + Sync,
    ) -> GroupedInputs<'_> {
        assert!(groups.windows(2).all(|pair| pair[0].end <= pair[1].start));
        let writer = self.writer(kernels, 0, columns, dtypes.iter().map(|&dtype| kernels.input_format(dtype)));
        let layout = writer.layout;
        pool.run("input", groups.len(), |task, _| {
            let rows = &groups[task];
            let whole = InputPart { rows: 0..rows.len(), chunks: 0..layout.chunks() };
            // SAFETY: groups do not overlap, as asserted, and each task has a different one.
            unsafe { writer.fill(rows.start, values(task), in_one_task(layout, rows.len()), whole) };
        });
        GroupedInputs(self.as_input(layout))
    }
}

/// The layout for rows that are all multiplied in one task. They are shared evenly among the tiles, since a short last
/// tile is slow.
fn in_one_task(layout: InputLayout, rows: usize) -> InputLayout {
    let layout = layout.with_rows(rows);
    InputLayout { tile_rows: rows.div_ceil(rows.div_ceil(layout.tile_rows)), ..layout }
}

impl InputWriter<'_> {
    /// Writes a part of an input that starts after `earlier` rows of other groups.
    ///
    /// # Safety
    /// No other thread may be using this part.
    unsafe fn fill(&self, earlier: usize, values: &[f32], layout: InputLayout, part: InputPart) {
        let start = earlier * layout.columns.div_ceil(32);
        if let Some(floats) = &self.floats {
            // SAFETY: the caller has this part to itself.
            unsafe {
                self.kernels.interleave(InputFormat::Floats, values, layout, part.clone(), &floats.after(32 * start))
            };
        }
        if let Some(pairs) = &self.pairs {
            // SAFETY: as above.
            unsafe {
                self.kernels.interleave(InputFormat::Pairs, values, layout, part.clone(), &pairs.after(16 * start))
            };
        }
        // A grouped GEMM has no weights that take the next two.
        if let Some([words, scales]) = &self.shorts {
            // SAFETY: as above.
            unsafe { self.kernels.quantize_int16(values, layout, part.clone(), words, scales) };
        }
        if let Some(groups) = &self.int8_groups {
            // SAFETY: as above.
            unsafe { self.kernels.quantize_int8(values, layout, part.clone(), groups) };
        }
        if let Some(blocks) = &self.blocks {
            // SAFETY: as above.
            unsafe { self.kernels.quantize(values, layout, part, &blocks.after(start)) };
        }
    }
}

impl<'a> GroupedInputs<'a> {
    /// The input of the group that has these rows.
    pub fn of(&self, rows: &Range<usize>) -> GemmInput<'a> {
        let GemmInput { floats, pairs, blocks, layout, .. } = self.0;
        let start = rows.start * layout.columns.div_ceil(32);
        let layout = in_one_task(layout, rows.len());
        GemmInput {
            floats: &floats[32 * start..],
            pairs: &pairs[16 * start..],
            blocks: &blocks[start..],
            layout,
            ..self.0
        }
    }
}
