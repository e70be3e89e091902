//! The parameters of a mixture-of-experts (MoE) layer.

use super::{Activation, LinearWeights};

/// One expert of an MoE layer, which is an MLP: `down(activation(gate(x)) × up(x))`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Expert {
    /// Without it, the output of `up` is its own gate.
    pub gate: Option<LinearWeights>,
    pub up: LinearWeights,
    pub down: LinearWeights,
}

impl Expert {
    /// Its gate, if it has one, and then its up and down projections.
    pub fn linears(&self) -> impl Iterator<Item = &LinearWeights> {
        self.gate.iter().chain([&self.up, &self.down])
    }
}

/// A mixture-of-experts (MoE) layer. Each token is routed to the `top_k` experts with the highest router scores. Ties
/// go to the lower index.
#[derive(Clone, Debug)]
pub struct Moe {
    /// The experts, which all have the same shape.
    pub experts: Vec<Expert>,
    /// The number of experts per token.
    pub top_k: usize,
    /// Whether the routing weights of a token's experts are divided by their sum.
    pub norm_topk_prob: bool,
    /// Without it, the routing weights are the softmax of the router's logits.
    pub sigmoid_routing: Option<SigmoidRouting>,
    /// For each expert, a factor on its routing weight.
    pub scales: Vec<f32>,
    /// The activation function of the experts' gates.
    pub activation: Activation,
}

/// DeepSeek-V3's routing, in which an expert's routing weight is the sigmoid of its logit.
///
/// Its score is that weight plus its bias. The experts are in `groups` equal runs, each of which is scored by the sum
/// of its two best experts. A token takes its experts from the best `top_groups` only.
#[derive(Clone, Debug)]
pub struct SigmoidRouting {
    /// `e_score_correction_bias`.
    pub biases: Vec<f32>,
    /// `n_group`.
    pub groups: usize,
    /// `topk_group`.
    pub top_groups: usize,
    /// It is added to the sum of the routing weights before they are divided by that.
    pub epsilon: f32,
}
