//! The data that the GEMM kernels take: packed weight panels, prepared inputs, and plain matrices.

use half::f16;

use super::{InputBound, InputLayout, Int8Group, Q8Block};

/// The weight rows, and so outputs, in a panel. The last panel of a matrix is padded with zeros.
pub(crate) const PANEL_ROWS: usize = 32;

/// A packed matrix is stored in this many planes, each with a quarter of every panel. A core reads four distant runs
/// of memory a third faster than it reads one.
pub(crate) const PLANES: usize = 4;

/// The rows that a quantized panel has in each plane.
pub(crate) const PLANE_ROWS: usize = PANEL_ROWS / PLANES;

/// The results of one input row for one panel.
pub(crate) type PanelOutputs = [f32; PANEL_ROWS];

/// The right-hand operand of a GEMM kernel, in one part per plane. For weights, it is [`PANEL_ROWS`] packed rows.
#[derive(Clone, Copy)]
pub(crate) struct Panel<'a> {
    /// From the start of the first part to the end of the last.
    bytes: &'a [u8],
    stride: usize,
}

impl<'a> Panel<'a> {
    /// The parts start `stride` bytes apart, and the last one ends with `bytes`.
    pub fn new(bytes: &'a [u8], stride: usize) -> Self {
        assert!((PLANES - 1) * stride <= bytes.len());
        Self { bytes, stride }
    }

    pub fn start(&self) -> *const u8 {
        self.bytes.as_ptr()
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The length of each part.
    pub fn len(&self) -> usize {
        self.bytes.len() - (PLANES - 1) * self.stride
    }

    /// One of the parts.
    pub fn plane(&self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.stride..][..self.len()]
    }

    /// Cuts each part into pieces of `len` bytes. The last may be shorter.
    pub fn chunks(self, len: usize) -> impl ExactSizeIterator<Item = Self> {
        (0..self.len().div_ceil(len)).map(move |index| {
            let end = self.len().min((index + 1) * len) + (PLANES - 1) * self.stride;
            Self { bytes: &self.bytes[index * len..end], stride: self.stride }
        })
    }
}

/// The format in which a weight type takes its input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputFormat {
    Floats,
    /// BF16, two to a word.
    Pairs,
    /// 16-bit integers, two to a word, with their scales.
    Shorts,
    /// Rotated groups of 8-bit integers.
    Int8Groups,
    /// 8-bit blocks, with at least this bound.
    Blocks(InputBound),
}

/// The left-hand operand of a GEMM, in the order that the kernels read. Only the formats that the op's weights take
/// are filled in.
#[derive(Clone, Copy)]
pub(crate) struct GemmInput<'a> {
    pub floats: &'a [f32],
    pub pairs: &'a [f32],
    pub shorts: &'a [f32],
    pub short_scales: &'a [f32],
    pub int8_groups: &'a [Int8Group],
    pub blocks: &'a [Q8Block],
    pub layout: InputLayout,
}

/// Receives each tile of finished rows, with the index of its first row, and applies any bias, gate and residual.
/// It is called as soon as a tile is complete, so that its stores overlap the computing of the next tile.
pub(crate) type Epilogue<'a> = dyn FnMut(usize, &mut [PanelOutputs]) + 'a;

/// One call of a GEMM kernel: a panel times whole tiles of input rows.
pub(crate) struct GemmArgs<'a> {
    pub panel: Panel<'a>,
    pub input: &'a GemmInput<'a>,
    /// The first input row.
    pub first: usize,
    /// One entry for each row to compute.
    pub outputs: &'a mut [PanelOutputs],
    /// At least [`GEMM_SCRATCH`](super::GEMM_SCRATCH) long.
    pub scratch: &'a mut [f32],
    pub epilogue: &'a mut Epilogue<'a>,
}

/// A slice of F32 or F16 values.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
}

impl<'a> Floats<'a> {
    /// The value at `index`.
    #[inline(always)]
    pub fn get(self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            Self::F16(values) => values[index].to_f32(),
        }
    }

    /// The values from `start` on.
    pub fn from(self, start: usize) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[start..]),
            Self::F16(values) => Self::F16(&values[start..]),
        }
    }

    pub(crate) fn bytes(self) -> &'a [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::F16(values) => bytemuck::cast_slice(values),
        }
    }
}

/// A row-major matrix with a stride between its rows.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    /// From its first value on.
    pub values: Floats<'a>,
    /// At least 1.
    pub rows: usize,
    /// The values in a row, at least 1.
    pub len: usize,
    /// The distance between rows.
    pub stride: usize,
}

impl Strided<'_> {
    /// The index after its last value.
    pub(crate) fn end(&self) -> usize {
        (self.rows - 1).strict_mul(self.stride).strict_add(self.len)
    }
}

/// A matrix of indices into palettes.
#[derive(Clone, Copy)]
pub struct Palettized<'a> {
    /// One stream of bits, row after row, least significant first.
    pub indices: &'a [u8],
    /// The width of an index, from 1 to 8.
    pub bits: usize,
    /// The number of rows.
    pub rows: usize,
    /// The values in a row.
    pub columns: usize,
    /// The palettes, with an entry for every index.
    pub palettes: Floats<'a>,
    /// How many consecutive rows share a palette.
    pub group: usize,
}
