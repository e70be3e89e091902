//! How a model is found and loaded.

use std::{fmt, path::PathBuf, sync::Arc};

use derive_setters::Setters;
use tokenmill_core::{OptionName, Plan, Result, ensure, error};
use tokenmill_cpu::CpuDevice;

use crate::{CoreMlPrefill, CoreMlUnits, Lora, Quant};

/// The hub name of a small model that answers well enough to try things with.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

const MAX_PARALLEL: usize = 256;

/// The hardware to run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A real GPU that has proved right and faster than the CPU, with as many layers as fit. Otherwise it is the CPU. The
    /// first load of a kind of model makes that trial, and keeps the result in `~/.cache/tokenmill`.
    #[default]
    Auto,
    /// The CPU. On a Mac, this runs a Core ML bundle without Core ML.
    Cpu,
    /// A GPU, even one that is only software. Loading fails if there is none, or if the layers do not fit. For a
    /// Core ML bundle on a Mac, it means Core ML's GPU units.
    Gpu,
}

/// The drafter for speculative decoding. It proposes the next tokens, so that the model can verify several in one step.
/// It changes the speed, and never a token.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// For a language model, whatever pays of: lookup in the prompt and in earlier replies, recycled logits, the
    /// request's grammar, and an MTP head that is on disk. For any other model, none.
    #[default]
    Auto,
    /// Nothing. Every model accepts this.
    None,
    /// N-gram lookup (prompt lookup decoding) in the prompt and the reply.
    Ngram,
    /// Multi-token prediction (MTP): Qwen3.5's head, or Gemma 4's drafter, which is looked for in a `drafter` folder
    /// or an `mtp-*` file with the model, and under the model's name with `-assistant`.
    Mtp,
    /// A draft model with the same vocabulary, or a drafter for Gemma 4, by its path or hub name.
    Model(PathBuf),
}

/// The data type of the KV cache, like `--cache-type-k` in llama.cpp or `kv_cache_dtype` in vLLM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kv {
    /// In 16 bits, at least as finely as F16.
    #[default]
    F16,
    /// Quantized to 8 bits, which halves the KV cache and changes results a little.
    Q8,
}

impl Kv {
    pub(crate) fn apply(self, plan: &mut Plan) {
        for cache in &mut plan.caches {
            cache.is_q8 = self == Self::Q8;
        }
    }
}

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DownloadProgress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// The bytes on disk, those of earlier attempts included.
    pub done: u64,
    /// The size of the file.
    pub total: u64,
}

/// A function of the caller's, if one was set.
pub(crate) struct Callback<F: ?Sized>(Option<Arc<F>>);

impl<F: ?Sized> Clone for Callback<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> Default for Callback<F> {
    fn default() -> Self {
        Self(None)
    }
}

impl<F: ?Sized> fmt::Debug for Callback<F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}

