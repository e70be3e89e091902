//! Converts the integer weights of MLX, AWQ, GPTQ and compressed-tensors to [`Affine`] groups.

use std::{array, ops::Range, sync::Arc};

use super::{
    Element, GroupShape, GroupValues, StoredRows, Transcode, Window, awq_shift, common_group_len, unpack_stream,
};
use crate::{Affine, DType, Result, ensure, error};

/// So many rows are converted together, since AWQ packs them into one word and GPTQ into one cache line.
const ROWS_AT_ONCE: usize = 8;

/// How a tensor of codes is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeLayout {
    /// Each row is a stream of bits, least significant first, as in MLX and compressed-tensors.
    RowMajor,
    /// Each row is signed bytes.
    SignedBytes,
    /// The transpose of [`Self::RowMajor`], word by word.
    Gptq,
    /// Column by column, with the 4-bit codes of eight rows in each word.
    Awq,
}

/// What is added to a stored zero point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroPointBias {
    /// Nothing.
    None,
    /// One, as in GPTQ's first format. The largest stored number wraps around to 0.
    One,
    /// One for each field of a whole word, so that a field that wraps around carries into the next, as in GPTQModel.
    OneWithCarry,
}

/// What shifts a group's codes.
#[derive(Clone, Debug)]
pub enum Offsets {
    /// A value is `scale × code + bias`.
    Biases(GroupValues),
    /// A value is `scale × (code − zero point)`.
    ZeroPoints(GroupValues, ZeroPointBias),
    /// The zero point is always the middle of the codes' range.
    Symmetric,
}

/// A matrix of integer codes with its side tensors.
#[derive(Debug)]
pub struct AffineCodes {
    affine: Affine,
    layout: CodeLayout,
    scales: GroupValues,
    offsets: Offsets,
    column_order: Option<Arc<[u32]>>,
}

impl AffineCodes {
    /// `code_bytes` is the size of the tensor of codes. `group_indices` is GPTQ's `g_idx`: the group of each column.
    pub fn new(
        bits: usize,
        layout: CodeLayout,
        code_bytes: usize,
        scales: GroupValues,
        offsets: Offsets,
        group_indices: Option<&[i32]>,
    ) -> Result<Self> {
        let GroupShape { matrices, rows, columns, group_len, .. } = scales.shape;
        ensure!(Affine::WIDTHS.contains(&bits), Model, "codes of {bits} bits are not supported");
        let own_group_len = common_group_len(group_len, columns).ok_or_else(|| {
            error!(Model, "groups of {group_len} in rows of {columns} are not supported, only multiples of 32")
        })?;
        let expected = [matrices, rows, bits].into_iter().fold(columns / 8, usize::saturating_mul);
        ensure!(code_bytes == expected, Model, "it has {code_bytes} bytes, but its codes take {expected}");
        let fits_layout = match layout {
            CodeLayout::RowMajor => true,
            CodeLayout::SignedBytes => bits == 8,
            CodeLayout::Gptq => matrices == 1,
            CodeLayout::Awq => matrices == 1 && bits == 4 && rows.is_multiple_of(8),
        };
        ensure!(fits_layout, Model, "its shape is not possible in this format");

        let Element::Float(scale) = scales.element else { return Err(error!(Model, "its scales are not floats")) };
        let has_right_type = match &offsets {
            Offsets::Biases(biases) => biases.element == scales.element,
            Offsets::ZeroPoints(zeros, ZeroPointBias::None) if zeros.element == Element::I8 => true,
            Offsets::ZeroPoints(zeros, _) => zeros.element == Element::Packed(bits),
            Offsets::Symmetric => true,
        };
        ensure!(has_right_type, Model, "its zero points or biases are of another type than the format has");
        let has_zero_point = !matches!(offsets, Offsets::Biases(_));
        let affine = Affine { bits, group_len: own_group_len, scale, has_zero_point };
        let column_order = match group_indices {
            Some(indices) => order_by_group(indices, columns, group_len)?,
            None => None,
        };
        Ok(Self { affine, layout, scales, offsets, column_order })
    }

