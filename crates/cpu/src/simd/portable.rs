//! Vectors as plain arrays, for any CPU. The compiler vectorizes what it can.

use std::array::from_fn;

use half::f16;

use super::{Amx, AmxModel, ByteProduct, F8_IN_F16, Simd};

/// With 16 lanes it takes on the tile shapes and the 8-bit dot product of AVX-512, so that any machine can test those.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const LANES: usize> {
    /// What it imitates beside AVX-512 itself.
    extension: Extension,
    fma: Fma,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Extension {
    None,
    Bf16,
    Amx,
}

/// How `a × b + c` is computed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fma {
    /// By the CPU's fused multiply-add. Only an x86 CPU that was found to have it gets this.
    Hardware,
    /// By a library call that gives the same bits, for an x86 CPU without the instruction.
    Emulated,
    /// Rounded twice, which on such a CPU is much faster.
    Unfused,
}

fn has_fma() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("fma");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

impl Portable<8> {
    /// The kernels that give the same bits as those of the other instruction sets.
    pub fn fused() -> &'static Self {
        if has_fma() {
            &Self { extension: Extension::None, fma: Fma::Hardware }
        } else {
            &Self { extension: Extension::None, fma: Fma::Emulated }
        }
    }

    /// The faster kernels for a CPU that has no fused multiply-add.
    pub fn unfused() -> Option<&'static Self> {
        (!has_fma()).then_some(&Self { extension: Extension::None, fma: Fma::Unfused })
    }
}

impl Portable<16> {
    /// The stand-ins for AVX-512: alone, with its BF16 product, and with AMX. The first also tests the emulated
    /// multiply-add.
    #[inline]
    pub fn wide() -> [&'static Self; 3] {
        let plain = &Self { extension: Extension::None, fma: Fma::Emulated };
        if has_fma() {
            [
                plain,
                &Self { extension: Extension::Bf16, fma: Fma::Hardware },
                &Self { extension: Extension::Amx, fma: Fma::Hardware },
            ]
        } else {
            [
                plain,
                &Self { extension: Extension::Bf16, fma: Fma::Emulated },
                &Self { extension: Extension::Amx, fma: Fma::Emulated },
            ]
        }
    }

    #[cfg(test)]
    pub fn without_fma(self) -> Self {
        Self { fma: Fma::Unfused, ..self }
    }
}

/// The intrinsic could not be inlined here, since this code is also compiled for CPUs that lack the instruction.
///
/// # Safety
/// The CPU must have a fused multiply-add.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn hardware_fma(a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
    use std::arch::{asm, x86_64::__m128};
    let [a, b, mut c] = [a, b, c].map(bytemuck::cast::<_, __m128>);
    // SAFETY: the caller vouches for the instruction, which touches only these registers.
    unsafe {
        asm!("vfmadd231ps {}, {}, {}", inout(xmm_reg) c, in(xmm_reg) a, in(xmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    bytemuck::cast(c)
}

/// # Safety
/// There are no conditions on this architecture.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
unsafe fn hardware_fma(a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
    from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
}

#[inline(never)]
fn emulated_fma<const L: usize>(a: [f32; L], b: [f32; L], c: [f32; L]) -> [f32; L] {
    from_fn(|lane| libm::fmaf(a[lane], b[lane], c[lane]))
}

/// Defines methods that work lane by lane. Tests have too many tiles of them to compile inline.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty { |$lane:pat_param| $body:expr })+) => {$(
        #[cfg_attr(test, inline(never))]
        #[cfg_attr(not(test), inline)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$lane| $body)
        }
    )+};
}

/// # Safety
/// `from` must point to `N` readable items.
#[inline(always)]
unsafe fn read<T, const N: usize>(from: *const u8) -> [T; N] {
    // SAFETY: the caller vouches for the memory, and every bit pattern is a valid number.
    unsafe { from.cast::<[T; N]>().read_unaligned() }
}

