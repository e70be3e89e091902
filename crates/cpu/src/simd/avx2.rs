//! AVX2 with FMA and F16C, with or without the 256-bit VNNI 8-bit dot product.

use std::arch::{asm, x86_64::*};

use super::{ByteProduct, F8_IN_F16, Simd, align_stack, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<&'static Self> {
        let base =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (base && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(&Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
    align_stack();
    kernel()
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    align_stack();
    kernel()
}

#[target_feature(enable = "avx2")]
#[inline]
fn pin(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// As [`pin`], but equal values still share their work.
#[target_feature(enable = "avx2")]
#[inline]
fn pin_value(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
}

/// The compiler would turn the intrinsic into two instructions, to shorten a chain that tiles hide anyway.
#[target_feature(enable = "avx2,avxvnni")]
#[inline]
fn dpwssd(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const BYTE_PRODUCT: ByteProduct = if VNNI { ByteProduct::Unsigned } else { ByteProduct::UnsignedPairs };

    type Floats = __m256;
    type Ints = __m256i;

    fn name(self) -> &'static str {
        if VNNI { "avx-vnni" } else { "avx2" }
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` comes only from `detect`, which found these features.
        unsafe { if VNNI { with_vnni(kernel) } else { with_avx2(kernel) } }
    }

    #[inline(always)]
    unsafe fn pick<const N: usize>(self, table: &[f32; N], indices: __m256i) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller vouches for the indices.
        unsafe {
            if N > 16 {
                return _mm256_i32gather_ps::<4>(table.as_ptr(), indices);
            }
            let low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table[..8].as_ptr()), indices);
            let high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table[8..16].as_ptr()), indices);
            _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices)))
        }
    }

    #[inline(always)]
    fn reload(self, from: *const u8) -> *const u8 {
        let mut address = from.addr();
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {0} */", inout(reg) address, options(nomem, nostack, preserves_flags)) };
        from.with_addr(address)
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        unsafe fn load_f32(from: *const u8) -> __m256 { _mm256_loadu_ps(from.cast()) }
        unsafe fn load_f16(from: *const u8) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        unsafe fn store(to: *mut u8, value: __m256) { _mm256_storeu_ps(to.cast(), value) }
        fn swap_lanes(value: __m256, gap: usize) -> __m256 {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_permutevar8x32_ps(value, _mm256_xor_si256(lanes, _mm256_set1_epi32(gap as i32)))
        }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn bits(value: __m256) -> __m256i { _mm256_castps_si256(value) }

        fn splat_int(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        unsafe fn gather_u16(from: [*const u8; 2]) -> __m256i { _mm256_cvtepu16_epi32(_mm_loadu_si128(from[0].cast())) }
        unsafe fn gather_i8(from: [*const u8; 2]) -> __m256i { _mm256_cvtepi8_epi32(_mm_loadu_si64(from[0])) }
        unsafe fn gather_f8_pairs(from: [*const u8; 2]) -> [__m256; 2] {
            let pairs = _mm_loadu_si128(from[0].cast());
            let first = _mm_and_si128(_mm_srai_epi16::<1>(_mm_slli_epi16::<8>(pairs)), _mm_set1_epi16(F8_IN_F16));
            let second = _mm_and_si128(_mm_srai_epi16::<1>(pairs), _mm_set1_epi16(F8_IN_F16));
            [_mm256_cvtph_ps(first), _mm256_cvtph_ps(second)]
        }
        unsafe fn load_byte_pairs(from: *const u8) -> __m256i { _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())) }
        unsafe fn store_i8(to: *mut u8, value: __m256i) {
            let shorts = _mm_packs_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256::<1>(value));
            _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts))
        }
        unsafe fn store_i16(to: *mut u8, value: __m256i) {
            _mm_storeu_si128(to.cast(), _mm_packs_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256::<1>(value)))
        }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(value: __m256i, count: usize) -> __m256i { _mm256_sll_epi32(value, _mm_cvtsi32_si128(count as i32)) }
        fn shift_right(value: __m256i, count: usize) -> __m256i { _mm256_srl_epi32(value, _mm_cvtsi32_si128(count as i32)) }
        fn shift_each_right(value: __m256i, counts: __m256i) -> __m256i { _mm256_srlv_epi32(value, counts) }
        fn look_up(table: [i8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn ternary_digits(bytes: __m256i, place: usize) -> __m256i {
            // Bytes are compared as signed, so they are lowered by 128. Tripling keeps that.
            let mut lowered = _mm256_xor_si256(bytes, _mm256_set1_epi8(-128));
            for _ in 0..place {
                lowered = _mm256_add_epi8(pin_value(_mm256_add_epi8(lowered, lowered)), lowered);
            }
            let past_one_third = _mm256_cmpgt_epi8(lowered, _mm256_set1_epi8(-43));
            _mm256_abs_epi8(_mm256_add_epi8(past_one_third, _mm256_cmpgt_epi8(lowered, _mm256_set1_epi8(42))))
        }
        fn convert(value: __m256i) -> __m256 { _mm256_cvtepi32_ps(value) }
        fn reinterpret(value: __m256i) -> __m256 { _mm256_castsi256_ps(value) }

        fn dot(partial: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            if VNNI {
                _mm256_dpbusd_avx_epi32(partial, weights, inputs)
            } else {
                _mm256_add_epi16(partial, _mm256_maddubs_epi16(weights, inputs))
            }
        }
        fn dot_shorts(sums: __m256i, matrix: __m256i, row: __m256i) -> __m256i {
            if VNNI {
                dpwssd(sums, matrix, row)
            } else {
                pin(_mm256_add_epi32(sums, _mm256_madd_epi16(matrix, row)))
            }
        }
        fn shift_partial(partial: __m256i, count: usize) -> __m256i {
            let count = _mm_cvtsi32_si128(count as i32);
            if VNNI { _mm256_sll_epi32(partial, count) } else { _mm256_sll_epi16(partial, count) }
        }
        fn pin(value: __m256i) -> __m256i { pin(value) }
        fn widen(partial: __m256i) -> __m256i {
            if VNNI { partial } else { _mm256_madd_epi16(partial, _mm256_set1_epi16(1)) }
        }
        fn widen_shifted(partial: __m256i, count: usize) -> __m256i {
            if VNNI {
                _mm256_sll_epi32(partial, _mm_cvtsi32_si128(count as i32))
            } else {
                _mm256_madd_epi16(pin(partial), _mm256_set1_epi16(1 << count))
            }
        }
    }
}
