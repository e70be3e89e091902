//! The GEMM of float weights and inputs that have both been rotated and quantized to 8 bits (W8A8), as in QuaRot.
//!
//! Each group of 128 columns goes through a Hadamard transform, which keeps dot products and spreads out the outliers of
//! an encoder's activations. One scale for the group is then more exact than Q8_0's four, and takes less time to apply.
//!
//! A row of weights has its integers, four to a word, and then the scale of each group.

use bytemuck::{Pod, Zeroable};

use super::{
    GemmArgs, InputLayout, InputPart, PANEL_ROWS, PLANE_ROWS, PLANES, Panel, PanelOutputs, SharedSlice, enabled,
    flash_attention::largest_of,
    hadamard,
    pointwise::{WAYS, load, round, store},
    quantize::CHUNK,
    unroll,
};
use crate::simd::{ByteProduct, Simd, prefetch};

/// The columns that are rotated together and share a scale.
pub(crate) const INT8_GROUP: usize = 128;

/// The bytes that the integers of one group of a panel have in each plane.
const GROUP_LEN: usize = PLANE_ROWS * INT8_GROUP;

/// Each column's sign is changed at random before the transform. Otherwise the mean of a group would become an outlier.
const RANDOM_SIGNS: [f32; INT8_GROUP] = {
    // These are the first bits of the fraction of π.
    const BITS: u128 = 0x243f_6a88_85a3_08d3_1319_8a2e_0370_7344;
    let mut signs = [1.0; INT8_GROUP];
    let mut column = 0;
    while column < INT8_GROUP {
        if BITS >> column & 1 == 1 {
            signs[column] = -1.0;
        }
        column += 1;
    }
    signs
};

/// One group of one row of the input. They are ordered by their columns, and then by their rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Int8Group {
    /// Signed bytes, four to a word.
    quads: [i32; INT8_GROUP / 4],
    scale: f32,
    /// Minus 128 times the sum of the bytes, which cancels the 128 that is added to make weights unsigned.
    sign_correction: i32,
}

/// Rotates and quantizes one group. With `bounds_pairs`, the sum of each pair fits a byte too, as AVX2 needs of inputs.
#[inline(always)]
fn quantize_group<S: Simd>(simd: S, values: &[f32; INT8_GROUP], bounds_pairs: bool) -> Int8Group {
    let mut rotated = [0.0; INT8_GROUP];
    for i in (0..INT8_GROUP).step_by(S::LANES) {
        store(simd, &mut rotated[i..], simd.mul(load(simd, &values[i..]), load(simd, &RANDOM_SIGNS[i..])));
    }
    hadamard::transform(simd, &mut rotated);
    // The transform has spread any NaN over the whole group, so it reaches the scale.
    let mut largest = simd.splat(0.0);
    for i in (0..INT8_GROUP).step_by(S::LANES) {
        let x = load(simd, &rotated[i..]);
        let pair = if bounds_pairs { simd.add(x, simd.swap_lanes(x, 1)) } else { x };
        largest = simd.max(largest, simd.max(magnitude(simd, x), magnitude(simd, pair)));
    }
    let largest = largest_of(simd, largest);
    let inverse = simd.splat(127.0 / largest.max(1e-30));
    let mut bytes = [0u8; INT8_GROUP];
    let mut sums = simd.splat_int(0);
    for i in (0..INT8_GROUP).step_by(S::LANES) {
        let integers = round(simd, simd.mul(load(simd, &rotated[i..]), inverse));
        sums = simd.add_int(sums, integers);
        // SAFETY: the size of a group is a multiple of the number of lanes.
        unsafe { simd.store_i8(bytes[i..].as_mut_ptr(), integers) };
    }
    let mut lanes = [0.0f32; WAYS];
    store(simd, &mut lanes, simd.reinterpret(sums));
    let sum = lanes.iter().fold(0u32, |sum, lane| sum.wrapping_add(lane.to_bits())).cast_signed();
    Int8Group { quads: bytemuck::cast(bytes), scale: largest / 127.0, sign_correction: sum.wrapping_mul(-128) }
}

#[inline(always)]
fn magnitude<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    simd.reinterpret(simd.and(simd.bits(x), simd.splat_int(i32::MAX)))
}

/// Writes the integers of one group of weights, as this instruction set multiplies them, and returns their scale.
#[inline(always)]
pub(super) fn quantize_weights<S: Simd>(simd: S, values: &[f32; INT8_GROUP], bytes: &mut [u8]) -> f32 {
    let Int8Group { quads, scale, .. } = quantize_group(simd, values, false);
    let sign_bits = if S::BYTE_PRODUCT == ByteProduct::Signed { 0 } else { 0x8080_8080u32.cast_signed() };
    bytes.copy_from_slice(bytemuck::bytes_of(&quads.map(|quad| quad ^ sign_bits)));
    scale
}

/// # Safety
/// No other thread may be using the groups of this part.
#[inline(always)]
pub(super) unsafe fn quantize<S: Simd>(
    simd: S,
    floats: &[f32],
    layout: InputLayout,
    part: InputPart,
    groups: &SharedSlice<Int8Group>,
) {
    const PER_CHUNK: usize = 32 * CHUNK / INT8_GROUP;
    for row in part.rows {
        let values = floats[row * layout.columns..][..layout.columns].as_chunks().0;
        for group in part.chunks.start * PER_CHUNK..values.len().min(part.chunks.end * PER_CHUNK) {
            let index = group * layout.rows + row;
            // SAFETY: this group of this row is the caller's.
            let place = unsafe { groups.part(index..index + 1) };
            place[0] = quantize_group(simd, &values[group], true);
        }
    }
}

