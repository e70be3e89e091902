//! A matrix as a device sees it: rows of one type, whatever format and order the file keeps them in.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

use crate::{Bytes, DType, MappedFile, Result, ensure, quantize::quantize_block};

/// How a tensor's own blocks become those of a [`DType`].
#[derive(Clone, Copy, Debug)]
pub struct Transcode {
    /// The bytes before its first row.
    pub header: usize,
    /// Writes one row. It gets the header with rows after it, the row's number among those, and its length.
    pub row: fn(&[u8], [usize; 2], &mut [u8]),
}

/// Some rows of a weight, as its file has them.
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
    /// The whole tensor, and its number of rows.
    bytes: Bytes,
    stored_rows: usize,
    stored: DType,
    transcode: Option<Transcode>,
    dtype: DType,
    columns: usize,
    view: View,
}

/// Which of a tensor's rows a weight has: from `first` on, `run` of every `stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct View {
    rows: usize,
    first: usize,
    run: usize,
    stride: usize,
    interleaved_head: Option<usize>,
}

/// It is equal for weights that yield the same rows from the same memory, as a tied embedding and output matrix do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity([usize; 3], DType, View);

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
        Ok(Self::of(dtype, [rows, columns], bytes, None))
    }

    /// For a file whose own blocks can be rewritten as those of `dtype`. `transcode` must be able to read every row.
    pub fn transcoded(dtype: DType, rows: usize, columns: usize, bytes: Bytes, transcode: Transcode) -> Result<Self> {
        let fits = rows > 0 && !dtype.is_float() && dtype.bytes_for(columns) > Some(0);
        ensure!(fits, Model, "{rows} rows of {columns} values are not whole blocks of {dtype}");
        Ok(Self::of(dtype, [rows, columns], bytes, Some(transcode)))
    }

    fn of(dtype: DType, [rows, columns]: [usize; 2], bytes: Bytes, transcode: Option<Transcode>) -> Self {
        let view = View { rows, first: 0, run: rows, stride: rows, interleaved_head: None };
        Self { bytes, stored_rows: rows, stored: dtype, transcode, dtype, columns, view }
    }

    /// Some consecutive rows of a whole tensor.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        self.runs(rows, self.stored_rows)
    }

    /// Those rows of every `stride` rows of a whole tensor.
    pub fn runs(&self, rows: Range<usize>, stride: usize) -> Self {
        assert!(self.view.rows == self.stored_rows && !rows.is_empty() && rows.end <= stride);
        let (first, run) = (rows.start, rows.len());
        Self { view: View { rows: self.stored_rows / stride * run, first, run, stride, ..self.view }, ..self.clone() }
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

    /// Makes reads yield F16 if the weight is F32 and that changes none of its values, as with one that was trained in
    /// F16 and widened for its release. It reads the whole tensor to find out.
    pub fn narrowed(self) -> Self {
        // Every F16 has 11 significant bits at most, and is a whole multiple of 2⁻²⁴. Adding 2²³ rounds to a whole number.
        let is_half = |bytes: &[u8; 4]| {
            let size = f32::from_le_bytes(*bytes).abs();
            let steps = size * 16_777_216.0;
            (size.to_bits() & 0x1fff == 0) & (size <= 65504.0) & ((steps + 8_388_608.0) - 8_388_608.0 == steps)
        };
        let is_exact = |piece: &[u8]| piece.as_chunks().0.iter().fold(true, |all, bytes| all & is_half(bytes));
        let may_be = self.dtype == DType::F32 && self.columns.is_multiple_of(32);
        let is_exact = may_be && self.bytes.pieces().all(is_exact);
        self.bytes.release();
        if is_exact { Self { dtype: DType::F16, ..self } } else { self }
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

    /// What tells it from other weights.
    pub fn identity(&self) -> Identity {
        Identity([self.bytes.as_ptr().addr(), self.bytes.len(), self.columns], self.dtype, self.view)
    }

    /// The tensor's row for one of these, apart from any interleaving.
    fn position(&self, row: usize) -> usize {
        self.view.first + row / self.view.run * self.view.stride + row % self.view.run
    }

    /// The tensor's row for one of these.
    fn stored_row(&self, row: usize) -> usize {
        self.position(match self.view.interleaved_head {
            Some(head) => row - row % head + row % (head / 2) * 2 + row % head / (head / 2),
            None => row,
        })
    }

    /// The bytes of the tensor's header, and of each of its rows.
    fn stored_sizes(&self) -> [usize; 2] {
        let header = self.transcode.map_or(0, |transcode| transcode.header);
        [header, (self.bytes.len() - header) / self.stored_rows]
    }

    /// The tensor's rows among which these lie.
    fn cover(&self, rows: Range<usize>) -> Range<usize> {
        if self.view.interleaved_head.is_none() {
            return self.position(rows.start)..self.position(rows.end - 1) + 1;
        }
        let stored = rows.map(|row| self.stored_row(row));
        stored.clone().min().unwrap_or(0)..stored.max().unwrap_or(0) + 1
    }

    /// All its rows, through the mapping.
    pub fn mapped(&self) -> RowSlice<'_> {
        RowSlice { weight: self, bytes: &self.bytes, first: 0 }
    }

    /// The buffer that it takes to [read](Self::read) these rows.
    pub fn row_slice_len(&self, rows: Range<usize>) -> usize {
        let [header, size] = self.stored_sizes();
        header + self.cover(rows).len() * size
    }

    /// Copies some rows from the file, as [`Bytes::read`] does.
    pub fn read<'a>(&'a self, rows: Range<usize>, buffer: &'a mut [u8]) -> Result<RowSlice<'a>> {
        let (cover, [header, size]) = (self.cover(rows), self.stored_sizes());
        self.bytes.read(0, &mut buffer[..header])?;
        self.bytes.read(header + cover.start * size, &mut buffer[header..][..cover.len() * size])?;
        Ok(RowSlice { weight: self, bytes: buffer, first: cover.start })
    }

    /// The part of the file that has these rows, and perhaps others between them.
    pub fn around(&self, rows: Range<usize>) -> Bytes {
        let (cover, [header, size]) = (self.cover(rows), self.stored_sizes());
        self.bytes.slice(header + cover.start * size, cover.len() * size).unwrap_or_else(|| self.bytes.clone())
    }

    /// Takes a copy of what lies [around](Self::around) some rows, unless they also need the tensor's header.
    pub fn row_slice<'a>(&'a self, rows: Range<usize>, bytes: &'a [u8]) -> Option<RowSlice<'a>> {
        (self.stored_sizes()[0] == 0).then(|| RowSlice { weight: self, bytes, first: self.cover(rows).start })
    }

    /// The bytes of one row. See [`RowSlice::row`].
    pub fn row<'a>(&'a self, row: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        self.mapped().row(row, scratch)
    }

    /// These rows' share of the tensor's bytes. Unlike what lies [around](Self::around) them, the shares of all its rows
    /// make up the whole tensor, any header included. The disk cache's keys hash this, so it must stay as it is.
    pub fn stored(&self, rows: Range<usize>) -> Bytes {
        let (size, end) = (self.bytes.len() / self.stored_rows, self.position(rows.end - 1) + 1);
        let (start, end) =
            (self.position(rows.start) * size, if end == self.stored_rows { self.bytes.len() } else { end * size });
        self.bytes.slice(start, end - start).unwrap_or_else(|| self.bytes.clone())
    }

    /// Every value, row after row.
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
    /// The bytes of one of its rows, by the weight's numbers. `scratch` holds [`Weight::row_bytes`] or more, and is used
    /// only if the row is converted.
    pub fn row(self, row: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        let (weight, position) = (self.weight, self.weight.stored_row(row) - self.first);
        if let Some(transcode) = weight.transcode {
            (transcode.row)(self.bytes, [position, weight.columns], &mut scratch[..weight.row_bytes()]);
            return &scratch[..weight.row_bytes()];
        }
        let [_, size] = weight.stored_sizes();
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
                block.as_chunks_mut().0.iter_mut().zip(halves).for_each(|(bytes, half)| *bytes = half.to_le_bytes());
            } else {
                quantize_block(weight.dtype, &values, block);
            }
        }
        converted
    }
}
