//! Run-time dispatch: finds the instruction sets of this CPU, and implements [`Kernels`] for each.

use std::{ops::Range, sync::LazyLock};

use half::f16;
use tokenmill_core::{Activation, Affine, CausalConv, DType};

use super::{
    GemmArgs, HeadRole, INT8_GROUP, IndexLanes, InputFormat, InputLayout, InputPart, Int8Group, Kernels, KvSplit,
    LORA_RANK, PANEL_ROWS, Palettized, PanelOutputs, Peak, Q8Block, Queries, SharedSlice, StateGates, Strided,
    VarlenHead, enabled, flash_attention, formats, gemm_amx, gemm_f8, gemm_float, gemm_int8, gemm_int16,
    gemm_quantized, gemm_strided, hadamard, indexer, lora, microkernel, peak, pointwise, quantize, recurrent,
    self_test::{Verdict, compare},
    varlen_attention,
};
use crate::simd::{self, Simd};

/// The kernels that this CPU can run. The first is the default.
pub(crate) fn supported() -> &'static [&'static dyn Kernels] {
    static SUPPORTED: LazyLock<Vec<&dyn Kernels>> = LazyLock::new(|| with_amx(detect()));
    &SUPPORTED
}

/// The kernels of this name. Naming any other kernels keeps the process from touching AMX at all.
pub(crate) fn named(name: &str) -> Option<&'static dyn Kernels> {
    let is_named = |path: &&dyn Kernels| path.name() == name;
    detect().into_iter().find(is_named).or_else(|| supported().iter().copied().find(is_named))
}

