//! Spreads over the threads the work of putting an op's input in the forms that its weights take.

use tokenmill_core::{DType, Result};

use crate::{
    buffer::{Buffer, Shared},
    kernels::{Block, Form, Input, Kernels, Layout},
    linear::ROW_STEP,
    pool::Pool,
};

/// The memory for each form. Only those that a model uses become resident.
pub(crate) struct Inputs {
    floats: Buffer<f32>,
    pairs: Buffer<f32>,
    blocks: Buffer<Block>,
}

impl Inputs {
    /// `len` is the most values in an input, with each row padded to a multiple of 32.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { floats: Buffer::new(len)?, pairs: Buffer::new(len / 2)?, blocks: Buffer::new(len / 32)? })
    }

    pub fn prepare(
        &mut self,
        kernels: &dyn Kernels,
        pool: &mut Pool,
        values: &[f32],
        columns: usize,
        dtypes: impl Iterator<Item = DType> + Clone,
    ) -> Input<'_> {
        let needs = |form: Form| dtypes.clone().any(|dtype| kernels.form_for(dtype) == form);
        let (rows, bounded_pairs) = (values.len() / columns, needs(Form::Blocks { bounded_pairs: true }));
        // A few rows are shared evenly, since a short last tile is slow. They are all in one task.
        let tallest = kernels.tile_rows();
        let tile_rows = if rows <= ROW_STEP { rows.div_ceil(rows.div_ceil(tallest)) } else { tallest };
        let layout = Layout { rows, columns, tile_rows, bounded_pairs };

        let words = [(Form::Floats, &mut self.floats), (Form::Pairs, &mut self.pairs)];
        let words = words.map(|(form, words)| needs(form).then(|| (form, Shared::new(words))));
        let blocks = bounded_pairs || needs(Form::Blocks { bounded_pairs: false });
        let blocks = blocks.then(|| Shared::new(&mut self.blocks));
        let task_rows = if words.iter().any(Option::is_some) { ROW_STEP } else { tile_rows };
        pool.run(rows.div_ceil(task_rows), |task, _| {
            let rows = task * task_rows..rows.min((task + 1) * task_rows);
            for (form, words) in words.iter().flatten() {
                // SAFETY: each task has different whole tiles.
                unsafe { kernels.interleave(*form, values, layout, rows.clone(), words) };
            }
            if let Some(blocks) = &blocks {
                // SAFETY: as above.
                unsafe { kernels.quantize(values, layout, rows, blocks) };
            }
        });
        Input { floats: &self.floats, pairs: &self.pairs, blocks: &self.blocks, layout }
    }
}
