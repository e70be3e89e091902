//! Chooses the type of each matrix of a float model that is quantized while it loads.

use tokenmill_core::DType;

/// How to quantize float weights while they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quant {
    /// Q8_0: about half the size of 16-bit weights, with little loss.
    Q8,
    /// Q4_0, with the output matrix in Q8_0: about a third of the size, with a loss that small models feel.
    Q4,
    /// The mix that llama.cpp calls Q4_K_M. It is about as large as [`Quant::Q4`], and loses far less.
    Q4K,
    /// The mix that llama.cpp calls Q5_K_M.
    Q5K,
    /// Q6_K, which loses nearly as little as [`Quant::Q8`].
    Q6K,
}

impl Quant {
    /// For an embedding table or LM head, whose rounding errors reach the logits directly.
    pub(crate) fn for_vocabulary(self) -> Self {
        match self {
            Self::Q8 | Self::Q4 => Self::Q8,
            Self::Q4K | Self::Q5K | Self::Q6K => Self::Q6K,
        }
    }

    /// The type for a matrix with this GGUF name in a model of so many layers.
    ///
    /// Rows that are not whole super-blocks get a type of smaller blocks and more bits, as in `llama-quantize`.
    pub(crate) fn dtype(self, gguf_name: &str, layers: usize, columns: usize) -> DType {
        let (dtype, fallback) = match self {
            Self::Q8 => return DType::Q8_0,
            Self::Q4 => return DType::Q4_0,
            Self::Q4K if !gets_more_bits(gguf_name, layers) => (DType::Q4_K, DType::Q5_0),
            Self::Q5K if !gets_more_bits(gguf_name, layers) => (DType::Q5_K, DType::Q5_1),
            Self::Q4K | Self::Q5K | Self::Q6K => (DType::Q6_K, DType::Q8_0),
        };
        if columns.is_multiple_of(dtype.block_len()) { dtype } else { fallback }
    }
}

/// The mixes keep the value and down projections in Q6_K in the first and last eighth of the layers, and in every third
/// layer between.
fn gets_more_bits(gguf_name: &str, layers: usize) -> bool {
    let mut parts = gguf_name.split('.').skip(1);
    let (Some(Ok(layer)), Some(module)) = (parts.next().map(str::parse::<usize>), parts.next()) else { return false };
    let is_sensitive = matches!(module, "attn_v" | "attn_qkv" | "attn_qkv_gate") || module.starts_with("ffn_down");
    is_sensitive && (layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2)
}
