//! The feed-forward network (MLP) of a dense layer, which an MoE block's shared expert has too.

use tokenmill_core::{LinearWeights, Lora, Result, Value};

use super::{
    decoder_config::DecoderConfig,
    loader::{DecoderLoader, in_layer, slice_outputs},
};
use crate::checkpoint::config::{Name, name};

/// Where an MLP's tensors are in their layer, and its size.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Mlp {
    /// Its Hugging Face name.
    pub module: &'static str,
    /// What follows `ffn_up` and the others in GGUF.
    pub gguf_suffix: &'static str,
    pub intermediate_size: usize,
}

impl DecoderLoader<'_> {
    /// The layer's own MLP.
    pub fn mlp(&mut self, index: usize, input: Value, residual: Option<Value>) -> Result<Value> {
        let setting = name("intermediate_size", "feed_forward_length");
        let intermediate_size =
            self.checkpoint.config.count_at(&setting, index, None)? * self.decoder.layers[index].ffn_multiplier;
        self.named_mlp(index, Mlp { module: "mlp", gguf_suffix: "", intermediate_size }, input, residual)
    }

    /// `down_proj(act(gate_proj(input)) × up_proj(input)) + residual`.
    pub fn named_mlp(&mut self, index: usize, mlp: Mlp, input: Value, residual: Option<Value>) -> Result<Value> {
        let hidden = self.mlp_hidden(index, mlp, input)?;
        self.mlp_output(index, mlp, hidden, residual)
    }

    /// All but `down_proj`.
    pub(super) fn mlp_hidden(&mut self, index: usize, mlp: Mlp, input: Value) -> Result<Value> {
        let &DecoderConfig { hidden_size, hidden_act, has_gated_mlp, fused_projections, mlp_bias, .. } = self.decoder;
        let size = mlp.intermediate_size;
        if !has_gated_mlp {
            let up_proj = self.linear_weights(&mlp.projection(index, "up", "up"), size, hidden_size, mlp_bias)?;
            let x = self.builder.linear("up", input, up_proj, None);
            return Ok(self.builder.gate(x, x, hidden_act));
        }

        let load = |hf, gguf, rows| self.base_weights(&mlp.projection(index, hf, gguf), rows, mlp_bias);
        let is_fused = fused_projections
            || (!self.checkpoint.has_gguf_names() && self.has_module(&mlp.projection(index, "gate_up", "up")));
        let (gate_proj, up_proj) = if is_fused {
            let gate_up_proj = load("gate_up", "up", 2 * size)?;
            (slice_outputs(&gate_up_proj, 0..size), slice_outputs(&gate_up_proj, size..2 * size))
        } else {
            (load("gate", "gate", size)?, load("up", "up", size)?)
        };
        let [gate_loras, up_loras] = self.gate_and_up_loras(index, mlp)?;
        let gate_proj = LinearWeights { loras: gate_loras, ..gate_proj };
        let up_proj = LinearWeights { loras: up_loras, ..up_proj };
        Ok(self.builder.gated_linear(input, gate_proj, up_proj, hidden_act))
    }

    /// The updates of the two projections, which an adapter may have fused whether the model has or not.
    fn gate_and_up_loras(&self, index: usize, mlp: Mlp) -> Result<[Vec<Lora>; 2]> {
        let size = mlp.intermediate_size;
        if self.decoder.fused_projections {
            return self.split_loras(&mlp.projection(index, "gate_up", "up"), [size; 2], 1);
        }
        // Granite has them fused in a PEFT adapter, and apart in a GGUF one, where no tensor has the empty name.
        let [gate, up] = self.split_loras(&mlp.projection(index, "gate_up", ""), [size; 2], 1)?;
        let own = |name| self.checkpoint.loras(&mlp.projection(index, name, name), size, self.decoder.hidden_size);
        Ok([[gate, own("gate")?].concat(), [up, own("up")?].concat()])
    }

    pub(super) fn mlp_output(
        &mut self,
        index: usize,
        mlp: Mlp,
        hidden: Value,
        residual: Option<Value>,
    ) -> Result<Value> {
        let &DecoderConfig { hidden_size, mlp_bias, .. } = self.decoder;
        let down_proj = mlp.projection(index, "down", "down");
        let down_proj = self.linear_weights(&down_proj, hidden_size, mlp.intermediate_size, mlp_bias)?;
        Ok(self.builder.linear("down", hidden, down_proj, residual))
    }
}

impl Mlp {
    /// The name of one of its projections, such as "up".
    fn projection(&self, index: usize, hf: &str, gguf: &str) -> Name {
        in_layer(index, &format!("{}.{hf}_proj", self.module), &format!("ffn_{gguf}{}", self.gguf_suffix))
    }
}
