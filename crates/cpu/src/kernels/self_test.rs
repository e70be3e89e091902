//! The check at start-up that AMX is bit-identical to VNNI, and faster.

use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use tokenmill_core::DType;

use super::{
    GEMM_SCRATCH, GemmArgs, GemmInput, InputBound, InputLayout, InputPart, Kernels, PANEL_ROWS, PLANES, Panel, Q8Block,
    SharedSlice,
};

/// Several tiles and a short one.
const ROWS: usize = 65;
/// Two chunks.
const COLUMNS: usize = 512;
const ROUNDS: usize = 4;

/// Signed codes, codes with a minimum, and centered codes with two scales in a block.
const DTYPES: [DType; 3] = [DType::Q8_0, DType::Q4_K, DType::Q6_K];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Differs,
    Slower,
    Faster,
}

/// Runs the same quantized GEMMs on two sets of kernels, and judges the first. It takes about a millisecond.
pub(super) fn compare(candidate: &dyn Kernels, reference: &dyn Kernels) -> Verdict {
    let mut candidate_time = Duration::ZERO;
    let mut reference_time = Duration::ZERO;
    for dtype in DTYPES {
        let found = run(candidate, dtype);
        let expected = run(reference, dtype);
        if found.bits != expected.bits {
            return Verdict::Differs;
        }
        candidate_time += found.best_time;
        reference_time += expected.best_time;
    }
    if candidate_time < reference_time { Verdict::Faster } else { Verdict::Slower }
}

struct Outcome {
    bits: Vec<u32>,
    best_time: Duration,
}

fn run(kernels: &dyn Kernels, dtype: DType) -> Outcome {
    let noise = |index: usize| ((index as u32).wrapping_pow(2).wrapping_mul(0x9e37_79b9) >> 24) as u8;
    let len = PANEL_ROWS * COLUMNS / dtype.block_len() * dtype.block_bytes();
    // Without this bit of their exponents, the scales are finite.
    let weights = Vec::from_iter((0..len).map(|index| noise(index) & !0x40));
    let floats = Vec::from_iter((0..ROWS * COLUMNS).map(|index| f32::from(noise(index) as i8) / 7.0));

    let layout = InputLayout { rows: ROWS, columns: COLUMNS, tile_rows: kernels.tile_rows(), bound: InputBound::Pairs };
    let mut blocks = vec![Q8Block::zeroed(); floats.len() / 32];
    let whole = InputPart { rows: 0..ROWS, chunks: 0..layout.chunks() };
    // SAFETY: no other thread has these blocks.
    unsafe { kernels.quantize(&floats, layout, whole, &SharedSlice::new(&mut blocks)) };

    let input = GemmInput {
        floats: &[],
        pairs: &[],
        shorts: &[],
        short_scales: &[],
        int8_groups: &[],
        blocks: &blocks,
        layout,
    };
    let panel = Panel::new(&weights, len / PLANES);
    let mut outputs = vec![[0.0; PANEL_ROWS]; ROWS];
    let mut scratch = vec![0.0f32; GEMM_SCRATCH + 16];
    // The thread pool's scratch memory starts on a cache line too.
    let aligned = scratch.as_ptr().addr().wrapping_neg() % 64 / 4;
    let scratch = &mut scratch[aligned..];
    let mut best_time = Duration::MAX;
    for _ in 0..ROUNDS {
        let started = Instant::now();
        let epilogue = &mut |_, _: &mut _| ();
        kernels.gemm(dtype, GemmArgs { panel, input: &input, first: 0, outputs: &mut outputs, scratch, epilogue });
        best_time = best_time.min(started.elapsed());
    }
    Outcome { bits: outputs.as_flattened().iter().map(|output| output.to_bits()).collect(), best_time }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    #[test]
    fn the_model_of_amx_passes_and_other_arithmetic_does_not() {
        let [vnni, _, amx] = Portable::wide();
        assert_ne!(compare(amx, vnni), Verdict::Differs);
        assert_eq!(compare(&amx.without_fma(), vnni), Verdict::Differs);
    }
}
