//! BERT: an encoder with learned positions and a norm after each residual, used for embeddings.

use tokenmill_core::{AttentionMask, Cache, Result, Value};

use super::{Family, Kind};
use crate::{
    architecture::{Architecture, Sizes},
    checkpoint::{
        Checkpoint, Quant,
        config::{Name, name},
    },
    layers::{
        builder::Builder,
        limits::{head_share, layer_count},
    },
    metadata::pooling::Pooling,
};

pub(super) const BERT: Family = Family { names: &["bert"], defaults: "{}", kind: Kind::Whole(build), stop_tokens: &[] };

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let config = &checkpoint.config;
    config.allow_only(&name("hidden_act", ""), &["gelu".into()])?;
    config.allow_only(&name("position_embedding_type", ""), &["absolute".into()])?;
    config.allow_only(&name("is_decoder", "attention.causal"), &[false.into()])?;
    let width = config.count(&name("hidden_size", "embedding_length"), None)?;
    let heads = config.count(&name("num_attention_heads", "attention.head_count"), None)?;
    let head_size = head_share(width, heads)?;
    let layers = layer_count(config, &name("num_hidden_layers", "block_count"))?;
    let feed_forward = config.count(&name("intermediate_size", "feed_forward_length"), None)?;
    let context = config.count(&name("max_position_embeddings", "context_length"), None)?;
    let epsilon = config.number(&name("layer_norm_eps", "attention.layer_norm_epsilon"), Some(1e-12))? as f32;

    // A checkpoint from pre-training keeps the encoder under a prefix, beside heads that embeddings do not use.
    let prefix = if checkpoint.has(&name("bert.embeddings.word_embeddings.weight", "")) { "bert." } else { "" };
    for idle in [
        format!("{prefix}pooler."),
        format!("{prefix}embeddings.position_ids"),
        "cls.predictions".into(),
        "cls.seq_relationship".into(),
    ] {
        checkpoint.skip(&name(idle, ""));
    }
    let embeddings = |folder: &str, gguf: &str| name(format!("{prefix}embeddings.{folder}"), gguf);
    let affine = |name: Name, rows, columns| checkpoint.affine(&name, rows, columns, true, quant);
    let norm = |builder: &mut Builder, name: Name, input: Value| -> Result<Value> {
        let [scale, shift] =
            if checkpoint.has(&name.join("gamma", "")) { ["gamma", "beta"] } else { ["weight", "bias"] }
                .map(|part| checkpoint.vector(&name.join(part, part), width));
        Ok(builder.layer_norm(input, [scale?, shift?], epsilon))
    };

    let words = embeddings("word_embeddings.weight", "token_embd.weight");
    let vocabulary = checkpoint.rows(&words)?;
    let types = embeddings("token_type_embeddings.weight", "token_types.weight");
    let types = checkpoint.matrix(&types, checkpoint.rows(&types)?, width, None)?.to_f32();
    let positions = embeddings("position_embeddings.weight", "position_embd.weight");
    let mut positions = checkpoint.matrix(&positions, context, width, None)?.to_f32();
    // Every token of a single text is of the first type.
    positions.iter_mut().zip(types[..width].iter().cycle()).for_each(|(position, kind)| *position += kind);

    let mut builder = Builder::default();
    let x = builder.embed(checkpoint.matrix(&words, vocabulary, width, None)?);
    let x = builder.add_positions(x, positions);
    let mut x = norm(&mut builder, embeddings("LayerNorm", "token_embd_norm"), x)?;
    builder.end_stage(x);
    for index in 0..layers {
        let layer = name(format!("{prefix}encoder.layer.{index}"), format!("blk.{index}"));
        let linear_weights = [
            affine(layer.join("attention.self.query", "attn_q"), width, width)?,
            affine(layer.join("attention.self.key", "attn_k"), width, width)?,
            affine(layer.join("attention.self.value", "attn_v"), width, width)?,
        ];
        let [query, key, value] = builder.linear("query, key and value", x, linear_weights, None);
        let cache = builder.cache(Cache::new(heads, head_size));
        let mixed = builder.attention(
            query,
            Some([key, value]),
            cache,
            (head_size as f32).sqrt().recip(),
            AttentionMask::Bidirectional,
        );
        let output = affine(layer.join("attention.output.dense", "attn_output"), width, width)?;
        let [sum] = builder.linear("attention output", mixed, [output], Some(x));
        x = norm(&mut builder, layer.join("attention.output.LayerNorm", "attn_output_norm"), sum)?;

        let up = affine(layer.join("intermediate.dense", "ffn_up"), feed_forward, width)?;
        let [hidden] = builder.linear("up", x, [up], None);
        let hidden = builder.gelu(hidden);
        let down = affine(layer.join("output.dense", "ffn_down"), width, feed_forward)?;
        let [sum] = builder.linear("down", hidden, [down], Some(x));
        x = norm(&mut builder, layer.join("output.LayerNorm", "layer_output_norm"), sum)?;
        builder.end_stage(x);
    }
    let states = builder.select_rows(x);
    builder.end_stage(states);

    let sizes = Sizes { layers, width, heads, kv_heads: heads, head_size, vocabulary, context };
    Ok(Architecture {
        pooling: Some(Pooling::from_config(config)?),
        ..Architecture::new(builder.finish(), "bert", sizes)
    })
}
