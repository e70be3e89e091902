//! The public descriptions of a model, of its current load, and of a GPU.

use std::{ops::Deref, path::PathBuf, sync::OnceLock};

use tokenmill_core::{Error, Result, error};

use crate::CoreMlUnits;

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
    /// The hidden size (`n_embd` in llama.cpp).
    pub width: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of KV heads in the first attention layer. It is less than `heads` with grouped-query attention (GQA).
    pub kv_heads: usize,
    /// The head dimension in that layer.
    pub head_size: usize,
    /// The vocabulary size.
    pub vocabulary: usize,
    /// The context length: the most tokens in a prompt and its reply, with these options.
    pub context: usize,
    /// The most requests in one batch. A GPU that is short of memory may lower it.
    pub parallel: usize,
    /// The context that the model was trained for, or that a Core ML bundle was converted for.
    pub trained_context: usize,
    /// Each weight type, and the bytes of the matrices that have it once they are loaded, largest first. Those of a
    /// drafter count too, as its cache does in the next two.
    pub weight_types: Vec<(String, u64)>,
    /// The size of the KV cache for each token. Its scales add a few percent.
    pub cache_bytes_per_token: u64,
    /// The most memory that a sequence takes beside that, in sliding-window and recurrent layers.
    pub cache_bytes_per_sequence: u64,
    /// The drafter for speculative decoding: `none`, `ngram`, `mtp`, `model`, `auto`, or `auto+mtp` if the default
    /// has found a head.
    pub draft: &'static str,
    /// The names of the LoRA adapters that it was loaded with, for [`Model::with_adapters`](crate::Model::with_adapters).
    pub adapters: Vec<String>,
    /// What a Core ML bundle was converted for, if it is one.
    pub coreml: Option<CoreMlInfo>,
    /// The bytes of weights that stay in their files, for lack of memory.
    pub streamed_bytes: u64,
    /// The smallest [`LoadOptions::memory`](crate::LoadOptions::memory) that works in this process. [`ModelInfo::read`]
    /// gives it, for all but Core ML.
    pub least_memory: Option<u64>,
    /// Under a memory budget, the bytes that it may take beside its weights once it runs, for its KV cache and
    /// activations. A model that is loaded after it must leave that much free.
    pub working_memory: u64,
    /// What was left out of the model or assumed about it, a sentence each. Show these to the user.
    pub warnings: Vec<String>,
    /// The id and spelling of each token that ends a reply, such as EOS.
    pub stop_tokens: Vec<(u32, String)>,
    /// Whether there is a chat template. Without one, only raw prompts work.
    pub has_chat_template: bool,
    /// Whether it is a reasoning model, which can think before it answers.
    pub can_think: bool,
    /// Whether it has the tokens for fill in the middle (FIM), which [`Prompt::Infill`](crate::Prompt::Infill) needs.
    pub can_infill: bool,
    /// Whether it takes [images](crate::Image). It is false while its `mmproj` file has yet to be downloaded.
    pub can_see: bool,
    /// The sampling of a request that sets none, by the names of the fields of [`Settings`](crate::Settings). It always
    /// has `temperature`, which is 0 for greedy decoding.
    pub default_sampling: Vec<(&'static str, f32)>,
    /// The model's own value for [`Settings::repeat_window`](crate::Settings::repeat_window), if it has one.
    pub default_repeat_window: Option<usize>,
    /// Whether it gives logits. A Core ML bundle that picks each token itself does not, and can only decode greedily.
    pub gives_logits: bool,
    /// Whether it is a speech model, which takes audio and no prompts.
    pub transcribes: bool,
    /// For an embedding model or a reranker, how tokens are pooled, such as `mean`. Such a model writes no text.
    pub pooling: Option<&'static str>,
    /// The number of values in an embedding. It is 1 for a reranker, and 0 for a model without pooling.
    pub dimensions: usize,
    /// The names of an embedding model's prompts, for [`EmbedSettings::prompt_name`](crate::EmbedSettings::prompt_name).
    pub prompt_names: Vec<String>,
    /// Whether it is a reranker and nothing else. See also [`ModelInfo::can_rerank`].
    pub reranks: bool,
    /// For a model that can take Qwen3-Reranker's prompt, the default for [`RerankSettings::instruction`](crate::RerankSettings::instruction).
    pub rerank_instruction: Option<String>,
    /// The device: `cpu`, `gpu` if any layer runs there, or `coreml` for Core ML itself.
    pub device: &'static str,
    /// The kernels, such as `avx2`, the GPU's API, such as `vulkan`, or Core ML's units, such as `ane`.
    pub kernels: &'static str,
    /// Why it has this device, as a phrase for the user.
    pub device_reason: String,
    /// The GPU that it runs on.
    pub gpu: Option<Gpu>,
    /// The GPU that [`Device::Auto`](crate::Device::Auto) left unused, because it was slower in its trial.
    pub slower_gpu: Option<Gpu>,
    /// How many of its layers run there.
    pub gpu_layers: usize,
    /// Why it runs on the CPU, if [`Device::Auto`](crate::Device::Auto) tried a GPU first. One of the `warnings` quotes it.
    pub gpu_error: Option<Error>,
    /// The number of threads.
    pub threads: usize,
}

