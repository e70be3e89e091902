//! The storage types of weights, and the size of their blocks.

use std::fmt;

macro_rules! dtypes {
    ($($name:ident: $values:literal in $bytes:literal,)+) => {
        /// How a weight's values are stored. The quantized types are GGUF's, byte for byte.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(non_camel_case_types)]
        pub enum DType {
            $(#[doc = concat!($values, " values in ", $bytes, " bytes.")] $name,)+
        }

        impl DType {
            /// Every supported type.
            pub const ALL: &[DType] = &[$(DType::$name),+];

            /// The number of values in a block. A row is a whole number of blocks.
            pub const fn block_len(self) -> usize {
                match self { $(DType::$name => $values,)+ }
            }

            /// The size of a block.
            pub const fn block_bytes(self) -> usize {
                match self { $(DType::$name => $bytes,)+ }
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
        fmt::Debug::fmt(self, formatter)
    }
}
