//! NEON at three levels: the baseline, with `sdot` (dotprod), and with `smmla` (i8mm) too.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use super::{ByteProduct, F8_IN_F16, Simd, intrinsics};

pub(crate) const BASELINE: u8 = 0;
pub(crate) const DOTPROD: u8 = 1;
pub(crate) const I8MM: u8 = 2;

#[derive(Clone, Copy)]
pub(crate) struct Neon<const LEVEL: u8>(());

impl<const LEVEL: u8> Neon<LEVEL> {
    pub fn detect() -> Option<&'static Self> {
        let found = is_aarch64_feature_detected!("neon")
            && (LEVEL < DOTPROD || is_aarch64_feature_detected!("dotprod"))
            && (LEVEL < I8MM || is_aarch64_feature_detected!("i8mm"));
        found.then_some(&Self(()))
    }
}

#[target_feature(enable = "neon")]
#[inline(never)]
fn with_neon<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "neon,dotprod")]
#[inline(never)]
fn with_dotprod<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "neon,dotprod,i8mm")]
#[inline(never)]
fn with_i8mm<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// The intrinsic for this is not stable.
#[target_feature(enable = "neon,i8mm")]
#[inline]
fn smmla(mut sums: int32x4_t, rows: int32x4_t, columns: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) rows, in(vreg) columns, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// The intrinsic for this is not stable either.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// Converts four F16 numbers.
#[inline(always)]
fn fcvtl(halves: int16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every such CPU has the instruction, which touches only these registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack, preserves_flags));
    }
    floats
}

impl<const LEVEL: u8> Simd for Neon<LEVEL> {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const BYTE_PRODUCT: ByteProduct = ByteProduct::Signed;
    const MATRIX_PRODUCT: bool = LEVEL == I8MM;

    type Floats = float32x4_t;
    type Ints = int32x4_t;

    fn name(self) -> &'static str {
        ["neon", "neon-dotprod", "neon-i8mm"][LEVEL as usize]
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` comes only from `detect`, which found these features.
        unsafe {
            match LEVEL {
                I8MM => with_i8mm(kernel),
                DOTPROD => with_dotprod(kernel),
                _ => with_neon(kernel),
            }
        }
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        unsafe fn load_f32(from: *const u8) -> float32x4_t { vreinterpretq_f32_u8(vld1q_u8(from)) }
        unsafe fn load_f16(from: *const u8) -> float32x4_t { fcvtl(vreinterpret_s16_u8(vld1_u8(from))) }
        unsafe fn store(to: *mut u8, value: float32x4_t) { vst1q_u8(to, vreinterpretq_u8_f32(value)) }
        fn swap_lanes(value: float32x4_t, gap: usize) -> float32x4_t {
            if gap == 1 { vrev64q_f32(value) } else { vextq_f32::<2>(value, value) }
        }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t { vminq_f32(a, b) }
        fn bits(value: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(value) }

        fn splat_int(value: i32) -> int32x4_t { vdupq_n_s32(value) }
        unsafe fn gather_u16(from: [*const u8; 2]) -> int32x4_t { vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from[0])))) }
        unsafe fn gather_i8(from: [*const u8; 2]) -> int32x4_t {
            vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(from[0].cast::<i32>().read_unaligned())))))
        }
        unsafe fn gather_f8_pairs(from: [*const u8; 2]) -> [float32x4_t; 2] {
            let pairs = vreinterpret_s16_u8(vld1_u8(from[0]));
            let first = vand_s16(vshr_n_s16::<1>(vshl_n_s16::<8>(pairs)), vdup_n_s16(F8_IN_F16));
            [fcvtl(first), fcvtl(vand_s16(vshr_n_s16::<1>(pairs), vdup_n_s16(F8_IN_F16)))]
        }
        unsafe fn load_byte_pairs(from: *const u8) -> int32x4_t { vreinterpretq_s32_s16(vmovl_s8(vld1_s8(from.cast()))) }
        unsafe fn store_i8(to: *mut u8, value: int32x4_t) {
            let shorts = vmovn_s32(value);
            to.cast::<i32>().write_unaligned(vget_lane_s32::<0>(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts)))))
        }
        unsafe fn store_i16(to: *mut u8, value: int32x4_t) { vst1_u8(to, vreinterpret_u8_s16(vmovn_s32(value))) }
        fn add_int(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t { vorrq_s32(a, b) }
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn shift_left(value: int32x4_t, count: usize) -> int32x4_t { vshlq_s32(value, vdupq_n_s32(count as i32)) }
        fn shift_right(value: int32x4_t, count: usize) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(value), vdupq_n_s32(-(count as i32))))
        }
        fn shift_each_right(value: int32x4_t, counts: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(value), vnegq_s32(counts)))
        }
        fn look_up(table: [i8; 16], indices: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table.as_ptr()), vreinterpretq_u8_s32(indices)))
        }
        fn ternary_digits(bytes: int32x4_t, place: usize) -> int32x4_t {
            let fractions = vmulq_u8(vreinterpretq_u8_s32(bytes), vdupq_n_u8(3u8.pow(place as u32)));
            vreinterpretq_s32_u8(vshrq_n_u8::<6>(vhaddq_u8(fractions, vshrq_n_u8::<1>(fractions))))
        }
        fn convert(value: int32x4_t) -> float32x4_t { vcvtq_f32_s32(value) }
        fn reinterpret(value: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(value) }

        fn dot_shorts(sums: int32x4_t, matrix: int32x4_t, row: int32x4_t) -> int32x4_t {
            let row = vreinterpretq_s16_s32(row);
            vmlal_laneq_s16::<1>(vmlal_laneq_s16::<0>(sums, vmovn_s32(matrix), row), vshrn_n_s32::<16>(matrix), row)
        }
        fn zip(quads: [int32x4_t; 2]) -> [int32x4_t; 2] { [vzip1q_s32(quads[0], quads[1]), vzip2q_s32(quads[0], quads[1])] }
        fn dot_square(square: int32x4_t, outputs: int32x4_t, rows: [[i32; 2]; 2]) -> int32x4_t {
            assert!(LEVEL == I8MM);
            smmla(square, vcombine_s32(vld1_s32(rows[0].as_ptr()), vld1_s32(rows[1].as_ptr())), outputs)
        }
        fn rows_of_squares(squares: [int32x4_t; 2]) -> [int32x4_t; 2] {
            let (left, right) = (vreinterpretq_s64_s32(squares[0]), vreinterpretq_s64_s32(squares[1]));
            [vreinterpretq_s32_s64(vzip1q_s64(left, right)), vreinterpretq_s32_s64(vzip2q_s64(left, right))]
        }
        fn dot(partial: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
            let (weights, inputs) = (vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(inputs));
            if LEVEL >= DOTPROD {
                sdot(partial, weights, inputs)
            } else {
                // An input is never -128, so a pair of products fits in 16 bits.
                let low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
                vpadalq_s16(partial, vpaddq_s16(low, vmull_high_s8(weights, inputs)))
            }
        }
    }
}
