//! Scalar dequantization of every weight type, one value at a time. The tuned kernels are tested against this.

use half::f16;

use crate::{Affine, DType, ScaleType, codebooks::*};

/// What the 4-bit codes of IQ4_NL and IQ4_XS stand for.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// What the 4-bit codes of MXFP4 stand for, doubled to make them whole.
pub const MXFP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The magnitudes that the levels in the codebooks of IQ2_XXS, IQ2_XS and IQ2_S stand for.
pub const IQ2_MAGNITUDES: [i8; 3] = [8, 25, 43];

/// The same for IQ3_XXS.
pub const IQ3_XXS_MAGNITUDES: [i8; 8] = [4, 12, 20, 28, 36, 44, 52, 62];

/// The same for IQ3_S.
pub const IQ3_S_MAGNITUDES: [i8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];

/// An FP8 number with 4 bits of exponent and 3 of mantissa. Its NaN is read as 480, as the kernels read it.
pub(crate) fn e4m3(bits: u8) -> f32 {
    let half = u16::from(bits & 0x80) << 8 | u16::from(bits & 0x7f) << 7;
    f16::from_bits(half).to_f32() * 256.0
}

impl ScaleType {
    /// Decodes the number at the start of `bytes`.
    #[inline(always)]
    pub(crate) fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F16 => Block(bytes).half(0),
            Self::BF16 => f32::from_le_bytes([0, 0, bytes[0], bytes[1]]),
            Self::F32 => f32::from_bits(Block(bytes).word(0)),
        }
    }
}

impl DType {
    /// Decodes whole blocks from `bytes` into `values`.
    pub fn dequantize(self, bytes: &[u8], values: &mut [f32]) {
        // Naming the float types lets the compiler vectorize them, which quantizing while loading depends on.
        match self {
            DType::F32 => DType::F32.each_value(bytes, values),
            DType::F16 => DType::F16.each_value(bytes, values),
            DType::BF16 => DType::BF16.each_value(bytes, values),
            _ => self.each_value(bytes, values),
        }
    }

    /// The scale and the minimum of one of the eight sub-blocks of a Q4_K block: `value = scale × code − min`.
    pub fn scale_and_min(block: &[u8; 144], part: usize) -> [f32; 2] {
        Block(block).scale_and_min(part)
    }

    #[inline(always)]
    fn each_value(self, bytes: &[u8], values: &mut [f32]) {
        for (block, values) in bytes.chunks_exact(self.block_bytes()).zip(values.chunks_exact_mut(self.block_len())) {
            for (index, value) in values.iter_mut().enumerate() {
                *value = self.value(Block(block), index);
            }
        }
    }

    #[inline(always)]
    fn value(self, block: Block, i: usize) -> f32 {
        let bytes = block.0;
        match self {
            DType::F32 => ScaleType::F32.read(bytes),
            DType::F16 => ScaleType::F16.read(bytes),
            DType::BF16 => ScaleType::BF16.read(bytes),
            DType::Q8_0 => block.half(0) * f32::from(bytes[2 + i] as i8),
            DType::Q4_0 => block.half(0) * (block.plane(2, 4, 16, i) - 8) as f32,
            DType::Q4_1 => block.half(0) * block.plane(4, 4, 16, i) as f32 + block.half(2),
            DType::Q5_0 => block.half(0) * (block.plane(6, 4, 16, i) + 16 * block.plane(2, 1, 1, i) - 16) as f32,
            DType::Q5_1 => {
                block.half(0) * (block.plane(8, 4, 16, i) + 16 * block.plane(4, 1, 1, i)) as f32 + block.half(2)
            }
            DType::Q2_K => {
                let scale = bytes[i / 16] & 15;
                let min = bytes[i / 16] >> 4;
                block.half(80) * f32::from(scale) * block.plane(16, 2, 32, i) as f32 - block.half(82) * f32::from(min)
            }
            DType::Q3_K => {
                let scale = block.plane(96, 4, 8, i / 16) + 16 * block.plane(104, 2, 4, i / 16) - 32;
                block.half(108) * scale as f32 * (block.plane(32, 2, 32, i) + 4 * block.plane(0, 1, 32, i) - 4) as f32
            }
            DType::Q4_K => block.scaled_with_min(i, block.plane(16, 4, 32, i)),
            DType::Q5_K => block.scaled_with_min(i, block.plane(48, 4, 32, i) + 16 * block.plane(16, 1, 32, i)),
            DType::Q6_K => {
                let code = block.plane(0, 4, 64, i) + 16 * block.plane(128, 2, 32, i) - 32;
                block.half(208) * f32::from(bytes[192 + i / 16] as i8) * code as f32
            }
            DType::IQ4_NL => block.half(0) * f32::from(IQ4_VALUES[block.plane(2, 4, 16, i) as usize]),
            DType::IQ4_XS => {
                let scale = block.plane(4, 4, 1, i / 32) + 16 * block.plane(2, 2, 1, i / 32) - 32;
                block.half(0) * scale as f32 * f32::from(IQ4_VALUES[block.plane(8, 4, 16, i) as usize])
            }
            DType::MXFP4 => {
                let scale = 2f64.powi(i32::from(bytes[0]) - 128) as f32;
                scale * f32::from(MXFP4_VALUES[block.plane(1, 4, 16, i) as usize])
            }
            DType::NVFP4 => 0.5 * e4m3(bytes[i / 16]) * f32::from(MXFP4_VALUES[block.plane(2, 4, 16, i) as usize]),
            DType::TQ1_0 => block.half(52) * (block.trit(i) - 1) as f32,
            DType::TQ2_0 => block.half(64) * (block.plane(0, 2, 32, i) - 1) as f32,
            DType::Q1_0 => block.half(0) * (2 * block.plane(2, 1, 1, i) - 1) as f32,
            DType::Q2_0 => block.half(0) * (block.plane(2, 2, 1, i) - 1) as f32,
            DType::IQ1_S => block.iq1_s(i),
            DType::IQ1_M => block.iq1_m(i),
            DType::IQ2_XXS => block.iq2_xxs(i),
            DType::IQ2_XS => block.iq2_xs(i),
            DType::IQ2_S => block.iq2_s(i),
            DType::IQ3_XXS => block.iq3_xxs(i),
            DType::IQ3_S => block.iq3_s(i),
            DType::Affine(affine) => block.affine(affine, i),
            DType::F8 { group_len } => e4m3(bytes[i]) * ScaleType::F32.read(&bytes[group_len..]),
        }
    }
}

