//! Spreads over the threads the work of putting an op's input in the forms that its weights take.

use std::ops::Range;

use tokenmill_core::{DType, Result};

use super::matmul::ROW_STEP;
use crate::{
    kernels::{GemmInput, InputFormat, InputLayout, Kernels, Q8Block, SharedSlice},
    runtime::{buffer::Buffer, pool::ThreadPool},
};

/// The memory for each form. Only those that a model uses become resident.
pub(crate) struct InputBuffers {
    floats: Buffer<f32>,
    pairs: Buffer<f32>,
    blocks: Buffer<Q8Block>,
}

/// The forms that one input is put in.
struct Forms<'a> {
    kernels: &'a dyn Kernels,
    /// Each with the words that it takes for a block of values.
    words: [Option<(InputFormat, usize, SharedSlice<'a, f32>)>; 2],
    blocks: Option<SharedSlice<'a, Q8Block>>,
    layout: InputLayout,
}

/// Several inputs that lie one after another, each of which is multiplied in one piece.
pub(crate) struct GroupedInputs<'a>(GemmInput<'a>);

impl InputBuffers {
    /// `len` is the most values in an input, with each row padded to a multiple of 32.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { floats: Buffer::new(len)?, pairs: Buffer::new(len / 2)?, blocks: Buffer::new(len / 32)? })
    }

    /// The most memory that such inputs take for weights of these types.
    pub fn bytes(kernels: &dyn Kernels, len: usize, dtypes: impl Iterator<Item = DType>) -> usize {
        let mut each = [0; 3];
        dtypes.for_each(|dtype| match kernels.input_format(dtype) {
            InputFormat::Floats => each[0] = 4 * len,
            InputFormat::Pairs => each[1] = 2 * len,
            InputFormat::Blocks { .. } => each[2] = len / 32 * size_of::<Q8Block>(),
        });
        each.iter().sum()
    }

    fn forms<'a>(
        &'a mut self,
        kernels: &'a dyn Kernels,
        [rows, columns]: [usize; 2],
        dtypes: impl Iterator<Item = DType> + Clone,
    ) -> Forms<'a> {
        let needs = |format: InputFormat| dtypes.clone().any(|dtype| kernels.input_format(dtype) == format);
        let bounded_pairs = needs(InputFormat::Blocks { bounded_pairs: true });
        let words = [(InputFormat::Floats, 32, &mut self.floats), (InputFormat::Pairs, 16, &mut self.pairs)];
        let has_blocks = bounded_pairs || needs(InputFormat::Blocks { bounded_pairs: false });
        Forms {
            kernels,
            words: words.map(|(format, len, words)| needs(format).then(|| (format, len, SharedSlice::new(words)))),
            blocks: has_blocks.then(|| SharedSlice::new(&mut self.blocks)),
            layout: InputLayout { rows, columns, tile_rows: kernels.tile_rows(), bounded_pairs },
        }
    }

    fn laid_out(&self, layout: InputLayout) -> GemmInput<'_> {
        GemmInput { floats: &self.floats, pairs: &self.pairs, blocks: &self.blocks, layout }
    }

    pub fn prepare(
        &mut self,
        kernels: &dyn Kernels,
        pool: &mut ThreadPool,
        values: &[f32],
        columns: usize,
        dtypes: impl Iterator<Item = DType> + Clone,
    ) -> GemmInput<'_> {
        let rows = values.len() / columns;
        let forms = self.forms(kernels, [rows, columns], dtypes);
        let layout = if rows <= ROW_STEP { in_one_task(forms.layout, rows) } else { forms.layout };
        let task_rows = if forms.words.iter().any(Option::is_some) { ROW_STEP } else { layout.tile_rows };
        // SAFETY: each task has different whole tiles.
        pool.run(rows.div_ceil(task_rows), |task, _| unsafe {
            forms.fill(0, values, layout, task * task_rows..rows.min((task + 1) * task_rows));
        });
        self.laid_out(layout)
    }

    /// The groups are consecutive runs of rows. `values` is asked once for each.
    pub fn prepare_groups<'v>(
        &mut self,
        kernels: &dyn Kernels,
        pool: &mut ThreadPool,
        groups: &[Range<usize>],
        columns: usize,
        dtypes: &[DType],
        values: impl Fn(Range<usize>) -> &'v [f32] + Sync,
    ) -> GroupedInputs<'_> {
        assert!(groups.windows(2).all(|pair| pair[0].end <= pair[1].start));
        let forms = self.forms(kernels, [0, columns], dtypes.iter().copied());
        let layout = forms.layout;
        pool.run(groups.len(), |task, _| {
            let rows = &groups[task];
            // SAFETY: groups do not overlap, as asserted, and each task has a different one.
            unsafe { forms.fill(rows.start, values(rows.clone()), in_one_task(layout, rows.len()), 0..rows.len()) };
        });
        GroupedInputs(self.laid_out(layout))
    }
}

/// Rows that are all in one task are shared evenly among tiles, since a short last tile is slow.
fn in_one_task(layout: InputLayout, rows: usize) -> InputLayout {
    InputLayout { rows, tile_rows: rows.div_ceil(rows.div_ceil(layout.tile_rows)), ..layout }
}

impl Forms<'_> {
    /// Fills some rows of an input that comes after `earlier` rows of others.
    ///
    /// # Safety
    /// The rows must be whole tiles that no other thread is using.
    unsafe fn fill(&self, earlier: usize, values: &[f32], layout: InputLayout, rows: Range<usize>) {
        let start = earlier * layout.columns.div_ceil(32);
        for (format, len, words) in self.words.iter().flatten() {
            // SAFETY: the caller's promise is the one that is needed.
            unsafe { self.kernels.interleave(*format, values, layout, rows.clone(), &words.after(start * len)) };
        }
        if let Some(blocks) = &self.blocks {
            // SAFETY: as above.
            unsafe { self.kernels.quantize(values, layout, rows, &blocks.after(start)) };
        }
    }
}

impl<'a> GroupedInputs<'a> {
    pub fn of(&self, rows: &Range<usize>) -> GemmInput<'a> {
        let GemmInput { floats, pairs, blocks, layout } = self.0;
        let (start, layout) = (rows.start * layout.columns.div_ceil(32), in_one_task(layout, rows.len()));
        GemmInput { floats: &floats[32 * start..], pairs: &pairs[16 * start..], blocks: &blocks[start..], layout }
    }
}
