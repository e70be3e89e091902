//! The normalized Walsh-Hadamard transform.
//!
//! It preserves dot products, and spreads out the few outliers that keys and activations tend to have. With 8 bits,
//! those would leave the other elements only a few quantization steps.

use super::pointwise::{WAYS, load, store};
use crate::simd::Simd;

/// For the gaps 1, 2, 4 and 8, the sign of each lane's own value in its butterfly.
const SIGNS: [[f32; WAYS]; 4] = [
    [1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0],
    [1.0, 1.0, -1.0, -1.0, 1.0, 1.0, -1.0, -1.0, 1.0, 1.0, -1.0, -1.0, 1.0, 1.0, -1.0, -1.0],
    [1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0, 1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0],
    [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0],
];

/// Transforms each block of `values`, whose length is a multiple of [`WAYS`]. A block is the largest power of two that
/// divides that length.
#[inline(always)]
pub(super) fn transform<S: Simd>(simd: S, values: &mut [f32]) {
    let block_len = 1usize << values.len().trailing_zeros();
    let factor = simd.splat((block_len as f32).sqrt().recip());
    for values in values.chunks_exact_mut(S::LANES) {
        let mut x = simd.mul(load(simd, values), factor);
        for power in 0..S::LANES.ilog2() as usize {
            x = simd.mul_add(x, load(simd, &SIGNS[power]), simd.swap_lanes(x, 1 << power));
        }
        store(simd, values, x);
    }
    for power in S::LANES.ilog2()..block_len.ilog2() {
        for pair in values.chunks_exact_mut(2 << power) {
            let (low, high) = pair.split_at_mut(1 << power);
            for (low, high) in low.chunks_exact_mut(S::LANES).zip(high.chunks_exact_mut(S::LANES)) {
                let (a, b) = (load(simd, low), load(simd, high));
                store(simd, low, simd.add(a, b));
                store(simd, high, simd.mul_add(b, simd.splat(-1.0), a));
            }
        }
    }
}
