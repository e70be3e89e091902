//! The kernels, written once over [`Simd`]. They are single-threaded, and know nothing of plans or batches.

// Tiles index several arrays by the same small counters, which the compiler unrolls.
#![allow(clippy::needless_range_loop)]

mod activations;
mod attention;
mod blocks;
mod float;
mod formats;
mod peak;
mod pointwise;
mod quantized;
mod recurrent;
mod tiles;
mod unpacked;

use std::ops::Range;

use tokenmill_core::{Activation, DType};

pub(crate) use activations::{Block, Layout};
pub(crate) use attention::{Queries, Reach, Role, SCORES_LEN, SEGMENT, Segment, Summary};
pub(crate) use quantized::UNPACKED_FLOATS;
pub(crate) use unpacked::{RUN, TILE_WIDTH};

use crate::{
    algebra::{Palettized, Strided},
    buffer::Shared,
    pack::{STRIP, Strip},
    simd::{ByteProduct, Simd},
};

/// How far ahead each plane is prefetched when it is read straight through. Twice this loses a tenth of the bandwidth.
const SHORT_LEAD: usize = 768;

/// One row's results for one strip.
pub(crate) type Outputs = [f32; STRIP];

/// A form in which weights take their input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Floats,
    /// BF16, two to a word.
    Pairs,
    /// Blocks of 8 bits, perhaps with [`Layout::bounded_pairs`].
    Blocks {
        bounded_pairs: bool,
    },
}

/// The input of an op in the order in which products read it, in each [`Form`] that one of its weights takes.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub floats: &'a [f32],
    pub pairs: &'a [f32],
    pub blocks: &'a [Block],
    pub layout: Layout,
}

/// Gets each run of outputs, after its index, as soon as it is complete. Its stores then overlap the next tile.
pub(crate) type Finish<'a> = dyn FnMut(usize, &mut [Outputs]) + 'a;

/// The product of one strip and whole tiles of rows, from row `first` on.
pub(crate) struct Job<'a> {
    pub strip: Strip<'a>,
    pub input: &'a Input<'a>,
    pub first: usize,
    pub outputs: &'a mut [Outputs],
    /// It holds [`UNPACKED_FLOATS`].
    pub scratch: &'a mut [f32],
    pub finish: &'a mut Finish<'a>,
}

/// The kernels of one instruction set.
pub(crate) trait Kernels: Sync {
    fn name(&self) -> &'static str;

    /// The rows in a full tile of a quantized product.
    fn tile_rows(&self) -> usize;

    fn form_for(&self, dtype: DType) -> Form;

    /// Puts whole tiles of rows in the form of floats, or of pairs.
    ///
    /// # Safety
    /// No other thread may be using the words of these rows.
    unsafe fn interleave(&self, form: Form, floats: &[f32], layout: Layout, rows: Range<usize>, words: &Shared<f32>);

    /// Quantizes whole tiles of rows.
    ///
    /// # Safety
    /// No other thread may be using the blocks of these rows.
    unsafe fn quantize(&self, floats: &[f32], layout: Layout, rows: Range<usize>, blocks: &Shared<Block>);

    fn product(&self, dtype: DType, job: Job);

    /// Multiplies each value by the activation of its gate.
    fn gate(&self, activation: Activation, gates: &[f32], values: &mut [f32]);

    fn soft_cap(&self, input: &[f32], cap: f32, output: &mut [f32]);

    /// Adds a multiple of the start of `input` to `sums`.
    fn accumulate(&self, input: &[f32], factor: f32, sums: &mut [f32]);

    /// See [`recurrent::convolve`].
    fn convolve(&self, rows: &[&[f32]], taps: &[f32], output: &mut [f32]);

    /// See [`recurrent::recur`].
    fn recur(&self, vectors: &[f32], factors: &[[f32; 2]], matrix: &mut [Outputs], values: &mut [Outputs]);

    /// RMS-normalizes each run of `scale.len()` values.
    fn norm(&self, input: &[f32], scale: &[f32], epsilon: f32, output: &mut [f32]);

    /// Standardizes one row, then applies a scale and a shift.
    fn layer_norm(&self, input: &[f32], scale_and_shift: [&[f32]; 2], epsilon: f32, output: &mut [f32]);

    fn gelu(&self, input: &[f32], output: &mut [f32]);

