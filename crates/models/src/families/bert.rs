//! BERT, for embeddings: an encoder with learned positions and a LayerNorm after each residual connection.

use tokenmill_core::{AttentionMask, KvCacheShape, LinearWeights, Result, Value};

use super::{Definition, Family};
use crate::{
    architecture::{Architecture, Sizes},
    checkpoint::{
        Checkpoint, Quant,
        config::{Name, name},
    },
    layers::{
        builder::PlanBuilder,
        limits::{layer_count, split_into_heads},
    },
    metadata::pooling::Pooling,
};

pub(super) const BERT: Family =
    Family { names: &["bert"], defaults: "{}", renames: &[], definition: Definition::Custom(build), stop_tokens: &[] };

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let mut bert = Bert::read(checkpoint, quant)?;
    let word_embeddings = bert.in_embeddings("word_embeddings.weight", "token_embd.weight");
    let vocab_size = checkpoint.rows(&word_embeddings)?;

    let mut x = bert.embeddings(&word_embeddings, vocab_size)?;
    bert.builder.end_stage(x);
    for index in 0..bert.num_hidden_layers {
        let layer = name(format!("{}encoder.layer.{index}", bert.prefix), format!("blk.{index}"));
        x = bert.attention(&layer, x)?;
        x = bert.mlp(&layer, x)?;
        bert.builder.end_stage(x);
    }
    let hidden_states = bert.builder.select_rows(x);
    bert.builder.end_stage(hidden_states);

    let sizes = Sizes {
        layers: bert.num_hidden_layers,
        width: bert.hidden_size,
        heads: bert.num_attention_heads,
        kv_heads: bert.num_attention_heads,
        head_size: bert.head_dim,
        vocabulary: vocab_size,
        context: bert.max_position_embeddings,
    };
    Ok(Architecture {
        pooling: Some(Pooling::from_config(&checkpoint.config)?),
        ..Architecture::new(bert.builder.finish(), "bert", sizes)
    })
}

struct Bert<'a> {
    checkpoint: &'a Checkpoint,
    quant: Option<Quant>,
    builder: PlanBuilder,
    /// What the Hugging Face names of its tensors start with.
    prefix: &'static str,
    hidden_size: usize,
    num_attention_heads: usize,
    head_dim: usize,
    num_hidden_layers: usize,
    intermediate_size: usize,
    max_position_embeddings: usize,
    layer_norm_eps: f32,
}

impl<'a> Bert<'a> {
    fn read(checkpoint: &'a Checkpoint, quant: Option<Quant>) -> Result<Self> {
        let config = &checkpoint.config;
        config.allow_only(&name("hidden_act", ""), &["gelu".into()])?;
        config.allow_only(&name("position_embedding_type", ""), &["absolute".into()])?;
        config.allow_only(&name("is_decoder", "attention.causal"), &[false.into()])?;

        // A checkpoint from pre-training keeps the encoder under a prefix, beside heads that embeddings do not use.
        let prefix = if checkpoint.has(&name("bert.embeddings.word_embeddings.weight", "")) { "bert." } else { "" };
        checkpoint.skip(&name(format!("{prefix}pooler."), ""));
        checkpoint.skip(&name(format!("{prefix}embeddings.position_ids"), ""));
        checkpoint.skip(&name("cls.predictions", ""));
        checkpoint.skip(&name("cls.seq_relationship", ""));

        let hidden_size = config.count(&name("hidden_size", "embedding_length"), None)?;
        let num_attention_heads = config.count(&name("num_attention_heads", "attention.head_count"), None)?;
        Ok(Self {
            checkpoint,
            quant,
            builder: PlanBuilder::default(),
            prefix,
            hidden_size,
            num_attention_heads,
            head_dim: split_into_heads(hidden_size, num_attention_heads)?,
            num_hidden_layers: layer_count(config, &name("num_hidden_layers", "block_count"))?,
            intermediate_size: config.count(&name("intermediate_size", "feed_forward_length"), None)?,
            max_position_embeddings: config.count(&name("max_position_embeddings", "context_length"), None)?,
            layer_norm_eps: config.number(&name("layer_norm_eps", "attention.layer_norm_epsilon"), Some(1e-12))? as f32,
        })
    }

