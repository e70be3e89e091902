//! The modules that BERT and the text encoders after it share. Each takes its tensors and appends its ops.

use std::sync::Arc;

use tokenmill_core::{
    AttentionMask, AttentionOptions, KvCacheShape, LinearWeights, Result, RopeConfig, Value, VarlenAttention, ensure,
};

use super::{
    builder::PlanBuilder,
    limits::{layer_count, split_into_heads},
    loader::slice_outputs,
};
use crate::{
    architecture::{Architecture, Sizes},
    checkpoint::{
        Checkpoint, Quant,
        config::{Name, name},
    },
    metadata::pooling::Pooling,
};

pub(crate) struct EncoderLoader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub builder: PlanBuilder,
    pub sizes: Sizes,
    pub intermediate_size: usize,
    pub layer_norm_eps: f32,
    /// Whether every linear layer and norm must have a bias. Otherwise it has one only if the file does.
    pub needs_biases: bool,
    quant: Option<Quant>,
    /// A device that needs a KV cache has one for all layers, since no layer reads another's keys.
    kv_cache: usize,
}

impl<'a> EncoderLoader<'a> {
    /// Reads the sizes. Where a setting has two names in a folder, the second is that of Nomic's own code.
    pub fn new(checkpoint: &'a Checkpoint, quant: Option<Quant>) -> Result<Self> {
        let config = &checkpoint.config;
        config.allow_only(&name("is_decoder", "attention.causal"), &[false.into()])?;
        config.allow_only(&name("is_causal", ""), &[false.into()])?;
        let setting = |hf: [&str; 2], gguf: &str| config.first_present(&hf.map(|hf| name(hf, gguf))).clone();
        let width = config.count(&setting(["hidden_size", "n_embd"], "embedding_length"), None)?;
        let heads = config.count(&setting(["num_attention_heads", "n_head"], "attention.head_count"), None)?;
        let sizes = Sizes {
            layers: layer_count(config, &setting(["num_hidden_layers", "n_layer"], "block_count"))?,
            width,
            heads,
            kv_heads: heads,
            head_size: split_into_heads(width, heads)?,
            vocabulary: 0,
            context: config.count(&setting(["max_position_embeddings", "n_positions"], "context_length"), None)?,
        };
        let epsilon = setting(["layer_norm_eps", "layer_norm_epsilon"], "attention.layer_norm_epsilon");
        let mut builder = PlanBuilder::default();
        Ok(Self {
            checkpoint,
            kv_cache: builder.kv_cache(KvCacheShape::new(heads, sizes.head_size)),
            builder,
            sizes,
            intermediate_size: config.count(&setting(["intermediate_size", "n_inner"], "feed_forward_length"), None)?,
            layer_norm_eps: config.number(&epsilon, Some(1e-12))? as f32,
            needs_biases: false,
            quant,
        })
    }

