//! Mixtures of experts, which files store singly, stacked, or stacked with the gate and up in one tensor.

use tokenmill_core::{Expert, LinearWeights, Moe, Result, Value, Weight, ensure};

use super::decoder_layer::{Loader, part};
use crate::checkpoint::config::{Config, Name, name};

#[derive(Clone)]
pub(crate) struct Experts {
    count: usize,
    chosen: usize,
    hidden: usize,
    norm_topk_prob: bool,
}

impl Experts {
    pub fn read(config: &Config, norm_topk_prob: bool) -> Result<Self> {
        // Other architectures take the sigmoid of the scores, or scale the weights.
        config.allow_only(&name("", "expert_gating_func"), &[0.into(), 1.into()])?;
        config.allow_only(&name("", "expert_weights_scale"), &[0.into(), 1.into()])?;
        let count = |folder: [&str; 2], gguf| config.count(config.first(&folder.map(|key| name(key, gguf))), None);
        let experts = Self {
            count: count(["num_experts", "num_local_experts"], "expert_count")?,
            chosen: count(["num_experts_per_tok", "top_k_experts"], "expert_used_count")?,
            hidden: count(["moe_intermediate_size", "expert_intermediate_size"], "expert_feed_forward_length")?,
            norm_topk_prob,
        };
        let Self { count, chosen, .. } = experts;
        ensure!(chosen <= count, Model, "a token cannot take {chosen} of {count} experts; download the model again");
        Ok(experts)
    }
}

impl Loader<'_> {
    fn settings(&self) -> Result<&Experts> {
        self.decoder.experts.as_ref().ok_or_else(|| tokenmill_core::error!(Runtime, "the family has no experts"))
    }

    /// Experts whose router sees the same input as they do.
    pub fn routed_experts(&mut self, index: usize, input: Value, residual: Value) -> Result<Value> {
        let scores = self.route(&part(index, "mlp.gate", "ffn_gate_inp"), input)?;
        self.experts(index, "mlp.experts", [input, scores], None, Some(residual))
    }

    /// A near tie changes the whole result, so the router is never quantized.
    pub fn route(&mut self, router: &Name, input: Value) -> Result<Value> {
        let map = self.checkpoint.affine(router, self.settings()?.count, self.decoder.width, false, None)?;
        Ok(self.builder.linear("router", input, [map], None)[0])
    }

    /// `folder` is where a folder has the experts of a layer, and `scales` names a factor for each.
    pub fn experts(
        &mut self,
        index: usize,
        folder: &str,
        [input, scores]: [Value; 2],
        scales: Option<&Name>,
        residual: Option<Value>,
    ) -> Result<Value> {
        let (&Experts { count, chosen, hidden, norm_topk_prob }, width) = (self.settings()?, self.decoder.width);
        let stacked = |kind: &str| part(index, &format!("{folder}.{kind}_proj"), &format!("ffn_{kind}_exps.weight"));
        let each = |kind: &str, rows: usize, columns: usize| -> Result<Vec<Weight>> {
            let single = |expert: usize| part(index, &format!("{folder}.{expert}.{kind}_proj.weight"), "");
            if self.checkpoint.has(&stacked(kind)) || self.checkpoint.has_gguf_names() {
                let all = self.checkpoint.tensor(&stacked(kind), &[count, rows, columns], self.quant)?;
                return Ok((0..count).map(|expert| all.slice(expert * rows..(expert + 1) * rows)).collect());
            }
            (0..count).map(|expert| self.checkpoint.matrix(&single(expert), rows, columns, self.quant)).collect()
        };
        let (gates, ups) = if self.checkpoint.has(&stacked("gate_up")) {
            let all = self.checkpoint.tensor(&stacked("gate_up"), &[count, 2 * hidden, width], self.quant)?;
            let half = |number: usize| all.slice(number * hidden..(number + 1) * hidden);
            (0..count).map(|expert| (half(2 * expert), half(2 * expert + 1))).unzip()
        } else {
            (each("gate", hidden, width)?, each("up", hidden, width)?)
        };
        let experts = gates.into_iter().zip(ups).zip(each("down", width, hidden)?).map(|((gate, up), down)| {
            let [gate, up, down] = [gate, up, down].map(|weight| LinearWeights { weight, bias: None });
            Expert { gate, up, down }
        });
        let scales = scales.map_or_else(|| Ok(vec![1.0; count]), |name| self.checkpoint.vector(name, count))?;
        let moe = Moe {
            experts: experts.collect(),
            top_k: chosen,
            norm_topk_prob,
            scales,
            activation: self.decoder.activation,
        };
        Ok(self.builder.experts(input, scores, moe, residual))
    }
}
