//! A weight matrix as a device sees it: rows of one type, whatever format and row order the file has.

use std::{ops::Range, sync::Arc};

use half::{f16, slice::HalfFloatSliceExt};

use crate::{
    Bytes, DType, MappedFile, Result, ensure,
    quantize::{can_quantize_to, quantize_block},
    transcode::{GroupValues, StoredRows, Transcode, Window},
};

/// Some rows of a weight, still in the file's format.
#[derive(Clone, Copy)]
pub struct RowSlice<'a> {
    weight: &'a Weight,
    stored: StoredRows<'a>,
}

/// A matrix with one row per output. It refers to the file's bytes and converts rows only as they are read.
#[derive(Clone, Debug)]
pub struct Weight {
    /// The whole tensor of values or codes, as the file stores it.
    bytes: Bytes,
    stored_rows: usize,
    /// The type in the file. Reads convert it to `dtype`.
    stored: DType,
    transcode: Option<Arc<dyn Transcode>>,
    /// A factor for each of the matrices that are stacked in the tensor, if it has any.
    scales: Option<Arc<[f32]>>,
    dtype: DType,
    columns: usize,
    view: View,
}

/// The rows of a stored tensor that a weight consists of: `run` consecutive rows out of every `stride`, starting at
/// `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct View {
    rows: usize,
    first: usize,
    run: usize,
    stride: usize,
    interleaved_head: Option<usize>,
    /// Whether the file has the matrix column by column.
    is_transposed: bool,
}

/// A key that is equal for weights that yield the same rows from the same memory, such as tied embeddings and their
/// output matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId {
    address: usize,
    len: usize,
    columns: usize,
    dtype: DType,
    view: View,
}

impl Weight {
    /// Views `bytes` as `rows` rows of `columns` values.
    pub fn new(dtype: DType, rows: usize, columns: usize, bytes: Bytes) -> Result<Self> {
        let size = dtype.bytes_for(columns).and_then(|row| row.checked_mul(rows));
        ensure!(
            size == Some(bytes.len()) && !bytes.is_empty(),
            Model,
            "{} bytes do not hold {rows} rows of {columns} {dtype} values",
            bytes.len()
        );
        Ok(Self::whole_tensor(dtype, rows, columns, bytes, None))
    }

    /// A weight whose stored blocks are converted to `dtype` as they are read. `transcode` must be able to read every
    /// row.
    pub fn transcoded(
        dtype: DType,
        rows: usize,
        columns: usize,
        bytes: Bytes,
        transcode: Arc<dyn Transcode>,
    ) -> Result<Self> {
        let fits = rows > 0 && !dtype.is_float() && dtype.bytes_for(columns) > Some(0);
        ensure!(fits, Model, "{rows} rows of {columns} values are not whole blocks of {dtype}");
        Ok(Self::whole_tensor(dtype, rows, columns, bytes, Some(transcode)))
    }

    fn whole_tensor(
        dtype: DType,
        rows: usize,
        columns: usize,
        bytes: Bytes,
        transcode: Option<Arc<dyn Transcode>>,
    ) -> Self {
        let view = View { rows, first: 0, run: rows, stride: rows, interleaved_head: None, is_transposed: false };
        Self { bytes, stored_rows: rows, stored: dtype, transcode, scales: None, dtype, columns, view }
    }

    /// Gives a whole tensor a [scale](Self::scale), or one for each of the matrices that are stacked in it.
    pub fn with_scales(self, scales: Arc<[f32]>) -> Self {
        assert!(self.stored_rows.is_multiple_of(scales.len()));
        Self { scales: Some(scales), ..self }
    }