pub(crate) type Progress = Callback<dyn Fn(DownloadProgress<'_>) + Send + Sync>;

impl Progress {
    pub fn report(&self, file: &str, done: u64, total: u64) {
        if let Some(callback) = &self.0 {
            callback(DownloadProgress { file, done, total });
        }
    }
}

/// Takes the warnings that no result can carry: those of a long wait, and of work in the background.
pub(crate) type Warnings = Callback<dyn Fn(&str) + Send + Sync>;

impl Warnings {
    pub fn report(&self, warning: &str) {
        if let Some(callback) = &self.0 {
            callback(warning);
        }
    }
}

/// Says whether a download is to stop.
pub(crate) type Cancellation = Callback<dyn Fn() -> bool + Send + Sync>;

impl Cancellation {
    pub fn is_requested(&self) -> bool {
        self.0.as_ref().is_some_and(|is_cancelled| is_cancelled())
    }
}

/// Options for loading a model. Start from [`LoadOptions::default`], and set the fields that you need or call their `with_`
/// methods.
#[derive(Clone, Debug, Default, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The hardware to run on.
    pub device: Device,
    /// GPU offload (`-ngl` in llama.cpp): how many of the last layers run on a GPU, with the LM head. The others run on
    /// the CPU, and 0 leaves all there. The default is all for [`Device::Gpu`], and as many as fit
    /// for [`Device::Auto`].
    pub gpu_layers: Option<usize>,
    /// Which of the [GPUs](crate::gpus) to use, by its index. The default is the first.
    pub gpu_adapter: Option<usize>,
    /// The GPU's optional kernels: `plain`, or any of `subgroups`, `dot`, `f16` and `matrices` with commas between. The
    /// default is chosen by a trial.
    #[setters(into)]
    pub gpu_kernels: Option<String>,
    /// Keeps a GPU to kernels that give the same bits in any batch, as the CPU always does. By default it takes others if
    /// they make prefill more than 10% faster.
    pub batch_invariant: bool,
    /// The number of threads. The default is one per physical core, within any container limit.
    pub threads: Option<usize>,
    /// The CPU kernels, by the name that [`crate::ModelInfo::kernels`] gives. The default is the best that the CPU has.
    #[setters(into)]
    pub kernels: Option<String>,
    /// The context length (`n_ctx` in llama.cpp, `max_model_len` in vLLM): the most tokens in a prompt and its reply.
    /// The default, and the limit, is what the model was trained for.
    /// An embedding model has no reply, so for it this only ever lowers the model's own limit.
    pub context: Option<usize>,
    /// The most requests in one batch (`max_num_seqs` in vLLM), from 1 to 256; others wait.
    /// The default is 8. A Core ML bundle takes one. A GPU that is short of memory may take fewer, with a
    /// [warning](crate::ModelInfo::warnings).
    ///
    /// If `context` is set, each has room for a full context. Otherwise they share the room of one, or
    /// `cache_memory` if that is more.
    pub parallel: Option<usize>,
    /// The memory, in bytes, that finished requests may leave in the prefix cache. Running requests share it, and can
    /// always have one full context. The default is `parallel` full contexts if `context` is set, and otherwise 64 MiB.
    pub cache_memory: Option<u64>,
    /// A folder that keeps the prefix cache (prompt cache) between runs. Several models and processes may share one.
    ///
    /// If its disk is full or another process keeps it locked, the model still loads, with a
    /// [warning](crate::ModelInfo::warnings).
    #[setters(into)]
    pub cache_dir: Option<PathBuf>,
    /// The most bytes in `cache_dir`. The default is 10 GiB.
    pub cache_dir_size: Option<u64>,
    /// Quantizes a float model while it loads.
    pub quant: Option<Quant>,
    /// LoRA adapters, up to 64. The model applies them all, until [`crate::Model::with_adapters`] picks among them. Its
    /// own weights are left as they are.
    #[setters(skip)]
    pub lora: Vec<Lora>,
    /// The drafter for speculative decoding.
    pub draft: Draft,
    /// A fixed number of draft tokens for each step (`num_speculative_tokens` in vLLM), as far as the drafter and the
    /// step allow. By default the number follows the measured costs and acceptance rate.
    pub draft_tokens: Option<usize>,
    /// The data type of the KV cache.
    pub kv: Kv,
    /// The most resident memory, in bytes, for the whole process. Weights that do not fit are read from their files for
    /// each step. The cache shrinks to fit, and so does the context unless it is set. Without this, the same happens to a
    /// model that does not fit the available memory, with a [warning](crate::ModelInfo::warnings).
    pub memory: Option<u64>,
    /// The hardware that runs a Core ML bundle on a Mac. The default is the Neural Engine, but for the encoder of
    /// Qwen3-ASR whatever Core ML chooses. Elsewhere there is only the CPU.
    pub coreml_units: Option<CoreMlUnits>,
    /// How a Core ML bundle does its prefill.
    pub coreml_prefill: CoreMlPrefill,
    /// A tokenizer to use in place of the model's own, or because it has none, as a Trainer's checkpoint may not. It is a
    /// `tokenizer.json`, or a model's folder, GGUF file or hub name. Its chat template is used too, if it has one.
    #[setters(into)]
    pub tokenizer: Option<PathBuf>,
    /// A Jinja file to use in place of the model's chat template.
    #[setters(into)]
    pub chat_template: Option<PathBuf>,
    /// The `mmproj` file with the vision tower of a GGUF model, by its path or hub name. By default it is looked for beside
    /// the model, and in the model's repository on the hub.
    #[setters(into)]
    pub mmproj: Option<PathBuf>,
    /// The most tokens for one image, not counting the few that mark it. A larger image is scaled down, which makes it
    /// quicker to read. The default is the model's own limit.
    pub image_tokens: Option<usize>,
    /// Folders in which to look for a model by its name, before the Hugging Face cache and the stores of Ollama, LM Studio
    /// and llama.cpp.
    pub models_dirs: Vec<PathBuf>,
    /// Looks hub names up in the cache only. `HF_HUB_OFFLINE=1` or `TRANSFORMERS_OFFLINE=1` does the same.
    pub offline: bool,
    /// For users who must not learn each other's prompts from cache hits: part of a cached page is reused only for a
    /// request that holds the whole of the earlier prompt. To share nothing, use [`crate::Settings::cache_salt`].
    pub private_prompts: bool,
    /// For batch jobs: fills every step with prefill, which raises throughput and inter-token latency. By default,
    /// prefill is chunked so that running replies keep streaming.
    pub throughput_mode: bool,
    /// Has a GPU time each op, and the CPU each task of its threads, for [`crate::Model::profile`]. That slows them down.
    pub profile: bool,
    #[setters(skip)]
    pub(crate) progress: Progress,
    #[setters(skip)]
    pub(crate) warnings: Warnings,
    #[setters(skip)]
    pub(crate) cancellation: Cancellation,
}

