//! The settings of a mixture-of-experts (MoE) block.

use tokenmill_core::{Result, ensure};

use super::mlp::Mlp;
use crate::checkpoint::config::{Config, Name, name};

// The values of GGUF's `expert_gating_func`.
const UNSET_GATING: u64 = 0;
const SOFTMAX_GATING: u64 = 1;
const SIGMOID_GATING: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MoeConfig {
    pub num_experts: usize,
    /// `num_experts_per_tok`.
    pub top_k: usize,
    pub intermediate_size: usize,
    pub norm_topk_prob: bool,
    /// Without it, the routing weights are a softmax.
    pub sigmoid_routing: Option<SigmoidRoutingConfig>,
    /// The factor on every routing weight.
    pub routed_scaling_factor: f32,
    /// An expert that every token uses.
    pub shared_expert: Option<Mlp>,
    /// Whether the shared expert is weighted by a sigmoid gate of its own, as in Qwen.
    pub has_shared_expert_gate: bool,
    /// If the experts work in a narrower space than the hidden size, its width.
    pub latent_size: Option<usize>,
    /// The experts are gpt-oss's. They and their router have biases. In a folder, `gate_up_proj` has its gate and up
    /// outputs in turns, and float matrices are transposed.
    pub has_gpt_oss_layout: bool,
}

/// See [`tokenmill_core::SigmoidRouting`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct SigmoidRoutingConfig {
    pub n_group: usize,
    pub topk_group: usize,
    pub has_bias: bool,
    pub epsilon: f32,
}

fn gating_func() -> Name {
    name("", "expert_gating_func")
}

impl MoeConfig {
    /// For softmax routing, with the experts' size under a key of its own.
    pub fn read(config: &Config, norm_topk_prob: bool) -> Result<Self> {
        let sizes =
            ["moe_intermediate_size", "expert_intermediate_size"].map(|key| name(key, "expert_feed_forward_length"));
        Self::read_sized(config, config.first_present(&sizes), norm_topk_prob)
    }

    /// The same with the size in this setting.
    pub fn read_sized(config: &Config, size: &Name, norm_topk_prob: bool) -> Result<Self> {
        config.allow_only(&gating_func(), &[UNSET_GATING.into(), SOFTMAX_GATING.into()])?;
        config.allow_only(&name("", "expert_weights_scale"), &[0.into(), 1.into()])?;
        Self::read_counts(config, size, norm_topk_prob)
    }

    /// For DeepSeek-V3's sigmoid routing, and those that follow it.
    pub fn read_sigmoid(config: &Config, norm_topk_prob: bool) -> Result<Self> {
        config.allow_only(&gating_func(), &[UNSET_GATING.into(), SIGMOID_GATING.into()])?;
        config.allow_only(&name("scoring_func", ""), &["sigmoid".into()])?;
        config.allow_only(&name("topk_method", ""), &["noaux_tc".into()])?;
        let size = name("moe_intermediate_size", "expert_feed_forward_length");
        let moe = Self::read_counts(config, &size, norm_topk_prob)?;

        let n_group = config.optional_count(&name("n_group", "expert_group_count"))?.unwrap_or(1);
        let topk_group = config.optional_count(&name("topk_group", "expert_group_used_count"))?.unwrap_or(n_group);
        let Self { num_experts, top_k, .. } = moe;
        ensure!(
            num_experts.is_multiple_of(n_group) && topk_group <= n_group && top_k <= num_experts / n_group * topk_group,
            Model,
            "a token cannot take {top_k} of {num_experts} experts from {topk_group} of {n_group} groups; download the \
             model again"
        );
        let scale = config.optional_number(&name("routed_scaling_factor", "expert_weights_scale"))?;
        Ok(Self {
            sigmoid_routing: Some(SigmoidRoutingConfig { n_group, topk_group, has_bias: true, epsilon: 1e-20 }),
            routed_scaling_factor: scale.unwrap_or(1.0) as f32,
            ..moe
        })
    }

    fn read_counts(config: &Config, size: &Name, norm_topk_prob: bool) -> Result<Self> {
        let count = |hf: &[&str], gguf: &str| {
            config.count(config.first_present(&Vec::from_iter(hf.iter().map(|&key| name(key, gguf)))), None)
        };
        let num_experts = count(&["num_experts", "num_local_experts", "n_routed_experts"], "expert_count")?;
        let top_k = count(&["num_experts_per_tok", "top_k_experts"], "expert_used_count")?;
        ensure!(
            top_k <= num_experts,
            Model,
            "a token cannot take {top_k} of {num_experts} experts; download the model again"
        );
        Ok(Self {
            num_experts,
            top_k,
            intermediate_size: config.count(size, None)?,
            norm_topk_prob,
            sigmoid_routing: None,
            routed_scaling_factor: 1.0,
            shared_expert: None,
            has_shared_expert_gate: false,
            latent_size: None,
            has_gpt_oss_layout: false,
        })
    }

    /// Adds a shared expert of this Hugging Face name within the layer, unless it has no size.
    pub fn with_shared_expert(self, module: &'static str, size: Option<usize>) -> Self {
        let shared_expert = size.map(|intermediate_size| Mlp { module, gguf_suffix: "_shexp", intermediate_size });
        Self { shared_expert, ..self }
    }
}
