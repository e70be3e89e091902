//! Scalar dequantization of every weight type, one value at a time. The tuned kernels are tested against this.

use half::f16;

use crate::DType;

/// What the 4-bit codes of IQ4_NL and IQ4_XS stand for.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// What the 4-bit codes of MXFP4 stand for, doubled to make them whole.
pub const MXFP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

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
            DType::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            DType::F16 => block.half(0),
            DType::BF16 => f32::from_le_bytes([0, 0, bytes[0], bytes[1]]),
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
        }
    }
}

#[derive(Clone, Copy)]
struct Block<'a>(&'a [u8]);

impl Block<'_> {
    fn half(self, at: usize) -> f32 {
        f16::from_le_bytes([self.0[at], self.0[at + 1]]).to_f32()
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
