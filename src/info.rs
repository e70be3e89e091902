//! The description of a model.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use tokenmill_core::{CacheKind, Result};
use tokenmill_coreml::{Summary, units_name};
use tokenmill_models::{Architecture, Sizes};

use crate::{
    Gpu, LoadOptions, Tokenizer,
    found::{Description, Found},
    memory::{Budget, Fit},
};

/// What a model is, what it needs, and where it runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The file or folder on disk.
    pub path: PathBuf,
    /// `gguf`, `safetensors`, `apr`, `anemll`, or `coreml` for Qwen3-ASR's bundle.
    pub format: &'static str,
    /// The family, such as `llama`.
    pub family: &'static str,
    /// The number of weights.
    pub parameters: u64,
    /// The number of layers. This and the next four are 0 if a Core ML bundle does not show them.
    pub layers: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, in the first layer that attends.
    pub kv_heads: usize,
    /// The length of a head there.
    pub head_size: usize,
    /// The number of token ids.
    pub vocabulary: usize,
    /// The most tokens in a prompt and its reply, with these options.
    pub context: usize,
    /// The context that the model was trained for, or that a Core ML bundle was converted for.
    pub trained_context: usize,
    /// Each weight type, and the bytes of the matrices that have it once they are loaded, largest first. Those of a
    /// drafter count too, as its cache does in the next two.
    pub weight_types: Vec<(String, u64)>,
    /// The memory that each token's keys and values take. Their scales add a few percent.
    pub cache_bytes_per_token: u64,
    /// The memory that a sequence takes beside that in layers that have a window or are recurrent, once it stops growing.
    pub cache_bytes_per_sequence: u64,
    /// What drafts for it: `none`, `ngram`, `mtp` or `model`.
    pub draft: &'static str,
    /// The bytes of weights that stay in their files, for lack of memory.
    pub streamed_bytes: u64,
    /// The smallest [`LoadOptions::memory`] that works in this process. [`ModelInfo::read`] gives it, for all but Core ML.
    pub least_memory: Option<u64>,
    /// Under a budget, the memory that it may take beside its weights.
    pub(crate) working_bytes: u64,
    /// What was left out of the model or assumed about it, a sentence each. Show these to the user.
    pub warnings: Vec<String>,
    /// The id and spelling of each token that ends a reply.
    pub stop_tokens: Vec<(u32, String)>,
    /// Whether there is a chat template. Without one, only raw prompts work.
    pub has_chat_template: bool,
    /// Whether it can think before it answers.
    pub can_think: bool,
    /// Whether it gives logits. A Core ML bundle that picks each token itself does not, and can only decode greedily.
    pub gives_logits: bool,
    /// Whether it is a speech model, which takes audio and no prompts.
    pub transcribes: bool,
    /// For an embedding model, how tokens are pooled, such as `mean`. Its vectors have `width` values, and it writes no text.
    pub pooling: Option<&'static str>,
    /// The device: `cpu`, `gpu` if any layer runs there, or `coreml` for Core ML itself.
    pub device: &'static str,
    /// The kernels, such as `avx2`, the GPU's API, such as `vulkan`, or Core ML's units, such as `ane`.
    pub kernels: &'static str,
    /// The GPU that it runs on.
    pub gpu: Option<Gpu>,
    /// How many of its layers run there.
    pub gpu_layers: usize,
    /// The number of threads.
    pub threads: usize,
}

impl ModelInfo {
    /// Describes a model without loading its weights. A hub name is downloaded if it is not in the cache.
    pub fn read(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let found = Found::open(model.as_ref(), options)?;
        let (budget, mut info) = (Budget::of(&found, options), Self::of_network(&found));
        let (tokenizer, (layout, fit)) = (found.tokenizer(options)?, budget.fit(&found, options)?);
        info.fit(layout.context, fit);
        info.with_text(&tokenizer)
    }

