//! A weight matrix as a device sees it: rows of one type, whatever format and row order the file has.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

use crate::{Bytes, DType, MappedFile, Result, ensure, quantize::quantize_block};

/// Converts a tensor from a file format's own quantization blocks to those of a [`DType`].
#[derive(Clone, Copy, Debug)]
pub struct Transcode {
    /// The size of the tensor's header, which comes before its first row.
    pub header: usize,
    /// Converts one row. The arguments are the header followed by some stored rows, `[row index, columns]` with the
    /// index counted among those rows, and the output.
    pub row: fn(&[u8], [usize; 2], &mut [u8]),
}

/// Some rows of a weight, still in the file's format.
#[derive(Clone, Copy)]
pub struct RowSlice<'a> {
    weight: &'a Weight,
    /// Any header, then the tensor's rows from `first` on.
    bytes: &'a [u8],
    first: usize,
}

/// A matrix with one row per output. It refers to the file's bytes and converts rows only as they are read.
#[derive(Clone, Debug)]
pub struct Weight {
    /// The whole tensor, as the file stores it.
    bytes: Bytes,
    stored_rows: usize,
    /// The type in the file. Reads convert it to `dtype`.
    stored: DType,
    transcode: Option<Transcode>,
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
    pub fn transcoded(dtype: DType, rows: usize, columns: usize, bytes: Bytes, transcode: Transcode) -> Result<Self> {
        let fits = rows > 0 && !dtype.is_float() && dtype.bytes_for(columns) > Some(0);
        ensure!(fits, Model, "{rows} rows of {columns} values are not whole blocks of {dtype}");
        Ok(Self::whole_tensor(dtype, rows, columns, bytes, Some(transcode)))
    }

    fn whole_tensor(dtype: DType, rows: usize, columns: usize, bytes: Bytes, transcode: Option<Transcode>) -> Self {
        let view = View { rows, first: 0, run: rows, stride: rows, interleaved_head: None };
        Self { bytes, stored_rows: rows, stored: dtype, transcode, dtype, columns, view }
    }

    /// A view of consecutive rows. `self` must be a whole tensor.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        self.strided(rows, self.stored_rows)
    }

    /// A strided view: the range `rows` out of each group of `stride` rows. `self` must be a whole tensor.
    pub fn strided(&self, rows: Range<usize>, stride: usize) -> Self {
        assert!(self.view.rows == self.stored_rows && !rows.is_empty() && rows.end <= stride);
        let run = rows.len();
        let view = View { rows: self.stored_rows / stride * run, first: rows.start, run, stride, ..self.view };
        Self { view, ..self.clone() }
    }

    /// Declares that the file stores the rows of each head as 0, h/2, 1, h/2 + 1 and so on. Reads undo that.
    pub fn with_interleaved_heads(self, head_size: usize) -> Self {
        Self { view: View { interleaved_head: Some(head_size), ..self.view }, ..self }
    }

    /// Makes reads yield Q8_0 or Q4_0. A weight that is not float, or whose rows are not whole blocks, stays as it is.
    pub fn quantized(self, dtype: DType) -> Self {
        let possible = matches!(dtype, DType::Q8_0 | DType::Q4_0) && self.stored.is_float();
        if possible && self.columns.is_multiple_of(32) { Self { dtype, ..self } } else { self }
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

    /// The file that it is read from.
    pub fn file(&self) -> Option<MappedFile> {
        self.bytes.file()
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
        self.transcode.map_or(0, |transcode| transcode.header)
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

    /// All rows, read through the memory mapping.
    pub fn mapped(&self) -> RowSlice<'_> {
        RowSlice { weight: self, bytes: &self.bytes, first: 0 }
    }

    /// The buffer size that [`Self::read`] needs for these rows.
    pub fn row_slice_len(&self, rows: Range<usize>) -> usize {
        self.header_bytes() + self.cover(rows).len() * self.stored_row_bytes()
    }

    /// Copies some rows from the file, as [`Bytes::read`] does.
    pub fn read<'a>(&'a self, rows: Range<usize>, buffer: &'a mut [u8]) -> Result<RowSlice<'a>> {
        let cover = self.cover(rows);
        let header = self.header_bytes();
        let size = self.stored_row_bytes();
        self.bytes.read(0, &mut buffer[..header])?;
        self.bytes.read(header + cover.start * size, &mut buffer[header..][..cover.len() * size])?;
        Ok(RowSlice { weight: self, bytes: buffer, first: cover.start })
    }

    /// The part of the file that has these rows, and perhaps others between them.
    pub fn covering_bytes(&self, rows: Range<usize>) -> Bytes {
        let cover = self.cover(rows);
        let header = self.header_bytes();
        let size = self.stored_row_bytes();
        self.bytes.slice(header + cover.start * size, cover.len() * size).unwrap_or_else(|| self.bytes.clone())
    }

    /// Interprets `bytes`, a copy of what [`Self::covering_bytes`] returned, as these rows. Returns `None` if decoding them
    /// also needs the tensor's header.
    pub fn row_slice<'a>(&'a self, rows: Range<usize>, bytes: &'a [u8]) -> Option<RowSlice<'a>> {
        (self.header_bytes() == 0).then(|| RowSlice { weight: self, bytes, first: self.cover(rows).start })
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

    /// The dequantized matrix, in row-major order.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns];
        let mut scratch = vec![0; self.row_bytes()];
        for (row, values) in values.chunks_exact_mut(self.columns).enumerate() {
            self.dtype.dequantize(self.row(row, &mut scratch), values);
        }
        values
    }
}

impl<'a> RowSlice<'a> {
    /// The bytes of one row, indexed as in the whole weight. `scratch` must hold at least [`Weight::row_bytes`], and is
    /// used only if the row needs converting.
    pub fn row(self, row: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        let weight = self.weight;
        let position = weight.stored_row(row) - self.first;
        if let Some(transcode) = weight.transcode {
            (transcode.row)(self.bytes, [position, weight.columns], &mut scratch[..weight.row_bytes()]);
            return &scratch[..weight.row_bytes()];
        }
        let size = weight.stored_row_bytes();
        let stored = &self.bytes[position * size..][..size];
        if weight.dtype == weight.stored {
            return stored;
        }
        let converted = &mut scratch[..weight.row_bytes()];
        let blocks = converted.chunks_exact_mut(32 / weight.dtype.block_len() * weight.dtype.block_bytes());
        let mut values = [0.0; 32];
        for (source, block) in stored.chunks_exact(32 * weight.stored.block_bytes()).zip(blocks) {
            weight.stored.dequantize(source, &mut values);
            if weight.dtype == DType::F16 {
                let mut halves = [f16::ZERO; 32];
                halves.convert_from_f32_slice(&values);
                for (bytes, half) in block.as_chunks_mut().0.iter_mut().zip(halves) {
                    *bytes = half.to_le_bytes();
                }
            } else {
                quantize_block(weight.dtype, &values, block);
            }
        }
        converted
    }
}
