//! AVX-512 with the VNNI 8-bit dot product, and perhaps with the BF16 dot product or AMX.

use std::{
    arch::{asm, x86_64::*},
    sync::LazyLock,
};

use super::{Amx, ByteProduct, F8_IN_F16, Simd, align_stack, amx::HardwareAmx, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512 {
    /// A field and not a type parameter, because it changes only one kernel and the others are slow to compile twice.
    bf16: bool,
    amx: Option<HardwareAmx>,
}

impl Avx512 {
    pub fn detect(bf16: bool) -> Option<&'static Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && (!bf16 || is_x86_feature_detected!("avx512bf16"));
        found.then_some(if bf16 { &Self { bf16: true, amx: None } } else { &Self { bf16: false, amx: None } })
    }

    pub fn detect_with_amx() -> Option<&'static Self> {
        static FOUND: LazyLock<Option<Avx512>> =
            LazyLock::new(|| Some(Avx512 { amx: Some(HardwareAmx::detect()?), ..*Avx512::detect(false)? }));
        FOUND.as_ref()
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
    align_stack();
    kernel()
}

#[target_feature(enable = "avx512f")]
#[inline]
fn pin(mut value: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(zmm_reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
}

/// As [`pin`], but the compiler cannot move it.
#[target_feature(enable = "avx512f")]
#[inline]
fn pin_in_place(mut value: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// Unlike the intrinsic, this can be inlined into code for CPUs that may lack the instruction.
///
/// # Safety
/// The CPU must have AVX-512 BF16.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn dpbf16(mut sums: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: the caller vouches for the instruction, which touches only these registers.
    unsafe {
        asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// The compiler would turn the intrinsic into two instructions, to shorten a chain that tiles hide anyway.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn dpwssd(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const BYTE_PRODUCT: ByteProduct = ByteProduct::Unsigned;
    const MAY_HAVE_BF16: bool = true;
    const MAY_HAVE_AMX: bool = true;

    type Floats = __m512;
    type Ints = __m512i;

    fn name(self) -> &'static str {
        match self {
            Self { amx: Some(_), .. } => "amx",
            Self { bf16: true, .. } => "avx512-vnni-bf16",
            _ => "avx512-vnni",
        }
    }

    fn amx(self) -> Option<impl Amx> {
        self.amx
    }

    fn has_bf16(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    fn dot_bf16(self, sums: __m512, a: __m512, b: __m512) -> __m512 {
        assert!(self.bf16);
        // SAFETY: `detect` sets the field only where it found the instruction.
        unsafe { dpbf16(sums, a, b) }
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` comes only from `detect`, which found these features.
        unsafe { with_avx512(kernel) }
    }

    #[inline(always)]
    unsafe fn pick<const N: usize>(self, table: &[f32; N], indices: __m512i) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller vouches for the indices.
        unsafe {
            let vectors: &[[f32; 16]] = table.as_chunks().0;
            match vectors {
                [only] => _mm512_permutexvar_ps(indices, _mm512_loadu_ps(only.as_ptr())),
                [a, b, c, d] => _mm512_mask_blend_ps(
                    _mm512_test_epi32_mask(indices, _mm512_set1_epi32(32)),
                    _mm512_permutex2var_ps(_mm512_loadu_ps(a.as_ptr()), indices, _mm512_loadu_ps(b.as_ptr())),
                    _mm512_permutex2var_ps(_mm512_loadu_ps(c.as_ptr()), indices, _mm512_loadu_ps(d.as_ptr())),
                ),
                _ => _mm512_i32gather_ps::<4>(indices, table.as_ptr()),
            }
        }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        unsafe fn load_f32(from: *const u8) -> __m512 { _mm512_loadu_ps(from.cast()) }
        unsafe fn load_f16(from: *const u8) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        unsafe fn store(to: *mut u8, value: __m512) { _mm512_storeu_ps(to.cast(), value) }
        fn swap_lanes(value: __m512, gap: usize) -> __m512 {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(gap as i32)), value)
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn bits(value: __m512) -> __m512i { _mm512_castps_si512(value) }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        unsafe fn gather_words(from: [*const u8; 2]) -> __m512i {
            let low = _mm512_castsi256_si512(_mm256_loadu_si256(from[0].cast()));
            _mm512_inserti64x4::<1>(low, _mm256_loadu_si256(from[1].cast()))
        }
        unsafe fn gather_f16(from: [*const u8; 2]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu2_m128i(from[1].cast(), from[0].cast())) }
        unsafe fn gather_u16(from: [*const u8; 2]) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu2_m128i(from[1].cast(), from[0].cast())) }
        unsafe fn gather_i8(from: [*const u8; 2]) -> __m512i {
            _mm512_cvtepi8_epi32(_mm_unpacklo_epi64(_mm_loadu_si64(from[0]), _mm_loadu_si64(from[1])))
        }
        unsafe fn gather_f8_pairs(from: [*const u8; 2]) -> [__m512; 2] {
            let pairs = _mm256_loadu2_m128i(from[1].cast(), from[0].cast());
            let first = _mm256_and_si256(_mm256_srai_epi16::<1>(_mm256_slli_epi16::<8>(pairs)), _mm256_set1_epi16(F8_IN_F16));
            let second = _mm256_and_si256(_mm256_srai_epi16::<1>(pairs), _mm256_set1_epi16(F8_IN_F16));
            [_mm512_cvtph_ps(first), _mm512_cvtph_ps(second)]
        }
        unsafe fn load_byte_pairs(from: *const u8) -> __m512i { _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())) }
        unsafe fn store_i8(to: *mut u8, value: __m512i) { _mm_storeu_si128(to.cast(), _mm512_cvtsepi32_epi8(value)) }
        unsafe fn store_i16(to: *mut u8, value: __m512i) { _mm256_storeu_si256(to.cast(), _mm512_cvtsepi32_epi16(value)) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(value: __m512i, count: usize) -> __m512i { _mm512_sllv_epi32(value, _mm512_set1_epi32(count as i32)) }
        fn shift_right(value: __m512i, count: usize) -> __m512i { _mm512_srlv_epi32(value, _mm512_set1_epi32(count as i32)) }
        fn pin_before_branch(value: __m512i) -> __m512i { pin_in_place(value) }
        fn shift_each_right(value: __m512i, counts: __m512i) -> __m512i { _mm512_srlv_epi32(value, counts) }
        fn look_up(table: [i8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn ternary_digits(bytes: __m512i, place: usize) -> __m512i {
            let mut fractions = bytes;
            for _ in 0..place {
                fractions = _mm512_add_epi8(pin(_mm512_add_epi8(fractions, fractions)), fractions);
            }
            let ones = _mm512_maskz_set1_epi8(_mm512_cmpgt_epu8_mask(fractions, _mm512_set1_epi8(85)), 1);
            _mm512_mask_set1_epi8(ones, _mm512_cmpgt_epu8_mask(fractions, _mm512_set1_epi8(170u8.cast_signed())), 2)
        }
        fn convert(value: __m512i) -> __m512 { _mm512_cvtepi32_ps(value) }
        fn reinterpret(value: __m512i) -> __m512 { _mm512_castsi512_ps(value) }

        // Pinning keeps the broadcast in the load, where it is free, and not after the shift.
        fn shift_partial(partial: __m512i, count: usize) -> __m512i { _mm512_sllv_epi32(pin(partial), _mm512_set1_epi32(count as i32)) }
        fn dot(partial: __m512i, weights: __m512i, inputs: __m512i) -> __m512i { _mm512_dpbusd_epi32(partial, weights, inputs) }
        fn dot_shorts(sums: __m512i, matrix: __m512i, row: __m512i) -> __m512i { dpwssd(sums, matrix, row) }
    }
}
