//! The single-threaded kernels, written once over [`Simd`](crate::simd::Simd).
//!
//! They know only their operands. Plans, batches, weight packing and the KV cache's storage all sit above them.

// Tiles index several arrays by the same small counters, which the compiler unrolls.
#![allow(clippy::needless_range_loop)]

mod block_dot;
mod dispatch;
mod flash_attention;
mod formats;
mod gemm_amx;
mod gemm_f8;
mod gemm_float;
mod gemm_int16;
mod gemm_int8;
mod gemm_quantized;
mod gemm_strided;
mod hadamard;
mod indexer;
mod lora;
mod microkernel;
mod operands;
mod peak;
mod pointwise;
mod quantize;
mod recurrent;
mod self_test;
mod shared_slice;
mod varlen_attention;

use std::ops::Range;

use half::f16;
use tokenmill_core::{Activation, CausalConv, DType};

pub(crate) use dispatch::{named, supported};
pub(crate) use flash_attention::{
    HeadRole, KvPage, KvSplit, MaskBounds, Queries, SCORES_LEN, SPLIT_LEN, SPLIT_PAGES, SoftmaxState,
};
pub(crate) use gemm_int8::{INT8_GROUP, Int8Group};
pub(crate) use gemm_int16::INT16_GROUP;
pub(crate) use gemm_quantized::GEMM_SCRATCH;
pub(crate) use gemm_strided::{PALETTE_RUN, TILE_WIDTH};
pub(crate) use indexer::{INDEX_LANES, IndexLanes};
pub(crate) use lora::{LORA_PREFETCH_DISTANCE, LORA_RANK};
pub(crate) use operands::{
    Epilogue, GemmArgs, GemmInput, InputFormat, PANEL_ROWS, PLANE_ROWS, PLANES, Panel, PanelOutputs,
};
pub use operands::{Floats, Palettized, Strided};
pub use peak::Peak;
pub(crate) use quantize::{InputBound, InputLayout, InputPart, Q8Block};
pub(crate) use recurrent::StateGates;
pub(crate) use shared_slice::SharedSlice;
pub(crate) use varlen_attention::{HeadRows, MAX_QUERIES, TILE_QUERIES, VarlenHead};

/// The prefetch distance, in bytes, for a plane that is read once from end to end. Twice this loses a tenth of the
/// bandwidth.
const SHORT_PREFETCH_DISTANCE: usize = 768;

/// The kernels of one instruction set.
pub(crate) trait Kernels: Sync {
    fn name(&self) -> &'static str;

    /// Whether they give the same bits as all other kernels for which this is true, on any CPU.
    fn is_reproducible(&self) -> bool;

    /// The rows in a full tile of a quantized GEMM.
    fn tile_rows(&self) -> usize;

    /// The format in which weights of this type take their input.
    fn input_format(&self, dtype: DType) -> InputFormat;

    /// Interleaves a part of an input, as floats or as BF16 pairs.
    ///
    /// # Safety
    /// No other thread may be using the words of this part.
    unsafe fn interleave(
        &self,
        format: InputFormat,
        floats: &[f32],
        layout: InputLayout,
        part: InputPart,
        words: &SharedSlice<f32>,
    );

    /// Quantizes a part of an input to 8 bits.
    ///
    /// # Safety
    /// No other thread may be using the blocks of this part.
    unsafe fn quantize(&self, floats: &[f32], layout: InputLayout, part: InputPart, blocks: &SharedSlice<Q8Block>);

    /// Quantizes a part of an input to 16 bits.
    ///
    /// # Safety
    /// No other thread may be using the words and scales of this part.
    unsafe fn quantize_int16(
        &self,
        floats: &[f32],
        layout: InputLayout,
        part: InputPart,
        words: &SharedSlice<f32>,
        scales: &SharedSlice<f32>,
    );

    /// As [`Self::gemm`], for weights that were packed as 16-bit integers.
    fn gemm_int16(&self, args: GemmArgs);

    /// Rotates a part of an input, and quantizes it to 8 bits.
    ///
    /// # Safety
    /// No other thread may be using the groups of this part.
    unsafe fn quantize_int8(
        &self,
        floats: &[f32],
        layout: InputLayout,
        part: InputPart,
        groups: &SharedSlice<Int8Group>,
    );

    /// See [`gemm_int8::quantize_weights`].
    fn quantize_int8_weights(&self, values: &[f32; INT8_GROUP], bytes: &mut [u8]) -> f32;

    /// As [`Self::gemm`], for weights that were rotated and packed as 8-bit integers.
    fn gemm_int8(&self, args: GemmArgs);