    /// Rotates each head of one row. `angles` holds a head's cosines, then its sines.
    fn rope(&self, input: &[f32], head_size: usize, angles: &[f32], output: &mut [f32]);

    /// Rounds a head's vector to integers, pads it as pages do, and returns its scale.
    fn round_head(&self, role: Role, is_q8: bool, values: &[f32], shorts: &mut [i16]) -> f32;

    /// See [`attention::spread`].
    fn spread(&self, values: &[f32], spread: &mut [f32]);

    /// Attends to the first segment, and writes a [`Summary`] for each query. `scratch` holds [`SCORES_LEN`] for each.
    /// The second segment is the one that is likely to be next.
    fn attend(&self, queries: &Queries, segments: [Segment; 2], summaries: &mut [f32], scratch: &mut [f32]);

    /// Folds the [`Summary`] of the next segment into that of the segments before it.
    fn merge(&self, summary: &mut [f32], next: &[f32]);

    /// See [`unpacked::dots`].
    fn dots(&self, left: &[f32], right: Strided, output: &mut [f32], stride: usize);

    /// See [`unpacked::blend`].
    fn blend(&self, left: &[f32], right: Strided, output: &mut [f32]);

    /// See [`unpacked::expand`].
    fn expand(&self, matrix: &Palettized, rows: Range<usize>, output: &mut [f32]);

    fn exponentiate(&self, values: &mut [f32]);

