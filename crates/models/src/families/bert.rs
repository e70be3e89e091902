//! BERT: an encoder with learned positions and a LayerNorm after each residual connection.
//!
//! RoBERTa and XLM-RoBERTa count their positions from after the padding token. MPNet does too, and it has a relative
//! position bias in place of token types.

use tokenmill_core::{RelativeBias, Result, Value, VarlenAttention, ensure};

use super::{Definition, Family, name_of};
use crate::{
    architecture::Architecture,
    checkpoint::{
        Checkpoint, Quant,
        config::{Name, name},
    },
    layers::encoder::EncoderLoader,
    metadata::pooling::{HeadLayer, Pool, Pooling, is_reranker},
};

pub(super) const BERT: Family =
    Family { names: &["bert"], defaults: "{}", renames: &[], definition: Definition::Custom(build), stop_tokens: &[] };

pub(super) const ROBERTA: Family = Family { names: &["roberta", "camembert"], ..BERT };

pub(super) const XLM_ROBERTA: Family = Family { names: &["xlm-roberta"], ..BERT };

pub(super) const MPNET: Family = Family {
    names: &["mpnet"],
    renames: &[
        ("attention.self.query", "attention.attn.q"),
        ("attention.self.key", "attention.attn.k"),
        ("attention.self.value", "attention.attn.v"),
        ("attention.output.dense", "attention.attn.o"),
        ("attention.output.LayerNorm", "attention.LayerNorm"),
    ],
    ..BERT
};

/// Transformers' MPNet has these whatever its config says.
const BIAS_BUCKETS: usize = 32;
const BIAS_MAX_DISTANCE: usize = 128;

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let config = &checkpoint.config;
    config.allow_only(&name("hidden_act", ""), &["gelu".into()])?;
    config.allow_only(&name("position_embedding_type", ""), &["absolute".into()])?;
    let family = name_of(&config.architecture).unwrap_or(BERT.name());
    let mut loader = EncoderLoader::new(checkpoint, quant)?;
    loader.needs_biases = true;
    let prefix = loader.find_prefix(&["bert.", "roberta.", "mpnet."], "embeddings.word_embeddings.weight");
    let mut bert = Bert { loader, family, prefix };

    // A checkpoint from pre-training has heads that embeddings do not use.
    for unused in [&format!("{prefix}pooler."), "cls.predictions", "cls.seq_relationship", "lm_head."] {
        checkpoint.skip(&name(unused, ""));
    }
    checkpoint.skip(&bert.in_embeddings("position_ids", ""));
    let pooling = match bert.classifier()? {
        Some(head) => Pooling::of_reranker(Pool::First, head),
        None => Pooling::of_embedder(config, Vec::new())?,
    };
    let relative_bias = (family == MPNET.name()).then(|| bert.relative_bias()).transpose()?;
    let varlen = VarlenAttention { radius: None, relative_bias };

    let mut x = bert.embeddings(pooling.reranks)?;
    bert.loader.builder.end_stage(x);
    for index in 0..bert.loader.sizes.layers {
        let layer = name(format!("{prefix}encoder.layer.{index}"), format!("blk.{index}"));
        x = bert.attention(&layer, x, varlen.clone())?;
        x = bert.mlp(&layer, x)?;
        bert.loader.builder.end_stage(x);
    }
    Ok(bert.loader.finish(x, family, pooling))
}

struct Bert<'a> {
    loader: EncoderLoader<'a>,
    family: &'static str,
    /// What the Hugging Face names of its tensors start with.
    prefix: &'static str,
}