    /// The matrix multiplication (GEMM) of input rows by one panel of weights of this type. With one row, it is a GEMV.
    fn gemm(&self, dtype: DType, args: GemmArgs);

    /// Adds the start of `bias` to each row. For a matrix's last panel, it may be shorter than a row.
    fn add_bias(&self, bias: &[f32], rows: &mut [PanelOutputs]);

    /// Adds the products of some inputs and a slice of LoRA's A to `sums`. `a` has an entry for each input, and the rows
    /// of `inputs` start `stride` apart.
    fn lora_shrink(&self, inputs: &[f32], stride: usize, a: &[[f16; LORA_RANK]], sums: &mut [[f32; LORA_RANK]]);

    /// Adds the products of those sums and one panel of LoRA's B to `rows`.
    fn lora_expand(&self, shrunk: &[[f32; LORA_RANK]], b: &[[f16; PANEL_ROWS]], rows: &mut [PanelOutputs]);

    /// Multiplies each value by the activation of its gate.
    fn gate(&self, activation: Activation, gates: &[f32], values: &mut [f32]);

    /// Logit soft-capping: `cap × tanh(x / cap)`.
    fn soft_cap(&self, input: &[f32], cap: f32, output: &mut [f32]);

    /// `sums += factor × input`. `input` may be longer than `sums`.
    fn accumulate(&self, input: &[f32], factor: f32, sums: &mut [f32]);

    /// See [`recurrent::causal_conv1d`].
    fn causal_conv1d(&self, rows: &[&[f32]], conv: &CausalConv, output: &mut [f32]);

    /// See [`recurrent::delta_rule`].
    fn delta_rule(
        &self,
        vectors: &[f32],
        gates: &[StateGates],
        matrix: &mut [PanelOutputs],
        values: &mut [PanelOutputs],
    );

    /// See [`recurrent::selective_scan`].
    fn selective_scan(
        &self,
        vectors: &[f32],
        gates: &[StateGates],
        skip: f32,
        matrix: &mut [PanelOutputs],
        values: &mut [PanelOutputs],
    );

    /// See [`indexer::score_blocks`].
    fn score_blocks(&self, queries: &[f32], keys: &[IndexLanes], scores: &mut IndexLanes);

    /// RMS-normalizes each run of `scale.len()` values.
    fn rms_norm(&self, input: &[f32], scale: &[f32], epsilon: f32, output: &mut [f32]);

    /// Normalizes one row to mean 0 and variance 1, then applies a scale and a shift.
    fn layer_norm(&self, input: &[f32], scale: &[f32], shift: &[f32], epsilon: f32, output: &mut [f32]);

    /// Replaces each value by its exact GELU.
    fn gelu(&self, values: &mut [f32]);

    /// Applies RoPE to each head of one row. `angles` holds a head's cosines, then its sines.
    fn rope(&self, input: &[f32], head_size: usize, angles: &[f32], output: &mut [f32]);

    /// Quantizes one head's vector, pads it as the KV cache does, and returns its scale.
    fn quantize_head(&self, role: HeadRole, is_q8: bool, values: &[f32], shorts: &mut [i16]) -> f32;

    /// Pads `values` with zeros, and applies the [Hadamard transform](hadamard::transform).
    fn hadamard(&self, values: &[f32], rotated: &mut [f32]);

    /// Attends to one split of the KV cache, and writes a [`SoftmaxState`] for each query. `scratch` holds
    /// [`SCORES_LEN`] floats for each query and, for a latent cache, the values of one page. `next` is the split that
    /// is likely to follow, and is only prefetched.
    fn attend(&self, queries: &Queries, split: &KvSplit, next: &KvSplit, states: &mut [f32], scratch: &mut [f32]);

    /// See [`varlen_attention::attend`].
    fn attend_varlen(&self, head: &VarlenHead, scratch: &mut [f32], write: &mut dyn FnMut(usize, &[f32]));

    /// Folds the [`SoftmaxState`] of the next split into that of the splits before it.
    fn merge(&self, state: &mut [f32], next: &[f32]);

    /// See [`gemm_strided::gemm_nt`].
    fn gemm_nt(&self, left: &[f32], right: Strided, output: &mut [f32], stride: usize);

    /// See [`gemm_strided::gemm_nn`].
    fn gemm_nn(&self, left: &[f32], right: Strided, output: &mut [f32]);

    /// See [`gemm_strided::expand`].
    fn expand(&self, matrix: &Palettized, rows: Range<usize>, output: &mut [f32]);

    fn exponentiate(&self, values: &mut [f32]);

    /// Multiplies at the CPU's peak rate, and returns the number of operations.
    fn spin(&self, peak: Peak) -> usize;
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
