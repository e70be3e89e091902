//! A palettized tensor: indices into lookup tables (LUTs). It stays compressed, as its file has it.

use half::f16;
use tokenmill_core::{Bytes, Result, ensure};
use tokenmill_cpu::Palettized;

use super::ops::axis_of;
use crate::{
    tensor::{Tensor, zeros},
    view::{Dims, checked_count},
};

pub(super) struct Palette {
    /// The shape of the decompressed values.
    pub shape: Dims,
    indices: Bytes,
    index_shape: Dims,
    bits: usize,
    /// The lookup tables, as dense floats. The shape is the number of palettes along each axis, then the entries per
    /// palette, then the values per entry.
    lut: Tensor,
    /// The axis along which an entry of several values lies.
    vector_axis: usize,
}

/// The field at `index` in a stream of `bits`-wide fields.
pub(super) fn field(bytes: &[u8], bits: usize, index: usize) -> usize {
    let byte = index * bits / 8;
    let shift = index * bits % 8;
    usize::from(u16::from_le_bytes([bytes[byte], bytes.get(byte + 1).copied().unwrap_or(0)])) >> shift
        & ((1 << bits) - 1)
}

impl Palette {
    pub fn new(indices: Bytes, index_shape: &[usize], lut: &Tensor, vector_axis: i32) -> Result<Self> {
        let rank = index_shape.len();
        let count = checked_count(index_shape)?;
        let fits = lut.rank() == rank + 2
            && count > 0
            && lut.count() > 0
            && index_shape.iter().zip(lut.shape()).all(|(len, palettes)| len % palettes == 0)
            && matches!(lut.shape()[rank], 2 | 4 | 8 | 16 | 32 | 64 | 128 | 256);
        ensure!(fits, Model, "a palette of {:?} does not suit indices of {index_shape:?}", lut.shape());
        let bits = lut.shape()[rank].ilog2() as usize;
        let vector_axis = axis_of(vector_axis, rank)?;
        ensure!(
            indices.len() == (count * bits).div_ceil(8),
            Model,
            "{} bytes are not {count} indices of {bits} bits",
            indices.len()
        );
        let mut shape = Dims::from(index_shape);
        shape[vector_axis] = shape[vector_axis].saturating_mul(lut.shape()[rank + 1]);
        checked_count(&shape)?;
        let lut = if lut.is_int() { lut.typed::<f32>()? } else { lut.clone() };
        Ok(Self { shape, indices, index_shape: index_shape.into(), bits, lut, vector_axis })
    }

    /// The tensor as the kernels take it, with one row per index of the first axis. Returns `None` unless the palettes
    /// are grouped along that axis alone, with one value per entry.
    pub fn matrix(&self) -> Option<Palettized<'_>> {
        let rows = self.shape[0];
        let palettes = self.lut.shape()[0];
        let matrix = Palettized {
            indices: &self.indices,
            bits: self.bits,
            rows,
            columns: self.shape[1..].iter().product(),
            palettes: self.lut.float_storage()?,
            group: rows / palettes,
        };
        (self.lut.count() == palettes << self.bits).then_some(matrix)
    }

    pub fn expanded(&self) -> Result<Tensor> {
        let rank = self.shape.len();
        let mut values = zeros::<f32>(&self.shape)?;
        let entry_len = self.lut.shape()[rank + 1];
        for (number, entry) in values.chunks_exact_mut(entry_len).enumerate() {
            let mut rest = number;
            let mut palette = 0;
            let mut scale = 1;
            for (len, palettes) in self.index_shape.iter().zip(&self.lut.shape()[..rank]).rev() {
                palette += rest % len / (len / palettes) * scale;
                scale *= palettes;
                rest /= len;
            }
            let start = ((palette << self.bits) + field(&self.indices, self.bits, number)) * entry_len;
            for (offset, value) in (start..).zip(entry) {
                *value = self.lut.at(offset);
            }
        }
        let entries = Tensor::new(&Dims::from_iter(self.index_shape.iter().copied().chain([entry_len])), values);
        let values = entries.moved(rank, self.vector_axis + 1)?.reshaped(&self.shape)?;
        if self.lut.storage::<f16>().is_some() { values.typed::<f16>() } else { values.copied() }
    }
}

/// Decompresses one row of a matrix into `values`.
pub(super) fn read_row(
    &Palettized { indices, bits, columns, palettes, group, .. }: &Palettized,
    row: usize,
    values: &mut [f32],
) {
    let palette = palettes.from((row / group) << bits);
    for (index, value) in (row * columns..).zip(values) {
        *value = palette.get(field(indices, bits, index));
    }
}
