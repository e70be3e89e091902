//! What a family builds from a checkpoint: the plan, and the facts about the model that go with it.

use std::ops::Range;

use serde_json::Value;
use tokenmill_core::{AudioPlans, Plan};

use crate::metadata::pooling::Pooling;

/// The sizes of a model. Where layers differ, the heads are those of the first attention layer.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The rows of the embedding table, which may outnumber the tokenizer's tokens.
    pub vocabulary: usize,
    /// The number of positions that the model was trained for.
    pub context: usize,
}

/// How a language model takes the output of a vision tower.
#[derive(Clone, Copy, Default)]
pub struct ImageInput {
    /// The text model's hidden size.
    pub hidden_size: usize,
    /// How many of the first layers have features of their own added to their output, as in Qwen3-VL's DeepStack.
    pub deepstack_layers: usize,
    /// Whether the tokens of an image have positions in two dimensions (M-RoPE).
    pub has_mrope: bool,
    /// Whether they attend to each other in both directions, in any layer.
    pub is_bidirectional: bool,
    /// The most tokens in an image, if they do. A step must hold that many.
    pub max_bidirectional_tokens: usize,
    /// The id that the model is given in their place. Only Gemma 4's per-layer embeddings depend on it.
    pub pad_token: u32,
}

impl ImageInput {
    /// The number of values that the model takes for each token of an image.
    pub fn embed_width(&self) -> usize {
        self.hidden_size * (1 + self.deepstack_layers)
    }
}

/// The cross-attention heads of Whisper's decoder that follow the speech in time. Each row of the decoder's output has their
/// queries after its logits.
#[derive(Clone)]
pub struct AlignmentHeads {
    /// The number of heads.
    pub count: usize,
    /// The number of elements in a query or a key.
    pub head_size: usize,
    /// Takes the encoder's output as its input embeddings, and gives the keys of these heads.
    pub key_projection: Plan,
    /// How many frames of attention are smoothed together.
    pub median_filter_width: usize,
}

/// A model's plan, and what else its weights and settings say.
#[allow(missing_docs)]
pub struct Architecture {
    pub plan: Plan,
    pub family: &'static str,
    pub parameters: u64,
    pub sizes: Sizes,
    /// How an encoder's hidden states become an embedding. A decoder has none, and gives logits.
    pub pooling: Option<Pooling>,
    /// It is set for a model that can take Qwen3-Reranker's prompt: the instruction for a request that gives none.
    pub rerank_instruction: Option<String>,
    /// A speech model's encoder.
    pub audio: Option<AudioPlans>,
    /// It is set for a Whisper that can tell when each word is spoken.
    pub alignment_heads: Option<AlignmentHeads>,
    /// What stands for the `generation_config.json` of a speech model that is a single file.
    pub generation_config: Option<Value>,
    /// It is set if the plan was built to take images.
    pub images: Option<ImageInput>,
    /// What Transformers' `inputs_embeds` must be multiplied by, to be the plan's input embeddings.
    pub input_embed_scale: f32,
    /// The ids that the plan's draft head has logits for, in their order.
    pub draft_ids: Vec<Range<usize>>,
    /// One sentence for each thing that was left out or assumed.
    pub warnings: Vec<String>,
}

impl Architecture {
    /// Whether it is a language model, and neither an encoder nor a speech model.
    pub fn writes_text(&self) -> bool {
        self.pooling.is_none() && self.audio.is_none()
    }

    pub(crate) fn new(plan: Plan, family: &'static str, sizes: Sizes) -> Self {
        Self {
            plan,
            family,
            parameters: 0,
            sizes,
            pooling: None,
            rerank_instruction: None,
            audio: None,
            alignment_heads: None,
            generation_config: None,
            images: None,
            input_embed_scale: 1.0,
            draft_ids: Vec::new(),
            warnings: Vec::new(),
        }
    }
}
