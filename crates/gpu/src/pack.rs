//! Repacks weights into the GPU's layout, and uploads them.
//!
//! The quantized bits are unchanged, but each row is rearranged into planes. A plane holds one field (the codes, say,
//! or the scales) of all the row's blocks. Neighbouring threads then read neighbouring, aligned words, so their loads
//! coalesce.

use std::{
    array::from_fn,
    ops::Range,
    sync::{Mutex, PoisonError},
    thread,
};

use tokenmill_core::{
    DType, IQ3_S_MAGNITUDES, IQ3_XXS_MAGNITUDES, IQ4_VALUES, MXFP4_VALUES, Result, Weight, codebooks::*, error,
};
use wgpu::Buffer;

use crate::{context::Context, shader::Kernel};

/// Shaders decode weights in blocks of this many values.
pub(crate) const BLOCK: usize = 32;

/// Shaders load weights in words of this many bytes (`vec4<u32>`).
const WORD: usize = 16;

/// The bytes that a thread packs at once.
const PIECE_BYTES: usize = 2 << 20;

/// The queue is flushed after this many pieces, which bounds its staging memory.
const PIECES_IN_FLIGHT: usize = 32;

/// Whether the shaders decode this type.
pub(crate) fn decodes(dtype: DType) -> bool {
    !PackedLayout { dtype, columns: 0 }.fields().1.is_empty()
}

/// How the rows of one type and length are laid out.
#[derive(Clone, Copy)]
pub(crate) struct PackedLayout {
    pub dtype: DType,
    pub columns: usize,
}

impl PackedLayout {
    pub fn of(weight: &Weight) -> Self {
        Self { dtype: weight.dtype(), columns: weight.columns() }
    }

    /// The size of a block, and the byte range of the block that goes into each plane. For float types, 32 values count
    /// as a block. A type that the shaders do not decode has no planes.
    fn fields(self) -> (usize, Vec<Range<usize>>) {
        const FLOATS: [Range<usize>; 8] = [0..16, 16..32, 32..48, 48..64, 64..80, 80..96, 96..112, 112..128];
        let fields: &[Range<usize>] = match self.dtype {
            DType::F32 => return (128, FLOATS.to_vec()),
            DType::F16 | DType::BF16 => return (64, FLOATS[..4].to_vec()),
            DType::Q8_0 => &[2..18, 18..34, 0..2],
            DType::Q4_0 | DType::IQ4_NL => &[2..18, 0..2],
            DType::Q4_1 => &[4..20, 0..4],
            DType::Q5_0 => &[6..22, 2..6, 0..2],
            DType::Q5_1 => &[8..24, 4..8, 0..4],
            DType::Q2_K => &[16..80, 0..16, 80..84],
            DType::Q3_K => &[32..96, 0..32, 96..108, 108..110],
            DType::Q4_K => &[16..144, 0..16],
            DType::Q5_K => &[48..176, 16..48, 0..16],
            DType::Q6_K => &[0..128, 128..192, 192..208, 208..210],
            DType::IQ4_XS => &[8..136, 0..8],
            DType::MXFP4 => &[1..17, 0..1],
            DType::Q1_0 | DType::Q2_0 => &[2..18, 0..2],
            DType::TQ2_0 => &[0..64, 64..66],
            DType::IQ1_S => &[2..34, 34..50, 0..2],
            DType::IQ1_M => &[0..32, 32..48, 48..56],
            DType::IQ2_XXS => &[2..66, 0..2],
            DType::IQ2_XS => &[2..66, 66..74, 0..2],
            DType::IQ2_S => &[2..34, 34..66, 66..74, 74..82, 0..2],
            DType::IQ3_XXS => &[2..66, 66..98, 0..2],
            DType::IQ3_S => &[2..66, 74..106, 66..74, 106..110, 0..2],
            DType::Affine(affine) => {
                let scale = affine.code_bytes();
                let offset = scale + affine.scale.bytes();
                &[0..scale, scale..offset, offset..self.dtype.block_bytes()]
            }
            DType::TQ1_0 | DType::NVFP4 | DType::F8 { .. } => &[],
        };
        (self.dtype.block_bytes(), fields.to_vec())
    }