pub(super) fn gemm<S: Simd>(simd: S, args: GemmArgs) {
    let GemmArgs { panel, input, first, outputs, epilogue, .. } = args;
    let tallest = if S::REGISTERS >= 32 { 12 } else { 4 };
    // The tiles share out the prefetching of the next panel.
    let lines = (GROUP_LEN / 64).div_ceil(outputs.len().div_ceil(tallest));
    let mut row = 0;
    while row < outputs.len() {
        let tile = Tile {
            panel,
            inputs: &input.int8_groups[first + row..],
            input_rows: input.layout.rows,
            groups: input.layout.columns / INT8_GROUP,
            first_line: row / tallest * lines,
            lines,
        };
        let rest = &mut outputs[row..];
        let height = match rest.len() {
            12.. if const { S::REGISTERS >= 32 } => enabled!(simd, tile.run::<S, 12>(simd, rest)),
            8.. if const { S::REGISTERS >= 32 } => enabled!(simd, tile.run::<S, 8>(simd, rest)),
            4.. => enabled!(simd, tile.run::<S, 4>(simd, rest)),
            _ => enabled!(simd, tile.run::<S, 1>(simd, rest)),
        };
        epilogue(row, &mut outputs[row..row + height]);
        row += height;
    }
}

/// Some rows of the input, and a panel.
#[derive(Clone, Copy)]
struct Tile<'a> {
    panel: Panel<'a>,
    /// From the first group of the first row on.
    inputs: &'a [Int8Group],
    input_rows: usize,
    groups: usize,
    /// The cache lines to prefetch in each group and plane of the next panel.
    first_line: usize,
    lines: usize,
}

impl Tile<'_> {
    /// Computes `M` rows, and returns that number.
    #[inline(always)]
    fn run<S: Simd, const M: usize>(self, simd: S, outputs: &mut [PanelOutputs]) -> usize {
        let Self { panel, groups, .. } = self;
        let outputs = &mut outputs[..M];
        assert!(groups * GROUP_LEN <= panel.len());
        for group in 0..groups {
            let weights = panel.start().wrapping_add(group * GROUP_LEN);
            for line in self.first_line..(self.first_line + self.lines).min(GROUP_LEN / 64) {
                for plane in 0..PLANES {
                    prefetch(weights.wrapping_add(plane * panel.stride() + panel.len() + 64 * line));
                }
            }
            let inputs = &self.inputs[group * self.input_rows..][..M];
            let scales = &panel.plane(group % PLANES)[groups * GROUP_LEN + group / PLANES * 4 * PANEL_ROWS..];
            let scales: PanelOutputs = bytemuck::pod_read_unaligned(&scales[..4 * PANEL_ROWS]);
            for lane in (0..PANEL_ROWS).step_by(2 * S::LANES) {
                // SAFETY: each plane has this group, as asserted, and two vectors from `lane` on are inside the panel.
                let sums = unsafe { dot_group::<S, M>(simd, weights.wrapping_add(4 * lane), panel.stride(), inputs) };
                for m in 0..M {
                    for n in 0..2 {
                        let at = lane + n * S::LANES;
                        let scale = simd.mul(load(simd, &scales[at..]), simd.splat(inputs[m].scale));
                        let earlier = if group > 0 { load(simd, &outputs[m][at..]) } else { simd.splat(0.0) };
                        store(simd, &mut outputs[m][at..], simd.mul_add(simd.convert(sums[m][n]), scale, earlier));
                    }
                }
            }
        }
        M
    }
}

/// The integer dot products of `M` rows and two vectors of outputs, over one group.
///
/// # Safety
/// `weights` must point to those outputs in the first plane of a group of a panel.
#[inline(always)]
unsafe fn dot_group<S: Simd, const M: usize>(
    simd: S,
    weights: *const u8,
    plane_stride: usize,
    inputs: &[Int8Group],
) -> [[S::Ints; 2]; M] {
    let zero = simd.splat_int(0);
    let mut sums = [[zero; 2]; M];
    if S::BYTE_PRODUCT != ByteProduct::Signed {
        for m in 0..M {
            sums[m] = [simd.splat_int(inputs[m].sign_correction); 2];
        }
    }
    // Hiding the bound keeps the compiler from unrolling the loop past the size of the CPU's micro-op cache.
    for round in 0..std::hint::black_box(INT8_GROUP / 4 / PLANES).min(INT8_GROUP / 4 / PLANES) {
        unroll!(S, plane in 0..4, {
            let mut codes = [zero; 2];
            for n in 0..2 {
                let offset = plane * plane_stride + 4 * (round * PANEL_ROWS + n * S::LANES);
                // SAFETY: the caller vouches for the group.
                codes[n] = simd.bits(unsafe { simd.load_f32(weights.add(offset)) });
            }
            for m in 0..M {
                let input = simd.splat_int(inputs[m].quads[PLANES * round + plane]);
                for n in 0..2 {
                    sums[m][n] = match S::BYTE_PRODUCT {
                        ByteProduct::UnsignedPairs => {
                            simd.pin(simd.add_int(sums[m][n], simd.widen(simd.dot(zero, codes[n], input))))
                        }
                        _ => simd.dot(sums[m][n], codes[n], input),
                    };
                }
            }
        });
    }
    sums
}