impl ModelInfo {
    /// Whether it can [rerank](crate::Model::rerank). Any Qwen3 model that writes text counts, since nothing in the
    /// files of Qwen3-Reranker tells it from the others.
    pub fn can_rerank(&self) -> bool {
        self.reranks || self.rerank_instruction.is_some()
    }

    /// Checks that the weights have a row for each id. They are `given` by the caller, or else by the tokenizer.
    pub(crate) fn check_ids(&self, ids: &[u32], given: bool) -> Result<()> {
        let vocabulary = self.vocabulary;
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            None => Ok(()),
            Some(id) if given => {
                Err(error!(InvalidInput, "token id {id} is out of range; this model's ids are below {vocabulary}"))
            }
            Some(id) => Err(error!(
                Model,
                "the tokenizer gave id {id}, but the weights have {vocabulary} tokens; use the model's own"
            )),
        }
    }
}

/// The facts of a Core ML bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CoreMlInfo {
    /// The most tokens that its state holds.
    pub context: usize,
    /// The tokens that its prefill function takes in one call, or 1 if it has none.
    pub batch_size: usize,
    /// The number of Core ML models that its layers are split into.
    pub chunks: usize,
    /// The hardware that Core ML may use for it. It is `None` where Tokenmill's own CPU executor runs it.
    pub compute_units: Option<CoreMlUnits>,
}

/// A model's description, which is replaced if the model is loaded again. The earlier ones are kept, since callers may
/// still be reading them.
pub(crate) struct CurrentInfo {
    info: ModelInfo,
    next: OnceLock<Box<Self>>,
}

impl CurrentInfo {
    pub fn new(info: ModelInfo) -> Self {
        Self { info, next: OnceLock::new() }
    }

    pub fn replace(&self, info: ModelInfo) {
        let _ = self.latest().next.set(Box::new(Self::new(info)));
    }

    fn latest(&self) -> &Self {
        let mut latest = self;
        while let Some(next) = latest.next.get() {
            latest = next;
        }
        latest
    }
}

impl Deref for CurrentInfo {
    type Target = ModelInfo;

    fn deref(&self) -> &ModelInfo {
        &self.latest().info
    }
}

/// The load on a model at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelStats {
    /// The requests that are in the batch.
    pub running: usize,
    /// The requests that wait for a place in it.
    pub waiting: usize,
    /// The capacity of the KV cache, in tokens.
    pub kv_cache_tokens: usize,
    /// The share of the KV cache that running requests hold, from 0 to 1. Cached prefixes do not count.
    pub kv_cache_usage: f64,
    /// Why the latest write to [`LoadOptions::cache_dir`](crate::LoadOptions::cache_dir) failed, if it did.
    pub cache_dir_error: Option<Error>,
    /// Whether the model is being loaded again, after its GPU was lost. New requests wait for that.
    pub is_reloading: bool,
}

/// A GPU, as one driver offers it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// What the driver calls it.
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub api: &'static str,
    /// `discrete`, `unified` (Apple silicon), `integrated`, `virtual` or `software`.
    pub kind: &'static str,
    /// The bytes of its memory that were free before the model was loaded, if it says.
    pub free_memory: Option<u64>,
    /// Its optional kernels, as [`LoadOptions::gpu_kernels`](crate::LoadOptions::gpu_kernels) takes them.
    pub kernels: String,
    /// Whether those give a token the same bits in any batch, and after any cache hit.
    pub is_batch_invariant: bool,
}
