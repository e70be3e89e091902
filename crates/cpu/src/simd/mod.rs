//! The few vector operations that the kernels are written in, once for each instruction set.

mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

pub(crate) use amx::{Amx, AmxModel, TileConfig, TileShape};
#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::{BASELINE, DOTPROD, I8MM, Neon};
pub(crate) use portable::Portable;

/// Hints that the cache line at `address` will be used. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    // SAFETY: every such CPU has the instruction, and it never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// Makes the compiler align the caller's stack frame to a cache line. By itself it aligns it to 16 bytes, and a spilled
/// vector that straddles two lines is slow to store and to load again.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_stack() {
    #[repr(align(64))]
    struct CacheLine(#[allow(dead_code)] std::mem::MaybeUninit<u8>);
    let mut line = CacheLine(std::mem::MaybeUninit::uninit());
    std::hint::black_box(&mut line);
}

/// The 8-bit dot product of an instruction set.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) enum ByteProduct {
    /// Signed by signed, summed in 32 bits, as by Arm's `sdot`.
    Signed,
    /// Unsigned weights by signed activations, summed in 32 bits, as by VNNI's `vpdpbusd`.
    Unsigned,
    /// Unsigned weights by signed activations, summed in two 16-bit halves of each lane, as by AVX2's `vpmaddubsw`.
    UnsignedPairs,
}

