//! The [affine](Affine) types. Only the width of a code is compiled in, since the rest is read once for each group.

use std::marker::PhantomData;

use tokenmill_core::{Affine, DType, ScaleType};

use super::{Chunk, Format, Unit, WithMin4, WithMin6, WithMin8};
use crate::simd::Simd;

pub(in crate::kernels) struct Int<const BITS: usize, U>(PhantomData<U>);

pub(in crate::kernels) type Int1 = Int<1, WithMin4>;
pub(in crate::kernels) type Int2 = Int<2, WithMin4>;
pub(in crate::kernels) type Int3 = Int<3, WithMin4>;
pub(in crate::kernels) type Int4 = Int<4, WithMin4>;
pub(in crate::kernels) type Int5 = Int<5, WithMin6>;
pub(in crate::kernels) type Int6 = Int<6, WithMin6>;
pub(in crate::kernels) type Int8 = Int<8, WithMin8>;

impl<S: Simd> Unit<S> {
    #[inline(always)]
    fn float(self, at: usize, kind: ScaleType) -> S::Floats {
        match kind {
            ScaleType::F16 => self.half(at),
            ScaleType::BF16 => self.simd.reinterpret(self.simd.shift_left(self.short(at), 16)),
            ScaleType::F32 => self.simd.reinterpret(self.word(at)),
        }
    }

    /// A quad of the plane at `at`, moved up by `place` bits.
    #[inline(always)]
    fn plane(self, at: usize, width: usize, quad: usize, place: usize) -> S::Ints {
        let word = self.word(at + quad * width / 8 * 4);
        let bit = quad * width % 8;
        let moved = if bit < place {
            self.simd.shift_left(word, place - bit)
        } else {
            self.simd.shift_right(word, bit - place)
        };
        self.simd.and(moved, self.simd.splat_int(((((1u32 << width) - 1) << place) * 0x0101_0101).cast_signed()))
    }
}

impl<const BITS: usize, U: Format> Format for Int<BITS, U> {
    type Unpacked = U;

    const BYTES: usize = 8 * BITS + 4;
    const BLOCKS: usize = 2;
    const HAS_TALL_TILES: bool = BITS == 4;

    #[inline(always)]
    fn dtype(of_weights: DType) -> DType {
        let DType::Affine(affine) = of_weights else { unreachable!("the weights are affine") };
        DType::Affine(Affine { bits: BITS, ..affine })
    }

    #[inline(always)]
    unsafe fn unit<S: Simd>(simd: S, chunk: Chunk, index: usize, lane: usize) -> Unit<S> {
        let DType::Affine(affine) = Self::dtype(chunk.dtype) else { unreachable!("the weights are affine") };
        // SAFETY: the caller vouches for the unit.
        let mut unit = unsafe { Unit::packed(simd, Chunk { dtype: DType::Affine(affine), ..chunk }, index, lane) };
        let scale = unit.float(affine.code_bytes(), affine.scale);
        let offset_at = affine.code_bytes() + affine.scale.bytes();
        // Codes of 8 bits are stored minus 128.
        let shift = if BITS == 8 { -128.0 } else { 0.0 };
        let min = if affine.has_zero_point {
            let zero_point = simd.convert(unit.short(offset_at));
            simd.mul(scale, if BITS == 8 { simd.add(zero_point, simd.splat(shift)) } else { zero_point })
        } else {
            let min = simd.mul(unit.float(offset_at, affine.scale), simd.splat(-1.0));
            if BITS == 8 { simd.mul_add(scale, simd.splat(shift), min) } else { min }
        };
        unit.shared = [scale, min];
        unit
    }

    #[inline(always)]
    fn codes<S: Simd>(unit: Unit<S>, block: usize, quad: usize) -> S::Ints {
        let [low_bits, high_bits] = Affine::planes(BITS);
        let at = block * 4 * BITS;
        let low = unit.plane(at, low_bits, quad, 0);
        if high_bits == 0 { low } else { unit.simd.or(low, unit.plane(at + 4 * low_bits, high_bits, quad, low_bits)) }
    }

    #[inline(always)]
    fn scale<S: Simd>(unit: Unit<S>, _: usize, _: usize) -> S::Floats {
        unit.shared[0]
    }

    #[inline(always)]
    fn min<S: Simd>(unit: Unit<S>, _: usize, _: usize) -> S::Floats {
        unit.shared[1]
    }
}
