//! A decoder's self-attention: grouped-query attention (GQA) with RoPE, and optionally QK norm, a sliding window,
//! shared KV, an output gate, sinks, a soft cap or an indexer.

use std::sync::Arc;

use tokenmill_core::{
    Activation, AttentionMask, AttentionOptions, KvCacheShape, LinearWeights, Lora, Result, RopeConfig, Value,
    VarlenAttention, ensure,
};

use super::decoder_config::DecoderConfig;
use super::loader::{
    DecoderLoader, deinterleave_heads, deinterleave_lora, in_layer, interleave_lora, slice_outputs, strided_outputs,
};
use crate::checkpoint::config::Name;

/// The weights or the outputs of attention's input projections. A layer with shared KV has no key and no value.
struct Qkv<T> {
    query: Option<T>,
    gate: Option<T>,
    key: Option<T>,
    value: Option<T>,
}

/// The module that has the query, key and value projections in one matrix, in the models that do.
pub(crate) fn fused_qkv(index: usize) -> Name {
    in_layer(index, "self_attn.qkv_proj", "attn_qkv")
}

impl DecoderLoader<'_> {
    /// The result has only the rows that [`Self::output_rows`] keeps, and so must `residual`.
    pub fn self_attention(&mut self, index: usize, input: Value, residual: Option<Value>) -> Result<Value> {
        let decoder = self.decoder;
        let head_dim = decoder.layers[index].head_dim;
        let heads = decoder.num_attention_heads;

        let weights = self.qkv_weights(index)?;
        let Qkv { query, gate, key, value } = self.project_qkv(index, input, weights)?;
        let key_value = key.zip(value).map(Into::into);
        let scale = decoder.attention_scale.unwrap_or((head_dim as f32).sqrt().recip());
        let cache = self.kv_cache(index);
        let options = self.attention_options(index, input)?;
        let query = query.unwrap_or(input);
        let mask = match self.attention_mask {
            _ if decoder.is_bidirectional => AttentionMask::Bidirectional,
            AttentionMask::Causal if self.checkpoint.takes_images && decoder.layers[index].has_bidirectional_images => {
                AttentionMask::CausalOutsideImages
            }
            mask => mask,
        };
        let mut x = self.builder.attention_with(query, key_value, cache, scale, mask, options);
        if let Some(gate) = gate {
            x = self.builder.gate(x, gate, Activation::Sigmoid);
        }

        let o_proj = in_layer(index, "self_attn.o_proj", "attn_output");
        let o_proj = self.linear_weights(&o_proj, decoder.hidden_size, heads * head_dim, decoder.o_proj_bias)?;
        let x = self.output_rows(index, x);
        Ok(self.builder.linear("attention output", x, o_proj, residual))
    }

    fn attention_options(&mut self, index: usize, input: Value) -> Result<AttentionOptions> {
        let decoder = self.decoder;
        let mut options = AttentionOptions { softcap: decoder.attn_logit_softcapping, ..AttentionOptions::default() };
        if decoder.is_bidirectional {
            let radius = decoder.layers[index].sliding_window.map(|window| window / 2);
            options.varlen = Some(VarlenAttention { radius, relative_bias: None });
        }
        if decoder.has_attention_sinks {
            let sinks = in_layer(index, "self_attn.sinks", "attn_sinks.weight");
            options.sinks = Some(self.checkpoint.vector(&sinks, decoder.num_attention_heads)?.into());
        }
        if let Some(config) = decoder.indexer {
            options.selected_blocks = Some(self.indexer(index, config, input)?);
        }
        Ok(options)
    }

    /// Writes a layer's keys and values to its KV cache, without attending.
    pub fn write_kv(&mut self, index: usize, input: Value) -> Result<()> {
        let weights = Qkv { query: None, gate: None, ..self.qkv_weights(index)? };
        let Qkv { key, value, .. } = self.project_qkv(index, input, weights)?;
        let cache = self.kv_cache(index);
        if let (Some(key), Some(value)) = (key, value) {
            self.builder.kv_write(key, value, cache);
        }
        Ok(())
    }

    /// The index of the KV cache that a layer uses. It is added to the plan on its first use.
    fn kv_cache(&mut self, index: usize) -> usize {
        let layer = &self.decoder.layers[index];
        let shape = KvCacheShape {
            // A window that covers the whole context is none. Memory would be set aside for all of it.
            window: layer
                .sliding_window
                .filter(|&window| window < self.decoder.context && !self.decoder.is_bidirectional),
            ..KvCacheShape::new(layer.num_key_value_heads, layer.head_dim)
        };
        let owner = layer.kv_shared_from.unwrap_or(index);
        *self.kv_caches.entry(owner).or_insert_with(|| self.builder.kv_cache(shape))
    }

    /// Applies the projections that are present, then the head norms and RoPE.
    fn project_qkv(&mut self, index: usize, input: Value, weights: Qkv<LinearWeights>) -> Result<Qkv<Value>> {
        let weights = [weights.query, weights.gate, weights.key, weights.value];
        let [mut query, gate, mut key, value] = self.builder.optional_linears("query, key and value", input, weights);
        // With `attention_k_eq_v`, the values are the keys before their norm and RoPE.
        let mut value = value.or(key);
        let rope = self.decoder.layers[index].rope.as_ref();
        if let Some(query) = &mut query {
            let norm = in_layer(index, "self_attn.q_norm", "attn_q_norm");
            *query = self.norm_and_rotate(index, *query, &norm, self.decoder.query_rope.as_ref().or(rope))?;
        }
        if let Some(key) = &mut key {
            *key = self.norm_and_rotate(index, *key, &in_layer(index, "self_attn.k_norm", "attn_k_norm"), rope)?;
        }
        if self.decoder.v_norm
            && let Some(value) = &mut value
        {
            let ones = vec![1.0; self.decoder.layers[index].head_dim];
            *value = self.builder.rms_norm(*value, ones, self.decoder.rms_norm_eps, None);
        }
        Ok(Qkv { query, gate, key, value })
    }

    /// Applies QK norm and RoPE to query or key heads, where the layer has them.
    fn norm_and_rotate(
        &mut self,
        index: usize,
        mut heads: Value,
        norm: &Name,
        rope: Option<&Arc<RopeConfig>>,
    ) -> Result<Value> {
        let layer = &self.decoder.layers[index];
        if self.decoder.qk_norm {
            let weight = self.norm_weight(norm, layer.head_dim)?;
            heads = self.builder.rms_norm(heads, weight, self.decoder.rms_norm_eps, None);
        }
        if let Some(rope) = rope {
            heads = self.builder.rope(heads, layer.head_dim, rope);
        }
        Ok(heads)
    }

    fn qkv_weights(&self, index: usize) -> Result<Qkv<LinearWeights>> {
        let decoder = self.decoder;
        let layer = &decoder.layers[index];
        let head_dim = layer.head_dim;
        let (heads, kv_heads) = (decoder.num_attention_heads, layer.num_key_value_heads);
        ensure!(heads.is_multiple_of(kv_heads), Model, "{heads} query heads cannot share {kv_heads} key heads evenly");
        let q_size = heads * head_dim;
        let kv_size = kv_heads * head_dim;
        let load = |hf, gguf, rows| self.base_weights(&in_layer(index, hf, gguf), rows, decoder.qkv_bias);

        let q_rows = if decoder.attn_output_gate { 2 * q_size } else { q_size };
        // Phi-3 always has one matrix for all three, and a GGUF converter makes one for any model if it is asked to.
        let is_fused =
            decoder.fused_projections || (self.checkpoint.has_gguf_names() && self.has_module(&fused_qkv(index)));
        let fused = is_fused.then(|| load("self_attn.qkv_proj", "attn_qkv", q_rows + 2 * kv_size)).transpose()?;
        // No converter fuses the matrices of an adapter.
        let [q_loras, k_loras, v_loras] = if decoder.fused_projections {
            self.split_loras(&fused_qkv(index), [q_rows, kv_size, kv_size], 1)?.map(Some)
        } else {
            [None, None, None]
        };
        let projection = |hf, gguf, start: usize, rows: usize, fused_loras: Option<Vec<Lora>>| {
            let base = match &fused {
                Some(fused) => slice_outputs(fused, start..start + rows),
                None => load(hf, gguf, rows)?,
            };
            let loras = match fused_loras {
                Some(loras) => loras,
                None => self.checkpoint.loras(&in_layer(index, hf, gguf), rows, decoder.hidden_size)?,
            };
            Result::<_>::Ok(LinearWeights { loras, ..base })
        };

        let mut weights = Qkv { query: None, gate: None, key: None, value: None };
        let q_proj = projection("self_attn.q_proj", "attn_q", 0, q_rows, q_loras)?;
        if decoder.attn_output_gate {
            weights.query = Some(strided_outputs(&q_proj, 0..head_dim, 2 * head_dim));
            weights.gate = Some(strided_outputs(&q_proj, head_dim..2 * head_dim, 2 * head_dim));
        } else {
            weights.query = Some(self.unpermute(q_proj, head_dim));
        }
        if layer.kv_shared_from.is_some() {
            // Some releases store these tensors even though they are unused.
            for (hf, gguf) in [("k_proj", "k"), ("v_proj", "v"), ("k_norm", "k_norm")] {
                self.checkpoint.skip(&in_layer(index, &format!("self_attn.{hf}."), &format!("attn_{gguf}.")));
            }
            return Ok(weights);
        }
        let k_proj = projection("self_attn.k_proj", "attn_k", q_rows, kv_size, k_loras)?;
        weights.key = Some(self.unpermute(k_proj, head_dim));
        if !layer.attention_k_eq_v {
            weights.value = Some(projection("self_attn.v_proj", "attn_v", q_rows + kv_size, kv_size, v_loras)?);
        }
        Ok(weights)
    }

    /// Undoes a GGUF converter's interleaving of the two halves of each head, if there was any. The model and each of its
    /// adapters may have come through a converter or not.
    fn unpermute(&self, mut linear: LinearWeights, head_dim: usize) -> LinearWeights {
        let &DecoderConfig { gguf_permutes_qk, keeps_qk_permuted, .. } = self.decoder;
        let is_converted = self.checkpoint.is_converted;
        let ends_permuted = keeps_qk_permuted && is_converted;
        let reorder = |lora: Lora| {
            let is_permuted = (gguf_permutes_qk || keeps_qk_permuted) && self.checkpoint.is_from_gguf(&lora);
            match (is_permuted, ends_permuted) {
                (true, false) => deinterleave_lora(&lora, head_dim),
                (false, true) => interleave_lora(&lora, head_dim),
                _ => lora,
            }
        };
        let loras = linear.loras.drain(..).map(reorder).collect();
        let base = if gguf_permutes_qk && is_converted { deinterleave_heads(linear, head_dim) } else { linear };
        LinearWeights { loras, ..base }
    }
}