    /// The first of these prefixes under which a folder has `tensor`, or none. A model with a head has one.
    pub fn find_prefix(&self, prefixes: &[&'static str], tensor: &str) -> &'static str {
        let has_tensor = |prefix: &&str| self.checkpoint.has(&name(format!("{prefix}{tensor}"), ""));
        prefixes.iter().copied().find(has_tensor).unwrap_or_default()
    }

    pub fn embed(&mut self, table: &Name) -> Result<Value> {
        self.sizes.vocabulary = self.checkpoint.rows(table)?;
        Ok(self.builder.embed(self.checkpoint.matrix(table, self.sizes.vocabulary, self.sizes.width, None)?))
    }

    /// The embedding of each token type. There is at least one.
    pub fn token_types(&self, table: &Name) -> Result<Vec<Vec<f32>>> {
        let width = self.sizes.width;
        // GGUF drops a dimension of 1.
        let count = if let [count, _] = self.checkpoint.shape(table)? { *count } else { 1 };
        let values = self.checkpoint.floats(table, &[count.max(1), width])?;
        Ok(values.chunks(width).map(<[f32]>::to_vec).collect())
    }

    /// The query, key and value projections, from one matrix.
    pub fn fused_qkv(&self, module: &Name) -> Result<[LinearWeights; 3]> {
        let width = self.sizes.width;
        let fused = self.linear_weights(module, 3 * width, width)?;
        Ok([0, 1, 2].map(|part| slice_outputs(&fused, part * width..(part + 1) * width)))
    }

    /// Bidirectional self-attention, without its output projection.
    pub fn attention(
        &mut self,
        input: Value,
        qkv: [LinearWeights; 3],
        rope: Option<&Arc<RopeConfig>>,
        varlen: VarlenAttention,
    ) -> Value {
        let head_size = self.sizes.head_size;
        let [mut query, mut key, value] = self.builder.linears("query, key and value", input, qkv);
        if let Some(rope) = rope {
            query = self.builder.rope(query, head_size, rope);
            key = self.builder.rope(key, head_size, rope);
        }
        let scale = (head_size as f32).sqrt().recip();
        let options = AttentionOptions { varlen: Some(varlen), ..AttentionOptions::default() };
        self.builder.attention_with(
            query,
            Some([key, value]),
            self.kv_cache,
            scale,
            AttentionMask::Bidirectional,
            options,
        )
    }

    /// The projection after attention, plus `residual`.
    pub fn attention_output(&mut self, module: &Name, input: Value, residual: Value) -> Result<Value> {
        let weights = self.linear_weights(module, self.sizes.width, self.sizes.width)?;
        Ok(self.builder.linear("attention output", input, weights, Some(residual)))
    }

    /// The last projection of an MLP, plus `residual`.
    pub fn down(&mut self, module: &Name, input: Value, residual: Value) -> Result<Value> {
        let weights = self.linear_weights(module, self.sizes.width, self.intermediate_size)?;
        Ok(self.builder.linear("down", input, weights, Some(residual)))
    }

    /// RoPE over whole heads, without scaling.
    pub fn rope(&self, theta: f64) -> Result<Arc<RopeConfig>> {
        let head_size = self.sizes.head_size;
        ensure!(head_size.is_multiple_of(2), Model, "RoPE cannot turn a head of {head_size}, since it turns pairs");
        let pairs = head_size / 2;
        let frequency = |pair: usize| libm::pow(theta, -(pair as f64) / pairs as f64) as f32;
        Ok(Arc::new(RopeConfig::new((0..pairs).map(frequency).collect())))
    }

    pub fn linear_weights(&self, module: &Name, rows: usize, columns: usize) -> Result<LinearWeights> {
        self.checkpoint.linear_weights(module, rows, columns, self.needs_biases, self.quant)
    }

    pub fn layer_norm(&mut self, module: &Name, input: Value) -> Result<Value> {
        let [weight, bias] = self.norm_weights(module)?;
        Ok(self.builder.layer_norm(input, weight, bias, self.layer_norm_eps))
    }

    /// The weight and the bias of a LayerNorm.
    pub fn norm_weights(&self, module: &Name) -> Result<[Vec<f32>; 2]> {
        let Self { checkpoint, sizes: Sizes { width, .. }, .. } = *self;
        let has_old_names = checkpoint.has(&module.join("gamma", ""));
        let names = if has_old_names { ["gamma", "beta"] } else { ["weight", "bias"] };
        let [weight, bias] = names.map(|part| module.join(part, part));
        let has_bias = self.needs_biases || checkpoint.has(&bias);
        Ok([
            checkpoint.vector(&weight, width)?,
            if has_bias { checkpoint.vector(&bias, width)? } else { vec![0.0; width] },
        ])
    }

    /// Ends the plan with the last hidden states.
    pub fn finish(mut self, hidden_states: Value, family: &'static str, pooling: Pooling) -> Architecture {
        let output = self.builder.select_rows(hidden_states);
        self.builder.end_stage(output);
        Architecture { pooling: Some(pooling), ..Architecture::new(self.builder.finish(), family, self.sizes) }
    }
}