    /// The type that it converts to.
    pub fn dtype(&self) -> DType {
        DType::Affine(self.affine)
    }

    /// Converts up to [`ROWS_AT_ONCE`] rows.
    fn convert_rows<const BITS: usize>(&self, stored: &StoredRows, rows: Range<usize>, output: &mut [u8]) {
        let row_bytes = output.len() / rows.len();
        let group_bytes = self.dtype().block_bytes();
        let GroupShape { columns, group_len: stored_group_len, .. } = self.scales.shape;
        for (group, first_column) in (0..columns).step_by(self.affine.group_len).enumerate() {
            let start = group * group_bytes;
            for run in 0..self.affine.group_len / 32 {
                self.read_codes::<BITS>(stored.codes, rows.clone(), first_column + 32 * run, |row, codes| {
                    write_planes::<BITS>(codes, &mut output[(row - rows.start) * row_bytes + start + run * 4 * BITS..]);
                });
            }
            let stored_group = first_column / stored_group_len;
            for (index, row) in rows.clone().enumerate() {
                let target = &mut output[index * row_bytes + start..][self.affine.code_bytes()..group_bytes];
                self.write_scale_and_offset(stored, row, stored_group, target);
            }
        }
    }

    /// Gives `emit` each row and its 32 codes from `column` on.
    #[inline(always)]
    fn read_codes<const BITS: usize>(
        &self,
        codes: Window,
        rows: Range<usize>,
        column: usize,
        mut emit: impl FnMut(usize, [u8; 32]),
    ) {
        let GroupShape { rows: all_rows, columns, .. } = self.scales.shape;
        let row_words = columns / 32 * BITS;
        let order = self.column_order.as_ref().map(|order| &order[column..].as_chunks::<32>().0[0]);
        let stored_column = |i: usize| order.map_or(column + i, |order| order[i] as usize);
        match (self.layout, order) {
            (CodeLayout::RowMajor, None) => {
                for row in rows {
                    emit(row, unpack_stream::<BITS>(codes.from(4 * row * row_words + column / 8 * BITS)));
                }
            }
            (CodeLayout::Gptq, None) => {
                for row in rows {
                    let words: [_; BITS] =
                        array::from_fn(|i| codes.word((column / 32 * BITS + i) * all_rows + row).to_le_bytes());
                    emit(row, unpack_stream::<BITS>(words.as_flattened()));
                }
            }
            (CodeLayout::RowMajor | CodeLayout::Gptq, Some(order)) => {
                let is_gptq = self.layout == CodeLayout::Gptq;
                for row in rows {
                    let (first, stride) = if is_gptq { (row, all_rows) } else { (row * row_words, 1) };
                    emit(row, order.map(|column| codes.field(first, stride, BITS, column as usize) as u8));
                }
            }
            (CodeLayout::SignedBytes, _) => {
                for row in rows {
                    let bytes = codes.from(row * columns);
                    emit(row, array::from_fn(|i| bytes[stored_column(i)] ^ 128));
                }
            }
            (CodeLayout::Awq, _) => {
                let mut words = [0; 32];
                for row in rows.clone() {
                    if row == rows.start || row.is_multiple_of(8) {
                        words = array::from_fn(|i| codes.word((stored_column(i) * all_rows + row) / 8));
                    }
                    emit(row, words.map(|word| (word >> awq_shift(row) & 15) as u8));
                }
            }
        }
    }