#[derive(Clone, Copy)]
struct Block<'a>(&'a [u8]);

impl Block<'_> {
    fn half(self, at: usize) -> f32 {
        f16::from_bits(self.short(at)).to_f32()
    }

    #[inline(always)]
    fn short(self, at: usize) -> u16 {
        u16::from_le_bytes([self.0[at], self.0[at + 1]])
    }

    #[inline(always)]
    fn word(self, at: usize) -> u32 {
        u32::from_le_bytes([self.0[at], self.0[at + 1], self.0[at + 2], self.0[at + 3]])
    }

    /// Field `i` of a run of `bits`-wide fields that starts at byte `at`. Consecutive fields fill the lowest bits of
    /// `span` bytes, then the next bits of the same bytes, and move on to the next `span` bytes when those are full.
    fn plane(self, at: usize, bits: usize, span: usize, i: usize) -> i32 {
        let per_span = span * 8 / bits;
        let byte = self.0[at + i / per_span * span + i % span];
        i32::from(byte >> (i % per_span / span * bits)) & ((1 << bits) - 1)
    }

    fn scaled_with_min(self, i: usize, code: i32) -> f32 {
        let [scale, min] = self.scale_and_min(i / 32);
        scale * code as f32 - min
    }

    /// Unpacks the 6-bit scales and minimums that Q4_K and Q5_K keep in bytes 4 to 15.
    fn scale_and_min(self, j: usize) -> [f32; 2] {
        let packed = &self.0[4..16];
        let (scale, min) = match j {
            0..4 => (packed[j] & 63, packed[j + 4] & 63),
            _ => (packed[j + 4] & 15 | packed[j - 4] >> 6 << 4, packed[j + 4] >> 4 | packed[j] >> 6 << 4),
        };
        [self.half(0) * f32::from(scale), self.half(2) * f32::from(min)]
    }
}

impl Block<'_> {
    /// A digit of TQ1_0, whose bytes are fractions in base 3. Runs of 32, 16 and 4 bytes hold 5, 5 and 4 digits each.
    fn trit(self, i: usize) -> i32 {
        let (byte, place) = match i {
            0..160 => (i % 32, i / 32),
            160..240 => (32 + i % 16, (i - 160) / 16),
            _ => (48 + i % 4, (i - 240) / 4),
        };
        (i32::from(self.0[byte].wrapping_mul(3u8.pow(place as u32))) * 3) >> 8
    }

    fn affine(self, affine: Affine, i: usize) -> f32 {
        let [low_bits, high_bits] = Affine::planes(affine.bits);
        let start = i / 32 * 4 * affine.bits;
        let mut code = self.plane(start, low_bits, 4, i % 32);
        if high_bits > 0 {
            code |= self.plane(start + 4 * low_bits, high_bits, 4, i % 32) << low_bits;
        }
        if affine.bits == 8 {
            code ^= 128;
        }
        let scale = affine.scale.read(&self.0[affine.code_bytes()..]);
        let offset_at = affine.code_bytes() + affine.scale.bytes();
        if affine.has_zero_point {
            scale * (code - i32::from(self.short(offset_at))) as f32
        } else {
            scale * code as f32 + affine.scale.read(&self.0[offset_at..])
        }
    }
}

