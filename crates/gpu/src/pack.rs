//! The layout of weights on the GPU. They keep their own bits, but each row is sorted into planes: one field of all its
//! blocks after another. Neighbouring threads then read neighbouring, aligned words.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
    thread,
};

use tokenmill_core::{DType, IQ4_VALUES, MXFP4_VALUES, Result, Weight, error};
use wgpu::Buffer;

use crate::{context::Context, shader::Kernel};

/// Shaders take weights in blocks of this many values, and in words of this many bytes.
pub(crate) const BLOCK: usize = 32;
const WORD: usize = 16;

/// What a thread packs at once, and how many such pieces may be on their way.
const PIECE_BYTES: usize = 2 << 20;
const PIECES_IN_FLIGHT: usize = 32;

/// How the rows of one type and length are laid out.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub columns: usize,
}

impl Layout {
    pub fn of(weight: &Weight) -> Self {
        Self { dtype: weight.dtype(), columns: weight.columns() }
    }

    /// The size of a block, for floats that of 32 of them, and its bytes that go into each plane.
    fn fields(self) -> (usize, &'static [Range<usize>]) {
        const FLOATS: [Range<usize>; 8] = [0..16, 16..32, 32..48, 48..64, 64..80, 80..96, 96..112, 112..128];
        let fields: &[Range<usize>] = match self.dtype {
            DType::F32 => return (128, &FLOATS),
            DType::F16 | DType::BF16 => return (64, &FLOATS[..4]),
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
        };
        (self.dtype.block_bytes(), fields)
    }

    fn plane_bytes(self) -> impl Iterator<Item = usize> {
        let blocks = self.columns.div_ceil(self.dtype.block_len().max(BLOCK));
        self.fields().1.iter().map(move |field| (blocks * field.len()).next_multiple_of(WORD))
    }

    pub fn row_bytes(self) -> usize {
        self.plane_bytes().sum()
    }

    /// `packed` must be zeros.
    fn pack(self, row: &[u8], mut packed: &mut [u8]) {
        let (block_bytes, fields) = self.fields();
        for (field, len) in fields.iter().zip(self.plane_bytes()) {
            let plane;
            (plane, packed) = packed.split_at_mut(len);
            for (block, place) in row.chunks(block_bytes).zip(plane.chunks_exact_mut(field.len())) {
                let bytes = &block[field.start.min(block.len())..field.end.min(block.len())];
                place[..bytes.len()].copy_from_slice(bytes);
            }
        }
    }

    /// Tells `blocks.wgsl` what it reads.
    pub fn describe(self, kernel: Kernel) -> Kernel {
        use DType::*;
        let starts = self.plane_bytes().scan(0, |next, len| Some(std::mem::replace(next, *next + len) / WORD));
        let raw_len = match self.dtype {
            F32 => 8,
            Q3_K | Q5_K | Q6_K => 5,
            F16 | BF16 => 4,
            Q8_0 | Q2_K | Q4_K => 3,
            Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL | IQ4_XS | MXFP4 => 2,
        };
        let code_values: &[i8] = match self.dtype {
            IQ4_NL | IQ4_XS => &IQ4_VALUES,
            MXFP4 => &MXFP4_VALUES,
            _ => &[],
        };
        let words =
            code_values.as_chunks().0.iter().map(|bytes: &[i8; 4]| u32::from_le_bytes(bytes.map(i8::cast_unsigned)));
        kernel
            .sizes([("columns", self.columns), ("blocks", self.columns.div_ceil(BLOCK))])
            .sizes([("row_len", self.row_bytes() / WORD), ("raw_len", raw_len)])
            .set("dtype", self.dtype.to_string())
            .set("planes", Vec::from_iter(starts))
            .set("code_values", Vec::from_iter(words))
            .set("is_float", self.dtype.is_float())
            .set("has_minimum", matches!(self.dtype, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K))
            .set("has_two_scales", matches!(self.dtype, Q2_K | Q3_K | Q6_K))
    }
}

/// Some rows of one weight, or of two by turns.
#[derive(Clone)]
pub(crate) struct Run<'a> {
    pub weights: Vec<&'a Weight>,
    pub rows: Range<usize>,
}

impl<'a> Run<'a> {
    /// The size of a row of each weight.
    fn step_bytes(&self) -> usize {
        self.weights.len() * Layout::of(self.weights[0]).row_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.rows.len() * self.step_bytes()
    }

    pub fn pieces(&self, most_bytes: usize) -> impl Iterator<Item = Self> + use<'a> {
        let (Self { weights, rows }, len) = (self.clone(), (most_bytes / self.step_bytes()).max(1));
        rows.clone()
            .step_by(len)
            .map(move |first| Self { weights: weights.clone(), rows: first..rows.end.min(first + len) })
    }

    /// Appends its rows. They are read from the file, so that none stays in memory.
    pub fn pack(&self, packed: &mut Vec<u8>, scratch: &mut Vec<u8>) -> Result<()> {
        let (layout, start) = (Layout::of(self.weights[0]), packed.len());
        packed.resize(start + self.bytes(), 0);
        for (turn, weight) in self.weights.iter().enumerate() {
            scratch.resize(weight.row_bytes() + weight.row_slice_len(self.rows.clone()), 0);
            let (converted, stored) = scratch.split_at_mut(weight.row_bytes());
            let row_slice = weight.read(self.rows.clone(), stored)?;
            let places = packed[start..].chunks_mut(layout.row_bytes()).skip(turn).step_by(self.weights.len());
            self.rows.clone().zip(places).for_each(|(row, place)| layout.pack(row_slice.row(row, converted), place));
        }
        Ok(())
    }
}

/// Packs runs into their buffers, one after another in each.
pub(crate) fn upload(context: &Context, threads: usize, matrices: &[(&Buffer, &[Run])]) -> Result<()> {
    let pieces = matrices.iter().flat_map(|&(buffer, runs)| {
        let pieces = runs.iter().flat_map(|run| run.pieces(PIECE_BYTES));
        pieces.scan(0, move |next, piece| Some((buffer, std::mem::replace(next, *next + piece.bytes()), piece)))
    });
    let pieces = Mutex::new((1usize..).zip(pieces));
    let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        let (mut packed, mut scratch) = (Vec::new(), Vec::new());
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
        let helpers =
            Vec::from_iter((1..threads.min(8)).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()));
        let stopped = |_| Err(error!(Runtime, "a thread that packs weights has stopped"));
        helpers.into_iter().fold(work(), |result, helper| result.and(helper.join().unwrap_or_else(stopped)))
    })?;
    context.flush()
}