fn erase<S: Simd>(simd: &'static S) -> &'static dyn Kernels {
    simd
}

/// Adds AMX if it is bit-identical to the best other kernels, and makes it the default if it is also faster.
fn with_amx(mut paths: Vec<&'static dyn Kernels>) -> Vec<&'static dyn Kernels> {
    #[cfg(target_arch = "x86_64")]
    let amx = simd::Avx512::detect_with_amx().map(erase);
    #[cfg(not(target_arch = "x86_64"))]
    let amx = None;
    if let Some(amx) = amx {
        match compare(amx, paths[0]) {
            Verdict::Faster => paths.insert(0, amx),
            Verdict::Slower => paths.insert(1, amx),
            Verdict::Differs => {}
        }
    }
    paths
}

fn detect() -> Vec<&'static dyn Kernels> {
    let paths = [
        #[cfg(target_arch = "x86_64")]
        simd::Avx512::detect(false).map(erase),
        // The BF16 path rounds its inputs, so its logits differ from those of the others. It comes second so that it is
        // used only when asked for.
        #[cfg(target_arch = "x86_64")]
        simd::Avx512::detect(true).map(erase),
        #[cfg(target_arch = "x86_64")]
        simd::Avx2::<true>::detect().map(erase),
        #[cfg(target_arch = "x86_64")]
        simd::Avx2::<false>::detect().map(erase),
        #[cfg(target_arch = "aarch64")]
        simd::Neon::<{ simd::I8MM }>::detect().map(erase),
        #[cfg(target_arch = "aarch64")]
        simd::Neon::<{ simd::DOTPROD }>::detect().map(erase),
        #[cfg(target_arch = "aarch64")]
        simd::Neon::<{ simd::BASELINE }>::detect().map(erase),
        simd::Portable::unfused().map(erase),
        Some(erase(simd::Portable::fused())),
    ];
    paths.into_iter().flatten().collect()
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        Simd::name(*self)
    }

    fn is_reproducible(&self) -> bool {
        self.fuses() && !self.has_bf16()
    }

    fn tile_rows(&self) -> usize {
        if self.amx().is_some() { gemm_amx::AMX_TILE_ROWS } else { gemm_quantized::tile_rows::<S>() }
    }

    fn input_format(&self, dtype: DType) -> InputFormat {
        match dtype {
            DType::BF16 if self.has_bf16() => InputFormat::Pairs,
            DType::F32 | DType::F16 | DType::BF16 | DType::F8 { .. } => InputFormat::Floats,
            _ => InputFormat::Blocks(formats::input_bound(dtype)),
        }
    }

    unsafe fn interleave(
        &self,
        format: InputFormat,
        floats: &[f32],
        layout: InputLayout,
        part: InputPart,
        words: &SharedSlice<f32>,
    ) {
        // SAFETY: the caller has this part to itself.
        enabled!(*self, unsafe {
            match format {
                InputFormat::Pairs => gemm_float::interleave::<2>(floats, layout, part, words),
                _ => gemm_float::interleave::<1>(floats, layout, part, words),
            }
        })
    }

    unsafe fn quantize(&self, floats: &[f32], layout: InputLayout, part: InputPart, blocks: &SharedSlice<Q8Block>) {
        // SAFETY: the caller has this part to itself.
        enabled!(*self, unsafe { quantize::quantize(*self, floats, layout, part, blocks) })
    }

    unsafe fn quantize_int16(
        &self,
        floats: &[f32],
        layout: InputLayout,
        part: InputPart,
        words: &SharedSlice<f32>,
        scales: &SharedSlice<f32>,
    ) {
        // SAFETY: the caller has this part to itself.
        enabled!(*self, unsafe { gemm_int16::quantize(*self, floats, layout, part, words, scales) })
    }

    fn gemm_int16(&self, args: GemmArgs) {
        gemm_int16::gemm(*self, args);
    }

    unsafe fn quantize_int8(
        &self,
        floats: &[f32],
        layout: InputLayout,
        part: InputPart,
        groups: &SharedSlice<Int8Group>,
    ) {
        // SAFETY: the caller has this part to itself.
        enabled!(*self, unsafe { gemm_int8::quantize(*self, floats, layout, part, groups) })
    }

    fn quantize_int8_weights(&self, values: &[f32; INT8_GROUP], bytes: &mut [u8]) -> f32 {
        enabled!(*self, gemm_int8::quantize_weights(*self, values, bytes))
    }

    fn gemm_int8(&self, args: GemmArgs) {
        gemm_int8::gemm(*self, args);
    }

    fn gemm(&self, dtype: DType, args: GemmArgs) {
        use formats::*;
        let gemm = match dtype {
            DType::F32 => return gemm_float::gemm::<S, microkernel::F32, 1>(*self, args),
            DType::F16 => return gemm_float::gemm::<S, microkernel::F16, 1>(*self, args),
            DType::BF16 if const { S::MAY_HAVE_BF16 } && self.has_bf16() => {
                return gemm_float::gemm::<S, microkernel::Bf16Pairs, 2>(*self, args);
            }
            DType::BF16 => return gemm_float::gemm::<S, microkernel::Bf16, 1>(*self, args),
            DType::Q8_0 => gemm_quantized::gemm::<S, Q8_0>,
            DType::Q4_0 => gemm_quantized::gemm::<S, Q4_0>,
            DType::Q4_1 => gemm_quantized::gemm::<S, Q4_1>,
            DType::Q5_0 => gemm_quantized::gemm::<S, Q5_0>,
            DType::Q5_1 => gemm_quantized::gemm::<S, Q5_1>,
            DType::Q2_K => gemm_quantized::gemm::<S, Q2K>,
            DType::Q3_K => gemm_quantized::gemm::<S, Q3K>,
            DType::Q4_K => gemm_quantized::gemm::<S, Q4K>,
            DType::Q5_K => gemm_quantized::gemm::<S, Q5K>,
            DType::Q6_K => gemm_quantized::gemm::<S, Q6K>,
            DType::IQ4_NL => gemm_quantized::gemm::<S, Iq4Nl>,
            DType::IQ4_XS => gemm_quantized::gemm::<S, Iq4Xs>,
            DType::MXFP4 => gemm_quantized::gemm::<S, Mxfp4>,
            DType::NVFP4 => gemm_quantized::gemm::<S, Nvfp4>,
            DType::TQ1_0 => gemm_quantized::gemm::<S, Tq1>,
            DType::TQ2_0 => gemm_quantized::gemm::<S, Tq2>,
            DType::Q1_0 => gemm_quantized::gemm::<S, Q1_0>,
            DType::Q2_0 => gemm_quantized::gemm::<S, Q2_0>,
            DType::IQ1_S => gemm_quantized::gemm::<S, Iq1S>,
            DType::IQ1_M => gemm_quantized::gemm::<S, Iq1M>,
            DType::IQ2_XXS => gemm_quantized::gemm::<S, Iq2Xxs>,
            DType::IQ2_XS => gemm_quantized::gemm::<S, Iq2Xs>,
            DType::IQ2_S => gemm_quantized::gemm::<S, Iq2S>,
            DType::IQ3_XXS => gemm_quantized::gemm::<S, Iq3Xxs>,
            DType::IQ3_S => gemm_quantized::gemm::<S, Iq3S>,
            DType::Affine(Affine { bits: 1, .. }) => gemm_quantized::gemm::<S, Int1>,
            DType::Affine(Affine { bits: 2, .. }) => gemm_quantized::gemm::<S, Int2>,
            DType::Affine(Affine { bits: 3, .. }) => gemm_quantized::gemm::<S, Int3>,
            DType::Affine(Affine { bits: 4, .. }) => gemm_quantized::gemm::<S, Int4>,
            DType::Affine(Affine { bits: 5, .. }) => gemm_quantized::gemm::<S, Int5>,
            DType::Affine(Affine { bits: 6, .. }) => gemm_quantized::gemm::<S, Int6>,
            DType::Affine(_) => gemm_quantized::gemm::<S, Int8>,
            DType::F8 { .. } => gemm_f8::gemm::<S>,
        };
        gemm(*self, dtype, args);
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

    fn causal_conv1d(&self, rows: &[&[f32]], conv: &CausalConv, output: &mut [f32]) {
        enabled!(*self, recurrent::causal_conv1d(*self, rows, conv, output))
    }

    fn delta_rule(
        &self,
        vectors: &[f32],
        gates: &[StateGates],
        matrix: &mut [PanelOutputs],
        values: &mut [PanelOutputs],
    ) {
        enabled!(*self, recurrent::delta_rule(*self, vectors, gates, matrix, values))
    }

    fn selective_scan(
        &self,
        vectors: &[f32],
        gates: &[StateGates],
        skip: f32,
        matrix: &mut [PanelOutputs],
        values: &mut [PanelOutputs],
    ) {
        enabled!(*self, recurrent::selective_scan(*self, vectors, gates, skip, matrix, values))
    }

    fn score_blocks(&self, queries: &[f32], keys: &[IndexLanes], scores: &mut IndexLanes) {
        enabled!(*self, indexer::score_blocks(*self, queries, keys, scores))
    }

    fn rms_norm(&self, input: &[f32], scale: &[f32], epsilon: f32, output: &mut [f32]) {
        enabled!(*self, pointwise::rms_norm(input, scale, epsilon, output))
    }

    fn layer_norm(&self, input: &[f32], scale: &[f32], shift: &[f32], epsilon: f32, output: &mut [f32]) {
        enabled!(*self, pointwise::layer_norm(input, scale, shift, epsilon, output))
    }

    fn add_bias(&self, bias: &[f32], rows: &mut [PanelOutputs]) {
        enabled!(*self, pointwise::add_bias(*self, bias, rows))
    }

    fn lora_shrink(&self, inputs: &[f32], stride: usize, a: &[[f16; LORA_RANK]], sums: &mut [[f32; LORA_RANK]]) {
        lora::accumulate(*self, inputs, stride, a, sums);
    }

    fn lora_expand(&self, shrunk: &[[f32; LORA_RANK]], b: &[[f16; PANEL_ROWS]], rows: &mut [PanelOutputs]) {
        lora::accumulate(*self, shrunk.as_flattened(), LORA_RANK, b, rows);
    }

    fn gelu(&self, values: &mut [f32]) {
        enabled!(*self, pointwise::gelu(*self, values))
    }

    fn rope(&self, input: &[f32], head_size: usize, angles: &[f32], output: &mut [f32]) {
        enabled!(*self, pointwise::rope(input, head_size, angles, output))
    }

    fn quantize_head(&self, role: HeadRole, is_q8: bool, values: &[f32], shorts: &mut [i16]) -> f32 {
        enabled!(*self, flash_attention::quantize_head(*self, role, is_q8, values, shorts))
    }

    fn hadamard(&self, values: &[f32], rotated: &mut [f32]) {
        rotated[..values.len()].copy_from_slice(values);
        rotated[values.len()..].fill(0.0);
        enabled!(*self, hadamard::transform(*self, rotated))
    }

    fn attend(&self, queries: &Queries, split: &KvSplit, next: &KvSplit, states: &mut [f32], scratch: &mut [f32]) {
        if split.is_q8 {
            flash_attention::attend::<S, microkernel::BytePairs>(*self, queries, split, next, states, scratch);
        } else {
            flash_attention::attend::<S, microkernel::ShortPairs>(*self, queries, split, next, states, scratch);
        }
    }

    fn attend_varlen(&self, head: &VarlenHead, scratch: &mut [f32], write: &mut dyn FnMut(usize, &[f32])) {
        varlen_attention::attend(*self, head, scratch, write);
    }

    fn merge(&self, state: &mut [f32], next: &[f32]) {
        enabled!(*self, flash_attention::merge(state, next))
    }

    fn gemm_nt(&self, left: &[f32], right: Strided, output: &mut [f32], stride: usize) {
        gemm_strided::gemm_nt(*self, left, right, output, stride);
    }

    fn gemm_nn(&self, left: &[f32], right: Strided, output: &mut [f32]) {
        gemm_strided::gemm_nn(*self, left, right, output);
    }

    fn expand(&self, matrix: &Palettized, rows: Range<usize>, output: &mut [f32]) {
        gemm_strided::expand(*self, matrix, rows, output);
    }

    fn exponentiate(&self, values: &mut [f32]) {
        enabled!(*self, gemm_strided::exponentiate(*self, values))
    }

    fn spin(&self, peak: Peak) -> usize {
        enabled!(*self, peak::spin(*self, peak))
    }
}
