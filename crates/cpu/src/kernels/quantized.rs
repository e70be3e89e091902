//! The product of 8-bit inputs and quantized weights.
//!
//! Integer sums inside a block are exact, and each output then has one f32 chain over ascending blocks. So the shape of
//! a tile, and whether its weights were unpacked first, cannot change a bit of the result.

use super::{
    Block, Input, Outputs,
    activations::CHUNK,
    enabled,
    formats::{Format, MINS, SCALES, UNPACKED_BYTES, Unit, Unpacked},
    unroll_8,
};
use crate::{
    pack::STRIP,
    simd::{ByteProduct, Simd},
};

/// The scratch memory that an unpacked chunk takes.
pub(crate) const UNPACKED_FLOATS: usize = CHUNK * STRIP * UNPACKED_BYTES / 4;

/// The bytes that a tile prefetches with each unpacked block: a line for each quad. The first few tiles cover a chunk.
const UNPACKED_PREFETCH: usize = 8 * 64;

/// As many rows as leave room for two vectors of integer sums, and two of totals where there are 32 registers.
pub(super) const fn tile_rows<S: Simd>() -> usize {
    match S::REGISTERS {
        32.. => 6,
        16.. => 4,
        _ => 1,
    }
}

/// The bytes of a strip that hold one block, on average.
const fn block_bytes<F: Format>() -> usize {
    STRIP * F::BYTES / F::BLOCKS
}

pub(super) fn product<S: Simd, F: Format>(
    simd: S,
    strip: &[u8],
    input: &Input,
    first: usize,
    outputs: &mut [Outputs],
    scratch: &mut [f32],
) {
    let layout = input.layout;
    let unpacked: &mut [u8] = bytemuck::cast_slice_mut(&mut scratch[..UNPACKED_FLOATS]);
    outputs.fill([0.0; STRIP]);
    for (index, weights) in strip.chunks(CHUNK * block_bytes::<F>()).enumerate() {
        let inputs = |row: usize| &input.blocks[layout.tile(row, index * CHUNK)];
        // Strips are consecutive, so what follows a chunk is nearly always wanted next.
        let ahead = weights.as_ptr_range().end;
        if outputs.len() <= layout.tile_rows {
            any_tile::<S, F>(simd, weights, inputs(first), outputs, ahead);
            continue;
        }
        let target = &mut *unpacked;
        enabled!(simd, unpack::<S, F>(simd, weights, target));
        for (tile, outputs) in outputs.chunks_mut(layout.tile_rows).enumerate() {
            let inputs = inputs(first + tile * layout.tile_rows);
            let fetched = tile * CHUNK * UNPACKED_PREFETCH * STRIP / (2 * S::LANES);
            let ahead = if fetched < weights.len() { ahead.wrapping_add(fetched) } else { unpacked.as_ptr() };
            any_tile::<S, Unpacked<F>>(simd, unpacked, inputs, outputs, ahead);
        }
    }
}

#[inline(always)]
fn unpack<S: Simd, F: Format>(simd: S, weights: &[u8], unpacked: &mut [u8]) {
    let mut targets = unpacked.chunks_exact_mut(STRIP * UNPACKED_BYTES);
    for unit in weights.chunks_exact(STRIP * F::BYTES) {
        for (block, target) in (0..F::BLOCKS).zip(&mut targets) {
            for lane in (0..STRIP).step_by(S::LANES) {
                // SAFETY: `unit` is a whole unit, and the fields that are written lie inside `target`.
                unsafe {
                    let (unit, target) = (Unit::new(simd, unit.as_ptr(), lane), target.as_mut_ptr().add(4 * lane));
                    unroll_8!(S, quad, {
                        let codes = operand::<S, F>(simd, F::codes(unit, block, quad));
                        simd.store(target.add(4 * quad * STRIP), simd.reinterpret(codes));
                    });
                    for group in 0..F::GROUPS {
                        simd.store(target.add((SCALES + 4 * group) * STRIP), F::scale(unit, block, group));
                        if F::HAS_MIN {
                            simd.store(target.add((MINS + 4 * group) * STRIP), F::min(unit, block, group));
                        }
                    }
                }
            }
        }
    }
}

