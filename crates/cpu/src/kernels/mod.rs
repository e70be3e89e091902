//! The kernels, written once over [`Simd`]. They are single-threaded, and know nothing of plans or batches.

// Tiles index several arrays by the same small counters, which the compiler unrolls.
#![allow(clippy::needless_range_loop)]

mod activations;
mod attention;
mod float;
mod formats;
mod peak;
mod pointwise;
mod quantized;

use std::ops::Range;

use tokenmill_core::DType;

pub(crate) use activations::{Block, Layout};
pub(crate) use attention::{Queries, SEGMENT, SEGMENT_SCRATCH, Summary};
pub(crate) use quantized::UNPACKED_FLOATS;

use crate::{buffer::Shared, pack::STRIP, pages::Head, simd::Simd};

/// One row's results for one strip.
pub(crate) type Outputs = [f32; STRIP];

/// The input of a product.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub floats: &'a [f32],
    /// The same values in 8 bits, if any of the op's weights is quantized.
    pub blocks: &'a [Block],
    pub layout: Layout,
}

/// The kernels of one instruction set.
pub(crate) trait Kernels: Sync {
    fn name(&self) -> &'static str;

    /// The rows in a full tile of a quantized product.
    fn tile_rows(&self) -> usize;

    /// Quantizes whole tiles of rows.
    ///
    /// # Safety
    /// No other thread may be using the blocks of these rows.
    unsafe fn quantize(&self, floats: &[f32], layout: Layout, rows: Range<usize>, blocks: &Shared<Block>);

    /// Multiplies whole tiles of rows, from row `first` on, by a packed strip. `scratch` holds [`UNPACKED_FLOATS`].
    fn product(
        &self,
        dtype: DType,
        strip: &[u8],
        input: &Input,
        first: usize,
        outputs: &mut [Outputs],
        scratch: &mut [f32],
    );

    /// Replaces `up` by `silu(gate) × up`.
    fn gate(&self, gate: &[Outputs], up: &mut [Outputs]);

    /// RMS-normalizes each run of `scale.len()` values.
    fn norm(&self, input: &[f32], scale: &[f32], epsilon: f32, output: &mut [f32]);

    /// Rotates each head of one row. `angles` holds a head's cosines, then its sines.
    fn rope(&self, input: &[f32], angles: &[f32], output: &mut [f32]);

    /// Attends to one segment, and writes a [`Summary`] for each query. `scratch` holds [`SEGMENT_SCRATCH`].
    fn attend(&self, queries: &Queries, head: &Head, segment: usize, summaries: &mut [f32], scratch: &mut [f32]);

    /// Folds the [`Summary`] of the next segment into that of the segments before it.
    fn merge(&self, summary: &mut [f32], next: &[f32]);

    /// Does nothing but multiply bytes or floats, and returns the number of operations.
    fn spin(&self, bytes: bool) -> usize;
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn tile_rows(&self) -> usize {
        quantized::tile_rows::<S>()
    }

    unsafe fn quantize(&self, floats: &[f32], layout: Layout, rows: Range<usize>, blocks: &Shared<Block>) {
        // SAFETY: the caller's promise is the one that is needed.
        enabled!(*self, unsafe { activations::quantize(*self, floats, layout, rows, blocks) })
    }

    fn product(
        &self,
        dtype: DType,
        strip: &[u8],
        input: &Input,
        first: usize,
        outputs: &mut [Outputs],
        scratch: &mut [f32],
    ) {
        use formats::*;
        let product = match dtype {
            DType::F32 => float::product::<S, float::F32>,
            DType::F16 => float::product::<S, float::F16>,
            DType::BF16 => float::product::<S, float::Bf16>,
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
        product(*self, strip, input, first, outputs, scratch);
    }

    fn gate(&self, gate: &[Outputs], up: &mut [Outputs]) {
        enabled!(*self, pointwise::gate(*self, gate.as_flattened(), up.as_flattened_mut()))
    }

    fn norm(&self, input: &[f32], scale: &[f32], epsilon: f32, output: &mut [f32]) {
        enabled!(*self, pointwise::norm(input, scale, epsilon, output))
    }

    fn rope(&self, input: &[f32], angles: &[f32], output: &mut [f32]) {
        enabled!(*self, pointwise::rope(input, angles, output))
    }

    fn attend(&self, queries: &Queries, head: &Head, segment: usize, summaries: &mut [f32], scratch: &mut [f32]) {
        attention::attend(*self, queries, head, segment, summaries, scratch);
    }

    fn merge(&self, summary: &mut [f32], next: &[f32]) {
        enabled!(*self, attention::merge(summary, next))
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

/// Repeats a block with a counter from 0 to 7, which is a constant in each copy if the instruction set unrolls.
macro_rules! unroll_8 {
    ($simd:ty, $counter:ident, $body:block) => {
        if const { <$simd>::UNROLLS } {
            unroll_8!(@each $counter, $body, 0 1 2 3 4 5 6 7)
        } else {
            // Hiding the bound keeps the compiler from unrolling it after all.
            for $counter in 0..std::hint::black_box(8usize) $body
        }
    };
    (@each $counter:ident, $body:block, $($value:literal)+) => {{
        $({
            let $counter: usize = $value;
            $body
        })+
    }};
}
use unroll_8;
