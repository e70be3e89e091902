//! Multi-head latent attention (MLA), in its absorbed form.
//!
//! Each position caches one key for all heads: its latent, followed by its RoPE part. The latent is the value too. So
//! `kv_b_proj` is never applied to the cache. Its key half is applied to the queries, and its value half to the results.

use tokenmill_core::{KvCacheShape, LinearWeights, Result, Value, Weight, error};

use super::{
    decoder_config::DecoderConfig,
    limits::{checked_head_dim, read_head_dim},
    loader::{DecoderLoader, deinterleave_heads, in_layer, slice_outputs, strided_outputs},
};
use crate::checkpoint::config::{Config, Name, name};

/// Transformers gives this to the two norms inside MLA, whatever `rms_norm_eps` is.
const NORM_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MlaConfig {
    /// Without it, the queries come from one projection.
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    v_head_dim: usize,
    /// Whether RoPE rotates neighbouring elements together.
    rope_interleave: bool,
}

impl MlaConfig {
    pub fn read(config: &Config) -> Result<Self> {
        // GGUF files that have `kv_b_proj` whole give the sizes of a head under the usual keys.
        let in_gguf = |hf: &str, key: &str| {
            config
                .first_present(&[name(hf, format!("attention.{key}_mla")), name(hf, format!("attention.{key}"))])
                .clone()
        };
        let qk_rope_head_dim = read_head_dim(config, &name("qk_rope_head_dim", "rope.dimension_count"), None)?;
        let gguf_key_length = config.optional_count(&in_gguf("", "key_length"))?;
        let gguf_nope_dim = gguf_key_length.and_then(|len| len.checked_sub(qk_rope_head_dim)).filter(|&len| len > 0);
        let mla = Self {
            q_lora_rank: config.optional_count(&name("q_lora_rank", "attention.q_lora_rank"))?,
            kv_lora_rank: config.count(&name("kv_lora_rank", "attention.kv_lora_rank"), None)?,
            qk_nope_head_dim: read_head_dim(config, &name("qk_nope_head_dim", ""), gguf_nope_dim)?,
            qk_rope_head_dim,
            v_head_dim: read_head_dim(config, &in_gguf("v_head_dim", "value_length"), None)?,
            rope_interleave: config.flag(&name("rope_interleave", ""), true)?,
        };
        checked_head_dim(mla.cached_dim())?;
        Ok(mla)
    }

    /// The size of a query or key head before absorption.
    pub fn qk_head_dim(&self) -> usize {
        self.qk_nope_head_dim + self.qk_rope_head_dim
    }

    /// The elements that a position caches.
    pub fn cached_dim(&self) -> usize {
        self.kv_lora_rank + self.qk_rope_head_dim
    }

    /// Orders the outputs of a RoPE part as our RoPE expects them.
    fn for_rope(&self, linear: LinearWeights) -> LinearWeights {
        if self.rope_interleave { deinterleave_heads(linear, self.qk_rope_head_dim) } else { linear }
    }
}

fn module(index: usize, hf: &str, gguf: &str) -> Name {
    in_layer(index, &format!("self_attn.{hf}"), &format!("attn_{gguf}"))
}

/// Cuts a stack of matrices of so many rows into one for each head.
fn per_head(stack: &Weight, rows: usize) -> impl Iterator<Item = Weight> {
    (0..stack.rows()).step_by(rows).map(move |first| stack.slice(first..first + rows))
}

