//! The product of 8-bit inputs and quantized weights.
//!
//! Integer sums inside a block are exact, and each output then has one f32 chain over ascending blocks. So the shape of
//! a tile, and whether its weights were unpacked first, cannot change a bit of the result.

use super::{
    Block, Job, Outputs, SHORT_LEAD,
    activations::CHUNK,
    enabled,
    formats::{Format, MINS, SCALES, UNPACKED_BYTES, Unit, Unpacked, unit_len},
    unroll,
};
use crate::{
    pack::{PLANE_ROWS, PLANES, STRIP, Strip},
    simd::{ByteProduct, Simd},
};

/// The scratch memory that an unpacked chunk takes.
pub(crate) const UNPACKED_FLOATS: usize = CHUNK * STRIP * UNPACKED_BYTES / 4;

const MOST_TILE_ROWS: usize = 6;

/// As many rows as leave room for two vectors of integer sums, and two of totals where there are 32 registers.
pub(super) const fn tile_rows<S: Simd>() -> usize {
    match S::REGISTERS {
        32.. => MOST_TILE_ROWS,
        16.. => 4,
        _ => 1,
    }
}

/// The vectors in a tile of this many rows.
const fn tile_vectors<S: Simd>(rows: usize) -> usize {
    if rows == 1 && S::LANES < 16 && S::REGISTERS >= 16 { 4 } else { 2 }
}

/// How often such a tile moves across a strip.
const fn passes<S: Simd>(rows: usize) -> usize {
    STRIP / (tile_vectors::<S>(rows) * S::LANES)
}

/// The bytes of each plane that hold one block, on average.
const fn block_len<F: Format>() -> usize {
    PLANE_ROWS * F::BYTES / F::BLOCKS
}

/// Prefetches all four planes at an even pace. Asking in bursts costs a third of the bandwidth.
#[derive(Clone, Copy)]
struct Ahead {
    next: *const u8,
    stride: usize,
    /// How far it moves on with each block.
    step: usize,
}

impl Ahead {
    /// Asks for one quad's share of `lines` lines of each plane.
    #[inline(always)]
    fn fetch<S: Simd>(&self, simd: S, lines: usize, quad: usize) {
        for line in quad * PLANES * lines / 8..(quad + 1) * PLANES * lines / 8 {
            simd.prefetch(self.next.wrapping_add(line % PLANES * self.stride + line / PLANES * 64));
        }
    }

    #[inline(always)]
    fn advance(&mut self, blocks: usize) {
        self.next = self.next.wrapping_add(blocks * self.step);
    }
}

pub(super) fn product<S: Simd, F: Format>(simd: S, job: Job) {
    let Job { strip, input, first, outputs, scratch, finish } = job;
    let layout = input.layout;
    let (tiles, passes) = (outputs.len().div_ceil(layout.tile_rows), passes::<S>(outputs.len()));
    // Codes that are bytes already gain little from being unpacked.
    let unpacks = tiles > if F::BYTES > 32 * F::BLOCKS { 4 } else { 1 };
    let unpacked: &mut [u8] = bytemuck::cast_slice_mut(&mut scratch[..UNPACKED_FLOATS]);
    let chunk_len = CHUNK * block_len::<F>();
    // Strips are consecutive, so what follows a chunk is nearly always wanted next. One pass needs less of a lead.
    let lead = if tiles * passes == 1 { unit_len::<F>().max(SHORT_LEAD) } else { chunk_len };
    let step = block_len::<F>().div_ceil(tiles * passes + usize::from(unpacks));

    let chunks = strip.chunks(chunk_len);
    let last = chunks.len() - 1;
    for (index, weights) in chunks.enumerate() {
        let blocks = weights.len() / block_len::<F>();
        let mut ahead = Ahead { next: weights.start().wrapping_add(lead), stride: strip.stride(), step };
        if unpacks {
            let target = &mut *unpacked;
            enabled!(simd, unpack::<S, F>(simd, weights, target, ahead));
            ahead.advance(blocks);
        }
        for (tile, outputs) in outputs.chunks_mut(layout.tile_rows).enumerate() {
            let inputs = &input.blocks[layout.tile(first + tile * layout.tile_rows, index * CHUNK)];
            match unpacks {
                true => any_tile::<S, Unpacked<F>>(simd, Strip::new(unpacked, 0), inputs, outputs, index > 0, ahead),
                false => any_tile::<S, F>(simd, weights, inputs, outputs, index > 0, ahead),
            }
            ahead.advance(passes * blocks);
            if index == last {
                finish(tile * layout.tile_rows, outputs);
            }
        }
    }
}