    pub(crate) fn fit(&mut self, context: usize, Fit { least, working, streamed, notices }: Fit) {
        (self.context, self.least_memory) = (context, Some(least).filter(|&least| least > 0));
        (self.working_bytes, self.streamed_bytes) = (working, streamed);
        self.warnings.extend(notices);
    }

    /// All but what the tokenizer tells.
    pub(crate) fn of_network(found: &Found) -> Self {
        let Sizes { layers, width, heads, kv_heads, head_size, vocabulary, context } = found.network.sizes();
        let mut info = Self {
            path: found.files.path().to_owned(),
            format: found.files.format(),
            family: found.network.family(),
            parameters: 0,
            layers,
            width,
            heads,
            kv_heads,
            head_size,
            vocabulary,
            context: found.context,
            trained_context: context,
            weight_types: Vec::new(),
            cache_bytes_per_token: 0,
            cache_bytes_per_sequence: 0,
            draft: found.drafts.name(),
            streamed_bytes: 0,
            least_memory: None,
            working_bytes: 0,
            warnings: Vec::new(),
            stop_tokens: Vec::new(),
            has_chat_template: false,
            can_think: false,
            gives_logits: true,
            transcribes: found.network.audio().is_some(),
            pooling: None,
            device: "cpu",
            kernels: found.device.kernels(),
            gpu: None,
            gpu_layers: 0,
            threads: found.device.threads(),
        };
        match found.network.description() {
            Description::Plan(architecture) => {
                let Architecture { plan, parameters, pooling, audio, warnings, .. } = architecture;
                let decoders = [plan].into_iter().chain(found.drafts.architecture().map(|model| &model.plan));
                let mut sizes = BTreeMap::new();
                let encoder = audio.iter().flat_map(|audio| [&audio.stem, &audio.layers]);
                for weight in encoder.chain(decoders.clone()).flat_map(|plan| plan.weights()) {
                    *sizes.entry(weight.dtype().to_string()).or_default() +=
                        (weight.rows() * weight.row_bytes()) as u64;
                }
                (info.parameters, info.weight_types, info.warnings) =
                    (*parameters, Vec::from_iter(sizes), warnings.clone());
                for plan in decoders {
                    let [token_bytes, window_bytes, slot_bytes] =
                        CacheKind::ALL.map(|store| plan.stored_bytes(store) as u64);
                    info.cache_bytes_per_token += token_bytes;
                    info.cache_bytes_per_sequence +=
                        window_bytes * plan.window().min(found.context) as u64 + slot_bytes;
                }
                (info.gives_logits, info.pooling) =
                    (pooling.is_none(), pooling.as_ref().map(|pooling| pooling.pool.name()));
            }
            Description::Bundle(summary) => {
                let Summary { parameters, weight_types, state_bytes, is_argmax, warnings, .. } = summary;
                (info.parameters, info.weight_types) = (*parameters, Vec::from_iter(weight_types.clone()));
                (info.cache_bytes_per_sequence, info.gives_logits, info.warnings) =
                    (*state_bytes, !is_argmax, warnings.clone());
            }
        }
        if let Some(units) = found.units {
            (info.device, info.kernels, info.threads) = ("coreml", units_name(units), 1);
        }
        found.offload.iter().for_each(|offload| offload.describe(&mut info));
        info.warnings.extend_from_slice(&found.notices);
        info.weight_types.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        info
    }

    pub(crate) fn with_text(mut self, tokenizer: &Tokenizer) -> Result<Self> {
        let stops = tokenizer.stop_ids(self.vocabulary)?.into_iter();
        self.stop_tokens = stops.map(|id| (id, tokenizer.spelling(id).unwrap_or_default())).collect();
        self.warnings.extend_from_slice(tokenizer.warnings());
        (self.has_chat_template, self.can_think) = (tokenizer.has_chat_template(), tokenizer.can_think());
        Ok(self)
    }
}