    /// A view of consecutive rows. `self` must not be strided.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        self.strided(rows, self.view.rows)
    }

    /// A strided view: the range `rows` out of each group of `stride` rows. `self` must not be strided.
    pub fn strided(&self, rows: Range<usize>, stride: usize) -> Self {
        assert!(self.view.rows == self.view.run && !rows.is_empty() && rows.end <= stride);
        let run = rows.len();
        let first = self.view.first + rows.start;
        Self { view: View { rows: self.view.rows / stride * run, first, run, stride, ..self.view }, ..self.clone() }
    }

    /// Declares that the file stores the rows of each head as 0, h/2, 1, h/2 + 1 and so on. Reads undo that.
    pub fn with_interleaved_heads(self, head_size: usize) -> Self {
        Self { view: View { interleaved_head: Some(head_size), ..self.view }, ..self }
    }

    /// The transpose of a whole matrix or a [slice](Self::slice) of one.
    ///
    /// A float matrix is transposed as it is read. The blocks of a quantized one cannot be, so it is dequantized into
    /// memory as F16.
    pub fn transposed(&self) -> Self {
        assert!(self.view.rows == self.view.run && self.view.interleaved_head.is_none() && !self.view.is_transposed);
        let (dtype, bytes) = if self.stored.is_float() && self.scales.is_none() {
            (self.stored, self.stored(0..self.rows()))
        } else {
            let halves = Vec::from_iter(self.to_f32().into_iter().map(|value| f16::from_f32(value).to_le_bytes()));
            self.release(0..self.rows());
            (DType::F16, halves.into_flattened().into())
        };
        let mut transposed = Self::whole_tensor(dtype, self.columns, self.rows(), bytes, None);
        transposed.view.is_transposed = true;
        transposed
    }

    /// Makes reads yield a quantized type. The weight stays as it is if it is not float, if its rows are not whole
    /// blocks, or if there is no quantizer for the type.
    pub fn quantized(self, dtype: DType) -> Self {
        let possible = can_quantize_to(dtype) && self.stored.is_float();
        if possible && self.columns.is_multiple_of(dtype.block_len()) { Self { dtype, ..self } } else { self }
    }

    /// Undoes [`Self::quantized`].
    pub fn unquantized(&self) -> Self {
        Self { dtype: if self.dtype.is_float() { self.dtype } else { self.stored }, ..self.clone() }
    }

    /// Makes reads yield F16 if the weight is F32 and the conversion is lossless, as it is for a model that was trained
    /// in F16 and released in F32. It scans the whole tensor to find out.
    pub fn into_f16_if_lossless(self) -> Self {
        // Every F16 has 11 significant bits at most, and is a whole multiple of 2⁻²⁴. Adding 2²³ rounds to a whole number.
        let is_half = |bytes: &[u8; 4]| {
            let size = f32::from_le_bytes(*bytes).abs();
            let steps = size * 16_777_216.0;
            (size.to_bits() & 0x1fff == 0) & (size <= 65504.0) & ((steps + 8_388_608.0) - 8_388_608.0 == steps)
        };
        let is_exact = |piece: &[u8]| piece.as_chunks().0.iter().fold(true, |all, bytes| all & is_half(bytes));
        let is_candidate = self.dtype == DType::F32 && self.columns.is_multiple_of(32);
        let is_lossless = is_candidate && self.bytes.pieces().all(is_exact);
        self.bytes.release();
        if is_lossless { Self { dtype: DType::F16, ..self } } else { self }
    }

    /// The type of the rows that reads yield.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.view.rows
    }

    /// The number of values in a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The size of a row as it is read.
    pub fn row_bytes(&self) -> usize {
        self.columns / self.dtype.block_len() * self.dtype.block_bytes()
    }

    /// A factor on all its values, which the rows that reads yield do not include. NVFP4 has one.
    pub fn scale(&self) -> f32 {
        self.scales.as_ref().map_or(1.0, |scales| scales[self.view.first / (self.stored_rows / scales.len())])
    }

    /// For each column of the rows that reads yield, the input that it must be multiplied by, unless that is the input
    /// of the same index. GPTQ with `desc_act` scatters the columns of a group, and this brings them together again.
    pub fn column_order(&self) -> Option<&Arc<[u32]>> {
        self.transcode.as_ref()?.column_order()
    }

    /// The files that it is read from.
    pub fn files(&self) -> impl Iterator<Item = MappedFile> {
        [&self.bytes].into_iter().chain(self.side_tensors().map(|side| &side.bytes)).filter_map(Bytes::file)
    }

    /// The key by which weights that share their data are recognised.
    pub fn identity(&self) -> WeightId {
        WeightId {
            address: self.bytes.as_ptr().addr(),
            len: self.bytes.len(),
            columns: self.columns,
            dtype: self.dtype,
            view: self.view,
        }
    }

    /// The stored row behind a row of this view, ignoring interleaved heads.
    fn position(&self, row: usize) -> usize {
        self.view.first + row / self.view.run * self.view.stride + row % self.view.run
    }

    /// The stored row behind a row of this view.
    fn stored_row(&self, row: usize) -> usize {
        self.position(match self.view.interleaved_head {
            Some(head) => row - row % head + row % (head / 2) * 2 + row % head / (head / 2),
            None => row,
        })
    }

    /// The size of the stored tensor's header.
    fn header_bytes(&self) -> usize {
        self.transcode.as_ref().map_or(0, |transcode| transcode.header_len())
    }

    fn side_tensors(&self) -> impl Iterator<Item = &GroupValues> {
        self.transcode.iter().flat_map(|transcode| transcode.side_tensors()).flatten()
    }

    /// Whether it has scales or zero points in other tensors than its codes.
    pub fn has_side_tensors(&self) -> bool {
        self.side_tensors().next().is_some()
    }

    /// Whether every row is spread over the whole tensor, as in AWQ and GPTQ. No part of such a tensor is worth copying,
    /// so even [`Self::read`] goes through the mapping, and the caller should [release](Self::release) it afterwards.
    pub fn is_column_major(&self) -> bool {
        self.view.is_transposed || self.transcode.as_ref().is_some_and(|transcode| transcode.is_column_major())
    }

    /// The size of a row as the file stores it.
    fn stored_row_bytes(&self) -> usize {
        (self.bytes.len() - self.header_bytes()) / self.stored_rows
    }

    /// The smallest range of stored rows that contains these rows of the view.
    fn cover(&self, rows: Range<usize>) -> Range<usize> {
        if self.view.interleaved_head.is_none() {
            return self.position(rows.start)..self.position(rows.end - 1) + 1;
        }
        let stored = rows.map(|row| self.stored_row(row));
        stored.clone().min().unwrap_or(0)..stored.max().unwrap_or(0) + 1
    }

    /// The bytes of the main tensor that hold these rows, and perhaps others between them.
    fn covering_range(&self, rows: Range<usize>) -> Range<usize> {
        if self.is_column_major() {
            return 0..self.bytes.len();
        }
        let cover = self.cover(rows);
        let size = self.stored_row_bytes();
        self.header_bytes() + cover.start * size..self.header_bytes() + cover.end * size
    }

    /// The main tensor and then each side tensor, with the bytes that these rows need of it.
    fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = (&Bytes, Range<usize>)> {
        let main = (&self.bytes, self.covering_range(rows.clone()));
        let sides = self.side_tensors().map(move |side| (&side.bytes, side.covering(self.cover(rows.clone()))));
        [main].into_iter().chain(sides)
    }

    /// All rows, read through the memory mapping.
    pub fn mapped(&self) -> RowSlice<'_> {
        let mut stored = StoredRows { codes: Window { bytes: &self.bytes, start: 0 }, ..StoredRows::default() };
        for (window, side) in stored.sides.iter_mut().zip(self.side_tensors()) {
            window.bytes = &side.bytes;
        }
        RowSlice { weight: self, stored }
    }

    /// The buffer size that [`Self::read`] needs for these rows.
    pub fn row_slice_len(&self, rows: Range<usize>) -> usize {
        if self.is_column_major() { 0 } else { self.parts(rows).map(|(_, range)| range.len()).sum() }
    }

    /// Copies some rows from the file, as [`Bytes::read`] does.
    pub fn read<'a>(&'a self, rows: Range<usize>, mut buffer: &'a mut [u8]) -> Result<RowSlice<'a>> {
        if self.is_column_major() {
            return Ok(self.mapped());
        }
        let mut windows = [Window::default(); 3];
        for (window, (tensor, range)) in windows.iter_mut().zip(self.parts(rows)) {
            let (bytes, rest) = buffer.split_at_mut(range.len());
            buffer = rest;
            tensor.read(range.start, bytes)?;
            *window = Window { bytes, start: range.start };
        }
        let [codes, sides @ ..] = windows;
        Ok(RowSlice { weight: self, stored: StoredRows { codes, sides } })
    }

    /// The part of the main tensor that has these rows, and perhaps others between them.
    pub fn covering_bytes(&self, rows: Range<usize>) -> Bytes {
        let range = self.covering_range(rows);
        self.bytes.slice(range.start, range.len()).unwrap_or_else(|| self.bytes.clone())
    }

    /// The same for each side tensor.
    pub fn side_bytes(&self, rows: Range<usize>) -> impl Iterator<Item = Bytes> {
        self.parts(rows).skip(1).filter_map(|(tensor, range)| tensor.slice(range.start, range.len()))
    }

    /// [Releases](Bytes::release) the pages of the file that hold these rows.
    pub fn release(&self, rows: Range<usize>) {
        self.covering_bytes(rows.clone()).release();
        for bytes in self.side_bytes(rows) {
            bytes.release();
        }
    }

    /// Interprets `bytes`, a copy of what [`Self::covering_bytes`] returned, as these rows. Returns `None` if decoding
    /// them also needs side tensors.
    pub fn row_slice<'a>(&'a self, rows: Range<usize>, bytes: &'a [u8]) -> Option<RowSlice<'a>> {
        let codes = Window { bytes, start: self.covering_range(rows).start };
        let stored = StoredRows { codes, ..StoredRows::default() };
        (!self.has_side_tensors()).then_some(RowSlice { weight: self, stored })
    }

    /// The bytes of one row. See [`RowSlice::row`].
    pub fn row<'a>(&'a self, row: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        self.mapped().row(row, scratch)
    }

    /// The part of the stored tensor that is attributed to these rows. Unlike with [`Self::covering_bytes`], the parts of all
    /// rows add up to the whole tensor, including any header. The disk cache's keys hash these bytes, so this division
    /// must not change.
    pub fn stored(&self, rows: Range<usize>) -> Bytes {
        let size = self.bytes.len() / self.stored_rows;
        let end_row = self.position(rows.end - 1) + 1;
        let start = self.position(rows.start) * size;
        let end = if end_row == self.stored_rows { self.bytes.len() } else { end_row * size };
        self.bytes.slice(start, end - start).unwrap_or_else(|| self.bytes.clone())
    }

    /// The dequantized matrix, in row-major order, with its scale applied and its columns in the order of the inputs.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns];
        let mut scratch = vec![0; self.row_bytes()];
        for (row, values) in values.chunks_exact_mut(self.columns).enumerate() {
            self.dtype.dequantize(self.row(row, &mut scratch), values);
            if self.scales.is_some() {
                let scale = self.scale();
                for value in &mut *values {
                    *value *= scale;
                }
            }
            if let Some(order) = self.column_order() {
                let unordered = values.to_vec();
                for (&column, value) in order.iter().zip(unordered) {
                    values[column as usize] = value;
                }
            }
        }
        values
    }
}