/// Whether signed codes are raised by 128, because the byte product takes only unsigned weights.
const fn is_raised<S: Simd, F: Format>() -> bool {
    F::BITS == 8 && matches!(S::BYTE_PRODUCT, ByteProduct::Unsigned)
}

/// Codes as the byte product takes them.
#[inline(always)]
fn operand<S: Simd, F: Format>(simd: S, codes: S::Ints) -> S::Ints {
    if is_raised::<S, F>() { simd.xor(codes, simd.splat_int(0x8080_8080u32 as i32)) } else { codes }
}

/// The quads that a partial sum can take before it must be widened.
///
/// A 16-bit half takes two products of at most 127 times a code for each quad. It may wrap on the way, so only the
/// magnitude of a code after its offset counts: 16 fits 8 quads, and 32 fits 4.
const fn quads_per_partial<S: Simd, F: Format>() -> usize {
    let (group, magnitude) = (8 / F::GROUPS, 1 << (F::BITS - (F::CENTERED || F::BITS == 8) as usize));
    match S::BYTE_PRODUCT {
        ByteProduct::UnsignedPairs if 128 / magnitude < group => 128 / magnitude,
        _ => group,
    }
}

/// Adds the product of one chunk to `outputs`. Meanwhile it prefetches what lies `ahead`.
fn any_tile<S: Simd, F: Format>(simd: S, weights: &[u8], inputs: &[Block], outputs: &mut [Outputs], ahead: *const u8) {
    let tile = match outputs.len() {
        2 if const { tile_rows::<S>() >= 2 } => tile::<S, F, 2, 2>,
        3 if const { tile_rows::<S>() >= 3 } => tile::<S, F, 3, 2>,
        4 if const { tile_rows::<S>() >= 4 } => tile::<S, F, 4, 2>,
        5 if const { tile_rows::<S>() >= 5 } => tile::<S, F, 5, 2>,
        6 if const { tile_rows::<S>() >= 6 } => tile::<S, F, 6, 2>,
        _ if const { S::LANES < 16 && S::REGISTERS >= 16 } => tile::<S, F, 1, 4>,
        _ => tile::<S, F, 1, 2>,
    };
    tile(simd, weights, inputs, outputs, ahead);
}

/// A tile of `M` rows by `N` vectors, moved across the strip.
fn tile<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    weights: &[u8],
    inputs: &[Block],
    outputs: &mut [Outputs],
    ahead: *const u8,
) {
    enabled!(simd, {
        assert!(outputs.len() == M && STRIP.is_multiple_of(N * S::LANES));
        let (inputs, outputs) = (inputs.as_chunks::<M>().0, outputs.as_mut_ptr().cast::<f32>());
        let passes = STRIP / (N * S::LANES);
        for pass in 0..passes {
            let lane = pass * N * S::LANES;
            let mut totals = [[simd.splat(0.0); N]; M];
            for m in 0..M {
                for n in 0..N {
                    // SAFETY: there are `M` rows of `STRIP` outputs, as asserted.
                    totals[m][n] = unsafe { simd.load_f32(outputs.add(m * STRIP + lane + n * S::LANES).cast()) };
                }
            }
            // Each block of each pass asks for its share of the next chunk. Asking in bursts costs a third of the bandwidth.
            let share = if F::UNPACKED { UNPACKED_PREFETCH } else { block_bytes::<F>() / passes };
            let mut ahead = (ahead.wrapping_add(pass * inputs.len() * share), share);
            for (unit, inputs) in weights.chunks_exact(STRIP * F::BYTES).zip(inputs.chunks_exact(F::BLOCKS)) {
                // SAFETY: `unit` is a whole unit, and the tile's lanes are inside the strip, as asserted.
                let mut units = [unsafe { Unit::new(simd, unit.as_ptr(), lane) }; N];
                for n in 1..N {
                    // SAFETY: as above.
                    units[n] = unsafe { Unit::new(simd, unit.as_ptr(), lane + n * S::LANES) };
                }
                if const { M == 1 && F::BLOCKS == 8 } {
                    // With one row, decoding is most of the work, and constant shifts make it much cheaper.
                    unroll_8!(S, block, {
                        add_block::<S, F, M, N>(simd, units, block, &inputs[block], &mut totals, ahead);
                        ahead.0 = ahead.0.wrapping_add(share);
                    });
                } else {
                    for block in 0..F::BLOCKS {
                        add_block::<S, F, M, N>(simd, units, block, &inputs[block], &mut totals, ahead);
                        ahead.0 = ahead.0.wrapping_add(share);
                    }
                }
            }
            for m in 0..M {
                for n in 0..N {
                    // SAFETY: as for the loads.
                    unsafe { simd.store(outputs.add(m * STRIP + lane + n * S::LANES).cast(), totals[m][n]) };
                }
            }
        }
    });
}

