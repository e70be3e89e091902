//! Mixture of experts (MoE): the router, the routed experts and any shared expert.
//!
//! Files store experts one by one, stacked in one tensor, or stacked with `gate_proj` and `up_proj` fused.

use std::sync::Arc;

use tokenmill_core::{Activation, Expert, LinearWeights, Moe, Result, SigmoidRouting, Value, error};

use super::{
    loader::{DecoderLoader, in_layer, slice_outputs, strided_outputs},
    moe_config::MoeConfig,
};
use crate::checkpoint::config::{Name, name};

/// The name of the usual router.
pub(crate) fn router_name(index: usize) -> Name {
    in_layer(index, "mlp.gate", "ffn_gate_inp")
}

/// The bias with which sigmoid routing chooses experts.
pub(crate) fn score_bias_name(index: usize) -> Name {
    in_layer(index, "mlp.gate.e_score_correction_bias", "exp_probs_b.bias")
}

impl DecoderLoader<'_> {
    fn moe_config(&self) -> Result<MoeConfig> {
        self.decoder.moe.ok_or_else(|| error!(Runtime, "the family has no experts"))
    }

    /// The usual sparse MoE block, in which the router and all experts have the same input.
    pub fn moe_block(&mut self, index: usize, input: Value, residual: Value) -> Result<Value> {
        let residual = self.add_shared_expert(index, input, residual)?;
        let router_logits = self.router(&router_name(index), input)?;
        let Some(latent_size) = self.moe_config()?.latent_size else {
            return self.experts(index, "mlp.experts", input, router_logits, None, Some(residual));
        };

        let hidden_size = self.decoder.hidden_size;
        let load = |hf, gguf, rows, columns| {
            self.linear_weights(&in_layer(index, hf, gguf), rows, columns, self.decoder.mlp_bias)
        };
        let to_latent = load("mlp.fc1_latent_proj", "ffn_latent_down", latent_size, hidden_size)?;
        let from_latent = load("mlp.fc2_latent_proj", "ffn_latent_up", hidden_size, latent_size)?;
        let x = self.builder.linear("expert latents", input, to_latent, None);
        let x = self.experts(index, "mlp.experts", x, router_logits, None, None)?;
        Ok(self.builder.linear("expert latents", x, from_latent, Some(residual)))
    }

    fn add_shared_expert(&mut self, index: usize, input: Value, residual: Value) -> Result<Value> {
        let MoeConfig { shared_expert, has_shared_expert_gate, .. } = self.moe_config()?;
        let Some(mlp) = shared_expert else { return Ok(residual) };
        if !has_shared_expert_gate {
            return self.named_mlp(index, mlp, input, Some(residual));
        }
        let gate = in_layer(index, "mlp.shared_expert_gate", "ffn_gate_inp_shexp");
        let gate = self.checkpoint.linear_weights(&gate, 1, self.decoder.hidden_size, false, None)?;
        let gate = self.builder.linear("router", input, gate, None);
        let x = self.mlp_hidden(index, mlp, input)?;
        let x = self.builder.gate(x, gate, Activation::Sigmoid);
        self.mlp_output(index, mlp, x, Some(residual))
    }

    /// The router's logits. It is never quantized, since a near tie that flips changes the whole result.
    pub fn router(&mut self, name: &Name, input: Value) -> Result<Value> {
        let MoeConfig { num_experts, has_gpt_oss_layout: has_bias, .. } = self.moe_config()?;
        let weights = self.checkpoint.linear_weights(name, num_experts, self.decoder.hidden_size, has_bias, None)?;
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
        let config = self.moe_config()?;
        let MoeConfig { num_experts, top_k, norm_topk_prob, .. } = config;
        let experts = ExpertReader { loader: self, config, index, module }.read()?;
        let scales = match per_expert_scale {
            Some(name) => self.checkpoint.vector(name, num_experts)?,
            None => vec![config.routed_scaling_factor; num_experts],
        };
        let mut sigmoid_routing = None;
        if let Some(routing) = config.sigmoid_routing {
            let biases = if routing.has_bias {
                self.checkpoint.vector(&score_bias_name(index), num_experts)?
            } else {
                vec![0.0; num_experts]
            };
            let (groups, top_groups) = (routing.n_group, routing.topk_group);
            sigmoid_routing = Some(SigmoidRouting { biases, groups, top_groups, epsilon: routing.epsilon });
        }
        let moe = Moe { experts, top_k, norm_topk_prob, sigmoid_routing, scales, activation: self.decoder.hidden_act };
        Ok(self.builder.experts(input, router_logits, moe, residual))
    }
}