impl<'a> RowSlice<'a> {
    /// The bytes of one row, indexed as in the whole weight. `scratch` must hold at least [`Weight::row_bytes`], and is
    /// used only if the row needs converting.
    pub fn row(self, row: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        if !self.converts() {
            return self.stored_row(row);
        }
        let converted = &mut scratch[..self.weight.row_bytes()];
        self.copy_rows(row..row + 1, converted);
        converted
    }

    /// Whether the rows that it yields differ from those in the file.
    pub fn converts(self) -> bool {
        self.weight.transcode.is_some() || self.weight.view.is_transposed || self.weight.dtype != self.weight.stored
    }

    /// Writes some rows to `output`, one after another. Some formats convert eight rows nearly as fast as one.
    pub fn copy_rows(self, rows: Range<usize>, output: &mut [u8]) {
        let weight = self.weight;
        let row_bytes = weight.row_bytes();
        let output = &mut output[..rows.len() * row_bytes];
        if weight.view.is_transposed {
            return match weight.stored {
                DType::F32 => self.copy_columns::<4>(rows, output),
                _ => self.copy_columns::<2>(rows, output),
            };
        }
        let first = weight.stored_row(rows.start);
        if let Some(transcode) = &weight.transcode
            && rows.clone().map(|row| weight.stored_row(row)).eq(first..first + rows.len())
        {
            return transcode.convert(&self.stored, first..first + rows.len(), output);
        }
        for (row, output) in rows.zip(output.chunks_exact_mut(row_bytes)) {
            match &weight.transcode {
                Some(_) => self.copy_rows(row..row + 1, output),
                None if weight.dtype == weight.stored => output.copy_from_slice(self.stored_row(row)),
                None => convert_floats(weight.stored, self.stored_row(row), weight.dtype, output),
            }
        }
    }