#[inline(always)]
fn unpack<S: Simd, F: Format>(simd: S, weights: Strip, unpacked: &mut [u8], mut ahead: Ahead) {
    let mut targets = unpacked.chunks_exact_mut(STRIP * UNPACKED_BYTES);
    for index in 0..weights.len() / unit_len::<F>() {
        for (block, target) in (0..F::BLOCKS).zip(&mut targets) {
            for quad in 0..8 {
                ahead.fetch(simd, 1, quad);
            }
            ahead.advance(1);
            for lane in (0..STRIP).step_by(S::LANES) {
                // SAFETY: the weights hold that many units, and the fields that are written lie inside `target`.
                unsafe {
                    let (unit, target) =
                        (Unit::new::<F>(simd, weights, index, lane), target.as_mut_ptr().add(4 * lane));
                    unroll!(S, quad in 0..8, {
                        let codes = match S::MATRIX_PRODUCT {
                            true => {
                                simd.zip([F::codes(unit, block, quad & 6), F::codes(unit, block, quad | 1)])[quad % 2]
                            }
                            false => operand::<S, F>(simd, F::codes(unit, block, quad)),
                        };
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
    F::BITS == 8 && !matches!(S::BYTE_PRODUCT, ByteProduct::Signed)
}

/// Codes as the byte product takes them.
#[inline(always)]
fn operand<S: Simd, F: Format>(simd: S, codes: S::Ints) -> S::Ints {
    if is_raised::<S, F>() { simd.xor(codes, simd.splat_int(0x8080_8080u32 as i32)) } else { codes }
}

/// The quads that a partial sum can take before it must be widened.
///
/// A 16-bit half takes two products of at most 127 times a code for each quad. It may wrap on the way, so only the
/// magnitude of a code after its offset counts: 16 fits 8 quads, and 32 fits 4. Codes of 8 bits fill it at once.
const fn quads_per_partial<S: Simd, F: Format>() -> usize {
    let (group, magnitude) = (8 / F::GROUPS, 1 << (F::BITS - (F::CENTERED || F::BITS == 8) as usize));
    match S::BYTE_PRODUCT {
        ByteProduct::UnsignedPairs if 128 / magnitude < group => 128 / magnitude,
        _ => group,
    }
}

/// Writes or adds the product of one chunk to `outputs`. Meanwhile it prefetches what lies `ahead`.
fn any_tile<S: Simd, F: Format>(
    simd: S,
    weights: Strip,
    inputs: &[Block],
    outputs: &mut [Outputs],
    accumulates: bool,
    ahead: Ahead,
) {
    let tile = match outputs.len() {
        2 if const { tile_rows::<S>() >= 2 } => tile::<S, F, 2, 2>,
        3 if const { tile_rows::<S>() >= 3 } => tile::<S, F, 3, 2>,
        4 if const { tile_rows::<S>() >= 4 } => tile::<S, F, 4, 2>,
        5 if const { tile_rows::<S>() >= 5 } => tile::<S, F, 5, 2>,
        6 if const { tile_rows::<S>() >= 6 } => tile::<S, F, 6, 2>,
        _ if const { tile_vectors::<S>(1) == 4 } => tile::<S, F, 1, 4>,
        _ => tile::<S, F, 1, 2>,
    };
    tile(simd, weights, inputs, outputs, accumulates, ahead);
}

/// A tile of `M` rows by `N` vectors, moved across the strip.
fn tile<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    weights: Strip,
    inputs: &[Block],
    outputs: &mut [Outputs],
    accumulates: bool,
    ahead: Ahead,
) {
    enabled!(simd, {
        let (inputs, mut ahead) = (inputs.as_chunks::<M>().0, ahead);
        assert!(outputs.len() == M && inputs.len() / F::BLOCKS * unit_len::<F>() <= weights.len());
        let outputs = outputs.as_mut_ptr().cast::<f32>();
        for pass in 0..STRIP / (N * S::LANES) {
            let lane = pass * N * S::LANES;
            let mut totals = [[simd.splat(0.0); N]; M];
            if accumulates {
                for m in 0..M {
                    for n in 0..N {
                        // SAFETY: there are `M` rows of `STRIP` outputs, as asserted.
                        totals[m][n] = unsafe { simd.load_f32(outputs.add(m * STRIP + lane + n * S::LANES).cast()) };
                    }
                }
            }
            for (index, inputs) in inputs.chunks_exact(F::BLOCKS).enumerate() {
                // SAFETY: the weights hold this unit, as asserted, and the tile's lanes are inside the strip.
                let mut units = [unsafe { Unit::new::<F>(simd, weights, index, lane) }; N];
                for n in 1..N {
                    // SAFETY: as above.
                    units[n] = unsafe { Unit::new::<F>(simd, weights, index, lane + n * S::LANES) };
                }
                if const { M == 1 && F::BLOCKS == 8 } {
                    // With one row, decoding is most of the work, and constant shifts make it much cheaper.
                    unroll!(S, block in 0..8, {
                        add_block::<S, F, M, N>(simd, units, block, &inputs[block], &mut totals, ahead);
                        ahead.advance(1);
                    });
                } else {
                    for block in 0..F::BLOCKS {
                        add_block::<S, F, M, N>(simd, units, block, &inputs[block], &mut totals, ahead);
                        ahead.advance(1);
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
    ahead: Ahead,
) {
    if const { S::MATRIX_PRODUCT && F::UNPACKED } {
        return add_zipped_block::<S, F, M, N>(simd, units, inputs, totals, ahead);
    }
    // An unpacked chunk has two tiles or more to share the prefetching.
    let lines = if F::UNPACKED { 1 } else { block_len::<F>().div_ceil(64 * passes::<S>(M)) };
    let (per_group, per_partial) = (8 / F::GROUPS, const { quads_per_partial::<S, F>() });
    let zero = simd.splat_int(0);
    let (mut partials, mut sums) = ([[zero; N]; M], [[zero; N]; M]);
    unroll!(S, quad in 0..8, {
        ahead.fetch(simd, lines, quad);
        let group = quad / per_group;
        let which_sum = if F::GROUPS == 2 { group } else { 2 };
        if quad == per_group {
            sums = [[zero; N]; M];
        }
        if quad == 0 && is_raised::<S, F>() {
            for m in 0..M {
                let start = if per_partial == 8 { &mut partials[m] } else { &mut sums[m] };
                *start = [simd.splat_int(inputs[m].lowering); N];
            }
        }
        if quad.is_multiple_of(per_group) && F::CENTERED {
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
                partials[m][n] = simd.dot(partials[m][n], codes[n], input);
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

/// As [`add_block`], two rows and two quads at a time, for codes that were zipped as they were unpacked.
#[inline(always)]
fn add_zipped_block<S: Simd, F: Format, const M: usize, const N: usize>(
    simd: S,
    units: [Unit<S>; N],
    inputs: &[Block; M],
    totals: &mut [[S::Floats; N]; M],
    ahead: Ahead,
) {
    let (zero, per_group) = (simd.splat_int(0), 8 / F::GROUPS);
    for group in 0..F::GROUPS {
        // An odd row out is paired with itself.
        let mut squares = [[[zero; 2]; N]; MOST_TILE_ROWS / 2];
        for quad in (group * per_group..(group + 1) * per_group).step_by(2) {
            ahead.fetch(simd, 1, quad + 1);
            for pair in 0..M.div_ceil(2) {
                let (upper, lower) = (&inputs[2 * pair].quads, &inputs[(2 * pair + 1).min(M - 1)].quads);
                let rows = [[upper[quad], upper[quad + 1]], [lower[quad], lower[quad + 1]]];
                for n in 0..N {
                    for half in 0..2 {
                        let codes = F::codes(units[n], 0, quad + half);
                        squares[pair][n][half] = simd.dot_square(squares[pair][n][half], codes, rows);
                    }
                }
            }
        }
        let mut sums = [[zero; N]; M];
        for m in 0..M {
            let negated_sum = inputs[m].negated_sums[if F::GROUPS == 2 { group } else { 2 }];
            for n in 0..N {
                sums[m][n] = simd.rows_of_squares(squares[m / 2][n])[m % 2];
                if F::CENTERED {
                    sums[m][n] = simd.add_int(sums[m][n], simd.splat_int(negated_sum << (F::BITS - 1)));
                }
            }
        }
        add_group::<S, F, M, N>(simd, units, (0, group), inputs, &sums, totals);
    }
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