    /// Does nothing but multiply bytes or floats, and returns the number of operations.
    fn spin(&self, bytes: bool) -> usize;
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        Simd::name(*self)
    }

    fn tile_rows(&self) -> usize {
        quantized::tile_rows::<S>()
    }

    fn form_for(&self, dtype: DType) -> Form {
        let has_wide_codes = matches!(dtype, DType::Q8_0 | DType::IQ4_NL | DType::IQ4_XS);
        match dtype {
            DType::BF16 if self.has_bf16() => Form::Pairs,
            _ if dtype.is_float() => Form::Floats,
            _ => Form::Blocks { bounded_pairs: has_wide_codes && S::BYTE_PRODUCT == ByteProduct::UnsignedPairs },
        }
    }

    unsafe fn interleave(&self, form: Form, floats: &[f32], layout: Layout, rows: Range<usize>, words: &Shared<f32>) {
        // SAFETY: the caller's promise is the one that is needed.
        enabled!(*self, unsafe {
            match form {
                Form::Pairs => float::interleave::<2>(floats, layout, rows, words),
                _ => float::interleave::<1>(floats, layout, rows, words),
            }
        })
    }

    unsafe fn quantize(&self, floats: &[f32], layout: Layout, rows: Range<usize>, blocks: &Shared<Block>) {
        // SAFETY: the caller's promise is the one that is needed.
        enabled!(*self, unsafe { activations::quantize(*self, floats, layout, rows, blocks) })
    }

    fn product(&self, dtype: DType, job: Job) {
        use formats::*;
        let product = match dtype {
            DType::F32 => float::product::<S, tiles::F32, 1>,
            DType::F16 => float::product::<S, tiles::F16, 1>,
            DType::BF16 if self.has_bf16() => float::product::<S, tiles::Bf16Pairs, 2>,
            DType::BF16 => float::product::<S, tiles::Bf16, 1>,
            DType::Q8_0 => quantized::product::<S, Q8_0>,
            DType::Q4_0 => quantized::product::<S, Q4_0>,
            DType::Q4_1 => quantized::product::<S, Q4_1>,
            DType::Q5_0 => quantized::product::<S, Q5_0>,
            DType::Q5_1 => quantized::product::<S, Q5_1>,
            DType::Q2_K => quantized::product::<S, Q2K>,
            DType::Q3_K => quantized::product::<S, Q3K>,
            DType::Q4_K => quantized::product::<S, Q4K>,
            DType::Q5_K => quantized::product::<S, Q5K>,
            DType::Q6_K => quantized::product::<S, Q6K>,
            DType::IQ4_NL => quantized::product::<S, Iq4Nl>,
            DType::IQ4_XS => quantized::product::<S, Iq4Xs>,
            DType::MXFP4 => quantized::product::<S, Mxfp4>,
        };
        product(*self, job);
    }

    fn gate(&self, activation: Activation, gates: &[f32], values: &mut [f32]) {
        enabled!(*self, pointwise::gate(*self, activation, gates, values))
    }

    fn soft_cap(&self, input: &[f32], cap: f32, output: &mut [f32]) {
        enabled!(*self, pointwise::soft_cap(*self, input, cap, output))
    }

    fn accumulate(&self, input: &[f32], factor: f32, sums: &mut [f32]) {
        enabled!(*self, pointwise::accumulate(input, factor, sums))
    }

    fn convolve(&self, rows: &[&[f32]], taps: &[f32], output: &mut [f32]) {
        enabled!(*self, recurrent::convolve(*self, rows, taps, output))
    }

    fn recur(&self, vectors: &[f32], factors: &[[f32; 2]], matrix: &mut [Outputs], values: &mut [Outputs]) {
        enabled!(*self, recurrent::recur(*self, vectors, factors, matrix, values))
    }

    fn norm(&self, input: &[f32], scale: &[f32], epsilon: f32, output: &mut [f32]) {
        enabled!(*self, pointwise::norm(input, scale, epsilon, output))
    }

    fn layer_norm(&self, input: &[f32], scale_and_shift: [&[f32]; 2], epsilon: f32, output: &mut [f32]) {
        enabled!(*self, pointwise::layer_norm(input, scale_and_shift, epsilon, output))
    }

    fn gelu(&self, input: &[f32], output: &mut [f32]) {
        enabled!(*self, pointwise::gelu(*self, input, output))
    }

    fn rope(&self, input: &[f32], head_size: usize, angles: &[f32], output: &mut [f32]) {
        enabled!(*self, pointwise::rope(input, head_size, angles, output))
    }

    fn round_head(&self, role: Role, is_q8: bool, values: &[f32], shorts: &mut [i16]) -> f32 {
        enabled!(*self, attention::round_head(*self, role, is_q8, values, shorts))
    }

    fn spread(&self, values: &[f32], spread: &mut [f32]) {
        enabled!(*self, attention::spread(values, spread))
    }

    fn attend(&self, queries: &Queries, segments: [Segment; 2], summaries: &mut [f32], scratch: &mut [f32]) {
        match segments[0].head.is_q8() {
            true => attention::attend::<S, tiles::BytePairs>(*self, queries, segments, summaries, scratch),
            false => attention::attend::<S, tiles::ShortPairs>(*self, queries, segments, summaries, scratch),
        }
    }

    fn merge(&self, summary: &mut [f32], next: &[f32]) {
        enabled!(*self, attention::merge(summary, next))
    }

    fn dots(&self, left: &[f32], right: Strided, output: &mut [f32], stride: usize) {
        unpacked::dots(*self, left, right, output, stride);
    }

    fn blend(&self, left: &[f32], right: Strided, output: &mut [f32]) {
        unpacked::blend(*self, left, right, output);
    }

    fn expand(&self, matrix: &Palettized, rows: Range<usize>, output: &mut [f32]) {
        unpacked::expand(*self, matrix, rows, output);
    }

    fn exponentiate(&self, values: &mut [f32]) {
        enabled!(*self, unpacked::exponentiate(*self, values))
    }

    fn spin(&self, bytes: bool) -> usize {
        enabled!(*self, peak::spin(*self, bytes))
    }
}

/// Evaluates an expression in a function of its own that is compiled for the instruction set.
macro_rules! enabled {
    ($simd:expr, $body:expr) => {
        $simd.enable(
            #[inline(always)]
            move || $body,
        )
    };
}
use enabled;

/// Repeats a block with a counter, which is a constant in each copy if the instruction set unrolls.
macro_rules! unroll {
    ($simd:ty, $counter:ident in 0..4, $body:block) => { unroll!(@ $simd, $counter, $body, 4, 0 1 2 3) };
    ($simd:ty, $counter:ident in 0..8, $body:block) => { unroll!(@ $simd, $counter, $body, 8, 0 1 2 3 4 5 6 7) };
    (@ $simd:ty, $counter:ident, $body:block, $count:literal, $($value:literal)+) => {
        if const { <$simd>::UNROLLS } {
            $({
                let $counter: usize = $value;
                $body
            })+
        } else {
            // Hiding the bound keeps the compiler from unrolling it after all.
            for $counter in 0..std::hint::black_box::<usize>($count) $body
        }
    };
}
use unroll;
