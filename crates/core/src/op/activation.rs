//! The activation functions of gates.

use std::slice;

/// The activation function of a gate. A gated value is `activation(gate) × value`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x`, which makes the gate a plain product.
    Identity,
    /// `max(x, 0)`. A value that is its own gate gives squared ReLU.
    Relu,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x × sigmoid(x)`.
    Silu,
    /// GELU in its tanh form, which is `x × sigmoid(√(8/π) × (x + 0.044715 x³))`.
    GeluTanh,
    /// gpt-oss's clamped SwiGLU: `x × sigmoid(alpha × x)`, where `x` is at most `limit`.
    ///
    /// It also changes the value that it gates, which is clamped to `±limit` and then has 1 added.
    #[allow(missing_docs)]
    SwigluOai { alpha: f32, limit: f32 },
}

impl Activation {
    pub(super) fn constants(&self) -> Vec<&[f32]> {
        match self {
            Self::SwigluOai { alpha, limit } => vec![slice::from_ref(alpha), slice::from_ref(limit)],
            _ => Vec::new(),
        }
    }
}
