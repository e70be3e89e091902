//! The storage types of weights, and the size of their blocks.

use std::fmt;

macro_rules! dtypes {
    ($($(#[doc = $note:literal])* $name:ident: $values:literal in $bytes:literal,)+) => {
        /// How a weight's values are stored. The types that have GGUF's names have its blocks, byte for byte.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(non_camel_case_types)]
        pub enum DType {
            $(#[doc = concat!($values, " values in ", $bytes, " bytes.")] $(#[doc = $note])* $name,)+
            /// Integer codes with a scale and an offset for each group, as in MLX, AWQ, GPTQ and compressed-tensors.
            Affine(Affine),
            /// FP8 (E4M3) values, with an f32 scale after each group.
            F8 {
                /// The values in a group: 32, 64, 128 or 256.
                group_len: usize,
            },
        }

        impl DType {
            /// Every type that has no parameters.
            pub const FIXED: &[DType] = &[$(DType::$name),+];

            /// The number of values in a block. A row is a whole number of blocks.
            #[inline]
            pub const fn block_len(self) -> usize {
                match self {
                    $(DType::$name => $values,)+
                    DType::Affine(Affine { group_len, .. }) | DType::F8 { group_len } => group_len,
                }
            }

            /// The size of a block.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self {
                    $(DType::$name => $bytes,)+
                    DType::Affine(affine) => affine.code_bytes() + affine.scale.bytes() + affine.offset_bytes(),
                    DType::F8 { group_len } => group_len + 4,
                }
            }
        }
    };
}

dtypes! {
    F32: 1 in 4,
    F16: 1 in 2,
    BF16: 1 in 2,
    Q8_0: 32 in 34,
    Q4_0: 32 in 18,
    Q4_1: 32 in 20,
    Q5_0: 32 in 22,
    Q5_1: 32 in 24,
    Q2_K: 256 in 84,
    Q3_K: 256 in 110,
    Q4_K: 256 in 144,
    Q5_K: 256 in 176,
    Q6_K: 256 in 210,
    IQ4_NL: 32 in 18,
    IQ4_XS: 256 in 136,
    MXFP4: 32 in 17,
    IQ1_S: 256 in 50,
    IQ1_M: 256 in 56,
    IQ2_XXS: 256 in 66,
    IQ2_XS: 256 in 74,
    IQ2_S: 256 in 82,
    IQ3_XXS: 256 in 98,
    IQ3_S: 256 in 110,
    TQ1_0: 256 in 54,
    TQ2_0: 256 in 66,
    Q1_0: 128 in 18,
    Q2_0: 64 in 18,
    /// This one differs from GGUF's, whose 64 values would not divide the rows of some folders. It has an E4M3 scale for
    /// each half, and then codes in the order of MXFP4.
    NVFP4: 32 in 18,
}

impl DType {
    /// Whether values are stored as they are, without block scales.
    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// The size of `values` values, or `None` if they are not whole blocks or the size overflows.
    pub fn bytes_for(self, values: usize) -> Option<usize> {
        if !values.is_multiple_of(self.block_len()) {
            return None;
        }
        (values / self.block_len()).checked_mul(self.block_bytes())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Affine(affine) => write!(formatter, "INT{}", affine.bits),
            Self::F8 { .. } => formatter.write_str("F8_E4M3"),
            _ => fmt::Debug::fmt(self, formatter),
        }
    }
}

/// The type of an [`Affine`] group's scale and bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum ScaleType {
    F16,
    BF16,
    F32,
}

impl ScaleType {
    /// The size of one scale.
    #[inline]
    pub const fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }
}

/// The layout of a group of integer codes. A group has its codes, then its scale, then its zero point or its bias.
///
/// Each run of 32 codes is stored in [bit planes](Self::planes). In a plane, each 32-bit word has four consecutive
/// codes in the lowest bits of its four bytes, the next four above those, and so on. Codes of 8 bits are stored minus
/// 128, as signed bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Affine {
    /// The width of a code, which is one of [`Self::WIDTHS`].
    pub bits: usize,
    /// The codes in a group: 32, 64, 128 or 256.
    pub group_len: usize,
    /// The type of the scale, and of any bias.
    pub scale: ScaleType,
    /// If so, a value is `scale × (code − zero point)`, and the zero point is a 16-bit integer. Otherwise it is
    /// `scale × code + bias`.
    pub has_zero_point: bool,
}

impl Affine {
    /// The widths that a code may have.
    pub const WIDTHS: [usize; 7] = [1, 2, 3, 4, 5, 6, 8];

    /// The widths of the planes that hold a code's low bits and its high bits. The second may be 0.
    #[inline]
    pub const fn planes(bits: usize) -> [usize; 2] {
        let low = 1 << bits.ilog2();
        [low, bits - low]
    }

    /// The size of a group's codes.
    #[inline]
    pub const fn code_bytes(self) -> usize {
        self.group_len / 8 * self.bits
    }

    /// The size of a group's zero point or bias.
    #[inline]
    pub const fn offset_bytes(self) -> usize {
        if self.has_zero_point { 2 } else { self.scale.bytes() }
    }
}
