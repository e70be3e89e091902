//! How the hidden states of a text become an embedding, or those of a pair of texts become a reranker's logit.

use std::collections::BTreeMap;

use serde_json::Value;
use tokenmill_core::{Result, error};

use crate::checkpoint::{
    Checkpoint,
    config::{Config, Format, Name, name},
};

/// How the hidden states of a text's tokens are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// The state of the first token.
    First,
    /// The state of the last token.
    Last,
    /// Their mean.
    Mean,
    /// The largest value in each dimension.
    Max,
    /// Their sum over the square root of their number.
    RootMean,
}

/// Each pool's name in sentence-transformers, and the switch that its older releases saved.
const POOLS: [(Pool, &str, &str); 5] = [
    (Pool::First, "cls", "pooling_mode_cls_token"),
    (Pool::Last, "lasttoken", "pooling_mode_lasttoken"),
    (Pool::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pool::Max, "max", "pooling_mode_max_tokens"),
    (Pool::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
];

impl Pool {
    /// Its name in sentence-transformers.
    pub fn name(self) -> &'static str {
        POOLS.iter().find(|(pool, ..)| *pool == self).map_or("", |(_, name, _)| name)
    }

    /// Reads the settings of a `Pooling` module.
    pub(crate) fn from_settings(settings: &Value) -> Result<Self> {
        let is_on = |(key, value): &(&String, &Value)| key.starts_with("pooling_mode_") && **value == true;
        let chosen: Vec<&str> = match &settings["pooling_mode"] {
            Value::String(mode) => vec![mode],
            Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
            _ => settings.as_object().into_iter().flatten().filter(is_on).map(|(key, _)| key.as_str()).collect(),
        };
        let known = POOLS.iter().find(|(_, name, switch)| chosen == [*name] || chosen == [*switch]);
        known.map(|&(pool, ..)| pool).ok_or_else(|| {
            let names = POOLS.map(|(_, name, _)| name).join(", ");
            error!(Model, "the pooling {chosen:?} is not supported; use a model with one of: {names}")
        })
    }
}

/// One layer of the small network that follows the pooling: a classifier, or sentence-transformers' `Dense` modules.
#[derive(Clone, Debug)]
pub enum HeadLayer {
    /// A linear layer.
    Linear {
        /// A row for each output.
        weight: Vec<f32>,
        /// A value for each output.
        bias: Vec<f32>,
    },
    /// LayerNorm.
    #[allow(missing_docs)]
    LayerNorm { weight: Vec<f32>, bias: Vec<f32>, epsilon: f32 },
    /// The hyperbolic tangent.
    Tanh,
    /// Exact GELU.
    Gelu,
    /// L2 normalization.
    Normalize,
}

impl HeadLayer {
    /// Reads a linear layer, with its bias if it has one.
    pub(crate) fn linear(checkpoint: &Checkpoint, module: &Name, rows: usize, columns: usize) -> Result<Self> {
        let weights = checkpoint.linear_weights(module, rows, columns, false, None)?;
        let bias = weights.bias.map_or_else(|| vec![0.0; rows], |bias| bias.to_vec());
        Ok(Self::Linear { weight: weights.weight.to_f32(), bias })
    }
}

/// What is done to a text before an encoder, and to the hidden states after it.
#[derive(Clone, Debug)]
pub struct Pooling {
    /// What may be put before a text, by name.
    pub prompts: BTreeMap<String, String>,
    /// The name of the prompt for a request that names none.
    pub default_prompt: Option<String>,
    /// Whether the model was trained with the tokens of a prompt in the pooling.
    pub includes_prompt: bool,
    /// Whether a text is put in lower case before the tokenizer sees it.
    pub lowercase: bool,
    /// How the states are combined.
    pub pool: Pool,
    /// What is applied to the result, in order.
    pub head: Vec<HeadLayer>,
    /// Whether the model is a decoder, which can take a text in several steps.
    pub is_causal: bool,
    /// Whether it takes a query and a document, and gives one logit.
    pub reranks: bool,
    /// Whether the document then has a token type of its own, if the tokenizer gives it one.
    pub takes_token_types: bool,
}

/// llama.cpp's values for `pooling_type`.
pub(crate) const GGUF_MEAN: u64 = 1;
pub(crate) const GGUF_CLS: u64 = 2;
pub(crate) const GGUF_LAST: u64 = 3;
pub(crate) const GGUF_RANK: u64 = 4;

pub(crate) fn pooling_type() -> Name {
    name("", "pooling_type")
}

impl Pooling {
    pub(crate) fn new(pool: Pool, head: Vec<HeadLayer>) -> Self {
        Self {
            prompts: BTreeMap::new(),
            default_prompt: None,
            includes_prompt: true,
            lowercase: false,
            pool,
            head,
            is_causal: false,
            reranks: false,
            takes_token_types: true,
        }
    }

    pub(crate) fn of_reranker(pool: Pool, head: Vec<HeadLayer>) -> Self {
        Self { reranks: true, ..Self::new(pool, head) }
    }

    /// Only Ollama's GGUF files say whether to normalize. Other GGUF files are normalized, as in llama.cpp. A folder
    /// starts with the defaults of sentence-transformers for a bare encoder: the mean, not normalized.
    pub(crate) fn of_embedder(config: &Config, mut head: Vec<HeadLayer>) -> Result<Self> {
        config.allow_only(&pooling_type(), &[GGUF_MEAN, GGUF_CLS, GGUF_LAST].map(Value::from))?;
        let pool = match config.get(&pooling_type()).and_then(Value::as_u64) {
            Some(GGUF_CLS) => Pool::First,
            Some(GGUF_LAST) => Pool::Last,
            _ => Pool::Mean,
        };
        if config.flag(&name("", "normalize_embeddings"), config.format == Format::Gguf)? {
            head.push(HeadLayer::Normalize);
        }
        Ok(Self::new(pool, head))
    }

    /// The number of values in the result, for a model of this hidden size.
    pub fn dimensions(&self, hidden_size: usize) -> usize {
        let outputs =
            |layer: &HeadLayer| if let HeadLayer::Linear { bias, .. } = layer { Some(bias.len()) } else { None };
        self.head.iter().rev().find_map(outputs).unwrap_or(hidden_size)
    }
}

/// Whether the checkpoint is that of a reranker, whose last linear layer is `classifier`. That must have one output.
pub(crate) fn is_reranker(checkpoint: &Checkpoint, classifier: &Name, hidden_size: usize) -> bool {
    let config = &checkpoint.config;
    let class = config.get(&name("architectures", "")).and_then(|classes| classes[0].as_str());
    let shape = checkpoint.shape(&classifier.join("weight", "weight"));
    class.is_none_or(|class| class.ends_with("ForSequenceClassification"))
        && shape.is_ok_and(|shape| shape == [1, hidden_size] || shape == [hidden_size])
}