/// Finds the weights of one layer's routed experts.
struct ExpertReader<'a> {
    loader: &'a DecoderLoader<'a>,
    config: MoeConfig,
    index: usize,
    module: &'a str,
}

impl ExpertReader<'_> {
    fn read(&self) -> Result<Vec<Expert>> {
        let decoder = self.loader.decoder;
        let size = self.config.intermediate_size;
        let width = self.config.latent_size.unwrap_or(decoder.hidden_size);
        let (gates, ups) = if !decoder.has_gated_mlp {
            (Vec::new(), self.projections("up", size, width)?)
        } else if self.loader.checkpoint.has(&self.stack_name("gate_up")) {
            self.projections("gate_up", 2 * size, width)?.iter().map(|fused| self.split_gate_up(fused)).unzip()
        } else {
            (self.projections("gate", size, width)?, self.projections("up", size, width)?)
        };
        let downs = self.projections("down", width, size)?;
        let mut gates = gates.into_iter();
        Ok(ups.into_iter().zip(downs).map(|(up, down)| Expert { gate: gates.next(), up, down }).collect())
    }

    fn stack_name(&self, kind: &str) -> Name {
        in_layer(self.index, &format!("{}.{kind}_proj", self.module), &format!("ffn_{kind}_exps.weight"))
    }

    /// The name of one expert's own matrix. Only the first GGUF files of Mixtral have such tensors, so a folder's are
    /// saved under the name of their stack.
    fn single_name(&self, kind: &str, expert: usize) -> Name {
        let is_gguf = self.loader.checkpoint.has_gguf_names();
        let gguf = if is_gguf { format!("ffn_{kind}.{expert}.weight") } else { format!("ffn_{kind}_exps.weight") };
        in_layer(self.index, &format!("{}.{expert}.{kind}_proj.weight", self.module), &gguf)
    }

    fn is_stacked(&self, kind: &str) -> bool {
        let checkpoint = self.loader.checkpoint;
        checkpoint.has(&self.stack_name(kind))
            || (checkpoint.has_gguf_names() && !checkpoint.has(&self.single_name(kind, 0)))
    }

    fn split_gate_up(&self, fused: &LinearWeights) -> (LinearWeights, LinearWeights) {
        let size = self.config.intermediate_size;
        let checkpoint = self.loader.checkpoint;
        let stays_interleaved = checkpoint.config.get(&name("", "expert_gate_up_interleaved")).is_some();
        if self.config.has_gpt_oss_layout && (!checkpoint.is_converted || stays_interleaved) {
            (strided_outputs(fused, 0..1, 2), strided_outputs(fused, 1..2, 2))
        } else {
            (slice_outputs(fused, 0..size), slice_outputs(fused, size..2 * size))
        }
    }

    /// One kind of projection, such as "up", for every expert.
    fn projections(&self, kind: &str, rows: usize, columns: usize) -> Result<Vec<LinearWeights>> {
        let &DecoderLoader { checkpoint, quant, .. } = self.loader;
        let MoeConfig { num_experts, has_gpt_oss_layout, .. } = self.config;
        let stack = self.stack_name(kind);
        // gpt-oss's float experts are stored as `[input, output]`.
        let is_transposed =
            has_gpt_oss_layout && !checkpoint.is_converted && checkpoint.is_float(&self.stack_name("gate_up"));
        let weights = if is_transposed {
            let all = checkpoint.tensor(&stack, &[num_experts, columns, rows], None)?;
            let of_expert = |expert: usize| all.slice(expert * columns..(expert + 1) * columns).transposed();
            (0..num_experts).map(|expert| checkpoint.quantized(&stack, of_expert(expert), quant)).collect()
        } else if has_gpt_oss_layout || self.is_stacked(kind) {
            let all = checkpoint.tensor(&stack, &[num_experts, rows, columns], quant)?;
            (0..num_experts).map(|expert| Ok(all.slice(expert * rows..(expert + 1) * rows))).collect()
        } else {
            let load = |expert: usize| checkpoint.matrix(&self.single_name(kind, expert), rows, columns, quant);
            (0..num_experts).map(load).collect::<Result<Vec<_>>>()
        }?;

        let mut biases = Vec::new();
        if has_gpt_oss_layout {
            let name =
                in_layer(self.index, &format!("{}.{kind}_proj_bias", self.module), &format!("ffn_{kind}_exps.bias"));
            biases = checkpoint.floats(&name, &[num_experts, rows])?;
        }
        let mut biases = biases.chunks(rows).map(Arc::from);
        Ok(weights.into_iter().map(|weight| LinearWeights::new(weight, biases.next())).collect())
    }
}