#[inline(always)]
fn add_block<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    units: [Unit<S>; N],
    block: usize,
    inputs: &[Block; M],
    totals: &mut [[S::Floats; N]; M],
    (ahead, share): (*const u8, usize),
) {
    let lines = share.div_ceil(64);
    let (per_group, per_partial) = (8 / F::GROUPS, const { quads_per_partial::<S, F>() });
    let zero = simd.splat_int(0);
    let (mut partials, mut sums) = ([[zero; N]; M], [[zero; N]; M]);
    unroll_8!(S, quad, {
        for line in quad * lines / 8..(quad + 1) * lines / 8 {
            simd.prefetch(ahead.wrapping_add(64 * line));
        }
        let group = quad / per_group;
        let which_sum = if F::GROUPS == 2 { group } else { 2 };
        if quad == per_group {
            sums = [[zero; N]; M];
        }
        if quad.is_multiple_of(per_group) && (F::CENTERED || is_raised::<S, F>()) {
            // Starting from -offset × the sum of the inputs takes the offset out of every code.
            for m in 0..M {
                partials[m] = [simd.shift_partial(simd.splat_int(inputs[m].negated_sums[which_sum]), F::BITS - 1); N];
            }
        }

        let mut codes = [zero; N];
        for n in 0..N {
            codes[n] = F::codes(units[n], block, quad);
            if !F::UNPACKED {
                codes[n] = operand::<S, F>(simd, codes[n]);
            }
        }
        for m in 0..M {
            let input = simd.splat_int(inputs[m].quads[quad]);
            for n in 0..N {
                partials[m][n] = match F::BITS == 8 && !is_raised::<S, F>() {
                    true => simd.dot_signed(partials[m][n], codes[n], input),
                    false => simd.dot(partials[m][n], codes[n], input),
                };
                if (quad + 1).is_multiple_of(per_partial) {
                    sums[m][n] = simd.settle(simd.add_int(sums[m][n], simd.widen(partials[m][n])));
                    partials[m][n] = zero;
                } else {
                    partials[m][n] = simd.settle(partials[m][n]);
                }
            }
        }

        if (quad + 1).is_multiple_of(per_group) {
            add_group::<S, F, M, N>(simd, units, (block, group), inputs, &sums, totals);
        }
    });
}

/// Scales the integer sums of one group, and adds them to the totals.
#[inline(always)]
fn add_group<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    units: [Unit<S>; N],
    (block, group): (usize, usize),
    inputs: &[Block; M],
    sums: &[[S::Ints; N]; M],
    totals: &mut [[S::Floats; N]; M],
) {
    let (mut scales, mut mins) = ([simd.splat(0.0); N], [simd.splat(0.0); N]);
    for n in 0..N {
        (scales[n], mins[n]) = (F::scale(units[n], block, group), F::min(units[n], block, group));
    }
    for m in 0..M {
        let scale = simd.splat(inputs[m].scale);
        let negated_total = match F::GROUPS {
            1 => simd.splat(inputs[m].negated_total),
            _ => simd.mul(scale, simd.convert(simd.widen(simd.splat_int(inputs[m].negated_sums[group])))),
        };
        for n in 0..N {
            totals[m][n] = simd.mul_add(simd.convert(sums[m][n]), simd.mul(scales[n], scale), totals[m][n]);
            if F::HAS_MIN {
                totals[m][n] = simd.mul_add(mins[n], negated_total, totals[m][n]);
            }
        }
    }
}
