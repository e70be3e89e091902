//! The parts that decoder layers are made of. Each takes its tensors from the checkpoint, and appends its ops.

use std::{collections::HashMap, ops::Range, sync::Arc};

use tokenmill_core::{Activation, AttentionMask, Cache, LinearWeights, Result, Value, Weight, ensure};

use super::{
    builder::Builder,
    decoder::{Decoder, Layer, embedding},
};
use crate::checkpoint::{
    Checkpoint, Quant,
    config::{Name, name},
};

pub(crate) struct Loader<'a> {
    pub decoder: &'a Decoder,
    pub checkpoint: &'a Checkpoint,
    pub quant: Option<Quant>,
    pub builder: Builder,
    /// What [`Decoder::prelude`] gave.
    pub prelude: Option<Value>,
    /// Whether the last layer must give every row.
    pub keeps_rows: bool,
    attention_mask: AttentionMask,
    /// The cache of each layer that has one of its own.
    caches: HashMap<usize, usize>,
}

/// The name of a part of a layer.
pub(crate) fn part(index: usize, folder: &str, gguf: &str) -> Name {
    name(format!("model.layers.{index}.{folder}"), format!("blk.{index}.{gguf}"))
}

/// Some outputs of a whole map.
pub(crate) fn slice(map: &LinearWeights, rows: Range<usize>) -> LinearWeights {
    runs(map, rows, map.weight.rows())
}

/// Those outputs of every `stride`.
fn runs(map: &LinearWeights, rows: Range<usize>, stride: usize) -> LinearWeights {
    let bias = map.bias.as_ref().map(|bias| bias.chunks(stride).flat_map(|run| &run[rows.clone()]).copied().collect());
    LinearWeights { weight: map.weight.runs(rows, stride), bias }
}

impl<'a> Loader<'a> {
    pub fn new(decoder: &'a Decoder, checkpoint: &'a Checkpoint, quant: Option<Quant>) -> Self {
        Self {
            decoder,
            checkpoint,
            quant,
            builder: Builder::default(),
            prelude: None,
            keeps_rows: false,
            attention_mask: AttentionMask::Causal,
            caches: HashMap::new(),
        }
    }

    /// Goes on with the layers of a head that drafts, which may have a checkpoint of its own.
    pub fn hand_over(
        self,
        decoder: &'a Decoder,
        checkpoint: Option<&'a Checkpoint>,
        attention_mask: AttentionMask,
    ) -> Self {
        Self {
            decoder,
            checkpoint: checkpoint.unwrap_or(self.checkpoint),
            prelude: None,
            keeps_rows: false,
            attention_mask,
            ..self
        }
    }

    /// A norm before attention and before the feed-forward part, each of which adds to the stream.
    pub fn plain_layer(&mut self, index: usize, x: Value) -> Result<Value> {
        let normed = self.norm(&part(index, "input_layernorm", "attn_norm"), x, None)?;
        let x = self.wanted(index, x);
        let x = self.attention(index, normed, Some(x))?;
        let normed = self.norm(&part(index, "post_attention_layernorm", "ffn_norm"), x, None)?;
        match self.decoder.layers[index].has_experts {
            true => self.routed_experts(index, normed, x),
            false => self.feed_forward(index, normed, Some(x)),
        }
    }

    /// Once the last layer has mixed the positions, a row serves only its own logits, so the others are dropped.
    pub fn wanted(&mut self, index: usize, value: Value) -> Value {
        if index + 1 == self.decoder.layers.len() && !self.keeps_rows { self.builder.select_rows(value) } else { value }
    }