    fn plane_bytes(self) -> impl Iterator<Item = usize> {
        let blocks = self.columns.div_ceil(self.dtype.block_len().max(BLOCK));
        self.fields().1.into_iter().map(move |field| (blocks * field.len()).next_multiple_of(WORD))
    }

    pub fn row_bytes(self) -> usize {
        self.plane_bytes().sum()
    }

    /// Rearranges one row into planes. `packed` must be zeroed.
    fn pack(self, row: &[u8], mut packed: &mut [u8]) {
        let (block_bytes, fields) = self.fields();
        for (field, len) in fields.iter().zip(self.plane_bytes()) {
            let (plane, rest) = packed.split_at_mut(len);
            packed = rest;
            for (block, destination) in row.chunks(block_bytes).zip(plane.chunks_exact_mut(field.len())) {
                let bytes = &block[field.start.min(block.len())..field.end.min(block.len())];
                destination[..bytes.len()].copy_from_slice(bytes);
            }
        }
    }

    /// Sets the template variables with which `dequantize.wgsl` reads this layout.
    pub fn describe(self, mut kernel: Kernel) -> Kernel {
        use DType::*;
        let starts = self.plane_bytes().scan(0, |next, len| Some(std::mem::replace(next, *next + len) / WORD));
        let raw_len = match self.dtype {
            F32 => 8,
            Q3_K | Q5_K | Q6_K => 5,
            F16 | BF16 => 4,
            Q8_0 | Q2_K | Q4_K | TQ2_0 | Affine(_) => 3,
            Q1_0 | Q2_0 | IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => 1,
            _ => 2,
        };
        let codebook: &[i8] = match self.dtype {
            IQ4_NL | IQ4_XS => &IQ4_VALUES,
            MXFP4 => &MXFP4_VALUES,
            _ => &[],
        };
        let words =
            codebook.as_chunks().0.iter().map(|bytes: &[i8; 4]| u32::from_le_bytes(bytes.map(i8::cast_unsigned)));
        let mut has_minimum = matches!(self.dtype, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K);
        if let Affine(affine) = self.dtype {
            // A zero point is subtracted from the codes, where the result fits a signed byte.
            has_minimum = !affine.has_zero_point || affine.bits == 8;
            let [low_bits, _] = tokenmill_core::Affine::planes(affine.bits);
            kernel = kernel
                .sizes([("bits", affine.bits), ("low_bits", low_bits), ("group_len", affine.group_len)])
                .set("scale_type", format!("{:?}", affine.scale))
                .set("has_zero_point", affine.has_zero_point);
        }
        kernel
            .sizes([("columns", self.columns), ("blocks", self.columns.div_ceil(BLOCK))])
            .sizes([("row_len", self.row_bytes() / WORD), ("raw_len", raw_len)])
            .set("dtype", self.dtype.to_string())
            .set("planes", Vec::from_iter(starts))
            .set("codebook", Vec::from_iter(words))
            .set("is_float", self.dtype.is_float())
            .set("is_affine", matches!(self.dtype, Affine(_)))
            .set("grid", grid(self.dtype))
            .set("has_minimum", has_minimum)
            .set("has_two_scales", matches!(self.dtype, Q2_K | Q3_K | Q6_K | IQ1_M | IQ2_XS | IQ2_S))
    }
}