    /// Writes rows that the file has as columns, of floats of `SIZE` bytes. Neighbouring rows share their cache lines,
    /// so each piece is taken for all of them before the next.
    fn copy_columns<const SIZE: usize>(self, rows: Range<usize>, output: &mut [u8]) {
        const PIECE: usize = 256;
        let weight = self.weight;
        let values = self.stored.codes.from(0).as_chunks::<SIZE>().0;
        let bytes_for = |len: usize| len / weight.dtype.block_len() * weight.dtype.block_bytes();
        for first in (0..weight.columns).step_by(PIECE) {
            let gathered = &mut [[0; SIZE]; PIECE][..PIECE.min(weight.columns - first)];
            for (row, output) in rows.clone().zip(output.chunks_exact_mut(weight.row_bytes())) {
                let column = &values[first * weight.stored_rows + weight.stored_row(row)..];
                for (target, value) in gathered.iter_mut().zip(column.iter().step_by(weight.stored_rows)) {
                    *target = *value;
                }
                let output = &mut output[bytes_for(first)..][..bytes_for(gathered.len())];
                if weight.dtype == weight.stored {
                    output.copy_from_slice(gathered.as_flattened());
                } else {
                    convert_floats(weight.stored, gathered.as_flattened(), weight.dtype, output);
                }
            }
        }
    }

    fn stored_row(self, row: usize) -> &'a [u8] {
        let size = self.weight.stored_row_bytes();
        &self.stored.codes.from(self.weight.stored_row(row) * size)[..size]
    }
}

/// Converts a row of floats to F16 or to a quantized type.
fn convert_floats(from: DType, row: &[u8], to: DType, output: &mut [u8]) {
    let len = to.block_len().max(32);
    let blocks = output.chunks_exact_mut(len / to.block_len() * to.block_bytes());
    let values = &mut [0.0; 256][..len];
    for (source, block) in row.chunks_exact(len * from.block_bytes()).zip(blocks) {
        from.dequantize(source, values);
        if to == DType::F16 {
            let mut halves = [f16::ZERO; 32];
            halves.convert_from_f32_slice(values);
            for (bytes, half) in block.as_chunks_mut().0.iter_mut().zip(halves) {
                *bytes = half.to_le_bytes();
            }
        } else {
            quantize_block(to, values, block);
        }
    }
}
