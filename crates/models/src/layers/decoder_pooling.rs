//! Tells whether a decoder's layers are those of an embedding model or a reranker, and reads what follows them.

use serde_json::Value;
use tokenmill_core::{Result, ensure};

use super::decoder_config::DecoderConfig;
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, name},
    },
    metadata::pooling::{GGUF_LAST, GGUF_MEAN, GGUF_RANK, HeadLayer, Pool, Pooling, is_reranker, pooling_type},
};

/// Whether the settings are EmbeddingGemma's. Ollama's files show that only by their pooling.
pub(crate) fn is_bidirectional(config: &Config) -> bool {
    config.architecture == "gemma-embedding"
        || config.get(&name("use_bidirectional_attention", "")) == Some(&Value::Bool(true))
        || (config.architecture == "gemma3" && config.get(&pooling_type()) == Some(&GGUF_MEAN.into()))
}

/// The instruction that Qwen3-Reranker was trained with, if the model has its family and no code or class of its own.
pub(super) fn rerank_instruction(family: &str, config: &Config) -> Option<String> {
    let class = config.get(&name("architectures", "")).and_then(|classes| classes[0].as_str());
    let is_plain = class.is_none_or(|class| class.starts_with("Qwen3")) && config.get(&name("auto_map", "")).is_none();
    (family == "qwen3" && is_plain)
        .then(|| "Given a web search query, retrieve relevant passages that answer the query".into())
}

/// It is `None` for a model that writes text.
pub(super) fn read(decoder: &DecoderConfig, family: &str, checkpoint: &Checkpoint) -> Result<Option<Pooling>> {
    let config = &checkpoint.config;
    if decoder.is_bidirectional {
        return Pooling::of_embedder(config, dense_layers(checkpoint, decoder.hidden_size)?).map(Some);
    }
    if rerank_instruction(family, config).is_some()
        && let Some(score) = qwen3_score(checkpoint, decoder.hidden_size)?
    {
        return Ok(Some(Pooling { is_causal: true, ..Pooling::of_reranker(Pool::Last, vec![score]) }));
    }
    // Under a causal mask, only the last token has seen the whole text.
    config.allow_only(&pooling_type(), &[0.into(), GGUF_LAST.into()])?;
    if config.optional_count(&pooling_type())?.is_none() && !checkpoint.has_pooling_module {
        return Ok(None);
    }
    // Such code often removes the mask, and the settings do not show that.
    ensure!(
        config.get(&name("auto_map.AutoModel", "")).is_none(),
        Model,
        "this embedding model has code of its own (`auto_map` in config.json), which is not supported; use another"
    );
    Ok(Some(Pooling { pool: Pool::Last, is_causal: true, ..Pooling::of_embedder(config, Vec::new())? }))
}

/// EmbeddingGemma's two `Dense` modules, as llama.cpp or Ollama names them. A folder has them in files of their own.
fn dense_layers(checkpoint: &Checkpoint, hidden_size: usize) -> Result<Vec<HeadLayer>> {
    let mut layers = Vec::new();
    let mut inputs = hidden_size;
    for module in ["dense_2", "dense_3", "dense.0", "dense.1"].map(|module| name(module, module)) {
        let weight = module.join("weight", "weight");
        if checkpoint.has(&weight) {
            let outputs = checkpoint.rows(&weight)?;
            layers.push(HeadLayer::linear(checkpoint, &module, outputs, inputs)?);
            inputs = outputs;
        }
    }
    ensure!(
        !layers.is_empty() || !checkpoint.has_gguf_names(),
        Model,
        "it lacks EmbeddingGemma's `Dense` modules, so its vectors would not be the model's; use a file that was \
         converted with --sentence-transformers-dense-modules"
    );
    Ok(layers)
}

/// The layer that gives Qwen3-Reranker's logit, if the checkpoint has one in place of an LM head.
fn qwen3_score(checkpoint: &Checkpoint, hidden_size: usize) -> Result<Option<HeadLayer>> {
    let module = name("score", "cls.output");
    if is_reranker(checkpoint, &module, hidden_size) {
        return HeadLayer::linear(checkpoint, &module, 1, hidden_size).map(Some);
    }
    if checkpoint.config.get(&pooling_type()) != Some(&GGUF_RANK.into()) {
        return Ok(None);
    }
    // GGUF keeps the LM head's rows for "yes" and "no". The softmax of the two is the sigmoid of their difference.
    let rows = checkpoint.floats(&module.join("weight", "weight"), &[2, hidden_size])?;
    let (yes, no) = rows.split_at(hidden_size);
    Ok(Some(HeadLayer::Linear { weight: yes.iter().zip(no).map(|(yes, no)| yes - no).collect(), bias: vec![0.0] }))
}