/// The codebook of an IQ1, IQ2 or IQ3 type, as `i_quants.wgsl` reads it.
fn grid(dtype: DType) -> Vec<u32> {
    let level = |entry: u32, index: usize| (entry >> (4 * index) & 15) as u8;
    let of_eight = |entries: &[u32]| {
        let bytes = |entry| from_fn(|index| level(entry, index) | level(entry, index + 4) << 4);
        entries.iter().map(|&entry| u32::from_le_bytes(bytes(entry))).collect()
    };
    let of_four = |entries: &[u16], magnitudes: [i8; 8]| {
        let bytes = |entry| from_fn(|index| magnitudes[usize::from(level(entry, index))].cast_unsigned());
        entries.iter().map(|&entry| u32::from_le_bytes(bytes(entry.into()))).collect()
    };
    match dtype {
        DType::IQ1_S | DType::IQ1_M => of_eight(&IQ1_GRID),
        DType::IQ2_XXS => of_eight(&IQ2_XXS_GRID),
        DType::IQ2_XS => of_eight(&IQ2_XS_GRID),
        DType::IQ2_S => of_eight(&IQ2_S_GRID),
        DType::IQ3_XXS => of_four(&IQ3_XXS_GRID, IQ3_XXS_MAGNITUDES),
        DType::IQ3_S => of_four(&IQ3_S_GRID, IQ3_S_MAGNITUDES),
        _ => Vec::new(),
    }
}

/// A range of rows of one weight, or of two weights (gate and up) whose rows are interleaved.
#[derive(Clone)]
pub(crate) struct WeightRows<'a> {
    pub weights: Vec<&'a Weight>,
    pub rows: Range<usize>,
}

impl<'a> WeightRows<'a> {
    /// The packed size of one row of every weight together.
    fn interleaved_row_bytes(&self) -> usize {
        self.weights.len() * PackedLayout::of(self.weights[0]).row_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.rows.len() * self.interleaved_row_bytes()
    }

    /// Splits the rows into pieces of at most `max_bytes`, but of at least one row.
    pub fn pieces(&self, max_bytes: usize) -> impl Iterator<Item = Self> + use<'a> {
        let Self { weights, rows } = self.clone();
        let len = (max_bytes / self.interleaved_row_bytes()).max(1);
        rows.clone()
            .step_by(len)
            .map(move |first| Self { weights: weights.clone(), rows: first..rows.end.min(first + len) })
    }

    /// Appends the packed rows. They are read from the file instead of through the mapping, so that they do not stay
    /// resident.
    pub fn pack(&self, packed: &mut Vec<u8>, scratch: &mut Vec<u8>) -> Result<()> {
        let layout = PackedLayout::of(self.weights[0]);
        let start = packed.len();
        packed.resize(start + self.bytes(), 0);
        for (index, weight) in self.weights.iter().enumerate() {
            scratch.resize(weight.row_bytes() + weight.row_slice_len(self.rows.clone()), 0);
            let (converted, stored) = scratch.split_at_mut(weight.row_bytes());
            let row_slice = weight.read(self.rows.clone(), stored)?;
            let destinations = packed[start..].chunks_mut(layout.row_bytes()).skip(index).step_by(self.weights.len());
            for (row, destination) in self.rows.clone().zip(destinations) {
                layout.pack(row_slice.row(row, converted), destination);
            }
        }
        Ok(())
    }
}

/// Packs weights on several threads and uploads them. Each buffer gets its row ranges one after another.
pub(crate) fn upload(context: &Context, threads: usize, matrices: &[(&Buffer, &[WeightRows])]) -> Result<()> {
    let pieces = matrices.iter().flat_map(|&(buffer, runs)| {
        let pieces = runs.iter().flat_map(|run| run.pieces(PIECE_BYTES));
        pieces.scan(0, move |next, piece| {
            let offset = *next;
            *next += piece.bytes();
            Some((buffer, offset, piece))
        })
    });
    let pieces = Mutex::new((1usize..).zip(pieces));
    let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        let mut packed = Vec::new();
        let mut scratch = Vec::new();
        while let Some((number, (buffer, at, piece))) = next() {
            packed.clear();
            piece.pack(&mut packed, &mut scratch)?;
            context.queue.write_buffer(buffer, at as u64, &packed);
            if number.is_multiple_of(PIECES_IN_FLIGHT) {
                context.flush()?;
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers =
            Vec::from_iter((1..threads.min(8)).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()));
        let mut result = work();
        for worker in workers {
            let outcome =
                worker.join().unwrap_or_else(|_| Err(error!(Runtime, "a thread that packs weights has stopped")));
            result = result.and(outcome);
        }
        result
    })?;
    context.flush()
}
