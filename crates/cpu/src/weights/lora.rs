//! Packs the weights of LoRA adapters, in slices of [`LORA_RANK`], into an arena of their own. They are always resident.

use half::f16;
use tokenmill_core::{LinearWeights, Lora, Result};

use crate::{
    kernels::{LORA_RANK, PANEL_ROWS},
    runtime::buffer::Buffer,
};

/// A slice of one adapter's update of a linear layer.
#[derive(Clone, Copy)]
pub(crate) struct PackedLora {
    /// The adapter's index.
    pub adapter: usize,
    pub scale: f32,
    /// Its index among the slices of its op, which says where its shrunk inputs are kept.
    pub index: usize,
    /// Where it starts in the arena.
    start: usize,
    columns: usize,
}

impl PackedLora {
    /// The transpose of its rows of A.
    pub fn a<'a>(&self, arena: &'a [f16]) -> &'a [[f16; LORA_RANK]] {
        &arena[self.start..].as_chunks().0[..self.columns]
    }

    /// The transpose of its columns of B, for one panel of outputs.
    pub fn b<'a>(&self, arena: &'a [f16], panel: usize) -> &'a [[f16; PANEL_ROWS]] {
        &arena[self.b_start() + panel * PANEL_ROWS * LORA_RANK..].as_chunks().0[..LORA_RANK]
    }

    /// B starts on a cache line, as A does.
    fn b_start(&self) -> usize {
        self.start + self.columns.next_multiple_of(2) * LORA_RANK
    }
}

/// Gives each slice its place in the arena, and later fills that.
#[derive(Default)]
pub(crate) struct LoraLayout {
    /// Each slice, with the update that it is cut from and its first row of A.
    slices: Vec<(PackedLora, Lora, usize)>,
    len: usize,
    /// The slices that the current op has so far.
    op_slices: usize,
    /// The most slices in any op.
    pub most_slices: usize,
}

impl LoraLayout {
    /// The layers that are placed from now on share an input.
    pub fn start_op(&mut self) {
        self.op_slices = 0;
    }

    /// Makes room for the updates of one layer.
    pub fn place(&mut self, linear: &LinearWeights) -> Vec<PackedLora> {
        let mut placed = Vec::new();
        for lora in &linear.loras {
            // A takes the input in the order in which the layer's own weight does.
            let lora = match linear.weight.column_order() {
                Some(order) => lora.select_columns(order.iter().map(|&column| column as usize)),
                None => lora.clone(),
            };
            for first in (0..lora.rank).step_by(LORA_RANK) {
                let Lora { adapter, scale, .. } = lora;
                let slice =
                    PackedLora { adapter, scale, index: self.op_slices, start: self.len, columns: lora.columns() };
                self.len = slice.b_start() + lora.rows().next_multiple_of(PANEL_ROWS) * LORA_RANK;
                self.op_slices += 1;
                self.slices.push((slice, lora.clone(), first));
                placed.push(slice);
            }
        }
        self.most_slices = self.most_slices.max(self.op_slices);
        placed
    }

    /// The size of the arena.
    pub fn bytes(&self) -> usize {
        self.len * size_of::<f16>()
    }

    /// Allocates the arena, and fills it.
    pub fn pack(&self) -> Result<Buffer<f16>> {
        let mut arena = Buffer::dense(self.len)?;
        let values = &mut arena[..];
        for (slice, lora, first) in &self.slices {
            let ranks = *first..lora.rank.min(first + LORA_RANK);
            for (rank, row) in lora.a.chunks(slice.columns).skip(ranks.start).take(ranks.len()).enumerate() {
                for (column, &value) in row.iter().enumerate() {
                    values[slice.start + column * LORA_RANK + rank] = value;
                }
            }
            for (output, row) in lora.b.chunks(lora.rank).enumerate() {
                let panel_start = slice.b_start() + output / PANEL_ROWS * PANEL_ROWS * LORA_RANK;
                for (rank, &value) in row[ranks.clone()].iter().enumerate() {
                    values[panel_start + rank * PANEL_ROWS + output % PANEL_ROWS] = value;
                }
            }
        }
        Ok(arena)
    }
}