    /// The residual has the rows that [`Self::wanted`] leaves, as the result does.
    pub fn attention(&mut self, index: usize, input: Value, residual: Option<Value>) -> Result<Value> {
        let (decoder, part) = (self.decoder, |folder: &str, gguf: &str| part(index, folder, gguf));
        let Layer { kv_heads, head_size, .. } = decoder.layers[index];
        let heads = decoder.heads;
        ensure!(heads.is_multiple_of(kv_heads), Model, "{heads} query heads cannot share {kv_heads} key heads evenly");
        let [query, gate, key, value] = self.project(index, input, self.attention_maps(index)?)?;
        let (scale, cache) = (decoder.attention_scale.unwrap_or((head_size as f32).sqrt().recip()), self.cache(index));
        let mixed = self.builder.attention(
            query.unwrap_or(input),
            key.zip(value).map(Into::into),
            cache,
            scale,
            self.attention_mask,
        );
        let mixed = gate.map_or(mixed, |gate| self.builder.gate(mixed, gate, Activation::Sigmoid));
        let output = self.affine(
            &part("self_attn.o_proj", "attn_output"),
            decoder.width,
            heads * head_size,
            decoder.output_bias,
        )?;
        let mixed = self.wanted(index, mixed);
        Ok(self.builder.linear("attention output", mixed, [output], residual)[0])
    }

    /// Only puts the keys and values of a layer in its cache.
    pub fn store(&mut self, index: usize, input: Value) -> Result<()> {
        let [_, _, key, value] = self.attention_maps(index)?;
        let ([_, _, key, value], cache) = (self.project(index, input, [None, None, key, value])?, self.cache(index));
        key.zip(value).into_iter().for_each(|stored| self.builder.store(stored.into(), cache));
        Ok(())
    }

    fn cache(&mut self, index: usize) -> usize {
        let Layer { kv_heads, head_size, window, lender, .. } = self.decoder.layers[index];
        let shape = Cache { window, ..Cache::new(kv_heads, head_size) };
        *self.caches.entry(lender.unwrap_or(index)).or_insert_with(|| self.builder.cache(shape))
    }

    /// Applies those of the [maps](Self::attention_maps) that are there, and then the norms and RoPE.
    fn project(
        &mut self,
        index: usize,
        input: Value,
        linear_weights: [Option<LinearWeights>; 4],
    ) -> Result<[Option<Value>; 4]> {
        let (decoder, part) = (self.decoder, |folder: &str, gguf: &str| part(index, folder, gguf));
        let Layer { head_size, ref rope_config, .. } = decoder.layers[index];
        let [query, gate, key, value] = self.builder.some_linear("query, key and value", input, linear_weights, None);
        let mut turn = |heads: Option<Value>, norm: Name| -> Result<Option<Value>> {
            let Some(mut heads) = heads else { return Ok(None) };
            if decoder.head_norms {
                let scale = self.scale(&norm, head_size)?;
                heads = self.builder.norm(heads, scale, decoder.epsilon, None);
            }
            Ok(Some(rope_config.as_ref().map_or(heads, |rope_config| self.builder.rope(heads, head_size, rope_config))))
        };
        let query = turn(query, part("self_attn.q_norm", "attn_q_norm"))?;
        let (mut value, key) = (value.or(key), turn(key, part("self_attn.k_norm", "attn_k_norm"))?);
        if decoder.value_norms {
            value = value.map(|value| self.builder.norm(value, vec![1.0; head_size], decoder.epsilon, None));
        }
        Ok([query, gate, key, value])
    }