/// An instruction set. Holding a value proves that the CPU has it.
///
/// The loads and stores are unsafe because they take pointers: each needs `LANES` items there, at any alignment.
/// A gather takes up to eight lanes from its first pointer, and any others from its second.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// The number of 32-bit lanes in a vector: 4, 8 or 16.
    const LANES: usize;
    /// The number of vector registers, which decides the shape of tiles.
    const REGISTERS: usize;
    const BYTE_PRODUCT: ByteProduct;
    /// Whether there is a [`Self::dot_square`], which is Arm's i8mm.
    const MATRIX_PRODUCT: bool = false;
    /// Whether [`Self::has_bf16`] can be true. Otherwise, the kernel that needs it is not compiled.
    const MAY_HAVE_BF16: bool = false;
    /// The same for [`Self::amx`].
    const MAY_HAVE_AMX: bool = false;
    /// Whether kernels are unrolled. Where a vector operation is itself a loop, that would take minutes to compile.
    const UNROLLS: bool = true;

    type Floats: Copy;
    type Ints: Copy;

    fn name(self) -> &'static str;

    /// Whether there is a [`Self::dot_bf16`].
    fn has_bf16(self) -> bool {
        false
    }

    /// The AMX instructions, if the quantized GEMM is to use them.
    fn amx(self) -> Option<impl Amx> {
        None::<AmxModel>
    }

    /// Whether [`Self::mul_add`] rounds once.
    fn fuses(self) -> bool {
        true
    }

    /// Calls `kernel` with the instruction set enabled. The closure and all that it calls must be `inline(always)`.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    unsafe fn load_f32(self, from: *const u8) -> Self::Floats;
    unsafe fn load_f16(self, from: *const u8) -> Self::Floats;
    unsafe fn store(self, to: *mut u8, value: Self::Floats);
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a × b + c`. See [`Self::fuses`].
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The larger of the two, and NaN if `b` is.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The smaller of the two, and NaN if `b` is.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Gives lane `i` the value of lane `i ^ gap`. The gap is a power of two below the number of lanes.
    fn swap_lanes(self, value: Self::Floats, gap: usize) -> Self::Floats;
    fn bits(self, value: Self::Floats) -> Self::Ints;

    fn splat_int(self, value: i32) -> Self::Ints;
    #[inline(always)]
    unsafe fn gather_words(self, from: [*const u8; 2]) -> Self::Ints {
        const { assert!(Self::LANES <= 8) };
        // SAFETY: the first pointer has every lane.
        self.bits(unsafe { self.load_f32(from[0]) })
    }
    #[inline(always)]
    unsafe fn gather_f16(self, from: [*const u8; 2]) -> Self::Floats {
        const { assert!(Self::LANES <= 8) };
        // SAFETY: the first pointer has every lane.
        unsafe { self.load_f16(from[0]) }
    }
    unsafe fn gather_u16(self, from: [*const u8; 2]) -> Self::Ints;
    unsafe fn gather_i8(self, from: [*const u8; 2]) -> Self::Ints;
    /// Gathers two FP8 (E4M3) numbers for each lane, divided by 256. That makes their bits those of F16 numbers.
    unsafe fn gather_f8_pairs(self, from: [*const u8; 2]) -> [Self::Floats; 2];
    /// Loads two signed bytes for each lane, as two 16-bit integers.
    unsafe fn load_byte_pairs(self, from: *const u8) -> Self::Ints;
    /// Stores lanes that are from -128 to 127 as bytes.
    unsafe fn store_i8(self, to: *mut u8, value: Self::Ints);
    /// Stores lanes that are from -32,768 to 32,767 in two bytes each.
    unsafe fn store_i16(self, to: *mut u8, value: Self::Ints);
    fn add_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, value: Self::Ints, count: usize) -> Self::Ints;
    /// Shifts zeros in.
    fn shift_right(self, value: Self::Ints, count: usize) -> Self::Ints;
    /// As [`Self::shift_right`], with a count below 32 for each lane.
    fn shift_each_right(self, value: Self::Ints, counts: Self::Ints) -> Self::Ints;
    /// Replaces each lane by that entry of the table.
    ///
    /// # Safety
    /// Every lane must be below `N`, which is 16, 64 or 256.
    #[inline(always)]
    unsafe fn pick<const N: usize>(self, table: &[f32; N], indices: Self::Ints) -> Self::Floats {
        let mut lanes = [0u32; 16];
        // SAFETY: the array holds any vector.
        unsafe { self.store(lanes.as_mut_ptr().cast(), self.reinterpret(indices)) };
        for lane in &mut lanes[..Self::LANES] {
            *lane = table[*lane as usize % N].to_bits();
        }
        // SAFETY: as above.
        unsafe { self.load_f32(lanes.as_ptr().cast()) }
    }
    /// Replaces each byte, which must be below 16, by that entry of the table.
    fn look_up(self, table: [i8; 16], indices: Self::Ints) -> Self::Ints;
    /// Gathers an index for each lane, four bytes apart, and gives those entries of the table. On most CPUs, scalar
    /// loads do that faster than a gather instruction.
    ///
    /// # Safety
    /// Each index must be readable, and inside the table.
    #[inline(always)]
    unsafe fn gather_entries<I: Into<usize>>(self, table: &[u32], from: [*const u8; 2]) -> Self::Ints {
        let mut entries = [0; 16];
        // SAFETY: the caller vouches for the indices, and the array holds any vector.
        unsafe {
            for (lane, entry) in entries[..Self::LANES].iter_mut().enumerate() {
                *entry = *table.get_unchecked(from[lane / 8].add(lane % 8 * 4).cast::<I>().read_unaligned().into());
            }
            self.bits(self.load_f32(entries.as_ptr().cast()))
        }
    }
    /// Takes each byte as a fraction of 256, and gives its base-3 digit at this place after the point, counting from 0.
    fn ternary_digits(self, bytes: Self::Ints, place: usize) -> Self::Ints;
    fn convert(self, value: Self::Ints) -> Self::Floats;
    fn reinterpret(self, value: Self::Ints) -> Self::Floats;

    /// Adds to each lane of `partial` the products of that lane's four bytes of `weights` and of `inputs`.
    fn dot(self, partial: Self::Ints, weights: Self::Ints, inputs: Self::Ints) -> Self::Ints;

    /// Adds to each lane of `sums` the products of that lane's two 16-bit integers of `matrix` and of `row`, whose
    /// lanes are all the same.
    fn dot_shorts(self, sums: Self::Ints, matrix: Self::Ints, row: Self::Ints) -> Self::Ints;

    /// Adds to each lane of `sums` the products of that lane's two BF16 numbers of `a` and of `b`.
    fn dot_bf16(self, _sums: Self::Floats, _a: Self::Floats, _b: Self::Floats) -> Self::Floats {
        unreachable!("there is no BF16 product")
    }

    /// Turns two quads of four outputs into the eight bytes of the first two outputs, and those of the last two.
    fn zip(self, _quads: [Self::Ints; 2]) -> [Self::Ints; 2] {
        unreachable!("only the matrix product needs it")
    }

    /// Adds to a 2×2 tile, of two rows by two outputs, the dot products of eight bytes of each.
    fn dot_square(self, _square: Self::Ints, _outputs: Self::Ints, _rows: [[i32; 2]; 2]) -> Self::Ints {
        unreachable!("there is no matrix product")
    }

    /// The two rows of two 2×2 tiles that lie side by side.
    fn rows_of_squares(self, _squares: [Self::Ints; 2]) -> [Self::Ints; 2] {
        unreachable!("only the matrix product needs it")
    }

    /// Multiplies a partial sum by two to the power of `count`.
    #[inline(always)]
    fn shift_partial(self, partial: Self::Ints, count: usize) -> Self::Ints {
        self.shift_left(partial, count)
    }

    /// An optimization barrier: returns the value unchanged, but makes the compiler compute it here. Without it, the
    /// compiler reorders the sums of a tile until they no longer fit in the registers.
    #[inline(always)]
    fn pin(self, value: Self::Ints) -> Self::Ints {
        value
    }

    /// As [`Self::pin`], where a branch follows. Without it, the compiler moves the sums of a tile below the branch and
    /// spills all their operands, however many registers there are.
    #[inline(always)]
    fn pin_before_branch(self, value: Self::Ints) -> Self::Ints {
        self.pin(value)
    }

    /// An optimization barrier: returns the pointer unchanged, but makes the compiler load from it again, where it would
    /// have kept the last load in a register that a tile cannot spare.
    #[inline(always)]
    fn reload(self, from: *const u8) -> *const u8 {
        from
    }

    /// Turns a partial sum into 32-bit lanes.
    #[inline(always)]
    fn widen(self, partial: Self::Ints) -> Self::Ints {
        partial
    }

    /// As [`Self::widen`], and multiplies by two to the power of `count`, which is below 15.
    #[inline(always)]
    fn widen_shifted(self, partial: Self::Ints, count: usize) -> Self::Ints {
        self.shift_partial(partial, count)
    }
}

/// Once an E4M3 number has been shifted from the top of a 16-bit lane down by one, with its sign, this keeps what makes
/// it an F16.
const F8_IN_F16: i16 = 0xbf80u16.cast_signed();

/// Defines methods that are a single use of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($($keyword:ident)+ ($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)+) => {$(
        #[inline(always)]
        $($keyword)+ (self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instruction. Where there is a pointer, the caller vouches for
            // it.
            unsafe { $body }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