/// The level of value `i` in a codebook's entry.
fn level(entry: impl Into<u32>, i: usize) -> usize {
    (entry.into() >> (4 * i) & 15) as usize
}

/// A magnitude, negated if bit `i % 8` of `signs` is set.
fn signed(magnitude: i8, signs: u8, i: usize) -> f32 {
    f32::from(if signs >> (i % 8) & 1 == 1 { -magnitude } else { magnitude })
}

/// Completes the low seven bits with an eighth that makes the number of minus signs even.
fn even_signs(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// The I-quants, whose blocks hold indices into codebooks of four or eight values.
impl Block<'_> {
    fn iq1_s(self, i: usize) -> f32 {
        let high = usize::from(self.short(34 + i / 32 * 2));
        let index = usize::from(self.0[2 + i / 8]) | (high >> (i / 8 % 4 * 3) & 7) << 8;
        let delta = if high >> 15 == 1 { -0.125 } else { 0.125 };
        self.half(0) * (2 * (high >> 12 & 7) + 1) as f32 * (level(IQ1_GRID[index], i % 8) as f32 - 1.0 + delta)
    }

    fn iq1_m(self, i: usize) -> f32 {
        // The block's f16 scale lies in the top four bits of its four words of smaller scales.
        let half = (0..4).fold(0, |bits, part| bits | self.short(48 + 2 * part) >> 12 << (4 * part));
        let scale = self.short(48 + i / 64 * 2) >> (i / 16 % 4 * 3) & 7;
        let high = self.plane(32, 4, 1, i / 8) as usize;
        let index = usize::from(self.0[i / 8]) | (high & 7) << 8;
        let delta = if high >> 3 == 1 { -0.125 } else { 0.125 };
        f16::from_bits(half).to_f32() * f32::from(2 * scale + 1) * (level(IQ1_GRID[index], i % 8) as f32 - 1.0 + delta)
    }

    fn iq2(self, scale: i32, entry: u32, signs: u8, i: usize) -> f32 {
        self.half(0) * (0.5 + scale as f32) * 0.25 * signed(IQ2_MAGNITUDES[level(entry, i % 8)], signs, i)
    }

    fn iq2_xxs(self, i: usize) -> f32 {
        let start = 2 + i / 32 * 8;
        let entry = IQ2_XXS_GRID[usize::from(self.0[start + i / 8 % 4])];
        let word = self.word(start + 4);
        self.iq2((word >> 28) as i32, entry, even_signs(word >> (i / 8 % 4 * 7)), i)
    }

    fn iq2_xs(self, i: usize) -> f32 {
        let short = self.short(2 + i / 8 * 2);
        let entry = IQ2_XS_GRID[usize::from(short & 511)];
        self.iq2(self.plane(66, 4, 1, i / 16), entry, even_signs(u32::from(short >> 9)), i)
    }

    fn iq2_s(self, i: usize) -> f32 {
        let index = usize::from(self.0[2 + i / 8]) | (self.plane(66, 2, 1, i / 8) as usize) << 8;
        self.iq2(self.plane(74, 4, 1, i / 16), IQ2_S_GRID[index], self.0[34 + i / 8], i)
    }

    fn iq3_xxs(self, i: usize) -> f32 {
        let magnitude = IQ3_XXS_MAGNITUDES[level(IQ3_XXS_GRID[usize::from(self.0[2 + i / 4])], i % 4)];
        let word = self.word(66 + i / 32 * 4);
        self.half(0) * (0.5 + (word >> 28) as f32) * 0.5 * signed(magnitude, even_signs(word >> (i / 8 % 4 * 7)), i)
    }

    fn iq3_s(self, i: usize) -> f32 {
        let index = usize::from(self.0[2 + i / 4]) | (self.plane(66, 1, 1, i / 4) as usize) << 8;
        let magnitude = IQ3_S_MAGNITUDES[level(IQ3_S_GRID[index], i % 4)];
        self.half(0) * (1 + 2 * self.plane(106, 4, 1, i / 32)) as f32 * signed(magnitude, self.0[74 + i / 8], i)
    }
}
