//! The fastest that the CPU can multiply, which is the limit that benchmarks compare the kernels with.

use std::hint::black_box;

use super::unroll;
use crate::simd::{ByteProduct, Simd};

const ROUNDS: usize = 2_000_000;

/// Enough independent chains to hide the latency of every unit.
const CHAINS: usize = 12;

/// The blocks that are multiplied side by side. Each takes three registers.
const BLOCKS: usize = 4;

/// A loop that works only on registers.
#[derive(Clone, Copy)]
pub enum Peak {
    /// Multiply-adds of f32.
    Floats,
    /// Dot products of bytes.
    Bytes,
    /// What a quantized GEMM cannot do without: for each block of 32 weights, its dot products, then widening their
    /// sum, scaling it and adding it to a total.
    Blocks {
        /// Whether the codes have 8 bits. AVX2 must then widen after every dot product.
        wide_codes: bool,
    },
}

/// Returns the number of operations, counting a product and a sum as two.
#[inline(always)]
pub(super) fn spin<S: Simd>(simd: S, peak: Peak) -> usize {
    match peak {
        Peak::Floats => spin_floats(simd),
        Peak::Bytes => spin_bytes(simd),
        Peak::Blocks { wide_codes: true } if S::BYTE_PRODUCT == ByteProduct::UnsignedPairs => spin_blocks::<S, 1>(simd),
        Peak::Blocks { .. } => spin_blocks::<S, 8>(simd),
    }
}

#[inline(always)]
fn spin_floats<S: Simd>(simd: S) -> usize {
    let mut chains = black_box([simd.splat(1.0); CHAINS]);
    let factor = black_box(simd.splat(0.5));
    for _ in 0..ROUNDS {
        for i in 0..CHAINS {
            chains[i] = simd.mul_add(chains[i], factor, factor);
        }
    }
    black_box(chains);
    2 * ROUNDS * CHAINS * S::LANES
}

#[inline(always)]
fn spin_bytes<S: Simd>(simd: S) -> usize {
    let mut chains = black_box([simd.splat_int(1); CHAINS]);
    let factor = black_box(simd.splat_int(3));
    for _ in 0..ROUNDS {
        for i in 0..CHAINS {
            chains[i] = simd.dot(chains[i], chains[i], factor);
        }
    }
    black_box(chains);
    2 * ROUNDS * CHAINS * S::LANES * 4
}

/// A partial sum is widened after every `QUADS` dot products.
#[inline(always)]
fn spin_blocks<S: Simd, const QUADS: usize>(simd: S) -> usize {
    let rounds = ROUNDS / 4;
    let zero = simd.splat_int(0);
    // These bits are an ordinary f32 too, so they also serve as scales.
    let weights = black_box([simd.splat_int(0x3c3c_3c3c); BLOCKS]);
    let mut totals = [simd.splat(0.0); BLOCKS];
    for _ in 0..rounds {
        let mut input = black_box(weights[0]);
        let mut sums = [zero; BLOCKS];
        unroll!(S, quad in 0..8, {
            input = simd.pin(input);
            for i in 0..BLOCKS {
                sums[i] = simd.pin(match QUADS {
                    1 => simd.add_int(sums[i], simd.widen(simd.dot(zero, weights[i], input))),
                    _ if quad == 7 => simd.widen(simd.dot(sums[i], weights[i], input)),
                    _ => simd.dot(sums[i], weights[i], input),
                });
            }
        });
        for i in 0..BLOCKS {
            let scale = simd.mul(simd.reinterpret(weights[i]), simd.reinterpret(input));
            totals[i] = simd.mul_add(simd.convert(sums[i]), scale, totals[i]);
        }
    }
    black_box(totals);
    2 * rounds * BLOCKS * S::LANES * 32
}