impl Bert<'_> {
    fn in_embeddings(&self, hf: &str, gguf: &str) -> Name {
        name(format!("{}embeddings.{hf}", self.prefix), gguf)
    }

    /// `layer_norm(word + position + token_type)`.
    fn embeddings(&mut self, takes_pairs: bool) -> Result<Value> {
        let mut positions = self.positions()?;
        let table = self.in_embeddings("token_type_embeddings.weight", "token_types.weight");
        let token_types = if self.family == MPNET.name() { Vec::new() } else { self.loader.token_types(&table)? };
        // Every token of a single text has type 0, so that embedding is folded into the position table.
        for (position, token_type) in positions.iter_mut().zip(token_types.first().into_iter().flatten().cycle()) {
            *position += token_type;
        }

        let mut x = self.loader.embed(&self.in_embeddings("word_embeddings.weight", "token_embd.weight"))?;
        x = self.loader.builder.add_positions(x, positions);
        if takes_pairs && let [first, second, ..] = &token_types[..] {
            let difference = second.iter().zip(first).map(|(second, first)| second - first).collect();
            x = self.loader.builder.add_token_type(x, difference);
        }
        self.loader.layer_norm(&self.in_embeddings("LayerNorm", "token_embd_norm"), x)
    }

    /// The table of positions, from that of the first token on. The context becomes as long as that.
    fn positions(&mut self) -> Result<Vec<f32>> {
        let checkpoint = self.loader.checkpoint;
        let (rows, width) = (self.loader.sizes.context, self.loader.sizes.width);
        let pad_token = checkpoint.config.get(&name("pad_token_id", "")).and_then(|id| id.as_u64()).unwrap_or(1);
        // A GGUF converter has dropped the earlier rows, and calls the model BERT.
        let first = match self.family {
            "bert" => 0,
            "mpnet" => 2,
            _ => pad_token.saturating_add(1),
        };
        ensure!(
            first < rows as u64,
            Model,
            "its {rows} positions all come before the first token's; repair config.json"
        );
        let table = self.in_embeddings("position_embeddings.weight", "position_embd.weight");
        self.loader.sizes.context = rows - first as usize;
        Ok(checkpoint.floats(&table, &[rows, width])?.split_off(first as usize * width))
    }

    /// MPNet's bias for each head and distance, which all layers share.
    fn relative_bias(&self) -> Result<RelativeBias> {
        let heads = self.loader.sizes.heads;
        let tensor = name(format!("{}encoder.relative_attention_bias.weight", self.prefix), "");
        let by_bucket = self.loader.checkpoint.floats(&tensor, &[BIAS_BUCKETS, heads])?;
        let offsets = -(BIAS_MAX_DISTANCE as isize)..=BIAS_MAX_DISTANCE as isize;
        let places = (0..heads).flat_map(|head| offsets.clone().map(move |offset| bucket(offset) * heads + head));
        Ok(RelativeBias { max_distance: BIAS_MAX_DISTANCE, table: places.map(|place| by_bucket[place]).collect() })
    }

    /// `layer_norm(x + self_attention(x))`.
    fn attention(&mut self, layer: &Name, x: Value, varlen: VarlenAttention) -> Result<Value> {
        let loader = &mut self.loader;
        let load = |hf, gguf| loader.linear_weights(&layer.join(hf, gguf), loader.sizes.width, loader.sizes.width);
        let qkv = [
            load("attention.self.query", "attn_q")?,
            load("attention.self.key", "attn_k")?,
            load("attention.self.value", "attn_v")?,
        ];
        let hidden = loader.attention(x, qkv, None, varlen);
        let hidden = loader.attention_output(&layer.join("attention.output.dense", "attn_output"), hidden, x)?;
        loader.layer_norm(&layer.join("attention.output.LayerNorm", "attn_output_norm"), hidden)
    }

    /// `layer_norm(x + down(gelu(up(x))))`.
    fn mlp(&mut self, layer: &Name, x: Value) -> Result<Value> {
        let loader = &mut self.loader;
        let up = layer.join("intermediate.dense", "ffn_up");
        let up = loader.linear_weights(&up, loader.intermediate_size, loader.sizes.width)?;
        let hidden = loader.builder.linear("up", x, up, None);
        let hidden = loader.builder.gelu(hidden);
        let hidden = loader.down(&layer.join("output.dense", "ffn_down"), hidden, x)?;
        loader.layer_norm(&layer.join("output.LayerNorm", "layer_output_norm"), hidden)
    }

    /// A cross-encoder's head, `out_proj(tanh(dense(x)))`. In BERT, `dense` is the pooler.
    fn classifier(&self) -> Result<Option<Vec<HeadLayer>>> {
        let (checkpoint, width) = (self.loader.checkpoint, self.loader.sizes.width);
        let (dense, out_proj) = match self.family {
            "bert" => (name(format!("{}pooler.dense", self.prefix), "cls"), name("classifier", "cls.output")),
            _ => (name("classifier.dense", ""), name("classifier.out_proj", "")),
        };
        if !is_reranker(checkpoint, &out_proj, width) {
            return Ok(None);
        }
        ensure!(
            checkpoint.has(&dense.join("weight", "weight")),
            Model,
            "it lacks the reranker's pooler, which llama.cpp's converter drops, so its scores would be wrong; use the \
             model's Hugging Face folder"
        );
        let dense = HeadLayer::linear(checkpoint, &dense, width, width)?;
        Ok(Some(vec![dense, HeadLayer::Tanh, HeadLayer::linear(checkpoint, &out_proj, 1, width)?]))
    }
}

/// T5's bucket for a key that is `offset` positions after its query. In each direction, half of the buckets are for
/// one distance each, and the others grow logarithmically.
fn bucket(offset: isize) -> usize {
    const PER_DIRECTION: usize = BIAS_BUCKETS / 2;
    const EXACT: usize = PER_DIRECTION / 2;
    let distance = offset.unsigned_abs();
    // A distance of 128 is 16 times 8, and has 8 buckets before it. So the square of the distance doubles in each.
    let bucket = if distance < EXACT { distance } else { EXACT + (distance.pow(2) / EXACT.pow(2)).ilog2() as usize };
    bucket.min(PER_DIRECTION - 1) + if offset > 0 { PER_DIRECTION } else { 0 }
}