    fn in_embeddings(&self, hf: &str, gguf: &str) -> Name {
        name(format!("{}embeddings.{hf}", self.prefix), gguf)
    }

    /// `layer_norm(word + position + token_type)`.
    fn embeddings(&mut self, word_embeddings: &Name, vocab_size: usize) -> Result<Value> {
        let &mut Self { checkpoint, hidden_size, .. } = self;
        let token_types = self.in_embeddings("token_type_embeddings.weight", "token_types.weight");
        let token_types = checkpoint.matrix(&token_types, checkpoint.rows(&token_types)?, hidden_size, None)?.to_f32();
        let positions = self.in_embeddings("position_embeddings.weight", "position_embd.weight");
        let mut positions = checkpoint.matrix(&positions, self.max_position_embeddings, hidden_size, None)?.to_f32();
        // Every token of a single text has type 0, so that embedding is folded into the position table.
        for (position, token_type) in positions.iter_mut().zip(token_types[..hidden_size].iter().cycle()) {
            *position += token_type;
        }

        let x = self.builder.embed(checkpoint.matrix(word_embeddings, vocab_size, hidden_size, None)?);
        let x = self.builder.add_positions(x, positions);
        self.layer_norm(&self.in_embeddings("LayerNorm", "token_embd_norm"), x)
    }

    /// `layer_norm(x + self_attention(x))`.
    fn attention(&mut self, layer: &Name, x: Value) -> Result<Value> {
        let load = |hf, gguf| self.linear_weights(&layer.join(hf, gguf), self.hidden_size, self.hidden_size);
        let qkv = [
            load("attention.self.query", "attn_q")?,
            load("attention.self.key", "attn_k")?,
            load("attention.self.value", "attn_v")?,
        ];
        let dense = load("attention.output.dense", "attn_output")?;

        let [query, key, value] = self.builder.linears("query, key and value", x, qkv);
        let cache = self.builder.kv_cache(KvCacheShape::new(self.num_attention_heads, self.head_dim));
        let scale = (self.head_dim as f32).sqrt().recip();
        let hidden = self.builder.attention(query, Some([key, value]), cache, scale, AttentionMask::Bidirectional);
        let hidden = self.builder.linear("attention output", hidden, dense, Some(x));
        self.layer_norm(&layer.join("attention.output.LayerNorm", "attn_output_norm"), hidden)
    }

    /// `layer_norm(x + down(gelu(up(x))))`.
    fn mlp(&mut self, layer: &Name, x: Value) -> Result<Value> {
        let &mut Self { hidden_size, intermediate_size, .. } = self;
        let up = self.linear_weights(&layer.join("intermediate.dense", "ffn_up"), intermediate_size, hidden_size)?;
        let down = self.linear_weights(&layer.join("output.dense", "ffn_down"), hidden_size, intermediate_size)?;

        let hidden = self.builder.linear("up", x, up, None);
        let hidden = self.builder.gelu(hidden);
        let hidden = self.builder.linear("down", hidden, down, Some(x));
        self.layer_norm(&layer.join("output.LayerNorm", "layer_output_norm"), hidden)
    }

    fn linear_weights(&self, module: &Name, rows: usize, columns: usize) -> Result<LinearWeights> {
        self.checkpoint.linear_weights(module, rows, columns, true, self.quant)
    }

    fn layer_norm(&mut self, module: &Name, input: Value) -> Result<Value> {
        let has_old_names = self.checkpoint.has(&module.join("gamma", ""));
        let (weight, bias) = if has_old_names { ("gamma", "beta") } else { ("weight", "bias") };
        let weight = self.checkpoint.vector(&module.join(weight, weight), self.hidden_size)?;
        let bias = self.checkpoint.vector(&module.join(bias, bias), self.hidden_size)?;
        Ok(self.builder.layer_norm(input, weight, bias, self.layer_norm_eps))
    }
}
