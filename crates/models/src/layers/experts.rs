//! Mixture of experts (MoE): the router and the routed experts.
//!
//! Files store experts one by one, stacked in one tensor, or stacked with `gate_proj` and `up_proj` fused.

use tokenmill_core::{Expert, LinearWeights, Moe, Result, Value, Weight, ensure, error};

use super::loader::{DecoderLoader, in_layer};
use crate::checkpoint::config::{Config, Name, name};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MoeConfig {
    pub num_experts: usize,
    /// `num_experts_per_tok`.
    pub top_k: usize,
    pub intermediate_size: usize,
    pub norm_topk_prob: bool,
}

impl MoeConfig {
    pub fn read(config: &Config, norm_topk_prob: bool) -> Result<Self> {
        // Other architectures take the sigmoid of the router's logits, or scale the routing weights.
        config.allow_only(&name("", "expert_gating_func"), &[0.into(), 1.into()])?;
        config.allow_only(&name("", "expert_weights_scale"), &[0.into(), 1.into()])?;
        let count = |hf: [&str; 2], gguf| config.count(config.first_present(&hf.map(|key| name(key, gguf))), None);
        let num_experts = count(["num_experts", "num_local_experts"], "expert_count")?;
        let top_k = count(["num_experts_per_tok", "top_k_experts"], "expert_used_count")?;
        let intermediate_size =
            count(["moe_intermediate_size", "expert_intermediate_size"], "expert_feed_forward_length")?;
        ensure!(
            top_k <= num_experts,
            Model,
            "a token cannot take {top_k} of {num_experts} experts; download the model again"
        );
        Ok(Self { num_experts, top_k, intermediate_size, norm_topk_prob })
    }
}

impl DecoderLoader<'_> {
    fn moe_config(&self) -> Result<MoeConfig> {
        self.decoder.moe.ok_or_else(|| error!(Runtime, "the family has no experts"))
    }

    /// The usual sparse MoE block, in which the router and the experts have the same input.
    pub fn moe_block(&mut self, index: usize, input: Value, residual: Value) -> Result<Value> {
        let router_logits = self.router(&in_layer(index, "mlp.gate", "ffn_gate_inp"), input)?;
        self.experts(index, "mlp.experts", input, router_logits, None, Some(residual))
    }

    /// The router's logits. It is never quantized, since a near tie that flips changes the whole result.
    pub fn router(&mut self, name: &Name, input: Value) -> Result<Value> {
        let num_experts = self.moe_config()?.num_experts;
        let weights = self.checkpoint.linear_weights(name, num_experts, self.decoder.hidden_size, false, None)?;
        Ok(self.builder.linear("router", input, weights, None))
    }

    /// The weighted sum of each token's top-k experts. `module` is their Hugging Face name within the layer.
    pub fn experts(
        &mut self,
        index: usize,
        module: &str,
        input: Value,
        router_logits: Value,
        per_expert_scale: Option<&Name>,
        residual: Option<Value>,
    ) -> Result<Value> {
        let MoeConfig { num_experts, top_k, norm_topk_prob, .. } = self.moe_config()?;
        let experts = self.expert_weights(index, module)?;
        let scales = match per_expert_scale {
            Some(name) => self.checkpoint.vector(name, num_experts)?,
            None => vec![1.0; num_experts],
        };
        let moe = Moe { experts, top_k, norm_topk_prob, scales, activation: self.decoder.hidden_act };
        Ok(self.builder.experts(input, router_logits, moe, residual))
    }

    fn expert_weights(&self, index: usize, module: &str) -> Result<Vec<Expert>> {
        let MoeConfig { num_experts, intermediate_size, .. } = self.moe_config()?;
        let hidden_size = self.decoder.hidden_size;
        let stacked =
            |kind: &str| in_layer(index, &format!("{module}.{kind}_proj"), &format!("ffn_{kind}_exps.weight"));
        // One kind of projection, for every expert.
        let load = |kind: &str, rows: usize, columns: usize| -> Result<Vec<Weight>> {
            if self.checkpoint.has(&stacked(kind)) || self.checkpoint.has_gguf_names() {
                let all = self.checkpoint.tensor(&stacked(kind), &[num_experts, rows, columns], self.quant)?;
                return Ok((0..num_experts).map(|expert| all.slice(expert * rows..(expert + 1) * rows)).collect());
            }
            let single = |expert: usize| {
                in_layer(index, &format!("{module}.{expert}.{kind}_proj.weight"), &format!("ffn_{kind}_exps.weight"))
            };
            (0..num_experts).map(|expert| self.checkpoint.matrix(&single(expert), rows, columns, self.quant)).collect()
        };

        let (gates, ups) = if self.checkpoint.has(&stacked("gate_up")) {
            let shape = [num_experts, 2 * intermediate_size, hidden_size];
            let all = self.checkpoint.tensor(&stacked("gate_up"), &shape, self.quant)?;
            let half = |number: usize| all.slice(number * intermediate_size..(number + 1) * intermediate_size);
            (0..num_experts).map(|expert| (half(2 * expert), half(2 * expert + 1))).unzip()
        } else {
            (load("gate", intermediate_size, hidden_size)?, load("up", intermediate_size, hidden_size)?)
        };
        let downs = load("down", hidden_size, intermediate_size)?;

        let linear = |weight| LinearWeights { weight, bias: None };
        let weights = gates.into_iter().zip(ups).zip(downs);
        Ok(weights
            .map(|((gate, up), down)| Expert { gate: linear(gate), up: linear(up), down: linear(down) })
            .collect())
    }
}