/// # Safety
/// The pointers must have eight readable items each, or the first one all `N` if that is fewer.
#[cfg_attr(test, inline(never))]
#[cfg_attr(not(test), inline(always))]
unsafe fn gather<T, const N: usize>(from: [*const u8; 2]) -> [T; N] {
    // SAFETY: as in `read`.
    from_fn(|lane| unsafe { from[lane / 8].cast::<T>().add(lane % 8).read_unaligned() })
}

impl<const L: usize> Simd for Portable<L> {
    const LANES: usize = L;
    const REGISTERS: usize = if L == 16 { 32 } else { 8 };
    const UNROLLS: bool = false;
    const MAY_HAVE_BF16: bool = L == 16;
    const MAY_HAVE_AMX: bool = L == 16;
    const BYTE_PRODUCT: ByteProduct = if L == 16 { ByteProduct::Unsigned } else { ByteProduct::Signed };

    type Floats = [f32; L];
    type Ints = [i32; L];

    fn name(self) -> &'static str {
        if self.fuses() { "portable" } else { "portable-unfused" }
    }

    fn fuses(self) -> bool {
        self.fma != Fma::Unfused
    }

    fn has_bf16(self) -> bool {
        Self::MAY_HAVE_BF16 && self.extension == Extension::Bf16
    }

    fn amx(self) -> Option<impl Amx> {
        (Self::MAY_HAVE_AMX && self.extension == Extension::Amx).then_some(AmxModel)
    }

    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    unsafe fn load_f32(self, from: *const u8) -> [f32; L] {
        // SAFETY: the caller vouches for the pointer.
        unsafe { read(from) }
    }

    #[inline]
    unsafe fn load_f16(self, from: *const u8) -> [f32; L] {
        // SAFETY: the caller vouches for the pointer.
        unsafe { read(from) }.map(|bits| f16::from_bits(bits).to_f32())
    }

    #[inline(always)]
    unsafe fn gather_words(self, from: [*const u8; 2]) -> [i32; L] {
        // SAFETY: the caller vouches for the pointers.
        unsafe { gather(from) }
    }

    #[inline]
    unsafe fn gather_f16(self, from: [*const u8; 2]) -> [f32; L] {
        // SAFETY: the caller vouches for the pointers.
        unsafe { gather(from) }.map(|bits| f16::from_bits(bits).to_f32())
    }

    #[inline(always)]
    unsafe fn gather_u16(self, from: [*const u8; 2]) -> [i32; L] {
        // SAFETY: the caller vouches for the pointers.
        unsafe { gather::<u16, L>(from) }.map(i32::from)
    }

    #[inline(always)]
    unsafe fn gather_i8(self, from: [*const u8; 2]) -> [i32; L] {
        // SAFETY: the caller vouches for the pointers.
        unsafe { gather::<i8, L>(from) }.map(i32::from)
    }

    #[inline]
    unsafe fn gather_f8_pairs(self, from: [*const u8; 2]) -> [[f32; L]; 2] {
        // SAFETY: the caller vouches for the pointers.
        let pairs = unsafe { gather::<i16, L>(from) };
        [8, 0].map(|shift| pairs.map(|pair| f16::from_bits((pair << shift >> 1 & F8_IN_F16).cast_unsigned()).to_f32()))
    }

    #[inline(always)]
    unsafe fn load_byte_pairs(self, from: *const u8) -> [i32; L] {
        // SAFETY: the caller vouches for the pointer.
        unsafe { read::<[i8; 2], L>(from) }.map(|[low, high]| i32::from(low) & 0xffff | i32::from(high) << 16)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, value: [f32; L]) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<[f32; L]>().write_unaligned(value) }
    }

    #[inline(always)]
    unsafe fn store_i8(self, to: *mut u8, value: [i32; L]) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<[u8; L]>().write(value.map(|lane| lane as u8)) }
    }

    #[inline(always)]
    unsafe fn store_i16(self, to: *mut u8, value: [i32; L]) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<[i16; L]>().write_unaligned(value.map(|lane| lane as i16)) }
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; L], b: [f32; L], mut c: [f32; L]) -> [f32; L] {
        match self.fma {
            Fma::Hardware => {
                for (quad, c) in c.as_chunks_mut().0.iter_mut().enumerate() {
                    // SAFETY: this variant is chosen only where the CPU has the instruction.
                    *c = unsafe { hardware_fma(a.as_chunks().0[quad], b.as_chunks().0[quad], *c) };
                }
                c
            }
            Fma::Emulated => emulated_fma(a, b, c),
            Fma::Unfused => from_fn(|lane| a[lane] * b[lane] + c[lane]),
        }
    }

    lanewise! {
        fn splat(value: f32) -> [f32; L] { |_| value }
        fn swap_lanes(value: [f32; L], gap: usize) -> [f32; L] { |i| value[(i ^ gap) % L] }
        fn add(a: [f32; L], b: [f32; L]) -> [f32; L] { |i| a[i] + b[i] }
        fn mul(a: [f32; L], b: [f32; L]) -> [f32; L] { |i| a[i] * b[i] }
        fn div(a: [f32; L], b: [f32; L]) -> [f32; L] { |i| a[i] / b[i] }
        fn max(a: [f32; L], b: [f32; L]) -> [f32; L] { |i| if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: [f32; L], b: [f32; L]) -> [f32; L] { |i| if a[i] < b[i] { a[i] } else { b[i] } }
        fn bits(value: [f32; L]) -> [i32; L] { |i| value[i].to_bits() as i32 }

        fn splat_int(value: i32) -> [i32; L] { |_| value }
        fn add_int(a: [i32; L], b: [i32; L]) -> [i32; L] { |i| a[i].wrapping_add(b[i]) }
        fn and(a: [i32; L], b: [i32; L]) -> [i32; L] { |i| a[i] & b[i] }
        fn or(a: [i32; L], b: [i32; L]) -> [i32; L] { |i| a[i] | b[i] }
        fn xor(a: [i32; L], b: [i32; L]) -> [i32; L] { |i| a[i] ^ b[i] }
        fn shift_left(value: [i32; L], count: usize) -> [i32; L] { |i| value[i] << count }
        fn shift_right(value: [i32; L], count: usize) -> [i32; L] { |i| (value[i] as u32 >> count) as i32 }
        fn shift_each_right(value: [i32; L], counts: [i32; L]) -> [i32; L] { |i| (value[i] as u32 >> counts[i]) as i32 }
        fn look_up(table: [i8; 16], indices: [i32; L]) -> [i32; L] {
            |i| i32::from_le_bytes(indices[i].to_le_bytes().map(|index| table[usize::from(index & 15)] as u8))
        }
        fn ternary_digits(bytes: [i32; L], place: usize) -> [i32; L] {
            |i| i32::from_le_bytes(bytes[i].to_le_bytes().map(|byte| ((u16::from(byte.wrapping_mul(3u8.pow(place as u32))) * 3) >> 8) as u8))
        }
        fn convert(value: [i32; L]) -> [f32; L] { |i| value[i] as f32 }
        fn reinterpret(value: [i32; L]) -> [f32; L] { |i| f32::from_bits(value[i] as u32) }

        fn dot_shorts(sums: [i32; L], matrix: [i32; L], row: [i32; L]) -> [i32; L] {
            |i| [16, 0].iter().fold(sums[i], |sum, shift| sum.wrapping_add((matrix[i] << shift >> 16) * (row[i] << shift >> 16)))
        }
        fn dot_bf16(sums: [f32; L], a: [f32; L], b: [f32; L]) -> [f32; L] {
            |i| [0, 16].iter().fold(sums[i], |sum, shift| {
                let half = |word: f32| f32::from_bits(word.to_bits() << shift & 0xffff_0000);
                sum + half(a[i]) * half(b[i])
            })
        }
        fn dot(partial: [i32; L], weights: [i32; L], inputs: [i32; L]) -> [i32; L] {
            |i| [24, 16, 8, 0].iter().fold(partial[i], |sum, shift| {
                let weight = weights[i] << shift >> 24;
                let weight = if Self::BYTE_PRODUCT == ByteProduct::Unsigned { weight & 255 } else { weight };
                sum.wrapping_add(weight.wrapping_mul(inputs[i] << shift >> 24))
            })
        }
    }
}
