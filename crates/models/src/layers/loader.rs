//! The state that is carried through a decoder's layers, and their simplest modules: RMSNorm and linear layers.
//!
//! Each module takes its tensors from the checkpoint and appends its ops. The larger ones have files of their own.

use std::{collections::HashMap, ops::Range, sync::Arc};

use tokenmill_core::{AttentionMask, LinearWeights, Lora, Result, Value, Weight, error};

use super::{
    builder::PlanBuilder,
    decoder_config::{DecoderConfig, Mixer},
};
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
    let loras = strided_loras(&linear.loras, rows.clone(), stride);
    LinearWeights { weight: linear.weight.strided(rows, stride), bias, loras }
}

/// The updates of those outputs.
pub(super) fn strided_loras(loras: &[Lora], rows: Range<usize>, stride: usize) -> Vec<Lora> {
    let select = |lora: &Lora| lora.select_rows((0..lora.rows()).filter(|row| rows.contains(&(row % stride))));
    loras.iter().map(select).collect()
}

/// The update of [`deinterleave_heads`].
pub(super) fn deinterleave_lora(lora: &Lora, head_dim: usize) -> Lora {
    let half = head_dim / 2;
    lora.select_rows((0..lora.rows()).map(|row| row - row % head_dim + row % half * 2 + row % head_dim / half))
}

/// Undoes [`deinterleave_lora`].
pub(super) fn interleave_lora(lora: &Lora, head_dim: usize) -> Lora {
    lora.select_rows((0..lora.rows()).map(|row| row - row % head_dim + row % 2 * (head_dim / 2) + row % head_dim / 2))
}

/// Puts the even outputs of each head before its odd ones. RoPE then rotates the pairs that were neighbours.
pub(super) fn deinterleave_heads(linear: LinearWeights, head_dim: usize) -> LinearWeights {
    let evens_then_odds = |bias: Arc<[f32]>| {
        let heads = bias.chunks(head_dim);
        heads.flat_map(|head| head.iter().step_by(2).chain(head.iter().skip(1).step_by(2))).copied().collect()
    };
    LinearWeights {
        weight: linear.weight.with_interleaved_heads(head_dim),
        bias: linear.bias.map(evens_then_odds),
        loras: linear.loras.iter().map(|lora| deinterleave_lora(lora, head_dim)).collect(),
    }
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

    /// Llama's decoder layer: `x += mixer(norm(x))`, then `x += mlp(norm(x))`.
    pub fn pre_norm_layer(&mut self, index: usize, x: Value) -> Result<Value> {
        let x = self.mixer_block(index, x)?;
        let normed = self.norm(&in_layer(index, "post_attention_layernorm", "ffn_norm"), x, None)?;
        self.feed_forward(index, normed, x)
    }

    /// `x + mixer(norm(x))`.
    pub fn mixer_block(&mut self, index: usize, x: Value) -> Result<Value> {
        let normed = self.norm(&in_layer(index, "input_layernorm", "attn_norm"), x, None)?;
        let residual = self.output_rows(index, x);
        self.mixer(index, normed, Some(residual))
    }

    /// The result has only the rows that [`Self::output_rows`] keeps, and so must `residual`.
    pub fn mixer(&mut self, index: usize, input: Value, residual: Option<Value>) -> Result<Value> {
        match self.decoder.layers[index].mixer {
            Mixer::Attention => self.self_attention(index, input, residual),
            Mixer::LatentAttention(config) => self.latent_attention(index, config, input, residual),
            Mixer::GatedDeltaNet(config) => self.gated_delta_net(index, config, input, residual),
            Mixer::Mamba2(config) => self.mamba2(index, config, input, residual),
            Mixer::ShortConv(config) => self.short_conv(index, config, input, residual),
            Mixer::None => Err(error!(Runtime, "layer {index} has no mixer")),
        }
    }

    /// The layer's MLP or MoE block.
    pub fn feed_forward(&mut self, index: usize, input: Value, residual: Value) -> Result<Value> {
        if self.decoder.layers[index].is_moe {
            self.moe_block(index, input, residual)
        } else {
            self.mlp(index, input, Some(residual))
        }
    }

    /// In the last layer, keeps only the rows that need logits. After its attention, no row affects another.
    pub fn output_rows(&mut self, index: usize, value: Value) -> Value {
        let is_last = index + 1 == self.decoder.layers.len();
        if is_last && !self.keeps_all_rows { self.builder.select_rows(value) } else { value }
    }

    /// RMSNorm over the hidden size. `residual` is added after it.
    pub fn norm(&mut self, name: &Name, input: Value, residual: Option<Value>) -> Result<Value> {
        let weight = self.norm_weight(name, self.decoder.hidden_size)?;
        Ok(self.builder.rms_norm(input, weight, self.stream_epsilon(), residual))
    }

    /// The norm before the LM head, which also applies `logits_scaling`.
    pub fn output_norm(&mut self, input: Value) -> Result<Value> {
        let weight = self.norm_weight(&name("model.norm", "output_norm"), self.decoder.hidden_size)?;
        let weight = weight.iter().map(|factor| factor / self.decoder.logits_scaling).collect();
        Ok(self.builder.rms_norm(input, weight, self.stream_epsilon(), None))
    }

    /// The residual stream is kept divided by `residual_multiplier`, so that no module has to scale its output. Only
    /// RMSNorms read the stream, and for those that is the same as scaling epsilon.
    fn stream_epsilon(&self) -> f32 {
        self.decoder.rms_norm_eps / self.decoder.residual_multiplier.powi(2)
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

    /// A projection from the hidden size, without any adapter's updates. An adapter may have it fused or split otherwise.
    pub(super) fn base_weights(&self, name: &Name, rows: usize, needs_bias: bool) -> Result<LinearWeights> {
        self.checkpoint.base_weights(name, rows, self.decoder.hidden_size, needs_bias, self.quant)
    }

    /// The updates of a projection from the hidden size that has parts of these lengths, repeating `repeats` times.
    pub(super) fn split_loras<const N: usize>(
        &self,
        name: &Name,
        lens: [usize; N],
        repeats: usize,
    ) -> Result<[Vec<Lora>; N]> {
        let stride: usize = lens.iter().sum();
        let loras = self.checkpoint.loras(name, repeats * stride, self.decoder.hidden_size)?;
        let mut start = 0;
        Ok(lens.map(|len| {
            start += len;
            strided_loras(&loras, start - len..start, stride)
        }))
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