    #[inline(always)]
    fn write_scale_and_offset(&self, stored: &StoredRows, row: usize, group: usize, target: &mut [u8]) {
        let copy = |target: &mut [u8], source: &[u8]| match target {
            [low, high] => [*low, *high] = [source[0], source[1]],
            _ => target.copy_from_slice(&source[..4]),
        };
        let [scales, offsets] = stored.sides;
        let (scale, offset) = target.split_at_mut(self.affine.scale.bytes());
        copy(scale, self.scales.raw(scales, row, group));

        let bits = self.affine.bits;
        let largest = (1 << bits) - 1;
        let zero_point = match &self.offsets {
            Offsets::Biases(biases) => return copy(offset, biases.raw(offsets, row, group)),
            Offsets::Symmetric => 1 << (bits - 1),
            // A signed zero point goes with codes that were signed before half their range was added.
            Offsets::ZeroPoints(zeros, _) if zeros.element == Element::I8 => {
                (u32::from(zeros.raw(offsets, row, group)[0]) + (1 << (bits - 1))) & largest
            }
            Offsets::ZeroPoints(zeros, ZeroPointBias::None) => zeros.integer(offsets, row, group),
            Offsets::ZeroPoints(zeros, ZeroPointBias::OneWithCarry) if bits.is_power_of_two() => {
                let ones = u32::MAX / largest;
                zeros.word_of(offsets, row, group).wrapping_add(ones) >> (row * bits % 32) & largest
            }
            Offsets::ZeroPoints(zeros, _) => (zeros.integer(offsets, row, group) + 1) & largest,
        };
        copy(offset, &zero_point.to_le_bytes());
    }
}

impl Transcode for AffineCodes {
    fn convert(&self, stored: &StoredRows, rows: Range<usize>, output: &mut [u8]) {
        let convert_rows = match self.affine.bits {
            1 => Self::convert_rows::<1>,
            2 => Self::convert_rows::<2>,
            3 => Self::convert_rows::<3>,
            4 => Self::convert_rows::<4>,
            5 => Self::convert_rows::<5>,
            6 => Self::convert_rows::<6>,
            _ => Self::convert_rows::<8>,
        };
        let pieces = output.chunks_mut(output.len() / rows.len() * ROWS_AT_ONCE);
        for (first, output) in rows.clone().step_by(ROWS_AT_ONCE).zip(pieces) {
            convert_rows(self, stored, first..rows.end.min(first + ROWS_AT_ONCE), output);
        }
    }

    fn side_tensors(&self) -> [Option<&GroupValues>; 2] {
        let offsets = match &self.offsets {
            Offsets::Biases(values) | Offsets::ZeroPoints(values, _) => Some(values),
            Offsets::Symmetric => None,
        };
        [Some(&self.scales), offsets]
    }

    fn is_column_major(&self) -> bool {
        matches!(self.layout, CodeLayout::Gptq | CodeLayout::Awq)
    }

    fn column_order(&self) -> Option<&Arc<[u32]>> {
        self.column_order.as_ref()
    }
}

/// The order of columns that makes each group contiguous, or `None` if they are so already.
fn order_by_group(group_indices: &[i32], columns: usize, group_len: usize) -> Result<Option<Arc<[u32]>>> {
    ensure!(group_indices.len() == columns, Model, "`g_idx` has {} items for {columns} columns", group_indices.len());
    let mut order = Vec::from_iter(0..columns as u32);
    order.sort_by_key(|&column| group_indices[column as usize]);
    let is_in_its_group =
        |(place, &column): (usize, &u32)| group_indices[column as usize] == (place / group_len) as i32;
    ensure!(
        order.iter().enumerate().all(is_in_its_group),
        Model,
        "`g_idx` does not give each group {group_len} columns"
    );
    Ok((!order.is_sorted()).then(|| order.into()))
}

/// Stores 32 codes as [`Affine`] describes.
#[inline(always)]
fn write_planes<const BITS: usize>(codes: [u8; 32], target: &mut [u8]) {
    let quads: [u32; 8] = array::from_fn(|quad| u32::from_le_bytes(codes.as_chunks().0[quad]));
    let [low_bits, high_bits] = Affine::planes(BITS);
    let mut words = [if BITS == 8 { 0x8080_8080 } else { 0 }; BITS];
    for (first_bit, width) in [(0, low_bits), (low_bits, high_bits)] {
        let mask = ((1 << width) - 1) * 0x0101_0101;
        for (index, quad) in quads.into_iter().enumerate().filter(|_| width > 0) {
            words[first_bit + index * width / 8] ^= (quad >> first_bit & mask) << (index * width % 8);
        }
    }
    target[..4 * BITS].copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
}
