//! The state that is carried through a decoder's layers, and their simpler modules: RMSNorm, linear layers and the MLP.
//!
//! Each module takes its tensors from the checkpoint and appends its ops. Attention and MoE have files of their own.

use std::{collections::HashMap, ops::Range};

use tokenmill_core::{AttentionMask, LinearWeights, Result, Value, Weight};

use super::{builder::PlanBuilder, decoder_config::DecoderConfig};
use crate::checkpoint::{
    Checkpoint, Quant,
    config::{Name, name},
};

pub(crate) struct DecoderLoader<'a> {
    pub decoder: &'a DecoderConfig,
    pub checkpoint: &'a Checkpoint,
    pub quant: Option<Quant>,
    pub builder: PlanBuilder,
    /// The result of [`DecoderConfig::per_layer_inputs`].
    pub per_layer_inputs: Option<Value>,
    /// Whether the last layer must compute every row, and not only those that need logits.
    pub keeps_all_rows: bool,
    pub(super) attention_mask: AttentionMask,
    /// For each layer that owns a KV cache, that cache's index in the plan.
    pub(super) kv_caches: HashMap<usize, usize>,
}

pub(super) fn embed_tokens_name() -> Name {
    name("model.embed_tokens.weight", "token_embd.weight")
}

pub(super) fn lm_head_name() -> Name {
    name("lm_head.weight", "output.weight")
}

/// The name of a module or tensor in the layer of this index.
pub(crate) fn in_layer(index: usize, hf: &str, gguf: &str) -> Name {
    name(format!("model.layers.{index}.{hf}"), format!("blk.{index}.{gguf}"))
}

/// A range of a linear layer's outputs.
pub(crate) fn slice_outputs(linear: &LinearWeights, rows: Range<usize>) -> LinearWeights {
    strided_outputs(linear, rows, linear.weight.rows())
}

/// The same range out of each group of `stride` outputs.
pub(super) fn strided_outputs(linear: &LinearWeights, rows: Range<usize>, stride: usize) -> LinearWeights {
    let bias =
        linear.bias.as_ref().map(|bias| bias.chunks(stride).flat_map(|group| &group[rows.clone()]).copied().collect());
    LinearWeights { weight: linear.weight.strided(rows, stride), bias }
}

impl<'a> DecoderLoader<'a> {
    pub fn new(decoder: &'a DecoderConfig, checkpoint: &'a Checkpoint, quant: Option<Quant>) -> Self {
        Self {
            decoder,
            checkpoint,
            quant,
            builder: PlanBuilder::default(),
            per_layer_inputs: None,
            keeps_all_rows: false,
            attention_mask: AttentionMask::Causal,
            kv_caches: HashMap::new(),
        }
    }

    /// Continues the same plan, and the same KV caches, with the layers of a draft head.
    pub(super) fn for_draft_head(
        self,
        decoder: &'a DecoderConfig,
        checkpoint: &'a Checkpoint,
        attention_mask: AttentionMask,
    ) -> Self {
        Self { decoder, checkpoint, per_layer_inputs: None, keeps_all_rows: false, attention_mask, ..self }
    }

    /// Llama's decoder layer: `x += attention(norm(x))`, then `x += mlp(norm(x))`.
    pub fn pre_norm_layer(&mut self, index: usize, x: Value) -> Result<Value> {
        let normed = self.norm(&in_layer(index, "input_layernorm", "attn_norm"), x, None)?;
        let residual = self.output_rows(index, x);
        let x = self.self_attention(index, normed, Some(residual))?;

        let normed = self.norm(&in_layer(index, "post_attention_layernorm", "ffn_norm"), x, None)?;
        if self.decoder.layers[index].is_moe {
            self.moe_block(index, normed, x)
        } else {
            self.mlp(index, normed, Some(x))
        }
    }

    /// In the last layer, keeps only the rows that need logits. After its attention, no row affects another.
    pub fn output_rows(&mut self, index: usize, value: Value) -> Value {
        let is_last = index + 1 == self.decoder.layers.len();
        if is_last && !self.keeps_all_rows { self.builder.select_rows(value) } else { value }
    }

    /// The gated feed-forward network: `down_proj(act(gate_proj(input)) × up_proj(input)) + residual`.
    pub fn mlp(&mut self, index: usize, input: Value, residual: Option<Value>) -> Result<Value> {
        let &DecoderConfig { hidden_size, hidden_act, fused_projections, mlp_bias, .. } = self.decoder;
        let setting = name("intermediate_size", "feed_forward_length");
        let intermediate_size =
            self.checkpoint.config.count_at(&setting, index, None)? * self.decoder.layers[index].ffn_multiplier;
        let load = |hf, gguf, rows, columns| self.linear_weights(&in_layer(index, hf, gguf), rows, columns, mlp_bias);

        let (gate_proj, up_proj);
        if fused_projections {
            let gate_up_proj = load("mlp.gate_up_proj", "ffn_up", 2 * intermediate_size, hidden_size)?;
            gate_proj = slice_outputs(&gate_up_proj, 0..intermediate_size);
            up_proj = slice_outputs(&gate_up_proj, intermediate_size..2 * intermediate_size);
        } else {
            gate_proj = load("mlp.gate_proj", "ffn_gate", intermediate_size, hidden_size)?;
            up_proj = load("mlp.up_proj", "ffn_up", intermediate_size, hidden_size)?;
        }
        let down_proj = load("mlp.down_proj", "ffn_down", hidden_size, intermediate_size)?;

        let x = self.builder.gated_linear(input, gate_proj, up_proj, hidden_act);
        Ok(self.builder.linear("down", x, down_proj, residual))
    }

    /// RMSNorm over the hidden size. `residual` is added after it.
    pub fn norm(&mut self, name: &Name, input: Value, residual: Option<Value>) -> Result<Value> {
        let weight = self.norm_weight(name, self.decoder.hidden_size)?;
        Ok(self.builder.rms_norm(input, weight, self.decoder.rms_norm_eps, residual))
    }

    /// The factors of an RMSNorm, with the 1 added if its weights are zero-centered.
    pub fn norm_weight(&self, name: &Name, len: usize) -> Result<Vec<f32>> {
        let mut weight = self.checkpoint.vector(&name.join("weight", "weight"), len)?;
        if self.decoder.zero_centered_norms && !self.checkpoint.is_converted {
            for factor in &mut weight {
                *factor += 1.0;
            }
        }
        Ok(weight)
    }

    /// The weights of a linear layer, quantized if the user asked for that.
    pub fn linear_weights(&self, name: &Name, rows: usize, columns: usize, needs_bias: bool) -> Result<LinearWeights> {
        self.checkpoint.linear_weights(name, rows, columns, needs_bias, self.quant)
    }

    /// Whether the files have the weight of this module.
    pub fn has_module(&self, name: &Name) -> bool {
        self.checkpoint.has(&name.join("weight", "weight"))
    }

    /// An embedding table or LM head.
    pub fn vocab_matrix(&self, name: &Name, columns: usize) -> Result<Weight> {
        let vocab_size = self.checkpoint.rows(&embed_tokens_name())?;
        self.checkpoint.matrix(name, vocab_size, columns, self.quant.map(Quant::for_vocabulary))
    }
}