impl DecoderLoader<'_> {
    pub(super) fn latent_attention(
        &mut self,
        index: usize,
        mla: MlaConfig,
        input: Value,
        residual: Option<Value>,
    ) -> Result<Value> {
        let &DecoderConfig { hidden_size, num_attention_heads: heads, qkv_bias, o_proj_bias, .. } = self.decoder;
        let rope = self.decoder.layers[index].rope.as_ref().ok_or_else(|| error!(Runtime, "MLA needs RoPE"))?;
        let rank = mla.kv_lora_rank;

        let kv_a_proj = module(index, "kv_a_proj_with_mqa", "kv_a_mqa");
        let kv_a_proj = self.linear_weights(&kv_a_proj, mla.cached_dim(), hidden_size, qkv_bias)?;
        let kv_a_proj =
            [slice_outputs(&kv_a_proj, 0..rank), mla.for_rope(slice_outputs(&kv_a_proj, rank..mla.cached_dim()))];
        let [latent, k_rope] = self.builder.linears("latent", input, kv_a_proj);
        let [q_nope, q_rope] = self.mla_queries(index, mla, input)?;
        let [k_b_proj, v_b_proj] = self.kv_b_weights(index, mla)?;

        // The two parts of a cached key share one scale, and a small latent would be left with few bits. So it is cached
        // with an RMS near 1, and the scores and results are corrected by the same factor.
        let norm_weight = self.norm_weight(&module(index, "kv_a_layernorm", "kv_a_norm"), rank)?;
        let latent_rms = (norm_weight.iter().map(|x| x * x).sum::<f32>() / rank as f32).sqrt().max(1e-6);
        let norm_weight = norm_weight.iter().map(|x| x / latent_rms).collect();

        let latent = self.builder.rms_norm(latent, norm_weight, NORM_EPSILON, None);
        let k_rope = self.builder.rope(k_rope, mla.qk_rope_head_dim, rope);
        let key = self.builder.concat_heads(latent, k_rope, 1);

        let q_latent = self.builder.head_linear("absorbed keys", q_nope, k_b_proj);
        let q_rope = self.builder.rope(q_rope, mla.qk_rope_head_dim, rope);
        let q_rope = self.builder.scale(q_rope, latent_rms.recip());
        let query = self.builder.concat_heads(q_latent, q_rope, heads);

        let cache =
            self.builder.kv_cache(KvCacheShape { latent_size: Some(rank), ..KvCacheShape::new(1, mla.cached_dim()) });
        let scale = self.decoder.attention_scale.unwrap_or(1.0) * latent_rms;
        let x = self.builder.attention(query, Some([key; 2]), cache, scale, self.attention_mask);
        let x = self.output_rows(index, x);
        let x = self.builder.head_linear("absorbed values", x, v_b_proj);
        let x = self.builder.scale(x, latent_rms);
        let o_proj =
            self.linear_weights(&module(index, "o_proj", "output"), hidden_size, heads * mla.v_head_dim, o_proj_bias)?;
        Ok(self.builder.linear("attention output", x, o_proj, residual))
    }

    /// The parts of the query heads without RoPE, and those with it.
    fn mla_queries(&mut self, index: usize, mla: MlaConfig, mut input: Value) -> Result<[Value; 2]> {
        let &DecoderConfig { hidden_size, num_attention_heads: heads, qkv_bias, .. } = self.decoder;
        let head_dim = mla.qk_head_dim();
        let q_proj = if let Some(rank) = mla.q_lora_rank {
            let q_a_proj = self.linear_weights(&module(index, "q_a_proj", "q_a"), rank, hidden_size, qkv_bias)?;
            let norm_weight = self.norm_weight(&module(index, "q_a_layernorm", "q_a_norm"), rank)?;
            input = self.builder.linear("query", input, q_a_proj, None);
            input = self.builder.rms_norm(input, norm_weight, NORM_EPSILON, None);
            self.linear_weights(&module(index, "q_b_proj", "q_b"), heads * head_dim, rank, false)?
        } else {
            self.linear_weights(&module(index, "q_proj", "q"), heads * head_dim, hidden_size, false)?
        };
        let nope = strided_outputs(&q_proj, 0..mla.qk_nope_head_dim, head_dim);
        let rope = mla.for_rope(strided_outputs(&q_proj, mla.qk_nope_head_dim..head_dim, head_dim));
        Ok(self.builder.linears("query", input, [nope, rope]))
    }

    /// For each head, the transposed key half of `kv_b_proj`, and its value half.
    fn kv_b_weights(&self, index: usize, mla: MlaConfig) -> Result<[Vec<LinearWeights>; 2]> {
        let &Self { checkpoint, quant, .. } = self;
        let heads = self.decoder.num_attention_heads;
        let MlaConfig { kv_lora_rank: rank, qk_nope_head_dim: nope_dim, v_head_dim, .. } = mla;
        let linear = |weight: Weight| LinearWeights::new(weight, None);

        // The converters of llama.cpp and MLX store these halves.
        let k_b_proj = module(index, "embed_q.weight", "k_b.weight");
        if checkpoint.has(&k_b_proj) {
            let keys = checkpoint.tensor(&k_b_proj, &[heads, rank, nope_dim], quant)?;
            let values = checkpoint.tensor(
                &module(index, "unembed_out.weight", "v_b.weight"),
                &[heads, v_head_dim, rank],
                quant,
            )?;
            // The first of those wrote the whole matrix as well.
            checkpoint.skip(&in_layer(index, "self_attn.kv_b_proj.", "attn_kv_b."));
            return Ok([
                per_head(&keys, rank).map(linear).collect(),
                per_head(&values, v_head_dim).map(linear).collect(),
            ]);
        }

        let name = module(index, "kv_b_proj.weight", "kv_b.weight");
        let head_rows = nope_dim + v_head_dim;
        let whole = checkpoint.matrix(&name, heads * head_rows, rank, None)?;
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for head in per_head(&whole, head_rows) {
            keys.push(linear(checkpoint.quantized(&name, head.slice(0..nope_dim).transposed(), quant)?));
            values.push(linear(checkpoint.quantized(&name, head.slice(nope_dim..head_rows), quant)?));
        }
        Ok([keys, values])
    }
}
