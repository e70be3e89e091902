//! The parameters of the ops that keep a recurrent state.

/// The largest kernel size of a [`CausalConv`].
pub const MAX_TAPS: usize = 16;

/// The parameters of a depthwise causal convolution over positions.
#[derive(Clone, Debug)]
pub struct CausalConv {
    /// One row of weights per kernel position, the oldest first.
    pub taps: Vec<f32>,
    /// One value per channel.
    pub bias: Option<Vec<f32>>,
    /// Whether SiLU is applied to the result.
    pub has_silu: bool,
}

/// The parameters of a gated delta net (linear attention) layer.
///
/// Each head keeps a state matrix `S` of `key_size` by `value_size`. For each token it decays the state with `S ← eᵍ
/// S`, updates it with `S ← S + k (β (v − Sᵀk))ᵀ`, and outputs `Sᵀq`. Here `g = rate × softplus(decay + bias)` and `β =
/// sigmoid(beta)`, where `decay` and `beta` are inputs of [`Op::GatedDeltaNet`](crate::Op::GatedDeltaNet).
#[derive(Clone, Debug)]
pub struct GatedDeltaNet {
    /// The length of a query or a key.
    pub key_size: usize,
    /// The length of a value.
    pub value_size: usize,
    /// For each value head, the index of its query and key head.
    pub key_heads: Vec<usize>,
    /// For each value head, the `rate` in `g`.
    pub rates: Vec<f32>,
    /// For each value head, the `bias` in `g`.
    pub biases: Vec<f32>,
}

/// The parameters of Mamba-2's selective scan, a state space model (SSM).
///
/// Each head keeps a state matrix `S` of `state_size` by `head_size`. For each token it updates the state with
/// `S ← exp(Δ A) S + B (Δ x)ᵀ`, and outputs `SᵀC + D x`. The time step `Δ` is `softplus(dt + dt_bias)`. Consecutive
/// heads form groups that share their `B` and `C`.
#[derive(Clone, Debug)]
pub struct Mamba2 {
    /// The length of one group's `B` or `C`.
    pub state_size: usize,
    /// The length of one head's `x`.
    pub head_size: usize,
    /// For each head, `A`, which is negative.
    pub rates: Vec<f32>,
    /// For each head, `dt_bias`.
    pub dt_biases: Vec<f32>,
    /// For each head, `D`, the weight of the skip connection.
    pub skips: Vec<f32>,
    /// The least and the most that a time step can be.
    pub time_step_limit: [f32; 2],
}