impl LoadOptions {
    /// Adds a [LoRA adapter](LoadOptions::lora), by its path, its hub name or a [`Lora`].
    pub fn with_lora(mut self, adapter: impl Into<Lora>) -> Self {
        self.lora.push(adapter.into());
        self
    }

    /// Sets a function that is asked, often, while files download. Once it says yes, the load fails, and a later one resumes
    /// the download.
    pub fn cancel_download_if(&mut self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) {
        self.cancellation = Callback(Some(Arc::new(is_cancelled)));
    }

    /// Sets a function to call, often, while files download.
    pub fn on_download(&mut self, callback: impl Fn(DownloadProgress<'_>) + Send + Sync + 'static) {
        self.progress = Callback(Some(Arc::new(callback)));
    }

    /// Sets a function to call with the warnings that no result can carry, as when a download waits for another
    /// process, or writes to `cache_dir` begin to fail. It may be called from any thread, while the model lives.
    pub fn on_warning(&mut self, callback: impl Fn(&str) + Send + Sync + 'static) {
        self.warnings = Callback(Some(Arc::new(callback)));
    }

    pub(crate) fn parallel(&self) -> usize {
        self.parallel.unwrap_or(8)
    }

    /// Whether the user asked for a GPU, so that nothing else will do.
    pub(crate) fn needs_gpu(&self) -> bool {
        self.gpu_layers.map_or(self.device == Device::Gpu || self.sets_up_gpu(), |layers| layers > 0)
    }

    pub(crate) fn sets_up_gpu(&self) -> bool {
        self.gpu_adapter.is_some() || self.gpu_kernels.is_some()
    }

    /// Checks all that can be checked without the model, and sets up the CPU.
    pub(crate) fn choose_device(&self) -> Result<CpuDevice> {
        let parallel = self.parallel();
        ensure!(
            (1..=MAX_PARALLEL).contains(&parallel),
            InvalidInput,
            "parallel must be from 1 to {MAX_PARALLEL}, not {parallel}"
        );
        ensure!(self.context.is_none_or(|context| context >= 2), InvalidInput, "context must be at least 2 tokens");
        ensure!(self.image_tokens != Some(0), InvalidInput, "an image needs at least 1 token");
        let is_consistent = if self.needs_gpu() { self.device != Device::Cpu } else { !self.sets_up_gpu() };
        ensure!(
            is_consistent,
            InvalidInput,
            "some options ask for a GPU and others for the CPU alone; drop one or the other"
        );
        if self.needs_gpu() && self.memory.is_some() {
            let error = error!(InvalidInput, "a memory budget cannot hold a GPU's driver to it");
            return Err(error.remedy("drop {}, or use {} cpu", &[OptionName::Memory, OptionName::Device]));
        }
        let cpu = CpuDevice::new(self.kernels.as_deref(), self.threads)?;
        Ok(if self.profile { cpu.profiling() } else { cpu })
    }
}
