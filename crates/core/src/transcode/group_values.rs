//! A side tensor of a quantized weight, with a scale, bias or zero point for each group of its values.

use std::ops::Range;

use super::{Window, awq_shift};
use crate::{Bytes, Result, ScaleType, dequantize::e4m3, ensure};

/// The type of a side tensor's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// A float of 16 or 32 bits.
    Float(ScaleType),
    /// An FP8 number.
    E4M3,
    /// A power of two, by its exponent plus 127.
    E8M0,
    /// A signed byte.
    I8,
    /// An unsigned integer of so many bits, in a stream that runs along the weight's rows.
    Packed(usize),
}

impl Element {
    fn bits(self) -> usize {
        match self {
            Self::Float(scale) => 8 * scale.bytes(),
            Self::E4M3 | Self::E8M0 | Self::I8 => 8,
            Self::Packed(bits) => bits,
        }
    }
}

/// The order of a side tensor's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupLayout {
    /// The shape is `[rows, groups]`.
    RowMajor,
    /// The shape is `[groups, rows]`, as in GPTQ.
    ColumnMajor,
    /// As [`Self::ColumnMajor`], with AWQ's order within each word.
    Awq,
}

/// How a weight is cut into groups. The last group of a row or column may be smaller.
#[derive(Clone, Copy, Debug)]
pub struct GroupShape {
    /// The number of matrices that are stacked in the tensor, such as experts.
    pub matrices: usize,
    /// The rows of each matrix.
    pub rows: usize,
    /// The values in a row.
    pub columns: usize,
    /// The rows in a group. Only block scales and per-tensor scales have more than one.
    pub group_rows: usize,
    /// The columns in a group.
    pub group_len: usize,
}

impl GroupShape {
    fn groups_across(&self) -> usize {
        self.columns.div_ceil(self.group_len)
    }

    /// The row of groups that a row of the weight is in.
    fn group_row(&self, row: usize) -> usize {
        if self.group_rows == 1 {
            return row;
        }
        row / self.rows * self.rows.div_ceil(self.group_rows) + row % self.rows / self.group_rows
    }
}

/// One value for each group of a weight.
#[derive(Clone, Debug)]
pub struct GroupValues {
    pub(crate) bytes: Bytes,
    pub(super) element: Element,
    layout: GroupLayout,
    pub(super) shape: GroupShape,
    groups_across: usize,
    groups_down: usize,
}

impl GroupValues {
    /// Checks that `bytes` are exactly the values of these groups.
    pub fn new(bytes: Bytes, element: Element, layout: GroupLayout, shape: GroupShape) -> Result<Self> {
        let GroupShape { matrices, rows, columns, group_rows, group_len } = shape;
        ensure!(![matrices, rows, columns, group_rows, group_len].contains(&0), Model, "it has an empty dimension");
        let groups_across = shape.groups_across();
        let groups_down = matrices.saturating_mul(rows.div_ceil(group_rows));
        let bits_down = groups_down.saturating_mul(element.bits());
        let bytes_down = if matches!(element, Element::Packed(_)) { bits_down.div_ceil(32) * 4 } else { bits_down / 8 };
        let expected = bytes_down.saturating_mul(groups_across);
        ensure!(
            bytes.len() == expected,
            Model,
            "it has {} bytes, but {groups_down} by {groups_across} groups take {expected}",
            bytes.len()
        );
        Ok(Self { bytes, element, layout, shape, groups_across, groups_down })
    }

    /// The bytes that hold the values for these rows of the weight.
    pub(crate) fn covering(&self, rows: Range<usize>) -> Range<usize> {
        if self.layout != GroupLayout::RowMajor {
            return 0..self.bytes.len();
        }
        let bits = self.element.bits();
        let unit_bits = if matches!(self.element, Element::Packed(_)) { 32 } else { 8 };
        let start = self.shape.group_row(rows.start) * bits / unit_bits;
        let end = ((self.shape.group_row(rows.end - 1) + 1) * bits).div_ceil(unit_bits);
        let stride = unit_bits / 8 * self.groups_across;
        start * stride..end * stride
    }

    /// The bytes of one value that is not packed, and whatever follows them.
    #[inline]
    pub(super) fn raw<'a>(&self, window: Window<'a>, row: usize, group: usize) -> &'a [u8] {
        let row = self.shape.group_row(row);
        let index = match self.layout {
            GroupLayout::RowMajor => row * self.groups_across + group,
            _ => group * self.groups_down + row,
        };
        window.from(index * self.element.bits() / 8)
    }

    /// A scale.
    pub(super) fn float(&self, window: Window, row: usize, group: usize) -> f32 {
        let raw = self.raw(window, row, group);
        match self.element {
            Element::Float(scale) => scale.read(raw),
            Element::E4M3 => e4m3(raw[0]),
            // The smallest is subnormal in f32.
            Element::E8M0 => f32::from_bits((u32::from(raw[0]) << 23).max(1 << 22)),
            Element::I8 | Element::Packed(_) => f32::NAN,
        }
    }

    /// A packed zero point.
    #[inline]
    pub(super) fn integer(&self, window: Window, row: usize, group: usize) -> u32 {
        let bits = self.element.bits();
        match self.layout {
            GroupLayout::RowMajor => window.field(group, self.groups_across, bits, self.shape.group_row(row)),
            GroupLayout::ColumnMajor => window.field(group * (self.groups_down * bits).div_ceil(32), 1, bits, row),
            GroupLayout::Awq => self.word_of(window, row, group) >> awq_shift(row) & 15,
        }
    }

    /// The word in which a row's value starts, in a packed tensor that is not row-major.
    #[inline]
    pub(super) fn word_of(&self, window: Window, row: usize, group: usize) -> u32 {
        let bits = self.element.bits();
        window.word(group * (self.groups_down * bits).div_ceil(32) + row * bits / 32)
    }
}