    /// The maps for the query, and those that the layer has for the gate, the key and the value.
    fn attention_maps(&self, index: usize) -> Result<[Option<LinearWeights>; 4]> {
        let (decoder, Layer { kv_heads, head_size, lender, key_is_value, .. }) =
            (self.decoder, &self.decoder.layers[index]);
        let (queries, keys) = (decoder.heads * head_size, kv_heads * head_size);
        let map = |folder, gguf, rows| self.affine(&part(index, folder, gguf), rows, decoder.width, decoder.qkv_bias);
        if decoder.fused {
            let all = map("self_attn.qkv_proj", "attn_qkv", queries + 2 * keys)?;
            let take = |start, len| Some(slice(&all, start..start + len));
            return Ok([take(0, queries), None, take(queries, keys), take(queries + keys, keys)]);
        }
        let query = map("self_attn.q_proj", "attn_q", queries * (1 + usize::from(decoder.gated_heads)))?;
        let [query, gate] = match decoder.gated_heads {
            true => [0, *head_size].map(|start| Some(runs(&query, start..start + head_size, 2 * head_size))),
            false => [Some(self.in_head_order(query, *head_size)), None],
        };
        if lender.is_some() {
            // Some releases store these all the same.
            for (folder, gguf) in [("k_proj", "k"), ("v_proj", "v"), ("k_norm", "k_norm")] {
                self.checkpoint.skip(&part(index, &format!("self_attn.{folder}."), &format!("attn_{gguf}.")));
            }
            return Ok([query, gate, None, None]);
        }
        let key = self.in_head_order(map("self_attn.k_proj", "attn_k", keys)?, *head_size);
        Ok([query, gate, Some(key), (!key_is_value).then(|| map("self_attn.v_proj", "attn_v", keys)).transpose()?])
    }

    fn in_head_order(&self, map: LinearWeights, head_size: usize) -> LinearWeights {
        if !(self.decoder.interleaved_heads && self.checkpoint.is_converted) {
            return map;
        }
        let reorder = |bias: Arc<[f32]>| {
            let heads = bias.chunks(head_size);
            heads.flat_map(|head| head.iter().step_by(2).chain(head.iter().skip(1).step_by(2))).copied().collect()
        };
        LinearWeights { weight: map.weight.with_interleaved_heads(head_size), bias: map.bias.map(reorder) }
    }

    pub fn feed_forward(&mut self, index: usize, input: Value, residual: Option<Value>) -> Result<Value> {
        let &Decoder { width, activation, fused, feed_forward_bias, ref layers, .. } = self.decoder;
        let setting = name("intermediate_size", "feed_forward_length");
        let hidden = self.checkpoint.config.count_at(&setting, index, None)? * layers[index].widening;
        let map =
            |folder, gguf, rows, columns| self.affine(&part(index, folder, gguf), rows, columns, feed_forward_bias);
        let [gate, up] = if fused {
            let both = map("mlp.gate_up_proj", "ffn_up", 2 * hidden, width)?;
            [slice(&both, 0..hidden), slice(&both, hidden..2 * hidden)]
        } else {
            [map("mlp.gate_proj", "ffn_gate", hidden, width)?, map("mlp.up_proj", "ffn_up", hidden, width)?]
        };
        let down = map("mlp.down_proj", "ffn_down", width, hidden)?;
        let hidden = self.builder.gated_linear(input, gate, up, activation);
        Ok(self.builder.linear("down", hidden, [down], residual)[0])
    }

    /// Normalizes whole rows of the stream.
    pub fn norm(&mut self, name: &Name, input: Value, residual: Option<Value>) -> Result<Value> {
        let scale = self.scale(name, self.decoder.width)?;
        Ok(self.builder.norm(input, scale, self.decoder.epsilon, residual))
    }

    /// What a norm multiplies by.
    pub fn scale(&self, name: &Name, len: usize) -> Result<Vec<f32>> {
        let mut scale = self.checkpoint.vector(&name.join("weight", "weight"), len)?;
        if self.decoder.offset_norms && !self.checkpoint.is_converted {
            scale.iter_mut().for_each(|weight| *weight += 1.0);
        }
        Ok(scale)
    }

    pub fn affine(&self, name: &Name, rows: usize, columns: usize, needs_bias: bool) -> Result<LinearWeights> {
        self.checkpoint.affine(name, rows, columns, needs_bias, self.quant)
    }

    /// A matrix with a row for each token. Its errors reach the logits undamped, so it never gets fewer than 8 bits.
    pub fn table(&self, name: &Name, columns: usize) -> Result<Weight> {
        self.checkpoint.matrix(name, self.checkpoint.rows(&embedding())?, columns, self.quant.and(Some(Quant::Q8)))
    }
}
