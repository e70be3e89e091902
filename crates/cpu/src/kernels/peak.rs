//! The fastest that the CPU can multiply, which is the limit that benchmarks compare the kernels with.

use std::hint::black_box;

use crate::simd::Simd;

const ROUNDS: usize = 2_000_000;

/// Enough independent chains to hide the latency of every unit.
const CHAINS: usize = 12;

/// Returns the number of operations, counting a product and a sum as two.
#[inline(always)]
pub(super) fn spin<S: Simd>(simd: S, bytes: bool) -> usize {
    if bytes {
        let (mut chains, factor) = black_box(([simd.splat_int(1); CHAINS], simd.splat_int(3)));
        for _ in 0..ROUNDS {
            for i in 0..CHAINS {
                chains[i] = simd.dot(chains[i], chains[i], factor);
            }
        }
        black_box(chains);
    } else {
        let (mut chains, factor) = black_box(([simd.splat(1.0); CHAINS], simd.splat(0.5)));
        for _ in 0..ROUNDS {
            for i in 0..CHAINS {
                chains[i] = simd.mul_add(chains[i], factor, factor);
            }
        }
        black_box(chains);
    }
    2 * ROUNDS * CHAINS * S::LANES * if bytes { 4 } else { 1 }
}
